"""Landlock's access rights, and the version of it that brought each."""

from ctxbox.system import SIMULATED
from ctxboxd.support.kernel import landlock_abi

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
READ = EXECUTE | READ_FILE | READ_DIR
MAKE_DEVICES = 1 << 6 | 1 << 11
_REMOVE_AND_MAKE = 0b1_1111_1111_0000
_REFER, TRUNCATE, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 16
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 2

# Before version 2, no file can be moved between folders, which breaks too many tools.
OLDEST_USABLE, HAS_TRUNCATE, HAS_SCOPES, HAS_SOCKET_PATHS = 2, 3, 6, 9

# What a writable folder allows. Reaching a socket that the host made there is not part of it.
WRITE = (WRITE_FILE | _REMOVE_AND_MAKE | _REFER | TRUNCATE) & ~MAKE_DEVICES


def restricted_writes(abi: int) -> int:
    """Returns the rights to change things that this version can deny."""
    rights = WRITE | MAKE_DEVICES | (_RESOLVE_UNIX if abi >= HAS_SOCKET_PATHS else 0)
    return rights if abi >= HAS_TRUNCATE else rights & ~TRUNCATE


def scopes(abi: int) -> int:
    return SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS if abi >= HAS_SCOPES else 0


def usable_abi() -> int:
    """Returns the kernel's version of Landlock, or the older one that is being simulated."""
    simulated = (int(word[9:]) for word in SIMULATED if word.startswith("landlock=") and word[9:].isdecimal())
    return min([landlock_abi(), *simulated])
