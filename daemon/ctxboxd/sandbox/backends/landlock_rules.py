"""What goes into Landlock's rules: the access rights of each version, and the paths to allow.

Landlock can only allow. So a path is hidden by allowing everything beside it, which holds even if it is replaced.
"""

import os
from collections.abc import Collection
from functools import lru_cache

from ctxbox.system import SIMULATED
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, parents, stamp, within_any
from ctxboxd.support.kernel import landlock_abi
from ctxboxd.support.safe_path import UNREACHABLE

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
READ = EXECUTE | READ_FILE | READ_DIR
MAKE_DEVICES = 1 << 6 | 1 << 11
_REMOVE_AND_MAKE = 0b1_1111_1111_0000
_REFER, TRUNCATE, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 16
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 2
BIND_TCP, CONNECT_TCP = 1, 2

# Before version 2, no file can be moved between folders, which breaks too many tools.
OLDEST_USABLE, HAS_TRUNCATE, HAS_TCP, HAS_SCOPES, HAS_SOCKET_PATHS = 2, 3, 4, 6, 9

# What a writable folder allows. Reaching a socket that the host made there is not part of it.
WRITE = (WRITE_FILE | _REMOVE_AND_MAKE | _REFER | TRUNCATE) & ~MAKE_DEVICES


def restricted_writes(abi: int) -> int:
    """Returns the rights to change things that this version can deny."""
    rights = WRITE | MAKE_DEVICES | (RESOLVE_UNIX if abi >= HAS_SOCKET_PATHS else 0)
    return rights if abi >= HAS_TRUNCATE else rights & ~TRUNCATE


def restricted_tcp(abi: int) -> int:
    return BIND_TCP | CONNECT_TCP if abi >= HAS_TCP else 0


def scopes(abi: int) -> int:
    return SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS if abi >= HAS_SCOPES else 0


def usable_abi() -> int:
    """Returns the kernel's version of Landlock, or the older one that is being simulated."""
    simulated = (int(word[9:]) for word in SIMULATED if word.startswith("landlock=") and word[9:].isdecimal())
    return min([landlock_abi(), *simulated])


# A device and an inode.
Identity = tuple[int, int]


def _identity(path: str) -> Identity | None:
    with logging_failure("looking at a path for the sandbox", errnos=UNREACHABLE):
        return (status := os.lstat(path)).st_dev, status.st_ino
    return None


def siblings_of(closed: Collection[str]) -> dict[str, Identity | None]:
    """Returns the entries of each folder above a closed path, except those that are or hold one."""
    on_the_way = {folder for path in closed for folder in parents(path)}
    folders = (folder for folder in sorted(on_the_way) if not within_any(folder, closed))
    # A Landlock rule belongs to an inode. So a rule for another name of these, such as a bind mount, would open them.
    avoided, same = {*closed, *on_the_way}, {*map(_identity, (*closed, *on_the_way))}
    entries = (entry for folder in folders for entry in entries_of(folder, stamp(folder)))
    return {path: identity for path, identity in entries if path not in avoided and identity not in same}


@lru_cache(256)
def entries_of(folder: str, _version: Stamp) -> list[tuple[str, Identity | None]]:
    """Lists a folder. `_version` is its stamp, which keeps the cache current."""
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE), os.scandir(folder) as entries:
        return [(path, _identity(path)) for path in sorted(entry.path for entry in entries)]
    return []
