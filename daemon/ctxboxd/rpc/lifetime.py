"""Decides when the daemon exits, and keeps its time."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

import ctxbox

# The loop reads its clock more often than this, unless it can't run.
_SUSPENDED_SECONDS = 0.6
# A client waits longer than this to connect, so a call that is made meanwhile reaches the next daemon.
DRAIN_SECONDS = 20


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]


def is_newer(client_version: str) -> bool:
    """Returns whether a client is newer. If any other made a daemon exit, two installations would take turns."""
    return _release(client_version) > _release(ctxbox.__version__)


class AwakeClock(trio.abc.Clock):
    """The daemon's clock, which skips the time for which it was suspended.

    Otherwise every deadline would pass before the daemon could see that a job had ended in time, or was waiting for it.
    """

    def start_clock(self) -> None:
        self._last_read, self._skipped = time.monotonic(), 0.0

    def current_time(self) -> float:
        now = time.monotonic()
        if now - self._last_read > _SUSPENDED_SECONDS:
            self._skipped += now - self._last_read
        self._last_read = now
        return now - self._skipped

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return min(deadline - self.current_time(), _SUSPENDED_SECONDS / 2)


class Lifetime:
    """Counts the work in progress, and tells the rest of the daemon when to wind down and stop."""

    def __init__(self) -> None:
        # Once `leaving` is set no new call begins, and once `interrupted` is set the running ones are cancelled.
        self.leaving = trio.Event()
        self.interrupted = trio.Event()
        self._work = 0
        self._exits_when_idle = False

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks work that keeps the daemon from being idle."""
        self._work += 1
        try:
            yield
        finally:
            self._work -= 1
            if self._exits_when_idle and not self._work:
                self.stop()

    def stop(self) -> None:
        """Makes the daemon exit now."""
        self.leaving.set()
        self.interrupted.set()

    def drain(self) -> None:
        """Makes the daemon take no new calls, and exit when the running ones end."""
        self.leaving.set()
        self.exit_when_idle()

    def exit_when_idle(self) -> None:
        """Lets the daemon go on taking calls, and makes it exit as soon as it is idle."""
        self._exits_when_idle = True
        if not self._work:
            self.stop()
