"""Reaches files by descriptor, never through a link. Code outside the sandbox can then not be steered by a job."""

import errno
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.support.real_paths import open_without_links

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_LARGEST_SUMMED = 4 << 20
# Folders that tools fill, with more files than are worth reading to the end.
BULK = re.compile(
    r"/(?:node_modules|site-packages|__pycache__|\.venv|target/(?:debug|release)|\.git/objects)/"
)


class FileState(NamedTuple):
    """What was at a path at one moment. Where there was nothing, None stands in its place."""

    mode: int
    size: int = 0
    modified: int = 0
    inode: int = 0
    # A link's target, or a checksum of a file's content, where that was worked out.
    detail: str = ""

    @staticmethod
    def of(status: os.stat_result, read_link: Callable[[], str]) -> "FileState":
        if stat.S_ISDIR(status.st_mode):
            return FileState(status.st_mode)
        target = read_link() if stat.S_ISLNK(status.st_mode) else ""
        return FileState(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino, target)


def _open_folder(path: str, create: bool) -> int:
    if (folder := open_without_links(-1, path, _FOLDER)) >= 0:
        return folder
    if -folder in _NOT_THERE and not create:
        raise OSError(-folder, os.strerror(-folder))
    # Only Linux 5.6 and later have that call, and it can't make what is missing.
    folder = os.open("/", _FOLDER)
    for name in filter(None, path.split("/")):
        try:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                os.mkdir(name, dir_fd=folder)
            below = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        folder = below
    return folder


class SafePath:
    """A name in a folder that is held open. Use it in a `with` block."""

    __slots__ = ("folder", "name")

    def __init__(self, path: str, create_folders: bool = False) -> None:
        above, _, self.name = path.rpartition("/")
        self.folder = _open_folder(above or "/", create_folders)

    def __enter__(self) -> "SafePath":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)

    def state(self) -> FileState | None:
        try:
            status = os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None
        return FileState.of(status, lambda: os.readlink(self.name, dir_fd=self.folder))

    def open(self, flags: int = os.O_RDONLY, mode: int = 0o600) -> BinaryIO:
        """Opens a regular file only. A FIFO there is an error, not a hang."""
        descriptor = os.open(self.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=self.folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "not a regular file")
        return open(descriptor, "wb" if flags & os.O_WRONLY else "rb")

    def names(self) -> list[str]:
        folder = os.open(self.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.folder)
        try:
            return os.listdir(folder)
        finally:
            os.close(folder)

    def chmod(self, mode: int) -> None:
        try:
            os.chmod(self.name, stat.S_IMODE(mode), dir_fd=self.folder, follow_symlinks=False)
        except (NotImplementedError, ValueError):
            raise OSError(errno.EOPNOTSUPP, "its mode can't be changed without following a link") from None

    def move_to(self, other: "SafePath") -> None:
        os.rename(self.name, other.name, src_dir_fd=self.folder, dst_dir_fd=other.folder)

    def remove(self, is_folder: bool = False) -> None:
        (os.rmdir if is_folder else os.unlink)(self.name, dir_fd=self.folder)


def state_of(path: str, with_checksum: bool = False) -> FileState | None:
    try:
        with SafePath(path) as place:
            state = place.state()
            if with_checksum and state and is_summed(path, state):
                with suppress(PermissionError), place.open() as file:
                    return state._replace(detail=checksum(file))
            return state
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        return None


def is_summed(path: str, state: FileState) -> bool:
    """Whether a file is told from its other versions by content. The rest go by size and time."""
    return stat.S_ISREG(state.mode) and state.size <= _LARGEST_SUMMED and not BULK.search(path)


def checksum(file: BinaryIO) -> str:
    """It only has to notice an honest edit, and hashlib would make every supervisor larger."""
    first, second = 0, 1
    while piece := file.read(1 << 20):
        first, second = zlib.crc32(piece, first), zlib.adler32(piece, second)
    return f"{first:08x}{second:08x}"


def is_same(one: FileState | None, other: FileState | None) -> bool:
    if one is None or other is None or one.mode != other.mode:
        return one == other
    if one.detail and other.detail:
        return (one.size, one.detail) == (other.size, other.detail)
    return (one.size, one.modified) == (other.size, other.modified)


def tree_of(path: str) -> Iterator[tuple[str, FileState]]:
    """What is at the path and below it, parents first. Each comes as the ending to add to `path`."""
    waiting = [""]
    for ending in waiting:
        try:
            with SafePath(path + ending) as place:
                if (state := place.state()) is None:
                    continue
                yield ending, state
                if stat.S_ISDIR(state.mode):
                    waiting += [f"{ending}/{name}" for name in place.names()]
        except OSError:
            pass


def remove_tree(path: str) -> None:
    """Remove `path` however deep or locked it is. No process may still be writing there."""
    try:
        folder = _enter(path, None)
    except FileNotFoundError:
        return
    # One descriptor walks down and back up, so neither depth nor path length is a limit.
    trail: list[tuple[str, list[str]]] = []
    try:
        waiting = _remove_files(folder)
        while waiting or trail:
            if waiting:
                name = waiting.pop()
                trail.append((name, waiting))
                folder, left = _enter(name, folder), folder
                os.close(left)
                waiting = _remove_files(folder)
            else:
                name, waiting = trail.pop()
                folder, left = os.open("..", os.O_RDONLY, dir_fd=folder), folder
                os.close(left)
                os.rmdir(name, dir_fd=folder)
    finally:
        os.close(folder)
    os.rmdir(path)


def _enter(name: str, parent: int | None) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = os.open(name, flags, dir_fd=parent)
    except PermissionError:
        os.chmod(name, 0o700, dir_fd=parent)
        folder = os.open(name, flags, dir_fd=parent)
    if os.fstat(folder).st_mode & 0o700 != 0o700:
        os.fchmod(folder, 0o700)
    return folder


def _remove_files(folder: int) -> list[str]:
    """Unlink all but the subfolders, and return their names."""
    subfolders = []
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            subfolders.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=folder)
    return subfolders
