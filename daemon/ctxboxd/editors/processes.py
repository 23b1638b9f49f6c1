"""Finds the program behind a client of ours. Call these from a thread.

psutil is imported late, since a daemon that serves no editor never needs it.
"""

import re
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from ctxboxd.support.errors import Refusal

if TYPE_CHECKING:
    import psutil

_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "env")
# These run one command for another program, and end with it.
_WRAPPERS = ("env", "timeout", "time", "nice", "xargs", "stdbuf", "setsid", "flock")
_COMMAND_OPTION = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")


class Process(NamedTuple):
    pid: int
    # Pids are used again. This is psutil's hash of the process, since its start time moves when the clock is set.
    identity: int


def _command_line(process: "psutil.Process") -> list[str]:
    """macOS withholds that of another user's process, such as the `login` above a terminal's shell."""
    import psutil

    with suppress(psutil.AccessDenied, SystemError):  # psutil 7.2.2 may raise either.
        return process.cmdline()
    return []


def _name(process: "psutil.Process") -> str:
    with suppress(SystemError):  # psutil reads the command line to complete a long name, which is no shell's.
        return process.name()
    return ""


def editor_pid(parent: int) -> int:
    """Returns the pid of the editor behind a hook's or an MCP server's parent, which may be a shell."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        for _ in range(4):
            if _name(process := psutil.Process(parent)) not in _SHELLS:
                break
            parent = process.ppid()
    return parent


def owner_of_shell(client: int) -> tuple[Process, str]:
    """Returns the program that has started a `ctxbox shell`, and its directory or "".

    It looks past subshells, `sh -c` and the like. A script or a terminal's shell is a program in its own right.
    """
    import psutil

    try:
        if not (parent := (process := psutil.Process(client)).ppid()):
            # Its parent is outside the container, as under `docker exec`, so the command is a conversation by itself.
            return Process(client, hash(process)), ""
        process = psutil.Process(parent)
        while (name := _name(process)) in (*_SHELLS, *_WRAPPERS) and (above := process.parent()):
            words = _command_line(process)
            is_one_line = any(map(_COMMAND_OPTION.fullmatch, takewhile(lambda word: word.startswith("-"), words[1:])))
            if not (name in _WRAPPERS or is_one_line or (words and words == _command_line(above))):
                break
            process = above
        owner = Process(process.pid, hash(process))
    except (psutil.Error, ValueError, OverflowError):
        raise Refusal("The program that started this command has ended, or is out of the daemon's sight.") from None
    with suppress(psutil.Error):
        return owner, process.cwd()
    return owner, ""


def is_running(owner: Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(owner.pid)
        return hash(process) == owner.identity and process.status() != psutil.STATUS_ZOMBIE
    return False


def start_time(pid: int) -> float | None:
    """Returns when a process started, or None if it has ended."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        return psutil.Process(pid).create_time()
    return None


def editor_command(parent: int) -> tuple[list[str], bool]:
    """Returns the command line of the editor behind `parent`, or [], and whether it has a terminal."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(editor_pid(parent))
        return _command_line(process), process.terminal() is not None
    return [], False
