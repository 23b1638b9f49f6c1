"""A stream of output as the digest sees it: numbered blocks that can be read more than once."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ctxboxd.digest.text import clean

BLOCK_BYTES = 1 << 20


class Block(NamedTuple):
    """Whole lines without the last one's newline, or one piece of a line too long for a block."""

    first_line: int
    data: bytes

    @property
    def last_line(self) -> int:
        return self.first_line + self.data.count(b"\n")

    def numbered(self) -> Iterator[tuple[int, str]]:
        return enumerate(clean(self.data).split("\n"), self.first_line)


class Stream(NamedTuple):
    name: str
    blocks: Callable[[], Iterator[Block]]
    # Of everything that was printed, kept or not.
    size: int
    lines: int
    ends_line: bool
    lost_bytes: int = 0


def to_blocks(pieces: Iterable[bytes], first_line: int = 1) -> Iterator[Block]:
    """Regroup consecutive bytes at line ends."""
    pending = b""
    for piece in pieces:
        pending += piece
        if (end := pending.rfind(b"\n")) >= 0:
            yield Block(first_line, pending[:end])
            first_line += pending.count(b"\n")
            pending = pending[end + 1 :]
        elif len(pending) >= BLOCK_BYTES:
            # At a space if there is one near, so that no word is split.
            end = pending.rfind(b" ", len(pending) - 200) + 1 or len(pending)
            yield Block(first_line, pending[:end])
            pending = pending[end:]
    if pending:
        yield Block(first_line, pending)
