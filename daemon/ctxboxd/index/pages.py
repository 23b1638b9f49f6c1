"""Makes the reply of ctx_read for a file's bytes or an indexed document: a page, or the part that a target names."""

import re
from collections.abc import Callable
from contextlib import closing
from functools import cache
from itertools import groupby
from typing import NamedTuple

from ctxboxd.digest.budget import comma_list, size_of_lines
from ctxboxd.digest.conversion import with_rows_as_lines
from ctxboxd.digest.quoting import numbered
from ctxboxd.digest.read_calls import read_call
from ctxboxd.digest.reading import ReadRequest, ReadResult, Target, page_bytes, read_streams
from ctxboxd.digest.stream import Stream, stream_of
from ctxboxd.index import store
from ctxboxd.index.chunking import extract, format_by_name, is_template
from ctxboxd.index.formats.base import BINARY, Unreadable
from ctxboxd.index.formats.binary import is_named_like_a_document, is_pdf
from ctxboxd.index.outline import Symbol, nearest_names, outline_lines, sections, symbol_at, symbols_named, symbols_of
from ctxboxd.support.decoding import canonical_encoding, decode
from ctxboxd.support.errors import NeedsWorker, Refusal
from ctxboxd.support.text import counted, printable, shorten, size_of

_PROSE = re.compile(r"(?i:\.(?:md[xc]?|markdown|[qr]md|txt))$|(?:^|/)[A-Z]+$")
# The lines to show on each side of one that has no definition around it.
_WINDOW_LINES = 20
# An outline takes at most this part of a page.
_OUTLINE_SHARE = 0.3
# A larger file is data or was generated, and gets no outline.
_MAX_PARSED_SIZE = 4 << 20


class PageRequest(NamedTuple):
    # The id to read on with, which has no target.
    name: str
    target: Target | None
    selection: ReadRequest
    budget: int


def _is_markup(path: str) -> bool:
    """Whether the file is converted although it is text, which `encoding` reads as it is."""
    return format_by_name(path) in ("html", "notebook")


def is_converted(path: str) -> bool:
    """Whether the index holds a conversion of the file, whose lines aren't the file's own."""
    return _is_markup(path) or is_named_like_a_document(path)


class _Pager:
    """Chooses the lines of one text for one request. The text is parsed only if that is needed."""

    def __init__(self, request: PageRequest, stream: Stream, note: str, parse: Callable[[], list[Symbol]]) -> None:
        self._name, self._target, self._selection, self._budget = request
        self._stream = stream
        self._headline = f"{printable(self._name)} · {counted(stream.lines, 'line')}" + (f" · {note}" if note else "")
        self._symbols = cache(parse)

    def reply(self) -> str:
        target = self._target
        if not self._stream.size:
            return self._headline
        if self._selection.lines:
            return self._page(self._selection.lines).text
        if target is None:
            return self._with_outline(1, self._stream.lines)
        if target.name:
            return self._named(target.name)
        if target.last or target.line > self._stream.lines:
            return self._page(f"{target.line}-{target.last or ''}").text
        return self._around(max(target.line, 1))

    def _titled(self, title: str) -> str:
        return f"{self._headline} · {printable(title)}" if title else self._headline

    def _page(self, lines: str, title: str = "", reserved: int = 0) -> ReadResult:
        selection = self._selection._replace(lines=lines)
        return read_streams(self._name, self._titled(title), [self._stream], selection, self._budget - reserved)

    def _rows(self, first: int, last: int) -> list[str]:
        lines = (self._stream.all_lines or [])[first - 1 : last]
        return [numbered(number, line) for number, line in enumerate(lines, first)]

    def _fits(self, first: int, last: int, title: str) -> bool:
        free = page_bytes(self._name, self._selection, self._budget - size_of(self._titled(title)) - 1)
        return size_of_lines(self._rows(first, last)) <= free

    def _with_outline(self, first: int, last: int, title: str = "") -> str:
        """Returns the first page of a range. If there is more, an outline of that stands above the last line."""
        lines = f"{first}-{last}"
        whole = self._page(lines, title)
        if not whole.has_more or self._selection.grep or self._selection.column:
            return whole.text
        # The outline's size decides where the page ends, so it is first made for the shortest page.
        reserved = int(self._budget * _OUTLINE_SHARE)
        for _ in range(2):
            page = self._page(lines, title, reserved)
            outline = outline_lines(self._symbols(), page.next_line, last, reserved)
            reserved = size_of_lines(outline)
        text, _, more = page.text.rpartition("\n")
        return "\n".join([text, *outline, more]) if outline and page.next_line > first else whole.text

    def _around(self, line: int) -> str:
        """Returns the symbol around a line, or else the nearest lines that fit."""
        symbol = symbol_at(self._symbols(), line)
        first, last, title = 1, self._stream.lines, ""
        if symbol:
            first, last, title = symbol.first, symbol.last, _described(symbol)
            if self._selection.grep or self._fits(first, last, title):
                return self._page(f"{first}-{last}", title).text
            title = f"part of {title}"
        for reach in range(_WINDOW_LINES, -1, -1):
            window = max(line - reach, first), min(line + reach, last)
            if self._fits(*window, title):
                break
        return self._page("{}-{}".format(*window), title).text

    def _named(self, name: str) -> str:
        """Returns the symbols of that name, or a list of them if they don't all fit."""
        found = symbols_named(self._symbols(), name)
        if not found:
            raise Refusal(self._missing(name))
        if len(found) == 1:
            return self._with_outline(found[0].first, found[0].last, _described(found[0]))
        headline = self._titled(f"{len(found):,} matches")
        if self._selection.grep:
            return self._page(f"{found[0].first}-{max(each.last for each in found)}", f"{len(found):,} matches").text
        rows = [headline]
        for each in found[: self._budget // 20]:
            rows += [f"--- {printable(_described(each))}", *self._rows(each.first, each.last)]
        if size_of_lines(rows) <= self._budget:
            return "\n".join(rows)
        lines = self._stream.all_lines or []
        longest = max(found, key=lambda each: each.length)
        more = f"more: {read_call(self._selection.reader, self._name, lines=f'{longest.first}-{longest.last}')}"
        listed = (
            f"{printable(_described(each))}: {''.join(lines[each.line - 1 : each.line]).strip()}" for each in found
        )
        listing = "\n".join([f"{headline}, too long to show together", *(shorten(row, 200) for row in listed)])
        return shorten(f"{shorten(listing, self._budget - size_of(more) - 1)}\n{more}", self._budget)

    def _missing(self, name: str) -> str:
        name = shorten(name, 200)
        search = read_call(self._selection.reader, self._name, grep=re.escape(re.split(r"::|\.", name)[-1] or name))
        nearest = comma_list(nearest_names(self._symbols(), name), 600)
        known = f"The nearest are {nearest}." if nearest else "None was found in it."
        return printable(f"{self._name} has no definition or heading {name!r}. {known} To search its text: {search}")


def _described(symbol: Symbol) -> str:
    lines = f"lines {symbol.first}-{symbol.last}" if symbol.length > 1 else f"line {symbol.first}"
    return f"{shorten(symbol.name, 200)}, {lines}"


def _conversion_note(request: PageRequest, path: str, encoding: str) -> str:
    if not _is_markup(path):
        return "converted to text"
    flag = "--encoding {}" if request.selection.reader == "command" else 'encoding="{}"'
    return f"converted to text; {flag.format(encoding or 'utf-8')} gives the file's own lines"


def file_page(request: PageRequest, path: str, converts_html: bool, may_parse: bool, content: bytes) -> str:
    """Returns the reply for a file. Unless it `may_parse`, it raises NeedsWorker where that would be needed."""
    asked = canonical_encoding(request.selection.encoding)
    text, encoding, is_binary = ("", "", True) if is_pdf(content) else decode(content, asked)
    # A template is code, and a line's number in a page comes from a traceback or from grep.
    is_source = is_template(text) or (request.target and request.target.line)
    converts = (converts_html and not is_source) or (not asked and path.lower().endswith(".ipynb"))
    if is_binary or converts:
        if not may_parse:
            raise NeedsWorker
        try:
            converted = extract(content, path, encoding=asked)
        except Unreadable as error:
            if str(error) == BINARY:
                raise Refusal(
                    f"{request.name} is not text, a document that ctxbox reads, or a PNG, JPEG, GIF or WebP picture. "
                    "Run a script on it."
                ) from None
            # Markup that can't be converted, such as a notebook with a merge conflict, is still text.
            if is_binary:
                raise Refusal(f"{request.name} is {error}.") from None
        else:
            stream, note = stream_of("text", converted.content.encode()), _conversion_note(request, path, encoding)
            return _Pager(request, stream, note, lambda: symbols_of(converted)).reply()
    stream = with_rows_as_lines(stream_of("text", text.encode(errors="replace")))

    def parse() -> list[Symbol]:
        if not may_parse:
            raise NeedsWorker
        return symbols_in("\n".join(stream.all_lines or []), path)

    return _Pager(request, stream, f"read as {encoding}" if encoding else "", parse).reply()


def symbols_in(content: str, path: str) -> list[Symbol]:
    """Returns the symbols of a file's own text. There are none if its conversion has other lines."""
    if is_converted(path) or len(content) > _MAX_PARSED_SIZE:
        return []
    try:
        text = extract(content.encode(), path, encoding="utf-8")
    except Unreadable:
        return []
    # The index takes any unknown text for Markdown, but in code a `#` begins a comment and not a heading.
    if text.format == "markdown" and not _PROSE.search(path):
        text = text._replace(format="code")
    return symbols_of(text) if text.content.count("\n") == content.count("\n") else []


def document_page(request: PageRequest, store_path: str, document: int, path: str | None, encoding: str) -> str:
    """Returns the reply for a document in the store. Its chunks' headings are its outline, so nothing is parsed."""
    with store.translating_errors(store_path), closing(store.connect_to_read(store_path)) as db:
        query = "SELECT heading, first_line, text FROM chunks WHERE document = ? ORDER BY id"
        chunks = list(db.execute(query, (document,)))
    if not chunks:
        raise Refusal(f"{request.name} was indexed anew just now. Read it again.")
    stream = stream_of("text", "".join(text for _, _, text in chunks).encode())
    headings = ((next(same)[1], heading) for heading, same in groupby(chunks, key=lambda chunk: chunk[0]))
    notes = [f"read as {encoding}" if encoding else "", _conversion_note(request, path, encoding) if path else ""]
    return _Pager(request, stream, " · ".join(filter(None, notes)), lambda: sections(headings, stream.lines)).reply()
