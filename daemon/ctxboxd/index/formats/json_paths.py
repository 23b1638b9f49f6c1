"""Cuts JSON by key path. The text isn't reformatted, so its digits and line numbers stay as they are."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.index.formats.base import HEADING_SEPARATOR, MAX_TITLE_LENGTH, Cut, storable

# A string is matched so that it is kept. People leave comments and Markdown fences in JSON files.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?://|```)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_SEPARATORS = re.compile(r"[\s,:]*")
# Only the end of each value is wanted, so objects and numbers aren't built.
_DECODER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, strict=False)


class JsonMember(NamedTuple):
    """One member of an object or array, with the offsets of its start, its value and its end."""

    # An object's key, or an array's index in brackets.
    name: str
    start: int
    value: int
    end: int


def without_comments(text: str) -> str:
    """Replaces comments and fences with spaces, so that every offset stays as it was."""
    if "//" in text or "/*" in text or "```" in text:
        return _STRING_OR_COMMENT.sub(lambda match: match[1] or " " * len(match[0]), text)
    return text


def skip_separators(text: str, position: int) -> int:
    return match.end() if (match := _SEPARATORS.match(text, position)) else position


def members(text: str, opening: int) -> Iterator[JsonMember]:
    """Yields the members of the object or array at `opening`, or raises ValueError if it isn't JSON.

    A member that is first on its line starts where that line does.
    """
    position = skip_separators(text, opening + 1)
    index = 0
    while text[position : position + 1] not in ("]", "}"):
        name, value = f"[{index}]", position
        if text[opening] == "{":
            key, after = _DECODER.raw_decode(text, position)
            name = storable(str(key)[:MAX_TITLE_LENGTH])
            value = skip_separators(text, after)
        end = _DECODER.raw_decode(text, value)[1]
        line_start = text.rfind("\n", max(0, position - 200), position) + 1
        start = line_start if line_start and not text[line_start:position].strip() else position
        yield JsonMember(name, start, value, end)
        position, index = skip_separators(text, end), index + 1


def cuts(text: str, size: int) -> list[Cut]:
    """Returns the cuts for chunks of `size` characters, or none if the text isn't JSON."""
    text, found = without_comments(text), list[Cut]()

    def divide(opening: int, path: str, depth: int) -> None:
        group_start = None
        in_object = text[opening] == "{"
        for member in members(text, opening):
            separator = HEADING_SEPARATOR if in_object and path else ""
            own_path = path + separator + member.name
            is_container = text[member.value] in "[{"
            is_large = member.end - member.start > size
            is_section = is_container and in_object and depth < 2 and member.end - member.value > 16
            if is_large or is_section:
                found.append(Cut(member.start, own_path))
                group_start = None
                if is_container and depth < 30 and (is_large or text[member.value] == "{"):
                    divide(member.value, own_path, depth + 1)
            elif group_start is None or member.end - group_start > size:
                found.append(Cut(member.start, path if in_object else own_path))
                group_start = member.start

    opening = skip_separators(text, 0)
    try:
        if text[opening : opening + 1] in ("[", "{"):
            divide(opening, "", 0)
    except (ValueError, RecursionError):
        return []
    return found
