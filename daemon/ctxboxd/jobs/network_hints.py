"""Names the narrowest way to open a host that a job couldn't reach. Call these from a thread."""

import os
import re
import shlex

from ctxboxd.grants.table import PRESETS
from ctxboxd.jobs.prepare import Setup
from ctxboxd.sandbox.backends.landlock import USE_BUBBLEWRAP
from ctxboxd.sandbox.network.gateway import Refusals

_NETWORK_TROUBLE = re.compile(
    r"(?i)could ?n[o']t (?:resolve|connect)|failed to connect|name resolution|name or service not known|ENOTFOUND"
    r"|EAI_AGAIN|network is unreachable|ENETUNREACH|connection refused|ECONNREFUSED|fetch failed|dial (?:tcp|udp)"
    r"|ENOTCACHED|GOPROXY=off|offline mode|--offline|getaddrinfo|error connecting|unable to connect|urlopen error"
    r"|failed to establish a new connection|dns error|All attempts to connect|ERR_PNPM_NO_OFFLINE"
    r"|network (?:connectivity is |was )?disabled"
)
_HOST = re.compile(
    r"(?:https?://(?:[^/\s]*@)?|resolve host:? |ENOTFOUND |EAI_AGAIN |lookup )([\w-]+(?:\.[\w-]+)+(?::\d+)?)"
)
_LOCAL_PORT = re.compile(
    r"""(?<![\w.])(?:localhost|127\.0\.0\.1|\[::1\])(?::| port |['"], *(?:port=)?)(\d{2,5})\b"""
)
_MOST_REFUSALS = 3


def _listening_ports() -> set[int]:
    """Read from the kernel's table, so that nothing is connected to."""
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        if os.path.exists(table):
            with open(table) as rows:
                listening = (row[1] for row in map(str.split, rows) if row[3] == "0A")
                ports |= {int(address.rpartition(":")[2], 16) for address in listening}
    return ports


def _package_grant(output: str) -> str | None:
    """The output tells which package manager failed, whatever command started it."""
    failed = (grant for grant in PRESETS.values() if grant.failed_download)
    return next((grant.name for grant in failed if re.search(grant.failed_download, output)), None)


def _remedy(setup: Setup, host: str | None, output: str) -> str:
    grant, is_filtered = _package_grant(output), setup.backend.filters_hosts
    if grant and not is_filtered:
        return f'{setup.backend.name} can\'t open single hosts. {USE_BUBBLEWRAP} Or set sandbox.network = "allow"'
    if grant and grant not in setup.request.scope.config.grants:
        return f"the user can run `ctxbox grant {grant}`"
    if grant and host:
        return f"the user can run `ctxbox grant {grant} --host {shlex.quote(host)}`"
    if is_filtered:
        entry = f'"{host}"' if host else "the host"
        return f"the user can add {entry} to sandbox.allowHosts"
    return 'the user can set sandbox.network = "allow"'


def refused_hosts(setup: Setup, refusals: Refusals, output: str) -> list[str]:
    """What the job's proxy turned away."""
    return [
        f"{host} is not allowed; {_remedy(setup, host, output)}" if host else reason
        for reason, host in list(refusals.items())[:_MOST_REFUSALS]
    ]


def closed_local_port(setup: Setup, code: str, output: str) -> str | None:
    if setup.plan.network == "allow" or not (named := _LOCAL_PORT.findall(code + output)):
        return None
    # The port that is named last is the likeliest to have ended the run.
    for port in filter(_listening_ports().__contains__, map(int, reversed(named))):
        is_open = port in setup.plan.local_ports or any(
            entry.covers("localhost", port) for entry in setup.hosts
        )
        if not is_open:
            return f"this machine's port {port} is closed to scripts; {_remedy(setup, f'localhost:{port}', output)}"
    return None


def network_is_off(setup: Setup, code: str, output: str, was_socket_denied: bool) -> str | None:
    if setup.plan.network != "deny" or not (was_socket_denied or _NETWORK_TROUBLE.search(output)):
        return None
    host = _HOST.search(output) or _HOST.search(code)
    # On a loopback of its own, a refused connection means that the job's own server isn't up.
    is_local = not host or _LOCAL_PORT.search(host[0])
    if (
        setup.backend.has_namespaces
        and is_local
        and "refused" in output.lower()
        and not _package_grant(output)
    ):
        return None
    return f"the network is off; {_remedy(setup, host[1] if host else None, output)}"
