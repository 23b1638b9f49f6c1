"""Which of a run's changes are worth telling, and the words for them. Call these from a thread."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ctxboxd.config.scope import Scope
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import is_same
from ctxboxd.history.repositories import repository_of
from ctxboxd.history.store import RunChanges
from ctxboxd.runs.record import ChangedFile
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import size_of, tail

if TYPE_CHECKING:
    from ctxboxd.git.ignore import IgnoredPaths

Kind = Literal["added", "modified", "deleted"]
_KINDS: tuple[Kind, ...] = ("added", "modified", "deleted")
_MOST_NAMED, _NAMES_BYTES, _MOST_LISTED = 3, 100, 10_000


def ignored_paths(scope: Scope, removed: dict[str, str] | None = None) -> "IgnoredPaths":
    """The library of patterns is slow to import, and most runs change nothing."""
    from ctxboxd.git.ignore import IgnoredPaths

    return IgnoredPaths(
        scope.workspace.root, scope.workspace.git, scope.caller.home, scope.caller.env, removed
    )


def ignored_among(ignored: "IgnoredPaths", paths: list[str]) -> list[str]:
    parts = (ignored.ignored_part(path) for path in paths if "/.git/" not in path)
    return list(set(filter(None, parts)))


def _is_file(state: FileState | None) -> bool:
    return state is not None and not stat.S_ISDIR(state.mode)


def concerns_a_file(change: Change) -> bool:
    return _is_file(change.before) or _is_file(change.after)


def kind_of_change(change: Change) -> Kind:
    return "added" if not _is_file(change.before) else "modified" if _is_file(change.after) else "deleted"


def is_gits_own(path: str, scope: Scope) -> bool:
    git, repository = scope.workspace.git, repository_of(path, scope.workspace)
    return bool(repository and (repository.endswith("/.git") or (git and repository == git.common_dir)))


def shown_changes(run: RunChanges, scope: Scope) -> list[Change]:
    """The files that git doesn't ignore, in order of name. Like git, it leaves folders out."""
    files = list(filter(concerns_a_file, run.changes))
    # A lost repository is the one thing inside .git that is worth a line.
    heads = (change for change in files if change.path.endswith("/.git/HEAD") and not change.after)
    shown = [change._replace(path=os.path.dirname(change.path)) for change in heads]
    if files := [change for change in files if not is_gits_own(change.path, scope)]:
        gone = (change for change in files if change.path.endswith("/.gitignore") and not change.after)
        ignored = ignored_paths(scope, {change.path: run.copy_of(change) for change in gone})
        for change in files:
            if not ignored.ignored_part(change.path) or (change.before and change.path in ignored.tracked):
                shown.append(change)
    return sorted(shown, key=lambda change: change.path)


def as_results(run: RunChanges, shown: list[Change]) -> list[ChangedFile]:
    return [
        ChangedFile(
            change.path.removeprefix(f"{run.root}/").encode(errors="replace").decode(), kind_of_change(change)
        )
        for change in shown[:_MOST_LISTED]
    ]


def names_of(run: RunChanges, paths: Sequence[str], most: int = _MOST_NAMED, size: int = _NAMES_BYTES) -> str:
    names: list[str] = []
    for name in map(run.name, paths[:most]):
        if names and size_of(", ".join([*names, name])) > size:
            break
        names.append(name if size_of(name) <= size else "…" + tail(name, size))
    return ", ".join([*names, *(["…"] if len(names) < len(paths) else [])])


def summary_of(run: RunChanges, shown: list[Change]) -> str:
    """Such as "2 modified, 112 deleted (src/a.py, …)". It is empty if there is nothing to show."""
    counts = Counter(map(kind_of_change, shown))
    # What was there before is what the user stands to lose, so it is named first.
    paths = [change.path for change in sorted(shown, key=lambda change: not _is_file(change.before))]
    parts = [
        ", ".join(f"{counts[kind]:,} {kind}" for kind in _KINDS if counts[kind])
        + f" ({names_of(run, paths)})"
    ]
    if lost := [change.path for change in shown if not is_restorable(run, change)]:
        parts.append(f"{len(lost):,} can't be undone, as no copy was kept ({names_of(run, lost)})")
    if not run.is_exact:
        parts.append("found by comparison, so some may be the user's own edits")
    return " · ".join(parts) if shown else ""


def is_restorable(run: RunChanges, change: Change) -> bool:
    return (
        run.can_restore(change)
        or has_same_content(change.before, change.after)
        or bool(moved_to(run, change))
    )


def has_same_content(one: FileState | None, other: FileState | None) -> bool:
    return bool(one and other and stat.S_ISREG(other.mode) and is_same(one, other._replace(mode=one.mode)))


def moved_to(run: RunChanges, change: Change) -> Change | None:
    """Where a file that was too large to keep has gone, if the run only moved it."""
    before = change.before
    other = run.by_inode.get(before.inode) if before else None
    return other if other and other.path != change.path and has_same_content(before, other.after) else None
