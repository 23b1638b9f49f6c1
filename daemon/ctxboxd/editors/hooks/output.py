"""Keeps what an editor's own tool returned, as a run. Call this from a thread."""

import os
import time
from contextlib import ExitStack
from io import BytesIO
from typing import BinaryIO, NamedTuple

from ctxbox.saved import open_saved
from ctxboxd.config.scope import Scope
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import BLOCK_BYTES, stream_of
from ctxboxd.editors.hooks.hook_context import Occasion
from ctxboxd.editors.outputs import Delivery, Output, Saved
from ctxboxd.runs.record import Record, StoredRun, script_key, segments, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.support.masking import secret_values

_PARTIAL = "partial: the editor passed on only a part of this output, and the lines are counted in that part"
# No editor shows more than this of an output.
_MOST_SHOWN = 1 << 18


class Captured(NamedTuple):
    """A long output that has been kept, and whose digest the model is to get."""

    kept: StoredRun
    output: Output
    delivery: Delivery
    # A file that has all of it, where the agent can read that more easily than it can run `ctxbox read`.
    file: str


def _opened(scope: Scope, saved: Saved) -> BinaryIO | None:
    decision = scope.config.policy.on_path("Read", saved.path, os.path.realpath(saved.path))
    return None if decision.effect != "allow" and decision.rule else open_saved(saved.path, saved.ending)


def _is_needed_whole(occasion: Occasion, output: Output, stdout: BinaryIO, size: int) -> bool:
    """A digest of a file, a diff, matches or source only makes the agent ask again."""
    share_of_files = occasion.judge.bytes_read_to_edit() / max(size, 1)
    if output.is_cut or share_of_files:
        return not output.is_cut or share_of_files >= 0.5
    stream = stream_of("stdout", stdout.read(_MOST_SHOWN))
    stdout.seek(0)
    shape = recognise(stream, explains_failure=output.has_failed and not output.stderr)
    return shape is not None and shape.is_read_verbatim


def _matters_to_recap(occasion: Occasion, output: Output, key: str) -> bool:
    """A failure does, and so does the run that mends it. A search that finds nothing is no failure."""
    failing, has_failed = occasion.conversation.failing, output.has_failed
    if occasion.event.tool != "shell" or (output.exit_code == 1 and not output.stdout + output.stderr):
        return False
    matters = has_failed or (output.exit_code == 0 and key in failing)
    (failing.add if has_failed else failing.discard)(key)
    return matters


def _keep(runs: RunStore, occasion: Occasion, output: Output, stdout: BinaryIO, key: str) -> StoredRun:
    scope, event = occasion.scope, occasion.event
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    record = Record(
        number=0,
        language=occasion.editor.name,
        title=title_of(event.command or event.tool_name, secrets),
        started=time.time() - output.seconds,
        notes=[_PARTIAL] if output.is_fragment else [],
        script_key=key,
    )
    capture = runs.begin(scope.data, record, scope.settings.limits, secrets)
    try:
        while piece := stdout.read(BLOCK_BYTES):
            capture.stdout.write_now(piece)
        capture.stderr.write_now(output.stderr.encode())
        record.exit_code, record.fault, record.seconds = output.exit_code, output.fault, output.seconds
        record.state = "captured" if record.exit_code is None else "exited"
    finally:
        kept = runs.end(capture, event.command)
    return kept


def _own_file(kept: StoredRun) -> str:
    files = [*segments(kept.folder, "stdout"), *segments(kept.folder, "stderr")]
    return files[0].path if len(files) == 1 else ""


def keep_if_useful(runs: RunStore, occasion: Occasion) -> Captured | None:
    """A failure is kept for the recap, and an oversized result for its digest."""
    editor, event, scope = occasion.editor, occasion.event, occasion.scope
    is_finished_call = event.moment in ("after", "failed") and event.tool in ("shell", "mcp")
    if not is_finished_call or (output := editor.output(event, occasion.around)) is None:
        return None
    with ExitStack() as opened:
        whole = _opened(scope, output.saved) if output.saved else None
        stdout = opened.enter_context(whole or BytesIO(output.stdout.encode()))
        size = stdout.seek(0, os.SEEK_END)
        stdout.seek(0)
        if output.saved and whole:
            output = output._replace(is_fragment=size < output.saved.size)
        # If the file can't be had, the editor's own notice is the best that there is.
        is_long = size + len(output.stderr.encode()) > scope.settings.budget() and (whole or not output.saved)
        is_digested = is_long and not _is_needed_whole(occasion, output, stdout, size)
        delivery = editor.delivery(event, output, occasion.around) if is_digested else "none"
        key = script_key(editor.name, event.command, occasion.workdir) if event.command else ""
        if not _matters_to_recap(occasion, output, key) and delivery == "none":
            return None
        kept = _keep(runs, occasion, output, stdout, key)
    # A digest must never stand in for output that can't be read later.
    if kept.tails or delivery == "none":
        return None
    file = output.saved.path if output.saved else _own_file(kept) if editor.confines_shell else ""
    return Captured(kept, output, delivery, file)
