"""No sandbox at all. Only the user can ask for this, and every reply says so."""

from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import LaunchSpec


class Unconfined(Backend):
    name, confines = "none", False
    warning = 'ran unconfined, without a sandbox (sandbox.mode = "none")'
    briefing = "Warning: the sandbox is off, so scripts run unconfined."

    def gaps(self) -> list[str]:
        return ["Scripts run with all of your rights."]

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        return invocation.as_spec()


class Outside(Unconfined):
    """Runs one line of the commands that the user has listed."""

    warning = "ran unconfined, outside the sandbox (sandbox.outside)"
