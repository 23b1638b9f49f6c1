"""Names the narrowest way to open a host that a job couldn't reach. Call these from a thread."""

import re
import shlex

from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.prepare import Setup
from ctxboxd.network.connect_log import ELSEWHERE, ConnectAttempts
from ctxboxd.network.namespace import listening_ports
from ctxboxd.network.network_access import Traffic
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK, USE_BUBBLEWRAP
from ctxboxd.supervisor.messages import ExitReport

_NETWORK_TROUBLE = re.compile(
    r"(?i)could ?n[o']t (?:resolve|connect)|failed to connect|name resolution|name or service not known|ENOTFOUND"
    r"|EAI_AGAIN|network is unreachable|ENETUNREACH|connect(?:ion)? ?(?:refused|error)|ECONNREFUSED"
    r"|fetch failed|usable wildcard IP|dial (?:tcp|udp)"
    r"|ENOTCACHED|GOPROXY=off|offline mode|--offline|getaddrinfo|error connecting|unable to connect|urlopen error"
    r"|failed to establish a new connection|dns error|All attempts to connect|ERR_PNPM_NO_OFFLINE"
    r"|network (?:connectivity is |was )?disabled"
)
# Some resolvers send their question without connecting, and so leave no record.
_UNRESOLVED = re.compile(r"(?i)name resolution|dns error|could ?n[o']t resolve|EAI_AGAIN|is unreachable")
_HOST = re.compile(
    r"(?:https?://(?:[^/\s]*@)?|resolve host:? |ENOTFOUND |EAI_AGAIN |lookup )([\w-]+(?:\.[\w-]+)+(?::\d+)?)"
)
_LOCAL_PORT = re.compile(
    r"""(?<![\w.])(?:localhost|127\.0\.0\.1|\[::1\])(?::| port |['"], *(?:port=)?)(\d{2,5})\b"""
)
_INTERPRETER = r"(?:(?:python|node|ruby|php)[\d.]* (?:-\S+ )*)?"
_MOST_REFUSALS = 3


def _grant_in_use(setup: Setup, traffic: Traffic) -> str | None:
    """The package grant whose registry the job has asked."""
    return next(
        (
            name
            for name, hosts in setup.registries.items()
            if any(entry.covers(*place) for entry in hosts for place in traffic.reached)
        ),
        None,
    )


def package_grant(setup: Setup, output: str, traffic: Traffic) -> str | None:
    """Output and traffic tell which package manager failed, whatever command started it."""
    if "--no-index" in setup.request.code and not traffic.reached:
        return None
    failed = (grant for grant in PRESETS.values() if grant.failed_download)
    named = next((grant.name for grant in failed if re.search(grant.failed_download, output)), None)
    return named or _grant_in_use(setup, traffic)


def _grant_for(command: str) -> str | None:
    known = (grant for grant in PRESETS.values() if grant.downloaders)
    return next(
        (each.name for each in known if re.match(rf"{_INTERPRETER}(?:{each.downloaders})\b", command)), None
    )


def _remedy(setup: Setup, host: str | None, grant: str | None) -> str:
    if not setup.backend.filters_hosts:
        return f"{setup.backend.name} can't open single hosts. {USE_BUBBLEWRAP} {OR_OPEN_THE_NETWORK}"
    if grant and grant not in setup.request.scope.config.grants:
        return f"the user can run `ctxbox grant {grant}`"
    if grant and host:
        return f"the user can run `ctxbox grant {grant} --host {shlex.quote(host)}`"
    entry = f'"{host}"' if host else "the host"
    return f"the user can add {entry} to sandbox.allowHosts"


def refused_hosts(setup: Setup, traffic: Traffic, output: str, succeeded: bool) -> list[str]:
    """What the job's proxy turned away. After an install that worked, a silent refusal was a check for updates."""
    grant, is_installed = package_grant(setup, output, traffic), succeeded and _grant_in_use(setup, traffic)
    return [
        f"{host} is not allowed; {_remedy(setup, host, grant)}" if host else reason
        for reason, host in traffic.refused.items()
        if not (is_installed and host and host.partition(":")[0] not in output)
    ][:_MOST_REFUSALS]


def _is_recorded(setup: Setup) -> bool:
    """Whether the job's ending lists all that it tried to connect to."""
    return setup.backend.has_namespaces and setup.interception.covers_writes


def tried_ports(setup: Setup, code: str, ending: ExitReport | None) -> list[int]:
    """The loopback ports that a job connected to or, where that isn't recorded, that its script names."""
    if _is_recorded(setup) and setup.has_own_loopback:
        return (
            [port for port in reversed(ending.of_handler(ConnectAttempts).commands) if port != ELSEWHERE]
            if ending
            else []
        )
    return [*map(int, _LOCAL_PORT.findall(code))] if "localhost" in code or "127.0.0.1" in code else []


def closed_local_port(
    setup: Setup, code: str, output: str, ending: ExitReport, grant: str | None = None
) -> str | None:
    if setup.plan.network == "allow":
        return None
    ports, commands = (
        [*map(int, _LOCAL_PORT.findall(code + output))],
        ending.of_handler(ConnectAttempts).commands,
    )
    if _is_recorded(setup):
        # Without a word of it in the output, a port that was tried is more likely the job's own server.
        is_troubled = grant or _NETWORK_TROUBLE.search(output)
        ports = [port for port in commands if port in ports or (is_troubled and port != ELSEWHERE)]
    # The last port is the likeliest to have ended the run.
    for port in filter(listening_ports().__contains__, reversed(ports)) if ports else ():
        is_open = port in setup.plan.local_ports or any(
            entry.covers("localhost", port) for entry in setup.hosts
        )
        if not is_open:
            remedy = _remedy(setup, f"localhost:{port}", _grant_for(commands.get(port, "")) or grant)
            return f"this machine's port {port} is closed to scripts; {remedy}"
    return None


def network_is_off(
    setup: Setup, code: str, output: str, ending: ExitReport, grant: str | None, was_socket_denied: bool
) -> str | None:
    is_troubled, commands = (
        was_socket_denied or _NETWORK_TROUBLE.search(output),
        ending.of_handler(ConnectAttempts).commands,
    )
    grant = grant or (_grant_for(commands.get(ELSEWHERE, "")) if is_troubled else None)
    # Under another ecosystem's grant there is a proxy, but this package manager has been told to stay offline.
    if grant and setup.plan.network != "allow" and grant not in setup.registries:
        is_online = setup.plan.network == "proxy" and setup.request.scope.settings.sandbox.allow_hosts
        return None if is_online else f"the network is off; {_remedy(setup, None, grant)}"
    if setup.plan.network != "deny" or not is_troubled:
        return None
    host = _HOST.search(output) or _HOST.search(code)
    if _is_recorded(setup):
        stayed_in = ELSEWHERE not in commands and not _UNRESOLVED.search(output)
    else:
        # On a loopback of its own, a refused connection means that the job's own server isn't up.
        is_local = not host or _LOCAL_PORT.search(host[0])
        stayed_in = bool(setup.backend.has_namespaces and is_local and "refused" in output.lower())
    if stayed_in:
        return None
    return f"the network is off; {_remedy(setup, host[1] if host else None, grant)}"
