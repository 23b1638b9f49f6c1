"""Hints about variables, sockets, the GPU and commands that need to run outside."""

import os
import re
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase

from ctxboxd.config.allowances import danger_of
from ctxboxd.grants.allowance import Allowance
from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked, blocked_with_way_outside
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.planner import gpu_devices
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import real_path, within_any
from ctxboxd.support.safe_path import UNREACHABLE

# These describe the caller's terminal or editor, and so mean nothing to a job.
_SESSION_VARIABLE = re.compile(
    r"(?i)_|SHELL|SHLVL|OLDPWD|HOST(?:NAME)?|MAIL|EDITOR|VISUAL|PAGER|LESS\w*|PS\d|LINES|COLUMNS|TE?MP|NAME|\w*_proxy"
    r"|(?:XDG|TERM|CTXBOX|CLAUDE|CODEX|SSH|DBUS|BASH)\w*"
)
_VARIABLE_NAME = re.compile(r"\b[A-Z][A-Z0-9_]{2,}\b")
_ABOUT_A_VARIABLE = re.compile(r"(?i)\benv|variable|\bset\b|unset|missing|required|undefined|KeyError|not found|empty")
# Libraries try these by themselves, and go on without.
_INCIDENTAL_SOCKET = re.compile(r"/nscd/|/run/systemd/(?:userdb|resolve|journal)|/sss/|^/dev/log$|/avahi|winbind")
_CONNECTION_ERROR = re.compile(r"(?i)connect|socket|denied|not permitted|no such file|ENOENT|EACCES|running\?")
_UNIX_SOCKET = re.compile(r"AF_UNIX|\.sock\b|\.pipe\b|forkserver|unix:")
_PATH = re.compile(r"""/[^\s'"`:,()]+""")
_GPU_WORD = re.compile(
    r"(?i)cuda|nvidia|nvml|\bgpus?\b|rocm|\bhip\b|/dev/(?:dri|kfd|dxg)|vulkan|opencl|\bmps\b|\bmetal\b"
)
_NO_GPU = re.compile(r"(?i)\bno\b|not |n't |fail|unable|unavailable|error|denied|false")
_NEEDS_PRIVILEGES = re.compile(r"no new privileges|must be owned by uid 0|effective uid is not 0|sudo: .*not permitted")


def withheld_variable(run: EndedRun) -> Iterator[Note]:
    """Names a variable that the caller has, that the job didn't get, and that its error is about."""
    lines = [line for line in run.output.split("\n")[-40:] if _ABOUT_A_VARIABLE.search(line) or "Error" in line]
    yield from _withheld(run, _VARIABLE_NAME.findall("\n".join(reversed(lines))))


def variable_in_script(run: EndedRun) -> Iterator[Note]:
    """A script that reads a withheld variable gets an empty one, and may well succeed with a wrong result."""
    code = run.code
    if run.setup.request.language.syntax is None:  # The shell expands nothing in single quotes.
        code = re.sub(r"""("[^"]*")|'[^']*'""", lambda quoted: quoted[1] or quoted[0].replace("$", ""), code)
    uses = re.findall(r"""(?:\$\{?|(?i:env)\w*(?:\.get|\.fetch|::var)?[\[({.]\s*['"]?)([A-Z][A-Z0-9_]{2,})\b""", code)
    names = (name for name in uses if not re.search(rf"""\b{name}['"\]]*\s*=(?!=)|\b(?:for|read) {name}\b""", run.code))
    for note in _withheld(run, list(dict.fromkeys(names))[:50]):
        yield note._replace(kind="note", is_aside=True) if run.succeeded else note
        return


def _withheld(run: EndedRun, names: list[str]) -> Iterator[Note]:
    env = run.scope.caller.env
    for name in names:
        if env.get(name) and name not in (*run.setup.env, "PWD", "TMPDIR") and not _SESSION_VARIABLE.fullmatch(name):
            cause = f"the user has set {name}, but scripts don't get it"
            # A grant also opens the hosts that its token is for.
            grants = (each for each in PRESETS.values() if any(fnmatchcase(name, pattern) for pattern in each.env))
            grant = next((each.name for each in grants if each.is_required), None)
            yield blocked(cause, ("grant", grant) if grant else Allowance("env", name))


def closed_socket(run: EndedRun) -> Iterator[Note]:
    """Names a socket of this machine that the job tried, whatever it is called."""
    has_error = bool(_CONNECTION_ERROR.search(run.output))
    tried = [path for path in reversed(run.tried_sockets) if not _INCIDENTAL_SOCKET.search(path)]
    named = [path for path in tried if path in run.output]
    if run.succeeded:
        suspects = [path for path in named if has_error]
    elif run.tried_sockets:
        suspects = [*named, *(path for path in tried if has_error or path in run.code or not run.output.strip())]
    else:
        suspects = _PATH.findall(f"{run.output[-2000:]} {run.code[:2000]}") if has_error else []
    plan = run.setup.plan
    for path in (real_path(path) for path in suspects[:50] if "\0" not in path):
        if not _is_socket(path) or path in plan.sockets or within_any(path, plan.closed()):
            continue
        cause = f"the socket {path} is closed to scripts"
        if not run.setup.backend.allows_unix_sockets:
            yield blocked_with_way_outside(run, f"{cause}, and can't be opened on this kernel")
        else:
            yield blocked(cause, allowance := Allowance("socket", path), danger_of(allowance, run.scope))


def no_own_socket(run: EndedRun) -> Iterator[Note]:
    if run.denials and not run.setup.backend.allows_unix_sockets and _UNIX_SOCKET.search(run.code + run.output):
        yield Note("sandbox", f"this machine's Unix sockets are closed to scripts. {run.setup.backend.no_own_sockets}")


def _is_socket(path: str) -> bool:
    with logging_failure("looking for a socket", errnos=UNREACHABLE):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False


def closed_gpu(run: EndedRun) -> Iterator[Note]:
    """After a success it needs the script to be about the GPU too, as libraries fall back to the CPU."""
    is_in_script, end = bool(_GPU_WORD.search(run.code)), run.output[-2000:]
    if run.succeeded:
        is_likely = is_in_script and end == run.output and bool(_NO_GPU.search(end))
    else:
        has_complaint = any(_GPU_WORD.search(line) and _NO_GPU.search(line) for line in end.split("\n"))
        is_likely = has_complaint or (is_in_script and not end.strip())
    if is_likely and not run.setup.plan.has_gpu and (run.setup.backend.has_gpu_without_devices or gpu_devices()):
        note = blocked("this machine's GPU is closed to scripts", Allowance("device", "gpu"))
        yield note._replace(kind="note", is_aside=True) if run.succeeded else note


def needs_privileges(run: EndedRun) -> Iterator[Note]:
    if _NEEDS_PRIVILEGES.search(run.output):
        yield blocked_with_way_outside(run, "no program can gain privileges in the sandbox")


def not_run_outside(run: EndedRun) -> Iterator[Note]:
    if obstacle := run.setup.outside_obstacle:
        yield Note("sandbox", f"this ran in the sandbox although it has a command of sandbox.outside, as {obstacle}")
