"""ctx_read, and the exact bytes of a run for `ctxbox run --raw`."""

from typing import TYPE_CHECKING, Annotated, Literal

import trio
from msgspec import Meta

from ctxboxd.digest.reading import Selection, parse_range
from ctxboxd.errors import BadArguments, Refusal
from ctxboxd.jobs.scope import Scope
from ctxboxd.runs.record import Kept, read_bytes
from ctxboxd.runs.replies import read_reply, read_text
from ctxboxd.runs.store import run_number
from ctxboxd.tools.base import Budget, Call, Operation, Params, Reply
from ctxboxd.tools.knowledge import with_base

if TYPE_CHECKING:
    from ctxboxd.knowledge.base import KnowledgeBase, Permission

StreamName = Literal["stdout", "stderr"]
_PIECE_BYTES = 4 << 20


class ReadParams(Params, kw_only=True):
    id: Annotated[str | int, Meta(description='"run:17", or an indexed source')]
    lines: Annotated[str | int, Meta(description='"120-180", "120-", or "-50" for the last 50')] | None = None
    grep: Annotated[str, Meta(max_length=2000, description="Regular expression")] | None = None
    context: Annotated[int, Meta(ge=0, le=100, description="Lines around each match")] = 2
    column: Annotated[int, Meta(ge=0, description="Start this far into a very long line")] = 0
    stream: StreamName | None = None
    stop: Annotated[bool, Meta(description="End a background job")] = False
    budget: Budget | None = None


class ReadReply(Reply, kw_only=True):
    id: str
    # How the run stands. The read itself succeeded, whatever this says.
    state: str | None = None
    run_exit_code: int | None = None


async def find_run(call: Call, scope: Scope, run_id: str) -> Kept:
    if (number := run_number(run_id)) is None:
        raise BadArguments(f"{run_id[:60]!r} is not a run's id, which looks like run:17.")
    return await trio.to_thread.run_sync(call.services.runs.find, scope.data, number)


async def read(call: Call, params: ReadParams) -> Reply:
    scope, name = await call.scope(), str(params.id)
    selection = Selection(str(params.lines or "") or None, params.grep, params.context, params.column)
    parse_range(selection.lines, 0)
    budget = scope.settings.budget(params.budget)
    run = call.services.pattern_workers.run if params.grep else trio.to_thread.run_sync

    async def read_source(base: "KnowledgeBase", allowed: "Permission") -> ReadReply:
        await base.freshen(allowed.gate, 1)
        content = await trio.to_thread.run_sync(base.reader.text_of, name, allowed.gate)
        return ReadReply(text=await run(read_text, name, content, selection, budget), id=name)

    if not name.startswith("run:"):
        try:
            return await with_base(call, scope, read_source)
        except Refusal:
            if run_number(name) is None:  # A bare number is a run's, unless a source has that name.
                raise
    kept = await find_run(call, scope, name)
    if params.stop:
        await call.services.jobs.stop(kept)
        kept = await find_run(call, scope, name)
    if params.stop and not (params.lines or params.grep):
        selection = Selection("-20")
    text = await run(read_reply, kept, params.stream, selection, budget)
    return ReadReply(
        text=text, id=kept.record.id, state=kept.record.state, run_exit_code=kept.record.exit_code
    )


class BytesParams(Params, kw_only=True):
    id: str
    stream: StreamName = "stdout"
    offset: Annotated[int, Meta(ge=0, le=2**60)] = 0


class BytesReply(Reply, kw_only=True):
    offset: int
    data: bytes


async def read_exact_bytes(call: Call, params: BytesParams) -> Reply:
    kept = await find_run(call, await call.scope(), params.id)
    offset, data = await trio.to_thread.run_sync(
        read_bytes, kept.folder, params.stream, params.offset, _PIECE_BYTES
    )
    return BytesReply(text="", offset=offset, data=data)


READ = Operation(
    "ctx_read",
    "Read kept output or an indexed source, by lines or by pattern. Works while a background job runs.",
    ReadParams,
    read,
    {"destructiveHint": False, "openWorldHint": False},
)
READ_BYTES = Operation(
    "runs.bytes", "The next kept bytes of a stream, in base64.", BytesParams, read_exact_bytes
)
