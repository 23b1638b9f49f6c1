"""Runs one script from start to end."""

import logging
import time

import trio
from msgspec import Struct

from ctxboxd.config.schema import Settings
from ctxboxd.errors import Refusal
from ctxboxd.jobs.process import Outcome, Sink
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request, Setup, Setups
from ctxboxd.jobs.staging import Stage
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import Spec
from ctxboxd.runtimes.launch import Script, plan_launch
from ctxboxd.runtimes.seeding import seeding_commands
from ctxboxd.sandbox import guard
from ctxboxd.sandbox.plan import Command
from ctxboxd.sandbox.planner import protected_in
from ctxboxd.sandbox.unconfined import WARNING, Unconfined

log = logging.getLogger(__name__)


class Staged(Struct, frozen=True):
    """A job that is ready to start."""

    setup: Setup
    spec: Spec
    before: guard.Snapshot


class Finished(Struct, frozen=True):
    outcome: Outcome
    seconds: float
    setup: Setup
    # What the caller must be told even if the script succeeded.
    notes: list[str]


def time_limit(asked: int | None, settings: Settings) -> tuple[int, list[str]]:
    """The limit in milliseconds, and a note if it is less than was asked."""
    if asked is not None and asked > settings.max_timeout:
        return settings.max_timeout, [f"note: timeout clamped to {settings.max_timeout} ms (maxTimeout)"]
    return min(asked or settings.default_timeout, settings.max_timeout), []


class Runner:
    def __init__(self, stage: Stage, setups: Setups) -> None:
        self._stage = stage
        self._setups = setups

    def stage(self, scope: Scope, request: Request) -> Staged:
        """Blocks. The result must be given to `run` or `abandon`."""
        limits = scope.settings.limits
        if (size := len(request.code.encode())) > limits.script_bytes:
            raise Refusal(
                f"The script is {size:,} bytes, over limits.scriptBytes ({limits.script_bytes:,}). "
                "Put its data in a file."
            )
        setup = self._setups.prepare(scope, request)
        for argv in seeding_commands(request.code, scope.caller.env, setup.env):
            code, _, complaint = self._stage.run(setup.backend, setup.plan, argv, {}, "/", seconds=60)
            if code:
                log.warning(
                    "could not lend a package cache to %s: %s", scope.workspace.root, complaint[-300:]
                )
        with self._stage.scratch() as scratch:
            script = Script(
                language=request.language.name,
                code=request.code.removeprefix("\ufeff"),
                cwd=setup.cwd_in(scratch),
                inputs=scratch.inputs,
                tmp=scratch.tmp,
                as_module=request.plain,
            )
            launch = plan_launch(setup.runtime, script)
            for path, content in launch.files.items():
                with open(path, "wb") as file:
                    file.write(content.encode())
            env = setup.env | launch.env | {"TMPDIR": scratch.tmp, "PWD": script.cwd}
            command = Command(argv=launch.argv, env=env, cwd=script.cwd, scratch=scratch, stdin=launch.stdin)
            spec = setup.backend.render(setup.plan, command)
            spec = spec._replace(max_memory=limits.job_memory_bytes, max_processes=limits.job_processes)
            return Staged(setup, spec, _snapshot(setup, setup.plan.protected))

    async def abandon(self, staged: Staged) -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, staged.spec.scratch)

    async def run(
        self, scope: Scope, staged: Staged, stdout: Sink, stderr: Sink, milliseconds: int
    ) -> Finished:
        started = time.monotonic()
        try:
            process = await self._stage.launcher.start(staged.spec)
        except BaseException:
            await self.abandon(staged)
            raise
        try:
            outcome = await process.follow(stdout, stderr, milliseconds / 1000)
            seconds = time.monotonic() - started
        finally:
            await process.close()
            # A cancelled job may have changed a protected file too.
            with trio.CancelScope(shield=True):
                notes = await trio.to_thread.run_sync(_inspect, scope, staged)
        return Finished(outcome, seconds, staged.setup, notes)


def _snapshot(setup: Setup, protected: tuple[str, ...]) -> guard.Snapshot:
    if isinstance(setup.backend, Unconfined):
        return {}
    locked = {path for path, _ in setup.plan.read_only} if setup.backend.guards_workspace else set()
    return guard.take_snapshot((path for path in protected if path not in locked), setup.plan.writable)


def _inspect(scope: Scope, staged: Staged) -> list[str]:
    setup, plan = staged.setup, staged.setup.plan
    if isinstance(setup.backend, Unconfined):
        return [WARNING]
    now_protected = protected_in(scope.workspace, plan.writable, scope.caller.home)
    after = _snapshot(setup, tuple({*plan.protected, *now_protected}))
    changes = guard.settle(staged.before, after, plan.protected, plan.writable, f"{scope.data}/earlier")
    for change in changes:
        log.warning("%s", change)
    return [f"warning: {change}" for change in changes]
