"""Decides when old runs are cleared away."""

import logging

import trio

from ctxboxd.config.store import ConfigStore
from ctxboxd.runs.store import RunStore
from ctxboxd.support.errors import Refusal

log = logging.getLogger(__name__)

_HOUR, _DAY = 3600, 86_400


async def keep_pruned(runs: RunStore, config: ConfigStore) -> None:
    def prune_and_wait() -> None:
        runs.has_grown.clear()
        if doubt := runs.clock.doubt():
            log.warning("%s", doubt)
        try:
            limits = config.for_user().limits
            runs.prune(runs.clock.now() - limits.run_days * _DAY, limits.run_bytes)
        except (OSError, Refusal) as error:
            log.warning("can't clear old runs: %s", error)
        runs.has_grown.wait(_HOUR)

    while True:
        # The thread is held for good, so it mustn't be one of those that calls share.
        await trio.to_thread.run_sync(prune_and_wait, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))
