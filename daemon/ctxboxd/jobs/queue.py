"""Bounds the number of running jobs, and shares the places fairly among projects."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.support.errors import Refusal


class _Ticket(NamedTuple):
    project: str
    admitted: trio.Event


def spare_places(places: int) -> int:
    return places // 8


class JobQueue:
    """The jobs that hold a place or wait for one. Projects are told apart by their keys."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._waiting: list[_Ticket] = []
        self._places = Limits().running_jobs
        self._turns = count(1)
        self._last_turn: dict[str, int] = {}

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def place(self, project: str, limits: Limits) -> AsyncIterator[bool]:
        """Holds a place, and gives whether the job had to wait for it."""
        self._places = limits.running_jobs
        ticket = _Ticket(project, trio.Event())
        self._waiting.append(ticket)
        self._admit()
        try:
            must_wait = not ticket.admitted.is_set()
            if must_wait and self._is_full_for(project, limits.queued_jobs):
                raise Refusal(
                    f"{self.running} jobs are running and {self.waiting - 1} are waiting (limits.runningJobs, "
                    "limits.queuedJobs). Try again shortly, or stop some: see `ctxbox jobs`."
                )
            await ticket.admitted.wait()
            yield must_wait
        finally:
            if ticket.admitted.is_set():
                self._running -= Counter([project])
            else:
                self._waiting.remove(ticket)
            self._admit()

    def _is_full_for(self, project: str, most: int) -> bool:
        """A queue that others have filled still takes one job from a project that has none."""
        own = self._running[project] + sum(ticket.project == project for ticket in self._waiting)
        return self.waiting > most and (own > 1 or most == 0)

    def _has_room_for(self, project: str) -> bool:
        """While one project holds most of the places, an idle one needn't wait for its long jobs."""
        busiest = max(self._running.values(), default=0)
        is_crowded_out = not self._running[project] and 2 * busiest > self._places
        return self.running < self._places + (spare_places(self._places) if is_crowded_out else 0)

    def _priority(self, ticket: _Ticket) -> tuple[int, int]:
        return self._running[ticket.project], self._last_turn.get(ticket.project, 0)

    def _admit(self) -> None:
        while self._waiting and self._has_room_for(
            (ticket := min(self._waiting, key=self._priority)).project
        ):
            self._waiting.remove(ticket)
            self._running[ticket.project] += 1
            self._last_turn[ticket.project] = next(self._turns)
            ticket.admitted.set()
        if not self._running:
            self._last_turn.clear()
