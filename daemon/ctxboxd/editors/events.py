"""An editor's hook event and ctxbox's answer to it, in the same terms for every editor."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from ctxboxd.support.decoding import decode_json

Json = dict[str, Any]
Moment = Literal["start", "prompt", "before", "after", "failed", "compact", "other"]
Tool = Literal["shell", "read", "edit", "fetch", "mcp", "ours", "other"]


class Event(NamedTuple):
    moment: Moment
    # The names of the event and the tool, as the editor spells them.
    name: str
    tool_name: str
    tool: Tool
    session: str
    cwd: str
    is_subagent: bool
    resumes: bool
    command: str
    paths: list[str]
    urls: list[str]
    # Whether a read asks for part of the file only.
    is_partial: bool
    response: Any


class Answer(NamedTuple):
    """It can't say "allow", because that would skip the editor's own prompts."""

    deny: str = ""
    # Text for the model to read.
    context: str = ""
    # What the model gets in place of a tool's output.
    output: str = ""


def unwrapped(value: Any) -> Any:
    """Some editors send a JSON value inside a string."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        if isinstance(value, str) and value.startswith(("{", "[")):
            return decode_json(value.encode())
    return value


def in_shape_of(response: Any, text: str) -> Any:
    """A tool's result that holds `text` in place of its own output."""
    blocks = [{"type": "text", "text": text}]
    if not isinstance(response, dict):
        return blocks if isinstance(response, list) else text
    if "stdout" in response:
        return {"interrupted": False, "isImage": False, **response, "stdout": text, "stderr": ""}
    return {key: value for key, value in response.items() if key != "structuredContent"} | {"content": blocks}
