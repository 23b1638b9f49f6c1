"""Tells which of the files that a job writes someone else has written too. It runs in the job's supervisor.

The job stops at each syscall that opens a file for writing, or that makes or removes a name. inotify reports the same
things whoever does them. So any event beyond those that the job's own calls account for is someone else's.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from ctxboxd.support import kernel
from ctxboxd.support.safe_path import UNREACHABLE

IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
IN_Q_OVERFLOW, IN_ONLYDIR, IN_EXCL_UNLINK, IN_ISDIR = 0x4000, 0x0100_0000, 0x0400_0000, 0x4000_0000
_MASK = IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE | IN_ONLYDIR | IN_EXCL_UNLINK
_EVENT = struct.Struct("=iIII")


class _Account:
    """How many events of each kind the job's calls may still bring for one name in one folder."""

    __slots__ = ("arrivals", "closes", "path", "removals")

    def __init__(self, path: str) -> None:
        self.path = path
        self.closes = self.arrivals = self.removals = 0


class ConcurrentWrites:
    def __init__(self) -> None:
        # The inotify queue. It stays open to the end, since closing one takes milliseconds.
        self.queue: int | None = None
        self._accounts: dict[tuple[int, bytes], _Account] = {}
        # The paths that someone else has written since the job first did.
        self.shared: set[str] = set()
        # Those of them that have been written since the change log last looked.
        self.unseen: set[str] = set()
        # False once an event may have been missed.
        self.has_seen_all = True

    def reset(self) -> None:
        """Starts afresh, for a session's next call."""
        self.read_events()
        self._accounts, self.shared, self.unseen, self.has_seen_all = {}, set(), set(), True

    def expect(self, path: str, closes: int = 0, arrivals: int = 0, removals: int = 0) -> None:
        """Call this while the job is stopped, before the file is backed up."""
        if account := self._account(path):
            account.closes += closes
            account.arrivals += arrivals
            account.removals += removals

    def expect_move(self, old: str, new: str, is_top: bool) -> None:
        """Notes a rename of the file itself or, without `is_top`, of a folder above it."""
        source = self._account(old)
        if old in self.shared:
            self.shared.add(new)
        if source and is_top:
            source.removals += 1
            # A file that is still open is closed under its new name.
            self.expect(new, closes=source.closes, arrivals=1)
        elif source:
            source.path = new

    def read_events(self) -> None:
        for watch, mask, name in self._events():
            if mask & IN_Q_OVERFLOW:
                self.has_seen_all = False
            if mask & IN_ISDIR or not (account := self._accounts.get((watch, name))):
                continue
            if mask & IN_CLOSE_WRITE:
                account.closes -= 1
            elif mask & (IN_CREATE | IN_MOVED_TO):
                account.arrivals -= 1
            else:
                account.removals -= 1
            if min(account.closes, account.arrivals, account.removals) < 0:
                self.shared.add(account.path)
                self.unseen.add(account.path)
                # What someone else did must not use up the events of the job's later calls.
                account.closes, account.arrivals = max(account.closes, 0), max(account.arrivals, 0)
                account.removals = max(account.removals, 0)

    def _account(self, path: str) -> _Account | None:
        folder, _, name = os.fsencode(path).rpartition(b"/")
        try:
            if self.queue is None:
                self.queue = kernel.inotify_init()
            watch = kernel.inotify_add_watch(self.queue, folder, _MASK)
        except OSError as error:
            # If the folder can't be reached, the job's call fails too. Otherwise the user is out of watches.
            self.has_seen_all &= error.errno in UNREACHABLE
            return None
        # What happened to the file before now is in its backup, or has been accounted for.
        self.read_events()
        account = self._accounts.get((watch, name)) or self._accounts.setdefault((watch, name), _Account(path))
        account.path = path
        return account

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(BlockingIOError):
            while self.queue is not None:
                data, offset = os.read(self.queue, 1 << 14), 0
                while offset < len(data):
                    watch, mask, _, size = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + size
                    yield watch, mask, data[offset - size : offset].rstrip(b"\0")
                if len(data) < 1 << 13:
                    return
