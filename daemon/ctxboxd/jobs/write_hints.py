"""Names the narrowest setting that would permit a write which the sandbox refused. Call these from a thread."""

import os
import re

from ctxboxd.jobs.prepare import Setup
from ctxboxd.sandbox.denied_writes import DeniedPaths
from ctxboxd.sandbox.state.moving import users_folders
from ctxboxd.supervisor.messages import ExitReport
from ctxboxd.support.files import is_within, parents, within_any

# Folders that hold the state of many tools, and so are too much to open for one.
_SHARED_STATE = (".config", ".cache", ".local", ".local/share", ".local/state")
# A script that could write one of these could run anything as the user.
_OBEYED = re.compile(
    r"/\.(?:ssh|gnupg|gitconfig|(?:bash_|z)?(?:profile|login)|bashrc|zshrc|zshenv"
    r"|config/(?:git|systemd|autostart|environment\.d|fish))(?:$|/|\.lock)"
)


def is_tool_state(path: str, home: str) -> bool:
    return path.startswith(f"{home}/.")


def _nearest(path: str) -> str:
    return next(filter(os.path.exists, (path, *parents(path))))


def _tools_folder(path: str, home: str, search_path: str) -> str:
    """The least that lets the tool finish. It goes on to write beside `path`, so that alone would not do."""
    steps = [step for step in reversed([path, *parents(path)]) if is_tool_state(step, home)]
    if environment := next((step for step in steps if os.path.exists(f"{step}/pyvenv.cfg")), None):
        return environment
    if checkout := next((step for step in steps if os.path.exists(f"{step}/.git")), None):
        steps = steps[steps.index(checkout) :]
    # A script that can write a folder of PATH can plant a program there.
    too_wide = {above for folder in search_path.split(":") for above in parents(folder)}
    too_wide |= set(search_path.split(":")) - {path, os.path.dirname(path)}
    too_wide |= {f"{home}/{name}" for name in _SHARED_STATE}
    return next((step for step in steps if step not in too_wide), path)


def unwritable(setup: Setup, path: str) -> str | None:
    """Gives None for a path that the job may write, or that the user can't write either."""
    plan, scope = setup.plan, setup.request.scope
    if within_any(path, [*plan.writable, *plan.closed()]) or not os.access(_nearest(path), os.W_OK):
        return None
    if is_within(path, scope.workspace.root) and not scope.workspace.writable:
        return "the workspace is your home folder, which is read-only; start in a project folder"
    if os.path.dirname(path) == "/tmp":
        return f"{path} can't be written; use $TMPDIR"
    if (edit := scope.config.policy.on_path("Edit", path)).rule:
        return f"{path} is read-only under {edit.rule}"
    home, folder = os.path.realpath(scope.caller.home), _nearest(os.path.dirname(path))
    if is_tool_state(path, home) and _OBEYED.match(path[len(home) :]):
        return f"{path} is obeyed by programs outside the sandbox; the user can change it in their terminal"
    if is_tool_state(path, home):
        folder = _tools_folder(path, home, scope.caller.search_path)
        if plan.state or os.path.dirname(path) == home:
            return f"{path} is outside the workspace; the user can change it in their terminal, or {_opening(folder)}"
    elif folder == home:
        return f"{path} is outside the workspace; write inside it, or the user can {_opening(path)}"
    return f"{path} is outside the workspace; the user can {_opening(folder)}"


def _opening(path: str) -> str:
    return (
        f'add "{path}" to sandbox.write'
        if os.path.exists(path)
        else f'create "{path}" and add it to sandbox.write'
    )


def refused_write(setup: Setup, ending: ExitReport, output: str, denials: list[str]) -> str | None:
    """A refusal that the job complained of. `denials` is the lines of `output` that speak of one.

    A tool that succeeds without its own cache or settings folder has lost nothing.
    """
    home, complaints = os.path.realpath(setup.request.scope.caller.home), "\n".join(denials)
    refused = [
        path
        for path in reversed(ending.of_handler(DeniedPaths).paths)
        if ending.exit_code or not is_tool_state(path, home)
    ]
    named = [path for path in refused if os.path.basename(path) in complaints]
    named += [path for path in refused if path in output and not _is_warned_of(path, output)]
    # Some tools wrap their messages, even inside a path.
    unwrapped = output.replace("\n", "")
    named += [path for path in refused if path not in output and path in unwrapped]
    # Removing what isn't there fails too on a read-only mount, which the record doesn't count as a refusal.
    named += re.findall(r"Read-only file system: ?'(/[^']+)'", unwrapped) if ending.exit_code else []
    unnamed = refused[:1] if denials and ending.exit_code and "/" not in complaints else []
    return next(filter(None, (unwritable(setup, path) for path in (*named, *unnamed))), None)


def _is_warned_of(path: str, output: str) -> bool:
    return all("warn" in line.lower() for line in output.split("\n") if path in line)


def refused_last(setup: Setup, ending: ExitReport) -> str | None:
    """Some tools give up without saying why. But many try for a history file as they leave, which is no cause."""
    home = os.path.realpath(setup.request.scope.caller.home)
    if not ending.of_handler(DeniedPaths).was_last_action or not is_within(
        path := ending.of_handler(DeniedPaths).paths[-1], home
    ):
        return None
    is_history = os.path.dirname(path) == home and setup.plan.state and is_tool_state(path, home)
    # A tool of the table works without writing the user's folder, though it may try.
    is_listed = within_any(path, users_folders(setup.request.scope.caller.env, home).values())
    return None if is_history or is_listed else unwritable(setup, path)
