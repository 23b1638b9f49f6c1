"""jobs: a project's running jobs and recent runs."""

from itertools import islice
from typing import Any

import msgspec
import trio

from ctxboxd.runs.record import Record
from ctxboxd.tools.operation import Call, Params, Reply, operation

_MOST_LISTED = 200


class JobsParams(Params, kw_only=True):
    all: bool = False
    stop: str | None = None


class JobsReply(Reply, kw_only=True):
    jobs: list[dict[str, Any]]


def _as_result(record: Record) -> dict[str, Any]:
    fields = msgspec.to_builtins(record)
    del fields["scriptKey"]
    return {"id": record.id, **fields}


@operation("jobs", "List the project's running jobs, or stop one.")
async def jobs(call: Call, params: JobsParams) -> Reply:
    scope, runs = await call.scope(), call.services.runs
    if params.stop:
        await call.services.background.stop(await call.find_run(scope, params.stop))
        listed = [await call.find_run(scope, params.stop)]
    elif params.all:
        newest = islice(runs.newest_first(scope.data), _MOST_LISTED)
        listed = await trio.to_thread.run_sync(lambda: list(newest))
    else:
        listed = await trio.to_thread.run_sync(runs.running, scope.data)
    records = [kept.record for kept in listed]
    nothing = "No runs yet." if params.all else "No jobs are running."
    text = "\n".join(record.summary for record in records) or nothing
    return JobsReply(text=text, jobs=[_as_result(record) for record in records])
