"""Which worktree each editor is in, as its hooks last reported."""

from ctxboxd.project.workspace import Workspace
from ctxboxd.support.processes import editor_of

_MOST_REMEMBERED = 200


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
