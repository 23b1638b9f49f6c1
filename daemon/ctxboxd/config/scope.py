"""Works out the scope of a call: its caller, its workspace, and the settings and rules in force there."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import Config, ConfigStore
from ctxboxd.grants.credentials import credential_paths
from ctxboxd.policy.path_finder import PathFinder
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.project import (
    Caller,
    EditorWorktrees,
    WorkingDirectory,
    Workspace,
    find_workspace,
    follow_rename,
    parse_directory,
    worktree_containing,
)
from ctxboxd.sandbox.planner import rest_of_home
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, is_within, outermost, real_path

_MAX_RECENT = 64
# Folders in a project's data folder.
TOOL_CACHE, TOOL_STATE = "cache", "tool-state"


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

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def tool_cache(self) -> str:
        return f"{self.data}/{TOOL_CACHE}"

    @property
    def tool_state(self) -> str:
        """The folder of what the project's jobs wrote through the overlay of HOME. No job can reach it directly."""
        return f"{self.data}/{TOOL_STATE}"

    @property
    def plugin_data(self) -> str:
        return f"{self.data}/plugin-data"

    @property
    def own_writable(self) -> list[str]:
        """The parts of ctxbox's data that this project's jobs may write."""
        return [self.tool_cache, self.plugin_data]

    def credential_paths(self) -> list[str]:
        return credential_paths(self.settings.known_grants.values(), self.caller, self.workspace)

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

    def __init__(self, paths: Paths, on_new_workspace: Callable[[list[RecentWorkspace]], None]) -> None:
        """`on_new_workspace` is given the recent workspaces whenever a call adds one to them."""
        self.paths = paths
        self.config = ConfigStore(paths)
        self.worktrees = EditorWorktrees()
        self.finder = PathFinder()
        self._on_new_workspace = on_new_workspace
        self._rename_lock = threading.Lock()
        # Newest last.
        self._recent: list[RecentWorkspace] = []

    def data_folder(self, caller: Caller) -> str:
        """Returns the caller's `Scope.data`. It works even when the project's settings are broken."""
        return f"{self.paths.projects}/{find_workspace(caller).key}"

    def resolve(self, caller: Caller, cwd: str | None = None) -> Scope:
        """Returns a call's scope, or raises Refusal if its settings are broken."""
        scope = self.resolve_despite_problems(caller, cwd)
        if scope.config.problems:
            raise Refusal(scope.config.problems[0])
        return scope

    def resolve_despite_problems(self, caller: Caller, cwd: str | None = None) -> Scope:
        """Returns the scope of a call that runs nothing. `config.problems` says what is wrong with the settings."""
        origin = workspace = find_workspace(caller)
        if reported := self.worktrees.root_for(caller.parent, workspace.project):
            workspace = worktree_containing(reported, workspace, caller.home)
        if cwd and "\0" not in cwd:
            workspace = worktree_containing(os.path.join(workspace.root, cwd), workspace, caller.home)
        if (recent := RecentWorkspace(workspace.root, caller.search_path)) not in self._recent:
            self._recent = [*self._recent, recent][-_MAX_RECENT:]
            self._on_new_workspace(self._recent)
        with self._rename_lock:
            follow_rename(workspace.project, self.paths.projects)
        config = self.config.load_despite_problems(workspace, caller, origin.root)
        return Scope(caller, workspace, config, f"{self.paths.projects}/{workspace.key}")

    def with_current_rules(self, scope: Scope) -> Scope:
        """Returns the scope with its config reloaded. The workspace stays, even if the editor has left it."""
        origin = find_workspace(scope.caller).root
        return replace(scope, config=self.config.for_workspace(scope.workspace, scope.caller, origin))

    def read_gate(self, scope: Scope, recheck_unwatched: bool = True) -> ReadGate:
        """Returns the gate for the daemon's own reads. It never opens a credential file, even under a grant.

        The gate asks the rules about each path, so the finder is needed only for the targets of denied links. That
        is why a caller in a hurry may turn `recheck_unwatched` off.
        """
        policy = scope.config.policy
        denied = self.finder.find(policy.restricted_paths("Read"), recheck_unwatched)
        if scope.settings.sandbox.hide_home:
            denied += rest_of_home(scope.caller.home, [], scope.workspace, {"PATH": scope.caller.search_path})
        return ReadGate(policy, outermost([*scope.credential_paths(), *denied, *self.paths.private_folders]))
