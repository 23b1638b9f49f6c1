"""Makes steps of what changes in one checkout while calls are open there.

All of its work happens in order, in a thread of its own. A caller waits only as long as it can afford, and the work
goes on without it. The open calls are stored with the checkpoint, so a step outlives a restart of the daemon.
"""

import glob
import json
import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, TypeVar

import apsw

from ctxboxd.config.scope import Scope
from ctxboxd.history import attribution, checkpoint
from ctxboxd.history.attribution import Observation, ToolCall
from ctxboxd.history.backups import NoCopy
from ctxboxd.history.checkpoint import Checkpoint
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.own_steps import CallEnd, OwnSteps, StoredStep
from ctxboxd.history.reserve import Reserve
from ctxboxd.history.steps import change_from
from ctxboxd.support.changed_paths import Watcher, watcher_for
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import inode_of, write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")
_SCHEMA = f"""{checkpoint.SCHEMA};
CREATE TABLE IF NOT EXISTS calls (id TEXT PRIMARY KEY, json);
CREATE TABLE IF NOT EXISTS observations (call TEXT, json);
CREATE TABLE IF NOT EXISTS checkout (root BLOB PRIMARY KEY)"""
# Linux dates files by a coarser clock than the usual one, and a call's start is compared with those dates.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.25, 1
_RETRY_COPIES_SECONDS = 600
_COPIES_PER_BATCH, _LARGE_BYTES = 200, 1 << 20
_HOUR_NS = 3600 * 10**9
# How long a call stays open without an end: one that may still be at its permission prompt, and any other.
_MAX_RUNNING_NS, _MAX_WAITING_NS = 24 * _HOUR_NS, _HOUR_NS
_MAX_OPEN_CALLS = 200
_BEFORE_FIRST = "it began before the first checkpoint was whole, so its changes may be missing"
_LATE = "it began before the checkpoint had caught up, so edits made just before it may be missing"
_DAEMON_STOPPED = "the daemon stopped during it, so this is all that changed until the daemon started again"
_NOTED_LATE = "its changes could be noted only some time after its end"
_UNANNOUNCED = "its start wasn't reported, so its changes may be missing"


def file_time() -> int:
    return time.clock_gettime_ns(_FILE_CLOCK)


class Coverage(NamedTuple):
    """How a checkout's checkpoint stands, for `doctor`."""

    has_events: bool
    left_out: list[tuple[str, NoCopy]]


class Checkout:
    def __init__(self, scope: Scope, file: str, steps: OwnSteps, closed: Collection[str], reserve: Reserve) -> None:
        """`file` is the checkpoint's database, and `closed` are ctxbox's own folders."""
        # The scope of the latest call.
        self.scope = scope
        self.last_used = self._opened = time.monotonic()
        self._root, self._file, self._steps, self._closed = scope.workspace.root, file, steps, tuple(closed)
        self._content, self._reserve = steps.content, reserve
        self._worker = ThreadPoolExecutor(1, "checkout")
        self._keeper: threading.Thread | None = None
        self._is_whole, self._is_closed = threading.Event(), threading.Event()
        self._db: apsw.Connection | None = None
        self._inode: int | None = None
        self._watcher = Watcher()
        self._checkpoint: Checkpoint
        self._calls: list[ToolCall] = []
        # The calls that have gone ahead without waiting for their turn in the worker.
        self._late: list[ToolCall] = []
        # Why the last catch-up failed, if it did.
        self.problem = ""

    # These methods are for any thread but trio's.

    def begin(self, call: ToolCall, seconds: float) -> None:
        """Opens a call once the checkpoint has caught up. It waits that long at most."""
        deadline = time.monotonic() + seconds
        begun = self._submit(self._begin, call)
        try:
            begun.result(seconds)
        except TimeoutError:
            call.is_late = True
            self._late.append(call)
            # The worker has the database, so until its turn the call outlives a crash in a file of its own.
            with logging_failure("noting a late call", expected=(FileNotFoundError,)):
                write_atomically(note := f"{self._file}.{os.urandom(4).hex()}.late", _as_json(call).encode())
                begun.add_done_callback(lambda _: Path(note).unlink(missing_ok=True))
        # In a small checkout the first copies take a moment. In a large one, waiting again would gain nothing.
        self._is_whole.wait(min(deadline, self._opened + seconds) - time.monotonic())

    def end(self, call: ToolCall, end: CallEnd) -> "Future[StoredStep | None]":
        """Closes the open call that has this one's key, and stores its step if it changed anything."""
        return self._submit(self._end, call, end, file_time())

    @property
    def root(self) -> str:
        return self._root

    def has_open(self, key: str) -> bool:
        return any(call.key == key for call in (*self._calls, *self._late))

    @property
    def has_calls(self) -> bool:
        return bool(self._calls or self._late)

    def get_ready(self) -> None:
        """Starts to make the checkpoint, so that it is whole by the first call."""
        self._submit(self._catch_up)

    def start_turn(self, session: str) -> None:
        """Stores what the session's unended calls changed, and gets the checkpoint ready for its next."""
        self._submit(self._start_turn, session, file_time())

    def settle(self) -> None:
        """Stores what the editors' open calls have changed so far, so that it can be shown or undone."""
        self._submit(self._settle).result()

    def catch_up(self) -> None:
        self._submit(self._catch_up).result()

    def disown(self, paths: Collection[str], since: int) -> None:
        """Takes changes away from the open calls, because ctxbox made or recorded those itself."""
        self._submit(self._disown, paths, since).result()

    def changed_by_job(self, run_folder: str) -> list[Observation]:
        def find() -> list[Observation]:
            self._catch_up()
            calls = (call for call in self._calls if call.run_folder == run_folder)
            return [each for call in calls for each in attribution.shares_without_end(call, self._root).own]

        return self._submit(find).result() or []

    def coverage(self) -> Coverage | None:
        """Returns None while the first checkpoint is still being made."""
        if not self._is_whole.is_set():
            return None
        return self._submit(lambda: Coverage(self._watcher.has_events, self._checkpoint.left_out())).result()

    def close(self) -> None:
        self._is_closed.set()
        self._worker.submit(self._disconnect)
        self._worker.shutdown()
        if self._keeper:
            self._keeper.join()

    def _submit(self, work: Callable[..., T], *arguments: object) -> "Future[T | None]":
        """No failure of the history may fail a call, so the result is None after one."""

        def run() -> T | None:
            try:
                if not self._is_closed.is_set():
                    with self._content.pinning():
                        self._connect()
                        return work(*arguments)
            except Exception as error:
                self._note_failure(error)
            return None

        try:
            return self._worker.submit(run)
        except RuntimeError:  # It was closed a moment ago.
            nothing: Future[T | None] = Future()
            nothing.set_result(None)
            return nothing

    # The rest runs in the worker.

    def _note_failure(self, error: Exception) -> None:
        problem = (error.strerror if isinstance(error, OSError) else None) or str(error)
        if problem != self.problem and os.path.isdir(self._root):
            log.warning("the history of %s failed", self._root, exc_info=error)
        self.problem = problem
        if isinstance(error, apsw.CorruptError | apsw.NotADBError):
            self._disconnect()
            remove_database(self._file)

    def _connect(self) -> None:
        if self._db and inode_of(self._file) == self._inode:
            return
        self._disconnect()
        os.stat(self._root)  # If the project was renamed, its data has gone with it, and none must be made here.
        os.makedirs(os.path.dirname(self._file), mode=0o700, exist_ok=True)
        db = apsw.Connection(self._file)
        db.set_busy_timeout(10_000)
        for name, value in (("journal_mode", "wal"), ("synchronous", "normal"), ("journal_size_limit", 4 << 20)):
            db.pragma(name, value)
        db.execute(_SCHEMA)
        tops = self.scope.workspace.tops
        self._watcher = watcher_for(tops, self.scope.data)
        self._checkpoint = Checkpoint(db, tops, self._closed, self._content, self._watcher)
        self._db, self._inode = db, inode_of(self._file)
        if not self._calls:
            self._store_earlier_late_calls(db)
            self._calls = list(stored_calls(db))
        self._follow_rename(db)
        for call in self._calls[:]:
            if call.kind == "job" and not self._steps.is_running(call.run_folder):
                self._end(call, CallEnd(), file_time(), gap=_DAEMON_STOPPED)

    def _store_earlier_late_calls(self, db: apsw.Connection) -> None:
        """Takes in the calls that went ahead of a daemon that was then killed."""
        for note in map(Path, glob.glob(f"{glob.escape(self._file)}.*.late")):
            with logging_failure("reading a late call", expected=(FileNotFoundError, ValueError)):
                call = ToolCall(**json.loads(note.read_bytes()))
                if not self.has_open(call.key):
                    call.gap = _DAEMON_STOPPED
                    db.execute("INSERT OR IGNORE INTO calls VALUES (?, ?)", (_id_of(call), _as_json(call)))
                    note.unlink()

    def _follow_rename(self, db: apsw.Connection) -> None:
        stored_root = db.execute("SELECT root FROM checkout").get
        if stored_root == os.fsencode(self._root):
            return
        with db:
            db.execute("DELETE FROM checkout; INSERT INTO checkout VALUES (?)", (os.fsencode(self._root),))
            if stored_root:
                self._checkpoint.move(os.fsdecode(stored_root), self._root)
                for call in self._calls:
                    call.move(os.fsdecode(stored_root), self._root, self.scope.data)
                    self._save(call, with_observations=True)

    def _disconnect(self) -> None:
        self._watcher.close()
        if self._db:
            self._db.close(force=True)
        self._db, self._watcher = None, Watcher()

    def _begin(self, call: ToolCall) -> None:
        was_listed = self._checkpoint.is_listed
        self._try_to_catch_up()
        if self.problem:
            call.gap = f"the checkpoint failed ({self.problem}), so its changes may be missing"
        elif call.is_late:
            call.gap = _LATE if was_listed else _BEFORE_FIRST
        self._open_late_calls()
        if call not in self._calls:
            self._calls.append(call)
        for other in self._calls[:-_MAX_OPEN_CALLS]:
            if other.kind != "job":
                self._give_up(other)
        for other in self._calls[:]:
            if other.has_become(call):
                self._forget(other)
            elif other.note_later_call(call, has_ended=False):
                self._save(other)
        self._save(call)
        for path in call.paths:
            listed = self._checkpoint.entry(path)
            if (
                listed
                and listed.no_copy == "not yet"
                and (copied := checkpoint.first_copy(path, listed, self._content))
            ):
                self._checkpoint.note_copy(path, listed, copied)

    def _end(self, reported: ToolCall, end: CallEnd, now: int, gap: str = "") -> StoredStep | None:
        self._open_late_calls()
        matching = (
            call
            for call in reversed(self._calls)
            if call.key == reported.key and call.state not in ("background", "ended")
        )
        if (call := next(matching, None)) is None:
            call = reported
            call.started -= int((end.seconds or 0) * 10**9)
            call.gap, call.is_late = _UNANNOUNCED, True
            self._calls.append(call)
        call.gap = gap or call.gap
        self._reserve.release_if_full("step")
        self._try_to_catch_up(ending=call)
        if not self.problem:
            try:
                return self._store_ended(call, end, now)
            except (OSError, Refusal) as error:
                self._note_failure(error)
        # The call stays open, and its step is stored as soon as that works.
        call.state, call.gap = "ended", _NOTED_LATE
        self._steps.log_failure(self.scope, call, self.problem)
        return None

    def _store_ended(self, call: ToolCall, end: CallEnd, now: int) -> StoredStep:
        own, doubtful = attribution.shares_at_end(call, self._root, now, end.seconds)
        self._steps.store_doubtful(self.scope, call, doubtful)
        stored = self._steps.store(self.scope, call, own, end)
        self._forget(call)
        for other in self._calls:
            if other.note_later_call(call, has_ended=True):
                self._save(other)
        if end.is_background:
            call.state, call.gap, call.is_logged, call.started = "background", "", True, now
            self._calls.append(call)
            self._save(call)
        return stored

    def _start_turn(self, session: str, prompted: int) -> None:
        self._catch_up()
        # If that took long, a call of the new turn has gone ahead meanwhile.
        earlier = [call for call in self._calls if not call.is_late or call.started < prompted]
        for call in [call for call in earlier if call.session == session and call.kind != "job"]:
            if call.state == "passed":
                self._give_up(call)
                continue
            self._flush(call)
            if call.state in ("running", "beside"):
                # The user may have typed while it ran.
                call.state = "passed"
                self._save(call)

    def _settle(self) -> None:
        if self.has_calls:
            self._try_to_catch_up()
        for call in self._calls:
            is_jobs = call.kind == "job" and self._steps.is_running(call.run_folder)
            if not is_jobs and (call.observations or (call.state == "passed" and not call.is_logged)):
                self._flush(call)

    def _disown(self, paths: Collection[str], since: int) -> None:
        self._catch_up()
        for call in self._calls:
            if not call.observations.keys().isdisjoint(paths):
                for path in call.observations.keys() & paths:
                    call.observations[path] = [each for each in call.observations[path] if each.seen < since]
                call.observations = {path: kept for path, kept in call.observations.items() if kept}
                self._save(call, with_observations=True)

    def _try_to_catch_up(self, ending: ToolCall | None = None) -> None:
        try:
            self._catch_up(ending)
        except (OSError, apsw.Error) as error:
            self._note_failure(error)
            self._connect()

    def _catch_up(self, ending: ToolCall | None = None, is_exact: bool = True) -> None:
        assert self._db
        # A checkout that was renamed, or whose disk is unplugged, has lost nothing.
        os.stat(self._root)
        try:
            with self._db:
                findings = self._checkpoint.catch_up(FileKinds(self._root, self.scope.caller), is_exact)
                self._open_late_calls()
                owned = list(self._owners(findings, ending)) if self._calls else []
                rows = ((_id_of(call), json.dumps(observation)) for call, observation in owned)
                self._db.executemany("INSERT INTO observations VALUES (?, ?)", rows)
        except BaseException:
            self._checkpoint.note_rollback()
            raise
        # Steps are undone in order, so an earlier change to the same file can't wait for its call's end.
        owners = {observation.change.path: call for call, observation in owned}
        displaced = [
            call for call in self._calls if any(owners[path] is not call for path in call.observations.keys() & owners)
        ]
        for call in displaced:
            self._flush(call, is_at_work=call is ending or call.is_likely_running(time.time_ns()))
        for call, observation in owned:
            call.observations.setdefault(observation.change.path, []).append(observation)
        for call in displaced:
            self._save(call, with_observations=True)
        if is_exact:
            self.problem = ""
            for call in [call for call in self._calls if call.state == "ended"]:
                self._steps.store(self.scope, call, attribution.shares_at_end(call, self._root, 0, None).own, CallEnd())
                self._forget(call)
        if not self._keeper:
            self._keeper = threading.Thread(target=self._keep_up, name="checkout keeper", daemon=True)
            self._keeper.start()

    def _owners(
        self, findings: list[checkpoint.Finding], ending: ToolCall | None
    ) -> Iterator[tuple[ToolCall, Observation]]:
        now = time.time_ns()
        commands = [call for call in self._calls if call.kind != "edit"]
        running = {call for call in commands if call is ending or call.is_likely_running(now)}
        for change, when in findings:
            calls = [call for call in self._calls if not call.is_late or when >= call.started]
            owner, is_idle = attribution.owner_of(change, calls, ending, self._root, now)
            if owner:
                if owner.kind != "edit" and not is_idle:
                    running.add(owner)
                yield owner, Observation(change, when, now, is_idle)
        if findings and len(running) > 1:
            for call in running:
                call.has_overlapped = True

    def _open_late_calls(self) -> None:
        while self._late:
            if (call := self._late.pop(0)) not in self._calls:
                self._calls.append(call)

    def _flush(self, call: ToolCall, is_at_work: bool = False) -> None:
        """Stores what an open call has changed so far."""
        own, doubtful = attribution.shares_without_end(call, self._root, is_at_work)
        if own or not call.is_logged:
            self._steps.store(self.scope, call, own, end=None)
        self._steps.store_doubtful(self.scope, call, doubtful)
        call.observations, call.is_logged = {}, True
        self._save(call, with_observations=True)

    def _give_up(self, call: ToolCall) -> None:
        self._flush(call)
        self._forget(call)

    def _forget(self, call: ToolCall) -> None:
        assert self._db
        self._calls.remove(call)
        call.observations = {}
        with self._db:
            self._db.execute("DELETE FROM calls WHERE id = ?", (_id_of(call),))
            self._db.execute("DELETE FROM observations WHERE call = ?", (_id_of(call),))

    def _save(self, call: ToolCall, with_observations: bool = False) -> None:
        assert self._db
        with self._db:
            self._db.execute("INSERT OR REPLACE INTO calls VALUES (?, ?)", (_id_of(call), _as_json(call)))
            if with_observations:
                self._db.execute("DELETE FROM observations WHERE call = ?", (_id_of(call),))
                rows = ((_id_of(call), json.dumps(each)) for of_path in call.observations.values() for each in of_path)
                self._db.executemany("INSERT INTO observations VALUES (?, ?)", rows)

    def _tick(self) -> None:
        """Keeps the watcher's queue short and the next hook's work small, and catches saves during a prompt."""
        if any(call.state == "ended" for call in self._calls):
            self._catch_up()
        elif self._watcher.has_events:
            self._catch_up(is_exact=False)
        now = time.time_ns()
        for call in [call for call in self._calls if call.kind != "job"]:
            if now - call.started > (_MAX_RUNNING_NS if call.state == "running" else _MAX_WAITING_NS):
                self._give_up(call)

    # These run in the keeper's thread.

    def _keep_up(self) -> None:
        next_copies = 0.0
        while not self._is_closed.is_set():
            if self._checkpoint.lacks_copies and time.monotonic() >= next_copies:
                is_complete = self._make_first_copies()
                next_copies = 0 if is_complete else time.monotonic() + _RETRY_COPIES_SECONDS
            self._is_whole.set()
            self._is_closed.wait(_BUSY_TICK_SECONDS if self._calls else _IDLE_TICK_SECONDS)
            self._submit(self._tick).result()

    def _make_first_copies(self) -> bool:
        """Copies outside the worker, so that no hook waits behind a large file. Returns whether all found room."""
        paths = self._submit(lambda: self._checkpoint.paths_without_copies()).result() or []
        is_complete = True
        for start in range(0, len(paths), _COPIES_PER_BATCH):
            batch = map(os.fsdecode, paths[start : start + _COPIES_PER_BATCH])
            listed = self._submit(self._entries_without_copies, batch).result() or {}
            copies: dict[str, checkpoint.Entry] = {}
            with self._content.pinning():
                for path, entry in listed.items():
                    # The copies that are made already must not wait for a large one to count.
                    if entry.state.size > _LARGE_BYTES:
                        self._submit(self._note_copies, listed, copies).result()
                        copies = {}
                    if self._is_closed.is_set():
                        return False
                    if copied := checkpoint.first_copy(path, entry, self._content):
                        copies[path] = copied
                        is_complete &= not copied.no_copy
                self._submit(self._note_copies, listed, copies).result()
        return is_complete

    def _entries_without_copies(self, paths: Iterator[str]) -> dict[str, checkpoint.Entry]:
        entries = ((path, self._checkpoint.entry(path)) for path in paths)
        return {path: entry for path, entry in entries if entry and entry.no_copy and stat.S_ISREG(entry.state.mode)}

    def _note_copies(self, listed: dict[str, checkpoint.Entry], copies: dict[str, checkpoint.Entry]) -> None:
        assert self._db
        with self._db:
            for path, copied in copies.items():
                self._checkpoint.note_copy(path, listed[path], copied)


def _id_of(call: ToolCall) -> str:
    return ascii((call.key, call.started))


def _as_json(call: ToolCall) -> str:
    return json.dumps({each.name: getattr(call, each.name) for each in fields(call) if each.name != "observations"})


def stored_calls(db: apsw.Connection) -> Iterator[ToolCall]:
    for call_id, values in list(db.execute("SELECT id, json FROM calls")):
        call = ToolCall(**json.loads(values))
        for (row,) in db.execute("SELECT json FROM observations WHERE call = ? ORDER BY rowid", (call_id,)):
            change, *rest = json.loads(row)
            call.observations.setdefault(change[0], []).append(Observation(change_from(change), *rest))
        yield call


def remove_database(file: str) -> None:
    for path in (file, f"{file}-wal", f"{file}-shm", *glob.glob(f"{glob.escape(file)}.*.late")):
        with suppress(FileNotFoundError):
            os.unlink(path)
