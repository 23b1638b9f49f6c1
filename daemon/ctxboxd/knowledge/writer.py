"""Changes to a store. These functions run in worker processes, so neither searches nor runs wait for them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import apsw
import msgspec

from ctxboxd.config.gate import ReadGate
from ctxboxd.knowledge import store
from ctxboxd.knowledge.chunking import Chunk, chunks
from ctxboxd.knowledge.extract import Text, Unreadable, extract
from ctxboxd.knowledge.store import Source
from ctxboxd.knowledge.words import for_index, segmented
from ctxboxd.support.errors import Refusal


class File(NamedTuple):
    name: str
    path: str
    stamp: str
    size: int
    # The hash of the content that the store has for this file.
    digest: bytes | None = None


class _Document(NamedTuple):
    name: str
    size: int
    # Each chunk with its text for the two full-text tables.
    rows: list[tuple[Chunk, str, str]]
    words: set[str]
    file: File | None = None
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


def _prepare(name: str, size: int, text: Text, chunk_size: int, file: File | None = None) -> _Document:
    document = _Document(name, size, [], set(), file)
    for chunk in chunks(text, chunk_size):
        body, words = for_index(chunk.text)
        document.rows.append((chunk, body, " ".join(words)))
        document.words.update(words)
    return document


def _chunk_digest(chunk: Chunk) -> int:
    hashed = hashlib.blake2b(f"{chunk.heading}\n{chunk.text}".encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "big", signed=True)


def _delete(db: apsw.Connection, source: str, names: list[str] | None = None) -> None:
    """Deletes the named documents of a source, or all of them."""
    query, values = "SELECT id FROM documents WHERE source = ?", [source]
    if names is not None:
        query += " AND name IN (SELECT value FROM json_each(?))"
        values.append(msgspec.json.encode(names).decode())
    chunk_ids = f"SELECT id FROM chunks WHERE document IN ({query}) ORDER BY id"
    if rows := db.execute(chunk_ids, values).fetchall():
        for table in ("stems", "trigrams", "chunks"):
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", rows)
    db.execute(f"DELETE FROM documents WHERE id IN ({query})", values)


def _insert(db: apsw.Connection, source: str, documents: list[_Document]) -> None:
    stems, trigrams = [], []
    for document in documents:
        file = document.file
        origin = (file.path, file.stamp, file.digest) if file else (None, None, None)
        db.execute(
            "INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (source, document.name, *origin, document.size, document.skipped),
        )
        number = db.last_insert_rowid()
        name = segmented(os.path.splitext(os.path.basename(document.name))[0])
        for chunk, body, words in document.rows:
            db.execute(
                "INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                (number, _chunk_digest(chunk), chunk.first_line, chunk.last_line, chunk.heading, chunk.text),
            )
            stems.append((db.last_insert_rowid(), segmented(chunk.heading), body, name))
            trigrams.append((db.last_insert_rowid(), words))
    if stems:
        db.executemany("INSERT INTO stems (rowid, heading, body, name) VALUES (?, ?, ?, ?)", stems)
        db.executemany("INSERT INTO trigrams (rowid, words) VALUES (?, ?)", trigrams)
    vocabulary = sorted({word for document in documents for word in document.words if word.isalpha()})
    listed = msgspec.json.encode(vocabulary).decode()
    db.execute("INSERT OR IGNORE INTO words SELECT value FROM json_each(?)", (listed,))


def put_text(
    path: str, source: Source, data: bytes, media_type: str = "", charset: str | None = None
) -> None:
    """Replaces the source with one document, in one transaction."""
    name = source.final_url.partition("?")[0] or source.name
    text = extract(data, name, media_type, charset, source.final_url or None)
    document = _prepare(source.name, len(data), text, source.chunk_size)
    with _opened(path) as db, store.writing(db):
        _delete(db, source.name)
        store.define(db, source)
        _insert(db, source.name, [document])


def _read(gate: ReadGate, file: File, chunk_size: int, most_bytes: int) -> _Document | File:
    """Reads and chunks a file. If only its stamp has changed, this returns the file itself."""
    try:
        with gate.open(file.path) as opened:
            data = opened.read(min(os.fstat(opened.fileno()).st_size, most_bytes))
        digest = hashlib.sha256(b"%d:" % chunk_size + data).digest()
        if digest == file.digest:
            return file
        text = extract(data, file.path)
        return _prepare(file.name, len(data), text, chunk_size, file._replace(digest=digest))
    except (Refusal, OSError) as error:
        reason = str(error) if isinstance(error, Unreadable) else "unreadable"
        return _Document(file.name, 0, [], set(), file._replace(digest=None), reason)


def put_files(
    path: str, source: Source, files: list[File], gone: list[str], gate: ReadGate, most_bytes: int
) -> int:
    """Replaces these documents in one transaction. Gives how many had new text."""
    read = [_read(gate, file, source.chunk_size, most_bytes) for file in files]
    documents = [item for item in read if isinstance(item, _Document)]
    with _opened(path) as db, store.writing(db):
        _delete(db, source.name, [*gone, *(document.name for document in documents)])
        store.define(db, source)
        _insert(db, source.name, documents)
        for file in (item for item in read if isinstance(item, File)):
            values = (file.stamp, file.path, source.name, file.name)
            db.execute("UPDATE documents SET stamp = ?, path = ? WHERE source = ? AND name = ?", values)
    return sum(not document.skipped for document in documents)


def define(path: str, source: Source) -> None:
    with _opened(path) as db, store.writing(db):
        store.define(db, source)


def purge(path: str, names: list[str]) -> None:
    with _opened(path) as db:
        with store.writing(db):
            for name in names:
                _delete(db, name)
                db.execute("DELETE FROM sources WHERE name = ?", (name,))
            if not db.execute("SELECT count(*) FROM sources").get:
                db.execute("DELETE FROM words")
            for table in ("stems", "trigrams"):
                db.execute(f"INSERT INTO {table} ({table}) VALUES ('optimize')")
        db.execute("PRAGMA incremental_vacuum").fetchall()


def tidy(path: str) -> None:
    """Empties the write-ahead log, unless a search is using it."""
    with store.explained(path), closing(store.connect(path)) as db, suppress(apsw.BusyError):
        db.set_busy_timeout(200)
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
