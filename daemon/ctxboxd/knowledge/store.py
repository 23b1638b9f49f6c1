"""A project's SQLite store: its schema, and opening it. It blocks."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Literal

import apsw
import msgspec

from ctxboxd.errors import Refusal

FORMAT = 1
FILE_NAME = "knowledge.db"
DEFAULT_CHUNK_SIZE = 500

# Both full-text tables can be rebuilt from `chunks`. A document's chunks, in order, are its text.
_SCHEMA = f"""
CREATE TABLE sources (name TEXT PRIMARY KEY, definition TEXT NOT NULL);
CREATE TABLE documents (
    id INTEGER PRIMARY KEY, source TEXT NOT NULL, name TEXT NOT NULL,
    path TEXT, stamp TEXT, digest BLOB, size INTEGER NOT NULL, skipped TEXT,
    UNIQUE (source, name)
);
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, document INTEGER NOT NULL, digest INTEGER NOT NULL,
    first_line INTEGER NOT NULL, last_line INTEGER NOT NULL, heading TEXT NOT NULL, text TEXT NOT NULL
);
CREATE INDEX chunks_by_document ON chunks (document, digest);
CREATE VIRTUAL TABLE stems USING fts5 (
    heading, body, name, content='', contentless_delete=1, tokenize='porter unicode61 remove_diacritics 2'
);
CREATE VIRTUAL TABLE trigrams USING fts5 (words, content='', contentless_delete=1, tokenize='trigram');
INSERT INTO stems (stems, rank) VALUES ('hashsize', 8388608);
INSERT INTO trigrams (trigrams, rank) VALUES ('hashsize', 8388608);
CREATE TABLE words (word TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
"""


class Source(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    kind: Literal["text", "file", "folder", "url"]
    # The path, or the URL that was asked for.
    location: str = ""
    chunk_size: int = DEFAULT_CHUNK_SIZE
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # When it was last indexed whole; 0 if that has never finished.
    indexed: float = 0
    final_url: str = ""
    etag: str = ""
    last_modified: str = ""

    @property
    def is_on_disk(self) -> bool:
        return self.kind in ("file", "folder")


class Damaged(Refusal):
    """The store can't be read."""


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except (apsw.CorruptError, apsw.NotADBError) as error:
        raise Damaged(f"The index {path} is damaged ({error}).") from None
    except apsw.FullError:
        raise Refusal(
            "The disk is full, so the index is as it was. Free some space, and try again."
        ) from None
    except (
        apsw.IOError,
        apsw.ReadOnlyError,
        apsw.CantOpenError,
        apsw.PermissionsError,
        apsw.BusyError,
    ) as error:
        raise Refusal(
            f"The index {path} can't be used ({error}). Check that disk's space and permissions."
        ) from None


def _check_format(version: int, path: str) -> None:
    if version > FORMAT:
        raise Refusal(
            f"The index {path} has format {version}, from a newer ctxbox. It was left untouched; upgrade."
        )


def check_before_opening(path: str) -> None:
    """SQLite may write as it opens. Call this only while no connection is open: closing a file drops its locks."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        header = file.read(100)
        if header.startswith(b"SQLite format 3\0"):
            _check_format(int.from_bytes(header[60:64], "big"), path)


def connect(path: str, create: bool = False) -> apsw.Connection:
    flags = apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if create else 0)
    db = apsw.Connection(path, flags)
    db.set_busy_timeout(120_000)
    version = db.pragma("user_version")
    _check_format(version, path)
    if version == 0:
        if db.execute("SELECT count(*) FROM sqlite_schema").get:
            raise Damaged(f"{path} is not a ctxbox index.")
        os.chmod(path, 0o600)
        db.pragma("auto_vacuum", "incremental")
        db.pragma("journal_mode", "wal")
        with writing(db):
            db.execute(_SCHEMA)
    db.pragma("synchronous", "normal")
    db.pragma("journal_size_limit", 4 << 20)
    return db


@contextmanager
def writing(db: apsw.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    except BaseException:
        if db.in_transaction:
            db.execute("ROLLBACK")
        raise


def sources_in(db: apsw.Connection, name: str | None = None) -> list[Source]:
    where, values = ("WHERE name = ?", (name,)) if name is not None else ("ORDER BY name", ())
    return [
        msgspec.json.decode(row[0], type=Source)
        for row in db.execute(f"SELECT definition FROM sources {where}", values)
    ]


def read_names(path: str) -> list[str]:
    with suppress(apsw.Error), closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as db:
        return [row[0] for row in db.execute("SELECT name FROM sources ORDER BY rowid DESC LIMIT 50")]
    return []


def set_aside(path: str) -> str:
    aside = f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, aside + suffix)
    return aside
