"""Tells the history when an editor's own calls begin and end, and when a turn does. Call these from a thread."""

import os
import re
import time

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.editors.events import Event, ToolOutput
from ctxboxd.editors.hooks.context import HookContext
from ctxboxd.history.attribution import ToolCall
from ctxboxd.history.checkout import file_time
from ctxboxd.history.own_steps import CallEnd
from ctxboxd.project import worktree_containing
from ctxboxd.runs import journal
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import is_within, real_path
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Services

# How long after its event a hook stops waiting for the history.
_MAX_WAIT_SECONDS, _MIN_WAIT_SECONDS = 1.0, 0.1
_STEP_TOOLS = ("shell", "edit", "mcp")
# This finds a `&` that sends a command to the background, and not one in `&&`, `2>&1` or `&>`.
_AMPERSAND = re.compile(r"(?<![&>|<\\])&(?=\s|$|\))")
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|<<.*""", re.DOTALL)


def _history_scope(scopes: ScopeResolver, context: HookContext) -> Scope:
    """Returns the whole checkout that the call works in. For an edit, that is the one which holds its file."""
    scope = context.scope
    if context.event.tool == "edit" and context.call.paths:
        folder = os.path.dirname(context.call.paths[0])
        scope = scopes.at_folder(scope, worktree_containing(folder, scope.workspace, scope.caller.home).root)
    return scopes.of_whole_checkout(scope)


def _tool_call(context: HookContext, root: str) -> ToolCall:
    event = context.event
    paths = [os.path.join(real_path(os.path.dirname(path)), os.path.basename(path)) for path in context.call.paths]
    is_edit = event.tool == "edit" and bool(paths)
    if event.tool == "shell" and event.command:
        command = event.command
    else:
        command = " ".join([event.tool_name, *(path.removeprefix(f"{root}/") for path in dict.fromkeys(paths))])
    # Without an id, calls are paired by their order and input.
    identity = event.call_id or (event.tool_name, event.command, *event.paths)
    return ToolCall(
        key=ascii((event.session, identity)),
        kind="edit" if is_edit else "command",
        editor=context.editor.name,
        command=mask(command, secret_values(context.scope.caller.env)).encode(errors="replace").decode(),
        started=file_time(),
        # An edit of a symlink writes its target.
        paths=sorted({each for path in paths for each in (path, real_path(path)) if is_within(each, root)}),
        session=printable(event.session),
        agent=event.agent,
        only_reads=context.call.only_reads,
    )


def _call_end(context: HookContext, output: ToolOutput | None, run: StoredRun | None) -> CallEnd:
    event = context.event
    status = "failed" if event.phase == "failed" else ""
    if output and output.has_failed:
        status = f"exit {output.exit_code}" if output.exit_code else "failed"
    return CallEnd(status, event.seconds, _runs_on(event), run, context.scope.config.policy)


def _runs_on(event: Event) -> bool:
    """Whether a command goes on after its call has ended."""
    if event.tool != "shell":
        return False
    return event.is_background or bool(_AMPERSAND.search(_QUOTED.sub("", event.command[:20_000])))


def note_start(services: Services, context: HookContext, heard: float) -> None:
    """Notes a new session, a new turn, or a call that is about to run. `heard` is when the event arrived."""
    event, conversation = context.event, context.conversation
    is_step = event.phase == "before" and _needs_checkpoint(context)
    # A prompt's event is lost if the daemon was slow or down, but some editors name the turn in each event.
    has_new_id = event.phase == "before" and event.turn not in ("", conversation.turn)
    is_new_turn = (event.phase == "prompt" or has_new_id) and not event.is_subagent
    if not _keeps_history(context) or not (is_step or is_new_turn or event.phase == "start"):
        return
    with logging_failure("telling the history of an event", expected=(Refusal,)):
        scope = _history_scope(services.scopes, context)
        checkout, session = services.history.checkout(scope), printable(event.session)
        if is_new_turn:
            conversation.turn = event.turn
            # A call's start is taken from a clock that lags a little.
            entry = journal.LogEntry(time.time() - 0.01, "prompt", context.editor.name, "", session=session)
            entry.root, entry.turn = scope.workspace.root, printable(event.turn)
            journal.write(scope.data, entry)
            checkout.start_turn(session)
        elif event.phase == "start":
            checkout.get_ready()
        if is_step:
            checkout.begin(_tool_call(context, scope.workspace.root), max(_seconds_left(heard), _MIN_WAIT_SECONDS))


def note_end(
    services: Services, context: HookContext, heard: float, output: ToolOutput | None, run: StoredRun | None
) -> str:
    """Notes a call that has ended. Returns a line for the model if it destroyed what git can't bring back."""
    event, history = context.event, services.history
    if not _keeps_history(context) or not _needs_checkpoint(context) or event.phase not in ("after", "failed"):
        return ""
    with logging_failure("telling the history of an event", expected=(Refusal, TimeoutError)):
        scope = _history_scope(services.scopes, context)
        call = _tool_call(context, scope.workspace.root)
        checkout = history.with_open_call(call.key) or history.checkout(scope)
        is_same_project = checkout.scope.data == context.scope.data
        ended = checkout.end(call, _call_end(context, output, run if is_same_project else None))
        step = ended.result(max(_seconds_left(heard), _MIN_WAIT_SECONDS))
        history.note_growth(checkout.scope)
        if checkout.problem and not (step and step.id):
            return f"ctxbox: what that changed couldn't be noted for undo ({checkout.problem})."
        if step and step.summary.losses:
            has_tool = is_same_project and "ctx_undo" in context.offered_tools
            undo = f'ctx_undo(id="{step.id}")' if has_tool else f"`ctxbox undo {step.id}`"
            return f"ctxbox: {step.summary.losses}. If it was a mistake, use {undo}."
    return ""


def _needs_checkpoint(context: HookContext) -> bool:
    """A command that goes through `ctxbox shell` is a run, and that is its step."""
    is_a_run = context.event.tool == "shell" and context.stand_in and context.scope.settings.sandbox.changes != "off"
    return context.event.tool in _STEP_TOOLS and not is_a_run


def _keeps_history(context: HookContext) -> bool:
    return context.scope.settings.hooks.history and context.scope.workspace.writable


def _seconds_left(heard: float) -> float:
    return heard + _MAX_WAIT_SECONDS - time.monotonic()
