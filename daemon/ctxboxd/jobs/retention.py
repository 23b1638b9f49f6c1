"""Decides when old runs are cleared away."""

import logging
import time

import trio

from ctxboxd.config.store import ConfigStore
from ctxboxd.errors import Refusal
from ctxboxd.runs.store import RunStore

log = logging.getLogger(__name__)

_HOUR, _DAY = 3600, 86_400
# What a run's folder and files take on disk, however little it printed.
_OVERHEAD = 12 << 10


class Retention:
    def __init__(self, runs: RunStore, config: ConfigStore) -> None:
        self._runs = runs
        self._config = config
        self._written = 0
        self._due = trio.Event()

    def note_run(self, size: int, most_bytes: int) -> None:
        self._written += size + _OVERHEAD
        if self._written > most_bytes // 16:
            self._due.set()

    async def run(self) -> None:
        offset = time.time() - time.monotonic()
        while True:
            self._written, self._due = 0, trio.Event()
            # A clock that has just leapt may be wrong, so age counts again only in the next round.
            previous, offset = offset, time.time() - time.monotonic()
            try:
                await trio.to_thread.run_sync(self._prune, offset - previous < _DAY, abandon_on_cancel=True)
            except (OSError, Refusal) as error:
                log.warning("can't clear old runs: %s", error)
            with trio.move_on_after(_HOUR):
                await self._due.wait()

    def _prune(self, by_age: bool) -> None:
        limits = self._config.for_user().limits
        self._runs.prune(time.time() - limits.run_days * _DAY if by_age else 0, limits.run_bytes)
