"""What replies say about servers' ports. No I/O."""

import re
from collections.abc import Iterable, Iterator

from ctxboxd.jobs.ports.server import Server

_REFUSED = re.compile(r"(?i)refused|could ?n[o']t connect|failed to connect|unable to connect|fetch failed")


def _listed(ports: Iterable[int]) -> str:
    return ", ".join(map(str, ports))


def how_to_reach(server: Server, config_file: str) -> Iterator[str]:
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
            f"for their browser, the user can add {_listed(private)} to sandbox.publishPorts in {config_file}; "
            "it needs no restart"
        )


def on_other_ports(server: Server, listening: set[int]) -> list[str]:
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


def unanswered(ports: Iterable[int], servers: dict[int, Server]) -> str | None:
    silent = (f"{servers[port].name} holds port {port}" for port in sorted(ports) if port in servers)
    return next((f"{holding}, but doesn't listen on it; read its output" for holding in silent), None)
