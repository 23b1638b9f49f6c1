"""The daemon's lock and its listening socket, which it either binds itself or takes from a service manager."""

import fcntl
import os
import socket
import time
from contextlib import suppress

from ctxbox.paths import Paths, make_private_dir
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import inode_of

_SD_LISTEN_FDS_START = 3


class DaemonLock:
    """The lock and socket that make this process the user's only daemon. Call its methods from a thread."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._lock = -1
        self._socket_inode: int | None = None

    def acquire(self, timeout: float) -> bool:
        """Takes the lock and writes this process's pid in it. Returns False if another daemon keeps it."""
        make_private_dir(self._paths.data)
        lock = os.open(self._paths.lock, os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + timeout
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    os.close(lock)
                    return False
                time.sleep(0.01)
        # The width is fixed, so that a reader never sees part of an older pid. A full disk mustn't stop the start.
        with logging_failure("writing the daemon's pid"):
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
        self._socket_inode = inode_of(path)
        return listener

    def holds_lock(self) -> bool:
        """Returns False once the data folder has been deleted, since another daemon may then start."""
        return inode_of(self._paths.lock) == os.fstat(self._lock).st_ino

    def lost_socket(self) -> bool:
        """Returns whether the socket that this process bound has been deleted or replaced."""
        return self._socket_inode is not None and inode_of(self._paths.socket) != self._socket_inode

    def unbind(self) -> None:
        """Removes the socket, unless it is now another daemon's or a service manager's."""
        if self._socket_inode is not None and self.holds_lock() and not self.lost_socket():
            with logging_failure("removing the socket", expected=(FileNotFoundError,)):
                os.unlink(self._paths.socket)
        self._socket_inode = None


def from_systemd() -> socket.socket | None:
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()) or not count.isdigit() or not int(count):
        return None
    os.set_inheritable(_SD_LISTEN_FDS_START, False)
    return socket.socket(fileno=_SD_LISTEN_FDS_START)


def from_launchd() -> socket.socket:
    import ctypes

    system = ctypes.CDLL(None)
    descriptors = ctypes.POINTER(ctypes.c_int)()
    count = ctypes.c_size_t()
    if code := system.launch_activate_socket(b"Listener", ctypes.byref(descriptors), ctypes.byref(count)):
        raise OSError(code, f"launchd passed no socket: {os.strerror(code)}")
    listener = socket.socket(fileno=descriptors[0])
    listener.set_inheritable(False)
    system.free(descriptors)
    return listener


def notify_ready() -> None:
    """Tells systemd that the daemon is ready, as sd_notify(3) does."""
    if not (address := os.environ.pop("NOTIFY_SOCKET", "")):
        return
    if address.startswith("@"):  # An abstract socket.
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, logging_failure("notifying systemd"):
        manager.sendto(b"READY=1", address)
