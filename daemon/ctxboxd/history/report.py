"""Sorts a step's changes by kind, and words the line that tells of them. Call these from a thread."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.history.backups import NoCopy
from ctxboxd.history.content import ContentStore, StoredContent
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.git_state import was_only_refreshed
from ctxboxd.history.ref_changes import git_changes, with_unchanged_reftables
from ctxboxd.history.steps import Change, Step
from ctxboxd.history.versions import HASH_LENGTH, database_files, has_same_content, is_folder, is_regular
from ctxboxd.policy.decide import Policy
from ctxboxd.project import Caller
from ctxboxd.runs.record import ChangedFile
from ctxboxd.support.caches import is_cache, looks_like_build_output
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.text import size_of, tail

_MAX_NAMES, _NAMES_BYTES = 3, 100
_MAX_IN_RESULT = 10_000
_COMPARED_BYTES = 1 << 20
NO_COPY_REASONS: dict[NoCopy, str] = {
    "": "its copy has given way to newer ones (limits.undoBytes, limits.runBytes)",
    "store full": "no copy was kept (limits.undoBytes)",
    "too large": "no copy was kept, as it is too large (limits.undoBytes)",
    "too many": "no copy was kept, as the checkout has too many files",
    "disk full": "no copy was kept, as the disk was nearly full",
    "unreadable": "no copy was kept, as it couldn't be read",
    "being written": "no copy was kept, as it was being written",
    "not yet": "no copy was kept, as the first checkpoint hadn't reached it",
}


class ChangeSummary(NamedTuple):
    # The short form, such as "2 modified (a.py, b.py)", and the files that git doesn't ignore one by one.
    text: str = ""
    files: Sequence[ChangedFile] = ()
    # False if the changes could not be found. `text` then says why, and there is nothing to undo.
    is_known: bool = True
    # For a call of an editor's tool or a shell: what it destroyed that git couldn't bring back, in words.
    losses: str = ""


def hidden_by(policy: Policy, closed: Sequence[str] = ()) -> Callable[[str], bool]:
    """Returns a test of whether a Read rule or one of the `closed` paths covers a path."""
    rules, prefixes = policy.restricted_paths("Read"), as_prefixes(closed)
    return lambda path: f"{path}/".startswith(prefixes) or any(rule.covers(path) for rule in rules)


def with_hidden(changes: Sequence[Change], is_hidden: Callable[[str], bool]) -> list[Change]:
    """Marks the changes to hidden files, and to any file that has a hidden one's content, as after `mv .env x`."""
    if not (hidden := {change for change in changes if change.is_hidden or is_hidden(change.path)}):
        return list(changes)
    keys = {state.detail for change in hidden for state in (change.before, change.after) if state and state.size}
    keys.discard("")
    return [
        change._replace(is_hidden=True)
        if change in hidden or any(state and state.detail in keys for state in (change.before, change.after))
        else change
        for change in changes
    ]


def classified(
    changes: Sequence[Change], root: str, caller: Caller, content: ContentStore, is_checkpointed: bool = False
) -> list[Change]:
    """Gives each change its kind, and leaves out git's refreshing of its index. They come in order of path."""
    deleted = {change.path: change.before for change in changes if not change.after}
    old_ignore_files = {
        path: content.path_of(state.detail)
        for path, state in deleted.items()
        if path.endswith("/.gitignore") and state and content.has(state)
    }
    kinds = FileKinds(root, caller, deleted, old_ignore_files)
    kept = []
    for change in sorted(changes, key=lambda change: change.path):
        if change.no_copy == "skipped":
            if not is_cache(change.path.removeprefix(root)):
                kept.append(change._replace(kind="rebuildable"))
        elif not was_only_refreshed(change, content):
            kind = kinds.kind(change.path, not change.concerns_a_file)
            # A checkpoint has such a file only if git tracked it, which git may no longer do after `git rm`.
            if kind == "rebuildable" and is_checkpointed and change.before:
                kind = "project"
            kept.append(change if kind == change.kind else Change(*change[:3], kind, *change[4:]))
    return with_unchanged_reftables(kept, content)


def moved_files(changes: Sequence[Change]) -> dict[str, Change]:
    """Returns, for each file that was only moved, the change at its new path."""
    by_inode = {change.after.inode: change for change in changes if change.after and is_regular(change.after)}
    moved = {}
    for change in changes:
        other = by_inode.get(change.before.inode) if change.before and change.before.inode else None
        if other and other.path != change.path and has_same_content(change.before, other.after):
            moved[change.path] = other
    return moved


def unrestorable(changes: Sequence[Change], content: StoredContent) -> list[Change]:
    """Returns those that can't come back. A file with no copy still can if it was only moved or given a new mode."""
    lacking = [change for change in changes if change.no_copy == "too many" or not content.has(change.before)]
    moved = moved_files(changes) if lacking else {}
    return [each for each in lacking if each.path not in moved and not has_same_content(each.before, each.after)]


def project_files(changes: Iterable[Change]) -> list[Change]:
    """Returns the changes to files that git doesn't ignore. A repository that has gone counts as one such file."""
    shown = []
    for change in changes:
        if change.kind == "project" and change.concerns_a_file:
            shown.append(change)
        elif change.path.endswith("/.git/HEAD") and change.before and not change.after:
            shown.append(change._replace(path=os.path.dirname(change.path)))
    return sorted(shown, key=lambda change: change.path)


def precious_losses(changes: Sequence[Change], root: str, content: StoredContent) -> list[Change]:
    """Returns the changes that deleted or overwrote an ignored file, other than a build replacing its own output."""
    files = [change for change in changes if change.kind == "precious" and change.concerns_a_file]
    written = {change.path.removeprefix(root).split("/")[1] for change in files if change.after}

    def is_rebuilt(change: Change) -> bool:
        relative = change.path.removeprefix(root)
        return looks_like_build_output(relative) and relative.split("/")[1] in written and content.has(change.before)

    def is_loss(change: Change) -> bool:
        database, wal, *_ = database_files(change.path)
        if change.path == database or not os.path.lexists(database):
            return change.verb != "added" and not only_grew(change, content)
        # A write-ahead log holds changes to its database, until SQLite moves them there and removes it.
        has_content = any(state and state.size for state in (change.before, change.after))
        return change.path == wal and has_content and database not in paths

    paths = {change.path for change in files}
    return [
        each
        for each in files
        if not is_rebuilt(each) and not has_same_content(each.before, each.after) and is_loss(each)
    ]


def only_grew(change: Change, content: StoredContent) -> bool:
    """Whether the new content begins with the old, as a log's does. In a large file, the old end stands for all."""
    before, after = change.before, change.after
    if not before or not after or before.size >= after.size or is_folder(before):
        return False
    if not all(len(state.detail) == HASH_LENGTH and content.has(state) for state in (before, after)):
        return False
    with open(content.path_of(before.detail), "rb") as old, open(content.path_of(after.detail), "rb") as new:
        for offset in {0, max(before.size - _COMPARED_BYTES, 0)}:
            piece = os.pread(old.fileno(), _COMPARED_BYTES, offset)
            if piece != os.pread(new.fileno(), len(piece), offset):
                return False
    return True


def summarize(
    step: Step, changes: Sequence[Change], scope: Scope, content: StoredContent, meant: Sequence[Change] = ()
) -> ChangeSummary:
    """Words the line of changes, such as "2 modified, 112 deleted (src/a.py, …)". It is "" for a step that has none.

    `meant` are changes to ignored files that count even if they lose nothing, because the step set out to make them.
    """
    root = step.root
    shown, ignored = project_files(changes), precious_losses(changes, root, content)
    ignored = sorted({*ignored, *meant}, key=lambda change: change.path)
    parts = [_totals(shown, root)] if shown else []
    if ignored:
        parts.append(f"ignored by git: {_totals(ignored, root)}")
    if phrases := git_changes(changes, content, scope).phrases():
        parts.append(f"git: {listed(phrases)}")
    told_of = {change.path for change in (*shown, *ignored)}
    lost = [each for each in unrestorable(changes, content) if each.path in told_of or each.kind == "git"]
    if lost:
        parts.append(f"{len(lost):,} can't be undone, as no copy was kept ({names_of(lost, root)})")
    if shared := [change for change in (*shown, *ignored) if change.doubt == "shared"]:
        parts.append(f"{len(shared):,} written by someone else too ({names_of(shared, root)})")
    if step.gap:
        parts.append(step.gap)
    files = [
        ChangedFile(change.path.removeprefix(f"{root}/").encode(errors="replace").decode(), change.verb)
        for change in shown[:_MAX_IN_RESULT]
        if not change.is_hidden
    ]
    return ChangeSummary(" · ".join(parts), files)


def _totals(changes: list[Change], root: str) -> str:
    counts = Counter(change.verb for change in changes)
    totals = ", ".join(f"{counts[verb]:,} {verb}" for verb in ("added", "modified", "deleted") if counts[verb])
    # What was there before is what the user stands to lose, so it is named first.
    return f"{totals} ({names_of(sorted(changes, key=lambda change: change.verb == 'added'), root)})"


def names_of(changes: Sequence[Change], root: str, max_names: int = _MAX_NAMES, budget: int = _NAMES_BYTES) -> str:
    return listed([change.name(root) for change in changes[: max_names + 1]], max_names, budget)


def listed(names: Sequence[str], max_names: int = _MAX_NAMES, budget: int = _NAMES_BYTES) -> str:
    """Lists the first of the names within a byte budget, and ends in "…" if there are more."""
    shown: list[str] = []
    for name in names[:max_names]:
        if shown and size_of(", ".join([*shown, name])) > budget:
            break
        shown.append(name if size_of(name) <= budget else "…" + tail(name, budget))
    return ", ".join([*shown, "…"] if len(shown) < len(names) else shown)
