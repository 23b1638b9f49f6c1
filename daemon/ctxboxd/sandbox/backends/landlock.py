"""The Landlock backend. It needs nothing installed, and can only allow whole trees."""

import os
import re

from ctxboxd.launcher.kernel import landlock_abi
from ctxboxd.launcher.spec import Spec
from ctxboxd.sandbox.backends import rights
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.seccomp import build_filter
from ctxboxd.sandbox.backends.siblings import beside
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import within_any

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
# POSIX semaphores live here, and no process pool starts without them.
_SHARED_MEMORY = "/dev/shm"
# The user's other terminals: reading one steals what is typed there.
_TERMINALS = "/dev/pts"
USE_BUBBLEWRAP = "The bubblewrap backend can: install bubblewrap, and check with `ctxbox doctor`."
OR_OPEN_THE_NETWORK = 'Or set sandbox.network = "allow"'


class Landlock(Backend):
    name, platform = "landlock", "linux"
    briefing = (
        "The sandbox here is Landlock: git hooks, git config and editor settings are checked, "
        "not locked, and project files can't be hidden. Installing bubblewrap fixes that."
    )

    def __init__(self, abi: int, machine: str) -> None:
        self._abi = abi
        self._machine = machine
        self.own_sockets = abi >= rights.HAS_SOCKET_PATHS

    @classmethod
    def for_this_machine(cls, program: str | None, data: str) -> Backend:
        if (abi := landlock_abi()) < rights.OLDEST_USABLE:
            raise Refusal("it needs Linux 5.19 or later, with landlock in the kernel's lsm= list")
        return cls(abi, os.uname().machine)

    def explain(self, denials: list[str], plan: Plan) -> str | None:
        if any(re.search(r"/dev/ptmx|\b(?:open)?pty\b", line) for line in denials):
            return f"landlock can't allow a pseudo-terminal. {USE_BUBBLEWRAP}"
        # A refused file is named in the message, and a refused socket has no name.
        is_nameless = re.compile(r"""[^/'"]*(?:os error 13|Errno 13|EACCES)[^/'"]*""").fullmatch
        if plan.network == "deny" and any(map(is_nameless, denials)):
            return f"landlock can't allow a tool its own local port. {USE_BUBBLEWRAP} {OR_OPEN_THE_NETWORK}"
        return None

    def gaps(self) -> list[str]:
        gaps = [
            "No mount locks git hooks, git config and editor settings in the workspace.",
            "Files in the workspace can't be hidden, and the network can't be filtered by host.",
            "A job can't run a loopback server, open a pseudo-terminal or write to /tmp ($TMPDIR works).",
            "A job can list hidden folders and other processes, write to /dev/shm, and change the mode "
            "and times of your files.",
        ]
        if self._abi < rights.HAS_SCOPES:
            gaps.append("A job can signal your other processes (Linux 6.12 ends that).")
        gaps.append("bubblewrap closes these gaps; install it with your package manager.")
        return gaps if self.own_sockets else [*gaps, rights.NO_OWN_SOCKETS]

    def render(self, plan: Plan, invocation: Invocation) -> Spec:
        closed = plan.closed()
        self._check(plan, closed)
        closed.add(_TERMINALS)
        writable = [*plan.writable, invocation.scratch.tmp, *_DEVICES]
        rules = [("/", rights.READ_DIR), (invocation.scratch.inputs, rights.READ)]
        rules += [(path, rights.READ) for path in beside(closed)]
        rules += [(path, rights.READ | rights.WRITE) for path in writable]
        if not any(within_any(path, [_SHARED_MEMORY]) for path in closed):
            rules.append((_SHARED_MEMORY, rights.READ | rights.WRITE))
        seccomp = build_filter(
            self._machine,
            ip_sockets=plan.network == "allow",
            unix_sockets=self.own_sockets,
            ipc=False,
            guard_truncation=self._abi < rights.HAS_TRUNCATE,
        )
        ruleset = (rights.READ | rights.restricted_writes(self._abi), rights.scopes(self._abi), rules)
        return invocation.as_spec()._replace(ruleset=ruleset, seccomp=seccomp)

    def listed_entries(self, plan: Plan) -> list[object]:
        return [*beside(plan.closed()).items()]

    @staticmethod
    def _check(plan: Plan, closed: set[str]) -> None:
        if plan.network == "proxy":
            raise Refusal(
                f"Landlock can't filter by host, as sandbox.allowHosts or a grant asks. {USE_BUBBLEWRAP}"
            )
        if plan.denies_edits:
            raise Refusal(f"Landlock can't enforce an Edit deny inside a writable folder. {USE_BUBBLEWRAP}")
        for path in sorted(closed):
            if within_any(path, plan.writable):
                raise Refusal(f"Landlock can't hide {path}, which is in a writable folder. {USE_BUBBLEWRAP}")
