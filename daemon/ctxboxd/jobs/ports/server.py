"""One background job's ports, and the connections that are passed in to it."""

import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import trio

from ctxboxd.jobs.orders import MOST_SOCKETS, Orders
from ctxboxd.sandbox.network.relay import MOST_CONNECTIONS, accept_each, join, reset_on_close

_ADDRESSES = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
# A connection waits this long for a server that is starting or restarting.
_PATIENCE_SECONDS, _RETRY_SECONDS = 3, 0.1
_SETTINGS_SECONDS = 1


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


class Server:
    """It holds its ports from before its job starts until `close`."""

    def __init__(self, ports: tuple[int, ...], is_on_host: bool) -> None:
        """`is_on_host` is for a job that has the machine's own network, and so needs nothing passed in."""
        self.ports, self.is_on_host = ports, is_on_host
        # Its run's id and its supervisor, once it has those.
        self.name = "a job that is starting"
        self.orders: Orders | None = None
        self.published: dict[int, list[socket.socket]] = {}
        self.closed = trio.Event()
        self._spare: dict[int, list[socket.socket]] = {family: [] for family, _ in _ADDRESSES}

    def close(self) -> None:
        self.closed.set()
        for held in (*self.published.values(), *self._spare.values()):
            while held:
                held.pop().close()

    async def relay(self, listener: socket.socket, port: int, on_silence: Callable[[], None]) -> None:
        """Passes on the listener's connections, until the server is closed and they have drained."""
        with listener:
            async with trio.open_nursery() as nursery:
                handle, accepting = partial(self._pass_in, port, on_silence), trio.CancelScope()
                nursery.start_soon(accept_each, listener, handle, trio.Semaphore(MOST_CONNECTIONS), accepting)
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
                for port in () if self.closed.is_set() else wanted - self.published.keys():
                    with suppress(OSError):
                        self.published[port] = listen_on_host(port)

    async def _pass_in(self, port: int, on_silence: Callable[[], None], client: trio.SocketStream) -> None:
        if inside := await self.connect(port):
            async with inside:
                await join(client, inside)
            return
        on_silence()
        # A reset is the nearest thing to the refusal that the client would have met.
        reset_on_close(client)

    async def connect(self, port: int) -> trio.SocketStream | None:
        with trio.move_on_after(_PATIENCE_SECONDS):
            while not self.closed.is_set():
                for family, address in _ADDRESSES:
                    with suppress(OSError), ExitStack() as on_error:
                        link = on_error.enter_context(await self._new_socket(family))
                        await link.connect((address, port))
                        on_error.pop_all()
                        return trio.SocketStream(link)
                await trio.sleep(_RETRY_SECONDS)
        return None

    async def _new_socket(self, family: int) -> trio.socket.SocketType:
        if self.orders is None:
            raise ConnectionRefusedError
        if not self._spare[family]:
            made = await self.orders.sockets(family, MOST_SOCKETS)
            self._spare[family] += made
        link = trio.socket.from_stdlib_socket(self._spare[family].pop())
        if self.closed.is_set():
            self.close()
        return link
