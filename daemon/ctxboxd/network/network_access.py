"""Which hosts a job may reach, and which it did. No I/O."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, NamedTuple

from ctxboxd.network.addresses import LOOPBACK_NAMES, AllowedHost, allowed_hosts, kind_of_name, normal_host

# One message carries the listeners of all forwarded ports, two for each.
MAX_LOCAL_PORTS = 100
_USUAL_PROXY_PORT = 43128
_MAX_NOTED = 20
_PROXY_VARIABLES = [f"{name}_proxy" for name in ("http", "https", "all", "no")]
_PROXY_VARIABLES += [name.upper() for name in _PROXY_VARIABLES]


# Is given a host that isn't listed, and its port. Returns the entry that the user allows for it, if any.
AskForHost = Callable[[str, int], Awaitable[str | None]]


def entry_for(host: str, port: int) -> str:
    """Returns the narrowest entry that works for a host. A site often redirects from one web port to the other."""
    name = f"[{host}]" if ":" in host else normal_host(host)
    return name if port in (80, 443) and kind_of_name(host) != "loopback" else f"{name}:{port}"


class NetworkAccess(NamedTuple):
    mode: Literal["deny", "allow", "proxy"]
    hosts: tuple[AllowedHost, ...] = ()
    # The grants of package managers that the project has, such as pip and npm.
    package_grants: tuple[str, ...] = ()
    # Whether some hosts are open for another reason than a package grant.
    has_other_hosts: bool = False

    @property
    def passed_variables(self) -> list[str]:
        """The caller's proxy settings, which only a job with the open network can use."""
        return _PROXY_VARIABLES if self.mode == "allow" else []

    def is_granted(self, package_grant: str) -> bool:
        return self.mode == "allow" or package_grant in self.package_grants

    def is_online(self, package_grant: str) -> bool:
        """Whether that package manager should try its registry. Another one's grant is no reason to."""
        return self.has_other_hosts or self.is_granted(package_grant)

    def covers_any(self, hosts: list[str]) -> bool:
        wanted = allowed_hosts(hosts)
        return any(entry.covers(host, port or 443) for entry in self.hosts for host, port in wanted)


def filtered_access(
    entries: Sequence[str], package_grants: tuple[str, ...], has_other_hosts: bool, can_filter: bool
) -> NetworkAccess:
    """Returns the access of a job without the open network. `entries` come from sandbox.allowHosts and from grants."""
    # Even where its settings name no host, a package manager needs the proxy, which can then say what it wanted.
    if entries or (can_filter and package_grants):
        return NetworkAccess("proxy", allowed_hosts(entries), package_grants, has_other_hosts)
    return NetworkAccess("deny")


def local_ports(hosts: Sequence[AllowedHost]) -> tuple[int, ...]:
    """Returns this machine's allowed ports. Clients skip a proxy for these, so they appear on the job's loopback."""
    ports = {entry.port for entry in hosts if entry.host in LOOPBACK_NAMES and entry.port}
    return tuple(sorted(port for port in ports if 1024 <= port < 65536))[:MAX_LOCAL_PORTS]


def proxy_port(forwarded: Sequence[int]) -> int:
    """Returns the port at which a job finds its proxy. `forwarded` is as `local_ports` returns it."""
    return next(port for port in range(_USUAL_PROXY_PORT, 65536) if port not in forwarded)


class Traffic:
    """What a job's proxy let through and turned away, and whom it can ask."""

    def __init__(self) -> None:
        self.reached: set[tuple[str, int]] = set()
        # Maps the reason for each refusal to the host, if listing that host would be enough, and otherwise to "".
        self.refused: dict[str, str] = {}
        # A host at which one of the job's programs turned down the proxy's certificate.
        self.distrusted_at = ""
        self.has_sent_token = False
        # This is set while the job's call can put a question to the user.
        self.ask_for_host: AskForHost | None = None

    def clear(self) -> None:
        self.reached.clear()
        self.refused.clear()
        self.distrusted_at, self.has_sent_token = "", False

    def note_reached(self, host: str, port: int) -> None:
        if len(self.reached) < _MAX_NOTED:
            self.reached.add((host, port))

    def note_refused(self, reason: str, unlisted_host: str) -> None:
        if len(self.refused) < _MAX_NOTED:
            self.refused[reason] = unlisted_host
