"""Finds out whether a process has a file open for writing. Supervisors import this too."""

import errno
import os
import sys
from typing import BinaryIO

from ctxboxd.history.versions import database_files
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, SafePath
from ctxboxd.support.text import printable

_CANNOT_TELL = (*UNREACHABLE, errno.EINVAL)


def has_writers(file: BinaryIO) -> bool:
    """Returns False where it can't be told: on macOS, for another user's file, and on some file systems."""
    if sys.platform == "linux":
        with logging_failure("looking for writers", errnos=_CANNOT_TELL):
            return kernel.has_writers(file.fileno())
    return False


def is_being_written(path: str) -> bool:
    if sys.platform == "linux":
        with logging_failure("looking for writers", errnos=_CANNOT_TELL), SafePath(path) as entry, entry.open() as file:
            return has_writers(file)
    return False


def writer_of(path: str) -> str:
    """Returns words such as "python3 (pid 41)", or "" if nothing is known to have the file open for writing."""
    if is_being_written(path):
        return _find_process(path) or "another process"
    # macOS doesn't say how a file was opened, and asking is slow. A journal shows that a database is in use.
    if sys.platform != "linux" and any(map(os.path.lexists, database_files(path)[1:])):
        return _find_process(path)
    return ""


def _find_process(path: str) -> str:
    import psutil

    for process in psutil.process_iter(["name", "open_files"]):
        for file in process.info["open_files"] or ():
            if file.path == path and getattr(file, "mode", "w") != "r" and process.pid != os.getpid():
                return printable(f"{process.info['name']} (pid {process.pid})")
    return ""
