"""What a digest is made from besides the output, and what it returns."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import pattern_of


class EarlierRun(NamedTuple):
    """The last run of the same script."""

    id: str
    streams: list[Stream]


class DigestRequest(NamedTuple):
    """All that a digest knows besides the output and the budget."""

    # The words of the caller's intent.
    terms: list[str]
    succeeded: bool
    # Long lines are cut around the text that this script searched for.
    script: str
    out_of_time: Callable[[], bool]
    find_earlier: Callable[[], EarlierRun | None]

    @property
    def intent(self) -> re.Pattern[str]:
        """The pattern that matches any of the terms."""
        return pattern_of(self.terms)


class Digest(NamedTuple):
    """The lines that stand in for an output, and where to read more of it."""

    lines: list[str]
    # What is best read next: a stream, and a range of lines as ctx_read takes it.
    stream: str = "stdout"
    next_range: str = ""
