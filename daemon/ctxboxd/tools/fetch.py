"""ctx_fetch_and_index: indexes a web page, and can search it in the same call."""

import importlib
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import counted, human_size, printable, shorten, size_of
from ctxboxd.tools.index import ChunkSize, SourceName
from ctxboxd.tools.operation import Call, Index, Params, Reply, operation
from ctxboxd.tools.search import Queries, SearchParams, SearchReply, search_index

if TYPE_CHECKING:
    from ctxboxd.index.fetch import IndexedPage

_DAY_MS = 86_400_000


class FetchParams(Params, kw_only=True):
    url: Annotated[str, Meta(max_length=8000)]
    queries: Annotated[Queries, Meta(description="Search the page in the same call")] = []
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    force: Annotated[bool, Meta(description="Ignore the cache")] = False
    ttl: Annotated[int, Meta(ge=0, description="Oldest usable copy, in ms; default 24 h")] = _DAY_MS


class FetchReply(SearchReply, kw_only=True):
    source: str
    url: str
    cached: bool
    chunks: int


async def _index_page(call: Call, scope: Scope, index: Index, params: FetchParams) -> "IndexedPage":
    """Indexes the page under the caller's rules, and notes the outcome in the project's log."""
    from ctxboxd.index.fetch import FetchRules, index_page

    rules = FetchRules(
        check_host=lambda host: scope.config.policy.decide_host(host).enforce(),
        env=scope.caller.env,
        max_bytes=scope.settings.limits.fetched_body_bytes,
        max_redirects=scope.settings.limits.redirects,
    )
    # What stands before an @ may be a password.
    subject = shorten(printable(params.url.rpartition("@")[2]), 300)
    max_age = None if params.force else params.ttl
    try:
        page = await index_page(
            index.base, params.url, params.source, params.chunk_size, rules, max_age, call.progress.say
        )
    except Refusal as refusal:
        await trio.to_thread.run_sync(journal.append, scope.data, "refused", subject, printable(str(refusal)))
        raise
    await trio.to_thread.run_sync(journal.append, scope.data, "fetched", subject, page.status)
    return page


@operation(
    "ctx_fetch_and_index",
    "Fetch a web page or PDF and index it, keeping it out of the conversation.",
    {"destructiveHint": False, "openWorldHint": True},
)
async def fetch_and_index(call: Call, params: FetchParams) -> Reply:
    scope = await call.scope()
    # httpx is slow to import, so that is kept off the event loop.
    await trio.to_thread.run_sync(importlib.import_module, "ctxboxd.index.fetch")

    async def work(index: Index) -> FetchReply:
        source, is_cached, status = await _index_page(call, scope, index, params)
        reader, checkout = index.base.reader, index.allowed.checkout
        totals = await trio.to_thread.run_sync(reader.totals, source.name, checkout)
        encodings = await trio.to_thread.run_sync(reader.encodings, source.name, checkout)
        call.progress.produced = 0 if is_cached else totals.size
        named = f' as "{source.name}"' if source.name != source.final_url else ""
        budget = scope.settings.budget()
        sizes = f"{counted(totals.chunks, 'chunk')}, {human_size(totals.size)}"
        sizes += "".join(f", read as {encoding}" for encoding in encodings.values())
        text = shorten(f"{source.final_url} · {status} · indexed{named}: {sizes}", budget // 2)
        if skipped := [rule.message for rule in scope.config.policy.skipped if rule.tool == "WebFetch"]:
            text += "\n" + shorten(f"warning: {printable(skipped[0])}", budget // 4)
        reply = FetchReply(text=text, source=source.name, url=source.final_url, cached=is_cached, chunks=totals.chunks)
        if params.queries:
            wanted = SearchParams(queries=params.queries, source=source.name)
            found = await search_index(index, wanted, budget - size_of(text) - 1, call.caller.reader)
            reply.text = f"{text}\n{found.text}"
            reply.results = found.results
        return reply

    return await call.with_index(scope, work)
