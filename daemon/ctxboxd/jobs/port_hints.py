"""What replies say about servers' ports. No I/O."""

import re
from collections.abc import Iterable, Iterator

from ctxboxd.network.ports import JobServer, Loopback

_REFUSED = re.compile(r"(?i)refused|could ?n[o']t connect|failed to connect|unable to connect|fetch failed")
_IN_USE = re.compile(r"(?i)already in use|EADDRINUSE")


def _listed(ports: Iterable[int]) -> str:
    return ", ".join(map(str, ports))


def how_to_reach(server: JobServer, config_file: str) -> Iterator[str]:
    if server.is_on_host:
        yield (
            f"note: the network is open, so port {_listed(server.ports)} is this machine's own: "
            "any program with the network can reach it, other projects' jobs too"
        )
        return
    for port in server.ports:
        browser = " and the user's browser" if port in server.published else ""
        yield f"this project's other runs{browser} reach it at localhost:{port}"
    if private := [port for port in server.ports if port not in server.published]:
        yield (
            f"for their browser, the user can add {_listed(private)} to sandbox.publishPorts in {config_file}, "
            "or in .ctxbox.toml with `ctxbox trust`; it needs no restart"
        )


def on_other_ports(server: JobServer, listening: set[int]) -> list[str]:
    """For a server that has said that it is ready."""
    if not listening or listening & set(server.ports):
        return []
    return [
        f"note: it listens on {_listed(sorted(listening))}, and only {_listed(server.ports)} is in `ports`"
    ]


def out_of_reach(
    tried: Iterable[int], code: str, output: str, succeeded: bool, unshared: dict[int, str]
) -> str | None:
    """`unshared` names the sandbox that listens on each port for itself alone."""
    for port in filter(unshared.__contains__, tried):
        # Without a word of a refusal, the port may have been that of the job's own server.
        if _REFUSED.search(output) or (not succeeded and not output.strip() and str(port) in code):
            return (
                f"{unshared[port]} listens on port {port}, but only inside its own sandbox; "
                f"start the server with background and ports=[{port}]"
            )
    return None


def about_servers(
    member: Loopback, servers: dict[int, JobServer], tried: list[int], output: str, succeeded: bool
) -> str | None:
    """What went wrong between a job and the ports that the project's servers hold."""
    others = {port: server.name for port, server in sorted(servers.items()) if port not in member.own_ports}
    for port, name in others.items():
        if port in member.shadowed and port in tried:
            return f"port {port} here is this sandbox's own, opened before {name} took it; the server wasn't reached"
        if port in member.unanswered and not succeeded:
            return f"{name} holds port {port}, but doesn't listen on it; read its output"
    if others and not succeeded and _IN_USE.search(output):
        holders = ", ".join(f"{name} holds port {port}" for port, name in others.items())
        return f"in all of this project's runs, {holders}"
    return None
