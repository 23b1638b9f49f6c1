"""Each project's servers, and their ports on the loopback of each of its sandboxes."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from ctxboxd.jobs.orders import Orders
from ctxboxd.jobs.ports.server import Server, listen_on_host
from ctxboxd.jobs.prepare import Setup
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK
from ctxboxd.sandbox.network.gateway import proxy_port
from ctxboxd.support.errors import Refusal


@dataclass(eq=False)
class Member:
    """A running sandbox that has a loopback of its own."""

    project: str
    # How a reply names it. It is empty for a job that ends with its call.
    name: str
    orders: Orders
    # The ports that it has other uses for.
    own_ports: Iterable[int]
    # The servers' ports that it tried, and at which nothing listened.
    unanswered: set[int] = field(default_factory=set)
    # The servers' ports that it had opened for itself before they did.
    shadowed: set[int] = field(default_factory=set)


async def _listen_inside(orders: Orders, port: int) -> socket.socket:
    """Only the sandbox can reach its network, so one listener on every address serves for IPv4 and IPv6."""
    try:
        [listener] = await orders.sockets(socket.AF_INET6, 1)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        [listener] = await orders.sockets(socket.AF_INET, 1)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


class ProjectNetworks:
    """Projects are told apart by their keys, so a project's worktrees share its ports."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str, int], Server] = {}
        self._members: set[Member] = set()
        self._new_server = trio.Event()

    def servers(self, project: str) -> dict[int, Server]:
        return {port: server for (owner, port), server in [*self._servers.items()] if owner == project}

    def claim(self, setup: Setup) -> Server:
        """Reserves the request's ports, or refuses. `release` must follow."""
        scope, ports = setup.request.scope, setup.request.ports
        server = Server(ports, is_on_host=not setup.has_own_loopback)
        try:
            for port in ports:
                self._check(setup, port)
                if server.is_on_host:
                    _listen_or_refuse(port)[0].close()
                elif port in scope.settings.sandbox.publish_ports:
                    server.published[port] = _listen_or_refuse(port)
        except Refusal:
            server.close()
            raise
        self._servers |= {(scope.workspace.key, port): server for port in ports}
        self._new_server.set()
        self._new_server = trio.Event()
        return server

    def release(self, server: Server) -> None:
        self._servers = {place: other for place, other in self._servers.items() if other is not server}
        server.close()

    def _check(self, setup: Setup, port: int) -> None:
        if not setup.backend.has_namespaces and setup.plan.network != "allow":
            raise Refusal(
                f"`ports` needs the bubblewrap backend, since {setup.backend.name} can't give a job a loopback of "
                f"its own. See `ctxbox doctor`. {OR_OPEN_THE_NETWORK}."
            )
        if holder := self._servers.get((setup.request.scope.workspace.key, port)):
            raise Refusal(f"Port {port} is taken by {holder.name}. Stop that, or use another port.")
        if port in forwarded_ports(setup):
            raise Refusal(
                f"Port {port} is taken: it leads out of the sandbox, for sandbox.allowHosts or a grant. Use another."
            )

    @contextmanager
    def joined(self, member: Member) -> Iterator[None]:
        self._members.add(member)
        try:
            yield
        finally:
            self._members.remove(member)

    async def link(self, member: Member, task_status: trio.TaskStatus[None]) -> None:
        """Gives the member a listener for each of its project's servers. It has started once those of now are there."""
        linked: set[tuple[int, Server]] = set()
        has_started = False
        async with trio.open_nursery() as relays:
            while True:
                new_server, present = self._new_server, set(self.servers(member.project).items())
                for port, server in present - linked:
                    if server.is_on_host or port in member.own_ports:
                        continue
                    try:
                        listener = await _listen_inside(member.orders, port)
                    except OSError:
                        member.shadowed.add(port)
                    else:
                        member.shadowed.discard(port)
                        relays.start_soon(server.relay, listener, port, partial(member.unanswered.add, port))
                linked = present
                if not has_started:
                    has_started = True
                    task_status.started()
                await new_server.wait()

    async def unshared_ports(self, project: str, asker: Member | None) -> dict[int, str]:
        """The ports on which the project's other lasting sandboxes listen for themselves alone, with their names."""
        others = [
            each for each in self._members if each.project == project and each.name and each is not asker
        ]
        found = {port: other.name for other in others for port in await other.orders.listening_ports()}
        return {port: name for port, name in found.items() if port not in self.servers(project)}


def forwarded_ports(setup: Setup) -> tuple[int, ...]:
    return (*setup.plan.local_ports, proxy_port(setup.hosts)) if setup.plan.network == "proxy" else ()


def _listen_or_refuse(port: int) -> list[socket.socket]:
    try:
        return listen_on_host(port)
    except OSError:
        raise Refusal(
            f"Port {port} is taken on this machine, by another program or another project's job. Use another port."
        ) from None
