"""run_python and run_javascript: both streams as they were printed, in JSON."""

from functools import partial

import msgspec

from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.languages.table import language_named
from ctxboxd.runs.replies import cut_streams
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Operation, Params, Reply, Timeout


class PlainParams(Params, kw_only=True):
    code: str
    timeout: Timeout | None = None


class Streams(msgspec.Struct, rename="camel", omit_defaults=True):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False
    error: str | None = None
    notes: list[str] = []


class PlainReply(Reply, kw_only=True):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    error: str | None
    notes: list[str]


async def _run(language: str, call: Call, params: PlainParams) -> Streams:
    try:
        scope = await call.scope()
        request = Request(scope, language_named(language), params.code, timeout=params.timeout, is_plain=True)
        kept = await Job(request, call.services.jobs).run()
    except Refusal as refusal:
        return Streams(-1, "", "", error=printable(str(refusal)))
    stdout, stderr = await call.digest(scope, kept.size, cut_streams, kept, scope.settings.max_output_size)
    record = kept.record
    timed_out = record.state == "timed out"
    return Streams(
        record.exit_code or 0, stdout, stderr, timed_out, record.status if timed_out else None, record.notes
    )


async def run_plain(language: str, call: Call, params: PlainParams) -> Reply:
    streams = await _run(language, call, params)
    text = msgspec.json.encode(streams).decode()
    return PlainReply(text=text, failed=streams.exit_code != 0, **msgspec.structs.asdict(streams))


def _operation(language: str, what: str) -> Operation:
    description = f"Run {what} in the sandbox. Returns JSON: exitCode, stdout, stderr."
    handler = partial(run_plain, language)
    return Operation(f"run_{language}", description, PlainParams, handler, {"openWorldHint": False}, language)


RUN_PYTHON = _operation("python", "Python 3")
RUN_JAVASCRIPT = _operation("javascript", "a Node.js ES module (top-level await works)")
