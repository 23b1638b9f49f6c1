"""Tells one version of a file from another, and keeps the earlier versions of one run's files within a byte limit.

Versions are compared by checksum where that is cheap, and otherwise by size and time.
"""

import fcntl
import heapq
import os
import stat
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.safe_path import NOT_THERE, FileState, SafePath

_MAX_CHECKSUMMED_BYTES = 4 << 20


def is_bulk(path: str, root: str) -> bool:
    """Whether tools write the file, and so many others beside it that reading them all would cost too much."""
    return "/.git/objects/" in path or is_rebuildable(path.removeprefix(root))


def is_checksummed(path: str, state: FileState, root: str) -> bool:
    return stat.S_ISREG(state.mode) and state.size <= _MAX_CHECKSUMMED_BYTES and not is_bulk(path, root)


def checksum(file: BinaryIO) -> str:
    """It only has to notice an honest edit, and importing hashlib would make every supervisor larger."""
    crc, adler = 0, 1
    while piece := file.read(1 << 20):
        crc, adler = zlib.crc32(piece, crc), zlib.adler32(piece, adler)
    return f"{crc:08x}{adler:08x}"


def current_state(path: str, root: str) -> FileState | None:
    """Returns what is at the path now, with its checksum if it gets one. `root` is the workspace."""
    try:
        with SafePath(path) as entry:
            state = entry.state()
            if state and is_checksummed(path, state, root):
                with suppress(PermissionError), entry.open() as file:
                    return state._replace(detail=checksum(file))
            return state
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return None


def is_same(one: FileState | None, other: FileState | None) -> bool:
    if one is None or other is None or one.mode != other.mode:
        return one == other
    if one.detail and other.detail:
        return (one.size, one.detail) == (other.size, other.detail)
    return (one.size, one.modified) == (other.size, other.modified)


def has_same_content(one: FileState | None, other: FileState | None) -> bool:
    """Whether two regular files differ in their mode at most."""
    return bool(one and other and stat.S_ISREG(other.mode) and is_same(one, other._replace(mode=one.mode)))


# Takes paths, and returns the files and folders among or above them that git ignores.
FindIgnored = Callable[[list[str]], list[str]]

FICLONE = 0x40049409
_BLOCK_BYTES = 4096
# A write in place may change just one page of a database, so its backup may take only this share of the limit.
_MAX_SHARE_FOR_COPY = 0.25


def copy_content(source: BinaryIO, target: BinaryIO) -> None:
    try:
        fcntl.ioctl(target, FICLONE, source.fileno())
    except OSError:  # Most file systems can't clone, and each says so with another errno.
        while piece := source.read(1 << 20):
            target.write(piece)
        target.flush()


def copy_file(source: BinaryIO, path: str, modified: int) -> None:
    """Copies to a new file. That gets the original's time last of all, so a partial copy never passes `is_intact`."""
    with open(path, "xb") as target:
        try:
            copy_content(source, target)
            os.utime(target.fileno(), ns=(modified, modified))
        except OSError:
            os.unlink(path)
            raise


def is_intact(backup: str, state: FileState) -> bool:
    """Whether a backup still has that content. Someone may have written to it through another hard link."""
    with logging_failure("checking a backup", UNREADABLE):
        status = os.lstat(backup)
        return stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mtime_ns) == (state.size, state.modified)
    return False


class _Priority(NamedTuple):
    """The backup with the lowest priority is dropped first: ignored files before others, and large before small."""

    is_unignored: bool
    minus_size: int


class Backups:
    """The backups of one run. Each is a file that is named after its number."""

    def __init__(self, folder: str, root: str, max_bytes: int, find_ignored: FindIgnored) -> None:
        self._folder, self._root, self._max_bytes, self._find_ignored = folder, root, max_bytes, find_ignored
        self._free_bytes = max_bytes
        # Ranking asks the daemon what git ignores, so it waits until space runs out. These are (path, size, number).
        self._unranked: list[tuple[str, int, int]] = []
        self._heap: list[tuple[_Priority, int]] = []
        self._ignored: set[str] = set()
        # The number of each backup that is a hard link, by inode.
        self._linked: dict[int, int] = {}

    def keep(self, number: int, path: str, entry: SafePath, state: FileState, is_being_removed: bool) -> None:
        """Backs a file up, if there is space. One that is about to be removed needs only a hard link."""
        size = max(state.size, _BLOCK_BYTES)
        links = os.lstat(entry.name, dir_fd=entry.folder).st_nlink
        may_link = is_being_removed and (links == 1 or is_bulk(path, self._root))
        may_copy = is_being_removed or state.size <= self._max_bytes * _MAX_SHARE_FOR_COPY
        if not may_copy or not self._make_space(path, size):
            return
        if not (may_link and self._link(number, entry, state)):
            with entry.open() as source:
                copy_file(source, f"{self._folder}/{number}", state.modified)
        self._free_bytes -= size
        self._unranked.append((path, size, number))

    def detach_from(self, inode: int) -> None:
        """Turns a hard-linked backup into a copy, before the same file is written under another name."""
        if (number := self._linked.pop(inode, None)) is not None:
            with suppress(FileNotFoundError), open(f"{self._folder}/{number}", "rb") as source:
                self.drop(number)
                copy_file(source, f"{self._folder}/{number}", os.fstat(source.fileno()).st_mtime_ns)

    def drop(self, number: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{number}")

    def _link(self, number: int, entry: SafePath, state: FileState) -> bool:
        try:
            os.link(entry.name, f"{self._folder}/{number}", src_dir_fd=entry.folder, follow_symlinks=False)
        except OSError:
            return False  # ctxbox's data is on another file system, or this one has no hard links.
        self._linked[state.inode] = number
        return True

    def _make_space(self, path: str, size: int) -> bool:
        """Drops backups of lower priority, if that frees enough for this one. Returns whether it fits."""
        if size <= self._free_bytes or size > self._max_bytes:
            return size <= self._free_bytes
        if unknown := list(filter(self._is_unignored, [path, *(name for name, _, _ in self._unranked)])):
            self._ignored.update(self._find_ignored(unknown))
        for name, kept_size, number in self._unranked:
            heapq.heappush(self._heap, (_Priority(self._is_unignored(name), -kept_size), number))
        self._unranked = []
        wanted, victims, freed = _Priority(self._is_unignored(path), -size), [], 0
        while self._free_bytes + freed < size and self._heap and self._heap[0][0] < wanted:
            victims.append(victim := heapq.heappop(self._heap))
            freed -= victim[0].minus_size
        if self._free_bytes + freed < size:
            for victim in victims:
                heapq.heappush(self._heap, victim)
            return False
        for _, number in victims:
            self.drop(number)
        self._free_bytes += freed
        return True

    def _is_unignored(self, path: str) -> bool:
        while path and path not in self._ignored:
            path = path.rpartition("/")[0]
        return not path
