"""Cuts JSON by key path, as it is written, so that digits and line numbers stay."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.index.formats.base import LONGEST_TITLE, SEPARATOR, Cut, storable

# Strings, which stay; then comments and Markdown fences, which people leave in JSON files.
_JSON_ASIDES = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?://|```)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_SPACE = re.compile(r"[\s,:]*")


_DECODER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, strict=False)


class Member(NamedTuple):
    # An object's key, or an array's index in brackets.
    name: str
    start: int
    value: int
    end: int


def without_asides(text: str) -> str:
    """Blanks out what isn't JSON, so that every offset stays."""
    if "//" in text or "/*" in text or "```" in text:
        return _JSON_ASIDES.sub(lambda match: match[1] or " " * len(match[0]), text)
    return text


def skip(text: str, position: int) -> int:
    return match.end() if (match := _SPACE.match(text, position)) else position


def members(text: str, opening: int) -> Iterator[Member]:
    """Raises ValueError if this isn't JSON. A member that begins a line starts where that line does."""
    position, index = skip(text, opening + 1), 0
    while text[position : position + 1] not in ("]", "}"):
        name, value = f"[{index}]", position
        if text[opening] == "{":
            key, after = _DECODER.raw_decode(text, position)
            name, value = storable(str(key)[:LONGEST_TITLE]), skip(text, after)
        end = _DECODER.raw_decode(text, value)[1]
        line_start = text.rfind("\n", max(0, position - 200), position) + 1
        start = line_start if line_start and not text[line_start:position].strip() else position
        yield Member(name, start, value, end)
        position, index = skip(text, end), index + 1


def cuts(text: str, size: int) -> list[Cut]:
    """Gives none if this isn't JSON."""
    text, found = without_asides(text), list[Cut]()

    def divide(opening: int, path: str, depth: int) -> None:
        group_start, in_object = None, text[opening] == "{"
        for member in members(text, opening):
            own_path = path + SEPARATOR * (in_object and bool(path)) + member.name
            is_container, is_large = text[member.value] in "[{", member.end - member.start > size
            is_section = is_container and in_object and depth < 2 and member.end - member.value > 16
            if is_large or is_section:
                found.append(Cut(member.start, own_path))
                group_start = None
                if is_container and depth < 30 and (is_large or text[member.value] == "{"):
                    divide(member.value, own_path, depth + 1)
            elif group_start is None or member.end - group_start > size:
                found.append(Cut(member.start, path if in_object else own_path))
                group_start = member.start

    opening = skip(text, 0)
    try:
        if text[opening : opening + 1] in ("[", "{"):
            divide(opening, "", 0)
    except (ValueError, RecursionError):
        return []
    return found
