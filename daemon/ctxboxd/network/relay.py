"""Accepts connections, and passes their bytes on as they come."""

import array
import errno
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

import trio

from ctxboxd.network.shared_loopback import HANDED_PORT
from ctxboxd.support.errors import logging_failure

MAX_CONNECTIONS = 256
# Connects to a port that one of the project's background jobs holds. Returns None for any other port.
ConnectToServer = Callable[[int], Awaitable[trio.SocketStream | None]]
_PEER_GONE = (ConnectionError, trio.BrokenResourceError)


async def accept_each(
    listener: socket.socket,
    handle: Callable[[trio.SocketStream], Awaitable[None]],
    slots: trio.Semaphore,
    accepting: trio.CancelScope | None = None,
) -> None:
    """Handles each connection, as many at once as there are slots.

    Cancelling `accepting` closes the listener, and lets its connections finish.
    """
    async with trio.open_nursery() as nursery:
        with trio.socket.from_stdlib_socket(listener) as own, accepting or nullcontext():
            while True:
                await slots.acquire()
                try:
                    nursery.start_soon(_serve, (await own.accept())[0], handle, slots)
                except OSError:  # The client has left already, or descriptors are short for the moment.
                    slots.release()
                    await trio.sleep(0.1)


async def receive_each(channel: socket.socket, handle: Callable[[int, trio.SocketStream], Awaitable[None]]) -> None:
    """Handles each connection that a supervisor hands over, with the port that its job asked for."""
    slots = trio.Semaphore(MAX_CONNECTIONS)
    async with trio.open_nursery() as nursery:
        with trio.socket.from_stdlib_socket(channel) as own:
            while True:
                await slots.acquire()
                data, attached, _, _ = await own.recvmsg(HANDED_PORT.size, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
                if not data:
                    return
                if not attached:  # Descriptors are short for the moment, and the kernel has closed the connection.
                    slots.release()
                    continue
                client = trio.socket.socket(fileno=array.array("i", attached[0][2])[0])
                nursery.start_soon(_serve, client, partial(handle, *HANDED_PORT.unpack(data)), slots)


async def _serve(
    client: trio.socket.SocketType, handle: Callable[[trio.SocketStream], Awaitable[None]], slots: trio.Semaphore
) -> None:
    try:
        with client, logging_failure("relaying a connection", _PEER_GONE, (errno.ENOTCONN,)):
            await handle(trio.SocketStream(client))
    finally:
        slots.release()


def reset_on_close(stream: trio.SocketStream) -> None:
    with logging_failure("setting a connection to reset", errnos=(errno.EINVAL, errno.EBADF, errno.ECONNRESET)):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def copy(source: trio.SocketStream, sink: trio.SocketStream) -> bool:
    """Copies until the source ends. Returns False if it was reset, and then leaves the sink open."""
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
    """Copies both ways until both have ended."""

    async def one_way(source: trio.SocketStream, sink: trio.SocketStream) -> None:
        # A reply that was cut off must not look complete.
        if not await copy(source, sink):
            reset_on_close(sink)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(one_way, client, server)
        await one_way(server, client)
