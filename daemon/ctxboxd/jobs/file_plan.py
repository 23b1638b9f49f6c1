"""Works out which files a job can read and write, and where its tools keep their state. Call these from a thread."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxbox.system import SYSTEM
from ctxboxd.config.allowances import obeyed_in
from ctxboxd.config.scope import Scope
from ctxboxd.grants.credentials import is_env_file, stand_ins
from ctxboxd.grants.grant import StandIn
from ctxboxd.grants.presets import ALL
from ctxboxd.grants.resolver import GrantedAccess
from ctxboxd.grants.settings import without_secrets
from ctxboxd.jobs.handlers import may_intercept_writes
from ctxboxd.languages.environment import loopback_variables
from ctxboxd.policy.home_view import XDG_FOLDERS, HomeView
from ctxboxd.protected.locations import protected_in
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.home import pnpm
from ctxboxd.sandbox.home.moving import Borrower, cache_for_other_tools, move_tools, variables_without_mounts
from ctxboxd.sandbox.home.private import make_mount_points, plan_private_home, stored_home
from ctxboxd.sandbox.home.tool_folders import TOOLS, users_folders
from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.planner import gpu_devices, make_plan, real_paths_of, showing, with_empty_folders
from ctxboxd.sandbox.scratch import OWN_CODE
from ctxboxd.support import disk, survey
from ctxboxd.support.files import all_but, read_text_or_empty, real_path, within_any
from ctxboxd.support.installation import OWN_INSTALLATION
from ctxboxd.support.safe_path import SafePath
from ctxboxd.support.variables import expand_paths


class Covered(NamedTuple):
    """The paths that the rules close at the moment of a call, to reading and to editing."""

    by_read: list[str]
    by_edit: list[str]


def plan_files(
    paths: Paths,
    scope: Scope,
    covered: Covered,
    backend: Backend,
    roots: list[str],
    granted: GrantedAccess,
    env: dict[str, str],
) -> Plan:
    """Returns a plan with its paths, sockets and devices set. `roots` come from `Scope.writable_roots`."""
    home, sandbox = scope.caller.home, scope.settings.sandbox
    readable = scope.readable_paths(roots)
    listed = real_paths_of(scope.paths_in(sandbox.sockets), [*roots, *scope.own_writable], "sandbox.sockets")
    sockets = [path for path in listed if not disk.is_dir(path) and not within_any(path, paths.private_folders)]
    view = HomeView()
    if backend.confines:
        # The grant `all` passes variables such as OLDPWD, which say nothing of what a tool needs.
        variables = {} if ALL in scope.config.grants else granted.env
        view = scope.home_view([*readable, *sockets], roots, [*granted.opened, *granted.copies], variables)
    secrets = () if ALL in scope.config.grants else view.secrets
    hidden, stand_in_texts = _hidden_paths(covered.by_read, secrets, scope, backend, readable, granted)
    named = (rule.glob.start for rule in scope.config.policy.restricted_paths("Edit") if not rule.glob.segments)
    plan = make_plan(
        scope.workspace,
        lambda writable: protected_in(scope.workspace, writable, home, scope.caller.env),
        roots=roots,
        hidden=hidden,
        stand_ins=stand_in_texts,
        uneditable=[*covered.by_edit, *(OWN_INSTALLATION if backend.confines else ())],
        absent_uneditable=[path for path in named if not disk.lexists(path)],
        private=paths.private_folders,
        own_writable=scope.own_writable,
    )
    if backend.has_namespaces:
        plan = with_empty_folders(plan, scope.workspace, scope.caller, may_intercept_writes(sandbox, backend))
    plan = replace(plan, home=view, sockets=tuple(sockets))
    if scope.config.allows_loopback and SYSTEM.shares_loopback and not backend.has_namespaces:
        plan = replace(plan, opens_loopback=True)
    if "gpu" in sandbox.devices:
        plan = replace(plan, has_gpu=True, devices=gpu_devices())
    in_variables = (path for value in env.values() for path in value.split(":") if scope.data not in path)
    return showing(plan, [scope.workspace.root, real_path(home), *OWN_CODE, *in_variables, *readable, *sockets])


def _hidden_paths(
    denied: list[str],
    secrets: tuple[str, ...],
    scope: Scope,
    backend: Backend,
    readable: list[str],
    granted: GrantedAccess,
) -> tuple[list[str], dict[str, str]]:
    """Returns the paths to hide, and the text without secrets that stands in for some credential files."""
    # To open a folder doesn't open the logins below it. They must be named.
    logins = all_but(granted.hidden, [path for path in readable if within_any(path, granted.hidden)])
    copies = stand_ins([path for path in logins if not within_any(path, denied)], scope.caller)
    for path in (path for path in secrets if path not in (*readable, *granted.opened) and not within_any(path, denied)):
        logins.append(path)
        if not is_env_file(path):
            copies[path] = StandIn(without_secrets(read_text_or_empty(path)))
    copies |= {
        path: StandIn(text) for path, text in granted.copies.items() if path in logins and not within_any(path, denied)
    }
    # Where no copy can be mounted over it, a file that has no secret in it stays readable.
    replaced = (path for path, copy in copies.items() if backend.has_namespaces or not copy.is_whole)
    return [*denied, *all_but(logins, list(copies)), *replaced], {path: copy.text for path, copy in copies.items()}


def objection_to_private_home(scope: Scope, backend: Backend) -> str:
    """Returns why this project's jobs get no private HOME, or ""."""
    if not backend.has_namespaces:
        return f"{backend.name} can't mount a folder"
    if not scope.settings.sandbox.overlay_home:
        return "sandbox.overlayHome is false"
    if not scope.workspace.writable:
        return "the workspace holds your home folder"
    return "" if disk.is_dir(scope.caller.home) else "your home folder doesn't exist"


def with_tool_state(
    scope: Scope,
    backend: Backend,
    plan: Plan,
    env: dict[str, str],
    granted: GrantedAccess,
    can_download: Callable[[str], bool],
    named: frozenset[str],
) -> tuple[Plan, dict[str, str]]:
    """Lets tools write their state. Returns the plan with a private HOME, and the variables that move known tools."""
    home = real_path(scope.caller.home)
    folders = users_folders(env, scope.caller.home)
    store = pnpm.store_for(scope.workspace.root, folders[pnpm.ROW], backend.has_namespaces)
    folders[pnpm.ROW] = store.path
    sandbox = scope.settings.sandbox
    opened = zlib.crc32(ascii((sandbox.read, sandbox.hide_home)).encode())
    job = Borrower(scope.workspace.root, scope.tool_cache, named, "" if backend.has_namespaces else f"/{opened:08x}")
    moves = move_tools(folders, plan, env, job, can_download)
    has_own_home = not objection_to_private_home(scope, backend)
    has_own_home &= not within_any(home, (*plan.writable, *plan.closed()))
    if backend.has_namespaces:
        # The private HOME has room for a folder that the user lacks.
        needed = (pair for pair in moves.mounts.items() if disk.is_dir(pair[0]) or not has_own_home)
        plan = replace(plan, swapped=tuple(pair for pair in needed if _is_safe_to_mount(pair[1])))
    if has_own_home:
        stored, refused = stored_home(home, scope.private_home), _never_private(home, granted)
        shared = expand_paths(XDG_FOLDERS, env, scope.caller.home)
        read_only = [folders[tool.name] for tool in TOOLS if tool.name in folders and not tool.writes_beside]
        if private := plan_private_home(plan, stored, shared, read_only, refused, scope.old_overlay):
            make_mount_points(private)
            plan = replace(plan, private_home=private)
    variables = (
        moves.variables | store.variables | ({} if backend.has_namespaces else variables_without_mounts(job, env))
    )
    if SYSTEM.shares_loopback and (plan.opens_loopback or plan.local_ports):
        variables |= loopback_variables(env | variables)
    return plan, variables | cache_for_other_tools(plan, env, scope.tool_cache)


def _never_private(home: str, granted: GrantedAccess) -> list[str]:
    """Returns the starts of the paths that are only ever written for the user, and of backups of granted logins."""
    # A tool that a job installs for itself goes in ~/.local/bin.
    for_the_user = (path for path in (*obeyed_in(home), f"{home}/.local/share/Trash") if path != f"{home}/.local/bin")
    return [*(f"{path}/" for path in for_the_user), *(login + mark for login in granted.opened for mark in ".~")]


def _is_safe_to_mount(folder: str) -> bool:
    """Makes the folder if it is missing. Returns False for a link that a script has put there."""
    survey.note_path(folder)
    try:
        with SafePath(f"{folder}/-", create_folders=True):
            return True
    except OSError:
        return False
