"""ctx_execute and ctx_execute_file: run one script."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from ctxboxd.config.schema import Port
from ctxboxd.jobs.background_jobs import how_to_follow, how_to_reach, wrong_port_notes
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.jobs.session import SessionCall, SessionKey
from ctxboxd.languages.all_languages import LANGUAGES, language_named
from ctxboxd.languages.language import Language
from ctxboxd.runs.record import ChangedFile, Note, StoredRun
from ctxboxd.runs.replies import ReplyText, ReplyWorkers, run_reply
from ctxboxd.runs.waiting import Wait
from ctxboxd.support.decoding import canonical_encoding
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import shorten
from ctxboxd.tools.operation import Budget, Call, Encoding, Image, Params, Pattern, Reply, Timeout, operation

_MIN_DIGEST_SECONDS = 1.5

SessionName = Annotated[str, Meta(min_length=1, max_length=100)]


class ExecuteParams(Params, kw_only=True):
    language: str
    code: str
    intent: str = ""
    timeout: Timeout | None = None
    cwd: str | None = None
    budget: Budget | None = None
    stdin: str | None = None
    session: SessionName | None = None
    background: bool = False
    until: Pattern | None = None
    ports: Annotated[list[Port], Meta(max_length=32)] = []


class ExecuteFileParams(Params, kw_only=True):
    language: str
    code: str
    intent: str = ""
    timeout: Timeout | None = None
    cwd: str | None = None
    budget: Budget | None = None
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
    # This is set only with `until`.
    matched: bool | None = None
    # The pictures that a session's call showed.
    images: list[Image] = []

    def pictures(self) -> list[Image]:
        return self.images


def reply_for(run: StoredRun, text: str, asides: Sequence[str] = ()) -> RunReply:
    """Returns the result of a call that ran a script. `asides` is as in `ReplyText`."""
    record = run.record
    return RunReply(
        text=text,
        failed=record.state != "running" and not record.succeeded,
        id=record.id,
        state=record.state,
        exit_code=record.exit_code,
        timed_out=record.state == "timed out",
        seconds=round(record.seconds, 3),
        notes=[*asides, *record.notes],
        changes=run.changes,
    )


def digest_seconds(run: StoredRun) -> float:
    """Returns the time allowed for a digest: what is left of the run's timeout, but never less than a moment."""
    return max(_MIN_DIGEST_SECONDS, run.record.timeout / 1000 - run.record.seconds)


def _check_arguments(params: ExecuteParams, language: Language) -> None:
    if (params.until or params.ports) and not params.background:
        raise BadArguments(f"`{'until' if params.until else 'ports'}` is for a background job. Add `background`.")
    if params.session and params.background:
        raise BadArguments("A session is paused between its calls, so it can't run in the `background`. Leave one out.")
    if params.session and not language.has_sessions:
        supported = ", ".join(each.name for each in LANGUAGES if each.has_sessions)
        raise BadArguments(
            f"There are no sessions for {language.name}. Use one of {supported}, or leave out `session`."
        )


async def _run_in_background(call: Call, job: Job, params: ExecuteParams, budget: int) -> RunReply:
    run = await call.services.background.start(job)
    notes = how_to_follow(run.record, call.caller.reader)
    if warning := job.runner.sandbox.setup.backend.warning:
        notes.append(Note("warning", warning))
    if job.runner.server:
        notes += how_to_reach(job.runner.server, call.services.scopes.paths.config_file)
    if not params.until:
        return reply_for(run, shorten("\n".join([*map(str, notes), *run.record.notes]), budget))

    async def notes_while_running(has_matched: bool) -> list[Note]:
        return [*await wrong_port_notes(job, call.services.jobs), *notes] if has_matched else notes

    wait = Wait(params.until, None, budget, params.intent, notes_while_running=notes_while_running)
    result = await call.wait_for(job.request.scope, run, wait)
    reply = reply_for(result.run, result.text)
    reply.matched = result.matched
    return reply


async def _run_to_end(call: Call, job: Job, intent: str, budget: int) -> RunReply:
    reader = call.caller.reader
    reply: ReplyText | None = None

    def reply_if_short(run: StoredRun) -> None:
        """Makes the reply in the thread that stored the run, which saves a trip to another."""
        nonlocal reply
        if run.size <= budget:
            call.progress.produced = run.size
            reply = ReplyWorkers.in_this_thread(run.size, run_reply, run, reader, intent, budget, digest_seconds(run))

    job.on_stored = reply_if_short
    run = await job.run()
    if reply is None:
        reply = await call.digest(
            job.request.scope, run.size, run_reply, run, reader, intent, budget, digest_seconds(run)
        )
    call.progress.lines = reply.lines
    result = reply_for(run, reply.text, reply.asides)
    result.images = [Image(*picture) for picture in job.runner.pictures]
    return result


async def _execute(call: Call, params: ExecuteParams, path: str | None = None, encoding: str | None = None) -> RunReply:
    language = language_named(params.language)
    _check_arguments(params, language)
    scope = await call.scope(params.cwd, is_for_session=bool(params.session))
    request = Request(
        scope,
        language,
        params.code,
        params.cwd,
        params.timeout,
        params.background,
        path=path,
        encoding=canonical_encoding(encoding),
        stdin=params.stdin,
        ports=tuple(dict.fromkeys(params.ports)),
        session=params.session,
    )
    job = call.new_job(request, SessionCall(call.services.jobs, call.services.sessions) if params.session else None)
    budget = scope.settings.budget(params.budget)
    if params.background:
        return await _run_in_background(call, job, params, budget)
    return await _run_to_end(call, job, params.intent, budget)


@operation(
    "ctx_execute",
    "Run code (shell, python, javascript, go etc.) in a sandbox: project writable, no network unless allowed. Long "
    "output returns as a digest. intent: what to look for. timeout: ms. budget: reply bytes. session: a name that "
    "keeps state. With background, until awaits a regex and ports are opened to other runs.",
    {"openWorldHint": False},
)
async def execute(call: Call, params: ExecuteParams) -> Reply:
    if not params.session:
        return await _execute(call, params)
    # Calls must run in the order in which they came. The session's own lock needs the call's scope, and finding
    # that takes a varying time, so they first queue on a lock that goes by the caller's directory.
    key = SessionKey(f"from {call.caller.cwd}", language_named(params.language).name, params.session)
    async with call.services.sessions.turn(key):
        return await _execute(call, params)


@operation(
    "ctx_execute_file", "As ctx_execute, with the variables FILE (a copy of path) and FILE_CONTENT.", execute.hints
)
async def execute_file(call: Call, params: ExecuteFileParams) -> Reply:
    common = asdict(params)
    del common["path"], common["encoding"]
    return await _execute(call, ExecuteParams(**common), params.path, params.encoding)
