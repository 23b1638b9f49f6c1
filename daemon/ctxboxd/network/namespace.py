"""Reaches a sandbox's own network from outside. A socket stays in the network where it was made, whoever holds it."""

import errno
import fcntl
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from ctxbox.system import SYSTEM
from ctxboxd.supervisor.messages import pack
from ctxboxd.support import kernel

_GET_OWNING_USER_NAMESPACE = 0xB701
_LISTENING = "0A"
Maker = Callable[[], Sequence[socket.socket]]


def send_sockets(channel: socket.socket, pid: int, family: int, count: int, *kind: int) -> None:
    """Sends new sockets of that process's network, or why there are none. Without a `kind`, they are TCP's."""
    _send_made(channel, pid, lambda: [socket.socket(family, *kind) for _ in range(count)])


def _send_made(channel: socket.socket, pid: int, make: Maker) -> None:
    """A process can't leave a user namespace once it has joined, so a child does the work."""
    try:
        child = os.fork()
    except OSError as error:
        channel.sendall(pack((error.strerror,)))
        return
    if child:
        os.waitpid(child, 0)
        return
    try:
        network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        kernel.join_namespace(fcntl.ioctl(network, _GET_OWNING_USER_NAMESPACE))
        kernel.join_namespace(network)
        socket.send_fds(channel, [pack(("",))], [made.detach() for made in make()])
    except OSError as error:
        channel.sendall(pack((error.strerror,)))
    finally:
        os._exit(0)


def _made_in(pid: int, make: Maker) -> Sequence[socket.socket]:
    near, far = socket.socketpair()
    with near:
        with far:
            _send_made(far, pid, make)
        if descriptors := socket.recv_fds(near, 1024, 2)[1]:
            return [socket.socket(fileno=descriptor) for descriptor in descriptors]
    raise OSError(errno.EACCES, "its network can't be joined")


def socket_in(pid: int, kind: tuple[int, int, int]) -> socket.socket:
    return _made_in(pid, lambda: [socket.socket(*kind)])[0]


def pair_in(pid: int, kind: int) -> Sequence[socket.socket]:
    if os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
        return socket.socketpair(type=kind)
    return _made_in(pid, lambda: socket.socketpair(type=kind))


def listening_ports(pid: int | str = "self") -> set[int]:
    """The TCP ports that are open in a process's network. The kernel lists them, so nothing is connected to."""
    if pid == "self" and not SYSTEM.has_proc:
        from ctxboxd.supervisor import psutil_listing

        return psutil_listing.listening_ports()
    ports = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            addresses = (row[1] for row in map(str.split, rows) if row[3] == _LISTENING)
            ports |= {int(address.rpartition(":")[2], 16) for address in addresses}
    return ports
