"""Chooses where a reply is made: in one of the daemon's threads, or in a worker process."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

import trio

from ctxboxd.runs.replies import MOST_TO_READ
from ctxboxd.support.errors import NeedsWorker
from ctxboxd.support.installation import was_upgraded
from ctxboxd.support.workers import WorkerPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Past this, making the reply would hold the daemon's interpreter for too long.
_LARGE_OUTPUT = 1 << 17


class ReplyWorkers:
    """Digests and patterns have a pool each, so that slow patterns can't hold up replies."""

    def __init__(self) -> None:
        self.digests = WorkerPool(min(os.cpu_count() or 1, 4))
        self.patterns = WorkerPool(4, share=3)

    @staticmethod
    def at_once(size: int, make: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        """Makes the reply in this thread, or gives None if it needs a worker."""
        MOST_TO_READ.set(_LARGE_OUTPUT)
        with suppress(NeedsWorker):
            return make(*arguments) if size <= _LARGE_OUTPUT else None
        return None

    async def digest(
        self, owner: str, size: int, make: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Makes the reply to `size` bytes of output."""
        if (
            size <= _LARGE_OUTPUT
            and (made := await trio.to_thread.run_sync(self.at_once, size, make, *arguments)) is not None
        ):
            return made
        # After an upgrade a worker would run the new code, and a finished job must not lose its reply to that.
        if await trio.to_thread.run_sync(was_upgraded):
            return await trio.to_thread.run_sync(make, *arguments)
        return await self.digests.run(make, *arguments, owner=owner)

    async def read(
        self, owner: str, is_heavy: bool, make: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        if is_heavy:
            return await self.patterns.run(make, *arguments, owner=owner)
        return await trio.to_thread.run_sync(make, *arguments)
