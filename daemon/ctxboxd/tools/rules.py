"""check and log: what the rules would decide, and what they did."""

import time
from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.languages.all_languages import SHELL, language_named
from ctxboxd.runs import journal
from ctxboxd.runs.record import Note
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Params, Reply, operation


class CheckParams(Params, kw_only=True):
    command: Annotated[str, Meta(max_length=1 << 20)]
    language: str = SHELL.name


class CheckReply(Reply, kw_only=True):
    decision: str
    rule: str | None
    file: str | None


@operation("check", "Decide on a command without running it.")
async def check(call: Call, params: CheckParams) -> Reply:
    scope = await call.scope()
    language = language_named(params.language).name
    policy, code = scope.config.policy, params.command
    decision = await call.services.jobs.checker.run(code, policy.decide_script, language, code, scope.workspace.root)
    problems = [*policy.warnings, *(rule.message for rule in policy.skipped), *scope.config.trust_notes]
    notes = [Note("note", text) for text in problems]
    return CheckReply(
        text=printable("\n".join([f"{decision.effect}: {decision.explanation}", *map(str, notes)])),
        failed=decision.effect != "allow",
        decision=decision.effect,
        rule=decision.rule.text if decision.rule else None,
        file=decision.rule.file if decision.rule else None,
    )


class LogParams(Params, kw_only=True):
    limit: Annotated[int, Meta(ge=1)] = 50
    refused: bool = False


class LogReply(Reply, kw_only=True):
    events: list[journal.LogEntry]


@operation("log", "What ran and what was refused in the project.")
async def log(call: Call, params: LogParams) -> Reply:
    project = await trio.to_thread.run_sync(call.services.scopes.data_folder, call.caller)
    events = await trio.to_thread.run_sync(journal.events, project)
    events = [event for event in events if event.kind == "refused" or not params.refused][-params.limit :]
    lines = (
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(event.time))}  {event.id or event.kind}  "
        f"{event.subject}  →  {event.detail}"
        for event in events
    )
    nothing = "Nothing has been refused here." if params.refused else "Nothing has run or been refused here yet."
    return LogReply(text=printable("\n".join(lines)) or nothing, events=events)
