"""What a digest is asked for, and what it gives."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import pattern_of

_LEAST_USUAL = 600


class EarlierRun(NamedTuple):
    """The last run of the same script."""

    id: str
    streams: list[Stream]


class DigestRequest(NamedTuple):
    """All that a digest knows besides the output."""

    # The words of the caller's intent.
    terms: list[str]
    succeeded: bool
    # The script, for the text that it searched for.
    script: str
    out_of_time: Callable[[], bool]
    find_earlier: Callable[[], EarlierRun | None]

    @property
    def wanted(self) -> re.Pattern[str]:
        return pattern_of(self.terms)


class ByteBudget(NamedTuple):
    """The bytes that a digest may always take, and those that it may take where the evidence needs more."""

    usual: int
    most: int

    def less(self, size: int) -> "ByteBudget":
        return ByteBudget(max(self.usual - size, min(self.most - size, _LEAST_USUAL)), self.most - size)

    def capped(self, size: int) -> "ByteBudget":
        return ByteBudget(min(self.usual, size), min(self.most, size))


class Digest(NamedTuple):
    """The lines that stand in for an output, and where to read more of it."""

    lines: list[str]
    # What is best read next: a stream, and a range of lines as ctx_read takes it.
    stream: str = "stdout"
    read_on: str = ""
