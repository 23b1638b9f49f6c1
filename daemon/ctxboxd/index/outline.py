"""Where a text's sections begin, and what they are called. No I/O.

Markdown's headings and fences are found with patterns: a full parser would take longer than all the
rest of indexing.
"""

import re
from collections.abc import Iterator

from ctxboxd.index.extract import Text
from ctxboxd.index.formats import asciidoc, json_paths, openapi
from ctxboxd.index.formats.base import Cut, Trail
from ctxboxd.index.formats.fences import fenced_spans

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n((?:[^\n]*\n){1,100}?)(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
_HEADING = re.compile(r"^ {0,3}(?:(#{1,6})[ \t\xa0\u3000]+(\S[^\n]*)|(=|-)\3{2,}[ \t]*$)", re.MULTILINE)
_RST_MARK = re.compile(
    r"""^(?:([=\-~^"'`#*+])\1{2,}[ \t]*$|( {0,6})\.\. (?:\w+:)?(?:function|class|method|data|attribute|exception"""
    r"|decorator|classmethod|staticmethod|macro|type|member|var|option|cmdoption|envvar)::[ \t]*([^\n(]+))",
    re.MULTILINE,
)


def _line_above(text: str, offset: int) -> tuple[int, str]:
    start = text.rfind("\n", 0, max(offset - 1, 0)) + 1
    return start, text[start : max(offset - 1, start)]


def markdown(text: str) -> Iterator[Cut]:
    trail, position = Trail(), 0
    if (front := _FRONT_MATTER.match(text)) and re.match(r"\s*[\w#\"'-]+.*[:=]", front[2]):
        position = front.end()
        if title := re.search(r"""(?m)^title\s*[:=]\s*["']?([^"'\n]+)""", front[2]):
            yield Cut(0, trail.enter(1, title[1]))
    for end, resume in (*fenced_spans(text), (len(text), len(text))):
        for match in _HEADING.finditer(text, position, max(end, position)):
            if match[1]:
                name = re.sub(r"\[([^\]]*)\]\([^)]*\)|\s#+$|\{#[\w-]+\}", r"\1", match[2][:400].rstrip())
                yield Cut(match.start(), trail.enter(len(match[1]), name))
                continue
            start, name = _line_above(text, match.start())
            stands_alone = start <= position or not _line_above(text, start)[1].strip()
            if start >= position and stands_alone and re.match(r" {0,3}[^\s#>|*-]", name) and len(name) < 200:
                yield Cut(start, trail.enter(1 if match[3] == "=" else 2, name))
        position = max(position, resume)


def restructured(text: str) -> Iterator[Cut]:
    trail, styles = Trail(), list[tuple[str, bool]]()
    for match in _RST_MARK.finditer(text):
        if not match[1]:
            yield Cut(match.start(), trail.enter(100 + len(match[2]), match[3]))
            continue
        start, name = _line_above(text, match.start())
        if name.strip(match[1] + " ") and len(name.strip()) <= len(match[0]) + 2:
            above, overline = _line_above(text, start)
            style = (match[1], start > 0 and overline == match[0])
            if style not in styles:
                styles.append(style)
            heading = trail.enter(styles.index(style), re.sub(r":\w+:|[`!]", "", name))
            yield Cut(above if style[1] else start, heading)


def cuts_of(text: Text, size: int) -> list[Cut]:
    """For any format but code. `size` is the most characters in a chunk."""
    if text.format == "json":
        return json_paths.cuts(text.content, size)
    if text.format == "openapi":
        return openapi.cuts(text.content) or json_paths.cuts(text.content, size)
    if text.format == "asciidoc":
        return asciidoc.scan(text.content).cuts
    finders = {"markdown": markdown, "rst": restructured}
    return list(finders[text.format](text.content)) if text.format in finders else []


def unbreakable_spans(text: Text) -> list[tuple[int, int]]:
    """The blocks of code in a document, in order and apart. A chunk shouldn't end inside one that fits."""
    if text.format == "asciidoc":
        return asciidoc.scan(text.content).listings
    return fenced_spans(text.content) if text.format == "markdown" else []
