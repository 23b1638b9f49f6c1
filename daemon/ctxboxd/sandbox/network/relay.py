"""Accepts connections, and passes their bytes on as they come."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

MOST_CONNECTIONS = 256


async def accept_each(
    listener: socket.socket, handle: Callable[[trio.SocketStream], Awaitable[None]], places: trio.Semaphore
) -> None:
    """Runs until it is cancelled, and then closes the listener and its connections."""

    async def converse(client: trio.socket.SocketType) -> None:
        try:
            with client, suppress(OSError, trio.BrokenResourceError):
                await handle(trio.SocketStream(client))
        finally:
            places.release()

    with trio.socket.from_stdlib_socket(listener) as accepting:
        async with trio.open_nursery() as nursery:
            while True:
                await places.acquire()
                try:
                    nursery.start_soon(converse, (await accepting.accept())[0])
                except OSError:
                    places.release()
                    await trio.sleep(0.1)


async def copy(source: trio.SocketStream, sink: trio.SocketStream) -> None:
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    with suppress(trio.BrokenResourceError):
        await sink.send_eof()


async def join(client: trio.SocketStream, server: trio.SocketStream) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy, client, server)
        await copy(server, client)
