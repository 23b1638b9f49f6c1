"""Interpreters that already wait inside their sandbox, so that a job needn't wait for one to start."""

import logging
import os
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import trio
from msgspec.structs import asdict, replace

from ctxboxd.jobs.prepare import Preparer, Request, Setup
from ctxboxd.network.gateway import Gateway
from ctxboxd.protected.guard import Guard
from ctxboxd.runs.notes import Note
from ctxboxd.sandbox.plan import PrivateState, Scratch
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.sandbox.state.overlays import discard_writes
from ctxboxd.supervisor.client import Launcher, SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, LaunchSpec
from ctxboxd.support.background import logging_errors
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import inode_of, stamp

log = logging.getLogger(__name__)

_IDLE_SECONDS, _START_SECONDS = 300, 10
_BURST_SECONDS, _REPLY_SECONDS = 0.05, 0.004
# A workspace, a language, and `Request.is_plain`. Each has at most one standby.
Slot = tuple[str, str, bool]


def _slot(request: Request) -> Slot:
    return request.scope.workspace.root, request.language.name, request.is_plain


def _can_wait(setup: Setup) -> bool:
    """It can't if the job needs something of its own from the start, or a wrapper must run each time."""
    needs_own_start = setup.request.stdin is not None or not setup.cwd.startswith("/")
    # A granted folder goes in $TMPDIR, where a process that has already run could have left a link.
    if needs_own_start or setup.granted_folders or not setup.backend.confines or not setup.runtime.is_binary:
        return False
    return setup.request.language.standby_variables(setup.runtime, setup.env) is not None


def _late_variables(scratch: Scratch) -> str:
    """The file from which a standby adds to its environment, if the line that releases it has a plus."""
    return f"{scratch.inputs}/.variables"


def _waiting_variables(setup: Setup, scratch: Scratch) -> dict[str, str]:
    own = setup.request.language.standby_variables(setup.runtime, setup.env) or {}
    return own | {"CTXBOX_STANDBY": _late_variables(scratch)}


def _start_conditions(setup: Setup) -> list[object]:
    """All that goes into starting an interpreter. A job gets a standby only if none of it has changed."""
    plan, scope = setup.plan, setup.request.scope
    read = setup.request.language.read_at_start(setup.runtime, setup.env, setup.cwd)
    # A file that was replaced twice can have its old inode again, but not its old mask or lock.
    masked = [
        *(item.path for item in plan.hidden if item.inode),
        *filter(os.path.isfile, dict(plan.read_only)),
    ]
    stamps = [*map(stamp, (setup.runtime.program, *read, *masked))]
    # A folder that was deleted and made again is another folder to a process that is already in it.
    inodes = [*map(inode_of, (setup.cwd, *plan.writable, *plan.shared_tmp))]
    entries = setup.backend.listed_entries(plan)
    all_but_the_request = asdict(setup) | {"request": None}
    argv = setup.launch_in(Scratch("/scratch")).argv
    return [all_but_the_request, scope.config.policy, scope.settings.limits, argv, stamps, inodes, entries]


@dataclass
class Standby:
    """One waiting interpreter. It serves one job, which must then close it."""

    process: SandboxProcess
    # The interpreter says here that it is ready, and reads its script when it hears back.
    gate: socket.socket
    scratch: Scratch
    conditions: list[object]
    state: PrivateState | None
    # Nothing is served on it until there is a job.
    gateway: Gateway | None
    is_taken: bool = False
    # What its own start did to protected files, for the reply of the job that follows.
    notes: list[Note] = field(default_factory=list)
    waiting: trio.CancelScope = field(default_factory=trio.CancelScope)
    _go: bytes = b"\n"

    async def is_ready(self) -> bool:
        with trio.move_on_after(_START_SECONDS), suppress(OSError):
            await trio.lowlevel.wait_readable(self.gate)
            return bool(self.gate.recv(1))
        return False

    def has_its_folders(self) -> bool:
        """Something may have cleared them while it waited. Call this from a thread."""
        own = [self.scratch.inputs, *([self.state.folder_for(self.scratch)] if self.state else [])]
        return all(map(os.path.isdir, own))

    def add_variables(self, variables: dict[str, str]) -> None:
        """The interpreter puts these in its environment when it is released. Call this from a thread."""
        if variables:
            entries = (f"{name}={value}\0" for name, value in variables.items())
            with open(_late_variables(self.scratch), "wb") as file:
                file.write(os.fsencode("".join(entries)))
            self._go = b"+\n"

    def release(self) -> None:
        with suppress(OSError):
            self.gate.send(self._go)


async def _put_right(guard: Guard | None, standby: Standby) -> None:
    if guard:
        with suppress(OSError):
            standby.notes += (await trio.to_thread.run_sync(guard.put_back_changes)).notes


class Standbys:
    """Starts a standby after each job that could have used one, and keeps it until a job takes it."""

    def __init__(self, launcher: Launcher, scratch: ScratchFolders, preparer: Preparer) -> None:
        self._launcher, self._scratch, self._preparer = launcher, scratch, preparer
        # Oldest first.
        self._ready: dict[Slot, Standby] = {}
        self._starting: set[Slot] = set()
        self._discarding: dict[Scratch, PrivateState] = {}
        self._lock = threading.Lock()
        self._last_job_ended = 0.0
        self._nursery: trio.Nursery | None = None
        self._token = trio.lowlevel.current_trio_token()

    def __len__(self) -> int:
        return len(self._ready)

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                try:
                    await trio.sleep_forever()
                finally:
                    # The nursery takes no new task from the moment that its last one ends.
                    self._nursery = None
        finally:
            with trio.CancelScope(shield=True):
                for scratch, state in list(self._discarding.items()):
                    await trio.to_thread.run_sync(discard_writes, state, scratch)

    def take(self, setup: Setup) -> Standby | None:
        """Call this from a thread. A standby that no longer fits is ended."""
        slot = _slot(setup.request)
        return self._remove(slot, _start_conditions(setup)) if _can_wait(setup) else None

    def discard_all(self) -> None:
        for slot in list(self._ready):
            self._remove(slot)

    async def close(self, standby: Standby) -> None:
        await standby.process.close()
        trio.lowlevel.notify_closing(standby.gate)
        standby.gate.close()
        if standby.gateway:
            standby.gateway.close()
        if standby.state:
            self.discard_later(standby.state, standby.scratch)

    def discard_later(self, state: PrivateState, scratch: Scratch) -> None:
        """Removes a sandbox's upper folders once the reply has gone. Any thread may call this."""

        async def discard() -> None:
            with trio.CancelScope(shield=True):
                await trio.sleep(_REPLY_SECONDS)
                await trio.to_thread.run_sync(discard_writes, state, scratch)
            del self._discarding[scratch]

        def start() -> None:
            if self._nursery:
                self._nursery.start_soon(logging_errors, discard)

        # While the daemon stops no task can start, and `run` removes what is listed here.
        if scratch not in self._discarding:
            self._discarding[scratch] = state
            self._token.run_sync_soon(start)

    def job_started(self, setup: Setup) -> None:
        """In a burst the next call is on its way. Otherwise a new start would only slow this one."""
        if trio.current_time() - self._last_job_ended < _BURST_SECONDS:
            self._replenish(setup, delay=0)

    def job_ended(self, setup: Setup) -> None:
        self._last_job_ended = trio.current_time()
        self._replenish(setup, delay=_REPLY_SECONDS)

    def _remove(self, slot: Slot, conditions: list[object] | None = None) -> Standby | None:
        with self._lock:
            if (standby := self._ready.pop(slot, None)) is None:
                return None
            standby.is_taken = standby.conditions == conditions and not standby.process.has_ended()
        self._token.run_sync_soon(standby.waiting.cancel)
        return standby if standby.is_taken else None

    def _replenish(self, setup: Setup, delay: float) -> None:
        slot = _slot(setup.request)
        is_wanted = setup.request.scope.settings.limits.standbys and _can_wait(setup)
        if self._nursery and is_wanted and slot not in self._ready and slot not in self._starting:
            self._starting.add(slot)
            blank = replace(setup, request=replace(setup.request, code=""))
            self._nursery.start_soon(logging_errors, self._keep, slot, blank, delay)

    async def _start(self, setup: Setup) -> tuple[Standby, Guard | None]:
        gateway = setup.new_gateway()

        def prepare() -> tuple[Scratch, LaunchSpec, list[object], Guard | None]:
            with self._scratch.new() as scratch:
                conditions = _start_conditions(setup)
                spec = setup.spec(
                    scratch, setup.launch_in(scratch), _waiting_variables(setup, scratch), gateway
                )
                # Where writes are intercepted, a standby's first one waits until it has a job.
                return (
                    scratch,
                    spec,
                    conditions,
                    None if setup.interception.covers_writes else self._preparer.guard_for(setup),
                )

        with ExitStack() as on_error:
            if gateway:
                on_error.callback(gateway.close)
            scratch, spec, conditions, guard = await trio.to_thread.run_sync(prepare)
            gate, far_gate = socket.socketpair()
            on_error.enter_context(gate)
            passed = {GATE_FD: far_gate} | (gateway.passed() if gateway else {})
            with far_gate, trio.CancelScope(shield=True):
                process = await self._launcher.start(spec, {to: end.fileno() for to, end in passed.items()})
            on_error.pop_all()
        return Standby(process, gate, scratch, conditions, setup.plan.state, gateway), guard

    async def _keep(self, slot: Slot, setup: Setup, delay: float) -> None:
        try:
            await trio.sleep(delay)
            standby, guard = await self._start(setup)
        except (Refusal, OSError) as error:
            log.warning("no standby for %s: %s", setup.request.language.name, error)
            return
        finally:
            self._starting.discard(slot)
        with self._lock:
            self._ready[slot] = standby
            surplus = list(self._ready)[: -setup.request.scope.settings.limits.standbys]
        for oldest in surplus:
            self._remove(oldest)
        is_settled = False
        try:
            with (
                standby.waiting,
                trio.move_on_after(_IDLE_SECONDS),
                suppress(trio.BrokenResourceError, trio.ClosedResourceError),
            ):
                if await standby.is_ready() and not standby.is_taken:
                    # An interpreter's start can run the project's code, which must not go on unwatched.
                    await standby.process.freeze()
                    await _put_right(guard, standby)
                    is_settled = True
                    await trio.sleep_forever()
        finally:
            with self._lock:
                if self._ready.get(slot) is standby:
                    del self._ready[slot]
            if not standby.is_taken:
                await self.close(standby)
                if not is_settled:
                    with trio.CancelScope(shield=True):
                        await _put_right(guard, standby)
