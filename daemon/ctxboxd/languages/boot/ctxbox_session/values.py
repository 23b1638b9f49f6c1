"""Shows the value of a call's last expression."""

import builtins
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from .outbox import add_note, summary_of
from .pictures import show_picture_of

_MAX_CHARS = 50_000
_BRACKETS: "dict[type, str]" = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
# A subclass of a container has its own repr, which is used unless it has more items than this.
_MAX_ITEMS = 10_000


def _pieces(value: Any, around: "tuple[int, ...]" = ()) -> "Iterator[str]":
    """Yields a repr bit by bit, so that a huge container's is never built. `around` has the containers' ids."""
    kind = type(value)
    is_large = issubclass(kind, (*_BRACKETS, frozenset, deque)) and len(value) > _MAX_ITEMS
    if kind in (str, bytes, bytearray):
        yield repr(value[: _MAX_CHARS + 1])
    elif not (is_large or (kind in _BRACKETS and value)):
        yield repr(value)
    else:
        is_dict = isinstance(value, dict)
        opening, closing = tuple(_BRACKETS.get(kind, "{}" if is_dict else "[]"))
        if kind not in _BRACKETS:
            opening, closing = f"{kind.__name__}({opening}", f"{closing})"
        yield opening
        if id(value) in around:
            yield "..." + closing
            return
        around += (id(value),)
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(item, around)
            if is_dict:
                yield ": "
                yield from _pieces(value[item], around)
        yield ",)" if kind is tuple and len(value) == 1 else closing


def _text_of(value: object) -> str:
    text = ""
    try:
        for piece in _pieces(value):
            text += piece[: _MAX_CHARS + 1]
            if len(text) > _MAX_CHARS:
                add_note(f"the value was cut at {_MAX_CHARS:,} characters; `_` holds all of it")
                return text[:_MAX_CHARS] + "..."
    except Exception as error:
        return f"<{type(value).__name__} object, whose repr raised {summary_of(error)}>"
    return text


class LastValue:
    def __init__(self, namespace: "dict[str, Any]") -> None:
        self._namespace = namespace
        self._kept: object = None

    def show(self, value: object) -> None:
        """Prints the value, and keeps it as `_` unless that is a function of the script's, such as gettext."""
        if value is None:
            return
        held = self._namespace.get("_", getattr(builtins, "_", None))
        if held is self._kept or not callable(held):
            self._namespace["_"] = self._kept = value
        encoding = sys.stdout.encoding
        sys.stdout.write(_text_of(value).encode(encoding, "backslashreplace").decode(encoding) + "\n")
        show_picture_of(value)
