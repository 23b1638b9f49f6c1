"""Every editor's hook payload as one kind of event. No I/O."""

import re

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import Event, Json, Tool, items_of, text_at, texts_of, unwrapped

_MOMENTS = {name: kind for editor in EDITORS.values() for name, kind in editor.moments.items()}
_TOOLS = {name: kind for editor in EDITORS.values() for name, kind in editor.tools.items()}
_OURS = re.compile(r"ctxbox|(?:^|[_:])(?:ctx_\w+|run_python|run_javascript)$")
_PATCHED = re.compile(r"^\*\*\* (?:(?:Update|Add|Delete) File|Move to): (.+)$", re.MULTILINE)


def _tool(name: str) -> Tool:
    lowered = name.lower()
    if known := _TOOLS.get(lowered):
        return known
    if _OURS.search(lowered):
        return "ours"
    return "mcp" if lowered.startswith(("mcp_", "mcp:")) else "other"


def _paths(tool: Tool, given: Json) -> list[str]:
    paths = [text_at(given, "file_path", "filePath", "absolute_path", "notebook_path", "path")]
    paths += (
        [text_at(given, "dir_path"), text_at(given, "paths"), *texts_of(given.get("paths"))]
        if tool == "search"
        else []
    )
    paths += texts_of(given.get("files"))
    if tool == "edit":
        paths += _PATCHED.findall(text_at(given, "command", "input", "patchText"))
        paths += [text_at(item, "filePath") for item in items_of(given.get("replacements"))]
    return list(filter(None, paths))


def parse_event(payload: Json) -> Event:
    name = text_at(payload, "hook_event_name", "hookEventName")
    tool_name = text_at(payload, "tool_name", "toolName") or name
    given = unwrapped(payload.get("tool_input", payload.get("toolArgs", payload)))
    given = given if isinstance(given, dict) else {"input": given}
    tool = _tool(tool_name)
    urls = [text_at(given, "url"), *texts_of(given.get("urls"))]
    return Event(
        moment=_MOMENTS.get(name.lower(), "other"),
        name=name,
        tool_name=tool_name,
        tool=tool,
        session=text_at(payload, "session_id", "sessionId", "conversation_id")[:100],
        cwd=text_at(payload, "cwd") or next(iter(texts_of(payload.get("workspace_roots"))), ""),
        workdir=text_at(given, "dir_path", "workdir", "working_directory", "cwd") if tool == "shell" else "",
        is_subagent=bool(payload.get("agent_id")),
        source=text_at(payload, "source"),
        command=text_at(given, "command"),
        paths=_paths(tool, given),
        urls=list(filter(None, urls)) or re.findall(r"https?://[^\s\"'<>]+", text_at(given, "prompt")),
        is_partial=any(given.get(key) for key in ("limit", "endLine", "end_line", "pages")),
        response=payload.get("tool_response", payload.get("tool_output", payload.get("error"))),
        payload=payload,
    )
