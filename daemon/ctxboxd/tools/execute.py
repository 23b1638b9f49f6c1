"""ctx_execute and ctx_execute_file."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from ctxboxd.digest.hints import Reader, read_call
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.languages.table import LANGUAGES, language_named
from ctxboxd.runs.record import ChangedFile, Kept, Record
from ctxboxd.runs.replies import run_reply
from ctxboxd.support.text import shorten
from ctxboxd.tools.operation import Budget, Call, Params, Reply, Timeout, operation

_LEAST_DIGEST_SECONDS = 1.5

Cwd = Annotated[str, Meta(description="In the project or a worktree")]


class ExecuteParams(Params, kw_only=True):
    language: Annotated[str, Meta(description=", ".join(language.name for language in LANGUAGES))]
    code: str
    intent: Annotated[str, Meta(description="What to look for in long output")] = ""
    timeout: Timeout | None = None
    cwd: Cwd | None = None
    budget: Budget | None = None
    background: Annotated[bool, Meta(description="Return a run id at once")] = False


class ExecuteFileParams(ExecuteParams, kw_only=True):
    # The tool list is short of room, so these are described only once.
    language: str
    intent: str = ""
    cwd: str | None = None
    budget: Annotated[int, Meta(ge=1)] | None = None
    background: bool = False
    path: Annotated[str, Meta(min_length=1)]


class RunReply(Reply, kw_only=True):
    id: str
    state: str
    exit_code: int | None
    timed_out: bool
    seconds: float
    notes: list[str]
    changes: Sequence[ChangedFile]


def reply_for(kept: Kept, text: str, asides: Sequence[str] = ()) -> RunReply:
    record = kept.record
    return RunReply(
        text=text,
        failed=record.state != "running" and not record.succeeded,
        id=record.id,
        state=record.state,
        exit_code=record.exit_code,
        timed_out=record.state == "timed out",
        seconds=round(record.seconds, 3),
        notes=[*asides, *record.notes],
        changes=kept.changes,
    )


def digest_seconds(kept: Kept) -> float:
    """The timeout covers making the reply too, but the reply always gets a moment."""
    return max(_LEAST_DIGEST_SECONDS, kept.record.timeout / 1000 - kept.record.seconds)


def _started_text(record: Record, reader: Reader) -> str:
    minutes = record.timeout / 60_000
    lifetime = f"{minutes:g} min" if minutes >= 2 else f"{record.timeout / 1000:g} s"
    started = f"{record.id} runs in the background, for up to {lifetime} or until the daemon stops"
    stop = "stop=true" if reader == "tool" else "--stop"
    return "\n".join([started, f"read: {read_call(reader, record.id)} · stop: add {stop}", *record.notes])


@operation(
    "ctx_execute",
    "Run a script in an OS sandbox, in the project's directory. Use it for tests, builds, logs and anything that "
    "may print a lot: short output comes back whole, long output as its failures by cause or an outline, and "
    "all of it is kept for ctx_read. Print only what you need. The script can write the project and $TMPDIR "
    "(gone after the run); there is no network unless the user has allowed it.",
    {"openWorldHint": False},
)
async def execute(call: Call, params: ExecuteParams) -> Reply:
    language, reader = language_named(params.language), call.caller.reader
    scope = await call.scope(params.cwd)
    path = params.path if isinstance(params, ExecuteFileParams) else None
    request = Request(scope, language, params.code, params.cwd, params.timeout, params.background, path=path)
    job, budget = Job(request, call.services.jobs), scope.settings.budget(params.budget)
    if params.background:
        kept = await call.services.background.start(job)
        return reply_for(kept, shorten(_started_text(kept.record, reader), budget))
    kept = await job.run()
    arguments = kept, reader, params.intent, budget, digest_seconds(kept)
    made = await call.digest(scope, kept.size, run_reply, *arguments)
    return reply_for(kept, *made)


@operation(
    "ctx_execute_file",
    "Run a script on a file, keeping the file out of the conversation. The script gets the variables FILE "
    "(a read-only copy's path), FILE_PATH and FILE_CONTENT (decoded text). Otherwise as ctx_execute.",
    execute.hints,
)
async def execute_file(call: Call, params: ExecuteFileParams) -> Reply:
    return await execute.handler(call, params)
