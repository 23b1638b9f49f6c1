"""The syscall handler that lets a job reach its own Unix sockets, and only those of the host's that are allowed.

Before version 9, Landlock can't tell the two apart, so the supervisor makes each connection on a copy of the job's
socket. This is a security boundary. No `connect` is ever passed on to the kernel, whatever its address, since another
thread could change the address or the descriptor after the check.
"""

import _thread
import errno
import math
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ctxboxd.network import namespace
from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.process_tree import LISTING, open_descriptors
from ctxboxd.supervisor.syscall import AT_FDCWD, Syscall, walk_path
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import os_error

NO_OWN_SOCKETS = (
    "A job can't make Unix sockets of its own (socketpair works). That needs Linux 5.14 with unix_diag, and a "
    "supervisor that may look into its job."
)

SO_NETNS_COOKIE = 71
# The kernel turns this into EINTR, or restarts the call, as the signal's handler asks.
ERESTARTSYS = 512
_MAX_SOCKADDR_BYTES = 128
_SIGNAL_CHECK_SECONDS = 0.05
_AF_UNIX_BYTES = struct.pack("=H", socket.AF_UNIX)

# An abstract name, which starts with NUL, or a socket file's inode and device as the kernel numbers them.
Address = bytes | tuple[int, int]


class Listener(NamedTuple):
    """A listening Unix socket."""

    address: Address
    type: int
    inode: int
    # Unlike the inode, this number is never used again.
    cookie: int


class UnixSocketsSettings(NamedTuple):
    # The folders in which the job can have made a socket, beside its scratch folder. None if its mounts say that.
    writable: tuple[str, ...] | None
    # The real paths of the host's sockets that the user has opened.
    allowed: tuple[str, ...] = ()

    @property
    def stops(self) -> Stops:
        return Stops.CONNECT | Stops.DATAGRAM_PAIRS

    def start(self, job: JobContext) -> Handler:
        return UnixSockets(None if self.writable is None else (*self.writable, job.scratch, "/dev/shm"), self.allowed)


class UnixSockets(Handler):
    def __init__(self, writable: tuple[str, ...] | None, allowed: tuple[str, ...]) -> None:
        self._allowed = allowed
        self._writable = writable and as_prefixes(writable)
        # For each network namespace, a netlink socket through which the kernel lists its Unix sockets.
        self._diag_sockets: dict[bytes, socket.socket] = {}
        self._own_cookies: set[int] = set()
        # A signal can restart a connect that has been made already. These are the results, by the socket's inode.
        self._undelivered: dict[int, int] = {}
        self._blocked: set[Syscall] = set()

    def connect(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> bool:
        with ExitStack() as held:
            try:
                copy, address = self._checked(call, descriptor, sockaddr, length & 0xFFFFFFFF, held)
            except OSError as error:
                call.answer(-(error.errno or errno.EIO))
                return True
            work = call, copy.fileno(), address, held.pop_all()
        if os.get_blocking(copy.fileno()):
            # The server may be a process of the job, which needs this thread's answers before it can accept.
            self._blocked.add(call)
            with suppress(RuntimeError):
                _thread.start_new_thread(self._connect_and_answer, work)
                return True
        self._connect_and_answer(*work)
        return True

    def datagram_pair(self, call: Syscall, family: int, flags: int, out: int) -> Result:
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

    def between_syscalls(self, now: float) -> float:
        """Interrupts each blocked connect whose thread has a signal pending, which the kernel won't do here."""
        if not self._blocked:
            return math.inf
        for call in [*self._blocked]:
            with logging_failure("looking for a signal", (FileNotFoundError, ProcessLookupError, IndexError)):
                own, shared, masked = (int(call.status(name), 16) for name in ("SigPnd", "ShdPnd", "SigBlk"))
                is_main_thread = int(call.status("Tgid")) == call.pid
                if not (own | (shared if is_main_thread else 0)) & ~masked:
                    continue
                call.answer(-ERESTARTSYS)
            self._blocked.discard(call)
        return now + _SIGNAL_CHECK_SECONDS

    def _connect_and_answer(self, call: Syscall, copy: int, address: bytes, held: ExitStack) -> None:
        with held:
            inode = os.fstat(copy).st_ino
            result = self._undelivered[inode] if inode in self._undelivered else kernel.connect(copy, address)
        if result in (0, -errno.EINPROGRESS):
            self._undelivered[inode] = result
        self._blocked.discard(call)
        if call.answer(result):
            self._undelivered.pop(inode, None)

    def _checked(
        self, call: Syscall, descriptor: int, sockaddr: int, length: int, held: ExitStack
    ) -> tuple[socket.socket, bytes]:
        """Returns a copy of the job's socket, and the address at which this process reaches what the job means."""
        if length > _MAX_SOCKADDR_BYTES:
            raise os_error(errno.EINVAL)
        address = call.read(sockaddr, length) if length else b""
        number = kernel.copy_descriptor(int(call.status("Tgid")), descriptor & 0x7FFFFFFF)
        held.callback(os.close, number)
        copy = socket.socket(fileno=number)
        held.callback(copy.detach)
        call.check_still_waiting()
        if copy.family == socket.AF_UNIX:
            if address[:2] != _AF_UNIX_BYTES or length < 3:
                raise os_error(errno.EINVAL)
            if address[2]:
                path = walk_path(call, AT_FDCWD, os.fsdecode(address[2:].partition(b"\0")[0]), follows=True)
                file = self._open_socket_file(call, path, held)
                if path not in self._allowed:
                    self._check_place(path, file)
                    self._check_owner(call, copy, _address_of_file(file, call.pid))
                return copy, _AF_UNIX_BYTES + b"/proc/self/fd/%d" % file
            self._check_owner(call, copy, address[2:])
        elif copy.family not in (socket.AF_INET, socket.AF_INET6) and any(address[2:]):
            raise os_error(errno.EPERM)  # Over netlink, this process may have rights that the job lacks.
        return copy, address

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

    def _check_owner(self, call: Syscall, copy: socket.socket, address: Address) -> None:
        """Raises OSError unless a process of the job is what listens at the address."""
        found = [each for each in _listeners(self._diag_socket(call, copy)) if each.address == address]
        # One abstract name can stand for a socket of each type.
        found = [each for each in found if each.type == copy.type or not isinstance(address, bytes)]
        if found and all(each.cookie in self._own_cookies or _is_held_by_the_job(each) for each in found):
            self._own_cookies.update(each.cookie for each in found)
            return
        # Tools take ECONNREFUSED to mean that the file is stale, and remove it. So a live socket gets EACCES.
        if not found and isinstance(address, tuple):
            with socket.socket(*_SOCK_DIAG) as on_host:
                found = [each for each in _listeners(on_host) if each.address == address]
        raise os_error(errno.EACCES if found else errno.ECONNREFUSED)

    def _diag_socket(self, call: Syscall, copy: socket.socket) -> socket.socket:
        if (network := _namespace_of(copy)) not in self._diag_sockets:
            made = socket.socket(*_SOCK_DIAG)
            if _namespace_of(made) != network:
                made.close()
                made = namespace.socket_in(call.pid, _SOCK_DIAG)
            if _namespace_of(made) != network:
                made.close()
                raise os_error(errno.EACCES)
            self._diag_sockets[network] = made
        return self._diag_sockets[network]


def _namespace_of(sock: socket.socket) -> bytes:
    return sock.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)


def _is_held_by_the_job(listener: Listener) -> bool:
    wanted = f"socket:[{listener.inode}]"
    return any(target == wanted for pid in reversed(LISTING.of_the_job()) for target, _ in open_descriptors(pid))


# Listing sockets through netlink, as in sock_diag(7)

AF_NETLINK, NETLINK_SOCK_DIAG = 16, 4
SOCK_DIAG_BY_FAMILY, NLM_F_DUMP_REQUEST = 20, 0x301
NLMSG_ERROR, NLMSG_DONE = 2, 3
TCPF_LISTEN, UDIAG_SHOW_NAME_AND_VFS = 1 << 10, 3
UNIX_DIAG_NAME, UNIX_DIAG_VFS = 0, 1
_SOCK_DIAG = (AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG)
_NLMSGHDR, _NLATTR = struct.Struct("=IHHII"), struct.Struct("=HH")
_UNIX_DIAG_REQ, _UNIX_DIAG_MSG = struct.Struct("=BBxxIIIQ"), struct.Struct("=BBBxIQ")


def _listeners(diag: socket.socket) -> list[Listener]:
    request = _UNIX_DIAG_REQ.pack(socket.AF_UNIX, 0, TCPF_LISTEN, 0, UDIAG_SHOW_NAME_AND_VFS, 0)
    diag.send(_NLMSGHDR.pack(_NLMSGHDR.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_DUMP_REQUEST, 0, 0) + request)
    found: list[Listener] = []
    while True:
        for kind, body in _netlink_parts(diag.recv(1 << 16), _NLMSGHDR):
            if kind in (NLMSG_DONE, NLMSG_ERROR):
                if code := -struct.unpack_from("=i", body)[0]:
                    raise os_error(code)
                return found
            _, socket_type, _, inode, cookie = _UNIX_DIAG_MSG.unpack_from(body)
            attributes = dict(_netlink_parts(body[_UNIX_DIAG_MSG.size :], _NLATTR))
            file = attributes.get(UNIX_DIAG_VFS)
            address = struct.unpack("=II", file) if file else attributes.get(UNIX_DIAG_NAME, b"")
            found.append(Listener(address, socket_type, inode, cookie))


def _netlink_parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Splits messages or attributes. Both start with their length and kind, and are padded to four bytes."""
    offset = 0
    while offset < len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += max(length + 3 & ~3, header.size)


def _address_of_file(file: int, pid: int) -> Address:
    """`file` was opened in that process's mounts. `stat` won't do, as it gives other numbers on btrfs and overlays."""
    with open(f"/proc/self/fdinfo/{file}") as lines:
        facts = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    with open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
        device = next((row[2] for row in map(str.split, mounts) if row[0] == facts["mnt_id"]), "0:0")
    major, minor = map(int, device.split(":"))
    return int(facts.get("ino", 0)) & 0xFFFFFFFF, major << 20 | minor
