"""ctx_execute, run_python and run_javascript."""

import json
from functools import partial

import trio

from ctxboxd.digest.text import clean, head, size_of
from ctxboxd.jobs.process import MemorySink
from ctxboxd.jobs.runner import Finished, time_limit
from ctxboxd.jobs.setup import Request
from ctxboxd.runtimes.languages import language_named
from ctxboxd.tools.base import Call, Operation, Params, Reply, Timeout


class PlainParams(Params):
    code: str
    timeout: Timeout | None = None


class ExecuteParams(PlainParams, kw_only=True):
    language: str
    cwd: str | None = None


class RunReply(Reply, kw_only=True):
    exit_code: int
    timed_out: bool


async def _run(call: Call, request: Request, timeout: int | None) -> tuple[Finished, str, str, list[str]]:
    services = call.services
    scope = await call.scope(request.cwd)
    milliseconds, notes = time_limit(timeout, scope.settings)
    limit = scope.settings.max_output_size
    sinks = MemorySink(limit + 1), MemorySink(limit + 1)
    async with services.queue.place(scope.workspace.key, scope.settings.limits):
        staged = await trio.to_thread.run_sync(services.runner.stage, scope, request)
        finished = await services.runner.run(scope, staged, *sinks, milliseconds)
    stdout, stderr = (
        text if size_of(text) <= limit else f"{head(text, limit)}\n[cut at {limit} bytes (maxOutputSize)]"
        for text in (clean(sink.data) for sink in sinks)
    )
    return finished, stdout, stderr, notes + finished.notes


async def execute(call: Call, params: ExecuteParams) -> Reply:
    request = Request(language=language_named(params.language), code=params.code, cwd=params.cwd)
    finished, stdout, stderr, notes = await _run(call, request, params.timeout)
    outcome = finished.outcome
    status = "timed out" if outcome.timed_out else f"exit {outcome.exit_code}" if outcome.exit_code else ""
    text = "\n".join(filter(None, [status, stdout, stderr, *notes]))
    return RunReply(text=text, failed=bool(status), exit_code=outcome.exit_code, timed_out=outcome.timed_out)


async def run_plain(language: str, call: Call, params: PlainParams) -> Reply:
    request = Request(language=language_named(language), code=params.code, plain=True)
    finished, stdout, stderr, _ = await _run(call, request, params.timeout)
    code = finished.outcome.exit_code
    return Reply(text=json.dumps({"exitCode": code, "stdout": stdout, "stderr": stderr}), failed=bool(code))


EXECUTE = Operation("ctx_execute", "Run a script in a sandbox.", ExecuteParams, execute, {})
RUN_PYTHON = Operation("run_python", "Run Python.", PlainParams, partial(run_plain, "python"), {}, "python")
RUN_JAVASCRIPT = Operation(
    "run_javascript", "Run JavaScript.", PlainParams, partial(run_plain, "javascript"), {}, "javascript"
)
