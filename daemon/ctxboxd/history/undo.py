"""Decides which of a run's changes can safely be taken back, and takes those back. Call this from a thread."""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from ctxboxd.config.scope import Scope
from ctxboxd.git.repository import checked_out_branches, stage_the_same
from ctxboxd.history import git_state
from ctxboxd.history.change_log import Change, ChangeLog
from ctxboxd.history.checksums import current_state, has_same_content, is_same
from ctxboxd.history.report import ignored_paths
from ctxboxd.history.restore import Restoration, Restorer, is_folder
from ctxboxd.history.store import RunChanges
from ctxboxd.protected.checked_changes import Version, version_of
from ctxboxd.protected.guard import was_held_back
from ctxboxd.protected.judge import Judge
from ctxboxd.protected.locations import workspace_paths
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, within_any
from ctxboxd.support.safe_path import NOT_THERE, FileState, SafePath

# The reasons for leaving a path as it is.
_CHANGED_SINCE = "changed since (`force` overrides)"
_NO_BACKUP = "no copy was kept (limits.undoBytes)"
_TOO_LARGE = "too large to keep a copy of as it is now (`force` overrides)"
_BEHIND_A_LINK = "a link or a file is where its folder was"
_REASON_FOR_ERRNO = {
    errno.ENOTEMPTY: "the folder holds other files",
    errno.ELOOP: _BEHIND_A_LINK,
    errno.ENOTDIR: _BEHIND_A_LINK,
}
_OUR_LOCK = b"ctxbox undo\n"


class Undo:
    """One undo. Its own writes go into `log`, so that it can be undone in turn."""

    def __init__(self, run: RunChanges, scope: Scope, log: ChangeLog, force: bool) -> None:
        self._run, self._scope, self._log, self._force = run, scope, log, force
        self._workspace, self._state_of = scope.workspace, partial(current_state, root=run.root)
        self._judge = Judge(workspace_paths(scope.workspace, scope.caller.home))
        self._restorer = Restorer(run)
        # The mode that each folder is to end with.
        self._folder_modes: dict[str, int] = {}
        # The paths that were not put back, by reason.
        self.left: dict[str, list[str]] = defaultdict(list)
        # The repositories that the run made. They stay, because their objects may be the only copy of a commit.
        self.new_repositories: list[str] = []
        # The files that were removed or replaced without a backup.
        self.lost: list[str] = []

    def take_back(self, paths: Sequence[str]) -> None:
        """Takes back the changes at and below `paths`, or all of them if that is empty."""
        singles, by_repository = self._select(paths)
        self._make_folders_writable([*singles, *(change for group in by_repository.values() for change in group)])
        restorations = self._back_up_present(self._plan_singles(singles))
        # Refs need their objects, and a worktree's folder is empty only once its .git file has gone. So git goes first.
        self._restore([each for each in restorations if git_state.is_git_metadata(each.path, self._workspace)])
        for git_dir, changes in by_repository.items():
            if reason := self._restore_repository(git_dir, changes):
                self.left[f"git's refs, HEAD and index, all of them, as {reason}"].append(git_dir)
        self._restore([each for each in restorations if not git_state.is_git_metadata(each.path, self._workspace)])
        for path, error in self._restorer.failures.items():
            self.left[_REASON_FOR_ERRNO.get(error.errno or 0, error.strerror or str(error))].append(path)
        for path, mode in sorted(self._folder_modes.items(), reverse=True):
            with logging_failure(f"setting the mode of {path}", errnos=NOT_THERE), SafePath(path) as entry:
                if is_folder(entry.state()):
                    entry.chmod(mode)

    # Choosing what to restore

    def _select(self, paths: Sequence[str]) -> tuple[list[Change], dict[str, list[Change]]]:
        """Returns the changes that are restored one by one, and those of each repository, which go together."""
        moved = self._find_moved_repositories(may_move=not paths)
        # To ask for one file of a repository is to ask for all of it.
        asked = {git_state.git_dir_of(path, self._workspace) or path for path in paths}
        singles, by_repository = [], defaultdict[str, list[Change]](list)
        for change in self._run.changes:
            path = change.path
            if (paths and not within_any(path, asked)) or within_any(path, self.new_repositories):
                continue
            git_dir = None if within_any(path, moved) else git_state.git_dir_of(path, self._workspace)
            if path.endswith("/.git") and not is_folder(change.before) and not is_folder(change.after):
                # A worktree's or a submodule's .git file belongs with the repository that it points into.
                git_dir = self._workspace.git.common_dir if self._workspace.git else None
            if not git_dir:
                singles.append(change)
            elif git_state.is_object(path, git_dir):
                # An object is put back if it has gone, and is never removed.
                if change.before and not os.path.lexists(path):
                    singles.append(change)
            elif not git_state.was_only_refreshed(self._run, change):
                by_repository[git_dir].append(change)
        return singles, by_repository

    def _find_moved_repositories(self, may_move: bool) -> list[str]:
        """Returns both paths of each repository that can be moved back whole. Other new ones are noted, and stay."""
        moved = []
        for made in git_state.new_repositories(self._run):
            source = git_state.moved_from(self._run, made) if may_move else None
            inside = (change for change in self._run.changes if source and within_any(change.path, [source, made]))
            if source and not any(isinstance(self._plan(change), str) for change in inside):
                moved += [source, made]
            else:
                self.new_repositories.append(made)
        return moved

    def _plan_singles(self, changes: list[Change]) -> list[Restoration]:
        plans = {change.path: self._plan(change) for change in changes}
        restorations = []
        for path, plan in plans.items():
            moved_to = plan.moved_to if isinstance(plan, Restoration) else None
            # A file can be moved back only if its new path is undone too.
            if moved_to and not isinstance(plans.get(moved_to), Restoration):
                plan = plans[path] = _NO_BACKUP
            if isinstance(plan, str):
                self.left[plan].append(path)
            elif plan:
                restorations.append(plan)
        return restorations

    def _plan(self, change: Change) -> Restoration | str | None:
        """Returns how to restore the path, or the reason to leave it, or None if it already is as it was."""
        path, before = change.path, change.before
        try:
            now = FileState(self._folder_modes[path]) if path in self._folder_modes else self._state_of(path)
            if is_same(now, before):
                return None
            if reason := self._rule_against(path):
                return reason
            is_untouched = self._is_as_run_left_it(change, now)
            if not is_untouched and not self._force:
                return _CHANGED_SINCE
            if before and not (stat.S_ISREG(before.mode) or stat.S_ISLNK(before.mode) or is_folder(before)):
                return "it was not a file, a link or a folder"
            if not self._run.has_backup(change) and not has_same_content(before, now):
                other = self._run.moved_to(change)
                is_still_there = other and is_same(self._state_of(other.path), other.after)
                if other and is_still_there and not self._judge.rules.is_protected(path):
                    return Restoration(change, now, moved_to=other.path)
                return _NO_BACKUP
            is_same_file = bool(before and now and stat.S_ISREG(now.mode) and now.inode == before.inode)
            has_other_names = is_same_file and os.lstat(path).st_nlink > 1
            return self._protection_against(change, is_untouched) or Restoration(change, now, None, has_other_names)
        except OSError as error:
            return error.strerror or str(error)

    def _rule_against(self, path: str) -> str:
        if not self._judge.rules.is_in_workspace(path):
            return "outside the workspace"
        decision = self._scope.config.policy.decide_path("Edit", path)
        return "" if decision.effect == "allow" else f"covered by {decision.rule}"

    def _is_as_run_left_it(self, change: Change, now: FileState | None) -> bool:
        if git_state.is_index(change) and stage_the_same(change.path, self._run.index_after(change)):
            # Where the run's end is unknown, the index as it is now stands in for it, and proves nothing.
            return change.is_certain or now != change.after
        # A folder that the run added or removed is judged by what is in it, not by its mode.
        was_added_or_removed = change.before is None or change.after is None
        if was_added_or_removed and is_folder(now) and is_folder(change.before or change.after):
            return True
        return change.is_certain and is_same(now, change.after)

    def _protection_against(self, change: Change, is_untouched: bool) -> str:
        """An agent can call undo, so it may not take back the user's own changes to a protected file."""
        before = change.before
        if not self._judge.rules.is_protected(change.path) or is_folder(before):
            return ""
        present = version_of(change.path)
        wanted = Version(before.mode, os.fsencode(before.detail)) if before else None
        if before and stat.S_ISREG(before.mode):
            source = version_of(self._run.backup_of(change) if self._run.has_backup(change) else change.path)
            wanted = Version(before.mode, source.content if source else b"")
        if not (objection := self._judge.objection(change.path, present, present, wanted)):
            return ""
        was_planted = wanted and was_held_back(self._scope.data, wanted.content)
        is_safe = is_untouched and not objection.drops_a_deny and not was_planted
        return "" if is_safe else f"protected, and {objection.reason}"

    # Restoring

    def _make_folders_writable(self, changes: list[Change]) -> None:
        """The run may have made a folder read-only, or closed it. Its mode is set again at the end."""
        for change in sorted(changes, key=lambda change: change.path):
            path, after = change.path, change.after
            if after and is_folder(after) and ~after.mode & 0o700 and not self._rule_against(path):
                with logging_failure(f"opening {path} for an undo", errnos=NOT_THERE), SafePath(path) as entry:
                    if entry.state() == after:
                        self._log.before_write(path)
                        entry.chmod(after.mode | 0o700)
                        self._folder_modes[path] = after.mode

    def _back_up_present(self, restorations: list[Restoration]) -> list[Restoration]:
        """Backs up what is about to be replaced, and returns the restorations that may go ahead.

        A file that can't be backed up stays, unless it is surely just a tool's output.
        """
        # An ignored file may be all that is left of one that doesn't come back, as after `gzip`.
        does_all_come_back = not self.left and all(map(self._run.is_restorable, self._run.changes))
        ignored = ignored_paths(self._scope)
        # Content that is only moved back, or only changes its mode, needs no backup.
        surviving = {each.moved_to for each in restorations}
        surviving |= {each.path for each in restorations if has_same_content(each.change.before, each.now)}
        for each in restorations:
            is_being_removed = each.path not in surviving and not each.has_other_names
            self._log.before_restore(each.path, is_being_removed)
        allowed = []
        for each in restorations:
            if each.path in surviving or self._log.has_backup(each.path):
                allowed.append(each)
            elif self._force or (does_all_come_back and ignored.ignored_part(each.path)):
                allowed.append(each)
                self.lost.append(each.path)
            else:
                self.left[_TOO_LARGE].append(each.path)
        return allowed

    def _restore(self, restorations: list[Restoration]) -> None:
        self._restorer.restore(restorations)
        for each in restorations:
            if (before := each.change.before) and is_folder(before):
                self._folder_modes[each.path] = before.mode

    def _restore_repository(self, git_dir: str, changes: list[Change]) -> str:
        """Restores a repository's refs, HEAD and index together. Returns the reason if it restored none of them."""
        if self.left and any(change.after and change.path.endswith("/refs/stash") for change in changes):
            return "the run's stash may hold work from files that were left"
        restorations, left_singly = [], []
        for change in changes:
            plan = self._plan(change)
            if isinstance(plan, Restoration):
                restorations.append(plan)
            elif plan and not git_state.is_incidental(change.path):
                return f"{self._run.name(change.path)} is {plan}"
            elif plan and self._judge.rules.is_protected(change.path):
                left_singly.append((plan, change.path))
        essential = [each.change for each in restorations if not git_state.is_incidental(each.path)]
        changed = {change.path for change in changes}
        if essential and not self._force and (reason := self._how_user_moved_on(git_dir, changed)):
            return reason
        if any(change.before and git_state.needs_pruned_objects(self._run, change) for change in essential):
            return "git has since thrown away objects that it needs"
        try:
            with ExitStack() as locks:
                for change in essential:
                    if change.before and git_state.is_index(change):
                        locks.enter_context(_git_lock(change.path))
                self._restorer.stage(restorations, git_dir)
                for each in restorations:
                    self._log.before_restore(each.path, is_being_removed=False)
                self._restore(restorations)
        except FileExistsError:
            return "git is busy there"
        except OSError as error:
            return f"it can't be written ({error.strerror})"
        for reason, path in left_singly:
            self.left[reason].append(path)
        # A folder such as refs/heads/feature may well hold other branches by now.
        failures = self._restorer.failures
        for path in changed & failures.keys():
            if failures[path].errno == errno.ENOTEMPTY:
                del failures[path]
        return ""

    def _how_user_moved_on(self, git_dir: str, changed: set[str]) -> str:
        """Says how the user has built on the refs that the run left, if they have."""
        run, git = self._run, self._workspace.git
        for path, state in run.heads.items():
            if is_within(path, git_dir) and path not in changed and not is_same(self._state_of(path), state):
                return f"{run.name(path)} is {_CHANGED_SINCE}"
        own_heads = {*run.heads, f"{git.git_dir}/HEAD" if git else ""}
        for head, branch in checked_out_branches(git_dir).items():
            if head not in own_heads and branch in changed:
                return f"{run.name(branch)} is checked out in another worktree (`force` overrides)"
        return ""


@contextmanager
def _git_lock(index: str) -> Iterator[None]:
    """Takes git's own lock on an index. A lock that an interrupted undo left behind is taken over."""
    with SafePath(f"{index}.lock", create_folders=True) as entry:
        if not (present := version_of(f"{index}.lock")) or present.content != _OUR_LOCK:
            with entry.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as lock:
                lock.write(_OUR_LOCK)
        try:
            yield
        finally:
            entry.remove()
