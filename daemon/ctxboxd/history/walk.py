"""Finds the steps and paths that a request to undo, redo or show means. Call this from a thread."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.git.repository import GitLayout
from ctxboxd.history.decisions import Target
from ctxboxd.history.histories import Histories
from ctxboxd.history.report import hidden_by, listed, precious_losses, project_files, with_hidden
from ctxboxd.history.steps import Change, Step, StepReader
from ctxboxd.runs import journal
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.store import RunStore
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, parents
from ctxboxd.support.text import printable


class Selection(NamedTuple):
    """Which steps a caller means. With none of `run`, `through` and `turn`, it is the next in the walk."""

    run: StoredRun | None = None
    through: StoredRun | None = None
    turn: bool = False
    paths: Sequence[str] = ()
    is_redo: bool = False


class Walk:
    """Finds the steps that a request means."""

    def __init__(self, histories: Histories, scopes: ScopeResolver, runs: RunStore, scope: Scope) -> None:
        self._histories, self._scopes, self._runs = histories, scopes, runs
        # This becomes the scope of the checkout that the chosen steps changed.
        self.scope = self._callers_scope = scope
        self.content = histories.content(scope)
        self.timeline = histories.timeline(scope)
        self._reader = StepReader(scope.data, scope.workspace.project)
        # The steps in the chosen stretch that are left out, because they may be the user's work.
        self.passed_over: list[Step] = []

    def named(self, selection: Selection) -> list[Step] | None:
        """Returns the steps that the caller has named, newest first, or None if they named none."""
        if selection.turn:
            steps = self.timeline.of_last_turn(self.scope.workspace.root, journal.events(self.scope.data))
        elif run := selection.run or selection.through:
            first = self._step_of(run)
            self._move_to(first)
            if selection.run:
                return [first]
            if first.undoes:
                raise Refusal(f"{first.id} is an undo. To take it back, use `ctxbox redo`, or give it as the id.")
            if not (steps := self.timeline.since(first)):
                raise Refusal(f"{first.id} and every later step have been undone already.")
        else:
            return None
        named = selection.through.record.number if selection.through else None
        self.passed_over = [step for step in steps if step.is_doubtful and step.number != named]
        if len(self.passed_over) == len(steps):
            raise Refusal(self.nothing_to_undo())
        return [step for step in steps if step not in self.passed_over]

    def candidates(self, is_redo: bool = False) -> Iterator[Step]:
        """Yields the steps that a bare undo or redo may take, newest first."""
        root = self.scope.workspace.root
        for step in self.timeline.undos(root) if is_redo else self.timeline.work(root):
            if is_redo or (step.is_reported and not step.is_doubtful):
                yield step
            elif step.is_reported:
                self.passed_over.append(step)

    def nothing_to_undo(self) -> str:
        text = "No step that reported changes is still in place in this checkout, so there is nothing to undo."
        if other := next(self.timeline.work(self.scope.workspace.root), None):
            why = "may be the user's own work" if other.is_doubtful else "changed only ignored files or git's own"
            text += f" {other.id} {why}; to take it back, name it."
        return text

    def target(self, step: Step, paths: Sequence[str], is_whole: bool = False) -> Target:
        """Returns the step with its changes. Unless `is_whole` is set, what has been undone already isn't chosen."""
        stored = self._reader.changes(step)
        stored = stored._replace(changes=self._with_hidden(stored.changes))
        chosen = None if is_whole else self.timeline.rest_of(step)
        if paths:
            matching = {change.path for path in paths for change in self.matches(path, stored.changes)}
            return Target(step, stored, matching if chosen is None else matching & chosen, is_named=True)
        undo = self.timeline.undone_by.get(step.number) if is_whole else None
        return Target(step, stored, chosen, written_by_undo=self._reader.changes(undo).changes if undo else ())

    def copy_added_files(self, step: Step, changes: Sequence[Change]) -> None:
        """Returns once the store has all that a diff of these changes can be given."""
        self._histories.copy_added_files(self.scope, step, changes)

    def running_step(self, run: StoredRun) -> tuple[Step, list[Change]]:
        """Returns what a running job has changed so far."""
        root, changes = self._histories.changes_so_far(self.scope, run, with_content=True)
        return Step(run.folder, root, run.record.started, run.record.started), self._with_hidden(changes)

    def matches(self, pattern: str, changes: Sequence[Change]) -> list[Change]:
        """Returns the changes at or below a path or, if there are none, those that fit it as a glob."""
        root = self.scope.workspace.root
        base = self._callers_scope if os.path.isabs(pattern) else self.scope
        path = _as_recorded(base.absolute_path(pattern, "."), root)
        if literal := [change for change in changes if is_within(change.path, path)]:
            return literal
        # As in git's pathspecs, `*` matches across folders.
        glob = path.removeprefix(f"{root}/").replace("**/", "*")
        names = (change.path.removeprefix(f"{root}/") for change in changes)
        return [
            change
            for change, name in zip(changes, names, strict=True)
            if change.kind != "git"
            and not change.is_hidden
            and (fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}/*"))
        ]

    def check_paths(self, paths: Sequence[str], targets: Sequence[Target]) -> None:
        changes = [change for target in targets for change in target.stored.changes]
        if unknown := [path for path in paths if not self.matches(path, changes)]:
            names = listed([printable(path.removeprefix(f"{self.scope.workspace.root}/")) for path in unknown])
            steps = listed([target.step.id for target in targets])
            raise Refusal(
                f"{steps} didn't change {names}, so nothing was done. See `ctxbox diff {targets[0].step.id}`."
            )

    def check_running_jobs(self, since: float) -> None:
        """Refuses to go back past a job that is still changing files."""
        for run in self._runs.running(self.scope.data):
            root, changes = self._histories.changes_so_far(self.scope, run, with_content=False)
            deleted = [each for each in precious_losses(changes, root, self.content) if each.verb == "deleted"]
            times = [
                each.after.modified / 1e9 if each.after else run.record.started
                for each in project_files(changes) + deleted
            ]
            if root == self.scope.workspace.root and times and max(run.record.started, *times) > since:
                name = run.record.id
                raise Refusal(
                    f"{name} has changed files and is still running. Stop it first: `ctxbox jobs --stop {name}`. "
                    "To undo an earlier step, name it."
                )

    def _with_hidden(self, changes: Sequence[Change]) -> list[Change]:
        """A rule may be newer than the step."""
        return with_hidden(changes, hidden_by(self.scope.config.policy, self._scopes.read_gate(self.scope).closed))

    def _step_of(self, run: StoredRun) -> Step:
        name = run.record.id
        if run.record.state == "running":
            raise Refusal(f"{name} is still running. Stop it first: `ctxbox jobs --stop {name}`.")
        if (step := self.timeline.by_number.get(run.record.number)) is None:
            raise Refusal(f"{name} has no recorded changes, so there is nothing to undo.")
        return step

    def _move_to(self, step: Step) -> None:
        scope, git = self.scope, self.scope.workspace.git
        if step.root in (scope.workspace.root, ""):
            return
        if os.path.lexists(f"{step.root}/.git") or not git:
            if os.path.isdir(step.root) and (moved := self._scopes.at_folder(scope, step.root)).data == scope.data:
                self.scope = moved
                return
            raise Refusal(f"{step.id} ran in {step.root}, which is no longer a checkout of this project.")
        # The step may be the very one that removed its worktree.
        layout = GitLayout(git.common_dir, git.common_dir)
        self.scope = replace(scope, workspace=replace(scope.workspace, root=step.root, git=layout))


def _as_recorded(path: str, root: str) -> str:
    """The caller may know the workspace by a symlink to it. Symlinks inside it are paths in their own right."""
    if not is_within(path, root):
        for folder in (path, *parents(path)):
            if os.path.realpath(folder) == root:
                return root + path.removeprefix(folder)
    return path
