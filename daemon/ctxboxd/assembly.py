"""The composition root: every long-lived part is made here, once."""

import socket
from collections.abc import AsyncIterator
from functools import partial

import trio

from ctxbox.paths import Paths
from ctxboxd.config.scope import Scopes, Visit
from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.index.library import Library
from ctxboxd.jobs.background_jobs import BackgroundJobs
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sessions.sessions import Sessions
from ctxboxd.rpc.lifetime import Lifetime
from ctxboxd.rpc.listener import Claim
from ctxboxd.rpc.server import Server
from ctxboxd.runs.reply_workers import ReplyWorkers
from ctxboxd.runs.retention import keep_pruned
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.usage import Usage
from ctxboxd.support.background import restarting
from ctxboxd.support.memory import keep_trimmed
from ctxboxd.support.watching import FolderWatcher
from ctxboxd.tools.housekeeping import keep_bounded
from ctxboxd.tools.operation import Services


class Daemon:
    """The running daemon: its services, its server, and the chores that no call waits for."""

    def __init__(self, paths: Paths, claim: Claim, cgroups: str) -> None:
        self._paths = paths
        self._lifetime = Lifetime()
        self._watcher = FolderWatcher(self._files_changed)
        self._search_folders: set[str] = set()
        scopes = Scopes(paths, lambda places: trio.from_thread.run_sync(self._watch, places))
        runs = RunStore(paths.projects)
        jobs = JobResources(scopes, runs, cgroups)
        self._services = Services(
            scopes=scopes,
            jobs=jobs,
            sessions=Sessions(jobs),
            background=BackgroundJobs(self._lifetime.working),
            runs=runs,
            replies=ReplyWorkers(),
            library=Library(scopes),
            usage=Usage(f"{paths.data}/usage.json"),
        )
        self._server = Server(self._services, self._lifetime, claim)

    async def run(self, listener: socket.socket, signals: AsyncIterator[int]) -> None:
        services, jobs = self._services, self._services.jobs
        await jobs.launcher.ensure_running()
        await trio.to_thread.run_sync(jobs.scratch.clear_leftovers)
        self._watch([])
        async with trio.open_nursery() as chores:
            chores.start_soon(self._obey, signals)
            chores.start_soon(restarting, partial(keep_pruned, services.runs, services.scopes.config))
            for chore in (keep_trimmed, services.usage.keep_saved, partial(keep_bounded, services)):
                chores.start_soon(restarting, chore)
            for part in (
                self._watcher,
                jobs.standbys,
                services.library,
                services.background,
                services.sessions,
            ):
                chores.start_soon(restarting, part.run)
            for pool in (services.replies.digests, services.replies.patterns, jobs.checker.workers):
                chores.start_soon(restarting, pool.retire_idle)
            await self._server.serve(listener)
            chores.cancel_scope.cancel()
        jobs.launcher.close()

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        """The first signal lets running jobs finish; a second ends them."""
        async for _ in signals:
            if self._lifetime.leaving.is_set():
                self._lifetime.stop()
            self._lifetime.drain()

    def _watch(self, places: list[Visit]) -> None:
        entries = {folder for _, search_path in places for folder in search_path.split(":")}
        self._search_folders = {folder for folder in entries if folder.startswith("/")}
        self._watcher.watch([self._paths.config_dir, *(root for root, _ in places), *self._search_folders])

    async def _files_changed(self, paths: set[str]) -> None:
        if any(path.rpartition("/")[0] in self._search_folders for path in paths):
            self._services.jobs.preparer.runtimes.forget()
        if any(path == self._paths.config_file or path.endswith(f"/{PROJECT_FILE}") for path in paths):
            self._services.jobs.standbys.discard_all()
            await self._server.reload()
