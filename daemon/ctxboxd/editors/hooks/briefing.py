"""What an editor's session is told at its start, and after its context was compacted. Call these from a thread."""

import re
from collections.abc import Iterator
from itertools import islice

from ctxboxd.config.scope import Scope
from ctxboxd.editors.hooks.hook_context import Occasion
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable, shorten
from ctxboxd.tools.operation import Services

# A sentence is said only if the model is offered each tool that it names.
_USES = (
    "Run tests, builds and log queries with ctx_execute: it returns the errors and the summary.",
    "ctx_batch_execute runs several.",
    "ctx_read opens the rest of any output.",
    "Use ctx_execute_file to pull facts from a large file.",
    "For documents, use ctx_index, then ctx_search.",
    "ctx_fetch_and_index does so for a web page.",
)
_SCRIPTS = (
    "Read files that you will edit with the usual tools. Scripts are sandboxed: they can write the project, and have "
    "no network or credentials unless the user grants them."
)
_NO_SANDBOX = "No sandbox works here, so scripts will be refused until `ctxbox doctor` passes."
_MOST_BYTES = 1950


def note_edit(scope: Scope, session: str, path: str) -> None:
    journal.note(f"{scope.data}/edits", "edited", printable(path), session)


def names_only_offered(text: str, occasion: Occasion) -> bool:
    return occasion.offered.issuperset(re.findall(r"ctx_\w+", text))


def _opening(services: Services, occasion: Occasion) -> Iterator[str]:
    if uses := [use for use in _USES if names_only_offered(use, occasion)]:
        yield from ("ctxbox keeps long output out of this conversation.", *uses)
    if "ctx_execute" in occasion.offered:
        try:
            yield from (_SCRIPTS, services.jobs.preparer.backend_for(occasion.scope).briefing)
        except Refusal:
            yield from (_SCRIPTS, _NO_SANDBOX)
    yield shorten(next(iter(occasion.scope.config.problems), ""), 250)


def briefing(services: Services, occasion: Occasion, with_opening: bool, with_recap: bool) -> str:
    lines = [" ".join(filter(None, _opening(services, occasion)))] if with_opening else []
    if recap := list(_recap(services, occasion.scope, occasion.event.session)) if with_recap else []:
        lines += recap if any(lines) else ["From ctxbox:", *recap]
    return shorten(printable("\n".join(filter(None, lines))), _MOST_BYTES)


def _last_failures(services: Services, scope: Scope) -> list[Record]:
    """Each command counts once, by its latest run."""
    latest: dict[str, Record] = {}
    for kept in islice(services.runs.newest_first(scope.data), 50):
        latest.setdefault(kept.record.script_key or kept.record.id, kept.record)
    return [record for record in latest.values() if not record.succeeded and record.state != "running"][:3]


def _recap(services: Services, scope: Scope, session: str) -> Iterator[str]:
    events = reversed(journal.events(f"{scope.data}/edits"))
    edits = (event.subject for event in events if event.detail == session)
    edited = [path.removeprefix(f"{scope.workspace.root}/") for path in dict.fromkeys(edits)]
    running = (kept.record for kept in services.runs.running(scope.data))
    for title, items, size in (
        ("Files edited, latest first", edited, 350),
        ("Last failures", [shorten(record.summary, 110) for record in _last_failures(services, scope)], 350),
        ("Running", [shorten(record.summary, 90) for record in running], 350),
        ("Indexed", services.library.source_names(scope.data), 200),
    ):
        if items:
            yield shorten(f"{title}: {'; '.join(items)}", size)
