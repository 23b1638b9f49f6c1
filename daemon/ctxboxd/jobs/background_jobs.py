"""Jobs that go on after their call has been answered."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio

from ctxboxd.jobs.job import Job
from ctxboxd.jobs.queue import spare_places
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.errors import Refusal

log = logging.getLogger(__name__)


class BackgroundJobs:
    """Runs jobs in tasks of its own, and stops one on request."""

    def __init__(self, working: Callable[[], AbstractContextManager[None]]) -> None:
        """`working` keeps the daemon from leaving as if idle."""
        self._working = working
        self._held: set[Job] = set()
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    async def start(self, job: Job) -> StoredRun:
        places = job.request.scope.settings.limits.running_jobs
        # Some places stay free, so that servers left running can't block every call.
        if len(self._held) >= places - spare_places(places):
            raise Refusal(
                f"{len(self._held)} background jobs are running in all projects, the most that "
                "limits.runningJobs allows. Stop one: see `ctxbox jobs`."
            )
        assert self._nursery is not None
        self._held.add(job)
        kept = await self._nursery.start(self._see_through, job)
        assert isinstance(kept, StoredRun)
        return kept

    async def _see_through(self, job: Job, task_status: trio.TaskStatus[StoredRun]) -> None:
        try:
            with self._working():
                await job.run(on_start=task_status.started)
        except Exception:
            if job.kept is None:
                raise  # Its caller is still waiting, and is told.
            log.exception("a background job failed")
        finally:
            self._held.remove(job)

    async def stop(self, kept: StoredRun) -> None:
        if job := next((job for job in self._held if job.kept and job.kept.folder == kept.folder), None):
            await job.stop()
        elif kept.record.state == "running" and not kept.record.background:
            raise Refusal(f"{kept.record.id} is not a background job. Cancel the call that started it.")
