"""What the formats have in common."""

from typing import NamedTuple

from ctxboxd.support.errors import Refusal

SEPARATOR = " > "
LONGEST_TITLE = 120
BINARY = "binary, which is unsupported"


class Unreadable(Refusal):
    """A file or page has no text to index. The message says why, and reads on from "the file is"."""


class Cut(NamedTuple):
    offset: int
    heading: str


class Trail:
    """The titles of the sections that enclose the current place in a text."""

    def __init__(self) -> None:
        self._open: list[tuple[int, str]] = []

    def enter(self, level: int, title: str) -> str:
        self._open = [entry for entry in self._open if entry[0] < level]
        self._open.append((level, title.strip()[:LONGEST_TITLE]))
        return SEPARATOR.join(title for _, title in self._open)


def storable(text: str) -> str:
    """Escapes in a file can make NULs and halves of surrogate pairs, which the index can't hold."""
    return text.replace("\0", "").encode(errors="replace").decode()
