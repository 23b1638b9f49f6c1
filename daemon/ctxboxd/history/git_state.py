"""What a step's changes mean to git: which of them go together, and what they need. Use a thread."""

import os
import re
from collections.abc import Collection, Sequence

from ctxboxd.git.repository import (
    checked_out_branches,
    missing_objects,
    objects_in_index,
    objects_in_refs,
    read_git_file,
    stage_the_same,
    worktrees_of,
)
from ctxboxd.history.change_log import GIT_STATE
from ctxboxd.history.content import StoredContent
from ctxboxd.history.steps import Change
from ctxboxd.project import Workspace
from ctxboxd.support.files import is_within, parents

_INCIDENTAL = re.compile(
    r".*/(FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|\w+_EDITMSG|config|config\.worktree|hooks/.*|info/.*|gc\.\w+)"
)
# Comparing two larger ones would keep a hook waiting.
_MAX_INDEX_BYTES_COMPARED = 1 << 20


def git_dir_of(path: str, workspace: Workspace) -> str | None:
    """Returns the outermost git folder that holds the path. A worktree may itself lie inside its bare repository."""
    common_dir = workspace.git.common_dir if workspace.git else None
    if not is_within(path, workspace.root):
        return common_dir if common_dir and is_within(path, common_dir) else None
    if common_dir and is_within(path, common_dir) and is_within(common_dir, workspace.root):
        return common_dir
    above, found, _ = f"{path.removeprefix(workspace.root)}/".partition(".git/")
    return f"{workspace.root}{above}.git" if found else None


def is_object(path: str, git_dir: str) -> bool:
    """Whether the path is in an object store, and not a branch that happens to be called `objects`."""
    above, found, _ = f"{path.removeprefix(git_dir)}/".partition("/objects/")
    return bool(found) and not re.search(r"/(refs|logs)/", f"{above}/")


def is_incidental(path: str) -> bool:
    """Whether no ref or index depends on this file of a git folder, so that it may be restored or left by itself."""
    return "/refs/" not in path and bool(_INCIDENTAL.fullmatch(path))


def is_index(path: str) -> bool:
    return path.endswith("/index") and "/refs/" not in path and bool(GIT_STATE.fullmatch(path))


def was_only_refreshed(change: Change, content: StoredContent) -> bool:
    """Whether the change is git rewriting an index with the same entries, as `git status` does."""
    if not is_index(change.path):
        return False
    before, after = (content.read(state, _MAX_INDEX_BYTES_COMPARED) for state in (change.before, change.after))
    return stage_the_same(before, after, os.path.dirname(change.path))


def new_repositories(changes: Sequence[Change]) -> list[str]:
    """Returns the git folders that a step made, or moved into place."""
    added = {change.path for change in changes if not change.before and ".git/" in change.path}
    made = (os.path.dirname(path) for path in added if path.endswith("/objects"))
    return sorted(path for path in made if f"{path}/HEAD" in added)


def needs_pruned_objects(path: str, wanted: bytes, coming_back: Collection[str]) -> bool:
    """Whether that content of a ref or an index names an object that git has thrown away since.

    `coming_back` are the objects' files that are about to be restored.
    """
    if is_index(path):
        needed = objects_in_index(wanted) - objects_in_index(read_git_file(path))
    elif re.search(r"/(HEAD|packed-refs|refs/.+)$", path):
        needed = objects_in_refs(wanted) - objects_in_refs(read_git_file(path))
    else:
        return False
    stores = (f"{folder}/objects" for folder in parents(path) if not re.search("/(refs|logs)(/|$)", folder))
    store = next((each for each in stores if each in coming_back or os.path.isdir(each)), "")
    # Looking inside the packs that come back would mean reading them from ctxbox's store.
    if not needed or any(each.startswith(f"{store}/pack/") for each in coming_back):
        return False
    return any(
        f"{store}/{each.hex()[:2]}/{each.hex()[2:]}" not in coming_back for each in missing_objects(needed, store)
    )


def state_of_other_worktrees(workspace: Workspace) -> list[str]:
    """Returns the paths in the shared git folder that only the repository's other checkouts change."""
    if not (git := workspace.git) or (git.git_dir == git.common_dir and not worktrees_of(git.common_dir)):
        return []
    common, paths = git.common_dir, []
    branches = checked_out_branches(common)
    own_branch = branches.pop(f"{git.git_dir}/HEAD", None)
    for head, branch in branches.items():
        if head == f"{common}/HEAD":
            paths += [f"{common}/{name}" for name in ("HEAD", "index", "logs/HEAD", "ORIG_HEAD", "COMMIT_EDITMSG")]
        else:
            paths.append(os.path.dirname(head))
        if branch != own_branch:
            paths += [branch, f"{common}/logs{branch.removeprefix(common)}"]
    return paths
