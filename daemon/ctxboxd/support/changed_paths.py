"""Tells the history and the index which paths to look at again, so that their cost follows the changes, not the tree.

All who watch the same folders share one source of events, and each is told of every change once. A watcher may name
too much, but never too little: when in doubt it asks for a walk. Call all of this from a thread.
"""

import errno
import os
import threading
import time
from collections.abc import Generator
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
    """One reader's view of the changes. Without events, as on a network drive, it always asks for a walk."""

    def __init__(self, events: "_Events | None" = None, problem: str = "") -> None:
        self._events = events
        # Why some folders have no watch although their disk could report changes.
        self.problem = problem
        # These are changed only under the lock of the events.
        self.paths: set[str] = set()
        self.unwatched: set[str] = set()
        self.needs_walk = False

    @property
    def has_events(self) -> bool:
        """Whether `changed_paths` is cheap enough to ask while nobody waits for it."""
        return self._events is not None

    @property
    def misses_open_files(self) -> bool:
        """Whether a write is reported only once its file is closed, as on macOS."""
        return isinstance(self._events, _MarkedEvents)

    def changed_paths(self, is_exact: bool) -> set[str] | None:
        """Returns the paths that may have changed since the last call, or None for all. A folder includes its content.

        Without `is_exact`, the answer may leave out paths that the next exact one will have.
        """
        if not (events := self._events):
            return None if is_exact else set()
        with events.lock:
            events.read(is_exact)
            paths, needs_walk, self.paths, self.needs_walk = self.paths, self.needs_walk, set(), False
            return None if needs_walk else paths | self.unwatched if is_exact else paths

    def add(self, folder: str) -> None:
        """Is told of each folder just before it is listed."""
        if events := self._events:
            with events.lock:
                events.add(folder, self)

    def remove(self, folder: str) -> None:
        """Is told of each folder that has gone."""
        if events := self._events:
            with events.lock:
                events.remove(folder, self)

    def close(self) -> None:
        events, self._events = self._events, None
        if events:
            with _SHARED_LOCK, events.lock:
                events.leave(self)
                if not events.watchers:
                    del _SHARED[events.tops]
                    events.close()


class _Events:
    """The changes below some folders. Whoever reads them hands them to all watchers. Its callers hold `lock`."""

    def __init__(self, tops: tuple[str, ...]) -> None:
        self.tops = tops
        self.lock = threading.Lock()
        self.watchers: set[Watcher] = set()

    def read(self, is_exact: bool) -> None:
        raise NotImplementedError

    def add(self, folder: str, watcher: Watcher) -> None:
        pass

    def remove(self, folder: str, watcher: Watcher) -> None:
        pass

    def leave(self, watcher: Watcher) -> None:
        self.watchers.discard(watcher)

    def close(self) -> None:
        raise NotImplementedError

    def _ask_for_walks(self) -> None:
        for watcher in self.watchers:
            watcher.needs_walk = True


@cache
def _max_watches() -> int:
    """Returns how many watches all checkouts may use. The rest are for the rules and the user's other programs."""
    with logging_failure("reading the limit on watches", UNREADABLE):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
    return 2000


class _Inotify(_Events):
    """Linux queues an event before the syscall that caused it returns, so an empty queue means that all is known."""

    # The watches of all instances.
    _total = 0
    _total_lock = threading.Lock()

    def __init__(self, tops: tuple[str, ...]) -> None:
        from inotify_simple import INotify, flags

        super().__init__(tops)
        self._queue, self._flags = INotify(nonblocking=True), flags
        self._mask = (
            flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE_SELF | flags.MOVE_SELF
            | flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB | flags.ONLYDIR | flags.DONT_FOLLOW | flags.EXCL_UNLINK
        )  # fmt: skip
        # Each watch's folder, and the watchers that have added it.
        self._folders: dict[int, tuple[str, set[Watcher]]] = {}
        self._watches: dict[str, int] = {}

    def read(self, is_exact: bool) -> None:
        for event in self._queue.read(timeout=0):
            if event.mask & self._flags.Q_OVERFLOW:
                self._ask_for_walks()
            elif event.wd in self._folders:
                folder, watchers = self._folders[event.wd]
                for watcher in watchers:
                    watcher.paths.add(f"{folder}/{event.name}" if event.name else folder)
                if event.mask & self._flags.IGNORED:
                    self._forget(event.wd)

    def add(self, folder: str, watcher: Watcher) -> None:
        try:
            if self._total >= _max_watches() and folder not in self._watches:
                raise OSError(errno.ENOSPC, "out of watches")
            watch = self._queue.add_watch(folder, self._mask)
        except OSError as error:  # Whatever the cause, the folder is then listed each time.
            watcher.unwatched.add(folder)
            if error.errno == errno.ENOSPC:
                watcher.problem = "out of watches"
            return
        if (known := self._watches.get(folder)) != watch:
            # Another folder has taken this one's name, or this one was moved here and has kept its watch.
            if known:
                self._end(known, watcher)
            self._forget(watch, watcher)
            self._folders[watch], self._watches[folder] = (folder, set()), watch
            self._count(1)
        self._folders[watch][1].add(watcher)
        watcher.unwatched.discard(folder)

    def remove(self, folder: str, watcher: Watcher) -> None:
        watcher.unwatched.discard(folder)
        if watch := self._watches.get(folder):
            watchers = self._folders[watch][1]
            watchers.discard(watcher)
            if not watchers:
                self._end(watch, watcher)

    def leave(self, watcher: Watcher) -> None:
        super().leave(watcher)
        for folder in list(self._watches) if self.watchers else ():
            self.remove(folder, watcher)

    def close(self) -> None:
        self._count(-len(self._folders))
        self._queue.close()

    def _end(self, watch: int, aware: Watcher) -> None:
        self._forget(watch, aware)
        # EINVAL means that the watch has already ended with its folder.
        with logging_failure("removing a watch", errnos=(errno.EINVAL,)):
            self._queue.rm_watch(watch)

    def _forget(self, watch: int, aware: Watcher | None = None) -> None:
        """Drops a watch. Its unread events are lost, so all watchers but `aware` must look at its folder again."""
        if watch in self._folders:
            folder, watchers = self._folders.pop(watch)
            for watcher in watchers - {aware}:
                watcher.paths.add(folder)
            del self._watches[folder]
            self._count(-1)

    @classmethod
    def _count(cls, change: int) -> None:
        with cls._total_lock:
            cls._total += change


_Stream = Generator[set[tuple[watchfiles.Change, str]], None, None]


class _MarkedEvents(_Events):
    """On macOS events come late, but in order. So this writes a marker file, and waits for the marker's own event."""

    def __init__(self, tops: tuple[str, ...], marker_folder: str) -> None:
        super().__init__(tops)
        self._folders, self._marker = (*tops, marker_folder), f"{marker_folder}/marker-{os.urandom(4).hex()}"
        self._prefixes = tuple(f"{folder.rstrip('/')}/" for folder in self._folders)
        self._markers_written = 0
        self._inodes: list[int] = []
        # watchfiles can lose an event that comes while it hands others over. So there are two streams, which are never
        # read at the same moment. The first is read only for exact answers.
        self._streams: list[_Stream] = []

    def read(self, is_exact: bool) -> None:
        try:
            if is_exact and not self._read_until_marker():
                self._ask_for_walks()
            if self._streams:
                self._hand_out({path for _, path in next(self._streams[1])})
        except (OSError, RuntimeError, ValueError, StopIteration):
            self.close()  # A folder has gone, or a name isn't UTF-8. The next exact call starts afresh.
            self._ask_for_walks()

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def _hand_out(self, paths: set[str]) -> None:
        # FSEvents spells a path as the disk does. If a top was named in another case, no reader would know its paths.
        if not all(f"{path}/".startswith(self._prefixes) for path in paths):
            self._ask_for_walks()
        for watcher in self.watchers:
            watcher.paths.update(path for path in paths if not path.startswith(self._marker))

    def _start(self) -> _Stream:
        stream = watchfiles.watch(
            *self._folders,
            watch_filter=None,
            debounce=1,
            step=1,
            rust_timeout=1,
            yield_on_timeout=True,
            force_polling=False,  # On WSL it would poll.
        )
        next(stream)  # The watch begins with the first read.
        return stream

    def _read_until_marker(self) -> bool:
        """Returns whether every change until now is known."""
        inodes = [os.stat(folder).st_ino for folder in self._folders]
        if not self._streams or inodes != self._inodes:
            self.close()
            self._inodes, self._streams = inodes, [self._start(), self._start()]
            return False
        self._markers_written += 1
        marker = Path(f"{self._marker}-{self._markers_written}")
        paths: set[str] = set()
        deadline = time.monotonic() + _MARKER_SECONDS
        marker.touch(0o600)
        try:
            while str(marker) not in paths:
                if time.monotonic() > deadline:
                    return False
                paths.update(path for _, path in next(self._streams[0]))
        finally:
            with suppress(FileNotFoundError):
                marker.unlink()
        self._hand_out(paths)
        return len(paths) < _FLOOD_EVENTS


_SHARED: dict[tuple[str, ...], _Events] = {}
_SHARED_LOCK = threading.Lock()


def _new_events(tops: tuple[str, ...], marker_folder: str) -> _Events | None:
    if SYSTEM.has_proc:
        return _Inotify(tops)
    os.makedirs(marker_folder, mode=0o700, exist_ok=True)
    # Events are in order only within one disk.
    is_one_disk = len({os.stat(folder).st_dev for folder in (*tops, marker_folder)}) == 1
    return _MarkedEvents(tops, marker_folder) if is_one_disk else None


def watcher_for(tops: tuple[str, ...], data: str) -> Watcher:
    """Returns a watcher for these real paths and all below them. `data` is the project's folder in ctxbox's data."""
    try:
        if not all(map(reports_every_change, tops)):
            return Watcher()
        with _SHARED_LOCK:
            if not (events := _SHARED.get(tops) or _new_events(tops, f"{data}/markers")):
                return Watcher()
            _SHARED[tops] = events
            with events.lock:
                events.watchers.add(watcher := Watcher(events))
        return watcher
    except OSError as error:
        return Watcher(problem=error.strerror or str(error))
