"""Changes a store, and migrates an old one. These functions run in workers, so searches and runs don't wait."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import apsw
from msgspec.structs import replace

from ctxboxd.index import store
from ctxboxd.index.chunking import Chunk, Text, chunks, extract
from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.secret_values import mask_secrets
from ctxboxd.index.secrets import SECRETS, holds_a_secret
from ctxboxd.index.sources import ALL_CHECKOUTS, Source
from ctxboxd.index.words import FullTextEntry, full_text_entry, longer_words, segmented, short_name, words_in
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within


class ScannedFile(NamedTuple):
    name: str
    path: str
    stamp: str
    size: int


class _NewDocument(NamedTuple):
    """A document that is ready to be inserted. One that is `skipped` has only a name and the reason."""

    name: str
    size: int = 0
    digest: bytes | None = None
    chunks: Sequence[Chunk] = ()
    entry: FullTextEntry | None = None
    encoding: str = ""
    skipped: str | None = None


@lru_cache(4)
def _connection(path: str, _inode: int) -> apsw.Connection:
    """Returns this worker's connection. The inode is part of the cache's key, since a store can be replaced."""
    return store.connect(path)


@contextmanager
def _opened(path: str) -> Iterator[apsw.Connection]:
    try:
        with store.translating_errors(path):
            yield _connection(path, os.stat(path).st_ino)
    except Refusal:
        _connection.cache_clear()  # A connection made while the disk was read-only would stay so.
        raise


def _prepare(source: Source, name: str, size: int, text: Text, digest: bytes | None = None) -> _NewDocument:
    pieces = [*chunks(text, source.chunk_size)]
    entry = full_text_entry(short_name(name, source.name), pieces, text.format == "code")
    return _NewDocument(name, size, digest, pieces, entry, text.encoding)


def _chunk_digest(chunk: Chunk) -> int:
    hashed = hashlib.blake2b(f"{chunk.heading}\n{chunk.text}".encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "big", signed=True)


def _unlink(db: apsw.Connection, condition: str, *values: str) -> list[int]:
    """Deletes the rows of `places` that meet a condition, and returns the documents that they pointed to."""
    return store.column(db, f"DELETE FROM places WHERE {condition} RETURNING document", *values)


def _delete_orphans(db: apsw.Connection, documents: list[int]) -> None:
    """Deletes those of the documents that no checkout has any more."""
    query = "SELECT DISTINCT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM places WHERE document = value)"
    parameters = (store.as_json(documents),)
    rows = db.execute(f"SELECT id FROM chunks WHERE document IN ({query}) ORDER BY id", parameters).fetchall()
    for table in ("stems", "chunks"):
        db.executemany(f"DELETE FROM {table} WHERE rowid = ?", rows)
    rows = db.execute(f"SELECT id FROM documents WHERE is_code AND id IN ({query})", parameters).fetchall()
    db.executemany("DELETE FROM files WHERE rowid = ?", rows)
    db.execute(f"DELETE FROM documents WHERE id IN ({query})", parameters)


def _add_full_text(db: apsw.Connection, documents: list[tuple[int, list[int], FullTextEntry]]) -> None:
    """Fills the full-text tables. Each item is a document's id, its chunks' ids and its entry."""
    stems = [(chunk, *row) for _, ids, entry in documents for chunk, row in zip(ids, entry.rows, strict=True)]
    db.executemany("INSERT INTO stems (rowid, heading, body, name, defined) VALUES (?, ?, ?, ?, ?)", stems)
    files = [(number, *entry.file_row) for number, _, entry in documents if entry.file_row]
    db.executemany("INSERT INTO files (rowid, path, names, body) VALUES (?, ?, ?, ?)", files)
    words = sorted(longer_words(set[str]().union(*(entry.words for _, _, entry in documents))))
    last = db.execute("SELECT coalesce(max(id), 0) FROM words").get
    db.execute("INSERT OR IGNORE INTO words (word) SELECT value FROM json_each(?)", (store.as_json(words),))
    db.execute("INSERT INTO fragments (rowid, word) SELECT id, word FROM words WHERE id > ?", (last,))


def _insert(db: apsw.Connection, source: str, documents: list[_NewDocument]) -> dict[str, int]:
    """Inserts the documents, and returns the id of each by its name."""
    ids = {}
    entries = []
    for each in documents:
        facts = each.digest, each.size, each.skipped, bool(each.entry and each.entry.file_row), each.encoding
        db.execute("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (source, each.name, *facts))
        number = ids[each.name] = db.last_insert_rowid()
        if each.entry and each.chunks:
            rows = (
                (number, _chunk_digest(chunk), chunk.first_line, chunk.last_line, chunk.heading, chunk.text)
                for chunk in each.chunks
            )
            db.executemany("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
            last = db.last_insert_rowid()
            entries.append((number, [*range(last - len(each.chunks) + 1, last + 1)], each.entry))
    _add_full_text(db, entries)
    return ids


def put_text(path: str, source: Source, data: bytes, media_type: str = "", charset: str | None = None) -> None:
    """Replaces the source with one document, in one transaction."""
    name = source.final_url.partition("?")[0] or source.name
    text = extract(data, name, media_type, charset, source.final_url or None, source.encoding or None)
    document = _prepare(source, source.name, len(data), text)
    with _opened(path) as db, store.writing(db):
        _delete_orphans(db, _unlink(db, "source = ?", source.name))
        store.define(db, source)
        document_id = _insert(db, source.name, [document])[source.name]
        row = ALL_CHECKOUTS, source.name, source.name, document_id
        db.execute("INSERT INTO places VALUES (?, ?, ?, ?, NULL, NULL, NULL)", row)


def _read_file(
    db: apsw.Connection, source: Source, file: ScannedFile, gate: ReadGate, max_bytes: int
) -> _NewDocument | int:
    """Reads and chunks a file. If the store already has this version, for any checkout, returns its id instead."""
    try:
        with gate.open(file.path) as opened:
            data = opened.read(min(os.fstat(opened.fileno()).st_size, max_bytes))
        if source.kind == "folder" and holds_a_secret(data):
            return _NewDocument(file.name, skipped=SECRETS)
        digest = hashlib.sha256(source.recipe.encode() + data).digest()
        query = "SELECT id FROM documents WHERE source = ? AND name = ? AND digest = ? LIMIT 1"
        if known := db.execute(query, (source.name, file.name, digest)).get:
            return int(known)
        text = extract(data, file.path, encoding=source.encoding or None)
        if source.kind == "folder":
            text = text._replace(content=mask_secrets(file.name, text.content))
        return _prepare(source, file.name, len(data), text, digest)
    except (Refusal, OSError) as error:
        return _NewDocument(file.name, skipped=str(error) if isinstance(error, Unreadable) else "unreadable")


def put_files(
    path: str, source: Source, checkout: str, files: list[ScannedFile], gone: list[str], gate: ReadGate, max_bytes: int
) -> int:
    """Stores one checkout's `files` and removes those `gone`, in one transaction. Returns how many had new text."""
    with _opened(path) as db:
        read = {file.name: _read_file(db, source, file, gate, max_bytes) for file in files}
        documents = [item for item in read.values() if isinstance(item, _NewDocument)]
        with store.writing(db):
            named = "source = ? AND checkout = ? AND name IN (SELECT value FROM json_each(?))"
            unlinked = _unlink(db, named, source.name, checkout, store.as_json([*gone, *read]))
            # The name may have stood for a text, or for a folder outside the checkouts, or the other way round.
            others = "checkout != ?" if checkout == ALL_CHECKOUTS else "checkout = ?"
            unlinked += _unlink(db, f"source = ? AND {others}", source.name, ALL_CHECKOUTS)
            store.define(db, source)
            ids = read | _insert(db, source.name, documents)
            for file in files:
                row = checkout, source.name, file.name, ids[file.name], file.path, file.stamp, source.recipe
                db.execute("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            _delete_orphans(db, unlinked)
    return sum(not document.skipped for document in documents)


def forget_checkout(path: str, source: str, checkout: str) -> None:
    with _opened(path) as db, store.writing(db):
        _delete_orphans(db, _unlink(db, "source = ? AND checkout = ?", source, checkout))


def define(path: str, source: Source) -> None:
    with _opened(path) as db, store.writing(db):
        store.define(db, source)


def _forget_unused_words(db: apsw.Connection) -> None:
    """Deletes the words that no text has. FTS5 can't tell which, as a purged word may share a stem that stays."""
    used: set[str] = set()
    for (text,) in db.execute("SELECT text FROM chunks UNION ALL SELECT name FROM documents WHERE is_code"):
        used.update(words_in(segmented(text)))
    used = longer_words(used)
    unused = [number for number, word in db.execute("SELECT id, word FROM words") if word not in used]
    db.execute("DELETE FROM words WHERE id IN (SELECT value FROM json_each(?))", (store.as_json(unused),))


def purge(path: str, names: list[str]) -> bool:
    """Removes sources and erases their text. Returns False if there was no room to, so free pages may hold it."""
    with _opened(path) as db:
        with store.writing(db):
            for name in names:
                _delete_orphans(db, _unlink(db, "source = ?", name))
                db.execute("DELETE FROM sources WHERE name = ?", (name,))
            # Until a table is merged, it still holds the words of its deleted rows.
            db.execute("INSERT INTO stems (stems) VALUES ('optimize'); INSERT INTO files (files) VALUES ('optimize')")
            _forget_unused_words(db)
            db.execute("INSERT INTO fragments (fragments) VALUES ('rebuild')")
        try:
            store.rewrite(db)
            store.forget_unused_vectors(path)
        except (apsw.FullError, apsw.IOError, apsw.BusyError):
            db.execute("PRAGMA incremental_vacuum").fetchall()
            return False
    return True


def checkpoint(path: str) -> None:
    """Empties the write-ahead log, unless a search is using it."""
    with store.translating_errors(path), closing(store.connect(path)) as db, suppress(apsw.BusyError):
        db.set_busy_timeout(200)
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)


def _locate(source: Source, checkouts: dict[str, str]) -> tuple[Source, str]:
    """Returns a source of format 1 with its path relative to its checkout, and the store's name for that checkout."""
    holding = [root for root in checkouts if source.is_on_disk and is_within(source.location, root)]
    if not holding:
        return source, ALL_CHECKOUTS
    root = max(holding, key=len)
    return replace(source, within=os.path.relpath(source.location, root)), checkouts[root]


def _from_format_1(db: apsw.Connection, checkouts: dict[str, str]) -> None:
    db.execute("DROP TABLE stems; DROP TABLE trigrams; DROP TABLE words; ALTER TABLE documents RENAME TO earlier")
    db.execute(store.DOCUMENTS_SCHEMA + store.FULL_TEXT_SCHEMA)
    db.execute("INSERT INTO documents SELECT id, source, name, digest, size, skipped, 0, '' FROM earlier")
    for source, checkout in (_locate(source, checkouts) for source in store.sources_in(db)):
        store.define(db, source)
        # With no recipe, each file is read again in the background, and code is then chunked as code.
        db.execute(
            "INSERT INTO places SELECT ?, source, name, id, path, stamp, NULL FROM earlier WHERE source = ?",
            (checkout, source.name),
        )
    db.execute("DROP TABLE earlier")
    query = "SELECT id, heading, first_line, last_line, text FROM chunks WHERE document = ? ORDER BY id"
    for document, name in list(db.execute("SELECT id, name FROM documents ORDER BY id")):
        rows = list(db.execute(query, (document,)))
        entry = full_text_entry(name, (Chunk(*row[1:]) for row in rows), is_code=False)
        _add_full_text(db, [(document, [row[0] for row in rows], entry)])


def migrate(path: str, checkouts: dict[str, str]) -> None:
    """Brings a store of format 1 up to date, in one transaction. `checkouts` is `Permission.all_checkouts()`."""
    with store.translating_errors(path), closing(apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE)) as db:
        db.set_busy_timeout(120_000)
        with db:
            if db.pragma("user_version") == 1:
                _from_format_1(db, checkouts)
                db.pragma("user_version", store.FORMAT)
        db.execute("PRAGMA incremental_vacuum").fetchall()
