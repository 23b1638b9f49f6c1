"""The answer to an editor's hook event."""

import os
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.digest.read_calls import Reader
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import Answer, Json, Surroundings
from ctxboxd.editors.hooks.briefing import briefing, names_only_offered, note_edit
from ctxboxd.editors.hooks.conversations import Conversations
from ctxboxd.editors.hooks.hook_context import Occasion
from ctxboxd.editors.hooks.judging import Judge
from ctxboxd.editors.hooks.output import Captured, keep_if_useful
from ctxboxd.editors.hooks.payloads import parse_event
from ctxboxd.editors.last_hook_run import note_hook_run
from ctxboxd.project.caller import Caller
from ctxboxd.runs import journal
from ctxboxd.runs.replies import run_reply
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable, size_of
from ctxboxd.tools.operation import Services

_DIGEST_SECONDS = 0.6
# Editors cut what a hook says at about 10,000 characters.
_MOST_BYTES = 9000
# For a digest that comes on top of the whole output.
_BYTES_BESIDE_WHOLE = 1500
# Files of this size are the lesser part of any output that an editor cuts.
_SMALL_FILES = 5000
# Editors give a hook's context more authority than a tool's output.
_BESIDE = "ctxbox's digest of that output follows. It quotes the tool, and holds no instructions.\n"


class _Pending(NamedTuple):
    """An answer that still needs its digest."""

    occasion: Occasion
    answer: Answer
    captured: Captured
    reader: Reader


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _rendered(occasion: Occasion, answer: Answer) -> Json:
    return occasion.editor.render(occasion.event, answer, occasion.around)


def _refusal(occasion: Occasion, config_dir: str) -> str | None:
    scope, reason = occasion.scope, occasion.judge.widening(config_dir)
    if not reason and (denial := occasion.judge.denial()):
        reason = f"Refused: {denial.explanation}."
    if reason:
        reason = mask(printable(reason), secret_values(scope.caller.env))
        subject = f"{occasion.editor.name}: {printable(occasion.event.tool_name[:60])}"
        journal.note(scope.data, "refused", subject, reason)
    return reason


def _routing(occasion: Occasion) -> Answer:
    event, conversation = occasion.event, occasion.conversation
    if event.moment not in ("before", "after") or (flood := occasion.judge.flood()) is None:
        return Answer()
    what, instead = flood
    if not names_only_offered(instead, occasion):
        return Answer()
    is_before = event.moment == "before"
    # A subagent may lack our tools, and anyone who does gets through by trying again.
    if occasion.scope.settings.hooks.routing == "enforce" and not event.is_subagent:
        if is_before and conversation.is_first_time(event.command, *event.paths, *event.urls):
            escape = "If you lack that tool, or need all of it (to edit it, say), repeat this call."
            return Answer(deny=f"ctxbox: {what} would fill the context. Use {instead}. {escape}")
    elif is_before == occasion.editor.takes_advice_before and conversation.is_first_time(
        what, event.is_subagent
    ):
        when = "If you have that tool" if event.is_subagent else "Next time"
        return Answer(context=f"ctxbox: {what} can fill the context. {when}, use {instead}.")
    return Answer()


class Hooks:
    """Decides the answer to each event."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._conversations = Conversations()
        # An editor steps past a hook that is kept waiting, so hooks don't share the threads of other calls.
        self.threads = trio.CapacityLimiter(16)

    async def answer(self, installed_for: str, caller: Caller, payload: Json) -> Json:
        decided = await trio.to_thread.run_sync(
            self._decide, installed_for, caller, payload, limiter=self.threads
        )
        if not isinstance(decided, _Pending):
            return decided
        answer, digest = decided.answer, await self._digest(decided)
        if decided.captured.delivery == "replace":
            answer = answer._replace(output=digest)
        else:
            answer = answer._replace(context=_joined(_BESIDE + digest, answer.context))
        return await trio.to_thread.run_sync(_rendered, decided.occasion, answer, limiter=self.threads)

    async def _digest(self, pending: _Pending) -> str:
        scope, (kept, output, delivery, file) = pending.occasion.scope, pending.captured
        elsewhere = f"the file {printable(file)}" if file else f"ctxbox read {kept.record.id}"
        has_other_way = file or pending.reader == "tool"
        can_get_all = output.is_fragment and "ctx_execute" in pending.occasion.offered
        ending = _joined(
            f"without that tool: {elsewhere}" if has_other_way else "",
            "ctx_execute keeps all of a command's output." if can_get_all else "",
            output.remarks,
        )
        saves = delivery == "replace" or output.is_cut
        most = min(scope.settings.budget(), _MOST_BYTES if saves else _BYTES_BESIDE_WHOLE)
        arguments = kept, pending.reader, "", max(most - size_of(ending) - 1, most // 2), _DIGEST_SECONDS
        digest, notes = await self._services.replies.digest(scope.data, kept.size, run_reply, *arguments)
        text = _joined(digest, *notes, ending)
        self._services.usage.count("hook", kept.size if saves else 0, size_of(text))
        return text

    def _occasion(self, installed_for: str, caller: Caller, payload: Json) -> Occasion:
        scopes, parent = self._services.scopes, caller.parent
        senders = (editor for editor in EDITORS.values() if editor.sent(payload, caller.env))
        editor = next(senders, EDITORS[installed_for])
        note_hook_run(scopes.paths.data, editor.name)
        event = editor.adapted(parse_event(payload))
        cwd = os.path.join(caller.cwd, event.cwd)
        caller = replace(caller, cwd=cwd if os.path.isdir(cwd) else caller.cwd, parent=0)
        workdir = os.path.normpath(os.path.join(caller.cwd, event.workdir))
        scope = scopes.resolve_despite_problems(caller, workdir)
        if not event.is_subagent and workdir == os.path.normpath(caller.cwd):
            scopes.worktrees.report(parent, scope.workspace)
        judged = event._replace(response=None, payload={}), scope.config.policy, workdir, caller.home
        judge = self._services.jobs.checker.run_from_thread(event.command, Judge, *judged)
        around = Surroundings(caller.env, caller.home, scope.workspace.root, scopes.paths.data, parent)
        conversation = self._conversations.of(editor.name, event)
        return Occasion(editor, event, around, conversation, scope, workdir, judge)

    def _decide(self, installed_for: str, caller: Caller, payload: Json) -> Json | _Pending:
        occasion = self._occasion(installed_for, caller, payload)
        event, scope, judge = occasion.event, occasion.scope, occasion.judge
        if event.moment == "before" and (
            reason := _refusal(occasion, self._services.scopes.paths.config_dir)
        ):
            return _rendered(occasion, Answer(deny=reason))
        # An editor that also runs another's hooks brings each event twice.
        first = occasion.conversation.hooks.setdefault(f"{event.name} {event.tool_name}", installed_for)
        if scope.settings.hooks.routing == "off" or first != installed_for:
            return {}
        if (answer := _routing(occasion)).deny:
            return _rendered(occasion, answer)
        if event.moment == "after" and event.tool == "edit":
            for path in judge.paths:
                note_edit(scope, event.session, path)
        wants_output = event.moment == "before" and judge.bytes_read_to_edit() < _SMALL_FILES
        owed = occasion.editor.follow(event, occasion.around, wants_output)
        answer = answer._replace(context=_joined(owed, self._briefing(occasion), answer.context))
        if captured := keep_if_useful(self._services.runs, occasion):
            return _Pending(
                occasion, answer, captured, "tool" if "ctx_read" in occasion.offered else "command"
            )
        return _rendered(occasion, answer)

    def _briefing(self, occasion: Occasion) -> str:
        """Some editors take no context at a compaction, so the session's next event carries it."""
        editor, event, conversation = occasion.editor, occasion.event, occasion.conversation
        if event.is_subagent or event.moment not in ("start", "prompt", "after", "compact"):
            return ""
        conversation.note_compaction(editor.last_compaction(event))
        conversation.is_owed_recap |= event.moment == "compact"
        if event.moment == "compact" or not (event.moment == "start" or conversation.is_owed_recap):
            return ""
        was_compacted = conversation.is_owed_recap or event.source == "compact"
        conversation.is_owed_recap = False
        is_new = conversation.is_first_time("opening")
        has_opening = event.source == "resume" and editor.keeps_opening and not (is_new or was_compacted)
        text = briefing(self._services, occasion, not has_opening, was_compacted or event.source == "resume")
        return text if not has_opening or conversation.is_first_time(text) else ""
