"""ctx_index, sources and purge."""

import hashlib
import os
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import trio
from msgspec import Meta

from ctxboxd.digest.text import counted, printable, shorten
from ctxboxd.errors import BadArguments, Refusal
from ctxboxd.files import is_within
from ctxboxd.jobs.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.runs.store import run_number
from ctxboxd.tools.base import Call, Operation, Params, Reply
from ctxboxd.tools.knowledge import ChunkSize, SourceName, check_source_name, with_base

if TYPE_CHECKING:
    from ctxboxd.knowledge.base import KnowledgeBase, Permission
    from ctxboxd.knowledge.store import Source

Globs = Annotated[list[str], Meta(description="Globs, as in .gitignore")]


class IndexParams(Params, kw_only=True):
    path: Annotated[str, Meta(description="A file or folder")] | None = None
    content: Annotated[str, Meta(description="Or the text itself")] | None = None
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    include: Globs = []
    exclude: Globs = []


class IndexReply(Reply, kw_only=True):
    source: str
    documents: int
    chunks: int
    bytes: int
    changed: int
    # How many files were left out, for each reason.
    skipped: dict[str, int]


def _source_at(scope: Scope, params: IndexParams, allowed: "Permission") -> "Source":
    from ctxboxd.knowledge.store import Source

    path, root = scope.absolute_path(params.path or ""), scope.workspace.root
    decision = allowed.gate.decide(path, os.path.realpath(path))
    # An allowlist names files, not the folders that hold them.
    if decision.effect != "allow" and (
        decision.rule or not os.path.isdir(path) or allowed.gate.closes(os.path.realpath(path))
    ):
        journal.note(scope.data, "refused", f"index {printable(path)}", printable(decision.explanation))
        decision.enforce()
    if not os.path.exists(path):
        raise Refusal(f"Can't index {path}: there is no such file or folder.")
    return Source(
        name=check_source_name(
            params.source or (os.path.relpath(path, root) if is_within(path, root) else path)
        ),
        kind="folder" if os.path.isdir(path) else "file",
        location=path,
        chunk_size=params.chunk_size,
        include=tuple(params.include),
        exclude=tuple(params.exclude),
    )


async def index(call: Call, params: IndexParams) -> Reply:
    if (params.path is None) == (params.content is None):
        raise BadArguments("ctx_index takes either `path` or `content`.")
    scope = await call.scope()

    async def work(base: "KnowledgeBase", allowed: "Permission") -> IndexReply:
        from ctxboxd.knowledge.base import Synced
        from ctxboxd.knowledge.extract import Unreadable
        from ctxboxd.knowledge.store import Source

        if params.content is None:
            source = await trio.to_thread.run_sync(_source_at, scope, params, allowed)
            synced = await base.sync(source, allowed, call.progress.say)
        else:
            data = params.content.encode()
            name = check_source_name(params.source or f"text-{hashlib.sha256(data).hexdigest()[:8]}")
            source, synced = (
                Source(name=name, kind="text", chunk_size=params.chunk_size, indexed=time.time()),
                Synced(1, 0, {}),
            )
            try:
                await base.put_text(source, data)
            except Unreadable as why:
                raise Refusal(f"Nothing was indexed: the content is {why}.") from None
        totals = await trio.to_thread.run_sync(base.reader.totals, source.name)
        if source.kind == "file" and not totals.documents:
            await base.purge([source.name])
        reasons = defaultdict(list)
        for path, reason in synced.skipped.items():
            reasons[reason].append(
                path.removeprefix(f"{source.location}/") if source.kind == "folder" else source.name
            )
        lines = [
            f'indexed "{source.name}": {totals}'
            if totals.documents
            else f'nothing was indexed from "{source.name}"'
        ]
        if totals.documents > synced.changed or synced.removed:
            lines[0] += f" ({synced.changed:,} new or changed, {synced.removed:,} removed)"
        for reason, paths in sorted(reasons.items(), key=lambda item: -len(item[1])):
            lines.append(
                f"skipped {len(paths):,} ({reason}): {', '.join(paths[:3])}{', …' * (len(paths) > 3)}"
            )
        return IndexReply(
            text=shorten(printable("\n".join(lines)), scope.settings.budget()),
            failed=not totals.documents,
            source=source.name,
            documents=totals.documents,
            chunks=totals.chunks,
            bytes=totals.size,
            changed=synced.changed,
            skipped={reason: len(paths) for reason, paths in reasons.items()},
        )

    return await with_base(call, scope, work)


class SourcesReply(Reply, kw_only=True):
    sources: list[dict[str, Any]]
    embedding: str | None


def _describe(base: "KnowledgeBase") -> SourcesReply:
    rows, lines = [], []
    for source in base.reader.sources() if base.reader.exists() else ():
        totals = base.reader.totals(source.name)
        facts = {"name": source.name, "kind": source.kind, "location": source.final_url or source.location}
        rows.append(
            facts
            | {
                "documents": totals.documents,
                "chunks": totals.chunks,
                "bytes": totals.size,
                "indexed": source.indexed or None,
            }
        )
        when = (
            time.strftime("%Y-%m-%d %H:%M", time.localtime(source.indexed))
            if source.indexed
            else "incomplete"
        )
        lines.append(f"{source.name}  {source.kind}  {totals}  {when}")
    lines += filter(None, [embedding := base.meaning.status()])
    return SourcesReply(
        embedding=embedding,
        text=printable("\n".join(lines)) or "Nothing is indexed in this project.",
        sources=rows,
    )


async def sources(call: Call, _params: Params) -> Reply:
    return await with_base(call, await call.scope(), lambda base, _: trio.to_thread.run_sync(_describe, base))


async def wait_for_embedding(call: Call, _params: Params) -> Reply:
    async def work(base: "KnowledgeBase", _allowed: "Permission") -> Reply:
        meaning = base.meaning
        meaning.use(meaning.model, call.caller.env, retry=True)
        while meaning.model and not meaning.done.is_set():
            status = await trio.to_thread.run_sync(meaning.status)
            call.progress.say(status or "")
            with trio.move_on_after(1):
                await meaning.done.wait()
        status = await trio.to_thread.run_sync(meaning.status)
        return Reply(text=printable(status or ""), failed=bool(meaning.problem))

    return await with_base(call, await call.scope(), work)


class PurgeParams(Params, kw_only=True):
    source: str | None = None
    runs: bool = False
    all: bool = False


async def purge(call: Call, params: PurgeParams) -> Reply:
    if not (params.source or params.runs or params.all):
        raise BadArguments("Say what to purge: a source, a run such as run:17, --runs, or --all.")
    scope, name, removed = await call.scope(), params.source or "", []
    if params.runs or params.all or name.startswith("run:"):
        numbers = [run_number(name) or 0] if name.startswith("run:") else None
        removed.append(
            counted(await trio.to_thread.run_sync(call.services.runs.remove, scope.data, numbers), "run")
        )

    async def work(base: "KnowledgeBase", _allowed: "Permission") -> Reply:
        listed = await trio.to_thread.run_sync(base.reader.sources)
        names = [
            source.name
            for source in listed
            if params.all or name.rstrip("/") in (source.name.rstrip("/"), source.location)
        ]
        if not names and not params.all:
            raise Refusal(f"There is no source {name[:200]!r}. `ctxbox sources` lists them.")
        await base.purge(names)
        return Reply(text=f"removed {' and '.join([counted(len(names), 'source'), *removed])}")

    if params.all or (name and not name.startswith("run:")):
        return await with_base(call, scope, work)
    return Reply(text=f"removed {removed[0]}")


INDEX = Operation(
    "ctx_index",
    "Index a file, a folder or text for ctx_search, without reading it into the conversation: Markdown, "
    "reStructuredText, code, JSON, HTML, PDF. Files stay fresh as they change. Returns statistics only.",
    IndexParams,
    index,
    {"destructiveHint": False, "idempotentHint": True, "openWorldHint": False},
)
SOURCES = Operation("sources", "List the project's indexed sources.", Params, sources)
WAIT = Operation("sources.wait", "Return when every chunk is embedded.", Params, wait_for_embedding)
PURGE = Operation("purge", "Remove an indexed source, or kept runs.", PurgeParams, purge)
