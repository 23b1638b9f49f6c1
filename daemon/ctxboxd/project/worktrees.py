"""Which worktree each editor is in, as its hooks last reported."""

import os
import subprocess
import sys

from ctxboxd.project.workspace import Workspace

_GO_BETWEENS = ("sh", "bash", "dash", "zsh", "fish", "env")
_MOST_REMEMBERED = 200


def _name_and_parent(pid: int) -> tuple[str, int]:
    try:
        if sys.platform == "linux":
            with open(f"/proc/{pid}/stat", errors="replace") as stat:
                name, _, rest = stat.read().partition("(")[2].rpartition(")")
            return name, int(rest.split()[1])
        listing = subprocess.check_output(["/bin/ps", "-o", "ppid=,comm=", "-p", str(pid)], text=True)
        parent, name = listing.split(None, 1)
        return os.path.basename(name.strip()), int(parent)
    except (OSError, ValueError, IndexError, subprocess.CalledProcessError):
        return "", 0


def editor_of(parent: int) -> int:
    """An editor starts both its hooks and its MCP server, though it may do so through a shell."""
    for _ in range(4):
        name, above = _name_and_parent(parent)
        if name not in _GO_BETWEENS:
            break
        parent = above
    return parent


class EditorWorktrees:
    """Lets an editor's MCP calls follow it into a worktree. It looks up processes, so use it from a thread."""

    def __init__(self) -> None:
        self._roots: dict[tuple[str, int], str] = {}

    def _knows(self, project: str) -> bool:
        return any(known == project for known, _ in self._roots)

    def report(self, parent: int, workspace: Workspace) -> None:
        if workspace.root != workspace.project or self._knows(workspace.project):
            reported = self._roots | {(workspace.project, editor_of(parent)): workspace.root}
            self._roots = dict(list(reported.items())[-_MOST_REMEMBERED:])

    def root_for(self, parent: int, project: str) -> str | None:
        return self._roots.get((project, editor_of(parent))) if parent and self._knows(project) else None
