"""Tells a new session about ctxbox, and a compacted or resumed one where it stood. Call this from a thread."""

from collections.abc import Iterator
from itertools import islice

from ctxboxd.config.scope import Scope
from ctxboxd.editors.hooks.context import HookContext
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable, shorten
from ctxboxd.tools.operation import Services

_MAX_BRIEFING_BYTES = 1950

# The sentences that introduce the tools. Each is said only if the model is offered the tool beside it.
_TOOL_TIPS = {
    "ctx_execute": "Use ctx_execute for tests, builds and logs.",
    "ctx_read": "ctx_read opens the rest of a digest.",
}
# The model sees no description of a tool that isn't loaded, so it is told what there is to look for.
_USES = {"ctx_undo": "undo any change", "ctx_search": "search code and documents", "ctx_fetch_and_index": "fetch pages"}
_NO_SANDBOX = "No sandbox works here, so scripts will be refused until `ctxbox doctor` passes."


def _introduction(services: Services, context: HookContext) -> str:
    """Returns the sentences that tell a new session about ctxbox."""
    sentences = [tip for tool, tip in _TOOL_TIPS.items() if tool in context.offered_tools]
    if sentences:
        sentences.insert(0, "ctxbox shortens long output.")
    if uses := [use for tool, use in _USES.items() if context.way_to(tool) and tool not in context.listing.loaded]:
        sentences.append(f"It has more tools to load: {'; '.join(uses)}.")
    if "ctx_execute" in context.offered_tools:
        try:
            about_sandbox = services.jobs.preparer.backend_for(context.scope).briefing
        except Refusal:
            about_sandbox = _NO_SANDBOX
        sentences.append(about_sandbox)
    if problems := context.scope.config.problems:
        sentences.append(shorten(problems[0], 250))
    return " ".join(filter(None, sentences))


def _last_failures(services: Services, scope: Scope) -> list[Record]:
    """Returns the most recent commands whose latest run failed."""
    latest: dict[str, Record] = {}
    for run in islice(services.runs.newest_first(scope.data), 50):
        latest.setdefault(run.record.script_key or run.record.id, run.record)
    return [record for record in latest.values() if not record.succeeded and record.state != "running"][:3]


def _recap(services: Services, scope: Scope, session: str) -> Iterator[str]:
    """Yields the lines that remind a compacted or resumed session of where it stood."""
    entries = reversed(journal.events(f"{scope.data}/edits"))
    edits = (entry.subject for entry in entries if entry.detail == session)
    edited = [path.removeprefix(f"{scope.workspace.root}/") for path in dict.fromkeys(edits)]
    running = (run.record for run in services.runs.running(scope.data))
    for title, items, max_bytes in (
        ("Files edited, latest first", edited, 350),
        ("Last failures", [shorten(record.summary, 110) for record in _last_failures(services, scope)], 350),
        ("Running", [shorten(record.summary, 90) for record in running], 350),
        ("Indexed", services.library.source_names(scope.data), 200),
    ):
        if items:
            yield shorten(f"{title}: {'; '.join(items)}", max_bytes)


def briefing(services: Services, context: HookContext) -> str:
    """Returns the introduction and the recap, as far as the session needs them now."""
    editor, event, conversation = context.editor, context.event, context.conversation
    if event.is_subagent or event.phase not in ("start", "prompt", "after", "compact"):
        return ""
    conversation.note_compaction(editor.last_compaction(event))
    if event.phase == "compact":
        # Some editors take no context at a compaction, so the session's next event carries the recap.
        conversation.needs_recap = True
        return ""
    if event.phase != "start" and not conversation.needs_recap:
        return ""
    was_compacted = conversation.needs_recap or event.source == "compact"
    is_resumed = event.source == "resume"
    conversation.needs_recap = False
    is_new = conversation.is_first_time("introduction")
    has_introduction = is_resumed and editor.keeps_introduction and not (is_new or was_compacted)

    text = "" if has_introduction else _introduction(services, context)
    if (was_compacted or is_resumed) and (recap := list(_recap(services, context.scope, event.session))):
        text = "\n".join([text or "From ctxbox:", *recap])
    text = shorten(printable(text), _MAX_BRIEFING_BYTES)
    # A conversation that still holds the introduction also holds any recap that it was given before.
    return "" if has_introduction and not conversation.is_first_time(text) else text
