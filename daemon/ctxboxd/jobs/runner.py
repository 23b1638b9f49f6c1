"""Runs one script from start to end."""

import logging
import os
from contextlib import suppress

import trio
from msgspec import Struct

from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.gateway import Gateway
from ctxboxd.jobs.inputs import Provided, provide_file
from ctxboxd.jobs.process import Outcome, Process, Sink
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request, Setup, Setups
from ctxboxd.jobs.staging import Stage
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import PROXY_FD, Spec
from ctxboxd.runtimes.launch import Script, plan_launch
from ctxboxd.runtimes.seeding import seeding_commands
from ctxboxd.sandbox import guard
from ctxboxd.sandbox.plan import Command, Hidden
from ctxboxd.sandbox.planner import protected_in
from ctxboxd.sandbox.unconfined import WARNING, Unconfined

log = logging.getLogger(__name__)

_MASK_CHECK_SECONDS = 0.1


class Staged(Struct):
    """A job that is ready to start."""

    setup: Setup
    spec: Spec
    before: guard.Snapshot
    gateway: Gateway | None
    # What happened around the script, for the reply.
    notes: list[str] = []

    def abandon(self) -> None:
        """Blocks."""
        if self.gateway:
            self.gateway.close()
        with suppress(OSError):
            remove_tree(self.spec.scratch)


class Runner:
    def __init__(self, stage: Stage, setups: Setups) -> None:
        self._stage = stage
        self._setups = setups

    def stage(self, scope: Scope, request: Request) -> Staged:
        """Blocks. The result must be run or abandoned."""
        limits = scope.settings.limits
        if (size := len(request.code.encode())) > limits.script_bytes:
            raise Refusal(
                f"The script is {size:,} bytes, over limits.scriptBytes ({limits.script_bytes:,}). "
                "Put its data in a file."
            )
        start = scope.start_directory(request.cwd)
        scope.config.policy.on_script(
            request.language.name, request.code, start, request.background
        ).enforce()
        setup = self._setups.prepare(scope, request)
        self._lend_caches(scope, request, setup)
        with self._stage.scratch() as scratch:
            given = Provided()
            if request.path:
                path = scope.absolute_path(request.path, request.cwd)
                given = provide_file(self._setups.read_gate(scope), path, request, scratch)
            script = Script(
                language=request.language.name,
                code=request.code.removeprefix("\ufeff"),
                cwd=setup.cwd_in(scratch),
                inputs=scratch.inputs,
                tmp=scratch.tmp,
                as_module=request.plain,
                variables=given.variables,
            )
            launch = plan_launch(setup.runtime, script)
            for path, content in launch.files.items():
                with open(path, "wb") as file:
                    file.write(content.encode())
            gateway = Gateway(setup.hosts, setup.backend.name == "bubblewrap") if setup.hosts else None
            env = setup.env | launch.env | given.env | {"TMPDIR": scratch.tmp, "PWD": script.cwd}
            command = Command(
                argv=launch.argv,
                env=env | gateway.variables(env) if gateway else env,
                cwd=script.cwd,
                scratch=scratch,
                stdin=launch.stdin,
                proxy_port=gateway.port if gateway else None,
            )
            spec = setup.backend.render(setup.plan, command)
            spec = spec._replace(max_memory=limits.job_memory_bytes, max_processes=limits.job_processes)
            return Staged(setup, spec, _snapshot(setup, setup.plan.protected), gateway)

    def _lend_caches(self, scope: Scope, request: Request, setup: Setup) -> None:
        for argv in seeding_commands(request.language.name, request.code, scope.caller.env, setup.env):
            code, _, complaint = self._stage.run(setup.backend, setup.plan, argv, {}, "/", seconds=60)
            if code:
                log.warning(
                    "could not lend a package cache to %s: %s", scope.workspace.root, complaint[-300:]
                )

    async def run(
        self, scope: Scope, staged: Staged, stdout: Sink, stderr: Sink, milliseconds: int
    ) -> Outcome:
        gateway, setup = staged.gateway, staged.setup
        try:
            extra = {PROXY_FD: gateway.far_end.fileno()} if gateway and gateway.far_end else None
            process = await self._stage.launcher.start(staged.spec, extra)
        except BaseException:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(staged.abandon)
            raise
        try:
            async with trio.open_nursery() as companions:
                if gateway:
                    companions.start_soon(_proxy, gateway, staged, scope.caller.env)
                # Only a mount can come off its file; the other backends go by rule.
                if setup.backend.name == "bubblewrap" and setup.plan.hidden:
                    companions.start_soon(_watch_masks, process, staged)
                outcome = await process.follow(stdout, stderr, milliseconds / 1000)
                companions.cancel_scope.cancel()
            return outcome
        finally:
            await process.close()
            if gateway:
                gateway.close()

    @staticmethod
    def inspect(scope: Scope, staged: Staged) -> list[str]:
        """Blocks. After the run: what the caller must be told even if the script succeeded."""
        setup, plan = staged.setup, staged.setup.plan
        if isinstance(setup.backend, Unconfined):
            return [WARNING]
        now_protected = protected_in(scope.workspace, plan.writable, scope.caller.home)
        after = _snapshot(setup, tuple({*plan.protected, *now_protected}))
        changes = guard.settle(staged.before, after, plan.protected, plan.writable, f"{scope.data}/earlier")
        for change in changes:
            log.warning("%s", change)
        return [*(f"warning: {printable(change)}" for change in changes), *staged.notes]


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
    if isinstance(setup.backend, Unconfined):
        return {}
    locked = {path for path, _ in setup.plan.read_only} if setup.backend.guards_workspace else set()
    return guard.take_snapshot((path for path in protected if path not in locked), setup.plan.writable)
