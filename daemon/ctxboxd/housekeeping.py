"""Keeps ctxbox's data within its limits on disk, frees it on request, and measures it for `doctor`.

Throughout, `data` is one project's folder among ctxbox's data. Call all but the async methods from a thread.
"""

import glob
import logging
import math
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import trio

from ctxboxd.config.scope import TOOL_CACHE, TOOL_STATE
from ctxboxd.index.library import Library
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.session import Sessions
from ctxboxd.project import last_seen, project_key
from ctxboxd.support.checks import Check
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.safe_path import SafePath, remove_tree, tree_of
from ctxboxd.support.text import counted, human_size

log = logging.getLogger(__name__)

_HOUR, _DAY = 3600, 86_400
_FIRST_PRUNE_SECONDS = 2
_MEASURE_SECONDS = 2
_MOUNT_FOLDERS = ("/mnt", "/media", "/run/media", "/Volumes", "/net")
# What a few empty folders take.
_EMPTY_BYTES = 32 << 10

# These are glob patterns, relative to a project's folder.
_COPIES = ("copies", "earlier")
_CACHES = (TOOL_CACHE, TOOL_STATE, *_COPIES)
_VECTOR_STORES = ("vectors-*.db",)
_CHANGED_BY_USE = ("runs", "log.jsonl", "knowledge.db", "knowledge.db-wal", "edits/log.jsonl", "plugin-data")
_REPORTED_KINDS = {
    "runs": ("runs",),
    "of which for undo": ("runs/*/changes",),
    "tool caches": (TOOL_CACHE, TOOL_STATE),
    "copies for comparing": _COPIES,
    "index": ("knowledge.db*",),
    "vectors": ("vectors-*",),
    "scripts' files": ("plugin-data",),
}
_REPORTED_IF_EMPTY = ("runs", "tool caches")


class _DiskUsage(NamedTuple):
    bytes: int
    # False if time ran out, so that the size is only a lower bound.
    is_complete: bool


class Housekeeper:
    """Removes old runs, caches and vectors, and the data of projects that have been deleted."""

    def __init__(self, jobs: JobResources, sessions: Sessions, library: Library) -> None:
        self._jobs = jobs
        self._sessions = sessions
        self._library = library
        self._scopes = jobs.scopes
        self._runs = jobs.runs
        self._projects_dir = jobs.scopes.paths.projects
        # Each project's last use and the bytes of its caches then, so that an idle one isn't measured again.
        self._cache_sizes: dict[str, tuple[float, int]] = {}

    async def keep_runs_pruned(self) -> None:
        """Applies limits.runDays and limits.runBytes each hour, and sooner once much output has been stored."""
        while True:
            # The thread also does the waiting, so it mustn't be one of those that calls share.
            await trio.to_thread.run_sync(
                self._prune_runs_and_wait, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )

    async def keep_caches_pruned(self) -> None:
        """Applies limits.cacheDays and limits.cacheBytes each hour."""
        await trio.sleep(_FIRST_PRUNE_SECONDS)
        while True:
            await trio.to_thread.run_sync(self._scopes.finder.forget_idle, abandon_on_cancel=True)
            try:
                await trio.to_thread.run_sync(self._prune_caches, abandon_on_cancel=True)
            except (OSError, Refusal) as error:
                log.warning("can't clear old caches: %s", error)
            await trio.sleep(_HOUR)

    def purge_caches(self, data: str) -> str:
        """Does `ctxbox purge --caches`, and returns what it removed, in words. None of the project's jobs may run."""
        vectors = self._unused_vectors(data, time.time())
        deleted = list(self._deleted_projects().values())
        size = _disk_usage([*_matching(data, _CACHES), *vectors, *deleted]).bytes
        self._clear_caches(data)
        _remove(vectors)
        removed = ["the project's tool caches"]
        if vectors:
            removed.append("other models' vectors")
        if count := self._remove_deleted_projects(time.time()):
            removed.append(f"the data of {counted(count, 'deleted project')}")
        return f"{', '.join(removed)} ({human_size(size)})"

    def disk_check(self, data: str) -> Check:
        """Returns `doctor`'s report on how much disk each kind of data takes."""
        deadline = time.monotonic() + _MEASURE_SECONDS
        deleted = list(filter(os.path.isdir, set(self._deleted_projects().values())))
        others = [folder for folder in self._all_projects() if folder not in (data, *deleted)]
        groups = {
            "this project": [data],
            counted(len(others), "other project"): others,
            counted(len(deleted), "deleted project"): deleted,
        }
        lines = [
            f"{name}: {', '.join(_sizes_by_kind(folders, deadline))}" for name, folders in groups.items() if folders
        ]
        if models := _disk_usage([f"{self._scopes.paths.data}/models"]).bytes:
            lines.append(f"models: {human_size(models)}")
        lines.append("`ctxbox purge --caches` and `--runs` free this project's")
        return Check("disk", "ok", "\n".join(lines))

    def _prune_runs_and_wait(self) -> None:
        runs = self._runs
        runs.has_grown.clear()
        if doubt := runs.clock.doubt():
            log.warning("%s", doubt)
        try:
            limits = self._scopes.config.for_user().limits
            runs.prune(runs.clock.now() - limits.run_days * _DAY, limits.run_bytes)
        except (OSError, Refusal) as error:
            log.warning("can't clear old runs: %s", error)
        runs.has_grown.wait(_HOUR)

    def _prune_caches(self) -> None:
        """Keeps the caches of the most recently used projects, as far as the limits allow."""
        limits = self._scopes.config.for_user().limits
        oldest = self._runs.clock.now() - limits.cache_days * _DAY
        self._remove_deleted_projects(oldest)
        last_uses = {data: _last_use(data) for data in self._all_projects()}
        total = 0
        for data, last_use in sorted(last_uses.items(), key=lambda item: -item[1]):
            # The newest vectors may be in use, though this daemon hasn't opened them yet.
            newest = max(map(os.path.getmtime, _matching(data, _VECTOR_STORES)), default=0)
            _remove(self._unused_vectors(data, min(oldest, newest)))

            measured_after, size = self._cache_sizes.get(data, (None, 0))
            if measured_after != last_use:
                size = _disk_usage(_matching(data, _CACHES)).bytes
            is_over_a_limit = last_use < oldest or total + size > limits.cache_bytes
            if size > _EMPTY_BYTES and is_over_a_limit and not self._is_busy(data):
                log.warning("cleared %s of caches in %s (limits.cacheBytes, limits.cacheDays)", human_size(size), data)
                self._clear_caches(data)
                size = 0
            self._cache_sizes[data] = last_use, size
            total += size

    def _clear_caches(self, data: str) -> None:
        with (layer := self._jobs.preparer.overlays.layer(f"{data}/{TOOL_STATE}")).lock:
            layer.clear()
        # A running job may still be planting links in the cache, so it is reached only by descriptor.
        for ending, state in tree_of(cache := f"{data}/{TOOL_CACHE}"):
            if stat.S_ISDIR(state.mode) and state.mode & 0o700 != 0o700:
                with SafePath(cache + ending) as folder:
                    folder.chmod(0o700)
        with suppress(FileNotFoundError):
            shutil.rmtree(cache)
        with self._jobs.history.comparisons.lock:
            _remove(_matching(data, _COPIES))

    def _unused_vectors(self, data: str, unused_since: float) -> list[str]:
        """Returns the files of the vectors of other models than the one in use."""
        in_use = self._library.vectors_in_use(data)
        files = []
        for store in _matching(data, _VECTOR_STORES):
            if store != in_use and os.path.getmtime(store) < unused_since:
                files += _matching(data, [f"{os.path.basename(store)}*"])
        return files

    def _is_busy(self, data: str) -> bool:
        return bool(self._runs.running(data) or trio.from_thread.run_sync(self._sessions.of_project, data))

    def _all_projects(self) -> list[str]:
        return _matching(self._projects_dir, ["*"])

    def _deleted_projects(self) -> dict[str, str]:
        """Returns the data of each deleted project by its link in `seen/`. An unplugged disk doesn't count."""
        deleted = {}
        for link, project in last_seen(self._projects_dir):
            parent = os.path.dirname(project)
            with logging_failure("looking for a deleted project", expected=UNREADABLE):
                # If the parent is gone too, listing it raises, and the project is kept.
                if not os.path.lexists(project) and (os.listdir(parent) or not parent.startswith(_MOUNT_FOLDERS)):
                    deleted[link] = f"{self._projects_dir}/{project_key(project)}"
        return deleted

    def _remove_deleted_projects(self, unused_since: float) -> int:
        """Returns the number of projects whose data it removed."""
        count = 0
        for link, data in self._deleted_projects().items():
            if _last_use(data) < unused_since and not self._is_busy(data):
                if os.path.isdir(data):
                    count += 1
                _remove([data, link])
        return count


def _matching(folder: str, patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(folder)}/{pattern}")]


def _last_use(data: str) -> float:
    """Returns when a project was last used. Pruning its runs counts too, which only keeps its data longer."""
    return max(map(os.path.getmtime, _matching(data, _CHANGED_BY_USE)), default=0)


def _remove(paths: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                remove_tree(path)
            else:
                os.unlink(path)


def _disk_usage(paths: Iterable[str], deadline: float = math.inf) -> _DiskUsage:
    """Measures files and folders as `du` does: it follows no symlink, and counts a hard-linked file once."""
    pending = list(paths)
    hard_linked: set[int] = set()
    blocks = 0
    while pending and time.monotonic() < deadline:
        with logging_failure("measuring ctxbox's data", expected=UNREADABLE):
            status = os.lstat(path := pending.pop())
            if status.st_nlink == 1 or status.st_ino not in hard_linked:
                blocks += status.st_blocks
            if stat.S_ISDIR(status.st_mode):
                pending += (f"{path}/{name}" for name in os.listdir(path))
            elif status.st_nlink > 1:
                hard_linked.add(status.st_ino)
    return _DiskUsage(blocks * 512, is_complete=not pending)


def _sizes_by_kind(projects: list[str], deadline: float) -> Iterator[str]:
    """Yields phrases such as "runs 2.1 MB". Each kind gets a moment, even after the deadline."""
    for kind, patterns in _REPORTED_KINDS.items():
        paths = [path for data in projects for path in _matching(data, patterns)]
        usage = _disk_usage(paths, max(deadline, time.monotonic() + 0.05))
        if not usage.is_complete:
            yield f"{kind} over {human_size(usage.bytes)}"
        elif usage.bytes > _EMPTY_BYTES or kind in _REPORTED_IF_EMPTY:
            yield f"{kind} {human_size(usage.bytes)}"
