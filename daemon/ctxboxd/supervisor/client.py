"""The daemon's side of the launcher and of each supervisor: it starts a sandbox and follows it to its end."""

import array
import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, NamedTuple, Protocol

import trio

from ctxbox.system import SYSTEM
from ctxboxd.supervisor.cgroup import cgroup_of
from ctxboxd.supervisor.messages import (
    HIGHEST_FD,
    KILLED,
    Answer,
    Begin,
    ExitReport,
    Freeze,
    LaunchSpec,
    Pause,
    Request,
    Signal,
    encode,
    take_message,
)
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.installation import PACKAGE_PARENT, UPGRADED, folder_of, isolated_python, was_upgraded
from ctxboxd.support.safe_path import remove_tree

_LAUNCHER = isolated_python("ctxboxd.supervisor.launcher", PACKAGE_PARENT, folder_of("ctxbox"), folder_of("psutil"))
MAX_PASSED_SOCKETS = 16
_PIPE_BYTES = 1 << 18
_CLEANUP_SECONDS, _REPLY_SECONDS, _RETRY_SECONDS = 5, 60, 0.02
_MAX_FINAL_READS = 8
# How a script is asked to end before it is killed: each signal, and the seconds that it then has.
GRACE = ((signal.SIGINT, 2), (signal.SIGTERM, 1))
# Most scripts end right after they print. Short output therefore waits a moment, so that it can be stored
# together with the run, which saves a trip to a thread.
_SHORT_OUTPUT_BYTES, _SHORT_OUTPUT_SECONDS = 4096, 0.005

# Answers a question of one of the supervisor's handlers. It is called in a thread.
Answerer = Callable[[object], object]


class Sink(Protocol):
    """Takes one stream of a job's output."""

    async def write(self, data: bytes) -> object: ...

    def hold(self, data: bytes) -> None:
        """Takes the end of the output without waiting for anything."""


class Outcome(NamedTuple):
    """How a script ended, as the daemon saw it."""

    exit_code: int
    timed_out: bool = False
    # The key under `limits` that the job exceeded, or "".
    exceeded: str = ""
    # Whether the supervisor was killed, and the job with it.
    is_lost: bool = False


TIMED_OUT = Outcome(124, timed_out=True)


class Captured(NamedTuple):
    """The result of one of ctxbox's own short commands."""

    exit_code: int
    stdout: str
    stderr: str


class Launcher:
    """The daemon's handle on the launcher process, which is started again if it dies."""

    def __init__(self, cgroups: str, handler_modules: Sequence[str] = ()) -> None:
        """`cgroups` is the folder in which jobs get their cgroups, or "" where none is delegated."""
        self.cgroups, self._handler_modules = cgroups, handler_modules
        self._socket: trio.socket.SocketType | None = None
        self._process: trio.Process | None = None
        self._lock = trio.Lock()

    async def start(self, spec: LaunchSpec, extra: dict[int, int] | None = None) -> "SandboxProcess":
        """Starts a sandbox. `extra` maps descriptor numbers in the job to ours, which stay the caller's to close."""
        with ExitStack() as far_ends, ExitStack() as on_error:
            control, far_control = _socket_pair(on_error, far_ends)
            requests, far_requests = _socket_pair(on_error, far_ends)
            stdout, far_stdout = pipe(on_error, far_ends)
            stderr, far_stderr = pipe(on_error, far_ends)
            # The numbers are padded with zeros on their way, so descriptor 0 must not come last.
            passed = dict(sorted({1: far_stdout, 2: far_stderr, **(extra or {})}.items()))
            await self._fork_supervisor([far_control, far_requests], passed)
            on_error.pop_all()
        spec = spec._replace(cgroups=self.cgroups)
        process = SandboxProcess(control, requests, stdout, stderr, spec)
        try:
            await process.send(spec)
        except BaseException as error:
            await process.close()
            if isinstance(error, trio.BrokenResourceError):
                raise Refusal("The job could not be started: the system is short of processes or memory.") from None
            raise
        return process

    async def capture(self, spec: LaunchSpec, seconds: float) -> Captured:
        """Runs one of ctxbox's own short commands to its end."""
        stdout, stderr = _MemorySink(), _MemorySink()
        process = await self.start(spec)
        try:
            outcome = await process.follow(stdout, stderr, seconds, Begin())
        finally:
            await process.close()
        return Captured(outcome.exit_code, stdout.text, stderr.text or ("it timed out" if outcome.timed_out else ""))

    async def ensure_running(self) -> trio.socket.SocketType:
        async with self._lock:
            if self._socket is None or self._process is None or self._process.poll() is not None:
                # A launcher of another version could misread what confines a job.
                if self._process is not None and await trio.to_thread.run_sync(was_upgraded):
                    raise Refusal(UPGRADED)
                self.close()
                near, far = socket.socketpair()
                with far:
                    argv = [*_LAUNCHER, *self._handler_modules]
                    self._process = await trio.lowlevel.open_process(
                        argv, stdin=far, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True
                    )
                self._socket = trio.socket.from_stdlib_socket(near)
            return self._socket

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    async def _fork_supervisor(self, its_sockets: list[int], passed: dict[int, int]) -> None:
        launcher = await self.ensure_running()
        descriptors = array.array("i", [*its_sockets, *passed.values()])
        async with self._lock:
            numbers = bytes(passed.keys()).ljust(HIGHEST_FD, b"\0")
            await launcher.sendmsg([numbers], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])
            if not SYSTEM.keeps_sockets_in_flight:
                with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await launcher.recv(1)


class SandboxProcess:
    """A sandbox that has been started. Whoever holds one must call `close`, which ends all of its processes."""

    def __init__(
        self, control: socket.socket, requests: socket.socket, stdout: int, stderr: int, spec: LaunchSpec
    ) -> None:
        self.supervisor = SupervisorClient(requests)
        # This comes once every process of the job is gone, unless the supervisor is killed.
        self.report: ExitReport | None = None
        # While `follow` runs, this scope's deadline is the script's timeout.
        self.time_limit = trio.CancelScope()
        self._scratch, self._cgroup = spec.scratch, cgroup_of(spec)
        self._control = trio.socket.from_stdlib_socket(control)
        self._stdout, self._stderr = trio.lowlevel.FdStream(stdout), trio.lowlevel.FdStream(stderr)
        self._received = bytearray()
        self._answerer: Answerer | None = None
        self._is_gone = self._is_lost = False

    async def send(self, message: object) -> None:
        await trio.SocketStream(self._control).send_all(encode(message))

    async def freeze(self) -> None:
        """Stops all of its processes until `follow`."""
        await self.send(Freeze())

    def has_ended(self) -> bool:
        return self._is_gone or self._control.is_readable()

    async def follow(
        self, stdout: Sink, stderr: Sink, seconds: float, begin: Begin, answerer: Answerer | None = None
    ) -> Outcome:
        """Begins the script, and copies its output until it ends. After `seconds`, or if cancelled, it ends it."""
        await self._begin(begin, answerer)
        async with copying((self._stdout, stdout), (self._stderr, stderr)):
            self.time_limit.relative_deadline = seconds
            try:
                with self.time_limit:
                    await self._wait_for_report()
            finally:
                with trio.CancelScope(shield=True):
                    await self._ask_to_end()
                    await self._end()
        return TIMED_OUT if self.time_limit.cancelled_caught else self.outcome

    async def follow_call(
        self, stdout: Sink, stderr: Sink, begin: Begin, answerer: Answerer, call: Callable[[], Awaitable[bool]]
    ) -> ExitReport | None:
        """Copies a session's output during `call`, which returns whether the interpreter is ready for another.

        Returns the supervisor's report if the session is now paused, and None if it has ended. Don't cancel this.
        """
        report = None
        calling, listening = trio.CancelScope(), trio.CancelScope()

        async def listen() -> None:
            with listening:
                await self._wait_for_report()
            calling.cancel()

        await self._begin(begin, answerer)
        async with copying((self._stdout, stdout), (self._stderr, stderr)):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listen)
                with calling:
                    report = await self.supervisor.pause() if await call() else None
                listening.cancel()
            if report is None or self._is_gone:
                report = None
                await self._end()
        return report

    async def answer_until_gone(self, answerer: Answerer) -> str:
        """Serves a sandbox whose runs have their own output. Returns what the sandbox itself printed as errors."""
        self._answerer, complaints = answerer, _MemorySink()
        async with copying((self._stderr, complaints)):
            await self._wait_for_report()
        return complaints.text

    @property
    def outcome(self) -> Outcome:
        if self.report is None:
            return Outcome(KILLED, is_lost=True)
        return Outcome(self.report.exit_code, exceeded=self.report.exceeded)

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            await self._end()
            if self._is_lost:
                self._is_lost = False
                await trio.to_thread.run_sync(_remove_remains, self._scratch, self._cgroup)
        self._is_gone = True
        for resource in (self._control, self.supervisor, self._stdout, self._stderr):
            resource.close()

    def stop(self) -> None:
        """Tells the supervisor to kill the job, without waiting for that."""
        self._answerer = None
        with logging_failure("stopping a job", errnos=(errno.ENOTCONN, errno.EBADF)):
            self._control.shutdown(socket.SHUT_WR)

    async def _begin(self, begin: Begin, answerer: Answerer | None) -> None:
        self._answerer = answerer
        with suppress(trio.BrokenResourceError):
            await self.send(begin)

    async def _ask_to_end(self) -> None:
        """Acts as Ctrl-C does, so that programs remove their locks and print what they have."""
        for number, seconds in GRACE:
            if self._is_gone:
                return
            with trio.move_on_after(seconds):
                async with trio.open_nursery() as nursery:
                    # The supervisor answers no request while it waits for the answer to a question of its own.
                    nursery.start_soon(self.supervisor.request, Signal(int(number)))
                    await self._wait_for_report()

    async def _end(self) -> None:
        if not self._is_gone:
            self.stop()
            with trio.move_on_after(_CLEANUP_SECONDS):
                await self._wait_for_report()

    async def _wait_for_report(self) -> None:
        """Answers the supervisor's questions until it sends its report or goes."""
        with suppress(ConnectionError):
            while self.report is None:
                if (message := take_message(self._received)) is None:
                    if not (more := await self._control.recv(_PIPE_BYTES)):
                        break
                    self._received += more
                elif isinstance(message, ExitReport):
                    self.report = message
                elif self._answerer:
                    # Without its answer, the supervisor would take no request.
                    with trio.CancelScope(shield=True), suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                        await self.send(Answer(await trio.to_thread.run_sync(self._answerer, message)))
        if self.report is None and not SYSTEM.has_proc:
            from ctxboxd.supervisor.psutil_listing import PsutilListing

            await trio.to_thread.run_sync(PsutilListing().kill_strays, self._scratch)
        self._is_gone, self._is_lost = True, self.report is None


class SupervisorClient:
    """Sends one supervisor requests, one at a time."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = trio.socket.from_stdlib_socket(channel)
        self._lock = trio.Lock()
        self.is_open = True

    async def pause(self) -> ExitReport | None:
        report: ExitReport | None = (await self.request(Pause()))[0]
        return report

    async def request(self, request: Request) -> tuple[Any, list[int]]:
        """Returns the answer's value and the descriptors that came with it. The value is None if the job has ended."""
        received, descriptors = bytearray(), array.array("i")
        async with self._lock:
            # The wait is shielded, and no request follows a timeout, so that no reply is taken for the next request's.
            with (
                trio.move_on_after(_REPLY_SECONDS, shield=True),
                logging_failure("a request to a supervisor", expected=(ConnectionError, trio.ClosedResourceError)),
            ):
                if not self.is_open:
                    return None, []
                await self._channel.send(encode(request))
                while (answer := take_message(received)) is None:
                    more, attached, _, _ = await self._channel.recvmsg(
                        1 << 16, socket.CMSG_SPACE(4 * MAX_PASSED_SOCKETS), getattr(socket, "MSG_CMSG_CLOEXEC", 0)
                    )
                    descriptors.frombytes(b"".join(data for _, _, data in attached))
                    if not more:
                        raise ConnectionResetError
                    received += more
                return answer.value, [*descriptors]
            self.is_open = False
        return None, []

    def close(self) -> None:
        self.is_open = False
        self._channel.close()


class _MemorySink:
    """Keeps the start of a stream."""

    data = b""

    async def write(self, data: bytes) -> None:
        self.hold(data)

    def hold(self, data: bytes) -> None:
        self.data += data[: _PIPE_BYTES - len(self.data)]

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@asynccontextmanager
async def copying(*pairs: tuple[trio.lowlevel.FdStream, Sink]) -> AsyncIterator[None]:
    """Copies each pipe into its sink for as long as the block lasts, even while that is being cancelled."""
    scopes = [trio.CancelScope(shield=True) for _ in pairs]
    async with trio.open_nursery() as nursery:
        for (stream, sink), scope in zip(pairs, scopes, strict=True):
            nursery.start_soon(_copy, stream, sink, scope)
        try:
            yield
        finally:
            for scope in scopes:
                scope.cancel()


async def _copy(stream: trio.lowlevel.FdStream, sink: Sink, scope: trio.CancelScope) -> None:
    """Once the scope is cancelled, this takes what is left in the pipe. A sink may refuse more with BrokenPipeError."""
    unwritten = b""
    try:
        with scope:
            while unwritten := await stream.receive_some(_PIPE_BYTES):
                if len(unwritten) < _SHORT_OUTPUT_BYTES:
                    await trio.sleep(_SHORT_OUTPUT_SECONDS)
                with trio.CancelScope(shield=True):
                    data, unwritten = unwritten, b""
                    await sink.write(data)
    except BrokenPipeError:
        stream.close()
    finally:
        sink.hold(unwritten)
        with logging_failure("reading the end of a job's output", expected=(BlockingIOError,), errnos=(errno.EBADF,)):
            for _ in range(_MAX_FINAL_READS):
                if data := os.read(stream.fileno(), _PIPE_BYTES):
                    sink.hold(data)


def _remove_remains(scratch: str, cgroup: str) -> None:
    """Cleans up for a supervisor that was killed. The launcher may still be killing its job."""
    deadline = time.monotonic() + _CLEANUP_SECONDS
    for path, remove in ((cgroup, os.rmdir), (scratch, remove_tree)):
        while os.path.exists(path) and time.monotonic() < deadline:
            with logging_failure("cleaning up after a supervisor", errnos=(errno.EBUSY, errno.ENOTEMPTY, errno.ENOENT)):
                remove(path)
            time.sleep(_RETRY_SECONDS)


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, int]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far).fileno()


def pipe(reading: ExitStack, writing: ExitStack) -> tuple[int, int]:
    """Returns both ends of a new pipe. Each is closed by its stack."""
    near, far = os.pipe()
    reading.callback(os.close, near)
    writing.callback(os.close, far)
    if sys.platform == "linux":
        # The kernel says EPERM once a user's pipes have grown to their limit.
        with logging_failure("enlarging a pipe", expected=(PermissionError,)):
            fcntl.fcntl(near, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return near, far
