"""Runs one job's script in a session."""

from collections.abc import Callable
from contextlib import AsyncExitStack

import trio
from msgspec.structs import replace

from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.runner import Runner
from ctxboxd.jobs.sessions.session import Key, Session
from ctxboxd.jobs.sessions.sessions import Sessions
from ctxboxd.runs.capture import Capture
from ctxboxd.supervisor.client import TIMED_OUT, Answerer, Outcome
from ctxboxd.supervisor.messages import KILLED, Begin, Interrupt
from ctxboxd.support.text import printable

_INTERRUPT_SECONDS = 2
_MOST_CARRIED, _LONGEST_CARRIED = 100, 500


class SessionCall(Runner):
    def __init__(self, shared: JobResources, sessions: Sessions) -> None:
        super().__init__(shared)
        self._sessions = sessions
        self._session: Session | None = None
        self._exit_code: int | None = None
        # Cancelled when the script must be interrupted: its time is up, or its call was cancelled.
        self._patience = trio.CancelScope()

    async def wait_for_turn(self, request: Request, clean_up: AsyncExitStack) -> bool:
        turn = self._sessions.turn(key := Key.of(request))
        must_wait = turn.locked()
        await clean_up.enter_async_context(turn)
        if session := self._sessions.get(key):
            session.stay()
        self._session = session
        clean_up.callback(self._let_rest, key, request.scope.settings.limits.session_idle / 1000)
        return must_wait

    def _let_rest(self, key: Key, seconds: float) -> None:
        if session := self._sessions.get(key):
            session.rest(seconds)

    def readings(self, request: Request) -> list[tuple[str, str | None]]:
        [(code, directory)] = super().readings(request)
        if (session := self._session) is None or not session.runs:
            return [(code, directory)]
        directory = directory if request.cwd else session.interpreter.directory
        # An earlier call may not have reached a statement, so the script must pass without them too.
        known = "".join(f"{statement}\n" for statement in session.carried.values())
        return [(text, directory) for text in dict.fromkeys((code, known + code))]

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        request, language = setup.request, setup.request.language
        if self._session and (objection := self._session.objection(setup)):
            trio.from_thread.run(self._session.end, objection)
            self._session = None
            check_script()
        code = request.code.removeprefix("\ufeff")
        code = self._shared.checker.run_from_thread(code, language.session_code, code)
        if self._session is None:
            self._session, reason = trio.from_thread.run(self._sessions.start, setup)
            if reason:
                self._note(f"had ended, as {reason}. Its state is gone, and this call began a new one")
        session = self._session
        self.sandbox, own = session.sandbox, session.setup
        script = replace(setup.script_in(self.sandbox.scratch), code=code)
        session.interpreter.write_call(script, language.suffix, moves=bool(request.cwd))
        short = {
            key: text for key, text in language.carried(request.code).items() if len(text) <= _LONGEST_CARRIED
        }
        session.carried = dict([*(session.carried | short).items()][-_MOST_CARRIED:])
        unseen = [
            path for path in set(setup.plan.shared_tmp) - set(own.plan.shared_tmp) if path in request.code
        ]
        if unseen and own.backend.has_namespaces:
            self._note(f"has its own /tmp, and sees only what its first call named there, not {min(unseen)}")
        directory = setup.cwd if request.cwd else session.interpreter.directory or setup.cwd
        return replace(own, request=request, cwd=directory, secrets=tuple({*own.secrets, *setup.secrets}))

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        assert self._session
        session, done = self._session, trio.Event()
        session.runs.append(capture.kept.record.number)
        self._patience.relative_deadline = capture.kept.record.timeout / 1000
        outcome = None

        async def see_through() -> None:
            nonlocal outcome
            with trio.CancelScope(shield=True):
                outcome = await self._follow(session, capture, begin, answerer)
            done.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(see_through)
            try:
                await done.wait()
            finally:
                self._patience.cancel()
        return outcome

    async def _follow(
        self, session: Session, capture: Capture, begin: Begin, answerer: Answerer
    ) -> Outcome | None:
        process, sandbox, report = session.process, self.sandbox, None
        async with session.in_call, trio.open_nursery() as companions:
            if sandbox.gateway:
                sandbox.gateway.traffic.clear()
            if sandbox.member:
                sandbox.member.unanswered.clear()
            if sandbox.masks.hidden:
                companions.start_soon(sandbox.masks.stop_when_off, process)
            if not session.reason:
                report = await process.follow_call(
                    capture.stdout, capture.stderr, begin, answerer, self._call
                )
            companions.cancel_scope.cancel()
        self.ending, self.was_stopped = report or process.report, bool(session.reason) and not report
        was_interrupted = self._patience.cancelled_caught
        if report and not report.exceeded and self._exit_code is not None:
            session.last_report = report
            if was_interrupted:
                self._note("was interrupted, and keeps its state")
            return TIMED_OUT if was_interrupted else Outcome(self._exit_code)
        outcome = Outcome(KILLED, exceeded=report.exceeded) if report else process.outcome
        await session.end(_reason(outcome, was_interrupted, bool(sandbox.masks.uncovered)))
        self._note(f"has ended, as {session.reason}. Its state is gone")
        return None if self.was_stopped else TIMED_OUT if was_interrupted else outcome

    async def _call(self) -> bool:
        assert self._session
        interpreter = self._session.interpreter
        await interpreter.begin()
        with self._patience:
            self._exit_code = await interpreter.exit_code()
            return True
        await self._session.process.supervisor.request(
            Interrupt(self._session.setup.request.language.session_forks)
        )
        with trio.move_on_after(_INTERRUPT_SECONDS):
            self._exit_code = await interpreter.exit_code()
        return self._exit_code is not None

    def keep_tool_state(self) -> list[str]:
        return []  # The session does that when it ends.

    def _note(self, news: str) -> None:
        assert self._session
        self.notes.append(printable(f"note: session {self._session.key.name} {news}"))


def _reason(outcome: Outcome, was_interrupted: bool, was_uncovered: bool) -> str:
    if was_uncovered:
        return "a hidden file was replaced"
    if outcome.exceeded:
        return f"it went past limits.{outcome.exceeded}"
    if was_interrupted:
        return "its script didn't stop when it was interrupted"
    return "its process was killed" if outcome.is_lost else f"its interpreter exited with {outcome.exit_code}"
