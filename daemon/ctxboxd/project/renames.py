"""Moves a project's data when its folder is renamed or moved on the same disk. Call this from a thread."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from ctxboxd.project.workspace import project_key
from ctxboxd.support.errors import UNREADABLE, logging_failure

_AT_FDCWD, _STATX_BTIME = -100, 0x800
# The size of `struct statx`, and the offset of its stx_btime.
_STATX_BYTES, _STX_BTIME_OFFSET = 256, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)


def _identity(folder: str) -> str | None:
    """Returns a name for a folder that survives a rename, or None if the disk keeps no birth times.

    The inode alone won't do, because a new folder often gets the inode of one that was deleted.
    """
    status = os.stat(folder)
    if born := getattr(status, "st_birthtime", None):
        return f"{status.st_ino}-{born}"
    buffer = ctypes.create_string_buffer(_STATX_BYTES)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(folder), 0, _STATX_BTIME, buffer):
        return None
    [stx_mask] = struct.unpack_from("=I", buffer)
    seconds, nanoseconds = struct.unpack_from("=qI", buffer, _STX_BTIME_OFFSET)
    if not stx_mask & _STATX_BTIME or not seconds:
        return None
    return f"{status.st_ino}-{seconds}.{nanoseconds}"


def last_seen(projects_dir: str) -> Iterator[tuple[str, str]]:
    """Yields each link in `seen/`, which is named after a project's `_identity`, and the project's last path."""
    with suppress(FileNotFoundError), os.scandir(f"{os.path.dirname(projects_dir)}/seen") as links:
        yield from [(link.path, os.readlink(link.path)) for link in links if link.is_symlink()]


def follow_rename(project: str, projects_dir: str) -> None:
    """Records where a project is. If it was last seen elsewhere, its data folder is renamed to match."""
    with logging_failure(f"recording where {project} is", expected=UNREADABLE):
        if (identity := _identity(project)) is None:
            return
        link = f"{os.path.dirname(projects_dir)}/seen/{identity}"
        old_path = os.readlink(link) if os.path.islink(link) else None
        if old_path == project:
            return
        if old_path:
            data = f"{projects_dir}/{project_key(project)}"
            # If another folder has taken the old path, it may have used the data since, and keeps it.
            if not os.path.lexists(old_path) and not os.path.lexists(data):
                with suppress(FileNotFoundError):
                    os.rename(f"{projects_dir}/{project_key(old_path)}", data)
            os.unlink(link)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(link), 0o700)
        os.symlink(project, link)
