"""The runs that share one sandbox: which processes are whose, and each run's own handlers.

A job or a session has one run at a time. The commands of a conversation's shell overlap, and each starts in a new
process session. So a process belongs to the run that has its session, or its parent's, and otherwise to the newest.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ctxboxd.supervisor.handler import Handler, HandlerSettings, JobContext, chained
from ctxboxd.supervisor.process_tree import LISTING


@dataclass(eq=False)
class Run:
    handlers: list[Handler]
    # While this is false, its processes' writes to the workspace must wait.
    is_open: bool = False
    sessions: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.chain = chained(self.handlers)

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        for handler in self.handlers:
            handler.begin(changes_folder, max_backup_bytes)
        self.is_open = True


def _session_of(pid: int) -> int:
    with suppress(ProcessLookupError, PermissionError):
        return os.getsid(pid)
    return 0


class Runs:
    """A sandbox's runs, by the keys that the daemon gives them."""

    def __init__(self, settings: Sequence[HandlerSettings], context: JobContext) -> None:
        """`context.handlers` are the supervisor's own, which every run shares."""
        self._settings, self._context = settings, context
        self.handlers = list(context.handlers)
        # All runs' handlers as one.
        self.chain = Handler()
        self._shared: dict[int, Handler] = {}
        self._by_key: dict[int, Run] = {}
        # These are used again, since a recorder's inotify queue is slow to close.
        self._spare = [self._new_run()]
        # The sessions of the sandbox's own processes.
        self._own_sessions: set[int] = set()

    @property
    def are_several(self) -> bool:
        return len(self._by_key) > 1

    def open_runs(self) -> dict[int, Run]:
        return {key: run for key, run in self._by_key.items() if run.is_open}

    def get(self, key: int) -> Run:
        """Returns the run with that key, which is the newest if the key is new."""
        if key not in self._by_key:
            self._by_key[key] = self._spare.pop() if self._spare else self._new_run()
        return self._by_key[key]

    def add_command(self, key: int) -> Run:
        """Like `get`, for a run whose first process is yet to start."""
        if not self._own_sessions:
            self._own_sessions = set(map(_session_of, LISTING.of_the_job()))
        elif self._by_key:
            self.processes()
        return self.get(key)

    def remove(self, key: int) -> None:
        self._spare.append(run := self._by_key.pop(key))
        run.sessions.clear()

    def at_work(self, pid: int) -> Run:
        """Returns the run that a thread belongs to, and makes its handlers those that are at work."""
        runs = [*self._by_key.values()] or self._spare
        run = runs[-1]
        if self.are_several:
            session = _session_of(pid)
            if not any(session in each.sessions for each in runs):
                self.processes()
            run = next((each for each in runs if session in each.sessions), run)
        self._context.at_work[:] = run.handlers
        return run

    def processes(self) -> dict[int, list[int]]:
        """Returns each run's live processes, parents first. It gives new sessions to their runs on the way."""
        sessions = {pid: _session_of(pid) for pid in LISTING.of_the_job()}
        sessions = {pid: each for pid, each in sessions.items() if each and each not in self._own_sessions}
        runs = [*self._by_key.values()]
        if unclaimed := set(sessions.values()).difference(*(run.sessions for run in runs)):
            for run in runs:
                own = [pid for pid in sessions if sessions[pid] in run.sessions]
                started = {sessions.get(child) for pid in own for child in LISTING.descendants(pid)}
                run.sessions |= unclaimed & started
                unclaimed -= run.sessions
            if runs:
                runs[-1].sessions |= unclaimed
        alive = [*filter(LISTING.is_alive, sessions)]
        return {key: [pid for pid in alive if sessions[pid] in run.sessions] for key, run in self._by_key.items()}

    def _new_run(self) -> Run:
        context = self._context._replace(handlers=list(self._context.handlers))
        for index, settings in enumerate(self._settings):
            if not (handler := self._shared.get(index)):
                self.handlers.append(handler := settings.start(context))
                if not handler.is_for_one_run:
                    self._shared[index] = handler
            context.handlers.append(handler)
        self.chain = chained(self.handlers)
        return Run(context.handlers)
