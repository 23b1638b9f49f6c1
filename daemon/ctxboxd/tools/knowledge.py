"""What the knowledge operations share: reaching a project's base, and surviving a damaged store."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import trio
from msgspec import Meta

from ctxboxd.digest.text import printable, shorten, size_of
from ctxboxd.errors import BadArguments, first_cause
from ctxboxd.jobs.scope import Scope
from ctxboxd.tools.base import Call, Reply

if TYPE_CHECKING:
    from ctxboxd.knowledge.base import KnowledgeBase, Permission

R = TypeVar("R", bound=Reply)

ChunkSize = Annotated[int, Meta(ge=16, le=8000, description="In tokens; default 500")]
SourceName = Annotated[str, Meta(min_length=1, max_length=2000, description="A name to find it by")]
Queries = Annotated[list[str], Meta(max_length=100)]


def check_source_name(name: str) -> str:
    if name.startswith("run:") or printable(name) != name or "\n" in name:
        raise BadArguments(
            f"The source name {name[:60]!r} begins with `run:` or holds a control character. Choose another."
        )
    return name


def _model_of(scope: Scope) -> str | None:
    """A folder becomes an absolute path; anything else is a name on Hugging Face."""
    model = scope.settings.search.model
    return scope.absolute_path(model, ".") if model and model.startswith(("/", "~", ".")) else model


async def with_base(
    call: Call, scope: Scope, work: Callable[["KnowledgeBase", "Permission"], Awaitable[R]]
) -> R:
    services = call.services
    await services.library.load()
    from ctxboxd.knowledge.base import Permission

    def permission(now: Scope | None = None) -> Permission:
        now = now or services.scopes.resolve(call.caller)
        return Permission(services.setups.read_gate(now), now.settings.limits.indexed_file_bytes)

    allowed = await trio.to_thread.run_sync(permission, scope)
    with services.library.opened(scope.data) as base:
        base.permission = permission
        base.meaning.use(_model_of(scope), scope.caller.env)
        generation = base.generation
        try:
            reply = await work(base, allowed)
        except Exception as error:
            if not await base.recover(first_cause(error), generation):
                raise
            reply = await work(base, allowed)
        if notes := printable("\n".join(base.take_notes())):
            reply.text = shorten(f"{notes}\n{reply.text}", max(scope.settings.budget(), size_of(reply.text)))
        return reply
