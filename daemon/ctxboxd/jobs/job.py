"""One script's run, from the request to the clean-up."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

import trio
from msgspec.structs import replace

from ctxboxd.config.schema import Limits
from ctxboxd.history.recorder import WhichAreIgnored
from ctxboxd.history.store import FOLDER
from ctxboxd.history.tracker import ChangeSummary, Tracker
from ctxboxd.jobs.hints import folders_that_look_empty, hints
from ctxboxd.jobs.leftovers import left_running
from ctxboxd.jobs.network_hints import refused_hosts, tried_ports
from ctxboxd.jobs.port_hints import about_servers, out_of_reach
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.runner import Runner
from ctxboxd.network.network_access import Traffic
from ctxboxd.protected.checked_changes import JudgeChange
from ctxboxd.protected.guard import Guard, Verdict
from ctxboxd.protected.protected_writes import HeldBackChanges
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Record, StoredRun, script_key, title_of
from ctxboxd.supervisor.client import Outcome
from ctxboxd.supervisor.messages import KILLED, MEMORY_LIMIT, Begin
from ctxboxd.support.errors import Refusal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import clean, printable


class Job:
    """One run of a script. It owns all that the run acquires, and gives it back however the run ends."""

    def __init__(self, request: Request, shared: JobResources, runner: Runner | None = None) -> None:
        self.request, self.runner = request, runner or Runner(shared)
        self._shared = shared
        # Everything acquired goes on this stack, and is released in reverse order.
        self._clean_up = AsyncExitStack()
        self._outcome: Outcome | None = None
        self._guard: Guard | None = None
        self._stopping, self._ended = trio.CancelScope(), trio.Event()
        # Its run, once that has a number.
        self.kept: StoredRun | None = None
        # This is called with the ended run, in the thread that stores it.
        self.on_stored: Callable[[StoredRun], None] = lambda _: None

    async def run(self, on_start: Callable[[StoredRun], None] = lambda _: None) -> StoredRun:
        threads = self._shared.threads
        async with self._clean_up as clean_up:
            clean_up.callback(self._ended.set)
            await self._wait_for_a_place()
            setup, tracker, capture = await trio.to_thread.run_sync(self._prepare, limiter=threads)
            clean_up.push_async_exit(partial(self._finish, setup, tracker, capture, time.monotonic()))
            self.kept = capture.kept
            on_start(self.kept)
            with self._stopping:
                begin = Begin(f"{self.kept.folder}/{FOLDER}", capture.limits.undo_bytes)
                self._outcome = await self.runner.run(capture, begin, partial(self._answer, tracker))
        return self.kept

    async def stop(self) -> None:
        self._stopping.cancel()
        await self._ended.wait()

    async def _wait_for_a_place(self) -> None:
        scope, shared = self.request.scope, self._shared
        has_waited = await self.runner.wait_for_turn(self.request, self._clean_up)
        place = shared.queue.place(scope.workspace.key, scope.settings.limits)
        if await self._clean_up.enter_async_context(place) or has_waited:
            # The rules may have changed while the job waited.
            scope = await trio.to_thread.run_sync(shared.scopes.with_current_rules, scope)
            self.request = replace(self.request, scope=scope)

    def _prepare(self) -> tuple[Setup, Tracker, Capture]:
        try:
            self._check_script()
            setup = (preparer := self._shared.preparer).prepare(self.request)
            self._guard = preparer.guard_for(setup)
            tracker = self._shared.history.track(
                self.request.scope, setup.workspace_paths, setup.interception
            )
            setup = self.runner.prepare(setup, self._clean_up, self._check_script)
        except Refusal as refusal:
            raise self._logged(refusal) from None
        capture = self._begin_keeping(setup)
        capture.must_withhold = self.runner.sandbox.masks.is_any_off
        if self.runner.server:
            self.runner.server.name = capture.kept.record.id
        return setup, tracker, capture

    def _check_script(self) -> None:
        request, scope = self.request, self.request.scope
        if (size := len(request.code.encode())) > (most := scope.settings.limits.script_bytes):
            raise Refusal(
                f"The script is {size:,} bytes, over limits.scriptBytes ({most:,}). Put its data in a file."
            )
        check, policy, name = self._shared.checker.run_from_thread, scope.config.policy, request.language.name
        is_code = request.stdin and check(request.code, policy.runs_its_input, name, request.code)
        stdin = (request.stdin or "") if is_code else ""
        for code, directory in self.runner.readings(request):
            check(code + stdin, policy.on_script, name, code, directory, request.background, stdin).enforce()

    def _begin_keeping(self, setup: Setup) -> Capture:
        request, scope = self.request, self.request.scope
        timeout, notes = _time_limit(request)
        place: tuple[str | None, ...] = scope.workspace.root, scope.start_directory(request.cwd), request.path
        # Earlier keys had no part for these, and must still match.
        place += (request.stdin, request.session) if request.stdin or request.session else ()
        record = Record(
            number=0,
            language=request.language.name,
            title=title_of(request.label or request.code, setup.secrets),
            started=time.time(),
            background=request.background,
            timeout=timeout,
            notes=[
                *notes,
                *(f"warning: {printable(warning)}" for warning in scope.config.policy.warnings[:3]),
            ],
            script_key=script_key(request.language.name, request.code, *place),
        )
        return self._shared.runs.begin(scope.data, record, scope.settings.limits, setup.secrets)

    async def _finish(
        self, setup: Setup, tracker: Tracker, capture: Capture, started: float, *exception: object
    ) -> None:
        record, outcome = capture.kept.record, self._outcome
        record.seconds = time.monotonic() - started
        if outcome:
            record.exit_code, record.state = outcome.exit_code, "timed out" if outcome.timed_out else "exited"
        elif self._stopping.cancel_called or self.runner.was_stopped:
            record.state = "stopped"
        else:
            has_failed = isinstance(exception[1], Exception)
            record.state = "interrupted" if has_failed or self.request.background else "cancelled"
        with trio.CancelScope(shield=True):
            about_ports = await self._about_ports(capture) if outcome else None
            await trio.to_thread.run_sync(self._end_keeping, setup, tracker, capture, about_ports)

    async def _about_ports(self, capture: Capture) -> str | None:
        """Why the script couldn't reach a server of the project's, if it tried."""
        networks, member, ending = self._shared.networks, self.runner.sandbox.member, self.runner.ending
        project, succeeded = self.request.scope.workspace.key, capture.kept.record.succeeded
        code, servers = self.request.code, networks.servers(project)
        tried = tried_ports(self.runner.sandbox.setup, code, ending)
        if tried or servers:
            await trio.to_thread.run_sync(capture.write_held)
        output = _end_of_output(capture)
        if member and (cause := about_servers(member, servers, tried, output, succeeded)):
            return cause
        unshared = await networks.unshared_ports(project, member) if tried else {}
        return out_of_reach(tried, code, output, succeeded, unshared)

    def _end_keeping(self, setup: Setup, tracker: Tracker, capture: Capture, about_ports: str | None) -> None:
        outcome, scope, record = self._outcome, self.request.scope, capture.kept.record
        capture.write_held()
        sandbox, ending, found = self.runner.sandbox, self.runner.ending, ChangeSummary()
        traffic = sandbox.gateway.traffic if sandbox.gateway else Traffic()
        causes = (
            refused_hosts(setup, traffic, _end_of_output(capture), record.succeeded)
            if sandbox.gateway
            else []
        )
        notes = [
            *map(str, sandbox.notes),
            *(f"sandbox: {cause}" for cause in (*causes, about_ports) if cause),
        ]
        asides = self.runner.notes
        try:
            # A cancelled job may have changed files too.
            verdict = self._check_protected_files(setup, capture.kept.folder)
            found = tracker.finish(capture.kept.folder)
            record.changed = mask(found.text, setup.secrets)
            record.fault = "a change was held back" if verdict.has_held_back else ""
            if sandbox.masks.is_any_off():
                record.fault = "a hidden file was uncovered"
                notes.append(sandbox.masks.note)
            record.notes += [
                *([f"warning: {setup.backend.warning}"] if setup.backend.warning else []),
                *map(str, verdict.notes),
                *notes,
                *self.runner.keep_tool_state(),
            ]
            if outcome and (outcome.exceeded or outcome.is_lost):
                record.notes.append(_ending_note(outcome, scope.settings.limits))
            elif outcome and setup.backend.confines and not notes and not record.fault:
                ends = capture.stdout.ending, capture.stderr.ending
                record.notes += hints(setup, record.succeeded, *ends, ending, traffic)
            if not any("is hidden by" in note for note in record.notes):
                asides += folders_that_look_empty(setup, self.request.code)
            if ending and record.state == "exited":
                asides += left_running(self.request, ending.processes_left)
        finally:
            record.notes += asides
            self.kept = self._shared.runs.end(capture, self.request.code)._replace(
                changes=found.files, asides=asides
            )
            journal.note(
                scope.data, "ran", f"{record.language}: {record.title}", record.log_detail, record.id
            )
        self.on_stored(self.kept)

    def _answer(self, tracker: Tracker, question: object) -> object:
        """Passes a question of one of the supervisor's handlers to its subject."""
        if isinstance(question, WhichAreIgnored):
            return tracker.answer(question)
        assert isinstance(question, JudgeChange) and self._guard
        return self._guard.answer(question)

    def _check_protected_files(self, setup: Setup, run_folder: str) -> Verdict:
        if self._guard is None:
            return Verdict()
        if not setup.interception.covers_writes:
            return self._guard.put_back_changes()
        report = self.runner.ending
        return self._guard.after_interception(
            report.of_handler(HeldBackChanges).changes if report else (), run_folder
        )

    def _logged(self, refusal: Refusal) -> Refusal:
        request, scope = self.request, self.request.scope
        secrets = secret_values(scope.caller.env)
        reason = mask(printable(str(refusal)), secrets)
        title = title_of(request.label or request.code, secrets)
        journal.note(scope.data, "refused", f"{request.language.name}: {title}", reason[:500])
        return Refusal(" ".join([reason, *(f"Note, {note}." for note in scope.config.trust_notes)]))


def _end_of_output(capture: Capture) -> str:
    return clean(capture.stdout.ending + b"\n" + capture.stderr.ending)


def _time_limit(request: Request) -> tuple[int, list[str]]:
    """The limit in milliseconds, and a note if it is less than was asked."""
    settings = request.scope.settings
    usual, most, key = settings.default_timeout, settings.max_timeout, "maxTimeout"
    if request.background:
        usual = most = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    if request.timeout is not None and request.timeout > most:
        return most, [f"note: timeout clamped to {most} ms ({key})"]
    return min(request.timeout or usual, most), []


def _ending_note(outcome: Outcome, limits: Limits) -> str:
    if outcome.is_lost:
        return "stopped: the job's supervisor was killed, and the job with it; run it again"
    most = limits.job_memory_bytes if outcome.exceeded == MEMORY_LIMIT else limits.job_processes
    # In a cgroup a fork past the limit just fails, so the job may have ended by itself.
    label = "stopped" if outcome.exit_code == KILLED else "warning"
    return f"{label}: the job went past limits.{outcome.exceeded} ({most:,}); use less, or raise it"
