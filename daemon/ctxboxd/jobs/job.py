"""One script's run, from the request to the clean-up."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import NamedTuple, cast

import trio
from msgspec.structs import replace

from ctxboxd.grants.allowance import Allowance, Kind, quoted
from ctxboxd.history.recorder import RecorderReport, WhichGiveWay
from ctxboxd.history.report import ChangeSummary
from ctxboxd.history.tracker import Tracker
from ctxboxd.jobs.asking import Asker
from ctxboxd.jobs.hints.all_hints import hints_for
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner
from ctxboxd.network.network_access import Traffic, entry_for
from ctxboxd.policy.decide import NeedsApproval
from ctxboxd.protected.checked_changes import JudgeChange
from ctxboxd.protected.guard import Guard, Verdict
from ctxboxd.protected.protected_writes import HeldBackChanges
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import CHANGES_FOLDER, Note, Record, StoredRun, script_key, title_of
from ctxboxd.sandbox.backends.unconfined import Outside
from ctxboxd.supervisor.client import Outcome
from ctxboxd.supervisor.messages import Begin
from ctxboxd.support.errors import Refusal, first_cause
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
        if isinstance(question, WhichGiveWay):
            return self.tracker.answer(question)
        assert isinstance(question, JudgeChange) and self.guard
        return self.guard.answer(question)


class Job:
    """One run of a script. It owns all that the run acquires, and releases it however the run ends."""

    def __init__(
        self, request: Request, resources: JobResources, runner: Runner | None = None, asker: Asker | None = None
    ) -> None:
        """`asker` is None for a caller that isn't an editor."""
        self.request = replace(request, can_ask=bool(asker and asker.can_ask))
        self._asker = asker
        # The notes about blocks that the user is to be asked about once the run has ended.
        self._to_ask: list[Note] = []
        # How many of its connections wait for an answer, and how much of its time it had left before the first did.
        self._held_connections, self._seconds_left = 0, math.inf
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
            if gateway := self.runner.sandbox.gateway:
                gateway.traffic.ask_for_host = self._ask_for_host
            with self._stopping:
                begin = Begin(f"{capture.run.folder}/{CHANGES_FOLDER}", capture.limits.undo_bytes)
                self._outcome = await self.runner.run(capture, begin, prepared.answer)
        for note in self._to_ask:
            await self._ask_afterwards(self.stored, note)
        return self.stored

    async def stop(self) -> None:
        """Ends the script, and returns when its run is stored."""
        self._stopping.cancel()
        await self._ended.wait()

    async def _ask_for_host(self, host: str, port: int) -> str | None:
        if self._asker is None or self.stored is None:
            return None
        if entry := self._asker.conversation.allows_host(host, port):
            return entry
        allowance, title = Allowance("host", entry_for(host, port)), self.stored.record.title
        is_allowed = await self._asker.allows(allowance, self.request.scope, title, self._clock_stopped)
        return allowance.value if is_allowed else None

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """The time that the user takes to answer doesn't count against the script."""
        limit = self.runner.time_limit
        if not self._held_connections:
            self._seconds_left, limit.deadline = limit.deadline - trio.current_time(), math.inf
        self._held_connections += 1
        try:
            yield
        finally:
            self._held_connections -= 1
            if not self._held_connections:
                limit.deadline = min(limit.deadline, trio.current_time() + self._seconds_left)

    async def _ask_afterwards(self, run: StoredRun, note: Note) -> None:
        """Asks about what the note names. After a yes, the reply says to run the script again."""
        assert self._asker
        scope, record = self.request.scope, run.record
        if note.remedy:
            allowance = Allowance(cast(Kind, note.remedy[1]), *note.remedy[2:])
            is_allowed, what = await self._asker.allows(allowance, scope, record.title), f"may {allowance.action}"
        else:
            assert note.approval
            is_allowed = await self._asker.approves(note.approval, scope)
            what = f"may open {quoted(note.approval.subject)}"
        if is_allowed:
            text = f"sandbox: this run was blocked, but the user has now said that scripts {what}; run it again"
            record.notes = [text if line == str(note) else line for line in record.notes]

    async def _wait_in_queue(self) -> None:
        scope = self.request.scope
        waited_for_turn = await self.runner.wait_for_turn(self.request, self._clean_up)
        slot = self._resources.queue.slot(scope.workspace.key, scope.settings.limits)
        waited_for_slot = self.runner.takes_slot and await self._clean_up.enter_async_context(slot)
        waited_for_caches = await self._clean_up.enter_async_context(self._resources.caches.using(scope.data))
        if waited_for_turn or waited_for_slot or waited_for_caches:
            # The rules may have changed while the job waited.
            scope = await trio.to_thread.run_sync(self._resources.scopes.with_current_rules, scope)
            self.request = replace(self.request, scope=scope)

    def _prepare(self) -> _Prepared:
        """Checks the script, gets its sandbox ready and numbers its run. Call this from a thread."""
        resources, scope = self._resources, self.request.scope
        try:
            setup = self.runner.find_setup(self.request, self._check_script)
            guard = resources.preparer.guard_for(setup)
            setup = self.runner.prepare(setup, self._clean_up, self._check_script)
        except Refusal as refusal:
            raise self._log_refusal(refusal) from None
        record = _new_record(self.request, setup.secrets)
        script = mask(self.request.code, secret_values(scope.caller.env))
        capture = resources.runs.begin(scope.data, record, scope.settings.limits, setup.secrets, script)
        self._others = resources.recent_runs.add(self.request, record)
        capture.must_withhold = self.runner.sandbox.masks.is_any_off
        if self.runner.server:
            self.runner.server.name = record.id
        interception = setup.interception if setup.workspace_paths else None
        tracker = Tracker(resources.history, resources.scopes, scope, capture.run, interception, self._clean_up)
        if self.request.is_shell:
            tracker.stand_for_editors_call(script)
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
            circumstances = cwd, request.background, stdin, request.has_editor_asked
            check(code + stdin, policy.decide_script, language, code, *circumstances).enforce()

    def _log_refusal(self, refusal: Refusal) -> Refusal:
        """Adds the refusal to the project's log. Returns it as the caller should see it, with secrets masked."""
        request, scope = self.request, self.request.scope
        secrets = secret_values(scope.caller.env)
        reason = mask(printable(str(refusal)), secrets)
        title = title_of(request.label or request.code, secrets)
        entry = journal.LogEntry(time.time(), "refused", f"{request.language.name}: {title}", reason[:500])
        entry.command = mask(request.code, secrets)
        journal.write(scope.data, entry)
        text = " ".join([reason, *(f"Note, {note}." for note in scope.config.trust_notes)])
        return NeedsApproval(text, refusal.approval) if isinstance(refusal, NeedsApproval) else Refusal(text)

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
        elif isinstance(error, Exception):
            cause = first_cause(error)
            reason = str(cause) if isinstance(cause, Refusal | OSError) else "ctxbox failed; see daemon.log"
            record.state, record.fault = "interrupted", mask(printable(reason), prepared.setup.secrets)
        else:
            # Only the daemon's end cancels a background job.
            record.state = "interrupted" if self.request.background else "cancelled"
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
            recorded = self.runner.report.of_handler(RecorderReport) if self.runner.report else RecorderReport()
            verdict = verdict._replace(has_held_back=verdict.has_held_back or bool(recorded.refused))
            changes = tracker.finish(recorded)
            record.changed, record.changes_known = mask(changes.text, setup.secrets), changes.is_known
            if sandbox.masks.is_any_off():
                record.fault = "a hidden file was uncovered"
            elif verdict.has_held_back:
                record.fault = "a change was held back"

            if setup.backend.warning:
                notes.append(Note("warning", setup.backend.warning, is_aside=isinstance(setup.backend, Outside)))
            notes += [*verdict.notes, *tracker.notes, *sandbox.standby_notes]
            notes += hints_for(self._ended_run(prepared, verdict))
        finally:
            notes = sorted([*self.runner.notes, *notes], key=lambda note: note.is_aside)
            self.stored = self._resources.runs.end(capture, self.request.code, notes)._replace(changes=changes.files)
            scope, subject = self.request.scope, f"{record.language}: {record.title}"
            script = mask(self.request.code, secret_values(scope.caller.env) + setup.secrets)
            entry = journal.LogEntry(record.started, "ran", subject, record.log_detail, record.id, script)
            entry.root = scope.workspace.root
            journal.write(scope.data, entry)
        self._log_blocks(record, notes, setup.secrets)
        if self.request.can_ask and not self.request.background and record.state in ("exited", "timed out"):
            askable = (note for note in notes if note.remedy[:1] == ("allow",) or note.approval)
            self._to_ask = [note for note in askable if not note.is_aside]
        if not self._to_ask:
            self.on_stored(self.stored)

    def _log_blocks(self, record: Record, notes: list[Note], secrets: tuple[str, ...]) -> None:
        """Adds what the sandbox blocked to the log, with the hosts that the reply had no reason to name."""
        scope, gateway = self.request.scope, self.runner.sandbox.gateway
        blocks = [note for note in notes if note.remedy or note.kind in ("sandbox", "held back")]
        for host in dict.fromkeys(gateway.traffic.refused.values()) if gateway else ():
            if host and not any(note.text.startswith(f"{host} ") for note in blocks):
                blocks.append(blocked(f"{host} is not allowed", Allowance("host", host)))
        for note in blocks:
            subject, detail = f"{record.language}: {record.title}", mask(printable(note.text), secrets)
            entry = journal.LogEntry(time.time(), "refused", subject, detail, record.id, root=scope.workspace.root)
            entry.remedy = note.remedy
            journal.write(scope.data, entry)

    def _check_protected_files(self, prepared: _Prepared) -> Verdict:
        if prepared.guard is None:
            return Verdict()
        if not prepared.setup.interception.covers_writes:
            return prepared.guard.put_back_changes()
        report = self.runner.report
        held_back = report.of_handler(HeldBackChanges).changes if report else ()
        return prepared.guard.after_interception(held_back, prepared.capture.run.folder)

    def _ended_run(self, prepared: _Prepared, verdict: Verdict) -> EndedRun:
        sandbox, networks = self.runner.sandbox, self._resources.networks
        project = self.request.scope.workspace.key
        ends = prepared.capture.stdout.last_bytes, prepared.capture.stderr.last_bytes
        if self.runner.has_one_stream:
            ends = b"", b"".join(ends)
        return EndedRun(
            setup=prepared.setup,
            outcome=self._outcome,
            report=self.runner.report,
            stdout_end=ends[0],
            stderr_end=ends[1],
            has_held_back=verdict.has_held_back or bool(sandbox.standby_notes),
            uncovered_file=sandbox.masks.uncovered,
            traffic=sandbox.gateway.traffic if sandbox.gateway else Traffic(),
            relay_failures=tuple(sandbox.git_relay.failures) if sandbox.git_relay else (),
            loopback=sandbox.loopback,
            servers=networks.servers(project),
            ended_servers=networks.ended_servers(project),
            find_unshared_ports=lambda: trio.from_thread.run(networks.unshared_ports, project, sandbox.loopback),
            others=self._others,
        )


def _new_record(request: Request, secrets: tuple[str, ...]) -> Record:
    scope, settings = request.scope, request.scope.settings
    if request.is_shell:
        default, maximum, key = 0, 0, ""
    elif request.background:
        default = maximum = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    else:
        default, maximum = settings.default_timeout, settings.max_timeout
        key = "maxTimeout"
    notes = []
    if request.timeout is not None and request.timeout > maximum:
        notes.append(Note("note", f"timeout clamped to {maximum} ms ({key})"))
    notes += (Note("warning", printable(text)) for text in scope.config.policy.warnings[:_MAX_RULE_WARNINGS])
    context = [scope.workspace.root, request.start_directory, request.path]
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
