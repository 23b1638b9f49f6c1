"""ctx_index."""

import hashlib
import os
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.index.secrets import SECRETS
from ctxboxd.runs import journal
from ctxboxd.support.decoding import checked_encoding
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.files import is_within
from ctxboxd.support.text import printable, shorten
from ctxboxd.tools.operation import Call, Encoding, Index, Params, Reply, operation

if TYPE_CHECKING:
    from ctxboxd.index.reader import Totals
    from ctxboxd.index.store import Source
    from ctxboxd.index.sync import Synced

_MOST_SECRETS = 12

ChunkSize = Annotated[int, Meta(ge=16, le=8000, description="Tokens; default 500")]
SourceName = Annotated[str, Meta(min_length=1, max_length=2000, description="A name to find it by")]
Globs = Annotated[list[str], Meta(description="Gitignore globs")]


class IndexParams(Params, kw_only=True):
    path: str | None = None
    content: Annotated[str, Meta(description="Or the text itself")] | None = None
    source: SourceName | None = None
    chunk_size: ChunkSize = 500
    include: Globs = []
    exclude: Globs = []
    encoding: Encoding | None = None


class IndexReply(Reply, kw_only=True):
    source: str
    documents: int
    chunks: int
    bytes: int
    changed: int
    # How many files were left out, for each reason.
    skipped: dict[str, int]


def check_source_name(name: str) -> str:
    if name.startswith("run:") or printable(name) != name or "\n" in name:
        raise BadArguments(
            f"The source name {name[:60]!r} begins with `run:` or holds a control character. Choose another."
        )
    return name


def _source_at(scope: Scope, params: IndexParams, index: Index) -> "Source":
    from ctxboxd.index.store import Source

    path, root = scope.absolute_path(params.path or ""), scope.workspace.root
    real = os.path.realpath(path)
    decision = index.allowed.gate.decide(path, real)
    # An allowlist names files, not the folders that hold them.
    is_unlisted_folder = not decision.rule and os.path.isdir(path) and not index.allowed.gate.closes(real)
    if decision.effect != "allow" and not is_unlisted_folder:
        journal.note(scope.data, "refused", f"index {printable(path)}", printable(decision.explanation))
        decision.enforce()
    if not os.path.exists(path):
        raise Refusal(f"Can't index {path}: there is no such file or folder.")
    # The workspace is known by its real path, and the caller may have come to it through a link.
    path = real if is_within(real, root) and not is_within(path, root) else path
    within = os.path.relpath(path, root) if is_within(path, root) else ""
    return Source(
        name=check_source_name(params.source or within or path),
        kind="folder" if os.path.isdir(path) else "file",
        location=path,
        within=within,
        encoding=checked_encoding(params.encoding) or "",
        chunk_size=params.chunk_size,
        include=tuple(params.include),
        exclude=tuple(params.exclude),
    )


async def _put_content(index: Index, content: str, params: IndexParams) -> tuple["Source", "Synced"]:
    from ctxboxd.index.formats.base import Unreadable
    from ctxboxd.index.store import Source
    from ctxboxd.index.sync import Synced

    data = content.encode()
    name = params.source or f"text-{(await trio.to_thread.run_sync(hashlib.sha256, data)).hexdigest()[:8]}"
    check_source_name(name)
    source = Source(
        name=name, kind="text", encoding="utf-8", chunk_size=params.chunk_size, indexed=time.time()
    )
    try:
        await index.base.put_text(source, data)
    except Unreadable as why:
        raise Refusal(f"Nothing was indexed: the content is {why}.") from None
    return source, Synced(changed=1, removed=0, skipped={})


def _some(names: list[str], most: int) -> str:
    return ", ".join([*names[:most], "…"] if len(names) > most else names)


def _reply(
    source: "Source", totals: "Totals", synced: "Synced", encodings: dict[str, str], budget: int
) -> IndexReply:
    name = f'"{source.name}"'
    summary = f"indexed {name}: {totals}" if totals.documents else f"nothing was indexed from {name}"
    if totals.documents > synced.changed or synced.removed:
        summary += f" ({synced.changed:,} new or changed, {synced.removed:,} removed)"
    by_reason = defaultdict(list)
    for path, reason in synced.skipped.items():
        inside = path.removeprefix(f"{source.location}/")
        by_reason[reason].append(inside if source.kind == "folder" else source.name)
    lines = [summary]
    for reason, paths in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        lines.append(
            f"skipped {len(paths):,} ({reason}): {_some(paths, _MOST_SECRETS if reason == SECRETS else 3)}"
        )
    for encoding in sorted(set(encodings.values())):
        names = [name for name, each in encodings.items() if each == encoding]
        remedy = "" if source.encoding else "; `encoding` overrides that"
        lines.append(f"read {len(names):,} as {encoding}, not UTF-8: {_some(names, 3)}{remedy}")
    return IndexReply(
        text=shorten(printable("\n".join(lines)), budget),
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
    "Index a file, a folder or text for ctx_search, out of the conversation: code, docs, JSON, HTML, PDF. "
    "Files stay fresh.",
    {"destructiveHint": False, "idempotentHint": True, "openWorldHint": False},
)
async def index_source(call: Call, params: IndexParams) -> Reply:
    if (params.path is None) == (params.content is None):
        raise BadArguments("ctx_index takes either `path` or `content`.")
    scope = await call.scope()

    async def work(index: Index) -> IndexReply:
        if params.content is None:
            source = await trio.to_thread.run_sync(_source_at, scope, params, index)
            synced = await index.base.sync(source, index.allowed, call.progress.say)
        else:
            source, synced = await _put_content(index, params.content, params)
        totals = await trio.to_thread.run_sync(index.base.reader.totals, source.name, index.allowed.checkout)
        encodings = await trio.to_thread.run_sync(
            index.base.reader.encodings, source.name, index.allowed.checkout
        )
        if source.kind == "file" and not totals.documents:
            await index.base.purge([source.name])
        return await trio.to_thread.run_sync(
            _reply, source, totals, synced, encodings, scope.settings.budget()
        )

    return await call.with_index(scope, work)
