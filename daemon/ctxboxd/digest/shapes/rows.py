"""Which of many rows or records to show: those that stand out, with why, and the first and last."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from typing import NamedTuple

from ctxboxd.digest.quoting import first_that_fit, gap_if_any, size_of_lines
from ctxboxd.digest.severity import ERROR, assess
from ctxboxd.digest.shapes.fields import FEW_VALUES, Column, Columns, main_fields, numbers_in, shown
from ctxboxd.support.text import counted, shorten

_FEWEST_ROWS, _MOST_GROUPS, _MOST_ROWS_SHOWN = 30, 16, 30
# A value is unusual if at most this share of the rows have it.
_RARE_SHARE = 0.03
_MAY_BE_SEVERE = re.compile("(?i)err|fail|fatal|panic|exception|crash|crit")


class Group(NamedTuple):
    """Rows that stand out for one reason, the oddest first."""

    reason: str
    rows: list[int]


def _is_severe(value: Hashable) -> bool:
    text = value[:200] if isinstance(value, str) else ""
    return bool(_MAY_BE_SEVERE.search(text)) and assess(text)[0] >= ERROR


def _rows_with(column: Column, values: set[Hashable]) -> list[int]:
    return [row for row, value in column.items() if value in values]


def _far_out(name: str, numbers: dict[int, int | Decimal]) -> Iterator[Group]:
    ordered = sorted(numbers.values())
    low, high = ordered[len(ordered) // 20], ordered[-1 - len(ordered) // 20]
    reach = 3 * (high - low)
    above = [row for row, value in numbers.items() if value > high + reach]
    below = [row for row, value in numbers.items() if value < low - reach or value < 0 <= low]
    for rows, word, is_above in ((below, "low", False), (above, "high", True)):
        if rows and len(rows) <= max(1, _RARE_SHARE * len(ordered)):
            rows.sort(key=numbers.__getitem__, reverse=is_above)
            yield Group(f"{name} is unusually {word}", rows)


def _odd_values(name: str, column: Column) -> Iterator[Group]:
    most = max(1, int(_RARE_SHARE * len(column)))
    counts, numbers = Counter(column.values()), numbers_in(column)
    rare = {value for value, count in counts.items() if count <= most}
    severe = set(filter(_is_severe, counts))
    usual_rows = sum(count for _, count in counts.most_common(FEW_VALUES) if count > most)
    if usual_rows >= len(column) - 2 * most and not (numbers and len(counts) > FEW_VALUES):
        # However common a failure is, a reader wants to see one.
        odd = rare | severe if len(counts) > 1 else set()
    elif numbers:
        yield from _far_out(name, numbers)
        odd = rare - set(numbers.values())
    else:
        odd = rare & {None, ""}
        if 0 < sum(counts[value] for value in severe) <= most:
            yield Group(f"{name} reports an error", _rows_with(column, severe))
    if len(odd) > FEW_VALUES:
        rarest_first = sorted(_rows_with(column, odd), key=lambda row: counts[column[row]])
        yield Group(f"{name} has a rare value", rarest_first)
    else:
        yield from (Group(f"{name} is {shown(value)}", _rows_with(column, {value})) for value in odd)


def _groups_by(name: str, column: Column, total: int) -> Iterator[Group]:
    most = max(1, _RARE_SHARE * total)
    if len(column) <= most:
        yield Group(f"{name} is present", list(column))
    elif 0 < total - len(column) <= most:
        yield Group(f"{name} is missing", [row for row in range(total) if row not in column])
    if len(column) >= _FEWEST_ROWS:
        yield from _odd_values(name, column)


def outliers(columns: Columns, total: int) -> list[Group]:
    """The rows that stand out, with the likeliest trouble first. Reasons that hold for the same rows are joined."""
    by_rows: dict[frozenset[int], list[Group]] = {}
    for name, column in main_fields(columns, total).items() if total >= _FEWEST_ROWS else ():
        for group in _groups_by(shorten(name, 60), column, total):
            by_rows.setdefault(frozenset(group.rows), []).append(group)
    joined = [
        Group(shorten(", and ".join(group.reason for group in same), 200), same[-1].rows)
        for same in by_rows.values()
    ]
    return sorted(
        joined, key=lambda group: (not _MAY_BE_SEVERE.search(group.reason), len(group.rows), group.reason)
    )


def render(groups: list[Group], show: Callable[[int], str], noun: str, room: int) -> list[str]:
    """Each group under its reason, with one row from each group in turn while they fit."""
    sections: dict[int, list[str]] = {}
    seen: set[int] = set()
    room -= 40
    for turn in range(_MOST_ROWS_SHOWN):
        for index, group in enumerate(groups[:_MOST_GROUPS]):
            if turn == 0:
                new = [f"--- {counted(len(group.rows), noun)} where {group.reason}", show(group.rows[0])]
            elif index in sections and turn < len(group.rows) and group.rows[turn] not in seen:
                new = [show(group.rows[turn])]
            else:
                continue
            if size_of_lines(new) <= room:
                sections.setdefault(index, []).extend(new)
                room -= size_of_lines(new)
                seen.add(group.rows[turn])
    lines = [line for section in sections.values() for line in section]
    left_out = len(groups) - len(sections)
    return [*lines, f"--- {counted(left_out, 'more group')} of odd {noun}s"] if left_out else lines


def first_and_last(total: int, show: Callable[[int], str], noun: str, room: int) -> tuple[list[str], int]:
    """Returns the lines for the first rows that fit and the last, and the index of the first row left out."""
    last = first_that_fit([show(total - 1)], room // 2)
    first = first_that_fit(map(show, range(total - len(last))), room - size_of_lines(last) - 60)
    between = gap_if_any(total - len(first) - len(last), noun)
    return [f"--- the first and last {noun}s", *first, *between, *last], len(first)
