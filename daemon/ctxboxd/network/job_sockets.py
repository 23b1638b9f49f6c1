"""The syscall handler that makes a job's connections for it, on a copy of its socket.

This is a security boundary. A call that has been checked is never passed on to the kernel, since another thread could
change its address or its descriptor after the check. `unix_sockets.py` and `shared_loopback.py` say what is allowed.

Two calls do go on, because Landlock judges them: a Unix socket's bind and, from version 9, its connect. If a thread
swaps a TCP socket in, Landlock refuses the call from version 4. Before that, the socket can be bound elsewhere than to
loopback, but never listened on there.
"""

import _thread
import errno
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from ctxboxd.network.shared_loopback import (
    OthersPorts,
    SharedLoopback,
    connect_without_waiting,
    mute_udp_socket,
    name_in_proc,
    target_of,
)
from ctxboxd.network.unix_sockets import UnixRules, UnixSockets, datagram_pair
from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.process_tree import LISTING, open_descriptors
from ctxboxd.supervisor.syscall import SOCK_TYPE_MASK, Syscall
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import os_error

# The kernel turns this into EINTR, or restarts the call, as the signal's handler asks.
ERESTARTSYS = 512
_MAX_SOCKADDR_BYTES = 128
_CHECK_SECONDS = 0.05
_SWEEP_AFTER_SOCKETS, _MAX_LISTENERS_REMEMBERED = 200, 4096
_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


class JobSocketsSettings(NamedTuple):
    # None where Landlock tells the job's own Unix sockets from the host's.
    unix: UnixRules | None
    # The ports that lead to the daemon. None where the job has the open network, or a namespace of its own.
    forwarded: tuple[int, ...] | None = None
    # Whether the supervisor must make the job's sockets, because it can't copy them.
    makes_sockets: bool = False

    @property
    def stops(self) -> Stops:
        stops = Stops.CONNECT
        if self.unix:
            stops |= Stops.DATAGRAM_PAIRS
        if self.forwarded is not None:
            stops |= Stops.SERVING | Stops.UDP_SOCKETS
        if self.makes_sockets:
            stops |= Stops.SERVING | Stops.ALL_SOCKETS
        return stops

    def start(self, job: JobContext) -> Handler:
        return JobSockets(self, job)


class _MadeSockets:
    """The sockets that the supervisor has made for a job. Docker's default filter refuses pidfd_getfd.

    A socket can't close while it is held here. So it is let go once it connects or listens, or the job closes it.
    """

    def __init__(self) -> None:
        # The key is what a link in /proc says. With each socket is the link at which the job last had it.
        self._held: dict[str, tuple[socket.socket, str]] = {}
        self._listening: dict[str, None] = {}
        self._made_since_sweep = 0
        self.next_sweep = math.inf

    def add(self, made: socket.socket, link: str) -> None:
        self._held[name_in_proc(made)] = made, link
        self._made_since_sweep += 1
        self.next_sweep = min(self.next_sweep, time.monotonic() + _CHECK_SECONDS)
        if self._made_since_sweep >= _SWEEP_AFTER_SOCKETS:
            self.sweep()

    def copy(self, link: str) -> int | None:
        """Returns None for a socket that isn't held."""
        if not (name := target_of(link)).startswith("socket:"):
            raise os_error(errno.ENOTSOCK if name else errno.EBADF)
        return os.dup(self._held[name][0].fileno()) if name in self._held else None

    def has_listened(self, link: str) -> bool:
        return target_of(link) in self._listening

    def release_if_in_use(self, copy: socket.socket) -> None:
        if copy.type == socket.SOCK_DGRAM or (name := name_in_proc(copy)) not in self._held:
            return
        if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._listening[name] = None
            if len(self._listening) > _MAX_LISTENERS_REMEMBERED:
                del self._listening[next(iter(self._listening))]
        elif not _has_peer(copy):
            return
        self._held.pop(name)[0].close()

    def sweep(self) -> None:
        for made, _ in [*self._held.values()]:
            self.release_if_in_use(made)
        if moved := [name for name, (_, link) in self._held.items() if target_of(link) != name]:
            in_job = {name for pid in LISTING.of_the_job() for name, _ in open_descriptors(pid)}
            for name in set(moved) - in_job:
                self._held.pop(name)[0].close()
        self._made_since_sweep = 0
        self.next_sweep = time.monotonic() + _CHECK_SECONDS if self._held else math.inf


class JobSockets(Handler):
    def __init__(self, settings: JobSocketsSettings, job: JobContext) -> None:
        self._unix = settings.unix and UnixSockets(settings.unix, job.scratch)
        self._loopback = None if settings.forwarded is None else SharedLoopback(settings.forwarded, job.gateway)
        self._made = _MadeSockets() if settings.makes_sockets else None
        # A signal can restart a connect that has been made already. These are the results, by the socket's inode.
        self._undelivered: dict[int, int] = {}
        self._blocked: set[Syscall] = set()
        self._next_check = 0.0

    def new_socket(self, call: Syscall, family: int, flags: int, protocol: int) -> Result:
        kind = flags & SOCK_TYPE_MASK
        if self._loopback and family in _IP_FAMILIES and kind != socket.SOCK_STREAM:
            made = mute_udp_socket(family)
        else:
            with kernel.WithoutCapabilities():
                made = socket.socket(family, kind, protocol)
        with ExitStack() as on_exit:
            on_exit.enter_context(made)
            os.set_blocking(made.fileno(), not flags & os.O_NONBLOCK)
            number = call.add_descriptor(made.fileno(), flags)
            if self._made:
                on_exit.pop_all()
                self._made.add(made, _lasting_link_to(call, number))
        return number

    def datagram_pair(self, call: Syscall, family: int, flags: int, out: int) -> Result:
        return datagram_pair(call, family, flags, out)

    def bind_socket(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> Result:
        if self._made:
            self._made.sweep()  # A program often binds a port to learn that it is free, closes it, and binds it again.
        with ExitStack() as held:
            copy = self._copy(call, descriptor, held)
            if not self._loopback or not copy or copy.family not in _IP_FAMILIES:
                return None
            self._loopback.bind(copy, _read_address(call, sockaddr, length))
        return 0

    def listen(self, call: Syscall, descriptor: int, backlog: int) -> Result:
        with ExitStack() as held:
            if not (copy := self._copy(call, descriptor, held)):
                return 0 if self._made and self._made.has_listened(_link_to(call, descriptor)) else -errno.EINVAL
            backlog = min(backlog, 0x7FFFFFFF)
            if self._loopback and copy.family in _IP_FAMILIES:
                self._loopback.listen(copy, backlog)
            else:
                copy.listen(backlog)
            if self._made:
                self._made.release_if_in_use(copy)
        return 0

    def connect(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> bool:
        result: Result
        with ExitStack() as held:
            try:
                if not (copy := self._copy(call, descriptor, held)):
                    raise os_error(errno.EISCONN)
                address = _read_address(call, sockaddr, length)
                if self._loopback and copy.family in _IP_FAMILIES:
                    link, answer = partial(_lasting_link_to, call, descriptor), partial(self._answer, call)
                    if (result := self._loopback.connect(copy, address, link, answer)) is None:
                        self._blocked.add(call)
                elif self._unix:
                    result = self._connect_unless_refused(self._unix, call, copy, address, held)
                else:
                    return False
                if self._made and result is not None:
                    self._made.release_if_in_use(copy)
            except OSError as error:
                result = -(error.errno or errno.EIO)
        # The copy is closed by now. The job may close its own at once, and its peer must see that.
        if result is not None:
            call.answer(result)
        return True

    def answer_request(self, request: object, channel: socket.socket) -> bool:
        return bool(self._loopback and self._loopback.answer_request(request, channel))

    def finish(self, paused: list[int] | None) -> OthersPorts | None:
        if self._made:
            self._made.sweep()
        return self._loopback.report() if self._loopback else None

    def between_syscalls(self, now: float) -> float:
        if self._made and now >= self._made.next_sweep:
            self._made.sweep()
        is_waiting = self._blocked or (self._loopback and self._loopback.has_handshakes)
        if is_waiting and now >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            self._interrupt_signalled()
            if self._loopback:
                self._loopback.watch_handshakes()
        return min(self._next_check if is_waiting else math.inf, self._made.next_sweep if self._made else math.inf)

    def _copy(self, call: Syscall, descriptor: int, held: ExitStack) -> socket.socket | None:
        """Returns a copy of the job's socket, or None if the supervisor has had to let go of it."""
        descriptor &= 0x7FFFFFFF
        number = self._made.copy(_link_to(call, descriptor)) if self._made else call.copy_descriptor(descriptor)
        if number is None:
            return None
        held.callback(os.close, number)
        copy = socket.socket(fileno=number)
        held.callback(copy.detach)
        call.check_still_waiting()
        return copy

    def _connect_unless_refused(
        self, unix: UnixSockets, call: Syscall, copy: socket.socket, address: bytes, held: ExitStack
    ) -> Result:
        """Returns None if a thread will answer the call. That thread then owns what is `held`."""
        if copy.family == socket.AF_UNIX:
            address = unix.checked_address(call, copy, address, held)
            if self._made:
                result = connect_without_waiting(copy.fileno(), address)
                if result != -errno.EAGAIN or not os.get_blocking(copy.fileno()):
                    return result
        elif copy.family not in _IP_FAMILIES and any(address[2:]):
            raise os_error(errno.EPERM)  # Over netlink, this process may have rights that the job lacks.
        work = call, copy.fileno(), address, held.pop_all()
        if os.get_blocking(copy.fileno()):
            # The server may be a process of the job, which needs this thread's answers before it can accept.
            self._blocked.add(call)
            with suppress(RuntimeError):
                _thread.start_new_thread(self._connect_and_answer, (*work, kernel.connect))
                return None
        self._connect_and_answer(*work, connect_without_waiting)
        return None

    def _connect_and_answer(
        self, call: Syscall, copy: int, address: bytes, held: ExitStack, connect: Callable[[int, bytes], int]
    ) -> None:
        with held:
            inode = os.fstat(copy).st_ino
            result = self._undelivered[inode] if inode in self._undelivered else connect(copy, address)
        if result in (0, -errno.EINPROGRESS):
            self._undelivered[inode] = result
        if self._answer(call, result):
            self._undelivered.pop(inode, None)

    def _answer(self, call: Syscall, result: int) -> bool:
        self._blocked.discard(call)
        return call.answer(result)

    def _interrupt_signalled(self) -> None:
        """Interrupts each blocked connect whose thread has a signal pending, which the kernel won't do here."""
        for call in [*self._blocked]:
            with logging_failure("looking for a signal", (FileNotFoundError, ProcessLookupError, IndexError)):
                own, shared, masked = (int(call.status(name), 16) for name in ("SigPnd", "ShdPnd", "SigBlk"))
                is_main_thread = int(call.status("Tgid")) == call.pid
                if not (own | (shared if is_main_thread else 0)) & ~masked:
                    continue
                call.answer(-ERESTARTSYS)
            self._blocked.discard(call)


def _read_address(call: Syscall, sockaddr: int, length: int) -> bytes:
    if (length := length & 0xFFFFFFFF) > _MAX_SOCKADDR_BYTES:
        raise os_error(errno.EINVAL)
    return call.read(sockaddr, length)


def _link_to(call: Syscall, descriptor: int) -> str:
    return f"/proc/{call.pid}/fd/{descriptor}"


def _lasting_link_to(call: Syscall, descriptor: int) -> str:
    """The thread that made the call may end before its process does."""
    return f"/proc/{call.status('Tgid')}/fd/{descriptor & 0x7FFFFFFF}"


def _has_peer(copy: socket.socket) -> bool:
    with suppress(OSError):
        copy.getpeername()
        return True
    return False
