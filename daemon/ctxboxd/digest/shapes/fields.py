"""What many rows have in each field, and which rows stand out. Tables and JSON records share this."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from typing import NamedTuple

from ctxboxd.digest.quoting import first_that_fit, listed, size_of_lines
from ctxboxd.digest.severity import ERROR, assess
from ctxboxd.digest.text import counted, shorten

# For each field, its value in each row that has it, by the row's index.
Columns = dict[str, dict[int, Hashable]]

_FEW_VALUES, _MOST_FIELDS, _FEWEST_ROWS = 12, 80, 30
# A value is unusual if at most this share of the rows have it.
_RARE_SHARE = 0.03
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Oddity(NamedTuple):
    """Rows that stand out for one reason, the oddest first."""

    reason: str
    rows: list[int]


def _numbers(column: dict[int, Hashable]) -> dict[int, int | Decimal]:
    """Empty unless nearly all of the values are numbers."""
    numbers = {
        row: value
        for row, value in column.items()
        if isinstance(value, int | Decimal) and not isinstance(value, bool)
    }
    return numbers if len(numbers) >= 0.9 * sum(value not in (None, "") for value in column.values()) else {}


def _show(value: Hashable) -> str:
    words: dict[Hashable, str] = {None: "null", "": '""'}
    return (
        str(value).lower()
        if isinstance(value, bool)
        else words.get(value) or shorten(" ".join(str(value).split()), 50)
    )


def describe(name: str, column: dict[int, Hashable], total: int) -> str:
    counts, numbers = Counter(column.values()), sorted(_numbers(column).values())
    common = [f"{_show(value)} ×{count:,}" for value, count in counts.most_common(_FEW_VALUES)]
    if len(counts) == 1:
        text = f"always {_show(next(iter(counts)))}"
    elif len(counts) <= _FEW_VALUES and len(counts) * 2 <= len(column):
        text = listed(common, 300)
    elif numbers:
        text = f"{_show(numbers[0])} to {_show(numbers[-1])}, median {_show(numbers[len(numbers) // 2])}"
    elif all(isinstance(value, str) and _DATE.match(value) for value in counts):
        text = f"{_show(min(map(str, counts)))} to {_show(max(map(str, counts)))}"
    elif len(counts) * 2 <= len(column):
        text = f"{len(counts):,} values, most often {', '.join(common[:4])}"
    else:
        text = f"{len(counts):,} values, such as {_show(next(iter(counts)))}"
    return f"  {shorten(name, 60)}: {text}" + (f"; in {len(column):,} only" if len(column) < total else "")


def _far_out(name: str, numbers: dict[int, int | Decimal]) -> Iterator[Oddity]:
    ordered = sorted(numbers.values())
    low, high = ordered[len(ordered) // 20], ordered[-1 - len(ordered) // 20]
    reach = 3 * (high - low)
    above = [row for row, value in numbers.items() if value > high + reach]
    below = [row for row, value in numbers.items() if value < low - reach or value < 0 <= low]
    for rows, word, sign in ((below, "low", 1), (above, "high", -1)):
        if rows and len(rows) <= max(1, _RARE_SHARE * len(ordered)):
            yield Oddity(f"{name} is unusually {word}", sorted(rows, key=lambda row: sign * numbers[row]))


def _oddities_in(name: str, column: dict[int, Hashable], total: int) -> Iterator[Oddity]:
    most = max(1, math.floor(_RARE_SHARE * total))
    if len(column) <= most:
        yield Oddity(f"{name} is present", list(column))
        return
    if 0 < total - len(column) <= most:
        yield Oddity(f"{name} is missing", [row for row in range(total) if row not in column])
    counts, numbers = Counter(column.values()), _numbers(column)
    usual = sum(count for _, count in counts.most_common(_FEW_VALUES) if count > most)
    if numbers and (len(counts) > _FEW_VALUES or usual < len(column) - 2 * most):
        yield from _far_out(name, numbers)
        odd = {value for row, value in column.items() if row not in numbers and counts[value] <= most}
    elif usual >= len(column) - 2 * most:
        odd = {value for value, count in counts.items() if count <= most}
    else:
        odd = {value for value in (None, "") if 0 < counts[value] <= most}
        severe = {value for value in counts if isinstance(value, str) and _is_severe(value)}
        if 0 < sum(counts[value] for value in severe) <= most:
            yield Oddity(
                f"{name} reports an error", [row for row, value in column.items() if value in severe]
            )
    rows: dict[Hashable, list[int]] = {}
    for row, value in column.items() if odd else ():
        if value in odd:
            rows.setdefault(value, []).append(row)
    if len(rows) > _FEW_VALUES:
        yield Oddity(
            f"{name} has a rare value",
            [found[0] for found in rows.values()] + [row for found in rows.values() for row in found[1:]],
        )
    else:
        yield from (Oddity(f"{name} is {_show(value)}", found) for value, found in rows.items())


def _is_severe(text: str) -> bool:
    return (
        bool(re.search("(?i)err|fail|fatal|panic|exception", text[:200]))
        and assess(text[:200])[0] >= ERROR - 0.6
    )


def commonest(columns: Columns) -> Columns:
    kept = set(sorted(columns, key=lambda name: -len(columns[name]))[:_MOST_FIELDS])
    return {name: column for name, column in columns.items() if name in kept}


def oddities(columns: Columns, total: int) -> list[Oddity]:
    """The likeliest trouble first. Reasons that hold for the same rows are joined."""
    by_rows: dict[frozenset[int], list[Oddity]] = {}
    for name, column in commonest(columns).items() if total >= _FEWEST_ROWS else ():
        for oddity in _oddities_in(shorten(name, 60), column, total):
            by_rows.setdefault(frozenset(oddity.rows), []).append(oddity)
        # However common a failure is, a reader wants to see one.
        for value in counts if len(counts := set(column.values())) <= _FEW_VALUES else ():
            if isinstance(value, str) and len(counts) > 1 and _is_severe(value):
                rows = [row for row, other in column.items() if other == value]
                by_rows.setdefault(frozenset(rows), [Oddity(f"{name} is {_show(value)}", rows)])
    joined = [
        Oddity(shorten(", and ".join(item.reason for item in same), 200), same[-1].rows)
        for same in by_rows.values()
    ]
    return sorted(
        joined,
        key=lambda item: (
            not _is_severe(item.reason),
            item.reason.endswith(("present", "missing")),
            len(item.rows),
            item.reason,
        ),
    )


def profile(columns: Columns, total: int, room: int) -> list[str]:
    lines = first_that_fit(
        (describe(name, column, total) for name, column in commonest(columns).items()), room - 25
    )
    return lines + ([f"  … {counted(rest, 'more field')}"] if (rest := len(columns) - len(lines)) else [])


def groups_of_rows(groups: list[Oddity], show: Callable[[int], str], noun: str, room: int) -> list[str]:
    """Each group under its reason, with one row from each group in turn while they fit."""
    shown: list[list[str]] = [[] for _ in groups]
    seen: set[int] = set()
    titles = [f"--- {counted(len(group.rows), noun)} where {group.reason}" for group in groups]
    room -= 40
    for turn in range(_FEWEST_ROWS):
        for group, title, lines in zip(groups[:_MOST_FIELDS], titles, shown, strict=False):
            if turn < len(group.rows) and (lines or not turn):
                # One example each is worth a repeat, and further ones are not.
                new = [title] * (not turn) + [show(row := group.rows[turn])] * (
                    not turn or group.rows[turn] not in seen
                )
                if size_of_lines(new) <= room:
                    lines += new
                    room -= size_of_lines(new)
                    seen.add(row)
    left_out = sum(not lines for lines in shown)
    return [line for lines in shown for line in lines] + [f"--- {left_out:,} more ways to stand out"] * bool(
        left_out
    )
