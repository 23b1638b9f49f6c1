"""What an editor's session is told at its start, and after its context was compacted. Call these from a thread."""

from collections.abc import Iterator
from itertools import islice

from ctxboxd.config.scope import Scope
from ctxboxd.runs import journal
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable, shorten
from ctxboxd.tools.operation import Services

_OPENING = (
    "ctxbox keeps long output out of this conversation. Run tests, builds and log queries with ctx_execute (or "
    "ctx_batch_execute): it returns the errors and the summary, and ctx_read opens the rest. Use ctx_execute_file to "
    "pull facts from a large file, and ctx_index or ctx_fetch_and_index, then ctx_search, for documents. Read files "
    "that you will edit with the usual tools. Scripts are sandboxed: they can write the project, and have no network "
    "or credentials unless the user grants them."
)
_NO_SANDBOX = "No sandbox works here, so scripts will be refused until `ctxbox doctor` passes."
_MOST_BYTES = 1950


def note_edit(scope: Scope, session: str, path: str) -> None:
    journal.note(f"{scope.data}/edits", "edited", printable(path), session)


def briefing(services: Services, scope: Scope, problem: str | None, resumed_session: str | None) -> str:
    """`problem` is what is wrong with the settings, if anything is."""
    try:
        weakness = services.jobs.preparer.backend_for(scope).briefing
    except Refusal:
        weakness = _NO_SANDBOX
    lines = [" ".join(filter(None, [_OPENING, weakness, shorten(problem or "", 250)]))]
    if resumed_session is not None:
        lines += _recap(services, scope, resumed_session)
    return shorten(printable("\n".join(lines)), _MOST_BYTES)


def _recap(services: Services, scope: Scope, session: str) -> Iterator[str]:
    events = reversed(journal.events(f"{scope.data}/edits"))
    edits = (event.subject for event in events if event.detail == session)
    edited = [path.removeprefix(f"{scope.workspace.root}/") for path in dict.fromkeys(edits)]
    recent = (kept.record for kept in islice(services.runs.newest_first(scope.data), 50))
    failed = [record for record in recent if not record.succeeded and record.state != "running"]
    running = (kept.record for kept in services.runs.running(scope.data))
    for title, items, size in (
        ("Files edited, latest first", edited, 350),
        ("Last failures", [shorten(record.summary, 110) for record in failed[:3]], 350),
        ("Running", [shorten(record.summary, 90) for record in running], 350),
        ("Indexed", services.library.source_names(scope.data), 200),
    ):
        if items:
            yield shorten(f"{title}: {'; '.join(items)}", size)
