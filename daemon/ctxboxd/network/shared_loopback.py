"""Confines a job's TCP where it has no network namespace, and so shares the machine's loopback.

This is a security boundary. The supervisor makes each bind, listen and connect on a copy of the job's socket, which it
first binds to the loopback interface. A job can't undo that, so no address or option takes a packet off the machine.

A connection reaches one of the job's own listeners, or else the daemon, which is handed its far end. So the proxy has
no port that another program could use.
"""

import errno
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.network.namespace import ListPorts
from ctxboxd.network.sock_diag import LOOPBACK_IFINDEX, SOCK_DIAG, Endpoint, tcp_socket_at
from ctxboxd.supervisor.messages import Answer, encode
from ctxboxd.supervisor.process_tree import GONE
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import os_error

SO_COOKIE, SO_BINDTOIFINDEX, TCP_INFO = 57, 62, 11
TCP_SYN_SENT, TCP_CLOSE = 2, 7
# Each connection that the daemon is handed comes with the port that the job asked for.
HANDED_PORT = struct.Struct("=H")

_ANY_IPV4, _ANY_IPV6 = bytes(4), bytes(16)
_LOCAL_IPV4, _LOCAL_IPV6 = bytes([127, 0, 0, 1]), bytes(15) + b"\1"
_MAPPED = bytes(10) + b"\xff\xff"
_HANDSHAKE_SECONDS, _MAX_CONNECT_SECONDS = 1, 0.05
_MAX_NOTED_PORTS = 20


class SharePorts(NamedTuple):
    """Tells a supervisor the ports on which the project's other jobs serve."""

    ports: tuple[int, ...]


class ConnectToJob(NamedTuple):
    """Asks a supervisor for a connection to its job's listener. The answer has it attached, if the job listens."""

    port: int


class OthersPorts(NamedTuple):
    """The ports that a job tried, and that something outside its sandbox has."""

    # It wanted to listen on these, and to connect to those.
    taken: tuple[int, ...] = ()
    closed: tuple[int, ...] = ()


class _Handshake(NamedTuple):
    """A connection that waits for room in its listener's queue."""

    copy: socket.socket
    target: Endpoint
    # The job's descriptor, as a link in /proc.
    link: str
    # Ends the job's call, if that is waiting too.
    answer: Callable[[int], object] | None


def endpoint_in(sockaddr: bytes, family: int) -> Endpoint:
    """Reads a raw address as the kernel would. An IPv4 address comes back as four bytes, even if it was mapped."""
    if len(sockaddr) < (16 if family == socket.AF_INET else 24):
        raise os_error(errno.EINVAL)
    if int.from_bytes(sockaddr[:2], sys.byteorder) != family:
        raise os_error(errno.EAFNOSUPPORT)
    address = sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24].removeprefix(_MAPPED)
    return address, int.from_bytes(sockaddr[2:4])


def on_loopback(address: bytes) -> bytes | None:
    """Returns the loopback address that an address means, or None if it is another interface's or machine's."""
    if address in (_ANY_IPV6, _LOCAL_IPV6):
        return _LOCAL_IPV6
    if address == _ANY_IPV4:
        return _LOCAL_IPV4
    return address if len(address) == 4 and address[0] == 127 else None


def _spelled(endpoint: Endpoint, family: int) -> tuple[str, int]:
    address, port = endpoint
    return socket.inet_ntop(
        family, _MAPPED + address if len(address) == 4 and family != socket.AF_INET else address
    ), port


def _endpoint_of(name: tuple[str, int]) -> Endpoint:
    host = name[0].partition("%")[0]
    return socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host).removeprefix(_MAPPED), name[1]


def _family_of(address: bytes) -> socket.AddressFamily:
    return socket.AF_INET if len(address) == 4 else socket.AF_INET6


def _state_of(copy: socket.socket) -> int:
    return copy.getsockopt(socket.IPPROTO_TCP, TCP_INFO, 1)[0]


def _takes_both_families(copy: socket.socket, address: bytes) -> bool:
    return address == _ANY_IPV6 and not copy.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def _keep_to_loopback(copy: socket.socket) -> None:
    """Raises OSError if the job has bound the socket to another interface."""
    if copy.getsockopt(socket.SOL_SOCKET, SO_BINDTOIFINDEX) != LOOPBACK_IFINDEX:
        copy.setsockopt(socket.SOL_SOCKET, SO_BINDTOIFINDEX, LOOPBACK_IFINDEX)


def connect_without_waiting(descriptor: int, sockaddr: bytes) -> int:
    """Returns the result that a non-blocking socket gets. Call this from the main thread.

    The job shares the socket's flags, and could make the call block after all. A timer then ends it.
    """
    if signal.getsignal(signal.SIGALRM) in (signal.SIG_DFL, signal.SIG_IGN):
        signal.signal(signal.SIGALRM, lambda *_: None)
    if blocks := os.get_blocking(descriptor):
        os.set_blocking(descriptor, False)
    signal.setitimer(signal.ITIMER_REAL, _MAX_CONNECT_SECONDS, _MAX_CONNECT_SECONDS)
    result = kernel.connect_once(descriptor, sockaddr)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if blocks:
        os.set_blocking(descriptor, True)
    return result


def _start_connecting(copy: socket.socket, target: Endpoint) -> tuple[int, bool]:
    """Returns the result, and whether the job has the socket blocking. On loopback, a handshake rarely has to wait."""
    address, port = target
    start = copy.family.to_bytes(2, sys.byteorder) + port.to_bytes(2)
    if copy.family == socket.AF_INET:
        sockaddr = start + address + bytes(8)
    else:
        sockaddr = start + bytes(4) + (_MAPPED + address)[-16:] + bytes(4)
    blocks = os.get_blocking(copy.fileno())
    result = connect_without_waiting(copy.fileno(), sockaddr)
    if blocks and result == -errno.EINPROGRESS:
        result = connect_without_waiting(copy.fileno(), sockaddr)  # The kernel now takes the socket for connected.
    return -errno.EINPROGRESS if result == -errno.EINTR else result, blocks


def mute_udp_socket(family: int) -> socket.socket:
    """Returns a UDP socket that can neither send nor receive.

    Java lists the network's interfaces through one, and Gradle doesn't start unless it can bind one.
    """
    made = socket.socket(family, socket.SOCK_DGRAM)
    _keep_to_loopback(made)
    kernel.drop_all_packets(made.fileno())
    with suppress(OSError):  # The kernel says ENOTCONN, and shuts it all the same. The trial run proves that.
        made.shutdown(socket.SHUT_WR)
    return made


def may_lead_to_a_job(own_name: tuple[str, int], peer_name: tuple[str, int]) -> bool:
    """Whether the far end of a connection over loopback may be such a job's. Its sockets are bound to the interface."""
    if sys.platform != "linux":
        return False
    near, far = _endpoint_of(own_name), _endpoint_of(peer_name)
    # Where the kernel can't be asked, the trial run has failed too, and no job listens in this way.
    with logging_failure("looking up a connection", errnos=(errno.EPROTONOSUPPORT, errno.EAFNOSUPPORT, errno.EINVAL)):
        with socket.socket(*SOCK_DIAG) as diag:
            if tcp_socket_at(diag, near, far):
                found = tcp_socket_at(diag, far, near)
                return found is None or found.interface == LOOPBACK_IFINDEX
        return False
    return True


class SharedLoopback:
    """One sandbox's share of the loopback. The methods for a job's calls raise OSError to fail them."""

    def __init__(self, forwarded: tuple[int, ...], gateway: int | None) -> None:
        """`gateway` is the socket on which the daemon takes connections to the `forwarded` ports."""
        self._gateway = None if gateway is None else socket.socket(fileno=gateway)
        self._forwarded = self._leading_out = frozenset(forwarded if self._gateway else ())
        self._diag = socket.socket(*SOCK_DIAG)
        # For each port, the cookie of each socket that the job has listened on, with an address that it takes.
        self._listeners: dict[int, dict[int, bytes]] = {}
        # For each destination that leads out, the listener at which the supervisor gets the connection's far end.
        self._exits: dict[Endpoint, socket.socket] = {}
        self._exit_ports: dict[Endpoint, int] = {}
        self._handshakes: list[_Handshake] = []
        self._taken: list[int] = []
        self._closed: list[int] = []
        self._without_capabilities = kernel.WithoutCapabilities()

    def bind(self, copy: socket.socket, sockaddr: bytes) -> None:
        self._bind(copy, *endpoint_in(sockaddr, copy.family))

    def listen(self, copy: socket.socket, backlog: int) -> None:
        _keep_to_loopback(copy)
        if not (bound := _endpoint_of(copy.getsockname()))[1]:
            self._bind(copy, *bound)
        address, port = bound = _endpoint_of(copy.getsockname())
        if not (local := on_loopback(address)):
            raise os_error(errno.EADDRNOTAVAIL)
        self._check_free(copy, address, port)
        self._forget_closed(port)
        copy.listen(backlog)
        # A socket that had listened before gets a new port, unless the job chose the old one.
        if (now := _endpoint_of(copy.getsockname())) != bound and (
            now[0] != address or self._is_foreign((local, now[1]))
        ):
            copy.shutdown(socket.SHUT_RDWR)
            raise os_error(errno.EADDRINUSE)
        cookie = int.from_bytes(copy.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8), sys.byteorder)
        self._listeners.setdefault(now[1], {})[cookie] = local
        self._closed = [other for other in self._closed if other != now[1]]

    def connect(
        self, copy: socket.socket, sockaddr: bytes, link: Callable[[], str], answer: Callable[[int], object]
    ) -> int | None:
        """Returns the call's result, or None if `answer` will be given it. `link` finds the job's descriptor."""
        if sockaddr[:2] == bytes(2):  # AF_UNSPEC ends a connection.
            return kernel.connect(copy.fileno(), sockaddr)
        address, port = endpoint_in(sockaddr, copy.family)
        if copy.type != socket.SOCK_STREAM or not (local := on_loopback(address)):
            return -errno.ENETUNREACH
        if (state := _state_of(copy)) not in (TCP_CLOSE, TCP_SYN_SENT):
            return -errno.EISCONN
        _keep_to_loopback(copy)
        # A server that asked for every address has only 127.0.0.1, and the machine's name is often 127.0.1.1.
        candidates = [(local, port), (_LOCAL_IPV4, port)] if len(local) == 4 else [(local, port)]
        if not (target := next(filter(self._is_own, candidates), None)):
            # A client may dial the peer of a connection that it has.
            port = self._exit_ports.get(candidates[-1], port)
            if port in self._leading_out and state == TCP_CLOSE:
                return self._connect_out(copy, (candidates[-1][0], port))
            if port not in self._closed and self._is_foreign((local, port)):
                self._closed = [*self._closed, port][-_MAX_NOTED_PORTS:]
            return -errno.ECONNREFUSED
        result, blocks = _start_connecting(copy, target)
        if result not in (0, -errno.EINPROGRESS, -errno.EALREADY):
            return result
        if _state_of(copy) == TCP_SYN_SENT:
            if blocks or state == TCP_CLOSE:
                held = socket.socket(fileno=os.dup(copy.fileno()))
                self._handshakes.append(_Handshake(held, target, link(), answer if blocks else None))
            return None if blocks else result
        if self._is_foreign(target):
            copy.shutdown(socket.SHUT_RDWR)
            return -errno.ECONNREFUSED
        return -copy.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if blocks else result

    @property
    def has_handshakes(self) -> bool:
        return bool(self._handshakes)

    def watch_handshakes(self) -> None:
        """Ends each handshake whose listener has gone, since its next SYN could reach another program."""
        waiting = []
        for handshake in self._handshakes:
            copy, target, link, answer = handshake
            is_waiting = _state_of(copy) == TCP_SYN_SENT
            if is_waiting and self._is_own(target) and target_of(link) == name_in_proc(copy):
                waiting.append(handshake)
                continue
            with copy:
                if is_refused := is_waiting or self._is_foreign(target):
                    with logging_failure("ending a connection", errnos=(errno.ENOTCONN,)):
                        copy.shutdown(socket.SHUT_RDWR)
                if answer:
                    answer(-errno.ECONNREFUSED if is_refused else -copy.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        self._handshakes = waiting

    def answer_request(self, request: object, channel: socket.socket) -> bool:
        match request:
            case SharePorts(ports):
                self._leading_out = self._forwarded.union(ports)
                self._closed = [port for port in self._closed if port not in ports]
                channel.sendall(encode(Answer()))
            case ListPorts():
                channel.sendall(encode(Answer({port for port in [*self._listeners] if self._forget_closed(port)})))
            case ConnectToJob(port):
                if link := self._connect_for_the_daemon(port):
                    with link:
                        socket.send_fds(channel, [encode(Answer())], [link.fileno()])
                else:
                    channel.sendall(encode(Answer()))
            case _:
                return False
        return True

    def report(self) -> OthersPorts:
        """A shell's commands share this object. So a closed port stays in the reports until it has opened."""
        taken, self._taken = self._taken, []
        return OthersPorts(tuple(taken), tuple(self._closed))

    def _bind(self, copy: socket.socket, address: bytes, port: int) -> None:
        if not (local := on_loopback(address)):
            raise os_error(errno.EADDRNOTAVAIL)
        if port and copy.type != socket.SOCK_STREAM:
            raise os_error(errno.EACCES)
        _keep_to_loopback(copy)
        if port:
            self._check_free(copy, address, port)
        # No one address stands for both 127.0.0.1 and ::1, so such a socket is kept in by its interface alone.
        with self._without_capabilities:
            copy.bind(_spelled((address if _takes_both_families(copy, address) else local, port), copy.family))

    def _check_free(self, copy: socket.socket, address: bytes, port: int) -> None:
        """With SO_REUSEPORT, the kernel would let a job share a port of the user's, and take its connections."""
        addresses = [_LOCAL_IPV4, _LOCAL_IPV6] if _takes_both_families(copy, address) else [on_loopback(address)]
        if port in self._leading_out or any(self._is_foreign((each, port)) for each in addresses if each):
            self._taken = [*self._taken, port][-_MAX_NOTED_PORTS:]
            raise os_error(errno.EADDRINUSE)

    def _is_own(self, target: Endpoint) -> bool:
        cookies = self._listeners.get(target[1])
        return bool(cookies and (found := tcp_socket_at(self._diag, target)) and found.cookie in cookies)

    def _is_foreign(self, target: Endpoint) -> bool:
        found = tcp_socket_at(self._diag, target)
        return found is not None and found.cookie not in self._listeners.get(target[1], ())

    def _forget_closed(self, port: int) -> bool:
        """Returns whether the job still listens on the port."""
        known = self._listeners.get(port, {})
        if still_open := {cookie: address for cookie, address in known.items() if self._is_own((address, port))}:
            self._listeners[port] = still_open
        else:
            self._listeners.pop(port, None)
        return bool(still_open)

    def _connect_out(self, copy: socket.socket, wanted: Endpoint) -> int:
        """Connects the job to the supervisor, and hands the far end to the daemon."""
        assert self._gateway
        if not (listener := self._exits.get(wanted)):
            family = _family_of(wanted[0])
            listener = socket.create_server(_spelled((wanted[0], 0), family), family=family)
            listener.setblocking(False)
            self._exits[wanted], self._exit_ports[_endpoint_of(listener.getsockname())] = listener, wanted[1]
        _accept_from(listener, None, 0)
        result, blocks = _start_connecting(copy, _endpoint_of(listener.getsockname()))
        if result not in (0, -errno.EINPROGRESS, -errno.EALREADY):
            return result
        if far_end := _accept_from(listener, _endpoint_of(copy.getsockname()), _HANDSHAKE_SECONDS):
            # If the daemon has gone, or has hundreds of this job's connections waiting, this one is refused.
            with far_end, suppress(BlockingIOError, ConnectionError):
                attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("=i", far_end.fileno()))]
                self._gateway.sendmsg([HANDED_PORT.pack(wanted[1])], attached, socket.MSG_DONTWAIT)
                return 0 if blocks else result
        copy.shutdown(socket.SHUT_RDWR)
        return -errno.ECONNREFUSED

    def _connect_for_the_daemon(self, port: int) -> socket.socket | None:
        for target in filter(self._is_own, [(_LOCAL_IPV4, port), (_LOCAL_IPV6, port)]):
            with logging_failure("connecting to a job's server"), socket.socket(_family_of(target[0])) as link:
                _start_connecting(link, target)
                if _state_of(link) not in (TCP_SYN_SENT, TCP_CLOSE) and not self._is_foreign(target):
                    return link.dup()
        return None


def name_in_proc(copy: socket.socket) -> str:
    return f"socket:[{os.fstat(copy.fileno()).st_ino}]"


def target_of(link: str) -> str:
    """Returns what a descriptor's link in /proc says, or "" if it has been closed."""
    with suppress(*GONE):
        return os.readlink(link)
    return ""


def _accept_from(listener: socket.socket, client: Endpoint | None, seconds: float) -> socket.socket | None:
    """Returns that client's connection. Any other is closed, since every local program can dial the listener."""
    deadline, poller = time.monotonic() + seconds, select.poll()
    poller.register(listener, select.POLLIN)
    for _ in range(socket.SOMAXCONN):
        if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
            break
        with suppress(BlockingIOError, ConnectionError):
            accepted, name = listener.accept()
            if _endpoint_of(name) == client:
                return accepted
            accepted.close()
    return None
