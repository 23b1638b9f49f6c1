"""Where a call takes place: its caller, workspace and settings."""

import os
import threading
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxboxd.config.gate import ReadGate
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import Config, ConfigStore
from ctxboxd.grants.credentials import credential_paths
from ctxboxd.policy.matching import PathFinder
from ctxboxd.project.caller import Caller
from ctxboxd.project.renames import follow_rename
from ctxboxd.project.workspace import Directory, Workspace, find_workspace, parse_directory, worktree_holding
from ctxboxd.project.worktrees import EditorWorktrees
from ctxboxd.sandbox.home import rest_of_home
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, is_within, outermost
from ctxboxd.support.real_paths import real_path

# A workspace's root, and the PATH of a caller there.
Visit = tuple[str, str]
_MOST_PLACES = 64
TOOL_CACHE, TOOL_STATE = "cache", "tool-state"


class Scope(Struct, frozen=True):
    """Who is calling, from which workspace, and under which settings and rules."""

    caller: Caller
    workspace: Workspace
    config: Config
    # This project's folder among ctxbox's data.
    data: str

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def tool_cache(self) -> str:
        return f"{self.data}/{TOOL_CACHE}"

    @property
    def tool_state(self) -> str:
        """What the project's jobs have written through overlays. No job can reach the folder itself."""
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

    def directory(self, cwd: str | None) -> Directory:
        if not cwd or not cwd.startswith("/") or "\0" in cwd:
            return parse_directory(cwd or self.settings.working_directory)
        real, root = real_path(cwd), self.workspace.root
        if not is_within(real, root):
            raise Refusal(
                f"cwd {cwd} is outside the workspace {root} and its git worktrees. Use a path inside."
            )
        return Directory("workspace", os.path.relpath(real, root))

    def start_directory(self, cwd: str | None) -> str | None:
        """Where a script starts, if that is in the workspace."""
        directory = self.directory(cwd)
        in_workspace = directory.place == "workspace"
        return os.path.normpath(f"{self.workspace.root}/{directory.relative}") if in_workspace else None

    def absolute_path(self, path: str, cwd: str | None = None) -> str:
        if "\0" in path or not path:
            raise Refusal("The path is empty or holds a NUL character.")
        base = self.start_directory(cwd) or self.workspace.root
        return os.path.normpath(os.path.join(base, expand_home(path, self.caller.home)))


class Scopes:
    """Works out each call's scope. It reads the disk, so use it from a thread."""

    def __init__(self, paths: Paths, on_new: Callable[[list[Visit]], None]) -> None:
        self.paths = paths
        self.config = ConfigStore(paths)
        self.worktrees = EditorWorktrees()
        self.finder = PathFinder()
        self._on_new = on_new
        self._one_rename = threading.Lock()
        # Newest last.
        self._recent: list[Visit] = []

    def data_folder(self, caller: Caller) -> str:
        """This works even when the project's settings are broken."""
        return f"{self.paths.projects}/{find_workspace(caller).key}"

    def resolve(self, caller: Caller, cwd: str | None = None) -> Scope:
        scope = self.resolve_despite_problems(caller, cwd)
        if scope.config.problems:
            raise Refusal(scope.config.problems[0])
        return scope

    def resolve_despite_problems(self, caller: Caller, cwd: str | None = None) -> Scope:
        """For calls that run nothing. `config.problems` says what is wrong with the settings."""
        origin = workspace = find_workspace(caller)
        if reported := self.worktrees.root_for(caller.parent, workspace.project):
            workspace = worktree_holding(reported, workspace, caller.home)
        if cwd and "\0" not in cwd:
            workspace = worktree_holding(os.path.join(workspace.root, cwd), workspace, caller.home)
        if (place := (workspace.root, caller.search_path)) not in self._recent:
            self._recent = [*self._recent, place][-_MOST_PLACES:]
            self._on_new(self._recent)
        with self._one_rename:
            follow_rename(workspace.project, self.paths.projects)
        config = self.config.despite_problems(workspace, caller, origin.root)
        return Scope(caller, workspace, config, f"{self.paths.projects}/{workspace.key}")

    def with_current_rules(self, scope: Scope) -> Scope:
        """The workspace stays the same, even if its editor has moved on meanwhile."""
        origin = find_workspace(scope.caller).root
        return replace(scope, config=self.config.for_workspace(scope.workspace, scope.caller, origin))

    def read_gate(self, scope: Scope, is_exact: bool = True) -> ReadGate:
        """Even in a project with a grant, the daemon never reads a credential file into a reply or an index.

        The gate asks the rules about each path. It needs the tree only for the targets of denied links, and unless
        `is_exact` it takes those from the last look.
        """
        policy = scope.config.policy
        denied = self.finder.find(policy.restricted_paths("Read"), is_exact)
        if scope.settings.sandbox.hide_home:
            denied += rest_of_home(scope.caller.home, [], scope.workspace, {"PATH": scope.caller.search_path})
        return ReadGate(policy, outermost([*scope.credential_paths(), *denied, *self.paths.private_folders]))
