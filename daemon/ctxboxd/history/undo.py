"""Takes back what one run changed, as far as that is safe. Call this from a thread."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ctxboxd.config.scope import Scope
from ctxboxd.history import repositories
from ctxboxd.history.change_log import Change, ChangeLog
from ctxboxd.history.checksums import current_state, is_same
from ctxboxd.history.report import has_same_content, ignored_paths, is_gits_own, is_restorable, moved_to
from ctxboxd.history.restoring import HOLDS_MORE, Restorer, Step, is_folder
from ctxboxd.history.store import RunChanges
from ctxboxd.protected.checked_changes import Version, version_of
from ctxboxd.protected.guard import was_held_back
from ctxboxd.protected.judge import Judge
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.support.files import is_within, within_any
from ctxboxd.support.safe_path import FileState, SafePath

CHANGED_SINCE = "changed since (`force` overrides)"
_NOT_KEPT = "no copy was kept (limits.undoBytes)"
_TOO_LARGE = "too large to keep a copy of as it is now (`force` overrides)"
_PRUNED = "git has since thrown away objects that it needs"
_OUR_LOCK = b"ctxbox undo\n"


class Undo:
    """One undo. Its own writes go into `ledger`, so that it can be undone in turn."""

    def __init__(
        self, run: RunChanges, scope: Scope, paths: WorkspacePaths, ledger: ChangeLog, force: bool
    ) -> None:
        self._run, self._scope, self._ledger, self._force = run, scope, ledger, force
        self._protected, self._restorer = Judge(paths), Restorer(run)
        # The mode that each folder is to end with.
        self._modes: dict[str, int] = {}
        # The paths that were not put back, for each reason.
        self.left: dict[str, list[str]] = defaultdict(list)
        # Repositories that the run made. They stay, because their objects may be the only copy of a commit.
        self.new_repositories: list[str] = []
        # The files that were removed or replaced with no copy kept.
        self.lost: list[str] = []

    def take_back(self, paths: Sequence[str]) -> None:
        """Without `paths`, all of the run's changes are taken back."""
        files, by_repository = self._chosen(paths)
        self._open_folders([*files, *(change for changes in by_repository.values() for change in changes)])
        steps = {change.path: self._step_for(change) for change in files}
        for step in list(steps.values()):
            if isinstance(step, Step) and step.moved_to and not isinstance(steps.get(step.moved_to), Step):
                steps[step.change.path] = _NOT_KEPT
        for path, step in steps.items():
            if isinstance(step, str):
                self.left[step].append(path)
        safe = self._with_copies([step for step in steps.values() if isinstance(step, Step)])
        # Refs need their objects, and a worktree's folder is empty only once its .git file has gone.
        self._take([step for step in safe if is_gits_own(step.change.path, self._scope)])
        for repository, changes in by_repository.items():
            if reason := self._take_together(repository, changes):
                self.left[f"git's refs, HEAD and index, all of them, as {reason}"].append(repository)
        self._take([step for step in safe if not is_gits_own(step.change.path, self._scope)])
        for path, reason in self._restorer.failures.items():
            self.left[reason].append(path)
        for path, mode in sorted(self._modes.items(), reverse=True):
            with suppress(OSError), SafePath(path) as place:
                if is_folder(place.state()):
                    place.chmod(mode)

    def _chosen(self, paths: Sequence[str]) -> tuple[list[Change], dict[str, list[Change]]]:
        """The changes that stand alone, and those of each repository, which go together."""
        git, files, by_repository = self._scope.workspace.git, [], defaultdict[str, list[Change]](list)
        common_dir = git.common_dir if git else None
        moved = []
        for made in repositories.new_repositories(self._run):
            source = None if paths else repositories.moved_from(self._run, made)
            if source and self._can_take_all_in([source, made]):
                moved += [source, made]
            else:
                self.new_repositories.append(made)
        asked = {repositories.repository_of(path, self._scope.workspace) or path for path in paths}
        for change in self._run.changes:
            path = change.path
            is_moved = within_any(path, moved)
            repository = None if is_moved else repositories.repository_of(path, self._scope.workspace)
            if (paths and not within_any(path, asked)) or within_any(path, self.new_repositories):
                continue
            if path.endswith("/.git") and not is_folder(change.before) and not is_folder(change.after):
                repository = common_dir
            if repository and repositories.is_object(path, repository):
                files += [change] if change.before and not os.path.lexists(path) else []
            elif not repository:
                files.append(change)
            elif not repositories.was_only_refreshed(self._run, change):
                by_repository[repository].append(change)
        return files, by_repository

    def _can_take_all_in(self, folders: list[str]) -> bool:
        inside = (change for change in self._run.changes if within_any(change.path, folders))
        return not any(isinstance(self._step_for(change), str) for change in inside)

    def _open_folders(self, changes: list[Change]) -> None:
        """The run may have made a folder read-only, or closed it."""
        for change in sorted(changes, key=lambda change: change.path):
            if (
                change.after
                and is_folder(change.after)
                and ~change.after.mode & 0o700
                and not self._rule_against(change)
            ):
                with suppress(OSError), SafePath(change.path) as place:
                    if place.state() == change.after:
                        self._ledger.before_write(change.path)
                        place.chmod(change.after.mode | 0o700)
                        self._modes[change.path] = change.after.mode

    def _rule_against(self, change: Change) -> str:
        if not self._protected.rules.is_in_workspace(change.path):
            return "outside the workspace"
        decision = self._scope.config.policy.on_path("Edit", change.path)
        return "" if decision.effect == "allow" else f"covered by {decision.rule}"

    def _step_for(self, change: Change) -> Step | str | None:
        """Gives the step, or the reason to leave the path, or None if it is as it was already."""
        path, before = change.path, change.before
        try:
            now = FileState(self._modes[path]) if path in self._modes else current_state(path, self._run.root)
            if is_same(now, before):
                return None
            is_untouched = self._is_as_left(change, now)
            if reason := self._rule_against(change) or (
                CHANGED_SINCE if not is_untouched and not self._force else ""
            ):
                return reason
            if before and not (stat.S_ISREG(before.mode) or stat.S_ISLNK(before.mode) or is_folder(before)):
                return "it was not a file, a link or a folder"
            if not self._run.can_restore(change) and not has_same_content(before, now):
                other = moved_to(self._run, change)
                is_there = other and is_same(current_state(other.path, self._run.root), other.after)
                is_usable = other and is_there and not self._protected.rules.is_protected(path)
                return Step(change, now, other.path) if other and is_usable else _NOT_KEPT
            is_same_file = bool(before and now and stat.S_ISREG(now.mode) and now.inode == before.inode)
            is_shared = is_same_file and os.lstat(path).st_nlink > 1
            return self._objection(change, is_untouched) or Step(change, now, is_shared=is_shared)
        except OSError as error:
            return error.strerror or str(error)

    def _is_as_left(self, change: Change, now: FileState | None) -> bool:
        if repositories.is_index(change) and repositories.stages_the_same(
            change.path, f"{self._run.copy_of(change)}.after"
        ):
            # Where the run's end is unknown, the index as it is now stands in for it, and proves nothing.
            return change.is_certain or now != change.after
        # A folder that the run added or removed is judged by what is in it, not by its mode.
        was_added_or_removed = change.before is None or change.after is None
        is_just_a_folder = (
            was_added_or_removed and is_folder(now) and is_folder(change.before or change.after)
        )
        return is_just_a_folder or (change.is_certain and is_same(now, change.after))

    def _objection(self, change: Change, is_untouched: bool) -> str:
        """Undo is the agent's to call, so it may not undo the user's own changes to a protected file."""
        before = change.before
        if not self._protected.rules.is_protected(change.path) or is_folder(before):
            return ""
        present = version_of(change.path)
        wanted = Version(before.mode, os.fsencode(before.detail)) if before else None
        if before and stat.S_ISREG(before.mode):
            source = version_of(self._run.copy_of(change) if self._run.can_restore(change) else change.path)
            wanted = Version(before.mode, source.content if source else b"")
        if not (objection := self._protected.objection(change.path, present, present, wanted)):
            return ""
        was_planted = wanted and was_held_back(self._scope.data, wanted.content)
        is_safe = is_untouched and not objection.drops_a_deny and not was_planted
        return "" if is_safe else f"protected, and {objection.reason}"

    def _with_copies(self, steps: list[Step]) -> list[Step]:
        """Keeps what is about to be replaced. What can't be kept stays, unless it is surely just a tool's output."""
        # An ignored file may be all that is left of one that doesn't come back, as after `gzip`.
        is_all_back = not self.left and all(is_restorable(self._run, change) for change in self._run.changes)
        moving, ignored, safe = {step.moved_to for step in steps}, ignored_paths(self._scope), []
        # Content that is only moved back, or only changes its mode, needs no copy.
        staying = moving | {change.path for change, now, *_ in steps if has_same_content(change.before, now)}
        for step in steps:
            path = step.change.path
            self._ledger.before_restore(path, is_being_removed=path not in staying and not step.is_shared)
        for step in steps:
            path = step.change.path
            is_lost = path not in staying and not self._ledger.has_backup(path)
            if is_lost and not self._force and not (is_all_back and ignored.ignored_part(path)):
                self.left[_TOO_LARGE].append(path)
            else:
                safe.append(step)
                self.lost += [path] if is_lost else []
        return safe

    def _take(self, steps: list[Step]) -> None:
        self._restorer.take(steps)
        for change, *_ in steps:
            if change.before and is_folder(change.before):
                self._modes[change.path] = change.before.mode

    def _moved_on(self, repository: str, changed: set[str]) -> str:
        """Says how the user has built on the refs that the run left, if they have."""
        run, git = self._run, self._scope.workspace.git
        for path, state in run.heads.items():
            if (
                is_within(path, repository)
                and path not in changed
                and not is_same(current_state(path, self._run.root), state)
            ):
                return f"{run.name(path)} is {CHANGED_SINCE}"
        known = {*run.heads, f"{git.git_dir}/HEAD" if git else ""}
        for head, branch in repositories.checked_out(repository).items():
            if head not in known and branch in changed:
                return f"{run.name(branch)} is checked out in another worktree (`force` overrides)"
        return ""

    def _take_together(self, repository: str, changes: list[Change]) -> str:
        """Gives the reason if nothing was done."""
        if self.left and any(change.after and change.path.endswith("/refs/stash") for change in changes):
            return "the run's stash may hold work from files that were left"
        steps, singly_left = [], []
        for change in changes:
            step = self._step_for(change)
            if isinstance(step, Step):
                steps.append(step)
            elif step and not repositories.is_incidental(change.path):
                return f"{self._run.name(change.path)} is {step}"
            elif step and self._protected.rules.is_protected(change.path):
                singly_left.append((step, change.path))
        core = [step.change for step in steps if not repositories.is_incidental(step.change.path)]
        changed = {change.path for change in changes}
        if core and not self._force and (reason := self._moved_on(repository, changed)):
            return reason
        if any(change.before and repositories.lacks_objects(self._run, change) for change in core):
            return _PRUNED
        try:
            with ExitStack() as locks:
                for change in core:
                    if change.before and repositories.is_index(change):
                        locks.enter_context(_locked(change.path))
                self._restorer.prepare(steps, repository)
                for step in steps:
                    self._ledger.before_restore(step.change.path, is_being_removed=False)
                self._take(steps)
        except OSError as error:
            return (
                "git is busy there"
                if isinstance(error, FileExistsError)
                else f"it can't be written ({error.strerror})"
            )
        for reason, path in singly_left:
            self.left[reason].append(path)
        # A folder such as refs/heads/feature may well hold other branches by now.
        self._restorer.failures = {
            path: why
            for path, why in self._restorer.failures.items()
            if why != HOLDS_MORE or path not in changed
        }
        return ""


@contextmanager
def _locked(index: str) -> Iterator[None]:
    """Takes git's own lock. One that an interrupted undo left behind is taken over."""
    with SafePath(f"{index}.lock", create_folders=True) as place:
        if (version_of(f"{index}.lock") or (0, b""))[1] != _OUR_LOCK:
            with place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as lock:
                lock.write(_OUR_LOCK)
        try:
            yield
        finally:
            place.remove()
