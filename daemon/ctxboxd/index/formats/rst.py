"""Finds the sections of reStructuredText, and the objects that Sphinx directives describe."""

import re
from collections.abc import Iterator

from ctxboxd.index.formats.base import Cut, HeadingPath, line_above

_UNDERLINE_OR_DIRECTIVE = re.compile(
    r"""^(?:([=\-~^"'`#*+])\1{2,}[ \t]*$|( {0,6})\.\. (?:\w+:)?(?:function|class|method|data|attribute|exception"""
    r"|decorator|classmethod|staticmethod|macro|type|member|var|option|cmdoption|envvar)::[ \t]*([^\n(]+))",
    re.MULTILINE,
)


def cuts(text: str) -> Iterator[Cut]:
    """Yields a cut at each title and directive. A title's level is the order in which its style first appeared."""
    headings, styles = HeadingPath(), list[tuple[str, bool]]()
    for match in _UNDERLINE_OR_DIRECTIVE.finditer(text):
        if not match[1]:
            yield Cut(match.start(), headings.enter(100 + len(match[2]), match[3]))
            continue
        start, name = line_above(text, match.start())
        if name.strip(match[1] + " ") and len(name.strip()) <= len(match[0]) + 2:
            above, overline = line_above(text, start)
            has_overline = start > 0 and overline == match[0]
            style = (match[1], has_overline)
            if style not in styles:
                styles.append(style)
            heading = headings.enter(styles.index(style), re.sub(r":\w+:|[`!]", "", name))
            yield Cut(above if has_overline else start, heading)
