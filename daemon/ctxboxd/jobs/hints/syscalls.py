"""Hints about programs that the sandbox's syscall filters interrupt or kill."""

import re
from collections.abc import Iterator

from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked_with_way_outside
from ctxboxd.runs.record import Note

_INTERRUPTED = re.compile(r"""(?i)(?:[:\]] |["(])Interrupted system call|Errno::EINTR|code: 'EINTR'""")
# A signal interrupts these outside the sandbox too.
_WAITING_CALL = re.compile(
    r"(?i)(?<![\w./'-])(?:read|recv\w*|accept4?|p?select|e?poll\w*|wait\w*|\w*sleep|pause|flock|sem\w+)(?![\w./'-])"
)
_EXIT_AT_SIGSYS = 159
# How shells, build tools and runtimes report that signal.
_SIGSYS = re.compile(r"(?i)(?<!\")Bad system call|\bSIGSYS\b(?!\s*[,=])|\bsignal 31\b")
_ITS_EXIT_CODE = re.compile(r"(?i)\b(?:signal|code|status|error|exit)[ :=]+(?:159|-31)\b")


def interrupted_syscall(run: EndedRun) -> Iterator[Note]:
    """Linux lets a signal end the wait for the supervisor, and restarts the call only under SA_RESTART."""
    # At a timeout, the signal is ctxbox's own.
    if not run.setup.interception.covers_writes or not run.outcome or run.outcome.timed_out:
        return
    if any(_INTERRUPTED.search(line) and not _WAITING_CALL.search(line) for line in run.output.split("\n")):
        yield Note(
            "sandbox",
            "a signal can interrupt a file operation (EINTR) while ctxbox records it, if the signal's handler lacks "
            'SA_RESTART; retry the call, or the user can set sandbox.changes = "compare", '
            "with `ctxbox config sandbox.changes compare`",
            is_aside=run.succeeded,
        )


def foreign_program(run: EndedRun) -> Iterator[Note]:
    if run.setup.backend.platform != "linux" or not run.outcome:
        return
    reports = run.complaints
    is_passed_on = not run.succeeded and _ITS_EXIT_CODE.search(reports[-500:])
    if run.outcome.exit_code == _EXIT_AT_SIGSYS or _SIGSYS.search(reports) or is_passed_on:
        cause = "the sandbox kills a 32-bit program with SIGSYS, as it can filter only 64-bit syscalls"
        yield blocked_with_way_outside(run, cause)._replace(is_aside=run.succeeded)
