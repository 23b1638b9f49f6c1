"""Converts an Excel workbook to Markdown: each sheet under its name, with its cells as the user sees them."""

import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from lxml import etree
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from ctxboxd.index.formats.base import TooLarge, Unreadable
from ctxboxd.index.formats.formulas import joined_runs
from ctxboxd.index.formats.markdown import escaped
from ctxboxd.index.formats.number_formats import shown_number
from ctxboxd.index.formats.office import Package, graphic_text, paragraphs_in, use_newer_content
from ctxboxd.index.formats.omissions import omitted
from ctxboxd.index.formats.tables import MAX_ADDED_CELLS, Cell, pipe_table

# Sheets are read as streams, so they may be larger than a Word file.
_MAX_XML_BYTES, _MAX_NODES = 200_000_000, 30_000_000
# A long text counts as several cells, since one that is stored once can fill them all.
_MAX_CELLS, _CELL_CHARACTERS = 1_000_000, 30
_MAX_GRID_CELLS = 10_000_000
_PERIOD = re.compile(r"(?:19|20)\d\d(?:-\d\d-\d\d)?")
_UNCALCULATED = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_SHIFTS = {"superscript": 1, "subscript": -1}


@dataclass(eq=False, slots=True)
class _SheetCell(Cell):
    is_text: bool = True
    is_bold: bool = False


# Only the cells that hold something, by row and then by column.
_Row = dict[int, _SheetCell]
_Rows = dict[int, _Row]


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Gives a formula's stored result, or the formula itself if no spreadsheet program has ever worked it out."""

    # Some libraries store 0 for every formula, and ask that the workbook be calculated as it is opened.
    has_false_zeros = False

    def parse_cell(self, element: Any) -> Any:
        cell = super().parse_cell(element)
        if (formula := element.find(FORMULA_TAG)) is not None:
            is_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
            if (cell["value"] is None and not is_empty_text) or (cell["value"] == 0 and self.has_false_zeros):
                written = self.parse_formula(element)
                cell["value"] = f"{getattr(written, 'text', written)} (not calculated)"
            elif formula.get("ref") and formula.get("t") == "shared":
                self.parse_formula(element)  # Later cells refer to this one.
        return cell


def _shown(value: Any, code: str, workbook: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return shown_number(value, code, workbook.epoch)
    if isinstance(value, CellRichText):
        runs = ((str(run), 0 if isinstance(run, str) else _SHIFTS.get(run.font.vertAlign, 0)) for run in value)
        value = joined_runs(runs)
    text = str(value)
    return str(unescape(text) if "_x" in text else text).strip()


def _weight(text: str) -> int:
    return 1 + len(text) // _CELL_CHARACTERS


def _read_cells(sheet: Any, parser: _Parser, max_cells: int) -> tuple[_Rows, str]:
    """Returns the sheet's cells, and the mark for the rest if there are too many."""

    @cache
    def style(number: int) -> tuple[str, bool, bool]:
        cell = ReadOnlyCell(sheet, 1, 1, None, style_id=number)
        try:
            return cell.number_format, bool(cell.font.b), bool(cell.font.strike)
        except IndexError:  # Some exporters refer to styles that they never wrote.
            return "General", False, False

    rows: _Rows = {}
    for number, cells in parser.parse():
        for cell in cells:
            if (value := cell["value"]) is not None:
                code, is_bold, is_struck = style(cell["style_id"] or 0)
                if text := _shown(value, code, sheet.parent):
                    if (max_cells := max_cells - _weight(text)) < 0:
                        rows.pop(number, None)
                        return rows, omitted("sheet ending", f"from row {number:,}, as the workbook is too large")
                    shown = _SheetCell(f"~~{text}~~" if is_struck else text, False, cell["data_type"] != "n", is_bold)
                    rows.setdefault(cell["row"], {})[cell["column"]] = shown
    return rows, ""


def _add_comments(rows: _Rows, package: Package, part: str) -> None:
    comments: dict[str, list[str]] = {}
    for name in package.related(part, "threadedComment"):
        for comment in package.xml(name).iter("{*}threadedComment"):
            comments.setdefault(comment.get("ref", "A1"), []).append(comment.findtext("{*}text") or "")
    # Each thread also has a note, for older programs.
    for name in package.related(part, "comments"):
        for note in package.xml(name).iter("{*}comment"):
            comments.setdefault(note.get("ref", "A1"), ["".join(text.text or "" for text in note.iter("{*}t"))])
    for address, texts in comments.items():
        row, column = coordinate_to_tuple(address.partition(":")[0])
        rows.setdefault(row, {}).setdefault(column, _SheetCell()).text += f" [comment: {' / '.join(texts)}]"


def _spread_merged(rows: _Rows, ranges: list[Any]) -> None:
    """Puts each merged cell at all the positions that it covers, in the rows and columns that are in use."""
    numbers, columns = sorted(rows), sorted({column for row in rows.values() for column in row})
    room = MAX_ADDED_CELLS
    for merged in ranges:
        if cell := rows.get(merged.min_row, {}).get(merged.min_col):
            covered = columns[bisect_left(columns, merged.min_col) : bisect_right(columns, merged.max_col)]
            for number in numbers[bisect_left(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]:
                if (room := room - len(covered)) < 0:
                    return
                rows[number] |= dict.fromkeys(covered, cell)


def _mark_hidden(rows: _Rows, parser: _Parser) -> None:
    for number, row in rows.items():
        if parser.row_dimensions.get(str(number), {}).get("hidden") in ("1", "true"):
            first = row[min(row)]
            row[min(row)] = _SheetCell(f"{first.text} (hidden row)", False, first.is_text, first.is_bold)


def _hidden_columns(parser: _Parser) -> set[int]:
    spans = (span for span in parser.column_dimensions.values() if span.get("hidden") in ("1", "true"))
    return {column for span in spans for column in range(int(span["min"]), min(int(span["max"]), 16_384) + 1)}


def _has_only_labels(row: _Row) -> bool:
    return all(cell.is_text or _PERIOD.fullmatch(cell.text) for cell in row.values())


def _starts_table(rows: _Rows, number: int, table: list[_Row]) -> bool:
    """Whether a row after an empty one is a new table's title or header. Empty rows also stand amid data."""
    if len(set(rows[number].values())) == 1:
        number += 1 if number + 1 in rows else 2
    row, below, above = rows.get(number, {}), rows.get(number + 1, {}), table[-1]
    if len(row) < 2 or not below:
        return False
    if all(cell.is_bold for cell in row.values()) and not all(cell.is_bold for cell in below.values()):
        return _has_only_labels(row)
    if not all(cell.is_text for cell in row.values()):
        return False
    over_numbers = any(column in row and not cell.is_text for column, cell in (*below.items(), *above.items()))
    return over_numbers or len(row) > max(map(len, table[:20]))


def _tables(rows: _Rows) -> list[list[_Row]]:
    tables: list[list[_Row]] = []
    for number in sorted(rows):
        has_data = bool(tables) and any(len(set(row.values())) > 1 for row in tables[-1][:20])
        if not tables or (number - 1 not in rows and has_data and _starts_table(rows, number, tables[-1])):
            tables.append([])
        tables[-1].append(rows[number])
    return tables


def _table_blocks(table: list[_Row], hidden: set[int]) -> Iterator[str]:
    """Yields the titles above a table as lines, and then the table."""
    width, left = max(map(len, table[:20])), min(min(row) for row in table[:20])
    start = 0
    for row in table:
        cells = list(dict.fromkeys(row[column] for column in sorted(row)))
        is_alone = len(cells) == 1 and (len(row) == width or min(row) == left or width > 2 * len(row))
        is_property = len(cells) == 2 and min(row) == left and width >= (3 if cells[0].text.endswith(":") else 5)
        if not (is_alone or is_property):
            break
        yield escaped(" ".join(" ".join(cell.text for cell in cells).split()))
        start += 1
    if not (table := table[start:]):
        return
    columns = sorted({column for row in table for column in row})
    # A row that only groups the columns is followed by one that names them, and then by numbers.
    data = next((row for row in table[1:5] if not _has_only_labels(row)), {})
    for row, below in pairwise(table[:4]):
        groups, names = set(row.values()), set(below.values())
        is_grouping = len(groups) < len(names) - (0 if len(groups) < len(row) else 1)
        is_over_numbers = any(column in below and not cell.is_text for column, cell in data.items())
        if not (is_grouping and _has_only_labels(below) and (is_over_numbers or all(cell.is_bold for cell in names))):
            break
        for cell in names:
            cell.is_header = True
    for column in hidden.intersection(columns):
        table[0][column] = _SheetCell(f"{table[0].get(column, Cell()).text} (hidden column)")
    ends = {column: end for end, column in enumerate(columns, 1)}
    if sum(ends[max(row)] for row in table) > _MAX_GRID_CELLS:
        raise TooLarge(f"scatters its values over more than {_MAX_GRID_CELLS:,} cells")
    yield pipe_table([[row.get(column) or Cell() for column in columns[: ends[max(row)]]] for row in table])


def _drawings(package: Package, part: str) -> Iterator[str]:
    for name in package.related(part, "drawing"):
        use_newer_content(root := package.xml(name), "{*}oMath")
        for shape in root.iter("{*}sp", "{*}pic", "{*}graphicFrame"):
            yield "\n".join(map(escaped, paragraphs_in(shape))) or graphic_text(shape, package, name)
    for _ in (*package.related(part, "oleObject"), *package.related(part, "package")):
        yield omitted("embedded file")
    for name in package.related(part, "ctrlProp"):
        if (control := package.xml(name)).get("objectType") in ("CheckBox", "Radio"):
            yield f"[{'x' if control.get('checked') else ' '}] {control.get('fmlaLink', '')}"


def _blocks(package: Package) -> Iterator[str]:
    if "xl/styles.xml" in package.parts:
        # openpyxl is strict about these, which other programs write loosely, and no value depends on them.
        use_newer_content(styles := package.xml("xl/styles.xml"))
        etree.strip_elements(styles, "{*}cellStyles", "{*}dxfs", "{*}tableStyles")
        package.parts["xl/styles.xml"] = etree.tostring(styles)
    has_scripts = b"vertAlign" in package.parts.get("xl/sharedStrings.xml", b"")
    reader = ExcelReader(package.repacked(), read_only=True, data_only=True, keep_links=False, rich_text=has_scripts)
    reader.read()
    room = _MAX_CELLS
    for entry, link in reader.parser.find_sheets():
        blocks: list[str] = []
        if "chartsheet" not in link.Type:
            parser = _Parser(io.BytesIO(package.parts[link.target]), reader.shared_strings, data_only=True)
            parser.has_false_zeros = bool(_UNCALCULATED.search(package.parts.get("xl/workbook.xml", b"")))
            rows, ending = _read_cells(reader.wb[entry.name], parser, room)
            room -= sum(_weight(cell.text) for row in rows.values() for cell in row.values())
            _add_comments(rows, package, link.target)
            _spread_merged(rows, parser.merged_cells.mergeCell if parser.merged_cells else [])
            _mark_hidden(rows, parser)
            hidden = _hidden_columns(parser)
            for table in _tables(rows):
                blocks += _table_blocks(table, hidden)
            blocks.append(ending)
        if blocks := list(filter(None, [*blocks, *_drawings(package, link.target)])):
            yield f"# Sheet {' '.join(entry.name.split())}" + ("" if entry.state == "visible" else " (hidden)")
            yield from blocks


def convert(data: bytes) -> str:
    package = Package(data, _MAX_XML_BYTES, _MAX_NODES)
    if "xl/workbook.bin" in package.names:
        raise Unreadable("an Excel file in the binary format; save it as a plain .xlsx")
    return "\n\n".join(_blocks(package)) + "\n"
