"""A running sandbox with all that it holds, and the Runner that runs one script in it."""

import math
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import BinaryIO

import trio

from ctxbox.system import SYSTEM
from ctxboxd.git_relay.relay import GitRelay
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.standby import Standby
from ctxboxd.languages.language import Launch
from ctxboxd.network.gateway import Gateway
from ctxboxd.network.ports import JobServer, Loopback
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.pictures import Picture
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK
from ctxboxd.sandbox.plan import Hidden, Scratch
from ctxboxd.supervisor.client import Answerer, Outcome, SandboxProcess, Sink
from ctxboxd.supervisor.messages import HOLD_FD, Begin, ExitReport, LaunchSpec
from ctxboxd.support import disk
from ctxboxd.support.decoding import decode
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import inode_of
from ctxboxd.support.safe_path import remove_tree

# A browser has this long to take what a server sent before it ended.
_DRAIN_SECONDS = 2
_MASK_CHECK_SECONDS = 0.1
_MAX_FILES_HELD_OPEN = 64
_MAX_ENV_VALUE_BYTES = 100_000
_MAX_FILE_CONTENT_BYTES = 100 << 20


class Runner:
    """Runs one script in a sandbox of its own. Its subclasses use a session's, or a conversation's.

    A job calls the public methods in the order in which they are written here.
    """

    sandbox: "Sandbox"
    # Whether the job waits in the queue.
    takes_slot = True
    # Whether the script's errors go into its standard output.
    has_one_stream = False

    def __init__(self, resources: JobResources) -> None:
        self._resources = resources
        # Set if the request has `ports`.
        self.server: JobServer | None = None
        # The supervisor's report, once the script has ended in any way.
        self.report: ExitReport | None = None
        # Whether the script was ended on request, by something other than its job.
        self.was_stopped = False
        self.notes: list[Note] = []
        # The pictures that the script showed. Only a session has any.
        self.pictures: list[Picture] = []

    async def wait_for_turn(self, request: Request, clean_up: AsyncExitStack) -> bool:
        """Waits until the script may use its sandbox. Returns whether it had to wait."""
        return False

    def scripts_to_check(self, request: Request) -> list[tuple[str, str | None]]:
        """Returns each text that the rules must allow, with the directory in which it starts."""
        return [(request.code, request.start_directory)]

    def find_setup(self, request: Request, check_script: Callable[[], None]) -> Setup:
        """Returns the setup for a script that the rules allow. Call this from a thread."""
        check_script()
        return self._resources.preparer.prepare(request)

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        """Gets the sandbox ready. Returns the setup that the script really has. Call this from a thread."""
        if setup.request.ports:
            self.server = self._claim_ports(setup)
            clean_up.callback(self._release_ports)
        self.sandbox = Sandbox(setup, self._resources, clean_up)
        self.notes += self.sandbox.input_notes
        return setup

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        """Runs the script to its end. `begin` and `answerer` are as in `SandboxProcess.follow`."""
        return await self.run_alone(capture, (capture.stdout, capture.stderr), begin, answerer)

    async def run_alone(
        self,
        capture: Capture,
        sinks: tuple[Sink, Sink],
        begin: Begin,
        answerer: Answerer,
        stdin: BinaryIO | None = None,
    ) -> Outcome:
        sandbox, record = self.sandbox, capture.run.record
        seconds = record.timeout / 1000 or math.inf
        process = await sandbox.start(record.id if record.background else "", {0: stdin} if stdin else {})
        self._resources.standbys.job_started(sandbox.setup)
        try:
            async with trio.open_nursery() as publishing:
                if self.server and not self.server.has_open_network:
                    self.server.supervisor = process.supervisor
                if self.server and not self.server.is_on_host:
                    listed = partial(self._resources.ports_to_publish, sandbox.setup.request.scope)
                    publishing.start_soon(self.server.keep_published, listed)
                async with trio.open_nursery() as nursery:
                    await sandbox.serve(nursery)
                    sandbox.masks.watch(nursery, process)
                    outcome = await process.follow(*sinks, seconds, begin, answerer)
                    nursery.cancel_scope.cancel()
                self._release_ports()
                publishing.cancel_scope.relative_deadline = _DRAIN_SECONDS
        finally:
            await process.close()
            self.report = process.report
            # This comes before the run is stored, since whoever waits for that may ask for the ports at once.
            self._release_ports()
        self._resources.standbys.job_ended(sandbox.setup)
        return outcome

    @property
    def time_limit(self) -> trio.CancelScope:
        """The scope whose deadline is the running script's timeout."""
        assert self.sandbox.process
        return self.sandbox.process.time_limit

    def _claim_ports(self, setup: Setup) -> JobServer:
        has_open_network = setup.plan.network == "allow" or setup.plan.opens_loopback
        if not setup.has_own_servers and not has_open_network:
            if SYSTEM.shares_loopback:
                raise Refusal("On macOS a script can serve on a port only after the user runs `ctxbox allow loopback`.")
            cause = f" here, as {setup.backend.network_obstacle}" if setup.backend.network_obstacle else ""
            raise Refusal(
                f"`ports` needs the bubblewrap backend, since {setup.backend.name} can't give a job servers of "
                f"its own{cause}. See `ctxbox doctor`. {OR_OPEN_THE_NETWORK}."
            )
        scope = setup.request.scope
        server = JobServer(setup.request.ports, not setup.has_own_loopback, has_open_network)
        claim, publish = self._resources.networks.claim, scope.settings.sandbox.publish_ports
        trio.from_thread.run_sync(claim, scope.workspace.key, server, publish, setup.forwarded_ports)
        return server

    def _release_ports(self) -> None:
        if self.server:
            self._resources.networks.release(self.server)


class Sandbox:
    """The sandbox of one job or one session. What it acquires goes on `clean_up`.

    Make it in a thread, which takes a standby or prepares a new one. Then call `start` and `serve`.
    """

    scratch: Scratch

    def __init__(self, setup: Setup, resources: JobResources, clean_up: AsyncExitStack) -> None:
        self.setup = setup
        self._resources = resources
        self._clean_up = clean_up
        self._project = setup.request.scope.workspace.key
        # Only a mount can come off its file; the other backends hide by rule.
        self.masks = MaskWatcher(setup.plan.hidden if setup.backend.has_namespaces else (), clean_up)
        self.gateway: Gateway | None = None
        self.git_relay: GitRelay | None = None
        self.process: SandboxProcess | None = None
        self.loopback: Loopback | None = None
        # What a standby's own start did to protected files.
        self.standby_notes: list[Note] = []
        self.input_notes: list[Note] = []
        # Closing this lets the script begin, once the project's servers have their ports in the sandbox.
        self._hold: socket.socket | None = None
        # The sockets that the sandbox inherits, by their descriptor number there.
        self._inherited: dict[int, socket.socket] = {}
        self._origin = self._take_standby() or self._prepare_new()
        if setup.plan.tmp and not setup.request.is_shell:
            clean_up.callback(resources.used_tmp.__setitem__, setup.plan.tmp, setup.request.scope.data)

    async def start(self, name: str, inherited: dict[int, socket.socket | BinaryIO]) -> SandboxProcess:
        """Starts the sandbox's processes. Hints use `name` for a sandbox that outlasts a call; otherwise it is ""."""
        if isinstance(self._origin, Standby):
            self.process = self._origin.process
        else:
            sockets = self._inherited | inherited
            descriptors = {number: end.fileno() for number, end in sockets.items()}
            self.process = await self._resources.launcher.start(self._origin, descriptors)
        self._clean_up.push_async_callback(self.process.close)
        if self.setup.has_own_servers:
            own_ports = {*self.setup.request.ports, *self.setup.forwarded_ports}
            self.loopback = Loopback(
                self._project, name, self.process.supervisor, own_ports, not self.setup.has_own_loopback
            )
            self._clean_up.enter_context(self._resources.networks.joined(self.loopback))
        return self.process

    async def serve(self, nursery: trio.Nursery) -> None:
        """Connects the sandbox to what it may reach, for as long as the nursery lasts, and lets its script begin."""
        if self.gateway:
            nursery.start_soon(
                self.gateway.serve, self.setup.request.scope.caller.env, self._connect_to_server, self._pass_to_server
            )
        if self.git_relay:
            scope, resources = self.setup.request.scope, self._resources
            nursery.start_soon(self.git_relay.serve, scope, resources.scopes, resources.launcher, resources.scratch)
        if self.loopback:
            await nursery.start(self._resources.networks.link, self.loopback)
        if self._hold:
            self._hold.close()
        if isinstance(self._origin, Standby):
            self._origin.release()

    def forget_traffic(self) -> None:
        """Clears what hints are made from, so that the sandbox's next script isn't told of an earlier one's."""
        if self.gateway:
            self.gateway.traffic.clear()
        if self.git_relay:
            self.git_relay.failures.clear()
        if self.loopback:
            self.loopback.unanswered.clear()

    def _take_standby(self) -> Standby | None:
        request, standbys = self.setup.request, self._resources.standbys
        if request.session or request.is_shell or (standby := standbys.take(self.setup)) is None:
            return None
        self._clean_up.push_async_callback(standbys.close, standby)
        if not os.path.isdir(standby.scratch.inputs):  # It was deleted while the standby waited.
            return None
        self.standby_notes, self.scratch, self.gateway = standby.notes, standby.scratch, standby.gateway
        self.git_relay = standby.git_relay
        launch, file_env = self._write_inputs()
        if request.path:
            standby.add_variables(launch.env | file_env)
        return standby

    def _prepare_new(self) -> LaunchSpec:
        with self._resources.scratch.new() as self.scratch:
            self._clean_up.push_async_callback(self._remove_if_never_started)
            launch, file_env = self._write_inputs()
            self.gateway = self.setup.new_gateway()
            if self.gateway:
                self._inherited = self.gateway.passed()
                self._clean_up.callback(self.gateway.close)
            if self.setup.relayed_git:
                self.git_relay = GitRelay(self.setup.relayed_git, self.scratch)
                self._clean_up.callback(self.git_relay.close)
            if self.setup.has_own_servers and self._resources.networks.servers(self._project):
                self._hold, self._inherited[HOLD_FD] = map(self._clean_up.enter_context, socket.socketpair())
            return self.setup.spec(self.scratch, launch, file_env, self.gateway, is_held=bool(self._hold))

    def _write_inputs(self) -> tuple[Launch, dict[str, str]]:
        """Writes the script and its input file. Returns the launch, and the variables that describe that file."""
        request = self.setup.request
        values = self._copy_input_file(request) if request.path else {}
        env, value_files = {}, {}
        for name, value in values.items():
            # A character takes up to four bytes.
            if len(value) * 4 < _MAX_ENV_VALUE_BYTES and "\0" not in value:
                env[name] = value
            if request.language.mentions(request.code, name):
                value_files[name] = f"{self.scratch.inputs}/{name}.txt"
                with open(value_files[name], "wb") as file:
                    file.write(value.encode(errors="replace"))
        launch = self.setup.launch_in(self.scratch, value_files)
        write_files(launch.files)
        return launch, env

    def _copy_input_file(self, request: Request) -> dict[str, str]:
        """Copies in the file of a ctx_execute_file, if the rules allow. Returns FILE, FILE_PATH and FILE_CONTENT."""
        path = request.scope.absolute_path(request.path or "", request.cwd)
        gate = self._resources.scopes.read_gate(request.scope)
        extension = re.search(r"(\.[A-Za-z0-9_+-]{1,12}){0,2}$", os.path.basename(path))
        copy = f"{self.scratch.inputs}/input{extension[0] if extension else ''}"
        with gate.open(path) as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)

        values = {"FILE": copy, "FILE_PATH": path}
        if request.language.mentions(request.code, "FILE_CONTENT"):
            if os.path.getsize(copy) > _MAX_FILE_CONTENT_BYTES:
                raise Refusal(f"{path} is over 100 MB, too large for FILE_CONTENT. Read $FILE as a stream instead.")
            with open(copy, "rb") as file:
                values["FILE_CONTENT"], encoding, _ = decode(file.read(), request.encoding)
            if encoding and not request.encoding:
                text = f"FILE_CONTENT was read as {encoding}; `encoding` overrides that"
                self.input_notes.append(Note("note", text, is_aside=True))
        return values

    async def _remove_if_never_started(self) -> None:
        """Removes the scratch folder. Once the job has started, its supervisor does that."""
        if self.process is None:
            with trio.CancelScope(shield=True), logging_failure("removing a scratch folder", (FileNotFoundError,)):
                await trio.to_thread.run_sync(remove_tree, self.scratch.root)

    async def _connect_to_server(self, port: int) -> trio.SocketStream | None:
        server = self._resources.networks.servers(self._project).get(port)
        return await server.connect(port) if server and not server.has_open_network else None

    async def _pass_to_server(self, port: int, client: trio.SocketStream) -> None:
        assert self.loopback
        await self._resources.networks.pass_on(self.loopback, port, client)


class MaskWatcher:
    """Notices when a hidden file is replaced by rename, as editors save. The mount that masks it then comes off."""

    def __init__(self, hidden: Iterable[Hidden], clean_up: AsyncExitStack) -> None:
        self._hidden = [item for item in hidden if item.inode]
        hold_open([item.path for item in self._hidden], clean_up)
        # The first file that was found to be replaced.
        self.uncovered: str | None = None

    def is_any_off(self) -> bool:
        """Looks at the files again. Call this from a thread."""
        replaced = (item.path for item in self._hidden if inode_of(item.path) not in (item.inode, None))
        self.uncovered = self.uncovered or next(replaced, None)
        return self.uncovered is not None

    def watch(self, nursery: trio.Nursery, process: SandboxProcess) -> None:
        """Kills the job if a mask comes off while the nursery lasts."""
        if self._hidden:
            nursery.start_soon(self._stop_when_off, process)

    async def _stop_when_off(self, process: SandboxProcess) -> None:
        while not self.uncovered:
            await trio.sleep(_MASK_CHECK_SECONDS)
            await trio.to_thread.run_sync(self.is_any_off)
        process.stop()


def hold_open(paths: list[str], clean_up: AsyncExitStack) -> None:
    """Keeps the first few paths open, so that a file which replaces one can't reuse its inode number."""
    for path in paths[:_MAX_FILES_HELD_OPEN]:
        with logging_failure("holding a hidden or protected file open", expected=UNREADABLE):
            clean_up.callback(os.close, os.open(path, getattr(os, "O_PATH", os.O_NONBLOCK)))


def write_files(files: dict[str, str]) -> None:
    for path, content in files.items():
        disk.make_folders(os.path.dirname(path))
        with open(path, "wb") as file:
            file.write(os.fsencode(content))
            if content.startswith("#!"):
                os.fchmod(file.fileno(), 0o700)
