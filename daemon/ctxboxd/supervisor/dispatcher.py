"""Answers each call at which a job stops.

An ordinary write is noted and let go on. A write to a protected path goes to the gatekeeper.
This is a record, not a boundary. Another thread of the job can change a path after it has been read here.
"""

import errno
import math
import os
import select
import stat
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ctxboxd.git.hidden_files import GitView
from ctxboxd.history.change_log import ChangeLog
from ctxboxd.history.recorder import open_for_writing
from ctxboxd.network.connect_log import Dialled
from ctxboxd.network.unix_sockets import Connector, answer_datagram_pair
from ctxboxd.protected.path_rules import Watch, Zones
from ctxboxd.protected.protected_writes import Draft, Gatekeeper
from ctxboxd.protected.renames import LINK_OBJECTION, rename
from ctxboxd.sandbox.backends.landlock_emulation import Steward
from ctxboxd.sandbox.denied_writes import Act, Outside, StateZones
from ctxboxd.supervisor import syscall
from ctxboxd.supervisor.messages import ExitReport
from ctxboxd.supervisor.syscall import PathLookup, Syscall
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import SafePath, state_of

_RESOLVE_IN_ROOT = 0x10
_DRAFT_SECONDS, _SIGNAL_SECONDS = 0.01, 0.05


class _TooEarly(Exception):
    """A standby wants to write the workspace, and has no run yet to record that in."""


def _hold_mounts(pid: int) -> None:
    """Unmounting an overlay syncs its whole file system. This puts that off until the supervisor has replied."""
    with suppress(OSError):
        os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)


class Recorder:
    """Each `_on_` method gives its call's result, or None to let the kernel make the call."""

    def __init__(
        self,
        watch: Watch,
        scratch: str,
        listener: int,
        ask: Callable[..., Any],
        on_close: Callable[[int], bool],
    ) -> None:
        """`ask` puts a question to the daemon, and gives None if that has gone.

        `on_close` is given each process that stops at closing a descriptor, and says whether the job is over.
        """
        self._tell_of_close, self._is_over = on_close, False
        self._listener, self._ask, self._zones = listener, ask, Zones(watch)
        self._git_view = GitView(*watch.checkout, watch.hidden) if watch.checkout else None
        column = os.uname().machine != "x86_64"
        self._operations = {row[column]: row[2] for row in syscall.CALLS.values()}
        self._handlers = {name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")}
        self._early: list[Syscall] | None = []
        self._lookup = PathLookup(watch.roots[0])
        state = StateZones(*watch.state) if watch.state else None
        self.outside = Outside((*watch.writable, scratch), watch.shared_tmp, state, watch.overlays)
        self.dialled = Dialled()
        own_places = None if watch.has_builder else (*watch.writable, scratch, "/dev/shm")
        self._connector = Connector(own_places) if watch.makes_connections else None
        self._steward = Steward(watch) if watch.stewarded else None
        self._last_path = ""
        # Of a paused session: its processes, and the drafts that they hold open.
        self._paused: list[int] = []
        self._paused_drafts: dict[int, Draft] = {}
        self._starts_to_pass = 2 if watch.has_builder else 0  # The builder's own, and that of what it runs.
        self._start_run("", 0)
        syscall.hasten(listener)

    def _start_run(self, folder: str, most_bytes: int) -> None:
        def judge(*question: object) -> str:
            verdict = self._ask("judge", *question)
            return "the job was ended before it could be checked" if verdict is None else str(verdict)

        root = self._zones.watch.roots[0]
        self._ledger = ChangeLog(
            folder, root, most_bytes, lambda paths: self._ask("rebuildable", paths) or []
        )
        self._gate = Gatekeeper(self._zones, self._ledger, judge)

    def begin(self, folder: str, most_bytes: int) -> None:
        """The script has begun, and its record goes in `folder`."""
        self._start_run(folder, most_bytes)
        self._gate.drafts, self._paused_drafts = self._paused_drafts, {}
        for path in self._open_files():
            self._ledger.writing(path)
        early, self._early = self._early or [], None
        for call in early:
            self._answer(call)

    def serve(self, others: list[int], seconds: float | None) -> list[int]:
        """Answers calls until the time is up or some of `others` can be read, and gives those."""
        deadline, poller = math.inf if seconds is None else time.monotonic() + seconds, select.poll()
        for descriptor in (self._listener, *others):
            poller.register(descriptor, select.POLLIN)
        authorship, only_a_call = self._ledger.authorship, [(self._listener, select.POLLIN)]
        while True:
            if authorship.next_look <= (now := time.monotonic()):
                authorship.look(is_job_waiting=lambda: poller.poll(0))
            until = min(
                deadline, authorship.next_look, now + _DRAFT_SECONDS if self._gate.drafts else math.inf
            )
            if self._connector and self._connector.look_for_signals():
                until = min(until, now + _SIGNAL_SECONDS)
            events = poller.poll(None if until == math.inf else max(0, until - now) * 1000)
            if self._gate.drafts:
                self._gate.settle_drafts()
            if events == only_a_call and now < deadline:
                self._answer_next()
                if self._is_over:
                    return []
                continue
            ready = dict(events)
            if ready.pop(self._listener, select.POLLIN) != select.POLLIN:
                poller.unregister(self._listener)  # No process of the job is left.
            if ready or now >= deadline:
                self._ledger.flush()
                return list(ready)

    def finish(self, ending: ExitReport) -> ExitReport:
        """Call this when the job's processes are gone. It adds what was held back, refused and dialled."""
        held = self._gate.finish()
        self._ledger.finish()
        return ending._replace(
            held=held,
            refused=[*self.outside.refused],
            was_last_refused=self.outside.was_last_refused,
            removed=[*self.outside.removed],
            dialled=[*self.dialled.commands.items()],
        )

    def pause(self, ending: ExitReport, stopped: list[int]) -> ExitReport:
        """Finishes the record of one call of a session. Writes then wait for the next `begin`."""
        self._paused, self._paused_drafts = stopped, self._gate.take_open_drafts()
        ending = self.finish(ending)._replace(open_files=self._open_files())
        self._early, self.dialled = [], Dialled()
        self.outside.refused.clear()
        self._start_run("", 0)
        return ending

    def _open_files(self) -> list[str]:
        return [*filter(self._zones.is_recorded, open_for_writing(self._paused))]

    def _answer_next(self) -> None:
        try:
            call = Syscall(self._listener)
        except OSError:
            return  # Its thread has been killed or interrupted meanwhile.
        self._answer(call)

    def _answer(self, call: Syscall) -> None:
        operation, *arguments = self._operations[call.number](*call.arguments)
        if operation == "connect":
            self._connect(call, *arguments)
            return
        if operation == "datagram_pair":
            answer_datagram_pair(call, *arguments)
            return
        if self._starts_to_pass:
            self._starts_to_pass -= operation == "start_program"
            if not self._starts_to_pass and self._zones.watch.state:
                _hold_mounts(call.pid)
            call.answer(None)
            return
        try:
            result = self._handlers[operation](call, *arguments)
        except OSError as error:
            # A call that can't be understood is refused, since it could be a write to anything.
            result = -(error.errno or errno.EIO)
        except _TooEarly:
            assert self._early is not None
            self._early.append(call)
            return
        call.answer(result)

    def _connect(self, call: Syscall, descriptor: int, address: int, length: int) -> None:
        self.dialled.note(call, address)
        if self._connector:
            self._connector.answer(call, descriptor, address, length)
        else:
            call.answer(None)

    def _target(
        self,
        call: Syscall,
        at: int,
        address: int,
        act: Act | None,
        follows: bool = False,
        is_own_root: bool = False,
    ) -> str:
        """The path that the call would write, or "" if that is outside the workspace."""
        path = self._last_path = self._lookup.find(call, at, address, follows, is_own_root)
        if act:
            self.outside.check(call.pid, path, act)
        return path if self._is_watched(path) else ""

    def _is_watched(self, path: str) -> bool:
        if not self._zones.is_watched(path):
            return False
        if self._early is not None:
            raise _TooEarly
        if self._gate.drafts:
            self._gate.settle_drafts(path)
        return True

    def _is_gated(self, call: Syscall, path: str, creates: bool = False) -> bool:
        """Whether the gatekeeper must make the call. It raises the error for a path that no job may write."""
        zones = self._zones
        if zones.is_plainly_ordinary(path):
            return False
        if zones.is_hidden(path) or zones.is_uneditable(path):
            exists = creates and state_of(path)
            raise OSError(
                errno.EEXIST if exists else errno.EACCES if zones.is_hidden(path) else errno.EROFS, "closed"
            )
        if zones.is_protected(path):
            call.confirm()
            return True
        return False

    def _on_open(
        self, call: Syscall, at: int, address: int, flags: int, mode: int, is_own_root: bool = False
    ) -> int | None:
        if not flags & syscall.WRITING:
            return self._open_to_read(call, at, address, flags, is_own_root)
        is_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        act: Act = "make" if is_new else "write" if flags & os.O_CREAT else "change"
        path = self._target(call, at, address, act, not (is_new or flags & os.O_NOFOLLOW), is_own_root)
        # A file with no name yet is noted when it is linked.
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            return None
        if path and self._is_gated(call, path, is_new):
            return self._gate.open(call, path, flags, mode)
        if path and self._lookup.exists is False and flags & os.O_CREAT:
            self._ledger.arriving(path)
        elif path and is_new:
            self._ledger.creating(path)
        elif path:
            self._ledger.writing(path, may_create=bool(flags & os.O_CREAT))
        return self._steward.open(call, self._last_path, flags, mode) if self._steward else None

    def _open_to_read(
        self, call: Syscall, at: int, address: int, flags: int, is_own_root: bool
    ) -> int | None:
        given, view, steward = call.text(address), self._git_view, self._steward
        is_gits, is_stewards = given.endswith(("index", "exclude")), steward and steward.may_concern(given)
        if not (view and is_gits) and not is_stewards:
            return None
        try:
            path = self._lookup.find(call, at, address, not flags & os.O_NOFOLLOW, is_own_root)
        except OSError:
            return None  # The kernel gives the job the true error.
        served = view.serve(call, path, flags) if view and is_gits else None
        with suppress(OSError):
            return steward.open_to_read(call, path, flags) if steward and served is None else served
        return None

    def _on_open_how(self, call: Syscall, at: int, address: int, how: int) -> int | None:
        flags, mode, resolve = struct.unpack("=QQQ", call.read(how, 24).ljust(24, b"\0"))
        return self._on_open(call, at, address, flags, mode, bool(resolve & _RESOLVE_IN_ROOT))

    def _on_truncate(self, call: Syscall, address: int, size: int) -> int | None:
        if (path := self._target(call, syscall.CWD, address, "change", follows=True)) and self._is_gated(
            call, path
        ):
            self._gate.truncate(path, size)
            return 0
        if path:
            self._ledger.writing(path)
        return None

    def _on_chmod(self, call: Syscall, at: int, address: int, mode: int, flags: int) -> int | None:
        follows = not flags & syscall.NO_FOLLOW
        if (path := self._target(call, at, address, "change", follows)) and self._is_gated(call, path):
            self._gate.chmod(path, mode)
            return 0
        if path:
            self._ledger.writing(path)
        return None

    def _on_set_times(self, call: Syscall, at: int, address: int, flags: int) -> None:
        path = self._lookup.find(call, at, address, not flags & syscall.NO_FOLLOW)
        self.outside.check(call.pid, path, "change")

    def _on_remove(self, call: Syscall, at: int, address: int, flags: int) -> int | None:
        path, is_folder = self._target(call, at, address, "change"), bool(flags & syscall.REMOVE_FOLDER)
        is_gated = path and self._is_gated(call, path)
        if is_folder and (is_gated or path in self._zones.mounted):
            self._gate.remove_folder(path)
        elif is_gated:
            self._gate.remove(path)
        elif path or not (is_folder and self.outside.removes_mount(call.pid, self._last_path)):
            if path:
                self._ledger.replacing(path, None)
            return self._steward.remove(self._last_path, is_folder) if self._steward else None
        return 0

    def _on_make_folder(self, call: Syscall, at: int, address: int, mode: int) -> int | None:
        if (path := self._target(call, at, address, "make folder")) and self._is_gated(
            call, path, creates=True
        ):
            self._gate.make_folder(call, path, mode)
            if self._steward:
                self._steward.equip(path)
            return 0
        if path and self._lookup.exists is False:
            self._ledger.arriving(path)
        elif path and self._lookup.exists is None:
            self._ledger.creating(path)
        if self._steward:
            return self._steward.make_folder(call, self._last_path, mode)
        return 0 if self.outside.remakes_mount(self._last_path) else None

    def _on_make_node(self, call: Syscall, at: int, address: int) -> None:
        if path := self._target(call, at, address, "make"):
            if self._is_gated(call, path, creates=True):
                raise self._gate.refuse(path, "it is not a regular file")
            self._ledger.creating(path)

    def _on_symlink(self, call: Syscall, target: int, at: int, address: int) -> int | None:
        if path := self._target(call, at, address, "make"):
            if self._is_gated(call, path, creates=True) or not self._zones.may_be_link(
                path, call.text(target)
            ):
                raise (
                    OSError(errno.EEXIST, "exists")
                    if state_of(path)
                    else self._gate.refuse(path, LINK_OBJECTION)
                )
            self._ledger.creating(path)
        return self._steward.symlink(call.text(target), self._last_path) if self._steward else None

    def _on_link(
        self, call: Syscall, old_at: int, old_address: int, at: int, address: int, flags: int
    ) -> int | None:
        old = self._target(call, old_at, old_address, None, follows=bool(flags & syscall.FOLLOW))
        found = self._last_path
        new = self._target(call, at, address, "make")
        # A second name would let the job write a protected file unseen. On this error, tools copy instead.
        if any(path and self._is_gated(call, path) for path in (old, new)):
            raise OSError(errno.EXDEV, "protected")
        # What is given a second name may itself be a symbolic link.
        source = state_of(old) if old else None
        if new and not (source and stat.S_ISREG(source.mode)) and not self._zones.may_be_link(new, "/"):
            raise OSError(errno.EXDEV, "it may be a link")
        if source:
            self._ledger.linking(old, source.inode, is_seen=bool(new))
        if new:
            self._ledger.creating(new)
        return self._steward.link(found, self._last_path) if self._steward else None

    def _on_rename(
        self, call: Syscall, old_at: int, old_address: int, at: int, address: int, flags: int
    ) -> int | None:
        old, new = (
            self._lookup.find(call, old_at, old_address, False),
            self._lookup.find(call, at, address, False),
        )
        if not (self._zones.is_watched(old) and self._zones.is_watched(new)):
            self.outside.check_rename(call.pid, old, new)
        for path in (watched := [path for path in (old, new) if self._is_watched(path)]):
            self._is_gated(call, path)
        if self._git_view and new == self._git_view.index and old == f"{new}.lock":
            self._git_view.before_saving(old)
        result = rename(self._zones, self._ledger, self._gate, old, new, flags) if watched else None
        return self._steward.rename(old, new, flags) if self._steward and result is None else result

    def _on_start_program(self, call: Syscall) -> None:
        """Stopping here lets `serve` put closed drafts in place before the next program reads them."""
        self.outside.was_last_refused = False

    def _on_chroot(self, call: Syscall) -> None:
        self._lookup.has_changed_root = True

    def _on_close(self, call: Syscall, descriptor: int) -> None:
        self._is_over = self._tell_of_close(call.pid)
        self._gate.put_in_place(call, descriptor & 0xFFFFFFFF)

    def _on_stat(self, call: Syscall, descriptor: int, address: int) -> int | None:
        """git remembers the status of a file that it has just written, so that must be the real file's."""
        if path := self._gate.put_in_place(call, descriptor & 0xFFFFFFFF):
            with SafePath(path) as place, place.open() as file:
                call.write(address, kernel.raw_status(file.fileno()))
            return 0
        return None
