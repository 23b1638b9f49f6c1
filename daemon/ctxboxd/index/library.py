"""Keeps the knowledge bases of recently used projects open. SQLite is imported only when the first is opened."""

import importlib
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import trio

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.git.config import config_variables
from ctxboxd.index.sources import Permission
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.support.background import run_forever, run_logged
from ctxboxd.support.errors import first_cause
from ctxboxd.support.files import real_path
from ctxboxd.support.workers import WorkerPool

if TYPE_CHECKING:
    from ctxboxd.index.knowledge_base import KnowledgeBase

T = TypeVar("T")

_MAX_OPEN = 16


def _indexed_by_the_user(scope: Scope, gate: ReadGate) -> list[str]:
    """Returns the sources that are closed to jobs. Only the user can add such a one, and it stays searchable."""
    from ctxboxd.index.store import saved_sources

    # A path that jobs can reach may have become a link to anywhere, so it opens nothing.
    locations = (source.location for source in saved_sources(f"{scope.data}/knowledge.db"))
    return [real_path(path) for path in locations if gate.is_in_closed_home(path)]


class Library:
    """Lends each call its project's knowledge base. It owns the workers that all projects share."""

    def __init__(self, scopes: ScopeResolver) -> None:
        self._scopes = scopes
        self._embedding = WorkerPool(1, niceness=19)
        self._querying = WorkerPool(1, niceness=0, idle_seconds=120)
        self._workers = WorkerPool(3, niceness=10, idle_seconds=60, share=2)
        # By each project's data folder. The least recently used comes first.
        self._open: dict[str, KnowledgeBase] = {}
        self._in_use: list[str] = []
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            for pool in (self._workers, self._embedding, self._querying):
                self._nursery.start_soon(run_forever, pool.retire_idle)
            await trio.sleep_forever()

    async def use(
        self, scope: Scope, work: Callable[["KnowledgeBase", Permission], Awaitable[T]], is_exact: bool = True
    ) -> tuple[T, list[str]]:
        """Returns the result of `work`, and the base's warnings.

        A damaged or outdated store is repaired, and `work` is done again. `is_exact` is as for `read_gate`.
        """
        allowed = await trio.to_thread.run_sync(self._permission, scope, is_exact)
        if scope.data not in self._open:
            await self._close_moved()
        with self._opened(scope.data) as base:
            model = scope.settings.search.model
            # A folder becomes an absolute path; anything else is a name on Hugging Face.
            if model and model.startswith(("/", "~", ".")):
                model = scope.absolute_path(model, ".")
            base.semantic.use(model, scope.caller.env)
            base.syncer(allowed)
            generation = base.generation
            try:
                result = await work(base, allowed)
            except Exception as error:
                if not await base.recover(first_cause(error), generation, allowed):
                    raise
                result = await work(base, allowed)
            return result, base.take_notes(allowed)

    async def _close_moved(self) -> None:
        """Closes the bases whose folders are gone, so that a renamed project's store isn't open under two paths."""
        for folder in [name for name in self._open if name not in self._in_use]:
            if await trio.to_thread.run_sync(os.path.isdir, folder):
                continue
            if moved := self._open.pop(folder, None):
                moved.lifetime.cancel()
                await trio.to_thread.run_sync(moved.reader.close)

    def _permission(self, scope: Scope, is_exact: bool = True) -> Permission:
        """Reads the caller's rules. Call this from a thread."""
        # This import is slow, so it is made here and not on the event loop.
        importlib.import_module("ctxboxd.index.knowledge_base")
        gate = self._scopes.read_gate(scope, is_exact)
        return Permission(
            gate=gate.showing(_indexed_by_the_user(scope, gate)),
            max_file_bytes=scope.settings.limits.indexed_file_bytes,
            workspace=scope.workspace,
            home=scope.caller.home,
            git_env=config_variables(scope.caller.env),
            renewed=lambda: self._permission(self._scopes.with_current_rules(scope)),
        )

    def vectors_in_use(self, folder: str) -> str | None:
        """Returns the path of the vectors that a project's model uses now, if its base is open."""
        return base.semantic.vectors if (base := self._open.get(folder)) else None

    @staticmethod
    def source_names(folder: str) -> list[str]:
        """Returns the newest sources' names, or none if the store can't be read. Call this from a thread."""
        if not os.path.exists(f"{folder}/knowledge.db"):
            return []
        from ctxboxd.index.store import read_names

        return read_names(f"{folder}/knowledge.db")

    @contextmanager
    def _opened(self, folder: str) -> Iterator["KnowledgeBase"]:
        from ctxboxd.index.knowledge_base import KnowledgeBase
        from ctxboxd.index.semantic import ModelWorkers

        assert self._nursery is not None
        if folder not in self._open:
            model_workers = ModelWorkers(self._embedding, self._querying, f"{self._scopes.paths.data}/models")
            self._open[folder] = KnowledgeBase(folder, self._workers, model_workers)
            self._nursery.start_soon(run_logged, self._open[folder].run)
        self._open[folder] = self._open.pop(folder)
        self._in_use.append(folder)
        try:
            yield self._open[folder]
        finally:
            self._in_use.remove(folder)
            for idle in [name for name in list(self._open)[:-_MAX_OPEN] if name not in self._in_use]:
                self._open.pop(idle).lifetime.cancel()
