"""What the formats have in common."""

from typing import NamedTuple

from ctxboxd.support.errors import Refusal

HEADING_SEPARATOR = " > "
MAX_TITLE_LENGTH = 120
BINARY = "binary, which is unsupported"


class Unreadable(Refusal):
    """A file or page has no text to index. The message says why, and completes the sentence "The file is …"."""


class TooLarge(Exception):
    """A file is beyond a reader's limit. The message completes the words "a file that …"."""


class Cut(NamedTuple):
    """The offset at which a section begins, and its heading."""

    offset: int
    heading: str


class HeadingPath:
    """Tracks the titles of the enclosing sections while a text is read from the top."""

    def __init__(self) -> None:
        self._open: list[tuple[int, str]] = []

    def enter(self, level: int, title: str) -> str:
        """Begins a section, and returns its full heading, such as "Setup > Linux"."""
        self._open = [(outer, name) for outer, name in self._open if outer < level]
        self._open.append((level, title.strip()[:MAX_TITLE_LENGTH]))
        return HEADING_SEPARATOR.join(title for _, title in self._open)


def storable(text: str) -> str:
    """Returns the text without NULs and lone surrogates, which escapes can make and SQLite can't hold."""
    return text.replace("\0", "").encode(errors="replace").decode()


def line_above(text: str, offset: int) -> tuple[int, str]:
    """Returns the start and the text of the line before the one that begins at `offset`."""
    start = text.rfind("\n", 0, max(offset - 1, 0)) + 1
    return start, text[start : max(offset - 1, start)]
