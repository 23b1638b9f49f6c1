"""run_python and run_javascript: both streams as they were printed, in JSON."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.languages.all_languages import language_named
from ctxboxd.runs.record import ChangedFile
from ctxboxd.runs.replies import cut_streams
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Operation, Params, Reply, Timeout


class PlainParams(Params, kw_only=True):
    code: str
    timeout: Timeout | None = None


class PlainReply(Reply, kw_only=True):
    exit_code: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    error: str | None = None
    notes: list[str] = []
    changes: Sequence[ChangedFile] = ()


async def _run(language: str, call: Call, params: PlainParams) -> Reply:
    changes: Sequence[ChangedFile] = ()
    try:
        scope = await call.scope()
        request = Request(scope, language_named(language), params.code, timeout=params.timeout, is_plain=True)
        kept = await Job(request, call.services.jobs).run()
    except Refusal as refusal:
        reply = PlainReply(text="", exit_code=-1, error=printable(str(refusal)))
    else:
        record, most = kept.record, scope.settings.max_output_size
        reply = PlainReply(
            text="", exit_code=record.exit_code or 0, notes=[*record.notes, *record.change_notes("tool")]
        )
        reply.stdout, reply.stderr = await call.digest(scope, kept.size, cut_streams, kept, most)
        reply.timed_out, changes = record.state == "timed out", kept.changes
        reply.error = record.status if reply.timed_out or record.fault else None
    always = ("exitCode", "stdout", "stderr")
    shown = {name: value for name, value in msgspec.to_builtins(reply).items() if value or name in always}
    text, failed = msgspec.json.encode(shown).decode(), bool(reply.exit_code or reply.error)
    return replace(reply, text=text, failed=failed, changes=changes)


def _operation(language: str, what: str) -> Operation:
    description = f"Run {what} in the sandbox. Returns JSON: exitCode, stdout, stderr."
    handler = partial(_run, language)
    return Operation(f"run_{language}", description, PlainParams, handler, {"openWorldHint": False}, language)


RUN_PYTHON = _operation("python", "Python 3")
RUN_JAVASCRIPT = _operation("javascript", "a Node.js ES module (top-level await works)")
