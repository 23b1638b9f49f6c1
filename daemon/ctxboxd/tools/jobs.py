"""jobs: a project's running jobs, sessions and recent runs."""

import time
from itertools import islice
from typing import Any

import msgspec
import trio

from ctxboxd.jobs.sessions.session import Session
from ctxboxd.runs.record import Record, StoredRun
from ctxboxd.support.text import counted, human_size, printable
from ctxboxd.tools.operation import Call, Params, Reply, operation
from ctxboxd.tools.stopping import end_sessions_named, stop

_MOST_LISTED = 200


class JobsParams(Params, kw_only=True):
    all: bool = False
    stop: str | None = None


class OpenSession(msgspec.Struct, rename="camel"):
    id: str
    name: str
    language: str
    workspace: str
    runs: int
    # As it was at the end of its last call.
    memory_bytes: int
    # None during a call.
    idle_seconds: int | None


class JobsReply(Reply, kw_only=True):
    jobs: list[dict[str, Any]]
    sessions: list[OpenSession]


def _as_result(record: Record) -> dict[str, Any]:
    fields = msgspec.to_builtins(record)
    del fields["scriptKey"]
    return {"id": record.id, **fields}


def _describe(session: Session, is_busy: bool) -> OpenSession:
    return OpenSession(
        id=f"session:{session.key.name}",
        name=session.key.name,
        language=session.key.language,
        workspace=session.key.root,
        runs=len(session.runs),
        memory_bytes=session.last_report.memory,
        idle_seconds=None if is_busy else round(time.monotonic() - session.last_used),
    )


def _summary(session: OpenSession, root: str) -> str:
    state = "running" if session.idle_seconds is None else f"idle for {session.idle_seconds} s"
    facts = f"{session.language}: {counted(session.runs, 'run')}, {human_size(session.memory_bytes)}"
    return printable(
        f"{session.id}  {state}  {facts}{'' if session.workspace == root else f', in {session.workspace}'}"
    )


@operation("jobs", "List the project's running jobs and its sessions, or stop one.")
async def jobs(call: Call, params: JobsParams) -> Reply:
    scope, runs, sessions = await call.scope(), call.services.runs, call.services.sessions
    listed: list[StoredRun] = []
    if params.stop:
        if not (lines := await end_sessions_named(call, scope, params.stop)):
            lines = await stop(call, scope, await call.find_run(scope, params.stop))
            listed = [await call.find_run(scope, params.stop)]
    elif params.all:
        newest = islice(runs.newest_first(scope.data), _MOST_LISTED)
        listed = await trio.to_thread.run_sync(lambda: list(newest))
    else:
        listed = await trio.to_thread.run_sync(runs.running, scope.data)
    still_open = [_describe(each, each.in_call.locked()) for each in sessions.of_project(scope.data)]
    if not params.stop:
        lines = [_summary(session, scope.workspace.root) for session in still_open]
    servers = call.services.jobs.networks.servers(scope.workspace.key)
    ports = {server.name: f"  (port {', '.join(map(str, server.ports))})" for server in servers.values()}
    records = [kept.record for kept in listed]
    text = "\n".join([*(record.summary + ports.get(record.id, "") for record in records), *lines])
    nothing = "No runs yet." if params.all else "No jobs are running."
    return JobsReply(
        text=text or nothing, jobs=[_as_result(record) for record in records], sessions=still_open
    )
