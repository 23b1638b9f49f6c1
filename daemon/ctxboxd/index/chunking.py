"""Divides a text into chunks that, joined, are that text again. No I/O."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ctxboxd.index import outline
from ctxboxd.index.code.definitions import definitions_in
from ctxboxd.index.extract import Text
from ctxboxd.index.formats.base import Cut

CHARACTERS_PER_TOKEN = 4
_BREAKS = ("\n\n", "\n", "。", ". ", ",", " ")
_ONLY_A_TITLE = re.compile(
    r"\s*(?:#+ [^\n]*|(?:[=*#-]+\n)?[^\n]*\n[=\-~^*#]+|[\[{]?\s*(?:\"[^\"]*\"\s*:\s*[\[{])?)\s*"
)


class Chunk(NamedTuple):
    heading: str
    first_line: int
    last_line: int
    text: str
    # Of code: the names that it defines.
    names: tuple[str, ...] = ()


def _sections(content: str, cuts: list[Cut], joins_titles: bool) -> Iterator[tuple[int, int, str]]:
    """A section with nothing but its title goes with the next one, if that is a part of it."""
    start, last = 0, Cut(len(content), "")
    for cut, following in pairwise([Cut(0, ""), *cuts, last]):
        is_short = joins_titles and following.offset - cut.offset < 400
        leads_in = following is not last and following.heading.startswith(cut.heading)
        joins_next = is_short and leads_in and _ONLY_A_TITLE.fullmatch(content, cut.offset, following.offset)
        if following.offset > start and not joins_next:
            yield start, following.offset, cut.heading
            start = following.offset


def _break_before(content: str, start: int, size: int, fences: list[tuple[int, int]]) -> int:
    """Finds the best place to end a chunk, which is never inside a code block that would fit in one."""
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
    content, size, line = text.content, chunk_size * CHARACTERS_PER_TOKEN, 1
    fences = outline.unbreakable_spans(text)
    is_code = text.format == "code"
    cuts, names = definitions_in(content, text.suffix, size) if is_code else (outline.cuts_of(text, size), [])
    for start, end, heading in _sections(content, cuts, joins_titles=not is_code):
        while start < end:
            stop = end if end - start <= size else _break_before(content, start, size, fences)
            piece = content[start:stop]
            own = tuple(name for _, name in names[bisect_left(names, (start,)) : bisect_left(names, (stop,))])
            yield Chunk(heading, line, line + piece.rstrip("\n").count("\n"), piece, own)
            line, start = line + piece.count("\n"), stop
