"""Describes failures for a reply: one in more or less detail, many by name, or as changes since the last run."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ctxboxd.digest.budget import Packer, comma_list
from ctxboxd.digest.failures.failure import Failure, is_informative, is_noise, location_in, states_values
from ctxboxd.digest.quoting import LONG_LINE, excerpt, fit_line
from ctxboxd.support.text import shorten, size_of

_ESSENTIAL_LINES, _WHOLE_LINES = 14, 45
# A failure that is longer than that keeps this many of the lines around its message.
_NEAREST_LINES = 10
_SMALL_GAP_CHARACTERS = 70
_MIN_PIECE_WIDTH = 50
_NOTHING = re.compile("(?!)")

_PARAMETERS = re.compile(r"(?<=\w)\[.*\]$")
_SEPARATOR = re.compile(r"(::| [>›] |[/._]|(?<=[a-z])(?=\d+$))")
_MAX_PREFIX_DEPTH = 8

_LINE_IN_FILE = re.compile(r"[:(]\[?\d.*")
_TEST_FILE = re.compile(r"(?<!conf)(?:test|spec)[^/]*$")
_STOPPED_EARLY = re.compile(
    r"\[(?:build|setup) failed\]|^panic: |Interrupted: |stopping after \d|could not compile|suite failed to run"
)


def _first_difference(texts: Sequence[str], i: int) -> re.Pattern[str]:
    """Returns a pattern for where a long value first differs from the one on the line above or below."""
    mine = texts[i].partition(":")[2].strip()
    for other in (*texts[max(i - 1, 0) : i], *texts[i + 1 : i + 2]):
        pairs = zip(mine, other.partition(":")[2].strip(), strict=False)
        if (shared := next((index for index, (a, b) in enumerate(pairs) if a != b), 0)) > 40:
            return re.compile(f"({re.escape(mine[shared - 20 : shared + 5])})")
    return _NOTHING


def _most_informative_first(texts: Sequence[str]) -> list[int]:
    """Orders indexes so that the first two lines, and those with values or words of failure, come first."""
    return sorted(range(len(texts)), key=lambda i: i > 1 and not is_informative(texts[i].removeprefix("E ")[:400]))


def _texts(failure: Failure, indexes: list[int], width: int) -> dict[int, str]:
    """Returns the lines at these indexes by line number, cut to `width`, with small gaps between them filled."""
    lines = failure.lines
    bridged = indexes[:1]
    for above, i in pairwise(indexes):
        # A short line or two cost no more than saying that they were left out.
        is_small = i - above <= 3 and sum(map(len, lines[above + 1 : i])) <= _SMALL_GAP_CHARACTERS
        if is_small and not failure.format.stands_under_file:
            bridged += range(above + 1, i)
        bridged.append(i)
    return {
        i + 1: fit_line(lines[i], _first_difference(lines, i) if len(lines[i]) > width else _NOTHING, width)
        for i in bridged
    }


def _essential_indexes(failure: Failure, max_lines: int) -> list[int]:
    message_lines = _most_informative_first([failure.lines[i] for i in failure.message_lines])[:max_lines]
    return sorted({*failure.headings, *(failure.message_lines[i] for i in message_lines), *failure.trace})


def essential_lines(failure: Failure) -> dict[int, str]:
    """Returns the heading, the message with its values, and where it happened, by line number."""
    return _texts(failure, _essential_indexes(failure, _ESSENTIAL_LINES), LONG_LINE // 2)


def whole_lines(failure: Failure) -> dict[int, str]:
    """Returns the failure's lines by number. A very long one keeps its start and what is near the message."""
    chosen = _essential_indexes(failure, _WHOLE_LINES)
    centre = (failure.message_lines or failure.headings)[0]
    texts = [failure.lines[i][:400] for i in failure.details]
    described = zip(failure.details, texts, [*texts[1:], ""], strict=False)
    others = [i for i, text, following in described if i not in chosen and not is_noise(text, following)]
    if len(others) + len(chosen) > _WHOLE_LINES:
        others = [*others[:2], *sorted(others[2:], key=lambda i: abs(i - centre))[:_NEAREST_LINES]]
    return _texts(failure, sorted({*chosen, *others}), LONG_LINE)


def one_line_message(failure: Failure, size: int) -> str:
    """Returns the message on one line of at most `size` bytes."""
    message = failure.message
    if size_of(whole := " ⏎ ".join(message)) <= size:
        return whole
    pieces: dict[int, str] = {}
    packer = Packer(size - 4)
    order = _most_informative_first(message)
    for done, i in enumerate(order):
        # A line leaves room for the values that follow it, since a comparison has two sides.
        values = [message[other] for other in order[done + 1 : done + 3] if states_values(message[other])]
        needed = sum(size_of(text) + 5 for text in values)
        width = packer.free - min(needed, packer.free * len(values) // (len(values) + 1))
        if pieces and width < min(len(message[i]), _MIN_PIECE_WIDTH):
            break
        pieces[i] = excerpt(message[i], _first_difference(message, i), max(width - 8, _MIN_PIECE_WIDTH))
        packer.charge(size_of(pieces[i]) + 5)
    text = ""
    for i in sorted(pieces):
        if i:
            text += " ⏎ " if i - 1 in pieces else " … "
        text += pieces[i]
    if len(message) - 1 not in pieces:
        text += " …"
    return shorten(text, size)


def name_of(failure: Failure) -> str:
    """Returns a test's name, or a finding's location."""
    return shorten(failure.name or failure.location, 160)


def _with_counts(names: list[str], groups: list[str]) -> list[str]:
    """Replaces the names that share a group with that group and their count."""
    counts = Counter(groups)
    first = dict(zip(reversed(groups), reversed(names), strict=True))
    return [first[name] if count == 1 else f"{name} ×{count:,}" for name, count in counts.items()]


def _by_suite(names: list[str], max_bytes: int) -> str:
    """Groups the names by the longest prefixes that fit, and counts each group. It returns "" if none fit."""
    parts = [_SEPARATOR.split(_PARAMETERS.sub("", name)) for name in names]
    for depth in range(_MAX_PREFIX_DEPTH, 0, -1):
        # Each part but the last is followed by its separator.
        suites = ["".join(split[: min(2 * depth, len(split) - 1) or 1]) + "…" for split in parts]
        if size_of(text := ", ".join(_with_counts(names, suites))) <= max_bytes:
            return text
    return ""


def names_of(failures: list[Failure], max_bytes: int, known_location: str | None = None) -> str:
    """Lists the failures: each by name if they all fit, else without parameters, else by suite or file.

    With `known_location`, a test that failed somewhere else comes first, and says where.
    """
    if failures and not failures[0].name:
        return _by_file([failure.location for failure in failures], max_bytes)

    def is_elsewhere(failure: Failure) -> bool:
        return known_location is not None and failure.location not in ("", known_location)

    failures = sorted(failures, key=lambda failure: not is_elsewhere(failure))
    names = [name_of(failure) for failure in failures]
    located = [f"{name_of(item)} ({item.location})" if is_elsewhere(item) else name_of(item) for item in failures]
    tests = [_PARAMETERS.sub("[…]", name) for name in names]
    for wording in (_with_counts(located, located), _with_counts(located, tests), _with_counts(names, tests)):
        if size_of(text := ", ".join(wording)) <= max_bytes:
            return text
    by_suite = _by_suite(names, max_bytes * 2 // 3)
    some = comma_list(_with_counts(located, tests), max_bytes - size_of(by_suite) - 10)
    return f"{some}; in all: {by_suite}" if some and by_suite else some or by_suite


def _by_file(locations: list[str], max_bytes: int) -> str:
    """Lists locations by file: with every line number if they fit, and otherwise with counts."""
    lines: dict[str, list[str]] = {}
    for location in locations:
        match = re.match(r"(.*?)[:(]\[?(\d+)", location)
        lines.setdefault(match[1] if match else location, []).append(match[2] if match else "")
    exact = ", ".join(f"{file}:{','.join(dict.fromkeys(numbers))}" for file, numbers in lines.items())
    if size_of(exact) <= max_bytes:
        return exact
    counts = [f"{file}:{found[0]}" if len(found) == 1 else f"{file} ×{len(found)}" for file, found in lines.items()]
    text = comma_list(counts, max_bytes - 6)
    is_cut = bool(text) and text != ", ".join(counts)
    return f"{text} files" if is_cut else text


class RunComparison(NamedTuple):
    """How a run's failures differ from those of the same script's last run."""

    earlier_id: str
    gone: list[Failure]
    new: list[Failure]
    # The tests that failed both times, but now say something else.
    changed: list[Failure]
    # How many failed both times.
    remaining: int
    # Whether the run may have stopped before it reached the failures that are gone.
    may_be_cut_short: bool

    def line(self, max_bytes: int) -> str:
        """Returns a line such as "since run:1: 2 gone, 1 new", with as many names as fit."""
        text = f"since {self.earlier_id}: {len(self.gone):,} gone, {len(self.new):,} new"
        if self.changed:
            text += f", {len(self.changed):,} with another message"
        if self.may_be_cut_short:
            text += " (the run may have stopped before it reached those)"
        # If all are new, the reply names them below, and the earlier run has little to do with this one.
        if self.remaining or not self.new:
            for label, failures in (("new", self.new), ("gone", self.gone)):
                if names := names_of(failures, max_bytes // 3):
                    text += f"; {label}: {names}"
        return shorten(text, max_bytes)


def _test_file(failure: Failure) -> str:
    """Returns the test file among the frames. Two files can have tests of one name, and few headings say which."""
    locations = (location_in(failure.lines[i]).rpartition(":")[0] for i in failure.trace)
    return next((file for file in locations if _TEST_FILE.search(file)), "")


def _without(failures: list[Failure], others: list[Failure], identity: Callable[[Failure], object]) -> list[Failure]:
    """Returns the failures that `others` lacks. Of several with one identity, those at a new location are taken."""
    unmatched = Counter(map(identity, others))
    locations = {(identity(failure), failure.location) for failure in others}
    left = set()
    for failure in sorted(failures, key=lambda failure: (identity(failure), failure.location) not in locations):
        unmatched[identity(failure)] -= 1
        if unmatched[identity(failure)] < 0:
            left.add(id(failure))
    return [failure for failure in failures if id(failure) in left]


def compare(earlier_id: str, earlier: list[Failure], current: list[Failure], printed: Iterable[str]) -> RunComparison:
    """Says which failures are gone, new or changed. `printed` has the current run's lines."""
    fileless = {failure.name for failure in [*earlier, *current] if failure.name and not _test_file(failure)}

    def identity(failure: Failure) -> object:
        """Returns what a failure is recognised by. A test's file is part of that only if both runs give it."""
        if not failure.name:
            # An edit moves the findings below it, so a finding goes by its file and message.
            return _LINE_IN_FILE.sub("", failure.location), failure.message
        return failure.name, "" if failure.name in fileless else _test_file(failure)

    gone, new = _without(earlier, current, identity), _without(current, earlier, identity)
    known_messages = {(failure.name, failure.message) for failure in [*earlier, *new]}
    changed = [failure for failure in current if failure.name and (failure.name, failure.message) not in known_messages]
    remaining = len(current) - len(new)
    may_be_cut_short = bool(gone and current) and (not remaining or any(map(_STOPPED_EARLY.search, printed)))
    return RunComparison(earlier_id, gone, new, changed, remaining, may_be_cut_short)
