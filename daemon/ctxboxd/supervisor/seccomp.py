"""Assembles seccomp filters as classic BPF, among them the one that stops a job for its supervisor."""

import socket
import struct
from collections.abc import Iterable
from functools import cache

from ctxboxd.supervisor.dispatcher import WRITE_CALLS
from ctxboxd.supervisor.handler import HandlerSettings, Interception, Stops
from ctxboxd.supervisor.syscall import TRACKED_FDS, WRITE_FLAGS
from ctxboxd.support.syscalls import THIS_MACHINE, numbers_on

LOAD, AND, JEQ, JGE, JSET, RET = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
ALLOW, KILL_PROCESS, ERRNO, USER_NOTIF = 0x7FFF0000, 0x80000000, 0x00050000, 0x7FC00000
SOCK_TYPE_MASK = 0xF
PR_SET_DUMPABLE = 4
# O_LARGEFILE has one of these two bits, depending on the architecture. The other is then O_NOFOLLOW or O_DIRECT.
_O_LARGEFILE_BITS = 0o500000

# An opcode, how many instructions to skip if a test holds and if it doesn't, and an operand.
Instruction = tuple[int, int, int, int]
LOAD_NUMBER: Instruction = (LOAD, 0, 0, 0)
LOAD_ARCH: Instruction = (LOAD, 0, 0, 4)


def load_argument(index: int) -> Instruction:
    return LOAD, 0, 0, 16 + 8 * index


def verdict(action: int) -> list[Instruction]:
    return [(RET, 0, 0, action)]


def if_equal(value: int, body: list[Instruction]) -> list[Instruction]:
    """Runs `body`, which must end in a verdict, if the loaded word is `value`."""
    return [(JEQ, 0, len(body), value), *body]


def by_argument(index: int, values: list[int], then: int, otherwise: int, mask: int = 0xFFFFFFFF) -> list[Instruction]:
    """Takes the action `then` if the masked argument is one of `values`."""
    tests = [step for value in values for step in if_equal(value, verdict(then))]
    return [load_argument(index), (AND, 0, 0, mask), *tests, *verdict(otherwise)]


def assemble(start: list[Instruction], rules: dict[str, list[Instruction]], machine: str) -> bytes:
    """Returns a filter that runs `start`, then the rule for the syscall's name. Other syscalls are allowed."""
    numbers = numbers_on(machine)
    program = [*start, LOAD_NUMBER]
    for name, body in rules.items():
        if name in numbers:
            program += if_equal(numbers[name], body)
    return b"".join(struct.pack("=HBBI", *step) for step in [*program, *verdict(ALLOW)])


def intercepting(
    handlers: Iterable[HandlerSettings], has_builder: bool, workspace: tuple[str, ...] = ()
) -> Interception:
    """Returns the Interception that turns these handlers on."""
    handlers = tuple(handlers)
    stops = Stops.NOTHING
    for settings in handlers:
        stops |= settings.stops
    return Interception(handlers, _notify_filter(stops) if stops else b"", workspace, has_builder)


@cache
def _notify_filter(stops: Stops) -> bytes:
    stop, go_on = verdict(USER_NOTIF), verdict(ALLOW)

    def for_open(flags_index: int) -> list[Instruction]:
        if Stops.ALL_OPENS in stops:
            return stop
        body = [load_argument(flags_index), (JSET, 0, 1, WRITE_FLAGS), *stop]
        if Stops.PLAIN_READS in stops:
            body += [(JSET, 1, 0, 0xFFFFFFFF & ~_O_LARGEFILE_BITS), *stop]
        return [*body, *go_on]

    rules: dict[str, list[Instruction]] = {}
    if Stops.WRITES in stops:
        if_tracked = [load_argument(0), (JGE, 2, 0, TRACKED_FDS.stop), (JGE, 0, 1, TRACKED_FDS.start), *stop, *go_on]
        rules = dict.fromkeys(WRITE_CALLS, stop)
        rules |= {"open": for_open(1), "openat": for_open(2)}
        rules |= dict.fromkeys(("close", "fstat", "newfstatat"), if_tracked)
    if Stops.SET_TIMES in stops:
        # With a null path, the call is on a descriptor that has been opened already.
        rules["utimensat"] = by_argument(1, [0], ALLOW, USER_NOTIF)
    if Stops.CONNECT in stops:
        rules["connect"] = stop
    if Stops.DATAGRAM_PAIRS in stops:
        rules["socketpair"] = by_argument(1, [socket.SOCK_DGRAM], USER_NOTIF, ALLOW, mask=SOCK_TYPE_MASK)
    # The supervisor couldn't read the memory of an undumpable process, so that request succeeds and does nothing.
    rules["prctl"] = by_argument(0, [PR_SET_DUMPABLE], ERRNO | 0, ALLOW)
    # This filter needn't check the architecture: the backend's filter kills a process that uses another one's numbers.
    return assemble([], rules, THIS_MACHINE)
