"""Lets a job's tools write their state, by overlay or by the table. Call these from a thread."""

import shutil
import stat
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ctxboxd.config.scope import TOOL_CACHE, TOOL_STATE, Scope
from ctxboxd.jobs.handlers import may_intercept_writes
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.state import pnpm
from ctxboxd.sandbox.state.moving import move_tools, users_folders
from ctxboxd.sandbox.state.overlays import Overlays
from ctxboxd.sandbox.state.tool_folders import SHARED_PLACES
from ctxboxd.support.files import real_path, within_any
from ctxboxd.support.safe_path import SafePath, tree_of
from ctxboxd.support.variables import expand_paths


def overlay_objection(overlays: Overlays, scope: Scope, backend: Backend) -> str:
    """Why this project's jobs get no overlay on HOME, or ""."""
    sandbox = scope.settings.sandbox
    if not sandbox.overlay_home:
        return "sandbox.overlayHome is false"
    if not scope.workspace.writable:
        return "the workspace holds your home folder"
    # Only the supervisor can turn down a write that the overlay would take and hide.
    if backend.has_namespaces and not may_intercept_writes(sandbox, backend):
        return "jobs' writes aren't intercepted"
    return overlays.objection(backend, real_path(scope.caller.home))


def with_tool_state(
    overlays: Overlays,
    scope: Scope,
    backend: Backend,
    plan: Plan,
    env: dict[str, str],
    uneditable: list[str],
    can_download: Callable[[str], bool],
) -> tuple[Plan, dict[str, str]]:
    """Returns the plan with its overlays, and the variables that move what those don't cover."""
    home = real_path(scope.caller.home)
    folders = users_folders(env, scope.caller.home)
    store = pnpm.store_for(scope.workspace.root, folders[pnpm.ROW], backend.has_namespaces)
    folders[pnpm.ROW] = store.path
    if not within_any(home, plan.writable) and not overlay_objection(overlays, scope, backend):
        shared = map(real_path, expand_paths(SHARED_PLACES, env, home))
        plan = overlays.add_to(plan, scope.tool_state, home, [*folders.values(), *shared], uneditable)
    moves = move_tools(folders, plan, env, scope.workspace.root, scope.tool_cache, can_download)
    if within_any(f"{home}/.cache", (item.path for item in plan.hidden)):
        moves.variables["XDG_CACHE_HOME"] = scope.tool_cache
    if moves.mounts and backend.has_namespaces:
        plan = replace(plan, swapped=tuple(pair for pair in moves.mounts.items() if _is_folder(pair[1])))
    return plan, moves.variables | store.variables


def clear_tool_state(overlays: Overlays, data: str) -> None:
    """Jobs then see the user's own folders as they are. `data` is the project's folder."""
    with (layer := overlays.layer(f"{data}/{TOOL_STATE}")).lock:
        layer.clear()
    # A running job may still be planting links in the cache, so it is reached only by descriptor.
    for ending, state in tree_of(cache := f"{data}/{TOOL_CACHE}"):
        if stat.S_ISDIR(state.mode) and state.mode & 0o700 != 0o700:
            with SafePath(cache + ending) as folder:
                folder.chmod(0o700)
    with suppress(FileNotFoundError):
        shutil.rmtree(cache)


def _is_folder(own: str) -> bool:
    """Makes it if it is missing. A link that a script has put there must not be mounted."""
    try:
        with SafePath(f"{own}/-", create_folders=True):
            return True
    except OSError:
        return False
