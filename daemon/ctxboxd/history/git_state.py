"""What a run's changes mean to git: which of them go together, and what they need. Call these from a thread."""

import os
import re

from ctxboxd.git.repository import missing_objects, objects_in_index, objects_in_refs, stage_the_same
from ctxboxd.history.change_log import GIT_STATE, Change
from ctxboxd.history.store import RunChanges
from ctxboxd.project import Workspace
from ctxboxd.support.files import is_within, parents
from ctxboxd.support.safe_path import tree_of

_INCIDENTAL = re.compile(
    r".*/(FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|\w+_EDITMSG|config|config\.worktree|hooks/.*|info/.*|gc\.\w+)"
)


def git_dir_of(path: str, workspace: Workspace) -> str | None:
    """Returns the outermost git folder that holds the path. A worktree may itself lie inside its bare repository."""
    common_dir = workspace.git.common_dir if workspace.git else None
    if not is_within(path, workspace.root):
        return common_dir if common_dir and is_within(path, common_dir) else None
    if common_dir and is_within(path, common_dir) and is_within(common_dir, workspace.root):
        return common_dir
    above, found, _ = f"{path.removeprefix(workspace.root)}/".partition(".git/")
    return f"{workspace.root}{above}.git" if found else None


def is_git_metadata(path: str, workspace: Workspace) -> bool:
    """Whether the path is in a `.git` or in the workspace's own git folder. A bare `name.git` is the user's content."""
    if (git_dir := git_dir_of(path, workspace)) is None:
        return False
    return git_dir.endswith("/.git") or bool(workspace.git and git_dir == workspace.git.common_dir)


def is_object(path: str, git_dir: str) -> bool:
    """Whether the path is in an object store, and not a branch that happens to be called `objects`."""
    above, found, _ = f"{path.removeprefix(git_dir)}/".partition("/objects/")
    return bool(found) and not re.search(r"/(refs|logs)/", f"{above}/")


def is_incidental(path: str) -> bool:
    """Whether no ref or index depends on this file of a git folder, so that it may be restored or left by itself."""
    return "/refs/" not in path and bool(_INCIDENTAL.fullmatch(path))


def is_index(change: Change) -> bool:
    return change.path.endswith("/index") and "/refs/" not in change.path and bool(GIT_STATE.fullmatch(change.path))


def was_only_refreshed(run: RunChanges, change: Change) -> bool:
    """Whether the change is git rewriting an index with the same entries, as `git status` does."""
    return is_index(change) and stage_the_same(run.backup_of(change), run.index_after(change))


def new_repositories(run: RunChanges) -> list[str]:
    """Returns the git folders that the run made, or moved into place."""
    added = (change.path for change in run.changes if not change.before and ".git/" in change.path)
    made = [os.path.dirname(path) for path in added if path.endswith("/objects")]
    return [path for path in made if os.path.exists(f"{path}/HEAD")]


def moved_from(run: RunChanges, git_dir: str) -> str | None:
    """Returns the git folder that the run removed, if it had all of this one's objects and none was added since."""
    present = [suffix for suffix, _ in tree_of(git_dir)]
    changed = {change.path: change for change in run.changes}
    if not all(git_dir + suffix in changed for suffix in present):
        return None
    objects = [suffix for suffix in present if is_object(git_dir + suffix, git_dir)]
    removed = {path for path, change in changed.items() if not change.after}
    sources = (path.removesuffix("/HEAD") for path in sorted(removed) if path.endswith(".git/HEAD"))
    return next((source for source in sources if all(source + suffix in removed for suffix in objects)), None)


def needs_pruned_objects(run: RunChanges, change: Change) -> bool:
    """Whether the file's earlier content names an object that git has thrown away since."""
    if is_index(change):
        needed = objects_in_index(run.backup_of(change)) - objects_in_index(change.path)
    elif re.search(r"/(HEAD|packed-refs|refs/.+)$", change.path):
        needed = objects_in_refs(run.backup_of(change)) - objects_in_refs(change.path)
    else:
        return False
    stores = (f"{folder}/objects" for folder in parents(change.path) if not re.search("/(refs|logs)(/|$)", folder))
    return bool(needed and missing_objects(needed, next(filter(os.path.isdir, stores), "")))
