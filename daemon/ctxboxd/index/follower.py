"""Follows one source on disk in one checkout: it finds the files that have changed, and writes them to the store."""

import math
import os
import time
from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

import trio
from msgspec.structs import replace

from ctxboxd.index import writer
from ctxboxd.index.backlog import Backlog, Writes, plan_writes
from ctxboxd.index.reader import StoredFile, StoreReader
from ctxboxd.index.scanning import Rescanned, Scan
from ctxboxd.index.sources import Permission, Source
from ctxboxd.support.changed_paths import Watcher, watcher_for
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_WRITERS = 2
_BATCH_TIMEOUT_SECONDS = 600


class Store(Protocol):
    """What a `Follower` needs of its project's `KnowledgeBase`."""

    path: str
    reader: StoreReader

    async def write(
        self, function: Callable[[str, *Arguments], T], *arguments: *Arguments, size: int | None = None
    ) -> T: ...


class Follower:
    """One task at a time calls `changes` and `look`. Another may call `write_backlog` meanwhile."""

    def __init__(self, store: Store, source: Source, on_progress: Callable[[], None]) -> None:
        self._store, self._on_progress = store, on_progress
        self.source = source
        self.backlog = Backlog()
        self.watcher = Watcher()
        self.scan: Scan | None = None
        # Paths that may have changed although no event said so, or None if any may have.
        self.suspects: set[str] | None = None
        # Whether the store has the source's definition, and calls it complete.
        self.is_complete = bool(source.indexed)
        # Whether it has never been complete.
        self.is_first = not source.indexed
        # How many files have had new text, and how many were removed.
        self.changed = self.removed = 0
        self.is_dropped = False
        self._backlog_changed = trio.Event()

    @property
    def has_work(self) -> bool:
        return bool(self.backlog) or not self.is_complete

    def follows(self, source: Source) -> bool:
        return replace(self.source, indexed=source.indexed) == source

    def changes(self, is_exact: bool) -> set[str] | None:
        """Returns the paths to look at again, or None for the whole source. Call this from a thread."""
        if not self.scan or self.scan.is_outdated():
            return None
        paths = self.watcher.changed_paths(is_exact) if self.scan.folders else set()
        return paths and self.scan.affected_among(paths)

    async def look(self, allowed: Permission, paths: set[str] | None, max_entries: float = math.inf) -> None:
        """Scans these paths, or all, and adds what differs from the store to the backlog."""
        # A batch may be committed while the store is read, so nothing is assumed of the files that are on their way.
        unwritten = self.backlog.names

        def compare() -> Writes:
            scan, part = self._scan(allowed, paths, max_entries)
            stored: dict[str, StoredFile | None] = {}
            if self._store.reader.exists():
                stored |= self._store.reader.files(self.source.name, allowed.checkout_of(self.source), part)
            stored |= dict.fromkeys(filter(part.covers, unwritten) if part else unwritten)
            return plan_writes(scan.files, stored, self.source.recipe)

        self.backlog.add(await trio.to_thread.run_sync(compare))
        self._note_progress()

    def _scan(self, allowed: Permission, paths: set[str] | None, max_entries: float) -> tuple[Scan, Rescanned | None]:
        last = self.scan
        if last and paths and last.allowed.lists_same_files(allowed):
            last.allowed, folders = allowed, last.folders
            if part := last.rescan(paths):
                for folder in folders - last.folders if part.folders else ():
                    self.watcher.remove(last.real_path_of(folder))
                return last, part
        # The old watcher is closed last, so that the watches that both need can stay.
        old_watcher, self.watcher = self.watcher, self._new_watcher(allowed)
        try:
            self.watcher.changed_paths(is_exact=True)  # On macOS, this starts the events.
            self.scan = Scan(self.source, allowed, self._watch, max_entries)
        finally:
            old_watcher.close()
        return self.scan, None

    def _new_watcher(self, allowed: Permission) -> Watcher:
        real, workspace = os.path.realpath(self.source.location), allowed.workspace
        if self.source.kind == "file" or not os.path.isdir(real):
            return Watcher()  # `Scan.is_outdated` looks at that one path.
        is_in_checkout = workspace.writable and is_within(real, workspace.root)
        return watcher_for(workspace.tops if is_in_checkout else (real,), os.path.dirname(self._store.path))

    def _watch(self, folder: str) -> None:
        trio.from_thread.check_cancelled()
        self.watcher.add(folder)

    def drop(self) -> None:
        """Ends the writing after the batches that are under way. The caller closes the watcher."""
        self.is_dropped = True
        self._note_progress()

    def _note_progress(self) -> None:
        self._backlog_changed.set()
        self._backlog_changed = trio.Event()
        self._on_progress()

    async def write_backlog(
        self, report: Callable[[str], None] = lambda _: None, must_pause: Callable[[], bool] = lambda: False
    ) -> None:
        """Writes until the backlog is empty and the source complete. The caller holds the source's lock.

        It returns sooner if `must_pause` says so after a batch.
        """

        async def keep_writing() -> None:
            while self.backlog and not self.is_dropped:
                if batch := self.backlog.take():
                    report(f"indexed {self.backlog.done:,} of {self.backlog.done + len(self.backlog):,} files")
                    await self._write(batch)
                    if must_pause():
                        return
                else:
                    await self._backlog_changed.wait()

        while self.has_work and not self.is_dropped:
            if not self.backlog:
                await self._write({})
            async with trio.open_nursery() as nursery:
                for _ in range(_WRITERS):
                    nursery.start_soon(keep_writing)
            if must_pause():
                return

    async def _write(self, batch: Writes) -> None:
        assert self.scan
        allowed, is_last = self.scan.allowed, len(batch) == len(self.backlog)
        definition = replace(self.source, indexed=time.time() if is_last else 0)
        files, gone = [file for file in batch.values() if file], [name for name, file in batch.items() if not file]
        arguments = definition, allowed.checkout_of(self.source), files, gone, allowed.gate, allowed.max_file_bytes
        with trio.move_on_after(_BATCH_TIMEOUT_SECONDS) as deadline:
            changed = await self._store.write(writer.put_files, *arguments, size=sum(file.size for file in files))
        if deadline.cancelled_caught:
            raise Refusal(f"Reading the files of {self.source.name} took too long. Exclude the large ones.")
        self.changed += changed
        self.removed += len(gone)
        self.backlog.finish(batch)
        self.is_complete = is_last and not self.backlog
        self.is_first &= not self.is_complete
        self._note_progress()
