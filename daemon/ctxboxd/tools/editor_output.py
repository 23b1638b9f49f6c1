"""Keeps what an editor's own tool returned, as a run. It blocks."""

import time

from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import stream_of
from ctxboxd.digest.text import size_of
from ctxboxd.hosts.answers import replaces_output, would_show_whole
from ctxboxd.hosts.events import Event, exit_code_of, output_of
from ctxboxd.hosts.judging import Judge
from ctxboxd.jobs.scope import Scope
from ctxboxd.masking import mask
from ctxboxd.policy.grants import secret_values
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import SCRIPT_START, Kept, Record, script_key, title_of
from ctxboxd.runs.store import RunStore


def _is_needed_whole(host: str, event: Event, output: tuple[str, str]) -> bool:
    """A digest of a diff, matches or source only makes the agent ask again."""
    if not would_show_whole(host, event, "".join(output)):
        return False
    stdout = stream_of("stdout", output[0].encode())
    shape = recognise(stdout, explains_failure=bool(exit_code_of(event)) and not output[1])
    return shape is not None and shape.is_read_verbatim


def keep_if_useful(runs: RunStore, host: str, scope: Scope, event: Event, judge: Judge) -> Kept | None:
    """A failure is kept for the recap, and an oversized result for its digest."""
    if event.moment not in ("after", "failed") or event.tool not in ("shell", "mcp"):
        return None
    if (output := output_of(event)) is None:
        return None
    is_oversized = sum(map(size_of, output)) > scope.settings.budget() and replaces_output(host, event)
    if event.moment == "after" and (
        not is_oversized or judge.reads_to_edit() or _is_needed_whole(host, event, output)
    ):
        return None
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    title = title_of(event.command or event.tool_name, secrets)
    record = Record(number=0, language=host, title=title, started=time.time())
    if event.command:
        record.script_key = script_key(host, event.command, scope.caller.cwd)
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
    return None if capture.tails() else kept._replace(script=event.command[:SCRIPT_START])
