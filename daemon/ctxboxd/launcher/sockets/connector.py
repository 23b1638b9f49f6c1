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
from contextlib import ExitStack, suppress

from ctxboxd.launcher import kernel, loopback
from ctxboxd.launcher.processes import LISTING
from ctxboxd.launcher.sockets.listeners import DIAGNOSIS, Address, Listener, address_of, listeners
from ctxboxd.launcher.writes.calls import CWD, WaitingCall
from ctxboxd.launcher.writes.lookup import walked_path
from ctxboxd.support.real_paths import open_without_links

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
        self._blocked: set[WaitingCall] = set()

    def answer(self, call: WaitingCall, descriptor: int, pointer: int, length: int) -> None:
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

    def _connect(self, call: WaitingCall, link: int, address: bytes, held: ExitStack) -> None:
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
        self, call: WaitingCall, descriptor: int, pointer: int, length: int, held: ExitStack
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

    def _open(self, call: WaitingCall, given: str, held: ExitStack) -> int:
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

    def _check_owner(self, call: WaitingCall, link: socket.socket, address: Address) -> None:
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

    def _diagnosis(self, call: WaitingCall, link: socket.socket) -> socket.socket:
        if (network := _network_of(link)) not in self._diagnoses:
            made = socket.socket(*DIAGNOSIS)
            if _network_of(made) != network:
                made.close()
                made = loopback.socket_in(call.pid, DIAGNOSIS)
            if _network_of(made) != network:
                made.close()
                raise _fail(errno.EACCES)
            self._diagnoses[network] = made
        return self._diagnoses[network]
