"""A large JSON value as its shape, and the parts of it that stand out."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ctxboxd.digest.sampling import excerpt
from ctxboxd.digest.severity import TROUBLE, assess
from ctxboxd.digest.text import shorten, size_of

LARGEST = 16 << 20
_SAMPLE_ITEMS, _MOST_KEYS, _MOST_KINDS, _DEEPEST = 2000, 24, 6, 6
Path = tuple[str | int, ...]


def parse_container(text: str) -> Any:
    """The array or object that `text` is, with its digits intact; else None."""
    try:
        return json.loads(text, parse_float=Decimal) if text.lstrip()[:1] in ("[", "{") else None
    except (ValueError, RecursionError, ArithmeticError):
        return None


def _dump(value: Any, depth: int = 0) -> str:
    if isinstance(value, dict | list) and value:
        if depth > 3:
            return "{…}" if isinstance(value, dict) else "[…]"
        more = ",…" if len(value) > _MOST_KEYS else ""
        if isinstance(value, list):
            return f"[{','.join(_dump(item, depth + 1) for item in value[:_MOST_KEYS])}{more}]"
        pairs = zip(value.items(), range(_MOST_KEYS), strict=False)
        return f"{{{','.join(f'{_dump(key)}:{_dump(item, depth + 1)}' for (key, item), _ in pairs)}{more}}}"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def _shape(values: list[Any], depth: int = 0) -> str:
    """The shape that the values at one path share."""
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
            inner = _shape([items[0] for items in fields.values()], depth + 1)
            parts.append(
                f"{{{len(fields):,} keys such as {shorten(_dump(next(iter(fields))), 40)}: {inner}}}"
            )
        else:
            named = (
                f"{shorten(_dump(key)[1:-1], 40)}{'?' * (len(items) < len(objects))}: {_shape(items, depth + 1)}"
                for key, items in fields.items()
            )
            parts.append(f"{{{', '.join(named)}}}")
    if arrays:
        items = [item for array in arrays for item in array[:_SAMPLE_ITEMS]]
        length = f"{len(arrays[0]):,} × " if len({len(array) for array in arrays}) == 1 else ""
        parts.append(f"[{length}{_shape(items, depth + 1)}]" if items else "[]")
    if len(distinct := dict.fromkeys(shorten(_dump(value), 60) for value in scalars)) <= 3:
        return " | ".join([*parts, *distinct])
    names = {str: "string", bool: "boolean", type(None): "null"}
    return " | ".join([*parts, *dict.fromkeys(names.get(type(value), "number") for value in scalars)])


def _leaves(root: Any) -> Iterator[tuple[Path, Any, str | int, Any]]:
    """(path of the container, the container, key, value), in document order within each container."""
    waiting: list[tuple[Path, Any]] = [((), root)]
    for path, container in waiting:
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, dict | list):
                waiting.append(((*path, key), value))
            else:
                yield path, container, key, value


def _name(path: Path) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{_dump(step)}]" for step in path
    )
    return shorten("$" + "".join(steps), 160)


def _standouts(root: Any, wanted: re.Pattern[str]) -> Iterator[tuple[Path, Any]]:
    terms_in = lru_cache(1 << 14)(lambda text: frozenset(match.lastindex for match in wanted.finditer(text)))
    level_of = lru_cache(1 << 14)(lambda text: assess(text[:300])[0])
    seen: defaultdict[str, Counter[Any]] = defaultdict(Counter)
    terms: Counter[int | None] = Counter()
    for path, _, key, value in _leaves(root):
        field = seen[key if isinstance(key, str) else ""]
        field[value if len(field) <= _MOST_KINDS or value in field else ...] += 1
        terms.update(terms_in(f"{path[-1:]} {key} {value}") if wanted.groups else ())
    total = sum(field.total() for field in seen.values())
    totals = {key: field.total() for key, field in seen.items()}
    scores: dict[Path, tuple[float, Any]] = {}
    for path, container, key, value in _leaves(root):
        name = key if isinstance(key, str) else ""
        field = seen[name]
        is_odd = ... not in field and field[value] * 50 <= totals[name]
        is_odd |= isinstance(key, str) and totals[name] * 1000 < total and len(seen) < 200 and len(path) > 1
        level = level_of(value) if isinstance(value, str) else 0
        level = max(level, level_of(f"{key}: {value}") if totals[name] * 50 < total else 0)
        matched = terms_in(f"{path[-1:]} {key} {value}") if wanted.groups else ()
        score = (
            sum(20 / terms[term] ** 0.5 for term in matched) + 3 * is_odd + (level if level >= TROUBLE else 0)
        )
        if score >= 1:
            small = len(container) <= _MOST_KEYS and bool(path)
            place, part = (path, container) if small else ((*path, key), value)
            scores[place] = (scores.get(place, (0, None))[0] + score, part)
    best = max((score for score, _ in scores.values()), default=0)
    for place in sorted(scores, key=lambda place: -scores[place][0]):
        if scores[place][0] * 4 >= best:
            yield place, scores[place][1]


def describe(root: Any, wanted: re.Pattern[str], budget: int) -> str:
    lines = [shorten(f"JSON: {_shape([root])}", max(budget // 3, min(budget, 80)))]
    room = budget - size_of(lines[0]) - 40
    standouts = list(_standouts(root, wanted))
    first = next(iter(root.items() if isinstance(root, dict) else enumerate(root)), None)
    for place, part in standouts[:12] or ([((first[0],), first[1])] if first else []):
        line = f"{_name(place)} = {excerpt(_dump(part), wanted)}"
        if (room := room - size_of(line) - 1) < 0:
            break
        lines.append(line)
    if (left := len(standouts) - len(lines) + 1) > 0 and budget > 200:
        lines.append(f"… {left:,} more parts stand out")
    return "\n".join(lines)
