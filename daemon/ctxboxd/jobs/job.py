"""One script's run, from the request to the clean-up."""

import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

import trio
from msgspec.structs import replace

from ctxboxd.changes.stored import FOLDER
from ctxboxd.changes.tracker import Findings, Tracker
from ctxboxd.config.schema import Limits
from ctxboxd.config.scope import Scopes
from ctxboxd.jobs.hints import hints
from ctxboxd.jobs.inputs import provide_file
from ctxboxd.jobs.masks import Masks
from ctxboxd.jobs.network_hints import refused_hosts
from ctxboxd.jobs.prepare import Preparer, Request, Setup
from ctxboxd.jobs.private_results import private_results
from ctxboxd.jobs.process import Launcher, Outcome, Process
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.standby import Standbys
from ctxboxd.languages.language import Launch
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import KILLED, MEMORY, PROXY_FD
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Kept, Record, script_key, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.sandbox.network.gateway import Gateway, Traffic
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.sandbox.state.overlays import discard_writes
from ctxboxd.support.errors import Refusal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import clean, printable
from ctxboxd.workers.checker import Checker

# Lets a script begin in the sandbox that was made ready for it.
Start = Callable[[], Awaitable[Process]]


class JobResources:
    """What all jobs share."""

    def __init__(self, scopes: Scopes, runs: RunStore, cgroups: str) -> None:
        self.scopes, self.runs = scopes, runs
        self.queue, self.checker, self.launcher = JobQueue(), Checker(), Launcher(cgroups)
        self.scratch = ScratchFolders(scopes.paths, self.launcher.capture)
        self.preparer = Preparer(scopes, self.scratch)
        self.standbys = Standbys(self.launcher, self.scratch, self.preparer)
        # Preparing can wait on other programs, so it mustn't take the threads that every call needs.
        self.threads = trio.CapacityLimiter(math.inf)


class Job:
    """One run of a script. It owns all that the run acquires, and gives it back however the run ends."""

    def __init__(self, request: Request, shared: JobResources) -> None:
        self.request = request
        self._shared = shared
        # Everything acquired goes on this stack, and is released in reverse order.
        self._clean_up = AsyncExitStack()
        self._gateway: Gateway | None = None
        self._masks = Masks(())
        self._scratch: Scratch | None = None
        self._process: Process | None = None
        self._outcome: Outcome | None = None
        # What happened around the script, for the reply.
        self._notes: list[str] = []
        self._stopping, self._ended = trio.CancelScope(), trio.Event()
        # Its run, once that has a number.
        self.kept: Kept | None = None

    async def run(self, on_start: Callable[[Kept], None] = lambda _: None) -> Kept:
        threads = self._shared.threads
        async with self._clean_up as clean_up:
            clean_up.callback(self._ended.set)
            await self._wait_for_a_place()
            setup, tracker, start, capture = await trio.to_thread.run_sync(self._prepare, limiter=threads)
            clean_up.push_async_exit(partial(self._finish, setup, tracker, capture, time.monotonic()))
            self.kept = capture.kept
            on_start(self.kept)
            with self._stopping:
                self._process = await start()
                clean_up.push_async_callback(self._process.close)
                self._outcome = await self._follow(setup, tracker, self._process, capture)
        return self.kept

    async def stop(self) -> None:
        self._stopping.cancel()
        await self._ended.wait()

    async def _wait_for_a_place(self) -> None:
        scope, shared = self.request.scope, self._shared
        place = shared.queue.place(scope.workspace.key, scope.settings.limits)
        if await self._clean_up.enter_async_context(place):
            # The rules may have changed while the job waited.
            scope = await trio.to_thread.run_sync(shared.scopes.with_current_rules, scope)
            self.request = replace(self.request, scope=scope)

    def _prepare(self) -> tuple[Setup, Tracker, Start, Capture]:
        try:
            self._check_script()
            setup = (preparer := self._shared.preparer).prepare(self.request)
            tracker = preparer.trackers.start(self.request.scope, setup.watch, preparer.guard_for(setup))
            if (
                setup.backend.has_namespaces
            ):  # Only a mount can come off its file; the other backends go by rule.
                self._masks = self._clean_up.enter_context(closing(Masks(setup.plan.hidden)))
            start = self._from_standby(setup) or self._from_new_sandbox(setup)
        except Refusal as refusal:
            raise self._logged(refusal) from None
        return setup, tracker, start, self._begin_keeping(setup)

    def _check_script(self) -> None:
        request, scope = self.request, self.request.scope
        if (size := len(request.code.encode())) > (most := scope.settings.limits.script_bytes):
            raise Refusal(
                f"The script is {size:,} bytes, over limits.scriptBytes ({most:,}). Put its data in a file."
            )
        script = request.language.name, request.code, scope.start_directory(request.cwd), request.background
        self._shared.checker.run_from_thread(request.code, scope.config.policy.on_script, *script).enforce()

    def _from_standby(self, setup: Setup) -> Start | None:
        if standby := self._shared.standbys.take(setup):
            self._clean_up.push_async_callback(standby.close)
            if os.path.isdir(
                standby.scratch.inputs
            ):  # Something may have cleared it while the standby waited.
                _write_files(setup.launch_in(standby.scratch))
                self._notes, self._scratch = standby.notes, standby.scratch
                return standby.release
        return None

    def _from_new_sandbox(self, setup: Setup) -> Start:
        request, shared = self.request, self._shared
        with shared.scratch.new() as scratch:
            self._scratch = scratch
            self._clean_up.push_async_callback(self._release, setup, scratch)
            env, variables = provide_file(shared.scopes, request, scratch) if request.path else ({}, {})
            _write_files(launch := setup.launch_in(scratch, variables))
            if setup.plan.network == "proxy":
                self._gateway = Gateway(setup.hosts, setup.backend.has_namespaces)
                self._clean_up.callback(self._gateway.close)
            spec = setup.spec(scratch, launch, env, self._gateway)
        far_end = self._gateway and self._gateway.far_end
        return partial(shared.launcher.start, spec, {PROXY_FD: far_end.fileno()} if far_end else {})

    async def _release(self, setup: Setup, scratch: Scratch) -> None:
        """Once the job has started, its supervisor removes the scratch folder, and its end the upper folders."""
        if self._process is None:
            with trio.CancelScope(shield=True), suppress(OSError):
                await trio.to_thread.run_sync(discard_writes, setup.plan.state, scratch)
                await trio.to_thread.run_sync(remove_tree, scratch.root)

    def _begin_keeping(self, setup: Setup) -> Capture:
        request, scope = self.request, self.request.scope
        timeout, notes = _time_limit(request)
        place = scope.workspace.root, scope.start_directory(request.cwd), request.path
        record = Record(
            number=0,
            language=request.language.name,
            title=title_of(request.label or request.code, setup.secrets),
            started=time.time(),
            background=request.background,
            timeout=timeout,
            notes=[
                *notes,
                *(f"warning: {printable(warning)}" for warning in scope.config.policy.warnings[:3]),
            ],
            script_key=script_key(request.language.name, request.code, *place),
        )
        return self._shared.runs.begin(scope.data, record, scope.settings.limits, setup.secrets)

    async def _follow(self, setup: Setup, tracker: Tracker, process: Process, capture: Capture) -> Outcome:
        capture.must_withhold = self._masks.is_any_off
        seconds, record = (
            capture.kept.record.timeout / 1000,
            (f"{capture.kept.folder}/{FOLDER}", capture.limits.undo_bytes),
        )
        self._shared.standbys.job_started(setup)
        async with trio.open_nursery() as companions:
            if self._gateway:
                companions.start_soon(self._gateway.serve, self.request.scope.caller.env)
            if self._masks.hidden:
                companions.start_soon(self._masks.stop_when_off, process)
            outcome = await process.follow(capture.stdout, capture.stderr, seconds, record, tracker.answer)
            companions.cancel_scope.cancel()
        self._shared.standbys.job_ended(setup)
        return outcome

    async def _finish(
        self, setup: Setup, tracker: Tracker, capture: Capture, started: float, *exception: object
    ) -> None:
        record, outcome = capture.kept.record, self._outcome
        record.seconds = time.monotonic() - started
        if outcome:
            record.exit_code, record.state = outcome.exit_code, "timed out" if outcome.timed_out else "exited"
        elif self._stopping.cancel_called:
            record.state = "stopped"
        else:
            has_failed = isinstance(exception[1], Exception)
            record.state = "interrupted" if has_failed or self.request.background else "cancelled"
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._end_keeping, setup, tracker, capture)

    def _end_keeping(self, setup: Setup, tracker: Tracker, capture: Capture) -> None:
        outcome, scope, record = self._outcome, self.request.scope, capture.kept.record
        output = clean(capture.stdout.ending + b"\n" + capture.stderr.ending) if self._gateway else ""
        traffic = self._gateway.traffic if self._gateway else Traffic()
        refusals = refused_hosts(setup, traffic, output, record.succeeded) if self._gateway else []
        notes, found = (
            [*self._notes, *(f"sandbox: {refusal}" for refusal in refusals)],
            Findings([], False),
        )
        try:
            # A cancelled job may have changed files too.
            found = tracker.finish(capture.kept.folder, self._process.held if self._process else ())
            record.changed, record.fault = (
                mask(found.summary, setup.secrets),
                "a change was held back" * found.has_held_back,
            )
            if self._masks.is_any_off():
                record.fault = "a hidden file was uncovered"
                notes.append(self._masks.note)
            record.notes += [*setup.backend.warnings, *found.notes, *notes, *self._keep_tool_state(setup)]
            if outcome and (outcome.exceeded or outcome.is_lost):
                record.notes.append(_ending_note(outcome, scope.settings.limits))
            elif outcome and setup.backend.confines and not notes and not record.fault:
                ends = capture.stdout.ending, capture.stderr.ending
                ending = self._process.ending if self._process else None
                record.notes += hints(setup, record.succeeded, *ends, ending, traffic)
        finally:
            self.kept = self._shared.runs.end(capture, self.request.code)._replace(changes=found.files)
            journal.note(
                scope.data, "ran", f"{record.language}: {record.title}", record.log_detail, record.id
            )

    def _keep_tool_state(self, setup: Setup) -> list[str]:
        """Gives notes for the reply. While a process of the job may be left, its folders aren't safe to walk."""
        state, scratch = setup.plan.state, self._scratch
        if not (state and scratch and self._process and self._process.ending):
            return []
        try:
            kept = self._shared.preparer.overlays.keep(
                state, scratch, setup.logins, self._process.ending.removed
            )
        except OSError as error:
            return [
                f"warning: what the job wrote to tools' folders in HOME was not all kept: {error.strerror}"
            ]
        finally:
            discard_writes(state, scratch)
        return private_results(setup.request.scope.caller, setup.request.code, kept)

    def _logged(self, refusal: Refusal) -> Refusal:
        request, scope = self.request, self.request.scope
        secrets = secret_values(scope.caller.env)
        reason = mask(printable(str(refusal)), secrets)
        title = title_of(request.label or request.code, secrets)
        journal.note(scope.data, "refused", f"{request.language.name}: {title}", reason[:500])
        return Refusal(" ".join([reason, *(f"Note, {note}." for note in scope.config.trust_notes)]))


def _write_files(launch: Launch) -> None:
    for path, content in launch.files.items():
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(content))


def _time_limit(request: Request) -> tuple[int, list[str]]:
    """The limit in milliseconds, and a note if it is less than was asked."""
    settings = request.scope.settings
    usual, most, key = settings.default_timeout, settings.max_timeout, "maxTimeout"
    if request.background:
        usual = most = settings.limits.background_lifetime
        key = "limits.backgroundLifetime"
    if request.timeout is not None and request.timeout > most:
        return most, [f"note: timeout clamped to {most} ms ({key})"]
    return min(request.timeout or usual, most), []


def _ending_note(outcome: Outcome, limits: Limits) -> str:
    if outcome.is_lost:
        return "stopped: the job's supervisor was killed, and the job with it; run it again"
    most = limits.job_memory_bytes if outcome.exceeded == MEMORY else limits.job_processes
    # In a cgroup a fork past the limit just fails, so the job may have ended by itself.
    label = "stopped" if outcome.exit_code == KILLED else "warning"
    return f"{label}: the job went past limits.{outcome.exceeded} ({most:,}); use less, or raise it"
