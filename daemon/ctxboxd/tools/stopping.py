"""Forwards to `Sessions.end`."""

from collections.abc import Callable

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.sessions.session import Session
from ctxboxd.tools.operation import Call


async def end_sessions(
    call: Call, scope: Scope, is_meant: Callable[[Session], object], reason: str
) -> list[str]:
    return [str(note) for note in await call.services.sessions.end(scope.data, is_meant, reason)]
