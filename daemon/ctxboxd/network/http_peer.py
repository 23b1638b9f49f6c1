"""One end of an HTTP/1.1 connection, as h11's events over a stream."""

from collections.abc import AsyncGenerator
from typing import Any

import h11
import trio

# h11 takes quadratic time over a long run of blanks in a header. Fed this much at a time, it never sees one.
PIECE_BYTES = 1024
_BLANK_RUN = b" " * 100
_RECEIVE_BYTES, _MAX_REQUEST_HEAD_BYTES = 1 << 18, 1 << 16


class Denied(Exception):
    """A request that gets an HTTP error. `unlisted` is its host, if allowing that would do."""

    def __init__(self, status: int, reason: str, unlisted: str = "") -> None:
        super().__init__(reason)
        self.status, self.unlisted = status, unlisted

    @property
    def response(self) -> bytes:
        body = f"ctxbox: {self}\n".encode()
        head = b"HTTP/1.1 %d Refused by ctxbox\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        return head % (self.status, len(body)) + body


def _has_blank_run(data: bytes) -> bool:
    return _BLANK_RUN in data.replace(b"\t", b" ")


def feed(parser: h11.Connection, data: bytes) -> None:
    """Feeds a parser that has asked for data. What such a parser holds back is never part of a body."""
    if _has_blank_run(parser.trailing_data[0]):
        raise h11.RemoteProtocolError("a header holds too many blanks in a row")
    parser.receive_data(data)


class Peer:
    """`role` is the part that this process plays."""

    def __init__(self, stream: trio.abc.Stream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.stream = stream
        self.parser = h11.Connection(role, _RECEIVE_BYTES if role is h11.CLIENT else _MAX_REQUEST_HEAD_BYTES)
        self._unfed = memoryview(b"")

    async def next_event(self) -> Any:
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            if self._unfed:
                data, self._unfed = bytes(self._unfed[:PIECE_BYTES]), self._unfed[PIECE_BYTES:]
                await trio.lowlevel.checkpoint()
            else:
                data = bytes(await self.stream.receive_some(_RECEIVE_BYTES))
                # Only a job's own bytes are suspect.
                if self.parser.our_role is h11.SERVER and _has_blank_run(data):
                    data, self._unfed = data[:PIECE_BYTES], memoryview(data)[PIECE_BYTES:]
            feed(self.parser, data)
        return event

    async def body(self) -> AsyncGenerator[bytes, None]:
        """Yields a message's body. Chunks that have come together are joined, since each sending has its cost."""
        event = await self.next_event()
        while isinstance(event, h11.Data):
            pieces = []
            while isinstance(event, h11.Data):
                pieces.append(event.data)
                event = self.parser.next_event()
            yield b"".join(pieces)
            if event is h11.NEED_DATA:
                event = await self.next_event()

    async def wait_for_its_end(self) -> None:
        """Returns when the other end has closed. What it sends instead is kept, and then this waits for ever."""
        if data := await self.stream.receive_some(_RECEIVE_BYTES):
            self._unfed = memoryview(bytes(self._unfed) + data)
            await trio.sleep_forever()

    async def send(self, event: h11.Event) -> None:
        if data := self.parser.send(event):
            await self.stream.send_all(data)

    @property
    def unread(self) -> bytes:
        """What has come after the last message, for a connection that goes on in another protocol."""
        return self.parser.trailing_data[0] + self._unfed
