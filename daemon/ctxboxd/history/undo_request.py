"""One request to undo or redo: which steps it means, and the step that records it. Call this from a thread."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctxboxd.history.content import ContentStore, unhashed_key
from ctxboxd.history.decisions import Obstacle, Target
from ctxboxd.history.histories import Histories
from ctxboxd.history.own_steps import present_heads
from ctxboxd.history.ref_changes import with_unchanged_reftables
from ctxboxd.history.report import ChangeSummary, listed, summarize
from ctxboxd.history.restore import OpenedFolders, Restoration, Restorer, clear_leftovers
from ctxboxd.history.steps import Change, Step, StepChanges, save_step
from ctxboxd.history.undo import UndoPlan
from ctxboxd.history.undo_report import UndoReport, describe_undo
from ctxboxd.history.versions import HASH_LENGTH, has_same_content, is_folder, is_regular
from ctxboxd.history.walk import Selection, Walk
from ctxboxd.runs import journal
from ctxboxd.runs.record import CHANGES_FOLDER, Record, StoredRun, load
from ctxboxd.runs.store import RunStore
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath, remove_tree, state_of

_REASON_FOR_ERRNO = {
    errno.ENOTEMPTY: "the folder holds other files",
    errno.ELOOP: "a link or a file is where its folder was",
    errno.ENOTDIR: "a link or a file is where its folder was",
    errno.EEXIST: "git is busy there, or something else is in its place",
    errno.ENOSPC: "the disk is full; free some space and undo again",
}


class UndoResult(NamedTuple):
    report: UndoReport
    steps: list[Step]
    # The run that records it, or None if nothing was written.
    run: StoredRun | None = None
    summary: ChangeSummary = ChangeSummary()


class UndoRequest:
    """Its writes are stored as a step before it makes them. So it can be taken back, and finished after a kill."""

    def __init__(self, walk: Walk, histories: Histories, runs: RunStore, force: bool, is_dry_run: bool) -> None:
        self._walk, self._histories, self._runs, self._force, self._is_dry_run = (
            walk,
            histories,
            runs,
            force,
            is_dry_run,
        )
        self._content = walk.content
        self._folders = OpenedFolders()
        # An undo that was cut short, and that this one finishes.
        self._unfinished: Target | None = None
        self._is_partial = False

    def carry_out(self, selection: Selection, end_sessions: Callable[[Sequence[Target]], list[str]]) -> UndoResult:
        """`end_sessions` ends those that the undo would confuse, and returns a note for each."""
        walk = self._walk
        with self._content.pinning(), self._folders:
            targets = self._choose(selection)
            notes = [] if self._is_dry_run else end_sessions(targets)
            since = self._histories.before_own_writes(walk.scope)
            self._is_partial = bool(selection.paths)
            plan = self._plan(targets)
            if quiet := self._quiet_steps_in_the_way(plan, targets):
                plan = self._plan(targets := [*quiet, *targets])
            numbers = self._unfinished.step.undoes if self._unfinished else [each.step.number for each in targets]
            steps = [walk.timeline.by_number[number] for number in numbers if number in walk.timeline.by_number]
            if blockers := self._later_steps_in_the_way(plan, targets, selection):
                return UndoResult(self._blocked(steps, blockers, plan), steps)
            restorations = plan.restorations()
            if self._is_dry_run or not (restorations or self._unfinished or plan.left or self._is_news(targets)):
                changes = [each.change for each in restorations]
                summary = summarize(steps[0]._replace(gap=""), changes, walk.scope, self._content)
                return UndoResult(self._describe(steps, plan, changes), steps, summary=summary)
            result = self._write(plan, restorations, targets, steps, notes)
        self._histories.after_own_writes(walk.scope, {*plan.tree.wanted, *self._folders.modes}, since)
        self._histories.note_growth(walk.scope)
        return result

    def _is_news(self, targets: Sequence[Target]) -> bool:
        """Whether the walk must remember this undo, even if the files are already as they were."""
        return any(self._walk.timeline.rest_of(target.step) != frozenset() for target in targets)

    def _choose(self, selection: Selection) -> list[Target]:
        walk = self._walk
        if unfinished := self._undo_to_finish(selection):
            self._unfinished = walk.target(unfinished, (), is_whole=True)
            forward = [each._replace(before=each.after, after=each.before) for each in self._unfinished.stored.changes]
            return [Target(unfinished, StepChanges(forward, {}))]
        if (steps := walk.named(selection)) is not None:
            # A step that is named alone is taken back again, even if it was undone before.
            is_whole = bool(selection.run) and walk.timeline.rest_of(steps[0]) == frozenset()
            targets = [walk.target(step, selection.paths, is_whole) for step in steps]
            walk.check_paths(selection.paths, targets)
            if not selection.run:
                walk.check_running_jobs(steps[-1].started)
            return targets
        for step in walk.candidates(selection.is_redo):
            target = walk.target(step, selection.paths)
            if target.chosen is None or (target.chosen and (selection.paths or self._can_go_on(target))):
                walk.check_paths(selection.paths, [target])
                walk.check_running_jobs(step.ended)
                return [target]
        if selection.is_redo:
            raise Refusal("No undo is in force in this checkout, so there is nothing to redo.")
        walk.check_running_jobs(0)
        if selection.paths:
            raise Refusal("No step that is still in place has changed those paths, so there is nothing to undo.")
        raise Refusal(walk.nothing_to_undo())

    def _undo_to_finish(self, selection: Selection) -> Step | None:
        """Returns an undo that was cut short, if the request is the same again or names nothing."""
        timeline, named = self._walk.timeline, selection.run or selection.through
        undo = timeline.unfinished_undo(self._walk.scope.workspace.root)
        if undo is None or selection.paths or selection.is_redo != timeline.is_redo(undo):
            return None
        return undo if not named or named.record.number in undo.undoes else None

    def _can_go_on(self, target: Target) -> bool:
        """Whether a step that was undone in part has more to give, now or after a moment."""
        plan = self._plan([target])
        return bool(plan.restorations()) or any(obstacle.is_passing for obstacle in plan.rest.values())

    def _plan(self, targets: Sequence[Target]) -> UndoPlan:
        if not self._is_dry_run:
            for change in (change for target in targets for change in target.stored.changes):
                if change.after and is_folder(change.after) and ~change.after.mode & 0o700:
                    self._folders.open(change.path)
        return UndoPlan(self._walk.scope, self._content, self._folders, targets, self._force)

    def _quiet_steps_in_the_way(self, plan: UndoPlan, targets: Sequence[Target]) -> list[Target]:
        """Returns the later steps such as `git add` or `git gc`, if the step's refs can't go back without them."""
        step, conflicts = targets[0].step, {path for path, obstacle in plan.rest.items() if obstacle.is_conflict}
        if (
            len(targets) > 1
            or step.undoes
            or not any(each.kind == "git" and each.path in conflicts for each in targets[0].stored.changes)
        ):
            return []
        later = [each for each in self._walk.timeline.since(step) if not each.is_reported and not each.is_doubtful]
        quiet = [self._walk.target(each, ()) for each in later if each != step]
        quiet = [each for each in quiet if all(change.kind == "git" for change in each.stored.changes)]
        return quiet if quiet and len(self._plan([*quiet, *targets]).left) < len(plan.left) else []

    def _later_steps_in_the_way(self, plan: UndoPlan, targets: Sequence[Target], selection: Selection) -> list[Step]:
        """To undo half of a step that later ones built on would leave a tree that never was."""
        conflicts = {path for path, obstacle in plan.rest.items() if obstacle.is_conflict}
        if not conflicts or not selection.run or selection.paths or targets[0].step.undoes:
            return []
        later = (step for step in self._walk.timeline.since(targets[-1].step) if step != targets[-1].step)
        candidates = (self._walk.target(step, ()) for step in later if step.is_reported and not step.is_doubtful)
        return [
            each.step for each in candidates if not conflicts.isdisjoint(change.path for change in each.stored.changes)
        ]

    def _blocked(self, steps: list[Step], blockers: list[Step], plan: UndoPlan) -> UndoReport:
        root, name = self._walk.scope.workspace.root, steps[-1].id
        files = listed([change.name(root) for change, obstacle in plan.left.values() if obstacle.is_conflict])
        later = listed([step.id for step in reversed(blockers)], max_names=10)
        through = (
            f'ctx_undo(through="{name}")'
            if self._walk.scope.caller.reader == "tool"
            else f"ctxbox undo --through {name}"
        )
        return UndoReport(
            [
                f"nothing of {name} was undone, as {later} changed the same places later ({files})",
                f"to undo it and every later step (--through): {through}",
                "to undo only some of its files, name them; `force` overwrites the later changes",
            ],
            has_failed=True,
        )

    def _describe(self, steps: list[Step], plan: UndoPlan, changes: list[Change]) -> UndoReport:
        timeline = self._walk.timeline
        # An undo of an undo is told of as a redo of the steps behind it, however long the chain is.
        shown, is_redo = steps, False
        while behind := [
            timeline.by_number[number] for step in shown for number in step.undoes if number in timeline.by_number
        ]:
            shown, is_redo = behind, not is_redo
        titles = [(record.title if (record := load(step.folder)) else "") for step in shown]
        return describe_undo(
            plan,
            changes,
            dict(zip(shown, titles, strict=True)),
            self._walk.passed_over,
            self._walk.scope,
            self._content,
            is_redo=is_redo,
            is_dry_run=self._is_dry_run,
            is_partial=self._is_partial,
        )

    def _write(
        self, plan: UndoPlan, planned: list[Restoration], targets: Sequence[Target], steps: list[Step], notes: list[str]
    ) -> UndoResult:
        scope, unfinished = self._walk.scope, self._unfinished
        title = listed([step.id for step in steps], max_names=10)
        record = Record(number=0, language="undo", title=title, started=time.time(), notes=notes)
        capture = self._runs.begin(scope.data, record, scope.settings.limits)
        record.state = "interrupted"
        try:
            restorations, linked = self._keep_present(plan, planned)
            # What the undo that was cut short has written already.
            done = (
                [
                    each
                    for each in unfinished.stored.changes
                    if each.path not in plan.tree.wanted and each.path not in plan.rest
                ]
                if unfinished
                else []
            )
            not_chosen = (
                each.path
                for target in targets
                if target.is_named
                for each in target.stored.changes
                if each.path not in (target.chosen or ())
            )
            rest = {*not_chosen, *(unfinished.step.rest if unfinished else ())} - plan.tree.wanted.keys()
            step = Step(capture.run.folder, scope.workspace.root, record.started, time.time(), is_reported=True)
            step = step._replace(undoes=tuple(each.number for each in steps), rest=tuple(sorted({*rest, *plan.rest})))
            save_step(
                step._replace(is_finished=False), StepChanges([*done, *(each.change for each in restorations)], {})
            )
            if unfinished:
                clear_leftovers((change.path for change in unfinished.stored.changes), scope.workspace.root)
                remove_tree(f"{unfinished.step.folder}/{CHANGES_FOLDER}")

            restorer = Restorer(self._content, self._folders)
            restorer.restore(restorations)
            for each in restorations:
                if error := restorer.failures.get(each.path):
                    self._note_failure(plan, each.change, error, linked)
                else:
                    done.append(_as_written(each.change))
            done = with_unchanged_reftables(done, self._content)
            step = step._replace(rest=tuple(sorted({*rest, *plan.rest})), ended=time.time(), is_reported=bool(done))
            save_step(step, StepChanges(done, present_heads(done, self._content)))
            summary = summarize(step, done, scope, self._content)
            report = self._describe(steps, plan, done)
            record.changed = summary.text
            if self._histories.reserve.is_disk_full() and linked:
                notes.append(
                    f"the disk is still full, as what was removed is kept; `ctxbox purge {record.id}` frees it"
                )
            capture.stdout.write_now("".join(f"{line}\n" for line in (*report.lines, *report.files)).encode())
            record.state, record.exit_code = "exited", int(report.has_failed)
        finally:
            record.seconds = time.time() - record.started
            stored = self._runs.end(capture, "")
        names = [" ".join(line.split()) for line in report.files[:4]]
        detail, root = f"{report.lines[0].partition(': ')[0]}; {listed(names)}".removesuffix("; "), scope.workspace.root
        journal.write(
            scope.data, journal.LogEntry(record.started, "ran", f"undo: {title}", detail, record.id, root=root)
        )
        return UndoResult(report, steps, stored, summary)

    def _keep_present(self, plan: UndoPlan, planned: list[Restoration]) -> tuple[list[Restoration], set[str]]:
        """Keeps what is about to be replaced. Returns the writes that may go ahead, and the keys that are links."""
        # Content that is only moved back, or only changes its mode, needs no copy.
        surviving = {each.source for each in planned}
        restorations, linked, refused_groups = [], set(), set()
        for each in planned:
            now: FileState | None = each.change.before
            if now and is_regular(now) and each.path not in surviving and not has_same_content(now, each.change.after):
                now, is_link = _keep(each, now, self._content)
                if now is None:
                    plan.leave(each.change, Obstacle("no copy of it as it is now can be kept (limits.undoBytes)"))
                    refused_groups.add(each.group)
                    continue
                if is_link:
                    linked.add(now.detail)
            restorations.append(each._replace(change=each.change._replace(before=now)))
        for each in restorations:
            if each.group and each.group in refused_groups:
                plan.leave(each.change, Obstacle("it goes with a file that was left"))
        return [each for each in restorations if not each.group or each.group not in refused_groups], linked

    def _note_failure(self, plan: UndoPlan, change: Change, error: OSError, linked: set[str]) -> None:
        if change.before and change.before.detail in linked:
            os.unlink(self._content.path_of(change.before.detail))  # The file lives on, and may be written.
        if change.kind != "git" or error.errno != errno.ENOTEMPTY:
            reason = _REASON_FOR_ERRNO.get(error.errno or 0, error.strerror or str(error))
            plan.leave(change, Obstacle(reason, is_passing=error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EBUSY)))


def _keep(restoration: Restoration, now: FileState, content: ContentStore) -> tuple[FileState | None, bool]:
    """Returns the file's state with the key of its copy, or None if there can be none, and whether that is a link."""
    is_hashed = len(now.detail) == HASH_LENGTH
    if is_hashed and content.is_intact(now):
        return now, False
    with logging_failure("keeping a file before an undo", errnos=UNREACHABLE), SafePath(restoration.path) as entry:
        as_link = now if is_hashed else now._replace(detail=unhashed_key(now.inode, now.size, now.modified))
        # A hard link needs no room, which serves for bulk, for a very large file, and on a full disk.
        if not is_hashed and not restoration.in_place and content.link(entry, as_link, is_last_name=True):
            return as_link, True
        with entry.open() as file:
            copied, no_copy = content.add(file, now)
        if not no_copy:
            return copied, False
        if not restoration.in_place and content.link(entry, as_link, is_last_name=True):
            return as_link, True
    return None, False


def _as_written(change: Change) -> Change:
    """Returns the change with the inode and the time that the file really got."""
    with logging_failure("looking at a restored file", errnos=UNREACHABLE):
        if change.after and is_regular(change.after) and (now := state_of(change.path)):
            return change._replace(after=change.after._replace(size=now.size, inode=now.inode, modified=now.modified))
    return change
