"""Tells which names have come or gone in folders, with none still on its way. Call this from a thread.

The kernel queues an inotify event before the call that caused it returns, so an empty queue means that all is known.
watchfiles can't say that: it gathers events in a thread of its own.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ctxbox.system import SYSTEM

if TYPE_CHECKING:
    from inotify_simple import INotify

# It is given a folder, a name in it or "" for the folder itself, and whether that is a folder.
Listener = Callable[[str, str, bool], None]

# inotify's flags: a name is moved, made or removed, or the folder itself is; only of a folder, and not through a link.
_WANTED = 0xFC0 | 0x0300_0000
_OVERFLOW, _WATCH_ENDED, _IS_FOLDER = 0x4000, 0x8000, 0x4000_0000


class FolderEvents:
    """One queue for all listeners, which share the watch on a folder."""

    def __init__(self) -> None:
        # Listeners are called with this held.
        self.lock = threading.Lock()
        # How often events have been lost.
        self.losses = 0
        self._queue: INotify | None = None
        self._room: int | None = None
        self._listeners: dict[int, tuple[tuple[Listener, str], ...]] = {}

    def _open(self) -> int:
        """Gives the number of watches to use. The user's editor needs some too."""
        with suppress(OSError, ValueError):
            if SYSTEM.has_proc:
                from inotify_simple import INotify

                self._queue = INotify(nonblocking=True)
                with open("/proc/sys/fs/inotify/max_user_watches") as most:
                    return int(most.read()) // 2
        return 0

    def watch(self, folder: str, listener: Listener) -> int:
        """Gives the watch's number, or 0 if the folder can't be watched."""
        with self.lock:
            self._room = self._open() if self._room is None else self._room
            if self._queue is None or len(self._listeners) >= self._room:
                return 0
            try:
                number: int = self._queue.add_watch(folder, _WANTED)
            except OSError:
                return 0
            self._listeners[number] = (*self._listeners.get(number, ()), (listener, folder))
            return number

    def unwatch(self, number: int, folder: str, listener: Listener) -> None:
        with self.lock:
            others = [*self._listeners.pop(number, ())]
            with suppress(ValueError):
                others.remove((listener, folder))
            if others:
                self._listeners[number] = tuple(others)
            elif self._queue:
                with suppress(OSError):
                    self._queue.rm_watch(number)

    def catch_up(self) -> None:
        with self.lock:
            for number, flags, _, name in self._queue.read(timeout=0) if self._queue else ():
                self.losses += bool(flags & _OVERFLOW)
                for listener, folder in self._listeners.get(number, ()):
                    listener(folder, name, bool(flags & _IS_FOLDER))
                if flags & _WATCH_ENDED:
                    self._listeners.pop(number, None)
