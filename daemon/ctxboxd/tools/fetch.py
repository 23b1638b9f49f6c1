"""ctx_fetch_and_index."""

import importlib
import time
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import counted, human_size, printable, shorten, size_of
from ctxboxd.tools.index import ChunkSize, SourceName, check_source_name
from ctxboxd.tools.operation import Call, Index, Params, Reply, operation
from ctxboxd.tools.search import Queries, SearchParams, SearchReply, search_index

if TYPE_CHECKING:
    from ctxboxd.index.store import Source


_DAY = 86_400_000


class FetchParams(Params, kw_only=True):
    url: Annotated[str, Meta(max_length=8000)]
    queries: Annotated[Queries, Meta(description="Search the page in the same call")] = []
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    force: Annotated[bool, Meta(description="Ignore the cache")] = False
    ttl: Annotated[int, Meta(ge=0, description="Oldest usable copy, in ms; default 24 h")] = _DAY


class FetchReply(SearchReply, kw_only=True):
    source: str
    url: str
    cached: bool
    chunks: int


async def _obtain(call: Call, scope: Scope, index: Index, params: FetchParams) -> tuple["Source", str]:
    """Gives the page's source, and whether that was fetched or cached."""
    from ctxboxd.index import fetch
    from ctxboxd.index.formats.base import Unreadable
    from ctxboxd.index.store import Source

    url, limits = fetch.parse_url(params.url), scope.settings.limits
    name = check_source_name(params.source or fetch.shown(url))
    wanted = Source(name=name, kind="url", location=fetch.shown(url), chunk_size=params.chunk_size)
    most = limits.fetched_body_bytes, limits.redirects
    rules = fetch.Rules(lambda host: scope.config.policy.on_host(host).enforce(), scope.caller.env, *most)
    rules.check_host(url.host)
    cached, validators = None, {}
    for old in await trio.to_thread.run_sync(index.base.reader.sources, name):
        is_same_page = (old.kind, old.location, old.chunk_size) == ("url", wanted.location, wanted.chunk_size)
        if is_same_page and not params.force:
            cached = old
            rules.check_host(fetch.parse_url(old.final_url).host)
            if 0 <= (age := time.time() - old.indexed) * 1000 < params.ttl:
                return old, f"cached {age / 60:.0f} min ago"
            conditions = {"If-None-Match": old.etag, "If-Modified-Since": old.last_modified}
            validators = {old.final_url: {header: value for header, value in conditions.items() if value}}
    call.progress.say("downloading")
    page = await fetch.fetch(url, rules, validators)
    if page.body is None and cached:
        await index.base.define(replace(cached, indexed=time.time()))
        return cached, "cached, and unchanged"
    call.progress.say("indexing")
    source = replace(
        wanted, indexed=time.time(), final_url=page.url, etag=page.etag, last_modified=page.last_modified
    )
    try:
        await index.base.put_text(source, page.body or b"", page.media_type, page.charset)
    except Unreadable as why:
        raise Refusal(
            f"Nothing was indexed: {page.url} is {why}. Look for a text, Markdown or API version."
        ) from None
    return source, "fetched"


@operation(
    "ctx_fetch_and_index",
    "Fetch a web page or PDF and index it, keeping it out of the conversation.",
    {"destructiveHint": False, "openWorldHint": True},
)
async def fetch_and_index(call: Call, params: FetchParams) -> Reply:
    scope = await call.scope()
    await trio.to_thread.run_sync(importlib.import_module, "ctxboxd.index.fetch")
    subject = shorten(printable(params.url.rpartition("@")[2]), 300)

    async def work(index: Index) -> FetchReply:
        try:
            source, how = await _obtain(call, scope, index, params)
        except Refusal as refusal:
            reason = printable(str(refusal))
            await trio.to_thread.run_sync(journal.note, scope.data, "refused", subject, reason)
            raise
        await trio.to_thread.run_sync(journal.note, scope.data, "fetched", subject, how)
        totals = await trio.to_thread.run_sync(index.base.reader.totals, source.name, index.allowed.checkout)
        encodings = await trio.to_thread.run_sync(
            index.base.reader.encodings, source.name, index.allowed.checkout
        )
        call.progress.produced = totals.size if how == "fetched" else 0
        named = f' as "{source.name}"' if source.name != source.final_url else ""
        budget = scope.settings.budget()
        sizes = f"{counted(totals.chunks, 'chunk')}, {human_size(totals.size)}"
        sizes += "".join(f", read as {encoding}" for encoding in encodings.values())
        text = shorten(f"{source.final_url} · {how} · indexed{named}: {sizes}", budget // 2)
        skipped = [rule for rule in scope.config.policy.skipped if rule.startswith("WebFetch")]
        text += "".join(f"\n{shorten(f'warning: {printable(rule)}', budget // 4)}" for rule in skipped[:1])
        reply = FetchReply(
            text=text, source=source.name, url=source.final_url, cached=how != "fetched", chunks=totals.chunks
        )
        if params.queries:
            wanted = SearchParams(queries=params.queries, source=source.name)
            found = await search_index(index, wanted, budget - size_of(text) - 1, call.caller.reader)
            reply.text, reply.results = f"{text}\n{found.text}", found.results
        return reply

    return await call.with_index(scope, work)
