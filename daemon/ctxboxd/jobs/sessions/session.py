"""One session, from its interpreter's start to its end. Between calls all its processes are stopped."""

import math
import os
import socket
import time
from contextlib import AsyncExitStack, closing, suppress
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Sandbox
from ctxboxd.jobs.sessions.interpreter import Interpreter
from ctxboxd.supervisor.client import SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, ExitReport
from ctxboxd.support.files import inode_of

ON_REQUEST = "it was ended on request"
_MOST_HELD = 64


class Key(NamedTuple):
    """Each checkout and language has its own session of a name."""

    root: str
    language: str
    name: str

    @staticmethod
    def of(request: Request) -> "Key":
        return Key(request.scope.workspace.root, request.language.name, request.session or "")


def _conditions(setup: Setup) -> dict[str, object]:
    """What a running sandbox can't be told, each under the words for its having changed."""
    plan, scope = setup.plan, setup.request.scope
    limits, sandbox = scope.settings.limits, scope.settings.sandbox
    # Other jobs add to tools' state, and each script names its own entries of /tmp. Neither is a protection.
    lasting = replace(plan, state=None, shared_tmp=(), swapped=(), read_only=(), hidden=())
    return {
        "the rules changed": scope.config.policy.deciding_rules,
        "the grants changed": (scope.config.grants, setup.hosts),
        "the sandbox's settings changed": (
            setup.backend.name,
            replace(sandbox, publish_ports=()),
            (limits.job_memory_bytes, limits.job_processes),
        ),
        "the sandbox's plan changed, as a protected or hidden file was added or replaced": (
            plan.read_only,
            plan.hidden,
        ),
        "the sandbox's plan changed": (lasting, bool(plan.state), [*map(inode_of, plan.writable)]),
    }


class Session:
    """`live` owns its sandbox. The other methods are for its calls, and for whoever lists or ends it."""

    sandbox: Sandbox
    process: SandboxProcess
    interpreter: Interpreter

    def __init__(self, setup: Setup, shared: JobResources) -> None:
        self.key, self.setup, self._shared = Key.of(setup.request), setup, shared
        self._conditions: dict[str, object] = {}
        # Why it is ending. It is empty while the session lives.
        self.reason = ""
        self._ending, self.ended = trio.CancelScope(), trio.Event()
        # Held while a script runs, so that the sandbox isn't taken down under it.
        self.in_call = trio.Lock()
        self.runs: list[int] = []
        self.last_report = ExitReport(0)
        self.last_used = time.monotonic()
        self.carried: dict[str, str] = {}

    async def live(self, task_status: trio.TaskStatus[None]) -> None:
        async with AsyncExitStack() as clean_up:
            await trio.to_thread.run_sync(self._build, clean_up, limiter=self._shared.threads)
            clean_up.push_async_callback(self._keep_tool_state)
            gate, far_gate = socket.socketpair()
            with far_gate:
                self.interpreter = clean_up.enter_context(closing(Interpreter(gate)))
                self.process = await self.sandbox.start(f"session {self.key.name}", {GATE_FD: far_gate})
            async with trio.open_nursery() as companions:
                await self.sandbox.serve(companions)
                task_status.started()
                try:
                    with self._ending:
                        await trio.sleep_forever()
                    self.reason = self.reason or "it was idle for limits.sessionIdle"
                finally:
                    self.process.stop()
                    with trio.CancelScope(shield=True):
                        await self.in_call.acquire()
                    self.in_call.release()
                companions.cancel_scope.cancel()

    def _build(self, clean_up: AsyncExitStack) -> None:
        # While a locked file is held open, no new one can get its inode and pass for it.
        for path, _ in self.setup.plan.read_only[:_MOST_HELD]:
            with suppress(OSError):
                clean_up.callback(os.close, os.open(path, getattr(os, "O_PATH", os.O_NONBLOCK)))
        self._conditions = _conditions(self.setup)
        self.sandbox = Sandbox(self.setup, self._shared, clean_up)

    async def _keep_tool_state(self) -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self.sandbox.keep_tool_state)

    def objection(self, setup: Setup) -> str:
        """Why a call with this setup can't run here, or "". Call this from a thread."""
        if self.reason or self.process.has_ended():
            return self.reason or "its process was killed"
        if not os.path.isdir(self.sandbox.scratch.inputs):
            return "its scratch folder was deleted"
        now = _conditions(setup)
        return next((change for change in now if now[change] != self._conditions[change]), "")

    def stay(self) -> None:
        self._ending.deadline = math.inf

    def rest(self, seconds: float) -> None:
        self.last_used = time.monotonic()
        self._ending.deadline = trio.current_time() + seconds

    async def end(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._ending.cancel()
        await self.ended.wait()
