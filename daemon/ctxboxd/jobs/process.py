"""The daemon's end of the launcher: starts a sandboxed process and sees it to its end."""

import array
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Protocol

import trio
from msgspec import Struct

from ctxbox.system import SYSTEM
from ctxboxd.jobs.orders import Orders
from ctxboxd.launcher.command import isolated_python
from ctxboxd.launcher.spec import BEGIN, FREEZE, HIGHEST_FD, KILLED, Ending, Spec, pack, unpack
from ctxboxd.sandbox.scratch import Captured
from ctxboxd.support.errors import Refusal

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


class Process:
    """A started sandbox. Whoever holds one must call `close`, which ends its whole tree."""

    def __init__(
        self, control: socket.socket, orders: socket.socket, stdout: int, stderr: int, scratch: str
    ) -> None:
        self.orders, self._scratch = Orders(orders), scratch
        self._control = trio.socket.from_stdlib_socket(control)
        self._streams = trio.lowlevel.FdStream(stdout), trio.lowlevel.FdStream(stderr)
        self._heard = bytearray()
        # It comes once every process of the job is gone, unless the supervisor is killed.
        self.ending: Ending | None = None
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
    ) -> Ending | None:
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
                    self.ending = Ending(*message)
                elif self._answer:
                    answer = await trio.to_thread.run_sync(self._answer, *message)
                    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                        await self.send(pack((answer,)))
        if self.ending is None and not SYSTEM.has_proc:
            from ctxboxd.launcher.psutil_listing import PsutilListing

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

    async def start(self, spec: Spec, extra: dict[int, int] | None = None) -> Process:
        """`extra` maps descriptor numbers in the job to ours. They stay the caller's to close."""
        with ExitStack() as far_ends, ExitStack() as on_error:
            control, far_control = _socket_pair(on_error, far_ends)
            orders, far_orders = _socket_pair(on_error, far_ends)
            stdout, far_stdout = _pipe(on_error, far_ends)
            stderr, far_stderr = _pipe(on_error, far_ends)
            await self._request([far_control, far_orders], {1: far_stdout, 2: far_stderr, **(extra or {})})
            on_error.pop_all()
        process = Process(control, orders, stdout, stderr, spec.scratch)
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

    async def capture(self, spec: Spec, seconds: float) -> Captured:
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
                    argv = isolated_python("ctxboxd.launcher.main", "ctxbox", "psutil")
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
