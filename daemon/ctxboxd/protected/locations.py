"""The files in a project that programs outside the sandbox obey."""

import os
import re
from collections.abc import Iterator, Sequence

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.git.layout import GitLayout, config_entries, configured_worktree
from ctxboxd.project.workspace import Workspace
from ctxboxd.support.files import expand_home, outermost, read_text_or_empty, within_any
from ctxboxd.support.real_paths import real_path

# Beside the editors that ctxbox installs into, JetBrains' and Zed also run what their settings name.
_SETTINGS = [".ctxbox.toml", ".idea", ".zed"]
_SETTINGS += [*PROJECT_SETTINGS]  # These may be links to files elsewhere.
_SETTINGS += [name for editor in EDITORS.values() for name in editor.protected]
GIT_CONTROLS = ("hooks", "config", "config.worktree", "commondir")


def protected_in(workspace: Workspace, writable: Sequence[str], home: str) -> tuple[str, ...]:
    """What must not change in the writable folders, present or not."""
    paths = _protected_paths(workspace.root, workspace.git, home) if workspace.writable else []
    paths += [real_path(path) for path in paths if os.access(path, os.F_OK, follow_symlinks=False)]
    return outermost(path for path in paths if within_any(path, writable) and path not in writable)


def _protected_paths(root: str, git: GitLayout | None, home: str) -> list[str]:
    """It covers submodules, and repositories one level down."""
    paths = [f"{root}/{name}" for name in _SETTINGS]
    checkouts = [
        root,
        *(
            folder
            for folder in _subfolders(root)
            if os.access(f"{folder}/.git", os.F_OK, follow_symlinks=False)
        ),
    ]
    for checkout in checkouts:
        if os.path.isdir(f"{checkout}/.git") and not os.path.islink(f"{checkout}/.git"):
            paths += _git_controls(f"{checkout}/.git", checkout, home)
        else:
            paths.append(f"{checkout}/.git")
    if git and git.common_dir != f"{root}/.git":
        paths += _git_controls(git.common_dir, root, home)
    return list(dict.fromkeys(paths))


def _subfolders(folder: str) -> list[str]:
    try:
        return sorted(entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))
    except OSError:
        return []


def _links_in(folder: str) -> list[str]:
    """A hook is often a link to a tracked script, which is then protected with it."""
    try:
        return [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
    except OSError:
        return []


def _git_controls(git_dir: str, checkout: str, home: str) -> Iterator[str]:
    yield from (f"{git_dir}/{name}" for name in GIT_CONTROLS)
    yield from _links_in(f"{git_dir}/hooks")
    for name, value in config_entries(read_text_or_empty(f"{git_dir}/config")):
        base = checkout if name == "core.hookspath" else git_dir
        if value and "\0" not in value and re.fullmatch(r"core\.hookspath|include(if\..*)?\.path", name):
            path = os.path.normpath(os.path.join(base, expand_home(value, home)))
            yield path.removesuffix("/_")  # husky's hooks in .husky/_ run the scripts one level up.
            yield from _links_in(path)
    for worktree in _subfolders(f"{git_dir}/worktrees"):
        yield from (f"{worktree}/{name}" for name in ("commondir", "gitdir", "config.worktree"))
    waiting = _subfolders(f"{git_dir}/modules")
    while waiting:
        module = waiting.pop()
        if not os.path.exists(f"{module}/HEAD"):
            waiting += _subfolders(module)
        else:
            worktree_root = configured_worktree(module)
            yield from _git_controls(module, worktree_root or module, home)
            yield from [f"{worktree_root}/.git"] if worktree_root else []
