"""What many rows have in each field. Tables and JSON records share this."""

import re
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal

from ctxboxd.digest.quoting import first_that_fit, gap_if_any, listed
from ctxboxd.support.text import shorten

# A field's value in each row that has it, by the row's index.
Column = dict[int, Hashable]
Columns = dict[str, Column]

FEW_VALUES = 12
_MOST_FIELDS, _FEW_SPARSE_FIELDS, _SPARSE_SHARE = 80, 8, 0.1
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def numbers_in(column: Column) -> dict[int, int | Decimal]:
    """The column's numbers by row, or none unless nearly all of its values are numbers."""
    numbers = {
        row: value for row, value in column.items() if type(value) is int or isinstance(value, Decimal)
    }
    return numbers if len(numbers) >= 0.9 * sum(value not in (None, "") for value in column.values()) else {}


def shown(value: Hashable) -> str:
    return "null" if value is None else shorten(" ".join(str(value).split()), 70) or '""'


def main_fields(columns: Columns, total: int) -> Columns:
    """Leaves out rare fields if there are many, since their names are then data, as in a map of versions."""
    dense = [name for name, column in columns.items() if len(column) >= _SPARSE_SHARE * total]
    names = list(columns) if len(columns) - len(dense) <= _FEW_SPARSE_FIELDS else dense
    return {name: columns[name] for name in names[:_MOST_FIELDS]}


def _values(column: Column) -> str:
    counts = Counter(column.values())
    common = [f"{shown(value)} ×{count:,}" for value, count in counts.most_common(FEW_VALUES)]
    has_repeats = len(counts) * 2 <= len(column)
    if len(counts) == 1:
        return f"always {shown(next(iter(counts)))}"
    if len(counts) <= FEW_VALUES and has_repeats:
        return listed(common, 300)
    if by_row := numbers_in(column):
        numbers = sorted(by_row.values())
        others = Counter(column[row] for row in column.keys() - by_row.keys())
        span = f"{shown(numbers[0])} to {shown(numbers[-1])}, median {shown(numbers[len(numbers) // 2])}"
        return ", ".join([span, *(f"{shown(value)} ×{count:,}" for value, count in others.most_common(3))])
    if all(isinstance(value, str) and _DATE.match(value) for value in counts):
        return f"{shown(min(map(str, counts)))} to {shown(max(map(str, counts)))}"
    if has_repeats:
        return f"{len(counts):,} values, most often {', '.join(common[:4])}"
    return f"{len(counts):,} values, such as {shown(next(iter(counts)))}"


def profile(columns: Columns, total: int, room: int) -> list[str]:
    """A line for each field, with its range or its common values."""
    described = (
        f"  {shorten(name, 60)}: {_values(column)}" + f"; in {len(column):,} only" * (len(column) < total)
        for name, column in main_fields(columns, total).items()
    )
    lines = first_that_fit(described, room - 25)
    return lines + gap_if_any(len(columns) - len(lines), "more field")
