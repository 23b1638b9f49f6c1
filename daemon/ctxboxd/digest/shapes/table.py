"""A table: each column's range or common values, the rows that stand out, and the first and last rows."""

import csv
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from decimal import Decimal
from functools import cache
from typing import NamedTuple, Self

from ctxboxd.digest.excerpts import fitted
from ctxboxd.digest.log.prefixes import TIMESTAMP
from ctxboxd.digest.question import Digest, Question, Room
from ctxboxd.digest.quoting import first_that_fit, numbered, size_of_lines
from ctxboxd.digest.shapes import fields
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.digest.text import counted

_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,29})(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3})?")
_RULE = re.compile(r"[\s|+=:,;─┼┌┐└┘├┤┬┴-]*$|\(\d+ rows?\)$")
_COLUMN_NAME = re.compile(r"[%#]?[^\W\d][^=;{}\"]{0,60}$")
_TITLE_LINES, _FEWEST_ROWS, _WIDEST = 4, 8, 400


class _Row(NamedTuple):
    at: int
    cells: list[str]


def _delimited(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """A quoted cell may go on over several lines."""
    quoting = csv.QUOTE_NONE if delimiter in "|│" else csv.QUOTE_MINIMAL
    reader, start = csv.reader(lines, delimiter=delimiter, quoting=quoting), 0
    for cells in reader:
        is_boxed = delimiter in "|│" and len(cells) > 2 and not cells[0].strip() and not cells[-1].strip()
        yield _Row(start, [cell.strip().lstrip("\ufeff") for cell in (cells[1:-1] if is_boxed else cells)])
        start = reader.line_num


def _aligned(lines: list[str]) -> Iterator[_Row]:
    """Columns set apart by spaces. The last one may hold spaces itself."""
    header = lines[0]
    starts = [match.start() for match in re.finditer(r"(?:^|(?<=  ))\S", header)]
    sample = [line for line in lines[1:100] if not _RULE.match(line)]
    is_flush = all(line[at - 1 : at] in (" ", "") for line in sample[:-2] for at in starts[1:])
    is_flush &= len(starts) > 1 and all(
        len(line[a:b].split()) for line in sample[:1] for a, b in zip(starts, starts[1:2], strict=False)
    )
    names = header.split()
    for at, line in enumerate(lines):
        if is_flush:
            cells = [line[a:b].strip() for a, b in zip([0, *starts[1:]], [*starts[1:], None], strict=True)]
            fits = all(line[start - 1 : start] in (" ", "") for start in starts[1:]) and len(line) > starts[1]
            yield _Row(at, cells if fits else [])
        else:
            yield _Row(at, line.split(None, len(names) - 1))


def _is_header(cells: list[str]) -> bool:
    named = [cell for cell in cells if _COLUMN_NAME.match(cell) and len(cell.split()) < 6]
    return len(set(named)) >= max(2, 0.7 * len(cells))


def _value(cell: str) -> Hashable:
    return Decimal(cell) if _NUMBER.fullmatch(cell) else cell


class Table(Shape):
    def __init__(self, lines: list[str], header: _Row | None, rows: list[_Row], strays: list[int]) -> None:
        self._lines = lines
        self._header = header
        self._rows = rows
        self.strays = strays

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        for start in range(min(_TITLE_LINES, len(lines))):
            for delimiter in (*(mark for mark in "\t,;|│" if mark in lines[start]), " "):
                # A few lines tell whether the rest is worth parsing.
                if cls._parse(lines[: start + 200], start, delimiter) and (
                    table := cls._parse(lines, start, delimiter)
                ):
                    return table
        return None

    @classmethod
    def _parse(cls, lines: list[str], start: int, delimiter: str) -> Self | None:
        if _RULE.match(lines[start]) or (delimiter == " " and "  " not in lines[start].strip()):
            return None
        try:
            first, *others = (
                _aligned(lines[start:]) if delimiter == " " else _delimited(lines[start:], delimiter)
            )
        except csv.Error:
            return None
        first, *others = (_Row(row.at + start, row.cells) for row in (first, *others))
        others = [row for row in others if not _RULE.match(lines[row.at])]
        rows = [row for row in others if len(row.cells) == len(first.cells)]
        if len(rows) < max(_FEWEST_ROWS, 0.95 * len(others)):
            return None
        strays = [at for at in range(start) if not _RULE.match(lines[at])]
        strays += [row.at for row in others if len(row.cells) != len(first.cells)]
        if _is_header(first.cells) and not _is_like_its_rows(first, rows, delimiter):
            return cls(lines, first, rows, strays)
        is_bare = delimiter in ",;\t" and len(first.cells) > 2 and not start and _is_data(lines, delimiter)
        return cls(lines, None, [first, *rows], strays) if is_bare else None

    def digest(self, question: Question, room: Room) -> Digest:
        rows, total = self._rows, len(self._rows)
        names = self._header.cells if self._header else [""] * len(rows[0].cells)
        names = [
            name if name and names.count(name) == 1 else f"{name or 'column'} {at + 1}"
            for at, name in enumerate(names)
        ]
        value = cache(_value)
        columns = {
            name: {row: value(each.cells[at]) for row, each in enumerate(rows)}
            for at, name in enumerate(names[:200])
        }

        def quote(index: int) -> str:
            return numbered(index + 1, fitted(self._lines[index], question.wanted, _WIDEST))

        lines = [f"table: {counted(total, 'row')}, {counted(len(names), 'column')}"]
        lines += [
            *fields.profile(columns, total, room.most // 3),
            *([quote(self._header.at)] if self._header else []),
        ]
        asked = (
            most_relevant([" ".join(row.cells) for row in rows], question.wanted) if question.terms else []
        )
        groups = [fields.Oddity("the intent matches", asked)] * bool(asked) + fields.oddities(columns, total)
        lines += fields.groups_of_rows(
            groups, lambda row: quote(rows[row].at), "row", (room.most - size_of_lines(lines)) * 2 // 3
        )
        # Rows that nearly fit are worth all the room. Of very many, a sample is enough.
        is_modest = sum(map(len, self._lines)) < 4 * room.most
        left = (
            (room.most if is_modest else max(room.usual, min(room.most, size_of_lines(lines) + 600)))
            - size_of_lines(lines)
            - 60
        )
        last = first_that_fit([quote(row.at) for row in rows[-2:]], left // 2)
        first = first_that_fit(
            (quote(row.at) for row in rows[: total - len(last)]), left - size_of_lines(last)
        )
        between = [f"  … {counted(count, 'row')}"] if (count := total - len(first) - len(last)) else []
        lines += ["--- the first and last rows", *first, *between, *last]
        return Digest(
            first_that_fit(lines, room.most), read_on=f"{rows[len(first)].at + 1}-" if between else ""
        )


def _is_like_its_rows(first: _Row, rows: list[_Row], delimiter: str) -> bool:
    """A log's first line can pass for a header, but its words come again below it."""
    again = Counter(
        at for row in rows[:100] for at, cell in enumerate(row.cells) if cell and cell == first.cells[at]
    )
    has_log_words = any(re.search(r"\d\d:\d\d|: |\.\.\.|[/(]\w+\.\w", cell) for cell in first.cells)
    is_wordy = (
        delimiter == " "
        and not all(cell[:1].isupper() or not cell[:1].isalpha() for cell in first.cells)
        and len(first.cells) < 3
    )
    return any(count > 2 for count in again.values()) or has_log_words or is_wordy


def _is_data(lines: list[str], delimiter: str) -> bool:
    """Without a header, only tight cells tell a table from sentences or a log."""
    sample = lines[:100]
    is_loose = any(f"{delimiter} " in line or re.search(rf"\s{TIMESTAMP}", line[:200]) for line in sample)
    return not is_loose and all(
        len(line.split(" ")) <= 3 * line.count(delimiter) + 1 for line in sample if line
    )
