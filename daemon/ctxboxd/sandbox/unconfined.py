"""No sandbox at all. Only the user can ask for this, and every reply says so."""

from ctxboxd.launcher.spec import Spec
from ctxboxd.sandbox.plan import Command, Plan

WARNING = 'warning: ran unconfined, without a sandbox (sandbox.mode = "none")'


class Unconfined:
    name = "none"
    confines = False
    has_namespaces = False
    filters_hosts = False
    helpers = 0
    guards_workspace = False
    own_sockets = True

    def gaps(self) -> list[str]:
        return ["Scripts run with all of your rights."]

    def render(self, plan: Plan, command: Command) -> Spec:
        return Spec(command.argv, command.env, command.cwd, command.stdin, command.scratch.root)
