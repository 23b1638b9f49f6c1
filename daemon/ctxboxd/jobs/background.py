"""Jobs that go on after their call has been answered."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio

from ctxboxd.errors import Refusal
from ctxboxd.jobs.jobs import Jobs
from ctxboxd.jobs.queue import spare_places
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request
from ctxboxd.runs.record import Kept, State

log = logging.getLogger(__name__)


class _Job:
    def __init__(self) -> None:
        # Its run's folder, once it has begun.
        self.folder: str | None = None
        self.stop = trio.CancelScope()
        self.ended = trio.Event()

    def state_if_cancelled(self) -> State:
        return "stopped" if self.stop.cancel_called else "interrupted"


class Background:
    def __init__(self, jobs: Jobs, working: Callable[[], AbstractContextManager[None]]) -> None:
        """`working` keeps the daemon from leaving as if idle."""
        self._jobs = jobs
        self._working = working
        self._held: set[_Job] = set()
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    async def start(self, scope: Scope, request: Request) -> Kept:
        places = scope.settings.limits.running_jobs
        # Some places stay free, so that servers left running can't block every call.
        if len(self._held) >= places - spare_places(places):
            raise Refusal(
                f"{len(self._held)} background jobs are running in all projects, the most that "
                "limits.runningJobs allows. Stop one: see `ctxbox jobs`."
            )
        assert self._nursery is not None
        self._held.add(job := _Job())
        kept = await self._nursery.start(self._see_through, job, scope, request)
        assert isinstance(kept, Kept)
        return kept

    async def _see_through(
        self, job: _Job, scope: Scope, request: Request, task_status: trio.TaskStatus[Kept]
    ) -> None:
        def announce(kept: Kept) -> None:
            job.folder = kept.folder
            task_status.started(kept)

        try:
            with job.stop, self._working():
                await self._jobs.run(scope, request, announce, job.state_if_cancelled)
        except Exception:
            if job.folder is None:
                raise  # Its caller is still waiting, and is told.
            log.exception("a background job failed")
        finally:
            self._held.remove(job)
            job.ended.set()

    async def stop(self, kept: Kept) -> None:
        if job := next((job for job in self._held if job.folder == kept.folder), None):
            job.stop.cancel()
            await job.ended.wait()
        elif kept.record.state == "running" and not kept.record.background:
            raise Refusal(f"{kept.record.id} is not a background job. Cancel the call that started it.")
