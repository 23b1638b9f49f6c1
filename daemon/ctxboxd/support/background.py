"""Runs background work that no call waits for. A bug in it is logged, and never takes the daemon down."""

import ctypes
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
_RESTART_SECONDS = 5


async def run_logged(task: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
    """Runs a task, and logs any exception instead of raising it."""
    try:
        await task(*arguments)
    except Exception:
        log.exception("background work failed")


async def run_forever(task: Callable[[], Awaitable[object]]) -> None:
    """Runs a task for as long as the daemon lives, and starts it again if it ends."""
    while True:
        await run_logged(task)
        await trio.sleep(_RESTART_SECONDS)


_TRIM_SECONDS = 5


async def trim_heap_periodically() -> None:
    """Calls malloc_trim every few seconds.

    glibc keeps the holes that many threads' buffers leave, so a busy daemon would otherwise seem to leak.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(_TRIM_SECONDS)
        await trio.to_thread.run_sync(trim, 0)
    await trio.sleep_forever()
