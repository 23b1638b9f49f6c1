"""Reaches files by descriptor, never through a symlink, so that a job can't steer code outside the sandbox."""

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import open_without_links, os_error

_FOLDER_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_USERS_ATTRIBUTES = ("user.", "system.posix_acl_")
# The errors that mean that nothing can be reached at a path without following a symlink.
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# Those, and the errors of a path that is closed or too long. A job can cause any of them at will.
UNREACHABLE = (*NOT_THERE, errno.EACCES, errno.ENAMETOOLONG)


class FileState(NamedTuple):
    """What was at a path at one moment. Where there was nothing, None stands in its place."""

    mode: int
    size: int = 0
    modified: int = 0
    inode: int = 0
    # A symlink's target or, if one was worked out, a checksum of a file's content.
    detail: str = ""
    # Its access control list and extended attributes, as `SafePath.attributes` gives them, if those were read.
    attributes: str | None = None

    def with_detail(self, detail: str) -> "FileState":
        """This is done for each of a step's files, and `_replace` takes three times as long."""
        return FileState(self.mode, self.size, self.modified, self.inode, detail, self.attributes)

    @staticmethod
    def of(status: os.stat_result, read_link: Callable[[], str]) -> "FileState":
        if stat.S_ISDIR(status.st_mode):
            return FileState(status.st_mode)
        target = read_link() if stat.S_ISLNK(status.st_mode) else ""
        return FileState(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino, target)


class SafePath:
    """A name in a folder that is held open, so that renaming a parent can't redirect it. Use it in a `with` block."""

    __slots__ = ("folder", "name")

    def __init__(self, path: str, create_folders: bool = False) -> None:
        parent, _, self.name = path.rpartition("/")
        self.folder = _open_folder(parent or "/", create_folders)

    def __enter__(self) -> "SafePath":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)

    def state(self) -> FileState | None:
        try:
            status = os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None
        if stat.S_ISREG(status.st_mode):
            return FileState(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)
        return FileState.of(status, lambda: os.readlink(self.name, dir_fd=self.folder))

    def open(self, flags: int = os.O_RDONLY, mode: int = 0o600, buffering: int = 1 << 13) -> BinaryIO:
        """Opens a regular file only. A FIFO there is an error, not a hang."""
        descriptor = os.open(self.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=self.folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "not a regular file")
        return open(descriptor, "wb" if flags & os.O_WRONLY else "rb", buffering)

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

    def attributes(self) -> str | None:
        return attributes_of(f"/proc/self/fd/{self.folder}/{self.name}")

    def set_attributes(self, wanted: str | None) -> None:
        """Makes them as `attributes` once gave them. That may change the file's mode."""
        if wanted is None or (present := self.attributes()) in (None, wanted):
            return
        path = f"/proc/self/fd/{self.folder}/{self.name}"
        self.chmod(os.lstat(path).st_mode | stat.S_IWUSR)
        for item in (present or "").split():
            os.removexattr(path, bytes.fromhex(item.partition("=")[0]), follow_symlinks=False)
        for name, value in (map(bytes.fromhex, item.split("=")) for item in wanted.split()):
            os.setxattr(path, name, value, follow_symlinks=False)

    def move_to(self, other: "SafePath") -> None:
        os.rename(self.name, other.name, src_dir_fd=self.folder, dst_dir_fd=other.folder)

    def remove(self, is_folder: bool = False) -> None:
        (os.rmdir if is_folder else os.unlink)(self.name, dir_fd=self.folder)


def attributes_of(file: int | str) -> str | None:
    """Returns "NAME=VALUE" in hex for each attribute that a user can set, or None where they can't be read."""
    if sys.platform != "linux":
        return None
    follows = isinstance(file, int)  # Python allows nothing else with a descriptor.
    try:
        if not (names := os.listxattr(file, follow_symlinks=follows)):
            return ""
        names = sorted(name for name in names if name.startswith(_USERS_ATTRIBUTES))
        values = {os.fsencode(name): os.getxattr(file, name, follow_symlinks=follows) for name in names}
    except OSError:  # Whatever the cause, they are then unknown.
        return None
    return " ".join(f"{name.hex()}={value.hex()}" for name, value in values.items())


def _open_folder(path: str, create: bool) -> int:
    if (folder := open_without_links(-1, path, _FOLDER_FLAGS)) >= 0:
        return folder
    if -folder in NOT_THERE and not create:
        raise os_error(-folder)
    # Only Linux 5.6 and later have that syscall, and it can't make what is missing.
    folder = os.open("/", _FOLDER_FLAGS)
    for name in filter(None, path.split("/")):
        try:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                os.mkdir(name, dir_fd=folder)
            below = os.open(name, _FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        folder = below
    return folder


def state_of(path: str) -> FileState | None:
    try:
        with SafePath(path) as entry:
            return entry.state()
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return None


def tree_of(path: str) -> Iterator[tuple[str, FileState]]:
    """Yields what is at the path and below it, parents first. Each comes as the suffix to add to `path`."""
    suffixes = [""]
    for suffix in suffixes:
        with logging_failure("listing a tree", errnos=UNREACHABLE), SafePath(path + suffix) as entry:
            if (state := entry.state()) is None:
                continue
            yield suffix, state
            if stat.S_ISDIR(state.mode):
                suffixes += [f"{suffix}/{name}" for name in entry.names()]


def remove_tree(path: str) -> None:
    """Removes a folder, however deep it is and whatever its modes are. No process may still be writing there."""
    try:
        folder = _open_up(path, None)
    except FileNotFoundError:
        return
    # One descriptor walks down and back up, so neither depth nor path length is a limit.
    trail: list[tuple[str, list[str]]] = []
    try:
        subfolders = _remove_files(folder)
        while subfolders or trail:
            if subfolders:
                name = subfolders.pop()
                trail.append((name, subfolders))
                folder, previous = _open_up(name, folder), folder
                os.close(previous)
                subfolders = _remove_files(folder)
            else:
                name, subfolders = trail.pop()
                folder, previous = os.open("..", os.O_RDONLY, dir_fd=folder), folder
                os.close(previous)
                os.rmdir(name, dir_fd=folder)
    finally:
        os.close(folder)
    os.rmdir(path)


def _open_up(name: str, parent: int | None) -> int:
    """Opens a folder, and gives its owner full rights to it."""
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
    """Unlinks all but the subfolders, and returns their names."""
    subfolders = []
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            subfolders.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=folder)
    return subfolders
