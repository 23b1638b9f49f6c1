"""Digests a table: each column's range or common values, the rows that stand out, and the first and last."""

import csv
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, first_that_fit, size_of_lines
from ctxboxd.digest.prefixes import TIMESTAMP
from ctxboxd.digest.quoting import fit_line, numbered
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.shapes.rows import Columns, RowGroup, describe_columns, first_and_last, outliers, render_groups
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted

_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,29})(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3})?")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?:\d\d?|\d{4,})")
_RULE = re.compile(r"[\s|+=:,;─┼┌┐└┘├┤┬┴-]*$|\(\d+ rows?\)$")
_COLUMN_NAME = re.compile(r"[%#]?[^\W\d][^=;{}\"]{0,60}$|(?:19|20)\d\d(?:-\d\d){0,2}$")
_LOG_WORDS = re.compile(r"\d\d:\d\d|: |\.\.\.|^\S*/\S*/")
_MAX_CELLS, _MAX_COLUMNS, _MAX_WIDTH = 600_000, 200, 400
_MIN_ROWS = 8
# A quoted cell can make one row this many lines long.
_MAX_LINES_PER_ROW = 30
# The header is looked for among this many lines, since a title may come first.
_TITLE_LINES = 4
_TRIAL_ROWS = 200


class _TableRow(NamedTuple):
    # The index of the row's first line.
    start: int
    cells: list[str]


def _delimited(lines: list[str], start: int, delimiter: str) -> Iterator[_TableRow]:
    """Splits rows at the delimiter. A quote that isn't closed within a few lines is only a character."""
    is_drawn = delimiter in "|│"
    i = start
    while i < len(lines):
        line = lines[i].removeprefix("\ufeff")
        length = 1
        cells = line.split(delimiter)
        if '"' in line and not is_drawn:
            reader = csv.reader([line, *lines[i + 1 : i + _MAX_LINES_PER_ROW]], delimiter=delimiter, strict=True)
            with suppress(csv.Error):
                cells, length = next(reader), reader.line_num
        is_boxed = is_drawn and len(cells) > 2 and not cells[0].strip() and not cells[-1].strip()
        yield _TableRow(i, [cell.strip() for cell in (cells[1:-1] if is_boxed else cells)])
        i += length


def _aligned(lines: list[str], start: int) -> Iterator[_TableRow]:
    """Splits rows at the columns where the header's names begin if they line up so, and otherwise at spaces."""
    starts = [match.start() for match in re.finditer(r"(?<=  )\S", lines[start].rstrip())]
    if lines[start].startswith("  "):
        starts = starts[1:]

    def is_flush(line: str) -> bool:
        return len(line) > starts[0] and all(line[i - 1 : i] in (" ", "") for i in starts)

    sample = [line for line in lines[start : start + _TRIAL_ROWS] if not _RULE.match(line)]
    is_by_position = bool(starts) and sum(map(is_flush, sample)) >= len(sample) - 2
    splits = len(lines[start].split()) - 1
    for i, line in enumerate(lines[start:], start):
        if not is_by_position:
            yield _TableRow(i, line.split(None, splits))
        elif is_flush(line):
            yield _TableRow(i, [line[a:b].strip() for a, b in zip([0, *starts], [*starts, None], strict=True)])
        else:
            yield _TableRow(i, [])


def _is_header(names: list[str], rows: list[_TableRow], delimiter: str) -> bool:
    """Whether these name the columns. A log's first line can look so, but its words come again below."""
    named = {name for name in names if _COLUMN_NAME.match(name) and len(name.split()) < 6}
    again = Counter(i for row in rows[:100] for i, cell in enumerate(row.cells) if cell and cell == names[i])
    is_repeated = max(again.values(), default=0) > 2
    if len(named) < max(2, 0.6 * len(names)) or any(map(_LOG_WORDS.search, names)) or is_repeated:
        return False
    # Any line splits at its spaces, so there the names must look like names, or stand above numbers.
    has_numbers = any(_NUMBER.fullmatch(cell) for cell in rows[0].cells)
    return delimiter != " " or has_numbers or not any(name[:1].islower() for name in names)


def _is_data(lines: list[str], delimiter: str) -> bool:
    """Whether lines without a header are a table. Unlike sentences or a log, its cells have few spaces."""
    return delimiter in ",;\t" and not any(
        f"{delimiter} " in line
        or line.count(" ") > 3 * line.count(delimiter)
        or re.search(rf"\s{TIMESTAMP}", line[:200])
        for line in lines[:100]
    )


def _value(cell: str) -> Hashable:
    """Returns the cell as a number if it is one. `1,234` stays text, since its comma could mean either thing."""
    number = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
    return Decimal(number) if _NUMBER.fullmatch(number) else cell


@dataclass
class TextTable(Shape):
    """Rows with the same columns, which are delimited or aligned."""

    lines: list[str]
    header: _TableRow | None
    rows: list[_TableRow]
    other_lines: list[int]
    # Whether the output goes on after `lines`.
    is_partial: bool = False

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        for start, line in enumerate(lines[:_TITLE_LINES]):
            if _RULE.match(line):
                continue
            delimiters = [mark for mark in "\t,;|│" if mark in line]
            if "  " in line.strip():
                delimiters.append(" ")
            for delimiter in delimiters:
                # A few lines tell whether the rest is worth parsing.
                if trial := cls._parse(lines[: start + _TRIAL_ROWS], start, delimiter):
                    max_lines = _MAX_CELLS // (len(trial.rows[0].cells) + 1)
                    if (table := cls._parse(lines[:max_lines], start, delimiter)) and len(lines) > max_lines:
                        table.is_partial = True
                        table.other_lines += range(max_lines, len(lines))[-_MIN_ROWS:]
                    return table
        return None

    @classmethod
    def _parse(cls, lines: list[str], start: int, delimiter: str) -> Self | None:
        """Parses the lines from `start` on, or returns None unless nearly all have the same number of cells."""
        parsed = list(_aligned(lines, start) if delimiter == " " else _delimited(lines, start, delimiter))
        others = [row for row in parsed[1:] if not _RULE.match(lines[row.start])]
        rows = [row for row in others if len(row.cells) == len(parsed[0].cells)]
        if len(rows) < max(_MIN_ROWS, 0.95 * len(others)):
            return None
        first = parsed[0]
        other_lines = [i for i in range(start) if not _RULE.match(lines[i])]
        other_lines += [row.start for row in others if len(row.cells) != len(first.cells)]
        if _is_header(first.cells, rows, delimiter):
            return cls(lines, first, rows, other_lines)
        # A spreadsheet's title fills one cell of its row.
        is_bare = sum(map(bool, first.cells)) > 2 and not start and _is_data(lines, delimiter)
        return cls(lines, None, [first, *rows], other_lines) if is_bare else None

    def _columns(self) -> Columns:
        names = self.header.cells if self.header else [""] * len(self.rows[0].cells)
        value = cache(_value)
        columns = {}
        for i, name in enumerate(names[:_MAX_COLUMNS]):
            label = name if name and names.count(name) == 1 else f"{name or 'column'} {i + 1}"
            columns[label] = {row: value(each.cells[i]) for row, each in enumerate(self.rows)}
        return columns

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        rows, total = self.rows, len(self.rows)
        columns = self._columns()
        width = min(_MAX_WIDTH, budget.hard // 4)

        def quote(row: _TableRow) -> str:
            return numbered(row.start + 1, fit_line(self.lines[row.start], request.intent, width))

        lines = [f"table: {counted(total, 'row')}, {counted(len(rows[0].cells), 'column')}"]
        if self.is_partial:
            lines[0] += f"; partial: these figures cover only lines 1-{len(self.lines)}"
        lines += describe_columns(columns, total, budget.hard // 3)
        if self.header:
            lines.append(quote(self.header))
        relevant = most_relevant([" ".join(row.cells) for row in rows if request.terms], request.intent)
        groups = ([RowGroup("the intent matches", relevant)] if relevant else []) + outliers(columns, total)
        share = (budget.hard - size_of_lines(lines)) * 2 // 3
        lines += render_groups(groups, lambda i: quote(rows[i]), "row", share)
        # A table that nearly fits gets the whole budget. Of a much larger one, a sample is enough.
        left = budget.minus(size_of_lines(lines))
        share = left.hard if sum(map(len, self.lines)) < 3 * budget.hard else left.soft
        ends, unshown = first_and_last(total, lambda i: quote(rows[i]), "row", share)
        next_range = f"{rows[min(unshown, total - 1)].start + 1}-"
        return Digest(first_that_fit([*lines, *ends], budget.hard), next_range=next_range)
