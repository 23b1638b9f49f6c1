"""Words what an undo did, or would do: each file and ref that came back, and each that was left. Use a thread."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.history.content import StoredContent
from ctxboxd.history.git_state import is_index
from ctxboxd.history.ref_changes import git_changes
from ctxboxd.history.report import listed, names_of
from ctxboxd.history.steps import HIDDEN_NAME, Change, Step
from ctxboxd.history.undo import UndoPlan
from ctxboxd.support.files import is_within, outermost
from ctxboxd.support.text import counted, shorten

_MAX_NAMES, _NAMES_BYTES = 50, 1500
_MAX_STEPS_NAMED = 20
_VERBS = {"added": "restored", "modified": "reverted", "deleted": "removed"}
_REDO_VERBS = {"added": "added", "modified": "modified", "deleted": "deleted"}


class UndoReport(NamedTuple):
    # The headline, and then all that the reader must know.
    lines: list[str]
    # A line for each file. A reply has as many as fit.
    files: Sequence[str] = ()
    has_failed: bool = False
    # False if the steps' changes are known only by their time.
    is_exact: bool = True


def describe_undo(
    plan: UndoPlan,
    changes: Sequence[Change],
    steps: dict[Step, str],
    passed_over: Sequence[Step],
    scope: Scope,
    content: StoredContent,
    is_redo: bool,
    is_dry_run: bool,
    is_partial: bool,
) -> UndoReport:
    """`changes` are the undo's own, and `steps` maps each step that it is about to its title."""
    root, names = scope.workspace.root, listed([step.id for step in steps], _MAX_STEPS_NAMED, _NAMES_BYTES)
    gaps = [f"{step.id}: {step.gap}" for step in steps if step.gap]
    if changes:
        verb = "redo" if is_redo else "undo"
        headline = f"would {verb} {names}" if is_dry_run else f"{verb[:2]}did {names}"
        lines = [f"{headline}, in part" if plan.left else headline]
        if is_partial and not plan.left:
            lines[0] += ", in the files that were named"
        elif is_redo and not is_dry_run and not plan.left:
            lines[0] += f": {'its' if len(steps) == 1 else 'their'} changes are in place again"
    else:
        lines = [f"nothing of {names} {'would be' if is_dry_run else 'was'} {'redone' if is_redo else 'undone'}"]
        if not plan.left and not plan.rebuildable:
            lines.append("the files are already as they would be")
    for step, title in list(steps.items())[:_MAX_STEPS_NAMED]:
        lines.append(f"  {step.id}  {shorten(title, 100)}" if len(steps) > 1 else f"  {shorten(title, 100)}")

    by_reason: dict[str, list[Change]] = {}
    for change, obstacle in plan.left.values():
        by_reason.setdefault(obstacle.reason, []).append(change)
    for reason, left in by_reason.items():
        left.sort(key=lambda change: change.path)
        lines.append(f"left {len(left):,}, {reason}: {names_of(left, root, _MAX_NAMES, _NAMES_BYTES)}")
    if rebuildable := list(plan.rebuildable.values()):
        lines.append(f"not taken back, as a tool can make it again: {names_of(rebuildable, root, 10)}")
    if kept := plan.new_repositories:
        lines.append(f"kept the new repository, since undo removes no git object: {names_of(kept, root)}")
    if passed_over:
        others = listed([step.id for step in passed_over], _MAX_STEPS_NAMED)
        lines.append(f"passed over {others}, which may be the user's own work; see `ctxbox log`")
    lines += gaps
    is_exact = is_redo or not changes or all(step.is_exact for step in steps)
    if not is_exact:
        lines.append("ctxbox can't tell who wrote these files, only when, so some may be the user's own edits")
    verbs = _REDO_VERBS if is_redo else _VERBS
    files = [*_git_lines(changes, scope, content, verbs), *_file_lines(changes, plan, root, verbs)]
    return UndoReport(lines, files, bool(plan.left), is_exact)


def _git_lines(changes: Sequence[Change], scope: Scope, content: StoredContent, verbs: dict[str, str]) -> Iterator[str]:
    root = scope.workspace.root
    whole = [each for each in changes if each.path.endswith("/.git/HEAD") and each.verb != "modified"]
    for head in whole:
        yield f"{verbs[head.verb]:<10}{head.name(root).removesuffix('HEAD')} (the whole repository)"
    tops = [head.path.removesuffix("/HEAD") for head in whole]
    gits = [each for each in changes if each.kind == "git" and not any(is_within(each.path, top) for top in tops)]
    phrases = git_changes(gits, content, scope).phrases()
    if any(is_index(change.path) for change in gits):
        phrases.append("the index")
    for change in gits:
        if change.concerns_a_file and ("/hooks/" in change.path or change.path.endswith(("/config", "/exclude"))):
            phrases.append(change.name(root))
    if gits and not phrases:
        phrases.append(counted(len(gits), "file of its own", "files of its own"))
    yield from (f"{'git':<10}{phrase}" for phrase in phrases)


def _file_lines(changes: Sequence[Change], plan: UndoPlan, root: str, verbs: dict[str, str]) -> Iterator[str]:
    folders = outermost(each.path for each in changes if each.kind == "rebuildable" and not each.concerns_a_file)
    parents = {change.path.rpartition("/")[0] for change in changes}
    counts = Counter[tuple[str, str]]()
    for change in changes:
        verb = verbs[change.verb if change.concerns_a_file else _verb_for_folder(change)]
        if change.kind == "git" or (not change.concerns_a_file and change.path in parents):
            continue
        if change.is_hidden:
            counts[verb, HIDDEN_NAME] += 1
        elif change.kind == "rebuildable":
            top = next((each for each in folders if is_within(change.path, each)), change.path.rpartition("/")[0])
            counts[verb, f"{change._replace(path=top).name(root)}/"] += 1
        elif change.concerns_a_file:
            yield f"{verb:<10}{change.name(root)}{' (a later edit stays)' if change.path in plan.merged else ''}"
        else:
            yield f"{verb:<10}{change.name(root)}/"
    for (verb, name), count in counts.items():
        yield f"{verb:<10}{counted(count, 'hidden file') if name == HIDDEN_NAME else f'{name} ({count:,})'}"


def _verb_for_folder(change: Change) -> str:
    if change.before and change.after:
        return "modified"
    return "added" if change.after else "deleted"
