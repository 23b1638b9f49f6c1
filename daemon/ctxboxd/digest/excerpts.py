"""The telling parts of a line that is too long to show."""

import re
from itertools import islice

from ctxboxd.digest.severity import STRONG_CLUES, assess
from ctxboxd.support.text import shorten

LONG_LINE = 600
_OPENING = 100


def excerpt(line: str, wanted: re.Pattern[str], size: int = LONG_LINE) -> str:
    """A long line's start, its end, and the parts that sound severe or match, with … between."""
    if len(line) <= size:
        return line
    # A line mostly says what it is about first.
    opening = min(size * 3 // 5, max(_OPENING, size // 3))
    spots = [spot for spot in _spots(line, wanted) if spot > opening - 20][: max(1, size // 200)]
    if not spots:
        opening = size * 3 // 5
    reach = (size - opening) // (2 * len(spots) + 1)
    spans = [(0, opening), *((spot - reach * 2 // 3, spot + reach * 4 // 3) for spot in sorted(spots))]
    pieces, done = [], 0
    for start, end in [*spans, (len(line) - reach, len(line))]:
        pieces.append(("…" if start > done else "") + line[max(start, done) : end])
        done = max(done, end)
    return "".join(pieces)


def _matches(line: str, wanted: re.Pattern[str]) -> list[int]:
    """Where each wanted term first occurs, the rarest first."""
    by_term: dict[int | None, list[int]] = {}
    for match in islice(wanted.finditer(line), 50_000):
        by_term.setdefault(match.lastindex, []).append(match.start())
    return [found[0] for found in sorted(by_term.values(), key=len)]


def _spots(line: str, wanted: re.Pattern[str]) -> list[int]:
    """Telling places in a long line, best first: the rarest wanted term, then the severest word."""
    spots, lowered, severe = _matches(line, wanted), line.lower(), []
    for clue in STRONG_CLUES:
        for spot in (lowered.find(clue.decode()), lowered.rfind(clue.decode())):
            if spot >= 0 and (level := assess(line[max(0, spot - 40) : spot + 60])[0]):
                severe.append((-level, spot))
    return list(dict.fromkeys([*spots, *(spot for _, spot in sorted(severe))]))


def fitted(line: str, wanted: re.Pattern[str], width: int) -> str:
    """An excerpt of about `width` characters, with a cap on its bytes, since a character can take several."""
    return shorten(excerpt(line.rstrip(), wanted, width), width + width // 2)


def around_match(line: str, sought: re.Pattern[str], width: int) -> str:
    """The text around the rarest thing sought. A line that has none keeps its two ends."""
    if len(line) <= width or not (spots := _matches(line, sought)):
        return fitted(line, sought, width)
    start = max(0, min(spots[0] - width // 3, len(line) - width))
    part = shorten("…" * bool(start) + line[start : start + width], 2 * width)
    return part + "…" * (start + width < len(line))
