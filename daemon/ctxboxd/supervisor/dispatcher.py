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
_OLDER_CALLS: dict[str, Callable[..., tuple[str, tuple[int, ...]]]] = {
    "open": lambda *given: ("openat", (AT_FDCWD, *given)),
    "creat": lambda path, mode, *_: ("openat", (AT_FDCWD, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)),
    "mkdir": lambda *given: ("mkdirat", (AT_FDCWD, *given)),
    "mknod": lambda *given: ("mknodat", (AT_FDCWD, *given)),
    "unlink": lambda path, *_: ("unlinkat", (AT_FDCWD, path, 0)),
    "rmdir": lambda path, *_: ("unlinkat", (AT_FDCWD, path, AT_REMOVEDIR)),
    "symlink": lambda target, path, *_: ("symlinkat", (target, AT_FDCWD, path)),
    "link": lambda old, new, *_: ("linkat", (AT_FDCWD, old, AT_FDCWD, new, 0)),
    "rename": lambda old, new, *_: ("renameat2", (AT_FDCWD, old, AT_FDCWD, new, 0)),
    "renameat": lambda *given: ("renameat2", (*given[:4], 0)),
    "fstat": lambda descriptor, out, *_: ("newfstatat", (descriptor, 0, out, AT_EMPTY_PATH)),
}
# The syscalls that Stops.WRITES stands for.
WRITE_CALLS = (
    *("openat", "openat2", "truncate", "mkdirat", "mknodat", "unlinkat", "symlinkat", "linkat", "renameat2"),
    *("bind", "close", "newfstatat", "execve", "chroot", *_OLDER_CALLS, *MODE_CALLS, *ATTRIBUTE_CALLS),
)
_CHANGES_METADATA = frozenset((*METADATA_CALLS, "ioctl"))
# Jobs make these by the thousand, and none gives a handler work that can't wait for a millisecond.
_BURST_CALLS = frozenset((*WRITE_CALLS, *METADATA_CALLS, *LOOKUP_CALLS)) - {"bind", "close", "execve"}
_CHANGE, _CREATE, _CREATE_OR_CHANGE = Access.CHANGE, Access.CREATE, Access.CREATE_OR_CHANGE


class _NoRunYet(Exception):
    """A process wants to write the workspace while it has no run, as a standby has none. It must wait for one."""


class _HeldFolder:
    """A folder that is held open, so that it can be found after it, or one above it, has been renamed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._link = None
        if os.path.isdir(path):
            self._link = os.open(f"/proc/self/fd/{os.open(path, os.O_PATH)}", os.O_PATH | os.O_NOFOLLOW)

    def moved_to(self) -> str | None:
        now = self._path if self._link is None else os.readlink("", dir_fd=self._link)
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
        # The run whose call is being answered, and its handlers as one.
        self._run, self._handlers = Run([]), Handler()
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
            self._turn_to(call)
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
                self._answer_burst(poller, min(wake, time.monotonic() + _BUSY_MILLISECONDS / 1000))
                continue
            ready = dict(events)
            if ready.pop(self._listener, select.POLLIN) != select.POLLIN:
                poller.unregister(self._listener)  # No process of the job is left.
                awaited.remove(self._listener)
            if ready or now >= deadline:
                return list(ready)
        return []

    def _answer_burst(self, poller: "select.poll", until: float) -> None:
        """Answers the call that waits, and those that follow it closely. The handlers' other work waits meanwhile."""
        only_a_call, are_several, is_first = [(self._listener, select.POLLIN)], self._runs.are_several, True
        before_syscall = self._runs.chain.before_syscall
        while True:
            try:
                call = Syscall(self._listener)
            except (FileNotFoundError, InterruptedError):
                return  # Its thread has been killed or interrupted meanwhile.
            before_syscall()
            if is_first or are_several:
                self._turn_to(call)
                is_first = False
            self._answer(call)
            if call.name not in _BURST_CALLS or time.monotonic() >= until:
                return
            if poller.poll(_BUSY_MILLISECONDS) != only_a_call:
                return

    def _turn_to(self, call: Syscall) -> None:
        self._run = self._runs.at_work(call.pid)
        self._handlers = self._run.chain

    def _answer(self, call: Syscall) -> None:
        name = call.name
        if name == "connect":
            if not self._handlers.connect(call, *call.arguments[:3]):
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
            self._handlers.job_started(call.pid)

    def _written_path(
        self, call: Syscall, dirfd: int, address: int, access: Access, follows: bool = False, in_root: bool = False
    ) -> tuple[str, bool | None]:
        """Resolves a path that the call would write, and lets each handler refuse it."""
        found = self._resolver.resolve(call, dirfd, call.read_string(address), follows, in_root)
        self._check_write(call, found[0], access)
        return found

    def _check_write(self, call: Syscall, path: str, access: Access | None) -> None:
        """Raises if the path may not be written. Without `access`, the handlers aren't asked."""
        if not self._run.is_open and f"{path}/".startswith(self._workspace):
            raise _NoRunYet
        # Every handler knows the workspace by its path, so none could judge or record a write after a rename.
        moved_to = self._root.moved_to() if self._root else None
        if moved_to and f"{path}/".startswith((*self._workspace, f"{moved_to}/")):
            raise os_error(errno.ESTALE)
        if access is not None:
            self._handlers.check_write(call, path, access)

    def _bind(self, call: Syscall, sockaddr: int, length: int) -> None:
        """A Unix socket's name is a file that the call makes."""
        with suppress(OSError):  # The kernel gives the job the true error.
            address = call.read(sockaddr, min(length & C_INT, _SOCKADDR_UN_BYTES))
            spelling = os.fsdecode(address[2:].partition(b"\0")[0])
            if int.from_bytes(address[:2], sys.byteorder) == _AF_UNIX and spelling:
                self._check_write(call, path := walk_path(call, AT_FDCWD, spelling, follows=False), None)
                self._handlers.bind(call, path)

    def _dispatch(self, call: Syscall, name: str) -> Result:
        """Decodes a call's raw arguments, and offers it to the handlers. The most frequent calls come first."""
        handlers, arguments = self._handlers, call.arguments
        if name in _CHANGES_METADATA:
            return self._change_metadata(call, decode_change(call, name))
        if name in LOOKUP_CALLS and (name != "newfstatat" or arguments[0] & C_INT == AT_FDCWD & C_INT):
            return handlers.look_up(call, call.read_string(arguments[LOOKUP_CALLS[name]]))
        if name in _OLDER_CALLS:
            name, arguments = _OLDER_CALLS[name](*arguments)
        if name == "openat":
            return self._open(call, arguments[0], arguments[1], arguments[2], arguments[3])
        if name == "unlinkat":
            path = self._resolver.entry(call, arguments[0], call.read_string(arguments[1]))
            self._check_write(call, path, _CHANGE)
            return handlers.remove(call, path, bool(arguments[2] & AT_REMOVEDIR))
        match name, arguments:
            case "mkdirat", [dirfd, address, mode, *_]:
                path, exists = self._written_path(call, dirfd, address, Access.CREATE_FOLDER)
                return handlers.mkdir(call, path, mode, exists)
            case "renameat2", [old_dirfd, old_address, dirfd, address, flags, *_]:
                old, _ = self._written_path(call, old_dirfd, old_address, Access.CHANGE)
                new, _ = self._written_path(call, dirfd, address, Access.RENAME_TO)
                return handlers.rename(call, Rename(old, new, flags))
            case "openat2", [dirfd, address, how, *_]:
                flags, mode, resolve = OPEN_HOW.unpack(call.read(how, OPEN_HOW.size).ljust(OPEN_HOW.size, b"\0"))
                return self._open(call, dirfd, address, flags, mode, bool(resolve & RESOLVE_IN_ROOT))
            case "truncate", [address, size, *_]:
                path, _ = self._written_path(call, AT_FDCWD, address, Access.CHANGE, follows=True)
                return handlers.truncate(call, path, size)
            case "mknodat", [dirfd, address, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CREATE)
                return handlers.mknod(call, path)
            case "symlinkat", [target_address, dirfd, address, *_]:
                path, _ = self._written_path(call, dirfd, address, Access.CREATE)
                return handlers.symlink(call, call.read_string(target_address), path)
            case "linkat", [old_dirfd, old_address, dirfd, address, flags, *_]:
                follows = bool(flags & AT_SYMLINK_FOLLOW)
                old, _ = self._written_path(call, old_dirfd, old_address, Access.LINK_FROM, follows)
                new, _ = self._written_path(call, dirfd, address, Access.CREATE)
                return handlers.link(call, old, new)
            case "socket", [family, flags, protocol, *_]:
                return handlers.new_socket(call, family & C_INT, flags & C_INT, protocol & C_INT)
            case "bind", [descriptor, sockaddr, length, *_]:
                if (result := handlers.bind_socket(call, descriptor, sockaddr, length)) is None:
                    self._bind(call, sockaddr, length)
                return result
            case "listen", [descriptor, backlog, *_]:
                return handlers.listen(call, descriptor & C_INT, backlog & C_INT)
            case "newfstatat", [descriptor, _, out, flags, *_] if flags & AT_EMPTY_PATH:
                return handlers.fstat(call, descriptor & C_INT, out)
            case "socketpair", [family, flags, _, out, *_]:
                return handlers.datagram_pair(call, family & C_INT, flags, out)
            case "close", [descriptor, *_]:
                handlers.close(call, descriptor & C_INT)
            case "execve", _:
                handlers.execve(call)
            case "chroot", _:
                self._resolver.has_changed_root = True
        return None

    def _change_metadata(self, call: Syscall, change: MetadataChange) -> Result:
        handlers, result = self._handlers, None
        path, held = self._resolver.find(call, change.dirfd, change.address, change.at_flags)
        try:
            self._check_write(call, path, _CHANGE)
            if change.kind == "mode":
                result = handlers.chmod(call, path, change.mode)
            elif change.kind == "attribute":
                result = handlers.set_attribute(call, path)
            return handlers.change_metadata(call, change, path, held) if result is None else result
        finally:
            if held is not None:
                os.close(held)

    def _open(self, call: Syscall, dirfd: int, address: int, flags: int, mode: int, in_root: bool = False) -> Result:
        follows = not flags & os.O_NOFOLLOW
        if not flags & WRITE_FLAGS:
            if not self._handlers.may_answer_read(spelling := call.read_string(address)):
                return None
            try:
                path, _ = self._resolver.resolve(call, dirfd, spelling, follows, in_root)
            except OSError:
                return None  # The kernel gives the job the true error.
            return self._handlers.open_to_read(call, path, flags)
        access = (_CREATE if flags & os.O_EXCL else _CREATE_OR_CHANGE) if flags & os.O_CREAT else _CHANGE
        path, exists = self._written_path(call, dirfd, address, access, follows and access is not _CREATE, in_root)
        # A file that has no name yet concerns the handlers only when it is linked.
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            return None
        return self._handlers.open_to_write(call, path, flags, mode, exists)
