"""One project's knowledge base: its sources, kept in step with the disk."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

import trio
from msgspec.structs import replace

from ctxboxd.config.gate import ReadGate
from ctxboxd.knowledge import store, writer
from ctxboxd.knowledge.changes import changes_for
from ctxboxd.knowledge.hits import Found
from ctxboxd.knowledge.reader import MOST_SEARCHES, Reader
from ctxboxd.knowledge.scanning import Scan, scan
from ctxboxd.knowledge.semantic import ModelWorkers, SemanticSearch
from ctxboxd.knowledge.store import Damaged, Source
from ctxboxd.knowledge.writer import File
from ctxboxd.support.errors import Refusal, first_cause
from ctxboxd.support.watching import FolderWatcher
from ctxboxd.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_BATCH_SECONDS = 600
_TIDY_SECONDS = 1.0
# How long a call waits for changes that are known but not yet indexed.
_PATIENCE_SECONDS = 1.0
_MOST_UNCOMPARED_SECONDS = 5

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Permission(NamedTuple):
    """What one caller's rules allow at this moment."""

    gate: ReadGate
    most_bytes: int
    # Reads that caller's rules again, for work that goes on after the call. Call it from a thread.
    renewed: Callable[[], "Permission"]


class Synced(NamedTuple):
    changed: int
    removed: int
    # The reason for each file that was left out.
    skipped: dict[str, str]


class KnowledgeBase:
    """One project's index. Calls search and add to it, and `run` takes in the files that change."""

    def __init__(
        self, folder: str, workers: WorkerPool, model_workers: ModelWorkers, allowed: Permission
    ) -> None:
        self.path = f"{folder}/{store.FILE_NAME}"
        self.reader = Reader(self.path)
        # Background work follows the rules of the latest caller.
        self._allowed = allowed
        # The keys are the warnings for the next reply.
        self.notes: dict[str, None] = {}
        # How often the store has been set aside.
        self.generation = 0
        self._recovering = trio.Lock()
        self._searching = trio.CapacityLimiter(MOST_SEARCHES)
        self._watcher = FolderWatcher(self._files_changed, self._watch_changed)
        self._workers = workers
        self.semantic = SemanticSearch(self.path, model_workers)
        self._turns: dict[str, trio.Lock] = {}
        self._scans: dict[str, Scan] = {}
        self._stale: set[str] = set()
        self._everything_stale = True
        # The warning about the last refresh, if that failed. The next search then tries again.
        self._behind: str | None = None
        self._wake, self._fresh = trio.Event(), trio.Event()
        # Without a watcher, a search compares the files first, but not again before this time.
        self._next_comparison = 0.0
        self._long_jobs = 0

    async def search(
        self, queries: list[str], source: str | None, limit: int, allowed: Permission
    ) -> tuple[list[Found], bool]:
        """Gives the hits, and whether all known changes had been taken in."""
        look = partial(self.reader.search, queries, source, limit, allowed.gate, self.semantic.rerank)
        is_fresh = await self.freshen(allowed)
        found, stale = await trio.to_thread.run_sync(look, limiter=self._searching)
        if stale:
            self._mark_stale(stale)
            if is_fresh := await self.freshen(allowed, _PATIENCE_SECONDS if is_fresh else 0):
                found, _ = await trio.to_thread.run_sync(look, limiter=self._searching)
        return found, is_fresh

    async def _write(self, function: Callable[[str, *Arguments], T], *arguments: *Arguments) -> T:
        return await self._workers.run(function, self.path, *arguments, owner=self.path)

    async def put_text(
        self, source: Source, data: bytes, media_type: str = "", charset: str | None = None
    ) -> None:
        async with self._turn(source.name):
            replaced = await trio.to_thread.run_sync(self.reader.sources, source.name)
            await self._write(writer.put_text, source, data, media_type, charset)
        await self._changed(relist=any(old.is_on_disk for old in replaced))

    async def define(self, source: Source) -> None:
        await self._write(writer.define, source)

    async def purge(self, names: list[str]) -> None:
        for name in names:
            async with self._turn(name):
                self._stale.discard(name)
                self._scans.pop(name, None)
        await self._write(writer.purge, names)
        await self._changed(relist=True)

    async def sync(self, source: Source, allowed: Permission, report: Callable[[str], None]) -> Synced:
        self._follow(allowed)
        async with self._turn(source.name):
            try:
                return await self._sync(source, allowed, report)
            finally:
                with trio.CancelScope(shield=True), suppress(Damaged):
                    await self._changed(relist=True)

    def _turn(self, name: str) -> trio.Lock:
        self._turns = {key: lock for key, lock in self._turns.items() if lock.locked()}
        return self._turns.setdefault(name, trio.Lock())

    async def _sync(self, source: Source, allowed: Permission, report: Callable[[str], None]) -> Synced:
        report("listing files")
        earlier, stored, found = await trio.to_thread.run_sync(
            lambda: (
                self.reader.sources(source.name),
                self.reader.documents(source.name),
                scan(source, allowed.gate, allowed.most_bytes),
            ),
            abandon_on_cancel=True,
        )
        self._scans[source.name] = found
        self._rewatch()
        changes = changes_for(found.files, stored, [old.chunk_size for old in earlier] == [source.chunk_size])
        limits = allowed.gate, allowed.most_bytes
        done = fresh = 0

        async def write(batches: Iterable[list[File]], as_of: Source, gone: list[str]) -> None:
            nonlocal done, fresh
            for batch in batches:
                report(f"indexed {done:,} of {changes.file_count:,} files")
                with trio.move_on_after(_BATCH_SECONDS) as deadline:
                    count = await self._write(writer.put_files, as_of, batch, gone, *limits)
                if deadline.cancelled_caught:
                    raise Refusal(
                        f"Reading the files of {source.name} took too long. Exclude the large ones."
                    )
                done, fresh = done + len(batch), fresh + count

        if changes.batches:
            # This takes so long that searches don't wait for it.
            self._long_jobs += 1
            self._fresh.set()
            try:
                async with trio.open_nursery() as nursery:
                    shared = iter(changes.batches)
                    for _ in range(2):
                        nursery.start_soon(write, shared, replace(source, indexed=0), [])
            finally:
                self._long_jobs -= 1
        if changes.file_count or changes.gone or earlier != [source] or not source.indexed:
            await write([changes.last], replace(source, indexed=time.time()), changes.gone)
            stored = await trio.to_thread.run_sync(self.reader.documents, source.name)
        reasons = {file.path: stored[file.name].skipped for file in found.files if file.name in stored}
        unreadable = {path: reason for path, reason in reasons.items() if reason}
        return Synced(fresh, len(changes.gone), found.skipped | unreadable)

    async def _changed(self, relist: bool) -> None:
        if relist:
            listed = await trio.to_thread.run_sync(self.reader.write_list)
            self._scans = {name: found for name, found in self._scans.items() if name in listed}
            self._rewatch()
        self._wake.set()
        self.semantic.wake()

    async def recover(self, error: BaseException, generation: int) -> bool:
        """Replaces a damaged store. Says whether work that began at `generation` now has a new one to try.

        Of several calls that meet the same damage, one acts, and the rest may fail in any way meanwhile.
        """
        with trio.CancelScope(shield=True):
            async with self._recovering:
                if isinstance(error, Damaged) and generation == self.generation:
                    aside = await trio.to_thread.run_sync(self.reader.start_anew)
                    note = (
                        f"{error} It was set aside as {os.path.basename(aside)}. "
                        "Files and folders are indexed again; text and pages must be given again."
                    )
                    log.warning("%s", note)
                    self.notes[f"warning: {note}"] = None
                    self._mark_stale()
                    self.generation += 1
        return generation != self.generation

    def _rewatch(self) -> None:
        self._watcher.watch(folder for found in self._scans.values() for folder in found.folders)

    async def _files_changed(self, paths: set[str]) -> None:
        for name, found in self._scans.items():
            if any(map(found.is_affected_by, paths)):
                self._mark_stale({name})

    def _watch_changed(self) -> None:
        self._mark_stale(set(self._scans))  # Something may have changed between the scan and the watch.
        if self.watch_warning:
            self.notes[self.watch_warning] = None

    @property
    def watch_warning(self) -> str | None:
        return self._watcher.problem and (
            f"warning: files can't be watched ({self._watcher.problem}), so searches compare them first. "
            "On Linux, raise fs.inotify.max_user_watches and max_user_instances."
        )

    def _mark_stale(self, names: set[str] | None = None) -> None:
        self._everything_stale |= names is None
        self._stale |= names or set()
        if self._fresh.is_set():
            self._fresh = trio.Event()
        self._wake.set()

    def _follow(self, allowed: Permission) -> None:
        if allowed.gate != self._allowed.gate:
            self._mark_stale()
        self._allowed = allowed

    async def freshen(self, allowed: Permission, seconds: float = _PATIENCE_SECONDS) -> bool:
        """Waits a little for known changes to be taken in, and says whether they all were."""
        self._follow(allowed)
        if self._behind or (self._watcher.problem and time.monotonic() > self._next_comparison):
            self._mark_stale()
        with trio.move_on_after(0 if self._long_jobs else seconds):
            await self._fresh.wait()
        return self._fresh.is_set() and not self._long_jobs

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watcher.run)
            nursery.start_soon(self.semantic.run)
            while True:
                self._wake, generation = trio.Event(), self.generation
                try:
                    await self._refresh()
                    with trio.move_on_after(_TIDY_SECONDS):
                        await self._wake.wait()
                        continue
                    if await trio.to_thread.run_sync(self.reader.exists):
                        await trio.to_thread.run_sync(writer.tidy, self.path)
                except Exception as error:
                    await self._report(first_cause(error), generation)
                    self._fresh.set()
                await self._wake.wait()

    async def _report(self, error: BaseException, generation: int) -> None:
        with suppress(Refusal, OSError):
            if await self.recover(error, generation):
                return
        warning = f"warning: changed files could not be indexed, so hits may be out of date. {error}"
        if warning != self._behind:
            log.warning("can't refresh %s: %r", self.path, error)
        self._behind = warning

    def take_notes(self) -> list[str]:
        notes, self.notes = list(self.notes), {}
        return [*notes, self._behind] if self._behind else notes

    async def _refresh(self) -> None:
        started = time.monotonic()
        while self._everything_stale or self._stale:
            names, everything = self._stale, self._everything_stale
            self._stale, self._everything_stale = set(), False
            if not await trio.to_thread.run_sync(self.reader.exists):
                self._behind = None
                break
            allowed = await trio.to_thread.run_sync(self._allowed.renewed)
            for source in await trio.to_thread.run_sync(self.reader.sources):
                if source.is_on_disk and (everything or source.name in names):
                    await self._refresh_source(source.name, allowed)
            self._behind = None
            now = time.monotonic()
            self._next_comparison = now + min(now - started, _MOST_UNCOMPARED_SECONDS)
        self._fresh.set()

    async def _refresh_source(self, name: str, allowed: Permission) -> None:
        async with self._turn(name):
            # It may have been purged or replaced while its turn came.
            current = await trio.to_thread.run_sync(self.reader.sources, name)
            if current and current[0].is_on_disk:
                synced = await self._sync(current[0], allowed, lambda _: None)
                if synced.changed or synced.removed:
                    self.semantic.wake()
