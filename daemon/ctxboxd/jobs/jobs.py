"""A script's whole course as a kept run: queue, sandbox, capture and record; in the background if asked."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio

from ctxboxd.digest.text import printable, shorten
from ctxboxd.errors import Refusal
from ctxboxd.jobs.process import Outcome
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.retention import Retention
from ctxboxd.jobs.runner import Runner, Staged
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Kept, Record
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
            capture = Capture(kept.folder, scope.settings.limits.output_bytes, ())
            record, started, outcome = kept.record, time.monotonic(), None
            try:
                on_start(kept)
                outcome = await self._runner.run(staged, capture.stdout, capture.stderr, record.timeout)
            finally:
                record.seconds = time.monotonic() - started
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._end, scope, staged, kept, capture, outcome)
                self._retention.note_run(capture.size, scope.settings.limits.run_bytes)
        return kept, capture.size

    def _begin(self, scope: Scope, request: Request) -> tuple[Staged, Kept]:
        timeout, notes = time_limit(scope, request)
        staged = self._runner.stage(scope, request)
        record = Record(
            number=0,
            language=request.language.name,
            title=shorten(printable(" ".join((request.label or request.code[:400]).split())), 120),
            started=time.time(),
            background=request.background,
            timeout=timeout,
            notes=notes,
        )
        try:
            return staged, self._runs.begin(scope.data, record)
        except OSError:
            remove_tree(staged.spec.scratch)
            raise

    def _end(
        self, scope: Scope, staged: Staged, kept: Kept, capture: Capture, outcome: Outcome | None
    ) -> None:
        record = kept.record
        try:
            # A cancelled job may have changed a protected file too.
            record.notes += [*self._runner.inspect(scope, staged), *capture.finish()]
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
        finally:
            self._runs.end(kept)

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
