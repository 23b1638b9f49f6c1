"""Works out the scope of a call: its caller, its workspace, and the settings and rules in force there."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxbox.system import SYSTEM
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import Config, ConfigStore
from ctxboxd.git.repository import find_checkout
from ctxboxd.grants.allowance import Allowance
from ctxboxd.grants.credentials import credential_paths
from ctxboxd.grants.settings import certificate_files, files_read_by_git, settings_files
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.environment import job_environment
from ctxboxd.policy.decide import RuleApproval, approving
from ctxboxd.policy.home_view import HomeView
from ctxboxd.policy.path_finder import PathFinder
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.project import (
    Caller,
    WorkingDirectory,
    Workspace,
    find_workspace,
    follow_rename,
    parse_directory,
    project_key,
    workspace_at,
    worktree_containing,
)
from ctxboxd.sandbox.home.tool_folders import LOCATING_VARIABLES
from ctxboxd.sandbox.home.toolchains import TOOLCHAIN_VARIABLES
from ctxboxd.sandbox.home.view import Needs, home_view
from ctxboxd.sandbox.planner import absolute_paths, real_paths_of, writable_roots
from ctxboxd.sandbox.scratch import OWN_CODE
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, expand_home, is_within, outermost, real_path
from ctxboxd.support.variables import expand_paths

_MAX_RECENT = 64
# Folders in a project's data folder.
TOOL_CACHE, PRIVATE_HOME, OLD_OVERLAY, LASTING_TMP = "cache", "private-home", "tool-state", "tmp"
# These variables locate a folder of which jobs need only some parts.
_LOCATING = LOCATING_VARIABLES | TOOLCHAIN_VARIABLES
_NOT_SHOWN = _LOCATING | {"PATH", "XDG_CONFIG_HOME", "MISE_CONFIG_DIR", "COMPOSER_HOME", "WORKON_HOME"}


class RecentWorkspace(NamedTuple):
    """A workspace that a call came from, with that caller's PATH."""

    root: str
    search_path: str


class Scope(Struct, frozen=True):
    """Who is calling, from which workspace, and under which settings and rules."""

    caller: Caller
    workspace: Workspace
    config: Config
    # The folder in which ctxbox keeps this project's runs, index and caches.
    data: str
    # What the user has allowed for the caller's conversation alone. `config` has it too.
    for_conversation: tuple[Allowance, ...] = ()

    def allowing(self, allowances: Sequence[Allowance], approvals: frozenset[RuleApproval]) -> "Scope":
        """Returns the scope with what the user has said yes to in an editor."""
        if not allowances and not approvals:
            return self
        config = replace(self.config.allowing(allowances), policy=approving(self.config.policy, approvals))
        return replace(self, config=config, for_conversation=tuple(allowances))

    def paths_in(self, entries: Iterable[str]) -> list[str]:
        return absolute_paths(entries, self.workspace, self.caller.home)

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def tool_cache(self) -> str:
        return f"{self.data}/{TOOL_CACHE}"

    @property
    def private_home(self) -> str:
        """The folder of what the project's jobs have at HOME under bubblewrap."""
        return f"{self.data}/{PRIVATE_HOME}"

    @property
    def lasting_tmp(self) -> str:
        """The folder that this checkout's runs have as /tmp under bubblewrap."""
        return f"{self.data}/{LASTING_TMP}/{project_key(self.workspace.root)}"

    @property
    def old_overlay(self) -> str:
        return f"{self.data}/{OLD_OVERLAY}/files"

    @property
    def plugin_data(self) -> str:
        return f"{self.data}/plugin-data"

    @property
    def own_writable(self) -> list[str]:
        """The parts of ctxbox's data that this project's jobs may write."""
        return [self.tool_cache, self.plugin_data]

    def credential_paths(self) -> list[str]:
        opened = self.paths_in(self.settings.sandbox.read)
        return credential_paths(self.settings.known_grants.values(), self.caller, self.workspace, opened)

    def writable_roots(self) -> list[str]:
        return writable_roots(self.workspace, self.paths_in(self.settings.sandbox.write))

    def readable_paths(self, roots: list[str]) -> list[str]:
        """Returns the real paths of sandbox.read. `roots` come from `writable_roots`."""
        return real_paths_of(self.paths_in(self.settings.sandbox.read), [*roots, *self.own_writable], "sandbox.read")

    def home_view(
        self,
        readable: Iterable[str],
        roots: list[str],
        named: Iterable[str] = (),
        granted: dict[str, str] | None = None,
    ) -> HomeView:
        """Returns what jobs see of people's own folders. A grant adds `named` files and `granted` variables."""
        if not self.settings.sandbox.hide_home:
            return HomeView()
        caller = self.caller
        env = job_environment(caller, _LOCATING, (), granted or {})
        env = {name: value for name, value in env.items() if value.startswith(("/", "~/")) or name.endswith("PATH")}
        in_variables = expand_paths((f"${name}" for name in env if name not in _NOT_SHOWN), env, caller.home)
        interpreters = (self.settings.language(language.name).interpreter or "" for language in LANGUAGES)
        programs = self.paths_in(path for path in interpreters if "/" in path)
        env["PATH"] = ":".join([env["PATH"], *(os.path.dirname(path) for path in programs if "/bin/" in path)])
        named = (
            *named,
            *programs,
            *OWN_CODE,
            *in_variables,
            *settings_files(caller),
            *certificate_files(caller),
            *files_read_by_git(caller, self.workspace),
        )
        needs = Needs(caller.home, self.workspace, tuple(env.items()), named, tuple(readable), tuple(roots))
        return home_view(needs)

    def directory(self, cwd: str | None) -> WorkingDirectory:
        """Returns the working directory for a call's `cwd`. An absolute one must be in the workspace."""
        if not cwd or not cwd.startswith("/") or "\0" in cwd:
            return parse_directory(cwd or self.settings.working_directory)
        real, root = real_path(cwd), self.workspace.root
        if not is_within(real, root):
            raise Refusal(f"cwd {cwd} is outside the workspace {root} and its git worktrees. Use a path inside.")
        return WorkingDirectory("workspace", os.path.relpath(real, root))

    def start_directory(self, cwd: str | None) -> str | None:
        """Returns the path that a script starts in, or None if that isn't in the workspace."""
        directory = self.directory(cwd)
        if directory.base != "workspace":
            return None
        return os.path.normpath(f"{self.workspace.root}/{directory.relative}")

    def absolute_path(self, path: str, cwd: str | None = None) -> str:
        """Returns a caller's path as an absolute one. Links aren't resolved."""
        if "\0" in path or not path:
            raise Refusal("The path is empty or holds a NUL character.")
        base = self.start_directory(cwd) or self.workspace.root
        return os.path.normpath(os.path.join(base, expand_home(path, self.caller.home)))


class ScopeResolver:
    """Works out each call's scope. It reads the disk, so use it from a thread."""

    def __init__(
        self, paths: Paths, on_new_workspace: Callable[[list[RecentWorkspace]], None], is_busy: Callable[[str], bool]
    ) -> None:
        """`on_new_workspace` is given the recent workspaces whenever a call adds one to them.

        `is_busy` says whether a job of the project with that data folder is running.
        """
        self._is_busy = is_busy
        self.paths = paths
        self.config = ConfigStore(paths)
        self.finder = PathFinder()
        self._on_new_workspace = on_new_workspace
        self._rename_lock = threading.Lock()
        # Newest last.
        self._recent: list[RecentWorkspace] = []

    def resolve(self, caller: Caller, cwd: str | None = None) -> Scope:
        """Returns a call's scope, or raises Refusal if its settings are broken."""
        scope = self.resolve_despite_problems(caller, cwd)
        if scope.config.problems:
            raise Refusal(scope.config.problems[0])
        return scope

    def resolve_despite_problems(self, caller: Caller, cwd: str | None = None) -> Scope:
        """Returns the scope of a call that runs nothing. `config.problems` says what is wrong with the settings."""
        origin = workspace = find_workspace(caller)
        if cwd and "\0" not in cwd:
            workspace = worktree_containing(os.path.join(workspace.root, cwd), workspace, caller.home)
        return self._scope_of(workspace, caller, origin.root)

    def at_folder(self, scope: Scope, folder: str) -> Scope:
        """Returns the scope that the same caller would have in another folder, despite any problems of its settings."""
        if folder == scope.workspace.root:
            return scope
        return self._scope_of(workspace_at(folder, scope.caller.home), scope.caller, folder)

    def of_whole_checkout(self, scope: Scope) -> Scope:
        """Returns the scope at the top of the checkout, which is a terminal's even if an editor opened a subfolder."""
        top = find_checkout(scope.workspace.root) if scope.workspace.git else None
        return self.at_folder(scope, top) if top else scope

    def resolve_for_shell(self, caller: Caller, cwd: str) -> Scope:
        """Like `resolve`, but for the whole checkout, whose history is one. A subfolder's own rules still hold."""
        origin = find_workspace(caller)
        workspace = worktree_containing(cwd, origin, caller.home)
        if workspace.git and (top := find_checkout(workspace.root)) and top != workspace.root:
            workspace = replace(workspace_at(top, caller.home), editors_folder=workspace.root)
        scope = self._scope_of(workspace, caller, origin.root)
        if scope.config.problems:
            raise Refusal(scope.config.problems[0])
        return scope

    def _scope_of(self, workspace: Workspace, caller: Caller, origin: str) -> Scope:
        if (recent := RecentWorkspace(workspace.root, caller.search_path)) not in self._recent:
            self._recent = [*self._recent, recent][-_MAX_RECENT:]
            self._on_new_workspace(self._recent)
        with self._rename_lock:
            data = follow_rename(workspace.project, self.paths.projects, self._is_busy)
        config = self.config.load_despite_problems(workspace, caller, origin)
        return Scope(caller, workspace, config, data)

    def with_current_rules(self, scope: Scope) -> Scope:
        """Returns the scope with its config reloaded. The workspace stays, even if the editor has left it."""
        origin = find_workspace(scope.caller).root
        reloaded = replace(scope, config=self.config.for_workspace(scope.workspace, scope.caller, origin))
        return reloaded.allowing(scope.for_conversation, scope.config.policy.approved)

    def covered_by_rules(self, scope: Scope, tool: str, recheck_unwatched: bool = True) -> list[str]:
        """Returns the paths on disk that the deny and ask rules of Read or of Edit close."""
        policy = scope.config.policy
        rules = policy.restricted_paths(tool)
        # A yes lifts only the rule that it was given for, and not a deny inside the same folder.
        lifted = [item for item in rules if policy.approved_under(item.rule)]
        covered = list(self.finder.find([item for item in rules if item not in lifted], recheck_unwatched))
        for item in lifted:
            covered += all_but(self.finder.find([item], recheck_unwatched), policy.approved_under(item.rule))
        return covered

    def read_gate(self, scope: Scope, recheck_unwatched: bool = True) -> ReadGate:
        """Returns the gate for the daemon's own reads. It never opens a credential file, even under a grant.

        The gate asks the rules about each path, so the finder is needed only for the targets of denied links. That
        is why a caller in a hurry may turn `recheck_unwatched` off.
        """
        denied = self.covered_by_rules(scope, "Read", recheck_unwatched)
        try:
            roots = scope.writable_roots()
            home = scope.home_view(scope.readable_paths(roots), roots)
        except Refusal:  # A script has redirected an allowed path. That stops runs, but mustn't stop an undo.
            home = scope.home_view((), scope.workspace.writable_folders)
        aliases = [path for path in SYSTEM.path_aliases if not is_within(scope.workspace.root, path)]
        closed = outermost([*scope.credential_paths(), *home.secrets, *denied, *self.paths.private_folders, *aliases])
        return ReadGate(scope.config.policy, closed, home, (*scope.own_writable, scope.private_home, scope.old_overlay))
