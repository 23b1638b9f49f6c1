"""Reads stored text by line range or by pattern, one page of a byte budget at a time."""

import re
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import NamedTuple

from ctxboxd.digest.budget import Packer
from ctxboxd.digest.quoting import excerpt, numbered
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.stream import Stream
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.text import clean, counted, head, shorten, size_of

PATTERN_SECONDS = 10
_FOOTER_BYTES = 120


class ReadRequest(NamedTuple):
    """Which part of a text a caller asks to read."""

    lines: str | None = None
    grep: str | None = None
    context: int = 2
    # The character of the first line at which to begin. It lets a caller page through one very long line.
    column: int = 0
    # How the text was decoded, and who asks. The call that reads on depends on both.
    encoding: str = ""
    reader: Reader = "tool"


class Target(NamedTuple):
    """The part of a file that an id names after the path: a definition or heading, a line, or a range of lines."""

    name: str = ""
    line: int = 0
    last: int = 0


# A line as compilers, tracebacks, grep and links write it. A column or a message may follow.
_LINES = re.compile(
    r"""(?sx)(?: :(?P<a>\d{1,15}) (?:[-–](?P<last>\d{1,15}))? (?:[:\s].*|[.,)])?
      | \((?P<b>\d{1,15}) (?:,[ ]?\d+)*\) (?::.*)?
      | "?,[ ]line[ ](?P<c>\d{1,15}) (?:,.*)?
      | \#L(?P<d>\d{1,15}) (?:-L?(?P<end>\d{1,15}))? )"""
)
_MAX_SPLITS = 8


def split_targets(id: str) -> list[tuple[str, Target | None]]:
    """Returns each way to read an id as a path and a target. A name may hold a colon, so long paths come first."""
    splits: list[tuple[str, Target | None]] = []
    for mark in islice(re.finditer(r'::|[:(#]|"?, line ', id), 4 * _MAX_SPLITS):
        path, rest = id[: mark.start()], id[mark.start() :]
        if not path or rest.startswith("://") or (mark[0] == ":" and re.fullmatch(r"\w+://[^/]*", path)):
            continue  # What follows a URL's host is its port.
        if lines := _LINES.fullmatch(rest):
            first = lines["a"] or lines["b"] or lines["c"] or lines["d"]
            path = re.sub(r'^\s*(?:File )?"', "", path) if lines["c"] else path
            splits.append((path, Target(line=int(first), last=int(lines["last"] or lines["end"] or 0))))
        elif mark[0] in ("::", ":", "#"):
            name = rest[len(mark[0]) :].strip()
            splits.append((path, Target(name) if name else None))
    return [(id, None), *reversed(splits[:_MAX_SPLITS])]


def parse_range(text: str | None, total: int) -> tuple[int, int]:
    """Returns the first and last line that a range such as "120-180" or "-50" means, in `total` lines."""
    match = re.fullmatch(r"\s*(\d{1,15})?\s*([-–:]|\.\.)?\s*(\d{1,15})?\s*", text or "1-")
    if not match or not (match[1] or match[3]) or (match[3] and not match[2]):
        raise BadArguments(
            f'Bad lines {shorten(text or "", 40)!r}. Write "120-180", "120", "120-", or "-50" for the last 50.'
        )
    if not match[1]:
        return max(1, total - int(match[3]) + 1), total
    first = last = int(match[1])
    if match[2]:
        last = int(match[3]) if match[3] else max(total, first)
    if last < first:
        raise BadArguments(f"Bad lines {text!r}: the range ends before it starts.")
    return max(first, 1), last


def compile_pattern(grep: str) -> tuple[re.Pattern[str], str]:
    """Returns the pattern, and a note if it had to be taken literally. Case matters only if it has a capital."""
    flags = re.MULTILINE | (0 if re.search(r"(?<!\\)[A-Z]", grep) else re.IGNORECASE)
    try:
        return re.compile(grep, flags), ""
    except (re.error, RecursionError, OverflowError):
        return re.compile(re.escape(grep), flags), " (not a valid regular expression, so taken literally)"


def _lines(stream: Stream, first: int, last: int) -> Iterator[tuple[int, str]]:
    """Yields the lines in a range. One that is too long for a block comes as several with the same number."""
    for block in stream.blocks():
        if block.first_line > last:
            return
        if block.last_line >= first:
            raw = block.data.split(b"\n")
            for number in range(max(first, block.first_line), min(last, block.last_line) + 1):
                yield number, clean(raw[number - block.first_line])


class _ReadPage(Packer):
    """The lines of one stream's reply so far."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self.lines: list[str] = []
        # The arguments that read on from where the page filled up.
        self.resume: dict[str, str | int] | None = None

    def add(self, line: str) -> bool:
        if fits := self.take_lines(line):
            self.lines.append(line)
        return fits


def _fill_with_range(stream: Stream, first: int, last: int, column: int, page: _ReadPage) -> None:
    previous = first - 1
    skip = column
    for number, text in _lines(stream, first, last):
        if number == first and skip:
            text, skip = text[skip:], max(0, skip - len(text))
            if not text:
                continue
        if number > previous + 1:
            page.add(f"  … lines {previous + 1}-{number - 1} weren't kept")
        if not page.add(numbered(number, ("…" if column and number == first else "") + text)):
            page.resume = {"lines": f"{number}-{last}"}
            if not page.lines and (part := head(text, page.free - len(str(number)) - 10)):
                page.add(numbered(number, f"…{part}…" if column else f"{part}…"))
                page.resume["column"] = column + len(part)
            return
        previous = number
    if previous < min(last, stream.lines) and not column:
        page.add(f"  … lines {previous + 1}-{min(last, stream.lines)} weren't kept")


def _fill_with_matches(
    stream: Stream, first: int, last: int, pattern: re.Pattern[str], context: int, page: _ReadPage
) -> int:
    """Fills the page with matches and their context, and returns how many lines of the whole range match."""
    matches = shown = show_until = 0
    recent: deque[tuple[int, str]] = deque(maxlen=context)
    width = max(60, min(600, page.free // 4))
    # One search of a whole block can rule out all its lines, unless the pattern looks at a line's edges.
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
                    before = [item for item in unshown if size_of(item[1]) * context < page.free // 2]
                    if not all(show(*item) for item in [*before, (number, line)]):
                        page.resume = {"lines": f"{number}-{last}"}
                    show_until = number + context
            elif number <= show_until and page.resume is None:
                show(number, line)
            recent.append((number, line))
    return matches


class ReadResult(NamedTuple):
    text: str
    # The line at which to read on, if some of the selected lines didn't fit.
    next_line: int = 0

    @property
    def has_more(self) -> bool:
        return bool(self.next_line)


def page_bytes(name: str, selection: ReadRequest, max_bytes: int) -> int:
    """Returns how many of these bytes are left for lines, beside the call that reads on."""
    return max_bytes - _FOOTER_BYTES - size_of(name) - 2 * len(selection.encoding)


def _section(name: str, stream: Stream, selection: ReadRequest, is_titled: bool, max_bytes: int) -> ReadResult:
    """Returns the selected lines of one stream, and the call that reads on if they don't all fit."""
    page = _ReadPage(page_bytes(name, selection, max_bytes))
    first, last = parse_range(selection.lines, stream.lines)
    last = min(last, stream.lines)
    title = [f"{stream.name}:"] if is_titled else []
    if selection.grep:
        pattern, caveat = compile_pattern(selection.grep)
        found = _fill_with_matches(stream, first, last, pattern, selection.context, page)
        title = [" ".join([*title, counted(found, "matching line") + caveat])]
    else:
        _fill_with_range(stream, first, last, selection.column, page)
    lines = [*title, *page.lines]
    if page.resume:
        which = stream.name if stream.name in ("stdout", "stderr", "changes", "script") else ""
        call = read_call(selection.reader, name, stream=which, **page.resume, encoding=selection.encoding)
        lines.append(f"more: {call} with the same grep" if selection.grep else f"more: {call}")
    next_line = parse_range(str(page.resume["lines"]), last)[0] if page.resume else 0
    return ReadResult(shorten("\n".join(lines), max_bytes - 1), next_line)


def read_streams(name: str, headline: str, streams: list[Stream], selection: ReadRequest, budget: int) -> ReadResult:
    """Returns the selected lines of each stream, under the headline. `name` is the id to read on with."""
    streams = [stream for stream in streams if stream.size]
    headline = shorten(headline, budget // 3)
    reached = [stream for stream in streams if parse_range(selection.lines, stream.lines)[0] <= stream.lines]
    if not reached:
        sizes = "; ".join(f"{stream.name} has {counted(stream.lines, 'line')}" for stream in streams)
        reason = f"No such lines: {sizes}." if streams else "No output."
        return ReadResult(shorten(f"{headline}\n{reason}", budget))
    packer = Packer(budget - size_of(headline) - 1)
    sections = {}
    with time_limited() if selection.grep else nullcontext():
        for stream, share in packer.shares(sorted(reached, key=lambda stream: stream.size)):
            is_titled = len(streams) > 1 or stream.name == "stderr"
            sections[stream.name] = _section(name, stream, selection, is_titled, share)
            packer.charge(size_of(sections[stream.name].text) + 1)
    text = "\n".join([headline, *(sections[stream.name].text for stream in reached)])
    return ReadResult(text, max(section.next_line for section in sections.values()))


def _give_up(*_: object) -> None:
    raise Refusal(f"The pattern took over {PATTERN_SECONDS} s. Simplify it, or narrow `lines`.")


@contextmanager
def time_limited() -> Iterator[None]:
    """Raises a Refusal after PATTERN_SECONDS. That works only in a main thread, so run slow patterns in a worker."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
