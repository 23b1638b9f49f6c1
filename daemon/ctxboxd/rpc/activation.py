"""Taking the socket from a service manager, and telling it when the daemon is ready."""

import os
import socket
from contextlib import suppress

_FIRST_PASSED = 3


def from_systemd() -> socket.socket | None:
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()) or not count.isdigit() or not int(count):
        return None
    os.set_inheritable(_FIRST_PASSED, False)
    return socket.socket(fileno=_FIRST_PASSED)


def from_launchd() -> socket.socket:
    import ctypes

    system = ctypes.CDLL(None)
    descriptors, count = ctypes.POINTER(ctypes.c_int)(), ctypes.c_size_t()
    if code := system.launch_activate_socket(b"Listener", ctypes.byref(descriptors), ctypes.byref(count)):
        raise OSError(code, f"launchd passed no socket: {os.strerror(code)}")
    listener = socket.socket(fileno=descriptors[0])
    listener.set_inheritable(False)
    system.free(descriptors)
    return listener


def notify_ready() -> None:
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
