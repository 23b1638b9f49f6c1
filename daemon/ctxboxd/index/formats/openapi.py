"""Cuts an OpenAPI or Swagger description, in YAML or JSON, at each operation and each named component."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.index.formats import json_paths
from ctxboxd.index.formats.base import HEADING_SEPARATOR, MAX_TITLE_LENGTH, Cut, storable

_VERSION = r"""["']?(?:openapi|swagger)["']?[ \t]*:[ \t]*["']?[23]\b"""
_METHODS = frozenset("get put post delete options head patch trace query".split())
_ROUTES = ("paths", "webhooks", "x-webhooks", "x-ms-paths")
# For each of these keys, how many levels of keys below it are the names of components.
_NAMED_LEVELS = {"components": 2, "definitions": 1, "parameters": 1, "responses": 1, "securityDefinitions": 1}
_LEVELS = 3
# libyaml takes quadratic time over nested brackets.
_MAX_YAML_DEPTH = 100
# YAML refuses some of these, and counts the others as line ends.
_ODD_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class _OutlineKey(NamedTuple):
    name: str
    start: int
    children: list["_OutlineKey"]


def is_json(text: str) -> bool:
    has_version = re.search(r'"(?:openapi|swagger)"\s*:\s*"[23]\.', text)
    return bool(has_version and re.search(r'"(?:paths|components|webhooks)"\s*:\s*\{', text))


def is_yaml(text: str, is_named_yaml: bool) -> bool:
    """Whether the text is an OpenAPI description in YAML.

    Tools that sort keys put the version late. In a file that isn't named as YAML it must come first, because
    prose may quote one.
    """
    if is_named_yaml:
        return bool(re.search(f"(?m)^{_VERSION}", text)) or is_json(text)
    return bool(re.match(rf"(?:(?:#.*|---|%YAML.*)?[ \t]*\n)*+{_VERSION}", text[:2000]))


def _json_keys(text: str, opening: int, levels: int) -> list[_OutlineKey]:
    if not levels or text[opening : opening + 1] != "{":
        return []
    return [
        _OutlineKey(member.name, member.start, _json_keys(text, member.value, levels - 1))
        for member in json_paths.members(text, opening)
    ]


def _yaml_keys(text: str) -> list[_OutlineKey]:
    """Returns the top levels of keys, as far as any mistake. It reads only events, so no alias is expanded."""
    import yaml

    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    # People indent with tabs and leave Markdown fences in. Each replacement has the same length, so offsets stay.
    lenient = re.sub("(?m)^```", "###", _ODD_CHARACTERS.sub("?", text)).replace("\t", " ")
    top: list[_OutlineKey] = []
    # Each open collection has the list for its keys, if they are wanted, and a count of its nodes.
    lists: list[list[_OutlineKey] | None] = []
    counts: list[int] = []
    with suppress(yaml.YAMLError):
        for event in yaml.parse(lenient, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                del lists[-1], counts[-1]
            elif isinstance(event, yaml.NodeEvent):
                keys, is_key = (lists[-1], counts[-1] % 2 == 0) if lists else (None, False)
                if counts:
                    counts[-1] += 1
                if keys is not None and is_key and (mark := event.start_mark):
                    line = starts[min(mark.line, len(starts) - 1)]
                    is_first = mark.column < 200 and not text[line : line + mark.column].strip()
                    name = storable(getattr(event, "value", "")[:MAX_TITLE_LENGTH])
                    keys.append(_OutlineKey(name, line if is_first else line + mark.column, []))
                if isinstance(event, yaml.CollectionStartEvent):
                    inner = None
                    if not lists:
                        inner = top
                    elif keys and not is_key:
                        inner = keys[-1].children
                    is_wanted = isinstance(event, yaml.MappingStartEvent) and len(lists) < _LEVELS
                    lists.append(inner if is_wanted else None)
                    counts.append(0)
                    if len(lists) > _MAX_YAML_DEPTH:
                        break
    return top


def _children_with_starts(parent: _OutlineKey, start: int) -> Iterator[tuple[_OutlineKey, int]]:
    """Yields each child and where its section starts. The first takes the parent's line, which says nothing alone."""
    return ((key, key.start if index else start) for index, key in enumerate(parent.children))


def _operation_cuts(routes: _OutlineKey) -> Iterator[Cut]:
    for route, route_start in _children_with_starts(routes, routes.start):
        if not route.children:
            yield Cut(route_start, route.name)
        previous_heading = ""
        for key, start in _children_with_starts(route, route_start):
            heading = f"{key.name.upper()} {route.name}" if key.name.lower() in _METHODS else route.name
            if heading != previous_heading:
                yield Cut(start, heading)
            previous_heading = heading


def _component_cuts(key: _OutlineKey, start: int, path: str, levels: int) -> Iterator[Cut]:
    if not levels or not key.children:
        yield Cut(start, path)
        return
    for inner, inner_start in _children_with_starts(key, start):
        yield from _component_cuts(inner, inner_start, path + HEADING_SEPARATOR + inner.name, levels - 1)


def cuts(text: str) -> list[Cut]:
    """Returns the cuts, or none if the text turns out to be something else."""
    keys: list[_OutlineKey] = []
    if is_json(text):
        bare = json_paths.without_comments(text)
        with suppress(ValueError, RecursionError):
            keys = _json_keys(bare, json_paths.skip_separators(bare, 0), _LEVELS)
        if keys and not any(key.name in ("openapi", "swagger") for key in keys):
            return []
    keys = keys or _yaml_keys(text)
    found: list[Cut] = []
    for key in keys:
        if key.name in _ROUTES and key.children:
            found += _operation_cuts(key)
        elif key.children and key.name != "info":
            found += _component_cuts(key, key.start, key.name, _NAMED_LEVELS.get(key.name, 0))
        elif key.name in ("servers", "tags", "security"):
            found.append(Cut(key.start, key.name))
        elif not found or found[-1].heading != "info":
            found.append(Cut(key.start if found else 0, "info"))
    return found
