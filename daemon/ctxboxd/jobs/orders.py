"""What the daemon can ask of a job's supervisor at any time."""

import array
import socket
from contextlib import suppress
from typing import Any

import trio

from ctxboxd.launcher.spec import INTERRUPT, LISTENING, PAUSE, SOCKETS, Ending, pack, unpack

MOST_SOCKETS = 16
_REPLY_SECONDS = 60


class Orders:
    """One order at a time. Once the supervisor has gone, each gives an empty answer."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = trio.socket.from_stdlib_socket(channel)
        self._turn = trio.Lock()
        self.is_open = True

    async def pause(self) -> Ending | None:
        """Stops every process, and finishes the record of a session's call."""
        reply, _ = await self._give(PAUSE)
        return Ending(*reply) if reply else None

    async def interrupt(self, with_copies: bool) -> None:
        """`with_copies` is for an interpreter that may have gone on in a fork of itself."""
        await self._give(INTERRUPT, with_copies)

    async def listening_ports(self) -> set[int]:
        return set((await self._give(LISTENING))[0])

    async def sockets(self, family: int, count: int) -> list[socket.socket]:
        """New TCP sockets in the sandbox's own network. It waits for that to exist, and raises OSError without it."""
        while self.is_open:
            reply, descriptors = await self._give(SOCKETS, int(family), count)
            if descriptors:
                return [socket.socket(fileno=descriptor) for descriptor in descriptors]
            if reply:
                raise OSError(0, reply[0] or "too many open files")
            await trio.sleep(0.002)
        raise OSError(0, "the job has ended")

    def close(self) -> None:
        self.is_open = False
        self._channel.close()

    async def _give(self, *order: object) -> tuple[tuple[Any, ...], list[int]]:
        heard, descriptors = b"", array.array("i")
        async with self._turn:
            # A reply that was left unread would be taken for the next order's.
            with trio.move_on_after(_REPLY_SECONDS, shield=True), suppress(OSError, trio.ClosedResourceError):
                await self._channel.send(pack(order))
                while (reply := unpack(heard)) is None:
                    more, attached, _, _ = await self._channel.recvmsg(
                        1 << 16, socket.CMSG_SPACE(4 * MOST_SOCKETS), getattr(socket, "MSG_CMSG_CLOEXEC", 0)
                    )
                    descriptors.frombytes(b"".join(data for _, _, data in attached))
                    if not more:
                        raise ConnectionResetError
                    heard += more
                return reply, [*descriptors]
        self.is_open = False
        return (), []
