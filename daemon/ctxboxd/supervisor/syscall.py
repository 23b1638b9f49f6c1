"""One syscall at which a job has stopped: how to read its arguments, resolve its paths and answer it."""

import errno
import fcntl
import os
import re
import stat
import struct
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ctxboxd.support.kernel import NUMBERS, PATH_ENCODING, MemoryReader, copy_descriptor, open_without_links, os_error
from ctxboxd.support.safe_path import FileState, state_of, tree_of
from ctxboxd.support.text import fold_case

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The job stops when it closes or stats a descriptor with one of these numbers.
TRACKED_FDS = range(960, 1024)

SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
SECCOMP_IOCTL_NOTIF_ID_VALID, SECCOMP_IOCTL_NOTIF_ADDFD = 0x40082102, 0x40182103
SECCOMP_USER_NOTIF_FLAG_CONTINUE = SECCOMP_ADDFD_FLAG_SETFD = 1
# An argument that is a C int fills only these bits of its register.
C_INT = 0xFFFFFFFF
SOCK_TYPE_MASK = 0xF
PATH_MAX, MAXSYMLINKS = 4096, 40

# These are two views of `struct seccomp_notif`.
_CALLER, _ARGUMENTS = struct.Struct("=QI4xi"), struct.Struct("=32x6Q")
_BLANK_NOTIFICATION = bytes(_ARGUMENTS.size)
_RESPONSE = struct.Struct("=QqiI")
_MAX_HELD_LINKS, _UNKNOWN = 16, "unknown"
_NAMES = {number: name for name, number in NUMBERS.items()}
_OWN_DESCRIPTOR = re.compile(r"/(?:proc/self|proc/thread-self|dev)/fd/([0-9]{1,9})")
_memory = MemoryReader()


class Syscall:
    """A syscall in which one thread of the job is waiting."""

    __slots__ = ("_id", "_listener", "arguments", "name", "pid")

    def __init__(self, listener: int) -> None:
        """Receives the next call. Raises OSError if its thread has been killed or interrupted meanwhile."""
        self._listener = listener
        notification = fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, _BLANK_NOTIFICATION)
        self._id, self.pid, number = _CALLER.unpack_from(notification)
        self.arguments: tuple[int, ...] = _ARGUMENTS.unpack(notification)
        self.name = _NAMES[number]

    def read(self, address: int, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += _memory.read(self.pid, address + len(data), size - len(data))
        return data

    def read_string(self, address: int) -> str:
        if not address:
            return ""
        data = _memory.read(self.pid, address)
        while (end := data.find(0)) < 0 and len(data) < PATH_MAX:
            data += _memory.read(self.pid, address + len(data))
        return (data if end < 0 else data[:end]).decode(PATH_ENCODING, "surrogateescape")

    def write(self, address: int, data: bytes) -> None:
        if address >= 1 << 63:
            raise os_error(errno.EFAULT)
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            self.check_still_waiting()
            os.pwrite(memory.fileno(), data, address)

    def status(self, field: str) -> str:
        """Returns a field of the thread's /proc/PID/status."""
        with open(f"/proc/{self.pid}/status", errors="replace") as status:
            return status.read().partition(f"\n{field}:")[2].split()[0]

    def with_umask(self, mode: int) -> int:
        """Returns the permissions that a new file would get if the thread asked for `mode`."""
        return mode & 0o777 & ~int(self.status("Umask"), 8)

    def check_still_waiting(self) -> None:
        """Raises OSError if the thread has left the call. Its pid may then belong to another process."""
        fcntl.ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ID_VALID, struct.pack("=Q", self._id))

    def copy_descriptor(self, descriptor: int) -> int:
        """Returns a copy of one of the job's descriptors."""
        with suppress(OSError):  # Only a process's first thread has a pidfd, and most calls come from that one.
            return copy_descriptor(self.pid, descriptor)
        return copy_descriptor(int(self.status("Tgid")), descriptor)

    def add_descriptor(self, descriptor: int, flags: int, is_tracked: bool = False) -> int:
        """Gives the job a copy of the descriptor, and returns the number that it has there."""

        def add(how: int, number: int) -> int:
            request = struct.pack("=QIIII", self._id, how, descriptor, number, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ADDFD, bytearray(request)))

        free = (fd for fd in TRACKED_FDS if not os.path.lexists(f"/proc/{self.pid}/fd/{fd}"))
        if is_tracked and (number := next(free, None)):
            try:
                return add(SECCOMP_ADDFD_FLAG_SETFD, number)
            except OSError as error:
                # These mean that the job has lowered its limit on open files to below that number.
                if error.errno not in (errno.EBADF, errno.EMFILE):
                    raise
        return add(0, 0)

    def answer(self, result: int | None) -> bool:
        """Ends the call with `result` or, for None, lets the kernel make it. Returns whether it was still waiting."""
        if result is None:
            response = _RESPONSE.pack(self._id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE)
        else:
            response = _RESPONSE.pack(self._id, 0, result, 0) if result < 0 else _RESPONSE.pack(self._id, result, 0, 0)
        try:
            fcntl.ioctl(self._listener, SECCOMP_IOCTL_NOTIF_SEND, response)
        except OSError:  # The kernel says ENOENT or EINPROGRESS of a call that has been left or answered.
            return False
        return True


class Move(NamedTuple):
    """One tree that a rename moves."""

    source: str
    target: str
    # Each path of the tree, as the suffix to add to `source`, with its state. The top comes first.
    tree: list[tuple[str, FileState]]


class Rename:
    """The arguments of a rename. One can move a whole tree, which is listed only once for all handlers."""

    def __init__(self, old: str, new: str, flags: int) -> None:
        self.old, self.new, self.flags = old, new, flags

    @cached_property
    def moves(self) -> list[Move]:
        """An exchange has two moves, and any other rename one."""
        moves = [Move(self.old, self.new, [*tree_of(self.old)])]
        if self.flags & RENAME_EXCHANGE:
            moves.append(Move(self.new, self.old, [*tree_of(self.new)]))
        return moves

    @cached_property
    def only_respells(self) -> bool:
        """Whether the new name already leads to the old file, as it does on a disk that ignores case."""
        folder, name = os.path.split(self.new)
        return (
            fold_case(self.old) == fold_case(self.new) and bool(state_of(self.new)) and name not in os.listdir(folder)
        )

    @cached_property
    def result_without_moving(self) -> int | None:
        """The call's result if it is bound to fail or to do nothing, and otherwise None."""
        if not all(move.tree for move in self.moves):
            return -errno.ENOENT
        if self.old == self.new:
            return 0
        if self.only_respells:
            return None
        if self.flags & RENAME_NOREPLACE and state_of(self.new):
            return -errno.EEXIST
        moves_entries = len(self.moves) == 1 and len(self.moves[0].tree) > 1
        if moves_entries and next(islice(tree_of(self.new), 1, None), None):
            return -errno.ENOTEMPTY
        return None


class PathResolver:
    """Works out which file a call means, as the job sees the file system."""

    def __init__(self, workspace: str) -> None:
        self._workspace, self._pid = f"{workspace}/", os.getpid()
        self.has_changed_root = False
        # The links in /proc that were read lately, by thread and descriptor. Each is held itself, which spares looking
        # it up again. The kernel works out at each read where it leads now.
        self._links: dict[tuple[int, int], int] = {}

    def resolve(
        self, call: Syscall, dirfd: int, spelling: str, follows: bool, in_root: bool = False
    ) -> tuple[str, bool | None]:
        """Returns the real path, and whether it exists if that was learned on the way.

        `follows` says whether the call follows a final symlink. `in_root` is openat2's RESOLVE_IN_ROOT.
        If no symlink and no `..` is on the way, as is usual, one syscall shows that the path is real as it stands.
        """
        path = spelling if spelling[:1] == "/" else f"{self.path_of(call.pid, dirfd)}/{spelling}"
        if "/." in path or "//" in path or " (deleted)" in path or path[0] != "/" or path[-1] == "/":
            is_hard = "/.." in path or path[0] != "/" or " (deleted)" in path
            path = "" if is_hard else "/" + os.path.normpath(path).lstrip("/")
        if path and not self.has_changed_root and not in_root:
            flags = os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW
            if path.startswith(self._workspace):  # The job sees the same files there as the supervisor does.
                found = open_without_links(-1, path, flags)
            else:
                root = os.open(f"/proc/{call.pid}/root", os.O_PATH)
                found = open_without_links(root, path[1:] or ".", flags)
                os.close(root)
            if found >= 0:
                os.close(found)
                return path, True
            if found == -errno.ENOENT:
                return path, False
        return walk_path(call, dirfd, spelling, follows, in_root), None

    def entry(self, call: Syscall, dirfd: int, spelling: str) -> str:
        """Returns the real path of a folder's entry, which may be a symlink. A bare name needs no look at the disk."""
        if "/" not in spelling and spelling not in ("", ".", ".."):
            folder = self.path_of(call.pid, dirfd)
            if folder[0] == "/" and folder != "/" and not folder.endswith(" (deleted)"):
                return f"{folder}/{spelling}"
        return self.resolve(call, dirfd, spelling, follows=False)[0]

    def path_of(self, pid: int, dirfd: int) -> str:
        """Returns the path of one of a thread's descriptors, or of its directory. It is relative if there is none."""
        key = pid, dirfd
        if key in self._links:
            try:
                return os.readlink("", dir_fd=self._links[key])
            except OSError:  # The thread has gone, and another may have its number.
                os.close(self._links.pop(key))
        if len(self._links) >= _MAX_HELD_LINKS:
            os.close(self._links.pop(next(iter(self._links))))
        try:
            self._links[key] = os.open(_proc_link(pid, dirfd), os.O_PATH | os.O_NOFOLLOW)
            return os.readlink("", dir_fd=self._links[key])
        except OSError:  # The slow way meets the same error, and fails the call with it.
            return _UNKNOWN

    def find(self, call: Syscall, dirfd: int, address: int, at_flags: int) -> tuple[str, int | None]:
        """Returns the real path of a file that must exist. If a descriptor names it, this also returns it opened.

        Such a file may have no path that leads to it. The caller must close it.
        """
        if at_flags & C_INT & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            raise os_error(errno.EINVAL)
        spelling, follows = call.read_string(address), not at_flags & AT_SYMLINK_NOFOLLOW
        if not spelling:
            if not at_flags & AT_EMPTY_PATH:
                raise os_error(errno.ENOENT if address else errno.EFAULT)
            missing = errno.EBADF
        elif follows and (own := _OWN_DESCRIPTOR.fullmatch(spelling)):
            dirfd, missing = int(own[1]), errno.ENOENT
        else:
            # With a final slash, a symlink is always followed.
            return self.resolve(call, dirfd, spelling, follows or spelling.endswith(("/", "/.")))[0], None
        try:
            held = os.open(_proc_link(call.pid, dirfd), os.O_PATH)
        except FileNotFoundError:
            raise os_error(missing) from None
        path = self.path_of(self._pid, held)
        return path if path != _UNKNOWN else _path_of(held), held


def walk_path(call: Syscall, dirfd: int, spelling: str, follows: bool, in_root: bool = False) -> str:
    """Resolves a path one name at a time, and raises the error that the call itself would meet.

    The kernel can't do this for us, because it would take `/` and `/proc/self` to be the supervisor's.
    """
    with ExitStack() as opened:

        def enter(name: str, folder: int | None = None, flags: int = 0) -> int:
            descriptor = os.open(name, os.O_PATH | flags, dir_fd=folder)
            opened.callback(os.close, descriptor)
            return descriptor

        root = enter(_proc_link(call.pid, dirfd) if in_root else f"/proc/{call.pid}/root")
        here = root if spelling[:1] == "/" else enter(_proc_link(call.pid, dirfd))
        names, links = _names_last_first(spelling), 0
        while names:
            name = names.pop()
            if name == "..":
                if _path_of(here).startswith("/proc/"):
                    raise os_error(errno.EACCES)
                here = here if os.path.sameopenfile(here, root) else enter(name, here)
                continue
            is_link = False
            with suppress(FileNotFoundError):
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=here).st_mode)
            if not names and not (is_link and follows):
                return f"{_path_of(here).rstrip('/')}/{name}"
            if not is_link:
                here = enter(name, here, os.O_NOFOLLOW)
            elif (links := links + 1) > MAXSYMLINKS:
                raise os_error(errno.ELOOP)
            elif (folder := _path_of(here)) == "/proc" and name in ("self", "thread-self"):
                here = enter(f"/proc/{call.status('Tgid') if name == 'self' else call.pid}")
            elif folder.startswith("/proc/"):
                here = enter(name, here)  # Such a link leads straight to a process's open file.
            else:
                target = os.readlink(name, dir_fd=here)
                here = root if target[:1] == "/" else here
                names += _names_last_first(target)
        return _path_of(here)


def open_too_deep(call: Syscall, dirfd: int, name: str) -> tuple[int, str]:
    """Opens an entry of a folder that lies too deep to have a path. Also returns the nearest folder that has one."""
    if "/" in name or name == "..":
        raise os_error(errno.ENAMETOOLONG)
    folder = os.open(_proc_link(call.pid, dirfd), os.O_PATH)
    try:
        entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        while not (path := _path_of(folder)).startswith("/"):
            inner, folder = folder, os.open("..", os.O_PATH, dir_fd=folder)
            os.close(inner)
        return entry, path
    finally:
        os.close(folder)


def _proc_link(pid: int, dirfd: int) -> str:
    dirfd &= C_INT
    return f"/proc/{pid}/cwd" if dirfd == AT_FDCWD & C_INT else f"/proc/{pid}/fd/{dirfd}"


def _names_last_first(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _path_of(descriptor: int) -> str:
    """A file that lies too deep to have a path gets a relative one, which is outside every workspace."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return "too deep"
