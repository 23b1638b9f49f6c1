"""Standbys: interpreters that are started in their sandbox ahead of time, so that a job needn't wait for one."""

import errno
import logging
import os
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import trio
from msgspec.structs import asdict, replace

from ctxboxd.git_relay.relay import GitRelay
from ctxboxd.jobs.prepare import Preparer, Request, Setup
from ctxboxd.network.gateway import Gateway
from ctxboxd.protected.guard import Guard
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Launcher, SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, LaunchSpec
from ctxboxd.support.background import run_logged
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import inode_of, stamp

log = logging.getLogger(__name__)

_IDLE_SECONDS, _START_SECONDS = 300, 10
# Jobs that follow each other this closely are a burst.
_BURST_SECONDS = 0.05
# Work that could slow a reply is put off for this long.
_REPLY_SECONDS = 0.004
# There is at most one standby for each workspace, language and value of `Request.is_plain`.
_StandbyKey = tuple[str, str, bool]


def _key_of(request: Request) -> _StandbyKey:
    return request.scope.workspace.root, request.language.name, request.is_plain


def _can_use_standby(setup: Setup) -> bool:
    """Returns False if the job needs something of its own from the start, or a wrapper must run each time."""
    needs_own_start = setup.request.stdin is not None or setup.request.background or not setup.cwd.startswith("/")
    # A granted folder goes in $TMPDIR, where a process that has already run could have left a link.
    if needs_own_start or setup.granted_folders or not setup.backend.confines or not setup.runtime.is_binary:
        return False
    return setup.request.language.standby_variables(setup.runtime, setup.env) is not None


def _variables_file(scratch: Scratch) -> str:
    """Returns the file of variables that a standby reads if the line that releases it has a plus."""
    return f"{scratch.inputs}/.variables"


def _start_conditions(setup: Setup) -> list[object]:
    """Returns all that goes into starting an interpreter. A job gets a standby only if none of it has changed."""
    plan, scope = setup.plan, setup.request.scope
    read_at_start = setup.request.language.read_at_start(setup.runtime, setup.env, setup.cwd)
    # A file that was replaced twice can have its old inode number again, but the mount on it is gone.
    masked = [*(item.path for item in plan.hidden if item.inode), *filter(os.path.isfile, dict(plan.read_only))]
    stamps = [*map(stamp, (setup.runtime.program, *read_at_start, *masked))]
    # A folder that was deleted and made again is another folder to a process that is already in it.
    inodes = [*map(inode_of, (setup.cwd, *plan.writable, plan.tmp, *plan.home.shown, *plan.shared_tmp, *plan.devices))]
    # A server that restarts makes its socket anew, perhaps with the same inode number.
    stamps += map(stamp, plan.sockets)
    entries = setup.backend.listed_entries(plan)
    all_but_the_request = asdict(setup) | {"request": None, "outside_obstacle": None}
    argv = setup.launch_in(Scratch("/scratch")).argv
    return [all_but_the_request, scope.config.policy, scope.settings.limits, argv, stamps, inodes, entries]


@dataclass
class Standby:
    """One waiting interpreter. It serves one job, which must then close it."""

    process: SandboxProcess
    # The interpreter sends a byte here when it is ready, and reads its script when it gets a line back.
    gate: socket.socket
    scratch: Scratch
    conditions: list[object]
    # Nothing is served on these until there is a job.
    gateway: Gateway | None
    git_relay: GitRelay | None
    is_taken: bool = False
    # What its own start did to protected files, for the reply of the job that follows.
    notes: list[Note] = field(default_factory=list)
    # This is cancelled when the standby is taken or discarded.
    waiting: trio.CancelScope = field(default_factory=trio.CancelScope)
    _release_line: bytes = b"\n"

    async def is_ready(self) -> bool:
        with (
            trio.move_on_after(_START_SECONDS),
            logging_failure("waiting for a standby", expected=(ConnectionError,), errnos=(errno.EBADF,)),
        ):
            await trio.lowlevel.wait_readable(self.gate)
            return bool(self.gate.recv(1))
        return False

    def add_variables(self, variables: dict[str, str]) -> None:
        """Has the interpreter put these in its environment when it is released. Call this from a thread."""
        if variables:
            entries = (f"{name}={value}\0" for name, value in variables.items())
            with open(_variables_file(self.scratch), "wb") as file:
                file.write(os.fsencode("".join(entries)))
            self._release_line = b"+\n"

    def release(self) -> None:
        """Lets the interpreter run its script. If it has died, its job learns that from the supervisor."""
        with logging_failure("releasing a standby", expected=(ConnectionError,)):
            self.gate.send(self._release_line)


async def _put_back_changes(guard: Guard | None, standby: Standby) -> None:
    """Reverts what the standby's start did to protected files."""
    if guard:
        with logging_failure("checking protected files after a standby's start"):
            standby.notes += (await trio.to_thread.run_sync(guard.put_back_changes)).notes


class Standbys:
    """Starts a standby after each job that could have used one, and keeps it until a job takes it."""

    def __init__(self, launcher: Launcher, scratch: ScratchFolders, preparer: Preparer) -> None:
        self._launcher = launcher
        self._scratch = scratch
        self._preparer = preparer
        # The oldest is first.
        self._ready: dict[_StandbyKey, Standby] = {}
        self._starting: set[_StandbyKey] = set()
        self._lock = threading.Lock()
        self._last_job_ended = 0.0
        self._nursery: trio.Nursery | None = None
        self._token = trio.lowlevel.current_trio_token()

    def __len__(self) -> int:
        return len(self._ready)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                await trio.sleep_forever()
            finally:
                # The nursery takes no new task from the moment that its last one ends.
                self._nursery = None

    def take(self, setup: Setup) -> Standby | None:
        """Returns a standby that fits the setup, and ends one that no longer does. Call this from a thread."""
        if not _can_use_standby(setup):
            return None
        return self._remove(_key_of(setup.request), _start_conditions(setup))

    def discard_all(self) -> None:
        for key in list(self._ready):
            self._remove(key)

    async def close(self, standby: Standby) -> None:
        await standby.process.close()
        trio.lowlevel.notify_closing(standby.gate)
        standby.gate.close()
        if standby.gateway:
            standby.gateway.close()
        if standby.git_relay:
            standby.git_relay.close()

    def job_started(self, setup: Setup) -> None:
        """Starts the next standby at once in a burst. Otherwise it waits for the job's end, so as not to slow it."""
        if trio.current_time() - self._last_job_ended < _BURST_SECONDS:
            self._replenish(setup, delay=0)

    def job_ended(self, setup: Setup) -> None:
        self._last_job_ended = trio.current_time()
        self._replenish(setup, delay=_REPLY_SECONDS)

    def _remove(self, key: _StandbyKey, conditions: list[object] | None = None) -> Standby | None:
        """Returns the standby if it was started under these conditions. Otherwise its task ends it."""
        with self._lock:
            if (standby := self._ready.pop(key, None)) is None:
                return None
            standby.is_taken = standby.conditions == conditions and not standby.process.has_ended()
        self._token.run_sync_soon(standby.waiting.cancel)
        return standby if standby.is_taken else None

    def _replenish(self, setup: Setup, delay: float) -> None:
        key = _key_of(setup.request)
        is_wanted = setup.request.scope.settings.limits.standbys and _can_use_standby(setup)
        if self._nursery and is_wanted and key not in self._ready and key not in self._starting:
            self._starting.add(key)
            blank = replace(setup, request=replace(setup.request, code=""))
            self._nursery.start_soon(run_logged, self._start_and_own, key, blank, delay)

    async def _start(self, setup: Setup) -> tuple[Standby, Guard | None]:
        gateway = setup.new_gateway()

        def prepare() -> tuple[Scratch, LaunchSpec, list[object], Guard | None]:
            with self._scratch.new() as scratch:
                conditions = _start_conditions(setup)
                env = setup.request.language.standby_variables(setup.runtime, setup.env) or {}
                env = env | {"CTXBOX_STANDBY": _variables_file(scratch)}
                spec = setup.spec(scratch, setup.launch_in(scratch), env, gateway)
                # Where writes are intercepted, a standby's first one waits until it has a job.
                guard = None if setup.interception.covers_writes else self._preparer.guard_for(setup)
                return scratch, spec, conditions, guard

        with ExitStack() as on_error:
            if gateway:
                on_error.callback(gateway.close)
            scratch, spec, conditions, guard = await trio.to_thread.run_sync(prepare)
            git_relay = None
            if setup.relayed_git:
                git_relay = await trio.to_thread.run_sync(GitRelay, setup.relayed_git, scratch)
                on_error.callback(git_relay.close)
            gate, far_gate = socket.socketpair()
            on_error.enter_context(gate)
            inherited = {GATE_FD: far_gate} | (gateway.passed() if gateway else {})
            descriptors = {number: end.fileno() for number, end in inherited.items()}
            with far_gate, trio.CancelScope(shield=True):
                process = await self._launcher.start(spec, descriptors)
            on_error.pop_all()
        return Standby(process, gate, scratch, conditions, gateway, git_relay), guard

    async def _start_and_own(self, key: _StandbyKey, setup: Setup, delay: float) -> None:
        """Starts a standby, and owns it until a job takes it or it is discarded."""
        try:
            await trio.sleep(delay)
            standby, guard = await self._start(setup)
        except (Refusal, OSError) as error:
            log.warning("no standby for %s: %s", setup.request.language.name, error)
            return
        finally:
            self._starting.discard(key)
        with self._lock:
            self._ready[key] = standby
            surplus = list(self._ready)[: -setup.request.scope.settings.limits.standbys]
        for oldest in surplus:
            self._remove(oldest)
        is_checked = False
        try:
            with (
                standby.waiting,
                trio.move_on_after(_IDLE_SECONDS),
                suppress(trio.BrokenResourceError, trio.ClosedResourceError),
            ):
                if await standby.is_ready() and not standby.is_taken:
                    # An interpreter's start can run the project's code, which must not go on unwatched.
                    await standby.process.freeze()
                    await _put_back_changes(guard, standby)
                    is_checked = True
                    await trio.sleep_forever()
        finally:
            with self._lock:
                if self._ready.get(key) is standby:
                    del self._ready[key]
            if not standby.is_taken:
                await self.close(standby)
                if not is_checked:
                    with trio.CancelScope(shield=True):
                        await _put_back_changes(guard, standby)
