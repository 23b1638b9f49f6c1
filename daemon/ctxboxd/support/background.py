"""Runs background work that no call waits for. A bug in it is logged, and never takes the daemon down."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
_RESTART_SECONDS = 5


async def logging_errors(task: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
    """Runs a task, and logs any exception instead of raising it."""
    try:
        await task(*arguments)
    except Exception:
        log.exception("background work failed")


async def restarting(task: Callable[[], Awaitable[object]]) -> None:
    """Runs a task for as long as the daemon lives, and starts it again if it ends."""
    while True:
        await logging_errors(task)
        await trio.sleep(_RESTART_SECONDS)
