"""Changes to a store. These functions run in worker processes, so neither searches nor runs wait for them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import apsw

from ctxboxd.config.gate import ReadGate
from ctxboxd.index import store
from ctxboxd.index.chunking import Chunk, chunks
from ctxboxd.index.extract import Text, extract
from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.indexing import Indexed, indexed, short_name
from ctxboxd.index.schema import EVERYWHERE
from ctxboxd.index.secrets import SECRETS, holds_a_secret
from ctxboxd.index.store import Source
from ctxboxd.index.vector_files import forget_unused_vectors
from ctxboxd.index.words import longer_words, segmented, words_in
from ctxboxd.support.errors import Refusal


class File(NamedTuple):
    name: str
    path: str
    stamp: str
    size: int


class _Document(NamedTuple):
    name: str
    size: int = 0
    digest: bytes | None = None
    chunks: Sequence[Chunk] = ()
    entry: Indexed | None = None
    encoding: str = ""
    skipped: str | None = None


@lru_cache(4)
def _connection(path: str, _inode: int) -> apsw.Connection:
    return store.connect(path)


@contextmanager
def _opened(path: str) -> Iterator[apsw.Connection]:
    try:
        with store.explained(path):
            yield _connection(path, os.stat(path).st_ino)
    except Refusal:
        _connection.cache_clear()  # One that was opened on a read-only disk would stay read-only.
        raise


def _prepare(source: Source, name: str, size: int, text: Text, digest: bytes | None = None) -> _Document:
    pieces = [*chunks(text, source.chunk_size)]
    entry = indexed(short_name(name, source.name), pieces, text.format == "code")
    return _Document(name, size, digest, pieces, entry, text.encoding)


def _chunk_digest(chunk: Chunk) -> int:
    hashed = hashlib.blake2b(f"{chunk.heading}\n{chunk.text}".encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "big", signed=True)


def _vacate(db: apsw.Connection, condition: str, *values: str) -> list[int]:
    """Deletes some places, and gives the documents that were in them."""
    return store.column(db, f"DELETE FROM places WHERE {condition} RETURNING document", *values)


def _delete_unplaced(db: apsw.Connection, documents: list[int]) -> None:
    query = "SELECT DISTINCT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM places WHERE document = value)"
    unplaced = (store.as_json(documents),)
    if rows := db.execute(
        f"SELECT id FROM chunks WHERE document IN ({query}) ORDER BY id", unplaced
    ).fetchall():
        for table in ("stems", "chunks"):
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", rows)
    if rows := db.execute(f"SELECT id FROM documents WHERE is_code AND id IN ({query})", unplaced).fetchall():
        db.executemany("DELETE FROM files WHERE rowid = ?", rows)
    db.execute(f"DELETE FROM documents WHERE id IN ({query})", unplaced)


def add_full_text(db: apsw.Connection, documents: list[tuple[int, list[int], Indexed]]) -> None:
    """Each document comes with its id and those of its chunks."""
    if stems := [
        (chunk, *row, entry.name)
        for _, ids, entry in documents
        for chunk, row in zip(ids, entry.rows, strict=True)
    ]:
        db.executemany(
            "INSERT INTO stems (rowid, heading, body, defined, name) VALUES (?, ?, ?, ?, ?)", stems
        )
    if files := [(number, *entry.whole) for number, _, entry in documents if entry.whole]:
        db.executemany("INSERT INTO files (rowid, path, names, body) VALUES (?, ?, ?, ?)", files)
    words = sorted(longer_words(set[str]().union(*(entry.words for _, _, entry in documents))))
    last = db.execute("SELECT coalesce(max(id), 0) FROM words").get
    db.execute("INSERT OR IGNORE INTO words (word) SELECT value FROM json_each(?)", (store.as_json(words),))
    db.execute("INSERT INTO fragments (rowid, word) SELECT id, word FROM words WHERE id > ?", (last,))


def _insert(db: apsw.Connection, source: str, documents: list[_Document]) -> dict[str, int]:
    """Gives each document's id, by its name."""
    numbers, entries = {}, []
    for each in documents:
        facts = each.digest, each.size, each.skipped, bool(each.entry and each.entry.whole), each.encoding
        db.execute("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (source, each.name, *facts))
        number = numbers[each.name] = db.last_insert_rowid()
        if each.entry and each.chunks:
            rows = (
                (number, _chunk_digest(chunk), chunk.first_line, chunk.last_line, chunk.heading, chunk.text)
                for chunk in each.chunks
            )
            db.executemany("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
            last = db.last_insert_rowid()
            entries.append((number, [*range(last - len(each.chunks) + 1, last + 1)], each.entry))
    add_full_text(db, entries)
    return numbers


def put_text(
    path: str, source: Source, data: bytes, media_type: str = "", charset: str | None = None
) -> None:
    """Replaces the source with one document, in one transaction."""
    name = source.final_url.partition("?")[0] or source.name
    text = extract(data, name, media_type, charset, source.final_url or None, source.encoding or None)
    document = _prepare(source, source.name, len(data), text)
    with _opened(path) as db, store.writing(db):
        _delete_unplaced(db, _vacate(db, "source = ?", source.name))
        store.define(db, source)
        place = EVERYWHERE, source.name, source.name, _insert(db, source.name, [document])[source.name]
        db.execute("INSERT INTO places VALUES (?, ?, ?, ?, NULL, NULL, NULL)", place)


def _read(
    db: apsw.Connection, source: Source, file: File, gate: ReadGate, most_bytes: int
) -> _Document | int:
    """Reads and chunks a file. If the store has this version already, for any checkout, this gives its id."""
    try:
        with gate.open(file.path) as opened:
            data = opened.read(min(os.fstat(opened.fileno()).st_size, most_bytes))
        if source.kind == "folder" and holds_a_secret(data):
            return _Document(file.name, skipped=SECRETS)
        digest = hashlib.sha256(source.recipe.encode() + data).digest()
        query = "SELECT id FROM documents WHERE source = ? AND name = ? AND digest = ? LIMIT 1"
        if known := db.execute(query, (source.name, file.name, digest)).get:
            return int(known)
        text = extract(data, file.path, encoding=source.encoding or None)
        return _prepare(source, file.name, len(data), text, digest)
    except (Refusal, OSError) as error:
        return _Document(file.name, skipped=str(error) if isinstance(error, Unreadable) else "unreadable")


def put_files(
    path: str,
    source: Source,
    checkout: str,
    files: list[File],
    gone: list[str],
    gate: ReadGate,
    most_bytes: int,
) -> int:
    """Replaces what one checkout has under these names, in one transaction. Gives how many had new text."""
    with _opened(path) as db:
        read = {file.name: _read(db, source, file, gate, most_bytes) for file in files}
        documents = [item for item in read.values() if isinstance(item, _Document)]
        with store.writing(db):
            named = "source = ? AND checkout = ? AND name IN (SELECT value FROM json_each(?))"
            vacated = _vacate(db, named, source.name, checkout, store.as_json([*gone, *read]))
            # The name may have stood for a text, or for a folder outside the checkouts, or the other way round.
            others = "checkout != ?" if checkout == EVERYWHERE else "checkout = ?"
            vacated += _vacate(db, f"source = ? AND {others}", source.name, EVERYWHERE)
            store.define(db, source)
            numbers = read | _insert(db, source.name, documents)
            for file in files:
                place = (
                    checkout,
                    source.name,
                    file.name,
                    numbers[file.name],
                    file.path,
                    file.stamp,
                    source.recipe,
                )
                db.execute("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?)", place)
            _delete_unplaced(db, vacated)
    return sum(not document.skipped for document in documents)


def forget_checkout(path: str, source: str, checkout: str) -> None:
    with _opened(path) as db, store.writing(db):
        _delete_unplaced(db, _vacate(db, "source = ? AND checkout = ?", source, checkout))


def define(path: str, source: Source) -> None:
    with _opened(path) as db, store.writing(db):
        store.define(db, source)


def _forget_unused_words(db: apsw.Connection) -> None:
    """The full-text table can't tell which, since a purged word may share its stem with one that stays."""
    used: set[str] = set()
    for (text,) in db.execute("SELECT text FROM chunks UNION ALL SELECT name FROM documents WHERE is_code"):
        used.update(words_in(segmented(text)))
    used = longer_words(used)
    unused = [number for number, word in db.execute("SELECT id, word FROM words") if word not in used]
    db.execute("DELETE FROM words WHERE id IN (SELECT value FROM json_each(?))", (store.as_json(unused),))


def purge(path: str, names: list[str]) -> bool:
    """Gives False if there was no room to rewrite the file, so that free pages may still hold the text."""
    with _opened(path) as db:
        with store.writing(db):
            for name in names:
                _delete_unplaced(db, _vacate(db, "source = ?", name))
                db.execute("DELETE FROM sources WHERE name = ?", (name,))
            # Until a table is merged, it still holds the words of its deleted rows.
            db.execute(
                "INSERT INTO stems (stems) VALUES ('optimize'); INSERT INTO files (files) VALUES ('optimize')"
            )
            _forget_unused_words(db)
            db.execute("INSERT INTO fragments (fragments) VALUES ('rebuild')")
        try:
            store.rewrite(db)
            forget_unused_vectors(path)
        except (apsw.FullError, apsw.IOError, apsw.BusyError):
            db.execute("PRAGMA incremental_vacuum").fetchall()
            return False
    return True


def tidy(path: str) -> None:
    """Empties the write-ahead log, unless a search is using it."""
    with store.explained(path), closing(store.connect(path)) as db, suppress(apsw.BusyError):
        db.set_busy_timeout(200)
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
