"""File change notifications for a set of folders that changes over time."""

import logging
import os
import threading
from collections.abc import Awaitable, Callable, Iterable

import trio
import watchfiles

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


class FolderWatcher:
    """Calls `on_change` with the paths that changed directly inside the watched folders.

    A notification can be late or lost, so nothing that protects the user may depend on one.
    """

    def __init__(
        self, on_change: Callable[[set[str]], Awaitable[None]], on_start: Callable[[], None] = lambda: None
    ) -> None:
        """`on_start` is called once a new set of folders is being watched."""
        self._on_change = on_change
        self._on_start = on_start
        self._folders: frozenset[str] = frozenset()
        self._replaced = trio.Event()
        self.problem: str | None = None

    def watch(self, folders: Iterable[str]) -> None:
        if (wanted := frozenset(folders)) != self._folders:
            self._folders = wanted
            self._replaced.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                self._replaced, stop = trio.Event(), threading.Event()
                nursery.start_soon(self._keep_following, self._folders, stop, nursery)
                try:
                    await self._replaced.wait()
                finally:
                    stop.set()

    async def _keep_following(
        self, folders: frozenset[str], stop: threading.Event, nursery: trio.Nursery
    ) -> None:
        def follow() -> None:
            if not (present := [folder for folder in folders if os.path.isdir(folder)]):
                return
            started = False
            for changes in watchfiles.watch(
                *present,
                watch_filter=None,
                recursive=False,
                debounce=300,
                step=100,
                rust_timeout=300,
                yield_on_timeout=True,
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                if not started:
                    started, self.problem = True, None
                    trio.from_thread.run_sync(self._on_start)
                if changes:
                    trio.from_thread.run_sync(
                        nursery.start_soon, self._on_change, {path for _, path in changes}
                    )

        while not stop.is_set():
            try:
                # Its own limiter: this thread is held for as long as the watch lasts.
                return await trio.to_thread.run_sync(
                    follow, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                )
            except (OSError, RuntimeError, ValueError) as error:
                if self.problem is None:
                    log.warning("can't watch files: %s", error)
                self.problem = str(error)
                await trio.sleep(_RETRY_SECONDS)
