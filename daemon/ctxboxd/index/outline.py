"""Lists the definitions or sections of a text by their lines, and finds the ones that a reader means. No I/O."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from ctxboxd.digest.budget import first_that_fit, size_of_lines
from ctxboxd.index import chunking
from ctxboxd.index.definition_patterns import Kind
from ctxboxd.index.definitions import spans_in
from ctxboxd.index.formats.base import HEADING_SEPARATOR
from ctxboxd.support.text import printable, shorten

# A JSON value of up to this many characters is one section.
_SECTION_SIZE = 2000
# A shorter function inside another, or a shorter value, says too little without the lines around it.
_MIN_LINES = 4
_MAX_LABEL_BYTES = 80
_NEAREST_NAMES = 5


class Symbol(NamedTuple):
    """A definition, or a section of a document."""

    # Its qualified name, and what that adds to the name of the symbol around it.
    name: str
    label: str
    kind: Kind
    depth: int
    # Its first line with the comments above it, its own first line, and its last.
    first: int
    line: int
    last: int

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    @property
    def is_private(self) -> bool:
        """Whether its name marks it as private, or it only sets a field of something else."""
        is_field = self.kind == "value" and "." in self.label
        return is_field or (self.label.startswith(("_", "#")) and self.label != "__init__")


def _line_finder(lines: Iterable[str] | Iterable[bytes]) -> Callable[[int], int]:
    """Returns a function from an offset to the number of its line."""
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    return lambda offset: bisect_right(starts, offset)


def symbols_of(text: chunking.Text) -> list[Symbol]:
    """Returns a text's symbols in order. Each comes before those inside it."""
    if text.format != "code":
        line_at = _line_finder(text.content.split("\n"))
        cuts, _ = chunking.outline(text, _SECTION_SIZE)
        return sections([(line_at(cut.offset), cut.heading) for cut in cuts], line_at(len(text.content) - 1))
    line_at = _line_finder(text.content.encode().split(b"\n"))
    symbols = []
    enclosing: list[tuple[int, str]] = []
    for name, kind, start, offset, end in spans_in(text.content, text.suffix, text.path):
        while enclosing and enclosing[-1][0] <= offset:
            enclosing.pop()
        label = name.removeprefix(enclosing[-1][1]).lstrip(".:\\ >") if enclosing else name
        lines = line_at(start), line_at(offset), line_at(max(end - 1, offset))
        symbols.append(Symbol(name, label or name, kind, len(enclosing), *lines))
        enclosing.append((end, name))
    return symbols


def sections(headings: Iterable[tuple[int, str]], total: int) -> list[Symbol]:
    """Makes symbols of the line and the full heading of each part of a text. A section holds its subsections."""
    symbols: list[Symbol] = []
    unclosed: list[int] = []
    for line, heading in headings:
        titles = heading.split(HEADING_SEPARATOR) if heading else []
        # A heading that comes again begins a new section of the same name.
        while unclosed and [symbols[index].label for index in unclosed] != titles[:-1][: len(unclosed)]:
            index = unclosed.pop()
            symbols[index] = symbols[index]._replace(last=max(line - 1, symbols[index].first))
        for depth in range(len(unclosed), len(titles)):
            unclosed.append(len(symbols))
            name = HEADING_SEPARATOR.join(titles[: depth + 1])
            symbols.append(Symbol(name, titles[depth], "section", depth, line, line, total))
    return symbols


def symbol_at(symbols: list[Symbol], line: int) -> Symbol | None:
    """Returns the innermost symbol around a line that is worth reading alone."""
    around = [each for each in symbols if each.first <= line <= each.last and each.kind != "namespace"]
    while around and around[-1].length < _MIN_LINES and around[-1].kind != "titled":
        is_local = len(around) > 1 and around[-2].kind in ("function", "titled", "value")
        if not is_local and around[-1].kind != "value":
            break
        around.pop()
    return around[-1] if around else None


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[.:#\\]+| > ", name) if part]


def _slug(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.casefold())


def _has_title(symbol: Symbol, slug: str) -> bool:
    """Whether its last titles spell the slug. For a test such as `it("adds")`, the title is what is in the call."""
    titles = symbol.name.split(HEADING_SEPARATOR) if symbol.kind in ("section", "titled") else _parts(symbol.name)
    if symbol.kind == "titled":
        titles = [title.partition("(")[2] for title in titles]
    return any(_slug("".join(titles[start:])) == slug for start in range(len(titles)))


def symbols_named(symbols: list[Symbol], name: str) -> list[Symbol]:
    """Returns the best matches: by the whole name, or else by its end, or else whatever its case and punctuation."""
    # pytest puts a test's parameters, and then its failure, after its name.
    for spelling in dict.fromkeys((name, re.split(r"[\[(]| - ", name)[0])):
        parts, slug = _parts(spelling.strip()), _slug(spelling)
        found = (
            [each for each in symbols if _parts(each.name) == parts]
            or [each for each in symbols if parts and _parts(each.name)[-len(parts) :] == parts]
            or [each for each in symbols if slug and _has_title(each, slug)]
        )
        if found:
            return found
    return []


def nearest_names(symbols: list[Symbol], name: str) -> list[str]:
    """Returns the names that are most like one that wasn't found."""
    wanted = (_parts(name) or [name])[-1][:_MAX_LABEL_BYTES].casefold()
    matcher = SequenceMatcher(b=wanted)

    def likeness(symbol: Symbol) -> float:
        matcher.set_seq1(label := symbol.label.casefold())
        return (wanted in label) / 2 + (matcher.ratio() if matcher.quick_ratio() > 0.4 else 0)

    return [*dict.fromkeys(each.name for each in sorted(symbols, key=likeness, reverse=True))][:_NEAREST_NAMES]


def short_label(symbol: Symbol) -> str:
    return shorten(printable(symbol.label), _MAX_LABEL_BYTES)


def outline_lines(symbols: list[Symbol], first: int, last: int, max_bytes: int) -> list[str]:
    """Returns a line for each symbol in a range of lines. If not all fit, the outer and the longer ones are kept."""
    inside = [each for each in symbols if each.last >= first and each.line <= last]
    # The names in a function are its own affair, unless it is so long that it stands for a module.
    listed, local_until = [], 0
    for each in inside:
        if each.line > local_until and (each.kind != "value" or each.depth == 0 or each.length >= _MIN_LINES):
            listed.append(each)
            if each.kind == "function" and each.length < 150:
                local_until = each.last
    if not any(each.line >= first for each in listed):
        return []
    rows = {each: f"{'  ' * (each.depth + 1)}{short_label(each)}:{each.line}" for each in listed}
    if size_of_lines(whole := ["outline of the rest:", *rows.values()]) <= max_bytes:
        return whole
    ranked = sorted(rows, key=lambda each: (each.kind == "value", each.depth, each.is_private, -each.length))
    max_bytes -= len(f"outline of the rest ({len(rows):,} of {len(rows):,} names):\n")
    count = len(first_that_fit((rows[each] for each in ranked), max_bytes))
    shown = set(ranked[:count])
    title = f"outline of the rest ({count:,} of {len(rows):,} names):"
    return [title, *(row for each, row in rows.items() if each in shown)] if shown else []
