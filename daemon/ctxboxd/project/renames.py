"""Lets a project's data follow its folder when that is renamed or moved on the same disk. Call this from a thread."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from ctxboxd.project.workspace import key_of

_AT_CWD, _BIRTH_TIME, _STATX_BYTES, _BIRTH_OFFSET = -100, 0x800, 256, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)


def _identity(folder: str) -> str | None:
    """A new folder often gets the inode of one that was deleted, so only the time of its birth tells them apart."""
    status, answer = os.stat(folder), ctypes.create_string_buffer(_STATX_BYTES)
    if born := getattr(status, "st_birthtime", None):
        return f"{status.st_ino}-{born}"
    if not _statx or _statx(_AT_CWD, os.fsencode(folder), 0, _BIRTH_TIME, answer):
        return None
    seconds, nanoseconds = struct.unpack_from("=qI", answer, _BIRTH_OFFSET)
    is_known = struct.unpack_from("=I", answer)[0] & _BIRTH_TIME and seconds
    return f"{status.st_ino}-{seconds}.{nanoseconds}" if is_known else None


def last_seen(projects_dir: str) -> Iterator[tuple[str, str]]:
    """Each project's link, and where the project was."""
    with suppress(FileNotFoundError), os.scandir(f"{os.path.dirname(projects_dir)}/seen") as links:
        yield from [(link.path, os.readlink(link.path)) for link in links if link.is_symlink()]


def follow_rename(project: str, projects_dir: str) -> None:
    """Each folder that has been seen has a link, named after its identity, to the path that it had then."""
    with suppress(OSError):
        if (identity := _identity(project)) is None:
            return
        link = f"{os.path.dirname(projects_dir)}/seen/{identity}"
        earlier = os.readlink(link) if os.path.islink(link) else None
        if earlier == project:
            return
        if earlier:
            # Whatever has taken the old path may have used its data since.
            if not os.path.lexists(earlier) and not os.path.lexists(
                data := f"{projects_dir}/{key_of(project)}"
            ):
                with suppress(FileNotFoundError):
                    os.rename(f"{projects_dir}/{key_of(earlier)}", data)
            os.unlink(link)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(link), 0o700)
        os.symlink(project, link)
