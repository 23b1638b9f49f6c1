"""ctx_execute and ctx_execute_file."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from ctxboxd.config.schema import Port
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.port_hints import how_to_reach, on_other_ports
from ctxboxd.jobs.prepare import Request
from ctxboxd.jobs.sessions.call import SessionCall
from ctxboxd.jobs.sessions.session import Key
from ctxboxd.languages.all_languages import LANGUAGES, language_named
from ctxboxd.languages.language import Language
from ctxboxd.network.ports import ports_listening_in
from ctxboxd.runs.record import ChangedFile, Record, StoredRun
from ctxboxd.runs.replies import run_reply
from ctxboxd.runs.reply_workers import ReplyWorkers
from ctxboxd.support.decoding import checked_encoding
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import shorten
from ctxboxd.tools.operation import Budget, Call, Encoding, Params, Pattern, Reply, Timeout, operation
from ctxboxd.tools.waiting import Wait, wait_for

_LEAST_DIGEST_SECONDS = 1.5

Cwd = Annotated[str, Meta(description="In the project or a worktree")]
SessionName = Annotated[str, Meta(min_length=1, max_length=100)]
_ABOUT_SESSIONS = "A name; calls that give it share variables and directory (python, javascript, shell)"


class ExecuteParams(Params, kw_only=True):
    language: Annotated[str, Meta(description=", ".join(language.name for language in LANGUAGES))]
    code: str
    intent: Annotated[str, Meta(description="What to look for in long output")] = ""
    timeout: Timeout | None = None
    cwd: Cwd | None = None
    budget: Budget | None = None
    stdin: str | None = None
    session: Annotated[SessionName, Meta(description=_ABOUT_SESSIONS)] | None = None
    background: Annotated[bool, Meta(description="Return a run id at once")] = False
    until: Annotated[Pattern, Meta(description="With background: first wait for this regex")] | None = None
    ports: Annotated[
        list[Port], Meta(max_length=32, description="With background: let other runs reach these")
    ] = []


class ExecuteFileParams(Params, kw_only=True):
    # The tool list is short of room, so these are described only in ctx_execute.
    language: str
    code: str
    intent: str = ""
    timeout: Annotated[int, Meta(ge=1)] | None = None
    cwd: str | None = None
    budget: Annotated[int, Meta(ge=1)] | None = None
    stdin: str | None = None
    background: bool = False
    path: Annotated[str, Meta(min_length=1)]
    encoding: Encoding | None = None


class RunReply(Reply, kw_only=True):
    id: str
    state: str
    exit_code: int | None
    timed_out: bool
    seconds: float
    notes: list[str]
    changes: Sequence[ChangedFile]
    # With `until`.
    matched: bool | None = None


def reply_for(kept: StoredRun, text: str, asides: Sequence[str] = ()) -> RunReply:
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


def digest_seconds(kept: StoredRun) -> float:
    """The timeout covers making the reply too, but the reply always gets a moment."""
    return max(_LEAST_DIGEST_SECONDS, kept.record.timeout / 1000 - kept.record.seconds)


def _how_to_go_on(record: Record, reader: Reader) -> list[str]:
    minutes = record.timeout / 60_000
    lifetime = f"{minutes:g} min" if minutes >= 2 else f"{record.timeout / 1000:g} s"
    started = f"{record.id} runs in the background, for up to {lifetime} or until the daemon stops"
    wait, stop = (
        ("wait=MS or until=REGEX", "stop=true")
        if reader == "tool"
        else ("--wait MS or --until REGEX", "--stop")
    )
    return [started, f"read: {read_call(reader, record.id)} · wait: add {wait} · stop: add {stop}"]


def _check(params: ExecuteParams, language: Language) -> None:
    if (params.until or params.ports) and not params.background:
        raise BadArguments(
            f"`{'until' if params.until else 'ports'}` is for a background job. Add `background`."
        )
    if params.session and params.background:
        raise BadArguments(
            "A session is paused between its calls, so it can't run in the `background`. Leave one out."
        )
    if params.session and not language.has_sessions:
        able = ", ".join(each.name for each in LANGUAGES if each.has_sessions)
        raise BadArguments(
            f"There are no sessions for {language.name}. Use one of {able}, or leave out `session`."
        )


async def _in_background(call: Call, job: Job, params: ExecuteParams, budget: int) -> RunReply:
    kept, server = await call.services.background.start(job), job.runner.server
    notes = _how_to_go_on(kept.record, call.caller.reader)
    notes += how_to_reach(server, call.services.scopes.paths.config_file) if server else ()
    if not params.until:
        return reply_for(kept, shorten("\n".join([*notes, *kept.record.notes]), budget))

    async def while_running(has_matched: bool) -> list[str]:
        if has_matched and server and server.supervisor:
            others = call.services.jobs.networks.servers(job.request.scope.workspace.key).keys() - {
                *server.ports
            }
            listening = (
                await ports_listening_in(server.supervisor)
                - others
                - {*job.runner.sandbox.setup.forwarded_ports}
            )
            return [*on_other_ports(server, listening), *notes]
        return notes

    news = await wait_for(
        call, job.request.scope, kept, Wait(params.until, None, params.intent), budget, while_running
    )
    reply = reply_for(news.kept, news.text)
    reply.matched = news.matched
    return reply


async def _execute(
    call: Call, params: ExecuteParams, path: str | None = None, encoding: str | None = None
) -> RunReply:
    _check(params, language := language_named(params.language))
    scope, shared = await call.scope(params.cwd), call.services.jobs
    request = Request(
        scope,
        language,
        params.code,
        params.cwd,
        params.timeout,
        params.background,
        path=path,
        encoding=checked_encoding(encoding),
        stdin=params.stdin,
        ports=tuple(dict.fromkeys(params.ports)),
        session=params.session,
    )
    job = Job(request, shared, SessionCall(shared, call.services.sessions) if params.session else None)
    budget = scope.settings.budget(params.budget)
    if params.background:
        return await _in_background(call, job, params, budget)
    made: tuple[str, list[str]] | None = None

    def reply_at_once(kept: StoredRun) -> None:
        nonlocal made
        if kept.size <= budget:
            call.progress.produced = kept.size
            made = ReplyWorkers.at_once(
                kept.size, run_reply, kept, call.caller.reader, params.intent, budget, digest_seconds(kept)
            )

    job.on_stored = reply_at_once
    kept = await job.run()
    arguments = kept, call.caller.reader, params.intent, budget, digest_seconds(kept)
    return reply_for(kept, *(made or await call.digest(scope, kept.size, run_reply, *arguments)))


@operation(
    "ctx_execute",
    "Run a script in an OS sandbox, in the project's directory. Use it for tests, builds, logs and anything that "
    "may print a lot: short output comes back whole, long output as its failures or an outline, and all is kept "
    "for ctx_read. It can write the project and $TMPDIR (gone after the run); no network unless the user allows it.",
    {"openWorldHint": False},
)
async def execute(call: Call, params: ExecuteParams) -> Reply:
    if not params.session:
        return await _execute(call, params)
    # The session's own turn needs the call's scope, and finding that takes each call a different time.
    async with call.services.sessions.turn(
        Key(f"from {call.caller.cwd}", language_named(params.language).name, params.session)
    ):
        return await _execute(call, params)


@operation(
    "ctx_execute_file",
    "As ctx_execute, on a file that stays out of the conversation. The script gets the variables FILE "
    "(a read-only copy's path), FILE_PATH and FILE_CONTENT (text).",
    execute.hints,
)
async def execute_file(call: Call, params: ExecuteFileParams) -> Reply:
    shared = asdict(params)
    path, encoding = shared.pop("path"), shared.pop("encoding")
    return await _execute(call, ExecuteParams(**shared), path, encoding)
