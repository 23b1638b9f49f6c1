"""The time of day, for decisions that delete something."""

import time

_DAY = 86_400


def _uptime() -> float:
    """Unlike time.monotonic, it goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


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
