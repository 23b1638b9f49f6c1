"""The Linux system calls that Python doesn't wrap."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys

from ctxboxd.supervisor.messages import Ruleset

_libc = ctypes.CDLL(None, use_errno=True)

# These numbers are the same on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
_SET_PDEATHSIG, _SET_SECCOMP, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 22, 36, 38
_CLOSE_ON_EXEC, _PIDFD_OPEN, _PIDFD_GETFD = 1, 434, 438
_PAGE_BYTES = 4096
_SET_SIGNAL, _SET_LEASE, _HARMLESS_SIGNAL = 10, 1024, 23
_NEW_LISTENER, _IGNORE_SIGNALS_ONCE_HEARD = 8, 32
_SECCOMP, _FSTAT, _STATUS_BYTES = (317, 5, 144) if os.uname().machine == "x86_64" else (277, 80, 128)
# Execute, write, read, truncate and ioctl: the only Landlock rights that apply to a single file.
_FILE_RIGHTS = 1 | 2 | 4 | 1 << 14 | 1 << 15


def _call(function: str, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}({arguments[0]!r}): {os.strerror(code)}")
    return result


def landlock_abi() -> int:
    """The kernel's Landlock version; 0 where it has none."""
    try:
        return _call("syscall", CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow(ruleset: int, path: str, rights: int) -> None:
    """A link is never followed, so a script can't redirect a rule by planting one."""
    try:
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        mode = os.fstat(target).st_mode
        rights = rights if stat.S_ISDIR(mode) else rights & _FILE_RIGHTS
        if rights and not stat.S_ISLNK(mode):
            _call("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
    finally:
        os.close(target)


def build_ruleset(description: Ruleset) -> int:
    handled, scoped, rules = description
    attributes = struct.pack("=QQQ", handled, 0, scoped)
    ruleset = _call("syscall", CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in rules:
        allow(ruleset, path, rights & handled)
    return ruleset


def enforce_ruleset(ruleset: int) -> None:
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def enforce_seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", _SET_SECCOMP, 2, header, 0, 0)


def listen_to_calls(program: bytes) -> int:
    """Installs a seccomp filter that stops at some calls, and gives the descriptor on which they are heard."""
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    try:
        return _call("syscall", _SECCOMP, 1, _NEW_LISTENER | _IGNORE_SIGNALS_ONCE_HEARD, header)
    except OSError:
        return _call("syscall", _SECCOMP, 1, _NEW_LISTENER, header)  # That flag came with Linux 5.19.


class MemoryReader:
    """Reads other processes' memory. A job waits for this at each write, so its buffers are made once."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PAGE_BYTES)
        self._view = memoryview(self._buffer)
        self._here = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PAGE_BYTES)
        self._there = (ctypes.c_size_t * 2)()

    def read(self, pid: int, address: int, size: int) -> bytes:
        """It gives less than `size` at the end of a page."""
        self._there[:] = [address, min(size, _PAGE_BYTES - address % _PAGE_BYTES)]
        if (count := _libc.process_vm_readv(pid, self._here, 1, self._there, 1, 0)) < 0:
            raise OSError(ctypes.get_errno(), "the process's memory can't be read")
        return bytes(self._view[:count])


def raw_status(descriptor: int) -> bytes:
    """What fstat writes into a process's memory."""
    status = ctypes.create_string_buffer(_STATUS_BYTES)
    if _libc.syscall(_FSTAT, descriptor, status) < 0:
        raise OSError(ctypes.get_errno(), "it has no status")
    return status.raw


def has_writers(reader: int) -> bool:
    """Whether any process has the file open for writing. The kernel grants a read lease only if none has."""
    # A writer that comes during the lease would send SIGIO, which kills. SIGURG is ignored.
    fcntl.fcntl(reader, _SET_SIGNAL, _HARMLESS_SIGNAL)
    try:
        fcntl.fcntl(reader, _SET_LEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(reader, _SET_LEASE, fcntl.F_UNLCK)
    return False


def drop_capabilities() -> None:
    """With no_new_privs set, even root can't win them back through exec."""
    _call("capset", struct.pack("=Ii", 0x20080522, 0), bytes(24))


def memory_file(content: bytes) -> int:
    """Portable builds of Python, such as conda's, lack os.memfd_create."""
    descriptor = _call("memfd_create", b"ctxbox", _CLOSE_ON_EXEC)
    os.pwrite(descriptor, content, 0)
    return descriptor


def copy_descriptor(pid: int, descriptor: int) -> int:
    process = _call("syscall", _PIDFD_OPEN, pid, 0)
    try:
        return _call("syscall", _PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)


def connect(link: int, address: bytes) -> int:
    """Takes the address as a program gives it, and gives 0 or minus the error."""
    while _libc.connect(link, address, len(address)) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            return -code
    return 0


def join_namespace(descriptor: int) -> None:
    _call("setns", descriptor, 0)


def adopt_orphans() -> None:
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _call("prctl", _SET_PDEATHSIG, 9, 0, 0, 0)


def yield_when_memory_is_short() -> None:
    """Children inherit this, so the kernel kills a job before it kills the user's editor."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"500")
    except OSError:
        pass  # Not Linux, or the score is higher already.
