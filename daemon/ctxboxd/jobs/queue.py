"""Limits the number of running jobs, and shares the slots fairly among projects."""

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


def spare_slots(slots: int) -> int:
    """Returns how many slots background jobs must leave free, and how many more idle projects may add."""
    return slots // 8


class JobQueue:
    """The jobs that hold a slot or wait for one. A project is named by its key."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._waiting: list[_Ticket] = []
        self._slots = Limits().running_jobs
        self._turns = count(1)
        self._last_turn: dict[str, int] = {}

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def slot(self, project: str, limits: Limits) -> AsyncIterator[bool]:
        """Waits for a slot and holds it. The value is whether the job had to wait."""
        self._slots = limits.running_jobs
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

    def _is_full_for(self, project: str, max_queued: int) -> bool:
        """Returns whether to refuse a job. A queue that others have filled takes one from a project with none."""
        own = self._running[project] + sum(ticket.project == project for ticket in self._waiting)
        return self.waiting > max_queued and (own > 1 or max_queued == 0)

    def _has_slot_for(self, project: str) -> bool:
        """Returns whether a job can start. While one project holds over half the slots, idle ones get spares."""
        busiest = max(self._running.values(), default=0)
        is_crowded_out = not self._running[project] and 2 * busiest > self._slots
        return self.running < self._slots + (spare_slots(self._slots) if is_crowded_out else 0)

    def _priority(self, ticket: _Ticket) -> tuple[int, int]:
        """The lowest goes first: the project with the fewest running jobs, and then the one served longest ago."""
        return self._running[ticket.project], self._last_turn.get(ticket.project, 0)

    def _admit(self) -> None:
        while self._waiting:
            ticket = min(self._waiting, key=self._priority)
            if not self._has_slot_for(ticket.project):
                break
            self._waiting.remove(ticket)
            self._running[ticket.project] += 1
            self._last_turn[ticket.project] = next(self._turns)
            ticket.admitted.set()
        if not self._running:
            self._last_turn.clear()
