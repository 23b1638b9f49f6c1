"""sources, sources.wait and purge: what a project has indexed, and removing it."""

import glob
import os
import time

import trio
from msgspec import Struct

from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.text import counted, printable
from ctxboxd.tools.housekeeping import free
from ctxboxd.tools.operation import Call, Index, Params, Reply, operation
from ctxboxd.tools.stopping import end_sessions


class Listed(Struct):
    name: str
    kind: str
    location: str
    documents: int
    chunks: int
    bytes: int
    # None while it is incomplete.
    indexed: float | None


class SourcesReply(Reply, kw_only=True):
    sources: list[Listed]
    embedding: str | None


def _describe(index: Index) -> SourcesReply:
    listed, lines = [], []
    for source in index.base.reader.sources() if index.base.reader.exists() else ():
        totals = index.base.reader.totals(source.name, index.allowed.checkout)
        location = source.final_url or source.at(index.allowed.root).location
        listed.append(Listed(source.name, source.kind, location, *totals, source.indexed or None))
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(source.indexed))
        lines.append(f"{source.name}  {source.kind}  {totals}  {when if source.indexed else 'incomplete'}")
    if embedding := index.base.semantic.status():
        lines.append(embedding)
    text = printable("\n".join(lines)) or "Nothing is indexed in this project."
    return SourcesReply(text=text, sources=listed, embedding=embedding)


@operation("sources", "List the project's indexed sources.")
async def sources(call: Call, params: Params) -> Reply:
    async def work(index: Index) -> SourcesReply:
        await index.base.follower(index.allowed).freshen()
        return await trio.to_thread.run_sync(_describe, index)

    return await call.with_index(await call.scope(), work)


@operation("sources.wait", "Return when every chunk is embedded.")
async def wait_for_embedding(call: Call, params: Params) -> Reply:
    async def work(index: Index) -> Reply:
        semantic = index.base.semantic
        semantic.use(semantic.model, call.caller.env, retry=True)
        while semantic.model and not semantic.done.is_set():
            status = await trio.to_thread.run_sync(semantic.status)
            call.progress.say(status or "")
            with trio.move_on_after(1):
                await semantic.done.wait()
        status = await trio.to_thread.run_sync(semantic.status)
        return Reply(text=printable(status or ""), failed=bool(semantic.problem))

    return await call.with_index(await call.scope(), work)


def _remove_damaged(data: str) -> None:
    """A store that was set aside still holds its text."""
    for path in glob.glob(f"{glob.escape(data)}/*.db.damaged-*"):
        os.unlink(path)


async def _learn_vectors(index: Index) -> Reply:
    """Only once the model has been found is it known which vectors are its own."""
    semantic = index.base.semantic
    while not (semantic.vectors or semantic.done.is_set()):  # noqa: ASYNC110
        await trio.sleep(0.05)
    return Reply(text="")


class PurgeParams(Params, kw_only=True):
    source: str | None = None
    runs: bool = False
    all: bool = False
    caches: bool = False


@operation("purge", "Remove an indexed source, kept runs, or what jobs' tools have stored.")
async def purge(call: Call, params: PurgeParams) -> Reply:
    if not (params.source or params.runs or params.all or params.caches):
        raise BadArguments("Say what to purge: a source, a run such as run:17, --runs, --caches, or --all.")
    scope, name, runs = await call.scope(), params.source or "", call.services.runs
    if params.caches and (busy := runs.running(scope.data)):
        raise Refusal(
            f"{busy[0].record.id} is using the caches, so nothing was removed. Wait for it, or stop it."
        )
    # Whatever is named must exist before anything is removed.
    numbers = [(await call.find_run(scope, name)).record.number] if name.startswith("run:") else None
    source = "" if numbers else name

    async def remove_sources(index: Index) -> Reply:
        listed = await trio.to_thread.run_sync(index.base.reader.sources)
        wanted = {source, source.removeprefix("./").rstrip("/")} - {""}
        named = [
            item
            for item in listed
            if wanted & {item.name, item.name.rstrip("/"), item.at(index.allowed.root).location}
        ]
        if source and not named:
            raise Refusal(
                f"There is no source {source[:200]!r}, so nothing was removed. `ctxbox sources` lists them."
            )
        await index.base.purge(names := [item.name for item in (listed if params.all else named)])
        if params.all:
            await trio.to_thread.run_sync(_remove_damaged, scope.data)
        return Reply(text=f"removed {counted(len(names), 'source')}")

    reply = await call.with_index(scope, remove_sources) if source or params.all else Reply(text="")
    if params.runs or params.all or numbers:
        count = await trio.to_thread.run_sync(
            runs.remove, scope.data, None if params.runs or params.all else numbers
        )
        reply.text += f"{' and' if reply.text else 'removed'} {counted(count, 'run')}"
    if params.caches:
        ended = await end_sessions(call, scope, lambda _: True, "the project's caches were purged")
        if scope.settings.search.model:
            await call.with_index(scope, _learn_vectors)
        freed = await trio.to_thread.run_sync(free, call.services, scope.data)
        reply.text += f"{' and' if reply.text else 'removed'} {freed}"
        reply.text = "\n".join([reply.text, *ended])
    return reply
