"""Opens the files in which editors keep a tool's output, without believing the path that names them."""

import fcntl
import os
import stat
import sys
from fnmatch import fnmatchcase
from io import BufferedReader


def path_of(descriptor: int) -> str:
    """Where an open file really is."""
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")


def lies_at(path: str, ending: str) -> bool:
    """Whether the path's last parts fit `ending`, in which a `*` stays within one part."""
    parts = ending.split("/")
    last = path.split("/")[-len(parts) :]
    return len(last) == len(parts) and all(map(fnmatchcase, last, parts))


def open_saved(path: str, ending: str) -> BufferedReader | None:
    """A command's output can name any file, so this opens only one that lies where the editor keeps its own.

    No link counts, symbolic or hard, since an agent can link to a file that it may not read.
    """
    try:
        if not lies_at(path, ending):
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except (OSError, ValueError):
        return None
    status = os.fstat(descriptor)
    is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_uid == os.getuid()
    if is_plain and lies_at(path_of(descriptor), ending):
        return open(descriptor, "rb")
    os.close(descriptor)
    return None
