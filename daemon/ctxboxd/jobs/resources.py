"""The long-lived parts that all jobs share."""

import math
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

from ctxboxd.config.scope import ScopeResolver
from ctxboxd.history.tracker import History
from ctxboxd.jobs.handlers import SUPERVISOR_MODULES
from ctxboxd.jobs.prepare import Preparer
from ctxboxd.jobs.queue import JobQueue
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

    def __init__(self, scopes: ScopeResolver, runs: RunStore, cgroups: str) -> None:
        self.scopes = scopes
        self.runs = runs
        self.queue = JobQueue()
        self.checker = ScriptChecker()
        self.launcher = Launcher(cgroups, SUPERVISOR_MODULES)
        self.scratch = ScratchFolders(scopes.paths, self.launcher.capture)
        self.preparer = Preparer(scopes, self.scratch)
        self.standbys = Standbys(self.launcher, self.scratch, self.preparer)
        self.history = History()
        self.networks = ProjectNetworks()
        # Preparing can wait on other programs, so it mustn't take the threads that every call needs.
        self.threads = trio.CapacityLimiter(math.inf)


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
            return await self.workers.run(check, *arguments, owner=check.__name__)
        raise Refusal(
            f"The script couldn't be checked against the rules in {_CHECK_SECONDS} s. Split it up, or try again."
        )

    def run_from_thread(self, code: str, check: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(code) <= _MAX_SCRIPT_CHARS_IN_THREAD:
            return check(*arguments)
        return trio.from_thread.run(lambda: self.run(code, check, *arguments))
