"""Keeps the index of one checkout's files up to date with the disk, and lets a call wait for that."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import trio

from ctxboxd.index import first_search, writer
from ctxboxd.index.backlog import BATCH_BYTES, Wanted, most_wanted
from ctxboxd.index.follower import Follower, Store
from ctxboxd.index.scanning import TooManyFiles
from ctxboxd.index.semantic import SemanticSearch
from ctxboxd.index.sources import Permission, Source
from ctxboxd.support.background import run_logged
from ctxboxd.support.errors import Refusal, first_cause

log = logging.getLogger(__name__)

# How long a search waits for changed files, how long for a source's first indexing, and how long other calls wait.
_SEARCH_SECONDS, _FIRST_INDEXING_SECONDS, _OTHER_CALL_SECONDS = 10.0, 3.0, 1.0
_TICK_SECONDS = 1.0
# Unless a call is waiting, indexing is followed by a pause of this many times its length. A log that is written all
# the time then costs little.
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 200, 600


class SyncResult(NamedTuple):
    changed: int
    removed: int
    # The reason for each file that was left out.
    skipped: dict[str, str]


class Lag(NamedTuple):
    """How far the index is behind the disk, in files. Both counts are 0 if the files are still being listed."""

    done: int
    total: int
    is_first: bool


class SharedIndex(Store, Protocol):
    """What a `Syncer` needs of the `KnowledgeBase` that all of a project's checkouts share."""

    semantic: SemanticSearch
    notes: dict[str, None]
    generation: int

    def source_lock(self, name: str) -> trio.Lock: ...
    async def tidy(self) -> None: ...
    async def recover(self, error: BaseException, generation: int, allowed: Permission) -> bool: ...


class Syncer:
    """Has a `Follower` for each source on disk, under the rules of the checkout's latest caller.

    `run` looks for changes whenever a call asks, and now and then by itself. Each follower's backlog is written by a
    task of its own, so a new change doesn't wait behind a long indexing.
    """

    def __init__(self, base: SharedIndex, allowed: Permission) -> None:
        self._base = base
        self._allowed = allowed
        self.lifetime = trio.CancelScope()
        self._followers: dict[str, Follower] = {}
        # The followers whose backlog a task is writing, those of them that a caller asked for, and those to close.
        self._writing: set[Follower] = set()
        self._requested: set[Follower] = set()
        self._dropped: list[Follower] = []
        self._drops = 0
        self._must_list_sources = True
        self._looking = trio.Lock()
        # How many looks have been asked for, and how many of those have been made.
        self._looks_asked, self._looks_made = 1, 0
        self._wake, self._progress = trio.Event(), trio.Event()
        self._pause_until = 0.0
        self._needs_tidying = True
        # The warning about the last indexing, if that failed. The next call then tries again.
        self.failure_warning: str | None = None
        self._last_watch_warning: str | None = None

    # Marking changes

    def mark_stale(self) -> None:
        """Has all sources compared with the store again."""
        for follower in self._followers.values():
            follower.suspects = None
        self.sources_changed()

    def mark_changed(self, name: str, paths: set[str]) -> None:
        """Has the next look cover these paths of a source. No event reports a change to a link's target, for one."""
        if (follower := self._followers.get(name)) and follower.suspects is not None:
            follower.suspects |= paths

    def sources_changed(self) -> None:
        self._must_list_sources = self._needs_tidying = True
        self._ask_for_a_look()

    def expect(self, sources: list[Source]) -> None:
        """Is told of the sources that a caller has seen. Another checkout may have added one a moment ago."""
        self._must_list_sources |= any(each.is_on_disk and each.name not in self._followers for each in sources)

    def use_rules(self, allowed: Permission) -> None:
        if not allowed.lists_same_files(self._allowed):
            self.mark_stale()
        self._allowed = allowed

    def forget(self, name: str) -> None:
        """Stops following a source that is about to change, so that nobody need wait for its backlog."""
        if (follower := self._followers.get(name)) and follower not in self._requested:
            self._drop(follower)

    def _drop(self, follower: Follower) -> None:
        if self._followers.get(follower.source.name) is follower:
            del self._followers[follower.source.name]
        self._dropped.append(follower)
        self._drops += 1
        self._must_list_sources = True
        follower.drop()

    @property
    def watch_warning(self) -> str | None:
        if not (problem := max((each.watcher.problem for each in self._followers.values()), default="")):
            return None
        return (
            f"warning: files can't be watched ({problem}), so searches compare them first. "
            "On Linux, raise fs.inotify.max_user_watches and max_user_instances."
        )

    # Waiting for them

    async def catch_up(self, wanted: Wanted | None = None, since: float | None = None) -> Lag | None:
        """Waits a while for all changes until now to be indexed, and returns what is left, if anything.

        A search gives what it wants, which is then indexed first. The wait counts from `since`, or else from now.
        """
        started = since or trio.current_time()
        has_looked = False
        with trio.move_on_at(started + (_SEARCH_SECONDS if wanted else _OTHER_CALL_SECONDS)) as waiting:
            while not has_looked:
                look, drops = self._ask_for_a_look(), self._drops
                while self._looks_made < look:
                    await self._progress.wait()
                has_looked = True
                if wanted:
                    await self._put_first(wanted)
                if wanted and any(follower.is_first for follower in self._awaited()):
                    waiting.deadline = started + _FIRST_INDEXING_SECONDS
                while self._awaited():
                    await self._progress.wait()
                # A follower that was dropped meanwhile has left its backlog unwritten.
                has_looked = self._drops == drops or bool(self.failure_warning)
        behind = self._behind()
        if has_looked and not behind:
            return None
        done, left = sum(each.backlog.done for each in behind), sum(len(each.backlog) for each in behind)
        return Lag(done, done + left, any(each.is_first for each in behind))

    async def _put_first(self, wanted: Wanted) -> None:
        """Moves what a search wants to the front of each long backlog, and waits for the best file in each."""
        for follower in self._awaited():
            files = follower.backlog.waiting_files
            if sum(file.size for file in files) > 4 * BATCH_BYTES:
                follower.backlog.put_first(names := await trio.to_thread.run_sync(most_wanted, files, wanted))
                while names and names[0] in follower.backlog and follower in self._behind():
                    await self._progress.wait()

    def _behind(self) -> list[Follower]:
        return [follower for follower in self._writing if follower.has_work and not follower.is_dropped]

    def _awaited(self) -> list[Follower]:
        """Returns the followers that a call waits for. An indexing that another call asked for can take any time."""
        own = (follower for follower in self._behind() if follower not in self._requested)
        return [follower for follower in own if not (follower.backlog and follower.backlog.has_only_large_logs)]

    def _ask_for_a_look(self) -> int:
        self._looks_asked += 1
        self._wake.set()
        return self._looks_asked

    def _note_progress(self) -> None:
        self._progress.set()
        self._progress = trio.Event()

    # Finding and writing them

    async def run(self) -> None:
        """Follows the sources until the checkout is gone."""
        try:
            async with trio.open_nursery() as nursery:
                while await self._look_once(nursery):
                    with trio.move_on_after(_TICK_SECONDS) as idle:
                        await self._wake.wait()
                    if idle.cancelled_caught and self._needs_tidying and not self._writing:
                        self._needs_tidying = False
                        nursery.start_soon(run_logged, self._tidy)
                nursery.cancel_scope.cancel()
        finally:
            self._looks_made = 1 << 62
            for follower in list(self._followers.values()):
                self._drop(follower)
            self._note_progress()
            with trio.CancelScope(shield=True):
                await self._close_dropped()

    async def _tidy(self) -> None:
        with suppress(Refusal, OSError):  # The next call meets the same failure, and reports it.
            await self._base.tidy()

    async def _close_dropped(self) -> None:
        while self._dropped:
            await trio.to_thread.run_sync(self._dropped.pop().watcher.close)

    async def _look_once(self, nursery: trio.Nursery) -> bool:
        """Finds the changes and starts to write them. Returns False once the checkout is gone."""
        self._wake = trio.Event()
        look, generation = self._looks_asked, self._base.generation
        is_asked = look > self._looks_made
        if not is_asked and (self.failure_warning or trio.current_time() < self._pause_until):
            return await trio.to_thread.run_sync(os.path.isdir, self._allowed.root)
        try:
            async with self._looking:
                started = trio.current_time()
                if not await self._find_changes(is_exact=is_asked):
                    return False
                if not is_asked:
                    self._pause_after(started)
        except Exception as error:
            if await self._recover_or_warn(first_cause(error), generation):
                return True
        for follower in self._followers.values():
            if follower.scan and follower.has_work and follower not in self._writing:
                self._writing.add(follower)
                nursery.start_soon(run_logged, self._write_backlog, follower)
        if not self._writing and self._followers and not self._must_list_sources:
            self.failure_warning = None
        if self.watch_warning and self.watch_warning != self._last_watch_warning:
            self._base.notes[self.watch_warning] = None
        self._last_watch_warning = self.watch_warning
        self._looks_made = look
        self._note_progress()
        return True

    async def _find_changes(self, is_exact: bool) -> bool:
        await self._close_dropped()
        if self._must_list_sources:
            await self._follow_the_sources()
        followers = list(self._followers.values())

        def poll() -> list[set[str] | None] | None:
            return [each.changes(is_exact) for each in followers] if os.path.isdir(self._allowed.root) else None

        if (found := await trio.to_thread.run_sync(poll)) is None:
            return False
        allowed: Permission | None = None
        for follower, paths in zip(followers, found, strict=True):
            suspects, follower.suspects = follower.suspects, set()
            paths = None if paths is None or suspects is None else paths | suspects
            if paths != set() and not follower.is_dropped:
                if allowed is None:
                    allowed = await trio.to_thread.run_sync(self._allowed.renewed)
                await follower.look(allowed, paths)
        return True

    async def _follow_the_sources(self) -> None:
        self._must_list_sources = False
        stored = await trio.to_thread.run_sync(self._base.reader.sources_if_any)
        sources = {source.name: source.at(self._allowed.root) for source in stored if source.is_on_disk}
        for name, follower in list(self._followers.items()):
            if name not in sources or not follower.follows(sources[name]):
                self.forget(name)
        for name in sources.keys() - self._followers.keys():
            self._followers[name] = Follower(self._base, sources[name], self._note_progress)
        if not self._followers:
            self.failure_warning = None

    async def _write_backlog(self, follower: Follower) -> None:
        name, generation, started = follower.source.name, self._base.generation, trio.current_time()
        lock = self._base.source_lock(name)
        try:
            while follower.has_work and not follower.is_dropped:
                async with lock:
                    # The source may have been purged or replaced while we waited for the lock.
                    current = await trio.to_thread.run_sync(self._base.reader.sources, name)
                    if not current or not follower.follows(current[0].at(self._allowed.root)):
                        self._drop(follower)
                    # Checkouts take turns, so that one's few changes don't wait for another's whole indexing.
                    await follower.write_backlog(must_pause=lambda: lock.statistics().tasks_waiting > 0)
            self.failure_warning = None
        except Exception as error:
            await self._recover_or_warn(first_cause(error), generation)
        finally:
            self._writing.remove(follower)
            self._note_progress()
        self._pause_after(started)
        self._needs_tidying = True
        self._base.semantic.wake()

    def _pause_after(self, started: float) -> None:
        now = trio.current_time()
        self._pause_until = now + min((now - started) * _PAUSE_FACTOR, _MAX_PAUSE_SECONDS)

    async def _recover_or_warn(self, error: BaseException, generation: int) -> bool:
        """Starts afresh after a failure. Returns whether the store was repaired, so that another look follows."""
        for name in list(self._followers):
            self.forget(name)
        self._must_list_sources = True
        try:
            if await self._base.recover(error, generation, self._allowed):
                self._ask_for_a_look()
                return True
        except (Refusal, OSError) as failure:
            log.warning("can't recover %s: %r", self._base.path, failure)
        warning = f"warning: changed files could not be indexed, so hits may be out of date. {error}"
        if warning != self.failure_warning:
            log.warning("can't refresh %s: %r", self._base.path, error)
        self.failure_warning = warning
        return False

    # Adding a source

    async def sync(self, source: Source, report: Callable[[str], None]) -> SyncResult:
        """Indexes a source now, and tells `report` of the progress. The caller holds the source's lock."""
        reader, checkout = self._base.reader, self._allowed.checkout_of(source)
        follower = Follower(self._base, source, self._note_progress)
        self._requested.add(follower)
        try:
            report("listing files")
            await trio.to_thread.run_sync(reader.sources, source.name)  # This creates or checks the store.
            async with self._looking:
                await follower.look(self._allowed, None)
                assert follower.scan
                files, skipped = follower.scan.files, follower.scan.skipped.copy()
                self._adopt(follower)
                self._writing.add(follower)
            await follower.write_backlog(report)
        except BaseException:
            self._drop(follower)
            raise
        finally:
            self._requested.remove(follower)
            self._writing.discard(follower)
        stored = await trio.to_thread.run_sync(reader.files, source.name, checkout)
        reasons = {file.path: stored[file.name].skipped for file in files if file.name in stored}
        unreadable = {path: reason for path, reason in reasons.items() if reason}
        return SyncResult(follower.changed, follower.removed, skipped | unreadable)

    async def start_with_the_project(self, source: Source) -> first_search.NotIndexed | None:
        """Defines the whole project as a source, and leaves its indexing to `run`, or returns why it doesn't."""
        follower = Follower(self._base, source, self._note_progress)
        try:
            async with self._looking:
                allowed = await trio.to_thread.run_sync(self._allowed.renewed)
                try:
                    await follower.look(allowed, None, first_search.MAX_FILES)
                except TooManyFiles as stopped:
                    return await trio.to_thread.run_sync(first_search.too_large, stopped.args[0])
                if refusal := await trio.to_thread.run_sync(first_search.refusal_for, follower.backlog.waiting_files):
                    return refusal
                await self._base.write(writer.define, source)
                self._adopt(follower)
        finally:
            if self._followers.get(source.name) is not follower:
                self._drop(follower)
        return None

    def _adopt(self, follower: Follower) -> None:
        self.forget(follower.source.name)
        follower.suspects = set()
        self._followers[follower.source.name] = follower
