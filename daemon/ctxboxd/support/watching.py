"""Calls back when a few folders change, such as that of the settings. The set of folders can change over time."""

import logging
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio
import watchfiles

from ctxboxd.support.background import run_logged

log = logging.getLogger(__name__)

# How long to wait before watching again, after a lasting failure and after a passing one.
_RETRY_SECONDS, _QUICK_RETRY_SECONDS = 30, 0.5


def _changes(folders: frozenset[str], stop: threading.Event) -> Iterator[set[tuple[watchfiles.Change, str]]]:
    """Yields the changes, or none, a few times a second. Call this from a thread."""
    # watchfiles' own ignore_permission_denied would also hide that the system is out of watches.
    usable: dict[str, list[str]] = {}
    for folder in (folder for folder in folders if os.path.isdir(folder) and os.access(folder, os.R_OK)):
        # FSEvents reports real paths, and many folders on PATH are links.
        usable.setdefault(os.path.realpath(folder), []).append(folder)
    if not usable:
        return

    def as_named(path: str) -> list[str]:
        parent, name = os.path.split(path)
        return [*usable.get(path, ()), *(f"{folder}/{name}" for folder in usable.get(parent, ()))]

    for changes in watchfiles.watch(
        *usable,
        watch_filter=None,
        recursive=False,
        debounce=300,
        step=100,
        rust_timeout=300,
        yield_on_timeout=True,
        stop_event=stop,
        ignore_permission_denied=False,
        # On WSL it would poll, which costs all the time and misses a second edit within a second.
        force_polling=False,
    ):
        yield {(kind, named) for kind, path in changes for named in as_named(path)}


class FolderWatcher:
    """Calls `on_change` with the paths that changed directly inside the watched folders.

    A notification can be late or lost, so nothing that protects the user may depend on one.
    """

    def __init__(self, on_change: Callable[[set[str]], Awaitable[None]]) -> None:
        self._on_change = on_change
        self._folders: frozenset[str] = frozenset()
        self._restart = trio.Event()
        self._has_warned = False

    def watch(self, folders: Iterable[str]) -> None:
        """Replaces the set of folders that are watched."""
        if (wanted := frozenset(folders)) != self._folders:
            self._folders = wanted
            self._restart.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                self._restart, stop = trio.Event(), threading.Event()
                nursery.start_soon(run_logged, self._watch_until_stopped, self._folders, stop, nursery)
                try:
                    await self._restart.wait()
                finally:
                    stop.set()

    async def _watch_until_stopped(self, folders: frozenset[str], stop: threading.Event, nursery: trio.Nursery) -> None:
        def forward_changes() -> None:
            for changes in _changes(folders, stop):
                # A folder that is removed loses its watch, even if it is made again at once.
                if any(kind == watchfiles.Change.deleted and path in folders for kind, path in changes):
                    trio.from_thread.run_sync(lambda: self._restart.set())
                if paths := {path for _, path in changes}:
                    trio.from_thread.run_sync(nursery.start_soon, run_logged, self._on_change, paths)

        # The thread has its own limiter, because it is held for as long as the watch lasts.
        limiter = trio.CapacityLimiter(1)
        while not stop.is_set():
            try:
                return await trio.to_thread.run_sync(forward_changes, abandon_on_cancel=True, limiter=limiter)
            except FileNotFoundError:
                await trio.sleep(_QUICK_RETRY_SECONDS)  # A folder was removed just before its watch began.
            except (OSError, RuntimeError, ValueError) as error:
                if "decode path" in str(error):  # watchfiles gives up at a name that isn't UTF-8.
                    await trio.sleep(_QUICK_RETRY_SECONDS)
                    continue
                if not self._has_warned and not stop.is_set():
                    log.warning("can't watch files: %s", error)
                    self._has_warned = True
                await trio.sleep(_RETRY_SECONDS)
