"""The syscall handler that notes where a job tries to connect, so that a hint can say what was out of reach."""

import errno
import os
import socket
import struct
from typing import NamedTuple

from ctxboxd.supervisor.handler import Handler, JobContext, Stops
from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support.errors import logging_failure

# In place of a loopback port, this stands for another machine or a name server.
ELSEWHERE = 0

_MAX_DESTINATIONS, _MAX_COMMAND_WORDS = 20, 6
_DNS_PORT = 53
_SOCKADDR_BYTES = 110
# These are ::1, the start of ::ffff:127.0.0.0/104, and ::.
_LOCAL_IPV6 = (bytes(15) + b"\1", bytes(10) + b"\xff\xff\x7f", bytes(16))


class ConnectAttempts(NamedTuple):
    """Maps each loopback port that a job tried, or ELSEWHERE, to the start of the command that did. Latest last."""

    commands: dict[int, str] = {}
    # The paths of the Unix sockets that it tried.
    sockets: tuple[str, ...] = ()


class ConnectLogSettings(NamedTuple):
    @property
    def stops(self) -> Stops:
        return Stops.CONNECT

    def start(self, job: JobContext) -> Handler:
        return ConnectLog()


class ConnectLog(Handler):
    """It only looks on. Whether a connection succeeds is up to the sandbox."""

    is_for_one_run = True

    def __init__(self) -> None:
        self._commands: dict[int, str] = {}
        self._last_attempt: tuple[int, int] | None = None
        self._sockets: list[str] = []

    def connect(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> bool:
        with logging_failure("noting a connection", errnos=(errno.EFAULT, errno.ESRCH, errno.ENOENT, errno.EACCES)):
            address = call.read(sockaddr, min(length & 0xFFFFFFFF, _SOCKADDR_BYTES)).ljust(_SOCKADDR_BYTES, b"\0")
            if struct.unpack_from("=H", address)[0] == socket.AF_UNIX and address[2]:
                path = os.fsdecode(address[2:].partition(b"\0")[0])
                path = path if path.startswith("/") else f"{os.readlink(f'/proc/{call.pid}/cwd')}/{path}"
                self._sockets = [*(other for other in self._sockets if other != path), path][-_MAX_DESTINATIONS:]
            destination = _destination(address)
            if destination is not None and self._last_attempt != (call.pid, destination):
                self._last_attempt = call.pid, destination
                self._commands.pop(destination, None)
                self._commands[destination] = _command_of(call.pid)
                if len(self._commands) > _MAX_DESTINATIONS:
                    del self._commands[next(iter(self._commands))]
        return False

    def finish(self, paused: list[int] | None) -> ConnectAttempts:
        commands, self._commands, self._last_attempt = self._commands, {}, None
        sockets, self._sockets = tuple(self._sockets), []
        return ConnectAttempts(commands, sockets)


def _destination(sockaddr: bytes) -> int | None:
    """Returns a loopback port, ELSEWHERE, or None for what isn't an IP address."""
    family, port = struct.unpack_from("=H", sockaddr)[0], int.from_bytes(sockaddr[2:4], "big")
    # Resolvers connect to port 0 only to learn which of a name's addresses has a route.
    if family not in (socket.AF_INET, socket.AF_INET6) or not port:
        return None
    is_local = sockaddr[4] in (0, 127) if family == socket.AF_INET else sockaddr[8:24].startswith(_LOCAL_IPV6)
    return port if is_local and port != _DNS_PORT else ELSEWHERE


def _command_of(pid: int) -> str:
    """Returns the first words of a process's command line, without their folders."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        words = file.read(4096).replace(b"\0", b" ").split()[:_MAX_COMMAND_WORDS]
    return " ".join(os.path.basename(word).decode(errors="replace") for word in words)
