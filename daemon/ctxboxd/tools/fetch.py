"""ctx_fetch_and_index: indexes a web page, and can search it in the same call."""

import importlib
import re
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import counted, human_size, printable, shorten, size_of
from ctxboxd.tools.index import ChunkSize, SourceName, omission_notes
from ctxboxd.tools.operation import Call, Index, Params, Reply, operation
from ctxboxd.tools.search import Queries, SearchParams, SearchReply, search_index

if TYPE_CHECKING:
    from ctxboxd.index.fetch import IndexedPage

_DAY_MS = 86_400_000


class FetchParams(Params, kw_only=True):
    url: Annotated[str, Meta(max_length=8000)]
    queries: Queries = []
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    force: bool = False
    ttl: Annotated[int, Meta(ge=0)] = _DAY_MS


class FetchReply(SearchReply, kw_only=True):
    source: str
    url: str
    cached: bool
    chunks: int


def _why_server_is_unreachable(call: Call, scope: Scope, url: str) -> str:
    """Explains a failed fetch from one of the project's own servers. Returns "" for any other address."""
    if not (local := re.match(r"(?i)(?:https?://)?(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):(\d{1,5})\b", url)):
        return ""
    port, networks, project = int(local[1]), call.services.jobs.networks, scope.workspace.key
    if (server := networks.servers(project).get(port)) and port not in server.published and not server.is_on_host:
        return f"{server.name} serves port {port} only to this project's runs, so fetch it with curl in ctx_execute"
    if name := networks.ended_servers(project).get(port):
        return f"{name}, which served port {port}, has ended; read its output"
    return ""


async def _index_page(call: Call, scope: Scope, index: Index, params: FetchParams) -> "IndexedPage":
    """Indexes the page under the caller's rules, and notes the outcome in the project's log."""
    from ctxboxd.index.fetch import FetchRules, Unreachable, index_page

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
        if isinstance(refusal, Unreachable) and (cause := _why_server_is_unreachable(call, scope, params.url)):
            raise Refusal(f"Can't fetch {subject}: {cause}.") from None
        raise
    await trio.to_thread.run_sync(journal.append, scope.data, "fetched", subject, page.status)
    return page


@operation(
    "ctx_fetch_and_index",
    "Index a web page or PDF; queries search it. ttl: cache age, ms; force refetches.",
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
        notes = await trio.to_thread.run_sync(omission_notes, index, source)
        text = shorten("\n".join([f"{source.final_url} · {status} · indexed{named}: {sizes}", *notes]), budget // 2)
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
