"""Decides when the daemon exits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import trio

import ctxbox

# This is less than the client's PATIENCE, so that a call made meanwhile waits for the next daemon.
DRAIN_SECONDS = 20


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]


def is_newer(client_version: str) -> bool:
    """An older client never evicts a newer daemon, so two installations don't take turns."""
    return _release(client_version) > _release(ctxbox.__version__)


class Lifetime:
    """Counts the work in progress, and tells the rest of the daemon when to wind down and stop."""

    def __init__(self) -> None:
        # From `leaving` on, no new call begins. At `over`, those still running are interrupted.
        self.leaving = trio.Event()
        self.over = trio.Event()
        self._work = 0
        self._leave_when_idle = False

    @contextmanager
    def working(self) -> Iterator[None]:
        self._work += 1
        try:
            yield
        finally:
            self._work -= 1
            if self._leave_when_idle and not self._work:
                self.stop()

    def stop(self) -> None:
        self.leaving.set()
        self.over.set()

    def drain(self) -> None:
        self.leaving.set()
        self.retire()

    def retire(self) -> None:
        """Go on serving, and leave at the first moment with nothing to do."""
        self._leave_when_idle = True
        if not self._work:
            self.stop()
