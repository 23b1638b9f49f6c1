"""Names many failures in few bytes."""

import re
from collections import Counter

from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.quoting import listed
from ctxboxd.support.text import shorten, size_of

_PARAMETERS = re.compile(r"(?<=\w)\[.*\]$")
_SEPARATOR = re.compile(r"(::| [>›] |[/._]|(?<=[a-z])(?=\d+$))")
_DEEPEST = 8


def name_of(failure: Failure) -> str:
    return shorten(failure.name or failure.place, 160)


def _with_counts(names: list[str], stand_ins: list[str]) -> list[str]:
    """Several names with one stand-in become that stand-in and their count."""
    counts = Counter(stand_ins)
    first = dict(zip(reversed(stand_ins), reversed(names), strict=True))
    return [first[name] if count == 1 else f"{name} ×{count:,}" for name, count in counts.items()]


def _by_suite(names: list[str], room: int) -> str:
    """The names by as much of their beginnings as fits."""
    parts = [_SEPARATOR.split(_PARAMETERS.sub("", name)) for name in names]
    for depth in range(_DEEPEST, 0, -1):
        # Each part but the last is followed by its separator.
        suites = ["".join(split[: min(2 * depth, len(split) - 1) or 1]) + "…" for split in parts]
        if size_of(text := ", ".join(_with_counts(names, suites))) <= room:
            return text
    return ""


def names_of(failures: list[Failure], room: int, known_place: str | None = None) -> str:
    """Each name in full if they all fit; else by test without its parameters, or by suite or file.

    With `known_place`, a test that failed somewhere else comes first, and says where.
    """
    if failures and not failures[0].name:
        return _by_file([failure.place for failure in failures], room)

    def is_elsewhere(failure: Failure) -> bool:
        return known_place is not None and failure.place not in ("", known_place)

    failures = sorted(failures, key=lambda failure: not is_elsewhere(failure))
    names = [name_of(failure) for failure in failures]
    placed = [name_of(item) + f" ({item.place})" * is_elsewhere(item) for item in failures]
    tests = [_PARAMETERS.sub("[…]", name) for name in names]
    for wording in (_with_counts(placed, placed), _with_counts(placed, tests), _with_counts(names, tests)):
        if size_of(text := ", ".join(wording)) <= room:
            return text
    by_suite = _by_suite(names, room * 2 // 3)
    some = listed(_with_counts(placed, tests), room - size_of(by_suite) - 10)
    return f"{some}; in all: {by_suite}" if some and by_suite else some or by_suite


def _by_file(places: list[str], room: int) -> str:
    lines: dict[str, list[str]] = {}
    for place in places:
        match = re.match(r"(.*?)[:(]\[?(\d+)", place)
        lines.setdefault(match[1] if match else place, []).append(match[2] if match else "")
    exact = ", ".join(f"{file}:{','.join(dict.fromkeys(numbers))}" for file, numbers in lines.items())
    if size_of(exact) <= room:
        return exact
    counts = [
        f"{file}:{numbers[0]}" if len(numbers) == 1 else f"{file} ×{len(numbers)}"
        for file, numbers in lines.items()
    ]
    text = listed(counts, room - 6)
    return f"{text} files" if text.endswith(" more") else text
