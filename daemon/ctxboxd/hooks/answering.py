"""The answer to an editor's hook event."""

import os

import trio
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event
from ctxboxd.hooks.briefing import briefing, note_edit
from ctxboxd.hooks.judging import Judge
from ctxboxd.hooks.output import keep_if_useful
from ctxboxd.project.caller import Caller
from ctxboxd.runs import journal
from ctxboxd.runs.record import Kept
from ctxboxd.runs.replies import run_reply
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable, size_of
from ctxboxd.tools.operation import Services

_MOST_REMEMBERED = 5000
_DIGEST_SECONDS = 0.6


def _refusal(services: Services, editor: Editor, scope: Scope, event: Event, judge: Judge) -> str | None:
    reason = judge.widening(services.scopes.paths.config_dir)
    if not reason and (denial := judge.denial()):
        reason = f"Refused: {denial.explanation}."
    if reason:
        reason = mask(printable(reason), secret_values(scope.caller.env))
        journal.note(scope.data, "refused", f"{editor.name}: {printable(event.tool_name[:60])}", reason)
    return reason


class Hooks:
    """Decides the answer to each event, and remembers what each session has been told."""

    def __init__(self, services: Services) -> None:
        self._services = services
        # Hashes of what each session has been told already.
        self._said: set[int] = set()
        self._compacted: set[str] = set()

    async def answer(self, editor: Editor, caller: Caller, event: Event) -> Answer:
        if len(self._said) + len(self._compacted) > _MOST_REMEMBERED:
            self._said, self._compacted = set(), set()
        answer, scope, kept = await trio.to_thread.run_sync(self._decide, editor, caller, event)
        if kept is None or event.moment != "after":
            return answer
        also = f"\nwithout that tool: ctxbox read {kept.record.id}"
        budget = scope.settings.budget() - len(also)
        arguments = kept, caller.reader, "", budget, _DIGEST_SECONDS
        digest, _ = await self._services.replies.digest(scope.data, kept.size, run_reply, *arguments)
        text = digest + also
        self._services.usage.count("hook", kept.size, size_of(text))
        return answer._replace(output=text)

    def _decide(self, editor: Editor, caller: Caller, event: Event) -> tuple[Answer, Scope, Kept | None]:
        services, parent, cwd = self._services, caller.parent, os.path.join(caller.cwd, event.cwd)
        caller = replace(caller, cwd=cwd if os.path.isdir(cwd) else caller.cwd, parent=0)
        scope, problem = services.scopes.resolve_or_default(caller, caller.cwd)
        if not event.is_subagent:
            services.scopes.worktrees.report(parent, scope.workspace)
        judged = event._replace(response=None), scope.config.policy, caller.cwd, caller.home
        judge = services.jobs.checker.run_from_thread(event.command, Judge, *judged)
        if event.moment == "before" and (reason := _refusal(services, editor, scope, event, judge)):
            return Answer(deny=reason), scope, None
        if scope.settings.hooks.routing == "off":
            return Answer(), scope, None
        if event.moment == "after" and event.tool == "edit":
            for path in judge.paths:
                note_edit(scope, event.session, path)
        answer = self._briefing(scope, event, problem) or self._routing(editor, event, scope, judge)
        return answer, scope, keep_if_useful(services.runs, editor, scope, event, judge)

    def _briefing(self, scope: Scope, event: Event, problem: str | None) -> Answer | None:
        """Some editors take no context at a compaction, so the session's next event carries it."""
        if event.moment == "compact":
            self._compacted.add(event.session)
        was_compacted = event.session in self._compacted
        if event.moment != "start" and not (was_compacted and event.moment in ("prompt", "after")):
            return None
        self._compacted.discard(event.session)
        resumed = event.session if event.resumes or was_compacted else None
        return Answer(context=briefing(self._services, scope, problem, resumed))

    def _routing(self, editor: Editor, event: Event, scope: Scope, judge: Judge) -> Answer:
        if event.moment not in ("before", "after") or (flood := judge.flood()) is None:
            return Answer()
        what, instead = flood
        is_before = event.moment == "before"
        # A subagent may lack our tools, and anyone who does gets through by trying again.
        if scope.settings.hooks.routing == "enforce" and not event.is_subagent:
            if is_before and self._is_first_time(event.session, event.command, *event.paths, *event.urls):
                escape = "If you lack that tool, or need all of it (to edit it, say), repeat this call."
                return Answer(deny=f"ctxbox: {what} would fill the context. Use {instead}. {escape}")
        elif is_before == editor.takes_advice_before and self._is_first_time(event.session, what):
            return Answer(context=f"ctxbox: {what} can fill the context. Next time, use {instead}.")
        return Answer()

    def _is_first_time(self, *facts: str) -> bool:
        is_new = hash(facts) not in self._said
        self._said.add(hash(facts))
        return is_new
