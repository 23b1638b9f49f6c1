"""Quotes lines with their numbers, marks the gaps between them, and cuts lines that are too long."""

import re
from collections.abc import Callable
from itertools import islice

from ctxboxd.digest.severity import STRONG_CLUES, severity_of
from ctxboxd.support.text import counted, shorten

LONG_LINE = 600
_MIN_OPENING = 100
_OPAQUE = re.compile(r"([\w/:.?=&%#+-]{60})[\w/:.?=&%#+-]{40,}", re.ASCII)


def excerpt(line: str, pattern: re.Pattern[str], size: int = LONG_LINE) -> str:
    """Cuts a long line to its start, its end, and the parts that match or sound severe, with … between."""
    if len(line) <= size:
        return line
    # A line mostly says what it is about first.
    opening = min(size * 3 // 5, max(_MIN_OPENING, size // 3))
    offsets = [offset for offset in _key_offsets(line, pattern) if offset > opening - 20][: max(1, size // 200)]
    if not offsets:
        opening = size * 3 // 5
    margin = (size - opening) // (2 * len(offsets) + 1)
    spans = [(0, opening), *((offset - margin * 2 // 3, offset + margin * 4 // 3) for offset in sorted(offsets))]
    pieces = []
    done = 0
    for start, end in [*spans, (len(line) - margin, len(line))]:
        pieces.append(("…" if start > done else "") + line[max(start, done) : end])
        done = max(done, end)
    return "".join(pieces)


def _match_offsets(line: str, pattern: re.Pattern[str]) -> list[int]:
    """Returns where each of the pattern's terms first occurs, the rarest term first."""
    by_term: dict[int | None, list[int]] = {}
    for match in islice(pattern.finditer(line), 50_000):
        by_term.setdefault(match.lastindex, []).append(match.start())
    return [found[0] for found in sorted(by_term.values(), key=len)]


def _key_offsets(line: str, pattern: re.Pattern[str]) -> list[int]:
    """Returns the offsets to keep in a long line: those of the rarest terms, then of the severest words."""
    lowered = line.lower()
    severe = []
    for clue in STRONG_CLUES:
        for offset in (lowered.find(clue.decode()), lowered.rfind(clue.decode())):
            if offset >= 0 and (level := severity_of(line[max(0, offset - 40) : offset + 60])):
                severe.append((-level, offset))
    return list(dict.fromkeys([*_match_offsets(line, pattern), *(offset for _, offset in sorted(severe))]))


def fit_line(line: str, pattern: re.Pattern[str], width: int) -> str:
    """Returns an excerpt of about `width` characters. Its bytes are capped too, since a character can take four."""
    return shorten(excerpt(line.rstrip(), pattern, width), width + width // 2)


def around_match(line: str, pattern: re.Pattern[str], width: int) -> str:
    """Cuts a long line to the text around its rarest match. A line without a match keeps its two ends."""
    if len(line) <= width or not (offsets := _match_offsets(line, pattern)):
        return fit_line(line, pattern, width)
    start = max(0, min(offsets[0] - width // 3, len(line) - width))
    part = line[start : start + width]
    part = shorten(f"…{part}" if start else part, 2 * width)
    return f"{part}…" if start + width < len(line) else part


def without_opaque(text: str) -> str:
    """Cuts each very long link or run of encoded data to its start."""
    return _OPAQUE.sub(r"\1…", text)


def numbered(number: int, text: str) -> str:
    return f"{number}  {text}"


def gap(count: int, noun: str = "line") -> str:
    """Returns the line that stands for what was left out."""
    return f"  … {counted(count, noun)}"


def gap_if_any(count: int, noun: str = "line") -> list[str]:
    return [gap(count, noun)] if count else []


def quote_lines(shown: dict[int, str], printed_at: Callable[[int], int] = lambda number: number) -> list[str]:
    """Quotes lines, which are given by their numbers, in order and with each gap between them counted."""
    lines = []
    previous = min(shown, default=1) - 1
    for number in sorted(shown):
        lines += [*gap_if_any(number - previous - 1), numbered(printed_at(number), shown[number])]
        previous = number
    return lines
