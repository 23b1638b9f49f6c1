"""Hands freed memory back to the system."""

import ctypes

import trio

_TRIM_SECONDS = 5


async def keep_trimmed() -> None:
    """Calls malloc_trim every few seconds.

    glibc keeps the holes that many threads' buffers leave, so a busy daemon would otherwise seem to leak.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(_TRIM_SECONDS)
        await trio.to_thread.run_sync(trim, 0)
    await trio.sleep_forever()
