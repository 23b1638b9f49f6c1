"""Finds the editor behind a hook or an MCP server. Call these from a thread."""

from contextlib import suppress
from typing import NamedTuple

_GO_BETWEENS = ("sh", "bash", "dash", "zsh", "fish", "env")


class EditorCommand(NamedTuple):
    """How a process was started."""

    words: list[str]
    has_terminal: bool


def editor_of(parent: int) -> int:
    """An editor starts both its hooks and its MCP server, though it may do so through a shell."""
    import psutil  # Most daemons never need it.

    with suppress(psutil.Error, ValueError, OverflowError):
        for _ in range(4):
            if (process := psutil.Process(parent)).name() not in _GO_BETWEENS:
                break
            parent = process.ppid()
    return parent


def editors_invocation(parent: int) -> EditorCommand:
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(editor_of(parent))
        return EditorCommand(process.cmdline(), process.terminal() is not None)
    return EditorCommand([], False)
