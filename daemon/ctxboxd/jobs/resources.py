"""The long-lived parts that all jobs share, among them the queue that limits how many run at once."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple, TypeVar, TypeVarTuple

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.history.histories import Histories
from ctxboxd.jobs.handlers import SUPERVISOR_MODULES
from ctxboxd.jobs.hints.other_runs import RecentRuns
from ctxboxd.jobs.prepare import Preparer
from ctxboxd.jobs.standby import Standbys
from ctxboxd.network.ports import ProjectNetworks
from ctxboxd.runs.store import RunStore
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Launcher
from ctxboxd.support.errors import Refusal
from ctxboxd.support.workers import WorkerPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_MAX_SCRIPT_CHARS_IN_THREAD = 1 << 14
_CHECK_SECONDS = 30


class JobResources:
    """The daemon has one of these, and gives it to each job."""

    def __init__(self, scopes: ScopeResolver, runs: RunStore, history: Histories, cgroups: str) -> None:
        self.scopes = scopes
        self.runs = runs
        self.queue = JobQueue()
        self.caches = CacheLocks()
        self.checker = ScriptChecker()
        self.launcher = Launcher(cgroups, SUPERVISOR_MODULES)
        self.scratch = ScratchFolders(scopes.paths, self.launcher.capture)
        self.preparer = Preparer(scopes, self.scratch)
        self.standbys = Standbys(self.launcher, self.scratch, self.preparer)
        self.history = history
        self.networks = ProjectNetworks()
        self.recent_runs = RecentRuns()
        # The lasting /tmp folders that have been used since their size was last checked, each with its project's data.
        self.used_tmp: dict[str, str] = {}
        # Preparing can wait on other programs, so it mustn't take the threads that every call needs.
        self.threads = trio.CapacityLimiter(math.inf)

    def ports_to_publish(self, scope: Scope) -> tuple[int, ...]:
        """Returns sandbox.publishPorts as it is now, or no port while it can't be read. Call this from a thread."""
        try:
            return self.scopes.with_current_rules(scope).settings.sandbox.publish_ports
        except (Refusal, OSError):
            return ()


class ScriptChecker:
    """Runs a function that parses a script, in a thread or, if the script is long, in a worker with a deadline.

    The parser holds the GIL and can't be interrupted, so a long script would stall the whole daemon.
    """

    def __init__(self) -> None:
        # A hook that is kept waiting gives up, so each kind of check leaves workers for the others.
        self.workers = WorkerPool(4, niceness=0, share=2)

    async def run(self, code: str, check: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(code) <= _MAX_SCRIPT_CHARS_IN_THREAD:
            return await trio.to_thread.run_sync(check, *arguments)
        with trio.move_on_after(_CHECK_SECONDS):
            return await self.workers.run(check, *arguments, owner=check.__name__, size=len(code))
        raise Refusal(
            f"The script couldn't be checked against the rules in {_CHECK_SECONDS} s. Split it up, or try again."
        )

    def run_from_thread(self, code: str, check: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(code) <= _MAX_SCRIPT_CHARS_IN_THREAD:
            return check(*arguments)
        return trio.from_thread.run(lambda: self.run(code, check, *arguments))


class CacheLocks:
    """Keeps a project's jobs and the clearing of its caches apart. `data` is the project's folder."""

    def __init__(self) -> None:
        self._users: Counter[str] = Counter()
        self._clearing: set[str] = set()
        self._changed = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def using(self, data: str) -> AsyncIterator[bool]:
        """A job holds this from before its setup until its end. The value is whether it had to wait."""
        must_wait = data in self._clearing
        while data in self._clearing:
            await self._changed.park()
        self._users[data] += 1
        try:
            yield must_wait
        finally:
            self._users -= Counter([data])
            self._changed.unpark_all()

    @asynccontextmanager
    async def clearing(self, data: str, seconds: float) -> AsyncIterator[bool]:
        """Holds new jobs back, and waits that long for the others to end. The value is whether they have."""
        while data in self._clearing:
            await self._changed.park()
        self._clearing.add(data)
        try:
            with trio.move_on_after(seconds):
                while self._users[data]:
                    await self._changed.park()
            yield not self._users[data]
        finally:
            self._clearing.remove(data)
            self._changed.unpark_all()


class _Ticket(NamedTuple):
    project: str
    admitted: trio.Event


class JobQueue:
    """Shares the slots for running jobs fairly among projects. A project is named by its key."""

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
        return self.running < self._slots + (self._slots // 8 if is_crowded_out else 0)

    def _admit(self) -> None:
        while self._waiting:
            # The project with the fewest running jobs goes first, and then the one that was served longest ago.
            ticket = min(self._waiting, key=lambda t: (self._running[t.project], self._last_turn.get(t.project, 0)))
            if not self._has_slot_for(ticket.project):
                break
            self._waiting.remove(ticket)
            self._running[ticket.project] += 1
            self._last_turn[ticket.project] = next(self._turns)
            ticket.admitted.set()
        if not self._running:
            self._last_turn.clear()
