"""ctx_search: searches the project's index, or the output of one run."""

from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from ctxboxd.digest.read_calls import Reader
from ctxboxd.index.hits import QueryResult, render
from ctxboxd.runs.replies import search_reply
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import counted, size_of
from ctxboxd.tools.operation import Budget, Call, Index, Params, Reply, operation

if TYPE_CHECKING:
    from ctxboxd.index.sync import Lag

Queries = Annotated[list[str], Meta(max_length=100)]
_HOW_TO_INDEX = {
    "tool": 'To index its code and documents, call ctx_index(path="."); for a web page, ctx_fetch_and_index.',
    "command": "To index its code and documents, run `ctxbox index .`; for a web page, `ctxbox fetch URL`.",
}
_WHAT_WAS_LEFT_OUT = {
    "tool": 'ctx_index(path=".") says what was left out',
    "command": "`ctxbox index .` says what was left out",
}


class SearchParams(Params, kw_only=True):
    queries: Queries
    limit: Annotated[int, Meta(ge=1, le=200)] = 5
    source: str | None = None
    budget: Budget | None = None


class SearchReply(Reply, kw_only=True):
    results: list[QueryResult] = []


def _progress_note(lag: "Lag") -> str:
    if not lag.total:
        return "note: changed files are still being indexed, so hits may be missing"
    what = "the project is" if lag.is_first else "changed files are"
    return (
        f"note: {what} still being indexed, {lag.done:,} of {counted(lag.total, 'file')} so far. "
        "Those likeliest to match came first, but hits may be missing"
    )


async def search_index(index: Index, params: SearchParams, budget: int, reader: Reader) -> SearchReply:
    from ctxboxd.index.backlog import Wanted

    base, started = index.base, trio.current_time()
    empty = [QueryResult(query, []) for query in params.queries]
    sources = await base.sources(index.allowed)
    if not sources and (not_indexed := await base.index_the_project(index.allowed)):
        return SearchReply(text=not_indexed.text(reader), results=empty)
    found, lag = await base.search(Wanted(params.queries, params.source), params.limit, index.allowed, started)
    hits = [hit for item in found for hit in item.answer.hits]
    if not hits and not lag and not await trio.to_thread.run_sync(base.reader.has_text, index.allowed.checkout):
        text = f"There are no hits, as this checkout has none of the indexed files. {_HOW_TO_INDEX[reader]}"
        return SearchReply(text=text, results=empty)
    note = ""
    if lag:
        note = _progress_note(lag)
    elif not sources:
        totals = await trio.to_thread.run_sync(base.reader.totals, ".", index.allowed.checkout)
        note = f"note: the project was indexed first ({totals}). {_WHAT_WAS_LEFT_OUT[reader]}"
    elif not params.source and all(hit.weak for hit in hits) and not any(source.within for source in sources):
        note = f"note: the project's own files aren't indexed. {_HOW_TO_INDEX[reader]}"
    text = await trio.to_thread.run_sync(render, found, budget - size_of(note) - bool(note), reader)
    return SearchReply(text=f"{text}\n{note}" if note else text, results=[item.answer for item in found])


@operation(
    "ctx_search",
    'Search the project and what is indexed. source: a name, glob or "run:17".',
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
