"""Who is asking of an index: the rules that hold, and the checkout whose files count."""

from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.config.gate import ReadGate
from ctxboxd.git.layout import worktrees_of
from ctxboxd.index.schema import EVERYWHERE, MAIN
from ctxboxd.index.store import Source
from ctxboxd.project.workspace import Workspace


class Permission(NamedTuple):
    """What one caller's rules allow at this moment."""

    gate: ReadGate
    max_file_bytes: int
    workspace: Workspace
    # The caller's home folder and variables, which say where git's global config is.
    home: str
    git_env: dict[str, str]
    # It changes when git moves the checkout to another commit.
    head: object
    # Reads that caller's rules again, for work that goes on after the call. Call it from a thread.
    renewed: Callable[[], "Permission"]

    @property
    def root(self) -> str:
        return self.workspace.root

    @property
    def checkout(self) -> str:
        """The main checkout isn't known by its path, so that it can be renamed."""
        return MAIN if self.root == self.workspace.project else self.root

    def lists_same_files(self, other: "Permission") -> bool:
        """Whether a scan for one of these callers also serves the other."""
        return (self.gate, self.home, self.git_env) == (other.gate, other.home, other.git_env)

    def checkout_of(self, source: Source) -> str:
        return self.checkout if source.within else EVERYWHERE

    def all_checkouts(self) -> dict[str, str]:
        """By their roots. Call this from a thread."""
        git, project = self.workspace.git, self.workspace.project
        worktrees = worktrees_of(git.common_dir) if git else []
        return {root: root for root in worktrees if not project.startswith(f"{root}/")} | {project: MAIN}
