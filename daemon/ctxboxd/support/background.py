"""Runs background work that no call waits for. A bug in it is logged, and never takes the daemon down."""

import ctypes
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
_RESTART_SECONDS = 5
_TRIM_SECONDS = 5
_SLOW_THREAD_SECONDS, _MAX_SLOW_THREADS = 0.25, 256


async def run_logged(task: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
    try:
        await task(*arguments)
    except Exception:
        log.exception("background work failed")


async def run_forever(task: Callable[[], Awaitable[object]]) -> None:
    """Runs a task for as long as the daemon lives, and starts it again if it ends."""
    while True:
        await run_logged(task)
        await trio.sleep(_RESTART_SECONDS)


async def make_way_for_quick_threads(threads: trio.CapacityLimiter) -> None:
    """Stops counting a thread against the limit once it has proved slow, so that quick work needn't wait for it."""
    usual = threads.total_tokens
    earlier: set[object] = set()
    try:
        while True:
            # A task that takes one thread after another counts as slow too.
            busy = set[object](threads.statistics().borrowers)
            threads.total_tokens = usual + min(len(busy & earlier), _MAX_SLOW_THREADS)
            earlier = busy
            await trio.sleep(_SLOW_THREAD_SECONDS)
    finally:
        threads.total_tokens = usual


async def trim_heap_periodically() -> None:
    """Frees the holes that glibc keeps after many threads' buffers, or a busy daemon would seem to leak."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(_TRIM_SECONDS)
        await trio.to_thread.run_sync(trim, 0)
    await trio.sleep_forever()
