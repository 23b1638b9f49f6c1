"""Accepts connections, and passes their bytes on as they come."""

import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress

import trio

MOST_CONNECTIONS = 256


async def accept_each(
    listener: socket.socket,
    handle: Callable[[trio.SocketStream], Awaitable[None]],
    places: trio.Semaphore,
    accepting: trio.CancelScope | None = None,
) -> None:
    """Cancelling `accepting` closes the listener, and lets its connections finish."""

    async def converse(client: trio.socket.SocketType) -> None:
        try:
            with client, suppress(OSError, trio.BrokenResourceError):
                await handle(trio.SocketStream(client))
        finally:
            places.release()

    async with trio.open_nursery() as nursery:
        with trio.socket.from_stdlib_socket(listener) as own, accepting or nullcontext():
            while True:
                await places.acquire()
                try:
                    nursery.start_soon(converse, (await own.accept())[0])
                except OSError:
                    places.release()
                    await trio.sleep(0.1)


def reset_on_close(stream: trio.SocketStream) -> None:
    with suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def copy(source: trio.SocketStream, sink: trio.SocketStream) -> bool:
    """Gives False if the source was reset, and then leaves the sink open."""
    try:
        async for data in source:
            try:
                await sink.send_all(data)
            except trio.BrokenResourceError:
                break
    except trio.BrokenResourceError:
        return False
    with suppress(trio.BrokenResourceError):
        await sink.send_eof()
    return True


async def join(client: trio.SocketStream, server: trio.SocketStream) -> None:
    async def one_way(source: trio.SocketStream, sink: trio.SocketStream) -> None:
        # A reply that was cut off must not look complete.
        if not await copy(source, sink):
            reset_on_close(sink)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(one_way, client, server)
        await one_way(server, client)
