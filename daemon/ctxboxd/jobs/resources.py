"""What all jobs share."""

import math

import trio

from ctxboxd.config.scope import Scopes
from ctxboxd.history.tracker import History
from ctxboxd.jobs.handlers import SUPERVISOR_MODULES
from ctxboxd.jobs.prepare import Preparer
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.script_checker import Checker
from ctxboxd.jobs.standby import Standbys
from ctxboxd.network.ports import ProjectNetworks
from ctxboxd.runs.store import RunStore
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Launcher


class JobResources:
    def __init__(self, scopes: Scopes, runs: RunStore, cgroups: str) -> None:
        self.scopes, self.runs = scopes, runs
        self.queue, self.checker, self.launcher = JobQueue(), Checker(), Launcher(cgroups, SUPERVISOR_MODULES)
        self.scratch = ScratchFolders(scopes.paths, self.launcher.capture)
        self.preparer = Preparer(scopes, self.scratch)
        self.standbys = Standbys(self.launcher, self.scratch, self.preparer)
        self.history = History()
        self.networks = ProjectNetworks()
        # Preparing can wait on other programs, so it mustn't take the threads that every call needs.
        self.threads = trio.CapacityLimiter(math.inf)
