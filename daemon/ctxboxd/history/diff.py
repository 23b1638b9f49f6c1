"""ctx_read's `changes` stream: a run's files, and then their diff. It runs in a worker, since a diff can be slow."""

import difflib
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ctxboxd.config.gate import ReadGate
from ctxboxd.config.scope import Scope
from ctxboxd.digest.reading import Selection, read_streams
from ctxboxd.digest.stream import stream_of
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import current_state, is_same
from ctxboxd.history.report import (
    concerns_a_file,
    ignored_paths,
    is_gits_own,
    is_restorable,
    kind_of_change,
    shown_changes,
    summary_of,
)
from ctxboxd.history.store import RunChanges, load_changes, without_hidden
from ctxboxd.runs.record import StoredRun
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.safe_path import FileState, SafePath
from ctxboxd.support.text import counted, human_size

_LARGEST_COMPARED, _MOST_BYTES, _MOST_SECONDS = 1 << 20, 16 << 20, 10


def read_changes(kept: StoredRun, scope: Scope, gate: ReadGate, selection: Selection, budget: int) -> str:
    record = kept.record
    if (run := load_changes(kept.folder, is_running=record.state == "running")) is None:
        return f"{record.id} has no recorded changes."
    run = without_hidden(run, gate.policy, gate.closed)
    shown = shown_changes(run, scope)
    lines = [f"{kind_of_change(change):<9}{run.name(change.path)}{_remark(run, change)}" for change in shown]
    lines += _the_rest(run, shown, scope)
    deadline, size = time.thread_time() + _MOST_SECONDS, 0
    for done, change in enumerate(shown):
        if size > _MOST_BYTES or time.thread_time() > deadline:
            lines.append(f"\nThe diff stops here; {counted(len(shown) - done, 'more file')} changed.")
            break
        lines.append(diff := "\n".join(["", *_diff(run, change, gate)]))
        size += len(diff)
    text = mask("\n".join(lines) + "\n", secret_values(scope.caller.env) if scope.config.grants else ())
    headline = f"{record.id} changed: {summary_of(run, shown) or 'only what git ignores or keeps for itself'}"
    stream = stream_of("changes", text.encode(errors="replace"))
    return read_streams(record.id, headline, [stream], selection, budget)


def _remark(run: RunChanges, change: Change) -> str:
    return "" if is_restorable(run, change) else "  (no copy was kept)"


def _the_rest(run: RunChanges, shown: list[Change], scope: Scope) -> Iterator[str]:
    """Ignored files and git's own, counted by the folder that holds them."""
    ignored, named, counts = (
        ignored_paths(scope),
        {change.path for change in shown},
        Counter[tuple[str, str]](),
    )
    for change in run.changes:
        if change.path not in named and concerns_a_file(change):
            is_gits = is_gits_own(change.path, scope)
            top = (
                "".join(change.path.partition(".git/")[:2]) if is_gits else ignored.ignored_part(change.path)
            )
            counts["git" if is_gits else "ignored", top or change.path] += 1
    for (label, top), count in sorted(counts.items()):
        yield f"{label:<9}{run.name(top)} ({counted(count, 'file')})"


def _content(state: FileState | None, path: str) -> bytes | None:
    """None if it can't be shown."""
    if state is None or not stat.S_ISREG(state.mode):
        return f"link to {state.detail}\n".encode(errors="replace") if state and state.detail else b""
    with suppress(OSError), SafePath(path) as place, place.open() as file:
        return content if len(content := file.read(_LARGEST_COMPARED + 1)) <= _LARGEST_COMPARED else None
    return None


def _diff(run: RunChanges, change: Change, gate: ReadGate) -> Iterator[str]:
    name, before, after = run.name(change.path), change.before, change.after
    yield f"--- {f'a/{name}' if before else '/dev/null'}\n+++ {f'b/{name}' if after else '/dev/null'}"
    if before and after and before.mode != after.mode:
        yield f"mode {stat.filemode(before.mode)} became {stat.filemode(after.mode)}"
    if change.path.endswith("/.git") or gate.decide(change.path, change.path).effect != "allow":
        return
    with suppress(OSError):
        if after and not is_same(current_state(change.path, run.root), after):
            yield "It has changed since this run, so what the run wrote can't be shown."
            return
    old = _content(before, run.copy_of(change)) if run.can_restore(change) else None
    new = _content(after, change.path)
    if old is None or new is None or b"\0" in old + new:
        sizes = (human_size(state.size) if state else "nothing" for state in (before, after))
        yield "Not shown, as it is binary, large or not kept: {} became {}.".format(*sizes)
        return
    versions = (re.findall(r".*\n|.+", content.decode(errors="replace")) for content in (old, new))
    for line in islice(difflib.unified_diff(*map(list, versions)), 2, None):  # type: ignore[arg-type]
        yield line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"
