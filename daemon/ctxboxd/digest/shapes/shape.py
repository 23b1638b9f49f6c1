"""The interface that every shape of output implements."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from ctxboxd.digest.budget import ByteBudget
from ctxboxd.digest.request import Digest, DigestRequest


class Shape(ABC):
    """One kind of output, parsed. Lines go by their indexes, so a line's number is its index plus one."""

    # Whether its reader needs the exact text, to edit it or to review it.
    is_read_verbatim: ClassVar[bool] = False
    # Whether other kinds of output can be mistaken for it, such as a build's log that never repeats itself.
    is_heuristic: ClassVar[bool] = False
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
