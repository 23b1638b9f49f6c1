"""The composition root: every long-lived part is made here, once."""

import socket
from collections.abc import AsyncIterator
from functools import partial

import trio

from ctxbox.paths import Paths
from ctxboxd.config.scope import RecentWorkspace, ScopeResolver
from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.history.histories import Histories
from ctxboxd.housekeeping import Housekeeper
from ctxboxd.index.library import Library
from ctxboxd.jobs.background_jobs import BackgroundJobs
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.session import Sessions
from ctxboxd.jobs.shell.conversations import Shells
from ctxboxd.rpc.lifetime import Lifetime
from ctxboxd.rpc.listener import DaemonLock
from ctxboxd.rpc.server import Server
from ctxboxd.runs.replies import ReplyWorkers
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.usage import Usage
from ctxboxd.support.background import make_way_for_quick_threads, run_forever, trim_heap_periodically
from ctxboxd.support.watching import FolderWatcher
from ctxboxd.tools.callers import Callers
from ctxboxd.tools.operation import Services


class Daemon:
    """The running daemon: its services, its server, and the background tasks that no call waits for."""

    def __init__(self, paths: Paths, lock: DaemonLock, cgroups: str) -> None:
        self._paths = paths
        self._lifetime = Lifetime()
        self._watcher = FolderWatcher(self._files_changed)
        # The folders on the PATH of recent callers.
        self._search_folders: set[str] = set()
        runs = RunStore(paths.projects)
        scopes = ScopeResolver(paths, lambda visits: trio.from_thread.run_sync(self._watch, visits), runs.is_writing)
        history = Histories(scopes, runs)
        jobs = JobResources(scopes, runs, history, cgroups)
        sessions = Sessions(jobs)
        shells = Shells(jobs, self._lifetime.working)
        library = Library(scopes)
        self._services = Services(
            scopes=scopes,
            callers=Callers(paths.data),
            jobs=jobs,
            sessions=sessions,
            background=BackgroundJobs(self._lifetime.working, runs),
            shells=shells,
            runs=runs,
            history=history,
            replies=ReplyWorkers(),
            library=library,
            housekeeper=Housekeeper(jobs, sessions, shells, library),
            usage=Usage(f"{paths.data}/usage.json"),
        )
        self._server = Server(self._services, self._lifetime, lock)

    async def run(self, listener: socket.socket, signals: AsyncIterator[int]) -> None:
        services, jobs = self._services, self._services.jobs
        await jobs.launcher.ensure_running()
        await trio.to_thread.run_sync(jobs.scratch.clear_leftovers)
        self._watch([])
        tasks = (
            services.housekeeper.keep_runs_pruned,
            services.housekeeper.keep_caches_pruned,
            services.housekeeper.keep_tmp_trimmed,
            trim_heap_periodically,
            partial(make_way_for_quick_threads, trio.to_thread.current_default_thread_limiter()),
            partial(make_way_for_quick_threads, self._server.hooks.threads),
            services.usage.keep_saved,
            self._watcher.run,
            jobs.standbys.run,
            services.library.run,
            services.background.run,
            services.sessions.run,
            services.shells.run,
            services.replies.digests.retire_idle,
            services.replies.patterns.retire_idle,
            jobs.checker.workers.retire_idle,
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._handle_signals, signals)
            for task in tasks:
                nursery.start_soon(run_forever, task)
            await self._server.serve(listener)
            nursery.cancel_scope.cancel()
        jobs.launcher.close()

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        """The first signal lets running jobs finish; a second ends them."""
        async for _ in signals:
            if self._lifetime.leaving.is_set():
                self._lifetime.stop()
            self._lifetime.drain()

    def _watch(self, visits: list[RecentWorkspace]) -> None:
        """Watches the user's settings, and the workspace and PATH of each recent call."""
        entries = {folder for _, search_path in visits for folder in search_path.split(":")}
        self._search_folders = {folder for folder in entries if folder.startswith("/")}
        self._watcher.watch([self._paths.config_dir, *(root for root, _ in visits), *self._search_folders])

    async def _files_changed(self, paths: set[str]) -> None:
        if any(path.rpartition("/")[0] in self._search_folders for path in paths):
            self._services.jobs.preparer.forget()
        if any(path == self._paths.config_file or path.endswith(f"/{PROJECT_FILE}") for path in paths):
            self._services.jobs.standbys.discard_all()
            await self._server.reload()
