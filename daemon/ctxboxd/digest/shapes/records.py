"""JSON: each record's short fields or, of many records, each field's values and the records that stand out."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, Self

from ctxboxd.digest.excerpts import around_match
from ctxboxd.digest.question import Digest, Question, Room
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.shapes import fields
from ctxboxd.digest.shapes.json_values import Path, brief, flattened, leaves, name_of, type_of
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.digest.text import counted, printable, shorten, size_of

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=str)
_START = re.compile(r'\ufeff?(?=\{\s*(?:"|$)|\[\s*(?:["{\[]|$|-?\d[\d.]*\s*,|true|false|null))')
_MOST_BROKEN, _LEADING_LINES, _DEEPEST = 50, 20, 40
_NARROWEST_RECORD, _USUAL_RECORD, _MOST_LEAVES = 110, 420, 300_000


class _Collection(NamedTuple):
    """The records of a document, and what each is called: its path, or its line in a series of values."""

    path: Path
    labels: list[str | int]
    records: list[Any]
    is_series: bool = False

    def label(self, row: int) -> str:
        return (
            f"line {self.labels[row]}:" if self.is_series else f"{name_of((*self.path, self.labels[row]))} ="
        )


def _collections(value: Any, path: Path = ()) -> Iterator[_Collection]:
    if isinstance(value, list) and len(value) > 1:
        yield _Collection(path, list(range(len(value))), value)
    elif isinstance(value, dict) and _is_keyed_records(list(value.values())):
        yield _Collection(path, list(value), list(value.values()))
    elif isinstance(value, dict | list) and len(path) < 5:
        for key, item in islice(value.items() if isinstance(value, dict) else enumerate(value), 200):
            yield from _collections(item, (*path, key))


def _is_keyed_records(values: list[Any]) -> bool:
    if len(values) < 8 or not all(isinstance(value, dict) for value in values):
        return len(values) > 200
    return sum(not values[1].keys().isdisjoint(value) for value in values) * 2 > len(values)


def _weight(value: Any) -> int:
    return sum(
        1 + len(leaf) // 20 if isinstance(leaf, str) else 1 for _, leaf in islice(leaves(value, 8), 20_000)
    )


def _without(value: Any, path: Path) -> Any:
    if not path:
        return ...
    copy = value.copy()
    copy[path[0]] = _without(value[path[0]], path[1:])
    return copy


class Records(Shape):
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

    def digest(self, question: Question, room: Room) -> Digest:
        found = self._collection
        kind = f"JSON: {type_of([self._root])}"
        if found and found.is_series:
            kind = f"JSON: {len(found.records):,} values like {type_of(found.records)}"
        lines = [shorten(kind, max(room.most // 10, min(room.most, 80)))]
        if not found:
            lines += self._asked_parts(question, room.most // 2)
            lines.append(f"$ = {brief(self._root, room.most - size_of_lines(lines) - 5)}")
        else:
            if found.path and size_of(rest := brief(_without(self._root, found.path), room.most // 5)) > 40:
                lines.append(f"$ = {rest}")
            lines += _describe(found, question, room.less(size_of_lines(lines)))
        return Digest(first_that_fit(map(printable, lines), room.most))

    def _asked_parts(self, question: Question, room: int) -> list[str]:
        parts = list(islice(leaves(self._root, _DEEPEST), _MOST_LEAVES)) if question.terms else []
        asked = most_relevant([f"{' '.join(map(str, path))} {leaf}" for path, leaf in parts], question.wanted)
        texts = (
            f"{name_of(path)} = {around_match(brief(leaf, 4000), question.wanted, 300)}"
            for path, leaf in (parts[at] for at in asked[:40])
        )
        return first_that_fit(texts, room)


def _describe(found: _Collection, question: Question, room: Room) -> list[str]:
    total = len(found.records)

    def show(row: int, size: int = min(_USUAL_RECORD, room.most // 3)) -> str:
        return (
            f"{found.label(row)} {brief(found.records[row], max(size - size_of(found.label(row)) - 2, 30))}"
        )

    asked = _asked_records(found, question, room.most // 2)
    room = room.less(size_of_lines(asked))
    if total * _NARROWEST_RECORD <= room.most:
        return [
            *asked,
            *["--- every record"] * bool(asked),
            *(show(row, (room.most - 20) // total) for row in range(total)),
        ]

    columns: fields.Columns = {}
    for row, record in enumerate(found.records):
        named = dict(enumerate(record[:20])) if isinstance(record, list) else record
        named = {str(key): item for key, item in named.items()} if isinstance(record, list) else named
        for name, value in flattened(named) if isinstance(named, dict) else [("value", record)]:
            columns.setdefault(name, {})[row] = value
    lines = [f"--- the fields of {counted(total, 'record')}", *fields.profile(columns, total, room.most // 3)]
    lines += fields.groups_of_rows(
        fields.oddities(columns, total), show, "record", (room.most - size_of_lines(lines)) * 3 // 4
    )
    # Of a few hundred records, a reader may want to see each. Of thousands, a sample is enough.
    is_modest = total * _NARROWEST_RECORD < 4 * room.most
    left = (
        (room.most if is_modest else max(room.usual // 2, min(room.most, size_of_lines(lines) + 1100)))
        - size_of_lines(lines)
        - 60
    )
    last = first_that_fit([show(total - 1)], left // 2)
    size = _NARROWEST_RECORD + 30 if is_modest else _USUAL_RECORD
    first = first_that_fit((show(row, size) for row in range(total - len(last))), left - size_of_lines(last))
    between = [f"  … {counted(count, 'record')}"] if (count := total - len(first) - len(last)) else []
    return [*asked, *lines, "--- the first and last records", *first, *between, *last]


def _asked_records(found: _Collection, question: Question, room: int) -> list[str]:
    """The records that answer the intent, each with the parts of it that match and were cut."""
    if not question.terms:
        return []
    texts = [
        f"{label} {record}" if isinstance(label, str) else str(record)
        for label, record in zip(found.labels, found.records, strict=True)
    ]
    rows, lines = most_relevant(texts, question.wanted), []
    # A record that is named after the term comes before one that mentions it somewhere.
    briefs = {row: f"{found.label(row)} {brief(found.records[row], _USUAL_RECORD)}" for row in rows[:200]}
    order = [*(rows[at] for at in most_relevant(list(briefs.values()), question.wanted)), *briefs]
    for row in list(dict.fromkeys(order))[:30]:
        parts = list(islice(leaves(found.records[row], _DEEPEST), 5000))
        asked = (
            parts[at]
            for at in most_relevant([f"{path[-1:]} {leaf}" for path, leaf in parts], question.wanted)[:3]
        )
        cut = [(path, leaf) for path, leaf in asked if brief(leaf, 4000) not in briefs[row]]
        lines += [
            briefs[row],
            *(
                f"  {name_of(path)[1:]} = {around_match(str(leaf), question.wanted, 200)!r}"
                for path, leaf in cut
            ),
        ]
    return (
        first_that_fit([f"--- {counted(len(rows), 'record')} for the intent", *lines], room) if rows else []
    )
