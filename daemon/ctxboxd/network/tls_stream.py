"""TLS over a socket. trio's own SSLStream returns one 16 KB record a call, which is too slow for a large clone."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

T = TypeVar("T")
_RECEIVE_BYTES = 1 << 18


class TlsStream(trio.abc.Stream):
    """With `server_name` it is the client's end. One task may send while another receives."""

    def __init__(self, stream: trio.SocketStream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._stream, self._incoming, self._outgoing = stream, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._sending = trio.StrictFIFOLock()

    async def handshake(self) -> None:
        try:
            await self._retry(self._tls.do_handshake)
        except EOFError as error:
            raise trio.BrokenResourceError from error
        await self._flush()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        await self._flush()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            records = [await self._retry(lambda: self._tls.read(max_bytes or _RECEIVE_BYTES))]
        except EOFError:  # Many programs close without saying so. HTTP's own lengths show whether anything is missing.
            return b""
        room = (max_bytes or _RECEIVE_BYTES) - len(records[0])
        # An error here comes again at the next call.
        with suppress(ssl.SSLError):
            while room and records[-1]:
                records.append(self._tls.read(room))
                room -= len(records[-1])
        return b"".join(records)

    async def aclose(self) -> None:
        """Tells the other end that nothing was cut off. The socket stays its owner's to close."""
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def _retry(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                # A task that is sending takes all with it, and to wait for it here could stall both directions.
                if self._outgoing.pending and not self._sending.locked():
                    await self._flush()
                if not (data := await self._stream.receive_some(_RECEIVE_BYTES)):
                    raise EOFError from None
                self._incoming.write(data)
            except ssl.SSLError as error:
                raise trio.BrokenResourceError from error

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._outgoing.read():
                await self._stream.send_all(data)
