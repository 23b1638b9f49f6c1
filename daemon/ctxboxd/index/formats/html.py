"""Converts a web page to Markdown, for searching and reading rather than for rendering again.

So emphasis has no marks, and nothing is escaped but a line of prose that would pass for a heading or a fence.
"""

import re
import unicodedata
from collections.abc import Callable, Sized
from typing import Literal, NamedTuple

from lxml import etree

from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.formats.html_elements import (
    BLOCKS,
    HEADINGS,
    TAB_LABEL,
    Element,
    LinkChooser,
    Signature,
    classes,
    copied,
    has_tag,
    is_gutter,
    is_invisible,
    is_left_out,
    language_of,
    move_tab_labels,
    signature_of,
)
from ctxboxd.index.formats.html_values import write_values
from ctxboxd.index.formats.markdown import backticks_around, escaped, fenced
from ctxboxd.index.formats.omissions import without_marks
from ctxboxd.index.formats.tables import Cell, grid_of, pipe_table

# No parsed text holds a NUL, so it can stand for <br> until a paragraph's spaces are collapsed.
_BREAK = "\0"
_PREFORMATTED = re.compile(r"white-space\s*:\s*pre\s*(?:;|$)")
_GRID_COLUMNS = {"two-column-summary": 2, "three-column-summary": 3, "four-column-summary": 4}
_ROW_GROUPS = ("thead", "tbody", "tfoot")
_HAS_LOOSE_CONTENT = etree.XPath("boolean((.|tbody|tr|*/tr)/text()[normalize-space()] | (tr|*/tr)/pre)")
_MAX_INDENT = 24
_MAX_COLUMN_SPAN = 1000


class _MarkdownBlock(NamedTuple):
    text: str
    kind: Literal["prose", "item", "verbatim"]


class _MarkdownWriter:
    """Call `children` with the page's root, then `text`. `_WRITERS` has the method for each tag."""

    def __init__(self, links: LinkChooser) -> None:
        self.has_title = False
        self._links = links
        self._blocks: list[_MarkdownBlock] = []
        self._words: list[str] = []
        # What each line begins with, and what the next line begins with instead if it opens a list item.
        self._indent = self._marker = ""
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
                    self._end_paragraph()
                    self._words.append(f"**{label}**")
                    self._end_paragraph()
                _WRITERS.get(tag, _MarkdownWriter._inline)(self, element)
            if text := element.tail:
                self._words.append(text)

    def _end_paragraph(self) -> None:
        if not self._words:
            return
        text = "".join(self._words)
        self._words = []
        if text.isspace() or not (lines := _lines(text)):
            return
        body = f"\n{self._indent}".join(map(escaped, lines))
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
        """Writes an inline element, and wraps its text with `mark` if that is on one line."""
        words, start = self._words, len(self._words)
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
            self.children(element)  # Such a tag was never closed.
        elif may_have_lines and "\n" in (text := copied(element, keeps_spaces)):
            self._add_verbatim(fenced(text, language_of(element)))
        else:
            self._marked(element, _code_span, is_plain=True)

    def _strikethrough(self, element: Element) -> None:
        self._marked(element, lambda text: f"~~{text}~~")

    def _break(self, _: Element) -> None:
        self._words.append(_BREAK)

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

    def _div(self, element: Element) -> None:
        if signature := signature_of(element, "div"):
            self._signature(signature, 0)
        elif _PREFORMATTED.search(element.get("style", "")) and not has_tag(element, "pre"):
            self._code(element)
        elif width := next((_GRID_COLUMNS[name] for name in classes(element) if name in _GRID_COLUMNS), 0):
            cells = list(element)
            was_plain, self._is_plain = self._is_plain, True
            self._rows([cells[start : start + width] for start in range(0, len(cells), width)])
            self._is_plain = was_plain
        else:
            self._block(element)

    def _code(self, element: Element) -> None:
        if signature := signature_of(element, "pre"):
            self._signature(signature, 0)
        elif (text := copied(element)).strip():
            self._add_verbatim(fenced(text, language_of(element)))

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
        self._block(element)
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
        self._block(element)

    def _quote(self, element: Element) -> None:
        self._indented(element, "> ", "> ")

    def _table(self, table: Element) -> None:
        if _HAS_LOOSE_CONTENT(table):
            self._block(table)
            return
        rows: list[list[Element]] = []
        parts = sorted(table, key=lambda part: part.tag == "tfoot")
        for row in (row for part in parts for row in (part if part.tag in _ROW_GROUPS else [part])):
            cells = _cells_of(row)
            if row.tag != "tr":
                # Captions, and whatever else strays into a table, are shown above it.
                self._end_paragraph()
                if not is_left_out(row, str(row.tag)):
                    _WRITERS.get(str(row.tag), _MarkdownWriter._block)(self, row)
            elif not is_left_out(row, "tr"):
                rows.append(cells[1:] if len(cells) == 2 and is_gutter(*cells) else cells)
        self._rows(rows)

    def _rows(self, rows: list[list[Element]]) -> None:
        """Writes rows of cells as a Markdown table, if they fit in one."""
        self._end_paragraph()
        contents: dict[Cell, list[_MarkdownBlock]] = {}

        def spanning(element: Element) -> tuple[Cell, int, int]:
            blocks = self._blocks_in(element)
            contents[cell := Cell(_one_line(blocks), element.tag == "th")] = blocks
            width = min(_span(element, "colspan") or 1, _MAX_COLUMN_SPAN)
            return cell, _span(element, "rowspan") or len(rows), width

        grid = grid_of(map(spanning, row) for row in rows)
        has_code = any(block.kind == "verbatim" for blocks in contents.values() for block in blocks)
        if not has_code and any(len(cells) > 1 for cells in grid):
            if table := pipe_table(grid):
                self._add_verbatim(table)
            return
        once = ([contents.pop(cell, []) for cell in cells] for cells in grid)
        has_header = has_code and len(rows[0]) > 1 and all(cell.tag == "th" for cell in rows[0])
        self._cells_in_sequence([cells for cells in once if any(cells)], has_header)

    def _cells_in_sequence(self, grid: list[list[list[_MarkdownBlock]]], has_header: bool) -> None:
        """Writes the cells one after another, each under its column's name, since a table's row can't hold code."""
        names = [_one_line(cell) for cell in grid[0]] if has_header and len(grid) > 1 else []
        if any(len(name) > 80 or "```" in name for name in names):
            names = []
        for cells in grid[1:] if names else grid:
            for column, cell in enumerate(cells):
                if cell and column < len(names) and names[column]:
                    self._blocks.append(_MarkdownBlock(f"**{names[column]}**", "prose"))
                self._blocks += cell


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
    return int(given) if given.isdecimal() and len(given) < 6 else 1


def _cells_of(row: Element) -> list[Element]:
    """Returns a row's cells. Among several, each that takes up room counts, or the rest would shift."""
    if len(row) > 2:
        return [cell for cell in row if not (is_invisible(cell) or cell.tag in ("script", "style", "template"))]
    return [cell for cell in row if not is_left_out(cell, str(cell.tag))]


_WRITERS: dict[str, Callable[[_MarkdownWriter, Element], None]] = {
    **dict.fromkeys(BLOCKS, _MarkdownWriter._block),
    **dict.fromkeys(HEADINGS, _MarkdownWriter._heading),
    **dict.fromkeys(("pre", "xmp", "listing"), _MarkdownWriter._code),
    **dict.fromkeys(("code", "tt", "kbd", "samp"), _MarkdownWriter._inline_code),
    **dict.fromkeys(("del", "s", "strike"), _MarkdownWriter._strikethrough),
    **dict.fromkeys(("label", "td", "th", "button"), _MarkdownWriter._spaced),
    "a": _MarkdownWriter._link,
    "blockquote": _MarkdownWriter._quote,
    "br": _MarkdownWriter._break,
    "dd": _MarkdownWriter._description,
    "div": _MarkdownWriter._div,
    "dt": _MarkdownWriter._term,
    "li": _MarkdownWriter._item,
    "ol": _MarkdownWriter._ordered_list,
    "section": _MarkdownWriter._section,
    "table": _MarkdownWriter._table,
}


_MIN_PAGE_TEXT = 80
# The writer makes up to four calls for each level, and Python allows a thousand.
_MAX_DEPTH = 200
_MAX_ATTRIBUTES = 300
_PIECE_BYTES = 16_384
# A browser reads on after these, while libxml2 leaves the rest out of the body.
_EARLY_END = re.compile(r"(?i)</(?:body|html)\s*>")
_NESTING_TAG = re.compile(r"(?i)</?(?!(?:p|pre|h[1-6]|br|script|style|title|nav)[\s/>])([a-z][^\s<>/]*+)[^<>]*+>")
_LINE_BREAKING = frozenset("div li dt dd tr td th section article blockquote".split())
_APP_ROOT_ID = re.compile(r"root|app|__\w+")


class _LimitChecker:
    """A parser target that only checks the limits. Building a tree takes quadratic time in one tag's attributes."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_over_limit = False

    def start(self, tag: str, attributes: Sized) -> None:
        self.depth += 1
        self.is_over_limit |= self.depth > _MAX_DEPTH or len(attributes) > _MAX_ATTRIBUTES

    def end(self, tag: str) -> None:
        self.depth -= 1

    def close(self) -> None:
        pass


def _parse(html: str) -> Element | None:
    """Returns the page's tree, or None if it is beyond the limits. Those bound all later work too."""
    data, checker = html.encode(), _LimitChecker()
    dry_run = etree.HTMLParser(encoding="utf-8", target=checker, huge_tree=True)  # type: ignore[call-overload]
    for start in range(0, len(data), _PIECE_BYTES):
        dry_run.feed(data[start : start + _PIECE_BYTES])
        if checker.is_over_limit:
            return None
    if data:
        dry_run.close()
    if checker.is_over_limit:
        return None
    # A picture in a `data:` address can be larger than libxml2 allows by default.
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, collect_ids=False, huge_tree=True
    )
    root = etree.fromstring(data, parser)
    return etree.Element("html") if root is None else root


def _tree(html: str) -> Element:
    html = _EARLY_END.sub("", html)
    if (root := _parse(html)) is None:
        # Tags that are never closed make a page this deep, and its text can be read without them.
        root = _parse(_NESTING_TAG.sub(lambda tag: "<br>" if tag[1].lower() in _LINE_BREAKING else "", html))
    if root is None:
        raise Unreadable(
            f"HTML over {_MAX_DEPTH} levels deep, or with over {_MAX_ATTRIBUTES} attributes in a tag; save it as text"
        )
    return root


def _needs_scripts(root: Element, text: str) -> bool:
    """Whether the page is an empty shell that JavaScript would fill."""
    if len(text) >= _MIN_PAGE_TEXT or root.find(".//script") is None:
        return False
    has_app_root = any(_APP_ROOT_ID.fullmatch(div.get("id", "")) and not len(div) for div in root.iter("div"))
    return has_app_root or not text or bool(re.search(r"(?i)loading|javascript", text))


def convert(html: str, url: str | None) -> str:
    """Returns the page as Markdown. `url` is its address, or None for a file, whose links are then dropped."""
    root = _tree(html)
    move_tab_labels(root)
    write_values(root, html)
    writer = _MarkdownWriter(LinkChooser(url, root))
    writer.children(root)
    text = writer.text()
    if _needs_scripts(root, without_marks(text).strip()):
        raise Unreadable("a page that needs JavaScript to show its content")
    title = " ".join((root.findtext("head/title") or "")[:300].split())
    return f"# {title}\n\n{text}\n" if text and title and not writer.has_title else f"{text}\n"
