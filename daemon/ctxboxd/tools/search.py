"""ctx_search."""

from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.digest.hints import Reader
from ctxboxd.knowledge.hits import QueryResult, render
from ctxboxd.runs.replies import search_reply
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import size_of
from ctxboxd.tools.operation import Budget, Call, Index, Params, Reply, operation

Queries = Annotated[list[str], Meta(max_length=100)]


class SearchParams(Params, kw_only=True):
    queries: Queries
    limit: Annotated[int, Meta(ge=1, le=200, description="For each query; default 5")] = 5
    source: Annotated[str, Meta(description='Only this source, or a kept run such as "run:17"')] | None = None
    budget: Budget | None = None


class SearchReply(Reply, kw_only=True):
    results: list[QueryResult] = []


async def search_index(index: Index, params: SearchParams, budget: int, reader: Reader) -> SearchReply:
    if not await trio.to_thread.run_sync(index.base.reader.exists):
        nothing = "Nothing is indexed in this project. Use ctx_index or ctx_fetch_and_index first."
        return SearchReply(text=nothing, results=[QueryResult(query, []) for query in params.queries])
    found, is_fresh = await index.base.search(params.queries, params.source, params.limit, index.allowed)
    note = "" if is_fresh else "\nnote: changed files are still being indexed"
    text = await trio.to_thread.run_sync(render, found, budget - size_of(note), reader)
    return SearchReply(text=text + note, results=[item.answer for item in found])


@operation(
    "ctx_search",
    "Search what this project has indexed. Partial identifiers, typos and CJK work. "
    "Put all your questions in one call.",
    {"readOnlyHint": True, "openWorldHint": False},
)
async def search(call: Call, params: SearchParams) -> Reply:
    if not params.queries:
        raise BadArguments("`queries` is empty. Give at least one.")
    scope = await call.scope()
    budget, reader = scope.settings.budget(params.budget), call.caller.reader
    if params.source and params.source.startswith("run:"):
        kept = await call.find_run(scope, params.source)
        arguments = kept, reader, params.queries, budget
        text = await call.services.replies.digests.run(search_reply, *arguments, owner=scope.data)
        return SearchReply(text=text)
    return await call.with_index(scope, lambda index: search_index(index, params, budget, reader))
