"""Converts output in other encodings, or with CR line ends, to UTF-8 text with LF line ends."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice

from ctxboxd.digest.stream import Block, Stream, to_blocks
from ctxboxd.support.decoding import canonical_encoding, decode
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import printable

_BARE_CR = re.compile(rb"\r[^\r\n]")
_PROGRESS = re.compile(rb"\x1b|\x08|\d ?%[ |\]]|\xe2\x96|\xe2[\xa0-\xa3]")
_FIRST_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
_MIN_ROWS, _ROWS_CHECKED = 3, 200
_PIECES_CHECKED = 8


def _pieces(stream: Stream) -> Iterator[tuple[int, bytes]]:
    """Yields the kept bytes in order, each piece with the first line number of the unbroken range it is in."""
    range_start = last_line = 0
    for block in stream.blocks():
        if last_line and block.first_line > last_line:
            yield range_start, b"\n"
        if not last_line or block.first_line > last_line + 1:
            range_start = block.first_line
        yield range_start, block.data
        last_line = block.last_line
    if last_line and stream.ends_line:
        yield range_start, b"\n"


def _converted(stream: Stream, convert: Callable[[Iterable[bytes]], Iterator[bytes]]) -> Stream:
    """Returns the stream with its bytes passed through `convert`, and its lines counted again."""

    def blocks() -> Iterator[Block]:
        next_line = 1
        for first_line, pieces in groupby(_pieces(stream), key=lambda piece: piece[0]):
            for block in to_blocks(convert(data for _, data in pieces), max(first_line, next_line)):
                yield block
                next_line = block.last_line + 1

    return replace(stream, blocks=blocks, lines=max((block.last_line for block in blocks()), default=0))


def _are_rows(line: bytes) -> bool:
    """Whether the CRs in a line end rows, as in a file from a Mac spreadsheet, and don't redraw a display."""
    rows = [row for row in line.split(b"\r", _ROWS_CHECKED)[:_ROWS_CHECKED] if row.strip()]
    if len(rows) < _MIN_ROWS or line.startswith(b"\r") or any(map(_PROGRESS.search, rows[1:_MIN_ROWS])):
        return False
    for delimiter in (rb",(?! )", rb";(?! )", rb"\t"):
        columns, count = Counter(len(re.findall(delimiter, row)) for row in rows).most_common(1)[0]
        # A progress counter such as "1,200 files" has commas too, but it also has spaces.
        is_counter = all(re.search(rb"\d,\d{3}\b", row) and b" " in row for row in rows[-2:]) and columns < 3
        if columns and count > 0.6 * len(rows) and not is_counter:
            return True
    # No progress display draws JSON.
    if sum(row.lstrip().startswith((b"{", b"}", b'"')) for row in rows) > 0.6 * len(rows):
        return True
    # The frames of a display start alike, and lines of text don't.
    starts = Counter(match[0] if (match := _FIRST_WORD.search(row)) else b"" for row in rows)
    return len(rows) > 2 * _MIN_ROWS and starts.most_common(1)[0][1] < len(rows) / 3


def _break_rows(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Turns CR into LF in each line whose CRs end rows."""
    # A file of such rows is one huge line, which comes in several pieces.
    in_rows = ends_row = False
    for piece in pieces:
        parts = []
        for index, line in enumerate(piece.split(b"\n")):
            if index:
                parts.append(b"" if ends_row else b"\n")
                in_rows = ends_row = False
            if line:
                in_rows = in_rows or (b"\r" in line and _are_rows(line))
                ends_row = in_rows and line.endswith(b"\r")
                parts.append(line.replace(b"\r", b"\n") if in_rows else line)
        yield b"".join(parts)


def with_rows_as_lines(stream: Stream) -> Stream:
    """Makes a line of each row that ends in CR. A terminal would show only the last of them."""
    opening = (block.data for block in islice(stream.blocks(), 2) if _BARE_CR.search(block.data))
    if any(_are_rows(line) for data in opening for line in data.split(b"\n") if b"\r" in line[:-1]):
        return _converted(stream, _break_rows)
    return stream


def decoded(stream: Stream, encoding: str) -> Stream:
    """Returns the stream converted from `encoding` to UTF-8."""

    def convert(pieces: Iterable[bytes]) -> Iterator[bytes]:
        return (text.encode(errors="replace") for text in codecs.iterdecode(pieces, encoding, "replace"))

    canonical_encoding(encoding)
    try:
        return _converted(stream, convert)
    except UnicodeError as error:
        raise BadArguments(
            f"Can't read {stream.name} as {printable(encoding)} ({printable(str(error)[:80])}). "
            "Give an encoding such as utf-16-le or utf-16-be."
        ) from None


def foreign_encoding(stream: Stream) -> str | None:
    """Returns the likeliest encoding of output that isn't UTF-8, "" if it is binary, and None if it is UTF-8."""
    # A character that the end of the output cut in two, as `head -c` does, is no sign of another encoding.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    # Where the middle wasn't kept, a later piece may begin or end inside a character.
    for _, piece in islice(_pieces(stream), 1 if stream.lost_bytes else _PIECES_CHECKED):
        shown = decoder.decode(piece)
        if shown.count("\ufffd") > piece.count("\ufffd".encode()) or "\0" in shown[:2]:
            # Output mixes the lines of many programs, and the note is about those that were not shown rightly.
            garbled = (line for line in piece.split(b"\n") if "\ufffd" in line.decode(errors="replace"))
            guess = decode(piece if b"\0" in piece else b"\n".join(garbled))
            return "" if guess.is_binary else guess.encoding or None
    return None
