"""Runs one script from start to end."""

import logging
import os
import socket
from contextlib import suppress

import trio
from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.commands import can_stand_by, launch_for, spec_for, standby_world, write_files
from ctxboxd.jobs.gateway import Gateway
from ctxboxd.jobs.inputs import Provided, provide_file
from ctxboxd.jobs.process import Outcome, Process, Sink
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request, Setup, Setups
from ctxboxd.jobs.staging import Stage
from ctxboxd.jobs.standby import Slot, Standby, Standbys
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import GATE_FD, PROXY_FD, Spec
from ctxboxd.runtimes.launch import standby_variables
from ctxboxd.runtimes.seeding import seeding_commands
from ctxboxd.sandbox import guard
from ctxboxd.sandbox.plan import Hidden, Scratch
from ctxboxd.sandbox.planner import protected_in
from ctxboxd.sandbox.unconfined import WARNING
from ctxboxd.workers.checker import Checker

log = logging.getLogger(__name__)

_MASK_CHECK_SECONDS = 0.1
_BURST_SECONDS = 0.05
_REPLY_SECONDS = 0.004


class Staged(Struct, kw_only=True):
    """A job that is ready to start: a standby that has been given its script, or the spec of a new sandbox."""

    setup: Setup
    before: guard.Snapshot
    sandbox: Standby | Spec
    gateway: Gateway | None = None
    # What happened around the script, for the reply.
    notes: list[str] = []

    def abandon(self) -> None:
        """Blocks."""
        if self.gateway:
            self.gateway.close()
        if isinstance(self.sandbox, Standby):
            trio.from_thread.run(self.sandbox.process.close)
            trio.from_thread.run_sync(self.sandbox.close_gate)
        else:
            with suppress(OSError):
                remove_tree(self.sandbox.scratch)


class Runner:
    def __init__(self, stage: Stage, setups: Setups, standbys: Standbys, checker: Checker) -> None:
        self._checker = checker
        self._stage = stage
        self._setups = setups
        self._standbys = standbys
        self._last_ended = 0.0

    def stage(self, scope: Scope, request: Request) -> Staged:
        """Blocks. The result must be run or abandoned."""
        limits = scope.settings.limits
        if (size := len(request.code.encode())) > limits.script_bytes:
            raise Refusal(
                f"The script is {size:,} bytes, over limits.scriptBytes ({limits.script_bytes:,}). "
                "Put its data in a file."
            )
        script = request.language.name, request.code, scope.start_directory(request.cwd), request.background
        self._checker.run_from_thread(request.code, scope.config.policy.on_script, *script).enforce()
        setup = self._setups.prepare(scope, request)
        self._lend_caches(scope, request, setup)
        before = _snapshot(setup, setup.plan.protected)
        world = standby_world(scope, request, setup)
        if world and (standby := self._standbys.take(_slot(scope, request), world)):
            staged = Staged(setup=setup, before=before, sandbox=standby, notes=standby.notes)
            try:
                write_files(launch_for(scope, request, setup, standby.scratch))
                return staged
            except OSError:
                staged.abandon()  # Something cleared its scratch folder while it waited.
        with self._stage.scratch() as scratch:
            given = Provided()
            if request.path:
                path = scope.absolute_path(request.path, request.cwd)
                given = provide_file(self._setups.read_gate(scope), path, request, scratch)
            launch = launch_for(scope, request, setup, scratch, given.variables)
            write_files(launch)
            gateway = Gateway(setup.hosts, setup.backend.has_namespaces) if setup.hosts else None
            spec = spec_for(scope, setup, scratch, launch, given.env, gateway)
            return Staged(setup=setup, before=before, sandbox=spec, gateway=gateway)

    def _lend_caches(self, scope: Scope, request: Request, setup: Setup) -> None:
        for argv in seeding_commands(request.language.name, request.code, scope.caller.env, setup.env):
            code, _, complaint = self._stage.run(setup.backend, setup.plan, argv, {}, "/", seconds=60)
            if code:
                log.warning(
                    "could not lend a package cache to %s: %s", scope.workspace.root, complaint[-300:]
                )

    async def _start(self, staged: Staged) -> Process:
        if isinstance(staged.sandbox, Standby):
            staged.sandbox.release()
            return staged.sandbox.process
        gateway = staged.gateway
        try:
            extra = {PROXY_FD: gateway.far_end.fileno()} if gateway and gateway.far_end else None
            return await self._stage.launcher.start(staged.sandbox, extra)
        except BaseException:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(staged.abandon)
            raise

    async def run(
        self, scope: Scope, request: Request, staged: Staged, stdout: Sink, stderr: Sink, milliseconds: int
    ) -> Outcome:
        gateway, setup = staged.gateway, staged.setup
        process = await self._start(staged)
        try:
            # In a burst the next call is on its way. Otherwise a new start would only slow this one.
            if trio.current_time() - self._last_ended < _BURST_SECONDS:
                self._replenish(scope, request, setup, delay=0)
            async with trio.open_nursery() as companions:
                if gateway:
                    companions.start_soon(_proxy, gateway, staged, scope.caller.env)
                # Only a mount can come off its file; the other backends go by rule.
                if setup.backend.has_namespaces and setup.plan.hidden:
                    companions.start_soon(_watch_masks, process, staged)
                outcome = await process.follow(stdout, stderr, milliseconds / 1000)
                companions.cancel_scope.cancel()
            self._last_ended = trio.current_time()
            self._replenish(scope, request, setup, delay=_REPLY_SECONDS)
            return outcome
        finally:
            await process.close()
            if isinstance(staged.sandbox, Standby):
                staged.sandbox.close_gate()
            if gateway:
                gateway.close()

    def _replenish(self, scope: Scope, request: Request, setup: Setup, delay: float) -> None:
        if not (waits := standby_variables(setup.runtime)) or not can_stand_by(request, setup):
            return
        blank, before = replace(request, code=""), guard.Snapshot()

        def prepare() -> tuple[Scratch, Spec, object]:
            before.update(_snapshot(setup, setup.plan.protected))
            with self._stage.scratch() as scratch:
                spec = spec_for(scope, setup, scratch, launch_for(scope, blank, setup, scratch), waits, None)
                return scratch, spec, standby_world(scope, blank, setup)

        async def make() -> Standby:
            await trio.sleep(delay)
            scratch, spec, world = await trio.to_thread.run_sync(prepare)
            gate, far_gate = socket.socketpair()
            with far_gate, trio.CancelScope(shield=True):
                process = await self._stage.launcher.start(spec, {GATE_FD: far_gate.fileno()})
            return Standby(process, gate, scratch, world)

        async def settle(standby: Standby) -> None:
            with suppress(OSError):
                standby.notes += await trio.to_thread.run_sync(self.inspect, scope, setup, before)

        self._standbys.replenish(_slot(scope, request), scope.settings.limits.standbys, make, settle)

    @staticmethod
    def inspect(scope: Scope, setup: Setup, before: guard.Snapshot) -> list[str]:
        """Blocks. After the run: what the caller must be told even if the script succeeded."""
        plan = setup.plan
        if not setup.backend.confines:
            return [WARNING]
        now_protected = protected_in(scope.workspace, plan.writable, scope.caller.home)
        after = _snapshot(setup, tuple({*plan.protected, *now_protected}))
        changes = guard.settle(before, after, plan.protected, plan.writable, f"{scope.data}/earlier")
        for change in changes:
            log.warning("%s", change)
        return [f"warning: {printable(change)}" for change in changes]


def _slot(scope: Scope, request: Request) -> Slot:
    return scope.workspace.root, request.language.name, request.plain


async def _proxy(gateway: Gateway, staged: Staged, caller_env: dict[str, str]) -> None:
    from ctxboxd.sandbox.proxy import Proxy

    proxy = Proxy(staged.setup.hosts, caller_env)
    try:
        if listeners := await gateway.listeners():
            await proxy.serve(listeners[0], listeners[1:])
    finally:
        staged.notes += [f"sandbox: {refusal}" for refusal in list(proxy.refusals)[:3]]


def _replaced(hidden: tuple[Hidden, ...]) -> str | None:
    for item in hidden:
        with suppress(OSError):
            if os.stat(item.path).st_ino != item.inode:
                return item.path
    return None


async def _watch_masks(process: Process, staged: Staged) -> None:
    """A file that is replaced by rename, as editors save, takes its mask with it."""
    path = None
    while not path:
        await trio.sleep(_MASK_CHECK_SECONDS)
        path = await trio.to_thread.run_sync(_replaced, staged.setup.plan.hidden)
    staged.notes.append(
        f"stopped: the hidden file {printable(path)} was replaced, which uncovered it; run it again"
    )
    process.stop()


def _snapshot(setup: Setup, protected: tuple[str, ...]) -> guard.Snapshot:
    if not setup.backend.confines:
        return {}
    locked = {path for path, _ in setup.plan.read_only} if setup.backend.guards_workspace else set()
    return guard.take_snapshot((path for path in protected if path not in locked), setup.plan.writable)
