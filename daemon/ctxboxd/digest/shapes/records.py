"""Digests JSON: each record's main fields and its text or, of many records, their values and those that stand out."""

import json
import re
from collections.abc import Hashable, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, Packer, first_that_fit, size_of_lines
from ctxboxd.digest.quoting import around_match, without_opaque
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.shapes.rows import Columns, describe_columns, first_and_last, outliers, render_groups
from ctxboxd.digest.shapes.text_kind import is_sentence
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, printable, shorten, size_of

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=str)
_START = re.compile(r'\ufeff?(?=\{\s*(?:"|$)|\[\s*(?:["{\[]|$|-?\d[\d.]*\s*,|true|false|null))')
_MAX_PARSE_ERRORS = 50
# JSON must begin within this many lines of the start.
_LEADING_LINES = 20
# The search for the intent's terms goes this deep, and through this many values.
_MAX_DEPTH, _MAX_LEAVES = 40, 300_000
_MIN_RECORD_BYTES, _RECORD_BYTES = 110, 420

_JsonPath = tuple[str | int, ...]
_MAX_NESTED_KEYS = 48
# How many characters of each string are kept, from generous to tight. Items and depth are cut in proportion.
_WIDTHS = [int(8000 * 0.7**step) for step in range(16)]
_IDENTIFYING_KEY = re.compile(
    r"(?i)id|(?:full_?|file_?|user_?)?name|login|author|title|key|number|path|line|version|stat(?:e|us)|message"
)


def _scalar(value: Any, characters: int) -> str:
    """Returns a scalar as JSON, with a string cut to `characters`. An Ellipsis marks a part shown elsewhere."""
    if value is ...:
        return "…"
    if isinstance(value, str) and len(value) > characters:
        value = f"{value[:characters]}…"
    return printable(str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False))


def _pieces(value: Any, width: int, depth: int = 0) -> Iterator[str]:
    """Yields the value's JSON text lazily, so that a caller can stop once it is too long."""
    if not isinstance(value, dict | list) or not value:
        yield _scalar(value, width)
    elif depth >= min(width // 25, 12):
        yield "{…}" if isinstance(value, dict) else f"[…{len(value):,}]"
    else:
        is_object = isinstance(value, dict)
        opening, closing = ("{", "}") if is_object else ("[", "]")
        max_items = width if is_object else width // 13
        for index, item in enumerate(islice(value, max_items)):
            yield "," if index else opening
            if is_object:
                yield f"{_scalar(item, 100)}:"
            yield from _pieces(value[item] if is_object else item, width, depth + 1)
        if len(value) > max_items:
            yield f",…{len(value) - max_items:,} more"
        yield closing


def _within(value: Any, width: int, size: int) -> str:
    """Returns the value with its strings cut to `width`, or "" as soon as that passes `size` bytes."""
    # The empty piece at the end is taken only if all the others fit.
    taken = first_that_fit(chain(_pieces(value, width), [""]), size, separator="")
    return "".join(taken) if taken[-1:] == [""] else ""


def _brief(value: Any, size: int) -> str:
    """Returns the value in at most `size` bytes. Long strings and deep parts are cut first, with … for each cut."""
    text = next(filter(None, (_within(value, width, size) for width in _WIDTHS)), "")
    return text or (_fields(value, size) if isinstance(value, dict) else shorten("".join(_pieces(value, 40)), size))


def _fields(record: dict[str, Any], size: int) -> str:
    """Returns as many of a record's scalars as fit, by dotted names: those that say which one it is, and its text."""
    found = [(path, leaf) for path, leaf in islice(_leaves(record, 6), 300) if not isinstance(leaf, dict | list)]
    names = [_scalar(".".join(map(str, path)), 50) for path, _ in found]

    def rank(i: int) -> tuple[bool, ...]:
        path, leaf = found[i]
        is_in_array = any(isinstance(step, int) for step in path)
        is_identifying = _IDENTIFYING_KEY.fullmatch(str(path[-1]))
        return is_in_array, not is_identifying, leaf in (None, "") or "://" in str(leaf), len(path) > 1

    kept: dict[int, str] = {}
    packer = Packer(0)

    def add_short_fields(limit: int) -> None:
        packer.limit = limit
        for i in sorted(set(range(len(found))) - {*kept, *texts}, key=lambda i: (rank(i), i)):
            if packer.take_lines(field := f"{names[i]}:{_scalar(found[i][1], 70)}"):
                kept[i] = field

    # What a person wrote is what the record is read for. Sentences get more room than code does.
    texts = {i: leaf for i, (_, leaf) in enumerate(found) if isinstance(leaf, str) and _is_written(leaf)}
    texts = dict(sorted(texts.items(), key=lambda item: not is_sentence(item[1]))[: size // 200 + 1])
    add_short_fields(min(max(size // 4, 60), 200))
    packer.limit = size - 5
    for i, share in packer.shares(sorted(texts, key=lambda i: len(texts[i])), lambda i: 1 + 4 * is_sentence(texts[i])):
        text = _scalar(without_opaque(texts[i][: 20 * size]), size)
        kept[i] = f'{names[i]}:{shorten(text[:-1], max(share - size_of(names[i]) - 3, 20))}"'
        packer.charge(size_of_lines([kept[i]]))
    add_short_fields(size - 5)
    return shorten("{" + ",".join([*(kept[i] for i in sorted(kept)), "…"]) + "}", size)


def _is_written(text: str) -> bool:
    return text.count(" ") > 2 or is_sentence(text)


def _leaves(value: Any, depth: int, path: _JsonPath = ()) -> Iterator[tuple[_JsonPath, Any]]:
    """Yields each scalar with its path, and each container that is empty or deeper than `depth`."""
    if isinstance(value, dict | list) and value and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, depth - 1, (*path, key))
    else:
        yield path, value


def _flattened(record: dict[str, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Hashable]]:
    """Yields a record's fields by dotted names. An array is represented by its length."""
    for key, value in record.items():
        if isinstance(value, list):
            yield f"{prefix}{key}.length", len(value)
        elif isinstance(value, bool):
            # Python would count true together with 1.
            yield prefix + key, json.dumps(value)
        elif not isinstance(value, dict):
            yield prefix + key, value
        elif depth > 1 and len(value) <= _MAX_NESTED_KEYS:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)


def _path_text(path: _JsonPath) -> str:
    """Returns a path in JSONPath notation, such as $.rows[3]."""
    steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{_scalar(key, 120)}]" for key in path)
    return shorten("$" + "".join(steps), 160)


class _Collection(NamedTuple):
    """The records of a document, and what each is called: its path, or its line in a series of values."""

    path: _JsonPath
    labels: list[str | int]
    records: list[Any]
    is_series: bool = False

    def show(self, row: int, size: int) -> str:
        """Returns one record, after its label, in about `size` bytes."""
        key = self.labels[row]
        label = f"line {key}:" if self.is_series else f"{_path_text((*self.path, key))} ="
        record, size = self.records[row], max(size - size_of(label) - 2, 30)
        if isinstance(record, dict):
            return f"{label} {_within(record, _WIDTHS[0], size) or _fields(record, size)}"
        return f"{label} {_brief(record, size)}"


def _collections(value: Any, path: _JsonPath = ()) -> Iterator[_Collection]:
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
    return sum(1 + len(leaf) // 20 if isinstance(leaf, str) else 1 for _, leaf in islice(_leaves(value, 8), 20_000))


def _without(value: Any, path: _JsonPath) -> Any:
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
        lines = [f"JSON: {counted(len(found.records), 'record') if found else 'one value'}"]
        if not found:
            lines += first_that_fit(_matching_leaves(self._root, request), budget.hard // 2)
            lines.append(f"$ = {_brief(self._root, budget.hard - size_of_lines(lines) - 5)}")
        else:
            if found.path and size_of(rest := _brief(_without(self._root, found.path), budget.hard // 5)) > 40:
                lines.append(f"$ = {rest}")
            lines += _describe(found, request, budget.minus(size_of_lines(lines)))
        return Digest(first_that_fit(map(printable, lines), budget.hard))


def _columns(records: list[Any]) -> Columns:
    """Returns the records by field. An array's fields are its positions, and a scalar has a single field."""
    columns: Columns = {}
    for row, record in enumerate(records):
        if isinstance(record, list):
            record = {f"[{i}]": item for i, item in enumerate(record[:20])}
        for name, value in _flattened(record if isinstance(record, dict) else {"value": record}):
            columns.setdefault(name, {})[row] = value
    return columns


def _describe(found: _Collection, request: DigestRequest, budget: ByteBudget) -> list[str]:
    """Shows every record if they fit, and otherwise their fields, the outliers, and the first and last."""
    total = len(found.records)
    size = min(_RECORD_BYTES, budget.hard // 3)
    relevant = _matching_records(found, request, budget.hard // 2)
    budget = budget.minus(size_of_lines(relevant))
    if total * _MIN_RECORD_BYTES <= budget.hard:
        every = [""] * total
        packer = Packer(budget.hard - 20)
        for row, share in packer.shares(sorted(range(total), key=lambda row: _weight(found.records[row]))):
            every[row] = found.show(row, share)
            packer.charge(size_of_lines([every[row]]))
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
    lines = [f"--- {counted(len(rows), 'record')} for the intent"] if rows else []
    briefs = {row: found.show(row, _RECORD_BYTES) for row in rows[:200]}
    # A record that is named after the term comes before one that mentions it somewhere.
    for row in sorted(briefs, key=lambda row: not request.intent.search(briefs[row]))[:30]:
        leaves = _matching_leaves(found.records[row], request)
        lines += [briefs[row], *(f"  {line[1:]}" for line in leaves[:2] if line.partition(" = ")[2] not in briefs[row])]
    return first_that_fit(lines, max_bytes)


def _matching_leaves(value: Any, request: DigestRequest) -> list[str]:
    """Returns a line for each scalar whose path or value matches the intent, best first."""
    parts = list(islice(_leaves(value, _MAX_DEPTH), _MAX_LEAVES)) if request.terms else []
    relevant = most_relevant([f"{' '.join(map(str, path))} {leaf}" for path, leaf in parts], request.intent)
    best = (parts[i] for i in relevant[:40])
    cut = ((path, around_match(leaf, request.intent, 240) if isinstance(leaf, str) else leaf) for path, leaf in best)
    return [f"{_path_text(path)} = {_brief(leaf, 1000)}" for path, leaf in cut]
