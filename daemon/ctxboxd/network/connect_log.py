"""Notes where a job without the open network tries to connect, so that a hint can say what was refused."""

import os
import socket
import struct
from contextlib import suppress

from ctxboxd.supervisor.messages import ELSEWHERE
from ctxboxd.supervisor.syscall import Syscall

_MOST_PLACES, _MOST_WORDS, _NAME_SERVER = 20, 6, 53
_LOOPBACK_6 = (bytes(15) + b"\1", bytes(10) + b"\xff\xff\x7f", bytes(16))


def _place(address: bytes) -> int | None:
    """A loopback port, ELSEWHERE, or None for what isn't an IP address."""
    family, port = struct.unpack_from("=H", address)[0], int.from_bytes(address[2:4], "big")
    # Resolvers connect to port 0 only to learn which of a name's addresses has a route.
    if family not in (socket.AF_INET, socket.AF_INET6) or not port:
        return None
    is_local = address[4] in (0, 127) if family == socket.AF_INET else address[8:].startswith(_LOOPBACK_6)
    return port if is_local and port != _NAME_SERVER else ELSEWHERE


def _command_of(pid: int) -> str:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        words = file.read(4096).replace(b"\0", b" ").split()[:_MOST_WORDS]
    return " ".join(os.path.basename(word).decode(errors="replace") for word in words)


class Dialled:
    """The connections themselves are left to the sandbox."""

    def __init__(self) -> None:
        # The first words of the command that tried each place, without their folders. The latest comes last.
        self.commands: dict[int, str] = {}
        self._last = (0, 0)

    def note(self, call: Syscall, address: int) -> None:
        with suppress(OSError):
            place = _place(call.read(address, 24).ljust(24, b"\0"))
            if place is not None and self._last != (call.pid, place):
                self._last = call.pid, place
                self.commands.pop(place, None)
                self.commands[place] = _command_of(call.pid)
                if len(self.commands) > _MOST_PLACES:
                    del self.commands[next(iter(self.commands))]
