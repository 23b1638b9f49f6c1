"""ctx_search: searches the project's index, or the output of one run."""

from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.digest.read_calls import Reader
from ctxboxd.index.hits import QueryResult, render
from ctxboxd.runs.replies import search_reply
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import size_of
from ctxboxd.tools.operation import Budget, Call, Index, Params, Reply, operation

Queries = Annotated[list[str], Meta(max_length=100)]
_HOW_TO_INDEX = {
    "tool": 'To index its code and documents, call ctx_index(path="."); for a web page, ctx_fetch_and_index.',
    "command": "To index its code and documents, run `ctxbox index .`; for a web page, `ctxbox fetch URL`.",
}


class SearchParams(Params, kw_only=True):
    queries: Queries
    limit: Annotated[int, Meta(ge=1, le=200)] = 5
    source: str | None = None
    budget: Budget | None = None


class SearchReply(Reply, kw_only=True):
    results: list[QueryResult] = []


async def search_index(index: Index, params: SearchParams, budget: int, reader: Reader) -> SearchReply:
    base = index.base
    empty = [QueryResult(query, []) for query in params.queries]
    if not await trio.to_thread.run_sync(lambda: base.reader.exists() and base.reader.sources()):
        return SearchReply(text=f"Nothing is indexed in this project. {_HOW_TO_INDEX[reader]}", results=empty)
    found, is_fresh = await base.search(params.queries, params.source, params.limit, index.allowed)
    found_nothing = is_fresh and not any(item.answer.hits for item in found)
    if found_nothing and not await trio.to_thread.run_sync(base.reader.has_text, index.allowed.checkout):
        text = f"There are no hits, as this checkout has none of the indexed files. {_HOW_TO_INDEX[reader]}"
        return SearchReply(text=text, results=empty)
    note = "" if is_fresh else "\nnote: changed files are still being indexed"
    text = await trio.to_thread.run_sync(render, found, budget - size_of(note), reader)
    return SearchReply(text=text + note, results=[item.answer for item in found])


@operation(
    "ctx_search",
    'Search what is indexed. source: a name, glob or "run:17".',
    {"readOnlyHint": True, "openWorldHint": False},
)
async def search(call: Call, params: SearchParams) -> Reply:
    if not params.queries:
        raise BadArguments("`queries` is empty. Give at least one.")
    scope = await call.scope()
    budget = scope.settings.budget(params.budget)
    reader = call.caller.reader
    if params.source and params.source.startswith("run:"):
        run = await call.find_run(scope, params.source)
        arguments = run, reader, params.queries, budget
        text = await call.services.replies.digests.run(search_reply, *arguments, owner=scope.data)
        return SearchReply(text=text)
    return await call.with_index(scope, lambda index: search_index(index, params, budget, reader), is_exact=False)
