"""Works out whether a request runs outside the sandbox, and with which variables. Call these from a thread."""

import os

from ctxboxd.config.scope import Scope
from ctxboxd.grants.resolver import without_unsafe_paths
from ctxboxd.languages.shell import with_unix_line_ends
from ctxboxd.policy.outside import NotPlain, PlainLine, plain_line, unlisted_commands, with_descriptors
from ctxboxd.protected.judge import Judge
from ctxboxd.protected.locations import workspace_paths
from ctxboxd.sandbox.backends.unconfined import Outside
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import GATE_FD, HIGHEST_FD, LaunchSpec
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, real_path, within_any
from ctxboxd.support.variables import matching_variables

_SEARCH_PATHS = """PATH LD_PRELOAD LD_LIBRARY_PATH DYLD_LIBRARY_PATH DYLD_INSERT_LIBRARIES PYTHONPATH NODE_PATH RUBYLIB
    PERL5LIB CLASSPATH""".split()
# The shell would run the file that either of the last two names.
_NOT_AS_THEY_ARE = (*_SEARCH_PATHS, "BASH_ENV", "ENV")
# A command outside has no other use for these descriptors.
_DESCRIPTORS = range(GATE_FD, HIGHEST_FD + 1)


class _WithOpenFiles(Outside):
    def __init__(self, files: dict[int, tuple[str, int]]) -> None:
        self._files = files

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        return super().render(plan, invocation)._replace(files=self._files)


def obstacle_to_running_outside(code: str, cwd: str, scope: Scope) -> str:
    """Returns why `sandbox.outside` doesn't apply to a shell script that starts in `cwd`, or "" if it does."""
    try:
        line = _line_of(code)
    except NotPlain as reason:
        return str(reason)
    if not line.commands:
        return "it has no command"
    if unlisted := next(unlisted_commands(line, scope.settings.sandbox.outside), None):
        advice = "; start the command in that folder instead" if unlisted.startswith("cd ") else ""
        return f"`{unlisted[:80]}` is not listed{advice}"
    if not is_within(cwd, scope.workspace.root):
        return "it doesn't start in the project"
    if len(line.redirections) > len(_DESCRIPTORS):
        return "it has too many redirections"
    for _, name, _ in line.redirections:
        if not _checked_path(os.path.join(cwd, name), scope):
            return f"it redirects to {name[:80]}, which is not an ordinary file of the project"
    return ""


def script_and_backend_outside(code: str, cwd: str, scope: Scope) -> tuple[str, Outside]:
    """Returns how to run a line that has no obstacle.

    Another job could put a symlink in the place of a file that was checked, and the shell would follow it.
    So the supervisor opens the files, and the line is given their descriptors.
    """
    line, files = _line_of(code), {}
    for number, (operator, name, _) in zip(_DESCRIPTORS, line.redirections, strict=False):
        if not (path := _checked_path(os.path.join(cwd, name), scope)):
            raise Refusal(f"{name[:80]} changed while it was being checked. Run the command again.")
        writing = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if ">>" in operator else os.O_TRUNC)
        files[number] = path, os.O_RDONLY if "<" in operator else writing
    return with_descriptors(line, [*files]), _WithOpenFiles(files)


def _line_of(code: str) -> PlainLine:
    return plain_line(with_unix_line_ends(code.removeprefix("\ufeff")))


def _checked_path(path: str, scope: Scope) -> str | None:
    """Returns the real path if it is a file that a job could write itself."""
    real, workspace = real_path(path), scope.workspace
    rules = Judge(workspace_paths(workspace, scope.caller.home, scope.caller.env)).rules
    is_free = not rules.is_protected(real) and not within_any(real, scope.credential_paths())
    is_allowed = scope.config.policy.decide_path("Edit", os.path.normpath(path), real).effect == "allow"
    return real if workspace.writable and is_within(real, workspace.root) and is_free and is_allowed else None


def environment_outside(scope: Scope, writable: list[str]) -> dict[str, str]:
    """Returns the caller's variables, without any folder of a search path in which a job could plant a program."""

    def is_safe(path: str) -> bool:
        return path.startswith("/") and not within_any(real_path(path), writable)

    env = scope.caller.env
    search_paths = {name: value for name, value in env.items() if name in _SEARCH_PATHS}
    others = {name: value for name, value in matching_variables(env, ["*"]).items() if name not in _NOT_AS_THEY_ARE}
    return {"PATH": os.defpath, "HOME": scope.caller.home} | others | without_unsafe_paths(search_paths, is_safe)
