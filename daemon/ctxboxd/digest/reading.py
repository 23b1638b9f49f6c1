"""Reads kept text by lines or by pattern, a budget at a time."""

import re
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from ctxboxd.digest.excerpts import excerpt
from ctxboxd.digest.quoting import numbered
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.stream import Stream
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.text import clean, counted, head, shorten, size_of

_FOOTER_BYTES = 120


class Selection(NamedTuple):
    """Which part of a text a caller asks to read."""

    lines: str | None = None
    grep: str | None = None
    context: int = 2
    # Where to begin in the first line, in characters: for a line longer than a reply.
    column: int = 0
    # How the text was decoded, and who asks. The call that reads on depends on both.
    encoding: str = ""
    reader: Reader = "tool"


def parse_range(text: str | None, total: int) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,15})?\s*([-–:]|\.\.)?\s*(\d{1,15})?\s*", text or "1-")
    if not match or not (match[1] or match[3]) or (match[3] and not match[2]):
        raise BadArguments(
            f'Bad lines {shorten(text or "", 40)!r}. Write "120-180", "120", "120-", or "-50" for the last 50.'
        )
    if not match[1]:
        return max(1, total - int(match[3]) + 1), total
    first, last = int(match[1]), int(match[3] or (max(total, int(match[1])) if match[2] else match[1]))
    if last < first:
        raise BadArguments(f"Bad lines {text!r}: the range ends before it starts.")
    return max(first, 1), last


def compile_pattern(grep: str) -> tuple[re.Pattern[str], str]:
    """The pattern, and a note if it had to be taken literally. Case matters only if it has a capital."""
    flags = re.MULTILINE | (0 if re.search(r"(?<!\\)[A-Z]", grep) else re.IGNORECASE)
    try:
        return re.compile(grep, flags), ""
    except (re.error, RecursionError, OverflowError):
        return re.compile(re.escape(grep), flags), " (not a valid regular expression, so taken literally)"


def _lines(stream: Stream, first: int, last: int) -> Iterator[tuple[int, str]]:
    """The lines in a range. One that is too long for a block comes as several with the same number."""
    for block in stream.blocks():
        if block.first_line > last:
            return
        if block.last_line >= first:
            raw = block.data.split(b"\n")
            for number in range(max(first, block.first_line), min(last, block.last_line) + 1):
                yield number, clean(raw[number - block.first_line])


class _Page:
    """The lines of a reply so far, and the bytes that are left for more."""

    def __init__(self, room: int) -> None:
        self.lines: list[str] = []
        self.room = room
        # The arguments that read on from where the page filled up.
        self.resume: dict[str, str | int] | None = None

    def add(self, line: str) -> bool:
        if fits := size_of(line) < self.room:
            self.lines.append(line)
            self.room -= size_of(line) + 1
        return fits


def _by_lines(stream: Stream, first: int, last: int, column: int, page: _Page) -> None:
    previous, skip = first - 1, column
    for number, text in _lines(stream, first, last):
        if number == first and skip:
            text, skip = text[skip:], max(0, skip - len(text))
            if not text:
                continue
        if number > previous + 1:
            page.add(f"  … lines {previous + 1}-{number - 1} weren't kept")
        if not page.add(numbered(number, ("…" if column and number == first else "") + text)):
            page.resume = {"lines": f"{number}-{last}"}
            if not page.lines and (part := head(text, page.room - len(str(number)) - 10)):
                page.add(numbered(number, f"{'…' * bool(column)}{part}…"))
                page.resume["column"] = column + len(part)
            return
        previous = number
    if previous < min(last, stream.lines) and not column:
        page.add(f"  … lines {previous + 1}-{min(last, stream.lines)} weren't kept")


def _by_pattern(
    stream: Stream, first: int, last: int, pattern: re.Pattern[str], context: int, page: _Page
) -> int:
    """Fills the page, and counts the matching lines on to the end."""
    matches = shown = show_until = 0
    recent: deque[tuple[int, str]] = deque(maxlen=context)
    width = max(60, min(600, page.room // 4))
    per_line_only = any(token in pattern.pattern for token in ("\\A", "\\Z", "(?"))

    def show(number: int, text: str) -> bool:
        nonlocal shown
        gap = "  …\n" if shown and number > shown + 1 else ""
        fits = page.add(gap + numbered(number, shorten(excerpt(text, pattern, width), width * 3 // 2)))
        shown = number
        return fits

    for block in stream.blocks():
        if block.first_line > last or block.last_line < first:
            continue
        text = clean(block.data)
        if not per_line_only and block.first_line > show_until and not pattern.search(text):
            ending = text.rsplit("\n", context)[-context:] if context else []
            recent.extend(enumerate(ending, block.last_line - len(ending) + 1))
            continue
        for number, line in enumerate(text.split("\n"), block.first_line):
            if first <= number <= last and pattern.search(line):
                matches += 1
                if page.resume is None:
                    unshown = (item for item in recent if item[0] > shown)
                    before = [item for item in unshown if size_of(item[1]) * context < page.room // 2]
                    if not all(show(*item) for item in [*before, (number, line)]):
                        page.resume = {"lines": f"{number}-{last}"}
                    show_until = number + context
            elif number <= show_until and page.resume is None:
                show(number, line)
            recent.append((number, line))
    return matches


def read(name: str, headline: str, streams: list[Stream], selection: Selection, budget: int) -> str:
    """The selected lines of each stream. `name` is the id to read on with."""
    streams = [stream for stream in streams if stream.size]
    pattern, caveat = compile_pattern(selection.grep) if selection.grep else (None, "")
    headline = shorten(headline, budget // 3)
    room = budget - size_of(headline) - 1
    ranges = {stream.name: parse_range(selection.lines, stream.lines) for stream in streams}
    reached = [stream for stream in streams if ranges[stream.name][0] <= stream.lines]
    if not reached:
        sizes = "; ".join(f"{stream.name} has {counted(stream.lines, 'line')}" for stream in streams)
        return shorten(f"{headline}\n{f'No such lines: {sizes}.' if streams else 'No output.'}", budget)
    sections = {}
    # The smaller goes first, so that the larger can use what it leaves.
    for index, stream in enumerate(sorted(reached, key=lambda stream: stream.size)):
        share = room // (len(reached) - index)
        page = _Page(share - _FOOTER_BYTES - size_of(name) - 2 * len(selection.encoding))
        first, last = ranges[stream.name]
        title = [f"{stream.name}:"] if len(streams) > 1 or stream.name == "stderr" else []
        if pattern:
            found = _by_pattern(stream, first, min(last, stream.lines), pattern, selection.context, page)
            title = [" ".join([*title, counted(found, "matching line") + caveat])]
        else:
            _by_lines(stream, first, min(last, stream.lines), selection.column, page)
        footer = []
        if page.resume:
            which = stream.name if stream.name in ("stdout", "stderr") else ""
            call = read_call(selection.reader, name, stream=which, **page.resume, encoding=selection.encoding)
            footer = [f"more: {call} with the same grep" if pattern else f"more: {call}"]
        sections[stream.name] = shorten("\n".join([*title, *page.lines, *footer]), share - 1)
        room -= size_of(sections[stream.name]) + 1
    return "\n".join([headline, *(sections[stream.name] for stream in reached)])


PATTERN_SECONDS = 10


def _give_up(*_: object) -> None:
    raise Refusal(f"The pattern took over {PATTERN_SECONDS} s. Simplify it, or narrow `lines`.")


@contextmanager
def time_limited() -> Iterator[None]:
    """The alarm needs a main thread, so a pattern that may be slow must be run in a worker."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def read_streams(name: str, headline: str, streams: list[Stream], selection: Selection, budget: int) -> str:
    with time_limited() if selection.grep else nullcontext():
        return read(name, headline, streams, selection, budget)
