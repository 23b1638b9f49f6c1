"""Tells a checkpoint which paths to look at again, so that its cost follows the changes and not the tree.

A watcher may name too much, but never too little: when in doubt it asks for a walk. Use each from one thread at a time.
"""

import errno
import os
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import watchfiles

from ctxbox.system import SYSTEM
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.mounts import reports_every_change

_MARKER_SECONDS = 0.5
# FSEvents drops events in a flood, and watchfiles doesn't pass that on.
_FLOOD_EVENTS = 1000


class Watcher:
    """This base class knows of no events, and so asks for a walk each time. It suits a network drive."""

    # Whether `changed_paths` is cheap enough to ask while nobody waits for it.
    has_events = False

    def changed_paths(self, is_exact: bool) -> set[str] | None:
        """Returns the paths that may have changed since the last call, or None for all. A folder includes its content.

        Without `is_exact`, the answer may leave out paths that the next exact one will have.
        """
        return None if is_exact else set()

    def add(self, folder: str) -> None:
        """Is told of each folder just before it is listed."""

    def remove(self, folder: str) -> None:
        """Is told of each folder that has gone."""

    def close(self) -> None:
        pass


@cache
def _max_watches() -> int:
    """Returns how many watches all checkpoints may use. The rest are for the rules and the user's other programs."""
    with logging_failure("reading the limit on watches", UNREADABLE):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
    return 2000


class InotifyWatcher(Watcher):
    """Linux queues an event before the syscall that caused it returns, so an empty queue means that all is known."""

    has_events = True
    # The watches of all instances.
    _total = 0
    _total_lock = threading.Lock()

    def __init__(self) -> None:
        from inotify_simple import INotify, flags

        self._queue, self._flags = INotify(nonblocking=True), flags
        self._mask = (
            flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE_SELF | flags.MOVE_SELF
            | flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB | flags.ONLYDIR | flags.DONT_FOLLOW | flags.EXCL_UNLINK
        )  # fmt: skip
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._unwatched: set[str] = set()

    def changed_paths(self, is_exact: bool) -> set[str] | None:
        paths = set(self._unwatched) if is_exact else set()
        has_overflowed = False
        for event in self._queue.read(timeout=0):
            has_overflowed |= bool(event.mask & self._flags.Q_OVERFLOW)
            if folder := self._folders.get(event.wd):
                paths.add(f"{folder}/{event.name}" if event.name else folder)
                if event.mask & self._flags.IGNORED:
                    self._forget(event.wd)
        return None if has_overflowed else paths

    def add(self, folder: str) -> None:
        try:
            if self._total >= _max_watches() and folder not in self._watches:
                raise OSError(errno.ENOSPC, "out of watches")
            watch = self._queue.add_watch(folder, self._mask)
        except OSError:  # Whatever the cause, the folder is then listed at each checkpoint.
            self._unwatched.add(folder)
            return
        if self._watches.get(folder, watch) != watch:
            self.remove(folder)
        # A folder that was moved keeps its watch.
        self._forget(watch)
        self._folders[watch], self._watches[folder] = folder, watch
        self._unwatched.discard(folder)
        self._count(1)

    def remove(self, folder: str) -> None:
        self._unwatched.discard(folder)
        if watch := self._watches.get(folder):
            self._forget(watch)
            # EINVAL means that the watch has already ended with its folder.
            with logging_failure("removing a watch", errnos=(errno.EINVAL,)):
                self._queue.rm_watch(watch)

    def close(self) -> None:
        self._count(-len(self._folders))
        self._queue.close()

    def _forget(self, watch: int) -> None:
        if folder := self._folders.pop(watch, None):
            del self._watches[folder]
            self._count(-1)

    @classmethod
    def _count(cls, change: int) -> None:
        with cls._total_lock:
            cls._total += change


_Events = Generator[set[tuple[watchfiles.Change, str]], None, None]


class MarkerWatcher(Watcher):
    """On macOS events come late, but in order. So this writes a marker file, and waits for the marker's own event."""

    has_events = True

    def __init__(self, tops: Sequence[str], marker_folder: str) -> None:
        self._folders, self._marker = (*tops, marker_folder), f"{marker_folder}/marker-{os.urandom(4).hex()}"
        self._markers_written = 0
        self._inodes: list[int] = []
        # watchfiles can lose an event that comes while it hands others over. So the stream for exact answers is read
        # only between steps, and a second one serves in the meantime.
        self._streams: dict[bool, _Events] = {}

    def changed_paths(self, is_exact: bool) -> set[str] | None:
        try:
            if not is_exact:
                return {path for _, path in next(self._streams[False])} if self._streams else set()
            inodes = [os.stat(folder).st_ino for folder in self._folders]
            if self._streams and inodes == self._inodes:
                return self._paths_until_marker()
            self._inodes, self._streams = inodes, {True: self._start(), False: self._start()}
        except (OSError, RuntimeError, ValueError, StopIteration):
            self.close()  # A folder has gone, or a name isn't UTF-8. The next exact call starts afresh.
        return None if is_exact else set()

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def _start(self) -> _Events:
        stream = watchfiles.watch(
            *self._folders,
            watch_filter=None,
            debounce=1,
            step=1,
            rust_timeout=1,
            yield_on_timeout=True,
            force_polling=False,
        )
        next(stream)  # The watch begins with the first read.
        return stream

    def _paths_until_marker(self) -> set[str] | None:
        self._markers_written += 1
        marker = Path(f"{self._marker}-{self._markers_written}")
        paths: set[str] = set()
        deadline = time.monotonic() + _MARKER_SECONDS
        marker.touch(0o600)
        try:
            while str(marker) not in paths:
                if time.monotonic() > deadline:
                    return None
                paths.update(path for _, path in next(self._streams[True]))
        finally:
            with suppress(FileNotFoundError):
                marker.unlink()
        return paths if len(paths) < _FLOOD_EVENTS else None


def watcher_for(tops: Sequence[str], marker_folder: str) -> Watcher:
    """Returns the best watcher for these folders. `marker_folder` is one of ctxbox's own, for its marker files."""
    with logging_failure("starting to watch a checkout"):
        if not all(map(reports_every_change, tops)):
            return Watcher()
        if SYSTEM.has_proc:
            return InotifyWatcher()
        os.makedirs(marker_folder, mode=0o700, exist_ok=True)
        # Events are in order only within one disk.
        if len({os.stat(folder).st_dev for folder in (*tops, marker_folder)}) == 1:
            return MarkerWatcher(tops, marker_folder)
    return Watcher()
