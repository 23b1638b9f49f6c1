"""Hints about what only a Mac's sandbox refuses. It answers each such call with EPERM."""

import re
from collections.abc import Iterator

from ctxbox.system import SYSTEM
from ctxboxd.grants.allowance import LOOPBACK
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.runs.record import Note

_LISTENING = re.compile(r"(?i)\b(?:bind|listen)\b|Listener\b|\bbind_|_bind\b|(?:create|start)_server|ServerSocket")
# No step opens these: a Unix socket outside $TMPDIR, and a file.
_ABOUT_A_UNIX_SOCKET = re.compile(r"""(?i)AF_UNIX|\bunix|\.sock\b|\.pipe\b|(?:permitted|denied):? '?/""")
_ABOUT_A_FILE = re.compile(r"""(?i)(?:permitted|denied)(?:: |, \w+ )'|/\S*: (?:operation not|permission)""")
_LIMITS = {
    r"cannot create temp file for here document: Operation not permitted": (
        "macOS's bash ignores $TMPDIR for a here-document, and can't write /tmp here, so it uses the working "
        "directory; run that line in the project or in $TMPDIR, or use printf"
    ),
    r"(?m)/(?:ps|top): Operation not permitted|not permitted: '?(?:/bin/)?ps'?$|sysmond service not found": (
        "ps, top, pgrep and pkill don't work in macOS's sandbox; use `jobs -l`, `kill` with a pid from `$!`, or lsof"
    ),
}


def _is_under_seatbelt(run: EndedRun) -> bool:
    return SYSTEM.shares_loopback and not run.setup.backend.has_namespaces


def closed_loopback(run: EndedRun) -> Iterator[Note]:
    """Names the step that lets a script listen on a port."""
    plan = run.setup.plan
    if not _is_under_seatbelt(run) or plan.opens_loopback or plan.network == "allow":
        return
    denials = [line for line in run.denials if not _ABOUT_A_FILE.search(line)]
    if denials and _LISTENING.search(run.output) and not _ABOUT_A_UNIX_SOCKET.search("\n".join((*denials, run.code))):
        cause = "on macOS a script can't listen on a port"
        yield blocked(cause, LOOPBACK, "That also opens this machine's own services.")


def limit_of_seatbelt(run: EndedRun) -> Iterator[Note]:
    for pattern, text in _LIMITS.items():
        if _is_under_seatbelt(run) and re.search(pattern, run.complaints):
            yield Note("sandbox", text)
