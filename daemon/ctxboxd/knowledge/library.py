"""The knowledge bases that the daemon has open. SQLite is loaded when the first one is."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import trio

from ctxboxd.chores import contained, kept_going
from ctxboxd.workers.pool import WorkerPool

if TYPE_CHECKING:
    from ctxboxd.knowledge.base import KnowledgeBase

_MOST_OPEN = 16


class Library:
    def __init__(self, models_dir: str) -> None:
        self._models_dir = models_dir
        self._embedding = WorkerPool(1, niceness=19)
        self._querying = WorkerPool(1, niceness=0, idle_seconds=120)
        self._workers = WorkerPool(3, niceness=10, idle_seconds=60, share=2)
        # Least recently used first.
        self._open: dict[str, tuple[KnowledgeBase, trio.CancelScope]] = {}
        self._in_use: list[str] = []
        self._nursery: trio.Nursery | None = None
        self._loaded = False

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            for pool in (self._workers, self._embedding, self._querying):
                self._nursery.start_soon(kept_going, pool.retire_idle)
            await trio.sleep_forever()

    async def load(self) -> None:
        if not self._loaded:
            for module in ("base", "documents"):
                await trio.to_thread.run_sync(importlib.import_module, f"ctxboxd.knowledge.{module}")
            self._loaded = True

    @staticmethod
    def source_names(folder: str) -> list[str]:
        """Blocks. A store that can't be read has none."""
        if not os.path.exists(f"{folder}/knowledge.db"):
            return []
        from ctxboxd.knowledge.store import read_names

        return read_names(f"{folder}/knowledge.db")

    @contextmanager
    def opened(self, folder: str) -> Iterator["KnowledgeBase"]:
        """After `load`."""
        from ctxboxd.knowledge.base import KnowledgeBase
        from ctxboxd.knowledge.semantic import Engines

        assert self._nursery is not None
        if folder not in self._open:
            engines = Engines(self._embedding, self._querying, self._models_dir)
            self._open[folder] = KnowledgeBase(folder, self._workers, engines), trio.CancelScope()
            self._nursery.start_soon(contained, self._keep, *self._open[folder])
        self._open[folder] = self._open.pop(folder)
        self._in_use.append(folder)
        try:
            yield self._open[folder][0]
        finally:
            self._in_use.remove(folder)
            for idle in [name for name in list(self._open)[:-_MOST_OPEN] if name not in self._in_use]:
                self._open.pop(idle)[1].cancel()

    @staticmethod
    async def _keep(base: "KnowledgeBase", scope: trio.CancelScope) -> None:
        with scope:
            await kept_going(base.run)
        await trio.to_thread.run_sync(base.reader.close)
