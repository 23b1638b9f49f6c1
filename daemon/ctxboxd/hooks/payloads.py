"""Every editor's hook payload as one kind of event. No I/O."""

import re
from typing import Any

from ctxboxd.editors.events import Event, Json, Tool, unwrapped
from ctxboxd.editors.table import EDITORS

_MOMENTS = {name: kind for editor in EDITORS.values() for name, kind in editor.moments.items()}
_TOOLS = {name: kind for editor in EDITORS.values() for name, kind in editor.tools.items()}
_OURS = re.compile(r"ctxbox|(?:^|[_:])(?:ctx_\w+|run_python|run_javascript)$")
_PATCHED = re.compile(r"^\*\*\* (?:(?:Update|Add|Delete) File|Move to): (.+)$", re.MULTILINE)


def _text(source: Json, *keys: str) -> str:
    found = next((value for key in keys if isinstance(value := source.get(key), str) and value), "")
    return found.replace("\0", "")


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _texts(value: Any) -> list[str]:
    return [item.replace("\0", "") for item in _items(value) if isinstance(item, str)]


def _tool(name: str) -> Tool:
    lowered = name.lower()
    if known := _TOOLS.get(lowered):
        return known
    if _OURS.search(lowered):
        return "ours"
    return "mcp" if lowered.startswith(("mcp_", "mcp:")) else "other"


def _paths(tool: Tool, given: Json) -> list[str]:
    paths = [_text(given, "file_path", "filePath", "absolute_path", "notebook_path", "path")]
    paths += _texts(given.get("files"))
    if tool == "edit":
        paths += _PATCHED.findall(_text(given, "command", "input", "patchText"))
        replacements = _items(given.get("replacements"))
        paths += [_text(item, "filePath") for item in replacements if isinstance(item, dict)]
    return list(filter(None, paths))


def parse_event(payload: Json) -> Event:
    name = _text(payload, "hook_event_name", "hookEventName")
    tool_name = _text(payload, "tool_name", "toolName") or name
    given = unwrapped(payload.get("tool_input", payload.get("toolArgs", payload)))
    given = given if isinstance(given, dict) else {"input": given}
    tool = _tool(tool_name)
    urls = [_text(given, "url"), *_texts(given.get("urls"))]
    return Event(
        moment=_MOMENTS.get(name.lower(), "other"),
        name=name,
        tool_name=tool_name,
        tool=tool,
        session=_text(payload, "session_id", "sessionId", "conversation_id")[:100],
        cwd=_text(payload, "cwd") or next(iter(_texts(payload.get("workspace_roots"))), ""),
        is_subagent=bool(payload.get("agent_id")),
        resumes=payload.get("source") in ("resume", "compact"),
        command=_text(given, "command"),
        paths=_paths(tool, given),
        urls=list(filter(None, urls)) or re.findall(r"https?://[^\s\"'<>]+", _text(given, "prompt")),
        is_partial=any(given.get(key) for key in ("limit", "endLine", "end_line", "pages")),
        response=payload.get("tool_response", payload.get("tool_output", payload.get("error"))),
    )


def output_of(event: Event) -> tuple[str, str] | None:
    """A finished tool's stdout and stderr, if all that it returned is text."""
    response = event.response
    if isinstance(response, dict):
        if response.get("isImage"):
            return None
        if "stdout" in response:
            return _text(response, "stdout"), _text(response, "stderr")
        response = response.get("llmContent", response.get("content", response.get("output")))
    if isinstance(response, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in response
    ):
        response = "\n".join(part["text"] for part in response)
    return (response, "") if isinstance(response, str) else None


def exit_code_of(event: Event) -> int | None:
    """None where the editor doesn't say how its tool ended."""
    response = unwrapped(event.response)
    details = response if isinstance(response, dict) else {}
    if type(code := details.get("exit_code")) is int:
        return code
    return 1 if event.moment == "failed" or details.get("isError") or details.get("error") else None
