"""One script's run, from the request to the clean-up."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.history.recorder import WhichAreIgnored
from ctxboxd.history.report import ChangeSummary
from ctxboxd.history.store import FOLDER
from ctxboxd.history.tracker import Tracker
from ctxboxd.jobs.hints.all_hints import hints_for
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner
from ctxboxd.network.network_access import Traffic
from ctxboxd.protected.checked_changes import JudgeChange
from ctxboxd.protected.guard import Guard, Verdict
from ctxboxd.protected.protected_writes import HeldBackChanges
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Note, Record, StoredRun, script_key, title_of
from ctxboxd.supervisor.client import Outcome
from ctxboxd.supervisor.messages import Begin
from ctxboxd.support.errors import Refusal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable

_MAX_RULE_WARNINGS = 3


class _Prepared(NamedTuple):
    setup: Setup
    # None where there are no protected files to watch.
    guard: Guard | None
    tracker: Tracker
    capture: Capture

    def answer(self, question: object) -> object:
        """Passes a question of one of the supervisor's handlers to its subject."""
        if isinstance(question, WhichAreIgnored):
            return self.tracker.answer(question)
        assert isinstance(question, JudgeChange) and self.guard
        return self.guard.answer(question)


class Job:
    """One run of a script. It owns all that the run acquires, and releases it however the run ends."""

    def __init__(self, request: Request, resources: JobResources, runner: Runner | None = None) -> None:
        self.request = request
        self.runner = runner or Runner(resources)
        # Its run, once that has a number.
        self.stored: StoredRun | None = None
        # This is called with the ended run, in the thread that stores it.
        self.on_stored: Callable[[StoredRun], None] = lambda _: None
        self._resources = resources
        self._clean_up = AsyncExitStack()
        self._outcome: Outcome | None = None
        self._stopping = trio.CancelScope()
        self._ended = trio.Event()

    async def run(self, on_start: Callable[[StoredRun], None] = lambda _: None) -> StoredRun:
        """Runs the script and stores its run. `on_start` is called as soon as the run has a number."""
        async with self._clean_up as clean_up:
            clean_up.callback(self._ended.set)
            await self._wait_in_queue()
            prepared = await trio.to_thread.run_sync(self._prepare, limiter=self._resources.threads)
            clean_up.push_async_exit(partial(self._finish, prepared, time.monotonic()))
            capture = prepared.capture
            self.stored = capture.run
            on_start(self.stored)
            with self._stopping:
                begin = Begin(f"{capture.run.folder}/{FOLDER}", capture.limits.undo_bytes)
                self._outcome = await self.runner.run(capture, begin, prepared.answer)
        return self.stored

    async def stop(self) -> None:
        """Kills the script, and returns when its run is stored."""
        self._stopping.cancel()
        await self._ended.wait()

    async def _wait_in_queue(self) -> None:
        scope = self.request.scope
        waited_for_turn = await self.runner.wait_for_turn(self.request, self._clean_up)
        slot = self._resources.queue.slot(scope.workspace.key, scope.settings.limits)
        waited_for_slot = await self._clean_up.enter_async_context(slot)
        if waited_for_turn or waited_for_slot:
            # The rules may have changed while the job waited.
            scope = await trio.to_thread.run_sync(self._resources.scopes.with_current_rules, scope)
            self.request = replace(self.request, scope=scope)

    def _prepare(self) -> _Prepared:
        """Checks the script, gets its sandbox ready and numbers its run. Call this from a thread."""
        resources, scope = self._resources, self.request.scope
        try:
            self._check_script()
            setup = resources.preparer.prepare(self.request)
            guard = resources.preparer.guard_for(setup)
            tracker = resources.history.track(scope, setup.workspace_paths, setup.interception)
            setup = self.runner.prepare(setup, self._clean_up, self._check_script)
        except Refusal as refusal:
            raise self._log_refusal(refusal) from None
        record = _new_record(self.request, setup.secrets)
        capture = resources.runs.begin(scope.data, record, scope.settings.limits, setup.secrets)
        capture.must_withhold = self.runner.sandbox.masks.is_any_off
        if self.runner.server:
            self.runner.server.name = record.id
        return _Prepared(setup, guard, tracker, capture)

    def _check_script(self) -> None:
        request, scope = self.request, self.request.scope
        if (size := len(request.code.encode())) > (limit := scope.settings.limits.script_bytes):
            raise Refusal(f"The script is {size:,} bytes, over limits.scriptBytes ({limit:,}). Put its data in a file.")
        check = self._resources.checker.run_from_thread
        policy, language = scope.config.policy, request.language.name
        # The rules apply to standard input too, if the script runs it as code.
        stdin = ""
        if request.stdin and check(request.code, policy.runs_its_input, language, request.code):
            stdin = request.stdin
        for code, cwd in self.runner.scripts_to_check(request):
            check(code + stdin, policy.decide_script, language, code, cwd, request.background, stdin).enforce()

    def _log_refusal(self, refusal: Refusal) -> Refusal:
        """Adds the refusal to the project's log. Returns it as the caller should see it, with secrets masked."""
        request, scope = self.request, self.request.scope
        secrets = secret_values(scope.caller.env)
        reason = mask(printable(str(refusal)), secrets)
        title = title_of(request.label or request.code, secrets)
        journal.append(scope.data, "refused", f"{request.language.name}: {title}", reason[:500])
        return Refusal(" ".join([reason, *(f"Note, {note}." for note in scope.config.trust_notes)]))

    async def _finish(
        self, prepared: _Prepared, started: float, _type: object, error: object, _traceback: object
    ) -> None:
        record = prepared.capture.run.record
        record.seconds = time.monotonic() - started
        if self._outcome:
            record.exit_code = self._outcome.exit_code
            record.state = "timed out" if self._outcome.timed_out else "exited"
        elif self._stopping.cancel_called or self.runner.was_stopped:
            record.state = "stopped"
        else:
            # Only the daemon's end cancels a background job.
            record.state = "interrupted" if isinstance(error, Exception) or self.request.background else "cancelled"
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._store, prepared)

    def _store(self, prepared: _Prepared) -> None:
        """Finds out what the job did, and stores its run even if that fails. Call this from a thread."""
        setup, _, tracker, capture = prepared
        record, sandbox = capture.run.record, self.runner.sandbox
        changes = ChangeSummary()
        notes: list[Note] = []
        capture.write_held()
        try:
            # A cancelled job may have changed files too.
            verdict = self._check_protected_files(prepared)
            changes = tracker.finish(capture.run.folder)
            record.changed, record.changes_known = mask(changes.text, setup.secrets), changes.is_known
            if sandbox.masks.is_any_off():
                record.fault = "a hidden file was uncovered"
            elif verdict.has_held_back:
                record.fault = "a change was held back"

            if setup.backend.warning:
                notes.append(Note("warning", setup.backend.warning))
            notes += [*verdict.notes, *sandbox.standby_notes]
            overlay_writes = self.runner.keep_tool_state()
            notes += hints_for(self._ended_run(prepared, verdict, overlay_writes))
        finally:
            notes = sorted([*self.runner.notes, *notes], key=lambda note: note.is_aside)
            self.stored = self._resources.runs.end(capture, self.request.code, notes)._replace(changes=changes.files)
            subject = f"{record.language}: {record.title}"
            journal.append(self.request.scope.data, "ran", subject, record.log_detail, record.id)
        self.on_stored(self.stored)

    def _check_protected_files(self, prepared: _Prepared) -> Verdict:
        if prepared.guard is None:
            return Verdict()
        if not prepared.setup.interception.covers_writes:
            return prepared.guard.put_back_changes()
        report = self.runner.report
        held_back = report.of_handler(HeldBackChanges).changes if report else ()
        return prepared.guard.after_interception(held_back, prepared.capture.run.folder)

    def _ended_run(self, prepared: _Prepared, verdict: Verdict, overlay_writes: list[str]) -> EndedRun:
        sandbox, networks = self.runner.sandbox, self._resources.networks
        project = self.request.scope.workspace.key
        return EndedRun(
            setup=prepared.setup,
            outcome=self._outcome,
            report=self.runner.report,
            stdout_end=prepared.capture.stdout.last_bytes,
            stderr_end=prepared.capture.stderr.last_bytes,
            has_held_back=verdict.has_held_back or bool(sandbox.standby_notes),
            uncovered_file=sandbox.masks.uncovered,
            overlay_writes=overlay_writes,
            traffic=sandbox.gateway.traffic if sandbox.gateway else Traffic(),
            loopback=sandbox.loopback,
            servers=networks.servers(project),
            find_unshared_ports=lambda: trio.from_thread.run(networks.unshared_ports, project, sandbox.loopback),
        )


def _new_record(request: Request, secrets: tuple[str, ...]) -> Record:
    scope, settings = request.scope, request.scope.settings
    if request.background:
        default = maximum = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    else:
        default, maximum = settings.default_timeout, settings.max_timeout
        key = "maxTimeout"
    notes = []
    if request.timeout is not None and request.timeout > maximum:
        notes.append(Note("note", f"timeout clamped to {maximum} ms ({key})"))
    notes += (Note("warning", printable(text)) for text in scope.config.policy.warnings[:_MAX_RULE_WARNINGS])
    context = [scope.workspace.root, scope.start_directory(request.cwd), request.path]
    # These are added only when they are used, so that the keys of runs stored by older versions still match.
    if request.stdin or request.session:
        context += [request.stdin, request.session]
    return Record(
        number=0,
        language=request.language.name,
        title=title_of(request.label or request.code, secrets),
        started=time.time(),
        background=request.background,
        timeout=min(request.timeout or default, maximum),
        notes=[str(note) for note in notes],
        script_key=script_key(request.language.name, request.code, *context),
    )
