"""Where a text's sections begin, and what they are called. No I/O.

Markdown's headings and fences are found with patterns: a full parser would take longer than all the
rest of indexing.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.knowledge.extract import Text

SEPARATOR = " > "
_LONGEST_TITLE = 120

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n((?:[^\n]*\n){1,100}?)(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
_FENCE = re.compile(r"^[ \t>]*(?:[-*] +)?(`{3,}(?=[^`\n]*$)|~{3,})", re.MULTILINE)
_HEADING = re.compile(r"^ {0,3}(?:(#{1,6})[ \t\xa0\u3000]+(\S[^\n]*)|(=|-)\3{2,}[ \t]*$)", re.MULTILINE)
_RST_MARK = re.compile(
    r"""^(?:([=\-~^"'`#*+])\1{2,}[ \t]*$|( {0,6})\.\. (?:\w+:)?(?:function|class|method|data|attribute|exception"""
    r"|decorator|classmethod|staticmethod|macro|type|member|var|option|cmdoption|envvar)::[ \t]*([^\n(]+))",
    re.MULTILINE,
)
# Strings, which stay; then comments and Markdown fences, which people leave in JSON files.
_JSON_ASIDES = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?://|```)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_SPACE = re.compile(r"[\s,:]*")


class Cut(NamedTuple):
    offset: int
    heading: str
    # The names that the section defines.
    names: tuple[str, ...] = ()


class _Trail:
    """The titles of the sections that enclose the current place in a text."""

    def __init__(self) -> None:
        self._open: list[tuple[int, str]] = []

    def enter(self, level: int, title: str) -> str:
        self._open = [entry for entry in self._open if entry[0] < level]
        self._open.append((level, title.strip()[:_LONGEST_TITLE]))
        return SEPARATOR.join(title for _, title in self._open)


def fenced_spans(text: str) -> list[tuple[int, int]]:
    spans, opening = [], None
    for match in _FENCE.finditer(text) if "```" in text or "~~~" in text else ():
        line_end = text.find("\n", match.end()) + 1 or len(text)
        if opening is None:
            opening = match
        elif match[1].startswith(opening[1]) and not text[match.end() : line_end].strip():
            spans.append((opening.start(), line_end))
            opening = None
    return spans


def _line_above(text: str, offset: int) -> tuple[int, str]:
    start = text.rfind("\n", 0, max(offset - 1, 0)) + 1
    return start, text[start : max(offset - 1, start)]


def markdown(text: str) -> Iterator[Cut]:
    trail, position = _Trail(), 0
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
    trail, styles = _Trail(), list[tuple[str, bool]]()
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


class _Member(NamedTuple):
    name: str
    start: int
    value: int
    end: int


def json_paths(text: str, size: int) -> list[Cut]:
    """Cuts the text as written, so digits and line numbers stay. Raises ValueError if it isn't JSON."""
    if "//" in text or "/*" in text or "```" in text:
        text = _JSON_ASIDES.sub(lambda match: match[1] or " " * len(match[0]), text)
    decoder = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, strict=False)
    cuts: list[Cut] = []

    def skip(position: int) -> int:
        return match.end() if (match := _SPACE.match(text, position)) else position

    def members(opening: int) -> Iterator[_Member]:
        position, index = skip(opening + 1), 0
        while text[position : position + 1] not in ("]", "}"):
            name, value = f"[{index}]", position
            if text[opening] == "{":
                key, after = decoder.raw_decode(text, position)
                name, value = SEPARATOR + str(key)[:_LONGEST_TITLE], skip(after)
            end = decoder.raw_decode(text, value)[1]
            yield _Member(name, position, value, end)
            position, index = skip(end), index + 1

    def divide(opening: int, path: str, depth: int) -> None:
        group_start = None
        for member in members(opening):
            is_container, is_large = text[member.value] in "[{", member.end - member.start > size
            is_section = (
                is_container and text[opening] == "{" and depth < 2 and member.end - member.value > 16
            )
            line_start = text.rfind("\n", max(0, member.start - 200), member.start) + 1
            start = line_start if line_start and not text[line_start : member.start].strip() else member.start
            if is_large or is_section:
                cuts.append(Cut(start, path + member.name))
                group_start = None
                if is_container and depth < 30 and (is_large or text[member.value] == "{"):
                    divide(member.value, path + member.name, depth + 1)
            elif group_start is None or member.end - group_start > size:
                cuts.append(Cut(start, path + member.name if text[opening] == "[" else path))
                group_start = start

    opening = skip(0)
    if text[opening : opening + 1] in ("[", "{"):
        divide(opening, "", 0)
    return [
        Cut(cut.offset, cut.heading.removeprefix(SEPARATOR).encode(errors="replace").decode()) for cut in cuts
    ]


def cuts_of(text: Text, size: int) -> list[Cut]:
    """For any format but code. `size` is the most characters in a chunk."""
    if text.format == "json":
        try:
            return json_paths(text.content, size)
        except (ValueError, RecursionError):
            return []
    finders = {"markdown": markdown, "rst": restructured}
    return list(finders[text.format](text.content)) if text.format in finders else []
