"""Reaches a sandbox's network namespace from outside. A socket stays in the namespace where it was made.

A supervisor runs this, since it is the process that may join its job's namespaces.
"""

import errno
import fcntl
import os
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctxbox.system import SYSTEM
from ctxboxd.supervisor.messages import Answer, encode
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure

NS_GET_USERNS = 0xB701
TCP_LISTEN = "0A"
MakeSockets = Callable[[], Sequence[socket.socket]]


class OpenSockets(NamedTuple):
    """Asks a supervisor for new TCP sockets in its sandbox. The answer has them attached, or says why not."""

    family: int
    how_many: int

    def answer(self, channel: socket.socket, pid: int) -> None:
        _send_from_inside(channel, pid, lambda: [socket.socket(self.family) for _ in range(self.how_many)])


class ListPorts(NamedTuple):
    """Asks a supervisor for the TCP ports that listen in its sandbox."""

    def answer(self, channel: socket.socket, pid: int) -> None:
        channel.sendall(encode(Answer(listening_ports(pid))))


def socket_in(pid: int, kind: tuple[int, int, int]) -> socket.socket:
    return _made_inside(pid, lambda: [socket.socket(*kind)])[0]


def socket_pair_in(pid: int, kind: int) -> Sequence[socket.socket]:
    if os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
        return socket.socketpair(type=kind)
    return _made_inside(pid, lambda: socket.socketpair(type=kind))


def _made_inside(pid: int, make: MakeSockets) -> Sequence[socket.socket]:
    near, far = socket.socketpair()
    with near:
        with far:
            _send_from_inside(far, pid, make)
        if descriptors := socket.recv_fds(near, 1024, 2)[1]:
            return [socket.socket(fileno=descriptor) for descriptor in descriptors]
    raise OSError(errno.EACCES, "its network can't be joined")


def _send_from_inside(channel: socket.socket, pid: int, make: MakeSockets) -> None:
    """Makes sockets in a process's namespace and sends them. A child does it, as nobody can leave a user namespace."""
    try:
        child = os.fork()
    except OSError as error:
        channel.sendall(encode(Answer(error.strerror)))
        return
    if child:
        os.waitpid(child, 0)
        return
    try:
        network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        kernel.join_namespace(fcntl.ioctl(network, NS_GET_USERNS))
        kernel.join_namespace(network)
        socket.send_fds(channel, [encode(Answer(""))], [made.detach() for made in make()])
    except OSError as error:
        channel.sendall(encode(Answer(error.strerror)))
    finally:
        os._exit(0)


def listening_ports(pid: int | str = "self") -> set[int]:
    """Returns the TCP ports that listen in a process's namespace. The kernel lists them, so none is connected to."""
    if pid == "self" and not SYSTEM.has_proc:
        from ctxboxd.supervisor import psutil_listing

        return psutil_listing.listening_ports()
    ports = set()
    for table in ("tcp", "tcp6"):
        expected = FileNotFoundError, ProcessLookupError
        with logging_failure("listing ports", expected), open(f"/proc/{pid}/net/{table}") as rows:
            addresses = (row[1] for row in map(str.split, rows) if row[3] == TCP_LISTEN)
            ports |= {int(address.rpartition(":")[2], 16) for address in addresses}
    return ports
