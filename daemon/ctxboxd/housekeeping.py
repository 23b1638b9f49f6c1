"""Keeps ctxbox's data within its limits on disk, frees it on request, and measures it for `doctor`.

Throughout, `data` is one project's folder among ctxbox's data. Call all but the async methods from a thread.
"""

import glob
import logging
import math
import os
import shlex
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import trio

from ctxboxd.config.scope import LASTING_TMP, OLD_OVERLAY, PRIVATE_HOME, TOOL_CACHE
from ctxboxd.index.library import Library
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.session import Sessions
from ctxboxd.jobs.shell.conversations import Shells
from ctxboxd.project import last_seen, project_key
from ctxboxd.sandbox.lasting_tmp import forget_copies
from ctxboxd.support.checks import Check
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.safe_path import SafePath, remove_tree, tree_of
from ctxboxd.support.text import counted, human_size

log = logging.getLogger(__name__)

_HOUR, _DAY = 3600, 86_400
_FIRST_PRUNE_SECONDS = 2
_MEASURE_SECONDS = _TMP_CHECK_SECONDS = 2
_MAX_MISSING_NAMED = 5
# What a few empty folders take.
_EMPTY_BYTES = 32 << 10

# These are glob patterns, relative to a project's folder.
_CACHES = (TOOL_CACHE, LASTING_TMP, f"{PRIVATE_HOME}/home%2F.cache")
# The rest of what jobs keep in HOME may be their only copy of something, so it goes only on request.
_TOOLS_STATE = (TOOL_CACHE, LASTING_TMP, PRIVATE_HOME, OLD_OVERLAY)
# Earlier releases kept copies of the workspace there, which nothing needs now.
_OBSOLETE = ("copies", "earlier")
_VECTOR_STORES = ("vectors-*.db",)
_CHANGED_BY_USE = ("runs", "log.jsonl", "knowledge.db", "knowledge.db-wal", "edits/log.jsonl", "plugin-data")
_REPORTED_KINDS = {
    "runs": ("runs",),
    "history": ("history",),
    "tool caches": _TOOLS_STATE,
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
    """Removes old runs, caches and vectors. What can't be rebuilt goes only when the user names its project."""

    def __init__(self, jobs: JobResources, sessions: Sessions, shells: Shells, library: Library) -> None:
        self._jobs = jobs
        self._sessions, self._shells = sessions, shells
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

    async def keep_tmp_trimmed(self) -> None:
        """Applies limits.tmpBytes to each checkout's /tmp, soon after a run has used it."""
        while True:
            await trio.sleep(_TMP_CHECK_SECONDS)
            for folder, data in list(self._jobs.used_tmp.items()):
                del self._jobs.used_tmp[folder]
                began = trio.current_time()
                with logging_failure("trimming a checkout's /tmp", (Refusal, FileNotFoundError)):
                    await trio.to_thread.run_sync(self._trim_tmp, folder, data)
                # A folder of very many files mustn't be measured all the time.
                await trio.sleep(20 * (trio.current_time() - began))

    def purge_caches(self, data: str) -> str:
        """Does `ctxbox purge --caches`, and returns what it removed, in words. None of the project's jobs may run."""
        vectors = self._unused_vectors(data, time.time())
        size = _disk_usage([*_matching(data, _TOOLS_STATE), *vectors]).bytes
        self._clear(data, _TOOLS_STATE)
        _remove(vectors)
        removed = ["the project's tool caches"]
        if vectors:
            removed.append("other models' vectors")
        return f"{', '.join(removed)} ({human_size(size)})"

    def purge_project(self, path: str) -> str:
        """Erases all the data of a project that is no longer at that path. Returns what it removed, in words."""
        data = f"{self._projects_dir}/{project_key(path)}"
        if os.path.lexists(path):
            raise Refusal(f"{path} is still there. To clear its data, run `ctxbox purge --all --caches` in it.")
        if not os.path.isdir(data):
            raise Refusal(f"ctxbox has no data of a project at {path}. `ctxbox doctor` lists the missing projects.")
        if self._is_busy(data):
            raise Refusal(f"A job or a session of {path} is still running, so nothing was removed.")
        size = _disk_usage([data]).bytes
        _remove([data, *(link for link, project in last_seen(self._projects_dir) if project == path)])
        return f"all data of {path} ({human_size(size)})"

    def disk_check(self, data: str) -> Check:
        """Returns `doctor`'s report on how much disk each kind of data takes."""
        deadline = time.monotonic() + _MEASURE_SECONDS
        missing = self._missing_projects()
        others = [folder for folder in self._all_projects() if folder not in (data, *missing.values())]
        groups = {
            "this project": [data],
            counted(len(others), "other project"): others,
            counted(len(missing), "missing project"): list(missing.values()),
        }
        lines = [
            f"{name}: {', '.join(_sizes_by_kind(folders, deadline))}" for name, folders in groups.items() if folders
        ]
        if models := _disk_usage([f"{self._scopes.paths.data}/models"]).bytes:
            lines.append(f"models: {human_size(models)}")
        lines.append("`ctxbox purge --caches` and `--runs` free this project's")
        for path in list(missing)[:_MAX_MISSING_NAMED]:
            lines.append(f"if {path} has gone for good: ctxbox purge --project {shlex.quote(path)}")
        return Check("disk", "ok", "\n".join(lines))

    def _prune_runs_and_wait(self) -> None:
        runs = self._runs
        runs.has_grown.clear()
        if doubt := runs.clock.doubt():
            log.warning("%s", doubt)
        try:
            limits = self._scopes.config.for_user().limits
            oldest = runs.clock.now() - limits.run_days * _DAY
            runs.prune(oldest, limits.run_bytes)
            self._jobs.history.trim(oldest, limits.run_bytes, limits.undo_bytes)
        except (OSError, Refusal) as error:
            log.warning("can't clear old runs: %s", error)
        runs.has_grown.wait(_HOUR)

    def _prune_caches(self) -> None:
        """Keeps the caches of the most recently used projects, as far as the limits allow."""
        limits = self._scopes.config.for_user().limits
        oldest = self._runs.clock.now() - limits.cache_days * _DAY
        last_uses = {data: _last_use(data) for data in self._all_projects()}
        total = 0
        for data, last_use in sorted(last_uses.items(), key=lambda item: -item[1]):
            # The newest vectors may be in use, though this daemon hasn't opened them yet.
            newest = max(map(os.path.getmtime, _matching(data, _VECTOR_STORES)), default=0)
            _remove([*self._unused_vectors(data, min(oldest, newest)), *_matching(data, _OBSOLETE)])

            measured_after, size = self._cache_sizes.get(data, (None, 0))
            if measured_after != last_use:
                size = _disk_usage(_matching(data, _CACHES)).bytes
            is_over_a_limit = last_use < oldest or total + size > limits.cache_bytes
            if size > _EMPTY_BYTES and is_over_a_limit and trio.from_thread.run(self._clear_if_unused, data):
                log.warning("cleared %s of caches in %s (limits.cacheBytes, limits.cacheDays)", human_size(size), data)
                size = 0
            self._cache_sizes[data] = last_use, size
            total += size

    async def _clear_if_unused(self, data: str) -> bool:
        async with self._jobs.caches.clearing(data, 0) as is_unused:
            if not is_unused or await trio.to_thread.run_sync(self._is_busy, data):
                return False
            await trio.to_thread.run_sync(self._clear, data, _CACHES)
            return True

    def _trim_tmp(self, folder: str, data: str) -> None:
        """Removes the oldest entries until the rest fit. A running job's newer ones stay, as it may be using them."""
        entries = sorted((entry.stat(follow_symlinks=False).st_ctime, entry.path) for entry in os.scandir(folder))
        sizes = {path: _disk_usage([path]).bytes for _, path in entries}
        excess = sum(sizes.values()) - self._scopes.config.for_user().limits.tmp_bytes
        # A shell's runs have no timeout and can last all day, but they have another /tmp.
        users = (run.record for run in self._runs.running(data) if run.record.timeout)
        in_use_since = min((record.started for record in users), default=time.time())
        for changed, path in entries:
            # An empty entry may be a mount point.
            if excess > 0 and changed < in_use_since and sizes[path] > os.lstat(folder).st_blksize:
                log.warning("removed %s, as its /tmp was over limits.tmpBytes", path)
                _remove_while_in_use(path)
                forget_copies(path)
                excess -= sizes[path]

    def _clear(self, data: str, names: Iterable[str]) -> None:
        self._jobs.standbys.discard_all()
        for top in _matching(data, names):
            _remove_while_in_use(top)
        _remove(_matching(data, _OBSOLETE))
        self._jobs.standbys.discard_all()  # One may have started meanwhile.

    def _unused_vectors(self, data: str, unused_since: float) -> list[str]:
        """Returns the files of the vectors of other models than the one in use."""
        in_use = self._library.vectors_in_use(data)
        files = []
        for store in _matching(data, _VECTOR_STORES):
            if store != in_use and os.path.getmtime(store) < unused_since:
                files += _matching(data, [f"{os.path.basename(store)}*"])
        return files

    def _is_busy(self, data: str) -> bool:
        has_shell = any(
            not shared.ended.is_set() for shell in self._shells.of_project(data) for shared in shell.sandboxes
        )
        return has_shell or bool(self._runs.running(data) or trio.from_thread.run_sync(self._sessions.of_project, data))

    def _all_projects(self) -> list[str]:
        return _matching(self._projects_dir, ["*"])

    def _missing_projects(self) -> dict[str, str]:
        """Returns the data of each project that isn't where it was. It may be renamed, or on an unplugged disk."""
        folders = {path: f"{self._projects_dir}/{project_key(path)}" for _, path in last_seen(self._projects_dir)}
        return {path: data for path, data in folders.items() if not os.path.lexists(path) and os.path.isdir(data)}


def _matching(folder: str, patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(folder)}/{pattern}")]


def _last_use(data: str) -> float:
    """Returns when a project was last used. Pruning its runs counts too, which only keeps its data longer."""
    return max(map(os.path.getmtime, _matching(data, _CHANGED_BY_USE)), default=0)


def _remove_while_in_use(top: str) -> None:
    """A running job may still be planting links there, so it is reached only by descriptor."""
    for ending, state in tree_of(top):
        if stat.S_ISDIR(state.mode) and state.mode & 0o700 != 0o700:
            with SafePath(top + ending) as folder:
                folder.chmod(0o700)
    with suppress(FileNotFoundError):
        (shutil.rmtree if stat.S_ISDIR(os.lstat(top).st_mode) else os.unlink)(top)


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
