"""Counts, for `ctxbox stats`, what a hook's event adds to a conversation or saves in it. Call this from a thread."""

import trio

from ctxboxd.editors.events import Delivery, HookAnswer, Printed, ToolOutput
from ctxboxd.editors.hooks.context import HookContext
from ctxboxd.editors.processes import editor_pid
from ctxboxd.runs.usage import DIGESTS, NOTES, OPENINGS, Tally, Usage
from ctxboxd.support.text import size_of
from ctxboxd.tools.listing import LOADING_ID, bytes_in_request, listing_for


def shown_without_ctxbox(context: HookContext, output: ToolOutput, size: int, lines: int = 0) -> int:
    """Returns how many bytes the model would have got of an output whose whole has this size."""
    if output.cut_to is not None:
        return output.cut_to
    event = context.event
    return context.editor.shown_bytes(Printed(size, lines, output.has_failed, event.tool == "mcp", event.call_id))


def digest_tally(output: ToolOutput, delivery: Delivery, size: int, shown: int, digest: str) -> Tally:
    """Returns the count of one digest. Beside the output, it comes on top of what the editor still shows."""
    still_shown = min(shown, size_of(output.stdout + output.stderr)) if delivery == "beside" else 0
    return Tally(1, size, shown, still_shown + size_of(digest))


def _tool_list_bytes(usage: Usage, context: HookContext) -> int:
    """Returns the size of the tool list in this conversation's requests. Settings are read only once for it."""
    editor, known = context.editor, context.conversation.tool_list_bytes
    loads_all = editor.may_load_all_tools(context.event) or context.event.arguments.get("id") == LOADING_ID
    if loads_all not in known:
        is_plain = editor_pid(context.instance.parent) in usage.plain_clients
        listing = listing_for(None, context.scope.settings) if is_plain else context.listing
        listing = listing.with_all_loaded() if loads_all else listing
        known[loads_all] = bytes_in_request(listing, editor, context.hidden_tools)
    return max(known.values())


def count_event(usage: Usage, context: HookContext, answer: HookAnswer, digest: Tally | None = None) -> None:
    """Counts the answer, which is without its digest, and the request to the model that follows the event."""
    event = context.event
    leads_to_request = event.phase in ("prompt", "after", "failed") or bool(answer.deny)
    tool_list = _tool_list_bytes(usage, context) if leads_to_request else 0
    is_emptied = event.phase == "compact" or (event.phase == "start" and event.source == "compact")

    def count() -> None:
        if is_emptied:
            usage.begin_again(event.session, event.agent)
        if added := size_of(answer.context + answer.deny):
            usage.count(OPENINGS if event.phase == "start" else NOTES, Tally(returned=added), event.session)
        if digest:
            usage.count(DIGESTS, digest, event.session)
        if leads_to_request:
            usage.count_request(event.session, event.agent, tool_list)

    if leads_to_request or is_emptied or answer.context:
        trio.from_thread.run_sync(count)
