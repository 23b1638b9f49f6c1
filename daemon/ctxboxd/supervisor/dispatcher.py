"""Receives each syscall at which a job stops, resolves its paths, and offers it to the job's handlers in order.

It knows no feature. What is recorded, protected or emulated is up to the handlers.
"""

import errno
import fcntl
import math
import os
import select
import time
from collections.abc import Callable
from functools import partial

from ctxboxd.supervisor.handler import Access, Handler, Interception, Result
from ctxboxd.supervisor.syscall import AT_FDCWD, WRITE_FLAGS, PathResolver, Rename, Syscall
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import NUMBERS, OPEN_HOW

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
RESOLVE_IN_ROOT = 0x10
SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 0x40082104, 1
_C_INT = 0xFFFFFFFF

# Each older syscall, as the newest one that does the same.
_OLDER_CALLS: dict[str, Callable[..., tuple[str, list[int]]]] = {
    "open": lambda *given: ("openat", [AT_FDCWD, *given]),
    "creat": lambda path, mode, *_: ("openat", [AT_FDCWD, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode]),
    "mkdir": lambda *given: ("mkdirat", [AT_FDCWD, *given]),
    "mknod": lambda *given: ("mknodat", [AT_FDCWD, *given]),
    "unlink": lambda path, *_: ("unlinkat", [AT_FDCWD, path, 0]),
    "rmdir": lambda path, *_: ("unlinkat", [AT_FDCWD, path, AT_REMOVEDIR]),
    "symlink": lambda target, path, *_: ("symlinkat", [target, AT_FDCWD, path]),
    "link": lambda old, new, *_: ("linkat", [AT_FDCWD, old, AT_FDCWD, new, 0]),
    "rename": lambda old, new, *_: ("renameat2", [AT_FDCWD, old, AT_FDCWD, new, 0]),
    "renameat": lambda *given: ("renameat2", [*given[:4], 0]),
    "chmod": lambda path, mode, *_: ("fchmodat2", [AT_FDCWD, path, mode, 0]),
    "fchmod": lambda descriptor, mode, *_: ("fchmodat2", [descriptor, 0, mode, AT_EMPTY_PATH]),
    "fchmodat": lambda *given: ("fchmodat2", [*given[:3], 0]),
    "fstat": lambda descriptor, out, *_: ("newfstatat", [descriptor, 0, out, AT_EMPTY_PATH]),
}
# The syscalls that Stops.WRITES stands for.
WRITE_CALLS = (
    *("openat", "openat2", "truncate", "mkdirat", "mknodat", "unlinkat", "symlinkat", "linkat", "renameat2"),
    *("fchmodat2", "close", "newfstatat", "execve", "chroot", *_OLDER_CALLS),
)
_NAMES = {number: name for name, number in NUMBERS.items()}


class _NoRunYet(Exception):
    """A standby or a paused session wants to write the workspace, and must wait until it has a script to run."""


class SyscallDispatcher:
    """Answers one job's syscalls."""

    def __init__(self, listener: int, interception: Interception, handlers: list[Handler]) -> None:
        self._listener, self._handlers = listener, handlers
        self._workspace = as_prefixes(interception.workspace)
        self._resolver = PathResolver(interception.workspace[0] if interception.workspace else "")
        # Syscalls are ignored until the second execve: the first starts bubblewrap, and the second the job.
        self._execs_to_skip = 2 if interception.has_builder else 0
        self._has_run = False
        self._deferred: list[Syscall] = []
        # From Linux 6.6, the job and the supervisor can take turns on one CPU, which is much quicker.
        with logging_failure("setting the seccomp listener's flags", errnos=(errno.EINVAL,)):
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        """Starts a run, and answers the writes that have waited for one."""
        for handler in self._handlers:
            handler.begin(changes_folder, max_backup_bytes)
        self._has_run = True
        deferred, self._deferred = self._deferred, []
        for call in deferred:
            self._answer(call)

    def finish(self, paused: list[int] | None) -> tuple[object, ...]:
        """Ends the run, and returns the handlers' reports."""
        self._has_run = False
        return tuple(handler.finish(paused) for handler in self._handlers)

    def serve(self, others: list[int], seconds: float | None, is_over: Callable[[], bool]) -> list[int]:
        """Answers calls until the time is up, `is_over` holds, or some of `others` are readable. Returns those."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        poller = select.poll()
        for descriptor in (self._listener, *others):
            poller.register(descriptor, select.POLLIN)
        only_a_call = [(self._listener, select.POLLIN)]
        is_job_waiting = partial(poller.poll, 0)
        while not is_over():
            now = time.monotonic()
            wake = min([deadline, *[handler.between_syscalls(now, is_job_waiting) for handler in self._handlers]])
            events = poller.poll(None if wake == math.inf else max(0, wake - now) * 1000)
            if events == only_a_call and now < deadline:
                self._answer_next()
                continue
            ready = dict(events)
            if ready.pop(self._listener, select.POLLIN) != select.POLLIN:
                poller.unregister(self._listener)  # No process of the job is left.
            if ready or now >= deadline:
                return list(ready)
        return []

    def _answer_next(self) -> None:
        try:
            call = Syscall(self._listener)
        except (FileNotFoundError, InterruptedError):
            return  # Its thread has been killed or interrupted meanwhile.
        for handler in self._handlers:
            handler.before_syscall()
        self._answer(call)

    def _answer(self, call: Syscall) -> None:
        name = _NAMES[call.number]
        if name == "connect":
            if not any(handler.connect(call, *call.arguments[:3]) for handler in self._handlers):
                call.answer(None)
            return
        try:
            if self._execs_to_skip and name != "socketpair":
                self._skip(call, name)
                result = None
            else:
                result = self._dispatch(call, name)
        except OSError as error:
            # A call that can't be understood is refused too, since it could be a write to anything.
            result = -(error.errno or errno.EIO)
        except _NoRunYet:
            self._deferred.append(call)
            return
        call.answer(result)

    def _skip(self, call: Syscall, name: str) -> None:
        if name == "execve":
            self._execs_to_skip -= 1
        if not self._execs_to_skip:
            for handler in self._handlers:
                handler.job_started(call.pid)

    def _first_result(self, ask: Callable[[Handler], Result]) -> Result:
        for handler in self._handlers:
            if (result := ask(handler)) is not None:
                return result
        return None

    def _written_path(
        self, call: Syscall, dirfd: int, address: int, access: Access, follows: bool = False, in_root: bool = False
    ) -> tuple[str, bool | None]:
        """Resolves a path that the call would write, and lets each handler refuse it."""
        path, exists = self._resolver.resolve(call, dirfd, address, follows, in_root)
        if not self._has_run and f"{path}/".startswith(self._workspace):
            raise _NoRunYet
        for handler in self._handlers:
            handler.check_write(call, path, access)
        return path, exists

    def _dispatch(self, call: Syscall, name: str) -> Result:
        """Decodes a call's raw arguments, and offers it to the handlers."""
        rewrite = _OLDER_CALLS.get(name)
        match rewrite(*call.arguments) if rewrite else (name, call.arguments):
            case "openat", [dirfd, address, flags, mode, *_]:
                return self._open(call, dirfd, address, flags, mode)
            case "mkdirat", [dirfd, address, mode, *_]:
                path, exists = self._written_path(call, dirfd, address, Access.CREATE_FOLDER)
                return self._first_result(lambda handler: handler.mkdir(call, path, mode, exists))
            case "unlinkat", [dirfd, address, flags, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CHANGE)
                return self._first_result(lambda handler: handler.remove(call, path, bool(flags & AT_REMOVEDIR)))
            case "renameat2", [old_dirfd, old_address, dirfd, address, flags, *_]:
                old, _ = self._written_path(call, old_dirfd, old_address, Access.CHANGE)
                new, _ = self._written_path(call, dirfd, address, Access.RENAME_TO)
                rename = Rename(old, new, flags)
                return self._first_result(lambda handler: handler.rename(call, rename))
            case "fchmodat2", [dirfd, address, mode, flags, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CHANGE, not flags & AT_SYMLINK_NOFOLLOW)
                return self._first_result(lambda handler: handler.chmod(call, path, mode))
            case "openat2", [dirfd, address, how, *_]:
                flags, mode, resolve = OPEN_HOW.unpack(call.read(how, OPEN_HOW.size).ljust(OPEN_HOW.size, b"\0"))
                return self._open(call, dirfd, address, flags, mode, bool(resolve & RESOLVE_IN_ROOT))
            case "truncate", [address, size, *_]:
                path, _ = self._written_path(call, AT_FDCWD, address, Access.CHANGE, follows=True)
                return self._first_result(lambda handler: handler.truncate(call, path, size))
            case "mknodat", [dirfd, address, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CREATE)
                return self._first_result(lambda handler: handler.mknod(call, path))
            case "symlinkat", [target_address, dirfd, address, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CREATE)
                target = call.read_string(target_address)
                return self._first_result(lambda handler: handler.symlink(call, target, path))
            case "linkat", [old_dirfd, old_address, dirfd, address, flags, *_]:
                follows = bool(flags & AT_SYMLINK_FOLLOW)
                old, _ = self._written_path(call, old_dirfd, old_address, Access.LINK_FROM, follows)
                new, _ = self._written_path(call, dirfd, address, Access.CREATE)
                return self._first_result(lambda handler: handler.link(call, old, new))
            case "newfstatat", [descriptor, _, out, flags, *_] if flags & AT_EMPTY_PATH:
                return self._first_result(lambda handler: handler.fstat(call, descriptor & _C_INT, out))
            case "socketpair", [family, flags, _, out, *_]:
                return self._first_result(lambda handler: handler.datagram_pair(call, family & _C_INT, flags, out))
            case "utimensat", [dirfd, address, _, flags, *_]:
                path, _ = self._resolver.resolve(call, dirfd, address, not flags & AT_SYMLINK_NOFOLLOW)
                for handler in self._handlers:
                    handler.set_times(call, path)
            case "close", [descriptor, *_]:
                for handler in self._handlers:
                    handler.close(call, descriptor & _C_INT)
            case "execve", _:
                for handler in self._handlers:
                    handler.execve(call)
            case "chroot", _:
                self._resolver.has_changed_root = True
        return None

    def _open(self, call: Syscall, dirfd: int, address: int, flags: int, mode: int, in_root: bool = False) -> Result:
        follows = not flags & os.O_NOFOLLOW
        if not flags & WRITE_FLAGS:
            spelling = call.read_string(address)
            if not any(handler.may_answer_read(spelling) for handler in self._handlers):
                return None
            try:
                path, _ = self._resolver.resolve(call, dirfd, address, follows, in_root)
            except OSError:
                return None  # The kernel gives the job the true error.
            return self._first_result(lambda handler: handler.open_to_read(call, path, flags))
        access = Access.of_open(flags)
        follows = follows and access is not Access.CREATE
        path, exists = self._written_path(call, dirfd, address, access, follows, in_root)
        # A file that has no name yet concerns the handlers only when it is linked.
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            return None
        return self._first_result(lambda handler: handler.open_to_write(call, path, flags, mode, exists))
