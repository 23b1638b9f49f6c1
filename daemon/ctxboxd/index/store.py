"""A project's SQLite store: its sources, and opening it. Call these functions from a thread or a worker."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal
from urllib.parse import quote

import apsw
import msgspec
from msgspec.structs import replace

from ctxboxd.index import schema
from ctxboxd.index.schema import FORMAT
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import damaged_name, read_small, write_atomically

FILE_NAME = "knowledge.db"
DEFAULT_CHUNK_SIZE = 500
# Raise this when files are chunked differently, and each is then read again.
_CHUNKING = 2

_UNUSABLE = (apsw.IOError, apsw.ReadOnlyError, apsw.CantOpenError, apsw.PermissionsError, apsw.BusyError)


class Source(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something that was indexed under one name: a text, a file, a folder or a page."""

    name: str
    kind: Literal["text", "file", "folder", "url"]
    # The path, or the URL that was asked for.
    location: str = ""
    # That path from its checkout's root, if it is in one. Each of the project's checkouts then has its own.
    within: str = ""
    encoding: str = ""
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

    @property
    def recipe(self) -> str:
        """All that decides a file's chunks, beside its content."""
        return f"{_CHUNKING}:{self.chunk_size}:{self.encoding}:"

    def at(self, root: str) -> "Source":
        return replace(self, location=os.path.normpath(f"{root}/{self.within}")) if self.within else self


class Outdated(Refusal):
    """The store has an older format, and must be migrated first."""


class Damaged(Refusal):
    """The store can't be read."""


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except (apsw.CorruptError, apsw.NotADBError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise Damaged(f"The index {path} is damaged ({str(error)[:100]}).") from None
    except apsw.FullError:
        raise Refusal(
            "The disk is full, so the index is as it was. Free some space, and try again."
        ) from None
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
    try:
        with closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as db:
            tables = set(column(db, "SELECT name FROM sqlite_schema"))
            db.execute("SELECT count(definition) FROM sources").fetchall()
            is_whole = tables >= (
                schema.TABLES if db.pragma("user_version") > 1 else schema.TABLES_OF_FORMAT_1
            )
            return is_whole and db.execute("PRAGMA integrity_check(1)").get == "ok"
    except _UNUSABLE:
        return True
    except (apsw.Error, UnicodeDecodeError):
        return False


def _check_format(version: int, path: str) -> None:
    if version < 1:
        raise Damaged(f"{path} is not a ctxbox index.")
    if version > FORMAT:
        raise Refusal(
            f"The index {path} has format {version}, from a newer ctxbox. It was left untouched; upgrade."
        )


def check_format(db: apsw.Connection) -> None:
    try:
        _check_format(version := db.pragma("user_version"), db.filename)
    except Refusal:
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # Even closing it could write.
        raise
    if version < FORMAT:
        raise Outdated(
            f"The index {db.filename} is from an older ctxbox. The next search brings it up to date."
        )


def check_before_opening(path: str) -> None:
    """SQLite may write as it opens. Call this only while no connection is open: closing a file drops its locks."""
    with open(path, "rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3\0") or len(header) < 100:
        raise Damaged(f"The index {path} is damaged (it has no SQLite header).")
    _check_format(int.from_bytes(header[60:64], "big"), path)


def _draft(path: str) -> str:
    """Makes a new store beside `path`, in which the sources on disk are defined but not yet indexed."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.new"
    _remove(draft, f"{draft}-journal")
    os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
    with closing(apsw.Connection(draft)) as db:
        db.pragma("auto_vacuum", "incremental")
        with db:
            db.execute(schema.ALL)
            for source in _listed(path):
                define(db, source)
        db.pragma("journal_mode", "wal")
    return draft


def _remove(*paths: str) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def create(path: str) -> None:
    """The store appears whole, so a file without a format can only be a damaged one."""
    draft = _draft(path)
    _remove(f"{path}-wal", f"{path}-shm")
    os.rename(draft, path)


def start_anew(path: str) -> str:
    """Sets the store aside once a new one is ready, and returns where it went."""
    draft = _draft(path)
    aside = set_aside(path)
    os.rename(draft, path)
    return aside


def _list_file(path: str) -> str:
    return f"{os.path.dirname(path)}/sources.json"


def _listed(path: str) -> list[Source]:
    try:
        return msgspec.json.decode(read_small(_list_file(path)) or b"[]", type=list[Source])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []


def write_list(path: str, on_disk: list[Source]) -> None:
    """Lists the sources in a file apart from the store, so that a damaged store can be rebuilt."""
    unfinished = [replace(source, indexed=0) for source in on_disk]
    with suppress(OSError):
        if _listed(path) != unfinished:
            write_atomically(_list_file(path), msgspec.json.encode(unfinished))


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
    """On a full or read-only disk SQLite can't make its side files, but the store itself can still be read.

    Such a connection is `readonly` and blind to later writes, so it must not be kept.
    """
    try:
        return connect(path)
    except (*_UNUSABLE, apsw.FullError):
        if os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal"):
            raise
    return apsw.Connection(uri(path, "immutable=1"), apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)


def uri(path: str, option: str) -> str:
    return f"file:{quote(os.fsencode(path))}?{option}"


@contextmanager
def writing(db: apsw.Connection) -> Iterator[None]:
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
    """Leaves nothing that was deleted in the file or in its write-ahead log."""
    db.execute("VACUUM")
    db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)


def as_json(values: Sequence[object]) -> str:
    """A list as one parameter, for json_each."""
    return msgspec.json.encode(values).decode()


def column(db: apsw.Connection, query: str, *values: str | int) -> list[Any]:
    return [row[0] for row in db.execute(query, values)]


def define(db: apsw.Connection, source: Source) -> None:
    db.execute("REPLACE INTO sources VALUES (?, ?)", (source.name, msgspec.json.encode(source).decode()))


def sources_in(db: apsw.Connection, name: str | None = None) -> list[Source]:
    where, values = ("WHERE name = ?", (name,)) if name is not None else ("ORDER BY name", ())
    rows = db.execute(f"SELECT definition FROM sources {where}", values)
    return [msgspec.json.decode(definition, type=Source) for (definition,) in rows]


def read_names(path: str) -> list[str]:
    with suppress(apsw.Error), closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as db:
        return column(db, "SELECT name FROM sources ORDER BY rowid DESC LIMIT 50")
    return []


def set_aside(path: str) -> str:
    """Renames a database with its side files, and gives its new name."""
    aside = damaged_name(path)
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, aside + suffix)
    return aside
