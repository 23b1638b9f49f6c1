"""Shows what steps changed: their files, and then their diff. It runs in a worker, since a diff can be slow."""

import difflib
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.digest.budget import ByteBudget, first_that_fit, size_of_lines
from ctxboxd.digest.read_calls import read_call
from ctxboxd.digest.reading import ReadRequest, read_streams
from ctxboxd.digest.request import DigestRequest
from ctxboxd.digest.shapes.diff import Diff
from ctxboxd.digest.stream import stream_of
from ctxboxd.history.content import StoredContent
from ctxboxd.history.ref_changes import git_changes
from ctxboxd.history.report import precious_losses, project_files, summarize, unrestorable
from ctxboxd.history.steps import Change, Step
from ctxboxd.history.versions import is_regular, is_same
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.support.masking import mask
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import clean, counted, human_size, shorten, size_of

_MAX_FILE_BYTES = 1 << 20
_MAX_DIFF_BYTES, _MAX_SECONDS = 16 << 20, 10
_HINT_BYTES = 100


class DiffRequest(NamedTuple):
    # An example is "run:4, run:3".
    name: str
    # The steps with their changes, oldest first.
    steps: Sequence[tuple[Step, Sequence[Change]]]
    scope: Scope
    content: StoredContent
    gate: ReadGate
    secrets: tuple[str, ...]


class StepsDiff(NamedTuple):
    headline: str
    listing: list[str]
    patches: list[str]

    @property
    def text(self) -> str:
        return "\n".join([*self.listing, *self.patches]) + "\n"


def make_diff(request: DiffRequest) -> StepsDiff:
    step, content, root = request.steps[-1][0], request.content, request.steps[-1][0].root
    stretches = _stretches([change for _, changes in request.steps for change in changes])
    net = [stretch[0]._replace(after=stretch[-1].after) for stretch in stretches.values()]
    net = [change for change in net if not is_same(change.before, change.after) or "/reftable/" in change.path]
    net.sort(key=lambda change: change.path)
    summary = summarize(step, net, request.scope, content).text
    headline = f"{request.name} changed: {summary or 'only what git ignores or keeps for itself'}"
    patches: list[str] = []
    deadline, size = time.thread_time() + _MAX_SECONDS, 0
    shown = [each for each in project_files(net) if each.kind == "project" and not each.is_hidden]
    for done, change in enumerate(shown):
        if size > _MAX_DIFF_BYTES or time.thread_time() > deadline:
            patches.append(f"The diff stops here; {counted(len(shown) - done, 'more file')} changed.")
            break
        for each in stretches[change.path]:
            patches += (lines := list(_patch(each, root, request)))
            size += size_of_lines(lines)
    listing = list(_listing(net, root, request))
    # A file's content must not be able to steer the terminal.
    patches = clean(mask("\n".join(["", *patches]), request.secrets).replace("\r\n", "\n").encode()).split("\n")
    return StepsDiff(headline, listing, patches if len(patches) > 1 else [])


def read_diff(request: DiffRequest, selection: ReadRequest, budget: int) -> str:
    """Returns ctx_read's `changes` stream. Where that is too long, it is shortened as the output of `git diff` is."""
    diff = make_diff(request)
    stream = stream_of("changes", diff.text.encode(errors="replace"))
    page = read_streams(request.name, diff.headline, [stream], selection, budget)
    if not page.has_more or selection.lines or selection.grep or not diff.patches:
        return page.text
    # The patches keep their line numbers, and those that the diff lists needn't be listed twice.
    shape = Diff.parse([""] * len(diff.listing) + diff.patches)
    if shape is None:
        return page.text
    unpatched = [line for line in diff.listing if not line.startswith(("added ", "modified ", "deleted "))]
    others = first_that_fit(unpatched, budget // 5)
    room = budget - size_of(diff.headline) - size_of_lines(others) - _HINT_BYTES
    digest = shape.digest(DigestRequest([], True, "", lambda: False, lambda: None), ByteBudget(room, room))
    hint = f"more: {read_call(selection.reader, request.name, stream='changes', lines=digest.next_range or '1-')}"
    body = shorten("\n".join([diff.headline, *others, *digest.lines]), budget - size_of(hint) - 1)
    return f"{body}\n{hint}"


def _stretches(changes: Sequence[Change]) -> dict[str, list[Change]]:
    """Joins each path's changes where one leads straight to the next. What lies between two stretches is the user's."""
    stretches: dict[str, list[Change]] = {}
    for change in changes:
        of_path = stretches.setdefault(change.path, [])
        if of_path and is_same(of_path[-1].after, change.before):
            of_path[-1] = of_path[-1]._replace(after=change.after, is_hidden=of_path[-1].is_hidden or change.is_hidden)
        else:
            of_path.append(change)
    return stretches


def _listing(changes: list[Change], root: str, request: DiffRequest) -> Iterator[str]:
    """Names each file. The content of an ignored one is never shown, since such a file often holds secrets."""
    lost = {change.path for change in unrestorable(changes, request.content)}
    shown, ignored = project_files(changes), precious_losses(changes, root, request.content)
    for change in shown:
        yield f"{change.verb:<9}{change.name(root)}{'  (no copy was kept)' if change.path in lost else ''}"
    for change in ignored:
        remark = ", and no copy was kept" if change.path in lost else ""
        yield f"{'ignored':<9}{change.name(root)} ({change.verb}{remark})"
    yield from (f"{'git':<9}{phrase}" for phrase in git_changes(changes, request.content, request.scope).phrases())
    named = {change.path for change in (*shown, *ignored)}
    counts = Counter[tuple[str, str]]()
    for change in changes:
        if change.path not in named and change.concerns_a_file:
            name = change.name(root)
            if change.kind == "git":
                counts["git", "".join(name.partition(".git/")[:2])] += 1
            else:
                counts["ignored", "".join(name.partition("/")[:2])] += 1
    for (label, top), count in sorted(counts.items()):
        yield f"{label:<9}{top} ({counted(count, 'file')})"


def _content(state: FileState | None, content: StoredContent) -> bytes | None:
    """Returns what to compare, or None if it is too large or wasn't kept."""
    if state and not is_regular(state):
        return f"link to {state.detail}\n".encode(errors="replace") if state.detail else b""
    return content.read(state, _MAX_FILE_BYTES)


def _patch(change: Change, root: str, request: DiffRequest) -> Iterator[str]:
    name, before, after = change.name(root), change.before, change.after
    if change.is_hidden or is_same(before, after):
        return
    yield f"diff --git a/{name} b/{name}"
    if change.verb != "modified" and (state := after if change.verb == "added" else before):
        yield f"{'new' if change.verb == 'added' else 'deleted'} file mode {_git_mode(state)}"
    elif before and after and before.mode != after.mode:
        yield from (f"old mode {before.mode:o}", f"new mode {after.mode:o}")
    if change.path.endswith("/.git") or request.gate.decide(change.path, change.path).effect != "allow":
        return
    old, new = _content(before, request.content), _content(after, request.content)
    if old is None or new is None or b"\0" in old + new:
        sizes = (human_size(state.size) if state else "nothing" for state in (before, after))
        yield "Binary files differ, or are too large or weren't kept: {} became {}".format(*sizes)
    elif old != new:
        yield f"--- {f'a/{name}' if change.verb != 'added' else '/dev/null'}"
        yield f"+++ {f'b/{name}' if change.verb != 'deleted' else '/dev/null'}"
        old_lines, new_lines = (re.findall(r".*\n|.+", text.decode(errors="replace")) for text in (old, new))
        for line in islice(difflib.unified_diff(old_lines, new_lines), 2, None):
            yield line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"


def _git_mode(state: FileState) -> str:
    if stat.S_ISLNK(state.mode):
        return "120000"
    return "100755" if state.mode & 0o100 else "100644"
