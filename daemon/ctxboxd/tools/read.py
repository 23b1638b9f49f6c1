"""ctx_read, and the exact bytes of a run for `ctxbox run --raw`."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import trio
from msgspec import Meta
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.digest.budget import first_that_fit
from ctxboxd.digest.reading import ReadRequest, parse_range, read_streams
from ctxboxd.digest.stream import stream_of
from ctxboxd.history.diff import read_diff
from ctxboxd.history.walk import Selection
from ctxboxd.runs.record import read_bytes
from ctxboxd.runs.replies import read_reply
from ctxboxd.runs.store import run_number
from ctxboxd.runs.waiting import Wait
from ctxboxd.runs.workspace_files import locate, read_file
from ctxboxd.support.errors import BadArguments, NoSuchName, Refusal
from ctxboxd.tools.log import project_log
from ctxboxd.tools.operation import Call, Encoding, Image, Index, Params, Pattern, Reply, operation
from ctxboxd.tools.undo import diff_request, history_scope

_PIECE_BYTES = 4 << 20
_LARGE_FILE_BYTES = 1 << 20
# A page needs this much for its first and last lines.
_LOG_MARGIN_BYTES = 220


class ReadParams(Params, kw_only=True):
    id: str | int
    lines: str | int | None = None
    grep: Annotated[str, Meta(max_length=2000)] | None = None
    context: Annotated[int, Meta(ge=0, le=100)] = 2
    column: Annotated[int, Meta(ge=0)] = 0
    stream: Literal["stdout", "stderr", "changes", "script"] | None = None
    encoding: Encoding = ""
    wait: Annotated[int, Meta(ge=0)] | None = None
    until: Pattern | None = None
    stop: bool = False
    budget: Annotated[int, Meta(ge=1)] | None = None

    @property
    def waits(self) -> bool:
        return self.wait is not None or self.until is not None

    @property
    def selects(self) -> bool:
        """Whether it asks for a particular part or form of the output."""
        return bool(self.lines or self.grep or self.stream or self.encoding)


class ReadReply(Reply, kw_only=True):
    id: str
    # The state of the run. Whatever it is, the read counts as a success, unless it waited for a run that failed.
    state: str | None = None
    run_exit_code: int | None = None
    # This is set only with `until`.
    matched: bool | None = None
    image: Image | None = None

    def pictures(self) -> list[Image]:
        return [self.image] if self.image else []


async def _read_source(call: Call, scope: Scope, name: str, selection: ReadRequest, budget: int) -> ReadReply:
    async def work(index: Index) -> ReadReply:
        from ctxboxd.index.reader import read_document

        if not await trio.to_thread.run_sync(index.base.reader.exists):
            raise NoSuchName(name)
        syncer = index.base.syncer(index.allowed)
        find = partial(index.base.reader.document, name, index.allowed.checkout)
        await syncer.catch_up()
        if (document := await trio.to_thread.run_sync(find)).has_changed:
            syncer.mark_stale({document.source})
            await syncer.catch_up()
            if (document := await trio.to_thread.run_sync(find)).has_changed:
                raise NoSuchName(name)  # The file itself is read then.
        if path := document.path:
            await trio.to_thread.run_sync(lambda: index.allowed.gate.decide(path, os.path.realpath(path)).enforce())
        is_heavy = bool(selection.grep) or document.size > _LARGE_FILE_BYTES
        arguments = index.base.path, name, document, selection, budget
        text = await call.services.replies.read(scope.data, is_heavy, read_document, *arguments)
        return ReadReply(text=text, id=name)

    return await call.with_index(scope, work)


async def _read_file(call: Call, scope: Scope, name: str, selection: ReadRequest, budget: int) -> ReadReply:
    scopes = call.services.scopes
    gate = await trio.to_thread.run_sync(scopes.read_gate, scope)
    if (file := await trio.to_thread.run_sync(locate, scope, name, gate, scopes.paths.scratch_root)) is None:
        raise NoSuchName(name)
    if file.root != scope.workspace.root:
        scope = await call.scope(file.root)
        gate = await trio.to_thread.run_sync(scopes.read_gate, scope)
    is_heavy = bool(selection.grep) or await trio.to_thread.run_sync(os.path.getsize, file.path) > _LARGE_FILE_BYTES
    arguments = name, file, gate, selection, budget, scope.settings.limits
    text, picture = await call.services.replies.read(scope.data, is_heavy, read_file, *arguments)
    return ReadReply(text=text, id=name, image=Image(*picture) if picture else None)


async def _read_log(call: Call, selection: ReadRequest, budget: int) -> ReadReply:
    """Without a selection, it shows the end of the log."""
    scope = await history_scope(call)
    log = await trio.to_thread.run_sync(project_log, call, scope)
    lines = await trio.to_thread.run_sync(lambda: list(log.lines(log.events, selection.reader)))
    headline = "the project's log, oldest first" if lines else "Nothing has run or been refused here."
    if not selection.lines and not selection.grep:
        numbered = (f"{len(lines)}  {line}" for line in reversed(lines))
        shown = max(len(first_that_fit(numbered, budget - _LOG_MARGIN_BYTES)), 1)
        selection = selection._replace(lines=f"-{shown}")
        if shown < len(lines):
            headline += "; for earlier lines, give `lines` or `grep`"
    stream = stream_of("log", "".join(f"{line}\n" for line in lines).encode())
    arguments = "log", headline, [stream], selection, budget
    page = await call.services.replies.read(scope.data, bool(selection.grep), read_streams, *arguments)
    return ReadReply(text=page.text, id="log")


async def _read_run(call: Call, scope: Scope, params: ReadParams, selection: ReadRequest, budget: int) -> ReadReply:
    run = await call.find_run(scope, str(params.id))
    reply = ReadReply(text="", id=run.record.id)
    workers = call.services.replies
    if params.waits:
        latest_change = partial(call.services.background.latest_change, run)
        wait = Wait(params.until, params.wait, budget, is_shown=not params.selects, latest_change=latest_change)
        result = await call.wait_for(scope, run, wait)
        run = result.run
        reply.text, reply.matched = result.text, result.matched
        reply.failed = run.record.state not in ("running", "stopped") and not run.record.succeeded
    if params.stop:
        ended = await call.stop(scope, run)
        run = await call.find_run(scope, run.record.id)
        run = run._replace(record=replace(run.record, notes=[*map(str, ended), *run.record.notes]))
        if not params.lines and not params.grep:
            selection = selection._replace(lines="-20", column=0)
    if params.stream == "changes":
        reply.text = f"{run.record.id} has no recorded changes."
        if request := await trio.to_thread.run_sync(diff_request, call, scope, Selection(run)):
            reply.text = await workers.read(scope.data, True, read_diff, request, selection, budget)
    elif params.stream == "script":
        script = stream_of("script", (await trio.to_thread.run_sync(run.whole_script)).encode())
        headline = f"{run.record.id}  {run.record.language}"
        page = await workers.read(
            scope.data, bool(selection.grep), read_streams, reply.id, headline, [script], selection, budget
        )
        reply.text = page.text
    elif params.selects or params.stop or not params.waits:
        # Once all of a background job's output has been read, a later wait shows only what follows it.
        is_followed = run.record.background and not params.selects and not params.stop
        ends = await trio.to_thread.run_sync(run.end_positions) if is_followed else None
        arguments = run, params.stream, selection, budget
        reply.text, has_more = await workers.read(scope.data, bool(selection.grep), read_reply, *arguments)
        if ends and not has_more:
            call.services.runs.mark_shown(run.folder, ends)
    reply.state, reply.run_exit_code = run.record.state, run.record.exit_code
    return reply


@operation(
    "ctx_read",
    'Read a run (id "run:17"), "log", a source, file or picture. lines: "120-180", or "-50" for the last 50. '
    "grep: regex. For a job, wait (ms) or until (regex) gives new output; stop ends it.",
    {"destructiveHint": False, "openWorldHint": False},
)
async def read(call: Call, params: ReadParams) -> Reply:
    scope = await call.scope()
    name = str(params.id)
    lines = str(params.lines or "") or None
    selection = ReadRequest(lines, params.grep, params.context, params.column, params.encoding, call.caller.reader)
    parse_range(selection.lines, 0)  # This refuses a malformed range before anything is stopped or waited for.
    budget = scope.settings.budget(params.budget)
    if params.stop and (ended := await call.end_by_name(scope, name)):
        return ReadReply(text="\n".join(map(str, ended)), id=name)
    if name.startswith("run:") or params.waits or params.stream in ("changes", "script"):
        return await _read_run(call, scope, params, selection, budget)

    # Any other name is tried as a source, then as a run's number, then as a file, and last as the log.
    is_number = run_number(name) is not None
    # A source was decoded when it was indexed, so with `encoding` its file is meant.
    if not params.encoding:
        with suppress(Refusal if is_number else NoSuchName):
            return await _read_source(call, scope, name, selection, budget)
    missing: Refusal = Refusal(
        f"There is no run, indexed source or file {name[:200]!r}. `ctxbox sources` lists the sources."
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
    if name == "log":
        return await _read_log(call, selection, budget)
    raise missing


class BytesParams(Params, kw_only=True):
    id: str
    stream: Literal["stdout", "stderr"] = "stdout"
    offset: Annotated[int, Meta(ge=0, le=2**60)] = 0


class BytesReply(Reply, kw_only=True):
    offset: int
    data: bytes


@operation("runs.bytes", "The next kept bytes of a stream, in base64.")
async def read_exact_bytes(call: Call, params: BytesParams) -> Reply:
    run = await call.find_run(await call.scope(), params.id)
    offset, data = await trio.to_thread.run_sync(read_bytes, run.folder, params.stream, params.offset, _PIECE_BYTES)
    return BytesReply(text="", offset=offset, data=data)
