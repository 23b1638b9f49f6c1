"""Bounds the number of running jobs, and shares the places fairly among projects."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.errors import Refusal


class JobQueue:
    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._waiting: list[tuple[str, trio.Event]] = []
        self._places = Limits().running_jobs

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def place(self, project: str, limits: Limits) -> AsyncIterator[None]:
        self._places = limits.running_jobs
        ticket = (project, trio.Event())
        self._waiting.append(ticket)
        self._admit()
        try:
            waited = not ticket[1].is_set()
            if waited and self._is_over_share(project, limits.queued_jobs):
                raise Refusal(
                    f"{self.running} jobs are running and {self.waiting - 1} are waiting (limits.runningJobs, "
                    "limits.queuedJobs). Try again shortly, or stop some: see `ctxbox jobs`."
                )
            await ticket[1].wait()
            yield
        finally:
            if ticket[1].is_set():
                self._running -= Counter([project])
            else:
                self._waiting.remove(ticket)
            self._admit()

    def _is_over_share(self, project: str, most: int) -> bool:
        """A queue that others have filled still takes one job from a project that has none."""
        has_others = self._running[project] or sum(owner == project for owner, _ in self._waiting) > 1
        return self.waiting > most and bool(has_others or not most)

    def _admit(self) -> None:
        while self._waiting and self.running < self._places:
            ticket = min(self._waiting, key=lambda waiting: self._running[waiting[0]])
            self._waiting.remove(ticket)
            self._running[ticket[0]] += 1
            ticket[1].set()
