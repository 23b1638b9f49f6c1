"""Fills a number of bytes with the stretches of lines that are worth most."""

import math
from itertools import pairwise
from typing import NamedTuple

# What it takes to say that lines were left out.
_GAP_BYTES = 16
# A reader pays more for a break than its bytes, so a gap is charged as if it were this long.
_GAP_PENALTY = 40
_HIGHEST_PRICE, _BISECTIONS = 1000.0, 12


class Candidate(NamedTuple):
    """A line that could be shown, with its worth and its size in bytes."""

    worth: float
    size: int
    # Whether it can stand right below the candidate before it, with no gap to mark.
    follows: bool


def _worth_their_bytes(candidates: list[Candidate], price: float) -> list[int]:
    """The indexes that leave the most worth after `price` is paid for each byte and each gap."""
    gap = price * _GAP_PENALTY
    # The best totals so far, if the last candidate is left out and if it is shown.
    without, with_it = 0.0, -math.inf
    came_from: list[tuple[bool, bool]] = []
    for worth, size, follows in candidates:
        continued, opened = with_it if follows else with_it - gap, without - gap
        came_from.append((with_it > without, continued >= opened))
        without = with_it if with_it > without else without
        with_it = (continued if continued >= opened else opened) + worth - price * size
    chosen, is_shown = [], with_it > without
    for index in range(len(candidates) - 1, -1, -1):
        if is_shown:
            chosen.append(index)
        is_shown = came_from[index][is_shown]
    return chosen[::-1]


def size_of_blocks(candidates: list[Candidate], chosen: list[int]) -> int:
    pairs = pairwise([-2, *chosen])
    gaps = sum(index > previous + 1 or not candidates[index].follows for previous, index in pairs)
    return sum(candidates[index].size for index in chosen) + gaps * _GAP_BYTES


def fill(candidates: list[Candidate], room: int, lowest_price: float) -> list[int]:
    """The best indexes that fit in `room`. A byte that is worth less than `lowest_price` stays unspent."""
    wanted = _worth_their_bytes(candidates, lowest_price)
    if size_of_blocks(candidates, wanted) <= room:
        return wanted
    # A higher price only ever drops candidates, so the search can leave out those that are dropped already.
    pool = [
        candidates[index]._replace(follows=candidates[index].follows and previous == index - 1)
        for previous, index in pairwise([-2, *wanted])
    ]
    low, high = lowest_price, _HIGHEST_PRICE
    fitting, too_many = list[int](), list(range(len(pool)))
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        chosen = _worth_their_bytes(pool, price)
        if size_of_blocks(pool, chosen) <= room:
            high, fitting = price, chosen
        else:
            low, too_many = price, chosen
    # The next stretch doesn't fit whole. Its start still says more than nothing.
    for index in sorted(set(too_many) - set(fitting)):
        if size_of_blocks(pool, longer := sorted([*fitting, index])) > room:
            break
        fitting = longer
    return [wanted[index] for index in fitting]
