"""Keeps one checkout's files in the index in step with the disk."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.index import writer
from ctxboxd.index.changes import changes_for
from ctxboxd.index.permission import Permission
from ctxboxd.index.scanning import Scan
from ctxboxd.index.store import Source
from ctxboxd.index.writer import File
from ctxboxd.support.errors import Refusal, first_cause
from ctxboxd.support.watching import FolderWatcher

if TYPE_CHECKING:
    from ctxboxd.index.knowledge_base import KnowledgeBase

log = logging.getLogger(__name__)

_BATCH_SECONDS = 600
_TIDY_SECONDS = 1.0
# How long a call waits for changes that are known but not yet indexed, and how long in a new checkout or branch.
PATIENCE_SECONDS, _SWITCH_SECONDS = 1.0, 10.0
_MOST_UNCOMPARED_SECONDS = 5
# Unless a call waits, a refresh is followed by a rest of this many times its length. A busy log then costs little.
_REST_FACTOR, _LONGEST_REST = 200, 600


class Synced(NamedTuple):
    changed: int
    removed: int
    # The reason for each file that was left out.
    skipped: dict[str, str]


def _unwatched_changes(scans: dict[str, Scan]) -> set[str]:
    """Returns the sources that may have changed in a way that no file event reports. Call this from a thread."""
    return {name for name, scan in scans.items() if not scan.is_watchable or scan.ignore_rules_changed()}


class Follower:
    """`run` takes in the files that change. It follows the rules of the checkout's latest caller."""

    def __init__(self, base: "KnowledgeBase", allowed: Permission) -> None:
        self._base, self._allowed = base, allowed
        self._watcher = FolderWatcher(self._files_changed, self._watch_changed)
        self._scans: dict[str, Scan] = {}
        # For each source that has changed, the paths that did, or None if any may have.
        self._stale: dict[str, set[str] | None] = {}
        self._awaited = trio.Event()
        self._everything_stale = True
        # The warning about the last refresh, if that failed. The next search then tries again.
        self.behind: str | None = None
        self._wake, self._refreshed = trio.Event(), trio.Event()
        # How often something has been marked as stale, and how many of those marks have been dealt with.
        self._marks, self._marks_done = 1, 0.0
        # Without a watcher, a search compares the files first, but not again before this time.
        self._next_comparison = 0.0
        # The number of long jobs that are under way, and of those syncs that a caller asked for.
        self._long_jobs = self._asked_syncs = 0
        # The calls that stop waiting when a long job begins.
        self._impatient: set[trio.CancelScope] = set()
        self._head: object = None
        self._patient_until = 0.0

    async def sync(self, source: Source, report: Callable[[str], None]) -> Synced:
        """The caller holds the source's turn."""
        self._asked_syncs += 1
        try:
            return await self._sync(source, self._allowed, report)
        finally:
            self._asked_syncs -= 1

    async def _sync(
        self,
        source: Source,
        allowed: Permission,
        report: Callable[[str], None],
        paths: set[str] | None = None,
    ) -> Synced:
        """With `paths`, only those are looked at, if that is enough."""
        report("listing files")
        reader, checkout, last = self._base.reader, allowed.checkout_of(source), self._scans.get(source.name)

        def look() -> tuple[Scan, list[str] | None]:
            if last and paths and source.indexed and last.allowed.lists_same_files(allowed):
                is_same_source = replace(last.source, indexed=source.indexed) == source
                if is_same_source and (names := last.rescan(paths)) is not None:
                    return last, names
            return Scan(source, allowed), None

        earlier = await trio.to_thread.run_sync(
            lambda: [old.at(allowed.root) for old in reader.sources(source.name)]
        )
        found, names = await trio.to_thread.run_sync(look, abandon_on_cancel=True)
        stored = await trio.to_thread.run_sync(reader.documents, source.name, checkout, names)
        if found is not last:
            self._scans[source.name] = found
            self._rewatch()
        changes, limits = (
            changes_for(found.files, stored, source.recipe),
            (allowed.gate, allowed.max_file_bytes),
        )
        done = fresh = 0

        async def write(batches: Iterable[list[File]], as_of: Source, gone: list[str]) -> None:
            nonlocal done, fresh
            for batch in batches:
                report(f"indexed {done:,} of {changes.file_count:,} files")
                with trio.move_on_after(_BATCH_SECONDS) as deadline:
                    count = await self._base.write(writer.put_files, as_of, checkout, batch, gone, *limits)
                if deadline.cancelled_caught:
                    raise Refusal(
                        f"Reading the files of {source.name} took too long. Exclude the large ones."
                    )
                done, fresh = done + len(batch), fresh + count

        if changes.batches:
            # This takes so long that searches don't wait for it, unless they would have nothing to search.
            is_long = bool(stored or names) or not earlier
            self._long_jobs += is_long
            for waiting in self._impatient if is_long else ():
                waiting.cancel()
            try:
                async with trio.open_nursery() as nursery:
                    shared = iter(changes.batches)
                    for _ in range(2):
                        nursery.start_soon(write, shared, replace(source, indexed=0), [])
            finally:
                self._long_jobs -= is_long
        if changes.file_count or changes.gone or earlier != [source] or not source.indexed:
            await write([changes.last], replace(source, indexed=time.time()), changes.gone)
            stored = await trio.to_thread.run_sync(reader.documents, source.name, checkout, names)
        reasons = {file.path: stored[file.name].skipped for file in found.files if file.name in stored}
        unreadable = {path: reason for path, reason in reasons.items() if reason}
        return Synced(fresh, len(changes.gone), found.skipped | unreadable)

    def keep_only(self, names: set[str]) -> None:
        """`names` are the sources that are on disk now."""
        self._scans = {name: found for name, found in self._scans.items() if name in names}
        self._rewatch()

    def tidy_soon(self) -> None:
        self._awaited.set()
        self._wake.set()

    def _rewatch(self) -> None:
        self._watcher.watch(folder for found in self._scans.values() for folder in found.folders)

    async def _files_changed(self, paths: set[str]) -> None:
        for name, found in self._scans.items():
            if own := set(filter(found.is_affected_by, paths)):
                self.mark_changed(name, own)

    def _watch_changed(self) -> None:
        self.mark_stale(set(self._scans))  # Something may have changed between the scan and the watch.
        if self.watch_warning:
            self._base.notes[self.watch_warning] = None

    @property
    def watch_warning(self) -> str | None:
        return self._watcher.problem and (
            f"warning: files can't be watched ({self._watcher.problem}), so searches compare them first. "
            "On Linux, raise fs.inotify.max_user_watches and max_user_instances."
        )

    def mark_stale(self, names: set[str] | None = None) -> None:
        self._everything_stale |= names is None
        self._stale |= dict.fromkeys(names or ())
        self._marks += 1
        self._awaited.set()
        self._wake.set()

    def mark_changed(self, name: str, paths: set[str]) -> None:
        if (known := self._stale.setdefault(name, set())) is not None:
            known |= paths
        self._marks += 1
        self._wake.set()

    def follow(self, allowed: Permission) -> None:
        if not allowed.lists_same_files(self._allowed):
            self.mark_stale()
        self._allowed = allowed

    async def freshen(self, seconds: float = PATIENCE_SECONDS) -> bool:
        """Waits a little for known changes to be taken in, and says whether they all were."""
        # A watcher tells of a branch switch only a moment later, and the search that follows one is wrong without it.
        has_switched, self._head = self._allowed.head != self._head, self._allowed.head
        if (
            has_switched
            or self.behind
            or (self._watcher.problem and time.monotonic() > self._next_comparison)
        ):
            self.mark_stale()
        elif self._scans and (names := await trio.to_thread.run_sync(_unwatched_changes, self._scans.copy())):
            self.mark_stale(names)
        if has_switched:
            self._patient_until = trio.current_time() + _SWITCH_SECONDS
        # A file that never stops changing must not keep a call waiting, so later marks don't count.
        marks = self._marks
        if marks > self._marks_done:
            self._awaited.set()
        if trio.current_time() < self._patient_until and not self._asked_syncs:
            with trio.move_on_at(max(self._patient_until, trio.current_time() + seconds)):
                await self._until_done(marks)
        elif not self._long_jobs:
            with trio.move_on_after(seconds) as waiting:
                self._impatient.add(waiting)
                try:
                    await self._until_done(marks)
                finally:
                    self._impatient.remove(waiting)
        return self._marks_done >= marks and not self._long_jobs

    async def _until_done(self, marks: int) -> None:
        while self._marks_done < marks:
            await self._refreshed.wait()

    def _note_done(self, marks: float) -> None:
        self._marks_done = marks
        self._refreshed.set()
        self._refreshed = trio.Event()

    async def run(self) -> None:
        """It returns once the checkout is gone."""
        base = self._base
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watcher.run)
            while await trio.to_thread.run_sync(os.path.isdir, self._allowed.root):
                self._wake, self._awaited = trio.Event(), trio.Event()
                marks, generation, started = self._marks, base.generation, trio.current_time()
                try:
                    await self._refresh()
                    self._note_done(marks)
                    rest = min((trio.current_time() - started) * _REST_FACTOR, _LONGEST_REST)
                    with trio.move_on_after(_TIDY_SECONDS):
                        await self._wake.wait()
                    if self._wake.is_set():
                        with trio.move_on_after(rest):
                            await self._awaited.wait()
                        continue
                    await base.tidy()
                except Exception as error:
                    await self._report(first_cause(error), generation)
                    self._note_done(marks)
                await self._wake.wait()
            self._note_done(math.inf)
            nursery.cancel_scope.cancel()

    async def _report(self, error: BaseException, generation: int) -> None:
        with suppress(Refusal, OSError):
            if await self._base.recover(error, generation, self._allowed):
                return
        warning = f"warning: changed files could not be indexed, so hits may be out of date. {error}"
        if warning != self.behind:
            log.warning("can't refresh %s: %r", self._base.path, error)
        self.behind = warning

    async def _refresh(self) -> None:
        started, reader = time.monotonic(), self._base.reader
        stale, everything = self._stale, self._everything_stale
        self._stale, self._everything_stale = {}, False
        if not (everything or stale):
            return
        if await trio.to_thread.run_sync(reader.exists):
            allowed = await trio.to_thread.run_sync(self._allowed.renewed)
            for source in await trio.to_thread.run_sync(reader.sources):
                if source.is_on_disk and (everything or source.name in stale):
                    await self._refresh_source(
                        source.name, allowed, None if everything else stale[source.name]
                    )
            now = time.monotonic()
            self._next_comparison = now + min(now - started, _MOST_UNCOMPARED_SECONDS)
        self.behind = None

    async def _refresh_source(self, name: str, allowed: Permission, paths: set[str] | None) -> None:
        async with self._base.turn(name):
            # It may have been purged or replaced while its turn came.
            current = await trio.to_thread.run_sync(self._base.reader.sources, name)
            if current and current[0].is_on_disk:
                synced = await self._sync(current[0].at(allowed.root), allowed, lambda _: None, paths)
                if synced.changed or synced.removed:
                    self._base.semantic.wake()
