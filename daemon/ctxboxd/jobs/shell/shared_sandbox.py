"""One sandbox in which any number of a conversation's commands run, at once or in turn.

Its first program is `supervisor/spawner.py`. Each command has a key, by which the supervisor tells their runs apart.
"""

import array
import marshal
import math
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import trio

from ctxboxd.jobs.fixed_settings import FixedSettings
from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Sandbox
from ctxboxd.network.ports import JobServer, ports_listening_in
from ctxboxd.supervisor.client import GRACE, Answerer, SandboxProcess
from ctxboxd.supervisor.messages import GATE_FD, Begin, CloseRun, ExitReport, OpenRun, Signal
from ctxboxd.supervisor.spawner import LENGTH_BYTES, Spawn
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable, shorten

_IDLE_SECONDS, _START_SECONDS = 600, 30
_PORT_CHECK_SECONDS, _EXIT_CHECK_SECONDS = 1, 0.02
_SPAWNERS_LINE = re.compile(rb"(\d{1,9})(?: (-?\d{1,3}))?\n")
# The spawner sends this key when it is ready.
_SPAWNER = 0


@dataclass
class FirstProcess:
    """What the spawner has said of a command's shell. Both events are also set when the sandbox ends."""

    started: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)
    # A signal is a negative code. It stays None if the sandbox ended first.
    exit_code: int | None = None


class SharedSandbox:
    """`run` owns the sandbox. It ends once it has long had no user, or at once if it is retired too."""

    sandbox: Sandbox
    process: SandboxProcess

    def __init__(self, setup: Setup, resources: JobResources, name: str) -> None:
        self.setup, self.name = setup, name
        self.ended = trio.Event()
        # A new event takes the place of this one each time that a command ends.
        self.command_ended = trio.Event()
        self.users = 0
        self._resources = resources
        # The settings of its latest command.
        self._scope = setup.request.scope
        self._is_retired = False
        self._lifetime = trio.CancelScope()
        self._keys = count(_SPAWNER + 1)
        self._first_processes = {_SPAWNER: FirstProcess()}
        # A new process can be given to its run only while commands start one at a time.
        self.starting = trio.Lock()
        self._answerer: Answerer = lambda _: None
        self._servers: dict[int, JobServer] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with AsyncExitStack() as clean_up:
            clean_up.callback(self._note_end)
            await trio.to_thread.run_sync(self._build, clean_up, limiter=self._resources.threads)
            gate, far_gate = socket.socketpair()
            with far_gate:
                self._gate = clean_up.enter_context(trio.socket.from_stdlib_socket(gate))
                self.process = await self.sandbox.start(self.name, {GATE_FD: far_gate})
            async with trio.open_nursery() as self._nursery:
                await self.sandbox.serve(self._nursery)
                self.sandbox.masks.watch(self._nursery, self.process)
                self._nursery.start_soon(self._read_gate)
                self._nursery.start_soon(self._live, task_status)
                complaints = await self.process.answer_until_gone(lambda question: self._answerer(question))
                self._nursery.cancel_scope.cancel()
            if not self._first_processes[_SPAWNER].started.is_set():
                reason = shorten(printable(complaints.strip()), 300) or "it gave no reason"
                raise Refusal(f"The sandbox didn't start ({reason}). See `ctxbox doctor`.")

    @property
    def takes_commands(self) -> bool:
        return not (self._is_retired or self._lifetime.cancel_called or self.ended.is_set())

    def reason_to_replace(self, setup: Setup) -> str:
        """Returns why a command with this setup needs another sandbox, or "". Call this from a thread.

        The command must be one of its users already.
        """
        if self.sandbox.masks.is_any_off():
            return "a hidden file was replaced"
        if not os.path.isdir(self.sandbox.scratch.inputs):
            return "its scratch folder was deleted"
        if (setup.granted_files, setup.granted_folders) != (self.setup.granted_files, self.setup.granted_folders):
            return "a tool's login or settings changed"
        # A newly installed tool isn't worth the loss of a running process.
        is_outdated = self.users == 1 and setup.plan != self.setup.plan
        return self._fixed.change(setup) or ("the sandbox's plan changed" if is_outdated else "")

    async def retire(self) -> None:
        """Takes no more commands. What still runs goes on, and the next sandbox can reach its ports."""
        self._is_retired = True
        if not self.users:
            self._lifetime.cancel()
        elif not self.ended.is_set():
            await self._share_ports()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        self._lifetime.deadline = math.inf
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self._lifetime.deadline = trio.current_time() + (0 if self._is_retired else _IDLE_SECONDS)

    def new_key(self) -> int:
        return next(self._keys)

    async def open_run(self, key: int, begin: Begin, answerer: Answerer) -> None:
        self._answerer = answerer
        await self.process.supervisor.request(OpenRun(key, begin))

    async def spawn(
        self, command: Spawn, descriptors: list[int], setup: Setup, begin: Begin, answerer: Answerer
    ) -> FirstProcess:
        """Opens the command's run and starts it. `close_run` must follow, even if this is cancelled."""
        key, body = command[0], marshal.dumps(command)
        first = self._first_processes[key] = FirstProcess()
        self._scope = setup.request.scope
        if self.sandbox.gateway:
            self.sandbox.gateway.hosts[:] = setup.hosts
        with trio.CancelScope(shield=True):
            async with self.starting:
                await self.open_run(key, begin, answerer)
                with (
                    trio.move_on_after(_START_SECONDS),
                    suppress(OSError, trio.BrokenResourceError, trio.ClosedResourceError),
                ):
                    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
                    await self._gate.sendmsg([len(body).to_bytes(LENGTH_BYTES)], attached)
                    await trio.SocketStream(self._gate).send_all(body)
                    await first.started.wait()
                    return first
            # The spawner is dead, or a script has stopped it.
            self._lifetime.cancel()
            await self.ended.wait()
            first.ended.set()
        return first

    async def signal(self, key: int, number: int, is_for_first_only: bool = False) -> bool:
        """Signals a run's processes. Returns whether it has any."""
        return bool((await self.process.supervisor.request(Signal(int(number), key, is_for_first_only)))[0])

    async def end_processes(self, key: int) -> None:
        """Ends a run's processes as Ctrl-C would, and by force those that ignore it."""
        for number, seconds in (*GRACE, (signal.SIGKILL, 1)):
            with trio.move_on_after(seconds):
                # A process that `&` started ignores SIGINT, so that only waits for the command's own shell.
                has_any = await self.signal(key, number)
                if number == signal.SIGINT and has_any:
                    await self._first_processes[key].ended.wait()
                    continue
                while has_any:
                    await trio.sleep(_EXIT_CHECK_SECONDS)
                    has_any = await self.signal(key, number if number == signal.SIGKILL else 0)
                return

    async def close_run(self, key: int) -> ExitReport | None:
        """Returns the run's report, or None if the supervisor was killed."""
        report: ExitReport | None = (await self.process.supervisor.request(CloseRun(key)))[0]
        if report is None:
            self._lifetime.cancel()
            await self.ended.wait()
            if whole := self.process.report:
                report = ExitReport(whole.exit_code, whole.exceeded, 0, handler_reports=whole.of_runs.get(key, ()))
        if not report or not report.processes_left:
            del self._first_processes[key]
        self.command_ended.set()
        self.command_ended = trio.Event()
        return report

    async def end(self) -> None:
        self._lifetime.cancel()
        await self.ended.wait()

    async def listening_ports(self) -> set[int]:
        """Returns the ports on which its commands listen, where it may have servers of its own."""
        if not self.setup.has_own_servers or not self.users:
            return set()
        # The daemon listens in the sandbox too, for the project's servers and for the proxy.
        servers = self._resources.networks.servers(self._scope.workspace.key)
        taken = {*self.setup.forwarded_ports, *servers.keys() - self._servers.keys()}
        return await ports_listening_in(self.process.supervisor) - taken

    def _build(self, clean_up: AsyncExitStack) -> None:
        self._fixed = FixedSettings(self.setup, clean_up)
        self.sandbox = Sandbox(self.setup, self._resources, clean_up)

    def _note_end(self) -> None:
        self.ended.set()
        self.command_ended.set()
        for first in self._first_processes.values():
            first.started.set()
            first.ended.set()
        for server in self._servers.values():
            self._resources.networks.release(server)

    async def _read_gate(self) -> None:
        received = b""
        with suppress(OSError):
            while more := await self._gate.recv(4096):
                *lines, received = (received[-100:] + more).split(b"\n")
                for line in lines:
                    found = _SPAWNERS_LINE.fullmatch(line + b"\n")
                    if found and (first := self._first_processes.get(int(found[1]))):
                        first.started.set()
                        if found[2]:
                            first.exit_code = int(found[2])
                            first.ended.set()

    async def _live(self, task_status: trio.TaskStatus[None]) -> None:
        with self._lifetime:
            self._lifetime.relative_deadline = _START_SECONDS
            await self._first_processes[_SPAWNER].started.wait()
            task_status.started()
            while True:
                await trio.sleep(_PORT_CHECK_SECONDS)
                if self.users or self._servers:
                    await self._share_ports()
        self.process.stop()

    async def _share_ports(self) -> None:
        """Makes servers of the ports in sandbox.publishPorts, and of all once the next sandbox must reach them."""
        networks, project = self._resources.networks, self._scope.workspace.key
        wanted = await self.listening_ports()
        if wanted and not self._is_retired:
            wanted &= set(await trio.to_thread.run_sync(self._resources.ports_to_publish, self._scope))
        for port in self._servers.keys() - wanted:
            networks.release(self._servers.pop(port))
        for port in wanted - networks.servers(project).keys():
            server = self._servers[port] = JobServer((port,), is_on_host=not self.setup.has_own_loopback)
            server.name, server.supervisor = self.name, self.process.supervisor
            networks.add(project, server)
            if not server.is_on_host:
                self._nursery.start_soon(server.keep_published, lambda: self._resources.ports_to_publish(self._scope))
