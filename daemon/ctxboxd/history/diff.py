"""ctx_read's `changes` stream: a run's files, and then their diff. It runs in a worker, since a diff can be slow."""

import difflib
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ctxboxd.config.scope import Scope
from ctxboxd.digest.reading import ReadRequest, read_streams
from ctxboxd.digest.stream import stream_of
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import current_state, is_same
from ctxboxd.history.git_state import is_git_metadata
from ctxboxd.history.report import concerns_a_file, ignored_paths, kind_of_change, shown_changes, summary_line
from ctxboxd.history.store import RunChanges, load_changes, without_hidden
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath
from ctxboxd.support.text import counted, human_size

_MAX_FILE_BYTES = 1 << 20
_MAX_DIFF_BYTES, _MAX_SECONDS = 16 << 20, 10


def read_changes(stored: StoredRun, scope: Scope, gate: ReadGate, selection: ReadRequest, budget: int) -> str:
    record = stored.record
    if (run := load_changes(stored.folder, is_running=record.state == "running")) is None:
        return f"{record.id} has no recorded changes."
    run = without_hidden(run, gate.policy, gate.closed)
    shown = shown_changes(run, scope)
    lines = []
    for change in shown:
        remark = "" if run.is_restorable(change) else "  (no copy was kept)"
        lines.append(f"{kind_of_change(change):<9}{run.name(change.path)}{remark}")
    lines += _unshown_counts(run, shown, scope)
    deadline, size = time.thread_time() + _MAX_SECONDS, 0
    for done, change in enumerate(shown):
        if size > _MAX_DIFF_BYTES or time.thread_time() > deadline:
            lines.append(f"\nThe diff stops here; {counted(len(shown) - done, 'more file')} changed.")
            break
        lines.append(diff := "\n".join(["", *_diff(run, change, gate)]))
        size += len(diff)
    text = mask("\n".join(lines) + "\n", secret_values(scope.caller.env) if scope.config.grants else ())
    headline = f"{record.id} changed: {summary_line(run, shown) or 'only what git ignores or keeps for itself'}"
    stream = stream_of("changes", text.encode(errors="replace"))
    return read_streams(record.id, headline, [stream], selection, budget).text


def _unshown_counts(run: RunChanges, shown: list[Change], scope: Scope) -> Iterator[str]:
    """Counts the ignored files and git's own, by the folder that holds them."""
    ignored, named = ignored_paths(scope), {change.path for change in shown}
    counts = Counter[tuple[str, str]]()
    for change in run.changes:
        if change.path in named or not concerns_a_file(change):
            continue
        if is_git_metadata(change.path, scope.workspace):
            counts["git", "".join(change.path.partition(".git/")[:2])] += 1
        else:
            counts["ignored", ignored.ignored_part(change.path) or change.path] += 1
    for (label, top), count in sorted(counts.items()):
        yield f"{label:<9}{run.name(top)} ({counted(count, 'file')})"


def _content(state: FileState | None, path: str) -> bytes | None:
    """Returns the content to compare, or None if it is too large or can't be read."""
    if state is None or not stat.S_ISREG(state.mode):
        return f"link to {state.detail}\n".encode(errors="replace") if state and state.detail else b""
    with logging_failure("reading for a diff", errnos=UNREACHABLE), SafePath(path) as entry, entry.open() as file:
        return content if len(content := file.read(_MAX_FILE_BYTES + 1)) <= _MAX_FILE_BYTES else None
    return None


def _diff(run: RunChanges, change: Change, gate: ReadGate) -> Iterator[str]:
    name, before, after = run.name(change.path), change.before, change.after
    yield f"--- {f'a/{name}' if before else '/dev/null'}\n+++ {f'b/{name}' if after else '/dev/null'}"
    if before and after and before.mode != after.mode:
        yield f"mode {stat.filemode(before.mode)} became {stat.filemode(after.mode)}"
    if change.path.endswith("/.git") or gate.decide(change.path, change.path).effect != "allow":
        return
    with logging_failure("reading for a diff", errnos=UNREACHABLE):
        if after and not is_same(current_state(change.path, run.root), after):
            yield "It has changed since this run, so what the run wrote can't be shown."
            return
    old = _content(before, run.backup_of(change)) if run.has_backup(change) else None
    new = _content(after, change.path)
    if old is None or new is None or b"\0" in old + new:
        sizes = (human_size(state.size) if state else "nothing" for state in (before, after))
        yield "Not shown, as it is binary, large or not kept: {} became {}.".format(*sizes)
        return
    old_lines, new_lines = (re.findall(r".*\n|.+", content.decode(errors="replace")) for content in (old, new))
    for line in islice(difflib.unified_diff(old_lines, new_lines), 2, None):
        yield line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"
