"""ctx_read, and the exact bytes of a run for `ctxbox run --raw`."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import trio
from msgspec import Meta
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.digest.reading import Selection, parse_range
from ctxboxd.history.diff import read_changes
from ctxboxd.runs.record import read_bytes
from ctxboxd.runs.replies import read_reply
from ctxboxd.runs.store import run_number
from ctxboxd.support.errors import BadArguments, NoSuchName, Refusal
from ctxboxd.tools.files import locate, read_file
from ctxboxd.tools.operation import Call, Encoding, Image, Index, Params, Pattern, Reply, operation
from ctxboxd.tools.stopping import end_sessions_named, stop
from ctxboxd.tools.waiting import Wait, wait_for

StreamName = Literal["stdout", "stderr"]
_PIECE_BYTES = 4 << 20
_LARGE_DOCUMENT = 1 << 20


class ReadParams(Params, kw_only=True):
    id: Annotated[str | int, Meta(description='"run:17", a source or a path')]
    lines: Annotated[str | int, Meta(description='"120-180", "120-", or "-50" for the last 50')] | None = None
    grep: Annotated[str, Meta(max_length=2000, description="Regex")] | None = None
    context: Annotated[int, Meta(ge=0, le=100, description="Lines around each match")] = 2
    column: Annotated[int, Meta(ge=0)] = 0
    stream: Literal["stdout", "stderr", "changes"] | None = None
    encoding: Encoding = ""
    wait: (
        Annotated[int, Meta(ge=0, description="Up to this many ms, for the job's end; shows only new output")]
        | None
    ) = None
    until: Annotated[Pattern, Meta(description="Or until this regex is printed")] | None = None
    stop: Annotated[bool, Meta(description="End a job or its session")] = False
    budget: Annotated[int, Meta(ge=1)] | None = None

    @property
    def waits(self) -> bool:
        return self.wait is not None or self.until is not None

    @property
    def selects(self) -> bool:
        return bool(self.lines or self.grep or self.stream or self.encoding)


class ReadReply(Reply, kw_only=True):
    id: str
    # How the run stands. The read itself succeeded, whatever this says, unless it waited for a run that failed.
    state: str | None = None
    run_exit_code: int | None = None
    # With `until`.
    matched: bool | None = None
    image: Image | None = None

    def pictures(self) -> list[Image]:
        return [self.image] if self.image else []


async def _read_source(call: Call, scope: Scope, name: str, selection: Selection, budget: int) -> ReadReply:
    async def work(index: Index) -> ReadReply:
        from ctxboxd.index.documents import read_document

        if not await trio.to_thread.run_sync(index.base.reader.exists):
            raise NoSuchName(name)
        follower, find = (
            index.base.follower(index.allowed),
            partial(index.base.reader.document, name, index.allowed.checkout),
        )
        await follower.freshen()
        if (document := await trio.to_thread.run_sync(find)).has_changed:
            follower.mark_stale({document.source})
            await follower.freshen()
            if (document := await trio.to_thread.run_sync(find)).has_changed:
                raise NoSuchName(name)  # The file itself is read then.
        if path := document.path:
            await trio.to_thread.run_sync(
                lambda: index.allowed.gate.decide(path, os.path.realpath(path)).enforce()
            )
        is_heavy = bool(selection.grep) or document.size > _LARGE_DOCUMENT
        arguments = index.base.path, name, document, selection, budget
        text = await call.services.replies.read(scope.data, is_heavy, read_document, *arguments)
        return ReadReply(text=text, id=name)

    return await call.with_index(scope, work)


async def _read_file(call: Call, scope: Scope, name: str, selection: Selection, budget: int) -> ReadReply:
    if (place := await trio.to_thread.run_sync(locate, scope, name)) is None:
        raise NoSuchName(name)
    if place[1] != scope.workspace.root:
        scope = await call.scope(place[1])
    gate = await trio.to_thread.run_sync(call.services.scopes.read_gate, scope)
    is_heavy = (
        bool(selection.grep) or await trio.to_thread.run_sync(os.path.getsize, place[0]) > _LARGE_DOCUMENT
    )
    arguments = name, place, gate, selection, budget, scope.settings.limits
    text, picture = await call.services.replies.read(scope.data, is_heavy, read_file, *arguments)
    return ReadReply(text=text, id=name, image=Image(*picture) if picture else None)


async def _read_run(
    call: Call, scope: Scope, params: ReadParams, selection: Selection, budget: int
) -> ReadReply:
    kept, matched, failed = await call.find_run(scope, str(params.id)), None, False
    if params.waits:
        kept, text, matched = await wait_for(
            call, scope, kept, Wait(params.until, params.wait, is_shown=not params.selects), budget
        )
        failed = kept.record.state not in ("running", "stopped") and not kept.record.succeeded
    if params.stop:
        ended = await stop(call, scope, kept)
        kept = await call.find_run(scope, str(params.id))
        kept = kept._replace(record=replace(kept.record, notes=[*ended, *kept.record.notes]))
        selection = selection if params.lines or params.grep else selection._replace(lines="-20", column=0)
    if params.stream == "changes":
        gate = await trio.to_thread.run_sync(call.services.scopes.read_gate, scope)
        text = await call.services.replies.read(
            scope.data, True, read_changes, kept, scope, gate, selection, budget
        )
    elif params.selects or params.stop or not params.waits:
        is_followed = kept.record.background and not params.selects and not params.stop
        ends = await trio.to_thread.run_sync(kept.ends) if is_followed else None
        arguments = kept, params.stream, selection, budget
        text = await call.services.replies.read(scope.data, bool(selection.grep), read_reply, *arguments)
        if ends and "\nmore: " not in text:  # The output's own lines begin with their numbers.
            call.services.runs.note_shown(kept.folder, ends)
    record = kept.record
    return ReadReply(
        text=text,
        failed=failed,
        id=record.id,
        state=record.state,
        run_exit_code=record.exit_code,
        matched=matched,
    )


@operation(
    "ctx_read",
    "Read a run's output or changes, an indexed source, or a project file; a picture comes as an image.",
    {"destructiveHint": False, "openWorldHint": False},
)
async def read(call: Call, params: ReadParams) -> Reply:
    scope, name = await call.scope(), str(params.id)
    lines = str(params.lines or "") or None
    selection = Selection(
        lines, params.grep, params.context, params.column, params.encoding, call.caller.reader
    )
    parse_range(selection.lines, 0)
    budget, is_number = scope.settings.budget(params.budget), run_number(name) is not None
    if params.stop and (ended := await end_sessions_named(call, scope, name)):
        return ReadReply(text="\n".join(ended), id=name)
    if name.startswith("run:") or params.waits or params.stream == "changes":
        return await _read_run(call, scope, params, selection, budget)
    # A source was decoded when it was indexed, so with `encoding` its file is meant.
    with suppress(Refusal if is_number else NoSuchName):
        if not params.encoding:
            return await _read_source(call, scope, name, selection, budget)
    missing: Refusal = Refusal(
        f"There is no run, indexed source or project file {name[:200]!r}. `ctxbox sources` lists the sources."
    )
    if is_number:
        try:
            return await _read_run(call, scope, params, selection, budget)
        except NoSuchName as no_run:
            missing = no_run
    elif params.encoding:
        missing = BadArguments(
            "`encoding` is for a run's output or a project file, and there is none of that name. "
            "A source was decoded when it was indexed."
        )
    with suppress(NoSuchName):
        return await _read_file(call, scope, name, selection, budget)
    raise missing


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
