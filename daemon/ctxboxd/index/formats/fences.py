"""Writes and finds Markdown's fenced blocks."""

import re

_FENCE = re.compile(r"^[ \t>]*(?:[-*] +)?(`{3,}(?=[^`\n]*$)|~{3,})", re.MULTILINE)


def backticks_around(code: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", code))) if "`" in code else 0
    return "`" * max(least, longest + 1)


def fenced(code: str, language: str = "") -> str:
    fence = backticks_around(code, 3)
    label = language if re.fullmatch(r"[\w+#.-]{1,30}", language) else ""
    return f"{fence}{label}\n{code}\n{fence}"


def _scan(text: str) -> tuple[list[tuple[int, int]], str]:
    spans, opening = [], None
    for match in _FENCE.finditer(text) if "```" in text or "~~~" in text else ():
        line_end = text.find("\n", match.end()) + 1 or len(text)
        if opening is None:
            opening = match
        elif match[1].startswith(opening[1]) and not text[match.end() : line_end].strip():
            spans.append((opening.start(), line_end))
            opening = None
    return spans, opening[1] if opening else ""


def fenced_spans(text: str) -> list[tuple[int, int]]:
    return _scan(text)[0]


def closed(text: str) -> str:
    """Ends a block that was left open, so that it can't swallow the text that is put after it."""
    fence = _scan(text)[1]
    return f"{text}\n{fence}" if fence else text
