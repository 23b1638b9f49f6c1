"""An editor's hook event and ctxbox's answer to it, in the same terms for every editor."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from ctxboxd.support.decoding import decode_json

Json = dict[str, Any]
Moment = Literal["start", "prompt", "before", "after", "failed", "compact", "other"]
Tool = Literal["shell", "read", "search", "edit", "fetch", "mcp", "ours", "other"]


class Event(NamedTuple):
    moment: Moment
    # The names of the event and the tool, as the editor spells them.
    name: str
    tool_name: str
    tool: Tool
    session: str
    # Where the editor is, and the folder in which this one call runs, if it names one.
    cwd: str
    workdir: str
    is_subagent: bool
    # Why a session starts, such as "resume" or "compact".
    source: str
    command: str
    paths: list[str]
    urls: list[str]
    # Whether a read asks for part of the file only.
    is_partial: bool
    response: Any
    # All of it as it came, for what only one editor sends.
    payload: Json


class Surroundings(NamedTuple):
    """What an editor's module may need to find that editor's files and its process."""

    env: dict[str, str]
    home: str
    root: str
    # ctxbox's data folder.
    data: str
    # The process that started the hook.
    parent: int = 0


class Answer(NamedTuple):
    """It can't say "allow", because that would skip the editor's own prompts."""

    deny: str = ""
    # Text for the model to read.
    context: str = ""
    # What the model gets in place of a tool's output.
    output: str = ""


def text_at(source: Any, *keys: str) -> str:
    """The first text under one of the keys, whatever else an editor has sent."""
    values = map(source.get, keys) if isinstance(source, dict) else ()
    return next((value for value in values if isinstance(value, str) and value), "").replace("\0", "")


def value_at(source: Any, *path: str) -> Any:
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return source


def items_of(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def texts_of(value: Any) -> list[str]:
    return [item.replace("\0", "") for item in items_of(value) if isinstance(item, str)]


def unwrapped(value: Any) -> Any:
    """Some editors send a JSON value inside a string."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        if isinstance(value, str) and value.startswith(("{", "[")):
            return decode_json(value.encode())
    return value
