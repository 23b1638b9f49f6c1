"""Keeps the earlier content of the files that one run changes, within a byte limit."""

import errno
import fcntl
import heapq
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple

from ctxboxd.history.versions import is_bulk
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.kernel import FICLONE
from ctxboxd.support.safe_path import FileState, SafePath

# Takes paths, and returns how much a backup of each is worth.
RankPaths = Callable[[list[str]], list[int]]

# Why a version of a file has no copy.
NoCopy = Literal[
    "", "too large", "too many", "store full", "disk full", "unreadable", "being written", "not yet", "skipped"
]

_BLOCK_BYTES = 4096
# How much a file's backup is worth: it can be rebuilt, a build probably made it, git may have it, or nothing else does.
REBUILDABLE, BUILD_OUTPUT, KNOWN_TO_GIT, IRREPLACEABLE = range(4)
# Copies leave this share of the disk free, or this many bytes if that is less.
_FREE_SHARE, _FREE_BYTES = 0.05, 1 << 30


def has_disk_space(folder: str, size: int) -> bool:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize - size >= min(disk.f_blocks * disk.f_frsize * _FREE_SHARE, _FREE_BYTES)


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
    """The backup with the lowest priority is dropped first: rebuildable files before others, and large before small."""

    rank: int
    minus_size: int


class Backups:
    """The backups of one run. Each is a file that is named after its number.

    A hard link takes no space that the file didn't, so a deleted file that is worth keeping is kept beyond the limit.
    """

    def __init__(self, folder: str, root: str, max_bytes: int, rank: RankPaths) -> None:
        self._folder, self._root, self._max_bytes, self._rank = folder, root, max_bytes, rank
        self._free_bytes = max_bytes
        # Ranking asks the daemon, so it waits until space runs out. These are (path, size, number).
        self._unranked: list[tuple[str, int, int]] = []
        self._heap: list[tuple[_Priority, int]] = []
        # The number of each backup that is a hard link, by inode.
        self._linked: dict[int, int] = {}
        # The backups that began as hard links, and those of files that were about to be removed.
        self._links: set[int] = set()
        self._of_removed: set[int] = set()
        # Why a backup isn't there, by number.
        self.missing: dict[int, NoCopy] = {}

    def keep(self, number: int, path: str, entry: SafePath, state: FileState, is_being_removed: bool) -> None:
        """Backs a file up, if there is space. One that is about to be removed needs only a hard link."""
        size = max(state.size, _BLOCK_BYTES)
        links = os.lstat(entry.name, dir_fd=entry.folder).st_nlink
        may_link = is_being_removed and (links == 1 or is_bulk(path, self._root))
        problem: NoCopy = "too large" if size > self._max_bytes else "store full"
        if self._make_space(path, size):
            problem = "" if may_link and self._link(number, entry, state) else self._copy(number, entry, state)
        if not problem:
            self._free_bytes -= size
            self._unranked.append((path, size, number))
        elif is_being_removed and self._rank_of(path) >= KNOWN_TO_GIT and self._link(number, entry, state):
            problem = ""
        self.missing.pop(number, None)
        if problem:
            self.missing[number] = problem
        elif is_being_removed:
            self._of_removed.add(number)

    @property
    def has_links(self) -> bool:
        """Whether any backup is the very file that it keeps."""
        return bool(self._linked)

    def is_irreplaceable(self, path: str) -> bool:
        return self._rank_of(path) == IRREPLACEABLE

    def detach_from(self, inode: int) -> None:
        """Turns a hard-linked backup into a copy, before the same file is written under another name."""
        if (number := self._linked.pop(inode, None)) is not None:
            with suppress(FileNotFoundError), open(f"{self._folder}/{number}", "rb") as source:
                self.drop(number)
                self.missing[number] = "too large"
                status = os.fstat(source.fileno())
                if status.st_size <= self._max_bytes and has_disk_space(self._folder, status.st_size):
                    copy_file(source, f"{self._folder}/{number}", status.st_mtime_ns)
                    del self.missing[number]

    def drop(self, number: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{number}")

    def _rank_of(self, path: str) -> int:
        """With a limit of 0 the user wants no backups, so nothing is worth one."""
        return self._rank([path])[0] if self._max_bytes else REBUILDABLE

    def _copy(self, number: int, entry: SafePath, state: FileState) -> NoCopy:
        try:
            if not has_disk_space(self._folder, state.size):
                return "disk full"
            with entry.open() as source:
                copy_file(source, f"{self._folder}/{number}", state.modified)
        except OSError as error:
            return "unreadable" if error.errno in (errno.EACCES, errno.EINVAL, errno.EIO) else "disk full"
        return ""

    def _link(self, number: int, entry: SafePath, state: FileState) -> bool:
        try:
            os.link(entry.name, f"{self._folder}/{number}", src_dir_fd=entry.folder, follow_symlinks=False)
        except OSError:
            return False  # ctxbox's data is on another file system, or this one has no hard links.
        self._linked[state.inode] = number
        self._links.add(number)
        return True

    def _make_space(self, path: str, size: int) -> bool:
        """Drops backups of lower priority, if that frees enough for this one. Returns whether it fits."""
        if size <= self._free_bytes or size > self._max_bytes:
            return size <= self._free_bytes
        rank, *ranks = (min(rank, KNOWN_TO_GIT) for rank in self._rank([path, *(each[0] for each in self._unranked)]))
        for kept_rank, (_, kept_size, number) in zip(ranks, self._unranked, strict=True):
            if kept_rank < KNOWN_TO_GIT or number not in self._of_removed:
                heapq.heappush(self._heap, (_Priority(kept_rank, -kept_size), number))
            elif number in self._links:
                self._free_bytes += kept_size
        self._unranked = []
        wanted, victims, freed = _Priority(rank, -size), [], 0
        while self._free_bytes + freed < size and self._heap and self._heap[0][0] < wanted:
            victims.append(victim := heapq.heappop(self._heap))
            freed -= victim[0].minus_size
        if self._free_bytes + freed < size:
            for victim in victims:
                heapq.heappush(self._heap, victim)
            return False
        for _, number in victims:
            self.drop(number)
            self.missing[number] = "store full"
        self._free_bytes += freed
        return True
