"""JSON values in few bytes: their type, their short fields, and their parts by path."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from ctxboxd.digest.budget import Packer
from ctxboxd.support.text import printable, shorten, size_of

JsonPath = tuple[str | int, ...]
_SAMPLE_ITEMS = 2000
_MAX_KEYS = 24
_MAX_TYPE_DEPTH = 6


class _Truncation(NamedTuple):
    """How much of a value is kept: characters of a string, items of an array, and levels of nesting."""

    characters: int
    items: int
    depth: int


# These go from generous to tight. An object keeps more of its keys than an array keeps items.
_TRUNCATIONS = (
    _Truncation(2000, 100, 12),
    _Truncation(400, 30, 6),
    _Truncation(160, 12, 4),
    _Truncation(80, 6, 3),
    _Truncation(50, 3, 2),
    _Truncation(40, 2, 1),
)
_KEYS_PER_ITEM = 20
_IDENTIFYING_KEY = re.compile(r"(?i)id|(?:full_?|file_?)?name|title|key|number|path|version|stat(?:e|us)|message")


def _scalar(value: Any, characters: int) -> str:
    """Returns a scalar as JSON, with a string cut to `characters`. An Ellipsis marks a part shown elsewhere."""
    if value is ...:
        return "…"
    if isinstance(value, str) and len(value) > characters:
        value = f"{value[:characters]}…"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return printable(text)


def _pieces(value: Any, cut: _Truncation, depth: int = 0) -> Iterator[str]:
    """Yields the value's JSON text lazily, so that a caller can stop once it is too long."""
    if not isinstance(value, dict | list) or not value:
        yield _scalar(value, cut.characters)
    elif depth >= cut.depth:
        yield "{…}" if isinstance(value, dict) else f"[…{len(value):,}]"
    else:
        is_object = isinstance(value, dict)
        opening, closing = ("{", "}") if is_object else ("[", "]")
        max_items = cut.items * _KEYS_PER_ITEM if is_object else cut.items
        for index, item in enumerate(islice(value, max_items)):
            yield "," if index else opening
            if is_object:
                yield f"{_scalar(item, 100)}:"
            yield from _pieces(value[item] if is_object else item, cut, depth + 1)
        if len(value) > max_items:
            yield f",…{len(value) - max_items:,} more"
        yield closing


def _within(pieces: Iterator[str], size: int) -> str | None:
    """Joins the pieces, or returns None as soon as they pass `size` bytes."""
    packer = Packer(size)
    taken = []
    for piece in pieces:
        if not packer.take(size_of(piece)):
            return None
        taken.append(piece)
    return "".join(taken)


def brief(value: Any, size: int) -> str:
    """Returns the value in at most `size` bytes. Long strings and deep parts are cut first, with … for each cut."""
    for cut in _TRUNCATIONS:
        if (text := _within(_pieces(value, cut), size)) is not None:
            return text
    if isinstance(value, dict):
        return _short_fields(value, size)
    return shorten("".join(_pieces(value, cut)), size)


def brief_record(record: Any, size: int) -> str:
    """Does as `brief`, but a record keeps its short fields at any depth, since they say which one it is."""
    if not isinstance(record, dict):
        return brief(record, size)
    nested = (_within(_pieces(record, cut), size) for cut in _TRUNCATIONS if cut.depth > 2)
    return next(filter(None, nested), None) or _short_fields(record, size)


def _short_fields(record: dict[str, Any], size: int) -> str:
    """Returns as many of a record's scalars as fit, by dotted names. Ids, names and states come first."""
    found = [(path, leaf) for path, leaf in islice(leaves(record, 3), 300) if not isinstance(leaf, dict | list)]
    texts = [f"{_scalar('.'.join(map(str, path)), 50)}:{_scalar(leaf, 70)}" for path, leaf in found]

    def rank(i: int) -> tuple[bool, ...]:
        path, leaf = found[i]
        is_in_array = any(isinstance(step, int) for step in path)
        is_identifying = _IDENTIFYING_KEY.fullmatch(str(path[-1]))
        return is_in_array, not is_identifying, leaf in (None, ""), len(texts[i]) > 50, len(path) > 1

    packer = Packer(size - 5)
    kept = [i for i in sorted(range(len(texts)), key=rank) if packer.take_lines(texts[i])]
    fields = ",".join([*(texts[i] for i in sorted(kept)), "…"])
    return shorten("{" + fields + "}", size)


def leaves(value: Any, depth: int, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Yields each scalar with its path, and each container that is empty or deeper than `depth`."""
    if isinstance(value, dict | list) and value and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, depth - 1, (*path, key))
    else:
        yield path, value


def flattened(record: dict[str, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Hashable]]:
    """Yields a record's fields by dotted names. An array is represented by its length."""
    for key, value in record.items():
        if isinstance(value, list):
            yield f"{prefix}{key}.length", len(value)
        elif isinstance(value, bool):
            # Python would count true together with 1.
            yield prefix + key, json.dumps(value)
        elif not isinstance(value, dict):
            yield prefix + key, value
        elif depth > 1 and len(value) <= 2 * _MAX_KEYS:
            yield from flattened(value, f"{prefix}{key}.", depth - 1)


def path_text(path: JsonPath) -> str:
    """Returns a path in JSONPath notation, such as $.rows[3]."""
    steps = (
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{_scalar(step, 120)}]" for step in path
    )
    return shorten("$" + "".join(steps), 160)


def type_of(values: list[Any], depth: int = 0) -> str:
    """Describes the type that the values at one path share, such as [40 × {id: number}]."""
    values = values[:_SAMPLE_ITEMS]
    objects = [value for value in values if isinstance(value, dict)]
    arrays = [value for value in values if isinstance(value, list)]
    scalars = [value for value in values if not isinstance(value, dict | list)]
    if depth >= _MAX_TYPE_DEPTH and (objects or arrays):
        return "…"
    parts = []
    if objects:
        parts.append("{" + _fields_type(objects, depth) + "}")
    if arrays:
        items = [item for array in arrays for item in array[:_SAMPLE_ITEMS]]
        length = f"{len(arrays[0]):,} × " if len({len(array) for array in arrays}) == 1 else ""
        parts.append(f"[{length}{type_of(items, depth + 1)}]" if items else "[]")
    if len(distinct := dict.fromkeys(shorten(_scalar(value, 60), 60) for value in scalars)) <= 3:
        return " | ".join([*parts, *distinct])
    names = {str: "string", bool: "boolean", type(None): "null"}
    return " | ".join([*parts, *dict.fromkeys(names.get(type(value), "number") for value in scalars)])


def _fields_type(objects: list[dict[str, Any]], depth: int) -> str:
    """Describes the objects' fields. A question mark follows the name of one that some objects lack."""
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    for value in objects:
        for key, item in value.items():
            fields[key].append(item)
    if len(fields) > _MAX_KEYS:
        example = shorten(_scalar(next(iter(fields)), 40), 40)
        inner = type_of([items[0] for items in fields.values()], depth + 1)
        return f"{len(fields):,} keys such as {example}: {inner}"
    described = []
    for key, items in fields.items():
        name = shorten(_scalar(key, 40)[1:-1], 40)
        if len(items) < len(objects):
            name += "?"
        described.append(f"{name}: {type_of(items, depth + 1)}")
    return ", ".join(described)
