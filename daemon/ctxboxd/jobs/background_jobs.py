"""Jobs that go on after their call has been answered, and what that answer says about them."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import trio

from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.history.latest_change import ProjectFiles
from ctxboxd.history.recorder import RecorderSettings
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.resources import JobResources
from ctxboxd.network.ports import JobServer, ports_listening_in
from ctxboxd.runs.record import Note, Record, StoredRun
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.waiting import FileChange
from ctxboxd.support.background import run_logged
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within

log = logging.getLogger(__name__)

_OUTPUT_CHECK_SECONDS = 0.2
# A job that never stops printing has its project listed for at most this share of the time.
_LISTING_SHARE = 0.02


class BackgroundJobs:
    """Runs jobs in tasks of its own, and stops one on request."""

    def __init__(self, working: Callable[[], AbstractContextManager[None]], runs: RunStore) -> None:
        """While inside `working`, the daemon doesn't count as idle, and so doesn't exit."""
        self._working, self._runs = working, runs
        # By the folder of each running job's run.
        self._files: dict[str, ProjectFiles] = {}
        self._jobs: set[Job] = set()
        self._nursery: trio.Nursery | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    async def start(self, job: Job) -> StoredRun:
        """Starts the job, and returns its run as soon as that has a number."""
        scope = job.request.scope
        # It takes no slot in the queue, so that servers left running can't block a call or another project.
        job.runner.takes_slot = False
        own = sum(other.request.scope.data == scope.data for other in self._jobs)
        if own >= scope.settings.limits.running_jobs:
            raise Refusal(
                f"{own} background jobs are running in this project, the most that "
                "limits.runningJobs allows. Stop one: see `ctxbox jobs`."
            )
        assert self._nursery is not None
        self._jobs.add(job)
        run = await self._nursery.start(self._run_job, job)
        assert isinstance(run, StoredRun)
        # HOME is too large to list, and something in it is always changing.
        if not is_within(scope.caller.home, scope.workspace.root):
            self._files[run.folder] = ProjectFiles(
                scope, run, job.runner.sandbox.setup.interception.has(RecorderSettings)
            )
            self._nursery.start_soon(run_logged, self._keep_listed, run)
        return run

    def latest_change(self, run: StoredRun, since: int) -> FileChange | None:
        """As in `ProjectFiles`. It is None for any run but a running background job. Call this from a thread."""
        files = self._files.get(run.folder)
        return files.latest_change(since) if files else None

    async def _keep_listed(self, run: StoredRun) -> None:
        """Lists the files after each output, as a deletion outdates only what was printed while the file was there."""
        listed_size = None
        try:
            while (size := self._runs.size_while_running(run.folder)) is not None:
                began = trio.current_time()
                if size != listed_size:
                    listed_size = size
                    await trio.to_thread.run_sync(self._files[run.folder].list_again, abandon_on_cancel=True)
                await trio.sleep(max(_OUTPUT_CHECK_SECONDS, (trio.current_time() - began) / _LISTING_SHARE))
        finally:
            del self._files[run.folder]

    async def stop(self, run: StoredRun) -> None:
        """Stops the run's job. It does nothing if the run has ended."""
        if job := next((job for job in self._jobs if job.stored and job.stored.folder == run.folder), None):
            await job.stop()
        elif run.record.state == "running" and not run.record.background:
            raise Refusal(f"{run.record.id} is not a background job. Cancel the call that started it.")

    async def _run_job(self, job: Job, task_status: trio.TaskStatus[StoredRun]) -> None:
        try:
            with self._working():
                await job.run(on_start=task_status.started)
        except Exception:
            if job.stored is None:
                raise  # Its caller is still waiting, and is told.
            log.exception("a background job failed")
        finally:
            self._jobs.remove(job)


def how_to_follow(record: Record, reader: Reader) -> list[Note]:
    """Returns the lines that say how to read a background job, wait for it and stop it."""
    minutes = record.timeout / 60_000
    lifetime = f"{minutes:g} min" if minutes >= 2 else f"{record.timeout / 1000:g} s"
    wait = "wait=MS or until=REGEX" if reader == "tool" else "--wait MS or --until REGEX"
    stop = "stop=true" if reader == "tool" else "--stop"
    return [
        Note("plain", f"{record.id} runs in the background, for up to {lifetime} or until the daemon stops"),
        Note("plain", f"read: {read_call(reader, record.id)} · wait: add {wait} · stop: add {stop}"),
    ]


def how_to_reach(server: JobServer, config_file: str) -> list[Note]:
    """Returns the lines that say who can reach a server's ports."""
    if server.has_open_network:
        text = (
            f"port {_listed(server.ports)} is this machine's own: "
            "any program with the network can reach it, other projects' jobs too"
        )
        return [Note("note", text)]
    if server.is_on_host:
        addresses = ", ".join(f"localhost:{port}" for port in server.ports)
        text = f"this project's other runs reach it at {addresses}, as do the user's browser and every local program"
        return [Note("plain", text)]
    lines = []
    for port in server.ports:
        browser = " and the user's browser" if port in server.published else ""
        lines.append(f"this project's other runs{browser} reach it at localhost:{port}")
    if private := [port for port in server.ports if port not in server.published]:
        lines.append(
            f"for their browser, the user can add {_listed(private)} to sandbox.publishPorts in {config_file}, "
            "or in .ctxbox.toml with `ctxbox trust`; it needs no restart"
        )
    return [Note("plain", line) for line in lines]


async def wrong_port_notes(job: Job, resources: JobResources) -> list[Note]:
    """Returns a note if a server that has said that it is ready listens only on ports that aren't in `ports`."""
    server = job.runner.server
    if server is None or server.supervisor is None:
        return []
    # The daemon listens in the sandbox too, for the other servers and for the proxy.
    other_servers = resources.networks.servers(job.request.scope.workspace.key).keys() - set(server.ports)
    forwarded = set(job.runner.sandbox.setup.forwarded_ports)
    listening = await ports_listening_in(server.supervisor) - other_servers - forwarded
    if not listening or listening & set(server.ports):
        return []
    text = f"it listens on {_listed(sorted(listening))}, and only {_listed(server.ports)} is in `ports`"
    return [Note("note", text)]


def _listed(ports: Iterable[int]) -> str:
    return ", ".join(map(str, ports))
