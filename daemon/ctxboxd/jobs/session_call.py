"""Runs one job's script in a session."""

from collections.abc import Callable
from contextlib import AsyncExitStack

import trio
from msgspec.structs import replace

from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner
from ctxboxd.jobs.session import Session, SessionKey, Sessions
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.notes import Note
from ctxboxd.supervisor.client import TIMED_OUT, Answerer, Outcome
from ctxboxd.supervisor.messages import KILLED, Begin, Interrupt
from ctxboxd.support.text import printable

_INTERRUPT_SECONDS = 2
_MAX_CARRIED_STATEMENTS = 100
_MAX_STATEMENT_CHARS = 500


class SessionCall(Runner):
    """A Runner that uses a session's sandbox, and starts the session if there is none."""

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
            self._session.cancel_idle_timer()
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
        session = self._session or self._start_session(setup)
        self.sandbox = session.sandbox

        script = replace(setup.script_in(self.sandbox.scratch), code=code)
        session.interpreter.write_call(script, language.suffix, changes_directory=bool(request.cwd))
        _carry_statements(session, request)
        self._note_unseen_tmp(session, setup)
        directory = setup.cwd if request.cwd else session.interpreter.directory or setup.cwd
        secrets = tuple({*session.setup.secrets, *setup.secrets})
        return replace(session.setup, request=request, cwd=directory, secrets=secrets)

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

    def keep_tool_state(self) -> list[str]:
        return []  # The session does that when it ends.

    def _start_idle_timer(self, key: SessionKey, seconds: float) -> None:
        if session := self._sessions.get(key):
            session.start_idle_timer(seconds)

    def _start_session(self, setup: Setup) -> Session:
        self._session, reason = trio.from_thread.run(self._sessions.start, setup)
        if reason:
            self._note(f"had ended, as {reason}. Its state is gone, and this call began a new one")
        return self._session

    def _note_unseen_tmp(self, session: Session, setup: Setup) -> None:
        missing = set(setup.plan.shared_tmp) - set(session.setup.plan.shared_tmp)
        unseen = [path for path in missing if path in setup.request.code]
        if unseen and session.setup.backend.has_namespaces:
            self._note(f"has its own /tmp, and sees only what its first call named there, not {min(unseen)}")

    async def _follow(self, session: Session, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        process, sandbox = session.process, self.sandbox
        paused = None
        async with session.in_call, trio.open_nursery() as nursery:
            if sandbox.gateway:
                sandbox.gateway.traffic.clear()
            if sandbox.loopback:
                sandbox.loopback.unanswered.clear()
            sandbox.masks.watch(nursery, process)
            if not session.end_reason:
                paused = await process.follow_call(capture.stdout, capture.stderr, begin, answerer, self._call)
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

    async def _call(self) -> bool:
        """Has the interpreter run the script. Returns whether it is then ready for another."""
        assert self._session
        session = self._session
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


def _carry_statements(session: Session, request: Request) -> None:
    found = request.language.carried(request.code)
    short = {key: text for key, text in found.items() if len(text) <= _MAX_STATEMENT_CHARS}
    session.carried = dict(list((session.carried | short).items())[-_MAX_CARRIED_STATEMENTS:])


def _end_reason(outcome: Outcome, was_interrupted: bool, was_uncovered: bool) -> str:
    if was_uncovered:
        return "a hidden file was replaced"
    if outcome.exceeded:
        return f"it went past limits.{outcome.exceeded}"
    if was_interrupted:
        return "its script didn't stop when it was interrupted"
    return "its process was killed" if outcome.is_lost else f"its interpreter exited with {outcome.exit_code}"
