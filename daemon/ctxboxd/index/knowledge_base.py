"""One project's index: its store, its search by meaning, and a `Syncer` for each checkout that uses it."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from ctxboxd.index import store, writer
from ctxboxd.index.backlog import Wanted
from ctxboxd.index.first_search import IN_HOME, NotIndexed
from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.hits import QueryHits
from ctxboxd.index.reader import MAX_SEARCHES, StoreReader
from ctxboxd.index.semantic import ModelWorkers, SemanticSearch
from ctxboxd.index.sources import Permission, Source, check_source_name
from ctxboxd.index.store import Damaged, Outdated
from ctxboxd.index.sync import Lag, Syncer, SyncResult
from ctxboxd.support.background import run_forever, run_logged
from ctxboxd.support.errors import Refusal
from ctxboxd.support.workers import WorkerPool

log = logging.getLogger(__name__)

_MAX_SYNCERS = 32
_NOT_ERASED = "warning: the index couldn't be rewritten, so the text may still be on disk. Free some space, then purge."

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class KnowledgeBase:
    def __init__(self, folder: str, workers: WorkerPool, model_workers: ModelWorkers) -> None:
        self.path = f"{folder}/{store.FILE_NAME}"
        self.reader = StoreReader(self.path)
        self.lifetime = trio.CancelScope()
        # The warnings for the next reply, as an ordered set.
        self.notes: dict[str, None] = {}
        # How often the store has been set aside or migrated.
        self.generation = 0
        self._recovering, self._starting = trio.Lock(), trio.Lock()
        self._searching = trio.CapacityLimiter(MAX_SEARCHES)
        self._workers = workers
        self.semantic = SemanticSearch(self.path, model_workers)
        self._source_locks: dict[str, trio.Lock] = {}
        # The syncers, by their checkouts' roots. The least recently used comes first.
        self._syncers: dict[str, Syncer] = {}
        self._new_roots, self._roots_to_start = trio.open_memory_channel[str](_MAX_SYNCERS * 100)

    async def run(self) -> None:
        """Does the background work until `lifetime` is cancelled, and then closes the store."""
        with self.lifetime:
            await run_forever(self._run_tasks)
        await trio.to_thread.run_sync(self.reader.close)

    async def _run_tasks(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.semantic.run)
            async for root in self._roots_to_start:
                if root in self._syncers:
                    nursery.start_soon(run_logged, self._run_syncer, root, self._syncers[root])

    async def _run_syncer(self, root: str, syncer: Syncer) -> None:
        try:
            with syncer.lifetime:
                await syncer.run()
                await self.tidy()
        finally:
            if self._syncers.get(root) is syncer:
                del self._syncers[root]

    def syncer(self, allowed: Permission) -> Syncer:
        """Returns the syncer of the caller's checkout, and starts one if there is none."""
        if (syncer := self._syncers.pop(allowed.root, None)) is None:
            syncer = Syncer(self, allowed)
            self._new_roots.send_nowait(allowed.root)
        self._syncers[allowed.root] = syncer
        for oldest in [*self._syncers][:-_MAX_SYNCERS]:
            self._syncers.pop(oldest).lifetime.cancel()
        syncer.use_rules(allowed)
        return syncer

    async def sources(self, allowed: Permission) -> list[Source]:
        """Returns the sources, and sees to it that the caller's checkout follows them."""
        sources = await trio.to_thread.run_sync(self.reader.sources_if_any)
        self.syncer(allowed).expect(sources)
        return sources

    async def index_the_project(self, allowed: Permission) -> NotIndexed | None:
        """Starts to index a project that has no source, or returns why it doesn't."""
        if not allowed.workspace.writable:
            return IN_HOME
        source = Source(name=".", kind="folder", location=allowed.root, within=".")
        async with self._starting:
            # Another call may have got here first, or be indexing the project with options of its own.
            if await self.sources(allowed) or (lock := self.source_lock(source.name)).locked():
                return None
            async with lock:
                # This creates the store, with the sources that a deleted one had.
                if await trio.to_thread.run_sync(self.reader.sources):
                    self.syncer(allowed).mark_stale()
                elif refusal := await self.syncer(allowed).start_with_the_project(source):
                    return refusal
        await self._after_change(sources_changed=True)
        return None

    async def search(
        self, wanted: Wanted, limit: int, allowed: Permission, since: float
    ) -> tuple[list[QueryHits], Lag | None]:
        """Returns each query's hits, and how far the index was behind. `since` is when the caller began to wait."""
        search_store = partial(self.reader.search, *wanted, limit, allowed, self.semantic.rerank)
        syncer = self.syncer(allowed)
        lag = await syncer.catch_up(wanted, since)
        found, stale = await trio.to_thread.run_sync(search_store, limiter=self._searching)
        if stale and not lag:
            for name, paths in stale.items():
                syncer.mark_changed(name, paths)
            if not (lag := await syncer.catch_up()):
                found, _ = await trio.to_thread.run_sync(search_store, limiter=self._searching)
        return found, lag

    async def write(
        self, function: Callable[[str, *Arguments], T], *arguments: *Arguments, size: int | None = None
    ) -> T:
        """Calls a function of `writer` on this store, in a worker. `size` is the bytes that it will index."""
        return await self._workers.run(function, self.path, *arguments, owner=self.path, size=size)

    async def put_text(self, source: Source, data: bytes, media_type: str = "", charset: str | None = None) -> None:
        """Replaces a source with one document, such as a text or a downloaded page."""
        async with self._changing(source.name):
            replaced = await trio.to_thread.run_sync(self.reader.sources, source.name)
            await self.write(writer.put_text, source, data, media_type, charset, size=len(data))
        await self._after_change(sources_changed=any(old.is_on_disk for old in replaced))

    async def put_content(self, content: str, name: str | None, chunk_size: int) -> tuple[Source, SyncResult]:
        """Indexes a text that the caller gave. Without a name, it is named after its hash."""
        data = content.encode()
        name = name or f"text-{(await trio.to_thread.run_sync(hashlib.sha256, data)).hexdigest()[:8]}"
        check_source_name(name)
        source = Source(name=name, kind="text", encoding="utf-8", chunk_size=chunk_size, indexed=time.time())
        try:
            await self.put_text(source, data)
        except Unreadable as why:
            raise Refusal(f"Nothing was indexed: the content is {why}.") from None
        return source, SyncResult(changed=1, removed=0, skipped={})

    async def purge_as_asked(self, name: str, everything: bool, root: str) -> int:
        """Purges the source that a user named, or all, and returns how many. A name must exist even with all."""
        sources = await trio.to_thread.run_sync(self.reader.sources)
        named = [source for source in sources if source.is_called(name, root)]
        if name and not named:
            raise Refusal(f"There is no source {name[:200]!r}, so nothing was removed. `ctxbox sources` lists them.")
        chosen = sources if everything else named
        await self.purge([source.name for source in chosen])
        if everything:
            await trio.to_thread.run_sync(store.remove_set_aside, os.path.dirname(self.path))
        return len(chosen)

    async def purge(self, names: list[str]) -> None:
        """Removes these sources, and erases their text from the disk."""
        async with AsyncExitStack() as locks:
            for name in sorted(set(names)):
                await locks.enter_async_context(self._changing(name))
            if not await self.write(writer.purge, names):
                self.notes[_NOT_ERASED] = None
        await self._after_change(sources_changed=True)

    async def sync(self, source: Source, allowed: Permission, report: Callable[[str], None]) -> SyncResult:
        """Indexes a file or a folder in the caller's checkout now, and in the other checkouts soon."""
        own = self.syncer(allowed)
        async with self._changing(source.name):
            try:
                return await own.sync(source, report)
            finally:
                for other in self._syncers.values():
                    if other is not own:
                        other.forget(source.name)
                # If the store is damaged or outdated, the sync's own error says so.
                with trio.CancelScope(shield=True), suppress(Damaged, Outdated):
                    await self._after_change(sources_changed=True)

    def source_lock(self, name: str) -> trio.Lock:
        """Returns the lock that must be held to change a source, in any checkout."""
        self._source_locks = {key: lock for key, lock in self._source_locks.items() if lock.locked()}
        return self._source_locks.setdefault(name, trio.Lock())

    def _changing(self, name: str) -> trio.Lock:
        """Returns a source's lock for replacing or removing it, and ends the background work that may hold the lock."""
        for syncer in self._syncers.values():
            syncer.forget(name)
        return self.source_lock(name)

    async def _after_change(self, sources_changed: bool) -> None:
        """Wakes the background work. `sources_changed` says that a file or folder may have been added or removed."""
        if sources_changed:
            await trio.to_thread.run_sync(self.reader.save_source_list)
        for syncer in self._syncers.values():
            syncer.sources_changed()
        self.semantic.wake()

    async def tidy(self) -> None:
        """Forgets the files of worktrees that are gone, and empties the write-ahead log."""
        if await trio.to_thread.run_sync(self.reader.exists):
            for source, checkout in await trio.to_thread.run_sync(self.reader.deleted_worktrees):
                async with self.source_lock(source):
                    await self.write(writer.forget_checkout, source, checkout)
            await trio.to_thread.run_sync(writer.checkpoint, self.path)

    async def recover(self, error: BaseException, generation: int, allowed: Permission) -> bool:
        """Migrates an old store, or replaces a damaged one. Returns whether work begun at `generation` may try again.

        When several calls meet the same damage, one repairs it. The others may fail in any way meanwhile.
        """
        with trio.CancelScope(shield=True):
            async with self._recovering:
                if isinstance(error, Damaged | Outdated) and generation == self.generation:
                    await self._migrate_or_replace(error, allowed)
                    for syncer in self._syncers.values():
                        syncer.mark_stale()
                    self.generation += 1
        return generation != self.generation

    async def _migrate_or_replace(self, error: BaseException, allowed: Permission) -> None:
        if isinstance(error, Outdated):
            try:
                await self.write(writer.migrate, await trio.to_thread.run_sync(allowed.all_checkouts))
                await trio.to_thread.run_sync(self.reader.save_source_list)
                return
            except Damaged as damage:
                error = damage
        aside = await trio.to_thread.run_sync(self.reader.replace_damaged)
        note = (
            f"{error} It was set aside as {os.path.basename(aside)}. "
            "Files and folders are indexed again; text and pages must be given again."
        )
        log.warning("%s", note)
        self.notes[f"warning: {note}"] = None

    def take_notes(self, allowed: Permission) -> list[str]:
        """Returns the warnings for this caller's reply. All but a failed refresh are given only once."""
        notes, self.notes = list(self.notes), {}
        if warning := self.syncer(allowed).failure_warning:
            notes.append(warning)
        return notes
