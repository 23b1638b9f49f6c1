"""Finds the editor behind a hook or an MCP server. Call these from a thread."""

from contextlib import suppress

_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "env")


def editor_pid(parent: int) -> int:
    """Returns the pid of the editor behind a hook's or an MCP server's parent, which may be a shell."""
    import psutil  # Most daemons never need it.

    with suppress(psutil.Error, ValueError, OverflowError):
        for _ in range(4):
            if (process := psutil.Process(parent)).name() not in _SHELLS:
                break
            parent = process.ppid()
    return parent


def editor_command(parent: int) -> tuple[list[str], bool]:
    """Returns the command line of the editor behind `parent`, or [], and whether it has a terminal."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(editor_pid(parent))
        return process.cmdline(), process.terminal() is not None
    return [], False
