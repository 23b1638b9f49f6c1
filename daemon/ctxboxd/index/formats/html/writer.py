"""Writes a page's elements as Markdown, for searching and reading rather than for rendering again.

So emphasis has no marks, and nothing is escaped but a line of prose that would pass for a heading or a fence.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Literal, NamedTuple

from lxml import etree

from ctxboxd.index.formats.fences import backticks_around, fenced
from ctxboxd.index.formats.html import code, tabs
from ctxboxd.index.formats.html.elements import BLOCKS, HEADINGS, Element, classes, holds, is_left_out
from ctxboxd.index.formats.html.links import Links
from ctxboxd.index.formats.html.signatures import Signature, signature_of

# No parsed text holds a NUL, so it can stand for <br> until a paragraph's spaces are collapsed.
_BREAK = "\0"
_FALSE_MARK = re.compile(r"^([> ]*+(?:[-*] +)?)(?=#{1,6}\s|`{3,}+[^`]*$|~~~|={3,}$|-{3,}$)")
_PREFORMATTED = re.compile(r"white-space\s*:\s*pre\s*(?:;|$)")
_GRID_COLUMNS = {"two-column-summary": 2, "three-column-summary": 3, "four-column-summary": 4}
_ROW_GROUPS = ("thead", "tbody", "tfoot")
_HAS_LOOSE_CONTENT = etree.XPath("boolean((.|tbody|tr|*/tr)/text()[normalize-space()] | (tr|*/tr)/pre)")
_DEEPEST_INDENT = 24
_WIDEST_SPAN = 20


class _Block(NamedTuple):
    text: str
    kind: Literal["prose", "item", "whole"]


class Writer:
    def __init__(self, links: Links) -> None:
        self.has_title = False
        self._links = links
        self._blocks: list[_Block] = []
        self._words: list[str] = []
        # What each line begins with, and what the next line begins with instead if it opens a list item.
        self._indent, self._marker = "", ""
        # The level of the last heading, or of the member whose description this is.
        self._level = 1
        self._member = ""
        # Code, headings and Javadoc's summaries have no marks inside them.
        self._is_plain = False

    def text(self) -> str:
        self._end_paragraph()
        parts, before = [], ""
        for block in self._blocks:
            parts += ["\n" if before == block.kind == "item" else "\n\n", block.text]
            before = block.kind
        return "".join(parts[1:])

    def children(self, parent: Element) -> None:
        if text := parent.text:
            self._words.append(text)
        for element in parent:
            tag = str(element.tag)
            if not is_left_out(element, tag):
                if label := element.get(tabs.LABEL):
                    self._tab_label(label)
                _WRITERS.get(tag, Writer._inline)(self, element)
            if text := element.tail:
                self._words.append(text)

    def _end_paragraph(self) -> None:
        if not self._words:
            return
        text, self._words = "".join(self._words), []
        if text.isspace() or not (lines := _lines(text)):
            return
        body = f"\n{self._indent}".join(map(_escaped, lines))
        self._links.text_size += len(body)
        self._blocks.append(
            _Block((self._marker or self._indent) + body, "item" if self._marker else "prose")
        )
        self._marker = ""

    def _whole(self, text: str) -> None:
        """Code, tables and headings stand at the margin wherever they are, so that they can be copied."""
        self._end_paragraph()
        if self._marker.endswith(". "):
            self._blocks.append(_Block(self._marker.rstrip(), "item"))
        self._marker = ""
        self._blocks.append(_Block(text, "whole"))

    def _apart(self, element: Element) -> list[_Block]:
        """Gives an element's blocks without writing them."""
        outer = self._blocks, self._words, self._indent, self._marker
        self._blocks, self._words, self._indent, self._marker = [], [], "", ""
        self.children(element)
        self._end_paragraph()
        blocks = self._blocks
        self._blocks, self._words, self._indent, self._marker = outer
        return blocks

    def _inline(self, element: Element) -> None:
        # Sphinx's and rustdoc's style sheets set these apart from the word before.
        if element.get("class", "").startswith(("classifier", "stab", "since", "structfield")):
            self._words.append(" ")
        self.children(element)

    def _marked(self, element: Element, mark: Callable[[str], str], is_plain: bool = False) -> None:
        words, start, was_plain = self._words, len(self._words), self._is_plain
        self._is_plain = was_plain or is_plain
        self.children(element)
        self._is_plain = was_plain
        if was_plain or words is not self._words:
            return
        text = "".join(words[start:])
        if (inner := text.strip()) and _BREAK not in inner:
            words[start:] = [" " * text[0].isspace(), mark(inner), " " * text[-1].isspace()]

    def _link(self, element: Element) -> None:
        def mark(label: str) -> str:
            address = self._links.address(element, label)
            return f"[{label}]({address})" if address else label

        self._marked(element, mark)

    def _inline_code(self, element: Element) -> None:
        keeps_spaces = bool(_PREFORMATTED.search(element.get("style", "")))
        may_have_lines = keeps_spaces or (len(element) and holds(element, "br") and not self._is_plain)
        if len(element) and holds(element, "pre", "p", "table", *HEADINGS):
            # Such a tag was never closed.
            self.children(element)
        elif may_have_lines and "\n" in (text := code.copied(element, keeps_spaces)):
            self._whole(fenced(text, code.language_of(element)))
        else:
            self._marked(element, _code_span, is_plain=True)

    def _raised(self, element: Element) -> None:
        self._marked(element, lambda text: f"^{text}" if text.lstrip("-−").isalnum() else text)

    def _struck(self, element: Element) -> None:
        self._marked(element, lambda text: f"~~{text}~~")

    def _break(self, _: Element) -> None:
        self._words.append(_BREAK)

    def _image(self, element: Element) -> None:
        if "math" in classes(element):
            self._words.append(element.get("alt", ""))

    def _spaced(self, element: Element) -> None:
        self._words.append(" ")
        self.children(element)
        self._words.append(" ")

    def _block(self, element: Element) -> None:
        self._end_paragraph()
        self.children(element)
        self._end_paragraph()

    def _section(self, element: Element) -> None:
        # rustdoc puts a member's version before its heading, where it would pass for the last member's.
        if (first := next(iter(element), None)) is not None and "rightside" in classes(first):
            element.append(first)
        self._block(element)

    def _tab_label(self, label: str) -> None:
        self._end_paragraph()
        self._words.append(f"**{label}**")
        self._end_paragraph()

    def _division(self, element: Element) -> None:
        if signature := signature_of(element, "div"):
            self._signature(signature, 0)
        elif _PREFORMATTED.search(element.get("style", "")) and not holds(element, "pre"):
            self._code(element)
        elif width := next((_GRID_COLUMNS[name] for name in classes(element) if name in _GRID_COLUMNS), 0):
            cells, was_plain, self._is_plain = list(element), self._is_plain, True
            self._rows([cells[start : start + width] for start in range(0, len(cells), width)])
            self._is_plain = was_plain
        else:
            self._block(element)

    def _code(self, element: Element) -> None:
        if signature := signature_of(element, "pre"):
            self._signature(signature, 0)
        elif (text := code.copied(element)).strip():
            self._whole(fenced(text, code.language_of(element)))

    def _title(self, level: int, title: str) -> None:
        if title := " ".join(_lines(title)):
            # Javadoc lays its members out as a list, which a reader never sees.
            self._indent = ""
            self._whole(f"{'#' * min(level, 6)} {title}")
            self.has_title |= level == 1

    def _signature(self, signature: Signature, level: int) -> None:
        self._title(level, signature.name)
        if signature.code:
            self._whole(fenced(signature.code, signature.language))

    def _heading(self, element: Element) -> None:
        self._level, self._member = int(str(element.tag)[1]), ""
        if signature := signature_of(element, str(element.tag)):
            self._signature(signature, self._level)
            return
        was_plain, self._is_plain = self._is_plain, True
        blocks = self._apart(element)
        self._is_plain = was_plain
        self._end_paragraph()
        # A heading that was never closed holds the blocks after it.
        title = blocks.pop(0).text if blocks and blocks[0].kind != "whole" else ""
        self._title(self._level, title)
        self._blocks += blocks

    def _term(self, element: Element) -> None:
        if not (signature := signature_of(element, "dt")):
            self._block(element)
            return
        # Overloads share one heading.
        name, self._member = signature.name * (signature.name != self._member), signature.name
        self._signature(signature._replace(name=name), self._level + 1)

    def _description(self, element: Element) -> None:
        level = self._level
        self._level, self._member = level + bool(self._member), ""
        self._end_paragraph()
        self.children(element)
        self._end_paragraph()
        self._level = level

    def _indented(self, element: Element, marker: str, indent: str) -> None:
        self._end_paragraph()
        outer = self._indent
        if len(outer) < _DEEPEST_INDENT:
            self._indent = outer + indent
        self._marker = (self._marker if 0 < len(self._marker) < _DEEPEST_INDENT else outer) + marker
        self.children(element)
        self._end_paragraph()
        self._indent, self._marker = outer, ""

    def _item(self, element: Element) -> None:
        number = element.get("value", "")[:9]
        marker = f"{number}. " if number.isdecimal() else "- "
        self._indented(element, marker, " " * len(marker))

    def _numbered(self, element: Element) -> None:
        number = 1
        for index, item in enumerate(element.iterchildren("li")):
            given = item.get("value") or ("" if index else element.get("start", ""))
            number = int(given) if given.isdecimal() and len(given) < 9 else number
            item.set("value", str(number))
            number += 1
        self._end_paragraph()
        self.children(element)
        self._end_paragraph()

    def _quote(self, element: Element) -> None:
        self._indented(element, "> ", "> ")

    def _table(self, table: Element) -> None:
        if _HAS_LOOSE_CONTENT(table):
            self._block(table)
            return
        rows: list[list[Element]] = []
        for row in (row for part in table for row in (part if part.tag in _ROW_GROUPS else [part])):
            cells = [cell for cell in row if not is_left_out(cell, str(cell.tag))]
            if row.tag != "tr":
                # Captions, and whatever else strays into a table, are shown above it.
                self._blocks_of(row)
            elif not is_left_out(row, "tr"):
                rows.append(cells[1:] if len(cells) == 2 and code.is_gutter(*cells) else cells)
        self._rows(rows)

    def _blocks_of(self, element: Element) -> None:
        self._end_paragraph()
        if not is_left_out(element, str(element.tag)):
            _WRITERS.get(str(element.tag), Writer._block)(self, element)

    def _rows(self, rows: list[list[Element]]) -> None:
        self._end_paragraph()
        grid: list[list[list[_Block]]] = []
        # For each column, this has the last row that a cell above reaches down to.
        covered: dict[int, int] = {}
        for number, row in enumerate(rows):
            cells: list[list[_Block]] = []
            for cell in row:
                while len(cells) < _WIDEST_SPAN and covered.get(len(cells), -1) >= number:
                    cells.append([])
                covered[len(cells)] = number + _span(cell, "rowspan") - 1
                cells += [self._apart(cell), *[[]] * (min(_span(cell, "colspan"), _WIDEST_SPAN) - 1)]
            if any(cells):
                grid.append(cells)
        if any(block.kind == "whole" for cells in grid for cell in cells for block in cell):
            self._unfolded(grid, has_header=len(rows[0]) > 1 and all(cell.tag == "th" for cell in rows[0]))
        elif any(len(cells) > 1 for cells in grid):
            lines = [f"| {' | '.join(map(_one_line, cells))} |" for cells in grid]
            self._whole("\n".join([lines[0], "| --- " * len(grid[0]) + "|", *lines[1:]]))
        else:
            self._unfolded(grid, has_header=False)

    def _unfolded(self, grid: list[list[list[_Block]]], has_header: bool) -> None:
        """A row is one line, which can't hold code. So the cells follow one another, each under its column's name."""
        names = [_one_line(cell) for cell in grid[0]] if has_header and len(grid) > 1 else []
        if any(len(name) > 80 or "```" in name for name in names):
            names = []
        for cells in grid[bool(names) :]:
            for column, cell in enumerate(cells):
                if cell and column < len(names) and names[column]:
                    self._blocks.append(_Block(f"**{names[column]}**", "prose"))
                self._blocks += cell


def _escaped(line: str) -> str:
    mark = _FALSE_MARK.match(line) if line[0] in ">-*#`~=" else None
    return f"{mark[1]}\\{line[mark.end() :]}" if mark else line


def _lines(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\u200b", "").replace("\xad", ""))
    return [" ".join(words) for line in text.split(_BREAK) if (words := line.split())]


def _one_line(blocks: list[_Block]) -> str:
    return " ".join(block.text for block in blocks).replace("\n", " ")


def _code_span(text: str) -> str:
    marks, space = backticks_around(text, 1), " " * ("`" in text)
    return f"{marks}{space}{text}{space}{marks}"


def _span(cell: Element, name: str) -> int:
    given = cell.get(name, "")
    return max(int(given), 1) if given.isdecimal() and len(given) < 6 else 1


_WRITERS: dict[str, Callable[[Writer, Element], None]] = {
    **dict.fromkeys(BLOCKS, Writer._block),
    **dict.fromkeys(HEADINGS, Writer._heading),
    **dict.fromkeys(("pre", "xmp", "listing"), Writer._code),
    **dict.fromkeys(("code", "tt", "kbd", "samp"), Writer._inline_code),
    **dict.fromkeys(("del", "s", "strike"), Writer._struck),
    **dict.fromkeys(("label", "td", "th", "button"), Writer._spaced),
    "a": Writer._link,
    "blockquote": Writer._quote,
    "br": Writer._break,
    "dd": Writer._description,
    "div": Writer._division,
    "dt": Writer._term,
    "img": Writer._image,
    "li": Writer._item,
    "ol": Writer._numbered,
    "section": Writer._section,
    "sup": Writer._raised,
    "table": Writer._table,
}
