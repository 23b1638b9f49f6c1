"""What the full-text tables are told of a document. No I/O."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ctxboxd.index.chunking import Chunk
from ctxboxd.index.words import definition_token, for_index, segmented, spelling_token

# Past this, a file's words say little about what it is for.
_MOST_FILE_CHARACTERS = 400_000


class Row(NamedTuple):
    """One chunk's columns in `stems`."""

    heading: str
    body: str
    defined: str


class Indexed(NamedTuple):
    rows: list[Row]
    # The `name` column of each row.
    name: str
    # For code, its columns in `files`: its path, the names that it defines, and its text.
    whole: tuple[str, str, str] | None
    words: set[str]


def short_name(name: str, source: str) -> str:
    """A source outside the project is named by its whole path, and the folders above it say nothing of its files."""
    return (
        name.removeprefix(os.path.dirname(source.rstrip("/"))).lstrip("/") if name.startswith("/") else name
    )


def indexed(name: str, chunks: Iterable[Chunk], is_code: bool) -> Indexed:
    rows, names, words = [], list[str](), set[str]()
    for chunk in chunks:
        body, own = for_index(chunk.text)
        words |= own
        heading = for_index(chunk.heading)[0] if is_code else segmented(chunk.heading)
        defined = " ".join(f"{definition_token(each)} {spelling_token(each)}" for each in chunk.names)
        rows.append(Row(heading, body, defined))
        names += chunk.names
    path, own = for_index(os.path.splitext(name)[0])
    stem = os.path.splitext(os.path.basename(name))[0]
    if not is_code:
        return Indexed(rows, segmented(stem), None, words)
    text = " ".join(row.body for row in rows)[:_MOST_FILE_CHARACTERS]
    return Indexed(rows, for_index(stem)[0], (path, for_index(" ".join(names))[0], text), words | own)
