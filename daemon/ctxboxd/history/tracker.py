"""The daemon's side of one job's history: it learns what the job changed, for the reply. Call these from a thread."""

import threading
from functools import cached_property

from ctxboxd.config.scope import Scope
from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.history.comparison import MAX_FILES, Comparison, Comparisons
from ctxboxd.history.recorder import RecorderSettings, WhichAreIgnored
from ctxboxd.history.report import ChangeSummary, ignored_among, ignored_paths, summarize
from ctxboxd.history.store import FOLDER, load_changes, without_hidden
from ctxboxd.protected.path_rules import PathRules, WorkspacePaths
from ctxboxd.supervisor.handler import Interception


class History:
    """What the trackers of all jobs share."""

    def __init__(self) -> None:
        self.comparisons = Comparisons()
        self.undo_lock = threading.Lock()

    def track(self, scope: Scope, paths: WorkspacePaths | None, interception: Interception) -> "Tracker":
        """Call this before the job starts. `paths` is None where the workspace is read-only."""
        if paths and not interception.has(RecorderSettings) and scope.settings.sandbox.changes != "off":
            return Tracker(scope, Comparison(scope, PathRules(paths), self.comparisons))
        return Tracker(scope, None)


class Tracker:
    """Finds what one job changed, from its supervisor's record or else by comparing the workspace."""

    def __init__(self, scope: Scope, comparison: Comparison | None) -> None:
        self._scope, self._comparison = scope, comparison

    def answer(self, question: WhichAreIgnored) -> list[str]:
        return ignored_among(self._ignored, question.paths)

    @cached_property
    def _ignored(self) -> IgnoredPaths:
        return ignored_paths(self._scope)

    def finish(self, run_folder: str) -> ChangeSummary:
        if self._comparison and not self._comparison.finish(f"{run_folder}/{FOLDER}"):
            reason = f"unknown, since the workspace has over {MAX_FILES:,} files to compare"
            return ChangeSummary(reason, is_known=False)
        if (run := load_changes(run_folder, has_just_ended=True)) is None:
            return ChangeSummary()
        return summarize(without_hidden(run, self._scope.config.policy, delete_backups=True), self._scope)
