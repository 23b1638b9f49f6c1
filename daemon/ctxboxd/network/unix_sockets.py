"""Lets a job reach its own Unix sockets, and only those of the host's that are allowed.

Before version 9, Landlock can't tell the two apart, so `job_sockets.py` makes each connection after this check.
"""

import errno
import os
import socket
import stat
import struct
from contextlib import ExitStack
from typing import NamedTuple

from ctxboxd.network import namespace
from ctxboxd.network.sock_diag import SOCK_DIAG, UnixAddress, UnixListener, unix_listeners
from ctxboxd.supervisor.process_tree import LISTING, open_descriptors
from ctxboxd.supervisor.syscall import AT_FDCWD, Syscall, walk_path
from ctxboxd.support import kernel
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import os_error

SO_NETNS_COOKIE = 71
_AF_UNIX_BYTES = struct.pack("=H", socket.AF_UNIX)


class UnixRules(NamedTuple):
    # The folders in which the job can have made a socket, beside its scratch folder. None if its mounts say that.
    writable: tuple[str, ...] | None
    # The real paths of the host's sockets that the user has opened.
    allowed: tuple[str, ...] = ()


def datagram_pair(call: Syscall, family: int, flags: int, out: int) -> int:
    """Makes a SOCK_SEQPACKET pair instead, which keeps messages apart too.

    Either end of a real datagram pair could be aimed at any socket on the host.
    """
    if family != socket.AF_UNIX:
        return -errno.EOPNOTSUPP
    first, second = namespace.socket_pair_in(call.pid, socket.SOCK_SEQPACKET | flags & os.O_NONBLOCK)
    with first, second:
        numbers = [call.add_descriptor(end.fileno(), flags) for end in (first, second)]
    call.write(out, struct.pack("=2i", *numbers))
    return 0


class UnixSockets:
    def __init__(self, rules: UnixRules, scratch: str) -> None:
        self._allowed = rules.allowed
        self._writable = None if rules.writable is None else as_prefixes((*rules.writable, scratch, "/dev/shm"))
        # For each network namespace, a netlink socket through which the kernel lists its Unix sockets.
        self._diag_sockets: dict[bytes, socket.socket] = {}
        self._own_cookies: set[int] = set()

    def checked_address(self, call: Syscall, copy: socket.socket, address: bytes, held: ExitStack) -> bytes:
        """Returns the address at which this process reaches what the job means, or raises OSError."""
        if address[:2] != _AF_UNIX_BYTES or len(address) < 3:
            raise os_error(errno.EINVAL)
        if not address[2]:
            self._check_owner(call, copy, address[2:])
            return address
        path = walk_path(call, AT_FDCWD, os.fsdecode(address[2:].partition(b"\0")[0]), follows=True)
        file = self._open_socket_file(call, path, held)
        if path not in self._allowed:
            self._check_place(path, file)
            self._check_owner(call, copy, _address_of_file(file, call.pid))
        return _AF_UNIX_BYTES + b"/proc/self/fd/%d" % file

    def _open_socket_file(self, call: Syscall, path: str, held: ExitStack) -> int:
        """Opens the file and holds it, so that no other can take its inode before the connection is made."""
        held.callback(os.close, root := os.open(f"/proc/{call.pid}/root", os.O_PATH))
        if (file := kernel.open_without_links(root, path.lstrip("/") or ".", os.O_PATH)) < 0:
            raise os_error(-file)
        held.callback(os.close, file)
        if not stat.S_ISSOCK(os.fstat(file).st_mode):
            raise os_error(errno.ECONNREFUSED)
        return file

    def _check_place(self, path: str, file: int) -> None:
        # Subvolumes of btrfs share a device and repeat inodes, so a matching address alone could be the host's socket.
        is_read_only = os.fstatvfs(file).f_flag & os.ST_RDONLY
        if is_read_only or (self._writable and not path.startswith(self._writable)):
            raise os_error(errno.EACCES)

    def _check_owner(self, call: Syscall, copy: socket.socket, address: UnixAddress) -> None:
        """Raises OSError unless a process of the job is what listens at the address."""
        found = [each for each in unix_listeners(self._diag_socket(call, copy)) if each.address == address]
        # One abstract name can stand for a socket of each type.
        found = [each for each in found if each.type == copy.type or not isinstance(address, bytes)]
        if found and all(each.cookie in self._own_cookies or _is_held_by_the_job(each) for each in found):
            self._own_cookies.update(each.cookie for each in found)
            return
        # Tools take ECONNREFUSED to mean that the file is stale, and remove it. So a live socket gets EACCES.
        if not found and isinstance(address, tuple):
            with socket.socket(*SOCK_DIAG) as on_host:
                found = [each for each in unix_listeners(on_host) if each.address == address]
        raise os_error(errno.EACCES if found else errno.ECONNREFUSED)

    def _diag_socket(self, call: Syscall, copy: socket.socket) -> socket.socket:
        if (network := _namespace_of(copy)) not in self._diag_sockets:
            made = socket.socket(*SOCK_DIAG)
            if _namespace_of(made) != network:
                made.close()
                made = namespace.socket_in(call.pid, SOCK_DIAG)
            if _namespace_of(made) != network:
                made.close()
                raise os_error(errno.EACCES)
            self._diag_sockets[network] = made
        return self._diag_sockets[network]


def _namespace_of(sock: socket.socket) -> bytes:
    return sock.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)


def _is_held_by_the_job(listener: UnixListener) -> bool:
    wanted = f"socket:[{listener.inode}]"
    return any(target == wanted for pid in reversed(LISTING.of_the_job()) for target, _ in open_descriptors(pid))


def _address_of_file(file: int, pid: int) -> UnixAddress:
    """`file` was opened in that process's mounts. `stat` won't do, as it gives other numbers on btrfs and overlays."""
    with open(f"/proc/self/fdinfo/{file}") as lines:
        facts = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    with open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
        device = next((row[2] for row in map(str.split, mounts) if row[0] == facts["mnt_id"]), "0:0")
    major, minor = map(int, device.split(":"))
    return int(facts.get("ino", 0)) & 0xFFFFFFFF, major << 20 | minor
