"""sources, sources.wait and purge: list what a project has indexed, wait for its embedding, and remove things."""

import os
import time
from typing import Annotated

import trio
from msgspec import Meta, Struct

from ctxboxd.config.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.safe_path import remove_tree
from ctxboxd.support.text import counted, printable
from ctxboxd.tools.operation import Call, Index, Params, Reply, operation


class ListedSource(Struct):
    name: str
    kind: str
    location: str
    documents: int
    chunks: int
    bytes: int
    # The time when it was indexed, or None while it is incomplete.
    indexed: float | None


class SourcesReply(Reply, kw_only=True):
    sources: list[ListedSource]
    embedding: str | None


def _describe(index: Index) -> SourcesReply:
    listed = []
    lines = []
    for source in index.base.reader.sources_if_any():
        totals = index.base.reader.totals(source.name, index.allowed.checkout)
        location = source.final_url or source.at(index.allowed.root).location
        listed.append(ListedSource(source.name, source.kind, location, *totals, source.indexed or None))
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(source.indexed))
        lines.append(f"{source.name}  {source.kind}  {totals}  {when if source.indexed else 'incomplete'}")
    if embedding := index.base.semantic.status():
        lines.append(embedding)
    text = printable("\n".join(lines)) or "Nothing is indexed in this project."
    return SourcesReply(text=text, sources=listed, embedding=embedding)


@operation("sources", "List the project's indexed sources.")
async def sources(call: Call, params: Params) -> Reply:
    async def work(index: Index) -> SourcesReply:
        await index.base.syncer(index.allowed).catch_up()
        return await trio.to_thread.run_sync(_describe, index)

    return await call.with_index(await call.scope(), work)


@operation("sources.wait", "Return when every chunk is embedded.")
async def wait_for_embedding(call: Call, params: Params) -> Reply:
    async def work(index: Index) -> Reply:
        semantic = index.base.semantic
        semantic.use(semantic.model, call.caller.env, retry=True)
        await semantic.wait_until_done(call.progress.say)
        status = await trio.to_thread.run_sync(semantic.status)
        return Reply(text=printable(status or ""), failed=bool(semantic.problem))

    return await call.with_index(await call.scope(), work)


async def _wait_for_vectors(index: Index) -> Reply:
    await index.base.semantic.wait_for_vectors()
    return Reply(text="")


# How long a purge of the caches waits for the jobs that use them.
_SHORT_JOB_SECONDS = 1


class PurgeParams(Params, kw_only=True):
    source: str | None = None
    runs: bool = False
    all: bool = False
    caches: bool = False
    project: Annotated[str, Meta(pattern=r"^/[^\x00]*$")] | None = None


def _erase_traces_of_runs(scope: Scope) -> None:
    """Erases the list of edited files, and the compiled scripts, which hold the scripts' text."""
    journal.erase(f"{scope.data}/edits")
    remove_tree(f"{scope.tool_cache}/programs")


@operation("purge", "Remove an indexed source, kept runs, or what jobs' tools have stored.")
async def purge(call: Call, params: PurgeParams) -> Reply:
    if params.project:
        if params.source or params.runs or params.all or params.caches:
            raise BadArguments("`project` erases all of a missing project's data, so give nothing else with it.")
        path = await trio.to_thread.run_sync(os.path.realpath, params.project)
        return Reply(
            text=printable(f"removed {await trio.to_thread.run_sync(call.services.housekeeper.purge_project, path)}")
        )
    if not (params.source or params.runs or params.all or params.caches):
        raise BadArguments("Say what to purge: a source, a run such as run:17, --runs, --caches, or --all.")
    scope = await call.scope()
    if not params.caches:
        return await _purge_in(scope, call, params)
    if scope.settings.search.model:
        # The vectors of the model in use are kept, so it must be known which those are.
        await call.with_index(scope, _wait_for_vectors)
    async with call.services.jobs.caches.clearing(scope.data, _SHORT_JOB_SECONDS) as is_unused:
        if is_unused:
            return await _purge_in(scope, call, params)
    user = next((run.record.id for run in call.services.runs.running(scope.data)), "A job")
    raise Refusal(f"{user} is using the caches, so nothing was removed. Wait for it, or stop it.")


async def _purge_in(scope: Scope, call: Call, params: PurgeParams) -> Reply:
    name = params.source or ""
    runs = call.services.runs
    # Whatever is named must exist before anything is removed.
    numbers = [(await call.find_run(scope, name)).record.number] if name.startswith("run:") else None
    source = "" if numbers else name

    async def remove_sources(index: Index) -> Reply:
        count = await index.base.purge_as_asked(source, params.all, index.allowed.root)
        return Reply(text=f"removed {counted(count, 'source')}")

    reply = await call.with_index(scope, remove_sources) if source or params.all else Reply(text="")
    ended, kept = [], []
    if params.all or params.caches:
        # A session or a shell holds its scripts, and uses the caches.
        ended = await call.services.sessions.end(scope.data, lambda _: True, "the project's data was purged")
        shells = call.services.shells
        ended += await (
            shells.release_caches(scope.data) if params.caches else shells.end(shells.of_project(scope.data))
        )
    if params.runs or params.all or numbers:
        chosen = None if params.runs or params.all else numbers
        count = await trio.to_thread.run_sync(runs.remove, scope.data, chosen)
        await trio.to_thread.run_sync(journal.erase, scope.data, f"run:{chosen[0]}" if chosen else "")
        await trio.to_thread.run_sync(call.services.history.purge, scope, not chosen)
        reply.text += f"{' and' if reply.text else 'removed'} {counted(count, 'run')}"
        if not chosen:
            await trio.to_thread.run_sync(_erase_traces_of_runs, scope)
            kept = [
                f"{run.record.id} is still running, so it stays; stop it, and purge again"
                for run in runs.running(scope.data)
            ]
    if params.caches:
        await trio.to_thread.run_sync(call.services.history.purge, scope, True)
        freed = await trio.to_thread.run_sync(call.services.housekeeper.purge_caches, scope.data)
        reply.text += f"{' and' if reply.text else 'removed'} {freed}"
    reply.text = "\n".join([reply.text, *map(str, ended), *kept])
    return reply
