"""Reaches a sandbox's own network from outside. A socket stays in the network where it was made, whoever holds it."""

import errno
import fcntl
import os
import socket
from contextlib import suppress

from ctxbox.system import SYSTEM
from ctxboxd.launcher import kernel
from ctxboxd.launcher.spec import pack

_GET_OWNING_USER_NAMESPACE = 0xB701
_LISTENING = "0A"


def send_sockets(channel: socket.socket, pid: int, family: int, count: int, *kind: int) -> None:
    """Sends new sockets of that process's network, or why there are none. Without a `kind`, they are TCP's.

    A process can't leave a user namespace once it has joined, so a child does the work.
    """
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
        socket.send_fds(channel, [pack(("",))], [socket.socket(family, *kind).detach() for _ in range(count)])
    except OSError as error:
        channel.sendall(pack((error.strerror,)))
    finally:
        os._exit(0)


def socket_in(pid: int, kind: tuple[int, int, int]) -> socket.socket:
    near, far = socket.socketpair()
    with near:
        with far:
            send_sockets(far, pid, kind[0], 1, *kind[1:])
        for descriptor in socket.recv_fds(near, 1024, 1)[1]:
            return socket.socket(fileno=descriptor)
    raise OSError(errno.EACCES, "its network can't be joined")


def listening_ports(pid: int | str = "self") -> set[int]:
    """The TCP ports that are open in a process's network. The kernel lists them, so nothing is connected to."""
    if pid == "self" and not SYSTEM.has_proc:
        from ctxboxd.launcher import psutil_listing

        return psutil_listing.listening_ports()
    ports = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            addresses = (row[1] for row in map(str.split, rows) if row[3] == _LISTENING)
            ports |= {int(address.rpartition(":")[2], 16) for address in addresses}
    return ports
