"""ctx_batch_execute."""

from typing import Annotated

import trio
from msgspec import Meta, Struct

from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.setup import Request
from ctxboxd.runs.record import Kept
from ctxboxd.runs.replies import batch_reply
from ctxboxd.runtimes.languages import language_named
from ctxboxd.tools.base import Budget, Call, Operation, Params, Reply
from ctxboxd.tools.execute import Cwd, digest_seconds, sized_call


class Command(Struct, forbid_unknown_fields=True):
    command: Annotated[str, Meta(description="A shell command; or give language and code")] | None = None
    language: str | None = None
    code: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.code is None) or (self.code is not None and not self.language):
            raise ValueError("each command needs either `command`, or `language` and `code`")


class BatchParams(Params, kw_only=True):
    commands: Annotated[list[Command], Meta(min_length=1)]
    queries: Annotated[
        list[str], Meta(max_length=50, description="Show the output lines that match these")
    ] = []
    concurrency: Annotated[int, Meta(ge=1, description="How many run at once; default 1, in order")] = 1
    timeout: Annotated[int, Meta(ge=1, description="For each command, in milliseconds")] | None = None
    cwd: Cwd | None = None
    budget: Budget | None = None


class CommandResult(Struct, rename="camel"):
    label: str
    id: str | None = None
    exit_code: int | None = None
    timed_out: bool = False
    # Why the command never ran.
    error: str | None = None


class BatchReply(Reply, kw_only=True):
    commands: list[CommandResult]


async def batch_execute(call: Call, params: BatchParams) -> Reply:
    scope = await call.scope(params.cwd)
    total, limits = len(params.commands), scope.settings.limits
    if total > limits.batch_commands:
        raise Refusal(
            f"{total} commands are more than limits.batchCommands ({limits.batch_commands}). Split them."
        )
    outcomes: dict[int, Kept | str] = {}
    waiting, size = enumerate(params.commands), 0

    async def work() -> None:
        nonlocal size
        for index, command in waiting:
            call.progress.say(f"command {index + 1} of {total}")
            try:
                request = Request(
                    language=language_named(command.language or "shell"),
                    code=command.command or command.code or "",
                    cwd=params.cwd,
                    timeout=params.timeout,
                    label=command.label,
                )
                # Rules may have changed while the earlier commands ran.
                outcomes[index], printed = await call.services.jobs.run(await call.scope(params.cwd), request)
                size += printed
            except (Refusal, OSError) as refusal:
                outcomes[index] = printable(str(refusal))

    async with trio.open_nursery() as nursery:
        for _ in range(min(params.concurrency, total, limits.running_jobs)):
            nursery.start_soon(work)

    # A script is never echoed, so without a label a command goes by its number.
    runs = [(command.label or "", outcomes[index]) for index, command in enumerate(params.commands)]
    seconds = min((digest_seconds(run) for _, run in runs if isinstance(run, Kept)), default=0)
    text = await sized_call(
        call,
        scope,
        size,
        batch_reply,
        runs,
        call.caller.reader,
        params.queries,
        scope.settings.budget(params.budget),
        seconds,
    )
    results = [
        CommandResult(label, error=run)
        if isinstance(run, str)
        else CommandResult(label, run.record.id, run.record.exit_code, run.record.state == "timed out")
        for label, run in runs
    ]
    return BatchReply(text=text, failed=any(result.exit_code != 0 for result in results), commands=results)


BATCH_EXECUTE = Operation(
    "ctx_batch_execute",
    "Run several sandboxed commands in one call. Each gets its own status and kept run, and a failure doesn't "
    "stop the rest.",
    BatchParams,
    batch_execute,
    {"openWorldHint": False},
)
