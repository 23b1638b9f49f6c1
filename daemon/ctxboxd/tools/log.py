"""log: what agents and people did in a project, and what was refused."""

import glob
import os
import re
import time
from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.history.log import ProjectLog
from ctxboxd.history.timeline import Timeline
from ctxboxd.project import call_folder, last_seen, project_key
from ctxboxd.runs import journal
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Params, Reply, operation

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


class LogParams(Params, kw_only=True):
    limit: Annotated[int, Meta(ge=1)] = 50
    refused: bool = False
    since: Annotated[str, Meta(max_length=40)] | None = None
    all: bool = False


class LogReply(Reply, kw_only=True):
    events: list[journal.LogEntry]


def _start_time(since: str) -> float:
    text = since.strip().lower()
    if span := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|m|h|d|w)(?:ec|econd|in|inute|r|our|ay|eek)?s?", text):
        return time.time() - float(span[1]) * _SECONDS[span[2]]
    try:
        return time.mktime(time.strptime(time.strftime("%Y-%m-%d") if text == "today" else text, "%Y-%m-%d"))
    except (ValueError, OverflowError):
        raise BadArguments(f"Bad `since` {since!r}. Write 30m, 2h, 3d, today, or a date such as 2026-05-31.") from None


def project_log(call: Call, scope: Scope) -> ProjectLog:
    """Call this from a thread."""
    timeline = call.services.history.timeline(scope)
    return ProjectLog(journal.events(scope.data), timeline, scope.workspace.root)


def _logs(call: Call, of_all_projects: bool) -> dict[str, ProjectLog]:
    """Returns each log under its project's path. It works even where the settings are broken."""
    scopes, history = call.services.scopes, call.services.history
    scope = history.scope_with_history(scopes.resolve_despite_problems(call.caller, call_folder(call.caller, None)))
    logs = {scope.workspace.project: project_log(call, scope)}
    if of_all_projects:
        paths = {project_key(path): path for _, path in last_seen(scopes.paths.projects)}
        for data in set(glob.glob(f"{glob.escape(scopes.paths.projects)}/*")) - {scope.data}:
            path = paths.get(os.path.basename(data), os.path.basename(data))
            other = scopes.at_folder(scope, path) if os.path.isdir(path) else None
            is_there = other and other.data == data
            logs[path] = (
                project_log(call, other) if other and is_there else ProjectLog(journal.events(data), Timeline([]), path)
            )
    return logs


def _reply(call: Call, params: LogParams) -> LogReply:
    start = _start_time(params.since) if params.since else 0
    logs = _logs(call, params.all)
    events = [event for log in logs.values() for event in log.events if event.kind != "prompt" and event.time >= start]
    events = sorted(
        (event for event in events if event.kind == "refused" or not params.refused), key=lambda each: each.time
    )
    earlier, events = len(events) - params.limit, events[-params.limit :]
    sections = [f"({earlier:,} earlier; see --limit and --since)"] if earlier > 0 else []
    # The project that was busy last comes last, beside the prompt.
    for path, log in sorted(logs.items(), key=lambda item: item[1].events[-1].time if item[1].events else 0):
        if lines := list(log.lines(events, call.caller.reader)):
            sections.append("\n".join([f"== {printable(path)}", *lines] if params.all else lines))
    where = "in that time" if params.since else "in any project" if params.all else "here"
    nothing = f"Nothing has been refused {where}." if params.refused else f"Nothing has run or been refused {where}."
    return LogReply(text=("\n\n" if params.all else "\n").join(sections) or nothing, events=events)


@operation("log", "What ran, changed and was refused in the project.")
async def log(call: Call, params: LogParams) -> Reply:
    return await trio.to_thread.run_sync(_reply, call, params)
