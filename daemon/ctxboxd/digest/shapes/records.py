"""JSON: each record's short fields or, of many records, each field's values and the records that stand out."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, Self

from ctxboxd.digest.excerpts import around_match
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.fields import Columns, profile
from ctxboxd.digest.shapes.json_values import (
    JsonPath,
    brief,
    brief_record,
    flattened,
    leaves,
    name_of,
    type_of,
)
from ctxboxd.digest.shapes.rows import first_and_last, outliers, render
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, printable, shorten, size_of

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=str)
_START = re.compile(r'\ufeff?(?=\{\s*(?:"|$)|\[\s*(?:["{\[]|$|-?\d[\d.]*\s*,|true|false|null))')
_MOST_BROKEN, _LEADING_LINES, _DEEPEST = 50, 20, 40
_NARROWEST_RECORD, _USUAL_RECORD, _MOST_LEAVES = 110, 420, 300_000


class _Collection(NamedTuple):
    """The records of a document, and what each is called: its path, or its line in a series of values."""

    path: JsonPath
    labels: list[str | int]
    records: list[Any]
    is_series: bool = False

    def show(self, row: int, size: int) -> str:
        key = self.labels[row]
        label = f"line {key}:" if self.is_series else f"{name_of((*self.path, key))} ="
        return f"{label} {brief_record(self.records[row], max(size - size_of(label) - 2, 30))}"


def _collections(value: Any, path: JsonPath = ()) -> Iterator[_Collection]:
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
    """Roughly how much text the value is."""
    return sum(
        1 + len(leaf) // 20 if isinstance(leaf, str) else 1 for _, leaf in islice(leaves(value, 8), 20_000)
    )


def _without(value: Any, path: JsonPath) -> Any:
    """A copy with an ellipsis in place of what is at `path`."""
    if not path:
        return ...
    copy = value.copy()
    copy[path[0]] = _without(value[path[0]], path[1:])
    return copy


class Records(Shape):
    """One JSON document, or a series of JSON values."""

    def __init__(self, values: dict[int, Any], strays: list[int]) -> None:
        """`values` has each top-level value by the number of its first line."""
        self.strays = strays
        self._root = next(iter(values.values())) if len(values) == 1 else list(values.values())
        self._collection: _Collection | None = _Collection((), list(values), self._root, is_series=True)
        if len(values) == 1:
            largest = max(_collections(self._root), key=lambda found: _weight(found.records), default=None)
            is_most = largest and _weight(largest.records) * 2 > _weight(self._root)
            self._collection = largest if is_most else None

    @classmethod
    def suits(cls, opening: list[str]) -> bool:
        return any(_START.match(line) for line in opening[:_LEADING_LINES])

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        text, values, strays = "\n".join(lines), {}, []
        at = offset = broken = 0
        while at < len(lines) and broken < _MOST_BROKEN:
            taken = 0
            if start := _START.match(lines[at]):
                try:
                    value, end = _DECODER.raw_decode(text, offset + start.end())
                    if not text[end : end + 200].partition("\n")[0].strip(" \t,"):
                        values[at + 1], taken = value, text.count("\n", offset, end) + 1
                except (ValueError, RecursionError, ArithmeticError):
                    broken += 1
            if not taken and lines[at].strip():
                strays.append(at)
            offset += sum(map(len, lines[at : at + (taken or 1)])) + (taken or 1)
            at += taken or 1
        is_mostly_json = sum(len(lines[at]) for at in strays) * 5 < len(text)
        return cls(values, strays) if values and is_mostly_json and at >= len(lines) else None

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        found = self._collection
        kind = f"JSON: {type_of([self._root])}"
        if found and found.is_series:
            kind = f"JSON: {len(found.records):,} values like {type_of(found.records)}"
        lines = [shorten(kind, max(room.most // 10, min(room.most, 80)))]
        if not found:
            asked = (
                f"{name_of(path)} = {_around_match(leaf, question)}"
                for path, leaf in _asked_parts(self._root, question)
            )
            lines += first_that_fit(asked, room.most // 2)
            lines.append(f"$ = {brief(self._root, room.most - size_of_lines(lines) - 5)}")
        else:
            if found.path and size_of(rest := brief(_without(self._root, found.path), room.most // 5)) > 40:
                lines.append(f"$ = {rest}")
            lines += _describe(found, question, room.less(size_of_lines(lines)))
        return Digest(first_that_fit(map(printable, lines), room.most))


def _columns(records: list[Any]) -> Columns:
    """The records by field. An array's fields are its positions, and a scalar has a single field."""
    columns: Columns = {}
    for row, record in enumerate(records):
        if isinstance(record, list):
            record = {f"[{at}]": item for at, item in enumerate(record[:20])}
        for name, value in flattened(record if isinstance(record, dict) else {"value": record}):
            columns.setdefault(name, {})[row] = value
    return columns


def _describe(found: _Collection, question: DigestRequest, room: ByteBudget) -> list[str]:
    total, size = len(found.records), min(_USUAL_RECORD, room.most // 3)
    asked = _asked_records(found, question, room.most // 2)
    room = room.less(size_of_lines(asked))
    if total * _NARROWEST_RECORD <= room.most:
        every = [found.show(row, (room.most - 20) // total) for row in range(total)]
        return [*asked, "--- every record", *every] if asked else every
    columns = _columns(found.records)
    lines = [f"--- the fields of {counted(total, 'record')}", *profile(columns, total, room.most // 3)]
    left = room.less(size_of_lines(lines))
    lines += render(outliers(columns, total), lambda row: found.show(row, size), "record", left.most * 3 // 4)
    # Of a few hundred records, a reader may want to see each. Of thousands, a sample is enough.
    left = room.less(size_of_lines(lines))
    is_few = total * _NARROWEST_RECORD < 4 * room.most
    width, share = (_NARROWEST_RECORD + 30, left.most) if is_few else (size, min(left.most, 3 * size))
    ends, _ = first_and_last(total, lambda row: found.show(row, width), "record", share)
    return [*asked, *lines, *ends]


def _asked_records(found: _Collection, question: DigestRequest, room: int) -> list[str]:
    """The records that answer the intent, each with the parts of it that match and were cut."""
    if not question.terms:
        return []
    named = zip(found.labels, found.records, strict=True)
    texts = [f"{label} {record}" if isinstance(label, str) else str(record) for label, record in named]
    rows = most_relevant(texts, question.wanted)
    briefs = {row: found.show(row, _USUAL_RECORD) for row in rows[:200]}
    # A record that is named after the term comes before one that mentions it somewhere.
    order = [*(rows[at] for at in most_relevant(list(briefs.values()), question.wanted)), *briefs]
    lines = [f"--- {counted(len(rows), 'record')} for the intent"] if rows else []
    for row in list(dict.fromkeys(order))[:30]:
        lines.append(briefs[row])
        for path, leaf in _asked_parts(found.records[row], question)[:2]:
            if brief(leaf, 4000) not in briefs[row]:
                lines.append(f"  {name_of(path)[1:]} = {_around_match(leaf, question)}")
    return first_that_fit(lines, room)


def _asked_parts(value: Any, question: DigestRequest) -> list[tuple[JsonPath, Any]]:
    parts = list(islice(leaves(value, _DEEPEST), _MOST_LEAVES)) if question.terms else []
    asked = most_relevant([f"{' '.join(map(str, path))} {leaf}" for path, leaf in parts], question.wanted)
    return [parts[at] for at in asked[:40]]


def _around_match(leaf: Any, question: DigestRequest) -> str:
    return brief(around_match(leaf, question.wanted, 240) if isinstance(leaf, str) else leaf, 1000)
