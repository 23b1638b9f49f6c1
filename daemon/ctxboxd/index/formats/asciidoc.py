"""Finds AsciiDoc's sections and listings. The parsers for Python don't report offsets in the source."""

import re
from itertools import accumulate

from ctxboxd.index.formats.base import MAX_TITLE_LENGTH, Cut, HeadingPath

_TITLE = re.compile(r"(={1,6}|#{1,6})[ \t]+(\S.*)")
_DELIMITER = re.compile(r"([-.+/=*_])\1{3,}|--|[|,:!]={3,}|```(?!`)[^`]*")
_VERBATIM = ("----", "....", "++++", "////", "```")
_UNDERLINES = "=-~^+"
# A block's attributes, anchor and caption stand on the lines above it.
_METADATA = re.compile(r"\[.*\]|\.[^\s.].*")
_ATTRIBUTE = re.compile(r":([\w-]+):[ \t]+(.*)")
_NOT_TITLE = re.compile(r"\[\[[^\]]*\]\]|\[#[^\]]*\]|[ \t]=+$")


def _title(lines: list[str], number: int, may_be_underlined: bool) -> tuple[int, str, int] | None:
    """Returns the level, the words and the number of lines of a title that begins on this line."""
    line, below = lines[number], lines[number + 1]
    if match := _TITLE.fullmatch(line):
        return len(match[1]), match[2], 1
    is_underlined = len(below) > 1 and below[0] in _UNDERLINES and not below.strip(below[0])
    # An underlined title differs from a line above a listing only in being as long as its underline.
    is_as_long = abs(len(line) - len(below)) < 2
    if may_be_underlined and is_underlined and is_as_long and re.match(r"[\w'\"`]", line):
        return _UNDERLINES.index(below[0]) + 1, line, 2
    return None


def scan(text: str) -> tuple[list[Cut], list[tuple[int, int]]]:
    """Returns the cuts, and the start and end of each listing."""
    written = text.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in written)]
    lines = [*map(str.rstrip, written), ""]
    # A delimiter that is never repeated opens no block, so that one slip doesn't hide the later sections.
    last_seen = {line: number for number, line in enumerate(lines) if _DELIMITER.fullmatch(line)}
    cuts, listings = [], []
    headings = HeadingPath()
    attributes = dict[str, str]()
    # The delimiters of the open blocks, outermost first.
    enclosing: dict[str, None] = {}
    # The number of this line, and of the first line of the metadata above it.
    number = top = 0
    # Whether no paragraph is under way.
    is_block_start = True
    while number < len(written):
        line, after = lines[number], number + 1
        closing = "```" if line.startswith("```") else line
        may_be_title = line and not enclosing and (is_block_start or line[0] == "=")
        if line in enclosing:
            while enclosing.popitem()[0] != line:
                pass
        elif _DELIMITER.fullmatch(line) and last_seen.get(closing, 0) > number:
            if line.startswith(_VERBATIM):
                after = lines.index(closing, after) + 1
                listings.append((starts[top], min(starts[after], len(text))))
            else:
                enclosing[line] = None
        elif _METADATA.fullmatch(line):
            number, is_block_start = after, is_block_start or line[0] == "["
            continue
        elif attribute := _ATTRIBUTE.fullmatch(line):
            attributes[attribute[1]] = attribute[2][:MAX_TITLE_LENGTH]
        elif may_be_title and (title := _title(lines, number, is_block_start)):
            level, words, height = title
            words = _NOT_TITLE.sub("", words[:400])
            words = re.sub(r"\{([\w-]+)\}", lambda name: attributes.get(name[1], name[0]), words)
            cuts.append(Cut(starts[top], headings.enter(level, words)))
            after = number + height
        elif line and not line.startswith(("//", "ifdef::", "ifndef::", "endif::", "include::")):
            number = top = after
            is_block_start = False
            continue
        number = top = after
        is_block_start = True
    return cuts, listings
