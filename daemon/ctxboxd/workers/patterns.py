"""Reads with a caller's regular expression, which may never finish."""

import signal

from ctxboxd.digest.reading import Selection, read
from ctxboxd.digest.stream import Stream
from ctxboxd.support.errors import Refusal

PATTERN_SECONDS = 10


def _give_up(*_: object) -> None:
    raise Refusal(f"The pattern took over {PATTERN_SECONDS} s. Simplify it, or narrow `lines`.")


def read_streams(name: str, headline: str, streams: list[Stream], selection: Selection, budget: int) -> str:
    """With a pattern, this must run in a worker: the alarm needs a main thread."""
    if not selection.grep:
        return read(name, headline, streams, selection, budget)
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(PATTERN_SECONDS)
    try:
        return read(name, headline, streams, selection, budget)
    finally:
        signal.alarm(0)
