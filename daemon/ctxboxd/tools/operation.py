"""What an operation is given, and what it returns."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar, TypeVarTuple

import msgspec
import trio
from msgspec import Meta, Struct

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Printed
from ctxboxd.history.histories import Histories
from ctxboxd.housekeeping import Housekeeper
from ctxboxd.index.library import Library
from ctxboxd.jobs.asking import Asker
from ctxboxd.jobs.background_jobs import BackgroundJobs
from ctxboxd.jobs.job import Job
from ctxboxd.jobs.prepare import Request
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sandbox import Runner
from ctxboxd.jobs.session import ON_REQUEST, Sessions
from ctxboxd.jobs.shell.conversations import Shells
from ctxboxd.network.addresses import LOOPBACK_NAMES
from ctxboxd.policy.decide import NeedsApproval
from ctxboxd.project import Caller, call_folder
from ctxboxd.runs.record import Note, StoredRun
from ctxboxd.runs.replies import ReplyWorkers
from ctxboxd.runs.store import RunStore, run_number
from ctxboxd.runs.usage import Tally, Usage
from ctxboxd.runs.waiting import Wait, Waiter, WaitResult
from ctxboxd.support.errors import BadArguments, Refusal, first_cause
from ctxboxd.support.installation import UPGRADED, was_upgraded
from ctxboxd.support.text import printable, shorten, size_of
from ctxboxd.support.workers import WorkerDied
from ctxboxd.tools.callers import Callers

if TYPE_CHECKING:
    from ctxboxd.index.knowledge_base import KnowledgeBase
    from ctxboxd.index.sources import Permission

Timeout = Annotated[int, Meta(ge=1)]
Budget = Annotated[int, Meta(ge=1)]
Encoding = Annotated[str, Meta(max_length=40)]
Pattern = Annotated[str, Meta(min_length=1, max_length=2000)]


class Services(NamedTuple):
    """The daemon's long-lived parts, one for each subject."""

    scopes: ScopeResolver
    callers: Callers
    jobs: JobResources
    background: BackgroundJobs
    sessions: Sessions
    shells: Shells
    runs: RunStore
    history: Histories
    replies: ReplyWorkers
    library: Library
    housekeeper: Housekeeper
    usage: Usage


@dataclass
class Progress:
    """An operation says here what it is doing; the connection reports that at its own pace."""

    message: str = "running"
    # The bytes of output or content that the call has dealt with.
    produced: int = 0
    # The lines of that output, if they were counted.
    lines: int = 0

    def say(self, message: str) -> None:
        self.message = message


# Each operation's arguments are a subclass of this, from which its schema is made. The tool's description explains
# them, since one for each argument would make every request longer.
class Params(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Image(Struct, rename="camel"):
    mime_type: str
    data: bytes


class Reply(Struct, kw_only=True, rename="camel"):
    # What an agent or a person is shown. The other fields of a result are for programs.
    text: str
    failed: bool = False

    def pictures(self) -> list[Image]:
        return []


class Index(NamedTuple):
    """A project's knowledge base, and what the caller may read into it or from it."""

    base: "KnowledgeBase"
    allowed: "Permission"


R = TypeVar("R", bound=Reply)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class Call:
    """One request, as an operation sees it."""

    services: Services
    caller: Caller
    progress: Progress = field(default_factory=Progress)
    # Only an editor's call has one.
    asker: Asker | None = None
    # For an MCP call, this returns the caller with what is known of the agent behind it.
    identify: Callable[[], Caller] | None = None
    # For an MCP call, the editor that made it and its id for the call, as far as they are known.
    editor: Editor | None = None
    id: str = ""

    def count(self, tool: str, reply: Reply) -> None:
        """Counts a reply against what the editor would have shown, had its own shell printed the output."""
        shells = (each for each in EDITORS.values() if each.shell_variable in self.caller.env)
        printed = Printed(self.progress.produced, self.progress.lines, reply.failed, call_id=self.id)
        shown = (self.editor or next(shells, Editor())).shown_bytes(printed)
        conversation = self.asker.conversation_id if self.asker else ""
        self.services.usage.count(tool, Tally(1, printed.size, shown, size_of(reply.text)), conversation)

    def _resolve(self, cwd: str | None) -> Scope:
        caller = self.identify() if self.identify else self.caller
        return self.services.scopes.resolve(caller, call_folder(caller, cwd))

    async def scope(self, cwd: str | None = None, is_for_session: bool = False) -> Scope:
        """Returns the call's scope, with what the user has allowed in its conversation."""
        scope = await trio.to_thread.run_sync(self._resolve, cwd)
        if self.asker is None:
            return scope
        conversation = self.asker.join(scope.caller.conversation)
        # New settings would end a session, and its proxy can learn of another machine without them.
        allowed = [
            each
            for each in conversation.allowed
            if not is_for_session or each.kind != "host" or each.value.startswith(LOOPBACK_NAMES)
        ]
        return scope.allowing(allowed, conversation.approved)

    def new_job(self, request: Request, runner: Runner | None = None) -> Job:
        return Job(request, self.services.jobs, runner, self.asker)

    async def with_approvals(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries again each time that the user says yes to an `ask` rule. Such a rule refuses before any work."""
        while True:
            try:
                return await attempt()
            except Exception as error:
                need = first_cause(error)
                if not (isinstance(need, NeedsApproval) and self.asker and self.asker.can_ask):
                    raise
                if not await self.asker.approves(need.approval, await self.scope()):
                    raise

    async def find_run(self, scope: Scope, run_id: str) -> StoredRun:
        if (number := run_number(run_id)) is None:
            raise BadArguments(f"{run_id[:60]!r} is not a run's id, which looks like run:17.")
        return await trio.to_thread.run_sync(self.services.runs.find, scope.data, number)

    async def digest(self, scope: Scope, size: int, make: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Makes the reply to `size` bytes of output, in a worker if that is much."""
        self.progress.produced = size
        self.progress.say("reading the output")
        return await self.services.replies.digest(scope.data, size, make, *arguments)

    async def wait_for(self, scope: Scope, run: StoredRun, wait: Wait) -> WaitResult:
        runs, workers = self.services.runs, self.services.replies
        waiter = Waiter(runs, workers, scope.data, scope.settings, self.caller.reader, self.progress.say)
        result = await waiter.wait(run, wait)
        self.progress.produced = result.new_bytes
        return result

    async def stop(self, scope: Scope, run: StoredRun) -> list[Note]:
        """Ends the run's job, or the session that it ran in. Returns a line for a session."""
        ended = await self.services.sessions.end(scope.data, lambda each: run.record.number in each.runs, ON_REQUEST)
        if not ended and not await self.services.shells.stop(run):
            await self.services.background.stop(run)
        return ended

    async def end_by_name(self, scope: Scope, name: str) -> list[Note]:
        """Ends the sessions or shells that a name stands for, and returns a line for each."""
        return await self.services.sessions.end_by_name(scope, name) or await self.services.shells.end_by_name(
            scope, name
        )

    async def with_index(self, scope: Scope, work: Callable[[Index], Awaitable[R]], is_exact: bool = True) -> R:
        """Does `work` on the project's index, and puts the index's warnings above its reply."""
        reply, warnings = await self.services.library.use(scope, lambda *parts: work(Index(*parts)), is_exact)
        if warnings:
            text = printable("\n".join(warnings))
            reply.text = shorten(f"{text}\n{reply.text}", max(scope.settings.budget(), size_of(reply.text)))
        return reply


OperationFunction = Callable[[Call, Any], Awaitable[Reply]]
_ALIASES = {"lang": "language", "search": "queries", "query": "queries"}
_LIST_ARGUMENTS = ("queries", "include", "exclude", "ports")


def _canonical(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments without nulls or aliases, and with a list wherever one value was given for a list."""
    named = {_ALIASES.get(name, name): value for name, value in arguments.items() if value is not None}
    for name in _LIST_ARGUMENTS:
        if isinstance(named.get(name), str | int):
            named[name] = [named[name]]
    if isinstance(commands := named.get("commands"), list | str):
        listed = [commands] if isinstance(commands, str) else commands
        named["commands"] = [_canonical_command(item) for item in listed]
    return named


def _canonical_command(item: Any) -> Any:
    if isinstance(item, str):
        return {"command": item}
    return _canonical(item) if isinstance(item, dict) else item


@dataclass(frozen=True)
class Operation:
    """One JSON-RPC method, which may be an MCP tool too."""

    name: str
    description: str
    params: type[Params]
    handler: OperationFunction
    # MCP annotations. None for an operation that only JSON-RPC offers.
    hints: dict[str, bool] | None = None
    # If this is set, MCP lists the tool only while that language is enabled.
    language: str | None = None

    async def invoke(self, call: Call, params: Params) -> Reply:
        try:
            reply = await call.with_approvals(lambda: self.handler(call, params))
        except Exception as error:
            # Workers and late imports load what is on disk, which after an upgrade may not fit this daemon.
            cause = first_cause(error)
            is_explained = isinstance(cause, Refusal | OSError) and not isinstance(cause, WorkerDied)
            if is_explained or not await trio.to_thread.run_sync(was_upgraded):
                raise
            raise Refusal(UPGRADED) from None
        if self.hints is not None:
            call.count(self.name, reply)
        return reply

    def parse(self, arguments: dict[str, Any]) -> Params:
        try:
            return msgspec.convert(_canonical(arguments), self.params, strict=False)
        except (msgspec.ValidationError, OverflowError) as error:
            fields = msgspec.structs.fields(self.params)
            names = [item.name if item.required else f"{item.name}?" for item in fields]
            takes = ", ".join(names) or "no arguments"
            problem = str(error).replace("$.", "")[:300]
            raise BadArguments(f"Bad arguments for {self.name}: {problem}. It takes {takes}.") from None


def operation(
    name: str, description: str, hints: dict[str, bool] | None = None
) -> Callable[[OperationFunction], Operation]:
    """Makes an operation of a function. Its arguments are those of the function's `params`."""
    return lambda handler: Operation(name, description, handler.__annotations__["params"], handler, hints)
