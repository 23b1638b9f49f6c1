"""What a subject must write to take part in a job's syscalls: a Handler, and the settings that turn it on.

The daemon chooses the settings (jobs/handlers.py) and sends them in an Interception. The supervisor starts a handler
from each, and its dispatcher asks them in order.
"""

import math
import socket
from collections.abc import Callable, Sequence
from enum import Enum, Flag, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from ctxboxd.supervisor.metadata import MetadataChange
from ctxboxd.supervisor.syscall import Rename, Syscall
from ctxboxd.support.safe_path import FileState

# A syscall's return value, with an error as minus its errno. None leaves the call to the next handler, and at last to
# the kernel.
Result = int | None


class Stops(Flag):
    """The groups of syscalls at which a handler needs the job to stop."""

    NOTHING = 0
    # Each call that may change a file, with execve, chroot, and the close and stat of a tracked descriptor.
    WRITES = auto()
    # Each open whose only flag is O_RDONLY, which is how git opens its index.
    PLAIN_READS = auto()
    ALL_OPENS = auto()
    # Each call that opens or asks about a path, unless that is relative to a folder's descriptor.
    LOOKUPS = auto()
    # This stops nothing. It fails the request for a pseudo-terminal's other end, so that programs open that by name.
    TERMINAL_PEERS = auto()
    # Each call that changes a file's mode, owner, times, extended attributes or inode flags.
    METADATA = auto()
    CONNECT = auto()
    DATAGRAM_PAIRS = auto()
    # Each bind and listen.
    SERVING = auto()
    # Each call that makes a UDP socket, or any IP or Unix socket.
    UDP_SOCKETS = auto()
    ALL_SOCKETS = auto()


class Access(Enum):
    """What a syscall does at a path."""

    CHANGE = auto()  # It fails if nothing is there.
    CREATE_OR_CHANGE = auto()
    CREATE = auto()  # It fails if something is there.
    CREATE_FOLDER = auto()
    LINK_FROM = auto()
    RENAME_TO = auto()

    @property
    def needs_free_name(self) -> bool:
        return self in (Access.CREATE, Access.CREATE_FOLDER)


class Handler:
    """One subject's part in answering a job's syscalls. It overrides only the methods that concern it.

    Paths are real and absolute, as the job sees them. A method may raise OSError to fail the call with that errno.
    Another thread of the job can change a path after it was read, so passing a call on is never a security boundary.
    """

    # Whether it reports on a run. Runs that overlap in one sandbox then have one each, and otherwise they share it.
    is_for_one_run = False

    # The life of a run

    def job_started(self, pid: int) -> None:
        """Called when bubblewrap has built the sandbox, and is about to start the job's program."""

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        """Called when a script begins. No write to the workspace is let through before this."""

    def finish(self, paused: list[int] | None) -> object:
        """Called when the script has ended. `paused` is a session's stopped processes. Returns a report, or None."""
        return None

    def workspace_moved(self, root: str) -> None:
        """Called before `finish` if the workspace was renamed. The job's writes to it have been refused since."""

    @property
    def event_queue(self) -> int | None:
        """A descriptor for which `between_syscalls` is to be called soon after it has become readable."""
        return None

    def between_syscalls(self, now: float) -> float:
        """Does any work that no syscall waits for. Returns the monotonic time by which to be called again."""
        return math.inf

    def before_syscall(self) -> None:
        """Called each time that the job has stopped, before the call is looked at."""

    def answer_request(self, request: object, channel: socket.socket) -> bool:
        """Sends one Answer and returns True, if the daemon's request is for this handler."""
        return False

    # The job's syscalls

    def check_write(self, call: Syscall, path: str, access: Access) -> None:
        """Called for each path that a call would write, before any handler is asked to answer the call."""

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> Result:
        """`exists` is None if that isn't known without another look."""
        return None

    def may_answer_read(self, spelling: str) -> bool:
        """A quick test of a path as the job spelled it, which spares most reads from being resolved."""
        return False

    def open_to_read(self, call: Syscall, path: str, flags: int) -> Result:
        return None

    def look_up(self, call: Syscall, spelling: str) -> Result:
        """Called for one of LOOKUP_CALLS, with its path as the job spelled it."""
        return None

    def truncate(self, call: Syscall, path: str, size: int) -> Result:
        return None

    def chmod(self, call: Syscall, path: str, mode: int) -> Result:
        return None

    def set_attribute(self, call: Syscall, path: str) -> Result:
        """Called when an extended attribute or an access control list is set or removed."""
        return None

    def change_metadata(self, call: Syscall, change: MetadataChange, path: str, held: int | None) -> Result:
        """Called after `chmod` and `set_attribute`. `held` is the file itself, if the job named it by a descriptor."""
        return None

    def bind(self, call: Syscall, path: str) -> None:
        """Called without `check_write`, when a Unix socket is given a name."""

    def remove(self, call: Syscall, path: str, is_folder: bool) -> Result:
        return None

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> Result:
        return None

    def mknod(self, call: Syscall, path: str) -> Result:
        return None

    def symlink(self, call: Syscall, target: str, path: str) -> Result:
        return None

    def link(self, call: Syscall, old: str, new: str) -> Result:
        return None

    def rename(self, call: Syscall, rename: Rename) -> Result:
        return None

    def close(self, call: Syscall, descriptor: int) -> None:
        """Called for a descriptor in TRACKED_FDS, as `fstat` is."""

    def fstat(self, call: Syscall, descriptor: int, out: int) -> Result:
        return None

    def execve(self, call: Syscall) -> None:
        """Called when a process of the job starts a program."""

    def new_socket(self, call: Syscall, family: int, flags: int, protocol: int) -> Result:
        return None

    def bind_socket(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> Result:
        """Called for any kind of socket, before `bind`."""
        return None

    def listen(self, call: Syscall, descriptor: int, backlog: int) -> Result:
        return None

    def connect(self, call: Syscall, descriptor: int, sockaddr: int, length: int) -> bool:
        """Returns True if this handler answers the call itself, which it may do later."""
        return False

    def datagram_pair(self, call: Syscall, family: int, flags: int, out: int) -> Result:
        return None

    # A handler that makes a change in the job's place tells the others with these.

    def will_write(self, path: str) -> None:
        """The path is about to be created, or changed in place."""

    def will_replace(self, path: str, replacement: FileState | None) -> None:
        """Another file is about to take the path's name or, with None, the path is about to be removed."""

    def will_rename(self, rename: Rename, may_copy: bool) -> None:
        """The rename is about to be made. With `may_copy`, the target may be written in place instead."""

    def made_folder(self, path: str) -> None:
        """The folder has just been made, and is empty."""


def chained(handlers: Sequence[Handler]) -> Handler:
    """Returns a handler whose methods ask these in order, until one has a result or says yes.

    A job waits for each call, so only the handlers that override a method are asked.
    """
    overrides: dict[str, list[Callable[..., object]]] = {}
    for handler in handlers:
        for name, usual in vars(Handler).items():
            if name[0] != "_" and callable(usual) and getattr(type(handler), name) is not usual:
                overrides.setdefault(name, []).append(getattr(handler, name))
    chain = Handler()
    for name, methods in overrides.items():
        setattr(chain, name, methods[0] if len(methods) == 1 else _in_turn(methods))
    return chain


def _in_turn(methods: list[Callable[..., object]]) -> Callable[..., object]:
    def ask(*arguments: object) -> object:
        result = None
        for method in methods:
            if (result := method(*arguments)) is not None and result is not False:
                break
        return result

    return ask


class JobContext(NamedTuple):
    """What a handler is given when it starts."""

    scratch: str
    # The paths that have a Landlock rule.
    landlock_paths: list[str]
    # Sends the daemon a question and waits for the answer. Returns None if the daemon has gone.
    ask: Callable[[object], Any]
    # All the handlers of the run that it starts for, once they have started.
    handlers: list[Handler]
    # Those of the run whose syscall is being answered. A handler that runs share must use these.
    at_work: list[Handler]
    # The socket that is PROXY_FD, if the supervisor has kept it.
    gateway: int | None = None


class HandlerSettings(Protocol):
    """A named tuple that turns one handler on."""

    @property
    def stops(self) -> Stops: ...

    def start(self, job: JobContext) -> Handler: ...


Settings = TypeVar("Settings", bound=HandlerSettings)


class Interception(NamedTuple):
    """Which handlers are on for one job. The default has none, and the job then never stops."""

    handlers: tuple[HandlerSettings, ...] = ()
    # The seccomp filter that stops the job at the calls which those handlers need.
    filter: bytes = b""
    # If writes are intercepted: the workspace, and then the other paths whose writes must wait for Begin.
    workspace: tuple[str, ...] = ()
    # Whether the first program only builds the sandbox, as bubblewrap does.
    has_builder: bool = False

    @property
    def covers_writes(self) -> bool:
        return bool(self.workspace)

    def has(self, kind: type[HandlerSettings]) -> bool:
        return any(isinstance(settings, kind) for settings in self.handlers)

    def settings_of(self, kind: type[Settings]) -> Settings | None:
        return next((settings for settings in self.handlers if isinstance(settings, kind)), None)
