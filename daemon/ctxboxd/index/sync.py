"""Keeps the index of one checkout's files up to date with the disk."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Protocol, TypeVar, TypeVarTuple

import trio
from msgspec.structs import replace

from ctxboxd.index import writer
from ctxboxd.index.reader import StoredFile, StoreReader
from ctxboxd.index.scanning import Scan
from ctxboxd.index.semantic import SemanticSearch
from ctxboxd.index.sources import Permission, Source
from ctxboxd.index.writer import ScannedFile
from ctxboxd.support.errors import Refusal, first_cause
from ctxboxd.support.watching import FolderWatcher

log = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_BATCH_BYTES, _BATCH_FILES = 1 << 19, 200
_BATCH_TIMEOUT_SECONDS = 600
# How long a call waits for known changes to be indexed, and how long it waits in a new checkout or branch.
CATCH_UP_SECONDS, _BRANCH_SWITCH_SECONDS = 1.0, 10.0
# Without a watcher, searches rescan the files. The gap between rescans is as long as one takes, but at most this.
_MAX_RESCAN_GAP_SECONDS = 5
# After this long without a change, the store is tidied.
_QUIET_SECONDS = 1.0
# Unless a call is waiting, a refresh is followed by a pause of this many times its length. A log that is written
# all the time then costs little.
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 200, 600


class _WritePlan(NamedTuple):
    # Each batch is one transaction, after which the source is still incomplete.
    batches: list[list[ScannedFile]]
    # These files are written in the transaction that marks the source complete, so a small source needs only one.
    last: list[ScannedFile]
    # The names of the files to remove.
    gone: list[str]


def _plan_writes(files: list[ScannedFile], stored: dict[str, StoredFile], recipe: str) -> _WritePlan:
    batches: list[list[ScannedFile]] = [[]]
    size = 0
    for file in files:
        old = stored.get(file.name)
        if old and (old.path, old.stamp, old.recipe) == (file.path, file.stamp, recipe):
            continue
        if size >= _BATCH_BYTES or len(batches[-1]) >= _BATCH_FILES:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    # The last batch is written by one worker while searches wait for it, so only a small change may use it.
    if len(batches) > 1 or (size > 2 * _BATCH_BYTES and len(stored) > 1):
        batches.append([])
    return _WritePlan(batches[:-1], batches[-1], sorted(stored.keys() - {file.name for file in files}))


class SyncResult(NamedTuple):
    changed: int
    removed: int
    # The reason for each file that was left out.
    skipped: dict[str, str]


def _scan(
    source: Source, allowed: Permission, last: Scan | None, paths: set[str] | None
) -> tuple[Scan, list[str] | None]:
    """Returns the last scan updated for `paths`, with their documents' names, or else a new scan and None."""
    if last and paths and source.indexed and last.allowed.lists_same_files(allowed):
        is_same_source = replace(last.source, indexed=source.indexed) == source
        if is_same_source and (names := last.rescan(paths)) is not None:
            return last, names
    return Scan(source, allowed), None


def _unwatched_changes(scans: dict[str, Scan]) -> set[str]:
    """Returns the sources that may have changed in a way that no file event reports. Call this from a thread."""
    return {name for name, scan in scans.items() if not scan.is_watchable or scan.ignore_rules_changed()}


class SharedIndex(Protocol):
    """What a `Syncer` needs of the `KnowledgeBase` that all of a project's checkouts share."""

    path: str
    reader: StoreReader
    semantic: SemanticSearch
    notes: dict[str, None]
    generation: int

    def source_lock(self, name: str) -> trio.Lock: ...
    async def write(self, function: Callable[[str, *Arguments], T], *arguments: *Arguments) -> T: ...
    async def tidy(self) -> None: ...
    async def recover(self, error: BaseException, generation: int, allowed: Permission) -> bool: ...


class Syncer:
    """Watches one checkout and indexes the files that change, under the rules of the checkout's latest caller.

    Whatever learns of a change marks it. `run` refreshes what is marked, and a call can wait for that.
    """

    def __init__(self, base: SharedIndex, allowed: Permission) -> None:
        self._base = base
        self._allowed = allowed
        self.lifetime = trio.CancelScope()
        self._watcher = FolderWatcher(self._files_changed, self._watch_changed)
        # The latest scan of each source, by name.
        self._scans: dict[str, Scan] = {}
        # The warning about the last refresh, if that failed. The next search then tries again.
        self.failure_warning: str | None = None

        # For each source that has changed, the paths that did, or None if any may have.
        self._stale: dict[str, set[str] | None] = {}
        self._everything_stale = True
        # How many marks have been made, and how many of those have been refreshed.
        self._marks, self._marks_done = 1, 0.0
        # `_wake` tells `run` that there is work, `_urgent` ends its pause, and `_refreshed` is set by each refresh.
        self._wake, self._urgent, self._refreshed = trio.Event(), trio.Event(), trio.Event()
        # Without a watcher, a search rescans the files first, but not again before this time.
        self._next_rescan = 0.0

        # The syncs under way that a caller asked for, and those that take too long to wait for.
        self._requested_syncs = self._long_syncs = 0
        # The scopes of the waiting calls, which are cancelled when a long sync begins.
        self._waiting: set[trio.CancelScope] = set()
        # After a branch switch, calls wait until this time even for a long sync.
        self._switch_deadline = 0.0
        self._head: object = None

    # Marking changes

    def mark_stale(self, names: set[str] | None = None) -> None:
        """Has these sources, or all, scanned again at once."""
        self._everything_stale |= names is None
        self._stale |= dict.fromkeys(names or ())
        self._marks += 1
        self.wake()

    def mark_changed(self, name: str, paths: set[str]) -> None:
        """Has these paths of a source looked at again."""
        if (known := self._stale.setdefault(name, set())) is not None:
            known |= paths
        self._marks += 1
        self._wake.set()

    def wake(self) -> None:
        """Has `run` refresh and then tidy, without finishing its pause."""
        self._urgent.set()
        self._wake.set()

    def use_rules(self, allowed: Permission) -> None:
        if not allowed.lists_same_files(self._allowed):
            self.mark_stale()
        self._allowed = allowed

    def keep_only(self, names: set[str]) -> None:
        """Stops watching all sources but these."""
        self._scans = {name: scan for name, scan in self._scans.items() if name in names}
        self._rewatch()

    def _rewatch(self) -> None:
        self._watcher.watch(folder for scan in self._scans.values() for folder in scan.folders)

    async def _files_changed(self, paths: set[str]) -> None:
        for name, scan in self._scans.items():
            if own := set(filter(scan.is_affected_by, paths)):
                self.mark_changed(name, own)

    def _watch_changed(self) -> None:
        self.mark_stale(set(self._scans))  # Something may have changed between the scan and the watch.
        if self.watch_warning:
            self._base.notes[self.watch_warning] = None

    @property
    def watch_warning(self) -> str | None:
        if not self._watcher.problem:
            return None
        return (
            f"warning: files can't be watched ({self._watcher.problem}), so searches compare them first. "
            "On Linux, raise fs.inotify.max_user_watches and max_user_instances."
        )

    # Waiting for them

    async def catch_up(self, seconds: float = CATCH_UP_SECONDS) -> bool:
        """Waits a little for the known changes to be indexed, and returns whether they all were."""
        await self._mark_unwatched_changes()
        # Later marks don't count, so that a file that never stops changing can't keep a call waiting.
        marks = self._marks
        if marks > self._marks_done:
            self._urgent.set()
        if trio.current_time() < self._switch_deadline and not self._requested_syncs:
            with trio.move_on_at(max(self._switch_deadline, trio.current_time() + seconds)):
                await self._until_done(marks)
        elif not self._long_syncs:
            with trio.move_on_after(seconds) as waiting:
                self._waiting.add(waiting)
                try:
                    await self._until_done(marks)
                finally:
                    self._waiting.remove(waiting)
        return self._marks_done >= marks and not self._long_syncs

    async def _mark_unwatched_changes(self) -> None:
        # The watcher reports a branch switch only a moment later, which is too late for the search that follows it.
        if has_switched := self._allowed.head != self._head:
            self._head = self._allowed.head
            self._switch_deadline = trio.current_time() + _BRANCH_SWITCH_SECONDS
        is_rescan_due = self._watcher.problem and time.monotonic() > self._next_rescan
        if has_switched or self.failure_warning or is_rescan_due:
            self.mark_stale()
        elif self._scans and (names := await trio.to_thread.run_sync(_unwatched_changes, self._scans.copy())):
            self.mark_stale(names)

    async def _until_done(self, marks: int) -> None:
        while self._marks_done < marks:
            await self._refreshed.wait()

    def _note_done(self, marks: float) -> None:
        self._marks_done = marks
        self._refreshed.set()
        self._refreshed = trio.Event()

    # Indexing them

    async def run(self) -> None:
        """Refreshes whatever is marked, until the checkout is gone."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watcher.run)
            while await trio.to_thread.run_sync(os.path.isdir, self._allowed.root):
                self._wake, self._urgent = trio.Event(), trio.Event()
                marks = self._marks
                generation = self._base.generation
                started = trio.current_time()
                try:
                    await self._refresh()
                    self._note_done(marks)
                    pause = min((trio.current_time() - started) * _PAUSE_FACTOR, _MAX_PAUSE_SECONDS)
                    with trio.move_on_after(_QUIET_SECONDS):
                        await self._wake.wait()
                    if self._wake.is_set():
                        with trio.move_on_after(pause):
                            await self._urgent.wait()
                        continue
                    await self._base.tidy()
                except Exception as error:
                    await self._recover_or_warn(first_cause(error), generation)
                    self._note_done(marks)
                await self._wake.wait()
            self._note_done(math.inf)
            nursery.cancel_scope.cancel()

    async def _recover_or_warn(self, error: BaseException, generation: int) -> None:
        try:
            if await self._base.recover(error, generation, self._allowed):
                return
        except (Refusal, OSError) as failure:
            log.warning("can't recover %s: %r", self._base.path, failure)
        warning = f"warning: changed files could not be indexed, so hits may be out of date. {error}"
        if warning != self.failure_warning:
            log.warning("can't refresh %s: %r", self._base.path, error)
        self.failure_warning = warning

    async def _refresh(self) -> None:
        started = time.monotonic()
        stale, self._stale = self._stale, {}
        everything, self._everything_stale = self._everything_stale, False
        if not (everything or stale):
            return
        if await trio.to_thread.run_sync(self._base.reader.exists):
            allowed = await trio.to_thread.run_sync(self._allowed.renewed)
            for source in await trio.to_thread.run_sync(self._base.reader.sources):
                if source.is_on_disk and (everything or source.name in stale):
                    paths = None if everything else stale[source.name]
                    await self._refresh_source(source.name, allowed, paths)
            now = time.monotonic()
            self._next_rescan = now + min(now - started, _MAX_RESCAN_GAP_SECONDS)
        self.failure_warning = None

    async def _refresh_source(self, name: str, allowed: Permission, paths: set[str] | None) -> None:
        async with self._base.source_lock(name):
            # The source may have been purged or replaced while we waited for the lock.
            current = await trio.to_thread.run_sync(self._base.reader.sources, name)
            if current and current[0].is_on_disk:
                result = await self._sync(current[0].at(allowed.root), allowed, lambda _: None, paths)
                if result.changed or result.removed:
                    self._base.semantic.wake()

    async def sync(self, source: Source, report: Callable[[str], None]) -> SyncResult:
        """Indexes a source now, and tells `report` of the progress. The caller holds the source's lock."""
        self._requested_syncs += 1
        try:
            return await self._sync(source, self._allowed, report)
        finally:
            self._requested_syncs -= 1

    async def _sync(
        self, source: Source, allowed: Permission, report: Callable[[str], None], paths: set[str] | None = None
    ) -> SyncResult:
        """Scans a source and writes what has changed. With `paths` it looks only at those, if that is enough."""
        report("listing files")
        reader = self._base.reader
        checkout = allowed.checkout_of(source)
        last_scan = self._scans.get(source.name)
        earlier = [old.at(allowed.root) for old in await trio.to_thread.run_sync(reader.sources, source.name)]
        scan, names = await trio.to_thread.run_sync(_scan, source, allowed, last_scan, paths, abandon_on_cancel=True)
        stored = await trio.to_thread.run_sync(reader.files, source.name, checkout, names)
        if scan is not last_scan:
            self._scans[source.name] = scan
            self._rewatch()
        plan = _plan_writes(scan.files, stored, source.recipe)
        total = sum(map(len, plan.batches)) + len(plan.last)
        done = changed = 0

        async def write(batches: Iterable[list[ScannedFile]], definition: Source, gone: list[str]) -> None:
            nonlocal done, changed
            for batch in batches:
                report(f"indexed {done:,} of {total:,} files")
                arguments = definition, checkout, batch, gone, allowed.gate, allowed.max_file_bytes
                with trio.move_on_after(_BATCH_TIMEOUT_SECONDS) as deadline:
                    count = await self._base.write(writer.put_files, *arguments)
                if deadline.cancelled_caught:
                    raise Refusal(f"Reading the files of {source.name} took too long. Exclude the large ones.")
                done += len(batch)
                changed += count

        if plan.batches:
            # Searches still wait in a checkout that has none of a known source's files, or they would find nothing.
            is_new_checkout = earlier and not stored and not names
            with nullcontext() if is_new_checkout else self._long_sync():
                async with trio.open_nursery() as nursery:
                    shared = iter(plan.batches)
                    for _ in range(2):
                        nursery.start_soon(write, shared, replace(source, indexed=0), [])
        if total or plan.gone or earlier != [source] or not source.indexed:
            await write([plan.last], replace(source, indexed=time.time()), plan.gone)
            stored = await trio.to_thread.run_sync(reader.files, source.name, checkout, names)
        reasons = {file.path: stored[file.name].skipped for file in scan.files if file.name in stored}
        unreadable = {path: reason for path, reason in reasons.items() if reason}
        return SyncResult(changed, len(plan.gone), scan.skipped | unreadable)

    @contextmanager
    def _long_sync(self) -> Iterator[None]:
        """Keeps searches from waiting for the work in the block."""
        self._long_syncs += 1
        for waiting in self._waiting:
            waiting.cancel()
        try:
            yield
        finally:
            self._long_syncs -= 1
