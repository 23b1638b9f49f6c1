"""A hook event, a tool's output and ctxbox's answer, in the same terms for every editor. No I/O."""

from typing import Any, Literal, NamedTuple

import msgspec

from ctxboxd.support.decoding import decode_json

Json = dict[str, Any]
# When an event fires. "before", "after" and "failed" are about a tool call.
Phase = Literal["start", "prompt", "before", "after", "failed", "compact", "end", "other"]
# "ours" is one of ctxbox's tools, and "mcp" is another server's.
ToolKind = Literal["shell", "read", "search", "edit", "fetch", "mcp", "ours", "other"]
# How a digest can reach the model: in place of the output, beside it, or not at all.
Delivery = Literal["replace", "beside", "none"]


class Event(NamedTuple):
    """What an editor tells its hook."""

    phase: Phase
    # The names of the event and the tool, as the editor spells them.
    name: str
    tool_name: str
    tool: ToolKind
    session: str
    # The editor's own directory, and the one in which this call runs, if it names one.
    cwd: str
    workdir: str
    is_subagent: bool
    # Why a session starts, such as "resume" or "compact".
    source: str
    command: str
    paths: list[str]
    urls: list[str]
    # Whether a read asks for only a part of the file.
    is_partial: bool
    # The tool's result and the whole event, both in the editor's own form.
    response: Any
    payload: Json
    # The editor's ids for the call, the turn and the subagent, where it gives them.
    call_id: str = ""
    turn: str = ""
    agent: str = ""
    # How long the call ran, if the editor says so, and whether its command goes on in the background.
    seconds: float | None = None
    is_background: bool = False
    # For a call of one of our tools, its arguments.
    arguments: Json = {}


class EditorInstance(NamedTuple):
    """One running editor: what its module needs to find its files and its process."""

    env: dict[str, str]
    home: str
    # The workspace's root, and ctxbox's data folder.
    root: str
    data: str
    # The pid of the process that started the hook.
    parent: int = 0


class HookAnswer(NamedTuple):
    """What the hook tells the editor. There is no "allow", because that would skip the editor's own prompts."""

    # The reason for refusing the call.
    deny: str = ""
    # Text for the model to read.
    context: str = ""
    # What the model gets in place of a tool's output.
    output: str = ""


class SavedOutput(NamedTuple):
    """A file that an event says holds a tool's whole output. It is opened only if its real path ends in `pattern`."""

    path: str
    pattern: str
    # How long the file should be, if that is known.
    size: int = 0


class ToolOutput(NamedTuple):
    """What one of an editor's own tools printed."""

    stdout: str
    stderr: str = ""
    # If the editor gives no exit code, `fault` says how the tool failed.
    exit_code: int | None = None
    fault: str = ""
    seconds: float = 0.0
    # Whether the editor would truncate the output before passing it to the model.
    is_truncated: bool = False
    # Whether `stdout` holds only a part of the output. The rest may be in `saved`.
    is_fragment: bool = False
    saved: SavedOutput | None = None
    # What the editor itself said about the call. A digest must pass that on.
    remarks: str = ""
    # If the editor had cut the output for the model before the event, the bytes that it left.
    cut_to: int | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code or self.fault)

    def saved_in(self, saved: SavedOutput) -> "ToolOutput":
        """Returns this output, marked as an excerpt of the whole that the editor saved."""
        return self._replace(is_truncated=True, is_fragment=True, saved=saved)


class Printed(NamedTuple):
    """What decides how much of an output an editor shows to the model."""

    size: int
    # This is 0 if the lines weren't counted.
    lines: int = 0
    has_failed: bool = False
    # Whether it is from another MCP server, and not from the shell.
    is_mcp: bool = False
    call_id: str = ""


# Payloads and settings can hold any JSON, so these readers treat a value of the wrong type as missing.


def value_at(source: Any, *path: str) -> Any:
    """Follows a path of keys through nested objects, and returns None if it leads nowhere."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return source


def first_text(source: Any, *keys: str) -> str:
    """Returns the first string under any of the keys that isn't empty, without its NULs."""
    for key in keys:
        if isinstance(value := value_at(source, key), str) and value:
            return value.replace("\0", "")
    return ""


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_strings(value: Any) -> list[str]:
    return [item.replace("\0", "") for item in as_list(value) if isinstance(item, str)]


def as_int(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 53 else None


def parse_if_json(value: Any) -> Any:
    """Parses a string that holds a JSON object or list, as some editors send. Returns anything else as it is."""
    if not (isinstance(value, str) and value.startswith(("{", "["))):
        return value
    try:
        return decode_json(value.encode())
    except (ValueError, msgspec.DecodeError, RecursionError):
        return value


def content_text(content: Any) -> str | None:
    """Returns the text of a result or of its list of parts, or None if it holds more than text."""
    if isinstance(content, list) and all(isinstance(value_at(part, "text"), str) for part in content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def common_output(event: Event) -> ToolOutput | None:
    """Reads a result in any of the forms that editors share. Returns None if it holds more than text."""
    details = event.response if isinstance(event.response, dict) else {"output": event.response}
    keys = ("stdout", "llmContent", "content", "output")
    stdout = content_text(next((details[key] for key in keys if key in details), None))
    if stdout is None or details.get("isImage"):
        return None
    exit_code = as_int(details.get("exit_code"))
    has_failed = event.phase == "failed" or details.get("isError") or details.get("error")
    fault = "the editor's tool failed" if has_failed and not exit_code else ""
    return ToolOutput(stdout, content_text(details.get("stderr")) or "", exit_code, fault)


def with_text(response: Any, text: str) -> Any:
    """Returns a result in the same form as `response`, with `text` in place of its output."""
    blocks = [{"type": "text", "text": text}]
    if not isinstance(response, dict):
        return blocks if isinstance(response, list) else text
    return {key: value for key, value in response.items() if key != "structuredContent"} | {"content": blocks}
