"""Finds out what one job changed, by its supervisor's record or else by comparison. Call these from a thread."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.history.comparison import MOST_FILES, Comparison, Comparisons
from ctxboxd.history.report import as_results, find_rebuildable, ignored_paths, shown_changes, summary_of
from ctxboxd.history.store import FOLDER, load_changes, without_hidden
from ctxboxd.protected.guard import Guard, Guards
from ctxboxd.protected.judge import ProtectedFiles
from ctxboxd.protected.path_rules import Watch, Zones
from ctxboxd.runs.record import UNKNOWN, ChangedFile
from ctxboxd.supervisor.messages import Held
from ctxboxd.support.files import write_atomically
from ctxboxd.support.text import printable

_MOST_NAMED = 5


class Findings(NamedTuple):
    """What the reply to a job must say of its changes."""

    notes: list[str]
    has_held_back: bool
    # The short form, such as "2 modified (a.py, b.py)", and the files one by one.
    summary: str = ""
    files: Sequence[ChangedFile] = ()


class Trackers:
    """What the trackers of all jobs share."""

    def __init__(self) -> None:
        self.guards, self.comparisons = Guards(), Comparisons()
        self.one_undo_at_a_time = threading.Lock()

    def start(self, scope: Scope, watch: Watch | None, guard: Guard | None) -> "Tracker":
        if watch and not watch.filter and scope.settings.sandbox.changes != "off":
            return Tracker(scope, watch, guard, Comparison(scope, Zones(watch), self.comparisons))
        return Tracker(scope, watch, guard, None)


class Tracker:
    """Make one before a sandbox starts, let it answer the supervisor's questions, and `finish` it at the end."""

    def __init__(
        self, scope: Scope, watch: Watch | None, guard: Guard | None, comparison: Comparison | None
    ) -> None:
        """`watch` is None where the workspace is read-only. Without a sandbox there is no `guard`."""
        self._scope, self._watch, self._guard, self._comparison = scope, watch, guard, comparison

    def answer(self, question: str, *details: Any) -> str | list[str]:
        assert self._watch
        if question == "judge":
            return ProtectedFiles(self._watch).objection(*details)
        return find_rebuildable(self._ignored, details[0])

    @cached_property
    def _ignored(self) -> IgnoredPaths:
        return ignored_paths(self._scope)

    def finish(self, run_folder: str, held: Sequence[Held]) -> Findings:
        folder, findings = f"{run_folder}/{FOLDER}", Findings([], False)
        if self._guard and self._watch and self._watch.filter:
            findings = Findings([*self._held_notes(run_folder, held), *self._guard.warnings()], bool(held))
        elif self._guard:
            findings = Findings(*self._guard.hold_back())
        if self._comparison and not self._comparison.finish(folder):
            return findings._replace(
                summary=f"{UNKNOWN}, since the workspace has over {MOST_FILES:,} files to compare"
            )
        if (run := load_changes(run_folder, has_just_ended=True)) is None:
            return findings
        run = without_hidden(run, self._scope.config.policy, is_for_good=True)
        files = shown_changes(run, self._scope)
        return findings._replace(summary=summary_of(run, files), files=as_results(run, files))

    def _held_notes(self, run_folder: str, held: Sequence[Held]) -> list[str]:
        notes = []
        for number, (path, reason, wanted) in enumerate(held[:_MOST_NAMED], 1):
            remedy = "The user can make this change in their own terminal"
            with suppress(OSError):
                if wanted:
                    write_atomically(
                        copy := f"{run_folder}/held-{number}-{os.path.basename(path)[:100]}", wanted
                    )
                    remedy += f"; what the job wrote is in {copy}"
            name = path.removeprefix(f"{self._scope.workspace.root}/")
            notes.append(printable(f"held back: the change to {name}, as {reason}. {remedy}"))
        more = len(held) - _MOST_NAMED
        return [*notes, *([f"held back: {more} more changes to protected files"] if more > 0 else [])]
