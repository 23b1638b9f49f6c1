"""Receives each syscall at which a job stops, resolves its paths, and offers it to the job's handlers in order.

It knows no feature. What is recorded, protected or emulated is up to the handlers.
"""

import errno
import fcntl
import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ctxboxd.supervisor.handler import Access, Handler, Interception, Result
from ctxboxd.supervisor.lookups import LOOKUP_CALLS
from ctxboxd.supervisor.metadata import ATTRIBUTE_CALLS, METADATA_CALLS, MODE_CALLS, MetadataChange, decode_change
from ctxboxd.supervisor.runs import Run, Runs
from ctxboxd.supervisor.syscall import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    C_INT,
    WRITE_FLAGS,
    PathResolver,
    Rename,
    Syscall,
    walk_path,
)
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import OPEN_HOW, os_error

RESOLVE_IN_ROOT = 0x10
SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 0x40082104, 1
_AF_UNIX, _SOCKADDR_UN_BYTES = 1, 110
_BUSY_MILLISECONDS = 1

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
    "fstat": lambda descriptor, out, *_: ("newfstatat", [descriptor, 0, out, AT_EMPTY_PATH]),
}
# The syscalls that Stops.WRITES stands for.
WRITE_CALLS = (
    *("openat", "openat2", "truncate", "mkdirat", "mknodat", "unlinkat", "symlinkat", "linkat", "renameat2"),
    *("bind", "close", "newfstatat", "execve", "chroot", *_OLDER_CALLS, *MODE_CALLS, *ATTRIBUTE_CALLS),
)
_CHANGES_METADATA = frozenset((*METADATA_CALLS, "ioctl"))


class _NoRunYet(Exception):
    """A process wants to write the workspace while it has no run, as a standby has none. It must wait for one."""


class _HeldFolder:
    """A folder that is held open, so that it can be found after it, or one above it, has been renamed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._link = f"/proc/self/fd/{os.open(path, os.O_PATH)}" if os.path.isdir(path) else None

    def moved_to(self) -> str | None:
        now = os.readlink(self._link) if self._link else self._path
        return None if now == self._path or now.endswith(" (deleted)") else now


def _poller_of(descriptors: Iterable[int]) -> "select.poll":
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller


class SyscallDispatcher:
    """Answers one job's syscalls."""

    def __init__(self, listener: int, interception: Interception, runs: Runs) -> None:
        self._listener, self._runs = listener, runs
        # The run whose call is being answered.
        self._run = Run([])
        self._workspace = as_prefixes(interception.workspace)
        self._resolver = PathResolver(interception.workspace[0] if interception.workspace else "")
        # Syscalls are ignored until the second execve: the first starts bubblewrap, and the second the job.
        self._execs_to_skip = 2 if interception.has_builder else 0
        self._root = _HeldFolder(interception.workspace[0]) if interception.workspace else None
        self._deferred: list[Syscall] = []
        # From Linux 6.6, the job and the supervisor can take turns on one CPU, which is much quicker.
        with logging_failure("setting the seccomp listener's flags", errnos=(errno.EINVAL,)):
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

    def answer_deferred(self) -> None:
        """Answers the writes that have waited for their run to begin."""
        deferred, self._deferred = self._deferred, []
        for call in deferred:
            self._answer(call)

    def finish(self, run: Run, paused: list[int] | None) -> tuple[object, ...]:
        """Ends a run, and returns its handlers' reports."""
        if self._root and (moved_to := self._root.moved_to()):
            for handler in run.handlers:
                handler.workspace_moved(moved_to)
        return tuple(handler.finish(paused) for handler in run.handlers)

    def serve(self, others: list[int], seconds: float | None, is_over: Callable[[], bool]) -> list[int]:
        """Answers calls until the time is up, `is_over` holds, or some of `others` are readable. Returns those."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        awaited = {self._listener, *others}
        poller = _poller_of(awaited)
        only_a_call = [(self._listener, select.POLLIN)]
        while not is_over():
            now = time.monotonic()
            wake = min([deadline, *[handler.between_syscalls(now) for handler in self._runs.handlers]])
            timeout = None if wake == math.inf else max(0, wake - now) * 1000
            queues = [queue for handler in self._runs.handlers if (queue := handler.event_queue) is not None]
            if not queues or (timeout is not None and timeout <= _BUSY_MILLISECONDS):
                events = poller.poll(timeout)
            elif not (events := poller.poll(_BUSY_MILLISECONDS)):
                # A busy job's own events would wake us twice for each call, so only a quiet job's queues are watched.
                _poller_of([*awaited, *queues]).poll(timeout)
                continue
            if events == only_a_call and now < deadline:
                self._answer_next()
                continue
            ready = dict(events)
            if ready.pop(self._listener, select.POLLIN) != select.POLLIN:
                poller.unregister(self._listener)  # No process of the job is left.
                awaited.remove(self._listener)
            if ready or now >= deadline:
                return list(ready)
        return []

    def _answer_next(self) -> None:
        try:
            call = Syscall(self._listener)
        except (FileNotFoundError, InterruptedError):
            return  # Its thread has been killed or interrupted meanwhile.
        for handler in self._runs.handlers:
            handler.before_syscall()
        self._answer(call)

    def _answer(self, call: Syscall) -> None:
        name, self._run = call.name, self._runs.at_work(call.pid)
        if name == "connect":
            if not any(handler.connect(call, *call.arguments[:3]) for handler in self._run.handlers):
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
            for handler in self._run.handlers:
                handler.job_started(call.pid)

    def _first_result(self, ask: Callable[[Handler], Result]) -> Result:
        for handler in self._run.handlers:
            if (result := ask(handler)) is not None:
                return result
        return None

    def _written_path(
        self, call: Syscall, dirfd: int, address: int, access: Access, follows: bool = False, in_root: bool = False
    ) -> tuple[str, bool | None]:
        """Resolves a path that the call would write, and lets each handler refuse it."""
        path, exists = self._resolver.resolve(call, dirfd, address, follows, in_root)
        self._check_write(call, path, access)
        return path, exists

    def _check_write(self, call: Syscall, path: str, access: Access) -> None:
        self._check_workspace(path)
        for handler in self._run.handlers:
            handler.check_write(call, path, access)

    def _check_workspace(self, path: str) -> None:
        if not self._run.is_open and f"{path}/".startswith(self._workspace):
            raise _NoRunYet
        # Every handler knows the workspace by its path, so none could judge or record a write after a rename.
        moved_to = self._root.moved_to() if self._root else None
        if moved_to and f"{path}/".startswith((*self._workspace, f"{moved_to}/")):
            raise os_error(errno.ESTALE)

    def _bind(self, call: Syscall, sockaddr: int, length: int) -> None:
        """A Unix socket's name is a file that the call makes."""
        with suppress(OSError):  # The kernel gives the job the true error.
            address = call.read(sockaddr, min(length & C_INT, _SOCKADDR_UN_BYTES))
            spelling = os.fsdecode(address[2:].partition(b"\0")[0])
            if int.from_bytes(address[:2], sys.byteorder) == _AF_UNIX and spelling:
                self._check_workspace(path := walk_path(call, AT_FDCWD, spelling, follows=False))
                for handler in self._run.handlers:
                    handler.bind(call, path)

    def _dispatch(self, call: Syscall, name: str) -> Result:
        """Decodes a call's raw arguments, and offers it to the handlers."""
        if name in _CHANGES_METADATA:
            return self._change_metadata(call, decode_change(call, name))
        if name in LOOKUP_CALLS and (name != "newfstatat" or call.arguments[0] & C_INT == AT_FDCWD & C_INT):
            spelling = call.read_string(call.arguments[LOOKUP_CALLS[name]])
            return self._first_result(lambda handler: handler.look_up(call, spelling))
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
            case "socket", [family, flags, protocol, *_]:
                kind = family & C_INT, flags & C_INT, protocol & C_INT
                return self._first_result(lambda handler: handler.new_socket(call, *kind))
            case "bind", [descriptor, sockaddr, length, *_]:
                result = self._first_result(lambda handler: handler.bind_socket(call, descriptor, sockaddr, length))
                if result is None:
                    self._bind(call, sockaddr, length)
                return result
            case "listen", [descriptor, backlog, *_]:
                return self._first_result(lambda handler: handler.listen(call, descriptor & C_INT, backlog & C_INT))
            case "newfstatat", [descriptor, _, out, flags, *_] if flags & AT_EMPTY_PATH:
                return self._first_result(lambda handler: handler.fstat(call, descriptor & C_INT, out))
            case "socketpair", [family, flags, _, out, *_]:
                return self._first_result(lambda handler: handler.datagram_pair(call, family & C_INT, flags, out))
            case "close", [descriptor, *_]:
                for handler in self._run.handlers:
                    handler.close(call, descriptor & C_INT)
            case "execve", _:
                for handler in self._run.handlers:
                    handler.execve(call)
            case "chroot", _:
                self._resolver.has_changed_root = True
        return None

    def _change_metadata(self, call: Syscall, change: MetadataChange) -> Result:
        path, held = self._resolver.find(call, change.dirfd, change.address, change.at_flags)
        try:
            self._check_write(call, path, Access.CHANGE)
            result = None
            if change.kind == "mode":
                result = self._first_result(lambda handler: handler.chmod(call, path, change.mode))
            elif change.kind == "attribute":
                result = self._first_result(lambda handler: handler.set_attribute(call, path))
            if result is None:
                result = self._first_result(lambda handler: handler.change_metadata(call, change, path, held))
            return result
        finally:
            if held is not None:
                os.close(held)

    def _open(self, call: Syscall, dirfd: int, address: int, flags: int, mode: int, in_root: bool = False) -> Result:
        follows = not flags & os.O_NOFOLLOW
        if not flags & WRITE_FLAGS:
            spelling = call.read_string(address)
            if not any(handler.may_answer_read(spelling) for handler in self._run.handlers):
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
