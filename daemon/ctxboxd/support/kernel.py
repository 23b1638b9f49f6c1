"""Linux's syscall numbers, and the syscalls that Python doesn't wrap. Those raise OSError unless they say otherwise."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys
from typing import NamedTuple

from ctxboxd.support.errors import UNREADABLE, logging_failure

THIS_MACHINE = os.uname().machine
# The AUDIT_ARCH value by which seccomp names each architecture.
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each call's number on x86_64 and on aarch64. aarch64 lacks the older calls that have an `at` variant.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    # Files
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "creat": (85, None), "close": (3, 57),
    "fstat": (5, 80), "newfstatat": (262, 79), "truncate": (76, 45), "utimensat": (280, 88), "ioctl": (16, 29),
    "unlink": (87, None), "unlinkat": (263, 35), "rmdir": (84, None),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "symlink": (88, None), "symlinkat": (266, 36), "link": (86, None), "linkat": (265, 37),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "file_setattr": (469, 469),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
    "stat": (4, None), "lstat": (6, None), "statx": (332, 291), "readlink": (89, None), "readlinkat": (267, 78),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439), "inotify_add_watch": (254, 27),
    "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11), "llistxattr": (195, 12),
    "open_by_handle_at": (304, 265), "io_uring_setup": (425, 425),
    # Sockets
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "bind": (49, 200), "listen": (50, 201),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269), "setsockopt": (54, 208),
    # Processes
    "execve": (59, 221), "prctl": (157, 167), "pidfd_open": (434, 434), "pidfd_getfd": (438, 438),
    # Mounts and namespaces
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "chroot": (161, 51), "setns": (308, 268),
    "open_tree": (428, 428), "open_tree_attr": (467, 467), "move_mount": (429, 429), "mount_setattr": (442, 442),
    "fsopen": (430, 430), "fsmount": (432, 432), "fspick": (433, 433),
    # Security
    "seccomp": (317, 277), "bpf": (321, 280), "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "landlock_create_ruleset": (444, 444), "landlock_add_rule": (445, 445), "landlock_restrict_self": (446, 446),
    # System V and POSIX IPC
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181),
}  # fmt: skip


def numbers_on(machine: str) -> dict[str, int]:
    """Returns the number of each listed call that exists on that architecture."""
    column = 0 if machine == "x86_64" else 1
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


NUMBERS = numbers_on(THIS_MACHINE)
_libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_SECCOMP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 15, 22, 36, 38
SECCOMP_SET_MODE_FILTER, SECCOMP_MODE_FILTER = 1, 2
SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 8, 32
LANDLOCK_CREATE_RULESET_VERSION = LANDLOCK_RULE_PATH_BENEATH = 1
LINUX_CAPABILITY_VERSION_3 = 0x20080522
F_SETSIG, F_SETLEASE = 10, 1024
SIGKILL, SIGURG = 9, 23
MFD_CLOEXEC = 1
RESOLVE_NO_SYMLINKS = 4
OPEN_HOW, _IOVEC = struct.Struct("=QQQ"), struct.Struct("=QQ")
FICLONE = 0x40049409
SOL_SOCKET, SO_ATTACH_FILTER, SO_LOCK_FILTER, BPF_RET = 1, 26, 44, 6
_AT_FDCWD, _MACOS_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, -2, 0x100, 0x800
_AT_EMPTY_PATH = 0x1000
# The size of `struct statx`, and the offset of its stx_btime.
_STATX_BYTES, _STX_BTIME_OFFSET = 256, 80

_PAGE_BYTES, _USUAL_PATH_BYTES = 4096, 256
# A job waits while paths are converted, and `os.fsencode` takes several times as long as `str.encode`.
PATH_ENCODING = sys.getfilesystemencoding()
_STAT_BYTES = 144 if THIS_MACHINE == "x86_64" else 128
# Execute, write, read, truncate and ioctl are the only Landlock rights that apply to a single file.
_FILE_RIGHTS = 1 | 2 | 4 | 1 << 14 | 1 << 15 | 1 << 16


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _call(function: str, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}({arguments[0]!r}): {os.strerror(code)}")
    return result


def syscall(name: str, *arguments: int | bytes | None) -> int:
    return _call("syscall", NUMBERS[name], *arguments)


# Landlock and seccomp


class Ruleset(NamedTuple):
    """A Landlock ruleset. Rights and scopes are the kernel's bit masks."""

    # The file rights that are denied wherever no rule allows them.
    handled: int
    scoped: int
    # Each path, with the rights that are allowed below it.
    rules: list[tuple[str, int]]
    # The network rights that are denied. No rule allows any.
    handled_network: int = 0


def landlock_abi() -> int:
    """Returns the kernel's Landlock version, or 0 if it has none."""
    if sys.platform != "linux":
        return 0
    try:
        return syscall("landlock_create_ruleset", None, 0, LANDLOCK_CREATE_RULESET_VERSION)
    except OSError:
        return 0


def add_rule(ruleset: int, path: str, rights: int) -> None:
    """Allows `rights` below a path. A symlink gets no rule, so a script can't redirect one by planting a link."""
    try:
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        mode = os.fstat(target).st_mode
        rights = rights if stat.S_ISDIR(mode) else rights & _FILE_RIGHTS
        if rights and not stat.S_ISLNK(mode):
            syscall("landlock_add_rule", ruleset, LANDLOCK_RULE_PATH_BENEATH, struct.pack("=Qi", rights, target), 0)
    finally:
        os.close(target)


def build_ruleset(description: Ruleset) -> int:
    """Returns the descriptor of a new Landlock ruleset."""
    attributes = struct.pack("=QQQ", description.handled, description.handled_network, description.scoped)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    for path, rights in description.rules:
        add_rule(ruleset, path, rights & description.handled)
    return ruleset


def enforce_ruleset(ruleset: int) -> None:
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def enforce_seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def intercept_syscalls(program: bytes) -> int:
    """Installs a seccomp filter that stops at some syscalls, and returns the descriptor on which they arrive."""
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = SECCOMP_FILTER_FLAG_NEW_LISTENER
    try:
        return syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, header)
    except OSError:  # The second flag needs Linux 5.19.
        return syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags, header)


def drop_capabilities() -> None:
    """Drops every capability. With no_new_privs set, even root can't win them back through exec."""
    _call("capset", struct.pack("=Ii", LINUX_CAPABILITY_VERSION_3, 0), bytes(24))


class WithoutCapabilities:
    """In this context, a thread of root's has no more rights than root's job, which has dropped them."""

    def __init__(self) -> None:
        self._header = struct.pack("=Ii", LINUX_CAPABILITY_VERSION_3, 0)
        found = ctypes.create_string_buffer(24)
        if _libc.capget(self._header, found) < 0:
            raise os_error(ctypes.get_errno())
        # Each half of the data has 32 capabilities: the effective ones, the permitted and the inheritable.
        self._usual = found.raw
        self._lowered = bytes(4) + found.raw[4:12] + bytes(4) + found.raw[16:]

    def __enter__(self) -> None:
        if self._usual != self._lowered and _libc.capset(self._header, self._lowered):
            raise os_error(ctypes.get_errno())

    def __exit__(self, *_: object) -> None:
        if self._usual != self._lowered and _libc.capset(self._header, self._usual):
            raise os_error(ctypes.get_errno())


# Files and sockets


def open_without_links(folder: int, path: str, flags: int) -> int:
    """Returns a descriptor, or minus the errno: ELOOP if a symlink is on the way, and ENOSYS before Linux 5.6."""
    if sys.platform != "linux":
        return -errno.ENOSYS
    how, name = (
        OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS),
        path.encode(PATH_ENCODING, "surrogateescape"),
    )
    descriptor: int = _libc.syscall(NUMBERS["openat2"], folder, name, how, len(how))
    return descriptor if descriptor >= 0 else -ctypes.get_errno()


def set_times(descriptor: int, times: bytes | None) -> None:
    """Gives the file that a descriptor holds two raw timespecs, or else the present time. O_PATH will do."""
    if _libc.syscall(NUMBERS["utimensat"], descriptor, b"", times, _AT_EMPTY_PATH):
        raise os_error(ctypes.get_errno())


def set_owner(descriptor: int, user: int, group: int) -> None:
    if _libc.fchownat(descriptor, b"", user & 0xFFFFFFFF, group & 0xFFFFFFFF, _AT_EMPTY_PATH):
        raise os_error(ctypes.get_errno())


def raw_fstat(descriptor: int) -> bytes:
    """Returns the bytes that fstat writes into its caller's memory."""
    status = ctypes.create_string_buffer(_STAT_BYTES)
    if _libc.syscall(NUMBERS["fstat"], descriptor, status) < 0:
        raise os_error(ctypes.get_errno())
    return status.raw


def raw_statx(descriptor: int, mask: int) -> bytes:
    """Returns the bytes that statx writes into its caller's memory."""
    status = ctypes.create_string_buffer(_STATX_BYTES)
    if _libc.syscall(NUMBERS["statx"], descriptor, b"", _AT_EMPTY_PATH, mask & 0x7FFFFFFF, status) < 0:
        raise os_error(ctypes.get_errno())
    return status.raw


def has_writers(reader: int) -> bool:
    """Whether any process has the file open for writing. The kernel grants a read lease only if none has."""
    # A writer that came during the lease would send us SIGIO, which kills. SIGURG is ignored by default.
    fcntl.fcntl(reader, F_SETSIG, SIGURG)
    try:
        fcntl.fcntl(reader, F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(reader, F_SETLEASE, fcntl.F_UNLCK)
    return False


def inotify_init() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_add_watch(queue: int, folder: bytes, mask: int) -> int:
    """A job waits for this at each write, so it goes straight to the C library."""
    if (watch := _libc.inotify_add_watch(queue, folder, mask)) < 0:
        raise os_error(ctypes.get_errno())
    return int(watch)


def clone_file(source: int, path: str) -> None:
    """Makes a new file that shares the blocks of an open one, as APFS, Btrfs and XFS can."""
    if sys.platform == "darwin":
        if _libc.fclonefileat(source, _MACOS_AT_FDCWD, os.fsencode(path), 0) < 0:
            raise os_error(ctypes.get_errno())
        os.chmod(path, 0o600)
        return
    target = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        fcntl.ioctl(target, FICLONE, source)
    finally:
        os.close(target)


def birth_time(path: str) -> tuple[int, int] | None:
    """Returns the seconds and nanoseconds at which a file was made, or None if its disk or Linux doesn't say."""
    buffer = ctypes.create_string_buffer(_STATX_BYTES)
    statx = getattr(_libc, "statx", None)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer):
        return None
    [stx_mask] = struct.unpack_from("=I", buffer)
    seconds, nanoseconds = struct.unpack_from("=qI", buffer, _STX_BTIME_OFFSET)
    return (seconds, nanoseconds) if stx_mask & _STATX_BTIME and seconds else None


def memory_file(content: bytes) -> int:
    """Returns a memfd with that content. Portable builds of Python, such as conda's, lack os.memfd_create."""
    descriptor = _call("memfd_create", b"ctxbox", MFD_CLOEXEC)
    os.pwrite(descriptor, content, 0)
    return descriptor


def connect(descriptor: int, sockaddr: bytes) -> int:
    """Connects a socket to a raw address, and returns 0 or minus the errno."""
    while (result := connect_once(descriptor, sockaddr)) == -errno.EINTR:
        pass
    return result


def connect_once(descriptor: int, sockaddr: bytes) -> int:
    """Like `connect`, but a signal ends it with EINTR."""
    return -ctypes.get_errno() if _libc.connect(descriptor, sockaddr, len(sockaddr)) < 0 else 0


def drop_all_packets(descriptor: int) -> None:
    """Gives a socket a filter that lets nothing in, and that can't be taken off."""
    instructions = ctypes.create_string_buffer(struct.pack("=HBBI", BPF_RET, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(instructions))
    for option, value in ((SO_ATTACH_FILTER, program), (SO_LOCK_FILTER, struct.pack("=i", 1))):
        _call("setsockopt", descriptor, SOL_SOCKET, option, value, len(value))


# Processes


class MemoryReader:
    """Reads other processes' memory. A job waits for this at each write, so the buffers are made only once."""

    def __init__(self) -> None:
        self._buffer = bytearray(_PAGE_BYTES)
        self._pinned = ctypes.c_char.from_buffer(self._buffer)
        self._local = ctypes.byref((ctypes.c_size_t * 2)(ctypes.addressof(self._pinned), _PAGE_BYTES))
        self._range = (ctypes.c_size_t * 2)()
        self._remote = ctypes.byref(self._range)

    def read(self, pid: int, address: int, size: int = _USUAL_PATH_BYTES) -> bytearray:
        """Returns up to `size` bytes. It stops at the end of a page, since the next one may not be mapped."""
        left = _PAGE_BYTES - address % _PAGE_BYTES
        _IOVEC.pack_into(self._range, 0, address, size if size < left else left)
        if (count := _libc.process_vm_readv(pid, self._local, 1, self._remote, 1, 0)) < 0:
            raise os_error(ctypes.get_errno())
        return self._buffer[:count]


def copy_descriptor(pid: int, descriptor: int) -> int:
    """Returns a copy of another process's descriptor."""
    process = syscall("pidfd_open", pid, 0)
    try:
        return syscall("pidfd_getfd", process, descriptor, 0)
    finally:
        os.close(process)


def can_copy_descriptors() -> bool:
    """Docker's default seccomp filter refuses that, even between a process and itself."""
    own = memory_file(b"")
    try:
        os.close(copy_descriptor(os.getpid(), own))
    except OSError:
        return False
    finally:
        os.close(own)
    return True


def join_namespace(descriptor: int) -> None:
    _call("setns", descriptor, 0)


def adopt_orphans() -> None:
    _call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _call("prctl", PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)


def rename_process(name: str) -> None:
    """Replaces this process's name and command line, as `ps` and `pkill` see them."""
    _call("prctl", PR_SET_NAME, name.encode(), 0, 0, 0)
    with open("/proc/self/stat", "rb") as status:
        start, end = map(int, status.read().rpartition(b") ")[2].split()[45:47])  # These are arg_start and arg_end.
    ctypes.memmove(start, name.encode()[: end - start - 1].ljust(end - start, b"\0"), end - start)


def yield_when_memory_is_short() -> None:
    """Raises this process's OOM score. Children inherit it, so the kernel kills a job before the user's editor."""
    # The file is missing on macOS, and the write is refused if the score is higher already.
    with logging_failure("raising the OOM score", UNREADABLE), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"500")
