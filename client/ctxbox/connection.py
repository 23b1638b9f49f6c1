"""Talks to the daemon in newline-delimited JSON-RPC: calls its methods, asks for its status, and stops it."""

from __future__ import annotations

import json
import os
import time

from ctxbox import __version__
from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial, dial_or_start, last_log_line, lock_is_held

TYPE_CHECKING = False  # Importing typing would add a tenth to the start.
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from typing import Any

    Json = dict[str, Any]

_CONNECT_SECONDS, _STATUS_SECONDS, _EXIT_SECONDS = 30.0, 5, 10
# The daemon's last notification at an orderly exit. It never began the requests that it hasn't answered.
CLOSING = "daemon.closing"
INTERRUPTED = (
    "Interrupted: the ctxbox daemon stopped during this call. The call may have partly run, "
    "and was not repeated. Check its effects, then call again."
)


class RemoteError(ClientError):
    """The daemon answered with a JSON-RPC error."""

    def __init__(self, error: Json) -> None:
        super().__init__(error["message"] + (f": {error['data']}" if "data" in error else ""))
        self.error = error


class LineBuffer:
    """Splits a stream of bytes into lines."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that `data` completes."""
        *complete, rest = data.split(b"\n")
        if complete:
            complete[0] = b"".join([*self._pieces, complete[0]])
            self._pieces.clear()
        self._pieces.append(rest)
        return complete


class DaemonConnection:
    """The client's end of the daemon's socket, which carries one JSON-RPC message on each line."""

    def __init__(self, connected: socket) -> None:
        self.socket = connected
        self._buffer = LineBuffer()

    def receive(self) -> list[bytes] | None:
        """Returns the lines that one read completes, or None once the daemon has gone."""
        try:
            data = self.socket.recv(1 << 18)
        except ConnectionError:
            return None
        return self._buffer.feed(data) if data else None

    def request(self, method: str, params: Json, on_progress: Callable[[Json], None] | None = None) -> Any:
        """Returns a method's result. BrokenPipeError, unlike ConnectionAbortedError, means that it never began."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.socket.sendall(json.dumps(request).encode() + b"\n")
        while (lines := self.receive()) is not None:
            for message in map(json.loads, lines):
                if "error" in message:
                    raise RemoteError(message["error"])
                if "result" in message:
                    return message["result"]
                if message["method"] == CLOSING:
                    raise BrokenPipeError
                if on_progress:
                    on_progress(message["params"])
        raise ConnectionAbortedError(INTERRUPTED)


def caller() -> Json:
    """Describes this process's directory and environment, without the variables that JSON can't carry."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise ClientError("The current directory no longer exists. Change to one that does.") from None
    if not is_utf8(cwd):
        raise ClientError(f"The directory name {cwd!a} is not UTF-8. Rename it.")
    env = {name: value for name, value in os.environ.items() if is_utf8(name + value)}
    return {"cwd": cwd, "parent": os.getppid(), "env": env}


def is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def connect(paths: Paths, mcp: Json | None = None) -> DaemonConnection:
    """Connects to the daemon and says hello. An outdated daemon that is idle exits, and a new one is started."""
    for _ in range(5):
        try:
            connection = DaemonConnection(dial_or_start(paths, _CONNECT_SECONDS))
        except OSError as error:
            raise ClientError(f"Can't reach the daemon at {paths.socket}: {error}.") from None
        try:
            if not connection.request("daemon.hello", {"version": __version__, "mcp": mcp})["leaving"]:
                connection.socket.settimeout(None)
                return connection
            while connection.receive() is not None:
                pass
        except ConnectionError:
            pass  # The daemon was exiting. The next attempt starts another.
        except TimeoutError:
            raise ClientError("The daemon is not answering. Run `ctxbox daemon stop`.") from None
        connection.socket.close()
    raise ClientError(f"The daemon keeps stopping: {last_log_line(paths)} (see {paths.log})")


def call(method: str, params: Json, on_progress: Callable[[Json], None] | None = None, reader: str = "command") -> Any:
    """Calls a method on behalf of this process, and tries again if a daemon exits before beginning it.

    `reader` says how the reply should suggest next steps: as a "command" to type, or as a "tool" to call.
    """
    params = {"caller": {**caller(), "reader": reader}, **params}
    if on_progress:
        params["_meta"] = {"progressToken": 1}
    while True:
        connection = connect(Paths(os.environ))
        try:
            return connection.request(method, params, on_progress)
        except (BrokenPipeError, ConnectionResetError):
            continue
        except ConnectionAbortedError as error:
            raise ClientError(str(error)) from None
        finally:
            connection.socket.close()


def daemon_status(paths: Paths) -> Json:
    """Returns the result of `ctxbox daemon status`, without starting a daemon."""
    if answer := _ask_if_running(paths, "daemon.status"):
        return answer
    pid = _lock_holder(paths)
    text = f"pid {pid} is not answering; run `ctxbox daemon stop`" if pid else "not running"
    return {"running": False, "pid": pid, "socket": paths.socket, "text": text, "failed": True}


def stop_daemon(paths: Paths) -> Json:
    """Asks the daemon to stop, and kills it if it doesn't. Returns the result of `ctxbox daemon stop`."""
    from signal import SIGKILL

    pid = _lock_holder(paths)
    if pid and not (_ask_if_running(paths, "daemon.stop") and _wait_for_exit(paths, pid)):
        if _lock_holder(paths) == pid:
            os.kill(pid, SIGKILL)
        if not _wait_for_exit(paths, pid):
            raise ClientError(f"The daemon (pid {pid}) did not stop. See {paths.log}.")
    return {"running": False, "pid": pid, "text": "stopped" if pid else "not running", "failed": False}


def _ask_if_running(paths: Paths, method: str) -> Json | None:
    """Returns a method's result, or None if no daemon answers."""
    try:
        connected = dial(paths, _STATUS_SECONDS)
        return dict(DaemonConnection(connected).request(method, {})) if connected else None
    except (ConnectionError, TimeoutError):
        return None


def _lock_holder(paths: Paths) -> int | None:
    """Returns the pid of the daemon that holds the lock, if there is one."""
    if not lock_is_held(paths):
        return None
    with open(paths.lock) as lock:
        return int(lock.read() or 0) or None


def _wait_for_exit(paths: Paths, pid: int) -> bool:
    """Returns whether that daemon released the lock in time."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _lock_holder(paths) == pid:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
