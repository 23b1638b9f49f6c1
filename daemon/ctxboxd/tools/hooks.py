"""The answer to an editor's hook event."""

import os

import trio
from msgspec.structs import replace

from ctxboxd.digest.text import printable, size_of
from ctxboxd.hosts.answers import Answer, takes_advice_before
from ctxboxd.hosts.events import Event, output_of
from ctxboxd.hosts.judging import Judge
from ctxboxd.jobs.scope import Scope
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs import journal
from ctxboxd.runs.record import Kept
from ctxboxd.runs.replies import run_reply
from ctxboxd.tools.base import Call, Services
from ctxboxd.tools.briefing import briefing, note_edit
from ctxboxd.tools.editor_output import keep_if_useful
from ctxboxd.tools.execute import sized_call

_MOST_REMEMBERED = 5000
_DIGEST_SECONDS = 0.6


def _refusal(services: Services, host: str, scope: Scope, event: Event, judge: Judge) -> str | None:
    reason = judge.widening(services.paths.config_dir)
    if not reason and (denial := judge.denial()):
        reason = f"Refused: {denial.explanation}."
    if reason:
        reason = mask(printable(reason), secret_values(scope.caller.env))
        journal.note(scope.data, "refused", f"{host}: {printable(event.tool_name[:60])}", reason)
    return reason


class Hooks:
    def __init__(self) -> None:
        # Hashes of what each session has been told already.
        self._said: set[int] = set()
        self._compacted: set[str] = set()

    async def answer(self, call: Call, host: str, event: Event) -> Answer:
        if len(self._said) + len(self._compacted) > _MOST_REMEMBERED:
            self._said, self._compacted = set(), set()
        answer, scope, kept = await trio.to_thread.run_sync(self._decide, call, host, event)
        if kept is None or event.moment != "after" or (output := output_of(event)) is None:
            return answer
        size, also = sum(map(size_of, output)), f"\nwithout that tool: ctxbox read {kept.record.id}"
        budget = scope.settings.budget() - len(also)
        digest, _ = await sized_call(call, scope, size, run_reply, kept, "tool", "", budget, _DIGEST_SECONDS)
        text = digest + also
        call.services.usage.count("hook", size, size_of(text))
        return answer._replace(output=text)

    def _decide(self, call: Call, host: str, event: Event) -> tuple[Answer, Scope, Kept | None]:
        services, cwd = call.services, os.path.join(call.caller.cwd, event.cwd)
        caller = replace(call.caller, cwd=cwd if os.path.isdir(cwd) else call.caller.cwd, parent=0)
        scope, problem = services.scopes.resolve_or_default(caller, caller.cwd)
        if not event.is_subagent:
            services.scopes.whereabouts.report(call.caller.parent, scope.workspace)
        judged = event._replace(response=None), scope.config.policy, caller.cwd, caller.home
        judge = services.checker.run_from_thread(event.command, Judge, *judged)
        if event.moment == "before" and (reason := _refusal(services, host, scope, event, judge)):
            return Answer(deny=reason), scope, None
        if scope.settings.hooks.routing == "off":
            return Answer(), scope, None
        if event.moment == "after" and event.tool == "edit":
            for path in judge.paths:
                note_edit(scope, event.session, path)
        answer = self._briefing(services, scope, event, problem) or self._routing(host, event, scope, judge)
        return answer, scope, keep_if_useful(services.runs, host, scope, event, judge)

    def _briefing(self, services: Services, scope: Scope, event: Event, problem: str | None) -> Answer | None:
        """Some editors take no context at a compaction, so the session's next event carries it."""
        if event.moment == "compact":
            self._compacted.add(event.session)
        was_compacted = event.session in self._compacted
        if event.moment != "start" and not (was_compacted and event.moment in ("prompt", "after")):
            return None
        self._compacted.discard(event.session)
        resumed = event.session if event.resumes or was_compacted else None
        return Answer(context=briefing(services, scope, problem, resumed))

    def _routing(self, host: str, event: Event, scope: Scope, judge: Judge) -> Answer:
        if event.moment not in ("before", "after") or (flood := judge.flood()) is None:
            return Answer()
        what, instead = flood
        is_before = event.moment == "before"
        # A subagent may lack our tools, and anyone who does gets through by trying again.
        if scope.settings.hooks.routing == "enforce" and not event.is_subagent:
            if is_before and self._is_first_time(event.session, event.command, *event.paths, *event.urls):
                escape = "If you lack that tool, or need all of it (to edit it, say), repeat this call."
                return Answer(deny=f"ctxbox: {what} would fill the context. Use {instead}. {escape}")
        elif is_before == takes_advice_before(host) and self._is_first_time(event.session, what):
            return Answer(context=f"ctxbox: {what} can fill the context. Next time, use {instead}.")
        return Answer()

    def _is_first_time(self, *facts: str) -> bool:
        is_new = hash(facts) not in self._said
        self._said.add(hash(facts))
        return is_new
