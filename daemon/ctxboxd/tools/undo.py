"""ctx_undo."""

import os
import time
from functools import partial
from itertools import islice
from typing import Annotated

import trio
from msgspec import Meta

from ctxboxd.config.scope import Scope
from ctxboxd.digest.read_calls import read_call
from ctxboxd.history.change_log import ChangeLog
from ctxboxd.history.recorder import OpenFiles
from ctxboxd.history.report import (
    as_results,
    ignored_among,
    ignored_paths,
    names_of,
    shown_changes,
    summary_of,
)
from ctxboxd.history.repositories import was_only_refreshed
from ctxboxd.history.store import FOLDER, RunChanges, load_changes, without_hidden
from ctxboxd.history.undo import Undo
from ctxboxd.jobs.sessions.session import Session
from ctxboxd.protected.locations import workspace_paths
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record, StoredRun
from ctxboxd.runs.replies import run_reply
from ctxboxd.runs.store import RunStore
from ctxboxd.support.caches import is_cache
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, parents
from ctxboxd.tools.execute import reply_for
from ctxboxd.tools.operation import Call, Params, Reply, operation
from ctxboxd.tools.stopping import end_sessions

_MOST_LOOKED_BACK = 500
_MOST_NAMED, _NAMES_BYTES = 50, 1500


class UndoParams(Params, kw_only=True):
    id: Annotated[str | int, Meta(description="Default: the last that changed files")] | None = None
    paths: Annotated[list[str], Meta(max_length=10_000)] = []
    force: bool = False


def _last_that_changed(runs: RunStore, scope: Scope) -> StoredRun:
    for kept in islice(runs.newest_first(scope.data), _MOST_LOOKED_BACK):
        run = load_changes(kept.folder) if kept.record.state != "running" else None
        if run and run.root == scope.workspace.root:
            changes = (
                change
                for change in run.changes
                if not is_cache(change.path.removeprefix(run.root))
                and "/.git/objects/" not in f"{change.path}/"
            )
            if any(not was_only_refreshed(run, change) for change in changes):
                return kept
    raise Refusal("No kept run has changed a file in this workspace, so there is nothing to undo.")


def _as_recorded(path: str, root: str) -> str:
    """The caller may know the workspace by a link to it. Links inside it are paths in their own right."""
    for folder in () if is_within(path, root) else (path, *parents(path)):
        if os.path.realpath(folder) == root:
            return root + path.removeprefix(folder)
    return path


def _checked(
    call: Call, scope: Scope, kept: StoredRun, params: UndoParams
) -> tuple[RunChanges, Scope, list[str]]:
    """The run's changes that the rules let the caller see, the scope of its checkout, and the paths to restore."""
    name, scopes = kept.record.id, call.services.scopes
    if kept.record.state == "running":
        raise Refusal(f"{name} is still running. Stop it first: `ctxbox jobs --stop {name}`.")
    if (run := load_changes(kept.folder)) is None or not run.changes:
        raise Refusal(f"{name} has no recorded changes, so there is nothing to undo.")
    scope = scope if run.root == scope.workspace.root else scopes.resolve(call.caller, run.root)
    if run.root != scope.workspace.root:
        raise Refusal(f"{name} ran in {run.root}, which is no longer a checkout of this project.")
    if not run.is_exact and not (params.paths or params.force):
        raise Refusal(
            f"The changes of {name} were found by comparison, so some may be the user's own edits. Look at them with "
            f"{read_call(call.caller.reader, name, stream='changes')}, then name the `paths`, or give `force` for all."
        )
    run = without_hidden(run, scope.config.policy, scopes.read_gate(scope).closed)
    paths = [_as_recorded(scope.absolute_path(path, "."), run.root) for path in params.paths]
    changed = (
        {folder for change in run.changes for folder in (change.path, *parents(change.path))}
        if paths
        else set()
    )
    if unknown := [path for path in paths if path not in changed]:
        listing = read_call(call.caller.reader, name, stream="changes")
        raise Refusal(f"{name} didn't change {names_of(run, unknown)}, so nothing was undone. See {listing}.")
    return run, scope, paths


def _report(undo: Undo, run: RunChanges, undone: Record, has_restored: bool) -> str:
    name = undone.id
    lines = [
        f"undid {name}{', in part' if undo.left else ''}" if has_restored else f"nothing of {name} was undone"
    ]
    if has_restored and undone.language == "undo":
        lines.append(f"that was the undo of {undone.title}, whose changes are now back")
    lines += ["its files are as they were before it"] if not has_restored and not undo.left else []
    for reason, paths in undo.left.items():
        lines.append(
            f"left {len(paths):,}, {reason}: {names_of(run, sorted(paths), _MOST_NAMED, _NAMES_BYTES)}"
        )
    if undo.lost:
        lines.append(f"{len(undo.lost):,} gone for good, being too large to keep: {names_of(run, undo.lost)}")
    if undo.new_repositories:
        lines.append(
            f"kept the new repository, since undo removes no git object: {names_of(run, undo.new_repositories)}"
        )
    return "\n".join(lines) + "\n"


async def _end_sessions(call: Call, scope: Scope, kept: StoredRun, run: RunChanges) -> list[str]:
    """A session would go on from what it remembers of the files, and could write through those that it holds open."""
    paths = {change.path for change in run.changes}

    def is_affected(session: Session) -> bool:
        return kept.record.number in session.runs or not paths.isdisjoint(
            session.last_report.of_handler(OpenFiles).paths
        )

    return await end_sessions(call, scope, is_affected, f"{kept.record.id} was undone")


def _undo(call: Call, scope: Scope, kept: StoredRun | None, params: UndoParams) -> StoredRun:
    runs = call.services.runs
    with call.services.jobs.history.undo_lock:
        kept = kept or _last_that_changed(runs, scope)
        run, scope, paths = _checked(call, scope, kept, params)
        ended = trio.from_thread.run(_end_sessions, call, scope, kept, run)
        limits, name = scope.settings.limits, kept.record.id
        record = Record(number=0, language="undo", title=name, started=time.time(), notes=ended)
        capture, files = runs.begin(scope.data, record, limits), []
        rebuildable = partial(ignored_among, ignored_paths(scope))
        ledger = ChangeLog(f"{capture.kept.folder}/{FOLDER}", run.root, limits.undo_bytes, rebuildable)
        undo = Undo(run, scope, workspace_paths(scope.workspace, scope.caller.home), ledger, params.force)
        record.state = "interrupted"
        try:
            try:
                undo.take_back(paths)
            finally:
                ledger.finish()
            if own := load_changes(capture.kept.folder):
                shown = shown_changes(own, scope)
                record.changed, files = summary_of(own, shown), as_results(own, shown)
            capture.stdout.write_now(_report(undo, run, kept.record, bool(own and own.changes)).encode())
            record.state, record.exit_code = "exited", int(bool(undo.left))
        finally:
            record.seconds = time.time() - record.started
            stored = runs.end(capture, "")
            journal.note(scope.data, "ran", f"undo: {name}", record.log_detail, record.id)
    return stored._replace(changes=files)


@operation(
    "ctx_undo",
    "Restore the files a run changed. Later edits are left, unless force.",
    {"openWorldHint": False},
)
async def undo(call: Call, params: UndoParams) -> Reply:
    scope = await call.scope()
    asked = await call.find_run(scope, str(params.id)) if params.id is not None else None
    kept = await trio.to_thread.run_sync(_undo, call, scope, asked, params)
    made = await call.digest(
        scope, kept.size, run_reply, kept, call.caller.reader, "", scope.settings.budget(), 5
    )
    return reply_for(kept, *made)
