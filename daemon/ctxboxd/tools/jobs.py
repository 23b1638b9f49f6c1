"""jobs: lists a project's running jobs, sessions, shells and recent runs, or stops one."""

import time
from itertools import islice
from typing import Any

import msgspec
import trio

from ctxboxd.jobs.session import Session
from ctxboxd.jobs.shell.conversations import ConversationShell
from ctxboxd.runs.record import Record, StoredRun
from ctxboxd.support.text import counted, human_size, printable
from ctxboxd.tools.operation import Call, Params, Reply, operation

_MAX_LISTED = 200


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


class OpenShell(msgspec.Struct, rename="camel"):
    id: str
    workspace: str
    runs: int
    # The ports on which its processes listen.
    ports: list[int]


class JobsReply(Reply, kw_only=True):
    jobs: list[dict[str, Any]]
    sessions: list[OpenSession]
    shells: list[OpenShell]


def _as_result(record: Record) -> dict[str, Any]:
    fields = msgspec.to_builtins(record)
    del fields["scriptKey"], fields["changesKnown"]
    return {"id": record.id, **fields}


def _describe(session: Session) -> OpenSession:
    return OpenSession(
        id=f"session:{session.key.name}",
        name=session.key.name,
        language=session.key.language,
        workspace=session.key.root,
        runs=len(session.runs),
        memory_bytes=session.last_report.memory,
        idle_seconds=None if session.in_call.locked() else round(time.monotonic() - session.last_used),
    )


def _summary(session: OpenSession, root: str) -> str:
    state = "running" if session.idle_seconds is None else f"idle for {session.idle_seconds} s"
    facts = f"{session.language}: {counted(session.runs, 'run')}, {human_size(session.memory_bytes)}"
    if session.workspace != root:
        facts += f", in {session.workspace}"
    return printable(f"{session.id}  {state}  {facts}")


async def _describe_shell(shell: ConversationShell) -> OpenShell:
    ports = [port for shared in shell.sandboxes for port in await shared.listening_ports()]
    return OpenShell(shell.id, shell.key.root, shell.commands, sorted(ports))


def _shell_summary(shell: OpenShell, root: str) -> str:
    facts = [counted(shell.runs, "command"), *(f"port {port}" for port in shell.ports)]
    if shell.workspace != root:
        facts.append(f"in {shell.workspace}")
    return printable(f"{shell.id}  open  {', '.join(facts)}")


@operation("jobs", "List the project's running jobs, sessions and shells, or stop one.")
async def jobs(call: Call, params: JobsParams) -> Reply:
    scope = await call.scope()
    store, sessions = call.services.runs, call.services.sessions
    runs: list[StoredRun] = []
    if params.stop:
        ended = await call.end_by_name(scope, params.stop)
        if not ended:
            ended = await call.stop(scope, await call.find_run(scope, params.stop))
            runs = [await call.find_run(scope, params.stop)]
    elif params.all:
        runs = await trio.to_thread.run_sync(lambda: list(islice(store.newest_first(scope.data), _MAX_LISTED)))
    else:
        runs = await trio.to_thread.run_sync(store.running, scope.data)
    open_sessions = [_describe(session) for session in sessions.of_project(scope.data)]
    shells = [await _describe_shell(shell) for shell in call.services.shells.of_project(scope.data)]

    servers = call.services.jobs.networks.servers(scope.workspace.key)
    ports = {server.name: f"  (port {', '.join(map(str, server.ports))})" for server in servers.values()}
    lines = [run.record.summary + ports.get(run.record.id, "") for run in runs]
    if params.stop:
        lines += map(str, ended)
    else:
        lines += (_summary(session, scope.workspace.root) for session in open_sessions)
        lines += (_shell_summary(shell, scope.workspace.root) for shell in shells)
    text = "\n".join(lines) or ("No runs yet." if params.all else "No jobs are running.")
    return JobsReply(text=text, jobs=[_as_result(run.record) for run in runs], sessions=open_sessions, shells=shells)
