"""The composition root: every long-lived part is made here, once."""

import os
import socket
from collections.abc import AsyncIterator

import trio

from ctxbox.paths import Paths
from ctxboxd.chores import kept_going
from ctxboxd.config.store import PROJECT_FILE, ConfigStore
from ctxboxd.installation import Installation
from ctxboxd.jobs.backends import Backends
from ctxboxd.jobs.background import Background
from ctxboxd.jobs.jobs import Jobs
from ctxboxd.jobs.process import Launcher
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.retention import Retention, WaryClock
from ctxboxd.jobs.runner import Runner
from ctxboxd.jobs.scope import Place, Scopes
from ctxboxd.jobs.setup import Setups
from ctxboxd.jobs.staging import Stage
from ctxboxd.jobs.standby import Standbys
from ctxboxd.knowledge.library import Library
from ctxboxd.memory import keep_trimmed
from ctxboxd.rpc.lifetime import Lifetime
from ctxboxd.rpc.listener import Claim
from ctxboxd.rpc.server import Server
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.usage import Usage
from ctxboxd.runtimes.detect import RuntimeCache
from ctxboxd.tools.base import Services
from ctxboxd.watching import FolderWatcher
from ctxboxd.workers.checker import Checker
from ctxboxd.workers.pool import WorkerPool


class Daemon:
    def __init__(self, paths: Paths, claim: Claim, cgroups: str) -> None:
        self._paths = paths
        self._lifetime = Lifetime()
        self._launcher = Launcher(cgroups)
        self._stage = Stage(paths, self._launcher)
        self._runtimes = RuntimeCache()
        self._standbys = Standbys()
        self._watcher = FolderWatcher(self._files_changed)
        config = ConfigStore(paths)
        backends = Backends(self._stage, f"{paths.data}/masks")
        setups = Setups(self._stage, backends, self._runtimes)
        scopes = Scopes(paths, config, self._watch_from_thread)
        queue, runs = JobQueue(), RunStore(scopes.projects_dir)
        clock, checker = WaryClock(), Checker()
        self._retention = Retention(runs, config, clock)
        jobs = Jobs(
            Runner(self._stage, setups, self._standbys, checker), queue, scopes, runs, self._retention
        )
        self._services = Services(
            paths=paths,
            config=config,
            scopes=scopes,
            backends=backends,
            setups=setups,
            queue=queue,
            jobs=jobs,
            background=Background(jobs, self._lifetime.working),
            checker=checker,
            installation=Installation(),
            clock=clock,
            cgroups=cgroups,
            runs=runs,
            standbys=self._standbys,
            library=Library(f"{paths.data}/models"),
            usage=Usage(f"{paths.data}/usage.json"),
            digest_workers=WorkerPool(min(os.cpu_count() or 1, 4)),
            pattern_workers=WorkerPool(4, share=3),
        )
        self._server = Server(self._services, self._lifetime, claim)
        self._search_folders: set[str] = set()

    async def run(self, listener: socket.socket, signals: AsyncIterator[int]) -> None:
        await self._launcher.warm_up()
        await trio.to_thread.run_sync(self._stage.clear_leftovers)
        self._watch([])
        services = self._services
        async with trio.open_nursery() as chores:
            chores.start_soon(self._obey, signals)
            for chore in (
                keep_trimmed,
                self._watcher.run,
                self._retention.run,
                self._standbys.run,
                services.usage.keep_saved,
                services.library.run,
                services.background.run,
                services.digest_workers.retire_idle,
                services.pattern_workers.retire_idle,
                services.checker.retire_idle,
            ):
                chores.start_soon(kept_going, chore)
            await self._server.serve(listener)
            chores.cancel_scope.cancel()
        self._launcher.close()

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        """The first signal lets running jobs finish; a second ends them."""
        async for _ in signals:
            if self._lifetime.leaving.is_set():
                self._lifetime.stop()
            self._lifetime.drain()

    def _watch_from_thread(self, places: list[Place]) -> None:
        trio.from_thread.run_sync(self._watch, places)

    def _watch(self, places: list[Place]) -> None:
        entries = {folder for _, search_path in places for folder in search_path.split(":")}
        self._search_folders = {folder for folder in entries if folder.startswith("/")}
        self._watcher.watch([self._paths.config_dir, *(root for root, _ in places), *self._search_folders])

    async def _files_changed(self, paths: set[str]) -> None:
        if any(path.rpartition("/")[0] in self._search_folders for path in paths):
            self._runtimes.forget()
        if any(path == self._paths.config_file or path.endswith(f"/{PROJECT_FILE}") for path in paths):
            self._standbys.discard_all()
            await self._server.reload()
