"""Decodes the syscalls that change a file's mode, owner, times, extended attributes or inode flags."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

from ctxboxd.supervisor.syscall import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, C_INT, Syscall
from ctxboxd.support.kernel import os_error, set_owner, set_times, syscall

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
    # Makes the change on the file that a descriptor holds, which may have been opened with O_PATH.
    make: Callable[[int], object]
    mode: int = 0


def decode_change(call: Syscall, name: str) -> MetadataChange:
    """`name` is one of METADATA_CALLS, or "ioctl". The job's memory is read only if the change is made."""
    arguments, flags = call.arguments, 0
    if name in _OLDER_CALLS:
        name, flags = _OLDER_CALLS[name]
        arguments = (arguments[0], 0, *arguments[1:5]) if flags == AT_EMPTY_PATH else (AT_FDCWD, *arguments[:5])
    dirfd, address, third, fourth, fifth, sixth = arguments
    match name:
        case "utimensat" | "utime" | "futimesat":
            flags = (fourth if name == "utimensat" else 0) | (0 if address or dirfd == AT_FDCWD else AT_EMPTY_PATH)
            return MetadataChange("times", dirfd, address, flags, lambda file: _set_times(call, file, name, third))
        case "fchmodat" | "fchmodat2":
            flags = fourth if name == "fchmodat2" else flags
            return MetadataChange("mode", dirfd, address, flags, lambda file: _set_mode(file, third), third)
        case "fchownat":
            flags = fifth if call.name == name else flags
            return MetadataChange("owner", dirfd, address, flags, lambda file: set_owner(file, third, fourth))
        case "setxattr":
            return MetadataChange(
                "attribute", dirfd, address, flags, lambda file: _set_attribute(call, file, third, fourth, fifth, sixth)
            )
        case "setxattrat":

            def make(file: int) -> None:
                _set_attribute(call, file, fourth, *_XATTR_ARGS.unpack(call.read(fifth, _XATTR_ARGS.size)))

            return MetadataChange("attribute", dirfd, address, third, make)
        case "removexattr" | "removexattrat":
            flags, key = (flags, third) if name == "removexattr" else (third, fourth)
            return MetadataChange(
                "attribute", dirfd, address, flags, lambda file: os.removexattr(_link_to(file), call.read_string(key))
            )
        case "file_setattr":
            return MetadataChange(
                "flags",
                dirfd,
                address,
                fifth,
                lambda file: syscall(
                    name, AT_FDCWD, _link_to(file), _read(call, third, fourth, _MAX_STRUCT_BYTES), fourth, 0
                ),
            )
    return MetadataChange("flags", dirfd, 0, AT_EMPTY_PATH, lambda file: _set_flags(call, file, address & C_INT, third))


def _link_to(file: int) -> bytes:
    return b"/proc/self/fd/%d" % file


def _read(call: Syscall, address: int, size: int, limit: int) -> bytes:
    if size > limit:
        raise os_error(errno.E2BIG)
    return call.read(address, size)


def _set_mode(file: int, mode: int) -> None:
    # Before Linux 6.6, some file systems would change a symlink's own mode.
    if stat.S_ISLNK(os.fstat(file).st_mode):
        raise os_error(errno.EOPNOTSUPP)
    os.chmod(_link_to(file), mode & 0o7777)


def _set_times(call: Syscall, file: int, name: str, address: int) -> None:
    """utime gives seconds, futimesat microseconds too, and utimensat nanoseconds. A null address means now."""
    times = call.read(address, 16 if name == "utime" else _TWO_TIMES.size) if address else None
    if times and name == "utime":
        times = times[:8] + bytes(8) + times[8:] + bytes(8)
    elif times and name == "futimesat":
        accessed, accessed_part, modified, modified_part = _TWO_TIMES.unpack(times)
        if not (0 <= accessed_part < 10**6 and 0 <= modified_part < 10**6):
            raise os_error(errno.EINVAL)
        times = _TWO_TIMES.pack(accessed, accessed_part * 1000, modified, modified_part * 1000)
    set_times(file, times)


def _set_attribute(call: Syscall, file: int, key: int, value: int, size: int, how: int) -> None:
    content = _read(call, value, size, _MAX_VALUE_BYTES)
    syscall("setxattr", _link_to(file), os.fsencode(call.read_string(key)), content, size, how)


def _set_flags(call: Syscall, file: int, request: int, address: int) -> None:
    # To open anything else could block, or act on a device.
    if stat.S_IFMT(os.fstat(file).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise os_error(errno.ENOTTY)
    descriptor = os.open(_link_to(file), os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(descriptor, request, call.read(address, FLAG_IOCTLS[request]))
    finally:
        os.close(descriptor)
