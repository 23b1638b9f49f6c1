"""The runners of a shell's jobs: one for a command, and one for what that leaves running."""

import errno
import os
import select
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import cache
from typing import BinaryIO, NamedTuple, Protocol

import trio
from msgspec.structs import replace

from ctxbox.shell import ENDING_SIGNALS, STDERR, STDOUT
from ctxboxd.editors.shell_call import ShellCall
from ctxboxd.grants.allowance import Allowance
from ctxboxd.index.secret_values import mask_secrets
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner
from ctxboxd.jobs.shell.conversations import ConversationShell
from ctxboxd.jobs.shell.shared_sandbox import SharedSandbox
from ctxboxd.runs.capture import Capture, StreamWriter
from ctxboxd.runs.record import Note
from ctxboxd.sandbox import lasting_tmp
from ctxboxd.sandbox.backends.unconfined import Outside
from ctxboxd.supervisor.client import Answerer, Outcome, Sink, copying, pipe
from ctxboxd.supervisor.messages import Begin, Signal
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import write_atomically
from ctxboxd.support.masking import MASK
from ctxboxd.support.safe_path import UNREACHABLE, SafePath
from ctxboxd.support.text import printable

# In `make > >(tee log)`, the output comes a moment after the shell has ended.
_LATE_OUTPUT_SECONDS, _LATE_OUTPUT_CHECK_SECONDS = 0.3, 0.005
_LEFTOVER_CHECK_SECONDS = 0.25
_PATH_MAX = 4096


class Terminal(Protocol):
    """The caller's side of a command."""

    stdin: BinaryIO
    # Whether its two output streams are one file, in which their order must be kept.
    is_merged: bool
    # The command sets this once it has started.
    on_signal: Callable[[int], Awaitable[None]] | None

    async def send(self, stream: int, data: bytes) -> None:
        """Raises BrokenPipeError if nobody reads that stream any more."""

    def hurry(self) -> None:
        """Says that the command was stopped, so a caller that doesn't read may no longer hold it up."""


class ShellLaunch(NamedTuple):
    """How the caller started its shell."""

    call: ShellCall
    # The shell's path, or "" for bash.
    program: str
    # Those of its variables that the scope's caller lacks, such as any that aren't UTF-8.
    odd_variables: dict[str, str]
    umask: int


class _PassedOn:
    """A sink that gives the caller what the run's capture keeps, so with secrets masked."""

    def __init__(self, writer: StreamWriter, terminal: Terminal, stream: int) -> None:
        self._writer, self._terminal, self._stream = writer, terminal, stream
        self.hold = writer.hold

    async def write(self, data: bytes) -> None:
        await self._terminal.send(self._stream, await self._writer.write(data))

    async def flush(self) -> None:
        with logging_failure("passing on a command's output", (BrokenPipeError,)):
            await self._terminal.send(self._stream, await self._writer.flush())


def _has_writer(stream: trio.lowlevel.FdStream) -> bool:
    if stream.fileno() < 0:
        return False
    poller = select.poll()
    poller.register(stream, select.POLLIN)
    return not any(events & select.POLLHUP for _, events in poller.poll(0))


class ShellCommand(Runner):
    """Runs a command in its conversation's sandbox, or, if it is one of sandbox.outside, like any other job."""

    def __init__(
        self, resources: JobResources, shell: ConversationShell, launch: ShellLaunch, terminal: Terminal
    ) -> None:
        super().__init__(resources)
        self._shell, self._launch, self._terminal = shell, launch, terminal
        self._shared: SharedSandbox | None = None
        self._key = 0
        self.has_one_stream = terminal.is_merged
        # The signal that ended the command's shell, or 0.
        self.ending_signal = 0

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        if isinstance(setup.backend, Outside):
            return super().prepare(setup, clean_up, check_script)
        self._resources.scratch.make_parents()
        lasting_tmp.make_usable(self._shell.tmp if setup.backend.has_namespaces else self._shell.tmpdir)
        shared = self._shared = trio.from_thread.run(self._shell.sandbox_for, setup, clean_up)
        self.sandbox, self._key = shared.sandbox, shared.new_key()
        clean_up.callback(self.sandbox.forget_traffic)
        plan = replace(setup.plan, has_files_in_tmp=shared.setup.plan.has_files_in_tmp)
        self._setup = setup = replace(setup, plan=plan, secrets=tuple({*shared.setup.secrets, *setup.secrets}))
        call, scratch, scope = self._launch.call, self.sandbox.scratch, setup.request.scope
        if setup.backend.has_namespaces:
            named = lasting_tmp.paths_named_in(setup.request.code, setup.cwd)
            gate = cache(lambda: self._resources.scopes.read_gate(scope))
            self.notes += map(_note_on_copy, lasting_tmp.copy_in(named, shared.setup.plan, gate).items())
        if call.sourced and not os.path.exists(copy := f"{scratch.inputs}/{call.sourced.name}"):
            # To a shell, the usual mask would be a pattern.
            write_atomically(copy, os.fsencode(mask_secrets("", call.sourced.text).replace(MASK, "masked")))

        self._cwd_file = f"{scratch.tmp}/.cwd-{self._key}"
        program = self._launch.program or setup.runtime.program
        self._argv = [program, *call.arguments(scratch.inputs, self._cwd_file)]
        self._env = self._launch.odd_variables | setup.environment(
            scratch, setup.launch_in(scratch), self.sandbox.gateway
        )
        self._env |= setup.backend.variables(shared.setup.plan) | {
            "TMPDIR": "/tmp" if setup.backend.has_namespaces else self._shell.tmpdir,
            # The caller may know its directory by a link. The shell ignores a wrong value.
            "PWD": scope.caller.env.get("PWD", setup.cwd),
            "CTXBOX_SCRATCH": scratch.root,
        }
        return setup

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        stdout = _PassedOn(capture.stdout, self._terminal, STDOUT)
        stderr = _PassedOn(capture.stderr, self._terminal, STDERR)
        try:
            if self._shared:
                return await self._run_in(self._shared, capture, (stdout, stderr), begin, answerer)
            self._terminal.on_signal = self._signal
            return await self.run_alone(capture, (stdout, stderr), begin, answerer, self._terminal.stdin)
        except trio.Cancelled:
            self._terminal.hurry()
            raise
        finally:
            with trio.CancelScope(shield=True):
                await stdout.flush()
                await stderr.flush()

    async def _signal(self, number: int) -> None:
        is_for_first_only = number not in ENDING_SIGNALS
        if self._shared:
            async with self._shared.starting:
                await self._shared.signal(self._key, number, is_for_first_only)
        elif self.sandbox.process:
            await self.sandbox.process.supervisor.request(Signal(number, None, is_for_first_only))

    def last_directory(self) -> bytes:
        """Returns the line in which the editor's script noted its directory, or b"". Call this from a thread."""
        with logging_failure("reading a command's directory", errnos=(*UNREACHABLE, errno.EINVAL)):
            if self._shared:
                with SafePath(self._cwd_file) as entry, entry.open() as file:
                    entry.remove()
                    return file.read(_PATH_MAX)
        return b""

    async def _run_in(
        self, shared: SharedSandbox, capture: Capture, sinks: tuple[Sink, Sink], begin: Begin, answerer: Answerer
    ) -> Outcome | None:
        with ExitStack() as near_ends:
            with ExitStack() as far_ends, ExitStack() as on_error:
                pipes = [pipe(on_error, far_ends) for _ in range(1 if self.has_one_stream else 2)]
                on_error.pop_all()
                streams = [trio.lowlevel.FdStream(near) for near, _ in pipes]
                for stream in streams:
                    near_ends.callback(stream.close)
                command = self._key, self._argv, self._env, self._setup.cwd, self._launch.umask
                descriptors = [self._terminal.stdin.fileno(), pipes[0][1], pipes[-1][1]]
                self._terminal.on_signal = self._signal
                first = await shared.spawn(command, descriptors, self._setup, begin, answerer)
            self._terminal.stdin.close()
            try:
                async with copying(*zip(streams, sinks, strict=False)):
                    try:
                        await first.ended.wait()
                    except trio.Cancelled:
                        self._terminal.hurry()
                        with trio.CancelScope(shield=True):
                            await shared.end_processes(self._key)
                        raise
                    with trio.move_on_after(_LATE_OUTPUT_SECONDS):
                        while any(map(_has_writer, streams)):  # noqa: ASYNC110
                            await trio.sleep(_LATE_OUTPUT_CHECK_SECONDS)
            finally:
                with trio.CancelScope(shield=True):
                    self.report = await shared.close_run(self._key)
                    if self.report and self.report.processes_left:
                        await self._hand_over(shared, capture, streams, near_ends)
        if first.exit_code is None:
            return shared.process.outcome
        self.ending_signal = max(0, -first.exit_code)
        return Outcome(128 + self.ending_signal if self.ending_signal else first.exit_code)

    async def _hand_over(
        self, shared: SharedSandbox, capture: Capture, streams: list[trio.lowlevel.FdStream], near_ends: ExitStack
    ) -> None:
        """Gives what is left running a job of its own. That begins before this one ends, so no write is unwatched."""
        record = capture.run.record
        request = replace(self._setup.request, code="", label=f"left running by {record.id}: {record.title}")
        runner = Leftovers(self._resources, shared, self._key, replace(self._setup, request=request), streams)
        try:
            await self._shell.start_in_background(Job(request, self._resources, runner))
            near_ends.pop_all()
        except (OSError, Refusal) as error:
            await shared.signal(self._key, signal.SIGKILL)
            text = f"what the command left running was ended, as its run couldn't be stored ({error})"
            self.notes.append(Note("warning", printable(text)))


def _note_on_copy(item: tuple[str, bool]) -> Note:
    path, is_copied = item
    if is_copied:
        note = blocked(f"the shell has a /tmp of its own, and {path} is a copy there", Allowance("write", path))
    else:
        note = blocked(f"the shell has a /tmp of its own, and {path} is too large to copy", Allowance("read", path))
    return note._replace(kind="note", text=printable(note.text))


class Leftovers(Runner):
    """Follows the processes that a command has left, until the last of them ends. It records what they write."""

    takes_slot = False

    def __init__(
        self,
        resources: JobResources,
        shared: SharedSandbox,
        key: int,
        setup: Setup,
        streams: list[trio.lowlevel.FdStream],
    ) -> None:
        super().__init__(resources)
        self._shared, self._key, self._setup, self._streams = shared, key, setup, streams
        self.sandbox = shared.sandbox

    async def wait_for_turn(self, request: Request, clean_up: AsyncExitStack) -> bool:
        clean_up.enter_context(self._shared.in_use())
        for stream in self._streams:
            clean_up.callback(stream.close)
        return False

    def find_setup(self, request: Request, check_script: Callable[[], None]) -> Setup:
        return self._setup

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        return setup

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        shared, key = self._shared, self._key
        writers = (capture.stdout, capture.stderr)
        pairs = [
            (stream, writer) for stream, writer in zip(self._streams, writers, strict=False) if stream.fileno() >= 0
        ]
        try:
            async with copying(*pairs):
                with trio.CancelScope(shield=True):
                    await shared.open_run(key, begin, answerer)
                try:
                    while await shared.signal(key, 0):
                        with trio.move_on_after(_LEFTOVER_CHECK_SECONDS):
                            await shared.command_ended.wait()
                except trio.Cancelled:
                    with trio.CancelScope(shield=True):
                        await shared.end_processes(key)
                    raise
        finally:
            with trio.CancelScope(shield=True):
                self.report = await shared.close_run(key)
        return shared.process.outcome if shared.ended.is_set() else Outcome(0)
