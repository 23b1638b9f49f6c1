"""Finds the files in a project that programs outside the sandbox obey. Call these from a thread."""

import os
import re
from collections.abc import Iterator, Sequence

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.git.config import config_entries
from ctxboxd.git.repository import GitLayout, configured_worktree
from ctxboxd.project import Workspace
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Plan
from ctxboxd.support.files import expand_home, outermost, read_text_or_empty, real_path, within_any
from ctxboxd.support.safe_path import UNREACHABLE

# Beside the editors that ctxbox installs into, JetBrains' and Zed also run what their settings name.
_SETTINGS = [".ctxbox.toml", ".idea", ".zed"]
_SETTINGS += [*PROJECT_SETTINGS]  # These may be symlinks to files elsewhere.
_SETTINGS += [name for editor in EDITORS.values() for name in editor.protected]
# The entries of a git folder that can make git run a program.
GIT_CONTROLS = ("hooks", "config", "config.worktree", "commondir")


def protected_in(workspace: Workspace, writable: Sequence[str], home: str) -> tuple[str, ...]:
    """Returns the protected paths inside the writable folders, whether they exist or not."""
    paths = _protected_paths(workspace.root, workspace.git, home) if workspace.writable else []
    paths += [real_path(path) for path in paths if os.access(path, os.F_OK, follow_symlinks=False)]
    return outermost(path for path in paths if within_any(path, writable) and path not in writable)


def workspace_paths(workspace: Workspace, home: str, protected: tuple[str, ...] | None = None) -> WorkspacePaths:
    """Returns the paths that matter to anything that writes the workspace, be it a job or an undo."""
    git, root = workspace.git, workspace.root
    roots = outermost([root, git.common_dir]) if git else (root,)
    essential = []
    if git:
        essential = [f"{root}/.git", f"{git.common_dir}/config", f"{git.common_dir}/hooks"]
        essential += [f"{git.git_dir}/commondir", f"{git.git_dir}/gitdir"]
    return WorkspacePaths(
        roots=(root, *(other for other in roots if other != root)),
        protected=protected_in(workspace, roots, home) if protected is None else protected,
        git_dirs=(git.common_dir,) if git else (),
        essential=tuple(filter(os.path.lexists, essential)),
    )


def paths_in_sandbox(workspace: Workspace, home: str, plan: Plan, backend: Backend) -> WorkspacePaths | None:
    """Adds what one job's plan says to `workspace_paths`. Returns None if the job can't write the workspace."""
    if not within_any(workspace.root, plan.writable):
        return None
    return workspace_paths(workspace, home, plan.protected)._replace(
        writable=(*plan.writable, *dict(plan.swapped)),
        hidden=tuple(item.path for item in plan.hidden if within_any(item.path, plan.writable)),
        uneditable=plan.uneditable,
        locked=tuple(dict(plan.read_only)) if backend.locks_protected_files else (),
        mounted=(*dict(plan.read_only), *plan.pinned()) if backend.has_namespaces else (),
    )


def _protected_paths(root: str, git: GitLayout | None, home: str) -> list[str]:
    """Lists editors' settings, and git's controls in the checkout, its submodules and repositories one level down."""
    paths = [f"{root}/{name}" for name in _SETTINGS]
    nested = [folder for folder in _subfolders(root) if os.access(f"{folder}/.git", os.F_OK, follow_symlinks=False)]
    for checkout in (root, *nested):
        if os.path.isdir(f"{checkout}/.git") and not os.path.islink(f"{checkout}/.git"):
            paths += _git_controls(f"{checkout}/.git", checkout, home)
        else:
            paths.append(f"{checkout}/.git")
    if git and git.common_dir != f"{root}/.git":
        paths += _git_controls(git.common_dir, root, home)
    return list(dict.fromkeys(paths))


def _git_controls(git_dir: str, checkout: str, home: str) -> Iterator[str]:
    yield from (f"{git_dir}/{name}" for name in GIT_CONTROLS)
    # A hook is often a symlink to a tracked script, which is then protected with it.
    yield from _symlinks_in(f"{git_dir}/hooks")
    for name, value in config_entries(read_text_or_empty(f"{git_dir}/config")):
        base = checkout if name == "core.hookspath" else git_dir
        if value and "\0" not in value and re.fullmatch(r"core\.hookspath|include(if\..*)?\.path", name):
            path = os.path.normpath(os.path.join(base, expand_home(value, home)))
            yield path.removesuffix("/_")  # husky's hooks in .husky/_ run the scripts one level up.
            yield from _symlinks_in(path)
    for worktree in _subfolders(f"{git_dir}/worktrees"):
        yield from (f"{worktree}/{name}" for name in ("commondir", "gitdir", "config.worktree"))
    modules = _subfolders(f"{git_dir}/modules")
    while modules:
        module = modules.pop()
        if not os.path.exists(f"{module}/HEAD"):
            modules += _subfolders(module)  # A submodule's name can have slashes.
        elif module_checkout := configured_worktree(module):
            yield from _git_controls(module, module_checkout, home)
            yield f"{module_checkout}/.git"
        else:
            yield from _git_controls(module, module, home)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        if error.errno not in UNREACHABLE:
            raise  # To go on would leave the folder's files unprotected.
        return []


def _subfolders(folder: str) -> list[str]:
    return sorted(entry.path for entry in _entries(folder) if entry.is_dir(follow_symlinks=False))


def _symlinks_in(folder: str) -> list[str]:
    return [entry.path for entry in _entries(folder) if entry.is_symlink()]
