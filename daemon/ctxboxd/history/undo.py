"""Decides which changes of some steps can safely be taken back. It writes nothing in the checkout. Use a thread."""

import os
import stat
from collections.abc import Collection, Iterable, Sequence

from ctxboxd.config.scope import Scope
from ctxboxd.history import git_state, ref_changes
from ctxboxd.history.checkout import file_time
from ctxboxd.history.content import ContentStore
from ctxboxd.history.decisions import CHANGED_SINCE, Decision, Obstacle, Target
from ctxboxd.history.file_groups import FileGroups
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.merge import MAX_MERGED_BYTES, without_change
from ctxboxd.history.planned_tree import PlannedTree
from ctxboxd.history.report import NO_COPY_REASONS, moved_files, names_of, unrestorable
from ctxboxd.history.restore import OpenedFolders, Restoration
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import (
    HASH_LENGTH,
    SQLITE_HEADER,
    UNHASHED_LENGTH,
    Spellings,
    database_files,
    has_same_content,
    is_folder,
    is_regular,
)
from ctxboxd.history.writers import writer_of
from ctxboxd.protected.checked_changes import Version
from ctxboxd.protected.guard import was_held_back
from ctxboxd.protected.judge import Judge
from ctxboxd.protected.locations import workspace_paths
from ctxboxd.support.caches import looks_like_build_output
from ctxboxd.support.files import inode_of, is_within, parents, within_any
from ctxboxd.support.safe_path import FileState

_MAX_COMPRESSION = 50_000
_DOUBTS = {
    "shared": Obstacle("someone else wrote it during the step, which counts as changed since (`force` overrides)"),
    "unseen": Obstacle("how the run left it wasn't recorded (`force` overrides)"),
}
_MOVED_IN = Obstacle("it was moved here from a place that the history doesn't cover (name it to remove it)")
_BEHIND_A_LINK = Obstacle("a link or a file is where its folder was")
_NOT_EMPTY = Obstacle("the folder holds other files")


class UndoPlan:
    """Steps are judged newest first, each against the tree as the undoing of the later ones would leave it."""

    def __init__(
        self, scope: Scope, content: ContentStore, folders: OpenedFolders, targets: Sequence[Target], force: bool
    ) -> None:
        self._scope, self._content, self._force = scope, content, force
        self._workspace, self._root = scope.workspace, scope.workspace.root
        self._judge = Judge(workspace_paths(scope.workspace, scope.caller.home, scope.caller.env))
        self._kinds = FileKinds(self._root, scope.caller)
        paths = (change.path for target in targets for change in target.stored.changes)
        self.tree = PlannedTree(self._root, content, Spellings(paths), folders)
        self._decisions: dict[str, Decision] = {}
        self._groups: dict[str, str] = {}
        # The added folders that stay because of what a tool, or git, has put there.
        self._stayed: set[str] = set()
        # The versions without a copy that don't matter, because an older step's undo replaces them.
        self._passed_through = _versions_passed_through(targets, content)
        # The deleted files that don't come back.
        self._lost: list[Change] = []
        # What is not taken back, as it is shown, and all the paths that this stands for.
        self.left: dict[str, tuple[Change, Obstacle]] = {}
        self.rest: dict[str, Obstacle] = {}
        # The files in which a later edit stays.
        self.merged: set[str] = set()
        # The repositories that a step made. They stay, because their objects may be the only copy of a commit.
        self.new_repositories: list[Change] = []
        # The folders that tools fill, where the history doesn't have what is needed to take a change back.
        self.rebuildable: dict[str, Change] = {}
        for target in targets:
            self._add(target)

    def restorations(self) -> list[Restoration]:
        """Returns the writes that get from the disk to the planned tree."""
        planned = []
        for path, (change, wanted, source, is_merged) in self._decisions.items():
            now = self.tree.on_disk(path)
            if source and source not in self._decisions:
                self.leave(change, Obstacle("it has no copy, and the file that it became was left"))
            elif not self.tree.is_same(path, now, wanted):
                is_same_file = now and wanted and is_regular(now) and now.inode == wanted.inode
                in_place = bool(is_same_file and change.kind != "git" and os.lstat(path).st_nlink > 1)
                net = change._replace(before=now, after=wanted, no_copy="", doubt="")
                time = wanted.modified if wanted and not is_merged and self._keeps_time(net) else 0
                if is_folder(now or wanted) and change.no_copy == "skipped":
                    net = net._replace(before=now and change.after, no_copy="skipped")
                planned.append(Restoration(net, self._groups.get(path, ""), source, in_place, time))
        # The others get the present time, so that build tools notice them, but in the order of their old times.
        planned.sort(key=lambda each: each.change.after.modified if each.change.after else 0)
        now_ns = file_time()
        return [each._replace(time=each.time or now_ns - len(planned) + at) for at, each in enumerate(planned)]

    def leave(self, change: Change, obstacle: Obstacle) -> None:
        self.left.setdefault(change.path, (change, obstacle))
        self.rest.setdefault(change.path, obstacle)

    def _keeps_time(self, change: Change) -> bool:
        """With the present time, a build's old output would pass for fresh. An unhashed file is known by its time."""
        if not (wanted := change.after) or not is_regular(wanted):
            return False
        is_output = change.kind != "project" or looks_like_build_output(change.path.removeprefix(self._root))
        return is_output or len(wanted.detail) != HASH_LENGTH or bool(wanted.mode & 0o100 and self._is_binary(wanted))

    def _is_binary(self, state: FileState) -> bool:
        return b"\0" in self._content.start_of(state)

    # One step

    def _add(self, target: Target) -> None:
        changes = target.stored.changes
        self._target, self._moved = target, moved_files(changes)
        self._together = FileGroups(self._scope, self._content, self.tree, target, self.left, self._force)
        lost = [each for each in unrestorable(changes, self._content) if each.kind in ("project", "precious")]
        self._lost += [each for each in lost if each.verb == "deleted" and not self._is_passed_through(each)]
        self._as_undone = {change.path: change.after for change in target.written_by_undo}
        self._move_targets = {change.path for change in self._moved.values()}
        self._removable_repositories = self._repositories_to_remove(target)
        # Refs are judged last, since a stash may have to stay for the sake of a file that was left.
        groups = sorted(self._grouped(target).items(), key=lambda item: (item[1][0].kind == "git", item[0]))
        if obstacle := self._against_switching_back(dict(groups)):
            for change in (change for _, members in groups for change in members if change.kind == "project"):
                if change.concerns_a_file:
                    self.leave(change, obstacle)
                self.rest.setdefault(change.path, obstacle)
            groups = [(name, members) for name, members in groups if members[0].kind != "project"]
        self._move_back_skipped_folders(target)
        folders_to_remove = []
        for name, members in groups:
            for decision in self._judge_group(name, members):
                if len(members) > 1 or name != decision.change.path:
                    self._groups[decision.change.path] = name
                if is_folder(self.tree.state(decision.change.path)) and not is_folder(decision.wanted):
                    folders_to_remove.append(decision)
                else:
                    self._accept(decision)
        for decision in sorted(folders_to_remove, key=lambda decision: decision.change.path, reverse=True):
            self._remove_if_empty(decision)

    def _against_switching_back(self, groups: dict[str, list[Change]]) -> Obstacle | None:
        """If the step switched branches and HEAD must stay, so must the files of the branch that is checked out."""
        if not (git := self._workspace.git) or not (members := groups.get(git.common_dir)):
            return None
        refs = ref_changes.git_changes(members, self._content, self._scope).refs
        if any(ref.name == "HEAD" and not ref.where for ref in refs):
            self._judge_group(git.common_dir, members)
            if git.common_dir in self.left:
                return self.left[git.common_dir][1]._replace(reason="it belongs to the branch that stays checked out")
        return None

    def _move_back_skipped_folders(self, target: Target) -> None:
        """A folder of packages has no copy, but it goes back with the folder that the step renamed."""
        skipped = [change for change in target.chosen_changes if change.no_copy == "skipped"]
        arrived = {change.after.inode: change for change in skipped if change.after and not change.before}
        for change in skipped:
            other = arrived.get(change.before.inode) if change.before and not change.after else None
            is_there = other and other.after and inode_of(other.path) == other.after.inode
            if other and is_there and other.path not in self.tree.wanted and self.tree.state(change.path) is None:
                self._accept(Decision(other, None))
                self._accept(Decision(change, change.before, source=other.path))

    def _grouped(self, target: Target) -> dict[str, list[Change]]:
        """Returns the chosen changes, with those that must go together in one list."""
        kept = [change.path for change in self.new_repositories]
        present = {change.path for change in target.stored.changes}
        groups: dict[str, list[Change]] = {}
        for change in target.stored.changes:
            if not within_any(change.path, kept):
                groups.setdefault(self._group_of(change, present), []).append(change)
        if target.chosen is None:
            return groups
        chosen = {name for name, members in groups.items() if any(each.path in target.chosen for each in members)}
        # Refs need their objects.
        return {
            name: members
            for name, members in groups.items()
            if name in chosen or (members[0].kind == "git" and self._git_dir_of(members[0]) in chosen)
        }

    def _group_of(self, change: Change, present: Collection[str]) -> str:
        path = change.path
        if git_dir := self._git_dir_of(change):
            is_single = git_state.is_object(path, git_dir) and not within_any(path, self._removable_repositories)
            return path if is_single else git_dir
        if change.kind == "rebuildable":
            return self._kinds.rebuildable_top(path, not change.concerns_a_file) or path
        database = database_files(path)[0]
        if path == database or database in present or os.path.lexists(database):
            return database
        return path

    def _git_dir_of(self, change: Change) -> str | None:
        if change.path.endswith("/.git") and not is_folder(change.before) and not is_folder(change.after):
            # A worktree's or a submodule's .git file belongs with the repository that it points into.
            return self._workspace.git.common_dir if self._workspace.git else None
        return (
            git_state.git_dir_of(change.path, self._workspace)
            if ".git" in change.path or change.kind == "git"
            else None
        )

    def _repositories_to_remove(self, target: Target) -> list[str]:
        """Returns the step's new repositories that were only moved or restored, and haven't been used since."""
        changes = {change.path: change for change in target.stored.changes}
        gone = [
            path.removesuffix("/HEAD")
            for path, each in changes.items()
            if path.endswith(".git/HEAD") and not each.after
        ]
        removable: list[str] = []
        for made in git_state.new_repositories(target.stored.changes):
            if within_any(made, [*removable, *(each.path for each in self.new_repositories)]):
                continue
            inside = [change for path, change in changes.items() if is_within(path, made)]
            objects = [each.path.removeprefix(made) for each in inside if git_state.is_object(each.path, made)]
            was_moved = any(all(source + ending in changes for ending in objects) for source in gone)
            is_unused = all(self._is_as_left(each) for each in inside) and all(
                child in changes for each in inside if is_folder(each.after) for child in self.tree.children(each.path)
            )
            if (was_moved or target.step.undoes) and is_unused and target.chosen is None:
                removable.append(made)
            else:
                self.new_repositories.append(Change(made, None, None))
        return removable

    def _judge_group(self, name: str, members: list[Change]) -> list[Decision]:
        """Returns the decisions for all of a group, or for none of it."""
        git_dir = self._git_dir_of(members[0])
        if git_dir and name != git_dir:
            return self._judge_object(members[0])
        if any(change.no_copy == "skipped" for change in members):
            if name not in self._decisions:
                self.rebuildable.setdefault(name, members[0])
            return []
        decisions: list[Decision] = []
        obstacles: list[tuple[Change, Obstacle]] = []
        files = members
        if git_dir:
            files = self._together.without_rewritten_reftables(files, decisions, obstacles)
            files = self._together.without_packed_refs(git_dir, files, decisions, obstacles)
        for change in files:
            outcome = self._decide(change)
            if isinstance(outcome, Decision):
                decisions.append(outcome)
            elif outcome and git_dir and git_state.is_incidental(change.path):
                if self._judge.rules.is_protected(change.path):
                    self.leave(change, outcome)
            elif outcome:
                obstacles.append((change, outcome))
        if git_dir:
            obstacle = self._together.against_repository(git_dir, members, decisions, obstacles)
            shown = [(Change(git_dir, None, None, "git"), obstacle)] if obstacle else []
        elif members[0].kind == "rebuildable" and obstacles:
            # Half of a folder of packages is worse than none.
            self.rebuildable.setdefault(name, members[0]._replace(path=name, is_hidden=False))
            return []
        else:
            shown = self._together.against_database(name, members, decisions, obstacles)
        for change, obstacle in shown:
            self.leave(change, obstacle)
        if shown:
            self.rest |= {change.path: shown[0][1] for change in members if change.path not in self.rest}
            return []
        return decisions

    def _judge_object(self, change: Change) -> list[Decision]:
        """An object of git's is put back if it has gone or been spoilt, and is never removed."""
        now, before = self.tree.state(change.path), change.before
        is_sound = now and before and (not is_regular(now) or now.size == before.size or "/info/" in change.path)
        if not before or is_sound:
            return []
        if now and not self._is_as_left(change):
            return []
        if outcome := self._restorable(change, now):
            if isinstance(outcome, Decision):
                return [outcome]
            self.leave(change, outcome)
        return []

    def _accept(self, decision: Decision) -> None:
        path = decision.change.path
        if earlier := self._decisions.get(path):
            is_hidden = earlier.change.is_hidden or decision.change.is_hidden
            decision = decision._replace(change=decision.change._replace(is_hidden=is_hidden))
        if decision.is_merged:
            self.merged.add(path)
        self.tree.want(path, decision.wanted)
        self._decisions[path] = decision

    def _remove_if_empty(self, decision: Decision) -> None:
        change = decision.change
        others = self.tree.children(change.path)
        if not others:
            self._accept(decision)
            return
        # A folder such as refs/heads/feature may well hold other branches by now.
        kept = {each.path for each in self.new_repositories}
        is_expected = change.kind == "git" or all(
            child in self._stayed or child in kept or self._kinds.is_rebuildable(child, os.path.isdir(child))
            for child in others
        )
        if is_expected and not decision.wanted:
            self._stayed.add(change.path)
        elif not decision.wanted and all(child in self.rest for child in others):
            self.rest[change.path] = _NOT_EMPTY
        else:
            self.leave(change, _NOT_EMPTY)

    # One path

    def _decide(self, change: Change) -> Decision | Obstacle | None:
        """Returns what to make of the path, or why to leave it, or None if it already is as it was."""
        path = change.path
        try:
            now = self.tree.state(path)
            if self.tree.is_same(path, now, change.before) and change.no_copy != "too many":
                return None
            if path in self._as_undone and self.tree.is_same(path, now, self._as_undone[path]) and not self._force:
                return None
            is_untouched = self._is_as_left(change)
            if obstacle := self._rule_against(change, now, is_untouched) or self._against_removing(change, now):
                return obstacle
            outcome: Decision | Obstacle | None
            if is_untouched or self._force:
                outcome = self._restorable(change, now)
            else:
                outcome = _DOUBTS.get(change.doubt) or self._merged(change, now)
            if not isinstance(outcome, Decision):
                return outcome
            return self._against_writing(outcome, is_untouched) or outcome
        except OSError as error:
            return Obstacle(error.strerror or str(error), is_passing=True)

    def _is_as_left(self, change: Change) -> bool:
        now = self.tree.state(change.path)
        # A folder that the step added or removed is judged by what is in it, not by its mode.
        if not (change.before and change.after) and is_folder(now) and is_folder(change.before or change.after):
            return True
        # SQLite rebuilds its shared memory, and git renews the time of an object.
        if change.path.endswith("-shm") and os.path.lexists(change.path.removesuffix("-shm")):
            return True
        if change.kind == "git" and "/objects/" in change.path and now and change.after:
            return now.size == change.after.size
        return change.doubt not in _DOUBTS and self.tree.is_same(change.path, now, change.after)

    def _restorable(self, change: Change, now: FileState | None) -> Decision | Obstacle:
        before = change.before
        if change.no_copy == "too many":
            return Obstacle(NO_COPY_REASONS["too many"])
        if before and (stat.S_ISBLK(before.mode) or stat.S_ISCHR(before.mode)):
            return Obstacle("it was a device")
        if not before or not is_regular(before) or self._content.is_intact(before) or self._is_passed_through(change):
            return Decision(change, before)
        if now and has_same_content(before, now):
            earlier = self._decisions.get(change.path)
            return Decision(
                change, now._replace(mode=before.mode, attributes=before.attributes), earlier.source if earlier else ""
            )
        other = self._moved.get(change.path)
        is_chosen = other and (self._target.chosen is None or other.path in self._target.chosen)
        stays = other and within_any(other.path, (each.path for each in self.new_repositories))
        if other and is_chosen and not stays and not self._judge.rules.is_protected(change.path):
            earlier = self._decisions.get(other.path)
            source = earlier.source if earlier and earlier.source else other.path
            there = self.tree.on_disk(source)
            if there and has_same_content(there, other.after) and not self._rule_against(other, there, True):
                return Decision(change, there._replace(mode=before.mode), source)
        return Obstacle(NO_COPY_REASONS[change.no_copy])

    def _is_passed_through(self, change: Change) -> bool:
        return (self._target.step.number, change.path) in self._passed_through

    def _merged(self, change: Change, now: FileState | None) -> Decision | Obstacle | None:
        """Takes the step's lines out of a text that has been edited since."""
        path, before, after = change.path, change.before, change.after
        if not (before and after and now) or not all(map(is_regular, (before, after, now))) or change.kind == "git":
            return CHANGED_SINCE
        mode = before.mode if now.mode == after.mode else now.mode
        attributes = before.attributes if now.attributes == after.attributes else now.attributes
        if has_same_content(before, after) or has_same_content(before, now):
            wanted = now._replace(mode=mode, attributes=attributes)
        elif has_same_content(after, now) and self._content.is_intact(before):
            wanted = before._replace(mode=mode, attributes=attributes)
        else:
            old, new, present = (self.tree.read(path, state, MAX_MERGED_BYTES) for state in (before, after, now))
            if old is None or new is None or present is None or not self._content.is_intact(before):
                return CHANGED_SINCE
            if (text := without_change(old, new, present)) is None:
                return CHANGED_SINCE
            wanted = self._content.add_bytes(text, mode)._replace(inode=now.inode, attributes=attributes)
        return None if self.tree.is_same(path, now, wanted) else Decision(change, wanted, is_merged=True)

    def _rule_against(self, change: Change, now: FileState | None, is_untouched: bool) -> Obstacle | None:
        path, policy = change.path, self._scope.config.policy
        if not self._judge.rules.is_in_workspace(path):
            return Obstacle("outside the workspace")
        # Bringing back a file that has gone overwrites nothing.
        if now is None or (decision := policy.decide_path("Edit", path)).effect == "allow":
            return None
        # A rule binds the agent's tools. It doesn't stop the user from taking back what a command did in spite of it.
        is_for_user = self._scope.caller.reader == "command" and not self._target.step.is_exact
        is_only_hidden = not any(rule.covers(path) for rule in policy.restricted_paths("Edit"))
        if is_untouched and (is_for_user or is_only_hidden or self._target.step.undoes):
            return None
        return Obstacle("covered by a rule that hides it" if is_only_hidden else f"covered by {decision.rule}")

    def _against_removing(self, change: Change, now: FileState | None) -> Obstacle | None:
        """An added file may be all that is left of one that doesn't come back, as after `gzip`."""
        is_named = self._target.is_named and change.path in (self._target.chosen or ())
        if change.before or not is_regular(now) or is_named or change.kind in ("git", "rebuildable"):
            return None
        if change.doubt == "moved in":
            return _MOVED_IN
        size = now.size if now else 0
        lost = [each for each in self._lost if each.before and size >= each.before.size / _MAX_COMPRESSION]
        if lost and change.path not in self._move_targets:
            return Obstacle(f"it may be all that is left of {names_of(lost, self._root)} (name it to remove it)")
        return None

    def _against_writing(self, decision: Decision, is_untouched: bool) -> Obstacle | None:
        path, wanted = decision.change.path, decision.wanted
        if wanted and path != self._root and decision.change.kind not in ("git", "rebuildable"):
            above = (self.tree.state(folder) for folder in parents(path) if is_within(folder, self._root))
            if any(state and not is_folder(state) for state in above):
                return _BEHIND_A_LINK
        now = self.tree.on_disk(path)
        if is_regular(now) and not has_same_content(now, wanted) and (process := writer_of(path)):
            return Obstacle(f"{process} has it open for writing; stop that and undo again")
        # A deleted database that is still open goes on changing in the store, so no copy of it would be sound.
        is_linked = wanted and len(wanted.detail) == UNHASHED_LENGTH and decision.change.kind != "rebuildable"
        if (
            wanted
            and is_linked
            and self._content.start_of(wanted).startswith(SQLITE_HEADER)
            and writer_of(self._content.path_of(wanted.detail))
        ):
            return Obstacle("a process still has the deleted database open; stop that and undo again")
        return self._protection_against(path, wanted, is_untouched)

    def _protection_against(self, path: str, wanted: FileState | None, is_untouched: bool) -> Obstacle | None:
        """An agent can call undo, so it may not take back the user's own changes to a protected file."""
        if not self._judge.rules.is_protected(path) or is_folder(wanted):
            return None

        def version(state: FileState | None) -> Version | None:
            if state and is_regular(state):
                return Version(state.mode, self.tree.read(path, state) or b"")
            return Version(state.mode, os.fsencode(state.detail)) if state else None

        present, earlier = version(self.tree.state(path)), version(wanted)
        if not (objection := self._judge.objection(path, present, present, earlier)):
            return None
        was_planted = earlier and was_held_back(self._scope.data, earlier.content)
        is_safe = is_untouched and not objection.drops_a_deny and not was_planted
        return None if is_safe else Obstacle(f"protected, and {objection.reason}")


def _versions_passed_through(targets: Iterable[Target], content: ContentStore) -> set[tuple[int, str]]:
    """Returns each step's number and path for which an older step has a copy, and leads straight to this one."""
    passed = set()
    reachable: dict[str, FileState | None] = {}
    for step, stored, *_ in reversed(list(targets)):
        for change in stored.changes:
            is_linked = change.path in reachable and has_same_content(reachable.pop(change.path), change.before)
            if is_linked:
                passed.add((step.number, change.path))
            if is_linked or content.has(change.before):
                reachable[change.path] = change.after
    return passed
