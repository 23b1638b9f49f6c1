"""ctx_index: indexes a file, a folder or a text, and says what was left out."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.grants.allowance import Allowance
from ctxboxd.index.formats.omissions import summary
from ctxboxd.index.secrets import SECRETS
from ctxboxd.index.sources import Source, source_on_disk
from ctxboxd.policy.decide import Decision
from ctxboxd.runs import journal
from ctxboxd.support.decoding import canonical_encoding
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.files import real_path
from ctxboxd.support.text import counted, printable, shorten
from ctxboxd.tools.operation import Call, Encoding, Index, Params, Reply, operation

if TYPE_CHECKING:
    from ctxboxd.index.reader import Totals
    from ctxboxd.index.sync import SyncResult

# How many skipped files a reply names for each reason. The user may want to check those taken for secrets.
_MAX_NAMES, _MAX_SECRET_NAMES = 3, 12

ChunkSize = Annotated[int, Meta(ge=16, le=8000)]
SourceName = Annotated[str, Meta(min_length=1, max_length=2000)]


class IndexParams(Params, kw_only=True):
    path: str | None = None
    content: str | None = None
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    include: list[str] = []
    exclude: list[str] = []
    encoding: Encoding | None = None


class IndexReply(Reply, kw_only=True):
    source: str
    documents: int
    chunks: int
    bytes: int
    changed: int
    # How many files were left out, for each reason.
    skipped: dict[str, int]


def _admitted(call: Call, scope: Scope, params: IndexParams) -> tuple[Scope, IndexParams]:
    """A tool can index only what a job could read. On the command line, the user can name any folder."""
    path, gate = scope.absolute_path(params.path or ""), call.services.scopes.read_gate(scope)
    if not gate.is_in_closed_home(real := real_path(path)):
        return scope, params
    if call.caller.reader != "command":
        _refuse(scope, path, gate.decide(path, real))
    return scope.allowing([Allowance("read", real)], frozenset()), replace(params, path=real)


def _refuse(scope: Scope, path: str, denial: Decision) -> None:
    journal.append(scope.data, "refused", f"index {printable(path)}", printable(denial.explanation))
    denial.enforce()


def _source_at(scope: Scope, params: IndexParams, index: Index) -> Source:
    path = scope.absolute_path(params.path or "")
    if (denial := index.allowed.denial_of(path)) is not None:
        _refuse(scope, path, denial)
    return replace(
        source_on_disk(path, scope.workspace.root, params.source),
        encoding=canonical_encoding(params.encoding) or "",
        chunk_size=params.chunk_size,
        include=tuple(params.include),
        exclude=tuple(params.exclude),
    )


def _first_few(names: list[str], limit: int) -> str:
    return ", ".join([*names[:limit], "…"] if len(names) > limit else names)


def omission_notes(index: Index, source: Source) -> list[str]:
    """Returns the lines that say what the readers left out of a source. Call this from a thread."""
    from ctxboxd.index import store

    found = store.omissions(index.base.path, source.name, index.allowed.checkout)
    if source.kind != "folder":
        return [f"omitted, and marked in the text: {summary(marks)}" for marks in found.values()]
    # Files that lack whole pages come first.
    names = sorted(found, key=lambda name: -sum(map(all, found[name].values())))
    notes = [f"omitted from {name}, and marked in its text: {summary(found[name])}" for name in names[:_MAX_NAMES]]
    if rest := names[_MAX_NAMES:]:
        totals: dict[str, list[int]] = defaultdict(list)
        for name in rest:
            for kind, pages in found[name].items():
                totals[kind] += [0] * len(pages)
        notes.append(f"omitted from {counted(len(rest), 'more file')}: {summary(totals)}")
    return notes


def _reply(
    source: Source, totals: "Totals", synced: "SyncResult", encodings: dict[str, str], notes: list[str], budget: int
) -> IndexReply:
    name = f'"{source.name}"'
    first_line = f"indexed {name}: {totals}" if totals.documents else f"nothing was indexed from {name}"
    if totals.documents > synced.changed or synced.removed:
        first_line += f" ({synced.changed:,} new or changed, {synced.removed:,} removed)"
    by_reason = defaultdict(list)
    for path, reason in synced.skipped.items():
        inside = path.removeprefix(f"{source.location}/")
        by_reason[reason].append(inside if source.kind == "folder" else source.name)
    lines = [first_line]
    for reason, paths in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        limit = _MAX_SECRET_NAMES if reason == SECRETS else _MAX_NAMES
        lines.append(f"skipped {len(paths):,} ({reason}): {_first_few(paths, limit)}")
    for encoding in sorted(set(encodings.values())):
        names = [name for name, each in encodings.items() if each == encoding]
        remedy = "" if source.encoding else "; `encoding` overrides that"
        lines.append(f"read {len(names):,} as {encoding}, not UTF-8: {_first_few(names, _MAX_NAMES)}{remedy}")
    return IndexReply(
        text=shorten(printable("\n".join([*lines, *notes])), budget),
        failed=not totals.documents,
        source=source.name,
        documents=totals.documents,
        chunks=totals.chunks,
        bytes=totals.size,
        changed=synced.changed,
        skipped={reason: len(paths) for reason, paths in by_reason.items()},
    )


@operation(
    "ctx_index",
    "Index a path or content for ctx_search. source names it; include and exclude are globs.",
    {"destructiveHint": False, "idempotentHint": True, "openWorldHint": False},
)
async def index_source(call: Call, params: IndexParams) -> Reply:
    if (params.path is None) == (params.content is None):
        raise BadArguments("ctx_index takes either `path` or `content`.")
    scope = await call.scope()
    if params.path:
        scope, params = await trio.to_thread.run_sync(_admitted, call, scope, params)

    async def work(index: Index) -> IndexReply:
        if params.content is None:
            source = await trio.to_thread.run_sync(_source_at, scope, params, index)
            synced = await index.base.sync(source, index.allowed, call.progress.say)
        else:
            source, synced = await index.base.put_content(params.content, params.source, params.chunk_size)
        reader, checkout = index.base.reader, index.allowed.checkout
        totals = await trio.to_thread.run_sync(reader.totals, source.name, checkout)
        encodings = await trio.to_thread.run_sync(reader.encodings, source.name, checkout)
        notes = await trio.to_thread.run_sync(omission_notes, index, source)
        if source.kind == "file" and not totals.documents:
            await index.base.purge([source.name])
        budget = scope.settings.budget()
        return await trio.to_thread.run_sync(_reply, source, totals, synced, encodings, notes, budget)

    return await call.with_index(scope, work)
