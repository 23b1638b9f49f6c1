"""Reads a store for the daemon: its sources, its documents and the hits for a query. Call these from a thread."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import apsw

from ctxboxd.git.ignore import compile_patterns
from ctxboxd.index import store
from ctxboxd.index.answers import IN_CHECKOUT, VisibleChunks, answer_for, current_stamp
from ctxboxd.index.hits import QueryHits
from ctxboxd.index.rerank import Scores, final_order
from ctxboxd.index.scanning import Rescanned
from ctxboxd.index.search import DocumentFilter, Ranking, Searcher
from ctxboxd.index.sources import ALL_CHECKOUTS, MAIN_CHECKOUT, Permission, Source
from ctxboxd.index.store import column
from ctxboxd.support.errors import NoSuchName, Refusal
from ctxboxd.support.masking import MASK
from ctxboxd.support.text import counted, human_size

# A project runs this many searches at once, and keeps as many connections open.
MAX_SEARCHES = 2
_FILES_AND_DOCUMENTS = "places CROSS JOIN documents ON documents.id = document"
# Makes new scores from the query, its ranking by words, and the documents that were searched.
Rerank = Callable[[str, Ranking, DocumentFilter], Scores]


class StoredFile(NamedTuple):
    """What the store knows of a file from when it last read it."""

    path: str | None
    stamp: str | None
    recipe: str | None
    skipped: str | None


class IndexedDocument(NamedTuple):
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
        counts = f"{counted(self.documents, 'document')}, {counted(self.chunks, 'chunk')}"
        return f"{counts}, {human_size(self.size)}"


class StoreReader:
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
            self._idle = []
            self._inode = None

    def replace_damaged(self) -> str:
        with self._lock, store.translating_errors(self.path):
            self.close()
            return store.replace_damaged(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    @contextmanager
    def _searcher(self) -> Iterator[Searcher]:
        """Lends a connection, on which all reads see one moment of the store. It creates the store if need be."""
        with store.translating_errors(self.path):
            searcher, inode = self._acquire()
            try:
                with searcher.db:
                    store.check_format(searcher.db)
                    yield searcher
            finally:
                with self._lock:
                    is_current = inode == self._inode and not searcher.db.readonly("main")
                    if is_current and len(self._idle) < MAX_SEARCHES:
                        self._idle.append(searcher)
                    else:
                        searcher.db.close(force=True)

    def _acquire(self) -> tuple[Searcher, int]:
        """Returns an idle or new connection, and the inode of the store that it is open on."""
        with self._lock:
            if not self.exists():
                self.close()
                store.create(self.path)
            if (inode := os.stat(self.path).st_ino) != self._inode:
                self.close()
                store.check_before_opening(self.path)
                self._inode = inode
            searcher = self._idle.pop() if self._idle else Searcher(store.connect_to_read(self.path))
            return searcher, inode

    def health(self) -> str:
        """Checks the store, and returns a line for `ctxbox doctor`."""
        if not self.exists():
            return "nothing is indexed in this project"
        with self._searcher() as searcher:
            if (verdict := searcher.db.execute("PRAGMA integrity_check(1)").get) != "ok":
                raise store.Damaged(f"The index {self.path} is damaged ({verdict}).")
            sources = counted(len(store.sources_in(searcher.db)), "source")
        return f"{sources}, {human_size(os.path.getsize(self.path))}, integrity check passed"

    def sources(self, name: str | None = None) -> list[Source]:
        with self._searcher() as searcher:
            return store.sources_in(searcher.db, name)

    def sources_if_any(self) -> list[Source]:
        """Like `sources`, but it doesn't create a store where there is none."""
        return self.sources() if self.exists() else []

    def save_source_list(self) -> None:
        """Records which sources are on disk."""
        store.save_source_list(self.path, [source for source in self.sources() if source.is_on_disk])

    def files(self, source: str, checkout: str, part: Rescanned | None = None) -> dict[str, StoredFile]:
        """Returns a source's files in one checkout by name: those that `part` covers, or else all."""
        query = f"""SELECT places.name, path, stamp, recipe, skipped FROM {_FILES_AND_DOCUMENTS}
            WHERE places.source = ? AND checkout = ?"""
        with self._searcher() as searcher:
            if part is None:
                rows = list(searcher.db.execute(query, (source, checkout)))
            else:
                named = f"{query} AND places.name IN (SELECT value FROM json_each(?))"
                rows = list(searcher.db.execute(named, (source, checkout, store.as_json([*part.names]))))
                # In the order of the names, "0" comes right after "/".
                ranges = [(source, checkout, folder, f"{folder[:-1]}0") for folder in part.folders]
                rows += searcher.db.executemany(f"{query} AND places.name > ? AND places.name < ?", ranges)
        return {name: StoredFile(*rest) for name, *rest in rows}

    def deleted_worktrees(self) -> list[tuple[str, str]]:
        """Returns (source, worktree) for each worktree that is gone but still has files in the store."""
        query = "SELECT DISTINCT source, checkout FROM places WHERE checkout NOT IN (?, ?)"
        with self._searcher() as searcher:
            listed = list(searcher.db.execute(query, (MAIN_CHECKOUT, ALL_CHECKOUTS)))
        return [(source, checkout) for source, checkout in listed if not os.path.isdir(checkout)]

    def totals(self, source: str, checkout: str) -> Totals:
        count = "(SELECT count(*) FROM chunks WHERE document = documents.id)"
        query = f"""SELECT count(*), total({count}), total(size) FROM {_FILES_AND_DOCUMENTS}
            WHERE {IN_CHECKOUT} AND places.source = ?2 AND skipped IS NULL"""
        with self._searcher() as searcher:
            return Totals(*map(int, searcher.db.execute(query, (checkout, source)).get))

    def encodings(self, source: str, checkout: str) -> dict[str, str]:
        """Returns the encoding of each of the source's documents that wasn't read as UTF-8, by name."""
        query = f"""SELECT places.name, encoding FROM {_FILES_AND_DOCUMENTS}
            WHERE {IN_CHECKOUT} AND places.source = ?2 AND encoding != '' """
        with self._searcher() as searcher:
            return dict(searcher.db.execute(query, (checkout, source)))

    def has_text(self, checkout: str) -> bool:
        query = f"SELECT 1 FROM {_FILES_AND_DOCUMENTS} WHERE {IN_CHECKOUT} AND skipped IS NULL LIMIT 1"
        with self._searcher() as searcher:
            return bool(searcher.db.execute(query, (checkout,)).get)

    def document(self, name: str, checkout: str) -> IndexedDocument:
        query = f"""SELECT id, places.source, path, stamp, size, encoding FROM {_FILES_AND_DOCUMENTS}
            WHERE {IN_CHECKOUT} AND ?2 IN (places.name, path) AND skipped IS NULL ORDER BY id DESC LIMIT 1"""
        masked = f"""SELECT 1 FROM chunks CROSS JOIN places USING (document)
            WHERE document = ? AND checkout != '{ALL_CHECKOUTS}' AND instr(text, ?) LIMIT 1"""
        with self._searcher() as searcher:
            if row := searcher.db.execute(query, (checkout, name)).get:
                number, source, path, stamp, size, encoding = row
                if name != source and searcher.db.execute(masked, (number, MASK)).get:
                    raise NoSuchName(name)  # Whoever reads a project's file may edit it, so they get the file itself.
                has_changed = bool(path) and current_stamp(path) != stamp
                return IndexedDocument(number, source, path, has_changed, size, encoding)
        raise NoSuchName(name)

    def search(
        self, queries: list[str], source: str | None, limit: int, allowed: Permission, rerank: Rerank
    ) -> tuple[list[QueryHits], dict[str, set[str]]]:
        """Returns each query's hits, and by source the paths that have changed since they were indexed."""
        found = []
        with self._searcher() as searcher:
            visible = VisibleChunks(searcher.db, allowed)
            searcher.notice_changes()
            if (asked := (allowed.checkout, source)) not in searcher.filters:
                searcher.filters = dict([*searcher.filters.items()][-4:])
                searcher.filters[asked] = _filter_for(searcher.db, allowed.checkout, source)
            selected = searcher.filters[asked]
            for query in queries:
                ranking = searcher.rank(query, selected, limit)
                scores = rerank(query, ranking, selected)
                scores = final_order(scores, searcher.origins(scores), query, searcher.code_share)
                found.append(answer_for(searcher, query, ranking, selected, visible, scores, limit))
        return found, visible.stale


_BRACES = re.compile(r"([^{]*)\{([^{}]*)\}(.*)")
_MAX_GLOBS = 64


def _expand_braces(glob: str) -> list[str]:
    globs = [glob]
    while len(globs) < _MAX_GLOBS and _BRACES.fullmatch(globs[0]):
        parts = (match.groups() for match in map(_BRACES.fullmatch, globs) if match)
        globs = [f"{before}{each}{after}" for before, choices, after in parts for each in choices.split(",")]
    return globs


def _documents_matching(db: apsw.Connection, checkout: str, glob: str) -> list[int]:
    """Returns the documents that a glob matches or, with a leading `!`, all the others.

    The glob is tried against their names, then against their absolute paths, then from any folder.
    """
    globs = [each.removeprefix("./") for each in _expand_braces(glob.removeprefix("!"))]
    query = f"SELECT document, name, coalesce(path, name) FROM places WHERE {IN_CHECKOUT}"
    rows: list[tuple[int, str, str]] = list(db.execute(query, (checkout,)))
    for prefix, is_by_path in (("", False), ("", True), ("**/", False)):
        spec = compile_patterns(tuple(prefix + each for each in globs))
        if found := {number for number, name, path in rows if spec.covers(path if is_by_path else name)}:
            break
    return [document for document, _, _ in rows if (document in found) != glob.startswith("!")]


def _documents_named(db: apsw.Connection, checkout: str, name: str) -> list[int]:
    """Returns the documents that a `source` argument means: a source, a file, a folder, a glob or part of a name."""
    query = f"SELECT document FROM places WHERE {IN_CHECKOUT} AND "
    folder = f"{name.removeprefix('./').rstrip('/')}/"
    found = (
        column(db, f"{query} ?2 IN (source, name, path)", checkout, name)
        or column(db, f"{query} (instr(name, ?2) = 1 OR instr(path, ?2) = 1)", checkout, folder)
        or (_documents_matching(db, checkout, name) if re.search(r"^!|[*?\[{]", name) else [])
        or column(db, f"{query} instr(lower(name), lower(?2))", checkout, name.removeprefix("./"))
    )
    # A folder may be absent from this branch or this worktree.
    if found or column(db, "SELECT 1 FROM sources WHERE name = ?", name):
        return found
    known = ", ".join(f'"{each}"' for each in column(db, "SELECT name FROM sources LIMIT 8")) or "none"
    raise Refusal(f"No indexed source matches {name[:200]!r}. The sources include: {known}.")


def _filter_for(db: apsw.Connection, checkout: str, source: str | None) -> DocumentFilter:
    """Returns the documents that a search from this checkout looks at."""
    if source:
        return DocumentFilter(tuple(_documents_named(db, checkout, source)), is_inverted=False)
    # Checkouts share most of their files, so it is shorter to list the documents that only the others have.
    elsewhere = f"""SELECT DISTINCT document FROM places AS other WHERE NOT {IN_CHECKOUT}
        AND NOT EXISTS (SELECT 1 FROM places WHERE document = other.document AND {IN_CHECKOUT})"""
    return DocumentFilter(tuple(column(db, elsewhere, checkout)))
