"""Tells one version of a file from another: by checksum where that is cheap, and otherwise by size and time."""

import stat
import zlib
from contextlib import suppress
from typing import BinaryIO

from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.safe_path import NOT_THERE, FileState, SafePath

_MAX_CHECKSUMMED_BYTES = 4 << 20


def is_bulk(path: str, root: str) -> bool:
    """Whether it is a git object, or a cache or build file. These are too many to checksum."""
    return "/.git/objects/" in path or is_rebuildable(path.removeprefix(root))


def is_checksummed(path: str, state: FileState, root: str) -> bool:
    return stat.S_ISREG(state.mode) and state.size <= _MAX_CHECKSUMMED_BYTES and not is_bulk(path, root)


def checksum(file: BinaryIO) -> str:
    """Returns CRC-32 and Adler-32, which detect edits but not forgery. hashlib would make each supervisor larger."""
    crc, adler = 0, 1
    while piece := file.read(1 << 20):
        crc, adler = zlib.crc32(piece, crc), zlib.adler32(piece, adler)
    return f"{crc:08x}{adler:08x}"


def current_state(path: str, root: str) -> FileState | None:
    """Returns what is at the path now, with its checksum if it gets one. `root` is the workspace."""
    try:
        with SafePath(path) as entry:
            state = entry.state()
            if state and is_checksummed(path, state, root):
                with suppress(PermissionError), entry.open() as file:
                    return state._replace(detail=checksum(file))
            return state
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return None


def is_same(one: FileState | None, other: FileState | None) -> bool:
    if one is None or other is None or one.mode != other.mode:
        return one == other
    if one.detail and other.detail:
        return (one.size, one.detail) == (other.size, other.detail)
    return (one.size, one.modified) == (other.size, other.modified)


def has_same_content(one: FileState | None, other: FileState | None) -> bool:
    """Whether two regular files differ in their mode at most."""
    return bool(one and other and stat.S_ISREG(other.mode) and is_same(one, other._replace(mode=one.mode)))
