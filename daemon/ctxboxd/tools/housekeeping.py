"""Keeps ctxbox's data within its bounds, and frees it on request."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.jobs.tool_state import clear_tool_state
from ctxboxd.runs import disk
from ctxboxd.support.checks import Check
from ctxboxd.support.errors import Refusal
from ctxboxd.support.safe_path import remove_tree
from ctxboxd.support.text import counted, human_size
from ctxboxd.tools.operation import Services

log = logging.getLogger(__name__)

_FIRST_SECONDS, _HOUR, _DAY, _MEASURE_SECONDS = 2, 3600, 86_400, 2
# What a few empty folders take.
_EMPTY = 32 << 10


def _is_busy(services: Services, data: str) -> bool:
    return bool(services.runs.running(data) or trio.from_thread.run_sync(services.sessions.of_project, data))


def _remove(paths: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            (remove_tree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def clear_caches(services: Services, data: str) -> None:
    """Call this from a thread, and only while none of the project's jobs runs."""
    clear_tool_state(services.jobs.preparer.overlays, data)
    with services.jobs.history.comparisons.lock:
        _remove(disk.entries(data, disk.KINDS["copies for comparing"]))


def old_vectors(services: Services, data: str, unused_since: float) -> list[str]:
    """Those of other models than the one in use. Call this from a thread."""
    in_use = services.library.vectors_in_use(data)
    stores = (path for path in disk.entries(data, ["vectors-*.db"]) if path != in_use)
    old = (path for path in stores if os.path.getmtime(path) < unused_since)
    return [path for store in old for path in disk.entries(data, [f"{os.path.basename(store)}*"])]


def forget_deleted_projects(services: Services, unused_since: float) -> int:
    """Gives how many there were. Call this from a thread."""
    count = 0
    for data, link in disk.of_deleted_projects(services.scopes.paths.projects):
        if disk.last_use(data) < unused_since and not _is_busy(services, data):
            count += os.path.isdir(data)
            _remove([data, link])
    return count


def free(services: Services, data: str) -> str:
    """For `purge --caches`. Call this from a thread."""
    top = services.scopes.paths.projects
    vectors, deleted = (
        old_vectors(services, data, time.time()),
        [path for path, _ in disk.of_deleted_projects(top)],
    )
    caches = disk.entries(data, disk.CACHES)
    size = disk.size_of([*caches, *vectors, *deleted]).bytes
    clear_caches(services, data)
    _remove(vectors)
    count = forget_deleted_projects(services, time.time())
    others = ", other models' vectors" * bool(
        vectors
    ) + f", the data of {counted(count, 'deleted project')}" * bool(count)
    return f"the project's tool caches{others} ({human_size(size)})"


def _bound(services: Services, limits: Limits, sizes: dict[str, tuple[float, int]]) -> None:
    """`sizes` remembers each project's caches with its last use, so that an idle one isn't walked again."""
    oldest = services.runs.clock.now() - limits.cache_days * _DAY
    forget_deleted_projects(services, oldest)
    uses, total = {data: disk.last_use(data) for data in disk.projects_in(services.scopes.paths.projects)}, 0
    for data in sorted(uses, key=lambda each: -uses[each]):
        # The newest vectors may be in use, though this daemon hasn't opened them yet.
        newest = max(map(os.path.getmtime, disk.entries(data, ["vectors-*.db"])), default=0)
        _remove(old_vectors(services, data, min(oldest, newest)))
        if sizes.get(data, (None,))[0] != uses[data]:
            caches = disk.entries(data, disk.CACHES)
            sizes[data] = uses[data], disk.size_of(caches).bytes
        is_over = uses[data] < oldest or total + sizes[data][1] > limits.cache_bytes
        if sizes[data][1] > _EMPTY and is_over and not _is_busy(services, data):
            log.warning(
                "cleared %s of caches in %s (limits.cacheBytes, limits.cacheDays)",
                human_size(sizes[data][1]),
                data,
            )
            clear_caches(services, data)
            sizes[data] = uses[data], 0
        total += sizes[data][1]


async def keep_bounded(services: Services) -> None:
    sizes: dict[str, tuple[float, int]] = {}

    def work() -> None:
        services.scopes.finder.forget_idle()
        try:
            _bound(services, services.scopes.config.for_user().limits, sizes)
        except (OSError, Refusal) as error:
            log.warning("can't clear old caches: %s", error)

    await trio.sleep(_FIRST_SECONDS)
    while True:
        await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        await trio.sleep(_HOUR)


def _sizes(folders: list[str], deadline: float) -> Iterator[str]:
    def worded(name: str, paths: list[str]) -> Iterator[str]:
        size, is_whole = disk.size_of(paths, max(deadline, time.monotonic() + 0.05))
        if size > _EMPTY or not is_whole or name in ("runs", "tool caches"):
            yield f"{name} {'' if is_whole else 'over '}{human_size(size)}"

    for name, patterns in disk.KINDS.items():
        yield from worded(name, [path for data in folders for path in disk.entries(data, patterns)])
        if name == "runs":
            yield from worded(
                "of which for undo",
                [path for data in folders for path in disk.entries(data, ["runs/*/changes"])],
            )


def disk_check(services: Services, data: str) -> Check:
    """Call this from a thread."""
    paths, deadline = services.scopes.paths, time.monotonic() + _MEASURE_SECONDS
    deleted = [*{path for path, _ in disk.of_deleted_projects(paths.projects) if os.path.isdir(path)}]
    others = [path for path in disk.projects_in(paths.projects) if path not in (data, *deleted)]
    groups = {
        "this project": [data],
        counted(len(others), "other project"): others,
        counted(len(deleted), "deleted project"): deleted,
    }
    lines = [f"{name}: {', '.join(_sizes(folders, deadline))}" for name, folders in groups.items() if folders]
    if models := disk.size_of(disk.entries(paths.data, ["models"])).bytes:
        lines.append(f"models: {human_size(models)}")
    return Check(
        "disk", "ok", "\n".join([*lines, "`ctxbox purge --caches` and `--runs` free this project's"])
    )
