"""Keeps what an editor's own tool returned, as a run. Call this from a thread."""

import time

from ctxboxd.config.scope import Scope
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import stream_of
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Event
from ctxboxd.hooks.judging import Judge
from ctxboxd.hooks.payloads import exit_code_of, output_of
from ctxboxd.runs.record import Kept, Record, script_key, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.support.masking import secret_values
from ctxboxd.support.text import size_of


def _is_needed_whole(editor: Editor, event: Event, output: tuple[str, str]) -> bool:
    """A digest of a diff, matches or source only makes the agent ask again."""
    if not editor.would_show_whole(event, "".join(output)):
        return False
    stdout = stream_of("stdout", output[0].encode())
    shape = recognise(stdout, explains_failure=bool(exit_code_of(event)) and not output[1])
    return shape is not None and shape.is_read_verbatim


def keep_if_useful(runs: RunStore, editor: Editor, scope: Scope, event: Event, judge: Judge) -> Kept | None:
    """A failure is kept for the recap, and an oversized result for its digest."""
    if event.moment not in ("after", "failed") or event.tool not in ("shell", "mcp"):
        return None
    if (output := output_of(event)) is None:
        return None
    is_oversized = sum(map(size_of, output)) > scope.settings.budget() and editor.replaces_output(event)
    if event.moment == "after" and (
        not is_oversized or judge.reads_to_edit() or _is_needed_whole(editor, event, output)
    ):
        return None
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    title = title_of(event.command or event.tool_name, secrets)
    record = Record(number=0, language=editor.name, title=title, started=time.time())
    if event.command:
        record.script_key = script_key(editor.name, event.command, scope.caller.cwd)
    capture = runs.begin(scope.data, record, scope.settings.limits, secrets)
    try:
        capture.stdout.write_now(output[0].encode())
        capture.stderr.write_now(output[1].encode())
        record.exit_code = exit_code_of(event)
        record.state = "captured" if record.exit_code is None else "exited"
    finally:
        kept = runs.end(capture, event.command)
    # A digest must never stand in for output that can't be read later.
    return None if kept.tails else kept
