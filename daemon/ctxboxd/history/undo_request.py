"""One request to undo: which run it means, whether it may go ahead, and the run that records it. Use a thread."""

import os
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.digest.read_calls import read_call
from ctxboxd.history.change_log import Change, ChangeLog
from ctxboxd.history.git_state import was_only_refreshed
from ctxboxd.history.report import ChangeSummary, ignored_among, ignored_paths, names_of, summarize
from ctxboxd.history.store import FOLDER, RunChanges, load_changes, without_hidden
from ctxboxd.history.undo import Undo
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record, StoredRun
from ctxboxd.runs.store import RunStore
from ctxboxd.support.caches import is_cache
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, parents

_MAX_RUNS_SEARCHED = 500
_MAX_NAMES, _NAMES_BYTES = 50, 1500


class UndoRequest(NamedTuple):
    """An undo that has been checked."""

    target: Record
    # The target's changes that the rules let the caller see, and the scope of the checkout in which it ran.
    run: RunChanges
    scope: Scope
    # With none, everything is restored.
    paths: list[str]
    force: bool


def last_run_with_changes(runs: RunStore, scope: Scope) -> StoredRun:
    """Returns the run that an undo without an id takes back."""
    for stored in islice(runs.newest_first(scope.data), _MAX_RUNS_SEARCHED):
        run = load_changes(stored.folder) if stored.record.state != "running" else None
        if run and run.root == scope.workspace.root and any(_is_worth_undoing(run, each) for each in run.changes):
            return stored
    raise Refusal("No kept run has changed a file in this workspace, so there is nothing to undo.")


def _is_worth_undoing(run: RunChanges, change: Change) -> bool:
    """Nobody means to undo a run that only filled caches or git's object store, or refreshed git's index."""
    is_filler = is_cache(change.path.removeprefix(run.root)) or "/.git/objects/" in f"{change.path}/"
    return not is_filler and not was_only_refreshed(run, change)


def check_request(
    scopes: ScopeResolver, scope: Scope, target: StoredRun, paths: Sequence[str], force: bool
) -> UndoRequest:
    """Returns the request, or raises Refusal."""
    name = target.record.id
    listing = read_call(scope.caller.reader, name, stream="changes")
    if target.record.state == "running":
        raise Refusal(f"{name} is still running. Stop it first: `ctxbox jobs --stop {name}`.")
    if (run := load_changes(target.folder)) is None or not run.changes:
        raise Refusal(f"{name} has no recorded changes, so there is nothing to undo.")
    if run.root != scope.workspace.root:
        scope = scopes.resolve(scope.caller, run.root)
    if run.root != scope.workspace.root:
        raise Refusal(f"{name} ran in {run.root}, which is no longer a checkout of this project.")
    if not run.is_exact and not (paths or force):
        raise Refusal(
            f"The changes of {name} were found by comparison, so some may be the user's own edits. Look at them with "
            f"{listing}, then name the `paths`, or give `force` for all."
        )
    run = without_hidden(run, scope.config.policy, scopes.read_gate(scope).closed)
    absolute = [_as_recorded(scope.absolute_path(path, "."), run.root) for path in paths]
    if absolute:
        changed = {folder for change in run.changes for folder in (change.path, *parents(change.path))}
        if unknown := [path for path in absolute if path not in changed]:
            raise Refusal(f"{name} didn't change {names_of(run, unknown)}, so nothing was undone. See {listing}.")
    return UndoRequest(target.record, run, scope, absolute, force)


def _as_recorded(path: str, root: str) -> str:
    """The caller may know the workspace by a symlink to it. Symlinks inside it are paths in their own right."""
    if not is_within(path, root):
        for folder in (path, *parents(path)):
            if os.path.realpath(folder) == root:
                return root + path.removeprefix(folder)
    return path


def carry_out(request: UndoRequest, runs: RunStore, notes: list[str]) -> StoredRun:
    """Makes the undo. It is stored as a run, with changes of its own, so that it can be undone in turn."""
    scope, name = request.scope, request.target.id
    record = Record(number=0, language="undo", title=name, started=time.time(), notes=notes)
    capture = runs.begin(scope.data, record, scope.settings.limits)
    folder, summary = capture.run.folder, ChangeSummary()
    record.state = "interrupted"
    try:
        find_ignored = partial(ignored_among, ignored_paths(scope))
        log = ChangeLog(f"{folder}/{FOLDER}", request.run.root, scope.settings.limits.undo_bytes, find_ignored)
        undo = Undo(request.run, scope, log, request.force)
        try:
            undo.take_back(request.paths)
        finally:
            log.finish()
        if own := load_changes(folder):
            summary = summarize(own, scope)
        record.changed = summary.text
        capture.stdout.write_now(_report(request, undo, has_restored=bool(own and own.changes)).encode())
        record.state, record.exit_code = "exited", int(bool(undo.left))
    finally:
        record.seconds = time.time() - record.started
        stored = runs.end(capture, "")
        journal.append(scope.data, "ran", f"undo: {name}", record.log_detail, record.id)
    return stored._replace(changes=summary.files)


def _report(request: UndoRequest, undo: Undo, has_restored: bool) -> str:
    run, target = request.run, request.target
    if has_restored:
        lines = [f"undid {target.id}, in part" if undo.left else f"undid {target.id}"]
        if target.language == "undo":
            lines.append(f"redid {target.title}: its changes are in place again")
    else:
        lines = [f"nothing of {target.id} was undone"]
        if not undo.left:
            lines.append("its files are already as they were before it")
    for reason, paths in undo.left.items():
        lines.append(f"left {len(paths):,}, {reason}: {names_of(run, sorted(paths), _MAX_NAMES, _NAMES_BYTES)}")
    if undo.lost:
        lines.append(f"{len(undo.lost):,} gone for good, being too large to keep: {names_of(run, undo.lost)}")
    if kept := undo.new_repositories:
        lines.append(f"kept the new repository, since undo removes no git object: {names_of(run, kept)}")
    return "\n".join(lines) + "\n"
