"""The Landlock backend. It needs nothing installed, and can only allow whole trees."""

import os
import re
from collections.abc import Sequence

from ctxbox.system import SIMULATED
from ctxboxd.network.job_sockets import JobSocketsSettings
from ctxboxd.sandbox.backends import landlock_rules
from ctxboxd.sandbox.backends.backend import USE_BUBBLEWRAP, Backend
from ctxboxd.sandbox.backends.landlock_emulation import LandlockEmulationSettings, make_spares
from ctxboxd.sandbox.backends.landlock_metadata import LandlockMetadataSettings
from ctxboxd.sandbox.backends.landlock_rules import READ, READ_DIR, RESOLVE_UNIX, WRITE, Identity, siblings_of
from ctxboxd.sandbox.backends.landlock_terminals import LandlockTerminalsSettings
from ctxboxd.sandbox.backends.landlock_tmp import LandlockTmpSettings
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.handler import HandlerSettings, Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.supervisor.seccomp import IpSocketKinds, deny_filter
from ctxboxd.support import disk
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, outermost, parents, within_any
from ctxboxd.support.kernel import Ruleset

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
# POSIX semaphores live here, and no process pool starts without them.
_SHARED_MEMORY = "/dev/shm"
# These are the user's other terminals. Reading one steals what is typed there.
_TERMINALS = "/dev/pts"
OR_OPEN_THE_NETWORK = 'Or set sandbox.network = "allow"'
NO_UDP = f"landlock can't allow UDP, even on loopback. {USE_BUBBLEWRAP} {OR_OPEN_THE_NETWORK}"
_FIXED_METADATA = "chmod, chown and setting a file's times do nothing, as landlock can't confine them on this machine"


class Landlock(Backend):
    name, platform = "landlock", "linux"
    can_supervise_tcp = True
    briefing = "The sandbox is Landlock: git's and editors' settings are checked, not locked."

    def __init__(self, abi: int, machine: str) -> None:
        self._abi, self._machine = abi, machine
        self.tells_sockets_apart = abi >= landlock_rules.HAS_SOCKET_PATHS

    @classmethod
    def for_this_machine(cls, program: str | None, data: str) -> Backend:
        if (abi := landlock_rules.usable_abi()) < landlock_rules.OLDEST_USABLE:
            raise Refusal("it needs Linux 5.19 or later, with landlock in the kernel's lsm= list")
        return cls(abi, os.uname().machine)

    @property
    def _changes_metadata(self) -> bool:
        """On a simulated Mac this backend stands in for Seatbelt, under which chmod works."""
        return self.can_intercept or "macos" in SIMULATED

    @property
    def warning(self) -> str:
        return "" if self._changes_metadata else f"{_FIXED_METADATA}. {USE_BUBBLEWRAP}"

    def explain(self, denials: list[str], plan: Plan) -> str | None:
        if any(re.search(r"/dev/ptmx|\b(?:open)?pty\b", line) for line in denials):
            return f"landlock allows a pseudo-terminal only where it intercepts a job's writes. {USE_BUBBLEWRAP}"
        if (denied := _denied_in_writable(plan)) and any("denied" in line.lower() for line in denials):
            return (
                f"in {os.path.dirname(denied[0])}, which holds a denied path, landlock allows no socket or FIFO (use "
                f"$TMPDIR), and a program that was moved there starts only in the next run. {USE_BUBBLEWRAP}"
            )
        # A refused file is named in the message, and a refused socket has no name.
        is_nameless = re.compile(r"""[^/'"]*(?:os error 13|Errno 13|EACCES|socket: permission)[^/'"]*""").fullmatch
        if plan.network == "allow" or not any(map(is_nameless, denials)):
            return None
        if self.supervises_tcp:
            return f"no job can listen below port 1024, and {NO_UDP}"
        return (
            f"landlock can't allow a tool its own local port here, as {self.network_obstacle}. {USE_BUBBLEWRAP} "
            f"{OR_OPEN_THE_NETWORK}"
        )

    def gaps(self) -> list[str]:
        gaps = [
            "No mount locks git hooks, git config and editor settings in the workspace.",
            "A job's servers are on this machine's loopback, where other programs can reach them. A job has no UDP."
            if self.supervises_tcp
            else f"A job can't run a loopback server or be given single hosts, as {self.network_obstacle}.",
            "A job's /tmp holds only plain files. Folders and programs go in $TMPDIR."
            if self.can_intercept
            else "A job can't open a pseudo-terminal or write to /tmp ($TMPDIR works), for the same reason.",
            "A deny inside the workspace slows each opening of a file, and allows no socket or FIFO beside it.",
            "A job can list hidden folders and other processes, and write to /dev/shm.",
        ]
        if not self._changes_metadata:
            gaps.append(
                f"Even in the workspace, {_FIXED_METADATA}: syscalls can't be intercepted. So a program that a linker "
                "makes executable afterwards, as GNU ld does, can't be started."
            )
        if self._abi < landlock_rules.HAS_SCOPES:
            gaps.append("A job can signal your other processes (Linux 6.12 ends that).")
        gaps.append("bubblewrap closes these gaps. Its own line above says what it needs here.")
        return gaps if self.allows_unix_sockets else [*gaps, self.no_own_sockets]

    def interception(
        self, plan: Plan, handlers: Sequence[HandlerSettings] = (), workspace: tuple[str, ...] = ()
    ) -> Interception:
        denied = (*_denied_in_writable(plan), *plan.uneditable)
        if workspace and (folders := _folders_without_rule(plan)):
            handlers = [*handlers, LandlockEmulationSettings(folders, plan.writable, denied)]
        if workspace:
            handlers = [*handlers, LandlockTerminalsSettings()]
        if plan.has_files_in_tmp:
            handlers = [LandlockTmpSettings(plan.tmp, plan.writable), *handlers]
        if self._changes_metadata:
            handlers = [*handlers, LandlockMetadataSettings((*plan.writable, *_shared_memory(plan)), denied)]
        return super().interception(plan, handlers, workspace)

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        self.check(plan, invocation.interception)
        writable = [*_whole_trees(plan), invocation.scratch.tmp, *_DEVICES, *plan.devices, *_shared_memory(plan)]
        if invocation.interception.has(LandlockEmulationSettings):
            writable += make_spares(invocation.scratch.root)
        rules = [("/", READ_DIR), *((path, READ) for path in invocation.scratch.readable)]
        rules += [(path, READ) for path in _readable_trees(plan)]
        rules += [(path, READ | WRITE) for path in writable]
        rules += [(path, RESOLVE_UNIX) for path in plan.sockets]
        ip_sockets = _ip_socket_kinds(plan, invocation.interception)
        seccomp = deny_filter(
            self._machine,
            ip_sockets=ip_sockets,
            unix_sockets=self.unix_socket_kinds(invocation.interception),
            ipc=False,
            guard_truncation=self._abi < landlock_rules.HAS_TRUNCATE,
            metadata="supervisor" if invocation.interception.has(LandlockMetadataSettings) else "nothing",
        )
        ruleset = Ruleset(READ | landlock_rules.restricted_writes(self._abi), landlock_rules.scopes(self._abi), rules)
        if ip_sockets == "supervised":
            # The supervisor binds and connects for the job, which therefore needs neither right.
            ruleset = ruleset._replace(handled_network=landlock_rules.restricted_tcp(self._abi))
        return invocation.as_spec()._replace(ruleset=ruleset, seccomp=seccomp)

    def listed_entries(self, plan: Plan) -> list[object]:
        return [*_readable_trees(plan).items(), *siblings_of(_denied_in_writable(plan)).items()]

    def held_by_inode(self, plan: Plan) -> list[str]:
        return [*plan.home.shown]

    def check(self, plan: Plan, interception: Interception) -> None:
        if plan.network == "proxy" and not self.filters_hosts:
            raise Refusal(
                f"Landlock can't filter by host, as sandbox.allowHosts or a grant asks, because "
                f"{self.network_obstacle}. {USE_BUBBLEWRAP} {OR_OPEN_THE_NETWORK}, or take a grant back with "
                "`ctxbox grant NAME --revoke`."
            )
        for path in _denied_in_writable(plan):
            if path in plan.private:
                raise Refusal(f"Landlock can't close {path} inside a writable folder. {USE_BUBBLEWRAP}")
            if not interception.has(LandlockEmulationSettings):
                raise Refusal(
                    f"Landlock can't close {path} inside a writable folder, unless the job's writes are intercepted "
                    f'(not with sandbox.changes = "compare"). {USE_BUBBLEWRAP}'
                )


def _ip_socket_kinds(plan: Plan, interception: Interception) -> IpSocketKinds:
    if plan.network == "allow":
        return "all"
    sockets = interception.settings_of(JobSocketsSettings)
    return "supervised" if sockets and sockets.forwarded is not None else "none"


def _readable_trees(plan: Plan) -> dict[str, Identity | None]:
    """Returns the largest trees in which everything may be read."""
    hidden = {*plan.closed(), _TERMINALS}
    inside = [path for path in hidden if within_any(path, plan.home.shown)]
    divided = {folder for path in inside for folder in parents(path)}
    whole = (path for path in plan.home.shown if path not in divided and not within_any(path, hidden))
    beside = {path: each for path, each in siblings_of(inside).items() if within_any(path, plan.home.shown)}
    return siblings_of({*hidden, *plan.home.closed}) | beside | dict.fromkeys(whole)


def _shared_memory(plan: Plan) -> list[str]:
    return [] if any(within_any(path, [_SHARED_MEMORY]) for path in plan.closed()) else [_SHARED_MEMORY]


def _denied_in_writable(plan: Plan) -> tuple[str, ...]:
    """Returns what lies in a writable folder, and must not be read or must not be written."""
    present = (path for path in plan.uneditable if plan.denies_edits and disk.lexists(path))
    return outermost(path for path in (*plan.closed(), *present) if within_any(path, plan.writable))


def _folders_without_rule(plan: Plan) -> tuple[str, ...]:
    above = {folder for path in _denied_in_writable(plan) for folder in parents(path)}
    return tuple(sorted(folder for folder in above if within_any(folder, plan.writable)))


def _whole_trees(plan: Plan) -> list[str]:
    """Returns the largest trees in which everything may be written."""
    if not (denied := _denied_in_writable(plan)):
        return [*plan.writable]
    entries = (path for path in siblings_of(denied) if within_any(path, plan.writable))
    return [*all_but(plan.writable, _folders_without_rule(plan)), *entries]
