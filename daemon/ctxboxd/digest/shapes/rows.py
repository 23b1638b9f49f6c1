"""Sums up many rows or records: each column's values, the rows that stand out, and the first and last."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from itertools import starmap
from typing import NamedTuple

from ctxboxd.digest.budget import Packer, comma_list, first_that_fit, size_of_lines
from ctxboxd.digest.quoting import gap_if_any
from ctxboxd.digest.severity import ERROR, severity_of
from ctxboxd.support.text import counted, shorten

# A column has a field's value in each row that has the field, by the row's index.
Column = dict[int, Hashable]
Columns = dict[str, Column]

_FEW_VALUES, _MAX_FIELDS = 12, 80
_FEW_SPARSE_FIELDS, _SPARSE_SHARE = 8, 0.1
_DATE = re.compile(r"\d{4}-\d\d-\d\d")

_MIN_ROWS = 30
_MAX_GROUPS, _MAX_ROWS_SHOWN = 16, 30
# A value is unusual if at most this share of the rows have it.
_RARE_SHARE = 0.03
_MAY_BE_SEVERE = re.compile("(?i)err|fail|fatal|panic|exception|crash|crit")


def _numbers_in(column: Column) -> dict[int, int | Decimal]:
    """Returns the column's numbers by row. It is empty unless nearly all of the values are numbers."""
    numbers = {row: value for row, value in column.items() if type(value) is int or isinstance(value, Decimal)}
    return numbers if len(numbers) >= 0.9 * sum(value not in (None, "") for value in column.values()) else {}


def _value_text(value: Hashable) -> str:
    """Returns a value as one short line."""
    return "null" if value is None else shorten(" ".join(str(value).split()), 70) or '""'


def _main_fields(columns: Columns, total: int) -> Columns:
    """Leaves out rare fields if there are many, since their names are then data, as in a map of versions."""
    dense = [name for name, column in columns.items() if len(column) >= _SPARSE_SHARE * total]
    names = list(columns) if len(columns) - len(dense) <= _FEW_SPARSE_FIELDS else dense
    return {name: columns[name] for name in names[:_MAX_FIELDS]}


def _most_common(counts: Counter[Hashable], limit: int) -> list[str]:
    return [f"{_value_text(value)} ×{count:,}" for value, count in counts.most_common(limit)]


def _values(column: Column) -> str:
    """Describes a column by its common values, or by its range."""
    counts = Counter(column.values())
    common = _most_common(counts, _FEW_VALUES)
    has_repeats = len(counts) * 2 <= len(column)
    if len(counts) == 1:
        return f"always {_value_text(next(iter(counts)))}"
    if len(counts) <= _FEW_VALUES and has_repeats:
        return comma_list(common, 300)
    if by_row := _numbers_in(column):
        numbers = sorted(by_row.values())
        others = Counter(column[row] for row in column.keys() - by_row.keys())
        low, high, median = (_value_text(numbers[i]) for i in (0, -1, len(numbers) // 2))
        return ", ".join([f"{low} to {high}, median {median}", *_most_common(others, 3)])
    if all(isinstance(value, str) and _DATE.match(value) for value in counts):
        return f"{_value_text(min(map(str, counts)))} to {_value_text(max(map(str, counts)))}"
    if has_repeats:
        return f"{len(counts):,} values, most often {', '.join(common[:4])}"
    return f"{len(counts):,} values, such as {_value_text(next(iter(counts)))}"


def describe_columns(columns: Columns, total: int, max_bytes: int) -> list[str]:
    """Returns a line for each field, with its range or its common values."""

    def describe(name: str, column: Column) -> str:
        line = f"  {shorten(name, 60)}: {_values(column)}"
        return f"{line}; in {len(column):,} only" if len(column) < total else line

    lines = first_that_fit(starmap(describe, _main_fields(columns, total).items()), max_bytes - 25)
    return lines + gap_if_any(len(columns) - len(lines), "more field")


class RowGroup(NamedTuple):
    """Rows that stand out for one reason, the oddest first."""

    reason: str
    rows: list[int]


def _is_severe(value: Hashable) -> bool:
    text = value[:200] if isinstance(value, str) else ""
    return bool(_MAY_BE_SEVERE.search(text)) and severity_of(text) >= ERROR


def _rows_with(column: Column, values: set[Hashable]) -> list[int]:
    return [row for row, value in column.items() if value in values]


def _far_out(name: str, numbers: dict[int, int | Decimal]) -> Iterator[RowGroup]:
    """Yields the rows whose number is far below or far above the middle 90%, or is a rare negative."""
    ordered = sorted(numbers.values())
    low, high = ordered[len(ordered) // 20], ordered[-1 - len(ordered) // 20]
    margin = 3 * (high - low)
    above = [row for row, value in numbers.items() if value > high + margin]
    below = [row for row, value in numbers.items() if value < low - margin or value < 0 <= low]
    for rows, word, is_above in ((below, "low", False), (above, "high", True)):
        if rows and len(rows) <= max(1, _RARE_SHARE * len(ordered)):
            rows.sort(key=numbers.__getitem__, reverse=is_above)
            yield RowGroup(f"{name} is unusually {word}", rows)


def _odd_values(name: str, column: Column) -> Iterator[RowGroup]:
    """Yields the rows whose value in this column is rare, reports an error, or is far out of range."""
    max_count = max(1, int(_RARE_SHARE * len(column)))
    counts = Counter(column.values())
    numbers = _numbers_in(column)
    rare = {value for value, count in counts.items() if count <= max_count}
    severe = set(filter(_is_severe, counts))
    usual_rows = sum(count for _, count in counts.most_common(_FEW_VALUES) if count > max_count)
    if usual_rows >= len(column) - 2 * max_count and not (numbers and len(counts) > _FEW_VALUES):
        # However common a failure is, a reader wants to see one.
        odd = rare | severe if len(counts) > 1 else set()
    elif numbers:
        yield from _far_out(name, numbers)
        odd = rare - set(numbers.values())
    else:
        odd = rare & {None, ""}
        if 0 < sum(counts[value] for value in severe) <= max_count:
            yield RowGroup(f"{name} reports an error", _rows_with(column, severe))
    if len(odd) > _FEW_VALUES:
        rarest_first = sorted(_rows_with(column, odd), key=lambda row: counts[column[row]])
        yield RowGroup(f"{name} has a rare value", rarest_first)
    else:
        yield from (RowGroup(f"{name} is {_value_text(value)}", _rows_with(column, {value})) for value in odd)


def _groups_by(name: str, column: Column, total: int) -> Iterator[RowGroup]:
    """Yields the rows that stand out in one column: by having the field, by lacking it, or by its value."""
    max_count = max(1, _RARE_SHARE * total)
    if len(column) <= max_count:
        yield RowGroup(f"{name} is present", list(column))
    elif 0 < total - len(column) <= max_count:
        yield RowGroup(f"{name} is missing", [row for row in range(total) if row not in column])
    if len(column) >= _MIN_ROWS:
        yield from _odd_values(name, column)


def outliers(columns: Columns, total: int) -> list[RowGroup]:
    """Returns the rows that stand out, likeliest trouble first. Reasons that hold for the same rows are joined."""
    if total < _MIN_ROWS:
        return []
    by_rows: dict[frozenset[int], list[RowGroup]] = {}
    for name, column in _main_fields(columns, total).items():
        for group in _groups_by(shorten(name, 60), column, total):
            by_rows.setdefault(frozenset(group.rows), []).append(group)
    joined = []
    for same in by_rows.values():
        joined.append(RowGroup(shorten(", and ".join(group.reason for group in same), 200), same[-1].rows))
    return sorted(joined, key=lambda group: (not _MAY_BE_SEVERE.search(group.reason), len(group.rows), group.reason))


def render_groups(groups: list[RowGroup], show: Callable[[int], str], noun: str, max_bytes: int) -> list[str]:
    """Shows each group under its reason, with one row from each group in turn while they fit."""
    sections: dict[int, list[str]] = {}
    seen: set[int] = set()
    packer = Packer(max_bytes - 40)
    for turn in range(_MAX_ROWS_SHOWN):
        for index, group in enumerate(groups[:_MAX_GROUPS]):
            if turn == 0:
                new = [f"--- {counted(len(group.rows), noun)} where {group.reason}", show(group.rows[0])]
            elif index in sections and turn < len(group.rows) and group.rows[turn] not in seen:
                new = [show(group.rows[turn])]
            else:
                continue
            if packer.take_lines(*new):
                sections.setdefault(index, []).extend(new)
                seen.add(group.rows[turn])
    lines = [line for section in sections.values() for line in section]
    left_out = len(groups) - len(sections)
    return [*lines, f"--- {counted(left_out, 'more group')} of odd {noun}s"] if left_out else lines


def first_and_last(total: int, show: Callable[[int], str], noun: str, max_bytes: int) -> tuple[list[str], int]:
    """Returns the lines for the first rows that fit and the last, and the index of the first row left out."""
    last = first_that_fit([show(total - 1)], max_bytes // 2)
    first = first_that_fit(map(show, range(total - len(last))), max_bytes - size_of_lines(last) - 60)
    between = gap_if_any(total - len(first) - len(last), noun)
    return [f"--- the first and last {noun}s", *first, *between, *last], len(first)
