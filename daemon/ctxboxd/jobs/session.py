"""Sessions: interpreters that keep their state from one call to the next. Between calls their processes are stopped.

`Sessions` holds those of all projects, a `Session` owns one sandbox, and its `Interpreter` hands over each call.
A job runs its script in one through a `SessionCall`.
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
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import trio
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.fixed_settings import FixedSettings
from ctxboxd.jobs.outbox import empty_outbox
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner, Sandbox, write_files
from ctxboxd.languages.language import Script
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Note
from ctxboxd.supervisor.client import TIMED_OUT, Answerer, Outcome, SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, KILLED, Begin, ExitReport, Interrupt
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import read_small, write_atomically
from ctxboxd.support.text import printable

log = logging.getLogger(__name__)

ON_REQUEST = "it was ended on request"
_DAEMON_STOPPED = "the daemon stopped"
_MAX_END_REASONS_KEPT = 200
_ANSWER = re.compile(rb"(\d{1,3}) (/[^\0]*)?\n?\0")
_MAX_ANSWER_BYTES = 1 << 14
_INTERRUPT_SECONDS = 2
_MAX_CARRIED_STATEMENTS, _MAX_STATEMENT_CHARS = 100, 500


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
    Before that it may leave notes and pictures in the script's `outbox`.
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


class Session:
    """One session. `run` owns its sandbox, and the other methods are for its calls and for whoever ends it."""

    sandbox: Sandbox
    process: SandboxProcess
    interpreter: Interpreter

    def __init__(self, setup: Setup, resources: JobResources) -> None:
        self.key = SessionKey.of(setup.request)
        self.setup = setup
        self.data = setup.request.scope.data
        self._resources = resources
        # Why it is ending. It is empty while the session lives.
        self.end_reason = ""
        # Between calls, its deadline is the time at which the session has been idle too long.
        self.lifetime = trio.CancelScope()
        self.ended = trio.Event()
        # This is held while a script runs, so that the sandbox isn't taken down under it.
        self.in_call = trio.Lock()
        self.runs: list[int] = []
        self.last_report = ExitReport(0)
        self.last_used = time.monotonic()
        # Statements of earlier calls, such as imports, that the rules need in order to read a later one.
        self.carried: dict[str, str] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Starts the sandbox, and keeps it until the session is ended or has been idle too long."""
        async with AsyncExitStack() as clean_up:
            await trio.to_thread.run_sync(self._build, clean_up, limiter=self._resources.threads)
            gate, far_gate = socket.socketpair()
            with far_gate:
                self.interpreter = clean_up.enter_context(closing(Interpreter(gate)))
                self.process = await self.sandbox.start(f"session {self.key.name}", {GATE_FD: far_gate})
            async with trio.open_nursery() as nursery:
                await self.sandbox.serve(nursery)
                task_status.started()
                try:
                    with self.lifetime:
                        await trio.sleep_forever()
                    self.end_reason = self.end_reason or "it was idle for limits.sessionIdle"
                finally:
                    self.process.stop()
                    with trio.CancelScope(shield=True):
                        await self.in_call.acquire()
                    self.in_call.release()
                nursery.cancel_scope.cancel()

    def _build(self, clean_up: AsyncExitStack) -> None:
        self._fixed = FixedSettings(self.setup, clean_up)
        self.sandbox = Sandbox(self.setup, self._resources, clean_up)

    def reason_to_end(self, setup: Setup) -> str:
        """Returns why a call with this setup can't run here, or "". Call this from a thread."""
        if self.end_reason or self.process.has_ended():
            return self.end_reason or "its process was killed"
        if not os.path.isdir(self.sandbox.scratch.inputs):
            return "its scratch folder was deleted"
        return self._fixed.change(setup)

    async def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self.lifetime.cancel()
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

        notes = await self.end(scope.data, is_meant, ON_REQUEST)
        if not notes and name.startswith("session:"):
            raise Refusal(f"There is no open {name[:200]} here. `ctxbox jobs` lists the sessions.")
        return notes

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
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(
                        self._swap_stored_reason, session, session.end_reason or _DAEMON_STOPPED
                    )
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


class SessionCall(Runner):
    """A Runner that uses a session's sandbox, and starts the session if there is none."""

    # `prepare` sets these.
    _outbox: str
    _scope: Scope

    def __init__(self, resources: JobResources, sessions: Sessions) -> None:
        super().__init__(resources)
        self._sessions = sessions
        self._session: Session | None = None
        self._exit_code: int | None = None
        # This is cancelled when the script must be interrupted: its time is up, or its call was cancelled.
        self._timeout = trio.CancelScope()

    async def wait_for_turn(self, request: Request, clean_up: AsyncExitStack) -> bool:
        key = SessionKey.of(request)
        turn = self._sessions.turn(key)
        must_wait = turn.locked()
        await clean_up.enter_async_context(turn)
        self._session = self._sessions.get(key)
        if self._session:
            self._session.lifetime.deadline = math.inf
        clean_up.callback(self._start_idle_timer, key, request.scope.settings.limits.session_idle / 1000)
        return must_wait

    def scripts_to_check(self, request: Request) -> list[tuple[str, str | None]]:
        [(code, directory)] = super().scripts_to_check(request)
        if (session := self._session) is None or not session.runs:
            return [(code, directory)]
        if not request.cwd:
            directory = session.interpreter.directory
        # An earlier call may not have reached a carried statement, so the script must pass without them too.
        carried = "".join(f"{statement}\n" for statement in session.carried.values())
        return [(text, directory) for text in dict.fromkeys((code, carried + code))]

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        request, language = setup.request, setup.request.language
        if self._session and (reason := self._session.reason_to_end(setup)):
            trio.from_thread.run(self._session.end, reason)
            self._session = None
            # The script was checked in the old session's directory, and will start in another.
            check_script()
        code = request.code.removeprefix("\ufeff")
        code = self._resources.checker.run_from_thread(code, language.session_code, code)
        if self._session is None:
            self._session, earlier_end = trio.from_thread.run(self._sessions.start, setup)
            if earlier_end:
                self._note(f"had ended, as {earlier_end}. Its state is gone, and this call began a new one")
        session = self._session
        self.sandbox = session.sandbox

        script = replace(setup.script_in(self.sandbox.scratch), code=code)
        self._outbox, self._scope = script.outbox, request.scope
        session.interpreter.write_call(script, language.suffix, changes_directory=bool(request.cwd))
        short = {
            key: text
            for key, text in language.statements_to_remember(request.code).items()
            if len(text) <= _MAX_STATEMENT_CHARS
        }
        session.carried = dict(list((session.carried | short).items())[-_MAX_CARRIED_STATEMENTS:])
        missing = set(setup.plan.shared_tmp) - set(session.setup.plan.shared_tmp)
        if session.setup.backend.has_namespaces and (unseen := [path for path in missing if path in request.code]):
            self._note(f"sees only those folders of the host's /tmp that its first call named, not {min(unseen)}")
        directory = setup.cwd if request.cwd else session.interpreter.directory or setup.cwd
        secrets = tuple({*session.setup.secrets, *setup.secrets})
        return replace(
            session.setup, request=request, cwd=directory, secrets=secrets, outside_obstacle=setup.outside_obstacle
        )

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        """Runs the call. If this is cancelled, it interrupts the script and still waits for the session to pause."""
        assert self._session
        session = self._session
        session.runs.append(capture.run.record.number)
        self._timeout.relative_deadline = capture.run.record.timeout / 1000
        outcome = None
        done = trio.Event()

        async def follow_shielded() -> None:
            nonlocal outcome
            with trio.CancelScope(shield=True):
                outcome = await self._follow(session, capture, begin, answerer)
            done.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow_shielded)
            try:
                await done.wait()
            finally:
                self._timeout.cancel()
        return outcome

    @property
    def time_limit(self) -> trio.CancelScope:
        return self._timeout

    def _start_idle_timer(self, key: SessionKey, seconds: float) -> None:
        if session := self._sessions.get(key):
            session.last_used = time.monotonic()
            session.lifetime.deadline = trio.current_time() + seconds

    async def _follow(self, session: Session, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        process, sandbox = session.process, self.sandbox
        paused = None
        async with session.in_call, trio.open_nursery() as nursery:
            sandbox.forget_traffic()
            sandbox.masks.watch(nursery, process)
            if not session.end_reason:
                call = partial(self._call, session)
                paused = await process.follow_call(capture.stdout, capture.stderr, begin, answerer, call)
            if paused:
                await trio.to_thread.run_sync(self._empty_outbox, capture)
            nursery.cancel_scope.cancel()
        self.report = paused or process.report
        self.was_stopped = bool(session.end_reason) and not paused
        was_interrupted = self._timeout.cancelled_caught

        if paused and not paused.exceeded and self._exit_code is not None:
            session.last_report = paused
            if was_interrupted:
                self._note("was interrupted, and keeps its state")
                return TIMED_OUT
            return Outcome(self._exit_code)

        outcome = Outcome(KILLED, exceeded=paused.exceeded) if paused else process.outcome
        await session.end(_end_reason(outcome, was_interrupted, bool(sandbox.masks.uncovered)))
        self._note(f"has ended, as {session.end_reason}. Its state is gone")
        if self.was_stopped:
            return None
        return TIMED_OUT if was_interrupted else outcome

    def _empty_outbox(self, capture: Capture) -> None:
        # Like the output, these are withheld once a hidden file has been uncovered.
        if not self.sandbox.masks.is_any_off():
            notes, self.pictures = empty_outbox(self._outbox, capture.run.folder, self._scope)
            self.notes += notes

    async def _call(self, session: Session) -> bool:
        """Has the interpreter run the script. Returns whether it is then ready for another."""
        await session.interpreter.begin()
        with self._timeout:
            self._exit_code = await session.interpreter.exit_code()
            return True
        await session.process.supervisor.request(Interrupt(session.setup.request.language.session_forks))
        with trio.move_on_after(_INTERRUPT_SECONDS):
            self._exit_code = await session.interpreter.exit_code()
        return self._exit_code is not None

    def _note(self, text: str) -> None:
        assert self._session
        self.notes.append(Note("note", printable(f"session {self._session.key.name} {text}"), is_aside=True))


def _end_reason(outcome: Outcome, was_interrupted: bool, was_uncovered: bool) -> str:
    if was_uncovered:
        return "a hidden file was replaced"
    if outcome.exceeded:
        return f"it went past limits.{outcome.exceeded}"
    if was_interrupted:
        return "its script didn't stop when it was interrupted"
    return "its process was killed" if outcome.is_lost else f"its interpreter exited with {outcome.exit_code}"
