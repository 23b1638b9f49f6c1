"""The daemon's end of a connection from `ctxbox shell`. `client/ctxbox/shell.py` describes what passes over it."""

import array
import marshal
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import BinaryIO

import msgspec
import trio

from ctxbox.shell import (
    CLOSED,
    COULD_NOT_RUN,
    ENDING_SIGNALS,
    EXIT,
    GREETING,
    HEADER_BYTES,
    READY,
    RUN_IT_YOURSELF,
    STDERR,
)
from ctxbox.startup import peer_pid
from ctxboxd.rpc.lifetime import Lifetime
from ctxboxd.rpc.responses import explain
from ctxboxd.runs.record import Record
from ctxboxd.supervisor.messages import KILLED
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Services
from ctxboxd.tools.shell import ShellParams, prepare, run_command

_REQUEST_SECONDS = 10
# Once a command has been stopped, its caller has this long to read what is left.
_HURRY_SECONDS = 6


class _ShellConnection:
    """The caller of one command, as `Terminal` describes it."""

    stdin: BinaryIO

    def __init__(self, stream: trio.SocketStream, is_merged: bool) -> None:
        self.is_merged = is_merged
        self.on_signal: Callable[[int], Awaitable[None]] | None = None
        # The signal that came before the command had started, and so cancelled it.
        self.early_signal = 0
        self.client = peer_pid(stream.socket)  # type: ignore[arg-type]
        self._stream = stream
        self._sending = trio.StrictFIFOLock()
        self._closed_streams: set[int] = set()
        self._is_hurried = trio.Event()

    async def send(self, stream: int, data: bytes) -> None:
        if stream in self._closed_streams:
            raise BrokenPipeError
        try:
            if data:
                async with self._sending:
                    await self._stream.send_all(bytes([stream]) + len(data).to_bytes(HEADER_BYTES - 1) + data)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            raise BrokenPipeError from None

    def hurry(self) -> None:
        self._is_hurried.set()

    async def receive_stdin(self) -> bool:
        """Says that the command is taken, and waits for its standard input. Returns False if the client has gone."""
        await self.send(READY, b".")
        _, attached, _, _ = await self._stream.socket.recvmsg(
            1, socket.CMSG_SPACE(4), getattr(socket, "MSG_CMSG_CLOEXEC", 0)
        )
        for descriptor in array.array("i", b"".join(data for _, _, data in attached)):
            os.set_inheritable(descriptor, False)
            self.stdin = os.fdopen(descriptor, "rb", buffering=0)
        return bool(attached)

    async def listen(self, command: trio.CancelScope) -> None:
        """Passes on the caller's signals, and cancels the command when the caller has gone."""
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in self._stream:
                for number in data:
                    if number & CLOSED:
                        self._closed_streams.add(number & ~CLOSED)
                    elif self.on_signal:
                        await self.on_signal(number)
                    elif number in ENDING_SIGNALS:
                        self.early_signal = number
                        command.cancel()
        command.cancel()

    async def close_when_hurried(self) -> None:
        await self._is_hurried.wait()
        await trio.sleep(_HURRY_SECONDS)
        self._stream.socket.close()

    async def finish(self, lines: list[str], exit_code: int, ending_signal: int = 0) -> None:
        with suppress(BrokenPipeError):
            await self.send(STDERR, "".join(f"ctxbox: {line}\n" for line in lines).encode(errors="replace"))
        await self.send(EXIT, bytes([exit_code, ending_signal]))


async def _receive_params(stream: trio.SocketStream, start: bytes, max_bytes: int) -> ShellParams | None:
    data, offset = bytearray(start), len(GREETING) + 4
    while len(data) <= offset + int.from_bytes(data[len(GREETING) : offset]):
        if len(data) > max_bytes or not (more := await stream.receive_some(1 << 18)):
            return None
        data += more
    with suppress(ValueError, EOFError, TypeError, msgspec.ValidationError):
        return msgspec.convert(marshal.loads(data[offset:]), ShellParams)
    return None


def _ending(record: Record) -> tuple[list[str], int]:
    """Returns what to add to the notes, and the exit code. A run that is a failure never exits with 0."""
    if record.exit_code is None:
        return [f"{record.id} was stopped"], KILLED
    return [], record.exit_code % 256 or int(not record.succeeded)


async def _run(
    connection: _ShellConnection, params: ShellParams, services: Services
) -> tuple[list[str], int, int] | None:
    """Returns the arguments for `finish`, or None for a call that the client is to run."""
    try:
        if (prepared := await trio.to_thread.run_sync(prepare, services, params, connection.client)) is None:
            return None
        run, ending_signal = await run_command(services, params, prepared, connection)
    except Exception as error:
        return [printable(explain(error))], COULD_NOT_RUN, 0
    lines, exit_code = _ending(run.record)
    return [*run.record.notes, *lines], exit_code, ending_signal


async def answer_shell(
    stream: trio.SocketStream, start: bytes, services: Services, lifetime: Lifetime, max_bytes: int
) -> None:
    """Reads the rest of a request that began with `start`, and runs its command. A bad request gets no answer."""
    connection = None
    with trio.move_on_after(_REQUEST_SECONDS), suppress(ConnectionError):
        if (params := await _receive_params(stream, start, max_bytes)) and not lifetime.leaving.is_set():
            candidate = _ShellConnection(stream, params.is_merged)
            connection = candidate if await candidate.receive_stdin() else None
    if connection is None or params is None:
        return

    async def cancel_at_exit() -> None:
        await lifetime.interrupted.wait()
        connection.hurry()
        command.cancel()

    with connection.stdin, lifetime.working():
        async with trio.open_nursery() as nursery:
            command = trio.CancelScope()
            nursery.start_soon(connection.listen, command)
            nursery.start_soon(connection.close_when_hurried)
            nursery.start_soon(cancel_at_exit)
            with command:
                ending = await _run(connection, params, services)
            with suppress(BrokenPipeError):
                if not command.cancelled_caught:
                    await (connection.finish(*ending) if ending else connection.send(RUN_IT_YOURSELF, b"."))
                elif number := connection.early_signal:
                    await connection.finish([], 128 + number, number)
            nursery.cancel_scope.cancel()
