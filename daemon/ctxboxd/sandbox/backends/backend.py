"""The base class of the sandbox backends, with the defaults that suit most of them."""

from collections.abc import Iterable, Sequence

from ctxboxd.network.job_sockets import JobSocketsSettings
from ctxboxd.network.network_access import proxy_port
from ctxboxd.network.unix_sockets import UnixRules
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.handler import HandlerSettings, Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.supervisor.seccomp import UnixSocketKinds, intercepting

NO_HOST_FILTER = "can't open single hosts. To get that, install bubblewrap and check with `ctxbox doctor`"
USE_BUBBLEWRAP = "The bubblewrap backend can: install bubblewrap, and check with `ctxbox doctor`."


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
    # Whether a job's TCP can be kept to its own servers on the machine's loopback, if a supervisor can intercept it.
    can_supervise_tcp = False
    # The trial run sets these too: whether that works here, whether the supervisor must make a job's sockets because
    # it can't copy them, and why a job can't have servers or single hosts, where the backend could give it those.
    supervises_tcp = False
    makes_sockets = False
    network_obstacle = ""
    # Why syscalls can't be intercepted here, if they can't.
    interception_obstacle = ""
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
        forwarded = None
        if self.supervises_tcp and plan.network != "allow":
            forwarded = (*plan.local_ports, proxy_port(plan.local_ports))
        # Landlock takes a socket that the supervisor has made for one of the host's.
        checks_unix = self.makes_connections or (self.makes_sockets and forwarded is not None)
        if checks_unix or forwarded is not None:
            unix = UnixRules(None if self.has_namespaces else plan.writable, plan.sockets) if checks_unix else None
            handlers = [*handlers, JobSocketsSettings(unix, forwarded, self.makes_sockets)]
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
    def no_host_filter(self) -> str:
        """Says that this backend can't open single hosts here, and why."""
        if not self.network_obstacle:
            return f"{self.name} {NO_HOST_FILTER}"
        return f"{self.name} can't open single hosts here, as {self.network_obstacle}. {USE_BUBBLEWRAP}".rstrip(".")

    @property
    def no_own_sockets(self) -> str:
        """Says why a job can't make Unix sockets here. It is true only without `allows_unix_sockets`."""
        cause = (
            self.interception_obstacle or "that needs Linux 5.14 with unix_diag, and a supervisor that may copy them"
        )
        return f"A job can't make Unix sockets of its own (socketpair works), as {cause}."

    @property
    def allows_unix_sockets(self) -> bool:
        return self.tells_sockets_apart or self.makes_connections

    def unix_socket_kinds(self, interception: Interception) -> UnixSocketKinds:
        """Returns the kinds that a job may make. Streams are safe only while the supervisor makes each connection."""
        if (sockets := interception.settings_of(JobSocketsSettings)) and sockets.unix:
            return "streams"
        return "all" if self.tells_sockets_apart else "none"
