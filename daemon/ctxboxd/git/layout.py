"""Finds a checkout's git folders by reading files. Running git would obey the repository's config."""

import glob
import os

from msgspec import Struct

from ctxboxd.git.config import config_entries
from ctxboxd.support.files import parents, read_text_or_empty


class GitLayout(Struct, frozen=True):
    # The folder of this checkout's own metadata, and the one that all the repository's worktrees share.
    git_dir: str
    common_dir: str


def find_checkout(start: str) -> str | None:
    """Returns the nearest folder at or above `start` that has a `.git`."""
    return next((folder for folder in (start, *parents(start)) if os.path.lexists(f"{folder}/.git")), None)


def _path_in(file: str, prefix: str = "") -> str | None:
    """Returns the real path that a file such as `.git` or `commondir` holds after `prefix`."""
    text = read_text_or_empty(file).strip()
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), text.removeprefix(prefix).strip()))


def read_layout(checkout: str) -> GitLayout | None:
    """Returns a checkout's git folders, or None if they can't be trusted.

    A `.git` file counts only if its target points back. Otherwise a repository could claim any folder.
    """
    dot_git = f"{checkout}/.git"
    if os.path.islink(dot_git):
        return None
    if os.path.isdir(dot_git):
        return GitLayout(dot_git, dot_git)
    git_dir = _path_in(dot_git, "gitdir:")
    if git_dir is None:
        return None
    if _path_in(f"{git_dir}/gitdir") == dot_git:
        common = os.path.dirname(os.path.dirname(git_dir))
        return GitLayout(git_dir, common) if _path_in(f"{git_dir}/commondir") == common else None
    return GitLayout(git_dir, git_dir) if configured_worktree(git_dir) == checkout else None


def claimed_layout(checkout: str) -> GitLayout | None:
    """Returns the folders that git itself would use, unchecked. Never grant access on the strength of these."""
    dot_git = f"{checkout}/.git"
    if not os.path.lexists(dot_git):
        return None
    git_dir = dot_git if os.path.isdir(dot_git) else _path_in(dot_git, "gitdir:")
    if git_dir is None or not os.path.lexists(f"{git_dir}/HEAD"):
        return None
    return GitLayout(git_dir, _path_in(f"{git_dir}/commondir") or git_dir)


def configured_worktree(git_dir: str) -> str | None:
    """Returns the folder where a submodule's config says that it is checked out."""
    worktree = dict(config_entries(read_text_or_empty(f"{git_dir}/config"))).get("core.worktree")
    return os.path.realpath(os.path.join(git_dir, worktree)) if worktree and "\0" not in worktree else None


def worktrees_of(common_dir: str) -> list[str]:
    """Returns the roots of a repository's linked worktrees, whether they still exist or not."""
    pointers = glob.glob(f"{glob.escape(common_dir)}/worktrees/*/gitdir")
    return [os.path.dirname(dot_git) for dot_git in map(_path_in, pointers) if dot_git]
