"""Small helpers for paths and files. Those that touch the disk block: call them from a thread."""

import errno
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from ctxboxd.support import disk, survey
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import open_without_links
from ctxboxd.support.safe_path import UNREACHABLE

Stamp = tuple[int, int, int, int] | None
_O_PATH = getattr(os, "O_PATH", 0)


class NotRegularFile(OSError):
    """A folder, a FIFO or a device such as /dev/null stands where a file was to be read."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def within_any(path: str, folders: Iterable[str]) -> bool:
    folders = tuple(folders)
    return path.startswith(folders) and any(path.startswith(folder) and is_within(path, folder) for folder in folders)


def as_prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """Prepares folders for `f"{path}/".startswith(…)`, which is quicker than `within_any` for many paths."""
    return tuple(f"{folder}/" for folder in folders)


def parents(path: str) -> Iterator[str]:
    """Yields the folders above an absolute path, nearest first."""
    while path.strip("/"):
        yield (path := path.rpartition("/")[0] or "/")


def outermost(paths: Iterable[str]) -> tuple[str, ...]:
    """Returns the paths that are not inside another of them, sorted."""
    kept: list[str] = []
    # With its slash, a folder sorts just before all that is in it.
    for path in sorted(paths, key=lambda path: path.rstrip("/") + "/"):
        if not kept or not is_within(path, kept[-1]):
            kept.append(path)
    return tuple(sorted(kept))


def all_but(paths: Iterable[str], spared: Sequence[str]) -> list[str]:
    """Returns paths that cover all of `paths` but `spared`. A folder above a spared path is replaced by its entries."""
    kept = []
    for path in paths:
        if within_any(path, spared):
            continue
        if any(is_within(inner, path) for inner in spared):
            entries = sorted(entry.path for entry in disk.entries(path) if not entry.is_symlink())
            kept += all_but(entries, spared)
        else:
            kept.append(path)
    return kept


def expand_home(path: str, home: str) -> str:
    return home + path[1:] if path == "~" or path.startswith("~/") else path


def stamp(path: str) -> Stamp:
    """Returns a value that changes when the file is written, replaced, created or removed."""
    survey.note_content(path)
    try:
        status = os.stat(path)
    except OSError:  # Whoever goes on to read the file meets the same error, and can report it.
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def inode_of(path: str) -> int | None:
    """Returns the inode, which tells a file or folder from another that has taken its name."""
    try:
        return disk.status(path).st_ino
    except OSError:
        return None


def open_regular(path: str) -> BinaryIO:
    """Opens a file for reading. A FIFO or device that a script put there is an error, not a hang."""
    survey.note_content(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise NotRegularFile(0, "not a regular file", path)
    return open(descriptor, "rb")


def read_small(path: str, limit: int = 1 << 22) -> bytes | None:
    """Returns a small file's content, or None if there is no such file."""
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise OSError(0, f"larger than {limit:,} bytes", path)
            return file.read(size)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_text_or_empty(path: str, limit: int = 1 << 22) -> str:
    with logging_failure(f"reading {path}", expected=(NotRegularFile,), errnos=UNREACHABLE):
        return os.fsdecode(read_small(path, limit) or b"")
    return ""


def damaged_name(path: str) -> str:
    """Returns the name under which a damaged file is set aside."""
    return f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def write_atomically(path: str, content: bytes, mode: int = 0o600, sync: bool = False) -> None:
    """Replaces a file so that it is whole, old or new, even after a crash or, with `sync`, a power cut."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        if disk.lexists(temporary):
            with logging_failure(f"removing {temporary}"):
                os.unlink(temporary)
        raise


def programs_on(search_path: str, name: str) -> Iterator[str]:
    """Yields each executable of that name on a PATH, in order. Relative entries are never searched."""
    for folder in dict.fromkeys(search_path.split(":")):
        candidate = os.path.join(folder, name)
        if folder.startswith("/") and disk.is_executable(candidate) and disk.is_file(candidate):
            yield candidate


def link_chain(path: str) -> list[str]:
    """Returns the path, and each path that its symlinks lead through."""
    chain = [path]
    while len(chain) < 40 and disk.is_link(chain[-1]):
        folder = real_path(os.path.dirname(chain[-1]))
        chain.append(os.path.normpath(os.path.join(folder, disk.read_link(chain[-1]))))
    return [*chain, real_path(path)]


def trusted_program(search_path: str, name: str, writable: Iterable[str]) -> str | None:
    """Finds a program that may run unconfined, because no script can have written it or a symlink on the way to it."""
    writable = tuple(writable)
    for candidate in programs_on(search_path, name):
        steps = link_chain(candidate)
        steps += [real_path(folder) for step in steps for folder in parents(step)]
        if not any(within_any(step, writable) for step in steps):
            return candidate
    return None


def ignores_case(path: str) -> bool:
    """Returns whether the disk there ignores the case of names, as a Mac's and Windows's do."""
    named = next((each for each in (path, *parents(path)) if re.search(r"[A-Za-z][^/]*$", each)), "")
    folder, name = os.path.split(named)
    with logging_failure(f"looking at {named}", errnos=UNREACHABLE):
        return os.path.samefile(named, os.path.join(folder, name.swapcase()))
    return False


def real_path(path: str) -> str:
    """Does what os.path.realpath does, but with one syscall for a path that has no symlink in it."""
    survey.note_path(path)
    if path[:1] == "/" and path[:2] != "//" and "\0" not in path and os.path.normpath(path) == path:
        if (found := open_without_links(-1, path, _O_PATH)) >= 0:
            os.close(found)
        if found >= 0 or found == -errno.ENOENT:
            return path
    return os.path.realpath(path)
