"""Finds the row that names a table's columns, so that a hit deep in the table can show it. No I/O."""

import re
from collections.abc import Iterable
from itertools import takewhile

# A line's number and text.
Line = tuple[int, str]

_SEPARATORS = re.compile(r"[,;\t|]")
_RULE = re.compile(r"\s*\|?\s*:?-+:?\s*(?:\|\s*:?-+:?\s*)*\|?\s*")
# The header is looked for among this many first rows. A title above it fills less than this share of the columns.
_OPENING_ROWS, _MIN_FILLED_SHARE = 20, 0.6


def numbered_lines(first_line: int, text: str) -> list[Line]:
    return [*enumerate(text.removesuffix("\n").split("\n"), first_line)]


def is_separated_values(name: str) -> bool:
    return name.lower().partition("?")[0].endswith((".csv", ".tsv", ".tab", ".psv"))


def header_of_values(rows: list[Line]) -> Line | None:
    """Returns the first row of a CSV or TSV file that is not a title, a comment or empty."""
    rows = rows[:_OPENING_ROWS]
    filled = [sum(bool(cell.strip(' "')) for cell in _SEPARATORS.split(text)) for _, text in rows]
    usual = sorted(filled)[len(filled) * 2 // 3] if filled else 0
    enough = max(usual * _MIN_FILLED_SHARE, min(usual, 2))
    return next((row for row, count in zip(rows, filled, strict=True) if count >= enough and row[1][:2] != "# "), None)


def header_above(lines_upwards: Iterable[Line]) -> Line | None:
    """Returns the header of the Markdown table in which the first of these lines is a row."""
    rows = takewhile(lambda line: "|" in line[1], lines_upwards)
    return next(rows, None) if any("-" in text and _RULE.fullmatch(text) for _, text in rows) else None
