"""The system calls at which a job stops, and the kernel's channel for answering them."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ctxboxd.support.kernel import MemoryReader
from ctxboxd.support.real_paths import open_without_links

CWD = -100
NO_FOLLOW, REMOVE_FOLDER, FOLLOW, EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
# A file that the supervisor hands to a job gets one of these numbers, so that closing it stops the job too.
HANDED_FDS = range(960, 1024)

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# Each call's number on x86_64 and on aarch64, and how its arguments give one of a few operations.
CALLS: dict[str, tuple[int, int | None, Callable[..., tuple[Any, ...]]]] = {
    "openat": (257, 56, lambda at, path, flags, mode, *_: ("open", at, path, flags, mode)),
    "close": (3, 57, lambda fd, *_: ("close", fd)),
    "newfstatat": (
        262,
        79,
        lambda fd, _path, out, flags, *_: ("stat", fd if flags & EMPTY_PATH else CWD, out),
    ),
    "fstat": (5, 80, lambda fd, out, *_: ("stat", fd, out)),
    "open": (2, None, lambda path, flags, mode, *_: ("open", CWD, path, flags, mode)),
    "creat": (85, None, lambda path, mode, *_: ("open", CWD, path, _CREATE, mode)),
    "openat2": (437, 437, lambda at, path, how, *_: ("open_how", at, path, how)),
    "truncate": (76, 45, lambda path, size, *_: ("truncate", path, size)),
    "unlink": (87, None, lambda path, *_: ("remove", CWD, path, 0)),
    "rmdir": (84, None, lambda path, *_: ("remove", CWD, path, REMOVE_FOLDER)),
    "unlinkat": (263, 35, lambda at, path, flags, *_: ("remove", at, path, flags)),
    "mkdir": (83, None, lambda path, mode, *_: ("make_folder", CWD, path, mode)),
    "mkdirat": (258, 34, lambda at, path, mode, *_: ("make_folder", at, path, mode)),
    "mknod": (133, None, lambda path, *_: ("make_node", CWD, path)),
    "mknodat": (259, 33, lambda at, path, *_: ("make_node", at, path)),
    "symlink": (88, None, lambda target, path, *_: ("symlink", target, CWD, path)),
    "symlinkat": (266, 36, lambda target, at, path, *_: ("symlink", target, at, path)),
    "link": (86, None, lambda old, new, *_: ("link", CWD, old, CWD, new, 0)),
    "linkat": (265, 37, lambda *given: ("link", *given[:5])),
    "rename": (82, None, lambda old, new, *_: ("rename", CWD, old, CWD, new, 0)),
    "renameat": (264, 38, lambda *given: ("rename", *given[:4], 0)),
    "renameat2": (316, 276, lambda *given: ("rename", *given[:5])),
    "chmod": (90, None, lambda path, mode, *_: ("chmod", CWD, path, mode, 0)),
    "fchmod": (91, 52, lambda fd, mode, *_: ("chmod", fd, 0, mode, EMPTY_PATH)),
    "fchmodat": (268, 53, lambda at, path, mode, *_: ("chmod", at, path, mode, 0)),
    "fchmodat2": (452, 452, lambda *given: ("chmod", *given[:4])),
    "utimensat": (280, 88, lambda at, path, _times, flags, *_: ("set_times", at, path, flags)),
    "connect": (42, 203, lambda *given: ("connect", *given[:3])),
    "socketpair": (53, 199, lambda family, kind, _protocol, out, *_: ("datagram_pair", family, kind, out)),
    "chroot": (161, 51, lambda *_: ("chroot",)),
    "execve": (59, 221, lambda *_: ("start_program",)),
}

_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTICE, _ANSWER = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_BLANK_NOTICE = bytes(_NOTICE.size)
_GO_ON = _AT_NUMBER = _WAKE_ON_SAME_CPU = 1
_USUAL_PATH, _LONGEST_PATH = 512, 4096
_memory = MemoryReader()


class Syscall:
    """One system call that a thread of the job is waiting in."""

    __slots__ = ("_id", "_listener", "arguments", "number", "pid")

    def __init__(self, listener: int) -> None:
        """Raises OSError if the thread has been killed or interrupted meanwhile."""
        self._listener = listener
        self._id, self.pid, self.number, *self.arguments = _NOTICE.unpack(
            fcntl.ioctl(listener, _RECEIVE, _BLANK_NOTICE)
        )

    def read(self, address: int, size: int) -> bytes:
        data = _memory.read(self.pid, address, size)
        return (
            data + _memory.read(self.pid, address + len(data), size - len(data)) if len(data) < size else data
        )

    def text(self, address: int) -> str:
        if not address:
            return ""
        data, ended, _ = _memory.read(self.pid, address, _USUAL_PATH).partition(b"\0")
        while not ended and len(data) < _LONGEST_PATH:
            piece, ended, _ = _memory.read(self.pid, address + len(data), _USUAL_PATH).partition(b"\0")
            data += piece
        return os.fsdecode(data)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            self.confirm()
            os.pwrite(memory.fileno(), data, address)

    def status(self, field: str) -> str:
        with open(f"/proc/{self.pid}/status", errors="replace") as status:
            return status.read().partition(f"\n{field}:")[2].split()[0]

    def confirm(self) -> None:
        """Raises OSError unless the call still waits. If it doesn't, its pid may be another process's by now."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("=Q", self._id))

    def hand_over(self, descriptor: int, flags: int, is_followed: bool = True) -> int:
        """Gives the job a copy of the descriptor, and returns its number there. It stops at closing a followed one."""
        free = next(
            (fd for fd in HANDED_FDS if is_followed and not os.path.lexists(f"/proc/{self.pid}/fd/{fd}")),
            None,
        )

        def add(how: int, number: int) -> int:
            request = struct.pack("=QIIII", self._id, how, descriptor, number, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(request)))

        with suppress(OSError):  # The job may have lowered its limit on open files.
            return add(_AT_NUMBER, free) if free else add(0, 0)
        return add(0, 0)

    def answer(self, result: int | None) -> bool:
        """None lets the kernel make the call. Anything else is its result, with an error as a negative number.

        Gives whether the call still waited.
        """
        fields = (0, 0, _GO_ON) if result is None else (max(result, 0), min(result, 0), 0)
        try:
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(self._id, *fields))
        except OSError:
            return False
        return True


def hasten(listener: int) -> None:
    """From Linux 6.6, the job and the supervisor can take turns on one processor, which is much quicker."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_SAME_CPU)


_MOST_LINKS = 40


def _start(call: Syscall, at: int) -> str:
    at = (at + 2**31) % 2**32 - 2**31  # The argument is a C int, in a wider register.
    return f"/proc/{call.pid}/cwd" if at == CWD else f"/proc/{call.pid}/fd/{at}"


class PathLookup:
    """Finds the paths of one job's calls, by a short way where that is safe."""

    def __init__(self, root: str) -> None:
        self._workspace = f"{root}/"
        self.has_changed_root = False
        # Whether the last path that was found exists, or None if that isn't known.
        self.exists: bool | None = None

    def find(self, call: Syscall, at: int, address: int, follows: bool, is_own_root: bool = False) -> str:
        given, self.exists = call.text(address), None
        quick = (
            None if self.has_changed_root or is_own_root else self._without_links(call, at, given, follows)
        )
        return quick or walked_path(call, at, given, follows, is_own_root)

    def _without_links(self, call: Syscall, at: int, given: str, follows: bool) -> str | None:
        """Gives the path if no link and no `..` is on the way, as is usual."""
        try:
            path = given if given[:1] == "/" else f"{os.readlink(_start(call, at))}/{given}"
        except OSError:
            return None
        if "/.." in path or path[0] != "/" or " (deleted)" in path:
            return None
        if "//" in path or "/./" in path or path.endswith(("/", "/.")):
            path = "/" + os.path.normpath(path).lstrip("/")
        flags = os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW
        if path.startswith(self._workspace):  # The job sees the same files there as the supervisor does.
            found = open_without_links(-1, path, flags)
        else:
            root = os.open(f"/proc/{call.pid}/root", os.O_PATH)
            found = open_without_links(root, path[1:] or ".", flags)
            os.close(root)
        if found >= 0:
            os.close(found)
        elif found != -errno.ENOENT:
            return None
        self.exists = found >= 0
        return path


def walked_path(call: Syscall, at: int, given: str, follows: bool, is_own_root: bool = False) -> str:
    """Follows the path a step at a time. It raises the error that the call itself would meet.

    The kernel can't do this for us, because it would take `/` and `/proc/self` to be the supervisor's.
    """
    with ExitStack() as opened:

        def enter(name: str, folder: int | None = None, flags: int = 0) -> int:
            descriptor = os.open(name, os.O_PATH | flags, dir_fd=folder)
            opened.callback(os.close, descriptor)
            return descriptor

        root = enter(_start(call, at) if is_own_root else f"/proc/{call.pid}/root")
        here = root if given[:1] == "/" else enter(_start(call, at))
        waiting, links = _steps(given), 0
        while waiting:
            name = waiting.pop()
            if name == "..":
                if _path_of(here).startswith("/proc/"):
                    raise OSError(errno.EACCES, "it can't be followed through /proc")
                here = here if os.path.sameopenfile(here, root) else enter(name, here)
                continue
            try:
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=here).st_mode)
            except FileNotFoundError:
                is_link = False
            if not waiting and not (is_link and follows):
                return f"{_path_of(here).rstrip('/')}/{name}"
            if not is_link:
                here = enter(name, here, os.O_NOFOLLOW)
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, "too many links")
            elif (folder := _path_of(here)) == "/proc" and name in ("self", "thread-self"):
                here = enter(f"/proc/{call.status('Tgid') if name == 'self' else call.pid}")
            elif folder.startswith("/proc/"):
                here = enter(name, here)  # Such a link leads straight to a process's open file.
            else:
                target = os.readlink(name, dir_fd=here)
                here, waiting = root if target[:1] == "/" else here, waiting + _steps(target)
        return _path_of(here)


def _steps(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _path_of(descriptor: int) -> str:
    """What lies too deep to have a path is given one outside every workspace."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return "too deep"
