"""Tells one version of a file from another: by its content where that is known, and otherwise by size and time.

For a regular file, `FileState.detail` is one of these, which differ in length:

    16 characters   the checksum that a supervisor takes
    64 characters   the SHA-256 under which the content store keeps it
    40 characters   a name in that store for a file that isn't worth hashing, which says nothing of its content
"""

import os
import re
import stat
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO

from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.safe_path import FileState, SafePath
from ctxboxd.support.text import fold_case

CHECKSUM_LENGTH, HASH_LENGTH, UNHASHED_LENGTH = 16, 64, 40
SQLITE_HEADER = b"SQLite format 3\0"
MAX_CHECKSUMMED_BYTES = 4 << 20
_DATABASE_JOURNAL = re.compile(r"-(?:wal|shm|journal)\Z")


def is_regular(state: FileState | None) -> bool:
    return state is not None and stat.S_ISREG(state.mode)


def is_folder(state: FileState | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


def is_bulk(path: str, root: str) -> bool:
    """Whether it is a git object, or a cache or build file. These are too many to checksum."""
    return "/.git/objects/" in path or is_rebuildable(path.removeprefix(root))


def is_checksummed(path: str, state: FileState, root: str) -> bool:
    return stat.S_ISREG(state.mode) and state.size <= MAX_CHECKSUMMED_BYTES and not is_bulk(path, root)


def checksum(file: BinaryIO) -> str:
    """Returns CRC-32 and Adler-32, which detect edits but not forgery. hashlib would make each supervisor larger."""
    crc, adler = 0, 1
    while piece := file.read(1 << 16):
        crc, adler = zlib.crc32(piece, crc), zlib.adler32(piece, adler)
    return f"{crc:08x}{adler:08x}"


def with_attributes(entry: SafePath, state: FileState | None) -> FileState | None:
    if state and (stat.S_ISREG(state.mode) or stat.S_ISDIR(state.mode)):
        return FileState(*state[:5], entry.attributes())
    return state


def is_same(one: FileState | None, other: FileState | None) -> bool:
    if one is None or other is None or one.mode != other.mode:
        return one == other
    if one.attributes != other.attributes and None not in (one.attributes, other.attributes):
        return False
    if not stat.S_ISREG(one.mode):
        return one.detail == other.detail
    if len(one.detail) == len(other.detail) in (CHECKSUM_LENGTH, HASH_LENGTH):
        return (one.size, one.detail) == (other.size, other.detail)
    return (one.size, one.modified) == (other.size, other.modified)


def has_same_content(one: FileState | None, other: FileState | None) -> bool:
    """Whether two regular files differ in their mode and attributes at most."""
    if not one or not other or not is_regular(one) or not is_regular(other):
        return False
    return is_same(one, other._replace(mode=one.mode, attributes=None))


def database_files(path: str) -> list[str]:
    """Returns the files that SQLite would keep together with this one, if it were a database or a journal of one."""
    database = _DATABASE_JOURNAL.sub("", path)
    return [database, f"{database}-wal", f"{database}-shm", f"{database}-journal"]


class Spellings:
    """Finds the paths that exist only under another spelling, as `a.py` does after its rename to `A.py` on a Mac."""

    def __init__(self, paths: Iterable[str]) -> None:
        """Only those of `paths` that differ from another in nothing but case are looked at."""
        self._twins = {folded for folded, count in Counter(map(fold_case, set(paths))).items() if count > 1}
        self._listings: dict[str, set[str]] = {}

    def is_misspelt(self, path: str) -> bool:
        while self._twins and fold_case(path) in self._twins:
            path, name = os.path.split(path)
            if path not in self._listings:
                self._listings[path] = set(os.listdir(path)) if os.path.isdir(path) else set()
            if name not in self._listings[path]:
                return True
        return False
