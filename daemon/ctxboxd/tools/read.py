"""ctx_read, and the exact bytes of a run for `ctxbox run --raw`."""

import importlib
import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import trio
from msgspec import Meta
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.digest.budget import first_that_fit
from ctxboxd.digest.reading import ReadRequest, parse_range, split_targets
from ctxboxd.git.config import config_variables
from ctxboxd.history.diff import read_diff
from ctxboxd.history.walk import Selection
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.runs.record import read_bytes
from ctxboxd.runs.replies import read_reply, text_reply
from ctxboxd.runs.store import run_number
from ctxboxd.runs.waiting import Wait
from ctxboxd.runs.workspace_files import WorkspaceFile, explain_absence, locate, read_file
from ctxboxd.support.errors import BadArguments, NeedsWorker, NoSuchName, Refusal
from ctxboxd.tools.log import project_log
from ctxboxd.tools.operation import Call, Encoding, Image, Index, Params, Pattern, Reply, operation
from ctxboxd.tools.undo import diff_request, history_scope

if TYPE_CHECKING:
    from ctxboxd.index.pages import PageRequest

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


async def _read_on_disk(
    call: Call, scope: Scope, gate: ReadGate, file: WorkspaceFile, request: "PageRequest", converts_html: bool = False
) -> ReadReply:
    from ctxboxd.index.folder_outline import Folder, folder_page
    from ctxboxd.index.pages import file_page

    name, target, selection, budget = request
    read = partial(call.services.replies.read, scope.data)
    if file.is_folder:
        if target or selection.lines or selection.grep:
            search = "ctx_search" if selection.reader == "tool" else "`ctxbox search`"
            raise BadArguments(f"{name} is a folder, so it has no lines. Give one of its files, or use {search}.")
        folder = Folder(name, file.path, gate, scope.caller.home, config_variables(scope.caller.env))
        return ReadReply(text=await read(True, folder_page, folder, selection.reader, budget), id=name)

    size = await trio.to_thread.run_sync(_size_of, file.path)

    async def attempt(in_worker: bool) -> ReadReply:
        page_of = partial(file_page, request, file.path, converts_html, in_worker)
        text, picture = await read(
            in_worker, read_file, name, file.path, gate, scope.settings.limits, page_of, size=size
        )
        return ReadReply(text=text, id=name, image=Image(*picture) if picture else None)

    if not selection.grep and size <= _LARGE_FILE_BYTES:
        with suppress(NeedsWorker):
            return await attempt(in_worker=False)
    return await attempt(in_worker=True)


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


async def _read_source(call: Call, scope: Scope, request: "PageRequest", file: WorkspaceFile | None) -> ReadReply:
    """Reads what the index has under a name. `file` is what that name means on disk.

    The index only says where a plain file is, and how it is encoded. Its text comes from the disk.
    """
    from ctxboxd.index.pages import document_page, is_converted

    name = request.name

    async def work(index: Index) -> ReadReply:
        reader, gate, root = index.base.reader, index.allowed.gate, index.allowed.root
        if not await trio.to_thread.run_sync(reader.exists):
            raise NoSuchName(name)
        sources = {source.name: source for source in await trio.to_thread.run_sync(reader.sources)}
        if name in sources and sources[name].kind == "folder":
            folder = WorkspaceFile(sources[name].at(root).location, root, is_folder=True)
            is_path = file and file.is_folder and name == sources[name].within
            return await _read_on_disk(call, scope, gate, file if file and is_path else folder, request)
        if not file and any(name.startswith(f"{each}/") for each in sources if each != sources[each].within):
            await index.base.syncer(index.allowed).catch_up()  # It may be a new file, under its folder's label.
        document = await trio.to_thread.run_sync(reader.document, name, index.allowed.checkout)
        if path := document.path:
            # In a subfolder, a file's name may also be that of an indexed file at the project's top.
            is_shadowed = file and file.path != path and path.endswith(f"/{name}")
            if is_shadowed or not await trio.to_thread.run_sync(os.path.lexists, path):
                raise NoSuchName(name)
            is_html = path.lower().endswith((".html", ".htm", ".xhtml"))
            # A stored conversion saves time, but only an HTML file itself says whether it is a template.
            if document.has_changed or not is_converted(path) or (is_html and document.size <= _LARGE_FILE_BYTES):
                encoding = sources[document.source].encoding if document.source in sources else ""
                decoded = request._replace(selection=request.selection._replace(encoding=encoding))
                return await _read_on_disk(call, scope, gate, WorkspaceFile(path, root), decoded, is_html)
            await trio.to_thread.run_sync(lambda: gate.decide(path, os.path.realpath(path)).enforce())
        is_heavy = bool(request.selection.grep or request.target) or document.size > _LARGE_FILE_BYTES
        arguments = request, index.base.path, document.id, path, document.encoding
        return ReadReply(
            text=await call.services.replies.read(scope.data, is_heavy, document_page, *arguments, size=document.size),
            id=name,
        )

    return await call.with_index(scope, work)


async def _read_named(call: Call, scope: Scope, params: ReadParams, selection: ReadRequest, budget: int) -> ReadReply:
    """Tries a name as a source, as a run's number and as a file. Then it does so without a target such as `:12`."""
    scopes, whole = call.services.scopes, str(params.id)
    # This import is slow, so it isn't made on the event loop.
    await trio.to_thread.run_sync(importlib.import_module, "ctxboxd.index.folder_outline")
    from ctxboxd.index.pages import PageRequest

    missing = NoSuchName(
        f"There is no run, indexed source or file {whole[:200]!r}. `ctxbox sources` lists the sources."
    )
    gate = await trio.to_thread.run_sync(scopes.read_gate, scope)
    is_number = run_number(whole) is not None
    for name, target in split_targets(whole):
        request = PageRequest(name, target, selection, budget)
        file = await trio.to_thread.run_sync(locate, scope, name, gate)
        # A source was decoded when it was indexed, so with `encoding` its file is meant.
        if not params.encoding:
            with suppress(Refusal if is_number else NoSuchName):
                return await _read_source(call, scope, request, file)
        if is_number:
            try:
                return await _read_run(call, scope, params, selection, budget)
            except NoSuchName as no_run:
                missing = no_run
        # Many projects have a folder of that name, which `log/` reads.
        if file and not (whole == "log" and file.is_folder):
            if file.root != scope.workspace.root:
                scope = await call.scope(file.root)
                gate = await trio.to_thread.run_sync(scopes.read_gate, scope)
            return await _read_on_disk(call, scope, gate, file, request)
    if whole == "log":
        return await _read_log(call, selection, budget)
    explain_absence(whole, scopes.paths.scratch_root)
    if params.encoding and not is_number:
        raise BadArguments(
            "`encoding` is for a run's output or a project file, and there is none of that name. "
            "A source was decoded when it was indexed."
        )
    raise missing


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
    text = "".join(f"{line}\n" for line in lines)
    arguments = "log", headline, "log", text, selection, budget
    page = await call.services.replies.read(scope.data, bool(selection.grep), text_reply, *arguments, size=len(text))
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
        script = await trio.to_thread.run_sync(run.whole_script)
        headline = f"{run.record.id}  {run.record.language}"
        page = await workers.read(
            scope.data, bool(selection.grep), text_reply, reply.id, headline, "script", script, selection, budget
        )
        reply.text = page.text
    elif params.selects or params.stop or not params.waits:
        # Once all of a background job's output has been read, a later wait shows only what follows it.
        is_followed = run.record.background and not params.selects and not params.stop
        ends = await trio.to_thread.run_sync(run.end_positions) if is_followed else None
        arguments = run, params.stream, selection, budget
        reply.text, next_line = await workers.read(
            scope.data, bool(selection.grep), read_reply, *arguments, size=run.size
        )
        if ends and not next_line:
            call.services.runs.mark_shown(run.folder, ends)
    reply.state, reply.run_exit_code = run.record.state, run.record.exit_code
    return reply


@operation(
    "ctx_read",
    'Read a run (id "run:17"), "log", a source, file, picture, folder (outline), or one definition: "a.py:42", '
    '"a.py::Class.method". lines: "120-180", or "-50" for the last 50. '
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
    return await _read_named(call, scope, params, selection, budget)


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
