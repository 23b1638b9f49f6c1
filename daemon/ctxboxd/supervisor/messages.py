"""The messages between the daemon and a job's supervisor. Each is a named tuple.

On the control socket, the daemon sends a LaunchSpec, perhaps Freeze, and then Begin. The supervisor's handlers may then
ask questions, each of which gets an Answer. The supervisor's last message is an ExitReport.

On the request socket, the daemon may send a Request at any time. Each gets one reply. A sandbox that a shell's commands
share gets no Begin, but an OpenRun and a CloseRun for each.
"""

import io
import os
import pickle
import socket
import sys
from typing import Any, NamedTuple, Protocol, TypeVar

from ctxboxd.supervisor.handler import Interception
from ctxboxd.support.kernel import Ruleset

# The descriptors that a job's first program may find open, beside the standard three.
GATE_FD = 3  # A standby, a session or a spawner waits here for its script.
PROXY_FD = 4  # The sandbox sends the daemon its listening sockets here, or else its supervisor sends connections.
RULESET_FD = 5
SECCOMP_FD = 6
ARGUMENTS_FD = 7
HOLD_FD = 8  # The script starts when this one closes.
# The highest of those. STATUS_FD stands apart.
HIGHEST_FD = 8
# bubblewrap writes the script's exit code here and closes it, just before it exits itself. The number is one of
# TRACKED_FDS, so the supervisor sees that close.
STATUS_FD = 960

# The keys under `limits` that a job can exceed, and the exit code of a job that was killed.
MEMORY_LIMIT, PROCESS_LIMIT = "jobMemoryBytes", "jobProcesses"
KILLED = 137

_LENGTH_BYTES = 4
Report = TypeVar("Report")


class LaunchSpec(NamedTuple):
    """All that a supervisor needs to start a job."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    stdin: str
    scratch: str
    interception: Interception = Interception()
    # In-memory files that the first program finds open, by descriptor number.
    memory_files: dict[int, bytes] | None = None
    # The same for regular files, each as a path without symlinks and the flags with which to open it.
    files: dict[int, tuple[str, int]] | None = None
    ruleset: Ruleset | None = None
    # With a seccomp filter, the supervisor's child confines itself and waits for HOLD_FD, and the supervisor keeps
    # PROXY_FD. Without one, bubblewrap gets the ruleset and those two.
    seccomp: bytes | None = None
    max_memory: int = 0
    max_processes: int = 0
    # The folder in which the job gets a cgroup of its own, or "" where none is delegated.
    cgroups: str = ""
    # The number of processes that belong to the sandbox and not to the script.
    helpers: int = 0


class Freeze(NamedTuple):
    """Stops every process of an idle standby until Begin."""


class Begin(NamedTuple):
    """Says that a script has begun. A session gets one for each call."""

    # Where the run's changes are kept, and how many bytes of backups may go there.
    changes_folder: str = ""
    max_backup_bytes: int = 0


class Answer(NamedTuple):
    """The reply to a question or a request."""

    value: Any = None


class Pause(NamedTuple):
    """Stops every process of a session after a call. The answer is that call's ExitReport."""


class Interrupt(NamedTuple):
    """Sends SIGINT to a session's interpreter, and to the processes that its current call started."""

    # True for an interpreter that may be running the script in a fork of itself.
    include_forks: bool


class Signal(NamedTuple):
    """Sends a signal to the script's processes or, with a `key`, to those of that run. The answer counts them."""

    number: int
    key: int | None = None
    is_for_first_only: bool = False


class OpenRun(NamedTuple):
    """Begins the run of a command that is about to start, or the next run of what that command left running."""

    key: int
    begin: Begin


class CloseRun(NamedTuple):
    """Ends a run. The answer is its ExitReport. If processes are left, their writes wait for the key's next OpenRun."""

    key: int


class NamespaceRequest(Protocol):
    """A request for something that must be done inside the sandbox's namespaces."""

    def answer(self, channel: socket.socket, pid: int) -> None:
        """Sends one Answer. `pid` is a process in those namespaces."""


# Any other named tuple is for a handler.
Request = Pause | Interrupt | Signal | OpenRun | CloseRun | NamespaceRequest | tuple[object, ...]


class ExitReport(NamedTuple):
    """How a script ended. It is sent once all of its processes are gone, or when its session has paused."""

    exit_code: int
    # MEMORY_LIMIT, PROCESS_LIMIT or "".
    exceeded: str = ""
    # How many processes the script left running, if that is known.
    processes_left: int | None = None
    # The resident bytes of a paused session.
    memory: int = 0
    handler_reports: tuple[object, ...] = ()
    # If a shell's sandbox ends under its commands, this has the `handler_reports` of each by its key.
    of_runs: dict[int, tuple[object, ...]] = {}

    def of_handler(self, kind: type[Report]) -> Report:
        """Returns a handler's report, or an empty one if that handler was off."""
        return next((report for report in self.handler_reports if isinstance(report, kind)), kind())


class _MessageReader(pickle.Unpickler):
    """Builds named tuples of modules that are already loaded, and nothing else, so a message can't run code."""

    def find_class(self, module: str, name: str) -> type:
        found = getattr(sys.modules.get(module), name, None)
        if not (module.startswith("ctxboxd.") and isinstance(found, type) and issubclass(found, tuple)):
            raise pickle.UnpicklingError(f"{module}.{name} is not a message type of this process")
        return found


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def _missing_bytes(data: bytearray) -> int:
    """Returns the bytes still needed for the length prefix, and then for the body. It is negative if more has come."""
    body = int.from_bytes(data[:_LENGTH_BYTES]) if len(data) >= _LENGTH_BYTES else 0
    return _LENGTH_BYTES + body - len(data)


def take_message(data: bytearray) -> Any:
    """Removes the first message from `data` and returns it. Returns None until all of it has arrived."""
    if (missing := _missing_bytes(data)) > 0:
        return None
    body = data[_LENGTH_BYTES : len(data) + missing]
    del data[: len(data) + missing]
    return _MessageReader(io.BytesIO(body)).load()


def read_message(descriptor: int) -> Any:
    """Reads one message and not a byte more. Returns None if the sender has gone."""
    data = bytearray()
    try:
        while (missing := _missing_bytes(data)) and (more := os.read(descriptor, missing)):
            data += more
    except ConnectionError:
        return None
    return take_message(data)
