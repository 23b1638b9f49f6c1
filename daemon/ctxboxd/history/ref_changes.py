"""Works out what a step did to branches, tags, HEAD and stashes, from the files that it changed. Use a thread."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.git import reftable
from ctxboxd.git.reftable import Refs, Reftables
from ctxboxd.git.repository import read_git_file
from ctxboxd.history.change_log import GIT_STATE
from ctxboxd.history.content import ContentStore, StoredContent
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import has_same_content, is_regular
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, SafePath
from ctxboxd.support.text import counted, printable

_NAMED_REF = re.compile(r"refs/(?:heads|tags)/.+")
_PACKED_REF = re.compile(r"(?m)^([0-9a-f]{40,64}) (refs/(?:heads|tags)/.+)$")
_OBJECT = re.compile(r"/objects/(?:[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.pack)$")
TABLE_LIST = f"/reftable/{reftable.LIST}"


class RefChange(NamedTuple):
    """A branch, a tag or HEAD. Its value is an object's id or, for HEAD, a branch's name. It is "" for none."""

    name: str
    before: str
    after: str
    # Such as " in vendor/lib", unless it is in the checkout's own repository.
    where: str = ""

    @property
    def label(self) -> str:
        return printable(self.name.replace("refs/heads/", "branch ", 1).replace("refs/tags/", "tag ", 1) + self.where)

    def __str__(self) -> str:
        if not self.after:
            return f"{self.label} deleted at {_short(self.before)}"
        if not self.before:
            return f"{self.label} created at {_short(self.after)}"
        return f"{self.label} moved from {_short(self.before)} to {_short(self.after)}"


def _short(value: str) -> str:
    return printable(value.removeprefix("ref: refs/heads/") if value.startswith("ref: ") else value[:7])


class GitChanges(NamedTuple):
    """What a step did to the repositories in a checkout."""

    refs: Sequence[RefChange] = ()
    stashes_added: int = 0
    stashes_dropped: int = 0
    # The files of objects that it deleted, other than by packing them anew.
    objects_deleted: int = 0

    def phrases(self) -> list[str]:
        """Returns what happened in words, with what may have been lost first."""
        phrases = [f"{counted(self.objects_deleted, 'file')} of objects deleted"] if self.objects_deleted else []
        if self.stashes_dropped:
            phrases.append(f"{counted(self.stashes_dropped, 'stash', 'stashes')} dropped")
        phrases += map(str, sorted(self.refs, key=lambda ref: (bool(ref.after), ref.where, ref.name)))
        if self.stashes_added:
            phrases.append(f"{counted(self.stashes_added, 'stash', 'stashes')} added")
        return phrases


def git_changes(changes: Iterable[Change], content: StoredContent, scope: Scope) -> GitChanges:
    """Reads the refs before and after. What the step didn't change is read from the disk."""
    changed = {each.path: each for each in changes if each.kind == "git" and each.concerns_a_file}
    git, root = scope.workspace.git, scope.workspace.root
    own = [git.common_dir, git.git_dir] if git else [f"{root}/.git"]
    git_dirs = {
        found[1]
        for path in changed
        if (found := GIT_STATE.fullmatch(path)) and "/worktrees/" not in found[1][len(root) :].rpartition(".git")[2]
    }
    refs: list[RefChange] = []
    added = dropped = deleted = 0
    for git_dir in sorted({*git_dirs, *own}) if changed else ():
        # A repository that came or went as a whole is told of as that.
        if (head := changed.get(f"{git_dir}/HEAD")) and head.verb != "modified":
            continue
        before, after = refs_around(git_dir, changed, content, scope)
        where = "" if git_dir in own else f" in {git_dir.removeprefix(f'{root}/').removesuffix('/.git')}"
        for name in {name for name, _ in before.values.items() ^ after.values.items()}:
            # The HEAD in the shared folder is the main checkout's.
            if _NAMED_REF.fullmatch(name) or (name == "HEAD" and (where or git_dir == own[-1])):
                refs.append(RefChange(name, before.values.get(name, ""), after.values.get(name, ""), where))
        added += len(after.stashes - before.stashes)
        dropped += len(before.stashes - after.stashes)
        objects = [
            each for path, each in changed.items() if path.startswith(f"{git_dir}/objects/") and _OBJECT.search(path)
        ]
        if not any(each.after and each.path.endswith(".pack") for each in objects):
            deleted += sum(each.verb != "added" and not has_same_content(each.before, each.after) for each in objects)
    return GitChanges(refs, added, dropped, deleted)


def refs_around(git_dir: str, changed: dict[str, Change], content: StoredContent, scope: Scope) -> list[Refs]:
    """Returns the refs before and after the changes. Those that can't have changed may be left out."""

    def version(path: str, is_after: bool) -> bytes | None:
        if change := changed.get(path):
            return content.read(change.after if is_after else change.before)
        return read_git_file(path)

    if git_dir + TABLE_LIST in changed:
        found = [
            read_reftables(git_dir, lambda path: version(path, False), scope),
            read_reftables(git_dir, lambda path: version(path, True), scope),
        ]
        before, after = (tables and tables.refs() for tables in found)
        return [before, after] if before and after else [Refs({}, set())] * 2
    names = {path.removeprefix(f"{git_dir}/") for path in changed if path.startswith(f"{git_dir}/")}
    loose = {name for name in names if name == "HEAD" or _NAMED_REF.fullmatch(name)}

    def text(name: str, is_after: bool) -> str:
        return os.fsdecode(version(f"{git_dir}/{name}", is_after) or b"").strip()

    packed: list[dict[str, str]] = [{}, {}]
    if loose or "packed-refs" in names:
        packed = [{name: id for id, name in _PACKED_REF.findall(text("packed-refs", each))} for each in (False, True)]
        loose.update(name for name, _ in packed[0].items() ^ packed[1].items())
    sides = []
    for is_after in (False, True):
        values = {name: value for name in loose if (value := text(name, is_after) or packed[is_after].get(name))}
        log = text("logs/refs/stash", is_after) if "logs/refs/stash" in names else ""
        sides.append(Refs(values, set(re.findall(r"(?m)^\w+ (\w+) ", log))))
    return sides


def read_reftables(git_dir: str, read: Callable[[str], bytes | None], scope: Scope) -> Reftables | None:
    """Returns None if `read` lacks one of the tables."""
    files = {reftable.LIST: read(git_dir + TABLE_LIST) or b""}
    for name in reftable.tables_named_in(files[reftable.LIST]):
        if not (table := read(f"{git_dir}/reftable/{name}")):
            return None
        files[name] = table
    objects = f"{re.sub(r'/worktrees/[^/]+$', '', git_dir)}/objects"
    return Reftables(files, objects, scope.caller.search_path, scope.workspace.writable_folders)


def with_unchanged_reftables(changes: Sequence[Change], content: ContentStore) -> list[Change]:
    """Adds the tables that a changed list names, as changes that change nothing. git will soon merge them away."""
    changed = {change.path: change for change in changes}
    for listing in (change for change in changes if change.path.endswith(TABLE_LIST) and change.verb == "modified"):
        for name in reftable.tables_named_in(
            (content.read(listing.before) or b"") + (content.read(listing.after) or b"")
        ):
            if (path := f"{os.path.dirname(listing.path)}/{name}") not in changed:
                with logging_failure("keeping a reftable", errnos=UNREACHABLE), SafePath(path) as entry:
                    if (state := entry.state()) and is_regular(state):
                        with entry.open() as file:
                            state = content.add(file, state)[0]
                        changed[path] = Change(path, state, state, "git")
    return sorted(changed.values(), key=lambda change: change.path)
