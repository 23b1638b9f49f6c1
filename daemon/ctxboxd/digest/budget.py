"""Fits ranked blocks of text in a byte budget.

Every reply is filled with a `Packer`, to which the caller offers its blocks best first. A log's line reads well
only beside its neighbours, so `best_ranges` chooses those in ranges.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple, TypeVar

from ctxboxd.support.text import size_of

T = TypeVar("T")

_MIN_SOFT_LIMIT = 600
# The size of the line that marks a gap, and the larger size at which it is scored, since it interrupts the reader.
_GAP_BYTES, _GAP_PENALTY = 16, 40
_MAX_THRESHOLD = 1000.0
_BISECTIONS = 12


class ByteBudget(NamedTuple):
    """The size of a digest. It passes the soft limit only for lines that are likely to matter."""

    soft: int
    hard: int

    def minus(self, size: int) -> "ByteBudget":
        """Returns what is left once `size` bytes are spent. Some soft limit remains if the hard one allows."""
        hard = self.hard - size
        return ByteBudget(max(self.soft - size, min(hard, _MIN_SOFT_LIMIT)), hard)

    def capped(self, size: int) -> "ByteBudget":
        return ByteBudget(min(self.soft, size), min(self.hard, size))


def size_of_lines(lines: Iterable[str]) -> int:
    """Returns the bytes that the lines take, with a newline after each."""
    return sum(size_of(line) + 1 for line in lines)


class Packer:
    """Counts the bytes that a reply's blocks have used, and says whether the next block fits."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @property
    def free(self) -> int:
        return self.limit - self.used

    def take(self, size: int) -> bool:
        """Uses `size` bytes if they are free, and returns whether they were."""
        if size > self.free:
            return False
        self.used += size
        return True

    def take_lines(self, *lines: str) -> bool:
        return self.take(size_of_lines(lines))

    def charge(self, size: int) -> None:
        """Uses `size` bytes, even if that passes the limit."""
        self.used += size

    def shares(self, items: Sequence[T], weight: Callable[[T], int] = lambda _: 1) -> Iterator[tuple[T, int]]:
        """Yields each item with its share of the bytes that are free when its turn comes.

        The caller charges what each item uses. Put small items first, so that the large get what they leave.
        """
        total = sum(map(weight, items))
        for item in items:
            yield item, self.free * weight(item) // total
            total -= weight(item)


def first_that_fit(texts: Iterable[str], max_bytes: int, separator: str = "\n") -> list[str]:
    """Returns the texts from the start that fit in `max_bytes`, each with a separator after it."""
    packer = Packer(max_bytes)
    return list(takewhile(lambda text: packer.take(size_of(text) + len(separator)), texts))


def comma_list(names: Sequence[str], max_bytes: int) -> str:
    """Joins as many names as fit, and counts the others. The result is empty if not even one fits."""
    if len(names) < max_bytes and size_of(whole := ", ".join(names)) <= max_bytes:
        return whole
    fitting = first_that_fit(names, max_bytes - len(f" and {len(names):,} more"), ", ")
    return f"{', '.join(fitting)} and {len(names) - len(fitting):,} more" if fitting else ""


class ScoredLine(NamedTuple):
    score: float
    size: int
    # Whether it can stand right below the line before it in the list, with no gap to mark.
    follows: bool


def best_ranges(lines: list[ScoredLine], max_bytes: int, min_score_per_byte: float) -> list[int]:
    """Returns the indexes of the best lines that fit, in few unbroken ranges.

    It bisects for the lowest score per byte at which the ranges above that threshold fit. Bytes stay unused
    rather than go to ranges below `min_score_per_byte`.
    """
    eligible = _ranges_above(lines, min_score_per_byte)
    if size_of_ranges(lines, eligible) <= max_bytes:
        return eligible
    # A higher threshold only ever drops lines, so the search can leave out those that are dropped already.
    pool = [
        lines[index]._replace(follows=lines[index].follows and previous == index - 1)
        for previous, index in pairwise([-2, *eligible])
    ]
    low, high = min_score_per_byte, _MAX_THRESHOLD
    fitting, too_many = list[int](), list(range(len(pool)))
    for _ in range(_BISECTIONS):
        threshold = math.sqrt(low * high)
        chosen = _ranges_above(pool, threshold)
        if size_of_ranges(pool, chosen) <= max_bytes:
            high, fitting = threshold, chosen
        else:
            low, too_many = threshold, chosen
    # The next best range doesn't fit whole, but its start still says more than nothing.
    for index in sorted(set(too_many) - set(fitting)):
        if size_of_ranges(pool, longer := sorted([*fitting, index])) > max_bytes:
            break
        fitting = longer
    return [eligible[index] for index in fitting]


def size_of_ranges(lines: list[ScoredLine], chosen: list[int]) -> int:
    """Returns the bytes that the chosen lines take, with a gap line before each range."""
    pairs = pairwise([-2, *chosen])
    gaps = sum(index > previous + 1 or not lines[index].follows for previous, index in pairs)
    return sum(lines[index].size for index in chosen) + gaps * _GAP_BYTES


def _ranges_above(lines: list[ScoredLine], threshold: float) -> list[int]:
    """Returns the indexes with the highest total score, if each byte and each gap costs `threshold`.

    This is the Viterbi algorithm with two states: a line is shown or it is left out.
    """
    gap = threshold * _GAP_PENALTY
    # The best totals so far, if the last line is left out and if it is shown.
    without, with_it = 0.0, -math.inf
    came_from: list[tuple[bool, bool]] = []
    for score, size, follows in lines:
        continued = with_it if follows else with_it - gap
        opened = without - gap
        came_from.append((with_it > without, continued >= opened))
        # This loop is hot, and a call of max() would slow it.
        without = with_it if with_it > without else without
        with_it = (continued if continued >= opened else opened) + score - threshold * size
    chosen = []
    is_shown = with_it > without
    for index in reversed(range(len(lines))):
        if is_shown:
            chosen.append(index)
        is_shown = came_from[index][is_shown]
    return chosen[::-1]
