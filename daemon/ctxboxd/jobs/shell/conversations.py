"""The shells of all conversations. Each has a /tmp and a sandbox, which last until its conversation ends."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack
from itertools import count
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.editors.processes import Process, is_running
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.shell.shared_sandbox import SharedSandbox
from ctxboxd.runs.record import Note, StoredRun
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.safe_path import remove_tree

log = logging.getLogger(__name__)

_OWNER_CHECK_SECONDS = 1
_MAX_RUNS_REMEMBERED = 50
_MAX_IDLE_SANDBOXES = 16


class ShellKey(NamedTuple):
    """A conversation has a shell in each checkout."""

    # The editor or other program that calls, and its id for the conversation if it has several.
    owner: Process
    conversation: str
    root: str


class ConversationShell:
    """One conversation's shell. Its sandbox is replaced when the rules change, and its /tmp stays."""

    def __init__(self, shells: "Shells", key: ShellKey, number: int, scope: Scope, scratch: Scratch) -> None:
        self.key, self.id, self.data = key, f"shell:{number}", scope.data
        self.tmp, self.tmpdir = scratch.own_tmp, scratch.tmp
        # The newest takes the commands. The others go on for the sake of what still runs in them.
        self.sandboxes: list[SharedSandbox] = []
        self.jobs: set[Job] = set()
        # Its latest runs that have ended, by their command's key.
        self.runs: dict[str, StoredRun] = {}
        # What its next command is to tell the caller.
        self.notes: list[Note] = []
        self.commands, self.last_used = 0, time.monotonic()
        self.is_ending = False
        self._shells, self._scratch = shells, scratch
        self._choosing = trio.Lock()

    @property
    def has_command(self) -> bool:
        """Whether a caller is waiting for one of its jobs."""
        return any(job.runner.takes_slot for job in list(self.jobs))

    async def sandbox_for(self, setup: Setup, clean_up: AsyncExitStack) -> SharedSandbox:
        """Returns a sandbox that fits the setup, which stays in use until `clean_up` closes."""
        async with self._choosing:
            if self.is_ending:
                raise Refusal(f"{self.id} has just been stopped. Run the command again.")
            self.sandboxes = [each for each in self.sandboxes if not each.ended.is_set()]
            if self.sandboxes and (shared := self.sandboxes[-1]).takes_commands:
                with shared.in_use():
                    if not (reason := await trio.to_thread.run_sync(shared.reason_to_replace, setup)):
                        clean_up.enter_context(shared.in_use())
                        return shared
                await shared.retire()
                self._note_replacement(shared, reason)
            await self._shells.retire_idle_sandboxes()
            shared = SharedSandbox(replace(setup, cwd="/"), self._shells.resources, self.id)
            await self._shells.start(shared.run)
            self.sandboxes.append(shared)
            clean_up.enter_context(shared.in_use())
            return shared

    async def run(self, job: Job, on_start: Callable[[StoredRun], None] = lambda _: None) -> StoredRun:
        self.jobs.add(job)
        try:
            with self._shells.working():
                return await job.run(on_start)
        finally:
            self.jobs.remove(job)
            self.last_used = time.monotonic()

    def remember(self, command_key: str, run: StoredRun) -> None:
        self.runs.pop(command_key, None)
        self.runs = dict([*self.runs.items(), (command_key, run)][-_MAX_RUNS_REMEMBERED:])

    async def start_in_background(self, job: Job) -> None:
        """Starts a job that no call waits for, and returns once its run has a number."""

        async def run(task_status: trio.TaskStatus[StoredRun]) -> None:
            ended = await self.run(job, task_status.started)
            self.notes += (
                Note("plain", f"{ended.record.id}, in the background: {note}") for note in ended.record.notes
            )

        await self._shells.start(run)

    async def end(self) -> None:
        self.is_ending = True
        # A command that is stopped may leave a job for what it started.
        while self.jobs:
            async with trio.open_nursery() as nursery:
                for job in self.jobs:
                    nursery.start_soon(job.stop)
            await trio.lowlevel.checkpoint()
        async with self._choosing:
            for shared in self.sandboxes:
                await shared.end()
        with logging_failure("removing a conversation's /tmp", (FileNotFoundError,)):
            await trio.to_thread.run_sync(remove_tree, self._scratch.root)

    def _note_replacement(self, old: SharedSandbox, reason: str) -> None:
        if old.ended.is_set() or not old.users:
            return
        runs = (job.stored.record.id for job in self.jobs if job.stored and job.runner.sandbox is old.sandbox)
        text = (
            f"this command has a new sandbox, as {reason}. What still runs in the old one ({', '.join(sorted(runs))}) "
            "keeps its ports, but `kill` and `ps` can't reach it. To stop it, use ctx_read with its id and stop=true, "
            "or `ctxbox jobs --stop ID`"
        )
        self.notes.append(Note("note", text))


class Shells:
    """Finds or makes each conversation's shell, and ends it when the program that owns it has gone."""

    def __init__(self, resources: JobResources, working: Callable[[], AbstractContextManager[None]]) -> None:
        """While inside `working`, the daemon doesn't count as idle, and so doesn't exit."""
        self.resources, self.working = resources, working
        self._open: dict[ShellKey, ConversationShell] = {}
        self._numbers = count(1)
        self._making = trio.Lock()
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                await trio.sleep(_OWNER_CHECK_SECONDS)
                for owner in {key.owner for key in self._open}:
                    if not await trio.to_thread.run_sync(is_running, owner):
                        self.end_soon([shell for key, shell in self._open.items() if key.owner == owner])

    async def start(self, task: Callable[..., Awaitable[None]]) -> None:
        """Starts a task that outlasts its call. Its errors are the caller's until it says that it has started."""

        async def run(task_status: trio.TaskStatus[object]) -> None:
            try:
                await task(task_status)
            except Exception:
                if not has_started:
                    raise
                log.exception("a conversation's shell failed")

        assert self._nursery
        has_started = False
        await self._nursery.start(run)
        has_started = True

    async def get(self, key: ShellKey, scope: Scope) -> ConversationShell:
        def make_folder() -> Scratch:
            with self.resources.scratch.new() as scratch:
                return scratch

        async with self._making:
            if key not in self._open:
                scratch = await trio.to_thread.run_sync(make_folder)
                self._open[key] = ConversationShell(self, key, next(self._numbers), scope, scratch)
            return self._open[key]

    async def retire_idle_sandboxes(self) -> None:
        """Each takes 25 MB, and a program may have any number of conversations. Nothing is lost, as /tmp stays."""
        shells = sorted(self._open.values(), key=lambda shell: shell.last_used)
        idle = [each for shell in shells for each in shell.sandboxes if each.takes_commands and not each.users]
        for shared in idle[:-_MAX_IDLE_SANDBOXES]:
            await shared.retire()

    def of_project(self, data: str) -> list[ConversationShell]:
        return [shell for shell in list(self._open.values()) if shell.data == data]

    def of_owner(self, pid: int) -> list[ConversationShell]:
        return [shell for key, shell in list(self._open.items()) if key.owner.pid == pid]

    async def end(self, shells: list[ConversationShell]) -> list[Note]:
        """Returns a line for each."""
        async with trio.open_nursery() as nursery:
            for shell in shells:
                if self._open.pop(shell.key, None):
                    nursery.start_soon(shell.end)
        return [Note("plain", f"ended {shell.id}; its processes and its /tmp are gone") for shell in shells]

    async def release_caches(self, data: str) -> list[Note]:
        """Ends the project's shells while its jobs are held back. One whose command waits loses only its sandboxes."""
        for shell in self.of_project(data):
            for shared in list(shell.sandboxes):
                await shared.end()
        return await self.end([shell for shell in self.of_project(data) if not shell.jobs])

    def end_soon(self, shells: list[ConversationShell]) -> None:
        assert self._nursery
        self._nursery.start_soon(self.end, shells)

    async def end_by_name(self, scope: Scope, name: str) -> list[Note]:
        """Ends the project's shell `shell:N`, or all of them for `shell`. For any other name it does nothing."""
        if name.partition(":")[0] != "shell":
            return []
        if not (shells := [shell for shell in self.of_project(scope.data) if name in ("shell", shell.id)]):
            if name == "shell":
                return [Note("plain", "No shell is open in this project.")]
            raise Refusal(f"There is no open {name[:200]} here. `ctxbox jobs` lists the shells.")
        return await self.end(shells)

    async def stop(self, run: StoredRun) -> bool:
        """Stops a command, or what it left running. Returns False if the run is none of a shell's running jobs."""
        jobs = (job for shell in self._open.values() for job in shell.jobs)
        if job := next((job for job in jobs if job.stored and job.stored.folder == run.folder), None):
            await job.stop()
        return job is not None
