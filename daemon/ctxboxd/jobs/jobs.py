"""A script's whole course as a kept run: queue, sandbox, capture and record; in the background if asked."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio

from ctxboxd.digest.text import clean, printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.hints import blocked_path, closed_local_port, likely_cause
from ctxboxd.jobs.process import Outcome
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.retention import Retention
from ctxboxd.jobs.runner import Runner, Staged
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Kept, Record, title_of
from ctxboxd.runs.store import RunStore

log = logging.getLogger(__name__)


def time_limit(scope: Scope, request: Request) -> tuple[int, list[str]]:
    """The limit in milliseconds, and a note if it is less than was asked."""
    settings = scope.settings
    usual, most, key = settings.default_timeout, settings.max_timeout, "maxTimeout"
    if request.background:
        usual = most = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    clamped = request.timeout is not None and request.timeout > most
    return min(request.timeout or usual, most), [f"note: timeout clamped to {most} ms ({key})"] * clamped


def _title(request: Request, secrets: tuple[str, ...]) -> str:
    return title_of(request.label or request.code, secrets)


def _hints(scope: Scope, request: Request, staged: Staged, kept: Kept, capture: Capture) -> list[str]:
    setup = staged.setup
    if setup.backend.name == "none" or staged.notes:
        return []
    if kept.record.succeeded:
        # A user who filters by host expects to hear of a closed port even when the script shrugs it off.
        cause = closed_local_port(setup, request.code) if setup.hosts else None
        if not cause and capture.stderr.ending:
            cause = blocked_path(scope, setup, clean(capture.stderr.ending))
    else:
        cause = likely_cause(
            scope, setup, request.code, clean(capture.stdout.ending + b"\n" + capture.stderr.ending)
        )
    ignored = [f"note: {scope.config.ignored_note}"] if cause and scope.config.ignored else []
    return [f"sandbox: {printable(cause)}", *ignored] if cause else []


class _Background:
    def __init__(self) -> None:
        self.stop = trio.CancelScope()
        self.ended = trio.Event()


class Jobs:
    def __init__(
        self,
        runner: Runner,
        queue: JobQueue,
        runs: RunStore,
        retention: Retention,
        working: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`working` keeps the daemon from leaving as if idle."""
        self._runner = runner
        self._queue = queue
        self._runs = runs
        self._retention = retention
        self._working = working
        self._background: dict[str, _Background] = {}
        self._nursery: trio.Nursery | None = None

    async def run(
        self, scope: Scope, request: Request, on_start: Callable[[Kept], None] = lambda _: None
    ) -> tuple[Kept, int]:
        """The ended run, and the size of its output."""
        async with self._queue.place(scope.workspace.key, scope.settings.limits):
            staged, kept = await trio.to_thread.run_sync(self._begin, scope, request)
            capture = Capture(kept.folder, scope.settings.limits.output_bytes, staged.setup.secrets)
            record, started, outcome = kept.record, time.monotonic(), None
            try:
                on_start(kept)
                outcome = await self._runner.run(
                    scope, request, staged, capture.stdout, capture.stderr, record.timeout
                )
            finally:
                record.seconds = time.monotonic() - started
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._end, scope, request, staged, kept, capture, outcome)
                self._retention.note_run(capture.size, scope.settings.limits.run_bytes)
        return kept, capture.size

    def _begin(self, scope: Scope, request: Request) -> tuple[Staged, Kept]:
        timeout, notes = time_limit(scope, request)
        notes += [f"warning: {printable(warning)}" for warning in scope.config.policy.warnings[:3]]
        try:
            staged = self._runner.stage(scope, request)
        except Refusal as refusal:
            secrets = secret_values(scope.caller.env)
            reason = mask(printable(str(refusal)), secrets)
            journal.note(
                scope.data, "refused", f"{request.language.name}: {_title(request, secrets)}", reason[:500]
            )
            ignored = f" Note, {scope.config.ignored_note}." if scope.config.ignored else ""
            raise Refusal(reason + ignored) from None
        record = Record(
            number=0,
            language=request.language.name,
            title=_title(request, staged.setup.secrets),
            started=time.time(),
            background=request.background,
            timeout=timeout,
            notes=notes,
        )
        try:
            return staged, self._runs.begin(scope.data, record)
        except OSError:
            staged.abandon()
            raise

    def _end(
        self,
        scope: Scope,
        request: Request,
        staged: Staged,
        kept: Kept,
        capture: Capture,
        outcome: Outcome | None,
    ) -> None:
        record = kept.record
        try:
            # A cancelled job may have changed a protected file too.
            record.notes += [
                *self._runner.inspect(scope, staged.setup, staged.before),
                *staged.notes,
                *capture.finish(),
            ]
            if outcome is None:
                job = self._background.get(kept.folder)
                record.state = (
                    "cancelled" if not job else "stopped" if job.stop.cancel_called else "interrupted"
                )
            else:
                record.exit_code = outcome.exit_code
                record.state = "timed out" if outcome.timed_out else "exited"
                if outcome.exceeded:
                    record.notes.append(f"stopped: the job went past limits.{outcome.exceeded}")
                record.notes += _hints(scope, request, staged, kept, capture)
        finally:
            record.notes = [mask(note, staged.setup.secrets) for note in record.notes]
            self._runs.end(kept)
            detail = "; ".join([record.status, *record.notes])[:1000]
            journal.note(scope.data, "ran", f"{record.language}: {record.title}", detail, record.id)

    async def host_background(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep(math.inf)

    async def start_in_background(self, scope: Scope, request: Request) -> Kept:
        places = scope.settings.limits.running_jobs
        # Some places stay free, so that servers left running can't block every call.
        if len(self._background) >= places - places // 8:
            raise Refusal(
                f"{len(self._background)} background jobs are running, the most that limits.runningJobs allows. "
                "Stop one: see `ctxbox jobs`."
            )
        assert self._nursery is not None
        kept = await self._nursery.start(self._run_in_background, scope, request)
        assert isinstance(kept, Kept)
        return kept

    async def _run_in_background(
        self, scope: Scope, request: Request, task_status: trio.TaskStatus[Kept]
    ) -> None:
        job, folder = _Background(), None

        def announce(kept: Kept) -> None:
            nonlocal folder
            folder = kept.folder
            self._background[folder] = job
            task_status.started(kept)

        try:
            with job.stop, self._working():
                await self.run(scope, request, announce)
        except Exception:
            if folder is None:
                raise
            log.exception("a background job failed")
        finally:
            self._background.pop(folder or "", None)
            job.ended.set()

    async def stop(self, kept: Kept) -> None:
        if job := self._background.get(kept.folder):
            job.stop.cancel()
            await job.ended.wait()
        elif kept.record.state == "running":
            raise Refusal(f"{kept.record.id} is not a background job. Cancel the call that started it.")
