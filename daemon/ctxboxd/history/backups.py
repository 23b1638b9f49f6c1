"""The earlier content of the files that one run changes, within a limit."""

import fcntl
import heapq
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from ctxboxd.support.safe_path import BULK, FileState, SafePath

# Given paths, it names those folders and files among or above them that a tool could make again.
FindRebuildable = Callable[[list[str]], list[str]]

_CLONE = 0x40049409
_BLOCK = 4096
# A write in place may change just a page of a database, so its copy may take only this share of the limit.
_LARGEST_COPY = 0.25


def copy_content(source: BinaryIO, target: BinaryIO) -> None:
    try:
        fcntl.ioctl(target, _CLONE, source.fileno())
    except OSError:
        while piece := source.read(1 << 20):
            target.write(piece)
        target.flush()


def copy_file(source: BinaryIO, path: str, modified: int) -> None:
    """The copy gets the original's time last of all, so one that was cut short never passes for whole."""
    with open(path, "xb") as target:
        try:
            copy_content(source, target)
            os.utime(target.fileno(), ns=(modified, modified))
        except OSError:
            os.unlink(path)
            raise


class Backups:
    """Keeps each file under a number. When room runs out, rebuildable files go first, and large before small."""

    def __init__(self, folder: str, most_bytes: int, find_rebuildable: FindRebuildable) -> None:
        self._folder, self._most_bytes, self._find_rebuildable = folder, most_bytes, find_rebuildable
        self._room = most_bytes
        # Files are ranked only once room is short. In the heap, the first to go comes first.
        self._unranked: list[tuple[str, int, int]] = []
        self._ranked: list[tuple[bool, int, int]] = []
        self._rebuildable: set[str] = set()
        # The number of each file that is kept as a hard link, by inode.
        self._linked: dict[int, int] = {}

    def keep(self, number: int, path: str, place: SafePath, state: FileState, is_going: bool) -> None:
        """`is_going` says that the name is about to be removed, so that a hard link can save the content."""
        size = max(state.size, _BLOCK)
        links = os.lstat(place.name, dir_fd=place.folder).st_nlink
        may_link = is_going and (links == 1 or bool(BULK.search(path)))
        may_copy = is_going or state.size <= self._most_bytes * _LARGEST_COPY
        if not may_copy or not self._make_room(path, size):
            return
        if not (may_link and self._link(number, place, state)):
            with place.open() as source:
                copy_file(source, f"{self._folder}/{number}", state.modified)
        self._room -= size
        self._unranked.append((path, size, number))

    def unlink_from(self, inode: int) -> None:
        """A kept hard link must not see a write to the same file under another name."""
        if (number := self._linked.pop(inode, None)) is not None:
            with suppress(FileNotFoundError), open(f"{self._folder}/{number}", "rb") as source:
                self.drop(number)
                copy_file(source, f"{self._folder}/{number}", os.fstat(source.fileno()).st_mtime_ns)

    def drop(self, number: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{number}")

    def _link(self, number: int, place: SafePath, state: FileState) -> bool:
        try:
            os.link(place.name, f"{self._folder}/{number}", src_dir_fd=place.folder, follow_symlinks=False)
        except OSError:
            return False  # ctxbox's data is on another file system.
        self._linked[state.inode] = number
        return True

    def _make_room(self, path: str, size: int) -> bool:
        if size <= self._room or size > self._most_bytes:
            return size <= self._room
        if unknown := list(filter(self._is_own_work, [path, *(name for name, _, _ in self._unranked)])):
            self._rebuildable.update(self._find_rebuildable(unknown))
        for name, kept_size, number in self._unranked:
            heapq.heappush(self._ranked, (self._is_own_work(name), -kept_size, number))
        self._unranked = []
        rank, giving_way, freed = (self._is_own_work(path), -size), [], 0
        while self._room + freed < size and self._ranked and self._ranked[0][:2] < rank:
            giving_way.append(heapq.heappop(self._ranked))
            freed -= giving_way[-1][1]
        fits = self._room + freed >= size
        for entry in giving_way:
            if fits:
                self.drop(entry[2])
            else:
                heapq.heappush(self._ranked, entry)
        self._room += freed if fits else 0
        return fits

    def _is_own_work(self, path: str) -> bool:
        while path and path not in self._rebuildable:
            path = path.rpartition("/")[0]
        return not path


def is_intact(copy: str, state: FileState) -> bool:
    """Whether the kept file still has that content. Someone may have written to it through another hard link."""
    try:
        status = os.lstat(copy)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mtime_ns) == (
        state.size,
        state.modified,
    )
