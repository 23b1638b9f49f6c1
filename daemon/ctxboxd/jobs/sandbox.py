"""One sandbox and all that it holds, for one job or for a session's many."""

import os
import socket
from contextlib import AsyncExitStack, closing, suppress

import trio

from ctxboxd.jobs.inputs import Provided, provide_file
from ctxboxd.jobs.masks import Masks
from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.private_results import private_results
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.standby import Standby
from ctxboxd.languages.language import Launch
from ctxboxd.network.gateway import Gateway
from ctxboxd.network.ports import Loopback
from ctxboxd.runs.notes import Note
from ctxboxd.sandbox.denied_writes import DeniedPaths
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.sandbox.state.overlays import discard_writes
from ctxboxd.supervisor.client import SandboxProcess
from ctxboxd.supervisor.messages import HOLD_FD, LaunchSpec
from ctxboxd.support.safe_path import remove_tree


def write_files(files: dict[str, str]) -> None:
    for path, content in files.items():
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(content))


class Sandbox:
    """Make it in a thread, then `start` it and let it `serve`. What it acquires goes on `clean_up`."""

    scratch: Scratch

    def __init__(self, setup: Setup, shared: JobResources, clean_up: AsyncExitStack) -> None:
        self.setup, self._shared, self._clean_up = setup, shared, clean_up
        # Only a mount can come off its file; the other backends go by rule.
        mounted = setup.plan.hidden if setup.backend.has_namespaces else ()
        self.masks = clean_up.enter_context(closing(Masks(mounted)))
        self.gateway: Gateway | None = None
        self.process: SandboxProcess | None = None
        self.member: Loopback | None = None
        # What a standby's own start did to protected files.
        self.notes: list[Note] = []
        self.input_notes: list[str] = []
        # Closing it lets the script begin, once the project's servers have their ports in the sandbox.
        self._hold: socket.socket | None = None
        self._passed: dict[int, socket.socket] = {}
        self._origin = (not setup.request.session and self._take_standby()) or self._build()

    def _take_standby(self) -> Standby | None:
        if standby := self._shared.standbys.take(self.setup):
            self._clean_up.push_async_callback(self._shared.standbys.close, standby)
            if standby.has_its_folders():
                self.notes, self.scratch, self.gateway = standby.notes, standby.scratch, standby.gateway
                launch, variables = self._write_inputs()
                standby.add_variables(launch.env | variables if self.setup.request.path else {})
                return standby
        return None

    def _write_inputs(self) -> tuple[Launch, dict[str, str]]:
        """Gives the launch, and the environment variables that tell the script of its input file."""
        request, given = self.setup.request, Provided({}, {}, [])
        if request.path:
            given = provide_file(self._shared.scopes, request, self.scratch)
        self.input_notes = given.notes
        write_files((launch := self.setup.launch_in(self.scratch, given.variables)).files)
        return launch, given.env

    def _build(self) -> LaunchSpec:
        setup, shared, request = self.setup, self._shared, self.setup.request
        with shared.scratch.new() as self.scratch:
            self._clean_up.push_async_callback(self._remove_if_unused)
            launch, env = self._write_inputs()
            if gateway := setup.new_gateway():
                self.gateway, self._passed = gateway, gateway.passed()
                self._clean_up.callback(gateway.close)
            if setup.has_own_loopback and shared.networks.servers(request.scope.workspace.key):
                self._hold, self._passed[HOLD_FD] = map(self._clean_up.enter_context, socket.socketpair())
            return setup.spec(self.scratch, launch, env, self.gateway, is_held=bool(self._hold))

    async def _remove_if_unused(self) -> None:
        """Once the job has started, its supervisor removes the scratch folder, and its end the upper folders."""
        if self.process is None:
            with trio.CancelScope(shield=True), suppress(OSError):
                await trio.to_thread.run_sync(discard_writes, self.setup.plan.state, self.scratch)
                await trio.to_thread.run_sync(remove_tree, self.scratch.root)

    async def start(self, name: str, passed: dict[int, socket.socket] | None = None) -> SandboxProcess:
        """`name` is how hints call a sandbox that outlasts a call, and otherwise empty."""
        if isinstance(self._origin, Standby):
            self.process = self._origin.process
        else:
            numbers = {to: end.fileno() for to, end in (self._passed | (passed or {})).items()}
            self.process = await self._shared.launcher.start(self._origin, numbers)
        self._clean_up.push_async_callback(self.process.close)
        if self.setup.has_own_loopback:
            request = self.setup.request
            own_ports = {*request.ports, *self.setup.forwarded_ports}
            self.member = Loopback(request.scope.workspace.key, name, self.process.supervisor, own_ports)
            self._clean_up.enter_context(self._shared.networks.joined(self.member))
        return self.process

    async def serve(self, companions: trio.Nursery) -> None:
        """Connects it to what it may reach, for as long as the nursery lasts, and lets its script begin."""
        if self.gateway:
            companions.start_soon(self.gateway.serve, self.setup.request.scope.caller.env, self._to_server)
        if self.member:
            await companions.start(self._shared.networks.link, self.member)
        if self._hold:
            self._hold.close()
        if isinstance(self._origin, Standby):
            self._origin.release()

    async def _to_server(self, port: int) -> trio.SocketStream | None:
        server = self._shared.networks.servers(self.setup.request.scope.workspace.key).get(port)
        return await server.connect(port) if server and not server.is_on_host else None

    def keep_tool_state(self) -> list[str]:
        """Gives notes for the reply. While a process of the job may be left, its folders aren't safe to walk."""
        setup, state, ending = self.setup, self.setup.plan.state, self.process and self.process.report
        if not (state and ending):
            return []
        try:
            kept = self._shared.preparer.overlays.keep(
                state, self.scratch, setup.logins, ending.of_handler(DeniedPaths).removed_overlays
            )
        except OSError as error:
            return [
                f"warning: what the job wrote to tools' folders in HOME was not all kept: {error.strerror}"
            ]
        finally:
            self._shared.standbys.discard_later(state, self.scratch)
        return private_results(setup.request.scope.caller, setup.request.code, kept)
