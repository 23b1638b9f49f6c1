"""ctx_undo, redo and diff: walk a checkout's steps, and show what they changed."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.digest.budget import first_that_fit, size_of_lines
from ctxboxd.digest.read_calls import read_call
from ctxboxd.history.content import StoredContent
from ctxboxd.history.decisions import Target
from ctxboxd.history.diff import DiffRequest, make_diff
from ctxboxd.history.recorder import RecorderReport
from ctxboxd.history.report import listed
from ctxboxd.history.undo_request import UndoRequest, UndoResult
from ctxboxd.history.walk import Selection, Walk
from ctxboxd.jobs.session import Session
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.masking import secret_values
from ctxboxd.support.text import counted, shorten
from ctxboxd.tools.execute import RunReply
from ctxboxd.tools.operation import Call, Params, Reply, operation

Paths = Annotated[list[str], Meta(max_length=10_000)]
_LAST_LINES_BYTES = 150


class StepsParams(Params, kw_only=True):
    id: str | int | None = None
    through: str | int | None = None
    turn: bool = False
    paths: Paths = []


class UndoParams(StepsParams, kw_only=True):
    force: bool = False
    dry_run: bool = False


class RedoParams(Params, kw_only=True):
    paths: Paths = []
    force: bool = False
    dry_run: bool = False


class UndoReply(RunReply, kw_only=True):
    # The ids of the steps that it takes back, newest first.
    steps: list[str]
    # False if their changes are known only by their time, so that some may be the user's.
    exact: bool


async def history_scope(call: Call) -> Scope:
    return await trio.to_thread.run_sync(call.services.history.scope_with_history, await call.scope())


async def _selection(call: Call, scope: Scope, params: StepsParams) -> Selection:
    if [params.id is not None, params.through is not None, params.turn].count(True) > 1:
        raise BadArguments("Give only one of an id, `through` and `turn`.")
    run = await call.find_run(scope, str(params.id)) if params.id is not None else None
    through = await call.find_run(scope, str(params.through)) if params.through is not None else None
    return Selection(run, through, params.turn, params.paths)


def _walk(call: Call, scope: Scope) -> Walk:
    return Walk(call.services.history, call.services.scopes, call.services.runs, scope)


async def _end_sessions(call: Call, scope: Scope, targets: Sequence[Target]) -> list[str]:
    """A session would go on from what it remembers of the files, and could write through those that it holds open."""
    paths = {change.path for target in targets for change in target.stored.changes}
    numbers = {target.step.number for target in targets}

    def is_affected(session: Session) -> bool:
        open_files = session.last_report.of_handler(RecorderReport).open_files
        return not numbers.isdisjoint(session.runs) or not paths.isdisjoint(open_files)

    return [*map(str, await call.services.sessions.end(scope.data, is_affected, f"{targets[-1].step.id} was undone"))]


async def _undo(call: Call, scope: Scope, selection: Selection, force: bool, is_dry_run: bool) -> UndoReply:
    services = call.services

    def carry_out() -> UndoResult:
        services.history.reserve.release_if_full("undo")
        request = UndoRequest(_walk(call, scope), services.history, services.runs, force, is_dry_run)
        return request.carry_out(selection, lambda targets: trio.from_thread.run(_end_sessions, call, scope, targets))

    # The turn is taken before the thread, so that undos which wait don't use up the threads that all calls share.
    async with services.history.turn_to_undo(scope):
        result = await trio.to_thread.run_sync(carry_out, limiter=services.jobs.threads)
    record = result.run.record if result.run else None
    # The user is about to say yes to this list, so it is whole.
    is_for_asking = is_dry_run and call.caller.reader == "command"
    return UndoReply(
        text=_text(call, result, 1 << 30 if is_for_asking else scope.settings.budget()),
        failed=result.report.has_failed,
        id=record.id if record else "",
        state="exited",
        exit_code=int(result.report.has_failed),
        timed_out=False,
        seconds=round(record.seconds, 3) if record else 0,
        notes=record.notes if record else [],
        changes=result.summary.files,
        steps=[step.id for step in result.steps],
        exact=result.report.is_exact,
    )


def _text(call: Call, result: UndoResult, budget: int) -> str:
    report, reader = result.report, call.caller.reader
    record = result.run.record if result.run else None
    lines = [*report.lines, *(record.notes if record else ())]
    lines = shorten("\n".join(lines), max(budget - _LAST_LINES_BYTES, budget // 2)).split("\n")
    files = first_that_fit(report.files, budget - size_of_lines(lines) - _LAST_LINES_BYTES)
    if more := len(report.files) - len(files):
        rest = f": {read_call(reader, record.id, lines=f'{len(report.lines) + len(files) + 1}-')}" if record else ""
        files.append(f"… and {counted(more, 'more line')}{rest}")
    if record and report.files:
        command = f"ctxbox undo {record.id}" if result.steps[0].undoes else "ctxbox redo"
        call_again = command if reader == "command" else f'ctx_undo(id="{record.id}")'
        files.append(f"to take this back: {call_again}")
    return shorten("\n".join([*lines, *files]), budget)


@operation(
    "ctx_undo",
    "Undo any tool's changes: the last step, or id, or through (that step and all later), or turn (since the prompt).",
    {"openWorldHint": False},
)
async def undo(call: Call, params: UndoParams) -> Reply:
    scope = await history_scope(call)
    return await _undo(call, scope, await _selection(call, scope, params), params.force, params.dry_run)


@operation("redo", "Take back the last undo.")
async def redo(call: Call, params: RedoParams) -> Reply:
    selection = Selection(paths=params.paths, is_redo=True)
    return await _undo(call, await history_scope(call), selection, params.force, params.dry_run)


def diff_request(call: Call, scope: Scope, selection: Selection) -> DiffRequest | None:
    """Returns None for a run that changed nothing. Call this from a thread."""
    walk, run = _walk(call, scope), selection.run
    if run and run.record.state == "running":
        steps = [walk.running_step(run)]
    elif run and run.record.number not in walk.timeline.by_number:
        return None
    else:
        chosen = walk.named(selection) or list(islice(walk.candidates(), 1))
        if not (targets := [walk.target(step, selection.paths, is_whole=True) for step in chosen]):
            raise Refusal("No step that reported changes is still in place in this checkout. See `ctxbox log`.")
        walk.check_paths(selection.paths, targets)
        steps = [(target.step, target.chosen_changes) for target in reversed(targets)]
        for step, changes in steps:
            walk.copy_added_files(step, changes)
    if not any(changes for _, changes in steps):
        return None
    scope = walk.scope
    secrets = secret_values(scope.caller.env) if scope.config.grants else ()
    gate, name = call.services.scopes.read_gate(scope), listed([step.id for step, _ in steps], max_names=10)
    return DiffRequest(name, steps, scope, StoredContent(walk.content.folder), gate, secrets)


@operation("diff", "Show what steps changed.")
async def diff(call: Call, params: StepsParams) -> Reply:
    scope = await history_scope(call)
    selection = await _selection(call, scope, params)
    if (request := await trio.to_thread.run_sync(diff_request, call, scope, selection)) is None:
        return Reply(text=f"{selection.run.record.id if selection.run else 'That'} has no recorded changes.")
    made = await call.services.replies.read(scope.data, True, make_diff, request)
    return Reply(text=f"{made.headline}\n{made.text}")
