"""Newline-delimited JSON-RPC over the daemon's socket."""

from __future__ import annotations

import json
import os

from ctxbox import __version__
from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial_or_start, last_log_line

TYPE_CHECKING = False  # Importing typing would add a tenth to the start.
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from typing import Any

    Json = dict[str, Any]

PATIENCE = 30.0
# The daemon's last message when it leaves in good order: what it has not answered, it never began.
CLOSING = "daemon.closing"
INTERRUPTED = (
    "Interrupted: the ctxbox daemon stopped during this call. The call may have partly run, "
    "and was not repeated. Check its effects, then call again."
)


class RemoteError(ClientError):
    def __init__(self, error: Json) -> None:
        super().__init__(error["message"] + (f": {error['data']}" if "data" in error else ""))
        self.error = error


class LineBuffer:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        *complete, rest = data.split(b"\n")
        if complete:
            complete[0] = b"".join([*self._pieces, complete[0]])
            self._pieces.clear()
        self._pieces.append(rest)
        return complete


class Connection:
    """The client's end of the daemon's socket, which carries one JSON-RPC message on each line."""

    def __init__(self, link: socket) -> None:
        self.socket = link
        self._buffer = LineBuffer()

    def receive(self) -> list[bytes] | None:
        """Returns the lines that one read completes, or None once the daemon has gone."""
        try:
            data = self.socket.recv(1 << 18)
        except ConnectionError:
            return None
        return self._buffer.feed(data) if data else None

    def request(self, method: str, params: Json, on_progress: Callable[[Json], None] | None = None) -> Any:
        """Returns the call's result. BrokenPipeError means that the daemon never began it."""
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
    if not _is_utf8(cwd):
        raise ClientError(f"The directory name {cwd!a} is not UTF-8. Rename it.")
    return {
        "cwd": cwd,
        "parent": os.getppid(),
        "env": {name: value for name, value in os.environ.items() if _is_utf8(name + value)},
    }


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def connect(paths: Paths, mcp: Json | None = None) -> Connection:
    """Connects to a current daemon. An outdated, idle one leaves and is replaced."""
    for _ in range(5):
        try:
            connection = Connection(dial_or_start(paths, PATIENCE))
        except OSError as error:
            raise ClientError(f"Can't reach the daemon at {paths.socket}: {error}.") from None
        try:
            if not connection.request("daemon.hello", {"version": __version__, "mcp": mcp})["leaving"]:
                connection.socket.settimeout(None)
                return connection
            while connection.receive() is not None:
                pass
        except ConnectionError:
            pass
        except TimeoutError:
            raise ClientError("The daemon is not answering. Run `ctxbox daemon stop`.") from None
        connection.socket.close()
    raise ClientError(f"The daemon keeps stopping: {last_log_line(paths)} (see {paths.log})")


def call(
    method: str, params: Json, on_progress: Callable[[Json], None] | None = None, reader: str = "command"
) -> Any:
    """With `reader` as "tool", the reply suggests calls of tools in place of commands."""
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
