"""The table of hints. To add one, write a function that yields notes for an EndedRun, and give it a row."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ctxboxd.jobs.hints import access, files, fresh_start, git, home, macos, network, syscalls, tokens
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import with_what_must_come_first
from ctxboxd.runs.record import Note
from ctxboxd.supervisor.messages import KILLED, MEMORY_LIMIT
from ctxboxd.support.text import printable

_AMPERSAND = r"(?<![&|<>])&(?![&>])"
_STARTS_A_PROCESS = re.compile(rf"{_AMPERSAND}|\b(?:nohup|setsid|Popen|spawn\w*|fork|[Ss]tart)\b|daemon|detach|\.sh\b")
_ENDS_A_PROCESS = re.compile(r"\b(?:p?kill\w*|terminate)\b")
_LINE_ENDS_IN_AMPERSAND = re.compile(rf"(?m){_AMPERSAND}[ \t]*$")


def supervisor_killed(run: EndedRun) -> Iterator[Note]:
    if run.outcome and run.outcome.is_lost:
        yield Note("stopped", "the job's supervisor was killed, and the job with it; run it again")


def timed_out(run: EndedRun) -> Iterator[Note]:
    if not run.outcome or not run.outcome.timed_out:
        return
    request, flag = run.setup.request, "--" if run.scope.caller.reader == "command" else ""
    if request.background:
        limit = run.scope.settings.limits.background_lifetime
        advice = f"`{flag}timeout` can be up to {limit} ms (limits.backgroundLifetime)"
    else:
        advice = f"raise `{flag}timeout` (up to {run.scope.settings.max_timeout} ms)"
        advice += "" if request.session or request.is_plain else f", or use `{flag}background`"
    yield Note("note", f"it was interrupted as by Ctrl-C. To give it longer, {advice}")


def limit_exceeded(run: EndedRun) -> Iterator[Note]:
    if run.outcome and (key := run.outcome.exceeded):
        limits = run.scope.settings.limits
        limit = limits.job_memory_bytes if key == MEMORY_LIMIT else limits.job_processes
        text = f"the job went past limits.{key} ({limit:,}); use less, or raise it"
        # In a cgroup a fork past the limit just fails, so the job may have ended by itself.
        yield Note("stopped" if run.outcome.exit_code == KILLED else "warning", text)


def backend_limitation(run: EndedRun) -> Iterator[Note]:
    if cause := run.setup.backend.explain(run.denials, run.setup.plan):
        yield Note("sandbox", cause)


def process_left_running(run: EndedRun) -> Iterator[Note]:
    """Tells a script that left a process running how to keep one."""
    if not run.report or not run.outcome or run.outcome.timed_out:
        return
    request, code = run.setup.request, run.code
    may_be_unawaited = request.language.syntax is None and not re.search(r"\bwait\b", code)  # A shell script.
    if request.session:
        # Other languages' helpers, such as a pool or a browser, are there for the session's later calls.
        if run.report.processes_left and may_be_unawaited and re.search(_AMPERSAND, code):
            text = "what `&` left running is paused between calls; for a server, use `background`"
            yield Note("note", text, is_aside=True)
        return
    if run.report.processes_left is None:
        has_left_one = may_be_unawaited and bool(_LINE_ENDS_IN_AMPERSAND.search(code))
    else:
        has_left_one = run.report.processes_left > 0
    # Many tools leave a helper for a moment, so the script must also show that it meant to leave something.
    if has_left_one and _STARTS_A_PROCESS.search(code) and not _ENDS_A_PROCESS.search(code):
        remedy = "keep it in the foreground of a `background` job" if request.background else "use `background`"
        text = f"a process that the script left running was ended with it; to keep one going, {remedy}"
        yield Note("note", text, is_aside=True)


def lost_picture(run: EndedRun) -> Iterator[Note]:
    request = run.setup.request
    if not request.session and (call := request.language.lost_picture(run.code)):
        text = f"{call} returns a picture only in a `session`. Use one, or save the figure in the project and read it"
        yield Note("note", text, is_aside=True)


class Hint(NamedTuple):
    find: Callable[[EndedRun], Iterator[Note]]
    # A run that was stopped or timed out is a failure.
    after: Literal["failure", "success", "both"]
    # A fact is a cause that ctxbox saw for itself. All of its notes are given, and no guess after it is.
    # A guess is a likely cause, read from the output. A reply gets at most one such note.
    # A remark is worth knowing but isn't a cause. It is always given.
    basis: Literal["fact", "guess", "remark"]
    # Whether it is about what a run loses at its end, which the commands of a shell keep.
    is_for_lone_runs: bool = False


# The order is that of the notes in a reply. Among guesses the first wins, so the more specific ones come first.
HINTS = (
    Hint(network.refused_hosts, "both", "fact"),
    Hint(git.relay_failures, "both", "fact"),
    Hint(network.unreached_server, "both", "fact"),
    Hint(files.uncovered_file, "both", "fact"),
    Hint(home.private_write, "both", "remark"),
    Hint(supervisor_killed, "failure", "fact"),
    Hint(limit_exceeded, "both", "fact"),
    Hint(timed_out, "failure", "remark"),
    Hint(access.not_run_outside, "failure", "remark"),
    # Git's output often goes through `tail`, which hides its exit code.
    Hint(tokens.proxy_not_trusted, "both", "guess"),
    Hint(tokens.stand_in_was_sent, "failure", "guess"),
    Hint(git.ssh_grant_missing, "both", "guess"),
    Hint(git.signing_grant_missing, "both", "guess"),
    Hint(git.login_grant_missing, "both", "guess"),
    Hint(network.ignored_closed_port, "success", "guess"),
    Hint(syscalls.foreign_program, "both", "guess"),
    Hint(syscalls.interrupted_syscall, "both", "guess"),
    Hint(macos.closed_loopback, "failure", "guess"),
    Hint(macos.limit_of_seatbelt, "both", "guess"),
    Hint(files.hidden_or_protected_path, "failure", "guess"),
    Hint(access.needs_privileges, "failure", "guess"),
    Hint(fresh_start.missing_after_earlier_cd, "both", "guess", is_for_lone_runs=True),
    Hint(access.closed_socket, "both", "guess"),
    Hint(home.closed_dependency, "failure", "guess"),
    # Until it may download, a package manager has only the user's folder, and fails to write there as well.
    Hint(network.package_grant_missing, "failure", "guess"),
    Hint(files.limit_of_tmp, "both", "guess"),
    Hint(files.denied_path, "both", "guess"),
    Hint(files.denied_write, "both", "guess"),
    Hint(home.closed_path_in_an_error, "both", "guess"),
    Hint(files.hidden_certificates, "failure", "guess"),
    Hint(files.missing_in_tmp, "failure", "guess", is_for_lone_runs=True),
    Hint(network.closed_port, "failure", "guess"),
    Hint(files.missing_credentials, "failure", "guess"),
    Hint(access.no_own_socket, "failure", "guess"),
    Hint(access.closed_gpu, "both", "guess"),
    Hint(access.withheld_variable, "failure", "guess"),
    Hint(network.network_off, "failure", "guess"),
    Hint(files.hidden_path_in_an_error, "failure", "guess"),
    Hint(files.denied_last_write, "failure", "guess"),
    Hint(backend_limitation, "failure", "guess"),
    Hint(access.variable_in_script, "both", "guess"),
    Hint(files.folder_looks_empty, "both", "remark"),
    Hint(home.closed_path_in_the_script, "both", "remark"),
    Hint(lost_picture, "success", "remark"),
    Hint(process_left_running, "both", "remark", is_for_lone_runs=True),
    Hint(fresh_start.process_of_another_run, "both", "remark", is_for_lone_runs=True),
    Hint(fresh_start.ends_in_cd, "success", "remark", is_for_lone_runs=True),
)


def hints_for(run: EndedRun) -> list[Note]:
    """Returns the hints for a run's reply. They look at the disk, so call this from a thread."""
    ending = "success" if run.succeeded else "failure"
    may_guess = run.outcome is not None and run.setup.backend.confines and not run.has_held_back
    notes: list[Note] = []
    for hint in HINTS:
        if hint.after not in (ending, "both") or (hint.is_for_lone_runs and run.setup.request.is_shell):
            continue
        if hint.basis != "guess":
            topics = {note.topic for note in notes if note.topic}
            found = [note for note in hint.find(run) if note.topic not in topics]
            notes += found
            if found and hint.basis == "fact":
                may_guess = False
        elif may_guess and (guess := next(hint.find(run), None)):
            notes.append(guess)
            # The setting that would have helped may be in a project file that the user hasn't trusted.
            notes += (Note("note", text) for text in run.scope.config.trust_notes)
            may_guess = False
    return [with_what_must_come_first(run, note._replace(text=printable(note.text))) for note in notes]
