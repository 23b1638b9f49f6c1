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
from ctxboxd.errors import BadArguments
from ctxboxd.jobs.backends import Backends
from ctxboxd.jobs.jobs import Jobs
from ctxboxd.jobs.queue import JobQueue
from ctxboxd.jobs.scope import Scope, Scopes
from ctxboxd.jobs.setup import Setups
from ctxboxd.jobs.standby import Standbys
from ctxboxd.knowledge.library import Library
from ctxboxd.project.caller import Caller
from ctxboxd.runs.store import RunStore
from ctxboxd.runs.usage import Usage
from ctxboxd.workers.pool import WorkerPool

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


_ALIASES = {"lang": "language", "search": "queries", "query": "queries"}
_LISTS = ("queries", "include", "exclude")


def _canonical(arguments: dict[str, Any]) -> dict[str, Any]:
    named = {_ALIASES.get(name, name): value for name, value in arguments.items() if value is not None}
    for name in _LISTS:
        if isinstance(named.get(name), str):
            named[name] = [named[name]]
    if isinstance(commands := named.get("commands"), list | str):
        listed = [commands] if isinstance(commands, str) else commands
        named["commands"] = [
            _canonical(item)
            if isinstance(item, dict)
            else {"command": item}
            if isinstance(item, str)
            else item
            for item in listed
        ]
    return named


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
        reply = await self.handler(call, params)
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
