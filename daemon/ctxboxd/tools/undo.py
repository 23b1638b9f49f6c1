"""ctx_undo."""

from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.history.recorder import OpenFiles
from ctxboxd.history.undo_request import UndoRequest, carry_out, check_request, last_run_with_changes
from ctxboxd.jobs.session import Session
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.replies import run_reply
from ctxboxd.tools.execute import reply_for
from ctxboxd.tools.operation import Call, Params, Reply, operation


class UndoParams(Params, kw_only=True):
    id: Annotated[str | int, Meta(description="Default: the last that changed files")] | None = None
    paths: Annotated[list[str], Meta(max_length=10_000)] = []
    force: bool = False


async def _end_sessions(call: Call, request: UndoRequest) -> list[str]:
    """A session would go on from what it remembers of the files, and could write through those that it holds open."""
    paths = {change.path for change in request.run.changes}

    def is_affected(session: Session) -> bool:
        open_files = session.last_report.of_handler(OpenFiles).paths
        return request.target.number in session.runs or not paths.isdisjoint(open_files)

    ended = await call.services.sessions.end(request.scope.data, is_affected, f"{request.target.id} was undone")
    return [*map(str, ended)]


def _undo(call: Call, scope: Scope, target: StoredRun | None, params: UndoParams) -> StoredRun:
    services = call.services
    with services.jobs.history.undo_lock:
        target = target or last_run_with_changes(services.runs, scope)
        request = check_request(services.scopes, scope, target, params.paths, params.force)
        return carry_out(request, services.runs, notes=trio.from_thread.run(_end_sessions, call, request))


@operation("ctx_undo", "Restore the files a run changed. Later edits are left, unless force.", {"openWorldHint": False})
async def undo(call: Call, params: UndoParams) -> Reply:
    scope = await call.scope()
    asked = await call.find_run(scope, str(params.id)) if params.id is not None else None
    stored = await trio.to_thread.run_sync(_undo, call, scope, asked, params)
    made = await call.digest(scope, stored.size, run_reply, stored, call.caller.reader, "", scope.settings.budget(), 5)
    return reply_for(stored, *made)
