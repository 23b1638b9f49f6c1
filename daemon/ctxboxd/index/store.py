"""Creates, opens and checks a project's SQLite store, and the vectors beside it. Call from a thread or a worker."""

import glob
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

import apsw
import msgspec
from msgspec.structs import replace

from ctxboxd.index.formats.omissions import MARK_WORD, omissions_in
from ctxboxd.index.sources import ALL_CHECKOUTS, Source
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import damaged_name, read_small, write_atomically

FILE_NAME = "knowledge.db"
FORMAT = 2
_STEMMED = "content='', contentless_delete=1, tokenize='porter unicode61 remove_diacritics 2'"

# A document is one version of a file, and its chunks, in order, are its text. A row of `places` says which version
# of a file one checkout has. The version is stored once, however many checkouts have it.
DOCUMENTS_SCHEMA = """
CREATE TABLE documents (
    id INTEGER PRIMARY KEY, source TEXT NOT NULL, name TEXT NOT NULL, digest BLOB, size INTEGER NOT NULL,
    skipped TEXT, is_code INTEGER NOT NULL, encoding TEXT NOT NULL
);
CREATE INDEX documents_by_name ON documents (source, name);
CREATE TABLE places (
    checkout TEXT NOT NULL, source TEXT NOT NULL, name TEXT NOT NULL, document INTEGER NOT NULL,
    path TEXT, stamp TEXT, recipe TEXT, PRIMARY KEY (source, checkout, name)
) WITHOUT ROWID;
CREATE INDEX places_by_document ON places (document);
"""
# `stems` has a row for each chunk, and `files` for each document of code. `fragments` finds words by their parts.
# By default a table is rewritten once a tenth of its rows are deleted, which happens many times in a large switch.
FULL_TEXT_SCHEMA = f"""
CREATE VIRTUAL TABLE stems USING fts5 (heading, body, name, defined, {_STEMMED});
CREATE VIRTUAL TABLE files USING fts5 (path, names, body, {_STEMMED});
CREATE TABLE words (id INTEGER PRIMARY KEY, word TEXT NOT NULL UNIQUE);
CREATE VIRTUAL TABLE fragments USING fts5 (word, content=words, content_rowid=id, columnsize=0, tokenize='trigram');
INSERT INTO stems (stems, rank) VALUES ('hashsize', 8388608);
INSERT INTO files (files, rank) VALUES ('hashsize', 8388608);
INSERT INTO fragments (fragments, rank) VALUES ('hashsize', 8388608);
INSERT INTO stems (stems, rank) VALUES ('deletemerge', 50);
INSERT INTO files (files, rank) VALUES ('deletemerge', 50);
"""
_SCHEMA = f"""
CREATE TABLE sources (name TEXT PRIMARY KEY, definition TEXT NOT NULL);
{DOCUMENTS_SCHEMA}
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, document INTEGER NOT NULL, digest INTEGER NOT NULL,
    first_line INTEGER NOT NULL, last_line INTEGER NOT NULL, heading TEXT NOT NULL, text TEXT NOT NULL
);
CREATE INDEX chunks_by_document ON chunks (document, digest);
{FULL_TEXT_SCHEMA}
PRAGMA user_version = {FORMAT};
"""
_TABLES = {"sources", "documents", "places", "chunks", "stems", "files", "words", "fragments"}
_TABLES_OF_FORMAT_1 = {"sources", "documents", "chunks", "stems", "trigrams", "words"}

# These errors are the disk's or another process's doing, and say nothing about the store itself.
_UNUSABLE = (apsw.IOError, apsw.ReadOnlyError, apsw.CantOpenError, apsw.PermissionsError, apsw.BusyError)


class Outdated(Refusal):
    """The store has an older format, and must be migrated first."""


class Damaged(Refusal):
    """The store can't be read."""


@contextmanager
def translating_errors(path: str) -> Iterator[None]:
    """Turns SQLite's errors into `Damaged`, or into a refusal that says what to do."""
    try:
        yield
    except (apsw.CorruptError, apsw.NotADBError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise Damaged(f"The index {path} is damaged ({str(error)[:100]}).") from None
    except apsw.FullError:
        raise Refusal("The disk is full, so the index is as it was. Free some space, and try again.") from None
    except _UNUSABLE as error:
        raise Refusal(
            f"The index {path} can't be used ({error}). Free some disk space, or make its folder writable."
        ) from None
    except (apsw.Error, TypeError, ValueError, AttributeError) as error:
        # Damage can surface as almost anything, but a bug of ours must not cost a sound store.
        if _is_sound(path):
            raise
        raise Damaged(f"The index {path} is damaged ({str(error)[:100]}).") from None


def _is_sound(path: str) -> bool:
    """Whether the store has all its tables and passes SQLite's check. One that can't be checked counts as sound."""
    try:
        with closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as db:
            tables = set(column(db, "SELECT name FROM sqlite_schema"))
            db.execute("SELECT count(definition) FROM sources").fetchall()
            is_whole = tables >= (_TABLES if db.pragma("user_version") > 1 else _TABLES_OF_FORMAT_1)
            return is_whole and db.execute("PRAGMA integrity_check(1)").get == "ok"
    except _UNUSABLE:
        return True
    except (apsw.Error, UnicodeDecodeError):
        return False


def _check_version(version: int, path: str) -> None:
    if version < 1:
        raise Damaged(f"{path} is not a ctxbox index.")
    if version > FORMAT:
        raise Refusal(f"The index {path} has format {version}, from a newer ctxbox. It was left untouched; upgrade.")


def check_format(db: apsw.Connection) -> None:
    try:
        _check_version(version := db.pragma("user_version"), db.filename)
    except Refusal:
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # Even closing it could write.
        raise
    if version < FORMAT:
        raise Outdated(f"The index {db.filename} is from an older ctxbox. The next search brings it up to date.")


def check_before_opening(path: str) -> None:
    """Checks the format from the file's header, because SQLite may write to a file as it opens it.

    Call this only while no connection is open, since closing a file drops the process's locks on it.
    """
    with open(path, "rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3\0") or len(header) < 100:
        raise Damaged(f"The index {path} is damaged (it has no SQLite header).")
    _check_version(int.from_bytes(header[60:64], "big"), path)


def _create_draft(path: str) -> str:
    """Makes a new store beside `path` and returns its path. The saved sources are defined in it, but not indexed."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.new"
    _remove(draft, f"{draft}-journal")
    os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
    with closing(apsw.Connection(draft)) as db:
        db.pragma("auto_vacuum", "incremental")
        with db:
            db.execute(_SCHEMA)
            for source in saved_sources(path):
                define(db, source)
        db.pragma("journal_mode", "wal")
    return draft


def _remove(*paths: str) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def create(path: str) -> None:
    """Creates an empty store. It appears complete, so a file without a format can only be a damaged one."""
    draft = _create_draft(path)
    _remove(f"{path}-wal", f"{path}-shm")
    os.rename(draft, path)


def replace_damaged(path: str) -> str:
    """Sets the store aside once a new one is ready, and returns where it went."""
    draft = _create_draft(path)
    aside = _set_aside(path)
    os.rename(draft, path)
    return aside


def _source_list_path(path: str) -> str:
    return f"{os.path.dirname(path)}/sources.json"


def saved_sources(path: str) -> list[Source]:
    try:
        return msgspec.json.decode(read_small(_source_list_path(path)) or b"[]", type=list[Source])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []


def save_source_list(path: str, on_disk: list[Source]) -> None:
    """Saves the sources in a file apart from the store, so that a damaged store can be rebuilt."""
    unfinished = [replace(source, indexed=0) for source in on_disk]
    with logging_failure("saving the list of indexed sources"):
        if saved_sources(path) != unfinished:
            write_atomically(_source_list_path(path), msgspec.json.encode(unfinished))


def connect(path: str) -> apsw.Connection:
    db = apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE)
    try:
        db.set_busy_timeout(120_000)
        check_format(db)
        db.pragma("synchronous", "normal")
        db.pragma("journal_size_limit", 4 << 20)
    except BaseException:
        db.close(force=True)
        raise
    return db


def connect_to_read(path: str) -> apsw.Connection:
    """Opens the store even on a full or read-only disk, where SQLite can't make its side files.

    Such a connection is `readonly` and doesn't see later writes, so it must not be kept.
    """
    try:
        return connect(path)
    except (*_UNUSABLE, apsw.FullError):
        if os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal"):
            raise
    return apsw.Connection(_uri(path, "immutable=1"), apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)


def _uri(path: str, option: str) -> str:
    return f"file:{quote(os.fsencode(path))}?{option}"


@contextmanager
def writing(db: apsw.Connection) -> Iterator[None]:
    """Runs the block as one write transaction."""
    db.execute("BEGIN IMMEDIATE")
    try:
        check_format(db)
        yield
        db.execute("COMMIT")
    except BaseException:
        if db.in_transaction:
            db.execute("ROLLBACK")
        raise


def rewrite(db: apsw.Connection) -> None:
    """Rewrites a database, so that nothing deleted stays in its file or its write-ahead log."""
    db.execute("VACUUM")
    db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)


def as_json(values: Sequence[object]) -> str:
    """Returns a list as one SQL parameter, for json_each."""
    return msgspec.json.encode(values).decode()


def column(db: apsw.Connection, query: str, *values: str | int) -> list[Any]:
    """Returns the first column of a query's rows."""
    return [row[0] for row in db.execute(query, values)]


def define(db: apsw.Connection, source: Source) -> None:
    db.execute("REPLACE INTO sources VALUES (?, ?)", (source.name, msgspec.json.encode(source).decode()))


def sources_in(db: apsw.Connection, name: str | None = None) -> list[Source]:
    where, values = ("WHERE name = ?", (name,)) if name is not None else ("ORDER BY name", ())
    rows = db.execute(f"SELECT definition FROM sources {where}", values)
    return [msgspec.json.decode(definition, type=Source) for (definition,) in rows]


def omissions(path: str, source: str, checkout: str) -> dict[str, dict[str, list[int]]]:
    """Returns what the readers left out of each of a source's documents, by name. The marks in the text say so."""
    # Code and Markdown are stored as they are, so a mark in them is only a quotation.
    query = """SELECT DISTINCT places.name, documents.id FROM stems CROSS JOIN chunks ON chunks.id = stems.rowid
        CROSS JOIN documents ON documents.id = chunks.document CROSS JOIN places ON places.document = documents.id
        WHERE stems MATCH ?1 AND instr(text, '[' || ?1 || ':') AND NOT is_code AND coalesce(path, '') NOT LIKE '%.md'
        AND places.source = ?2 AND checkout IN (?3, ?4) ORDER BY places.name"""
    found = {}
    with translating_errors(path), closing(connect_to_read(path)) as db:
        for name, document in list(db.execute(query, (MARK_WORD, source, checkout, ALL_CHECKOUTS))):
            text = "".join(column(db, "SELECT text FROM chunks WHERE document = ? ORDER BY id", document))
            if marks := omissions_in(text):
                found[name] = marks
    return found


def read_names(path: str) -> list[str]:
    """Returns the names of the newest sources, or none if the store can't be read."""
    with suppress(apsw.Error), closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as db:
        return column(db, "SELECT name FROM sources ORDER BY rowid DESC LIMIT 50")
    return []


def _set_aside(path: str) -> str:
    """Renames a damaged database and its side files, and returns its new name."""
    aside = damaged_name(path)
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, aside + suffix)
    return aside


def remove_set_aside(folder: str) -> None:
    """Deletes the damaged databases that were set aside, which still hold their text."""
    _remove(*glob.glob(f"{glob.escape(folder)}/*.db.damaged-*"))


def open_vectors(store: str, vectors: str) -> apsw.Connection:
    """Opens or creates a database of vectors, with the store attached."""
    db = apsw.Connection(vectors, apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI)
    db.set_busy_timeout(30_000)
    db.pragma("journal_mode", "wal")
    db.pragma("synchronous", "normal")
    db.execute("CREATE TABLE IF NOT EXISTS vectors (digest INTEGER PRIMARY KEY, vector BLOB NOT NULL)")
    db.execute("ATTACH ? AS store", (_uri(store, "mode=rw"),))
    return db


def forget_unused_vectors(store: str) -> None:
    """Erases the vectors of deleted chunks, because much of a text can be worked out from its vector."""
    for path in glob.glob(f"{glob.escape(os.path.dirname(store))}/vectors-*.db"):
        with suppress(apsw.CorruptError, apsw.NotADBError), closing(open_vectors(store, path)) as db:
            db.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM chunks); DETACH store")
            rewrite(db)


def set_aside_damaged_vectors(vectors: str) -> None:
    """Sets damaged vectors aside, so that they are made again. This runs in a worker."""
    try:
        with closing(apsw.Connection(vectors, apsw.SQLITE_OPEN_READWRITE)) as db:
            if db.execute("PRAGMA quick_check(1)").get == "ok":
                return
    except (apsw.CorruptError, apsw.NotADBError):
        pass
    except apsw.Error:  # The file is absent or busy, which is no damage.
        return
    print(f"damaged vectors were set aside as {_set_aside(vectors)}", file=sys.stderr)
