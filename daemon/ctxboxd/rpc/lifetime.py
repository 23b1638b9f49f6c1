"""Decides when the daemon exits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import trio

import ctxbox

# A client waits longer than this to connect, so a call that is made meanwhile reaches the next daemon.
DRAIN_SECONDS = 20


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]


def is_newer(client_version: str) -> bool:
    """Returns whether a client is newer. If any other made a daemon exit, two installations would take turns."""
    return _release(client_version) > _release(ctxbox.__version__)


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
