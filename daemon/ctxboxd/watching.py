"""File change notifications for a set of folders that changes over time."""

import logging
import os
from collections.abc import Awaitable, Callable, Iterable

import trio
import watchfiles

log = logging.getLogger(__name__)


class FolderWatcher:
    """Calls `on_change` with the paths that changed directly inside the watched folders.

    A notification can be late or lost, so nothing that protects the user may depend on one.
    """

    def __init__(self, on_change: Callable[[set[str]], Awaitable[None]]) -> None:
        self._on_change = on_change
        self._folders: frozenset[str] = frozenset()
        self._replaced = trio.Event()
        self.problem: str | None = None

    def watch(self, folders: Iterable[str]) -> None:
        if (wanted := frozenset(folders)) != self._folders:
            self._folders = wanted
            self._replaced.set()

    async def run(self) -> None:
        while True:
            self._replaced = trio.Event()
            folders = await trio.to_thread.run_sync(list, filter(os.path.isdir, self._folders))
            try:
                if folders:
                    await self._follow(folders)
                await self._replaced.wait()
            except (OSError, RuntimeError) as error:
                if self.problem is None:
                    log.warning("can't watch files: %s", error)
                self.problem = str(error)
                with trio.move_on_after(30):
                    await self._replaced.wait()

    async def _follow(self, folders: list[str]) -> None:
        async for changes in watchfiles.awatch(
            *folders,
            watch_filter=None,
            recursive=False,
            debounce=300,
            step=100,
            stop_event=self._replaced,
            ignore_permission_denied=True,
        ):
            self.problem = None
            await self._on_change({path for _, path in changes})
