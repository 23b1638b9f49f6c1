"""The syscall handler that gives a job pseudo-terminals of its own under Landlock.

A rule for /dev/pts would open the user's terminals too. So the job has none, and the supervisor opens both ends of
each pseudo-terminal for it. It remembers them by their files and not by their numbers, which the kernel uses again.
"""

import errno
import fcntl
import os
import struct
from typing import NamedTuple

from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.syscall import Syscall

_MULTIPLEXERS = ("/dev/ptmx", "/dev/pts/ptmx")
TIOCGPTN = 0x80045430
_PASSED_FLAGS = os.O_ACCMODE | os.O_NONBLOCK | os.O_APPEND
# The machine has a few thousand in all, and the user needs some.
_MAX_TERMINALS = 256


class LandlockTerminalsSettings(NamedTuple):
    @property
    def stops(self) -> Stops:
        return Stops.WRITES | Stops.TERMINAL_PEERS

    def start(self, job: JobContext) -> Handler:
        return LandlockTerminals()


class LandlockTerminals(Handler):
    def __init__(self) -> None:
        # The file of each terminal, by its path. It is held with O_PATH, which doesn't keep the terminal open.
        self._held: dict[str, int] = {}

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> Result:
        is_new = path in _MULTIPLEXERS
        if is_new or path in self._held:
            self._forget_closed()
        if is_new and len(self._held) >= _MAX_TERMINALS:
            return -errno.ENOSPC
        if not is_new and path not in self._held:
            return None
        source = "/dev/ptmx" if is_new else f"/proc/self/fd/{self._held[path]}"
        descriptor = os.open(source, flags & _PASSED_FLAGS | os.O_NOCTTY)
        try:
            if is_new:
                [number] = struct.unpack("=I", fcntl.ioctl(descriptor, TIOCGPTN, bytes(4)))
                self._held[f"/dev/pts/{number}"] = os.open(f"/dev/pts/{number}", os.O_PATH)
            return call.add_descriptor(descriptor, flags)
        finally:
            os.close(descriptor)

    def _forget_closed(self) -> None:
        for path in [path for path, held in self._held.items() if not os.fstat(held).st_nlink]:
            os.close(self._held.pop(path))
