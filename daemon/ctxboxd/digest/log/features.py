"""The numbers from which the model judges each line: about the line, its place and its surroundings.

Each feature is a column with one byte for each line. After a change here, fit the weights again.
"""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from operator import sub

from ctxboxd.digest.log.line_features import TRAITS, essence, traits_of
from ctxboxd.digest.log.lines import RARE, Line, Log
from ctxboxd.digest.severity import ERROR, TROUBLE

Features = dict[str, bytes]

_LANDMARKS = (
    "severe rare_severe trouble location frame expectation failure failure_count success_count bad_exit good_exit "
    "command item ruler pointer exception routine verdict urgent"
).split()
_NEIGHBOURS = "level indent repeats length location gap_before introduction frame".split()
_DENSITIES = (
    "severe trouble location frame expectation routine warning success setup activity verdict".split()
)
_NAME = re.compile(r"[A-Za-z_]\w{4,}")
_FAR, _MOST_URGENT = 2000, 8
# Counts and distances matter by their order of magnitude.
_SCALE = bytes(round(4 * math.log2(1 + number)) for number in range(_FAR + 1))


def _scaled(numbers: Iterable[int]) -> bytes:
    return bytes([_SCALE[number if number < _FAR else _FAR] for number in numbers])


def _since(flags: bytes) -> list[int]:
    """For each line, how many lines back the last flagged one is."""
    first, *later = flags.split(b"\1")
    distances = [_FAR] * (len(first) + bool(later))
    for stretch in later:
        distances += range(1, len(stretch) + 2)
    return distances[: len(flags)]


def _earlier_occurrences(keys: Iterable[str]) -> Iterator[int]:
    seen: Counter[str] = Counter()
    for key in keys:
        yield seen[key]
        seen[key] += 1


def _sums(flags: bytes, reach: int) -> tuple[bytes, bytes]:
    """How many of the `reach` lines before each line are flagged, and how many of those after it."""
    totals = [0, *accumulate(bytes(reach) + flags + bytes(reach))]
    windows = bytes(map(sub, totals[reach:], totals))
    return windows[: len(flags)], windows[reach + 1 :]


def _highest_before(column: bytes) -> bytes:
    highest: Iterator[int] = accumulate(column[:-1], max, initial=0)
    return bytes(highest)


def _nearby_most(column: bytes) -> bytes:
    """The highest value among the six lines before each line."""
    return bytes(map(max, column, *(bytes(back) + column for back in range(1, 7))))


def _measures(text: str) -> bytes:
    body = text.strip()
    size = len(body) or 1
    letters, capitals = sum(map(str.isalpha, body)), sum(map(str.isupper, body))
    indent = len(text[: len(text) - len(text.lstrip())].expandtabs(4))
    measures = min(indent, 24), _SCALE[size], 20 * letters // size, 20 * capitals // size, len(body.split())
    return bytes(measures) + traits_of(text)


def _own(log: Log) -> Features:
    lines = log.lines
    essences = [essence(line.text) for line in lines]
    rows = b"".join(map(cache(_measures), essences))
    names = ("indent", "length", "letters", "capitals", "words", *TRAITS)
    openings = [" ".join(text.split(None, 2)[:2]) for text in essences]
    same_opening, same_text = Counter(openings), Counter(essences)
    urgencies = sorted(line.urgency for line in lines)
    outranked = [len(lines) - bisect_right(urgencies, line.urgency) if line.level else _FAR for line in lines]
    return {name: rows[index :: len(names)] for index, name in enumerate(names)} | {
        "level": bytes(round(line.level * 4) for line in lines),
        "repeats": _scaled(line.repeats for line in lines),
        "same_opening": _scaled(map(same_opening.__getitem__, openings)),
        "same_text": _scaled(map(same_text.__getitem__, essences)),
        "seen_before": _scaled(_earlier_occurrences(line.pattern for line in lines)),
        "outranked": _scaled(outranked),
        "urgent": bytes(count < _MOST_URGENT for count in outranked),
        "gap_before": bytes(line.number - 1 in log.blanks for line in lines),
        "severe": bytes(line.level >= ERROR for line in lines),
        "rare_severe": bytes(line.level >= ERROR and line.repeats <= RARE for line in lines),
        "trouble": bytes(line.level >= TROUBLE - 0.6 for line in lines),
        "routine": bytes(line.repeats > 5 * RARE and not line.level for line in lines),
    }


def _place(own: Features) -> Features:
    count = len(own["level"])
    columns = {"from_end": _scaled(range(count - 1, -1, -1))}
    for name in _LANDMARKS:
        columns[f"since_{name}"] = _scaled(_since(own[name]))
        columns[f"until_{name}"] = _scaled(_since(own[name][::-1]))[::-1]
    for name in ("severe", "bad_exit", "failure_count", "location"):
        columns[f"{name}_before"] = _scaled(accumulate(own[name][:-1], initial=0))
        columns[f"{name}_after"] = _scaled(accumulate(own[name][:0:-1], initial=0))[::-1]
    columns["worst_before"] = _highest_before(own["level"])
    columns["worst_after"] = _highest_before(own["level"][::-1])[::-1]
    return columns


def _surroundings(own: Features) -> Features:
    columns = {}
    for name in _NEIGHBOURS:
        columns[f"previous_{name}"], columns[f"next_{name}"] = b"\0" + own[name][:-1], own[name][1:] + b"\0"
    # How much commoner the lines on both sides are.
    sides = map(min, _nearby_most(own["same_opening"]), _nearby_most(own["same_opening"][::-1])[::-1])
    columns["surprise"] = bytes(
        max(0, side - mine) for side, mine in zip(sides, own["same_opening"], strict=True)
    )
    for name in _DENSITIES:
        for reach in (3, 12):
            before, after = _sums(own[name], reach)
            columns[f"{name}_in_{reach}_before"], columns[f"{name}_in_{reach}_after"] = before, after
    return columns


def _structure(own: Features) -> Features:
    """A detail inherits from the less indented lines above it, and from its paragraph."""
    inherited, parents = bytearray(), list[tuple[int, int]]()
    for indent, level in zip(own["indent"], own["level"], strict=True):
        while parents and parents[-1][0] >= indent:
            parents.pop()
        inherited.append(parents[-1][1] if parents else 0)
        parents.append((indent, max(level, inherited[-1])))
    count = len(inherited)
    starts = [at for at in range(count) if own["gap_before"][at] or not at]
    paragraphs = [own["level"][start:end] for start, end in zip(starts, [*starts[1:], count], strict=True)]
    return {
        "parent_level": bytes(inherited),
        "paragraph_level": b"".join(bytes([max(levels)]) * len(levels) for levels in paragraphs),
        "paragraph_length": b"".join(_scaled([len(levels)]) * len(levels) for levels in paragraphs),
    }


def _echoes(lines: Sequence[Line], own: Features) -> Features:
    """How many of a line's rare names come again in an error or at the end, as a failed test's do in a summary."""
    names = [frozenset(_NAME.findall(line.text[:300])) for line in lines]
    everywhere = Counter(name for held in names for name in held)
    rare = {name for name, count in everywhere.items() if 1 < count <= 2 * RARE}
    ending = bytes(distance <= _SCALE[60] for distance in own["from_end"])
    columns = {}
    for place, flags in (("errors", own["trouble"]), ("ending", ending)):
        flagged = list(zip(names, flags, strict=True))
        there = Counter(name for held, flag in flagged if flag for name in held & rare)
        columns[f"echoes_in_{place}"] = bytes(
            sum(there[name] > flag for name in held & rare) for held, flag in flagged
        )
    return columns


def features_of(log: Log) -> Features:
    """Measures every line of the log, which must have at least one."""
    columns = _own(log)
    columns |= _place(columns)
    return columns | _surroundings(columns) | _structure(columns) | _echoes(log.lines, columns)
