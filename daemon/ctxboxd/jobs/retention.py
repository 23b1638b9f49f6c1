"""Decides when old runs are cleared away."""

import logging
import sys
import time

import trio

from ctxboxd.config.store import ConfigStore
from ctxboxd.errors import Refusal
from ctxboxd.runs.store import RunStore

log = logging.getLogger(__name__)

_HOUR, _DAY = 3600, 86_400
# What a run's folder and files take on disk, however little it printed.
_OVERHEAD = 12 << 10


def _uptime() -> float:
    """Unlike time.monotonic, it goes on while the machine sleeps."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class WaryClock:
    """A clock that has just leapt may be wrong, so a leap of over a day is believed only a day later."""

    def __init__(self) -> None:
        self._offset = time.time() - _uptime()
        self._doubted_since: float | None = None

    def doubt(self) -> str | None:
        """What to tell the user, while a leap is not yet believed."""
        uptime = _uptime()
        leap = time.time() - uptime - self._offset
        if abs(leap) < _DAY or uptime - (self._doubted_since or uptime) > _DAY:
            self._offset, self._doubted_since = self._offset + leap, None
            return None
        self._doubted_since = self._doubted_since or uptime
        return (
            f"the clock jumped {abs(leap) / _DAY:,.0f} days {'ahead' if leap > 0 else 'back'}; for a day, "
            "kept runs age by the earlier of the two times. If the jump is a mistake, correct the clock"
        )

    def now(self) -> float:
        return min(time.time(), _uptime() + self._offset)


class Retention:
    def __init__(self, runs: RunStore, config: ConfigStore, clock: WaryClock) -> None:
        self._runs = runs
        self._config = config
        self._clock = clock
        self._written = 0
        self._due = trio.Event()

    def note_run(self, size: int, most_bytes: int) -> None:
        self._written += size + _OVERHEAD
        if self._written > most_bytes // 16:
            self._due.set()

    async def run(self) -> None:
        while True:
            self._written, self._due = 0, trio.Event()
            if doubt := self._clock.doubt():
                log.warning("%s", doubt)
            try:
                await trio.to_thread.run_sync(self._prune, self._clock.now(), abandon_on_cancel=True)
            except (OSError, Refusal) as error:
                log.warning("can't clear old runs: %s", error)
            with trio.move_on_after(_HOUR):
                await self._due.wait()

    def _prune(self, now: float) -> None:
        limits = self._config.for_user().limits
        self._runs.prune(now - limits.run_days * _DAY, limits.run_bytes)
