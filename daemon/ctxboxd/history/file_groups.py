"""Judges the files that go back together or not at all: a database's, and a repository's. Use a thread."""

import os
import re
from collections.abc import Collection

from ctxboxd.config.scope import Scope
from ctxboxd.git.repository import checked_out_branches
from ctxboxd.history import git_state, ref_changes
from ctxboxd.history.content import ContentStore
from ctxboxd.history.decisions import CHANGED_SINCE, Decision, Obstacle, Target
from ctxboxd.history.planned_tree import PlannedTree
from ctxboxd.history.report import moved_files, unrestorable
from ctxboxd.history.restore import is_locked_by_git
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import SQLITE_HEADER, database_files, is_regular
from ctxboxd.history.writers import writer_of
from ctxboxd.support.files import is_within
from ctxboxd.support.text import printable


class FileGroups:
    """The groups of one step. `left` has the paths that the undo has left so far."""

    def __init__(
        self, scope: Scope, content: ContentStore, tree: PlannedTree, target: Target, left: Collection[str], force: bool
    ) -> None:
        self._scope, self._root, self._content, self._tree = scope, scope.workspace.root, content, tree
        self._target, self._left, self._force = target, left, force

    def against_database(
        self, name: str, members: list[Change], decisions: list[Decision], obstacles: list[tuple[Change, Obstacle]]
    ) -> list[tuple[Change, Obstacle]]:
        """Returns what to show as left. With `force`, it adds the removal of any newer journal to `decisions`."""
        states = [state for change in members for state in (change.before, change.after) if state and is_regular(state)]
        is_database = name != members[-1].path or any(
            self._content.start_of(each).startswith(SQLITE_HEADER) for each in states
        )
        if decisions and is_database and not obstacles:
            for path in set(database_files(name)) - {change.path for change in members}:
                now = self._tree.state(path)
                change = members[0]._replace(path=path, before=None, after=now)
                if now and path not in self._tree.wanted and (process := writer_of(path)):
                    reason = f"{process} has its database open; stop that and undo again"
                    obstacles.append((change, Obstacle(reason)))
                elif now and now.size and not path.endswith("-shm") and now.modified > self._target.step.ended * 1e9:
                    if self._force and path != name:
                        decisions.append(Decision(change, None))
                    else:
                        obstacles.append((change, CHANGED_SINCE))
        if not obstacles or not decisions:
            return obstacles
        first, obstacle = min(obstacles, key=lambda item: item[1].is_conflict)
        together = obstacle._replace(reason=f"it goes with {first.name(self._root)}, and {_as_clause(obstacle.reason)}")
        return [(decision.change, together) for decision in decisions] + [
            each for each in obstacles if each[0].path in {change.path for change in members}
        ]

    def without_rewritten_reftables(
        self, members: list[Change], decisions: list[Decision], obstacles: list[tuple[Change, Obstacle]]
    ) -> list[Change]:
        """Any later change to a ref rewrites the list of reftables, so the step's refs are then set one by one.

        This adds to `decisions` or `obstacles`, and returns the changes that are left to judge as files.
        """
        for listing in [each for each in members if each.path.endswith(ref_changes.TABLE_LIST)]:
            now = self._tree.state(listing.path)
            if (
                listing.verb != "modified"
                or not now
                or any(self._tree.is_same(listing.path, now, each) for each in listing[1:3])
            ):
                continue
            folder, git_dir = os.path.dirname(listing.path), listing.path.removesuffix(ref_changes.TABLE_LIST)
            outcome = self._reftables_with_refs_undone(git_dir, {each.path: each for each in members})
            members = [each for each in members if not is_within(each.path, folder)]
            if isinstance(outcome, Obstacle):
                obstacles.append((listing._replace(path=folder), outcome))
                continue
            for name, content in outcome.items():
                wanted = None if content is None else self._content.add_bytes(content, now.mode)
                decisions.append(Decision(listing._replace(path=f"{folder}/{name}"), wanted))
        return members

    def _reftables_with_refs_undone(
        self, git_dir: str, changed: dict[str, Change]
    ) -> dict[str, bytes | None] | Obstacle:
        """Returns what each file of the reftables is to hold, with None for one that is to go."""
        before, after = ref_changes.refs_around(git_dir, changed, self._content, self._scope)
        tables = ref_changes.read_reftables(
            git_dir, lambda path: self._tree.read(path, self._tree.state(path)), self._scope
        )
        if not after.values or not tables or not (present := tables.refs()):
            return Obstacle("it has changed since, and no git on PATH can read it")
        names = {name for name, _ in before.values.items() ^ after.values.items()}
        relied_on = {*names, "HEAD", after.values.get("HEAD", "").removeprefix("ref: ")}
        is_moved = [
            present.values.get(name) not in (after.values.get(name), before.values.get(name)) for name in relied_on
        ]
        if any(is_moved) and not self._force:
            return CHANGED_SINCE
        stashes = sorted(before.stashes - after.stashes - present.stashes - {before.values.get("refs/stash")})
        files = tables.with_refs({name: before.values.get(name, "") for name in names}, stashes)
        if files is None:
            return Obstacle("git has since thrown away objects that it needs")
        return {name: files.get(name) for name in {*tables.files, *files} if files.get(name) != tables.files.get(name)}

    def without_packed_refs(
        self, git_dir: str, members: list[Change], decisions: list[Decision], obstacles: list[tuple[Change, Obstacle]]
    ) -> list[Change]:
        """`git gc` moves refs from their own files into one, so a ref that it has moved is judged by its value.

        This adds to `decisions` or `obstacles`, and returns the changes that are left to judge as files.
        """
        by_path, file = {change.path: change for change in members}, f"{git_dir}/packed-refs"
        written = [each for each in members if each.path.startswith(f"{git_dir}/refs/") and is_regular(each.after)]
        # To remove a ref's own file uncovers its packed value, which may be newer than the step.
        affected = [change for change in written if not change.before or not self._tree.state(change.path)]
        if not affected or file in by_path or not (state := self._tree.state(file)):
            return members
        packed = original = self._tree.read(file, state) or b""
        for change in affected:
            name, loose = change.path.removeprefix(f"{git_dir}/"), self._tree.state(change.path)
            entry = re.search(rb"(?m)^(\w+) %s\n(?:\^.*\n)?" % re.escape(os.fsencode(name)), packed)
            if not entry or (loose and state.modified < self._target.step.started * 1e9):
                continue
            del by_path[change.path]
            earlier = self._earlier_value(change, by_path.get(f"{git_dir}/logs/{name}"))
            present = (self._tree.read(change.path, loose) or b"").strip() if loose else entry[1]
            if present == earlier:
                continue
            if present != (self._content.read(change.after) or b"").strip() and not self._force:
                obstacles.append((change, CHANGED_SINCE))
            elif earlier is None:
                obstacles.append((change, Obstacle("git has since packed it, and its earlier value is unknown")))
            elif earlier.strip(b"0"):
                decisions.append(Decision(change, self._content.add_bytes(earlier + b"\n", state.mode)))
            else:
                packed = packed.replace(entry[0], b"")
                decisions += [Decision(change, None)] if loose else []
        if packed != original:
            decisions.append(Decision(Change(file, state, state, "git"), self._content.add_bytes(packed, state.mode)))
        return list(by_path.values())

    def _earlier_value(self, ref: Change, log: Change | None) -> bytes | None:
        """Returns the ref's value before the step, which is all zeros if there was no such ref."""
        if ref.before:
            return (self._content.read(ref.before) or b"").strip() or None
        # It may have been packed then too. The first line that the step added to its log says.
        added = (self._content.read(log.after) or b"")[log.before.size if log.before else 0 :] if log else b""
        return found[1] if (found := re.match(rb"([0-9a-f]{40,64}) ", added)) else None

    def against_repository(
        self, git_dir: str, members: list[Change], decisions: list[Decision], obstacles: list[tuple[Change, Obstacle]]
    ) -> Obstacle | None:
        """A repository's refs, HEAD and index go back together or not at all."""
        essential = [each for each in decisions if not git_state.is_incidental(each.change.path)]
        obstacle = None
        if obstacles:
            change, obstacle = obstacles[0]
            obstacle = obstacle._replace(reason=f"{change.name(self._root)}: {obstacle.reason}")
        elif self._left and any(change.after and change.path.endswith("/refs/stash") for change in members):
            obstacle = Obstacle("the step's stash may hold work from files that were left")
        elif any(is_locked_by_git(each.change.path) for each in essential):
            obstacle = Obstacle("git is busy there", is_passing=True)
        elif worktree := self._worktree_outside(members):
            obstacle = Obstacle(f"it added the worktree {worktree}; remove that with `git worktree remove` first")
        elif essential and not self._force:
            obstacle = self._how_user_moved_on(git_dir, {change.path for change in members})
        if not obstacle and self._lacks_objects(git_dir, essential):
            obstacle = Obstacle("git has since thrown away objects that they need")
        return obstacle and obstacle._replace(reason=f"git's refs, HEAD and index, all of them ({obstacle.reason})")

    def _worktree_outside(self, members: list[Change]) -> str:
        """Returns a worktree that the step added beyond the checkout, and that would be left without its repository."""
        for change in members:
            if change.path.endswith("/gitdir") and not change.before and self._tree.state(change.path):
                dot_git = os.fsdecode(self._content.read(change.after) or b"").strip()
                dot_git = os.path.normpath(os.path.join(os.path.dirname(change.path), dot_git))
                if not is_within(dot_git, self._root) and os.path.lexists(dot_git):
                    return printable(os.path.dirname(dot_git))
        return ""

    def _lacks_objects(self, git_dir: str, decisions: list[Decision]) -> bool:
        restored = [change for change in self._target.stored.changes if change.before and not change.after]
        moved = moved_files(self._target.stored.changes)
        coming_back = {path for path, state in self._tree.wanted.items() if state and "/objects" in path}
        coming_back |= {each.path for each in restored if "/objects" in each.path and each.path not in self._left}
        coming_back -= {each.path for each in unrestorable(restored, self._content) if each.path not in moved}
        return any(
            git_state.needs_pruned_objects(change.path, self._tree.read(change.path, wanted) or b"", coming_back)
            for change, wanted, *_ in decisions
            if is_regular(wanted)
        )

    def _how_user_moved_on(self, git_dir: str, changed: set[str]) -> Obstacle | None:
        """Says how the user has built on the refs that the step left, if they have."""
        heads, git = self._target.stored.heads, self._scope.workspace.git
        for path, state in heads.items():
            is_relied_on = is_within(path, git_dir) and path not in changed
            if is_relied_on and not self._tree.is_same(path, self._tree.state(path), state):
                return CHANGED_SINCE._replace(reason=f"{_name(path, self._root)}: {CHANGED_SINCE.reason}")
        own_heads = {*heads, f"{git.git_dir}/HEAD" if git else f"{git_dir}/HEAD"}
        for head, branch in checked_out_branches(git_dir).items():
            if head not in own_heads and head not in changed and branch in changed and self._tree.state(head):
                return Obstacle(f"{_name(branch, self._root)} is checked out in another worktree; `force` overrides")
        return None


def _name(path: str, root: str) -> str:
    return Change(path, None, None).name(root)


def _as_clause(reason: str) -> str:
    return f"that has {reason}" if reason == CHANGED_SINCE.reason else reason
