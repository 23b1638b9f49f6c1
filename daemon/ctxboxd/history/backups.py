"""Keeps the earlier content of the files that one run changes, within a byte limit."""

import fcntl
import heapq
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.history.checksums import is_bulk
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.safe_path import FileState, SafePath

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
