"""The base class of the sandbox backends, with the defaults that suit most of them."""

from collections.abc import Iterable, Sequence

from ctxboxd.network.unix_sockets import UnixSocketsSettings
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.handler import HandlerSettings, Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.supervisor.seccomp import UnixSocketKinds, intercepting

NO_HOST_FILTER = "can't open single hosts. To get that, install bubblewrap and check with `ctxbox doctor`"


class Backend:
    """Turns a plan into a launch that one mechanism of the OS confines."""

    name: str
    # The value of sys.platform where `sandbox.backend = "auto"` tries it.
    platform = ""
    # False only where the user has turned the sandbox off.
    confines = True
    # Whether a job gets a /tmp and a loopback of its own, and paths are hidden by mounts.
    has_namespaces = False
    # Whether `Plan.network` may be "proxy".
    filters_hosts = False
    # How many processes of each job are the backend's own. They don't count against the job's limit.
    helpers = 0
    # Whether the OS enforces `Plan.read_only`.
    locks_protected_files = False
    # Whether the OS tells a job's own Unix sockets from the host's.
    tells_sockets_apart = True
    # Whether each such machine has a GPU, which is reached by other means than files in /dev.
    has_gpu_without_devices = False
    # The trial run sets these two: whether a supervisor can intercept a job's syscalls here, and whether it can and
    # must make the job's connections, because the OS doesn't tell sockets apart.
    can_intercept = False
    makes_connections = False
    # What an editor's session is told at its start.
    briefing = ""

    @property
    def warning(self) -> str:
        """What every reply must warn of."""
        return ""

    @classmethod
    def find_program(cls, search_path: str, writable: Iterable[str]) -> str | None:
        """Returns the caller's copy of the program that the backend needs, if it needs one."""
        return None

    @classmethod
    def for_this_machine(cls, program: str | None, data: str) -> "Backend":
        """Returns the backend, or raises Refusal with what the machine lacks. `data` is ctxbox's data folder."""
        return cls()

    def diagnose(self, complaint: str) -> str:
        """Returns the likely cause of a failed trial run, and its fix."""
        return ""

    def explain(self, denials: list[str], plan: Plan) -> str | None:
        """Returns a limit of this backend's own that would cause these error lines of a job, and its fix."""
        return None

    def gaps(self) -> list[str]:
        """Returns a sentence for each thing that this backend can't do on this machine."""
        raise NotImplementedError

    def check(self, plan: Plan, interception: Interception) -> None:
        """Raises Refusal for a plan that this backend can't enforce."""

    def interception(
        self, plan: Plan, handlers: Sequence[HandlerSettings] = (), workspace: tuple[str, ...] = ()
    ) -> Interception:
        """Returns the Interception with these handlers, and after them those that the backend itself needs."""
        if self.makes_connections:
            handlers = [*handlers, UnixSocketsSettings(None if self.has_namespaces else plan.writable, plan.sockets)]
        return intercepting(handlers, self.has_namespaces, workspace)

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        """Returns the launch that confines the invocation to the plan. It raises what `check` does."""
        raise NotImplementedError

    def variables(self, plan: Plan) -> dict[str, str]:
        """Returns the variables that every program needs in that sandbox. `render` gives them to the first."""
        return {}

    def listed_entries(self, plan: Plan) -> list[object]:
        """Returns what `render` finds on the disk and names one by one. A standby is discarded when that changes."""
        return []

    def held_by_inode(self, plan: Plan) -> list[str]:
        """Returns the paths at which a running job doesn't see what the user puts in their place."""
        return []

    @property
    def allows_unix_sockets(self) -> bool:
        return self.tells_sockets_apart or self.makes_connections

    def unix_socket_kinds(self, interception: Interception) -> UnixSocketKinds:
        """Returns the kinds that a job may make. Streams are safe only while the supervisor makes each connection."""
        if self.tells_sockets_apart:
            return "all"
        return "streams" if interception.has(UnixSocketsSettings) else "none"
