"""ctx_batch_execute: runs several scripts, and gives one reply for all."""

from collections.abc import Sequence
from typing import Annotated

import trio
from msgspec import Meta, Struct

from ctxboxd.jobs.prepare import Request
from ctxboxd.languages.all_languages import SHELL, language_named
from ctxboxd.runs.record import ChangedFile, StoredRun
from ctxboxd.runs.replies import batch_reply
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable
from ctxboxd.tools.execute import digest_seconds
from ctxboxd.tools.operation import Budget, Call, Params, Reply, Timeout, operation


class BatchItem(Struct, forbid_unknown_fields=True):
    command: str | None = None
    language: str | None = None
    code: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.code is None) or (self.code is not None and not self.language):
            raise ValueError("each command needs either `command`, or `language` and `code`")


class BatchParams(Params, kw_only=True):
    commands: Annotated[list[BatchItem], Meta(min_length=1)]
    queries: Annotated[list[str], Meta(max_length=50)] = []
    concurrency: Annotated[int, Meta(ge=1)] = 1
    timeout: Timeout | None = None
    cwd: str | None = None
    budget: Budget | None = None


class CommandResult(Struct, rename="camel"):
    label: str
    id: str | None = None
    exit_code: int | None = None
    timed_out: bool = False
    # Why the command never ran.
    error: str | None = None
    changes: Sequence[ChangedFile] = ()


class BatchReply(Reply, kw_only=True):
    commands: list[CommandResult]


async def _run_command(call: Call, params: BatchParams, command: BatchItem) -> StoredRun | str:
    """Returns the command's run, or the reason why it couldn't run."""

    async def attempt() -> StoredRun:
        language = language_named(command.language or SHELL.name)
        code = command.command or command.code or ""
        # Rules may have changed while the earlier commands ran.
        scope = await call.scope(params.cwd)
        request = Request(scope, language, code, params.cwd, params.timeout, label=command.label)
        return await call.new_job(request).run()

    try:
        return await call.with_approvals(attempt)
    except (Refusal, OSError) as error:
        return printable(str(error))


def _result(label: str, run: StoredRun | str) -> CommandResult:
    if isinstance(run, str):
        return CommandResult(label, error=run)
    record = run.record
    return CommandResult(label, record.id, record.exit_code, record.state == "timed out", changes=run.changes)


@operation(
    "ctx_batch_execute",
    "As ctx_execute, for several: each a shell command, or language and code. queries pick lines.",
    {"openWorldHint": False},
)
async def batch_execute(call: Call, params: BatchParams) -> Reply:
    scope = await call.scope(params.cwd)
    total = len(params.commands)
    limits = scope.settings.limits
    if total > limits.batch_commands:
        raise Refusal(f"{total} commands are more than limits.batchCommands ({limits.batch_commands}). Split them.")
    outcomes: dict[int, StoredRun | str] = {}
    waiting = enumerate(params.commands)

    async def work() -> None:
        for index, command in waiting:
            call.progress.say(f"command {index + 1} of {total}")
            outcomes[index] = await _run_command(call, params, command)

    async with trio.open_nursery() as nursery:
        for _ in range(min(params.concurrency, total, limits.running_jobs)):
            nursery.start_soon(work)

    # A script is never echoed, so without a label a command goes by its number.
    labelled = [(command.label or "", outcomes[index]) for index, command in enumerate(params.commands)]
    runs = [run for _, run in labelled if isinstance(run, StoredRun)]
    budget = scope.settings.budget(params.budget)
    seconds = min(map(digest_seconds, runs), default=0)
    size = sum(run.size for run in runs)
    text = await call.digest(scope, size, batch_reply, labelled, call.caller.reader, params.queries, budget, seconds)
    has_failed = len(runs) < total or not all(run.record.succeeded for run in runs)
    return BatchReply(text=text, failed=has_failed, commands=[_result(label, run) for label, run in labelled])
