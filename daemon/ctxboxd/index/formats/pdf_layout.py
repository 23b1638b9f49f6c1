"""Finds the lines and the tables of a PDF's page, from where its pieces of text stand. No I/O."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ctxboxd.index.formats.markdown import escaped
from ctxboxd.index.formats.tables import Cell, Grid, pipe_table

_MAX_CELL_LINES = 12
# The lines of one cell are less than this share of their height apart.
_LINE_GAP = 0.4
_NUMBER = re.compile(r"\W*\d[\d\W]*")
# Two columns read as well as lines do, and lists and code would pass for them.
_MIN_COLUMNS, _MAX_COLUMNS = 3, 60


class Piece(NamedTuple):
    """Text with no wide gap in it. `top` is greater than `bottom`."""

    text: str
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def line_height(self) -> float:
        return self.height / (self.text.count("\n") + 1)

    def is_over(self, other: "Piece") -> bool:
        return self.left < other.right and other.left < self.right and other.top < self.top - self.height / 2

    def is_level_with(self, other: "Piece") -> bool:
        return min(self.top, other.top) - max(self.bottom, other.bottom) > 0.3 * min(self.height, other.height)


# A line of prose is a row of one piece.
Row = list[Piece]
# A straight line: where it crosses one axis, and where it begins and ends on the other.
Rule = tuple[float, float, float]


def _united(pieces: list[Piece], separator: str = "\n") -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    texts, lefts, bottoms, rights, tops = zip(*pieces, strict=True)
    return Piece(separator.join(texts), min(lefts), min(bottoms), max(rights), max(tops))


def is_ruled(rules: list[Rule], low: float, high: float, at: float) -> bool:
    """Whether one of the sorted rules lies between `low` and `high`, and passes `at`."""
    between = rules[bisect_left(rules, (low,)) : bisect_left(rules, (high,))]
    return any(start < at < end for _, start, end in between)


def _wraps(upper: Piece, lower: Piece, rules: list[Rule]) -> bool:
    """Whether two pieces can be lines of one cell."""
    if not upper.is_over(lower) or upper.bottom - lower.top > _LINE_GAP * lower.height:
        return False
    if _NUMBER.fullmatch(upper.text) and _NUMBER.fullmatch(lower.text):
        return False
    return not is_ruled(rules, lower.top - lower.height / 4, upper.bottom + upper.height / 10, lower.left + 1)


def _next_cell(pieces: list[Piece], start: int, edge: float, rules: list[Rule]) -> list[Piece]:
    """Returns the lines of the cell that begins at `start`. They all stay to the right of `edge`."""
    lines = [pieces[start]]
    for piece in pieces[start + 1 : start + _MAX_CELL_LINES + 1]:
        if piece.left < edge or not _wraps(lines[-1], piece, rules):
            break
        lines.append(piece)
    return lines


def _first_cell(rows: list[Row], beside: Piece, rules: list[Rule]) -> list[Piece]:
    """Returns those of the last rows that are the lines of one cell, to the left of another."""
    lines = [rows[-1][0]]
    outer_gap = float("inf")
    for row in reversed(rows[-_MAX_CELL_LINES - 1 : -1]):
        if len(row) > 1 or row[0].right > beside.left or not _wraps(row[0], lines[0], rules):
            outer_gap = _united(row).bottom - lines[0].top
            break
        lines.insert(0, row[0])
    if len(lines) > _MAX_CELL_LINES:
        return lines[-1:]
    # Lines that are higher than the other cell belong to the row only if some padding sets them all apart.
    if len(lines) > 1 and outer_gap < lines[0].bottom - lines[1].top + 0.2 * lines[0].height:
        return [line for line in lines if line.bottom < beside.top - 0.3 * line.height] or lines[-1:]
    return lines


def _by_rows(pieces: list[Piece]) -> Iterator[Piece]:
    """Yields the pieces as they are drawn, except that a table that is drawn column by column comes row by row."""
    strips: list[list[Piece]] = []
    for piece in pieces:
        if strips and (last := strips[-1][-1]).is_over(piece) and last.bottom - piece.top > 0.2 * piece.height:
            strips[-1].append(piece)
        else:
            strips.append([piece])
    start = 0
    while start < len(strips):
        first, end = strips[start], start + 1
        while (
            len(first) > 2
            and end < min(len(strips), start + _MAX_COLUMNS)
            and all(len(piece.text) < 30 and piece.left > strips[end - 1][-1].right for piece in strips[end])
            and all(any(abs(piece.top - line.top) < 1 for line in first[-200:]) for piece in strips[end])
        ):
            end += 1
        if end - start >= _MIN_COLUMNS and sum(len(strip) > 1 for strip in strips[start:end]) > 1:
            table = [piece for strip in strips[start:end] for piece in strip]
            yield from sorted(table, key=lambda piece: sum(line.top > piece.top + 1 for line in first))
            start = end
        else:
            yield from first
            start += 1


def rows_of(pieces: list[Piece], rules: list[Rule]) -> list[Row]:
    """Groups pieces in the order in which they are drawn, which keeps a page's columns of prose apart.

    `rules` has the horizontal lines, in order.
    """
    pieces = list(_by_rows(pieces))
    rows: list[Row] = []
    index = 0
    while index < len(pieces):
        piece, row = pieces[index], rows[-1] if rows else []
        if row and piece.left >= row[-1].right:
            lines = _next_cell(pieces, index, row[-1].right, rules)
            cell = _united(lines)
            first = _first_cell(rows, cell, rules) if len(row) == 1 else row
            if len(lines) <= _MAX_CELL_LINES and cell.is_level_with(_united(first)):
                if len(row) == 1:
                    rows[-len(first) :] = [[_united(first)]]
                rows[-1].append(cell)
                index += len(lines)
                continue
        if row and piece.right <= row[-1].left and piece.is_level_with(row[-1]) and "\n" not in row[-1].text:
            row.append(piece)
        else:
            rows.append([piece])
        index += 1
    return rows


def insert(rows: list[Row], piece: Piece, is_inline: bool) -> None:
    """Puts a form's value or a mark at its place: in the row beside it, or else after the row above it."""
    level = [row for row in rows if is_inline and piece.is_level_with(_united(row))]
    if level:
        row = min(level, key=lambda row: min(max(each.left - piece.right, piece.left - each.right) for each in row))
        row.insert(sum(each.left < piece.left for each in row), piece)
        return
    above = [(row[0].bottom, -index) for index, row in enumerate(rows) if row[0].top > piece.top]
    rows.insert(1 - min(above)[1] if above else 0, [piece])


@dataclass
class _Column:
    left: float
    right: float
    # The rows that have a cell in it.
    rows: set[int] = field(default_factory=set)

    def overlaps(self, other: "Piece | _Column") -> bool:
        return self.left < other.right and other.left < self.right

    def absorb(self, other: "_Column") -> None:
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)
        self.rows |= other.rows


def _columns(rows: list[Row]) -> list[_Column]:
    """Returns the columns that the cells stand in. The narrowest go first, so that a merged cell doesn't join two."""
    columns: list[_Column] = []
    cells = [_Column(cell.left, cell.right, {n}) for n, row in enumerate(rows) if len(row) > 1 for cell in row]
    for cell in sorted(cells, key=lambda cell: cell.right - cell.left):
        met = [column for column in columns if column.overlaps(cell)]
        if len(met) < 2 or sum(len(each.rows) for each in met) == len(set[int]().union(*(each.rows for each in met))):
            for column in met:
                columns.remove(column)
                column.absorb(cell)
                cell = column
            columns.append(cell)
        if len(columns) > _MAX_COLUMNS:
            return []
    columns.sort(key=lambda column: column.left)
    # A header and the cells below it may be aligned differently, and then look like two columns.
    headers, headless = sum(column.rows == {0} for column in columns), sum(0 not in column.rows for column in columns)
    has_empty_corner = bool(columns) and 0 not in columns[0].rows and headless > headers
    joined: list[_Column] = []
    for column in columns:
        is_pair = joined and joined[-1].rows.isdisjoint(column.rows) and {0} in (joined[-1].rows, column.rows)
        if is_pair and not (has_empty_corner and len(joined) == 1):
            joined[-1].absorb(column)
        else:
            joined.append(column)
    return joined


def _grid(rows: list[Row], columns: list[_Column]) -> Grid:
    grid = []
    for row in rows:
        cells = [Cell() for _ in columns]
        for piece in row:
            met = [n for n, column in enumerate(columns) if column.overlaps(piece)]
            met = met or [min(range(len(columns)), key=lambda n: abs(columns[n].left - piece.left))]
            cell = cells[met[0]]
            cell.text = f"{cell.text} {piece.text}".strip()
            for n in met[1:] if len(row) > 1 else ():
                if not cells[n].text and not any(other is not piece and columns[n].overlaps(other) for other in row):
                    cells[n] = cell
        grid.append(cells)
    return grid


def _table_end(rows: list[Row], start: int) -> int:
    """Returns the end of the rows that may be one table. Some may have a single cell, if that is narrow."""
    end, widest_gap = start + 1, 0.0
    for index in range(end, len(rows)):
        row, above = rows[index], _united(rows[index - 1])
        gap, height = above.bottom - _united(row).top, min(cell.line_height for cell in row)
        limit = 3 * height if index - start < 3 else max(2.5 * widest_gap, 1.6 * height)
        if index - end > 2 or not -above.height < gap < limit:
            break
        widest_gap = max(widest_gap, gap)
        if len(row) > 1:
            end = index + 1
        elif sum(row[0].left < cell.right and cell.left < row[0].right for cell in rows[end - 1]) > 1:
            break
    return end


def _is_table(rows: list[Row], columns: list[_Column]) -> bool:
    """Whether the cells keep to their columns. Justified prose, formulas and lists of contents don't."""
    shared = sum(len(column.rows) > 1 for column in columns)
    if len(columns) < _MIN_COLUMNS or shared < 2 or 3 * shared <= len(columns):
        return False
    cells = [cell for row in rows[1:] if len(row) > 1 for cell in row]
    strays = sum(sum(column.overlaps(cell) for column in columns) != 1 or ". . ." in cell.text for cell in cells)
    return 10 * strays <= len(cells)


class PageWriter:
    """Writes pages in order. A table that goes on from the page before gets its header again."""

    def __init__(self) -> None:
        self._open_table: tuple[list[_Column], list[Cell]] | None = None

    def lines(self, rows: list[Row]) -> Iterator[str]:
        earlier, self._open_table = self._open_table, None
        start = 0
        while start < len(rows):
            end = _table_end(rows, start) if len(rows[start]) > 1 else start + 1
            part = rows[start:end]
            columns = _columns(part) if len(part) > 1 else []
            if _is_table(part, columns):
                grid = _grid(part, columns)
                if earlier and start <= 1 and _continues(grid[0], columns, *earlier):
                    columns = earlier[0]
                    grid = [earlier[1], *_grid(part, columns)]
                earlier = None
                self._open_table = (columns, grid[0]) if len(rows) - end <= 2 else None
                yield f"\n{pipe_table(grid)}\n"
            else:
                for row in part:
                    yield from map(escaped, _united(row, " ").text.split("\n"))
            start = end


def _continues(first: list[Cell], columns: list[_Column], above: list[_Column], header: list[Cell]) -> bool:
    """Whether a table has the columns of an earlier one, and begins with data and not with a header of its own."""
    fits = all(sum(column.overlaps(each) for each in above) == 1 for column in columns) and len(columns) <= len(above)
    has_number = any(cell.text[-1:].isdigit() or cell.text[:1].isdigit() for cell in first)
    return fits and has_number and first[0].text != header[0].text
