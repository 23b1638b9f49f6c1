"""The hooks' part where `ctxbox shell` stands in for an editor's shell. Call these from a thread."""

import os
import stat

import trio

from ctxbox.set_aside import command_key
from ctxboxd.editors.hooks.context import HookContext
from ctxboxd.editors.processes import editor_pid
from ctxboxd.editors.shell_call import is_stand_in
from ctxboxd.jobs.shell.conversations import ConversationShell, Shells
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import real_path
from ctxboxd.support.safe_path import UNREACHABLE, state_of


def _shells_of(shells: Shells, context: HookContext) -> list[ConversationShell]:
    """Returns the editor's shells, with the one that was used last first."""
    return sorted(shells.of_owner(editor_pid(context.instance.parent)), key=lambda shell: -shell.last_used)


def refusal(shells: Shells, context: HookContext) -> str:
    """Returns why a call must not go ahead, or ""."""
    event, stand_in = context.event, context.stand_in
    if not stand_in:
        return ""
    if event.tool == "shell" and not os.access(stand_in, os.X_OK):
        # The editor would fall back to the user's shell.
        name = context.editor.name
        return (
            f"Refused: this shell should run in ctxbox's sandbox, but {stand_in} is missing. The user can run "
            f"`ctxbox install {name} --shell` to mend that, or `ctxbox uninstall {name} --shell` to turn it off."
        )
    if event.tool == "shell" and (conflict := context.editor.shell_conflict(context.instance)):
        return f"Refused: {conflict}."
    if event.tool == "edit" and any(is_stand_in(real_path(path)) for path in context.call.paths):
        return "Refused: only the user may change ctxbox's stand-in for the shell. Tell them what you need."
    if event.tool in ("read", "search", "edit"):
        for path in (path for path in context.call.paths if path.startswith("/tmp/")):
            if stored := _newer_in_shells_tmp(shells, context, path):
                return f"ctxbox: the shell has a /tmp of its own. What it has at {path} is at {stored} for this tool."
    return ""


def _newer_in_shells_tmp(shells: Shells, context: HookContext, path: str) -> str:
    """Returns where a file is that a command has written in its /tmp, unless the host has a newer one."""
    own = (
        shell
        for shell in _shells_of(shells, context)
        if context.event.is_subagent or shell.key.conversation == context.event.session
    )
    for stored in (shell.tmp + path.removeprefix("/tmp") for shell in own):
        with logging_failure("looking into a conversation's /tmp", errnos=UNREACHABLE):
            ours, theirs = state_of(stored), state_of(path)
            is_file = ours and stat.S_ISREG(ours.mode) and ours.size
            if ours and (ours.modified > theirs.modified and is_file if theirs else not stat.S_ISLNK(ours.mode)):
                return stored
    return ""


def run_of_call(shells: Shells, context: HookContext) -> StoredRun | None:
    """Returns the run of the command that has just ended, if it went through `ctxbox shell`."""
    if context.event.tool != "shell" or not context.stand_in:
        return None
    key = command_key(context.event.command)
    return next(filter(None, (shell.runs.pop(key, None) for shell in _shells_of(shells, context))), None)


def end_conversation(shells: Shells, context: HookContext) -> None:
    """Ends its shells. One in which the editor has a background command stays until the editor exits."""
    own = (shell for shell in _shells_of(shells, context) if shell.key.conversation == context.event.session)
    trio.from_thread.run_sync(shells.end_soon, [shell for shell in own if not shell.has_command])
