"""Reads with a caller's regular expression, which may never finish."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ctxboxd.digest.reading import Selection, read
from ctxboxd.digest.stream import Stream
from ctxboxd.support.errors import Refusal

PATTERN_SECONDS = 10


def _give_up(*_: object) -> None:
    raise Refusal(f"The pattern took over {PATTERN_SECONDS} s. Simplify it, or narrow `lines`.")


@contextmanager
def time_limited() -> Iterator[None]:
    """The alarm needs a main thread, so a pattern that may be slow must be run in a worker."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def read_streams(name: str, headline: str, streams: list[Stream], selection: Selection, budget: int) -> str:
    with time_limited() if selection.grep else nullcontext():
        return read(name, headline, streams, selection, budget)
