"""Lets a project's jobs, and the user's browser, reach the ports on which its background jobs serve."""

import errno
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from ctxboxd.network.namespace import ListPorts, OpenSockets
from ctxboxd.network.relay import MAX_CONNECTIONS, accept_each, join, reset_on_close
from ctxboxd.network.shared_loopback import ConnectToJob, SharePorts
from ctxboxd.supervisor.client import MAX_PASSED_SOCKETS, SupervisorClient
from ctxboxd.support.errors import Refusal, logging_failure

_ADDRESSES = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
# A connection waits this long for a server that is starting or restarting.
_SERVER_START_SECONDS, _RETRY_SECONDS = 3, 0.1
_SETTINGS_SECONDS = 1
_MAX_ENDED_REMEMBERED = 200


def listen_on_host(port: int) -> list[socket.socket]:
    """Raises OSError if the port is taken at either of the loopback's addresses."""
    listeners = []
    with ExitStack() as on_error:
        for family, address in _ADDRESSES:
            try:
                listeners.append(on_error.enter_context(socket.create_server((address, port), family=family)))
            except OSError as error:
                if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                    raise
        on_error.pop_all()
    return listeners


class JobServer:
    """The ports of one background job. It holds them from before the job starts until `close`."""

    def __init__(self, ports: tuple[int, ...], is_on_host: bool, has_open_network: bool = False) -> None:
        """`is_on_host` is for a job that listens on the machine's own loopback, and so needs nothing published."""
        self.ports, self.is_on_host, self.has_open_network = ports, is_on_host, has_open_network
        # These become its run's id and its supervisor, once the job has started.
        self.name = "a job that is starting"
        self.supervisor: SupervisorClient | None = None
        self.published: dict[int, list[socket.socket]] = {}
        self.closed = trio.Event()
        self._spare: dict[int, list[socket.socket]] = {family: [] for family, _ in _ADDRESSES}

    def close(self) -> None:
        self.closed.set()
        for held in (*self.published.values(), *self._spare.values()):
            while held:
                held.pop().close()

    async def relay(self, listener: socket.socket, port: int, on_no_answer: Callable[[], None]) -> None:
        """Passes on the listener's connections, until the server is closed and they have drained."""
        with listener:
            async with trio.open_nursery() as nursery:
                handle, accepting = partial(self.pass_in, port, on_no_answer), trio.CancelScope()
                nursery.start_soon(accept_each, listener, handle, trio.Semaphore(MAX_CONNECTIONS), accepting)
                await self.closed.wait()
                accepting.cancel()

    async def keep_published(self, listed: Callable[[], tuple[int, ...]]) -> None:
        """The user may list a port, or take it off the list, while the server runs. `listed` reads the disk."""
        serving: dict[int, trio.CancelScope] = {}

        async def serve(port: int, scope: trio.CancelScope) -> None:
            with scope:
                async with trio.open_nursery() as both:
                    for listener in self.published[port]:
                        both.start_soon(self.relay, listener, port, lambda: None)
            del self.published[port], serving[port]

        async with trio.open_nursery() as nursery:
            while True:
                for port in self.published.keys() - serving.keys():
                    nursery.start_soon(serve, port, serving.setdefault(port, trio.CancelScope()))
                with trio.move_on_after(_SETTINGS_SECONDS):
                    await self.closed.wait()
                    return
                wanted = set(await trio.to_thread.run_sync(listed)) & set(self.ports)
                for port in serving.keys() - wanted:
                    serving[port].cancel()
                if self.closed.is_set():
                    return
                for port in wanted - self.published.keys():
                    with logging_failure(f"publishing port {port}"):
                        self.published[port] = listen_on_host(port)

    async def pass_in(self, port: int, on_no_answer: Callable[[], None], client: trio.SocketStream) -> None:
        if inside := await self.connect(port):
            async with inside:
                await join(client, inside)
            return
        on_no_answer()
        # A reset is the nearest thing to the refusal that the client would have met.
        reset_on_close(client)

    async def connect(self, port: int) -> trio.SocketStream | None:
        with trio.move_on_after(_SERVER_START_SECONDS):
            while not self.closed.is_set():
                if link := await (self._connect_on_host(port) if self.is_on_host else self._connect_inside(port)):
                    return trio.SocketStream(link)
                await trio.sleep(_RETRY_SECONDS)
        return None

    async def _connect_on_host(self, port: int) -> trio.socket.SocketType | None:
        """Only the job's supervisor knows whether what listens on the port is the job, or another program."""
        descriptors = (await self.supervisor.request(ConnectToJob(port)))[1] if self.supervisor else []
        return trio.socket.socket(fileno=descriptors[0]) if descriptors else None

    async def _connect_inside(self, port: int) -> trio.socket.SocketType | None:
        for family, address in _ADDRESSES:
            # Any error means that the server isn't listening at this address yet.
            with suppress(OSError), ExitStack() as on_error:
                link = on_error.enter_context(await self._new_socket(family))
                await link.connect((address, port))
                on_error.pop_all()
                return link
        return None

    async def _new_socket(self, family: int) -> trio.socket.SocketType:
        if self.supervisor is None:
            raise ConnectionRefusedError
        if not self._spare[family]:
            made = await _open_sockets(self.supervisor, family, MAX_PASSED_SOCKETS)
            self._spare[family] += made
        link = trio.socket.from_stdlib_socket(self._spare[family].pop())
        if self.closed.is_set():
            self.close()
        return link


@dataclass(eq=False)
class Loopback:
    """A running sandbox that has a loopback of its own, or a share of the machine's."""

    project: str
    # How a reply names it. It is empty for a job that ends with its call.
    name: str
    supervisor: SupervisorClient
    # The ports that it has other uses for.
    own_ports: Iterable[int]
    is_on_host: bool = False
    # The servers' ports that it tried, and at which nothing listened.
    unanswered: set[int] = field(default_factory=set)
    # The servers' ports that it had opened for itself before they were claimed.
    shadowed: set[int] = field(default_factory=set)


async def _listen_inside(supervisor: SupervisorClient, port: int) -> socket.socket:
    """Only the sandbox can reach its network, so one listener on every address serves for IPv4 and IPv6."""
    try:
        [listener] = await _open_sockets(supervisor, socket.AF_INET6, 1)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        [listener] = await _open_sockets(supervisor, socket.AF_INET, 1)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


async def _relay_from_inside(loopback: Loopback, port: int, server: JobServer, relays: trio.Nursery) -> None:
    try:
        listener = await _listen_inside(loopback.supervisor, port)
    except OSError:
        loopback.shadowed.add(port)
    else:
        loopback.shadowed.discard(port)
        relays.start_soon(server.relay, listener, port, partial(loopback.unanswered.add, port))


class ProjectNetworks:
    """The servers and loopbacks of all projects. A project's worktrees share its ports."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str, int], JobServer] = {}
        self._loopbacks: set[Loopback] = set()
        self._servers_changed = trio.Event()
        # The name of the job that last served on each port of a project, oldest first.
        self._ended: dict[tuple[str, int], str] = {}

    def ended_servers(self, project: str) -> dict[int, str]:
        """Returns the name of the job that last had each port which is now free."""
        ended = {key: name for key, name in [*self._ended.items()] if key not in self._servers}
        return {port: name for (owner, port), name in ended.items() if owner == project}

    def servers(self, project: str) -> dict[int, JobServer]:
        return {port: server for (owner, port), server in [*self._servers.items()] if owner == project}

    def claim(self, project: str, server: JobServer, publish: Collection[int], forwarded: Collection[int]) -> None:
        """Reserves a server's ports, or refuses. `release` must follow.

        The user's browser may reach those in `publish`. The job can't have those in `forwarded`, which lead out of it.
        """
        try:
            for port in server.ports:
                if holder := self._servers.get((project, port)):
                    raise Refusal(f"Port {port} is taken by {holder.name}. Stop that, or use another port.")
                if port in forwarded:
                    raise Refusal(
                        f"Port {port} is taken: it leads out of the sandbox, to an allowed host. Use another."
                    )
                if server.is_on_host:
                    _listen_or_refuse(port)[0].close()
                elif port in publish:
                    server.published[port] = _listen_or_refuse(port)
        except Refusal:
            server.close()
            raise
        self.add(project, server)

    def add(self, project: str, server: JobServer) -> None:
        """Like `claim`, for a server that listens already, on ports that no other server holds."""
        self._servers |= {(project, port): server for port in server.ports}
        self._note_change()

    def _note_change(self) -> None:
        self._servers_changed.set()
        self._servers_changed = trio.Event()

    def release(self, server: JobServer) -> None:
        ended = {key: server.name for key, other in self._servers.items() if other is server and server.supervisor}
        self._ended = dict(list((self._ended | ended).items())[-_MAX_ENDED_REMEMBERED:])
        self._servers = {key: other for key, other in self._servers.items() if other is not server}
        server.close()
        self._note_change()

    @contextmanager
    def joined(self, loopback: Loopback) -> Iterator[None]:
        self._loopbacks.add(loopback)
        try:
            yield
        finally:
            self._loopbacks.remove(loopback)

    async def link(self, loopback: Loopback, task_status: trio.TaskStatus[None]) -> None:
        """Lets a loopback reach each of its project's servers, and later each new one."""
        linked: set[tuple[int, JobServer]] = set()
        has_started = False
        async with trio.open_nursery() as relays:
            while True:
                changed, present = self._servers_changed, set(self._servers_for(loopback))
                if not loopback.is_on_host:
                    for port, server in present - linked:
                        await _relay_from_inside(loopback, port, server, relays)
                elif present != linked:
                    await loopback.supervisor.request(SharePorts(tuple(port for port, _ in present)))
                linked = present
                if not has_started:
                    has_started = True
                    task_status.started()
                await changed.wait()

    async def pass_on(self, loopback: Loopback, port: int, client: trio.SocketStream) -> None:
        """Relays a connection that a loopback's supervisor has handed over."""
        if server := dict(self._servers_for(loopback)).get(port):
            await server.pass_in(port, partial(loopback.unanswered.add, port), client)
        else:
            reset_on_close(client)

    def _servers_for(self, loopback: Loopback) -> Iterator[tuple[int, JobServer]]:
        for port, server in self.servers(loopback.project).items():
            if not (server.has_open_network or port in loopback.own_ports or server.supervisor is loopback.supervisor):
                yield port, server

    async def unshared_ports(self, project: str, asker: Loopback | None) -> dict[int, str]:
        """Maps each port on which another session or background job listens only for itself to that one's name."""
        others = [each for each in self._loopbacks if each.project == project and each.name and each is not asker]
        found = {port: other.name for other in others for port in await ports_listening_in(other.supervisor)}
        return {port: name for port, name in found.items() if port not in self.servers(project)}


async def ports_listening_in(supervisor: SupervisorClient) -> set[int]:
    ports, _ = await supervisor.request(ListPorts())
    return ports or set()


async def _open_sockets(supervisor: SupervisorClient, family: int, count: int) -> list[socket.socket]:
    """Returns new TCP sockets in a sandbox's network namespace, once that exists. Raises OSError if it never will."""
    while supervisor.is_open:
        problem, descriptors = await supervisor.request(OpenSockets(int(family), count))
        if descriptors:
            return [socket.socket(fileno=descriptor) for descriptor in descriptors]
        if problem is not None:
            raise OSError(0, problem or "too many open files")
        await trio.sleep(0.002)
    raise OSError(0, "the job has ended")


def _listen_or_refuse(port: int) -> list[socket.socket]:
    try:
        return listen_on_host(port)
    except OSError:
        raise Refusal(
            f"Port {port} is taken on this machine, by another program or another project's job. Use another port."
        ) from None
