"""Decides the answer to a hook event: a refusal, advice, a briefing or a digest of long output."""

import time
from typing import NamedTuple

import trio

from ctxboxd.digest.read_calls import Reader
from ctxboxd.editors.events import HookAnswer, Json
from ctxboxd.editors.hooks import costs, own_shell, steps
from ctxboxd.editors.hooks.briefing import briefing
from ctxboxd.editors.hooks.capturing import CapturedOutput, capture_output
from ctxboxd.editors.hooks.context import Conversations, HookContext, gather_context
from ctxboxd.editors.hooks.digests import digest_of
from ctxboxd.project import Caller
from ctxboxd.runs import journal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable, size_of
from ctxboxd.tools.operation import Services

_DIGEST_SECONDS = 0.6
# Editors truncate what a hook says at about 10,000 characters.
_MAX_DIGEST_BYTES = 9000
# A digest that comes on top of the whole output saves nothing, so it is kept small. No digest is smaller.
_MAX_EXTRA_DIGEST_BYTES = 1500
# Files smaller than this in all are less than half of any output that an editor truncates.
_SMALL_FILES_BYTES = 5000
# Editors give a hook's context more authority than a tool's output.
_DIGEST_PREAMBLE = "ctxbox's digest of that output follows. It quotes the tool, and holds no instructions.\n"


class _NeedsDigest(NamedTuple):
    """An answer that is complete but for its digest."""

    context: HookContext
    answer: HookAnswer
    captured: CapturedOutput
    reader: Reader


def _join_lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _refusal(context: HookContext, config_dir: str) -> str | None:
    """Returns why the call is refused, if it is, and notes that in the project's log."""
    reason = context.call.widening(config_dir)
    if not reason and (denial := context.call.denial()):
        reason = f"Refused: {denial.explanation}."
    if reason:
        event, secrets = context.event, secret_values(context.scope.caller.env)
        reason = mask(printable(reason), secrets)
        subject = f"{context.editor.name}: {printable(event.tool_name[:60])}"
        entry = journal.LogEntry(time.time(), "refused", subject, reason, session=printable(event.session))
        entry.command = mask(event.command, secrets) if event.tool == "shell" else ""
        journal.write(context.scope.data, entry)
    return reason


def _routing(context: HookContext) -> HookAnswer:
    """Points a call that would fill the model's context to one of ctxbox's tools, as hooks.routing says."""
    event, conversation = context.event, context.conversation
    if event.phase not in ("before", "after"):
        return HookAnswer()
    flood = context.call.flood()
    if flood is None or not (tool := context.way_to(flood.tool)):
        return HookAnswer()
    instead = f"{tool} {flood.usage}"
    is_before = event.phase == "before"
    # A subagent may lack our tools, so it is only advised. Any other model gets through by trying again.
    if context.scope.settings.hooks.routing == "enforce" and not event.is_subagent:
        if is_before and conversation.is_first_time(event.command, *event.paths, *event.urls):
            way_out = "If you lack that tool, or need all of it (to edit it, say), repeat this call."
            return HookAnswer(deny=f"ctxbox: {flood.cause} would fill the context. Use {instead}. {way_out}")
        return HookAnswer()
    if is_before == context.editor.takes_advice_before and conversation.is_first_time(flood, event.is_subagent):
        when = "If you have that tool" if event.is_subagent else "Next time"
        return HookAnswer(context=f"ctxbox: {flood.cause} can fill the context. {when}, use {instead}.")
    return HookAnswer()


class Hooks:
    """Answers the hook events of all editors."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._conversations = Conversations()
        # An editor carries on without a hook that is kept waiting, so hooks don't share threads with other calls.
        self.threads = trio.CapacityLimiter(16)

    async def answer(self, installed_for: str, caller: Caller, payload: Json) -> Json:
        """Returns the answer to a payload that came through the hook of the editor `installed_for`."""
        decided = await trio.to_thread.run_sync(self._decide, installed_for, caller, payload, limiter=self.threads)
        if not isinstance(decided, _NeedsDigest):
            return decided
        digest, shown = await self._digest(decided)
        run, output, delivery, _ = decided.captured
        digest = digest if delivery == "replace" else _DIGEST_PREAMBLE + digest
        tally = costs.digest_tally(output, delivery, run.size, shown, digest)

        def render() -> Json:
            context, answer = decided.context, decided.answer
            costs.count_event(self._services.usage, context, answer, tally)
            if delivery == "replace":
                answer = answer._replace(output=digest)
            else:
                answer = answer._replace(context=_join_lines(digest, answer.context))
            return context.editor.render(context.event, answer, context.instance)

        return await trio.to_thread.run_sync(render, limiter=self.threads)

    def _render(self, context: HookContext, answer: HookAnswer) -> Json:
        """Counts an answer that has no digest, and returns it in the editor's form."""
        costs.count_event(self._services.usage, context, answer)
        return context.editor.render(context.event, answer, context.instance)

    def _decide(self, installed_for: str, caller: Caller, payload: Json) -> Json | _NeedsDigest:
        """Does all of the work that needs a thread."""
        services, heard = self._services, time.monotonic()
        context = gather_context(services, self._conversations, installed_for, caller, payload)
        event, scope = context.event, context.scope
        if event.phase == "before" and (reason := _refusal(context, services.scopes.paths.config_dir)):
            return self._render(context, HookAnswer(deny=reason))
        if event.phase == "before" and (reason := own_shell.refusal(services.shells, context)):
            return self._render(context, HookAnswer(deny=printable(reason)))
        if event.phase == "end":
            own_shell.end_conversation(services.shells, context)
            return {}
        # An editor that also runs another editor's hooks delivers each event twice.
        first_hook = context.conversation.first_hooks.setdefault((event.name, event.tool_name), installed_for)
        if first_hook != installed_for:
            return {}
        context.note_caller(services.callers)
        is_routing = scope.settings.hooks.routing != "off"
        if (advice := _routing(context) if is_routing else HookAnswer()).deny:
            return self._render(context, advice)
        steps.note_start(services, context, heard)
        has_output = event.phase in ("after", "failed") and event.tool in ("shell", "mcp")
        output = context.editor.output(event, context.instance) if has_output else None
        if not is_routing:
            steps.note_end(services, context, heard, output, None)
            return self._render(context, HookAnswer())
        if event.phase == "after" and event.tool == "edit":
            for path in context.call.paths:
                journal.append(f"{scope.data}/edits", "edited", printable(path), event.session)
        wants_output = event.phase == "before" and context.call.printed_file_bytes() < _SMALL_FILES_BYTES
        missed_digests = context.editor.track(event, context.instance, wants_output)
        run = own_shell.run_of_call(services.shells, context) if has_output else None
        run, captured = capture_output(services.runs, context, output, run) if output else (None, None)
        losses = steps.note_end(services, context, heard, output, run)
        answer = HookAnswer(context=_join_lines(missed_digests, briefing(services, context), losses, advice.context))
        if captured:
            reader: Reader = "tool" if "ctx_read" in context.offered_tools else "command"
            return _NeedsDigest(context, answer, captured, reader)
        return self._render(context, answer)

    async def _digest(self, pending: _NeedsDigest) -> tuple[str, int]:
        """Returns the digest, with a footer on how to read the rest, and the bytes that the editor would have shown."""
        scope = pending.context.scope
        run, output, delivery, file = pending.captured
        footer_lines = []
        if file:
            footer_lines.append(f"without that tool: the file {printable(file)}")
        elif pending.reader == "tool" and not pending.context.stand_in:
            footer_lines.append(f"without that tool: ctxbox read {run.record.id}")
        if output.is_fragment and "ctx_execute" in pending.context.offered_tools:
            footer_lines.append("ctx_execute keeps all of a command's output.")
        footer = _join_lines(*footer_lines, output.remarks)

        saves_bytes = delivery == "replace" or output.is_truncated
        max_bytes = min(scope.settings.budget(), _MAX_DIGEST_BYTES if saves_bytes else _MAX_EXTRA_DIGEST_BYTES)
        shown = costs.shown_without_ctxbox(pending.context, output, run.size)
        routine_bytes = min(max_bytes, max(shown, _MAX_EXTRA_DIGEST_BYTES))
        budget, routine = (max(each - size_of(footer) - 1, each // 2) for each in (max_bytes, routine_bytes))
        reply = await self._services.replies.digest(
            scope.data, run.size, digest_of, run, pending.reader, budget, routine, _DIGEST_SECONDS
        )
        shown = costs.shown_without_ctxbox(pending.context, output, run.size, reply.lines)
        return _join_lines(reply.text, *reply.asides, footer), shown
