"""Hints about hosts, ports and sockets that a job couldn't reach. Each names the narrowest way to open one."""

import re
import shlex
from collections.abc import Iterator
from itertools import islice

from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.network.connect_log import ELSEWHERE
from ctxboxd.network.namespace import listening_ports
from ctxboxd.network.unix_sockets import NO_OWN_SOCKETS
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK, USE_BUBBLEWRAP

_NETWORK_ERROR = re.compile(
    r"(?i)could ?n[o']t (?:resolve|connect)|failed to connect|name resolution|name or service not known|ENOTFOUND"
    r"|EAI_AGAIN|network is unreachable|ENETUNREACH|connect(?:ion)? ?(?:refused|error)|ECONNREFUSED"
    r"|fetch failed|usable wildcard IP|dial (?:tcp|udp)"
    r"|ENOTCACHED|GOPROXY=off|offline mode|--offline|getaddrinfo|error connecting|unable to connect|urlopen error"
    r"|failed to establish a new connection|dns error|All attempts to connect|ERR_PNPM_NO_OFFLINE"
    r"|network (?:connectivity is |was )?disabled"
)
# Some resolvers send their query without connecting, and so aren't in the connect log.
_DNS_ERROR = re.compile(r"(?i)name resolution|dns error|could ?n[o']t resolve|EAI_AGAIN|is unreachable")
_REFUSED = re.compile(r"(?i)refused|could ?n[o']t connect|failed to connect|unable to connect|fetch failed")
_PORT_IN_USE = re.compile(r"(?i)already in use|EADDRINUSE")
_SOCKET_CALL = re.compile(r"(?i)\b(?:socket|connect|listen|bind)\b")
_UNIX_SOCKET = re.compile(r"AF_UNIX|\.sock|\.pipe|forkserver|unix:")
_HOST = re.compile(
    r"(?:https?://(?:[^/\s]*@)?|resolve host:? |ENOTFOUND |EAI_AGAIN |lookup )([\w-]+(?:\.[\w-]+)+(?::\d+)?)"
)
_LOCAL_PORT = re.compile(r"""(?<![\w.])(?:localhost|127\.0\.0\.1|\[::1\])(?::| port |['"], *(?:port=)?)(\d{2,5})\b""")
_INTERPRETER = r"(?:(?:python|node|ruby|php)[\d.]* (?:-\S+ )*)?"
_MAX_REFUSED_HOSTS = 3


# Other machines


def refused_hosts(run: EndedRun) -> Iterator[Note]:
    """Lists what the job's proxy refused."""

    def is_update_check(host: str) -> bool:
        """After an install that worked, a refusal that the job doesn't mention was only a check for updates."""
        return bool(host and run.succeeded and run.used_package_grant) and host.partition(":")[0] not in run.output

    refused = ((reason, host) for reason, host in run.traffic.refused.items() if not is_update_check(host))
    for reason, host in islice(refused, _MAX_REFUSED_HOSTS):
        if host:
            yield Note("sandbox", f"{host} is not allowed; {_remedy(run, host, run.needed_package_grant)}")
        else:
            yield Note("sandbox", reason)


def package_grant_missing(run: EndedRun) -> Iterator[Note]:
    """Explains a failed download by a package manager whose registry isn't open."""
    if run.needed_package_grant and run.needed_package_grant not in run.setup.registries:
        yield from closed_port(run)
        yield from network_off(run)


def network_off(run: EndedRun) -> Iterator[Note]:
    network = run.setup.plan.network
    has_network_error = _was_socket_denied(run) or _NETWORK_ERROR.search(run.output)
    grant = run.needed_package_grant
    if not grant and has_network_error:
        grant = _grant_for_command(run.connect_attempts.get(ELSEWHERE, ""))

    if grant and network != "allow" and grant not in run.setup.registries:
        # Under another ecosystem's grant there is a proxy, but this package manager has been told to stay offline.
        if network != "proxy" or not run.scope.settings.sandbox.allow_hosts:
            yield Note("sandbox", f"the network is off; {_remedy(run, None, grant)}")
    elif network == "deny" and has_network_error:
        host = _HOST.search(run.output) or _HOST.search(run.code)
        if not _stayed_on_loopback(run, host):
            yield Note("sandbox", f"the network is off; {_remedy(run, host[1] if host else None, grant)}")


def _stayed_on_loopback(run: EndedRun, host: re.Match[str] | None) -> bool:
    if run.has_connect_log:
        return ELSEWHERE not in run.connect_attempts and not _DNS_ERROR.search(run.output)
    # On a loopback of its own, a refused connection means that the job's own server isn't up.
    is_local = not host or _LOCAL_PORT.search(host[0])
    return bool(run.setup.backend.has_namespaces and is_local and "refused" in run.output.lower())


def _grant_for_command(command: str) -> str | None:
    grants = (grant for grant in PRESETS.values() if grant.downloaders)
    named = (grant.name for grant in grants if re.match(rf"{_INTERPRETER}(?:{grant.downloaders})\b", command))
    return next(named, None)


def _remedy(run: EndedRun, host: str | None, grant: str | None) -> str:
    backend = run.setup.backend
    if not backend.filters_hosts:
        return f"{backend.name} can't open single hosts. {USE_BUBBLEWRAP} {OR_OPEN_THE_NETWORK}"
    if grant and grant not in run.scope.config.grants:
        return f"the user can run `ctxbox grant {grant}`"
    if grant and host:
        return f"the user can run `ctxbox grant {grant} --host {shlex.quote(host)}`"
    entry = f'"{host}"' if host else "the host"
    return f"the user can add {entry} to sandbox.allowHosts"


# This machine's ports and sockets


def closed_port(run: EndedRun) -> Iterator[Note]:
    return _closed_ports(run, run.output, run.needed_package_grant)


def ignored_closed_port(run: EndedRun) -> Iterator[Note]:
    """Names a closed port that the script shrugged off, as a user who filters by host expects to hear of it."""
    if run.setup.hosts:
        yield from _closed_ports(run, "", None)


def closed_unix_socket(run: EndedRun) -> Iterator[Note]:
    if _was_socket_denied(run) and _UNIX_SOCKET.search(run.code + run.output):
        text = "this machine's Unix sockets are closed to scripts."
        if not run.setup.backend.allows_unix_sockets:
            text += f" {NO_OWN_SOCKETS}"
        yield Note("sandbox", text)


def _was_socket_denied(run: EndedRun) -> bool:
    return bool(run.denials and _SOCKET_CALL.search(run.output))


def _local_ports_in(text: str) -> list[int]:
    return [int(port) for port in _LOCAL_PORT.findall(text)]


def _closed_ports(run: EndedRun, output: str, grant: str | None) -> Iterator[Note]:
    """Yields a note for each port that the job tried, and on which something outside the sandbox listens."""
    setup = run.setup
    if setup.plan.network == "allow":
        return
    ports = _local_ports_in(run.code + output)
    if run.has_connect_log:
        # Without an error in the output, a port that was tried but isn't named is more likely the job's own server.
        has_error = grant or _NETWORK_ERROR.search(output)
        ports = [port for port in run.connect_attempts if port in ports or (has_error and port != ELSEWHERE)]
    if not ports:
        return
    listening = listening_ports()
    # The last port is the likeliest to have ended the run.
    for port in reversed(ports):
        is_open = port in setup.plan.local_ports or any(host.covers("localhost", port) for host in setup.hosts)
        if port in listening and not is_open:
            needed = _grant_for_command(run.connect_attempts.get(port, "")) or grant
            remedy = _remedy(run, f"localhost:{port}", needed)
            yield Note("sandbox", f"this machine's port {port} is closed to scripts; {remedy}")


# The project's own servers


def unreached_server(run: EndedRun) -> Iterator[Note]:
    """Says why the script couldn't reach a server that another job of the project runs."""
    if run.outcome:
        tried = _tried_ports(run)
        if cause := _trouble_with_shared_port(run, tried) or _unshared_port(run, tried):
            yield Note("sandbox", cause)


def _tried_ports(run: EndedRun) -> list[int]:
    """Returns the loopback ports that a job connected to or, where that isn't logged, that its script names."""
    if run.has_connect_log and run.setup.has_own_loopback:
        return [port for port in reversed(run.connect_attempts) if port != ELSEWHERE]
    return _local_ports_in(run.code) if "localhost" in run.code or "127.0.0.1" in run.code else []


def _trouble_with_shared_port(run: EndedRun, tried: list[int]) -> str | None:
    if (loopback := run.loopback) is None:
        return None
    servers = {port: server.name for port, server in sorted(run.servers.items()) if port not in loopback.own_ports}
    for port, name in servers.items():
        if port in loopback.shadowed and port in tried:
            return f"port {port} here is this sandbox's own, opened before {name} took it; the server wasn't reached"
        if port in loopback.unanswered and not run.succeeded:
            return f"{name} holds port {port}, but doesn't listen on it; read its output"
    if servers and not run.succeeded and _PORT_IN_USE.search(run.output):
        holders = ", ".join(f"{name} holds port {port}" for port, name in servers.items())
        return f"in all of this project's runs, {holders}"
    return None


def _unshared_port(run: EndedRun, tried: list[int]) -> str | None:
    if not tried:
        return None
    unshared = run.find_unshared_ports()
    for port in tried:
        # Unless the job reports a refusal or fails in silence, the port may have been that of its own server.
        has_failed_silently = not run.succeeded and not run.output.strip() and str(port) in run.code
        if port in unshared and (_REFUSED.search(run.output) or has_failed_silently):
            return (
                f"{unshared[port]} listens on port {port}, but only inside its own sandbox; "
                f"start the server with background and ports=[{port}]"
            )
    return None
