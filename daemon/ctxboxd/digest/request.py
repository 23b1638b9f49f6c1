"""The digest's interfaces: what it is asked, what it returns, and what each shape of output implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import pattern_of


class EarlierRun(NamedTuple):
    """The last run of the same script."""

    id: str
    streams: list[Stream]


class DigestRequest(NamedTuple):
    """What a digest knows about the run and its caller."""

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


class Shape(ABC):
    """One kind of output, parsed. Lines go by their indexes, so a line's number is its index plus one."""

    # Whether its reader needs the exact text, to edit it or to review it.
    is_read_verbatim: ClassVar[bool] = False
    # The indexes of the lines that are no part of the shape, such as an error among file names.
    other_lines: list[int]

    @classmethod
    def may_match(cls, opening: list[str]) -> bool:
        """Whether output that begins with these lines may have this shape, so that all of it should be parsed."""
        return cls.parse(opening) is not None

    @classmethod
    @abstractmethod
    def parse(cls, lines: list[str]) -> Self | None:
        """Parses the lines, or returns None if they have another shape."""

    @abstractmethod
    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest: ...
