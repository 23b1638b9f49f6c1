"""What ctxbox asks of a sandbox backend, with the answers that suit most."""

from collections.abc import Iterable

from ctxboxd.sandbox.backends.seccomp import UnixSockets
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import LaunchSpec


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
    # The backend's own processes in each job, which don't count against its limit.
    helpers = 0
    # Whether `Plan.read_only` holds. Where it doesn't, those files are compared after the run.
    guards_workspace = False
    # Whether the OS tells a job's own Unix sockets from the host's. If not, a trial shows whether the supervisor can.
    tells_sockets_apart = True
    makes_connections = False
    # Whether a trial has shown that the supervisor can record a job's writes here.
    records_writes = False
    # What every reply must say, and what an editor's session is told at its start.
    warnings: tuple[str, ...] = ()
    briefing = ""

    @property
    def unix_sockets(self) -> UnixSockets:
        """The kinds that a job may make."""
        return "all" if self.tells_sockets_apart else "streams" if self.makes_connections else "none"

    @classmethod
    def find_program(cls, search_path: str, writable: Iterable[str]) -> str | None:
        """The caller's copy of the program that the backend needs, if it needs one."""
        return None

    @classmethod
    def for_this_machine(cls, program: str | None, data: str) -> "Backend":
        """`data` is ctxbox's data folder. Raises Refusal, saying what the machine lacks."""
        return cls()

    def diagnose(self, complaint: str) -> str:
        """The likely cause of a failed trial run, and its fix."""
        return ""

    def explain(self, denials: list[str], plan: Plan) -> str | None:
        """A limit of this backend's own that would cause these complaints of a job, and its fix."""
        return None

    def gaps(self) -> list[str]:
        """What this backend can't give on this machine."""
        raise NotImplementedError

    def check(self, plan: Plan, is_recorded: bool) -> None:
        """Raises Refusal for a plan that this backend can't enforce."""

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        """It raises what `check` does."""
        raise NotImplementedError

    def listed_entries(self, plan: Plan) -> list[object]:
        """What `render` finds on the disk and names one by one. A standby is discarded when that changes."""
        return []
