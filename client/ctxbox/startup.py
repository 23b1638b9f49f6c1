"""Reaching the daemon's socket, and starting the daemon when nothing listens there."""

import os
import stat
import sys
import time
from _socket import AF_UNIX, SOCK_STREAM, socket

from ctxbox.paths import LOCATING_VARIABLES, Paths, make_private_dir
from ctxbox.system import SYSTEM

# The daemon outlives its first client, so it gets only what locates its own code, files and models.
_INHERITED = (*LOCATING_VARIABLES, "HOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "CTXBOX_SIMULATE")


class ClientError(Exception):
    """A failure whose message names the cause and the next step."""


def peer_uid(connection: socket) -> int:
    """Returns the user id of the process at the other end of a Unix socket."""
    if sys.platform == "darwin":
        credentials = connection.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, sizeof(struct xucred)
    else:
        from _socket import SO_PEERCRED, SOL_SOCKET

        credentials = connection.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)  # sizeof(struct ucred)
    # Both structures keep the uid in their second 32-bit field.
    return int.from_bytes(credentials[4:8], sys.byteorder)


def peer_pid(connection: socket) -> int:
    """Returns the id of that process, as this one would name it even if that is in another namespace."""
    if sys.platform == "darwin":
        return connection.getsockopt(0, 2)  # SOL_LOCAL, LOCAL_PEERPID
    from _socket import SO_PEERCRED, SOL_SOCKET

    return int.from_bytes(connection.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)[:4], sys.byteorder)


def _is_our_daemon(listener_uid: int, path: str) -> bool:
    """The peer is whoever called `listen`. For a LaunchAgent that is launchd, which does so as root for any user."""
    if listener_uid == 0 != os.getuid() and SYSTEM.service_manager == "launchd":
        folder = os.lstat(os.path.dirname(path))
        return folder.st_uid == os.getuid() and stat.S_ISDIR(folder.st_mode) and not folder.st_mode & 0o022
    return listener_uid == os.getuid()


def dial(paths: Paths, timeout: float) -> socket | None:
    """Connects to this user's daemon, or returns None if none is listening."""
    connection = socket(AF_UNIX, SOCK_STREAM)
    connection.settimeout(timeout)
    try:
        connection.connect(paths.socket)
    except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError, BlockingIOError):
        connection.close()
        return None
    if not _is_our_daemon(peer_uid(connection), paths.socket):
        connection.close()
        raise ClientError(f"{paths.socket} is served by another user. Remove it, or set CTXBOX_HOME.")
    return connection


def _spawn_daemon(paths: Paths) -> int:
    """Starts a detached daemon and returns its pid. If several start at once, the one that gets the lock stays."""
    try:
        make_private_dir(paths.data)
        log = os.open(paths.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise ClientError(
            f"Can't use the data folder {paths.data}: {error}. Make it writable, or set CTXBOX_HOME."
        ) from None
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if "CTXBOX_HOME" in env:
        env["CTXBOX_HOME"] = paths.data
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            # An inherited pipe would keep the editor waiting for as long as the daemon lives.
            for descriptor in map(int, os.listdir("/dev/fd")):
                os.closerange(max(descriptor, 3), descriptor + 1)
            os.execve(sys.executable, [sys.executable, "-P", "-X", "utf8", "-m", "ctxboxd"], env)
        finally:
            os._exit(127)
    os.close(log)
    return pid


def dial_or_start(paths: Paths, timeout: float) -> socket:
    """Connects to the daemon, starting one if none is alive."""
    deadline = time.monotonic() + timeout
    child = None
    while (connection := dial(paths, timeout)) is None:
        if child:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended and status:
                raise ClientError(f"The daemon failed to start: {last_log_line(paths)} (see {paths.log})")
            if ended:  # Another daemon got the lock first.
                child = None
        elif not lock_is_held(paths):
            child = _spawn_daemon(paths)
        if time.monotonic() > deadline:
            raise ClientError(
                f"No daemon answered at {paths.socket} within {timeout:.0f} s. "
                f"See {paths.log}, or run `ctxbox daemon stop`."
            )
        time.sleep(0.01)
    return connection


def lock_is_held(paths: Paths) -> bool:
    """Returns whether some daemon is alive, even one that is starting, stopping or stuck."""
    import fcntl

    try:
        with open(paths.lock, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass  # The lock file can't be opened. If a daemon can't use it either, starting one reports why.
    return False


def last_log_line(paths: Paths) -> str:
    with open(paths.log, "rb") as log:
        log.seek(max(0, os.path.getsize(paths.log) - 2000))
        lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it printed nothing"
