"""All that is known of a run when its script has ended. It is the one value that every hint is given."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ctxboxd.config.scope import Scope
from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.prepare import Setup
from ctxboxd.network.connect_log import ConnectAttempts
from ctxboxd.network.network_access import Traffic
from ctxboxd.network.ports import JobServer, Loopback
from ctxboxd.sandbox.denied_writes import DeniedPaths
from ctxboxd.supervisor.client import Outcome
from ctxboxd.supervisor.messages import ExitReport
from ctxboxd.support.files import real_path
from ctxboxd.support.text import clean

_DENIAL = re.compile(r"(?i)read-only file system|permission denied|not permitted|EROFS|EACCES|resource busy")
_WARNING_LINE = re.compile(r"(?im)^\W*(?:npm )?warn.*")


@dataclass(frozen=True, kw_only=True)
class EndedRun:
    setup: Setup
    # None if the run was stopped or cancelled.
    outcome: Outcome | None
    report: ExitReport | None
    stdout_end: bytes
    stderr_end: bytes
    # Whether the reply already reports a change to a protected file, which then explains a failure.
    has_held_back: bool
    # The hidden file that was replaced during the run, and so lost its mask.
    uncovered_file: str | None
    # The files and whole folders that the job left in the overlay on HOME.
    overlay_writes: list[str]
    traffic: Traffic
    # None unless the job had a loopback of its own.
    loopback: Loopback | None
    servers: dict[int, JobServer]
    # Returns the name of each sandbox of the project that listens on a port for itself alone, by port. It is slow.
    find_unshared_ports: Callable[[], dict[int, str]]

    @property
    def scope(self) -> Scope:
        return self.setup.request.scope

    @property
    def code(self) -> str:
        return self.setup.request.code

    @property
    def succeeded(self) -> bool:
        return self.outcome is not None and self.outcome.exit_code == 0

    @cached_property
    def home(self) -> str:
        return real_path(self.scope.caller.home)

    @cached_property
    def output(self) -> str:
        """The end of stdout and the end of stderr, without colours."""
        return clean(self.stdout_end + b"\n" + self.stderr_end)

    @cached_property
    def denials(self) -> list[str]:
        """The last few lines that say that access was denied. After a success, only errors on stderr count."""
        text = _WARNING_LINE.sub("", clean(self.stderr_end)) if self.succeeded else self.output
        return [line for line in text.split("\n") if _DENIAL.search(line)][-5:]

    @property
    def denied_writes(self) -> DeniedPaths:
        return self.report.of_handler(DeniedPaths) if self.report else DeniedPaths()

    @property
    def connect_attempts(self) -> dict[int, str]:
        """As in `ConnectAttempts`. It is complete only if `has_connect_log`."""
        return self.report.of_handler(ConnectAttempts).commands if self.report else {}

    @property
    def has_connect_log(self) -> bool:
        return self.setup.backend.has_namespaces and self.setup.interception.covers_writes

    @cached_property
    def used_package_grant(self) -> str | None:
        """The package grant whose registry the job reached."""
        for grant, hosts in self.setup.registries.items():
            if any(allowed.covers(host, port) for allowed in hosts for host, port in self.traffic.reached):
                return grant
        return None

    @cached_property
    def needed_package_grant(self) -> str | None:
        """The grant of the package manager that failed, by its output or its traffic, whatever command started it."""
        if "--no-index" in self.code and not self.traffic.reached:
            return None
        grants = (grant for grant in PRESETS.values() if grant.failed_download)
        named = (grant.name for grant in grants if re.search(grant.failed_download, self.output))
        return next(named, self.used_package_grant)
