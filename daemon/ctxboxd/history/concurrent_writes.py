"""Tells which of the files that a job writes someone else has written too. It runs in the job's supervisor.

The job stops at each syscall that opens a file for writing, or that makes or removes a name. inotify reports the same
things whoever does them. So any event beyond those that the job's own calls account for is someone else's.
"""

import io
import struct

from ctxboxd.support import kernel
from ctxboxd.support.safe_path import UNREACHABLE

IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
IN_Q_OVERFLOW, IN_ONLYDIR, IN_EXCL_UNLINK, IN_ISDIR = 0x4000, 0x0100_0000, 0x0400_0000, 0x4000_0000
_MASK = IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE | IN_ONLYDIR | IN_EXCL_UNLINK
_EVENT = struct.Struct("=iIII")
_EVENT_BYTES = _EVENT.size


class _Account:
    """How many events of each kind the job's calls may still bring for one name in one folder."""

    path = ""
    closes = arrivals = removals = 0

    def settle(self, mask: int) -> bool:
        """Takes an event off the account. Returns False if none of its kind was expected."""
        if mask & IN_CLOSE_WRITE:
            if is_expected := self.closes > 0:
                self.closes -= 1
        elif mask & (IN_CREATE | IN_MOVED_TO):
            if is_expected := self.arrivals > 0:
                self.arrivals -= 1
        elif is_expected := self.removals > 0:
            self.removals -= 1
        return is_expected


class ConcurrentWrites:
    def __init__(self) -> None:
        # The inotify queue. It stays open to the end, since closing one takes milliseconds.
        self.queue: int | None = None
        # Read through this, an empty queue gives None, which is much quicker than an exception.
        self._reader: io.FileIO | None = None
        self._accounts: dict[tuple[int, bytes], _Account] = {}
        # The folder that was watched last, and its watch. Most writes go to the same folder as the one before.
        self._folder, self._watch = b"", 0
        # The paths that someone else has written since the job first did.
        self.shared: set[str] = set()
        # Those of them that have been written since the change log last looked.
        self.unseen: set[str] = set()
        # False once an event may have been missed.
        self.has_seen_all = True

    def reset(self) -> None:
        """Starts afresh, for a session's next call."""
        self.catch_up()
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

    def catch_up(self) -> None:
        """Reads the waiting events. Call this every millisecond or so, since anyone may replace a watched folder."""
        self.forget_folders()
        self._read_events()

    def forget_folders(self) -> None:
        """Call this once all is noted of a call that may put another folder at some path."""
        self._folder = b""

    def _account(self, path: str) -> _Account | None:
        folder, _, name = path.encode(kernel.PATH_ENCODING, "surrogateescape").rpartition(b"/")
        if folder != self._folder or not folder:
            try:
                if self.queue is None:
                    self.queue = kernel.inotify_init()
                    self._reader = io.FileIO(self.queue, closefd=False)
                self._watch, self._folder = kernel.inotify_add_watch(self.queue, folder, _MASK), folder
            except OSError as error:
                # If the folder can't be reached, the job's call fails too. Otherwise the user is out of watches.
                self.has_seen_all &= error.errno in UNREACHABLE
                self._folder = b""
                return None
        # What happened to the file before now is in its backup, or has been accounted for.
        self._read_events()
        if (account := self._accounts.get(key := (self._watch, name))) is None:
            account = self._accounts[key] = _Account()
        account.path = path
        return account

    def _read_events(self) -> None:
        while self._reader and (data := self._reader.read(1 << 14)):
            end, length = 0, len(data)
            while end < length:
                watch, mask, _, size = _EVENT.unpack_from(data, end)
                end += _EVENT_BYTES + size
                account = self._accounts.get((watch, data[end - size : end].rstrip(b"\0")))
                if account and not mask & IN_ISDIR:
                    if not account.settle(mask):
                        self.shared.add(account.path)
                        self.unseen.add(account.path)
                elif mask & IN_Q_OVERFLOW:
                    self.has_seen_all = False
            if end < 1 << 13:
                return
