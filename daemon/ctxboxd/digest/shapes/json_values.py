"""JSON values in few bytes: their type, their short fields, and their parts by path."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from ctxboxd.support.text import printable, shorten, size_of

JsonPath = tuple[str | int, ...]
_SAMPLE_ITEMS, _MOST_KEYS, _DEEPEST = 2000, 24, 6


class _Cut(NamedTuple):
    """How much of a value is kept: characters of a string, items of an array, and levels of nesting."""

    characters: int
    items: int
    depth: int


# These go from generous to tight. An object keeps more of its keys than an array keeps items.
_CUTS = (
    _Cut(2000, 100, 12),
    _Cut(400, 30, 6),
    _Cut(160, 12, 4),
    _Cut(80, 6, 3),
    _Cut(50, 3, 2),
    _Cut(40, 2, 1),
)
_KEYS_PER_ITEM = 20
_NAMING = re.compile(r"(?i)id|(?:full_?|file_?)?name|title|key|number|path|version|stat(?:e|us)|message")


def _scalar(value: Any, characters: int) -> str:
    if isinstance(value, str) and len(value) > characters:
        value = f"{value[:characters]}…"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return printable(text)


def _pieces(value: Any, cut: _Cut, depth: int = 0) -> Iterator[str]:
    if value is ...:
        yield "…"
    elif not isinstance(value, dict | list) or not value:
        yield _scalar(value, cut.characters)
    elif depth >= cut.depth:
        yield "{…}" if isinstance(value, dict) else f"[…{len(value):,}]"
    else:
        is_object = isinstance(value, dict)
        most = cut.items * (_KEYS_PER_ITEM if is_object else 1)
        for index, item in zip(range(most), value, strict=False):
            yield "," if index else "{" if is_object else "["
            yield f"{_scalar(item, 100)}:" if is_object else ""
            yield from _pieces(value[item] if is_object else item, cut, depth + 1)
        yield (f",…{len(value) - most:,} more" if len(value) > most else "") + ("}" if is_object else "]")


def _within(pieces: Iterator[str], size: int) -> str | None:
    taken = []
    for piece in pieces:
        if (size := size - size_of(piece)) < 0:
            return None
        taken.append(piece)
    return "".join(taken)


def brief(value: Any, size: int) -> str:
    """The value in at most `size` bytes. Long strings and deep parts are cut first, with … for each cut."""
    for cut in _CUTS:
        if (text := _within(_pieces(value, cut), size)) is not None:
            return text
    if isinstance(value, dict):
        return _short_fields(value, size)
    return shorten("".join(_pieces(value, cut)), size)


def brief_record(record: Any, size: int) -> str:
    """As `brief`, but a record keeps its short fields at any depth, since they say which one it is."""
    if not isinstance(record, dict):
        return brief(record, size)
    nested = (_within(_pieces(record, cut), size) for cut in _CUTS if cut.depth > 2)
    return next(filter(None, nested), None) or _short_fields(record, size)


def _short_fields(record: dict[str, Any], size: int) -> str:
    found = [
        (path, leaf) for path, leaf in islice(leaves(record, 3), 300) if not isinstance(leaf, dict | list)
    ]
    texts = [f"{_scalar('.'.join(map(str, path)), 50)}:{_scalar(leaf, 70)}" for path, leaf in found]

    def rank(at: int) -> tuple[bool, ...]:
        path, leaf = found[at]
        is_in_array = any(isinstance(step, int) for step in path)
        is_naming = _NAMING.fullmatch(str(path[-1]))
        return is_in_array, not is_naming, leaf in (None, ""), len(texts[at]) > 50, len(path) > 1

    room, kept = size - 5, []
    for at in sorted(range(len(texts)), key=rank):
        if size_of(texts[at]) < room:
            kept.append(at)
            room -= size_of(texts[at]) + 1
    return shorten(f"{{{','.join([*(texts[at] for at in sorted(kept)), '…'])}}}", size)


def leaves(value: Any, depth: int, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Each scalar with its path, and each container that is empty or deeper than `depth`."""
    if isinstance(value, dict | list) and value and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, depth - 1, (*path, key))
    else:
        yield path, value


def flattened(record: dict[str, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Hashable]]:
    """A record's fields by dotted names. An array counts by its length."""
    for key, value in record.items():
        if isinstance(value, list):
            yield f"{prefix}{key}.length", len(value)
        elif isinstance(value, bool):
            # Python would count true together with 1.
            yield prefix + key, json.dumps(value)
        elif not isinstance(value, dict):
            yield prefix + key, value
        elif depth > 1 and len(value) <= 2 * _MOST_KEYS:
            yield from flattened(value, f"{prefix}{key}.", depth - 1)


def name_of(path: JsonPath) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{_scalar(step, 120)}]"
        for step in path
    )
    return shorten("$" + "".join(steps), 160)


def type_of(values: list[Any], depth: int = 0) -> str:
    """The type that the values at one path share."""
    values = values[:_SAMPLE_ITEMS]
    objects = [value for value in values if isinstance(value, dict)]
    arrays = [value for value in values if isinstance(value, list)]
    scalars = [value for value in values if not isinstance(value, dict | list)]
    parts = []
    if depth >= _DEEPEST and (objects or arrays):
        return "…"
    if objects:
        fields: defaultdict[str, list[Any]] = defaultdict(list)
        for value in objects:
            for key, item in value.items():
                fields[key].append(item)
        if len(fields) > _MOST_KEYS:
            inner = type_of([items[0] for items in fields.values()], depth + 1)
            parts.append(
                f"{{{len(fields):,} keys such as {shorten(_scalar(next(iter(fields)), 40), 40)}: {inner}}}"
            )
        else:
            named = (
                f"{shorten(_scalar(key, 40)[1:-1], 40)}{'?' * (len(items) < len(objects))}: {type_of(items, depth + 1)}"
                for key, items in fields.items()
            )
            parts.append(f"{{{', '.join(named)}}}")
    if arrays:
        items = [item for array in arrays for item in array[:_SAMPLE_ITEMS]]
        length = f"{len(arrays[0]):,} × " if len({len(array) for array in arrays}) == 1 else ""
        parts.append(f"[{length}{type_of(items, depth + 1)}]" if items else "[]")
    if len(distinct := dict.fromkeys(shorten(_scalar(value, 60), 60) for value in scalars)) <= 3:
        return " | ".join([*parts, *distinct])
    names = {str: "string", bool: "boolean", type(None): "null"}
    return " | ".join([*parts, *dict.fromkeys(names.get(type(value), "number") for value in scalars)])
