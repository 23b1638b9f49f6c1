"""Asks Linux about sockets through netlink, as in sock_diag(7). No socket is connected to."""

import errno
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.support.kernel import os_error

AF_NETLINK, NETLINK_SOCK_DIAG = 16, 4
SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, NLM_F_DUMP = 20, 1, 0x300
NLMSG_ERROR, NLMSG_DONE = 2, 3
TCPF_LISTEN, UDIAG_SHOW_NAME_AND_VFS = 1 << 10, 3
UNIX_DIAG_NAME, UNIX_DIAG_VFS = 0, 1
INET_DIAG_NOCOOKIE = 2**64 - 1
LOOPBACK_IFINDEX = 1
# The arguments that make a socket to ask through.
SOCK_DIAG = (AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG)
_NLMSGHDR, _NLATTR = struct.Struct("=IHHII"), struct.Struct("=HH")
_UNIX_DIAG_REQ, _UNIX_DIAG_MSG = struct.Struct("=BBxxIIIQ"), struct.Struct("=BBBxIQ")
_INET_DIAG_REQ, _INET_DIAG_MSG = struct.Struct("=BBxxIHH16s16sIQ"), struct.Struct("=40xIQ")

# An abstract name, which starts with NUL, or a socket file's inode and device as the kernel numbers them.
UnixAddress = bytes | tuple[int, int]
# A packed IP address of 4 or 16 bytes, and a port.
Endpoint = tuple[bytes, int]


class UnixListener(NamedTuple):
    address: UnixAddress
    type: int
    inode: int
    # Unlike the inode, this number is never used again.
    cookie: int


class TcpSocket(NamedTuple):
    # The index of the network interface that it is bound to, or 0.
    interface: int
    cookie: int


def unix_listeners(diag: socket.socket) -> list[UnixListener]:
    _send(diag, _UNIX_DIAG_REQ.pack(socket.AF_UNIX, 0, TCPF_LISTEN, 0, UDIAG_SHOW_NAME_AND_VFS, 0), NLM_F_DUMP)
    found: list[UnixListener] = []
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
            found.append(UnixListener(address, socket_type, inode, cookie))


def tcp_socket_at(diag: socket.socket, local: Endpoint, remote: Endpoint = (b"", 0)) -> TcpSocket | None:
    """Returns the socket that a packet from `remote` to `local` would reach over loopback. It may be a listener."""
    family = socket.AF_INET if len(local[0]) == 4 else socket.AF_INET6
    identity = socket.htons(local[1]), socket.htons(remote[1]), local[0], remote[0], LOOPBACK_IFINDEX
    _send(diag, _INET_DIAG_REQ.pack(family, socket.IPPROTO_TCP, 0, *identity, INET_DIAG_NOCOOKIE))
    kind, body = next(_netlink_parts(diag.recv(1 << 12), _NLMSGHDR))
    if kind != NLMSG_ERROR:
        return TcpSocket(*_INET_DIAG_MSG.unpack_from(body))
    if (code := -struct.unpack_from("=i", body)[0]) != errno.ENOENT:
        raise os_error(code)
    return None


def _send(diag: socket.socket, request: bytes, flags: int = 0) -> None:
    diag.send(_NLMSGHDR.pack(_NLMSGHDR.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | flags, 0, 0) + request)


def _netlink_parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Splits messages or attributes. Both start with their length and kind, and are padded to four bytes."""
    offset = 0
    while offset < len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += max(length + 3 & ~3, header.size)
