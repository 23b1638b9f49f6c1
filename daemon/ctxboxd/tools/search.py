"""ctx_search."""

from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from ctxboxd.digest.hints import Reader
from ctxboxd.digest.text import size_of
from ctxboxd.errors import BadArguments
from ctxboxd.knowledge.hits import Answer, render
from ctxboxd.runs.replies import search_reply
from ctxboxd.tools.base import Budget, Call, Operation, Params, Reply
from ctxboxd.tools.knowledge import Queries, with_base
from ctxboxd.tools.read import find_run

if TYPE_CHECKING:
    from ctxboxd.knowledge.base import KnowledgeBase, Permission

# How long a search waits for changes that are known but not yet indexed.
_PATIENCE_SECONDS = 1.0
DEFAULT_LIMIT = 5


class SearchParams(Params, kw_only=True):
    queries: Queries
    limit: Annotated[int, Meta(ge=1, le=200, description="Hits for each query; default 5")] = DEFAULT_LIMIT
    source: Annotated[str, Meta(description='Only this source, or a kept run such as "run:17"')] | None = None
    budget: Budget | None = None


class SearchReply(Reply, kw_only=True):
    results: list[Answer] = []


async def search_base(
    base: "KnowledgeBase",
    allowed: "Permission",
    queries: list[str],
    source: str | None,
    limit: int,
    budget: int,
    reader: Reader,
) -> SearchReply:
    if not await trio.to_thread.run_sync(base.reader.exists):
        nothing = "Nothing is indexed in this project. Use ctx_index or ctx_fetch_and_index first."
        return SearchReply(text=nothing, results=[Answer(query, []) for query in queries])
    is_fresh = await base.freshen(allowed.gate, _PATIENCE_SECONDS)
    found, stale = await base.search(queries, source, limit, allowed.gate)
    if stale:
        base.mark_stale(stale)
        if is_fresh := await base.freshen(allowed.gate, _PATIENCE_SECONDS if is_fresh else 0):
            found, _ = await base.search(queries, source, limit, allowed.gate)
    note = "" if is_fresh else "\nnote: changed files are still being indexed"
    text = await trio.to_thread.run_sync(render, found, budget - size_of(note), reader)
    return SearchReply(text=text + note, results=[item.answer for item in found])


async def search(call: Call, params: SearchParams) -> Reply:
    if not params.queries:
        raise BadArguments("`queries` is empty. Give at least one.")
    scope = await call.scope()
    budget = scope.settings.budget(params.budget)
    if params.source and params.source.startswith("run:"):
        kept = await find_run(call, scope, params.source)
        return SearchReply(
            text=await call.services.digest_workers.run(
                search_reply, kept, call.caller.reader, params.queries, budget, owner=scope.data
            )
        )
    return await with_base(
        call,
        scope,
        lambda base, allowed: search_base(
            base, allowed, params.queries, params.source, params.limit, budget, call.caller.reader
        ),
    )


SEARCH = Operation(
    "ctx_search",
    "Search what this project has indexed. Partial identifiers, typos and CJK work. Each hit gives its source, "
    "heading, lines and the passage. Put all your questions in one call.",
    SearchParams,
    search,
    {"readOnlyHint": True, "openWorldHint": False},
)
