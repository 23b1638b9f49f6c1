"""What the daemon and a job's supervisor tell each other."""

import marshal
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

# Descriptors that a job's first program finds open, beside the standard three.
GATE_FD = 3  # A standby waits here for its script.
PROXY_FD = 4  # The sandbox's listening sockets go to the daemon through here.
RULESET_FD = 5
SECCOMP_FD = 6
ARGUMENTS_FD = 7
HOLD_FD = 8  # bubblewrap starts the script when this closes.
HIGHEST_FD = 8
# bubblewrap writes the exit code here and closes it, between the script's end and its own. The record stops it there.
STATUS_FD = 960

# After the spec, the daemon may stop an idle standby; then it says that the script has begun, and
# where the record goes. From then on the supervisor may ask questions, each a message that starts with text.
FREEZE, BEGIN = b"f", b"b"
# What the daemon may order on a second socket. Each order gets one reply. After PAUSE, a session can BEGIN again.
PAUSE, INTERRUPT, SOCKETS, LISTENING = "pause", "interrupt", "sockets", "listening"

# The keys under `limits` that a job can go past, and its exit code then.
MEMORY, PROCESSES = "jobMemoryBytes", "jobProcesses"
KILLED = 137

# Landlock: the file rights that are restricted, the scopes, and (path, rights) for what is allowed.
Ruleset = tuple[int, int, list[tuple[str, int]]]


# A change that was held back: its path, the reason, and the content that the job wanted there.
Held = tuple[str, str, bytes | None]


class LaunchSpec(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    stdin: str
    scratch: str
    # Content to offer at fixed descriptors.
    documents: dict[int, bytes] | None = None
    ruleset: Ruleset | None = None
    # With a filter, the supervisor's child confines itself; without, it passes the ruleset on.
    seccomp: bytes | None = None
    max_memory: int = 0
    max_processes: int = 0
    # The folder in which the job gets a cgroup of its own.
    cgroups: str = ""
    # The fields of a `Watch`, if the job's writes are to be recorded.
    watch: tuple[Any, ...] = ()
    # The number of processes that are the sandbox's own.
    helpers: int = 0


# In place of a port: another machine, or a name server.
ELSEWHERE = 0


class ExitReport(NamedTuple):
    """Sent once every process of the script is gone, or when a session is paused after a call."""

    exit_code: int
    # The key under `limits` that the job went past.
    exceeded: str = ""
    held: Sequence[Held] = ()
    # The latest paths outside the workspace that it failed to write, and whether it wrote nothing after them.
    refused: Sequence[str] = ()
    was_last_refused: bool = False
    # The overlays whose own folders it has removed.
    removed: Sequence[str] = ()
    # The loopback ports that it tried, or ELSEWHERE, each with the command that did so. The latest comes last.
    dialled: Sequence[tuple[int, str]] = ()
    # How many processes the script left running, if that is known.
    left: int | None = None
    # Of a paused session: its resident bytes, and the files in the workspace that it holds open for writing.
    memory: int = 0
    open_files: Sequence[str] = ()


def pack(message: tuple[Any, ...]) -> bytes:
    body = marshal.dumps(tuple(message))
    return len(body).to_bytes(4, "big") + body


def unpack(data: bytes | bytearray) -> tuple[Any, ...] | None:
    """The message, once all of it has arrived."""
    if len(data) < 4 or len(data) < 4 + int.from_bytes(data[:4], "big"):
        return None
    return tuple(marshal.loads(data[4:]))


def read_message(descriptor: int) -> tuple[Any, ...] | None:
    """Read one message and not a byte more. None if the sender left first."""
    data, wanted = b"", 4
    while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
        data += more
        wanted = 4 + int.from_bytes(data[:4], "big") if len(data) >= 4 else 4
    return unpack(data)
