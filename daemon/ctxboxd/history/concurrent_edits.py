"""Tells whether a path is as the job left it, or someone else has changed it while the job ran on."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from ctxboxd.support.kernel import has_writers
from ctxboxd.support.safe_path import BULK, FileState, SafePath, checksum, is_same, is_summed

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def _inode(state: FileState | None) -> int:
    return state.inode if state else 0


class ConcurrentEdits:
    """The job stops before a write and not after it, so each file is looked at again once it has been closed."""

    def __init__(self) -> None:
        # The inodes that a path can have if nobody else replaces it. 0 stands for no file.
        self._inodes: dict[str, tuple[int, int]] = {}
        # The files that are still to be looked at, each as it was when the job last stopped at it.
        self._unread: dict[str, FileState | None] = {}
        self._as_left: dict[str, FileState] = {}
        self._pause, self.next_look = _SHORTEST_PAUSE, math.inf

    def changing(self, path: str, now: FileState | None) -> None:
        """The job is about to write the file in place, or to create it."""
        if now:
            self.replacing(path, now, now)
        else:
            self._inodes.pop(path, None)
            self._look_later(path, None)

    def replacing(self, path: str, now: FileState | None, by: FileState | None) -> None:
        """The call may fail, so the path can end as either."""
        self._inodes[path] = _inode(now), _inode(by)
        self._look_later(path, now)
        if by is None:
            self._unread.pop(path, None)

    def _look_later(self, path: str, now: FileState | None) -> None:
        if "/.git/" not in path and not BULK.search(path):
            if self.next_look == math.inf or self._pause > _SHORTEST_PAUSE:
                self._pause, self.next_look = _SHORTEST_PAUSE, time.monotonic() + _SHORTEST_PAUSE
            self._as_left.pop(path, None)
            self._unread[path] = now

    def look(self, is_job_waiting: Callable[[], object]) -> None:
        for path in list(self._unread):
            if is_job_waiting():
                break
            earlier = self._unread.pop(path)
            with suppress(OSError):
                if not self._read(path, earlier):
                    self._unread[path] = earlier
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self.next_look = time.monotonic() + self._pause if self._unread else math.inf

    def _read(self, path: str, earlier: FileState | None) -> bool:
        """Gives False if the job may not have finished with the file yet."""
        with SafePath(path) as place:
            if (now := place.state()) == earlier:
                return False
            if now and is_summed(path, now):
                with place.open() as file:
                    if has_writers(file.fileno()) or place.state() != now:
                        return False
                    self._as_left[path] = now._replace(detail=checksum(file))
        return True

    def is_jobs(self, path: str, final: FileState | None) -> bool:
        if path in self._as_left and not is_same(self._as_left[path], final):
            return False
        return path not in self._inodes or _inode(final) in self._inodes[path]
