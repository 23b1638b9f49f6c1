"""Finds the editor behind a hook or an MCP server. Call these from a thread."""

from contextlib import suppress
from typing import NamedTuple

_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "env")


class EditorCommand(NamedTuple):
    """How a process was started."""

    words: list[str]
    has_terminal: bool


def editor_pid(parent: int) -> int:
    """Returns the pid of the editor that started a hook or an MCP server, given that one's parent.

    The editor may have started it through a shell, so shells are skipped.
    """
    import psutil  # Most daemons never need it.

    with suppress(psutil.Error, ValueError, OverflowError):
        for _ in range(4):
            if (process := psutil.Process(parent)).name() not in _SHELLS:
                break
            parent = process.ppid()
    return parent


def editor_command(parent: int) -> EditorCommand:
    """Returns the command line of the editor behind `parent`, which is empty if it can't be read."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(editor_pid(parent))
        return EditorCommand(process.cmdline(), process.terminal() is not None)
    return EditorCommand([], False)
