"""The daemon's lock and socket."""

import fcntl
import os
import socket
import time
from contextlib import suppress

from ctxbox.paths import Paths, make_private_dir
from ctxboxd.support.files import inode_of


class Claim:
    """The lock and socket that make this process the user's only daemon. Call its methods from a thread."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._lock = -1
        self._bound: int | None = None

    def acquire(self, patience: float) -> bool:
        make_private_dir(self._paths.data)
        lock = os.open(self._paths.lock, os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    os.close(lock)
                    return False
                time.sleep(0.01)
        # The width is fixed, so that a reader never sees part of an older pid.
        with suppress(OSError):
            os.pwrite(lock, b"%10d\n" % os.getpid(), 0)
        self._lock = lock
        return True

    def bind(self) -> socket.socket:
        path = self._paths.socket
        make_private_dir(os.path.dirname(path))
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen(1024)
        self._bound = inode_of(path)
        return listener

    def holds_lock(self) -> bool:
        """Returns False once the data folder has been deleted, since another daemon may then start."""
        return inode_of(self._paths.lock) == os.fstat(self._lock).st_ino

    def lost_socket(self) -> bool:
        return self._bound is not None and inode_of(self._paths.socket) != self._bound

    def unbind(self) -> None:
        if self._bound is not None and self.holds_lock() and not self.lost_socket():
            with suppress(OSError):
                os.unlink(self._paths.socket)
        self._bound = None
