"""Assembles a job's two seccomp filters, as classic BPF.

One stops the job at the syscalls that its handlers need. With the other, both Linux backends deny the syscalls that
would lead out of the sandbox.
"""

import errno
import struct
from collections.abc import Iterable
from functools import cache
from typing import Literal

from ctxboxd.supervisor.dispatcher import WRITE_CALLS
from ctxboxd.supervisor.handler import HandlerSettings, Interception, Stops
from ctxboxd.supervisor.lookups import LOOKUP_CALLS, WITH_A_FOLDER
from ctxboxd.supervisor.metadata import ATTRIBUTE_CALLS, FLAG_IOCTLS, METADATA_CALLS
from ctxboxd.supervisor.syscall import AT_FDCWD, SOCK_TYPE_MASK, TRACKED_FDS, WRITE_FLAGS
from ctxboxd.support.errors import Refusal
from ctxboxd.support.kernel import AUDIT_ARCH, SECCOMP_FILTER_FLAG_NEW_LISTENER, THIS_MACHINE, numbers_on

LOAD, AND, JEQ, JGE, JSET, RET = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
ALLOW, KILL_PROCESS, ERRNO, USER_NOTIF = 0x7FFF0000, 0x80000000, 0x00050000, 0x7FC00000
AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16
SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET = 1, 2, 5
IPPROTO_IP, IPPROTO_TCP, IPPROTO_UDP, IPPROTO_IPV6 = 0, 6, 17, 41
MSG_FASTOPEN = 0x20000000
TIOCSTI, TIOCLINUX, TIOCGPTPEER = 0x5412, 0x541C, 0x5441
O_ACCMODE, O_TRUNC = 0o3, 0o1000
X32_SYSCALL_BIT = 0x40000000
PR_SET_DUMPABLE = 4
# O_LARGEFILE has one of these two bits, depending on the architecture. The other is then O_NOFOLLOW or O_DIRECT.
_O_LARGEFILE_BITS = 0o500000

# An opcode, how many instructions to skip if a test holds and if it doesn't, and an operand.
Instruction = tuple[int, int, int, int]
LOAD_NUMBER: Instruction = (LOAD, 0, 0, 0)
LOAD_ARCH: Instruction = (LOAD, 0, 0, 4)


def _load_argument(index: int) -> Instruction:
    return LOAD, 0, 0, 16 + 8 * index


def _verdict(action: int) -> list[Instruction]:
    return [(RET, 0, 0, action)]


def _if_equal(value: int, body: list[Instruction]) -> list[Instruction]:
    """Runs `body`, which must end in a verdict, if the loaded word is `value`."""
    return [(JEQ, 0, len(body), value), *body]


def _by_argument(index: int, values: list[int], then: int, otherwise: int, mask: int = 0xFFFFFFFF) -> list[Instruction]:
    """Takes the action `then` if the masked argument is one of `values`."""
    tests = [step for value in values for step in _if_equal(value, _verdict(then))]
    return [_load_argument(index), (AND, 0, 0, mask), *tests, *_verdict(otherwise)]


def _assemble(start: list[Instruction], rules: dict[str, list[Instruction]], machine: str) -> bytes:
    """Returns a filter that runs `start`, then the rule for the syscall's name. Other syscalls are allowed."""
    numbers = numbers_on(machine)
    program = [*start, LOAD_NUMBER]
    for name, body in rules.items():
        if name in numbers:
            program += _if_equal(numbers[name], body)
    return b"".join(struct.pack("=HBBI", *step) for step in [*program, *_verdict(ALLOW)])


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
    stop, go_on = _verdict(USER_NOTIF), _verdict(ALLOW)

    def for_open(flags_index: int) -> list[Instruction]:
        if Stops.ALL_OPENS in stops:
            return stop
        body = [_load_argument(flags_index), (JSET, 0, 1, WRITE_FLAGS), *stop]
        if Stops.PLAIN_READS in stops:
            body += [(JSET, 1, 0, 0xFFFFFFFF & ~_O_LARGEFILE_BITS), *stop]
        return [*body, *go_on]

    rules: dict[str, list[Instruction]] = {}
    if Stops.WRITES in stops:
        if_tracked = [_load_argument(0), (JGE, 2, 0, TRACKED_FDS.stop), (JGE, 0, 1, TRACKED_FDS.start), *stop, *go_on]
        rules = dict.fromkeys(WRITE_CALLS, stop)
        rules |= {"open": for_open(1), "openat": for_open(2)}
        rules |= dict.fromkeys(("close", "fstat", "newfstatat"), if_tracked)
    if Stops.LOOKUPS in stops:
        from_cwd = [_load_argument(0), *_if_equal(AT_FDCWD & 0xFFFFFFFF, stop)]
        rules |= {name: stop for name in (*LOOKUP_CALLS, "open") if name not in WITH_A_FOLDER}
        rules |= {name: [*from_cwd, *rules.get(name, go_on)] for name in (*WITH_A_FOLDER, "openat")}
    if Stops.METADATA in stops:
        rules |= dict.fromkeys(METADATA_CALLS, stop)
        rules["ioctl"] = _by_argument(1, [*FLAG_IOCTLS], USER_NOTIF, ALLOW)
    if Stops.TERMINAL_PEERS in stops:
        refusal = _if_equal(TIOCGPTPEER, _verdict(ERRNO | errno.EPERM))
        rules["ioctl"] = [_load_argument(1), *refusal, *rules.get("ioctl", go_on)]
    if Stops.CONNECT in stops:
        rules["connect"] = stop
    if Stops.DATAGRAM_PAIRS in stops:
        rules["socketpair"] = _by_argument(1, [SOCK_DGRAM], USER_NOTIF, ALLOW, mask=SOCK_TYPE_MASK)
    if Stops.SERVING in stops:
        rules |= {"bind": stop, "listen": stop}
    if Stops.ALL_SOCKETS in stops:
        rules["socket"] = _by_argument(0, [AF_UNIX, AF_INET, AF_INET6], USER_NOTIF, ALLOW)
    elif Stops.UDP_SOCKETS in stops:
        if_udp = _by_argument(1, [SOCK_DGRAM], USER_NOTIF, ALLOW, mask=SOCK_TYPE_MASK)
        rules["socket"] = [_load_argument(0), *_if_equal(AF_INET, if_udp), *_if_equal(AF_INET6, if_udp), *go_on]
    # The supervisor couldn't read the memory of an undumpable process, so that request succeeds and does nothing.
    rules["prctl"] = _by_argument(0, [PR_SET_DUMPABLE], ERRNO | 0, ALLOW)
    # This filter needn't check the architecture: the backend's filter kills a process that uses another one's numbers.
    return _assemble([], rules, THIS_MACHINE)


UnixSocketKinds = Literal["all", "streams", "none"]
# "supervised" is safe only while the supervisor makes each bind, listen and connect, and each UDP socket.
IpSocketKinds = Literal["all", "supervised", "none"]
# What confines changes to files' metadata. With "nothing", none is made.
MetadataGuard = Literal["mounts", "supervisor", "nothing"]

# From a mount namespace of its own, a job could rename the folders that ours pins in place.
_MOUNTING = "mount umount2 pivot_root setns open_tree open_tree_attr move_mount fsopen fsmount fspick mount_setattr"
_ALWAYS_DENIED = f"{_MOUNTING} add_key request_key keyctl bpf open_by_handle_at".split()
_SHARED_IPC = "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink".split()
# These change a file, or a folder's entries, through a descriptor that is open only for reading.
_CHANGING_IOCTLS = [
    *(0x40046602, 0x40087602, 0x40047602),  # FS_IOC32_SETFLAGS, FS_IOC_SETVERSION and FS_IOC32_SETVERSION
    *(0x40806685, 0x800C6613),  # FS_IOC_ENABLE_VERITY and FS_IOC_SET_ENCRYPTION_POLICY
    *(0x40086604, 0x40046604, 0x6609),  # EXT4_IOC_SETVERSION, EXT4_IOC32_SETVERSION and EXT4_IOC_MIGRATE
    0x40047211,  # FAT_IOCTL_SET_ATTRIBUTES
    0x4008941A,  # BTRFS_IOC_SUBVOL_SETFLAGS
    *(0x50009401, 0x5000940E, 0x5000940F),  # BTRFS_IOC_SNAP_CREATE, BTRFS_IOC_SUBVOL_CREATE and BTRFS_IOC_SNAP_DESTROY
    *(0x50009417, 0x50009418, 0x5000943F),  # The second versions of those three
]
# Joining a multicast group sends a packet on any interface. Fast Open puts a connect off until after its check.
_OPTIONS_THAT_LEAD_OUT = {
    IPPROTO_IP: [35, 39, 42, 46],  # IP_ADD_MEMBERSHIP, IP_ADD_SOURCE_MEMBERSHIP and the two MCAST_JOIN options
    IPPROTO_IPV6: [20, 42, 46],  # IPV6_ADD_MEMBERSHIP and the two MCAST_JOIN options
    IPPROTO_TCP: [30, 31],  # TCP_FASTOPEN_CONNECT, and TCP_ULP, which can turn a socket into another protocol's
}


def _supervised_ip_rules(other_families: list[Instruction]) -> dict[str, list[Instruction]]:
    """Allows plain TCP, and closes each way to a peer that doesn't go through connect or listen."""
    unknown, unsupported = ERRNO | errno.EPROTONOSUPPORT, ERRNO | errno.EOPNOTSUPP
    # A UDP socket is mute, and is given only when no flag is asked for, as by Java. Resolvers ask for SOCK_CLOEXEC.
    # They then fail at once, where some would wait for a reply.
    for_ip = [
        _load_argument(1),
        *_if_equal(SOCK_DGRAM, _by_argument(2, [0, IPPROTO_UDP], ALLOW, unknown)),
        (AND, 0, 0, SOCK_TYPE_MASK),
        *_if_equal(SOCK_STREAM, _by_argument(2, [0, IPPROTO_TCP], ALLOW, unknown)),
        *_verdict(ERRNO | errno.EACCES),
    ]
    rules = {"socket": [_load_argument(0), *_if_equal(AF_INET, for_ip), *_if_equal(AF_INET6, for_ip), *other_families]}
    for name, flags_index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        rules[name] = _by_argument(flags_index, [MSG_FASTOPEN], unsupported, ALLOW, mask=MSG_FASTOPEN)
    rules["setsockopt"] = [_load_argument(1)]
    for level, options in _OPTIONS_THAT_LEAD_OUT.items():
        rules["setsockopt"] += _if_equal(level, _by_argument(2, options, ERRNO | errno.ENOPROTOOPT, ALLOW))
    rules["setsockopt"] += _verdict(ALLOW)
    return rules


@cache
def deny_filter(
    machine: str,
    *,
    ip_sockets: IpSocketKinds,
    unix_sockets: UnixSocketKinds,
    ipc: bool,
    guard_truncation: bool = False,
    metadata: MetadataGuard = "mounts",
) -> bytes:
    """`guard_truncation` is for a Landlock that can't stop a job from truncating a file that it may only read."""
    if machine not in AUDIT_ARCH:
        raise Refusal(f"ctxbox has no system-call filter for {machine}; it supports x86_64 and aarch64.")
    denied, forbidden, missing = ERRNO | errno.EACCES, ERRNO | errno.EPERM, ERRNO | errno.ENOSYS
    # Netlink reaches only the kernel, and programs use it to list network interfaces.
    families = [AF_NETLINK, AF_UNIX, AF_INET, AF_INET6] if ip_sockets == "all" else [AF_NETLINK, AF_UNIX]
    rules = {
        "socket": _by_argument(0, families, ALLOW, denied),
        "ioctl": _by_argument(1, [TIOCSTI, TIOCLINUX], forbidden, ALLOW),
        # io_uring makes sockets without a syscall that this filter could see.
        "io_uring_setup": _verdict(missing),
    }
    rules |= dict.fromkeys(_ALWAYS_DENIED if ipc else _ALWAYS_DENIED + _SHARED_IPC, _verdict(forbidden))
    if ip_sockets == "supervised":
        rules |= _supervised_ip_rules(rules["socket"])
    if ip_sockets == "supervised" or unix_sockets == "streams" or metadata == "supervisor":
        # A job that had killed its supervisor could otherwise listen for its own calls, and let them through.
        listening = SECCOMP_FILTER_FLAG_NEW_LISTENER
        rules["seccomp"] = _by_argument(1, [listening], ERRNO | errno.EBUSY, ALLOW, mask=listening)
    if unix_sockets != "all":
        # A datagram can be aimed at any socket on the host without connecting, even from one end of a pair.
        connected = [SOCK_STREAM, SOCK_SEQPACKET]
        sockets, pairs = [], connected
        if unix_sockets == "streams":
            # The supervisor then answers each request for a datagram pair, so the kernel never makes one.
            sockets, pairs = connected, [*connected, SOCK_DGRAM]
        for_unix = _by_argument(1, sockets, ALLOW, denied, mask=SOCK_TYPE_MASK)
        rules["socket"] = [_load_argument(0), *_if_equal(AF_UNIX, for_unix), *rules["socket"]]
        rules["socketpair"] = _by_argument(1, pairs, ALLOW, denied, mask=SOCK_TYPE_MASK)
    if metadata != "mounts":
        unsupported = _verdict(ERRNO | errno.EOPNOTSUPP)
        requests = _CHANGING_IOCTLS if metadata == "supervisor" else [*_CHANGING_IOCTLS, *FLAG_IOCTLS]
        tests = [step for request in requests for step in _if_equal(request, unsupported)]
        rules["ioctl"] = [_load_argument(1), *tests, *rules["ioctl"]]
        if metadata == "nothing":
            # As on a FAT disk, modes, owners and times stay as they are. An error would stop git, tar and touch.
            rules |= dict.fromkeys(METADATA_CALLS, _verdict(ERRNO | 0))
            rules |= dict.fromkeys((*ATTRIBUTE_CALLS, "file_setattr"), unsupported)
    if guard_truncation:
        # These two flag values truncate a file without opening it for writing.
        truncating = [O_TRUNC, O_TRUNC | O_ACCMODE]
        for name, flags_index in (("open", 1), ("openat", 2)):
            rules[name] = _by_argument(flags_index, truncating, denied, ALLOW, mask=O_TRUNC | O_ACCMODE)
        rules |= {"truncate": _verdict(denied), "openat2": _verdict(missing)}

    # The rules know only this architecture's numbers.
    start = [LOAD_ARCH, (JEQ, 1, 0, AUDIT_ARCH[machine]), *_verdict(KILL_PROCESS)]
    start += [LOAD_NUMBER, (JGE, 0, 1, X32_SYSCALL_BIT), *_verdict(missing)]
    return _assemble(start, rules, machine)
