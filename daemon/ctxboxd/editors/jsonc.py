"""Edits JSON with comments in place: whatever isn't added or removed stays byte for byte. No I/O."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_SPACE_AND_COMMENTS = re.compile(r"(?:[\s\ufeff]|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|(//[^\r\n]*|/\*.*?\*/)', re.DOTALL)
# The keys and indexes that lead to a value.
Path = Sequence[str | int]


class _Node(NamedTuple):
    """A value, and where it stands in the text."""

    # Where its key begins, or its value if it has no key.
    lead: int
    start: int
    end: int
    value: Any
    children: list[tuple[str | int, "_Node"]]


def _skip(text: str, position: int) -> int:
    """Returns the position after any white space and comments."""
    return match.end() if (match := _SPACE_AND_COMMENTS.match(text, position)) else position


def _parse(text: str, start: int, lead: int) -> _Node:
    if (closing := {"{": "}", "[": "]"}.get(text[start : start + 1])) is None:
        value, end = json.JSONDecoder().raw_decode(text, start)
        return _Node(lead, start, end, value, [])
    children: list[tuple[str | int, _Node]] = []
    position = _skip(text, start + 1)
    while not text.startswith(closing, position):
        key: str | int = len(children)
        at = position
        if closing == "}":
            key, at = json.JSONDecoder().raw_decode(text, position)
            if not isinstance(key, str) or not text.startswith(":", at := _skip(text, at)):
                raise json.JSONDecodeError("Expecting a key and a colon", text, at)
            at = _skip(text, at + 1)
        children.append((key, _parse(text, at, position)))
        position = _skip(text, children[-1][1].end)
        if not text.startswith((",", closing), position):
            raise json.JSONDecodeError(f"Expecting ',' or '{closing}'", text, position)
        if text.startswith(",", position):
            position = _skip(text, position + 1)
    members = {key: node.value for key, node in children}
    value = members if closing == "}" else list(members.values())
    return _Node(lead, start, position + 1, value, children)


def _find(text: str, path: Path) -> _Node | None:
    start = _skip(text, 0)
    node: _Node | None = _parse(text, start, start)
    if node and _skip(text, node.end) < len(text):
        raise json.JSONDecodeError("Extra data", text, node.end)
    for step in path:
        node = dict(node.children).get(step) if node else None
    return node


def get(text: str, path: Path) -> Any:
    """Returns the value at `path`, or None if there is none. Raises ValueError if the text can't be parsed."""
    node = _find(text, path)
    return node.value if node else None


def _margin(text: str, position: int) -> str:
    """Returns the indentation of the line that holds `position`."""
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _layout(text: str) -> tuple[str, str]:
    """Returns the text's line ending, and one step of its indentation."""
    newline = "\r\n" if "\r\n" in text else "\n"
    first_indent = re.search(r'\n([ \t]+)"', text)
    return newline, first_indent[1] if first_indent else "  "


def _comments(text: str) -> list[re.Match[str]]:
    return [match for match in _STRING_OR_COMMENT.finditer(text) if match[1]]


def _comments_in(text: str, start: int, end: int) -> str:
    """Returns the comments between two positions, each followed by a new line with the indentation of the first."""
    line_break = _layout(text)[0] + _margin(text, start)
    return "".join(comment[0] + line_break for comment in _comments(text[start:end]))


def is_empty(text: str, path: Path) -> bool:
    """Returns whether `path` leads to an object or an array with nothing in it, not even a comment."""
    node = _find(text, path)
    return node is not None and node.value in ({}, []) and not _comments(text[node.start : node.end])


def put(text: str, path: Path, value: Any) -> str:
    """Replaces the value at `path`, unless it is the same. Comments in the old value then stand before its key."""
    node = _find(text, path)
    if node is None or node.value == value:
        return text
    newline, unit = _layout(text)
    written = json.dumps(value, indent=unit, ensure_ascii=False)
    before = text[: node.lead] + _comments_in(text, node.start, node.end) + text[node.lead : node.start]
    return before + written.replace("\n", newline + _margin(text, node.start)) + text[node.end :]


def add(text: str, path: Path, key: str | None, value: Any) -> str:
    """Adds a member to the object at `path`, or without a key, an item to the array."""
    node = _find(text, path)
    if node is None or not isinstance(node.value, list if key is None else dict):
        where = ".".join(map(str, path)) or "the top level"
        kind = "a list" if key is None else "an object"
        raise ValueError(f"`{where}` is not {kind}")
    newline, unit = _layout(text)
    outer = newline + _margin(text, node.start)
    name = "" if key is None else f"{json.dumps(key)}: "
    member = name + json.dumps(value, indent=unit, ensure_ascii=False)
    member = outer + unit + member.replace("\n", outer + unit)
    if not node.children:
        if text[node.start : node.end] in ("{}", "[]"):
            member += outer  # The closing bracket gets a line of its own.
        return text[: node.start + 1] + member + text[node.start + 1 :]
    end = node.children[-1][1].end
    return f"{text[:end]},{member}{text[end:]}"


def remove(text: str, path: Path) -> str:
    """Removes the member or item at `path`, if there is one, along with one comma. Comments in it stay."""
    parent, node = _find(text, path[:-1]), _find(text, path)
    if parent is None or node is None:
        return text
    siblings = [child for _, child in parent.children]
    index = siblings.index(node)
    after = _skip(text, node.end)
    spaced = text[: node.lead] + _comments_in(text, node.lead, node.end)
    before = spaced.rstrip()
    ends_in_comment = any(each.end() >= len(before) and each[0].startswith("//") for each in _comments(spaced)[-1:])
    if ends_in_comment and not re.match(r",?\r?\n", text[node.end : node.end + 3]):
        before = spaced  # The line break stays, or the comment would swallow what follows.
    if text.startswith(",", after) and (index + 1 < len(siblings) or index == 0):
        return before + text[node.end : after] + text[after + 1 :]
    if index > 0:  # The last of several takes the comma before it.
        comma = _skip(text, siblings[index - 1].end)
        return before[:comma] + before[comma + 1 :] + text[node.end :]
    # This was the only child. If no more than the line break that `add` made is left, that goes too.
    rest = text[node.end : parent.end - 1]
    if len(before) == parent.start + 1 and rest.replace("\r", "") == "\n" + _margin(text, parent.start):
        rest = ""
    return before + rest + text[parent.end - 1 :]
