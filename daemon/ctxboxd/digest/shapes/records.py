"""Digests JSON: each record's short fields or, of many records, their values and those that stand out."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, first_that_fit, size_of_lines
from ctxboxd.digest.quoting import around_match
from ctxboxd.digest.request import Digest, DigestRequest
from ctxboxd.digest.shapes.json_values import JsonPath, brief, brief_record, flattened, leaves, path_text, type_of
from ctxboxd.digest.shapes.rows import Columns, describe_columns, first_and_last, outliers, render_groups
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, printable, shorten, size_of

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=str)
_START = re.compile(r'\ufeff?(?=\{\s*(?:"|$)|\[\s*(?:["{\[]|$|-?\d[\d.]*\s*,|true|false|null))')
_MAX_PARSE_ERRORS = 50
# JSON must begin within this many lines of the start.
_LEADING_LINES = 20
# The search for the intent's terms goes this deep, and through this many values.
_MAX_DEPTH = 40
_MAX_LEAVES = 300_000
_MIN_RECORD_BYTES = 110
_RECORD_BYTES = 420


class _Collection(NamedTuple):
    """The records of a document, and what each is called: its path, or its line in a series of values."""

    path: JsonPath
    labels: list[str | int]
    records: list[Any]
    is_series: bool = False

    def show(self, row: int, size: int) -> str:
        """Returns one record, after its label, in about `size` bytes."""
        key = self.labels[row]
        label = f"line {key}:" if self.is_series else f"{path_text((*self.path, key))} ="
        return f"{label} {brief_record(self.records[row], max(size - size_of(label) - 2, 30))}"


def _collections(value: Any, path: JsonPath = ()) -> Iterator[_Collection]:
    """Yields each array or map of records in the value."""
    if isinstance(value, list) and len(value) > 1:
        yield _Collection(path, list(range(len(value))), value)
    elif isinstance(value, dict) and _is_keyed_records(list(value.values())):
        yield _Collection(path, list(value), list(value.values()))
    elif isinstance(value, dict | list) and len(path) < 5:
        for key, item in islice(value.items() if isinstance(value, dict) else enumerate(value), 200):
            yield from _collections(item, (*path, key))


def _is_keyed_records(values: list[Any]) -> bool:
    """Whether an object is a map of like things, whose keys are data and not the names of fields."""
    if len(values) < 8 or not all(isinstance(value, dict) for value in values):
        return len(values) > 200
    return sum(not values[1].keys().isdisjoint(value) for value in values) * 2 > len(values)


def _weight(value: Any) -> int:
    """Estimates how much text the value is."""
    return sum(1 + len(leaf) // 20 if isinstance(leaf, str) else 1 for _, leaf in islice(leaves(value, 8), 20_000))


def _without(value: Any, path: JsonPath) -> Any:
    """Returns a copy with an Ellipsis in place of what is at `path`."""
    if not path:
        return ...
    copy = value.copy()
    copy[path[0]] = _without(value[path[0]], path[1:])
    return copy


class Records(Shape):
    """One JSON document, or a series of JSON values."""

    def __init__(self, values: dict[int, Any], other_lines: list[int]) -> None:
        """`values` has each top-level value by the number of its first line."""
        self.other_lines = other_lines
        self._root = next(iter(values.values())) if len(values) == 1 else list(values.values())
        self._collection: _Collection | None = _Collection((), list(values), self._root, is_series=True)
        if len(values) == 1:
            largest = max(_collections(self._root), key=lambda found: _weight(found.records), default=None)
            is_main = largest and _weight(largest.records) * 2 > _weight(self._root)
            self._collection = largest if is_main else None

    @classmethod
    def may_match(cls, opening: list[str]) -> bool:
        return any(_START.match(line) for line in opening[:_LEADING_LINES])

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        text = "\n".join(lines)
        values = {}
        other_lines = []
        i = offset = broken = 0
        while i < len(lines) and broken < _MAX_PARSE_ERRORS:
            taken = 0
            if start := _START.match(lines[i]):
                try:
                    value, end = _DECODER.raw_decode(text, offset + start.end())
                    if not text[end : end + 200].partition("\n")[0].strip(" \t,"):
                        values[i + 1] = value
                        taken = text.count("\n", offset, end) + 1
                except (ValueError, RecursionError, ArithmeticError):
                    broken += 1
            if not taken and lines[i].strip():
                other_lines.append(i)
            offset += sum(map(len, lines[i : i + (taken or 1)])) + (taken or 1)
            i += taken or 1
        is_mostly_json = sum(len(lines[i]) for i in other_lines) * 5 < len(text)
        return cls(values, other_lines) if values and is_mostly_json and i >= len(lines) else None

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        found = self._collection
        kind = f"JSON: {type_of([self._root])}"
        if found and found.is_series:
            kind = f"JSON: {len(found.records):,} values like {type_of(found.records)}"
        lines = [shorten(kind, max(budget.hard // 10, min(budget.hard, 80)))]
        if not found:
            relevant = (
                f"{path_text(path)} = {_around_match(leaf, request)}"
                for path, leaf in _matching_leaves(self._root, request)
            )
            lines += first_that_fit(relevant, budget.hard // 2)
            lines.append(f"$ = {brief(self._root, budget.hard - size_of_lines(lines) - 5)}")
        else:
            if found.path and size_of(rest := brief(_without(self._root, found.path), budget.hard // 5)) > 40:
                lines.append(f"$ = {rest}")
            lines += _describe(found, request, budget.minus(size_of_lines(lines)))
        return Digest(first_that_fit(map(printable, lines), budget.hard))


def _columns(records: list[Any]) -> Columns:
    """Returns the records by field. An array's fields are its positions, and a scalar has a single field."""
    columns: Columns = {}
    for row, record in enumerate(records):
        if isinstance(record, list):
            record = {f"[{i}]": item for i, item in enumerate(record[:20])}
        for name, value in flattened(record if isinstance(record, dict) else {"value": record}):
            columns.setdefault(name, {})[row] = value
    return columns


def _describe(found: _Collection, request: DigestRequest, budget: ByteBudget) -> list[str]:
    """Shows every record if they fit, and otherwise their fields, the outliers, and the first and last."""
    total = len(found.records)
    size = min(_RECORD_BYTES, budget.hard // 3)
    relevant = _matching_records(found, request, budget.hard // 2)
    budget = budget.minus(size_of_lines(relevant))
    if total * _MIN_RECORD_BYTES <= budget.hard:
        every = [found.show(row, (budget.hard - 20) // total) for row in range(total)]
        return [*relevant, "--- every record", *every] if relevant else every
    columns = _columns(found.records)
    lines = [f"--- the fields of {counted(total, 'record')}", *describe_columns(columns, total, budget.hard // 3)]
    left = budget.minus(size_of_lines(lines))
    lines += render_groups(outliers(columns, total), lambda row: found.show(row, size), "record", left.hard * 3 // 4)
    # Of a few hundred records, a reader may want to see each. Of thousands, a sample is enough.
    left = budget.minus(size_of_lines(lines))
    is_few = total * _MIN_RECORD_BYTES < 4 * budget.hard
    width = _MIN_RECORD_BYTES + 30 if is_few else size
    share = left.hard if is_few else min(left.hard, 3 * size)
    ends, _ = first_and_last(total, lambda row: found.show(row, width), "record", share)
    return [*relevant, *lines, *ends]


def _matching_records(found: _Collection, request: DigestRequest, max_bytes: int) -> list[str]:
    """Shows the records that match the intent, each with any matching parts that its own line leaves out."""
    if not request.terms:
        return []
    named = zip(found.labels, found.records, strict=True)
    texts = [f"{label} {record}" if isinstance(label, str) else str(record) for label, record in named]
    rows = most_relevant(texts, request.intent)
    briefs = {row: found.show(row, _RECORD_BYTES) for row in rows[:200]}
    # A record that is named after the term comes before one that mentions it somewhere.
    order = [*(rows[i] for i in most_relevant(list(briefs.values()), request.intent)), *briefs]
    lines = [f"--- {counted(len(rows), 'record')} for the intent"] if rows else []
    for row in list(dict.fromkeys(order))[:30]:
        lines.append(briefs[row])
        for path, leaf in _matching_leaves(found.records[row], request)[:2]:
            if brief(leaf, 4000) not in briefs[row]:
                lines.append(f"  {path_text(path)[1:]} = {_around_match(leaf, request)}")
    return first_that_fit(lines, max_bytes)


def _matching_leaves(value: Any, request: DigestRequest) -> list[tuple[JsonPath, Any]]:
    """Returns the scalars whose path or value matches the intent, best first."""
    parts = list(islice(leaves(value, _MAX_DEPTH), _MAX_LEAVES)) if request.terms else []
    relevant = most_relevant([f"{' '.join(map(str, path))} {leaf}" for path, leaf in parts], request.intent)
    return [parts[i] for i in relevant[:40]]


def _around_match(leaf: Any, request: DigestRequest) -> str:
    return brief(around_match(leaf, request.intent, 240) if isinstance(leaf, str) else leaf, 1000)
