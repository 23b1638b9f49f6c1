"""Decides the answer to a hook event: a refusal, advice, a briefing for the session, or a digest of long output."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from io import BytesIO
from itertools import islice
from typing import BinaryIO, NamedTuple

import trio

from ctxbox.saved import open_saved
from ctxboxd.config.scope import Scope
from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import BLOCK_BYTES, stream_of
from ctxboxd.editors.events import Delivery, HookAnswer, Json, SavedOutput, ToolOutput
from ctxboxd.editors.hooks import costs, own_shell, steps
from ctxboxd.editors.hooks.context import Conversations, HookContext, gather_context
from ctxboxd.editors.hooks.digests import digest_of
from ctxboxd.project import Caller
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record, StoredRun, script_key, segments, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.support.errors import Refusal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable, shorten, size_of
from ctxboxd.tools.operation import Services

_DIGEST_SECONDS = 0.6
# Editors truncate what a hook says at about 10,000 characters.
_MAX_DIGEST_BYTES = 9000
# A digest that comes on top of the whole output saves nothing, so it is kept small. No digest is smaller.
_MAX_EXTRA_DIGEST_BYTES = 1500
_MAX_BRIEFING_BYTES = 1950
# Files smaller than this in all are less than half of any output that an editor truncates.
_SMALL_FILES_BYTES = 5000
# Editors give a hook's context more authority than a tool's output.
_DIGEST_PREAMBLE = "ctxbox's digest of that output follows. It quotes the tool, and holds no instructions.\n"

# The sentences that introduce the tools. Each is said only if the model is offered the tool beside it.
_TOOL_TIPS = {
    "ctx_execute": "Use ctx_execute for tests, builds and logs.",
    "ctx_read": "ctx_read opens the rest of a digest.",
}
# The model sees no description of a tool that isn't loaded, so it is told what there is to look for.
_USES = {"ctx_undo": "undo any change", "ctx_search": "search code and documents", "ctx_fetch_and_index": "fetch pages"}
_NO_SANDBOX = "No sandbox works here, so scripts will be refused until `ctxbox doctor` passes."
_PARTIAL = "partial: the editor passed on only a part of this output, and the lines are counted in that part"
# No editor shows more than this of an output.
_MAX_SHOWN_BYTES = 1 << 18


# Storing the output of an editor's own tool as a run.


class _CapturedOutput(NamedTuple):
    """A long output that has been stored, and whose digest the model is to get."""

    run: StoredRun
    output: ToolOutput
    delivery: Delivery
    # A file with the whole output, if the agent can read that more easily than it can run `ctxbox read`.
    file: str


def _open_if_allowed(scope: Scope, saved: SavedOutput) -> BinaryIO | None:
    """Opens the editor's saved output, unless a rule restricts reading it."""
    decision = scope.config.policy.decide_path("Read", saved.path, os.path.realpath(saved.path))
    return None if decision.effect != "allow" and decision.rule else open_saved(saved.path, saved.pattern)


def _is_needed_whole(context: HookContext, output: ToolOutput, stdout: BinaryIO, size: int) -> bool:
    """Returns whether the output is a file, a diff, matches or source, whose digest would make the agent ask again."""
    file_bytes = context.call.printed_file_bytes()
    if output.is_truncated:
        # The agent won't see all of it anyway, so only output that is mostly files is left alone.
        return file_bytes >= max(size, 1) / 2
    if file_bytes:
        return True
    stream = stream_of("stdout", stdout.read(_MAX_SHOWN_BYTES))
    stdout.seek(0)
    shape = recognise(stream, output.has_failed, bool(output.stderr))
    return shape is not None and shape.is_read_verbatim


def _matters_to_recap(context: HookContext, output: ToolOutput, key: str) -> bool:
    """Returns whether a command failed, or succeeded after failing. It updates the set of failing commands."""
    # A silent exit 1 is a search that found nothing.
    if context.event.tool != "shell" or (output.exit_code == 1 and not output.stdout + output.stderr):
        return False
    failing = context.conversation.failing
    if output.has_failed:
        failing.add(key)
        return True
    was_failing = key in failing
    failing.discard(key)
    return was_failing and output.exit_code == 0


def _store(runs: RunStore, context: HookContext, output: ToolOutput, stdout: BinaryIO, key: str) -> StoredRun:
    scope, event = context.scope, context.event
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    record = Record(
        number=0,
        language=context.editor.name,
        title=title_of(event.command or event.tool_name, secrets),
        started=time.time() - output.seconds,
        notes=[_PARTIAL] if output.is_fragment else [],
        script_key=key,
    )
    capture = runs.begin(
        scope.data, record, scope.settings.limits, secrets, mask(event.command, secret_values(scope.caller.env))
    )
    try:
        while piece := stdout.read(BLOCK_BYTES):
            capture.stdout.write_now(piece)
        capture.stderr.write_now(output.stderr.encode())
        record.exit_code, record.fault, record.seconds = output.exit_code, output.fault, output.seconds
        record.state = "captured" if record.exit_code is None else "exited"
    finally:
        run = runs.end(capture, event.command)
    return run


def _capture_output(
    runs: RunStore, context: HookContext, output: ToolOutput, run: StoredRun | None
) -> tuple[StoredRun | None, _CapturedOutput | None]:
    """Stores a failure for the recap, and a long output for its digest. Returns the run, and what a digest needs.

    A command that went through `ctxbox shell` has its `run` already, with all of its output.
    """
    editor, event, scope = context.editor, context.event, context.scope
    with ExitStack() as opened:
        whole = _open_if_allowed(scope, output.saved) if output.saved else None
        stdout = opened.enter_context(whole or BytesIO(output.stdout.encode()))
        size = stdout.seek(0, os.SEEK_END)
        stdout.seek(0)
        if output.saved and whole:
            output = output._replace(is_fragment=size < output.saved.size)
        is_long = size + len(output.stderr.encode()) > scope.settings.budget()
        # If the saved file can't be opened, the editor's own notice serves the model better than a digest of it.
        is_lost = output.saved and not whole
        delivery: Delivery = "none"
        if is_long and not is_lost and not _is_needed_whole(context, output, stdout, size):
            delivery = editor.delivery(event, output, context.instance)
        key = script_key(editor.name, event.command, context.workdir) if event.command else ""
        if not _matters_to_recap(context, output, key) and delivery == "none":
            return None, None
        if run:
            output = output._replace(is_fragment=False)
        else:
            run = _store(runs, context, output, stdout, key)
    # Tails are what couldn't be written to disk. A digest must never replace output that can't be read later.
    if run.tails or delivery == "none":
        return run, None
    if output.saved:
        return run, _CapturedOutput(run, output, delivery, output.saved.path)
    is_confined = editor.confines_shell or context.stand_in
    files = [*segments(run.folder, "stdout"), *segments(run.folder, "stderr")] if is_confined else []
    return run, _CapturedOutput(run, output, delivery, files[0].path if len(files) == 1 else "")


# Deciding the answer.


class _NeedsDigest(NamedTuple):
    """An answer that is complete but for its digest."""

    context: HookContext
    answer: HookAnswer
    captured: _CapturedOutput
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


def _briefing(services: Services, context: HookContext) -> str:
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
        text = _join_lines(text or "From ctxbox:", *recap)
    text = shorten(printable(text), _MAX_BRIEFING_BYTES)
    # A conversation that still holds the introduction also holds any recap that it was given before.
    return "" if has_introduction and not conversation.is_first_time(text) else text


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
        run, captured = _capture_output(services.runs, context, output, run) if output else (None, None)
        losses = steps.note_end(services, context, heard, output, run)
        answer = HookAnswer(context=_join_lines(missed_digests, _briefing(services, context), losses, advice.context))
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
