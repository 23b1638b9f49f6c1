"""Ends a background job or a session on request."""

from collections.abc import Callable

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.sessions.session import ON_REQUEST, Session
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call


async def end_sessions(
    call: Call, scope: Scope, is_meant: Callable[[Session], object], reason: str
) -> list[str]:
    """Gives a line for each session that it ended."""
    ended = await call.services.sessions.end(scope.data, is_meant, reason)
    return [
        printable(f"ended the {each.key.language} session {each.key.name}; its state is gone")
        for each in ended
    ]


async def end_sessions_named(call: Call, scope: Scope, name: str) -> list[str]:
    """`name` is `session:NAME`, or the bare name if that can't be a run's."""

    def is_meant(session: Session) -> bool:
        is_bare = session.key.name == name and not name.removeprefix("run:").isdecimal()
        return session.key.root == scope.workspace.root and (is_bare or name == f"session:{session.key.name}")

    if not (ended := await end_sessions(call, scope, is_meant, ON_REQUEST)) and name.startswith("session:"):
        raise Refusal(f"There is no open {name[:200]} here. `ctxbox jobs` lists the sessions.")
    return ended


async def stop(call: Call, scope: Scope, kept: StoredRun) -> list[str]:
    """Ends the run's job, or the session that it ran in."""
    ended = await end_sessions(call, scope, lambda session: kept.record.number in session.runs, ON_REQUEST)
    if not ended:
        await call.services.background.stop(kept)
    return ended
