"""A stream of output as the digest sees it: numbered blocks that can be read more than once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ctxboxd.support.text import clean

BLOCK_BYTES = 1 << 20
_OPENING_BYTES = 1 << 16
# Shapes and failures are looked for in output that is held in memory whole, so they stop at this size.
_MAX_HELD_BYTES, _MAX_HELD_LINES = 16 << 20, 1_000_000


class Block(NamedTuple):
    """Whole lines without the last one's newline, or one piece of a line too long for a block."""

    first_line: int
    data: bytes
    last_line: int


@dataclass(frozen=True)
class Stream:
    """A run's stdout or stderr, or any other text, which `blocks` reads from the start at each call."""

    name: str
    blocks: Callable[[], Iterator[Block]]
    # These describe everything that was printed, whether it was kept or not.
    size: int
    lines: int
    ends_line: bool
    lost_bytes: int = 0
    # If the lines have been sorted by task, the number that each had when it was printed.
    numbers: Sequence[int] = ()

    def printed_at(self, number: int) -> int:
        return self.numbers[number - 1] if self.numbers else number

    def opening(self) -> str:
        """Returns the start as a terminal would show it. The last line may be cut short."""
        return clean(next((block.data[:_OPENING_BYTES] for block in self.blocks()), b""))

    @cached_property
    def all_lines(self) -> list[str] | None:
        """Every line as a terminal would show it, or None if there are too many or some weren't kept."""
        if self.lost_bytes or self.size > _MAX_HELD_BYTES or self.lines > _MAX_HELD_LINES:
            return None
        lines: list[str] = []
        for block in self.blocks():
            first, *others = clean(block.data).split("\n")
            if block.first_line == len(lines):  # This is the next piece of a huge line.
                first = lines.pop() + first
            lines += [first, *others]
        return lines if len(lines) == self.lines else None


def to_blocks(pieces: Iterable[bytes], first_line: int = 1) -> Iterator[Block]:
    """Regroups consecutive pieces of bytes into blocks that end at line ends."""
    pending = b""
    for piece in pieces:
        pending += piece
        if (end := pending.rfind(b"\n")) >= 0:
            following = first_line + pending.count(b"\n")
            yield Block(first_line, pending[:end], following - 1)
            first_line = following
            pending = pending[end + 1 :]
        elif len(pending) >= BLOCK_BYTES:
            # Break at a space if there is one near, so that no word is split.
            end = pending.rfind(b" ", len(pending) - 200) + 1 or len(pending)
            yield Block(first_line, pending[:end], first_line)
            pending = pending[end:]
    if pending:
        yield Block(first_line, pending, first_line)


def stream_of(name: str, data: bytes, first_line: int = 1) -> Stream:
    """Returns a stream of bytes that are held in memory."""

    def blocks() -> Iterator[Block]:
        pieces = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
        return to_blocks(pieces, first_line)

    ends_line = data.endswith(b"\n")
    lines = first_line + data.count(b"\n") - (ends_line or not data)
    return Stream(name, blocks, len(data), lines, ends_line)
