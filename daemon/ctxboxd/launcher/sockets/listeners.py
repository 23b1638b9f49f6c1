"""Asks the kernel which Unix sockets listen in a network, and at which file or abstract name."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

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
