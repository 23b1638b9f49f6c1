"""One project's knowledge base: its store, and a follower for each checkout that uses it."""

import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from ctxboxd.index import store, writer
from ctxboxd.index.hits import Found
from ctxboxd.index.migration import migrate
from ctxboxd.index.permission import Permission
from ctxboxd.index.reader import MOST_SEARCHES, Reader
from ctxboxd.index.semantic import ModelWorkers, SemanticSearch
from ctxboxd.index.store import Damaged, Outdated, Source
from ctxboxd.index.sync import PATIENCE_SECONDS, Follower, Synced
from ctxboxd.support.background import logging_errors
from ctxboxd.support.workers import WorkerPool

log = logging.getLogger(__name__)

_MOST_FOLLOWED = 8
_NOT_ERASED = (
    "warning: the index couldn't be rewritten, so the text may still be on disk. Free some space, then purge."
)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class KnowledgeBase:
    """One project's index. Calls search and add to it."""

    def __init__(self, folder: str, workers: WorkerPool, model_workers: ModelWorkers) -> None:
        self.path = f"{folder}/{store.FILE_NAME}"
        self.reader = Reader(self.path)
        # The keys are the warnings for the next reply.
        self.notes: dict[str, None] = {}
        # How often the store has been set aside or migrated.
        self.generation = 0
        self._recovering = trio.Lock()
        self._searching = trio.CapacityLimiter(MOST_SEARCHES)
        self._workers = workers
        self.semantic = SemanticSearch(self.path, model_workers)
        self._turns: dict[str, trio.Lock] = {}
        # By their checkouts' roots. The least recently used comes first.
        self._followers: dict[str, tuple[Follower, trio.CancelScope]] = {}
        self._new_followers = trio.open_memory_channel[str](_MOST_FOLLOWED * 100)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.semantic.run)
            async for root in self._new_followers[1]:
                if root in self._followers:
                    nursery.start_soon(logging_errors, self._follow, root, *self._followers[root])

    async def _follow(self, root: str, follower: Follower, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await follower.run()
                await self.tidy()
        finally:
            if self._followers.get(root) == (follower, scope):
                del self._followers[root]

    def follower(self, allowed: Permission) -> Follower:
        if (known := self._followers.pop(allowed.root, None)) is None:
            known = Follower(self, allowed), trio.CancelScope()
            self._new_followers[0].send_nowait(allowed.root)
        self._followers[allowed.root] = known
        for root in [*self._followers][:-_MOST_FOLLOWED]:
            self._followers.pop(root)[1].cancel()
        known[0].follow(allowed)
        return known[0]

    async def search(
        self, queries: list[str], source: str | None, limit: int, allowed: Permission
    ) -> tuple[list[Found], bool]:
        """Gives the hits, and whether all known changes had been taken in."""
        look = partial(self.reader.search, queries, source, limit, allowed, self.semantic.rerank)
        follower = self.follower(allowed)
        is_fresh = await follower.freshen()
        found, stale = await trio.to_thread.run_sync(look, limiter=self._searching)
        if stale:
            for name, paths in stale.items():
                follower.mark_changed(name, paths)
            if is_fresh := await follower.freshen(PATIENCE_SECONDS if is_fresh else 0):
                found, _ = await trio.to_thread.run_sync(look, limiter=self._searching)
        return found, is_fresh

    async def write(self, function: Callable[[str, *Arguments], T], *arguments: *Arguments) -> T:
        return await self._workers.run(function, self.path, *arguments, owner=self.path)

    async def put_text(
        self, source: Source, data: bytes, media_type: str = "", charset: str | None = None
    ) -> None:
        async with self.turn(source.name):
            replaced = await trio.to_thread.run_sync(self.reader.sources, source.name)
            await self.write(writer.put_text, source, data, media_type, charset)
        await self._changed(relist=any(old.is_on_disk for old in replaced))

    async def define(self, source: Source) -> None:
        await self.write(writer.define, source)

    async def purge(self, names: list[str]) -> None:
        async with AsyncExitStack() as turns:
            for name in sorted(set(names)):
                await turns.enter_async_context(self.turn(name))
            if not await self.write(writer.purge, names):
                self.notes[_NOT_ERASED] = None
        await self._changed(relist=True)

    async def sync(self, source: Source, allowed: Permission, report: Callable[[str], None]) -> Synced:
        own = self.follower(allowed)
        async with self.turn(source.name):
            try:
                return await own.sync(source, report)
            finally:
                for other, _ in self._followers.values():
                    if other is not own:
                        other.mark_stale({source.name})
                with trio.CancelScope(shield=True), suppress(Damaged, Outdated):
                    await self._changed(relist=True)

    def turn(self, name: str) -> trio.Lock:
        """Whoever changes a source, in any checkout, holds this."""
        self._turns = {key: lock for key, lock in self._turns.items() if lock.locked()}
        return self._turns.setdefault(name, trio.Lock())

    async def _changed(self, relist: bool) -> None:
        listed = await trio.to_thread.run_sync(self.reader.write_list) if relist else None
        for follower, _ in self._followers.values():
            if listed is not None:
                follower.keep_only(listed)
            follower.tidy_soon()
        self.semantic.wake()

    async def tidy(self) -> None:
        """Forgets the files of worktrees that are gone, and empties the write-ahead log."""
        if await trio.to_thread.run_sync(self.reader.exists):
            for source, checkout in await trio.to_thread.run_sync(self.reader.abandoned):
                async with self.turn(source):
                    await self.write(writer.forget_checkout, source, checkout)
            await trio.to_thread.run_sync(writer.tidy, self.path)

    async def recover(self, error: BaseException, generation: int, allowed: Permission) -> bool:
        """Migrates an old store, or replaces a damaged one. Says whether work begun at `generation` may try again.

        Of several calls that meet the same damage, one acts, and the rest may fail in any way meanwhile.
        """
        with trio.CancelScope(shield=True):
            async with self._recovering:
                if isinstance(error, Damaged | Outdated) and generation == self.generation:
                    await self._put_right(error, allowed)
                    for follower, _ in self._followers.values():
                        follower.mark_stale()
                    self.generation += 1
        return generation != self.generation

    async def _put_right(self, error: BaseException, allowed: Permission) -> None:
        if isinstance(error, Outdated):
            try:
                await self.write(migrate, await trio.to_thread.run_sync(allowed.all_checkouts))
                await trio.to_thread.run_sync(self.reader.write_list)
                return
            except Damaged as damage:
                error = damage
        aside = await trio.to_thread.run_sync(self.reader.start_anew)
        note = (
            f"{error} It was set aside as {os.path.basename(aside)}. "
            "Files and folders are indexed again; text and pages must be given again."
        )
        log.warning("%s", note)
        self.notes[f"warning: {note}"] = None

    def take_notes(self, allowed: Permission) -> list[str]:
        notes, self.notes = list(self.notes), {}
        return [*notes, behind] if (behind := self.follower(allowed).behind) else notes
