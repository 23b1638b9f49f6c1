"""What an operation is given, and what it returns."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import trio
from msgspec import Meta, Struct

from ctxbox.paths import Paths
from ctxboxd.config.store import ConfigStore
from ctxboxd.digest.text import size_of
from ctxboxd.errors import BadArguments, Refusal, first_cause
from ctxboxd.installation import Installation
from ctxboxd.jobs.backends import Backends
from ctxboxd.jobs.background import Background
from ctxboxd.jobs.jobs import Jobs
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.retention import WaryClock
from ctxboxd.jobs.scope import Scope, Scopes
from ctxboxd.jobs.setup import Setups
from ctxboxd.jobs.standby import Standbys
from ctxboxd.knowledge.library import Library
from ctxboxd.project.caller import Caller
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.usage import Usage
from ctxboxd.workers.checker import Checker
from ctxboxd.workers.pool import WorkerDied, WorkerPool

Timeout = Annotated[int, Meta(ge=1, description="Time limit in milliseconds")]
Budget = Annotated[int, Meta(ge=1, description="Reply size in bytes")]


@dataclass(frozen=True)
class Services:
    paths: Paths
    config: ConfigStore
    scopes: Scopes
    backends: Backends
    setups: Setups
    queue: JobQueue
    jobs: Jobs
    background: Background
    checker: Checker
    installation: Installation
    clock: WaryClock
    # Where jobs get their cgroups; "" where none is delegated.
    cgroups: str
    runs: RunStore
    standbys: Standbys
    library: Library
    usage: Usage
    # Digests and patterns have a pool each, so that slow patterns can't hold up replies.
    digest_workers: WorkerPool
    pattern_workers: WorkerPool


@dataclass
class Progress:
    """An operation says here what it is doing; the connection reports that at its own pace."""

    message: str = "running"
    # The bytes of output or content that the call has dealt with.
    produced: int = 0

    def say(self, message: str) -> None:
        self.message = message


@dataclass(frozen=True)
class Call:
    services: Services
    caller: Caller
    progress: Progress = field(default_factory=Progress)

    async def scope(self, cwd: str | None = None) -> Scope:
        return await trio.to_thread.run_sync(self.services.scopes.resolve, self.caller, cwd)


class Params(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Reply(Struct, kw_only=True, rename="camel"):
    # What an agent or a person is shown. The other fields of a result are for programs.
    text: str
    failed: bool = False


_UPGRADED = (
    "ctxbox was upgraded while jobs were running, and this call needs the new daemon. That starts when they "
    "end: try again then, or stop them (see `ctxbox jobs`)."
)
_ALIASES = {"lang": "language", "search": "queries", "query": "queries"}
_LISTS = ("queries", "include", "exclude")


def _canonical(arguments: dict[str, Any]) -> dict[str, Any]:
    named = {_ALIASES.get(name, name): value for name, value in arguments.items() if value is not None}
    for name in _LISTS:
        if isinstance(named.get(name), str):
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
    name: str
    description: str
    params: type[Params]
    handler: Callable[[Call, Any], Awaitable[Reply]]
    # MCP annotations. None for an operation that only JSON-RPC offers.
    hints: dict[str, bool] | None = None
    # Listed only while this language is enabled.
    language: str | None = None

    async def invoke(self, call: Call, params: Params) -> Reply:
        try:
            reply = await self.handler(call, params)
        except Exception as error:
            # Workers and late imports load what is on disk, which after an upgrade may not fit this daemon.
            cause = first_cause(error)
            is_explained = isinstance(cause, Refusal | OSError) and not isinstance(cause, WorkerDied)
            if is_explained or not await trio.to_thread.run_sync(call.services.installation.is_replaced):
                raise
            raise Refusal(_UPGRADED) from None
        if self.hints is not None:
            call.services.usage.count(self.name, call.progress.produced, size_of(reply.text))
        return reply

    def parse(self, arguments: dict[str, Any]) -> Params:
        try:
            return msgspec.convert(_canonical(arguments), self.params, strict=False)
        except (msgspec.ValidationError, OverflowError) as error:
            fields = msgspec.structs.fields(self.params)
            takes = ", ".join(item.name + ("" if item.required else "?") for item in fields) or "no arguments"
            problem = str(error).replace("$.", "")[:300]
            raise BadArguments(f"Bad arguments for {self.name}: {problem}. It takes {takes}.") from None
