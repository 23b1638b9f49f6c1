"""Remembers what each checkout has run lately, for the hints that compare a run with the others."""

import re
import threading
from typing import NamedTuple

from ctxboxd.jobs.prepare import Request
from ctxboxd.runs.record import Record

# A hint doesn't parse a longer script than this, since the parser holds the GIL.
MAX_PARSED_CHARS = 1 << 14
# Code that may leave a process running: by `&`, through a library, or through a program that detaches one.
MAY_START_A_PROCESS = re.compile(
    r"(?<![&|<>])&(?=[\s)'\"]|$)|\b(?:nohup|setsid|coproc|Popen|popen[23]|spawn|fork|execFile|[Ss]tart)\b"
    r"|create_subprocess|posix_spawn|multiprocessing|-daemon|daemon *[=(]|detach|\.sh\b"
)
_MAX_SCRIPTS, _MAX_CHECKOUTS = 5, 100


class EarlierScript(NamedTuple):
    language: str
    code: str
    cwd: str | None


class OtherRuns(NamedTuple):
    """One checkout's runs, as a run that begins finds them."""

    # When that run began, in seconds since the epoch.
    time: float = 0
    # The last few scripts outside a session, newest first.
    scripts: tuple[EarlierScript, ...] = ()
    # These are the jobs' own records, so their state is always the present one.
    background: tuple[Record, ...] = ()
    # The language and name of each session in which a call may have started a process.
    sessions_with_processes: frozenset[tuple[str, str]] = frozenset()

    @property
    def running_in_background(self) -> list[Record]:
        return [record for record in self.background if record.state == "running"]


class RecentRuns:
    def __init__(self) -> None:
        # By the checkout's root, with the one that was used last at the end.
        self._checkouts: dict[str, OtherRuns] = {}
        self._lock = threading.Lock()

    def add(self, request: Request, record: Record) -> OtherRuns:
        """Notes a run that begins, and returns what was known before it. Call this from a thread."""
        root = request.scope.workspace.root
        with self._lock:
            before = self._checkouts.pop(root, OtherRuns())
            self._checkouts[root] = _with_run(before, request, record)
            if len(self._checkouts) > _MAX_CHECKOUTS:
                del self._checkouts[next(iter(self._checkouts))]
        return before._replace(time=record.started)


def _with_run(runs: OtherRuns, request: Request, record: Record) -> OtherRuns:
    code, language = request.code[:MAX_PARSED_CHARS], request.language.name
    if request.is_shell:
        return runs
    if request.session:
        started = {(language, request.session)} if MAY_START_A_PROCESS.search(code) else set()
        return runs._replace(sessions_with_processes=runs.sessions_with_processes | started)
    if request.background:
        runs = runs._replace(background=(*runs.running_in_background, record))
    script = EarlierScript(language, code, request.scope.start_directory(request.cwd))
    return runs._replace(scripts=(script, *runs.scripts[: _MAX_SCRIPTS - 1]))
