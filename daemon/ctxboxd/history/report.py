"""Chooses which of a run's changes a reply tells of, and words them. Call these from a thread."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import is_bulk
from ctxboxd.history.git_state import is_git_metadata
from ctxboxd.history.store import RunChanges
from ctxboxd.runs.record import ChangedFile
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import size_of, tail

Kind = Literal["added", "modified", "deleted"]
_KINDS: tuple[Kind, ...] = ("added", "modified", "deleted")
_MAX_NAMES, _NAMES_BYTES = 3, 100
_MAX_IN_RESULT = 10_000


class ChangeSummary(NamedTuple):
    # The short form, such as "2 modified (a.py, b.py)", and the files one by one.
    text: str = ""
    files: Sequence[ChangedFile] = ()
    # False if the changes could not be found. `text` then says why, and there is nothing to undo.
    is_known: bool = True


def summarize(run: RunChanges, scope: Scope) -> ChangeSummary:
    shown = shown_changes(run, scope)
    files = [
        ChangedFile(change.path.removeprefix(f"{run.root}/").encode(errors="replace").decode(), kind_of_change(change))
        for change in shown[:_MAX_IN_RESULT]
    ]
    return ChangeSummary(summary_line(run, shown), files)


def shown_changes(run: RunChanges, scope: Scope) -> list[Change]:
    """Returns the changes to files that git doesn't ignore, in order of name. Like git, it leaves folders out."""
    files = list(filter(concerns_a_file, run.changes))
    # A lost repository is the one thing inside .git that is worth a line.
    lost_heads = (change for change in files if change.path.endswith("/.git/HEAD") and not change.after)
    shown = [change._replace(path=os.path.dirname(change.path)) for change in lost_heads]
    if files := [change for change in files if not is_git_metadata(change.path, scope.workspace)]:
        deleted = (change for change in files if change.path.endswith("/.gitignore") and not change.after)
        ignored = ignored_paths(scope, {change.path: run.backup_of(change) for change in deleted})
        for change in files:
            # Reading git's index is slow in a large repository, so a rewritten cache is no reason to.
            may_be_tracked = change.before and not is_bulk(change.path, run.root)
            if not ignored.ignored_part(change.path) or (may_be_tracked and change.path in ignored.tracked):
                shown.append(change)
    return sorted(shown, key=lambda change: change.path)


def summary_line(run: RunChanges, shown: list[Change]) -> str:
    """Returns text such as "2 modified, 112 deleted (src/a.py, …)", or "" if there is nothing to show."""
    if not shown:
        return ""
    counts = Counter(map(kind_of_change, shown))
    totals = ", ".join(f"{counts[kind]:,} {kind}" for kind in _KINDS if counts[kind])
    # What was there before is what the user stands to lose, so it is named first.
    paths = [change.path for change in sorted(shown, key=lambda change: not _is_file(change.before))]
    parts = [f"{totals} ({names_of(run, paths)})"]
    if lost := [change.path for change in shown if not run.is_restorable(change)]:
        parts.append(f"{len(lost):,} can't be undone, as no copy was kept ({names_of(run, lost)})")
    if not run.is_exact:
        parts.append("found by comparison, so some may be the user's own edits")
    return " · ".join(parts)


def names_of(run: RunChanges, paths: Sequence[str], max_names: int = _MAX_NAMES, budget: int = _NAMES_BYTES) -> str:
    """Lists the first of the paths within a byte budget, and ends in "…" if there are more."""
    names: list[str] = []
    for name in map(run.name, paths[:max_names]):
        if names and size_of(", ".join([*names, name])) > budget:
            break
        names.append(name if size_of(name) <= budget else "…" + tail(name, budget))
    if len(names) < len(paths):
        names.append("…")
    return ", ".join(names)


def concerns_a_file(change: Change) -> bool:
    return _is_file(change.before) or _is_file(change.after)


def kind_of_change(change: Change) -> Kind:
    if not _is_file(change.before):
        return "added"
    return "modified" if _is_file(change.after) else "deleted"


def _is_file(state: FileState | None) -> bool:
    return state is not None and not stat.S_ISDIR(state.mode)


def ignored_paths(scope: Scope, removed: dict[str, str] | None = None) -> IgnoredPaths:
    return IgnoredPaths(scope.workspace.root, scope.workspace.git, scope.caller.home, scope.caller.env, removed)


def ignored_among(ignored: IgnoredPaths, paths: list[str]) -> list[str]:
    """Returns the ignored files and folders among or above the paths."""
    parts = (ignored.ignored_part(path) for path in paths if "/.git/" not in path)
    return list(set(filter(None, parts)))
