"""The answer to an editor's hook event."""

import os
import time
from collections.abc import Iterator
from itertools import islice

import trio
from msgspec.structs import replace

from ctxboxd.digest.text import printable, shorten, size_of
from ctxboxd.errors import Refusal
from ctxboxd.hosts.answers import Answer, replaces_output, takes_advice_before
from ctxboxd.hosts.events import Event, output_of, unwrapped
from ctxboxd.hosts.judging import Judge
from ctxboxd.jobs.scope import Scope
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs import journal
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Kept, Record, title_of
from ctxboxd.runs.replies import run_reply
from ctxboxd.tools.base import Call
from ctxboxd.tools.execute import sized_call
from ctxboxd.tools.jobs import describe_run

_OPENING = (
    "ctxbox keeps long output out of this conversation. Run tests, builds and log queries with ctx_execute (or "
    "ctx_batch_execute): it returns the errors and the summary, and ctx_read opens the rest. Use ctx_execute_file to "
    "pull facts from a large file, and ctx_index or ctx_fetch_and_index, then ctx_search, for documents. Read files "
    "that you will edit with the usual tools. Scripts are sandboxed: they can write the project, and have no network "
    "or credentials unless the user grants them."
)
_WEAKER = {
    "landlock": " The sandbox here is Landlock: git hooks, git config and editor settings are checked after a run, "
    "not locked, and project files can't be hidden. Installing bubblewrap fixes that.",
    "none": " Warning: the sandbox is off, so scripts run unconfined.",
    "": " No sandbox works here, so scripts will be refused until `ctxbox doctor` passes.",
}
_RECAP_BYTES = 1950
_MOST_REMEMBERED = 5000
_DIGEST_SECONDS = 0.6


class Hooks:
    def __init__(self) -> None:
        # What each session has been told already.
        self._said: dict[tuple[str, str], None] = {}
        self._compacted: set[str] = set()

    def _first_time(self, event: Event, what: str) -> bool:
        if len(self._said) > _MOST_REMEMBERED:
            self._said, self._compacted = {}, set()
        is_new = (event.session, what) not in self._said
        self._said[event.session, what] = None
        return is_new

    async def answer(self, call: Call, host: str, event: Event) -> Answer:
        answer, scope, kept = await trio.to_thread.run_sync(self._decide, call, host, event)
        if kept is None or event.moment != "after" or (output := output_of(event)) is None:
            return answer
        size, also = sum(map(size_of, output)), f"\nwithout that tool: ctxbox read {kept.record.id}"
        budget = scope.settings.budget() - len(also)
        text = await sized_call(call, scope, size, run_reply, kept, "", budget, _DIGEST_SECONDS) + also
        call.services.usage.count("hook", size, size_of(text))
        return answer._replace(output=text)

    def _decide(self, call: Call, host: str, event: Event) -> tuple[Answer, Scope, Kept | None]:
        scopes = call.services.scopes
        cwd = os.path.join(call.caller.cwd, event.cwd)
        caller = replace(call.caller, cwd=cwd if os.path.isdir(cwd) else call.caller.cwd, parent=0)
        scope, problem = scopes.resolve_or_default(caller, caller.cwd)
        if not event.is_subagent:
            scopes.whereabouts.report(call.caller.parent, scope.workspace)
        judge = call.services.checker.run_from_thread(
            event.command, Judge, event._replace(response=None), scope.config.policy, caller.cwd, caller.home
        )
        if event.moment == "before":
            denial = judge.denial()
            if reason := judge.widening(call.services.paths.config_dir) or (
                denial and f"Refused: {denial.explanation}."
            ):
                reason = mask(printable(reason), secret_values(caller.env))
                journal.note(scope.data, "refused", f"{host}: {printable(event.tool_name[:60])}", reason)
                return Answer(deny=reason), scope, None
        if scope.settings.hooks.routing == "off":
            return Answer(), scope, None
        if event.moment == "compact":
            self._compacted.add(event.session)
        if event.moment == "after" and event.tool == "edit":
            for path in judge.paths:
                journal.note(f"{scope.data}/edits", "edited", printable(path), event.session)
        if event.moment == "start" or (
            event.session in self._compacted and event.moment in ("prompt", "after")
        ):
            resumes = event.resumes or event.session in self._compacted
            self._compacted.discard(event.session)
            lines = [
                _opening(call, scope) + shorten(f" {problem or ''}", 250).rstrip(),
                *(_recap(call, scope, event) if resumes else ()),
            ]
            answer = Answer(context=shorten(printable("\n".join(lines)), _RECAP_BYTES))
        else:
            answer = self._routing(host, event, scope, judge)
        return answer, scope, _keep(call, host, scope, event, judge)

    def _routing(self, host: str, event: Event, scope: Scope, judge: Judge) -> Answer:
        if event.moment not in ("before", "after") or (flood := judge.flood()) is None:
            return Answer()
        what, instead = flood
        advice = f"ctxbox: {what} can fill the context. Next time, use {instead}."
        # A subagent may lack our tools, and anyone who does gets through by trying again.
        if scope.settings.hooks.routing == "enforce" and not event.is_subagent:
            if event.moment == "before" and self._first_time(
                event, repr((event.command, event.paths, event.urls))
            ):
                escape = "If you lack that tool, or need all of it (to edit it, say), repeat this call."
                return Answer(deny=f"ctxbox: {what} would fill the context. Use {instead}. {escape}")
        elif (event.moment == "before") == takes_advice_before(host) and self._first_time(event, what):
            return Answer(context=advice)
        return Answer()


def _opening(call: Call, scope: Scope) -> str:
    try:
        writable = [scope.workspace.root] if scope.workspace.writable else []
        backend = call.services.backends.choose(
            scope.settings.sandbox, scope.caller.search_path, writable
        ).name
    except Refusal:
        backend = ""
    return _OPENING + _WEAKER.get(backend, "")


def _recap(call: Call, scope: Scope, event: Event) -> Iterator[str]:
    runs = call.services.runs
    edits = (
        item.subject
        for item in reversed(journal.events(f"{scope.data}/edits"))
        if item.detail == event.session
    )
    failures = (
        kept.record for kept in islice(runs.newest_first(scope.data), 50) if not kept.record.succeeded
    )
    parts = {
        "Files edited, latest first": [
            path.removeprefix(f"{scope.workspace.root}/") for path in dict.fromkeys(edits)
        ],
        "Last failures": [
            shorten(describe_run(record), 110) for record in failures if record.state != "running"
        ][:3],
        "Running": [shorten(describe_run(kept.record), 90) for kept in runs.running(scope.data)],
        "Indexed": call.services.library.source_names(scope.data),
    }
    return (
        shorten(f"{title}: {'; '.join(items)}", 350 if title != "Indexed" else 200)
        for title, items in parts.items()
        if items
    )


def _keep(call: Call, host: str, scope: Scope, event: Event, judge: Judge) -> Kept | None:
    """Keeps a failure for the recap, and an oversized result for its digest."""
    if (
        event.moment not in ("after", "failed")
        or event.tool not in ("shell", "mcp")
        or (output := output_of(event)) is None
    ):
        return None
    is_oversized = sum(map(size_of, output)) > scope.settings.budget() and replaces_output(host, event)
    if event.moment == "after" and (not is_oversized or judge.reads_to_edit()):
        return None
    response, secrets = (
        unwrapped(event.response),
        secret_values(scope.caller.env) if scope.config.grants else (),
    )
    details = response if isinstance(response, dict) else {}
    code = details.get(
        "exit_code", 1 if event.moment == "failed" or details.get("isError") or details.get("error") else None
    )
    title = title_of(event.command or event.tool_name, secrets)
    kept = call.services.runs.begin(
        scope.data, Record(number=0, language=host, title=title, started=time.time())
    )
    capture = Capture(kept.folder, scope.settings.limits.output_bytes, ())
    for writer, text in zip((capture.stdout, capture.stderr), output, strict=True):
        writer.store(mask(text, secrets).encode(errors="replace"))
    kept.record.notes = capture.finish()
    kept.record.state, kept.record.exit_code = (
        ("exited", code) if isinstance(code, int) else ("captured", None)
    )
    call.services.runs.end(kept)
    return None if capture.failure else kept
