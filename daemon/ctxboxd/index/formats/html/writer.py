"""Writes a page's elements as Markdown, for searching and reading rather than for rendering again.

So emphasis has no marks, and nothing is escaped but a line of prose that would pass for a heading or a fence.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Literal, NamedTuple
from urllib.parse import urljoin

from lxml import etree

from ctxboxd.index.formats.html import code
from ctxboxd.index.formats.html.code import Signature, signature_of
from ctxboxd.index.formats.html.elements import BLOCKS, HEADINGS, TAB_LABEL, Element, classes, has_tag, is_left_out
from ctxboxd.index.formats.markdown import backticks_around, fenced

# The budget for links' addresses: this many characters, and one more for every so many of the page's text.
_FREE_CHARACTERS = 1000
_TEXT_PER_CHARACTER = 10
# Javadoc, rustdoc and Sphinx give such a title to a link that only names a type or a member.
_API_TITLE = re.compile(
    r"(?:class|interface|enum|annotation|record|type parameter)\b.{0,20} in |\(in |"
    r"(?:struct|enum|trait|primitive|type|fn|macro|mod|union|constant) [\w:]+$"
)


class LinkChooser:
    """Decides which links keep their addresses, within a budget that grows with the page's text."""

    def __init__(self, url: str | None, root: Element) -> None:
        base = root.find("head/base[@href]")
        self._page = url or ""
        self._base = self._page if base is None else _absolute(self._page, base.get("href", "")) or self._page
        self._seen = {"", self._page}
        self._spent = 0
        # The writer counts the page's text so far here.
        self.text_size = 0

    def address(self, link: Element, label: str) -> str:
        """Returns the address to show for a link, or "". A local file's links lead nowhere useful, and get none."""
        href = link.get("href", "").strip()
        budget = _FREE_CHARACTERS + self.text_size // _TEXT_PER_CHARACTER
        if not self._page or href[:1] in ("", "#") or self._spent + len(href) > budget:
            return ""
        if label[0] == label[-1] == "`" or _API_TITLE.match(link.get("title", "")):
            return ""
        address = _absolute(self._base, href)
        page = address.partition("#")[0]
        if page in self._seen or address == label or self._spent + len(address) > budget:
            return ""
        self._seen.add(page)
        self._spent += len(address)
        return address


def _absolute(base: str, href: str) -> str:
    try:
        address = urljoin(base, href).replace(" ", "%20")
    except ValueError:
        return ""
    return address if address.startswith(("http://", "https://", "mailto:")) and len(address) < 2000 else ""


# No parsed text holds a NUL, so it can stand for <br> until a paragraph's spaces are collapsed.
_BREAK = "\0"
_LOOKS_LIKE_MARKUP = re.compile(r"^([> ]*+(?:[-*] +)?)(?=#{1,6}\s|`{3,}+[^`]*$|~~~|={3,}$|-{3,}$)")
_PREFORMATTED = re.compile(r"white-space\s*:\s*pre\s*(?:;|$)")
_GRID_COLUMNS = {"two-column-summary": 2, "three-column-summary": 3, "four-column-summary": 4}
_ROW_GROUPS = ("thead", "tbody", "tfoot")
_HAS_LOOSE_CONTENT = etree.XPath("boolean((.|tbody|tr|*/tr)/text()[normalize-space()] | (tr|*/tr)/pre)")
_MAX_INDENT = 24
_MAX_SPAN = 20


class _MarkdownBlock(NamedTuple):
    text: str
    kind: Literal["prose", "item", "verbatim"]


class MarkdownWriter:
    """Call `children` with the page's root, then `text`. `_WRITERS` has the method for each tag."""

    def __init__(self, links: LinkChooser) -> None:
        self.has_title = False
        self._links = links
        self._blocks: list[_MarkdownBlock] = []
        self._words: list[str] = []
        # What each line begins with, and what the next line begins with instead if it opens a list item.
        self._indent = ""
        self._marker = ""
        # The level of the last heading, or of the member whose description this is.
        self._level = 1
        self._member = ""
        # Whether inline markup is left out, as it is inside code, headings and Javadoc's summaries.
        self._is_plain = False

    def text(self) -> str:
        self._end_paragraph()
        parts = []
        before = ""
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
                if label := element.get(TAB_LABEL):
                    self._tab_label(label)
                _WRITERS.get(tag, MarkdownWriter._inline)(self, element)
            if text := element.tail:
                self._words.append(text)

    def _end_paragraph(self) -> None:
        if not self._words:
            return
        text = "".join(self._words)
        self._words = []
        if text.isspace() or not (lines := _lines(text)):
            return
        body = f"\n{self._indent}".join(map(_escaped, lines))
        self._links.text_size += len(body)
        self._blocks.append(_MarkdownBlock((self._marker or self._indent) + body, "item" if self._marker else "prose"))
        self._marker = ""

    def _add_verbatim(self, text: str) -> None:
        """Adds code, a table or a heading. Those are never indented, so that they can be copied."""
        self._end_paragraph()
        if self._marker.endswith(". "):
            self._blocks.append(_MarkdownBlock(self._marker.rstrip(), "item"))
        self._marker = ""
        self._blocks.append(_MarkdownBlock(text, "verbatim"))

    def _blocks_in(self, element: Element) -> list[_MarkdownBlock]:
        """Returns an element's blocks without adding them to the page."""
        outer = self._blocks, self._words, self._indent, self._marker
        self._blocks = []
        self._words = []
        self._indent = ""
        self._marker = ""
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
        """Writes an inline element, and wraps its text with `mark` if that is on one line."""
        words = self._words
        start = len(self._words)
        was_plain = self._is_plain
        self._is_plain = was_plain or is_plain
        self.children(element)
        self._is_plain = was_plain
        if was_plain or words is not self._words:
            return
        text = "".join(words[start:])
        if (inner := text.strip()) and _BREAK not in inner:
            before = " " if text[0].isspace() else ""
            after = " " if text[-1].isspace() else ""
            words[start:] = [before, mark(inner), after]

    def _link(self, element: Element) -> None:
        def mark(label: str) -> str:
            address = self._links.address(element, label)
            return f"[{label}]({address})" if address else label

        self._marked(element, mark)

    def _inline_code(self, element: Element) -> None:
        keeps_spaces = bool(_PREFORMATTED.search(element.get("style", "")))
        may_have_lines = keeps_spaces or (len(element) and has_tag(element, "br") and not self._is_plain)
        if len(element) and has_tag(element, "pre", "p", "table", *HEADINGS):
            # Such a tag was never closed.
            self.children(element)
        elif may_have_lines and "\n" in (text := code.copied(element, keeps_spaces)):
            self._add_verbatim(fenced(text, code.language_of(element)))
        else:
            self._marked(element, _code_span, is_plain=True)

    def _superscript(self, element: Element) -> None:
        self._marked(element, lambda text: f"^{text}" if text.lstrip("-−").isalnum() else text)

    def _strikethrough(self, element: Element) -> None:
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

    def _div(self, element: Element) -> None:
        if signature := signature_of(element, "div"):
            self._signature(signature, 0)
        elif _PREFORMATTED.search(element.get("style", "")) and not has_tag(element, "pre"):
            self._code(element)
        elif width := next((_GRID_COLUMNS[name] for name in classes(element) if name in _GRID_COLUMNS), 0):
            cells = list(element)
            was_plain = self._is_plain
            self._is_plain = True
            self._rows([cells[start : start + width] for start in range(0, len(cells), width)])
            self._is_plain = was_plain
        else:
            self._block(element)

    def _code(self, element: Element) -> None:
        if signature := signature_of(element, "pre"):
            self._signature(signature, 0)
        elif (text := code.copied(element)).strip():
            self._add_verbatim(fenced(text, code.language_of(element)))

    def _title(self, level: int, title: str) -> None:
        if title := " ".join(_lines(title)):
            # Javadoc lays its members out as a list, which a reader never sees.
            self._indent = ""
            self._add_verbatim(f"{'#' * min(level, 6)} {title}")
            self.has_title |= level == 1

    def _signature(self, signature: Signature, level: int) -> None:
        self._title(level, signature.name)
        if signature.code:
            self._add_verbatim(fenced(signature.code, signature.language))

    def _heading(self, element: Element) -> None:
        self._level = int(str(element.tag)[1])
        self._member = ""
        if signature := signature_of(element, str(element.tag)):
            self._signature(signature, self._level)
            return
        was_plain, self._is_plain = self._is_plain, True
        blocks = self._blocks_in(element)
        self._is_plain = was_plain
        self._end_paragraph()
        # A heading that was never closed holds the blocks after it.
        title = blocks.pop(0).text if blocks and blocks[0].kind != "verbatim" else ""
        self._title(self._level, title)
        self._blocks += blocks

    def _term(self, element: Element) -> None:
        if not (signature := signature_of(element, "dt")):
            self._block(element)
            return
        # Overloads share one heading.
        name = "" if signature.name == self._member else signature.name
        self._member = signature.name
        self._signature(signature._replace(name=name), self._level + 1)

    def _description(self, element: Element) -> None:
        level = self._level
        if self._member:
            self._level += 1
        self._member = ""
        self._end_paragraph()
        self.children(element)
        self._end_paragraph()
        self._level = level

    def _indented(self, element: Element, marker: str, indent: str) -> None:
        self._end_paragraph()
        outer = self._indent
        if len(outer) < _MAX_INDENT:
            self._indent = outer + indent
        self._marker = (self._marker if 0 < len(self._marker) < _MAX_INDENT else outer) + marker
        self.children(element)
        self._end_paragraph()
        self._indent = outer
        self._marker = ""

    def _item(self, element: Element) -> None:
        number = element.get("value", "")[:9]
        marker = f"{number}. " if number.isdecimal() else "- "
        self._indented(element, marker, " " * len(marker))

    def _ordered_list(self, element: Element) -> None:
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
                self._stray_part(row)
            elif not is_left_out(row, "tr"):
                rows.append(cells[1:] if len(cells) == 2 and code.is_gutter(*cells) else cells)
        self._rows(rows)

    def _stray_part(self, element: Element) -> None:
        self._end_paragraph()
        if not is_left_out(element, str(element.tag)):
            _WRITERS.get(str(element.tag), MarkdownWriter._block)(self, element)

    def _rows(self, rows: list[list[Element]]) -> None:
        """Writes rows of cells as a Markdown table, if they fit in one."""
        self._end_paragraph()
        grid: list[list[list[_MarkdownBlock]]] = []
        # For each column, this has the last row that a cell above reaches down to.
        covered: dict[int, int] = {}
        for number, row in enumerate(rows):
            cells: list[list[_MarkdownBlock]] = []
            for cell in row:
                while len(cells) < _MAX_SPAN and covered.get(len(cells), -1) >= number:
                    cells.append([])
                covered[len(cells)] = number + _span(cell, "rowspan") - 1
                cells += [self._blocks_in(cell), *[[]] * (min(_span(cell, "colspan"), _MAX_SPAN) - 1)]
            if any(cells):
                grid.append(cells)
        if any(block.kind == "verbatim" for cells in grid for cell in cells for block in cell):
            self._cells_in_sequence(grid, has_header=len(rows[0]) > 1 and all(cell.tag == "th" for cell in rows[0]))
        elif any(len(cells) > 1 for cells in grid):
            lines = [f"| {' | '.join(map(_one_line, cells))} |" for cells in grid]
            self._add_verbatim("\n".join([lines[0], "| --- " * len(grid[0]) + "|", *lines[1:]]))
        else:
            self._cells_in_sequence(grid, has_header=False)

    def _cells_in_sequence(self, grid: list[list[list[_MarkdownBlock]]], has_header: bool) -> None:
        """Writes the cells one after another, each under its column's name, since a table's row can't hold code."""
        names = [_one_line(cell) for cell in grid[0]] if has_header and len(grid) > 1 else []
        if any(len(name) > 80 or "```" in name for name in names):
            names = []
        body = grid[1:] if names else grid
        for cells in body:
            for column, cell in enumerate(cells):
                if cell and column < len(names) and names[column]:
                    self._blocks.append(_MarkdownBlock(f"**{names[column]}**", "prose"))
                self._blocks += cell


def _escaped(line: str) -> str:
    """Escapes a line of prose that would pass for a heading or a fence."""
    mark = _LOOKS_LIKE_MARKUP.match(line) if line[0] in ">-*#`~=" else None
    return f"{mark[1]}\\{line[mark.end() :]}" if mark else line


def _lines(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\u200b", "").replace("\xad", ""))
    return [" ".join(words) for line in text.split(_BREAK) if (words := line.split())]


def _one_line(blocks: list[_MarkdownBlock]) -> str:
    return " ".join(block.text for block in blocks).replace("\n", " ")


def _code_span(text: str) -> str:
    marks = backticks_around(text, 1)
    space = " " if "`" in text else ""
    return f"{marks}{space}{text}{space}{marks}"


def _span(cell: Element, name: str) -> int:
    given = cell.get(name, "")
    return max(int(given), 1) if given.isdecimal() and len(given) < 6 else 1


_WRITERS: dict[str, Callable[[MarkdownWriter, Element], None]] = {
    **dict.fromkeys(BLOCKS, MarkdownWriter._block),
    **dict.fromkeys(HEADINGS, MarkdownWriter._heading),
    **dict.fromkeys(("pre", "xmp", "listing"), MarkdownWriter._code),
    **dict.fromkeys(("code", "tt", "kbd", "samp"), MarkdownWriter._inline_code),
    **dict.fromkeys(("del", "s", "strike"), MarkdownWriter._strikethrough),
    **dict.fromkeys(("label", "td", "th", "button"), MarkdownWriter._spaced),
    "a": MarkdownWriter._link,
    "blockquote": MarkdownWriter._quote,
    "br": MarkdownWriter._break,
    "dd": MarkdownWriter._description,
    "div": MarkdownWriter._div,
    "dt": MarkdownWriter._term,
    "img": MarkdownWriter._image,
    "li": MarkdownWriter._item,
    "ol": MarkdownWriter._ordered_list,
    "section": MarkdownWriter._section,
    "sup": MarkdownWriter._superscript,
    "table": MarkdownWriter._table,
}
