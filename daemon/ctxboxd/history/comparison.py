"""Where writes can't be recorded, this compares the files that git knows or doesn't ignore.

A comparison can't tell who changed a file. Its cost follows the size of the tree, so call it from a thread.
"""

import hashlib
import os
import stat
import threading
from functools import partial
from weakref import WeakSet

from ctxboxd.config.scope import Scope
from ctxboxd.history.backups import copy_file
from ctxboxd.history.change_log import ChangeLog
from ctxboxd.history.report import ignored_paths
from ctxboxd.protected.path_rules import PathRules
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath, state_of

MAX_FILES = 100_000
_MAX_COPIED_BYTES = 8 << 20
# Each path's state, and when its inode last changed. Unlike the other time, tools can't set that one.
Scan = dict[str, tuple[FileState, int]]


def _scanned(path: str, status: os.stat_result) -> tuple[FileState, int]:
    return FileState.of(status, partial(os.readlink, path)), status.st_ctime_ns


class Comparisons:
    """The comparisons of the jobs that are running. They share a project's copies."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active: WeakSet[Comparison] = WeakSet()


class Comparison:
    """The workspace as it was before a job. Its files are copied when they first appear or change, not for each job."""

    def __init__(self, scope: Scope, rules: PathRules, others: Comparisons) -> None:
        self._root, self._rules = scope.workspace.root, rules
        self._max_bytes = scope.settings.limits.undo_bytes
        self._folder = f"{scope.data}/copies/{hashlib.sha256(os.fsencode(self._root)).hexdigest()[:16]}"
        # The second scan goes by the same patterns, or a change of .gitignore would pass for added files.
        self._ignored = ignored_paths(scope)
        self._before = self._scan()
        self._copies: dict[str, str] = {}
        with others.lock, logging_failure("comparing the workspace", errnos=UNREACHABLE):
            others.active.add(self)
            self._copy_new(in_use={name for other in others.active for name in other._copies.values()})

    def finish(self, folder: str) -> bool:
        """Stores the differences as a run's changes. Returns whether the workspace was small enough to compare."""
        if (before := self._before) is None or (after := self._scan()) is None:
            return False
        log = ChangeLog(folder, self._root, 0, lambda _: [])
        changed = {
            path: log.add(path, before[path][0] if path in before else None)
            for path in before | after
            if before.get(path) != after.get(path)
        }
        log.flush()
        for path in changed.keys() & self._copies.keys():
            with logging_failure("comparing the workspace", errnos=UNREACHABLE):
                os.link(f"{self._folder}/{self._copies[path]}", f"{folder}/{changed[path]}")
        log.finish(is_exact=False)
        return True

    def _scan(self) -> Scan | None:
        found: Scan = {}
        folders = [self._root]
        for folder in folders:
            with logging_failure("comparing the workspace", errnos=UNREACHABLE), os.scandir(folder) as entries:
                for entry in entries:
                    path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
                    is_closed = entry.name == ".git" or self._rules.is_hidden(path)
                    if is_closed or self._ignored.ignored_part(path, is_folder):
                        continue
                    if is_folder:
                        folders.append(path)
                    with logging_failure("comparing the workspace", errnos=UNREACHABLE):
                        found[path] = _scanned(path, entry.stat(follow_symlinks=False))
            if len(found) > MAX_FILES:
                return None
        for path in self._ignored.tracked - found.keys():
            if self._rules.is_in_workspace(path) and not self._rules.is_hidden(path):
                with logging_failure("comparing the workspace", errnos=UNREACHABLE):
                    found |= {path: _scanned(path, os.lstat(path))} if state_of(path) else {}
        return found

    def _copy_new(self, in_use: set[str]) -> None:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        present, free_bytes = set(os.listdir(self._folder)), self._max_bytes
        files = [(path, *found) for path, found in (self._before or {}).items() if stat.S_ISREG(found[0].mode)]
        for path, state, changed in sorted(files, key=lambda item: item[1].size):
            if state.size > _MAX_COPIED_BYTES or (free_bytes := free_bytes - state.size) < 0:
                break
            name = self._copies[path] = f"{state.inode}-{state.size}-{changed}"
            if name not in present:
                with (
                    logging_failure("comparing the workspace", errnos=UNREACHABLE),
                    SafePath(path) as entry,
                    entry.open() as source,
                ):
                    copy_file(source, f"{self._folder}/{name}", state.modified)
        for name in present - in_use - set(self._copies.values()):
            os.unlink(f"{self._folder}/{name}")
