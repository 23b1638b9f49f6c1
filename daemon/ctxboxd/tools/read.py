"""ctx_read, and the exact bytes of a run for `ctxbox run --raw`."""

from typing import Annotated, Literal

import trio
from msgspec import Meta

from ctxboxd.changes.listing import read_changes
from ctxboxd.config.scope import Scope
from ctxboxd.digest.reading import Selection, parse_range
from ctxboxd.runs.record import read_bytes
from ctxboxd.runs.replies import read_reply
from ctxboxd.runs.store import run_number
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.tools.operation import Budget, Call, Index, Params, Reply, operation

StreamName = Literal["stdout", "stderr"]
_PIECE_BYTES = 4 << 20
_LARGE_DOCUMENT = 1 << 20


class ReadParams(Params, kw_only=True):
    id: Annotated[str | int, Meta(description='"run:17", or an indexed source')]
    lines: Annotated[str | int, Meta(description='"120-180", "120-", or "-50" for the last 50')] | None = None
    grep: Annotated[str, Meta(max_length=2000, description="Regular expression")] | None = None
    context: Annotated[int, Meta(ge=0, le=100, description="Lines around each match")] = 2
    column: Annotated[int, Meta(ge=0, description="Start this far into a very long line")] = 0
    stream: Literal["stdout", "stderr", "changes"] | None = None
    encoding: Annotated[str, Meta(max_length=40, description="Of a run's output that isn't UTF-8")] = ""
    stop: Annotated[bool, Meta(description="End a background job")] = False
    budget: Budget | None = None


class ReadReply(Reply, kw_only=True):
    id: str
    # How the run stands. The read itself succeeded, whatever this says.
    state: str | None = None
    run_exit_code: int | None = None


async def _read_source(call: Call, scope: Scope, name: str, selection: Selection, budget: int) -> ReadReply:
    async def work(index: Index) -> ReadReply:
        from ctxboxd.knowledge.documents import no_such_source, read_document

        if not await trio.to_thread.run_sync(index.base.reader.exists):
            raise no_such_source(name)
        await index.base.freshen(index.allowed)
        size = await trio.to_thread.run_sync(index.base.reader.size_of, name)
        is_heavy = bool(selection.grep) or size > _LARGE_DOCUMENT
        arguments = index.base.path, name, index.allowed.gate, selection, budget
        text = await call.services.replies.read(scope.data, is_heavy, read_document, *arguments)
        return ReadReply(text=text, id=name)

    return await call.with_index(scope, work)


@operation(
    "ctx_read",
    "Read a run's output or changes, or an indexed source, by lines or by pattern. Works while a job runs.",
    {"destructiveHint": False, "openWorldHint": False},
)
async def read(call: Call, params: ReadParams) -> Reply:
    scope, name = await call.scope(), str(params.id)
    lines = str(params.lines or "") or None
    selection = Selection(
        lines, params.grep, params.context, params.column, params.encoding, call.caller.reader
    )
    parse_range(selection.lines, 0)
    budget = scope.settings.budget(params.budget)
    if params.encoding and run_number(name) is None:
        raise BadArguments("`encoding` is for a run's output. A source was decoded when it was indexed.")
    if not name.startswith("run:") and not params.encoding and params.stream != "changes":
        try:
            return await _read_source(call, scope, name, selection, budget)
        except Refusal:
            if run_number(name) is None:  # A bare number is a run's, unless a source has that name.
                raise
    kept = await call.find_run(scope, name)
    if params.stop:
        await call.services.background.stop(kept)
        kept = await call.find_run(scope, name)
        selection = selection if params.lines or params.grep else selection._replace(lines="-20", column=0)
    if params.stream == "changes":
        gate = await trio.to_thread.run_sync(call.services.scopes.read_gate, scope)
        text = await call.services.replies.read(
            scope.data, True, read_changes, kept, scope, gate, selection, budget
        )
    else:
        arguments = kept, params.stream, selection, budget
        text = await call.services.replies.read(scope.data, bool(selection.grep), read_reply, *arguments)
    record = kept.record
    return ReadReply(text=text, id=record.id, state=record.state, run_exit_code=record.exit_code)


class BytesParams(Params, kw_only=True):
    id: str
    stream: StreamName = "stdout"
    offset: Annotated[int, Meta(ge=0, le=2**60)] = 0


class BytesReply(Reply, kw_only=True):
    offset: int
    data: bytes


@operation("runs.bytes", "The next kept bytes of a stream, in base64.")
async def read_exact_bytes(call: Call, params: BytesParams) -> Reply:
    kept = await call.find_run(await call.scope(), params.id)
    piece = params.stream, params.offset, _PIECE_BYTES
    offset, data = await trio.to_thread.run_sync(read_bytes, kept.folder, *piece)
    return BytesReply(text="", offset=offset, data=data)
