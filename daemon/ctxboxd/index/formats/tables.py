"""Writes any format's table as a Markdown pipe table, in which each row makes sense with the header alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

# A merged cell's text is repeated in all that it covers, unless it is longer than this.
_MAX_REPEATED = 100
_MAX_HEADER_ROWS = 4
# Spans and padding can make a few cells into a vast grid, so a table gets at most this many more.
MAX_ADDED_CELLS = 200_000


@dataclass(eq=False, slots=True)
class Cell:
    """A cell. In a grid, a merged cell is the same object at each position that it covers."""

    text: str = ""
    is_header: bool = False


Grid = list[list[Cell]]


def grid_of(rows: Iterable[Iterable[tuple[Cell, int, int]]]) -> Grid:
    """Lays cells out as HTML does. Each comes with the number of rows and of columns that it spans."""
    grid: Grid = []
    # For each column, the cell that reaches down into it, and the last row that it covers.
    above: dict[int, tuple[Cell, int]] = {}
    added = 0
    for number, row in enumerate(rows):
        above = {column: span for column, span in above.items() if span[1] >= number and added < MAX_ADDED_CELLS}
        placed = {column: cell for column, (cell, _) in above.items()}
        column = own = 0
        for cell, height, width in row:
            while column in placed:
                column += 1
            for _ in range(width if added + column < MAX_ADDED_CELLS else 1):
                placed[column] = cell
                if height > 1:
                    above[column] = cell, number + height - 1
                column += 1
            own += 1
        grid.append([placed.get(column) or Cell() for column in range(max(placed, default=-1) + 1)])
        added += len(grid[-1]) - own
    return grid


def _is_banner(row: list[Cell]) -> bool:
    return len(row) > 1 and all(cell is row[0] for cell in row)


def _continues_header(row: list[Cell], below: list[Cell]) -> bool:
    """Whether the row below names the columns that this one only groups."""
    if all(cell.is_header or not cell.text for cell in below):
        return not _is_banner(below)
    has_group = any(left is right and left.text for left, right in pairwise(row))
    return has_group and (not row[0].text or any(upper is lower for upper, lower in zip(row, below, strict=False)))


def _text(cell: Cell, seen: set[Cell]) -> str:
    if len(cell.text) <= _MAX_REPEATED:
        return cell.text
    if cell in seen:
        return f"{cell.text[: _MAX_REPEATED // 2]}…"
    seen.add(cell)
    return cell.text


def _header(rows: Grid, width: int, seen: set[Cell]) -> list[str]:
    columns = (dict.fromkeys(row[column] for row in rows if column < len(row)) for column in range(width))
    return [" / ".join(filter(None, (_text(cell, seen) for cell in cells))) for cells in columns]


def _line(texts: list[str], width: int) -> str:
    escaped = (" ".join(text.split()).replace("|", "\\|") for text in texts)
    return f"| {' | '.join(escaped)} |" + "  |" * (width - len(texts))


def pipe_table(grid: Grid) -> str:
    """Returns the table without its empty rows, or "". A title that spans the first row goes above it."""
    if not (grid := [row for row in grid if any(cell.text for cell in row)]):
        return ""
    width, title = max(map(len, grid)), ""
    if len(grid) > 1 and _is_banner(grid[0]) and len(grid[0]) == width:
        title, grid = f"{' '.join(grid[0][0].text.split())}\n\n", grid[1:]
    # Where each row has a header of its own, as in a list of properties, the first is data like the rest.
    is_data = len(grid[0]) == 2 and grid[0][0].is_header and grid[0][0].text and not grid[0][1].is_header
    depth = 0 if is_data else 1
    while 0 < depth < min(_MAX_HEADER_ROWS, len(grid) - 1) and _continues_header(grid[depth - 1], grid[depth]):
        depth += 1
    padded = width if width * len(grid) - sum(map(len, grid)) < MAX_ADDED_CELLS else 0
    seen: set[Cell] = set()
    lines = [_line(_header(grid[:depth], width, seen), width), "| --- " * width + "|"]
    for row in grid[depth:]:
        cells = row[:1] if len(row) == width and _is_banner(row) else row
        lines.append(_line([_text(cell, seen) for cell in cells], padded))
    return title + "\n".join(lines)
