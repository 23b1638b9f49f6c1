"""Stores the output of an editor's own tool as a run, for its digest or for a recap. Call this from a thread."""

import os
import time
from contextlib import ExitStack
from io import BytesIO
from typing import BinaryIO, NamedTuple

from ctxbox.saved import open_saved
from ctxboxd.config.scope import Scope
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import BLOCK_BYTES, stream_of
from ctxboxd.editors.events import Delivery, SavedOutput, ToolOutput
from ctxboxd.editors.hooks.context import HookContext
from ctxboxd.runs.record import Record, StoredRun, script_key, segments, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.support.masking import mask, secret_values

_PARTIAL = "partial: the editor passed on only a part of this output, and the lines are counted in that part"
# No editor shows more than this of an output.
_MAX_SHOWN_BYTES = 1 << 18


class CapturedOutput(NamedTuple):
    """A long output that has been stored, and whose digest the model is to get."""

    run: StoredRun
    output: ToolOutput
    delivery: Delivery
    # A file with the whole output, if the agent can read that more easily than it can run `ctxbox read`.
    file: str


def _open_if_allowed(scope: Scope, saved: SavedOutput) -> BinaryIO | None:
    """Opens the editor's saved output, unless a rule restricts reading it."""
    decision = scope.config.policy.decide_path("Read", saved.path, os.path.realpath(saved.path))
    return None if decision.effect != "allow" and decision.rule else open_saved(saved.path, saved.pattern)


def _is_needed_whole(context: HookContext, output: ToolOutput, stdout: BinaryIO, size: int) -> bool:
    """Returns whether the output is a file, a diff, matches or source, whose digest would make the agent ask again."""
    file_bytes = context.call.printed_file_bytes()
    if output.is_truncated:
        # The agent won't see all of it anyway, so only output that is mostly files is left alone.
        return file_bytes >= max(size, 1) / 2
    if file_bytes:
        return True
    stream = stream_of("stdout", stdout.read(_MAX_SHOWN_BYTES))
    stdout.seek(0)
    shape = recognise(stream, output.has_failed, bool(output.stderr))
    return shape is not None and shape.is_read_verbatim


def _matters_to_recap(context: HookContext, output: ToolOutput, key: str) -> bool:
    """Returns whether a command failed, or succeeded after failing. It updates the set of failing commands."""
    # A silent exit 1 is a search that found nothing.
    if context.event.tool != "shell" or (output.exit_code == 1 and not output.stdout + output.stderr):
        return False
    failing = context.conversation.failing
    if output.has_failed:
        failing.add(key)
        return True
    was_failing = key in failing
    failing.discard(key)
    return was_failing and output.exit_code == 0


def _store(runs: RunStore, context: HookContext, output: ToolOutput, stdout: BinaryIO, key: str) -> StoredRun:
    scope, event = context.scope, context.event
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    record = Record(
        number=0,
        language=context.editor.name,
        title=title_of(event.command or event.tool_name, secrets),
        started=time.time() - output.seconds,
        notes=[_PARTIAL] if output.is_fragment else [],
        script_key=key,
    )
    capture = runs.begin(
        scope.data, record, scope.settings.limits, secrets, mask(event.command, secret_values(scope.caller.env))
    )
    try:
        while piece := stdout.read(BLOCK_BYTES):
            capture.stdout.write_now(piece)
        capture.stderr.write_now(output.stderr.encode())
        record.exit_code, record.fault, record.seconds = output.exit_code, output.fault, output.seconds
        record.state = "captured" if record.exit_code is None else "exited"
    finally:
        run = runs.end(capture, event.command)
    return run


def capture_output(
    runs: RunStore, context: HookContext, output: ToolOutput, run: StoredRun | None
) -> tuple[StoredRun | None, CapturedOutput | None]:
    """Stores a failure for the recap, and a long output for its digest. Returns the run, and what a digest needs.

    A command that went through `ctxbox shell` has its `run` already, with all of its output.
    """
    editor, event, scope = context.editor, context.event, context.scope
    with ExitStack() as opened:
        whole = _open_if_allowed(scope, output.saved) if output.saved else None
        stdout = opened.enter_context(whole or BytesIO(output.stdout.encode()))
        size = stdout.seek(0, os.SEEK_END)
        stdout.seek(0)
        if output.saved and whole:
            output = output._replace(is_fragment=size < output.saved.size)
        is_long = size + len(output.stderr.encode()) > scope.settings.budget()
        # If the saved file can't be opened, the editor's own notice serves the model better than a digest of it.
        is_lost = output.saved and not whole
        delivery: Delivery = "none"
        if is_long and not is_lost and not _is_needed_whole(context, output, stdout, size):
            delivery = editor.delivery(event, output, context.instance)
        key = script_key(editor.name, event.command, context.workdir) if event.command else ""
        if not _matters_to_recap(context, output, key) and delivery == "none":
            return None, None
        if run:
            output = output._replace(is_fragment=False)
        else:
            run = _store(runs, context, output, stdout, key)
    # Tails are what couldn't be written to disk. A digest must never replace output that can't be read later.
    if run.tails or delivery == "none":
        return run, None
    if output.saved:
        return run, CapturedOutput(run, output, delivery, output.saved.path)
    is_confined = editor.confines_shell or context.stand_in
    files = [*segments(run.folder, "stdout"), *segments(run.folder, "stderr")] if is_confined else []
    return run, CapturedOutput(run, output, delivery, files[0].path if len(files) == 1 else "")
