"""Sessions: interpreters that keep their state from one call to the next. Between calls their processes are stopped.

`Sessions` holds those of all projects, a `Session` owns one sandbox, and its `Interpreter` hands over each call.
"""

import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import trio
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Sandbox, hold_open, write_files
from ctxboxd.languages.language import Script
from ctxboxd.runs.notes import Note
from ctxboxd.supervisor.client import SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, ExitReport
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import inode_of, read_small, write_atomically
from ctxboxd.support.text import printable

log = logging.getLogger(__name__)

_ON_REQUEST = "it was ended on request"
_DAEMON_STOPPED = "the daemon stopped"
_MAX_END_REASONS_KEPT = 200
_ANSWER = re.compile(rb"(\d{1,3}) (/[^\0]*)?\n?\0")
_MAX_ANSWER_BYTES = 1 << 14


class SessionKey(NamedTuple):
    """Each checkout and language has its own session of a name."""

    root: str
    language: str
    name: str

    @staticmethod
    def of(request: Request) -> "SessionKey":
        return SessionKey(request.scope.workspace.root, request.language.name, request.session or "")


class Interpreter:
    """Hands calls to a session's interpreter.

    A call is a file `N.SUFFIX` among the sandbox's inputs, with `N.stdin` and `N.cwd` beside it if it has those. The
    interpreter reads N from its gate, and answers with the exit code, a space, its directory, a newline and a NUL.
    """

    def __init__(self, gate: socket.socket) -> None:
        self._gate = trio.SocketStream(trio.socket.from_stdlib_socket(gate))
        self._calls = 0
        self._received = b""
        # Its working directory after the last call. This is None once that folder has been removed.
        self.directory: str | None = None

    def write_call(self, script: Script, suffix: str, changes_directory: bool) -> None:
        """Writes the files of the next call. Call this from a thread."""
        with suppress(FileNotFoundError):  # Earlier scripts stay, since tracebacks quote them.
            os.unlink(f"{script.inputs}/{self._calls}.stdin")
        self._calls += 1
        stem = f"{script.inputs}/{self._calls}"
        files = {stem + suffix: script.code}
        if script.stdin is not None:
            files[f"{stem}.stdin"] = script.stdin
        if changes_directory:
            files[f"{stem}.cwd"] = script.cwd
        write_files(files)

    async def begin(self) -> None:
        self._received = b""
        with suppress(trio.BrokenResourceError):
            await self._gate.send_all(b"%d\n" % self._calls)

    async def exit_code(self) -> int:
        """Waits for the call to end. If the interpreter has gone or a script has closed the gate, it never returns."""
        with suppress(trio.BrokenResourceError):
            while more := await self._gate.receive_some(_MAX_ANSWER_BYTES):
                self._received = self._received[-_MAX_ANSWER_BYTES:] + more
                if answer := _ANSWER.search(self._received):
                    self.directory = os.fsdecode(answer[2]).removesuffix("\n") if answer[2] else None
                    return int(answer[1])
        await trio.sleep_forever()

    def close(self) -> None:
        self._gate.socket.close()


def _fixed_settings(setup: Setup) -> dict[str, object]:
    """Returns the settings that are fixed when a sandbox starts, keyed by the message to show if one changes."""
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
    """One session. `run` owns its sandbox, and the other methods are for its calls and for whoever ends it."""

    sandbox: Sandbox
    process: SandboxProcess
    interpreter: Interpreter

    def __init__(self, setup: Setup, resources: JobResources) -> None:
        self.key = SessionKey.of(setup.request)
        self.setup = setup
        # The folder of its project.
        self.data = setup.request.scope.data
        self._resources = resources
        self._settings_at_start: dict[str, object] = {}
        # Why it is ending. It is empty while the session lives.
        self.end_reason = ""
        self._lifetime = trio.CancelScope()
        self.ended = trio.Event()
        # This is held while a script runs, so that the sandbox isn't taken down under it.
        self.in_call = trio.Lock()
        # The numbers of its runs.
        self.runs: list[int] = []
        self.last_report = ExitReport(0)
        self.last_used = time.monotonic()
        # Statements of earlier calls, such as imports, that the rules need in order to read a later one.
        self.carried: dict[str, str] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Starts the sandbox, and keeps it until the session is ended or has been idle too long."""
        async with AsyncExitStack() as clean_up:
            await trio.to_thread.run_sync(self._build, clean_up, limiter=self._resources.threads)
            clean_up.push_async_callback(self._keep_tool_state)
            gate, far_gate = socket.socketpair()
            with far_gate:
                self.interpreter = clean_up.enter_context(closing(Interpreter(gate)))
                self.process = await self.sandbox.start(f"session {self.key.name}", {GATE_FD: far_gate})
            async with trio.open_nursery() as nursery:
                await self.sandbox.serve(nursery)
                task_status.started()
                try:
                    with self._lifetime:
                        await trio.sleep_forever()
                    self.end_reason = self.end_reason or "it was idle for limits.sessionIdle"
                finally:
                    self.process.stop()
                    with trio.CancelScope(shield=True):
                        await self.in_call.acquire()
                    self.in_call.release()
                nursery.cancel_scope.cancel()

    def _build(self, clean_up: AsyncExitStack) -> None:
        # A locked file that is replaced must get a new inode number, or `reason_to_end` wouldn't notice.
        for descriptor in hold_open([path for path, _ in self.setup.plan.read_only]):
            clean_up.callback(os.close, descriptor)
        self._settings_at_start = _fixed_settings(self.setup)
        self.sandbox = Sandbox(self.setup, self._resources, clean_up)

    async def _keep_tool_state(self) -> None:
        with trio.CancelScope(shield=True), logging_failure("keeping what a session wrote to HOME"):
            await trio.to_thread.run_sync(self.sandbox.keep_tool_state)

    def reason_to_end(self, setup: Setup) -> str:
        """Returns why a call with this setup can't run here, or "". Call this from a thread."""
        if self.end_reason or self.process.has_ended():
            return self.end_reason or "its process was killed"
        if not os.path.isdir(self.sandbox.scratch.inputs):
            return "its scratch folder was deleted"
        now = _fixed_settings(setup)
        return next((change for change in now if now[change] != self._settings_at_start[change]), "")

    def cancel_idle_timer(self) -> None:
        self._lifetime.deadline = math.inf

    def start_idle_timer(self, seconds: float) -> None:
        self.last_used = time.monotonic()
        self._lifetime.deadline = trio.current_time() + seconds

    async def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self._lifetime.cancel()
        await self.ended.wait()


class Sessions:
    """The sessions of all projects. It limits their number, and remembers why each one ended."""

    def __init__(self, resources: JobResources) -> None:
        self._resources = resources
        self._open: dict[SessionKey, Session] = {}
        self._starting: set[SessionKey] = set()
        self._turns: WeakValueDictionary[SessionKey, trio.StrictFIFOLock] = WeakValueDictionary()
        self._file_lock = threading.Lock()
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    def turn(self, key: SessionKey) -> trio.StrictFIFOLock:
        """Returns the lock that a call holds from before the rules check it until its run is stored."""
        return self._turns.setdefault(key, trio.StrictFIFOLock())

    def get(self, key: SessionKey) -> Session | None:
        return self._open.get(key)

    def of_project(self, data: str) -> list[Session]:
        """Returns the live sessions of the project whose folder is `data`."""
        own = (session for session in self._open.values() if session.data == data)
        return [session for session in own if not session.end_reason and not session.process.has_ended()]

    async def start(self, setup: Setup) -> tuple[Session, str | None]:
        """Returns a new session, and why the last one of its name ended, if there was one."""
        assert self._nursery is not None
        session = Session(setup, self._resources)
        self._starting.add(session.key)
        try:
            await self._make_room(setup.request.scope)
            await self._nursery.start(self._run_session, session)
            self._open[session.key] = session
        finally:
            self._starting.discard(session.key)
        # This reason is written now, so that it is there if the daemon is killed.
        with trio.CancelScope(shield=True):
            earlier = await trio.to_thread.run_sync(self._swap_stored_reason, session, _DAEMON_STOPPED)
        return session, earlier

    async def end(self, data: str, is_meant: Callable[[Session], object], reason: str) -> list[Note]:
        """Ends the project's sessions that `is_meant` picks. Returns a line for each."""
        notes = []
        for session in list(filter(is_meant, self.of_project(data))):
            await session.end(reason)
            text = f"ended the {session.key.language} session {session.key.name}; its state is gone"
            notes.append(Note("plain", printable(text)))
        return notes

    async def end_by_name(self, scope: Scope, name: str) -> list[Note]:
        """Ends this checkout's sessions of a name, which is `session:NAME`, or NAME if that can't be a run's id."""

        def is_meant(session: Session) -> bool:
            key = session.key
            is_bare_name = name == key.name and not name.removeprefix("run:").isdecimal()
            return key.root == scope.workspace.root and (is_bare_name or name == f"session:{key.name}")

        notes = await self.end(scope.data, is_meant, _ON_REQUEST)
        if not notes and name.startswith("session:"):
            raise Refusal(f"There is no open {name[:200]} here. `ctxbox jobs` lists the sessions.")
        return notes

    async def end_by_run(self, data: str, number: int) -> list[Note]:
        """Ends the session in which that run was a call, if there is one."""
        return await self.end(data, lambda session: number in session.runs, _ON_REQUEST)

    async def _make_room(self, scope: Scope) -> None:
        limit = scope.settings.limits.sessions
        while len(self._open.keys() | self._starting) > limit:
            idle = [session for session in self._open.values() if not self.turn(session.key).locked()]
            if not idle:
                raise Refusal(
                    f"{limit} sessions are running scripts, the most that limits.sessions allows. Try again shortly."
                )
            # A project gives up a session of its own before it takes another's.
            oldest = min(idle, key=lambda session: (session.data != scope.data, session.last_used))
            await oldest.end(f"it had been idle longest when a new one went past limits.sessions ({limit})")

    async def _run_session(self, session: Session, task_status: trio.TaskStatus[None]) -> None:
        try:
            await session.run(task_status)
        except Exception:
            if self._open.get(session.key) is not session:
                raise  # Its caller is still waiting, and is told.
            log.exception("a session failed")
        finally:
            if self._open.get(session.key) is session:
                reason = session.end_reason or _DAEMON_STOPPED
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._swap_stored_reason, session, reason)
                del self._open[session.key]
            session.ended.set()

    def _swap_stored_reason(self, session: Session, reason: str) -> str | None:
        """Stores why a session ended, and returns the reason that was stored before. Call this from a thread."""
        path = f"{session.data}/sessions.json"
        name = "\0".join(map(ascii, session.key))
        reasons: dict[str, str] = {}
        with self._file_lock:
            with logging_failure("reading sessions.json", expected=(msgspec.MsgspecError, UnicodeDecodeError)):
                reasons = msgspec.json.decode(read_small(path) or b"{}", type=dict[str, str])
            earlier = reasons.pop(name, None)
            if os.path.isdir(session.data):
                newest = [*reasons.items(), (name, reason)][-_MAX_END_REASONS_KEPT:]
                with logging_failure("writing sessions.json"):
                    write_atomically(path, msgspec.json.encode(dict(newest)))
        return earlier
