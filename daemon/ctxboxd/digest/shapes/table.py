"""A table: each column's range or common values, the rows that stand out, and the first and last rows."""

import csv
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import NamedTuple, Self

from ctxboxd.digest.excerpts import fitted
from ctxboxd.digest.log.prefixes import TIMESTAMP
from ctxboxd.digest.quoting import first_that_fit, numbered, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.fields import Columns, profile
from ctxboxd.digest.shapes.rows import Group, first_and_last, outliers, render
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted

_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,29})(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3})?")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?:\d\d?|\d{4,})")
_RULE = re.compile(r"[\s|+=:,;─┼┌┐└┘├┤┬┴-]*$|\(\d+ rows?\)$")
_COLUMN_NAME = re.compile(r"[%#]?[^\W\d][^=;{}\"]{0,60}$|(?:19|20)\d\d(?:-\d\d){0,2}$")
_LOG_WORDS = re.compile(r"\d\d:\d\d|: |\.\.\.|^\S*/\S*/")
_MOST_CELLS, _LONGEST_ROW = 600_000, 30
_TITLE_LINES, _FEWEST_ROWS, _TRIAL_ROWS, _MOST_COLUMNS, _WIDEST = 4, 8, 200, 200, 400


class _Row(NamedTuple):
    at: int
    cells: list[str]


def _delimited(lines: list[str], start: int, delimiter: str) -> Iterator[_Row]:
    """Splits rows at the delimiter. A quote that isn't closed within a few lines is only a character."""
    is_drawn, at = delimiter in "|│", start
    while at < len(lines):
        line, length = lines[at].removeprefix("\ufeff"), 1
        cells = line.split(delimiter)
        if '"' in line and not is_drawn:
            reader = csv.reader([line, *lines[at + 1 : at + _LONGEST_ROW]], delimiter=delimiter, strict=True)
            with suppress(csv.Error):
                cells, length = next(reader), reader.line_num
        is_boxed = is_drawn and len(cells) > 2 and not cells[0].strip() and not cells[-1].strip()
        yield _Row(at, [cell.strip() for cell in (cells[1:-1] if is_boxed else cells)])
        at += length


def _aligned(lines: list[str], start: int) -> Iterator[_Row]:
    """Splits rows where the names begin if they line up so, and otherwise at spaces."""
    starts = [match.start() for match in re.finditer(r"(?<=  )\S", lines[start].rstrip())]
    starts = starts[lines[start].startswith("  ") :]

    def is_flush(line: str) -> bool:
        return len(line) > starts[0] and all(line[at - 1 : at] in (" ", "") for at in starts)

    sample = [line for line in lines[start : start + _TRIAL_ROWS] if not _RULE.match(line)]
    is_by_position = bool(starts) and sum(map(is_flush, sample)) >= len(sample) - 2
    splits = len(lines[start].split()) - 1
    for at, line in enumerate(lines[start:], start):
        if not is_by_position:
            yield _Row(at, line.split(None, splits))
        elif is_flush(line):
            yield _Row(at, [line[a:b].strip() for a, b in zip([0, *starts], [*starts, None], strict=True)])
        else:
            yield _Row(at, [])


def _is_header(names: list[str], rows: list[_Row], delimiter: str) -> bool:
    """Whether these name the columns. A log's first line can look so, but its words come again below."""
    named = {name for name in names if _COLUMN_NAME.match(name) and len(name.split()) < 6}
    again = Counter(
        at for row in rows[:100] for at, cell in enumerate(row.cells) if cell and cell == names[at]
    )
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
    """The cell as a number if it is one. `1,234` stays text, since its comma could mean either."""
    number = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
    return Decimal(number) if _NUMBER.fullmatch(number) else cell


@dataclass
class Table(Shape):
    """Rows with the same columns, which are delimited or aligned."""

    lines: list[str]
    header: _Row | None
    rows: list[_Row]
    strays: list[int]
    # Whether the output goes on after `lines`.
    is_partial: bool = False

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        for start, line in enumerate(lines[:_TITLE_LINES]):
            delimiters = [mark for mark in "\t,;|│" if mark in line] + [" "] * ("  " in line.strip())
            for delimiter in delimiters if not _RULE.match(line) else ():
                # A few lines tell whether the rest is worth parsing.
                if trial := cls._parse(lines[: start + _TRIAL_ROWS], start, delimiter):
                    most = _MOST_CELLS // (len(trial.rows[0].cells) + 1)
                    if (table := cls._parse(lines[:most], start, delimiter)) and len(lines) > most:
                        table.is_partial = True
                        table.strays += range(most, len(lines))[-_FEWEST_ROWS:]
                    return table
        return None

    @classmethod
    def _parse(cls, lines: list[str], start: int, delimiter: str) -> Self | None:
        parsed = list(_aligned(lines, start) if delimiter == " " else _delimited(lines, start, delimiter))
        others = [row for row in parsed[1:] if not _RULE.match(lines[row.at])]
        rows = [row for row in others if len(row.cells) == len(parsed[0].cells)]
        if len(rows) < max(_FEWEST_ROWS, 0.95 * len(others)):
            return None
        first = parsed[0]
        strays = [at for at in range(start) if not _RULE.match(lines[at])]
        strays += [row.at for row in others if len(row.cells) != len(first.cells)]
        if _is_header(first.cells, rows, delimiter):
            return cls(lines, first, rows, strays)
        # A spreadsheet's title fills one cell of its row.
        is_bare = sum(map(bool, first.cells)) > 2 and not start and _is_data(lines, delimiter)
        return cls(lines, None, [first, *rows], strays) if is_bare else None

    def _columns(self) -> Columns:
        names = self.header.cells if self.header else [""] * len(self.rows[0].cells)
        value, columns = cache(_value), {}
        for at, name in enumerate(names[:_MOST_COLUMNS]):
            label = name if name and names.count(name) == 1 else f"{name or 'column'} {at + 1}"
            columns[label] = {row: value(each.cells[at]) for row, each in enumerate(self.rows)}
        return columns

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        rows, total, columns = self.rows, len(self.rows), self._columns()
        width = min(_WIDEST, room.most // 4)

        def quote(row: _Row) -> str:
            return numbered(row.at + 1, fitted(self.lines[row.at], question.wanted, width))

        lines = [f"table: {counted(total, 'row')}, {counted(len(rows[0].cells), 'column')}"]
        if self.is_partial:
            lines[0] += f"; partial: these figures cover only lines 1-{len(self.lines)}"
        lines += profile(columns, total, room.most // 3)
        lines += [quote(self.header)] if self.header else []
        asked = most_relevant([" ".join(row.cells) for row in rows if question.terms], question.wanted)
        groups = ([Group("the intent matches", asked)] if asked else []) + outliers(columns, total)
        share = (room.most - size_of_lines(lines)) * 2 // 3
        lines += render(groups, lambda at: quote(rows[at]), "row", share)
        # Rows that nearly fit are worth all the room. Of very many, a sample is enough.
        left = room.less(size_of_lines(lines))
        share = left.most if sum(map(len, self.lines)) < 3 * room.most else left.usual
        ends, unshown = first_and_last(total, lambda at: quote(rows[at]), "row", share)
        read_on = f"{rows[min(unshown, total - 1)].at + 1}-"
        return Digest(first_that_fit([*lines, *ends], room.most), read_on=read_on)
