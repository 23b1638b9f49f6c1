"""What every shape offers."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest


class Shape(ABC):
    """One kind of output, parsed. Lines go by their indexes, so a line's number is its index plus one."""

    # Whether its reader needs the exact text, to edit it or to review it.
    is_read_verbatim: ClassVar[bool] = False
    # Whether output of other kinds can pass for it, such as a build's log that never repeats itself.
    is_a_guess: ClassVar[bool] = False
    # The lines that don't belong to the shape, such as an error among file names. They are digested as a log.
    strays: list[int]

    @classmethod
    def suits(cls, opening: list[str]) -> bool:
        """Whether output that begins so is worth reading whole."""
        return cls.parse(opening) is not None

    @classmethod
    @abstractmethod
    def parse(cls, lines: list[str]) -> Self | None:
        """Returns None if the lines have another shape."""

    @abstractmethod
    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest: ...
