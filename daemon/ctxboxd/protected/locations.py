"""Finds the files in a project that programs outside the sandbox obey. Call these from a thread."""

from collections.abc import Mapping, Sequence

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.project import Workspace
from ctxboxd.protected.git_controls import GitControls
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Plan, Protected
from ctxboxd.support import disk
from ctxboxd.support.files import is_within, outermost, parents, real_path, within_any

# Beside the editors that ctxbox installs into, JetBrains' and Zed also run what their settings name.
_SETTINGS = [".ctxbox.toml", ".idea", ".zed"]
_SETTINGS += [*PROJECT_SETTINGS]  # These may be symlinks to files elsewhere.
_SETTINGS += [name for editor in EDITORS.values() for name in editor.protected]
# Other agents start the servers and hooks that these name.
_SETTINGS += """.amazonq/mcp.json .continue/mcpServers .factory/mcp.json .factory/settings.json .junie/mcp
    .kilocode/mcp.json .kiro/hooks .kiro/settings .qwen/settings.json .roo/mcp.json .windsurf/hooks.json""".split()
# Helix starts the language servers that its file names. Mercurial, Jujutsu and Sapling run commands as git does.
_SETTINGS += [".helix/languages.toml", ".hg/hgrc", ".jj/repo/config.toml", ".sl/config"]


def protected_in(workspace: Workspace, writable: Sequence[str], home: str, env: Mapping[str, str]) -> Protected:
    """Returns the protected paths inside the writable folders, whether they exist or not. `env` is the caller's."""
    controls = _git_controls(workspace, writable, home, env)
    return Protected(
        _protected_paths(workspace, controls, writable),
        git_configs=tuple(sorted(path for each in controls for path in each.configs)),
        programs=tuple(sorted(path for each in controls for path in each.programs)),
    )


def workspace_paths(
    workspace: Workspace, home: str, env: Mapping[str, str], plan: Plan | None = None
) -> WorkspacePaths:
    """Returns the paths that matter to anything that writes the workspace, be it a job or an undo."""
    git, root = workspace.git, workspace.root
    roots = outermost([root, git.common_dir]) if git else (root,)
    essential = []
    if git:
        essential = [f"{root}/.git", f"{git.common_dir}/config", f"{git.common_dir}/hooks"]
        essential += [f"{git.git_dir}/commondir", f"{git.git_dir}/gitdir"]
    if plan:
        found = Protected(plan.protected, plan.git_configs, plan.programs)
    else:
        found = protected_in(workspace, roots, home, env)
    return WorkspacePaths(
        roots=(root, *(other for other in roots if other != root)),
        protected=found.paths,
        git_dirs=(git.common_dir,) if git else (),
        essential=tuple(filter(disk.lexists, essential)),
        git_configs=found.git_configs,
        programs=found.programs,
    )


def paths_in_sandbox(
    workspace: Workspace, home: str, plan: Plan, backend: Backend, env: Mapping[str, str]
) -> WorkspacePaths | None:
    """Adds what one job's plan says to `workspace_paths`. Returns None if the job can't write the workspace."""
    if not within_any(workspace.root, plan.writable):
        return None
    return workspace_paths(workspace, home, env, plan)._replace(
        writable=(*plan.writable, *dict(plan.swapped)),
        hidden=tuple(item.path for item in plan.hidden if within_any(item.path, plan.writable)),
        uneditable=plan.uneditable,
        locked=tuple(dict(plan.read_only)) if backend.locks_protected_files else (),
        mounted=(*dict(plan.read_only), *plan.pinned()) if backend.has_namespaces else (),
    )


def _git_controls(
    workspace: Workspace, writable: Sequence[str], home: str, env: Mapping[str, str]
) -> list[GitControls]:
    if not workspace.writable:
        return []
    # sandbox.write may name another checkout.
    others = (folder for folder in writable if folder != workspace.root and disk.is_dir(f"{folder}/.git"))
    return [
        GitControls(workspace.root, workspace.git, home, env),
        *(GitControls(each, None, home, env) for each in others),
    ]


def _protected_paths(workspace: Workspace, controls: list[GitControls], writable: Sequence[str]) -> tuple[str, ...]:
    folders = [each.root for each in controls]
    if opened := workspace.editors_folder:
        # Some editors read the settings of each folder from theirs up to the top.
        folders += (folder for folder in (opened, *parents(opened)) if is_within(folder, workspace.root))
    paths = [f"{folder}/{name}" for folder in folders for name in _SETTINGS]
    paths += [path for each in controls for path in each.paths]
    paths += [real_path(path) for path in paths if disk.lexists(path)]
    return outermost(path for path in paths if within_any(path, writable) and path not in writable)
