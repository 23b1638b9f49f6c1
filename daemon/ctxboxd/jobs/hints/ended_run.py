"""All that is known of a run when its script has ended. It is the one value that every hint is given."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ctxboxd.config.scope import Scope
from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.other_runs import OtherRuns
from ctxboxd.jobs.hints.shell_text import errors_of_viewers, may_hide_a_failure, only_shows_text
from ctxboxd.jobs.prepare import Setup
from ctxboxd.network.connect_log import ConnectAttempts
from ctxboxd.network.network_access import Traffic
from ctxboxd.network.ports import JobServer, Loopback
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.denied_writes import DeniedPaths
from ctxboxd.supervisor.client import Outcome
from ctxboxd.supervisor.messages import ExitReport
from ctxboxd.support.files import real_path
from ctxboxd.support.text import clean

_DENIAL = re.compile(r"(?i)read-only file system|permission denied|not permitted|EROFS|EACCES|resource busy|out of pty")
_ERROR = re.compile(
    r"(?i)error|fatal|fail|can(?:no|')t|could ?n[o']t|unable|no such file|not (?:be )?found"
    r"|(?:not|n't) exist|denied|ENOENT"
)
_WARNING_LINE = re.compile(r"(?im)^\W*(?:npm )?warn.*")
_LAST_WORDS_CHARS = 1000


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
    traffic: Traffic
    # As in `GitRelay.failures`.
    relay_failures: tuple[Note, ...]
    # None unless the job could have servers of its own.
    loopback: Loopback | None
    servers: dict[int, JobServer]
    # The name of the job that last served on each port which is free now.
    ended_servers: dict[int, str]
    # Returns the name of each sandbox of the project that listens on a port for itself alone, by port. It is slow.
    find_unshared_ports: Callable[[], dict[int, str]]
    others: OtherRuns

    @property
    def scope(self) -> Scope:
        return self.setup.request.scope

    @property
    def code(self) -> str:
        return self.setup.request.code

    @cached_property
    def succeeded(self) -> bool:
        """A shell's command has failed too if its output ends in an error, and it may have lost the exit code."""
        if self.outcome is None or self.outcome.exit_code:
            return False
        if not self.setup.request.is_shell or not may_hide_a_failure(self.code):
            return True
        end = _WARNING_LINE.sub("", self.output.rstrip()[-_LAST_WORDS_CHARS:])
        return not (_ERROR.search(end) or _DENIAL.search(end))

    @cached_property
    def home(self) -> str:
        return real_path(self.scope.caller.home)

    @cached_property
    def output(self) -> str:
        """The end of stdout and the end of stderr, without colours."""
        return self._own_words(self.stdout_end + b"\n" + self.stderr_end)

    @cached_property
    def complaints(self) -> str:
        """The part of the output in which to look for errors. After a success, that is stderr without its warnings."""
        return _WARNING_LINE.sub("", self._own_words(self.stderr_end)) if self.succeeded else self.output

    def _own_words(self, output: bytes) -> str:
        is_content = self.setup.request.is_shell and only_shows_text(self.code)
        return errors_of_viewers(clean(output)) if is_content else clean(output)

    @cached_property
    def denials(self) -> list[str]:
        """The last few lines that say that access was denied."""
        return [line for line in self.complaints.split("\n") if _DENIAL.search(line)][-5:]

    @cached_property
    def errors(self) -> list[str]:
        """The last few lines that say that something went wrong."""
        return [line for line in self.complaints.split("\n") if _ERROR.search(line)][-12:]

    @property
    def denied_writes(self) -> DeniedPaths:
        return self.report.of_handler(DeniedPaths) if self.report else DeniedPaths()

    @property
    def connect_attempts(self) -> dict[int, str]:
        """As in `ConnectAttempts`. It is complete only if `has_connect_log`."""
        return self.report.of_handler(ConnectAttempts).commands if self.report else {}

    @property
    def tried_sockets(self) -> tuple[str, ...]:
        return self.report.of_handler(ConnectAttempts).sockets if self.report else ()

    @property
    def has_connect_log(self) -> bool:
        setup = self.setup
        return setup.has_own_servers and (setup.interception.covers_writes or setup.backend.supervises_tcp)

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
