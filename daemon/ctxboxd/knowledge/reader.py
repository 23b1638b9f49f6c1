"""The daemon's queries of a store. Call them from a thread."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import apsw

from ctxboxd.config.gate import ReadGate
from ctxboxd.knowledge import store
from ctxboxd.knowledge.hits import Found, Hit, QueryResult
from ctxboxd.knowledge.scanning import file_stamp
from ctxboxd.knowledge.search import Ranking, Scores, Searcher
from ctxboxd.knowledge.store import Source
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import counted, human_size

# A project runs this many searches at once, and keeps as many connections open.
MOST_SEARCHES = 2
# Makes the final scores from the query, its lexical ranking and the documents searched.
Rerank = Callable[[str, Ranking, list[int] | None], Scores]


class Stored(NamedTuple):
    stamp: str | None
    digest: bytes | None
    skipped: str | None


class Totals(NamedTuple):
    documents: int
    chunks: int
    size: int

    def __str__(self) -> str:
        return (
            f"{counted(self.documents, 'document')}, {counted(self.chunks, 'chunk')}, {human_size(self.size)}"
        )


class Reader:
    """Answers questions about one store, over a few connections that it keeps open."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: list[Searcher] = []
        self._lock = threading.RLock()
        self._inode: int | None = None

    def close(self) -> None:
        with self._lock:
            for searcher in self._idle:
                searcher.db.close(force=True)
            self._idle, self._inode = [], None

    def start_anew(self) -> str:
        with self._lock, store.explained(self.path):
            self.close()
            return store.start_anew(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    @contextmanager
    def _borrowed(self) -> Iterator[Searcher]:
        """Creates the store if need be. All reads inside see one moment of it."""
        with store.explained(self.path):
            searcher, inode = self._take()
            try:
                with searcher.db:
                    store.check_format(searcher.db)
                    yield searcher
            finally:
                with self._lock:
                    is_current = inode == self._inode and not searcher.db.readonly("main")
                    if is_current and len(self._idle) < MOST_SEARCHES:
                        self._idle.append(searcher)
                    else:
                        searcher.db.close(force=True)

    def _take(self) -> tuple[Searcher, int]:
        with self._lock:
            if not self.exists():
                self.close()
                store.create(self.path)
            if (inode := os.stat(self.path).st_ino) != self._inode:
                self.close()
                store.check_before_opening(self.path)
                self._inode = inode
            return self._idle.pop() if self._idle else Searcher(store.connect_to_read(self.path)), inode

    def health(self) -> str:
        if not self.exists():
            return "nothing is indexed in this project"
        with self._borrowed() as searcher:
            if (verdict := searcher.db.execute("PRAGMA integrity_check(1)").get) != "ok":
                raise store.Damaged(f"The index {self.path} is damaged ({verdict}).")
            sources = counted(len(store.sources_in(searcher.db)), "source")
        return f"{sources}, {human_size(os.path.getsize(self.path))}, integrity check passed"

    def sources(self, name: str | None = None) -> list[Source]:
        with self._borrowed() as searcher:
            return store.sources_in(searcher.db, name)

    def write_list(self) -> set[str]:
        """Records which sources are on disk, and returns their names."""
        on_disk = [source for source in self.sources() if source.is_on_disk]
        store.write_list(self.path, on_disk)
        return {source.name for source in on_disk}

    def documents(self, source: str) -> dict[str, Stored]:
        query = "SELECT name, stamp, digest, skipped FROM documents WHERE source = ?"
        with self._borrowed() as searcher:
            return {name: Stored(*rest) for name, *rest in searcher.db.execute(query, (source,))}

    def totals(self, source: str) -> Totals:
        count = "(SELECT count(*) FROM chunks WHERE document = documents.id)"
        query = f"SELECT count(*), total({count}), total(size) FROM documents WHERE source = ? AND skipped IS NULL"
        with self._borrowed() as searcher:
            return Totals(*map(int, searcher.db.execute(query, (source,)).get))

    def size_of(self, document: str) -> int:
        query = "SELECT total(size) FROM documents WHERE ?1 IN (name, path)"
        with self._borrowed() as searcher:
            return int(searcher.db.execute(query, (document,)).get)

    def search(
        self, queries: list[str], source: str | None, limit: int, gate: ReadGate, rerank: Rerank
    ) -> tuple[list[Found], set[str]]:
        """Returns each query's hits, and the sources whose files have changed since they were indexed."""
        found, stale = [], set[str]()
        with self._borrowed() as searcher:
            db = searcher.db
            documents = _documents_named(db, source) if source else None
            for query in queries:
                ranking = searcher.rank(query, documents, limit)
                scores = rerank(query, ranking, documents)
                hits = list(islice(_hits(db, scores, gate, stale), limit))
                found.append(Found(QueryResult(query, hits, ranking.corrections), ranking.terms))
        return found, stale


def _documents_named(db: apsw.Connection, name: str) -> list[int]:
    for condition in ("?1 IN (source, name, path)", "instr(lower(name), lower(?1))"):
        if found := store.column(db, f"SELECT id FROM documents WHERE {condition}", name):
            return found
    known = ", ".join(store.column(db, "SELECT name FROM sources LIMIT 8")) or "none"
    raise Refusal(f"No indexed source matches {name[:200]!r}. The sources include: {known}.")


def _hits(db: apsw.Connection, scores: Scores, gate: ReadGate, stale: set[str]) -> Iterator[Hit]:
    """The disk and the rules are asked each time, so a deleted or denied file never waits for a watcher."""
    query = """SELECT source, name, path, stamp, heading, first_line, last_line, text
        FROM chunks JOIN documents ON documents.id = document WHERE chunks.id = ?"""
    seen = set()
    for chunk, score in scores.items():
        for source, name, path, stamp, heading, first, last, text in list(db.execute(query, (chunk,))):
            if path:
                try:
                    current = file_stamp(os.stat(path))
                except OSError:
                    current = None
                if current != stamp:
                    stale.add(source)
                if current is None or gate.decide(path, os.path.realpath(path)).effect != "allow":
                    continue
            if (path or name, first, text) not in seen:
                seen.add((path or name, first, text))
                yield Hit(name, heading, first, last, round(score, 4), text)
