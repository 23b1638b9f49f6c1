"""The histories of all projects: their stores, their watched checkouts and their steps. Call these from a thread."""

import glob
import hashlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import trio

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.history import retention
from ctxboxd.history.attribution import ToolCall, net_changes
from ctxboxd.history.backups import has_disk_space
from ctxboxd.history.checkout import Checkout, remove_database
from ctxboxd.history.content import ContentStore
from ctxboxd.history.own_steps import OwnSteps
from ctxboxd.history.record_import import (
    MANY_FILES,
    Recording,
    copy_added_files,
    import_recording,
    read_recording,
    recording_from,
    remove_backups,
)
from ctxboxd.history.report import ChangeSummary, classified, hidden_by, summarize, with_hidden
from ctxboxd.history.reserve import Reserve
from ctxboxd.history.steps import Change, Step, StepReader, save_step
from ctxboxd.history.timeline import Timeline
from ctxboxd.project import project_key
from ctxboxd.runs.record import CHANGES_FOLDER, StoredRun, load
from ctxboxd.runs.store import RunStore, folders_with_changes, run_number
from ctxboxd.support.files import Stamp, is_within, parents, stamp
from ctxboxd.support.safe_path import remove_tree

log = logging.getLogger(__name__)

FOLDER = "history"
_MAX_CHECKOUTS = 32
_IDLE_SECONDS = 4 * 3600
# A store that couldn't be given room isn't swept again for this long.
_SWEEP_PAUSE_SECONDS = 10
# Copies that were put off wait this long, so that they don't compete with the reply.
_REPLY_SECONDS = 0.05


def _checkpoint_file(scope: Scope) -> str:
    """The name stays the same when the project is renamed."""
    root, project = scope.workspace.root, scope.workspace.project
    name = hashlib.sha256(os.fsencode(root.removeprefix(project) if is_within(root, project) else root)).hexdigest()[
        :16
    ]
    return f"{scope.data}/{FOLDER}/checkpoints/{name}.db"


class _Project:
    def __init__(self, data: str, runs: RunStore, undo_bytes: int, histories: "Histories") -> None:
        self.content = ContentStore(f"{data}/{FOLDER}/content", undo_bytes, self._make_room)
        self.own_steps = OwnSteps(runs, self.content, histories.last_used)
        self.import_lock, self._trim_lock = threading.Lock(), threading.Lock()
        self.trim = partial(retention.trim, data, f"{data}/{FOLDER}", self.content)
        # The stamp of its runs' folder at the last sweep, and the bytes that only its steps needed then.
        self.swept: tuple[Stamp, int] | None = None
        self._next_sweep = 0.0

    def _make_room(self, size: int) -> None:
        with self._trim_lock:
            if time.monotonic() >= self._next_sweep:
                self.trim(math.inf, size)
                if self.content.used + size > self.content.max_bytes * 0.7:
                    self._next_sweep = time.monotonic() + _SWEEP_PAUSE_SECONDS


class Histories:
    def __init__(self, scopes: ScopeResolver, runs: RunStore) -> None:
        self._scopes, self._runs = scopes, runs
        self._lock = threading.Lock()
        self.reserve = Reserve(scopes.paths.data)
        self._undo_locks: dict[str, trio.Lock] = {}
        # This makes the copies that no reply waits for.
        self._copier = ThreadPoolExecutor(1, "copier")
        self._projects: dict[str, _Project] = {}
        # Each is listed under its checkpoint's file.
        self._checkouts: dict[str, Checkout] = {}

    def content(self, scope: Scope) -> ContentStore:
        return self._project(scope.data, scope.settings.limits.undo_bytes).content

    def turn_to_undo(self, scope: Scope) -> trio.Lock:
        """Returns the lock that lets one undo at a time write a project's checkouts. This needs no thread."""
        return self._undo_locks.setdefault(scope.data, trio.Lock())

    # Checkpoints

    def checkout(self, scope: Scope) -> Checkout:
        """Returns the scope's checkout, which is watched from its first call until it has long been idle."""
        file, project = _checkpoint_file(scope), self._project(scope.data, scope.settings.limits.undo_bytes)
        for other, checkout in list(self._checkouts.items()):
            is_same_file = other == file or not os.path.isdir(checkout.scope.data)
            if is_same_file and checkout.root != scope.workspace.root and not os.path.isdir(checkout.root):
                self._close(other)  # It was renamed.
        with self._lock:
            if file not in self._checkouts:
                self._checkouts[file] = Checkout(
                    scope, file, project.own_steps, self._scopes.paths.private_folders, self.reserve
                )
            checkout = self._checkouts[file]
            checkout.scope, checkout.last_used = scope, time.monotonic()
        if len(self._checkouts) > _MAX_CHECKOUTS:
            self._runs.has_grown.set()
        self.note_growth(scope)
        return checkout

    def watched(self, scope: Scope) -> Checkout | None:
        return self._checkouts.get(_checkpoint_file(scope))

    def with_open_call(self, key: str) -> Checkout | None:
        """Finds a call by its key alone, since the call may have moved to another folder or removed `.git`."""
        return next(
            (each for each in list(self._checkouts.values()) if each.has_open(key) and os.path.isdir(each.root)), None
        )

    def last_used(self, root: str) -> float:
        times = (each.last_used for each in list(self._checkouts.values()) if each.scope.workspace.root == root)
        return max(times, default=-math.inf)

    def before_own_writes(self, scope: Scope) -> int:
        """Call this before ctxbox writes or records writes itself. Returns the time to give to `after_own_writes`."""
        for checkout in self._busy_checkouts(scope):
            checkout.catch_up()
        return time.time_ns()

    def after_own_writes(self, scope: Scope, paths: Collection[str], since: int) -> None:
        """An agent may call ctxbox from its own shell, and those writes must not count for that call too."""
        for checkout in self._busy_checkouts(scope):
            checkout.disown(paths, since)

    def _busy_checkouts(self, scope: Scope) -> list[Checkout]:
        checkouts = (each for each in list(self._checkouts.values()) if each.has_calls)
        return [each for each in checkouts if is_within(scope.workspace.root, each.scope.workspace.root)]

    # Steps

    def scope_with_history(self, scope: Scope) -> Scope:
        """Returns the scope whose history a caller means. The agent may have worked from a folder further up."""
        if folders_with_changes(scope.data) or os.path.exists(_checkpoint_file(scope)):
            return scope
        if scope.workspace.git:
            return self._scopes.of_whole_checkout(scope)
        for folder in parents(scope.workspace.root):
            if os.path.isdir(f"{self._scopes.paths.projects}/{project_key(folder)}/{FOLDER}"):
                return self._scopes.at_folder(scope, folder)
        return scope

    def timeline(self, scope: Scope) -> Timeline:
        """Returns the project's steps, with what its open calls have changed so far."""
        if os.path.exists(_checkpoint_file(scope)):
            self.checkout(scope)
        for checkout in list(self._checkouts.values()):
            if checkout.scope.data == scope.data:
                checkout.settle()
        reader, steps = StepReader(scope.data, scope.workspace.project), []
        with self._project(scope.data, scope.settings.limits.undo_bytes).import_lock:
            for folder in folders_with_changes(scope.data):
                if self._runs.size_while_running(folder) is not None:
                    continue
                if not (step := reader.step(folder)) and (record := load(folder)):
                    step = self._step_of_earlier_run(scope, StoredRun(folder, record), reader)
                steps += [step] if step else []
        return Timeline(steps)

    def import_run(
        self, scope: Scope, run: StoredRun, since: int, unsaved: str, call: ToolCall | None
    ) -> ChangeSummary:
        """Makes a step of the record of a job that has just ended. `unsaved` is that record, if it isn't on disk.

        With the `call` of a shell that the job stands for, the summary has its losses too.
        """
        folder, reader = f"{run.folder}/{CHANGES_FOLDER}", StepReader(scope.data, scope.workspace.project)
        if not unsaved and not os.path.isdir(folder):
            return ChangeSummary()
        self.reserve.release_if_full("step")
        recording = recording_from(json.loads(unsaved), folder, reader) if unsaved else read_recording(folder, reader)
        if recording is None:
            return ChangeSummary("unknown, since their record is damaged", is_known=False)
        # If the supervisor was killed, that was a moment ago, so the files are still as the job left them.
        _, summary = self._import(scope, run, recording._replace(saw_end=True), time.time(), call)
        self.after_own_writes(scope, {change.path for change in recording.changes}, since)
        self.note_growth(scope)
        return summary

    def copy_added_files(self, scope: Scope, step: Step, changes: Sequence[Change]) -> None:
        """Copies what the step's import has put off. A diff asks again, in case the daemon had stopped."""
        copy_added_files(changes, step.root, self.content(scope))
        self.note_growth(scope)

    def _copy_after_reply(self, scope: Scope, step: Step, changes: Sequence[Change]) -> None:
        time.sleep(_REPLY_SECONDS)
        try:
            self.copy_added_files(scope, step, changes)
        except Exception:
            log.exception("copying the files that %s added failed", step.id)

    def changes_so_far(self, scope: Scope, run: StoredRun, with_content: bool) -> tuple[str, list[Change]]:
        """Returns the checkout of a running job, and what the job has changed there."""
        reader, root = StepReader(scope.data, scope.workspace.project), scope.workspace.root
        if recording := read_recording(f"{run.folder}/{CHANGES_FOLDER}", reader, is_running=True):
            root, changes = recording.root, [Change(*recorded[:3]) for recorded in recording.changes]
            if with_content:
                changes = import_recording(recording, self.content(scope)).changes
        elif checkout := self.with_open_call(run.folder):
            root, changes = checkout.scope.workspace.root, net_changes(checkout.changed_by_job(run.folder))
        else:
            changes = []
        return root, classified(changes, root, scope.caller, self.content(scope))

    def _step_of_earlier_run(self, scope: Scope, run: StoredRun, reader: StepReader) -> Step | None:
        """Imports a run that an earlier release stored, or that a killed daemon left."""
        record, folder = run.record, f"{run.folder}/{CHANGES_FOLDER}"
        ended = record.started + record.seconds
        if recording := read_recording(folder, reader):
            return self._import(scope, run, recording, ended)[0]
        return Step(run.folder, "", record.started, ended, is_reported=True) if os.listdir(folder) else None

    def _import(
        self, scope: Scope, run: StoredRun, recording: Recording, ended: float, call: ToolCall | None = None
    ) -> tuple[Step | None, ChangeSummary]:
        record, content = run.record, self.content(scope)
        with content.pinning():
            imported = import_recording(recording, content, may_put_off=True)
            changes = classified(imported.changes, recording.root, scope.caller, content)
            if not changes:
                remove_tree(recording.folder)
                return None, ChangeSummary()
            changes = with_hidden(changes, hidden_by(scope.config.policy))
            undone = run_number(record.title) if record.language == "undo" else None
            step = Step(run.folder, recording.root, record.started, ended, is_exact=recording.is_exact)
            summary = summarize(step, changes, scope, content)
            if call:
                own_steps = self._project(scope.data, scope.settings.limits.undo_bytes).own_steps
                # What a command left running has no command of its own. Later commands may well remove its log.
                own = [change for change in changes if call.command or change.doubt != "shared"]
                summary = summary._replace(losses=own_steps.losses(scope, call, own))
                step = step._replace(session=call.session)
            step = step._replace(is_reported=bool(summary.text), undoes=(undone,) if undone else ())
            try:
                save_step(step, imported._replace(changes=changes))
            except OSError as error:
                # The record stays as it is, so a later undo tries this again.
                text = f"{summary.text or 'only ignored files'} · this couldn't be stored for undo ({error.strerror})"
                return None, summary._replace(text=text, is_known=False)
        remove_backups(recording)
        if len(recording.changes) >= MANY_FILES:
            self._copier.submit(self._copy_after_reply, scope, step, changes)
        return step, summary

    # Space

    def note_growth(self, scope: Scope) -> None:
        """Wakes the housekeeping once enough has been stored to make that worthwhile."""
        limits = scope.settings.limits
        project = self._project(scope.data, limits.undo_bytes)
        if project.swept is None or project.content.added > min(limits.run_bytes, limits.undo_bytes) // 8:
            self._runs.has_grown.set()

    def trim(self, oldest: float, max_step_bytes: int, undo_bytes: int) -> None:
        """Stops watching idle checkouts, and applies the limits to all stores. `max_step_bytes` is for all together."""
        self.reserve.refill()
        by_use = sorted(self._checkouts.items(), key=lambda item: -item[1].last_used)
        for index, (file, checkout) in enumerate(by_use):
            is_idle = index >= _MAX_CHECKOUTS or time.monotonic() - checkout.last_used > _IDLE_SECONDS
            if is_idle and not self._runs.running(checkout.scope.data):
                self._close(file)
        needs = {}
        for folder in glob.glob(f"{glob.escape(self._scopes.paths.projects)}/*/{FOLDER}"):
            project = self._project(data := os.path.dirname(folder), undo_bytes)
            count = len(retention.checkpoint_files(folder))
            retention.remove_stale_checkpoints(folder, oldest, list(self._checkouts))
            runs = stamp(f"{data}/runs")
            has_changed = project.content.added or count != len(retention.checkpoint_files(folder))
            if has_changed or not has_disk_space(folder, 0) or not project.swept or project.swept[0] != runs:
                project.swept = runs, project.trim(math.inf)
            needs[project] = project.swept[1]
        share = retention.fair_share(needs.values(), max_step_bytes)
        for project, need in needs.items():
            if need > share:
                project.swept = None, project.trim(share)

    def purge(self, scope: Scope, with_checkpoints: bool) -> None:
        """Erases the content that no step needs any more, and with `with_checkpoints` the copy of each checkout."""
        self._copier.submit(lambda: None).result()  # No copy may arrive after the purge.
        if with_checkpoints:
            for file in retention.checkpoint_files(f"{scope.data}/{FOLDER}"):
                self._close(file)
                remove_database(file)
        self._project(scope.data, scope.settings.limits.undo_bytes).trim(math.inf)

    def _close(self, file: str) -> None:
        with self._lock:
            checkout = self._checkouts.pop(file, None)
        if checkout:
            checkout.close()

    def _project(self, data: str, undo_bytes: int) -> _Project:
        with self._lock:
            if data not in self._projects:
                self._projects[data] = _Project(data, self._runs, undo_bytes, self)
            self._projects[data].content.max_file_bytes = undo_bytes
            return self._projects[data]
