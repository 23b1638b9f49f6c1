"""run_python and run_javascript: both streams as they were printed, in JSON."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.prepare import Request
from ctxboxd.languages.all_languages import language_named
from ctxboxd.runs.record import ChangedFile, StoredRun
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


async def _run_script(call: Call, language: str, params: PlainParams) -> PlainReply:
    """Returns the reply without its text."""

    async def attempt() -> tuple[Scope, StoredRun]:
        scope = await call.scope()
        request = Request(scope, language_named(language), params.code, timeout=params.timeout, is_plain=True)
        return scope, await call.new_job(request).run()

    try:
        scope, run = await call.with_approvals(attempt)
    except Refusal as refusal:
        return PlainReply(text="", exit_code=-1, error=printable(str(refusal)))
    record = run.record
    stdout, stderr = await call.digest(scope, run.size, cut_streams, run, scope.settings.max_output_size)
    timed_out = record.state == "timed out"
    return PlainReply(
        text="",
        exit_code=record.exit_code or 0,
        stdout=stdout,
        stderr=stderr,
        timed_out=timed_out,
        error=record.status if timed_out or record.fault else None,
        notes=[*record.notes, *map(str, record.change_notes("tool"))],
        changes=run.changes,
    )


async def _run(language: str, call: Call, params: PlainParams) -> Reply:
    reply = await _run_script(call, language, params)
    # The notes already name the changed files.
    fields = msgspec.to_builtins(replace(reply, changes=()))
    shown = {name: value for name, value in fields.items() if value or name in ("exitCode", "stdout", "stderr")}
    return replace(reply, text=msgspec.json.encode(shown).decode(), failed=bool(reply.exit_code or reply.error))


def _operation(language: str, what: str) -> Operation:
    description = f"Run {what} in the sandbox. Returns JSON: exitCode, stdout, stderr. timeout: ms."
    handler = partial(_run, language)
    return Operation(f"run_{language}", description, PlainParams, handler, {"openWorldHint": False}, language)


RUN_PYTHON = _operation("python", "Python 3")
RUN_JAVASCRIPT = _operation("javascript", "a Node.js ES module (top-level await works)")
