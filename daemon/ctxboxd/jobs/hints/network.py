"""Hints about hosts and ports that a job couldn't reach. Each names the narrowest way to open one."""

import re
from collections.abc import Iterator
from itertools import islice

from ctxboxd.config.allowances import rule_against_host
from ctxboxd.grants.allowance import Allowance
from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.git import grant_for_unreached
from ctxboxd.jobs.hints.remedies import blocked, blocked_with_way_outside
from ctxboxd.network.connect_log import ELSEWHERE
from ctxboxd.network.namespace import listening_ports
from ctxboxd.network.shared_loopback import OthersPorts
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.backends.landlock import NO_UDP, OR_OPEN_THE_NETWORK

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
# These runtimes are made to use the proxy only once a host is allowed.
_FROM_NODE_OR_JAVA = re.compile(r"EAI_AGAIN|ENOTFOUND|ENETUNREACH|fetch failed|Unknown ?[Hh]ost|java\.net")
_REFUSED = re.compile(r"(?i)refused|could ?n[o']t connect|failed to connect|unable to connect|fetch failed")
_JAVAS_UDP_ERROR = re.compile(r"Broken pipe\s+at \S*Datagram")
_PORT_IN_USE = re.compile(r"(?i)already in use|EADDRINUSE")
_SOCKET_CALL = re.compile(r"(?i)\b(?:socket|connect|listen|bind)\b")
_HOST = re.compile(
    r"(?:https?://(?:[^/\s]*@)?|resolve host:? |ENOTFOUND |EAI_AGAIN |lookup )([\w-]+(?:\.[\w-]+)+(?::\d+)?)"
)
_LOCAL_PORT = re.compile(r"""(?<![\w.])(?:localhost|127\.0\.0\.1|\[::1\])(?::| port |['"], *(?:port=)?)(\d{2,5})\b""")
_INTERPRETER = r"(?:(?:python|node|ruby|php)[\d.]* (?:-\S+ )*)?"
_MAX_REFUSED_HOSTS = 3


# Other machines


def refused_hosts(run: EndedRun) -> Iterator[Note]:
    """Lists what the job's proxy refused."""

    def is_incidental(host: str) -> bool:
        """After a success, a refusal that the job doesn't mention was only telemetry or a check for updates."""
        is_expected = run.used_package_grant or not run.setup.hosts
        name = host.rpartition(":")[0] or host
        return bool(host and run.succeeded and is_expected) and name not in run.output and name not in run.code

    # One host may have been refused at both of the web's ports.
    refused = {host or reason: host for reason, host in run.traffic.refused.items() if not is_incidental(host)}
    for reason, host in islice(refused.items(), _MAX_REFUSED_HOSTS):
        if host:
            yield _blocked_host(run, f"{host} is not allowed", host, run.needed_package_grant or _registry_of(host))
        else:
            yield Note("sandbox", reason)


def _registry_of(host: str) -> str | None:
    """Returns the package grant that opens this host, along with the others that its package manager needs."""
    return next((grant.name for grant in PRESETS.values() if grant.failed_download and host in grant.hosts), None)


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

    if network != "allow" and run.setup.backend.supervises_tcp and _JAVAS_UDP_ERROR.search(run.output):
        yield Note("sandbox", NO_UDP)
    elif grant and network != "allow" and grant not in run.setup.registries:
        # Under another ecosystem's grant there is a proxy, but this package manager has been told to stay offline.
        if network != "proxy" or not run.scope.settings.sandbox.allow_hosts:
            yield _blocked_host(run, "the network is off", None, grant)
    elif network != "allow" and has_network_error:
        host = _HOST.search(run.output) or _HOST.search(run.code)
        if _stayed_on_loopback(run, host):
            return
        would_use_proxy = not run.setup.forces_proxy and _FROM_NODE_OR_JAVA.search(run.output)
        if would_use_proxy or not run.setup.backend.filters_hosts:
            yield _blocked_host(run, "the network is off", host[1] if host else None, grant)
        elif ELSEWHERE in run.connect_attempts or _DNS_ERROR.search(run.output):
            cause = "the network is off, except to allowed hosts through $https_proxy, which this program didn't use"
            yield blocked_with_way_outside(run, cause)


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


def _blocked_host(run: EndedRun, cause: str, host: str | None, grant: str | None) -> Note:
    backend = run.setup.backend
    if host and (rule := rule_against_host(host, run.scope)):
        return Note("sandbox", f"{host} is denied by {rule}")
    if not backend.filters_hosts:
        cause = f"{cause}, and {backend.no_host_filter}. {OR_OPEN_THE_NETWORK}"
        # A package manager runs the project's code, so it is no command to let out.
        return Note("sandbox", cause) if grant else blocked_with_way_outside(run, cause)
    if host and not grant and (with_login := grant_for_unreached(run, host)):
        return blocked(cause, ("grant", with_login))
    if grant and grant not in run.scope.config.grants:
        return blocked(cause, ("grant", grant))
    if grant and host:
        return blocked(cause, ("grant", grant, "--host", host))
    if host:
        return blocked(cause, Allowance("host", host))
    return Note("sandbox", f"{cause}; the user can run `ctxbox allow host HOST` for the one that it needs")


# This machine's ports


def closed_port(run: EndedRun) -> Iterator[Note]:
    return _closed_ports(run, run.output, run.needed_package_grant)


def ignored_closed_port(run: EndedRun) -> Iterator[Note]:
    """Names a closed port that the script shrugged off, as a user who filters by host expects to hear of it."""
    is_piped_in_silence = run.setup.request.is_shell and "|" in run.code and not run.output.strip()
    if run.setup.hosts or is_piped_in_silence:
        yield from _closed_ports(run, "", None)


def _was_socket_denied(run: EndedRun) -> bool:
    return bool(run.denials and _SOCKET_CALL.search(run.output))


def _local_ports_in(text: str) -> list[int]:
    return [int(port) for port in _LOCAL_PORT.findall(text)]


def _closed_ports(run: EndedRun, output: str, grant: str | None) -> Iterator[Note]:
    """Yields a note for each port that the job tried, and on which something outside the sandbox listens."""
    setup = run.setup
    if setup.plan.network == "allow" or setup.plan.opens_loopback:
        return
    ports = _local_ports_in(run.code + output)
    if run.has_connect_log:
        # Without an error in the output, a port that was tried but isn't named is more likely the job's own server.
        has_failed_silently = not run.succeeded and not output.strip()
        has_error = grant or has_failed_silently or _NETWORK_ERROR.search(output)
        ports = [port for port in run.connect_attempts if port in ports or (has_error and port != ELSEWHERE)]
    if not ports:
        return
    listening = listening_ports()
    if setup.backend.supervises_tcp:  # Jobs' own servers are then among this machine's.
        listening &= set(run.report.of_handler(OthersPorts).closed if run.report else ())
    # The last port is the likeliest to have ended the run.
    for port in reversed(ports):
        is_open = port in setup.plan.local_ports or any(host.covers("localhost", port) for host in setup.hosts)
        if port in listening and not is_open:
            needed = _grant_for_command(run.connect_attempts.get(port, "")) or grant
            yield _blocked_host(run, f"this machine's port {port} is closed to scripts", f"localhost:{port}", needed)


# The project's own servers


def unreached_server(run: EndedRun) -> Iterator[Note]:
    """Says why the script couldn't reach a server that another job of the project runs, or have its port."""
    if run.outcome:
        tried = _tried_ports(run)
        cause = _taken_port(run) or _trouble_with_shared_port(run, tried)
        if cause := cause or _unshared_port(run, tried) or _ended_server(run, tried):
            yield Note("sandbox", cause)


def _tried_ports(run: EndedRun) -> list[int]:
    """Returns the loopback ports that a job connected to or, where that isn't logged, that its script names."""
    if run.has_connect_log:
        return [port for port in reversed(run.connect_attempts) if port != ELSEWHERE]
    return _local_ports_in(run.code) if "localhost" in run.code or "127.0.0.1" in run.code else []


def _taken_port(run: EndedRun) -> str | None:
    """Many servers go on to the next port, so one that was taken counts only if the job failed and says so."""
    taken = run.report.of_handler(OthersPorts).taken if run.report and not run.succeeded else ()
    named = [port for port in taken if str(port) in run.output]
    if not (ports := named or (taken if _PORT_IN_USE.search(run.output) or not run.output.strip() else ())):
        return None
    if (port := ports[-1]) in run.setup.forwarded_ports:
        return f"port {port} is taken: it leads out of the sandbox, to an allowed host; use another"
    if server := run.servers.get(port):
        return f"in all of this project's runs, {server.name} holds port {port}"
    holder = run.find_unshared_ports().get(port, "another program")
    shared = f"under {run.setup.backend.name}, jobs share this machine's ports"
    return f"port {port} is taken by {holder}, and {shared}; use another, or port 0"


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


def _ended_server(run: EndedRun, tried: list[int]) -> str | None:
    for port in tried:
        if port in run.ended_servers and _has_failed_at(run, port) and port not in listening_ports():
            name = run.ended_servers[port]
            return f"nothing listens on port {port}, since {name}, which served it, has ended; read its output"
    return None


def _has_failed_at(run: EndedRun, port: int) -> bool:
    """Unless the job reports a refusal or fails in silence, the port may have been that of its own server."""
    has_failed_silently = not run.succeeded and not run.output.strip() and str(port) in run.code
    return bool(_REFUSED.search(run.output)) or has_failed_silently


def _unshared_port(run: EndedRun, tried: list[int]) -> str | None:
    if not tried:
        return None
    unshared = run.find_unshared_ports()
    for port in tried:
        if port in unshared and _has_failed_at(run, port):
            if unshared[port].startswith("shell:"):
                remedy = f"use it from that shell, or the user can add {port} to sandbox.publishPorts"
            elif run.setup.request.is_shell:
                remedy = "start the server in this shell"
            else:
                remedy = f"start the server with background and ports=[{port}]"
            closed = "only inside its own sandbox" if run.setup.has_own_loopback else "that is closed to other jobs"
            return f"{unshared[port]} listens on port {port}, but {closed}; {remedy}"
    return None
