"""The daemon's end of the launcher: starts a sandboxed process and sees it to its end."""

import array
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import trio
from msgspec import Struct

from ctxbox.system import SYSTEM
from ctxboxd.sandbox.scratch import Captured
from ctxboxd.supervisor.messages import (
    BEGIN,
    FREEZE,
    HIGHEST_FD,
    INTERRUPT,
    KILLED,
    LISTENING,
    PAUSE,
    SOCKETS,
    ExitReport,
    LaunchSpec,
    pack,
    unpack,
)
from ctxboxd.support.errors import Refusal
from ctxboxd.support.installation import isolated_python

MOST_SOCKETS = 16
_REPLY_SECONDS = 60


class SupervisorClient:
    """One order at a time. Once the supervisor has gone, each gives an empty answer."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = trio.socket.from_stdlib_socket(channel)
        self._turn = trio.Lock()
        self.is_open = True

    async def pause(self) -> ExitReport | None:
        """Stops every process, and finishes the record of a session's call."""
        reply, _ = await self._give(PAUSE)
        return ExitReport(*reply) if reply else None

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


_PIPE_BYTES = 1 << 18
_CLEANUP_SECONDS = 5
_MOST_LAST_PIECES = 8
# Most scripts end right after they print. Their output is then stored with the run, which saves a thread's turn.
_SHORT_OUTPUT, _HOLD_SECONDS = 4096, 0.005


class Sink(Protocol):
    async def write(self, data: bytes) -> None: ...

    def hold(self, data: bytes) -> None:
        """Takes the end of the output without waiting for anything."""


class MemorySink:
    """Keeps the start of a stream."""

    data = b""

    async def write(self, data: bytes) -> None:
        self.hold(data)

    def hold(self, data: bytes) -> None:
        self.data += data[: _PIPE_BYTES - len(self.data)]

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Outcome(Struct, frozen=True):
    exit_code: int
    timed_out: bool = False
    # The key under `limits` that the job went past.
    exceeded: str = ""
    # Whether the supervisor was killed, and the job with it.
    is_lost: bool = False


TIMED_OUT = Outcome(124, timed_out=True)


class SandboxProcess:
    """A started sandbox. Whoever holds one must call `close`, which ends its whole tree."""

    def __init__(
        self, control: socket.socket, orders: socket.socket, stdout: int, stderr: int, scratch: str
    ) -> None:
        self.orders, self._scratch = SupervisorClient(orders), scratch
        self._control = trio.socket.from_stdlib_socket(control)
        self._streams = trio.lowlevel.FdStream(stdout), trio.lowlevel.FdStream(stderr)
        self._heard = bytearray()
        # It comes once every process of the job is gone, unless the supervisor is killed.
        self.ending: ExitReport | None = None
        self._answer: Callable[..., object] | None = None
        self._gone = False

    async def send(self, data: bytes) -> None:
        await trio.SocketStream(self._control).send_all(data)

    async def freeze(self) -> None:
        """Stops every process of it, until `follow`."""
        await self.send(FREEZE)

    def has_ended(self) -> bool:
        return self._gone or self._control.is_readable()

    async def follow(
        self,
        stdout: Sink,
        stderr: Sink,
        seconds: float,
        record: tuple[str, int] = ("", 0),
        answer: Callable[..., object] | None = None,
    ) -> Outcome:
        """Copies the output until the job ends, or is ended at its deadline.

        `record` is the folder for the job's changes and the room in it. `answer` takes the supervisor's questions.
        """
        self._answer = answer
        with suppress(trio.BrokenResourceError):
            await self.send(BEGIN + pack(record))
        async with trio.open_nursery() as copying:
            copying.start_soon(_copy, self._streams[0], stdout)
            copying.start_soon(_copy, self._streams[1], stderr)
            with trio.move_on_after(seconds) as deadline:
                await self._await_ending()
            await self._end()
            copying.cancel_scope.cancel()
        if deadline.cancelled_caught:
            return TIMED_OUT
        return self.outcome

    async def follow_call(
        self,
        stdout: Sink,
        stderr: Sink,
        record: tuple[str, int],
        answer: Callable[..., object],
        call: Callable[[], Awaitable[bool]],
    ) -> ExitReport | None:
        """Copies a session's output during `call`, which says whether the interpreter is ready for another.

        Gives the supervisor's report if the session is now paused, and None if it has ended. Don't cancel this.
        """
        self._answer, report = answer, None
        calling, listening = trio.CancelScope(), trio.CancelScope()

        async def listen() -> None:
            with listening:
                await self._await_ending()
            calling.cancel()

        with suppress(trio.BrokenResourceError):
            await self.send(BEGIN + pack(record))
        async with trio.open_nursery() as copying:
            copying.start_soon(_copy, self._streams[0], stdout)
            copying.start_soon(_copy, self._streams[1], stderr)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listen)
                with calling:
                    report = await self.orders.pause() if await call() else None
                listening.cancel()
            if report is None or self._gone:
                report = None
                await self._end()
            copying.cancel_scope.cancel()
        return report

    @property
    def outcome(self) -> Outcome:
        if self.ending is None:
            return Outcome(KILLED, is_lost=True)
        return Outcome(self.ending.exit_code, exceeded=self.ending.exceeded)

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            await self._end()
        self._gone = True
        self._control.close()
        self.orders.close()
        for stream in self._streams:
            stream.close()

    def stop(self) -> None:
        self._answer = None
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    async def _end(self) -> None:
        if not self._gone:
            self.stop()
            with trio.move_on_after(_CLEANUP_SECONDS):
                await self._await_ending()

    async def _await_ending(self) -> None:
        with suppress(ConnectionError):
            while self.ending is None:
                if (message := unpack(self._heard)) is None:
                    if not (more := await self._control.recv(_PIPE_BYTES)):
                        break
                    self._heard += more
                    continue
                del self._heard[: 4 + int.from_bytes(self._heard[:4], "big")]
                if isinstance(message[0], int):
                    self.ending = ExitReport(*message)
                elif self._answer:
                    answer = await trio.to_thread.run_sync(self._answer, *message)
                    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                        await self.send(pack((answer,)))
        if self.ending is None and not SYSTEM.has_proc:
            from ctxboxd.supervisor.psutil_listing import PsutilListing

            await trio.to_thread.run_sync(PsutilListing().end_strays, self._scratch)
        self._gone = True


async def _copy(stream: trio.lowlevel.FdStream, sink: Sink) -> None:
    """It is cancelled only once the writers have stopped, so what is then in the pipe is the end of the output."""
    unwritten = b""
    try:
        while unwritten := await stream.receive_some(_PIPE_BYTES):
            if len(unwritten) < _SHORT_OUTPUT:
                await trio.sleep(_HOLD_SECONDS)
            with trio.CancelScope(shield=True):
                data, unwritten = unwritten, b""
                await sink.write(data)
    finally:
        sink.hold(unwritten)
        with suppress(OSError):
            for _ in range(_MOST_LAST_PIECES):
                if data := os.read(stream.fileno(), _PIPE_BYTES):
                    sink.hold(data)


class Launcher:
    """The daemon's handle on the launcher process, which is started again if it dies."""

    def __init__(self, cgroups: str) -> None:
        # The folder in which jobs get their cgroups, or "" where none is delegated.
        self.cgroups = cgroups
        self._link: trio.socket.SocketType | None = None
        self._process: trio.Process | None = None
        self._turn = trio.Lock()

    async def start(self, spec: LaunchSpec, extra: dict[int, int] | None = None) -> SandboxProcess:
        """`extra` maps descriptor numbers in the job to ours. They stay the caller's to close."""
        with ExitStack() as far_ends, ExitStack() as on_error:
            control, far_control = _socket_pair(on_error, far_ends)
            orders, far_orders = _socket_pair(on_error, far_ends)
            stdout, far_stdout = _pipe(on_error, far_ends)
            stderr, far_stderr = _pipe(on_error, far_ends)
            await self._request([far_control, far_orders], {1: far_stdout, 2: far_stderr, **(extra or {})})
            on_error.pop_all()
        process = SandboxProcess(control, orders, stdout, stderr, spec.scratch)
        try:
            await process.send(pack(spec._replace(cgroups=self.cgroups)))
        except BaseException as error:
            await process.close()
            if isinstance(error, trio.BrokenResourceError):
                raise Refusal(
                    "The job could not be started: the system is short of processes or memory."
                ) from None
            raise
        return process

    async def capture(self, spec: LaunchSpec, seconds: float) -> Captured:
        """Runs one of ctxbox's own short commands to its end."""
        stdout, stderr = MemorySink(), MemorySink()
        process = await self.start(spec)
        try:
            outcome = await process.follow(stdout, stderr, seconds)
        finally:
            await process.close()
        return outcome.exit_code, stdout.text, stderr.text or ("it timed out" if outcome.timed_out else "")

    async def warm_up(self) -> trio.socket.SocketType:
        async with self._turn:
            if self._link is None or self._process is None or self._process.poll() is not None:
                self.close()
                near, far = socket.socketpair()
                with far:
                    argv = isolated_python("ctxboxd.supervisor.launcher", "ctxbox", "psutil")
                    self._process = await trio.lowlevel.open_process(
                        argv, stdin=far, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True
                    )
                self._link = trio.socket.from_stdlib_socket(near)
            return self._link

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    async def _request(self, supervisors: list[int], passed: dict[int, int]) -> None:
        link = await self.warm_up()
        descriptors = array.array("i", [*supervisors, *passed.values()])
        async with self._turn:
            numbers = bytes(passed.keys()).ljust(HIGHEST_FD, b"\0")
            await link.sendmsg([numbers], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])
            if not SYSTEM.keeps_sockets_in_flight:
                with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await link.recv(1)


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, int]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far).fileno()


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[int, int]:
    """Each end is closed by its stack."""
    near, far = os.pipe()
    reading.callback(os.close, near)
    writing.callback(os.close, far)
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(near, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return near, far
