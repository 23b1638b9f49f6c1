"""Keeps what an editor's own tool returned, as a run. It blocks."""

import time

from ctxboxd.digest.text import size_of
from ctxboxd.hosts.answers import replaces_output
from ctxboxd.hosts.events import Event, exit_code_of, output_of
from ctxboxd.hosts.judging import Judge
from ctxboxd.jobs.scope import Scope
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import Kept, Record, title_of
from ctxboxd.runs.store import RunStore


def keep_if_useful(runs: RunStore, host: str, scope: Scope, event: Event, judge: Judge) -> Kept | None:
    """A failure is kept for the recap, and an oversized result for its digest."""
    if event.moment not in ("after", "failed") or event.tool not in ("shell", "mcp"):
        return None
    if (output := output_of(event)) is None:
        return None
    is_oversized = sum(map(size_of, output)) > scope.settings.budget() and replaces_output(host, event)
    if event.moment == "after" and (not is_oversized or judge.reads_to_edit()):
        return None
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    title = title_of(event.command or event.tool_name, secrets)
    record = Record(number=0, language=host, title=title, started=time.time())
    kept = runs.begin(scope.data, record)
    try:
        capture = Capture(kept.folder, scope.settings.limits.output_bytes, ())
        for writer, text in zip((capture.stdout, capture.stderr), output, strict=True):
            writer.store(mask(text, secrets).encode())
        record.notes, record.exit_code = capture.finish(), exit_code_of(event)
        record.state = "captured" if record.exit_code is None else "exited"
    finally:
        runs.end(kept)
    # A digest must never stand in for output that can't be read later.
    return None if capture.tails() else kept
