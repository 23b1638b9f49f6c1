"""Turns a file's or a page's bytes into text, and divides that into chunks, which joined are the text again. No I/O."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ctxboxd.index.definitions import definitions_in
from ctxboxd.index.extract import Text
from ctxboxd.index.formats import asciidoc, json_paths, markdown, openapi, rst
from ctxboxd.index.formats.base import Cut

CHARACTERS_PER_TOKEN = 4
# Where a long section is split, best first.
_BREAKS = ("\n\n", "\n", "。", ". ", ",", " ")
_ONLY_TITLE = re.compile(r"\s*(?:#+ [^\n]*|(?:[=*#-]+\n)?[^\n]*\n[=\-~^*#]+|[\[{]?\s*(?:\"[^\"]*\"\s*:\s*[\[{])?)\s*")


class Chunk(NamedTuple):
    heading: str
    first_line: int
    last_line: int
    text: str
    # For code, the names that it defines.
    names: tuple[str, ...] = ()


def _sections(content: str, cuts: list[Cut], joins_titles: bool) -> Iterator[tuple[int, int, str]]:
    """Yields each section's start, end and heading. `joins_titles` joins a lone title to its first subsection."""
    start = 0
    last = Cut(len(content), "")
    for cut, following in pairwise([Cut(0, ""), *cuts, last]):
        is_short = joins_titles and following.offset - cut.offset < 400
        is_parent = following is not last and following.heading.startswith(cut.heading)
        joins_next = is_short and is_parent and _ONLY_TITLE.fullmatch(content, cut.offset, following.offset)
        if following.offset > start and not joins_next:
            yield start, following.offset, cut.heading
            start = following.offset


def _chunk_end(content: str, start: int, size: int, fences: list[tuple[int, int]]) -> int:
    """Returns the best offset at which to end a chunk. That is never inside a code block that would fit in one."""
    limit = start + size
    for mark in _BREAKS:
        if (found := content.rfind(mark, start + size // 3, limit)) >= 0:
            limit = found + len(mark)
            break
    if fences and (index := bisect_right(fences, (limit, 0)) - 1) >= 0:
        opening, closing = fences[index]
        if limit < closing and closing - opening <= size:
            return closing if closing - start <= size else opening
    return limit


def chunks(text: Text, chunk_size: int) -> Iterator[Chunk]:
    """Yields the text's chunks in order. `chunk_size` is their largest size, in tokens."""
    content = text.content
    size = chunk_size * CHARACTERS_PER_TOKEN
    is_code = text.format == "code"
    cuts, fences = outline(text, size)
    names: list[tuple[int, str]] = []
    if is_code:
        cuts, names = definitions_in(content, text.suffix, size)
    line = 1
    for start, end, heading in _sections(content, cuts, joins_titles=not is_code):
        while start < end:
            stop = end if end - start <= size else _chunk_end(content, start, size, fences)
            piece = content[start:stop]
            own = tuple(name for _, name in names[bisect_left(names, (start,)) : bisect_left(names, (stop,))])
            yield Chunk(heading, line, line + piece.rstrip("\n").count("\n"), piece, own)
            line, start = line + piece.count("\n"), stop


def outline(text: Text, size: int) -> tuple[list[Cut], list[tuple[int, int]]]:
    """Returns where a document's sections begin, and the spans of its blocks of code. `size` is in characters."""
    content = text.content
    match text.format:
        case "json":
            return json_paths.cuts(content, size), []
        case "openapi":
            return openapi.cuts(content) or json_paths.cuts(content, size), []
        case "asciidoc":
            return asciidoc.scan(content)
        case "markdown":
            return list(markdown.cuts(content)), markdown.fenced_spans(content)
        case "rst":
            return list(rst.cuts(content)), []
    return [], []
