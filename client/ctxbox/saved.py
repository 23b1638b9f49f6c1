"""Opens the files in which editors save a tool's output, without trusting the path that an event gives."""

import fcntl
import os
import stat
import sys
from fnmatch import fnmatchcase
from io import BufferedReader


def path_of(descriptor: int) -> str:
    """Returns the real path of an open file."""
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")


def matches_tail(path: str, pattern: str) -> bool:
    """Returns whether the path's last components match a glob pattern. A `*` never matches a slash."""
    parts = pattern.split("/")
    last = path.split("/")[-len(parts) :]
    return len(last) == len(parts) and all(map(fnmatchcase, last, parts))


def open_saved(path: str, pattern: str) -> BufferedReader | None:
    """Opens a regular file of this user's whose real path ends in `pattern`, or returns None.

    A command's output can name any file, so `pattern` says where the editor keeps its own. Symbolic and hard
    links are refused, since an agent can link to a file that it may not read.
    """
    try:
        if not matches_tail(path, pattern):
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except (OSError, ValueError):
        return None
    status = os.fstat(descriptor)
    is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_uid == os.getuid()
    if is_plain and matches_tail(path_of(descriptor), pattern):
        return open(descriptor, "rb")
    os.close(descriptor)
    return None
