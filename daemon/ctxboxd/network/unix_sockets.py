"""Makes each of a job's connections for it, so that of all Unix sockets it reaches only its own.

Unlike the record, this is a boundary. No `connect` is ever let go on, whatever its address, since another thread
could change the address or the descriptor once they have been checked.
"""

import _thread
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ctxboxd.network import namespace
from ctxboxd.supervisor.process_tree import LISTING
from ctxboxd.supervisor.syscall import CWD, Syscall, walked_path
from ctxboxd.support import kernel
from ctxboxd.support.real_paths import open_without_links

DIAGNOSIS = (socket.AF_NETLINK, socket.SOCK_RAW, 4) if hasattr(socket, "AF_NETLINK") else (0, 0, 0)
_HEADER, _REQUEST, _ENTRY, _ATTRIBUTE = (
    struct.Struct(form) for form in ("=IHHII", "=BBxxIIIQ", "=BBBxIQ", "=HH")
)
_BY_FAMILY, _ERROR, _DONE, _DUMP = 20, 2, 3, 0x301
_LISTENING, _WITH_NAME_AND_FILE, _NAME, _FILE = 1 << 10, 3, 0, 1

# An abstract name, which starts with NUL, or a file's inode and device as the kernel counts them.
Address = bytes | tuple[int, int]


class Listener(NamedTuple):
    address: Address
    type: int
    inode: int
    # Unlike the inode, this is never used again.
    cookie: int


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes both start with their length and kind, and are padded to four bytes."""
    offset = 0
    while offset < len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += max(length + 3 & ~3, header.size)


def listeners(diagnosis: socket.socket) -> list[Listener]:
    request, found = _REQUEST.pack(socket.AF_UNIX, 0, _LISTENING, 0, _WITH_NAME_AND_FILE, 0), list[Listener]()
    diagnosis.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
    while True:
        for kind, body in _parts(diagnosis.recv(1 << 16), _HEADER):
            if kind in (_DONE, _ERROR):
                if code := -struct.unpack_from("=i", body)[0]:
                    raise OSError(code, os.strerror(code))
                return found
            _, socket_type, _, inode, cookie = _ENTRY.unpack_from(body)
            attributes = dict(_parts(body[_ENTRY.size :], _ATTRIBUTE))
            file = attributes.get(_FILE)
            address = struct.unpack("=II", file) if file else attributes.get(_NAME, b"")
            found.append(Listener(address, socket_type, inode, cookie))


def address_of(file: int, pid: int) -> Address:
    """`file` was opened in that process's view. `stat` won't do: on btrfs and overlays it gives other numbers."""
    with open(f"/proc/self/fdinfo/{file}") as lines:
        facts = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    with open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
        device = next((row[2] for row in map(str.split, mounts) if row[0] == facts["mnt_id"]), "0:0")
    major, minor = map(int, device.split(":"))
    return int(facts.get("ino", 0)) & 0xFFFFFFFF, major << 20 | minor


_LONGEST_ADDRESS, _NETWORK_COOKIE = 128, 71
# The kernel turns this into EINTR, or starts the call again, as the signal's handler asks.
_INTERRUPTED = 512
_UNIX = struct.pack("=H", socket.AF_UNIX)


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _network_of(link: socket.socket) -> bytes:
    return link.getsockopt(socket.SOL_SOCKET, _NETWORK_COOKIE, 8)


def _is_held_by_the_job(listener: Listener) -> bool:
    wanted = f"socket:[{listener.inode}]"
    for pid in reversed(LISTING.of_the_job()):
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{number}") == wanted:
                        return True
    return False


class Connector:
    """Answers one job's calls of `connect`."""

    def __init__(self, writable: tuple[str, ...] | None) -> None:
        """`writable` is where the job can have made a socket, or None if its mounts say that."""
        self._writable = writable and tuple(f"{path}/" for path in writable)
        # For each network, a socket through which the kernel lists it.
        self._diagnoses: dict[bytes, socket.socket] = {}
        self._own_cookies: set[int] = set()
        # A signal can start a call again that has been made. These are the results, by socket.
        self._unheard: dict[int, int] = {}
        self._blocked: set[Syscall] = set()

    def answer(self, call: Syscall, descriptor: int, pointer: int, length: int) -> None:
        with ExitStack() as held:
            try:
                link, address = self._checked(call, descriptor, pointer, length & 0xFFFFFFFF, held)
            except OSError as error:
                call.answer(-(error.errno or errno.EIO))
                return
            work = call, link.fileno(), address, held.pop_all()
        if os.get_blocking(link.fileno()):
            # The server may be a process of the job, which needs this thread's answers before it can accept.
            self._blocked.add(call)
            with suppress(RuntimeError):
                _thread.start_new_thread(self._connect, work)
                return
        self._connect(*work)

    def _connect(self, call: Syscall, link: int, address: bytes, held: ExitStack) -> None:
        with held:
            inode = os.fstat(link).st_ino
            result = self._unheard[inode] if inode in self._unheard else kernel.connect(link, address)
        if result in (0, -errno.EINPROGRESS):
            self._unheard[inode] = result
        self._blocked.discard(call)
        if call.answer(result):
            self._unheard.pop(inode, None)

    def look_for_signals(self) -> bool:
        """The kernel lets no handled signal end a call that waits here, so this does. Gives whether any still waits."""
        for call in [*self._blocked]:
            with suppress(OSError, IndexError):
                own, shared, blocked = (int(call.status(name), 16) for name in ("SigPnd", "ShdPnd", "SigBlk"))
                if not (own | (shared if int(call.status("Tgid")) == call.pid else 0)) & ~blocked:
                    continue
                call.answer(-_INTERRUPTED)
            self._blocked.discard(call)
        return bool(self._blocked)

    def _checked(
        self, call: Syscall, descriptor: int, pointer: int, length: int, held: ExitStack
    ) -> tuple[socket.socket, bytes]:
        """Gives a copy of the job's socket, and the address at which this process reaches what the job means."""
        if length > _LONGEST_ADDRESS:
            raise _fail(errno.EINVAL)
        address = call.read(pointer, length) if length else b""
        copy = kernel.copy_descriptor(int(call.status("Tgid")), descriptor & 0x7FFFFFFF)
        held.callback(os.close, copy)
        held.callback((link := socket.socket(fileno=copy)).detach)
        call.confirm()
        if link.family == socket.AF_UNIX:
            if address[:2] != _UNIX or length < 3:
                raise _fail(errno.EINVAL)
            if address[2]:
                file = self._open(call, os.fsdecode(address[2:].partition(b"\0")[0]), held)
                self._check_owner(call, link, address_of(file, call.pid))
                return link, _UNIX + b"/proc/self/fd/%d" % file
            self._check_owner(call, link, address[2:])
        elif link.family not in (socket.AF_INET, socket.AF_INET6) and any(address[2:]):
            raise _fail(errno.EPERM)  # Over netlink, this process may have rights that the job lacks.
        return link, address

    def _open(self, call: Syscall, given: str, held: ExitStack) -> int:
        """While the file is held open, no other can take its inode."""
        path = walked_path(call, CWD, given, follows=True)
        held.callback(os.close, root := os.open(f"/proc/{call.pid}/root", os.O_PATH))
        if (file := open_without_links(root, path.lstrip("/") or ".", os.O_PATH)) < 0:
            raise _fail(-file)
        held.callback(os.close, file)
        if not stat.S_ISSOCK(os.fstat(file).st_mode):
            raise _fail(errno.ECONNREFUSED)
        # Subvolumes of btrfs share a device and repeat inodes, so a match alone could be the host's socket.
        if os.fstatvfs(file).f_flag & os.ST_RDONLY or (
            self._writable and not path.startswith(self._writable)
        ):
            raise _fail(errno.EACCES)
        return file

    def _check_owner(self, call: Syscall, link: socket.socket, address: Address) -> None:
        found = [each for each in listeners(self._diagnosis(call, link)) if each.address == address]
        # One abstract name can stand for a socket of each type.
        found = [each for each in found if each.type == link.type or not isinstance(address, bytes)]
        if found and all(each.cookie in self._own_cookies or _is_held_by_the_job(each) for each in found):
            self._own_cookies.update(each.cookie for each in found)
            return
        # Tools take a refused connection to mean that the file is stale, and remove it.
        with socket.socket(*DIAGNOSIS) as on_host:
            is_live = found or (
                isinstance(address, tuple) and any(each.address == address for each in listeners(on_host))
            )
        raise _fail(errno.EACCES if is_live else errno.ECONNREFUSED)

    def _diagnosis(self, call: Syscall, link: socket.socket) -> socket.socket:
        if (network := _network_of(link)) not in self._diagnoses:
            made = socket.socket(*DIAGNOSIS)
            if _network_of(made) != network:
                made.close()
                made = namespace.socket_in(call.pid, DIAGNOSIS)
            if _network_of(made) != network:
                made.close()
                raise _fail(errno.EACCES)
            self._diagnoses[network] = made
        return self._diagnoses[network]


def answer_datagram_pair(call: Syscall, family: int, flags: int, out: int) -> None:
    if family & 0xFFFFFFFF != socket.AF_UNIX:
        call.answer(-errno.EOPNOTSUPP)
        return
    try:
        first, second = namespace.pair_in(call.pid, socket.SOCK_SEQPACKET | flags & os.O_NONBLOCK)
        with first, second:
            numbers = [call.hand_over(end.fileno(), flags, is_followed=False) for end in (first, second)]
        call.write(out, struct.pack("=2i", *numbers))
    except OSError as error:
        call.answer(-(error.errno or errno.EIO))
    else:
        call.answer(0)
