"""Finds Markdown's headings and fenced blocks, and writes such blocks.

It uses patterns, because a full parser would take longer than all the rest of indexing.
"""

import re
from collections.abc import Iterator

from ctxboxd.index.formats.base import Cut, HeadingPath, line_above

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n((?:[^\n]*\n){1,100}?)(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
_HEADING = re.compile(r"^ {0,3}(?:(#{1,6})[ \t\xa0\u3000]+(\S[^\n]*)|(=|-)\3{2,}[ \t]*$)", re.MULTILINE)
_FENCE = re.compile(r"^[ \t>]*(?:[-*] +)?(`{3,}(?=[^`\n]*$)|~{3,})", re.MULTILINE)
_LOOKS_LIKE_MARKUP = re.compile(r"^([> ]*+(?:[-*] +)?)(?=#{1,6}\s|`{3,}+[^`]*$|~~~|={3,}$|-{3,}$)")


def escaped(line: str) -> str:
    """Escapes a line of prose that would pass for a heading or a fence."""
    mark = _LOOKS_LIKE_MARKUP.match(line) if line[:1] in ">-*#`~=" else None
    return f"{mark[1]}\\{line[mark.end() :]}" if mark else line


def backticks_around(code: str, minimum: int) -> str:
    """Returns a run of backticks that is longer than any in the code."""
    longest = max(map(len, re.findall("`+", code))) if "`" in code else 0
    return "`" * max(minimum, longest + 1)


def fenced(code: str, language: str) -> str:
    fence = backticks_around(code, 3)
    label = language if re.fullmatch(r"[\w+#.-]{1,30}", language) else ""
    return f"{fence}{label}\n{code}\n{fence}"


def _scan_fences(text: str) -> tuple[list[tuple[int, int]], str]:
    """Returns the spans of the fenced blocks, and the fence of a last block that is never closed."""
    if "```" not in text and "~~~" not in text:
        return [], ""
    spans = []
    opening = None
    for match in _FENCE.finditer(text):
        line_end = text.find("\n", match.end()) + 1 or len(text)
        if opening is None:
            opening = match
        elif match[1].startswith(opening[1]) and not text[match.end() : line_end].strip():
            spans.append((opening.start(), line_end))
            opening = None
    return spans, opening[1] if opening else ""


def fenced_spans(text: str) -> list[tuple[int, int]]:
    return _scan_fences(text)[0]


def with_fence_closed(text: str) -> str:
    """Closes a block that was left open, so that it can't swallow the text that is put after it."""
    fence = _scan_fences(text)[1]
    return f"{text}\n{fence}" if fence else text


def cuts(text: str) -> Iterator[Cut]:
    """Yields a cut at each heading outside the fenced blocks, and one for the title in the front matter."""
    headings = HeadingPath()
    position = 0
    if (front := _FRONT_MATTER.match(text)) and re.match(r"\s*[\w#\"'-]+.*[:=]", front[2]):
        position = front.end()
        if title := re.search(r"""(?m)^title\s*[:=]\s*["']?([^"'\n]+)""", front[2]):
            yield Cut(0, headings.enter(1, title[1]))
    for end, resume in (*fenced_spans(text), (len(text), len(text))):
        for match in _HEADING.finditer(text, position, max(end, position)):
            if match[1]:
                name = re.sub(r"\[([^\]]*)\]\([^)]*\)|\s#+$|\{#[\w-]+\}", r"\1", match[2][:400].rstrip())
                yield Cut(match.start(), headings.enter(len(match[1]), name))
                continue
            start, name = line_above(text, match.start())
            stands_alone = start <= position or not line_above(text, start)[1].strip()
            if start >= position and stands_alone and re.match(r" {0,3}[^\s#>|*-]", name) and len(name) < 200:
                yield Cut(start, headings.enter(1 if match[3] == "=" else 2, name))
        position = max(position, resume)
