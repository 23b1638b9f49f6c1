"""`ctxbox mcp`: relays MCP between an editor's stdio and the daemon, and outlives the daemon."""

from __future__ import annotations

import json
import os
import select
import sys
import time

from ctxbox.connection import CLOSING, INTERRUPTED, DaemonConnection, LineBuffer, caller, connect
from ctxbox.paths import Paths
from ctxbox.startup import ClientError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctxbox.connection import Json

_SERVER_ERROR = -32000
_FINISH_SECONDS = 1.5


def _messages(line: bytes) -> list[Json]:
    """Returns the JSON objects on a line. A bad line has none, and the daemon will say what is wrong with it."""
    try:
        parsed = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return []
    return [item for item in (parsed if isinstance(parsed, list) else [parsed]) if isinstance(item, dict)]


def _send_to_editor(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


class Bridge:
    """Passes lines between an editor and the daemon, and reconnects when the daemon is replaced."""

    def __init__(self, editor: str) -> None:
        self._editor = editor
        self.daemon: DaemonConnection | None = None
        # The editor's `initialize` parameters, which each new daemon is told.
        self._handshake: Json | None = None
        # The requests in flight, by the repr of their id.
        self._unanswered: dict[str, Json] = {}

    def from_editor(self, line: bytes) -> None:
        try:
            self._send_to_daemon(line)
        except ClientError as error:
            print(f"ctxbox: {error}", file=sys.stderr)
            self._fail([item for item in _messages(line) if "id" in item and "method" in item], str(error))
            return
        for message in _messages(line):
            method, params = message.get("method"), message.get("params")
            if method and "id" in message:
                self._unanswered[repr(message["id"])] = message
            if method == "initialize" and isinstance(params, dict):
                self._handshake = params
            elif method == "notifications/cancelled" and isinstance(params, dict):
                self._unanswered.pop(repr(params.get("requestId")), None)

    def from_daemon(self, daemon: DaemonConnection) -> None:
        """Reads from the daemon once, and passes its lines to the editor."""
        lines = daemon.receive()
        if lines is None:
            self._fail(self._disconnect(daemon), INTERRUPTED)
            return
        for line in lines:
            messages = _messages(line)
            if messages and messages[0].get("method") == CLOSING:
                for request in self._disconnect(daemon):
                    self.from_editor(json.dumps(request).encode())
                return
            for message in messages:
                if "method" not in message:
                    self._unanswered.pop(repr(message.get("id")), None)
            _send_to_editor(line)

    def _send_to_daemon(self, line: bytes) -> None:
        while True:
            if self.daemon is None:
                session = {"caller": caller(), "initialize": self._handshake, "editor": self._editor}
                self.daemon = connect(Paths(os.environ), session)
            daemon = self.daemon
            try:
                daemon.socket.sendall(line + b"\n")
                return
            except ConnectionError:
                # The line never arrived whole, so sending it again can't run it twice.
                while self.daemon is daemon:
                    self.from_daemon(daemon)

    def _disconnect(self, daemon: DaemonConnection) -> list[Json]:
        """Closes the connection, and returns the requests that it left unanswered."""
        daemon.socket.close()
        self.daemon = None
        requests = list(self._unanswered.values())
        self._unanswered.clear()
        return requests

    @staticmethod
    def _fail(requests: list[Json], reason: str) -> None:
        for request in requests:
            error = {"code": _SERVER_ERROR, "message": reason}
            _send_to_editor(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}).encode())

    def finish(self) -> None:
        """Waits briefly for answers to calls that were piped in just before the end of input."""
        deadline = time.monotonic() + _FINISH_SECONDS
        while self.daemon and self._unanswered and (left := deadline - time.monotonic()) > 0:
            if select.select([self.daemon.socket], [], [], left)[0]:
                self.from_daemon(self.daemon)


def serve(editor: str = "") -> int:
    """Relays until standard input ends, and returns the exit code."""
    bridge = Bridge(editor)
    input_lines = LineBuffer()
    try:
        while True:
            daemon = bridge.daemon
            ready = select.select([0, daemon.socket.fileno()] if daemon else [0], [], [])[0]
            if daemon and daemon.socket.fileno() in ready:
                bridge.from_daemon(daemon)
            if 0 in ready:
                data = os.read(0, 1 << 18)
                for line in input_lines.feed(data or b"\n"):
                    if line.strip():
                        bridge.from_editor(line)
                if not data:
                    bridge.finish()
                    return 0
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(0)  # The editor has gone; flushing at exit would only fail again.
