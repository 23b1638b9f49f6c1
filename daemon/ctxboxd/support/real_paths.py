"""Resolves paths. Each run asks about dozens, and for one with no link in it a single system call is enough."""

import ctypes
import errno
import os
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_OPENAT2, _NO_SYMLINKS, _OPEN_HOW = 437, 4, struct.Struct("=QQQ")
_ONLY_THE_PATH = getattr(os, "O_PATH", 0)


def open_without_links(folder: int, path: str, flags: int) -> int:
    """Gives a descriptor, or minus the error: ELOOP if a symbolic link is on the way, ENOSYS before Linux 5.6."""
    if sys.platform != "linux":
        return -errno.ENOSYS
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, _NO_SYMLINKS)
    descriptor: int = _libc.syscall(_OPENAT2, folder, os.fsencode(path), how, _OPEN_HOW.size)
    return descriptor if descriptor >= 0 else -ctypes.get_errno()


def real_path(path: str) -> str:
    """As os.path.realpath."""
    if path[:1] == "/" and path[:2] != "//" and "\0" not in path and os.path.normpath(path) == path:
        if (found := open_without_links(-1, path, _ONLY_THE_PATH)) >= 0:
            os.close(found)
        if found >= 0 or found == -errno.ENOENT:
            return path
    return os.path.realpath(path)
