"""Decodes the syscalls that change a file's mode, owner, times, extended attributes or inode flags."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

from ctxboxd.supervisor.syscall import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, C_INT, Syscall
from ctxboxd.support.kernel import os_error, syscall

MODE_CALLS = ("chmod", "fchmod", "fchmodat", "fchmodat2")
OWNER_CALLS = ("chown", "lchown", "fchown", "fchownat")
TIME_CALLS = ("utime", "utimes", "futimesat", "utimensat")
ATTRIBUTE_CALLS = (
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)
METADATA_CALLS = (*MODE_CALLS, *OWNER_CALLS, *TIME_CALLS, *ATTRIBUTE_CALLS, "file_setattr")
# FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, each with the size of its argument.
FLAG_IOCTLS = {0x40086602: 4, 0x401C5820: 28}

_MAX_VALUE_BYTES, _MAX_STRUCT_BYTES = 1 << 16, 4096
_XATTR_ARGS, _TWO_TIMES = struct.Struct("=QII"), struct.Struct("=4q")

# The older calls name their file in the first argument. Each is listed with the flags and the newest call that do the
# same. AT_EMPTY_PATH means that the argument is a descriptor.
_OLDER_CALLS = {
    "chmod": ("fchmodat", 0),
    "fchmod": ("fchmodat", AT_EMPTY_PATH),
    "chown": ("fchownat", 0),
    "lchown": ("fchownat", AT_SYMLINK_NOFOLLOW),
    "fchown": ("fchownat", AT_EMPTY_PATH),
    **{
        f"{prefix}{name}": (name, flags)
        for name in ("setxattr", "removexattr")
        for prefix, flags in (("", 0), ("l", AT_SYMLINK_NOFOLLOW), ("f", AT_EMPTY_PATH))
    },
    "utime": ("utime", 0),
    "utimes": ("futimesat", 0),
}


class MetadataChange(NamedTuple):
    kind: Literal["mode", "owner", "times", "attribute", "flags"]
    # The file, as an `at` call names it.
    dirfd: int
    address: int
    at_flags: int
    # Makes the change on the file that a link in /proc/self/fd leads to.
    make: Callable[[bytes], object]
    mode: int = 0


def decode_change(call: Syscall, name: str) -> MetadataChange:
    """`name` is one of METADATA_CALLS, or "ioctl". The job's memory is read only if the change is made."""
    dirfd, address, *rest = call.arguments
    flags = 0
    if name in _OLDER_CALLS:
        name, flags = _OLDER_CALLS[name]
        first, *rest = call.arguments
        dirfd, address = (first, 0) if flags == AT_EMPTY_PATH else (AT_FDCWD, first)

    def attribute(at_flags: int, make: Callable[[bytes], object]) -> MetadataChange:
        return MetadataChange("attribute", dirfd, address, at_flags, make)

    match name, rest:
        case "fchmodat" | "fchmodat2", [mode, given, *_]:
            flags = given if name == "fchmodat2" else flags
            return MetadataChange("mode", dirfd, address, flags, lambda link: _set_mode(link, mode), mode)
        case "fchownat", [user, group, given, *_]:
            flags = given if call.name == name else flags
            return MetadataChange(
                "owner", dirfd, address, flags, lambda link: syscall("fchownat", AT_FDCWD, link, user, group, 0)
            )
        case "utime" | "futimesat" | "utimensat", [times, given, *_]:
            flags = (given if name == "utimensat" else 0) | (0 if address or dirfd == AT_FDCWD else AT_EMPTY_PATH)
            return MetadataChange("times", dirfd, address, flags, lambda link: _set_times(call, link, name, times))
        case "setxattr", [key, value, size, how, *_]:
            return attribute(flags, lambda link: _set_attribute(call, link, key, value, size, how))
        case "setxattrat", [given, key, details, *_]:
            return attribute(
                given,
                lambda link: _set_attribute(call, link, key, *_XATTR_ARGS.unpack(call.read(details, _XATTR_ARGS.size))),
            )
        case ("removexattr", [key, *_]) | ("removexattrat", [_, key, *_]):
            flags = flags if name == "removexattr" else rest[0]
            return attribute(flags, lambda link: os.removexattr(link, call.read_string(key)))
        case "file_setattr", [details, size, given, *_]:
            return MetadataChange(
                "flags",
                dirfd,
                address,
                given,
                lambda link: syscall(name, AT_FDCWD, link, _read(call, details, size, _MAX_STRUCT_BYTES), size, 0),
            )
    request = address & C_INT
    return MetadataChange("flags", dirfd, 0, AT_EMPTY_PATH, lambda link: _set_flags(call, link, request, rest[0]))


def _read(call: Syscall, address: int, size: int, limit: int) -> bytes:
    if size > limit:
        raise os_error(errno.E2BIG)
    return call.read(address, size)


def _set_mode(link: bytes, mode: int) -> None:
    # Before Linux 6.6, some file systems would change a symlink's own mode.
    if stat.S_ISLNK(os.stat(link).st_mode):
        raise os_error(errno.EOPNOTSUPP)
    os.chmod(link, mode & 0o7777)


def _set_times(call: Syscall, link: bytes, name: str, address: int) -> None:
    """utime gives seconds, futimesat microseconds too, and utimensat nanoseconds. A null address means now."""
    times = call.read(address, 16 if name == "utime" else _TWO_TIMES.size) if address else None
    if times and name == "utime":
        times = times[:8] + bytes(8) + times[8:] + bytes(8)
    elif times and name == "futimesat":
        accessed, accessed_part, modified, modified_part = _TWO_TIMES.unpack(times)
        if not (0 <= accessed_part < 10**6 and 0 <= modified_part < 10**6):
            raise os_error(errno.EINVAL)
        times = _TWO_TIMES.pack(accessed, accessed_part * 1000, modified, modified_part * 1000)
    syscall("utimensat", AT_FDCWD, link, times, 0)


def _set_attribute(call: Syscall, link: bytes, key: int, value: int, size: int, how: int) -> None:
    content = _read(call, value, size, _MAX_VALUE_BYTES)
    syscall("setxattr", link, os.fsencode(call.read_string(key)), content, size, how)


def _set_flags(call: Syscall, link: bytes, request: int, address: int) -> None:
    # To open anything else could block, or act on a device.
    if stat.S_IFMT(os.stat(link).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise os_error(errno.ENOTTY)
    descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(descriptor, request, call.read(address, FLAG_IOCTLS[request]))
    finally:
        os.close(descriptor)
