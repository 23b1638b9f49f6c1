"""Background work that no call waits for. A bug in it is logged, and never takes the daemon down."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
_RESTART_SECONDS = 5


async def logging_errors(chore: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
    try:
        await chore(*arguments)
    except Exception:
        log.exception("background work failed")


async def restarting(chore: Callable[[], Awaitable[object]]) -> None:
    """Runs a chore for as long as the daemon lives, and starts it again if it ends."""
    while True:
        await logging_errors(chore)
        await trio.sleep(_RESTART_SECONDS)
