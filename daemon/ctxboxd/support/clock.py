"""A clock for decisions that delete something, which guards against a wrong system time."""

import time

_DAY = 86_400


def _uptime() -> float:
    """Returns seconds on a clock that never jumps. Unlike time.monotonic, it goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class WaryClock:
    """A system clock that has just jumped may be wrong, so a jump of over a day is accepted only a day later."""

    def __init__(self) -> None:
        self._offset = time.time() - _uptime()
        self._jumped_at: float | None = None

    def doubt(self) -> str | None:
        """Checks for a jump, and returns a warning for the user while one is not yet accepted."""
        uptime = _uptime()
        jump = time.time() - uptime - self._offset
        if abs(jump) < _DAY or uptime - (self._jumped_at or uptime) > _DAY:
            self._offset += jump
            self._jumped_at = None
            return None
        self._jumped_at = self._jumped_at or uptime
        return (
            f"the clock jumped {abs(jump) / _DAY:,.0f} days {'ahead' if jump > 0 else 'back'}; for a day, "
            "kept runs age by the earlier of the two times. If the jump is a mistake, correct the clock"
        )

    def now(self) -> float:
        """Returns the earlier of the system time and the time that it would be without the jump."""
        return min(time.time(), _uptime() + self._offset)
