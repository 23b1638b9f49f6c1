"""Where a job's script runs. The usual place is a sandbox of its own; `sessions/call.py` has the other."""

from collections.abc import Callable
from contextlib import AsyncExitStack

import trio

from ctxboxd.jobs.prepare import Request, Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Sandbox
from ctxboxd.network.ports import JobServer
from ctxboxd.runs.capture import Capture
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK
from ctxboxd.supervisor.client import Answerer, Outcome
from ctxboxd.supervisor.messages import Begin, ExitReport
from ctxboxd.support.errors import Refusal

# A browser has this long to take what a server sent before it ended.
_DRAIN_SECONDS = 2


class Runner:
    """Runs one script. Its job calls these methods in the order in which they stand."""

    sandbox: Sandbox

    def __init__(self, shared: JobResources) -> None:
        self._shared = shared
        self.server: JobServer | None = None
        # The supervisor's report, once the script has ended in any way.
        self.ending: ExitReport | None = None
        # Whether it was ended on request, by something other than its job.
        self.was_stopped = False
        self.notes: list[str] = []

    async def wait_for_turn(self, request: Request, clean_up: AsyncExitStack) -> bool:
        """Gives whether it had to wait."""
        return False

    def readings(self, request: Request) -> list[tuple[str, str | None]]:
        """The ways in which the rules must read the script, each a text and the directory where it starts."""
        return [(request.code, request.scope.start_directory(request.cwd))]

    def prepare(self, setup: Setup, clean_up: AsyncExitStack, check_script: Callable[[], None]) -> Setup:
        """Gives the setup that the script really gets. Call this from a thread."""
        if setup.request.ports:
            self.server = self._claim_ports(setup)
            clean_up.callback(self._shared.networks.release, self.server)
        self.sandbox = Sandbox(setup, self._shared, clean_up)
        self.notes += self.sandbox.input_notes
        return setup

    async def run(self, capture: Capture, begin: Begin, answerer: Answerer) -> Outcome | None:
        """`begin` and `answerer` are as in `Process.follow`."""
        sandbox, setup, run = self.sandbox, self.sandbox.setup, capture.kept.record
        process = await sandbox.start(run.id if run.background else "")
        self._shared.standbys.job_started(setup)
        try:
            async with trio.open_nursery() as publishing:
                if self.server and not self.server.is_on_host:
                    self.server.supervisor = process.supervisor
                    publishing.start_soon(self.server.keep_published, self._ports_to_publish)
                async with trio.open_nursery() as companions:
                    await sandbox.serve(companions)
                    if sandbox.masks.hidden:
                        companions.start_soon(sandbox.masks.stop_when_off, process)
                    outcome = await process.follow(
                        capture.stdout, capture.stderr, run.timeout / 1000, begin, answerer
                    )
                    companions.cancel_scope.cancel()
                self._release_ports()
                publishing.cancel_scope.relative_deadline = _DRAIN_SECONDS
        finally:
            await process.close()
            self.ending = process.report
            self._release_ports()
        self._shared.standbys.job_ended(setup)
        return outcome

    def _claim_ports(self, setup: Setup) -> JobServer:
        if not setup.backend.has_namespaces and setup.plan.network != "allow":
            raise Refusal(
                f"`ports` needs the bubblewrap backend, since {setup.backend.name} can't give a job a loopback of "
                f"its own. See `ctxbox doctor`. {OR_OPEN_THE_NETWORK}."
            )
        scope, server = (
            setup.request.scope,
            JobServer(setup.request.ports, is_on_host=not setup.has_own_loopback),
        )
        publish = scope.settings.sandbox.publish_ports
        trio.from_thread.run_sync(
            self._shared.networks.claim, scope.workspace.key, server, publish, setup.forwarded_ports
        )
        return server

    def _release_ports(self) -> None:
        """This comes before the run is stored, since whoever waits for that may ask for the ports at once."""
        if self.server:
            self._shared.networks.release(self.server)

    def keep_tool_state(self) -> list[str]:
        """Gives notes for the reply. Call this from a thread."""
        return self.sandbox.keep_tool_state()

    def _ports_to_publish(self) -> tuple[int, ...]:
        try:
            scope = self._shared.scopes.with_current_rules(self.sandbox.setup.request.scope)
        except (Refusal, OSError):
            return ()
        return scope.settings.sandbox.publish_ports
