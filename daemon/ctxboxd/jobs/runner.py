"""Runs one script from start to end."""

import logging
from contextlib import suppress

import trio
from msgspec import Struct

from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.inputs import Provided, provide_file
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


class Runner:
    def __init__(self, stage: Stage, setups: Setups) -> None:
        self._stage = stage
        self._setups = setups

    def stage(self, scope: Scope, request: Request) -> Staged:
        """Blocks. The result must be given to `run`, which sees to its scratch folder."""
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
            given = provide_file(scope, setup.plan, request, scratch) if request.path else Provided()
            script = Script(
                variables=given.variables,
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
            env = setup.env | launch.env | given.env | {"TMPDIR": scratch.tmp, "PWD": script.cwd}
            command = Command(argv=launch.argv, env=env, cwd=script.cwd, scratch=scratch, stdin=launch.stdin)
            spec = setup.backend.render(setup.plan, command)
            spec = spec._replace(max_memory=limits.job_memory_bytes, max_processes=limits.job_processes)
            return Staged(setup, spec, _snapshot(setup, setup.plan.protected))

    async def run(self, staged: Staged, stdout: Sink, stderr: Sink, milliseconds: int) -> Outcome:
        try:
            process = await self._stage.launcher.start(staged.spec)
        except BaseException:
            with trio.CancelScope(shield=True), suppress(OSError):
                await trio.to_thread.run_sync(remove_tree, staged.spec.scratch)
            raise
        try:
            return await process.follow(stdout, stderr, milliseconds / 1000)
        finally:
            await process.close()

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
        return [f"warning: {printable(change)}" for change in changes]


def _snapshot(setup: Setup, protected: tuple[str, ...]) -> guard.Snapshot:
    if isinstance(setup.backend, Unconfined):
        return {}
    locked = {path for path, _ in setup.plan.read_only} if setup.backend.guards_workspace else set()
    return guard.take_snapshot((path for path in protected if path not in locked), setup.plan.writable)
