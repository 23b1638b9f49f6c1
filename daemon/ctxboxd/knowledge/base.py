"""One project's knowledge base: its sources, kept in step with the disk."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from ctxboxd.config.gate import ReadGate
from ctxboxd.errors import Refusal
from ctxboxd.files import read_small, write_atomically
from ctxboxd.knowledge import store, writer
from ctxboxd.knowledge.reader import Reader
from ctxboxd.knowledge.scanning import Scan, scan
from ctxboxd.knowledge.semantic import Engines, Meaning
from ctxboxd.knowledge.store import Damaged, Source
from ctxboxd.knowledge.writer import File
from ctxboxd.watching import FolderWatcher
from ctxboxd.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_BATCH_BYTES, _BATCH_FILES = 1 << 20, 400
_BATCH_SECONDS = 600
_TIDY_SECONDS = 1.0
_UNWATCHED_SECONDS = 5


class Permission(NamedTuple):
    """What the rules allow at this moment."""

    gate: ReadGate
    most_bytes: int


class Synced(NamedTuple):
    changed: int
    removed: int
    # The reason for each file that was left out.
    skipped: dict[str, str]


class KnowledgeBase:
    def __init__(self, folder: str, workers: WorkerPool, engines: Engines) -> None:
        self.path = f"{folder}/{store.FILE_NAME}"
        self.reader = Reader(self.path)
        # Blocks. Set on each call, so that background work follows the latest caller's rules.
        self.permission: Callable[[], Permission] | None = None
        self.notes: list[str] = []
        self.watcher = FolderWatcher(self._files_changed, self._watching_anew)
        self._workers = workers
        self.meaning = Meaning(self.path, engines)
        # The sources on disk, kept apart from the store so that a damaged one can be rebuilt.
        self._list_file = f"{folder}/sources.json"
        self._turns: dict[str, trio.Lock] = {}
        self._scans: dict[str, Scan] = {}
        self._stale: set[str] = set()
        self._everything_stale = True
        self._wake, self._fresh = trio.Event(), trio.Event()
        self._gate_seen: ReadGate | None = None
        self._refreshed_at = 0.0
        self._long_jobs = 0

    async def put_text(
        self, source: Source, data: bytes, media_type: str = "", charset: str | None = None
    ) -> None:
        async with self._turn(source.name):
            replaced = await trio.to_thread.run_sync(self.reader.sources, source.name)
            await self._workers.run(writer.put_text, self.path, source, data, media_type, charset)
        await self._changed(relist=any(old.is_on_disk for old in replaced))

    async def define(self, source: Source) -> None:
        await self._workers.run(writer.define, self.path, source)

    async def purge(self, names: list[str]) -> None:
        for name in names:
            async with self._turn(name):
                self._stale.discard(name)
                self._scans.pop(name, None)
        await self._workers.run(writer.purge, self.path, names)
        await self._changed(relist=True)

    async def sync(self, source: Source, allowed: Permission, report: Callable[[str], None]) -> Synced:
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
                scan(source, *allowed),
            ),
            abandon_on_cancel=True,
        )
        self._scans[source.name] = found
        self._rewatch()
        same_cut = [old.chunk_size for old in earlier] == [source.chunk_size]
        changed = [
            file._replace(digest=old.digest if old else None)
            for file in found.files
            if not (old := stored.get(file.name)) or old.stamp != file.stamp or not same_cut
        ]
        gone = sorted(stored.keys() - {file.name for file in found.files})
        done = fresh = 0

        async def write(batches: Iterator[list[File]], as_of: Source, gone: list[str]) -> None:
            nonlocal done, fresh
            for batch in batches:
                report(f"indexed {done:,} of {len(changed):,} files")
                with trio.move_on_after(_BATCH_SECONDS) as deadline:
                    count = await self._workers.run(writer.put_files, self.path, as_of, batch, gone, *allowed)
                if deadline.cancelled_caught:
                    raise Refusal(f"Reading {batch[0].path} or a file beside it took too long. Exclude it.")
                done, fresh = done + len(batch), fresh + count

        # The last batch goes with the removals and the mark of completion, so a small source is one transaction.
        *first, last = list(_batches(changed)) or [[]]
        if sum(file.size for file in last) > 2 * _BATCH_BYTES and len(stored) > 1:
            first, last = [*first, last], []
        if first:
            with self._long_work():
                async with trio.open_nursery() as nursery:
                    shared = iter(first)
                    for _ in range(2):
                        nursery.start_soon(write, shared, replace(source, indexed=0), [])
        if changed or gone or earlier != [source] or not source.indexed:
            await write(iter([last]), replace(source, indexed=time.time()), gone)
            stored = await trio.to_thread.run_sync(self.reader.documents, source.name)
        unreadable = {
            file.path: reason
            for file in found.files
            if (old := stored.get(file.name)) and (reason := old.skipped)
        }
        return Synced(fresh, len(gone), found.skipped | unreadable)

    @contextmanager
    def _long_work(self) -> Iterator[None]:
        """Searches don't wait for this."""
        self._long_jobs += 1
        self._fresh.set()
        try:
            yield
        finally:
            self._long_jobs -= 1

    async def _changed(self, relist: bool) -> None:
        if relist:
            listed = await trio.to_thread.run_sync(self._write_list)
            self._scans = {name: found for name, found in self._scans.items() if name in listed}
            self._rewatch()
        self._wake.set()
        self.meaning.wake()

    def _write_list(self) -> set[str]:
        on_disk = [replace(source, indexed=0) for source in self.reader.sources() if source.is_on_disk]
        with suppress(OSError):
            if read_small(self._list_file) != (content := msgspec.json.encode(on_disk)):
                write_atomically(self._list_file, content)
        return {source.name for source in on_disk}

    async def recover(self, damage: Damaged) -> None:
        """Sets a damaged store aside, and starts a new one from the files on disk."""
        await trio.to_thread.run_sync(self.reader.close)
        aside = await trio.to_thread.run_sync(store.set_aside, self.path)
        await trio.to_thread.run_sync(self.reader.sources)
        with suppress(msgspec.MsgspecError):
            listed = await trio.to_thread.run_sync(read_small, self._list_file)
            for source in msgspec.json.decode(listed or b"[]", type=list[Source]):
                await self.define(source)
        note = (
            f"{damage} It was set aside as {os.path.basename(aside)}. "
            "Files and folders are indexed again; text and pages must be given again."
        )
        log.warning("%s", note)
        self.notes.append(f"warning: {note}")
        self.mark_stale()

    def _rewatch(self) -> None:
        self.watcher.watch(folder for found in self._scans.values() for folder in found.folders)

    async def _files_changed(self, paths: set[str]) -> None:
        for name, found in self._scans.items():
            if any(map(found.is_affected_by, paths)):
                self.mark_stale({name})

    def _watching_anew(self) -> None:
        self.mark_stale(set(self._scans))  # Something may have changed between the scan and the watch.

    def mark_stale(self, names: set[str] | None = None) -> None:
        self._everything_stale |= names is None
        self._stale |= names or set()
        if self._fresh.is_set():
            self._fresh = trio.Event()
        self._wake.set()

    async def freshen(self, gate: ReadGate, seconds: float) -> bool:
        """Waits a little for known changes to be taken in. Whether they all were."""
        unwatched = self.watcher.problem and time.monotonic() - self._refreshed_at > _UNWATCHED_SECONDS
        if (self._gate_seen is not None and gate != self._gate_seen) or unwatched:
            self.mark_stale()
        self._gate_seen = gate
        with trio.move_on_after(0 if self._long_jobs else seconds):
            await self._fresh.wait()
        return self._fresh.is_set() and not self._long_jobs

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.watcher.run)
            nursery.start_soon(self.meaning.run)
            while True:
                self._wake = trio.Event()
                try:
                    await self._refresh()
                    with trio.move_on_after(_TIDY_SECONDS):
                        await self._wake.wait()
                        continue
                    if await trio.to_thread.run_sync(self.reader.exists):
                        await trio.to_thread.run_sync(writer.tidy, self.path)
                except Exception as error:
                    # The next call meets the same trouble, and reports it.
                    log.warning("can't refresh %s: %r", self.path, error)
                    self._fresh.set()
                await self._wake.wait()

    async def _refresh(self) -> None:
        while self._everything_stale or self._stale:
            names, everything = self._stale, self._everything_stale
            self._stale, self._everything_stale, self._refreshed_at = set(), False, time.monotonic()
            if self.permission is None or not await trio.to_thread.run_sync(self.reader.exists):
                break
            allowed = await trio.to_thread.run_sync(self.permission)
            for name in [
                source.name
                for source in await trio.to_thread.run_sync(self.reader.sources)
                if source.is_on_disk
            ]:
                if not (everything or name in names):
                    continue
                async with self._turn(name):
                    for source in await trio.to_thread.run_sync(self.reader.sources, name):
                        synced = (
                            await self._sync(source, allowed, lambda _: None) if source.is_on_disk else None
                        )
                        if synced and (synced.changed or synced.removed):
                            self.meaning.wake()
        self._fresh.set()


def _batches(files: list[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    size = 0
    for file in files:
        batch.append(file)
        if (size := size + file.size) >= _BATCH_BYTES or len(batch) >= _BATCH_FILES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
