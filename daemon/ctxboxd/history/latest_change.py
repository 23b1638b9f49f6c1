"""Finds when someone other than a running job last changed its checkout's files. Call these from a thread.

A file's own time says when it was written. A deletion leaves no such trace, so the folders' listings are remembered.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.history.backups import KNOWN_TO_GIT
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.record_import import last_written_by_job
from ctxboxd.history.report import hidden_by
from ctxboxd.runs.record import CHANGES_FOLDER, StoredRun
from ctxboxd.runs.waiting import FileChange
from ctxboxd.support.caches import is_log
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import UNREACHABLE

# A folder can change again within one tick of its disk's clock, so a listing this young is not reused.
_TICK_NS = 50_000_000
# Without a record of the job's writes, those this soon after its output are taken for its own.
_OWN_WRITE_NS = 500_000_000


class _Listing(NamedTuple):
    # The folder's time, or 0 if it must be listed again.
    changed: int
    # The names are joined by slashes, which takes a fraction of a list's memory.
    joined_files: str
    subfolders: list[str]

    @property
    def files(self) -> list[str]:
        return self.joined_files.split("/") if self.joined_files else []


class ProjectFiles:
    """The files of one running job's checkout, without the folders that are ignored or rebuildable."""

    def __init__(self, scope: Scope, run: StoredRun, is_recorded: bool) -> None:
        """`is_recorded` says whether the job's supervisor keeps a record of its writes."""
        self._scope, self._run, self._is_recorded = scope, run, is_recorded
        self._root = scope.workspace.root
        self._listings: dict[str, _Listing] = {}
        # When each file that was listed once was found to have gone, by its folder's time.
        self._deleted: dict[str, int] = {}
        self._lock = threading.Lock()

    def list_again(self) -> None:
        """Lists the folders that have changed, and notes which files have gone."""
        kinds, waiting = FileKinds(self._root, self._scope.caller), [self._root]
        with self._lock:
            for folder in waiting:
                with logging_failure("listing a project's folder", errnos=UNREACHABLE):
                    changed = os.lstat(folder).st_ctime_ns
                    if folder not in self._listings or self._listings[folder].changed != changed:
                        self._replace(folder, _listing_of(folder, changed, kinds), changed)
                    waiting += self._listings[folder].subfolders

    def latest_change(self, printed: int) -> FileChange | None:
        """Returns the latest change by someone else after the time `printed`, if there is one."""
        self.list_again()
        since = printed if self._is_recorded else printed + _OWN_WRITE_NS
        with self._lock:
            changes = [*self._written_since(since), *((at, path) for path, at in self._deleted.items() if at > since)]
        if not changes:
            return None
        own = last_written_by_job(f"{self._run.folder}/{CHANGES_FOLDER}")
        kinds, now = FileKinds(self._root, self._scope.caller), time.time_ns()
        for at, path in sorted(changes, reverse=True):
            # A network drive's clock may be ahead, and no output could come after such a time.
            if at <= now and path not in own and self._counts(path, kinds):
                is_hidden = hidden_by(self._scope.config.policy)(path)
                return FileChange(at, "a hidden file" if is_hidden else os.path.relpath(path, self._root))
        return None

    def _counts(self, path: str, kinds: FileKinds) -> bool:
        if kinds.kind(path) != "project":
            return False
        # Source code may lie in a folder called `log`.
        return not is_log(path.removeprefix(self._root)) or kinds.rank(path) == KNOWN_TO_GIT

    def _written_since(self, since: int) -> Iterator[tuple[int, str]]:
        for folder, listing in self._listings.items():
            for name in listing.files:
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    # Unlike the time of modification, this one also moves with `mv` and `cp -p`.
                    if (at := os.lstat(path := f"{folder}/{name}").st_ctime_ns) > since:
                        yield at, path

    def _replace(self, folder: str, new: _Listing | None, at: int) -> None:
        """Stores a folder's listing, or None for a folder that has gone. What it no longer has went at that time."""
        if old := self._listings.pop(folder, None):
            for name in set(old.files).difference(new.files if new else ()):
                self._deleted[f"{folder}/{name}"] = at
            for subfolder in set(old.subfolders).difference(new.subfolders if new else ()):
                self._replace(subfolder, None, at)
        if new:
            self._listings[folder] = new


def _listing_of(folder: str, changed: int, kinds: FileKinds) -> _Listing:
    is_settled = time.time_ns() - changed > _TICK_NS
    files, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                files.append(entry.name)
            elif kinds.kind(entry.path, is_folder=True) == "project":
                subfolders.append(entry.path)
    return _Listing(changed if is_settled else 0, "/".join(files), subfolders)
