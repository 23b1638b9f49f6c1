"""A script's whole course as a kept run: queue, sandbox, capture and record."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.digest.text import clean, printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.hints import blocked_path, closed_local_port, likely_cause
from ctxboxd.jobs.process import Outcome
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.retention import Retention
from ctxboxd.jobs.runner import Runner, Staged
from ctxboxd.jobs.scope import Scope, Scopes
from ctxboxd.jobs.setup import Request
from ctxboxd.launcher.spec import KILLED, MEMORY
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import SCRIPT_START, Kept, Record, State, script_key, title_of
from ctxboxd.runs.store import RunStore


def time_limit(scope: Scope, request: Request) -> tuple[int, list[str]]:
    """The limit in milliseconds, and a note if it is less than was asked."""
    settings = scope.settings
    usual, most, key = settings.default_timeout, settings.max_timeout, "maxTimeout"
    if request.background:
        usual = most = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    if request.timeout is not None and request.timeout > most:
        return most, [f"note: timeout clamped to {most} ms ({key})"]
    return min(request.timeout or usual, most), []


def _title(request: Request, secrets: tuple[str, ...]) -> str:
    return title_of(request.label or request.code, secrets)


def _limit_note(outcome: Outcome, limits: Limits) -> str:
    most = limits.job_memory_bytes if outcome.exceeded == MEMORY else limits.job_processes
    # In a cgroup a fork past the limit just fails, so the job may have ended by itself.
    label = "stopped" if outcome.exit_code == KILLED else "warning"
    return f"{label}: the job went past limits.{outcome.exceeded} ({most:,}); use less, or raise it"


def _hints(scope: Scope, request: Request, staged: Staged, record: Record, capture: Capture) -> list[str]:
    setup = staged.setup
    if not setup.backend.confines or staged.notes:
        return []
    if record.succeeded:
        # A user who filters by host expects to hear of a closed port even when the script shrugs it off.
        cause = closed_local_port(setup, request.code) if setup.hosts else None
        if not cause and capture.stderr.ending:
            cause = blocked_path(scope, setup, clean(capture.stderr.ending))
    else:
        output = clean(capture.stdout.ending + b"\n" + capture.stderr.ending)
        cause = likely_cause(scope, setup, request.code, output)
    if not cause:
        return []
    return [f"sandbox: {printable(cause)}", *(f"note: {note}" for note in scope.config.trust_notes)]


def _logged_refusal(scope: Scope, request: Request, refusal: Refusal) -> Refusal:
    secrets = secret_values(scope.caller.env)
    reason = mask(printable(str(refusal)), secrets)
    journal.note(scope.data, "refused", f"{request.language.name}: {_title(request, secrets)}", reason[:500])
    return Refusal(" ".join([reason, *(f"Note, {note}." for note in scope.config.trust_notes)]))


class Jobs:
    def __init__(
        self, runner: Runner, queue: JobQueue, scopes: Scopes, runs: RunStore, retention: Retention
    ) -> None:
        self._runner = runner
        self._queue = queue
        self._scopes = scopes
        self._runs = runs
        self._retention = retention
        # Staging can wait on other programs, so it mustn't take the threads that every call needs.
        self._staging = trio.CapacityLimiter(math.inf)

    async def run(
        self,
        scope: Scope,
        request: Request,
        on_start: Callable[[Kept], None] = lambda _: None,
        state_if_cancelled: Callable[[], State] = lambda: "cancelled",
    ) -> tuple[Kept, int]:
        """The ended run, and the size of its output."""
        async with self._queue.place(scope.workspace.key, scope.settings.limits) as has_waited:
            if has_waited:
                scope = await trio.to_thread.run_sync(self._scopes.with_current_rules, scope)
            staged, kept, capture = await trio.to_thread.run_sync(
                self._begin, scope, request, limiter=self._staging
            )
            record, started = kept.record, time.monotonic()
            outcome: Outcome | State | None = None
            try:
                on_start(kept)
                outcome = await self._runner.run(
                    scope, request, staged, capture.stdout, capture.stderr, record.timeout
                )
            except Exception:
                outcome = "interrupted"
                raise
            finally:
                record.seconds, outcome = time.monotonic() - started, outcome or state_if_cancelled()
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._end, scope, request, staged, kept, capture, outcome)
                self._retention.note_run(capture.size, scope.settings.limits.run_bytes)
        return kept._replace(tails=capture.tails(), script=request.code[:SCRIPT_START]), capture.size

    def _begin(self, scope: Scope, request: Request) -> tuple[Staged, Kept, Capture]:
        timeout, notes = time_limit(scope, request)
        notes += [f"warning: {printable(warning)}" for warning in scope.config.policy.warnings[:3]]
        try:
            staged = self._runner.stage(scope, request)
        except Refusal as refusal:
            raise _logged_refusal(scope, request, refusal) from None
        record = Record(
            number=0,
            language=request.language.name,
            title=_title(request, staged.setup.secrets),
            started=time.time(),
            background=request.background,
            timeout=timeout,
            notes=notes,
            script_key=script_key(
                request.language.name,
                request.code,
                scope.workspace.root,
                scope.start_directory(request.cwd),
                request.path,
            ),
        )
        with ExitStack() as undo:
            undo.callback(staged.abandon)
            kept = self._runs.begin(scope.data, record)
            undo.callback(self._runs.end, kept)
            capture = Capture(kept.folder, scope.settings.limits.output_bytes, staged.setup.secrets)
            undo.pop_all()
        return staged, kept, capture

    def _end(
        self,
        scope: Scope,
        request: Request,
        staged: Staged,
        kept: Kept,
        capture: Capture,
        outcome: Outcome | State,
    ) -> None:
        record = kept.record
        if isinstance(outcome, Outcome):
            record.exit_code = outcome.exit_code
            record.state = "timed out" if outcome.timed_out else "exited"
        else:
            record.state = outcome
        try:
            output_notes = capture.finish()
            # A cancelled job may have changed a protected file too.
            record.notes += self._runner.inspect(scope, staged.setup, staged.before)
            record.notes += [*staged.notes, *output_notes]
            if isinstance(outcome, Outcome) and outcome.exceeded:
                record.notes.append(_limit_note(outcome, scope.settings.limits))
            elif isinstance(outcome, Outcome):
                record.notes += _hints(scope, request, staged, record, capture)
        finally:
            record.notes = [mask(note, staged.setup.secrets) for note in record.notes]
            self._runs.end(kept, capture.is_deleted)
            detail = "; ".join([record.status, *record.notes])[:1000]
            journal.note(scope.data, "ran", f"{record.language}: {record.title}", detail, record.id)
