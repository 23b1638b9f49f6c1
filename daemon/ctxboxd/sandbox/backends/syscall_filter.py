"""The seccomp filter with which both Linux backends deny the syscalls that would lead out of the sandbox."""

import errno
from functools import cache
from typing import Literal

from ctxboxd.supervisor.seccomp import (
    ALLOW,
    ERRNO,
    JEQ,
    JGE,
    KILL_PROCESS,
    LOAD_ARCH,
    LOAD_NUMBER,
    SOCK_TYPE_MASK,
    assemble,
    by_argument,
    if_equal,
    load_argument,
    verdict,
)
from ctxboxd.support.errors import Refusal
from ctxboxd.support.syscalls import AUDIT_ARCH

UnixSocketKinds = Literal["all", "streams", "none"]

# From a mount namespace of its own, a job could rename the folders that ours pins in place.
_MOUNTING = "mount umount2 pivot_root setns open_tree open_tree_attr move_mount fsopen fsmount fspick mount_setattr"
_ALWAYS_DENIED = f"{_MOUNTING} add_key request_key keyctl bpf open_by_handle_at".split()
_SHARED_IPC = "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink".split()

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16
SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET = 1, 2, 5
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
O_ACCMODE, O_TRUNC = 0o3, 0o1000
X32_SYSCALL_BIT = 0x40000000


@cache
def build_filter(
    machine: str, *, ip_sockets: bool, unix_sockets: UnixSocketKinds, ipc: bool, guard_truncation: bool = False
) -> bytes:
    """`guard_truncation` is for a Landlock that can't stop a job from truncating a file that it may only read."""
    if machine not in AUDIT_ARCH:
        raise Refusal(f"ctxbox has no system-call filter for {machine}; it supports x86_64 and aarch64.")
    denied, forbidden, missing = ERRNO | errno.EACCES, ERRNO | errno.EPERM, ERRNO | errno.ENOSYS
    # Netlink reaches only the kernel, and programs use it to list network interfaces.
    families = [AF_NETLINK, AF_UNIX, AF_INET, AF_INET6] if ip_sockets else [AF_NETLINK, AF_UNIX]
    rules = {
        "socket": by_argument(0, families, ALLOW, denied),
        "ioctl": by_argument(1, [TIOCSTI, TIOCLINUX], forbidden, ALLOW),
        # io_uring makes sockets without a syscall that this filter could see.
        "io_uring_setup": verdict(missing),
    }
    rules |= dict.fromkeys(_ALWAYS_DENIED if ipc else _ALWAYS_DENIED + _SHARED_IPC, verdict(forbidden))
    if unix_sockets != "all":
        # A datagram can be aimed at any socket on the host without connecting, even from one end of a pair.
        connected = [SOCK_STREAM, SOCK_SEQPACKET]
        sockets, pairs = [], connected
        if unix_sockets == "streams":
            # The supervisor then answers each request for a datagram pair, so the kernel never makes one.
            sockets, pairs = connected, [*connected, SOCK_DGRAM]
        for_unix = by_argument(1, sockets, ALLOW, denied, mask=SOCK_TYPE_MASK)
        rules["socket"] = [load_argument(0), *if_equal(AF_UNIX, for_unix), *rules["socket"]]
        rules["socketpair"] = by_argument(1, pairs, ALLOW, denied, mask=SOCK_TYPE_MASK)
    if guard_truncation:
        # These two flag values truncate a file without opening it for writing.
        truncating = [O_TRUNC, O_TRUNC | O_ACCMODE]
        for name, flags_index in (("open", 1), ("openat", 2)):
            rules[name] = by_argument(flags_index, truncating, denied, ALLOW, mask=O_TRUNC | O_ACCMODE)
        rules |= {"truncate": verdict(denied), "openat2": verdict(missing)}

    # The rules know only this architecture's numbers.
    start = [LOAD_ARCH, (JEQ, 1, 0, AUDIT_ARCH[machine]), *verdict(KILL_PROCESS)]
    start += [LOAD_NUMBER, (JGE, 0, 1, X32_SYSCALL_BIT), *verdict(missing)]
    return assemble(start, rules, machine)
