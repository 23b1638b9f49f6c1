"""The daemon's queries of a store. Call them from a thread."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import apsw

from ctxboxd.index import store
from ctxboxd.index.hits import Found, Hit, QueryResult
from ctxboxd.index.permission import Permission
from ctxboxd.index.rerank import Scores, arranged
from ctxboxd.index.scanning import file_stamp
from ctxboxd.index.schema import EVERYWHERE, MAIN
from ctxboxd.index.search import Ranking, Searcher, Selected
from ctxboxd.index.selection import IN_CHECKOUT, select
from ctxboxd.index.store import Source
from ctxboxd.support.errors import NoSuchName, Refusal
from ctxboxd.support.real_paths import real_path
from ctxboxd.support.text import counted, human_size

# A project runs this many searches at once, and keeps as many connections open.
MOST_SEARCHES = 2
_PLACED = "places CROSS JOIN documents ON documents.id = document"
# Makes the final scores from the query, its lexical ranking and the documents searched.
Rerank = Callable[[str, Ranking, Selected], Scores]


class Stored(NamedTuple):
    path: str | None
    stamp: str | None
    recipe: str | None
    skipped: str | None


class Document(NamedTuple):
    id: int
    source: str
    path: str | None
    has_changed: bool
    size: int
    encoding: str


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

    def documents(self, source: str, checkout: str, names: list[str] | None = None) -> dict[str, Stored]:
        """Without `names`, it gives all."""
        among = "?3 IS NULL" if names is None else "places.name IN (SELECT value FROM json_each(?3))"
        query = f"""SELECT places.name, path, stamp, recipe, skipped FROM {_PLACED}
            WHERE places.source = ?1 AND checkout = ?2 AND {among}"""
        with self._borrowed() as searcher:
            rows = searcher.db.execute(
                query, (source, checkout, None if names is None else store.as_json(names))
            )
            return {name: Stored(*rest) for name, *rest in rows}

    def abandoned(self) -> list[tuple[str, str]]:
        """Each source and worktree whose files are still listed, though the worktree is gone."""
        query = "SELECT DISTINCT source, checkout FROM places WHERE checkout NOT IN (?, ?)"
        with self._borrowed() as searcher:
            listed = list(searcher.db.execute(query, (MAIN, EVERYWHERE)))
        return [(source, checkout) for source, checkout in listed if not os.path.isdir(checkout)]

    def totals(self, source: str, checkout: str) -> Totals:
        count = "(SELECT count(*) FROM chunks WHERE document = documents.id)"
        query = f"""SELECT count(*), total({count}), total(size) FROM {_PLACED}
            WHERE {IN_CHECKOUT} AND places.source = ?2 AND skipped IS NULL"""
        with self._borrowed() as searcher:
            return Totals(*map(int, searcher.db.execute(query, (checkout, source)).get))

    def encodings(self, source: str, checkout: str) -> dict[str, str]:
        """Of the source's documents that weren't read as UTF-8, by their names."""
        query = f"""SELECT places.name, encoding FROM {_PLACED}
            WHERE {IN_CHECKOUT} AND places.source = ?2 AND encoding != '' """
        with self._borrowed() as searcher:
            return dict(searcher.db.execute(query, (checkout, source)))

    def has_text(self, checkout: str) -> bool:
        query = f"SELECT 1 FROM {_PLACED} WHERE {IN_CHECKOUT} AND skipped IS NULL LIMIT 1"
        with self._borrowed() as searcher:
            return bool(searcher.db.execute(query, (checkout,)).get)

    def document(self, name: str, checkout: str) -> "Document":
        query = f"""SELECT id, places.source, path, stamp, size, encoding FROM {_PLACED}
            WHERE {IN_CHECKOUT} AND ?2 IN (places.name, path) AND skipped IS NULL ORDER BY id DESC LIMIT 1"""
        inside = f"""SELECT places.name FROM {_PLACED}
            WHERE {IN_CHECKOUT} AND places.source = ?2 AND skipped IS NULL LIMIT 1"""
        with self._borrowed() as searcher:
            for number, source, path, stamp, *facts in list(searcher.db.execute(query, (checkout, name))):
                return Document(number, source, path, bool(path) and _stamp_now(path) != stamp, *facts)
            if example := searcher.db.execute(inside, (checkout, name)).get:
                raise Refusal(f"{name} is a folder. Give one of its files, such as {example}.")
        raise NoSuchName(name)

    def search(
        self, queries: list[str], source: str | None, limit: int, allowed: Permission, rerank: Rerank
    ) -> tuple[list[Found], dict[str, set[str]]]:
        """Returns each query's hits, and by source the paths that have changed since they were indexed."""
        found, stale = [], dict[str, set[str]]()
        with self._borrowed() as searcher:
            searcher.notice_changes()
            if (asked := (allowed.checkout, source)) not in searcher.selections:
                searcher.selections = dict([*searcher.selections.items()][-4:]) | {
                    asked: select(searcher.db, *asked)
                }
            selected = searcher.selections[asked]
            for query in queries:
                ranking = searcher.rank(query, selected, limit)
                scores = rerank(query, ranking, selected)
                scores = arranged(scores, searcher.origins(scores), query, searcher.code_share)
                hits = list(islice(_hits(searcher.db, scores, allowed, stale), limit))
                answer = QueryResult(query, hits, ranking.corrections)
                found.append(Found(answer, ranking.terms, ranking.name))
        return found, stale


def _stamp_now(path: str) -> str | None:
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None


def _hits(
    db: apsw.Connection, scores: Scores, allowed: Permission, stale: dict[str, set[str]]
) -> Iterator[Hit]:
    """The disk and the rules are asked each time, so a deleted or denied file never waits for a watcher."""
    query = f"""SELECT source, name, path, stamp, heading, first_line, last_line, text
        FROM chunks CROSS JOIN places USING (document) WHERE {IN_CHECKOUT} AND id = ?2"""
    seen = set()
    for chunk, score in scores.items():
        for source, name, path, stamp, heading, first, last, text in list(
            db.execute(query, (allowed.checkout, chunk))
        ):
            if path:
                if (current := _stamp_now(path)) != stamp:
                    stale.setdefault(source, set()).add(path)
                if current is None or allowed.gate.decide(path, real_path(path)).effect != "allow":
                    continue
            if (path or name, first, text) not in seen:
                seen.add((path or name, first, text))
                yield Hit(name, heading, first, last, round(score, 4), text)
