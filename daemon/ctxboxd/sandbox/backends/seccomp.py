"""The system-call filter of both Linux backends, assembled as classic BPF."""

import errno
import struct
from functools import cache
from typing import Literal

from ctxboxd.supervisor.syscall import CALLS, HANDED_FDS, WRITING
from ctxboxd.support.errors import Refusal

# The audit id of each architecture, and its column in the table below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "socket": (41, 198), "socketpair": (53, 199), "ioctl": (16, 29),
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "truncate": (76, 45),
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "setns": (308, 268),
    "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430), "fsmount": (432, 432),
    "fspick": (433, 433), "mount_setattr": (442, 442), "open_tree_attr": (467, 467),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "io_uring_setup": (425, 425), "bpf": (321, 280), "open_by_handle_at": (304, 265),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181),
}  # fmt: skip

# From a mount namespace of its own, a job could rename the folders that ours pins in place.
_MOUNTING = (
    "mount", "umount2", "pivot_root", "setns", "open_tree", "open_tree_attr",
    "move_mount", "fsopen", "fsmount", "fspick", "mount_setattr",
)  # fmt: skip
_KERNEL_KEYRING = ("add_key", "request_key", "keyctl")
_SHARED_IPC = tuple(name for name in _NUMBERS if name.startswith(("shm", "sem", "msg", "mq_")))

_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_STREAM, _DATAGRAM, _SEQPACKET = 1, 2, 5
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_ACCESS_MODE_AND_TRUNC, _READ_ONLY_TRUNC = 0o1003, 0o1000
_X32_CALLS = 0x40000000

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_IF_ANY_OF = 0x45
_ALLOW, _KILL, _FAIL, _NOTIFY = 0x7FFF0000, 0x80000000, 0x00050000, 0x7FC00000
_PRCTL, _SET_DUMPABLE = (157, 167), 4
# O_LARGEFILE, which differs between architectures, and O_NOFOLLOW or O_DIRECT in its other place.
_LARGE_FILE = 0o500000

Instruction = tuple[int, int, int, int]
UnixSockets = Literal["all", "streams", "none"]


def _return(verdict: int) -> list[Instruction]:
    return [(_RETURN, 0, 0, verdict)]


def _when(value: int, body: list[Instruction]) -> list[Instruction]:
    """`body` must end in a return."""
    return [(_IF_EQUAL, 0, len(body), value), *body]


def _by_argument(
    index: int, values: list[int], then: int, otherwise: int, mask: int = 0xFFFFFFFF
) -> list[Instruction]:
    tests = [step for value in values for step in _when(value, _return(then))]
    return [(_LOAD, 0, 0, 16 + 8 * index), (_AND, 0, 0, mask), *tests, *_return(otherwise)]


def _packed(program: list[Instruction]) -> bytes:
    return b"".join(struct.pack("=HBBI", *step) for step in program)


@cache
def build_filter(
    machine: str, *, ip_sockets: bool, unix_sockets: UnixSockets, ipc: bool, guard_truncation: bool = False
) -> bytes:
    if machine not in _ARCHITECTURES:
        raise Refusal(f"ctxbox has no system-call filter for {machine}; it supports x86_64 and aarch64.")
    audit_id, column = _ARCHITECTURES[machine]
    denied, forbidden = _FAIL | errno.EACCES, _FAIL | errno.EPERM
    # Netlink reaches only the kernel, and programs use it to list network interfaces.
    families = [_NETLINK, *([_INET, _INET6] if ip_sockets else []), _UNIX]
    rules = {
        "socket": _by_argument(0, families, _ALLOW, denied),
        "ioctl": _by_argument(1, [_TIOCSTI, _TIOCLINUX], forbidden, _ALLOW),
        # io_uring makes sockets without a system call that this filter could see.
        "io_uring_setup": _return(_FAIL | errno.ENOSYS),
    }
    for name in (*_MOUNTING, *_KERNEL_KEYRING, "bpf", "open_by_handle_at", *(() if ipc else _SHARED_IPC)):
        rules[name] = _return(forbidden)
    if unix_sockets != "all":
        # A datagram can be aimed at any socket on the host without connecting, even from one end of a pair.
        of_unix = _by_argument(
            1, [_STREAM, _SEQPACKET] if unix_sockets == "streams" else [], _ALLOW, denied, mask=0xF
        )
        rules["socket"] = [(_LOAD, 0, 0, 16), *_when(_UNIX, of_unix), *rules["socket"]]
        # Streams are allowed only where the supervisor answers `socketpair`, so the kernel makes no datagram pair.
        pairs = [_STREAM, _SEQPACKET, *([_DATAGRAM] if unix_sockets == "streams" else [])]
        rules["socketpair"] = _by_argument(1, pairs, _ALLOW, denied, mask=0xF)
    if guard_truncation:
        for name, flags in (("open", 1), ("openat", 2)):
            truncating = [_READ_ONLY_TRUNC, _ACCESS_MODE_AND_TRUNC]
            rules[name] = _by_argument(flags, truncating, denied, _ALLOW, mask=_ACCESS_MODE_AND_TRUNC)
        rules |= {"truncate": _return(denied), "openat2": _return(_FAIL | errno.ENOSYS)}

    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, audit_id), *_return(_KILL)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), *_return(_FAIL | errno.ENOSYS)]
    for name, body in rules.items():
        if (number := _NUMBERS[name][column]) is not None:
            program += _when(number, body)
    return _packed([*program, *_return(_ALLOW)])


@cache
def build_write_filter(
    machine: str, *, with_plain_reads: bool, with_times: bool = False, with_connects: bool = False
) -> bytes:
    """Stops the job at each call that may change a file.

    `with_plain_reads` adds opens like git's of its index, `with_times` the setting of times by path, and
    `with_connects` each attempt to connect.
    """
    column, stop, go_on = _ARCHITECTURES[machine][1], _return(_NOTIFY), _return(_ALLOW)

    def when_writing(flags: int) -> list[Instruction]:
        plain = [(_IF_ANY_OF, 1, 0, 0xFFFFFFFF & ~_LARGE_FILE), *stop] if with_plain_reads else []
        return [(_LOAD, 0, 0, 16 + 8 * flags), (_IF_ANY_OF, 0, 1, WRITING), *stop, *plain, *go_on]

    when_handed = [(_LOAD, 0, 0, 16), (_IF_AT_LEAST, 2, 0, HANDED_FDS.stop)]
    when_handed += [(_IF_AT_LEAST, 0, 1, HANDED_FDS.start), *stop, *go_on]
    bodies = {"open": when_writing(1), "openat": when_writing(2)}
    bodies |= dict.fromkeys(("close", "fstat", "newfstatat"), when_handed)
    bodies["utimensat"] = _by_argument(1, [0], _ALLOW, _NOTIFY) if with_times else go_on
    bodies["connect"] = stop if with_connects else go_on
    bodies["socketpair"] = go_on
    # The job's other filter ends a call in another architecture's numbers.
    program: list[Instruction] = [(_LOAD, 0, 0, 0)]
    for name, (*numbers, _) in CALLS.items():
        if isinstance(number := numbers[column], int):
            program += _when(number, bodies.get(name, stop))
    return _packed([*program, *_staying_dumpable(column)])


def _staying_dumpable(column: int) -> list[Instruction]:
    """The supervisor can't look into a process that isn't dumpable, so a request for that succeeds and does nothing."""
    return [*_when(_PRCTL[column], _by_argument(0, [_SET_DUMPABLE], _FAIL, _ALLOW)), *_return(_ALLOW)]


@cache
def stopping_at(names: tuple[str, ...], machine: str, program: bytes) -> bytes:
    """Adds these calls to a filter from `build_write_filter`, or to an empty one.

    The job stops at each use of them, but at `socketpair` only for datagrams.
    """
    column = _ARCHITECTURES[machine][1]
    bodies = {"socketpair": _by_argument(1, [_DATAGRAM], _NOTIFY, _ALLOW, mask=0xF)}
    first: list[Instruction] = [(_LOAD, 0, 0, 0)]
    for name in names:
        if isinstance(number := CALLS[name][column], int):
            first += _when(number, bodies.get(name, _return(_NOTIFY)))
    return _packed(first) + (program or _packed(_staying_dumpable(column)))
