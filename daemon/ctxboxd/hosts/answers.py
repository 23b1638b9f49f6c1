"""What ctxbox has to say about an event, in each editor's format. No I/O.

No format here can say "allow": that would skip the editor's own prompts.
"""

from typing import Any, NamedTuple

from ctxboxd.digest.text import size_of
from ctxboxd.hosts.events import Event, Json, unwrapped


class Answer(NamedTuple):
    deny: str = ""
    # Text for the model to read.
    context: str = ""
    # What the model gets in place of a tool's output.
    output: str = ""


def takes_advice_before(host: str) -> bool:
    """Elsewhere a hint can only follow the call."""
    return host in ("claude-code", "vscode")


def replaces_output(host: str, event: Event) -> bool:
    return host != "vscode" and (host != "cursor" or event.tool == "mcp")


def would_show_whole(host: str, event: Event, text: str) -> bool:
    """Whether the editor, with its default settings, passes this much of a tool's output to the model."""
    if host == "opencode":
        return size_of(text) <= 50 * 1024 and text.count("\n") < 2000
    if host == "claude-code":
        # It cuts a longer result before the hook sees it, and then names the file that has the rest.
        was_cut = isinstance(event.response, dict) and "persistedOutputPath" in event.response
        return not was_cut and len(text) <= (30_000 if event.tool == "shell" else 50_000)
    return len(text) <= 40_000


def _in_shape_of(response: Any, text: str) -> Any:
    blocks = [{"type": "text", "text": text}]
    if not isinstance(response, dict):
        return blocks if isinstance(response, list) else text
    if "stdout" in response:
        return {"interrupted": False, "isImage": False, **response, "stdout": text, "stderr": ""}
    kept = {key: value for key, value in response.items() if key != "structuredContent"}
    return kept | {"content": blocks}


def _for_cursor(event: Event, answer: Answer) -> Json:
    if answer.deny:
        return {"permission": "deny", "user_message": answer.deny, "agent_message": answer.deny}
    reply: Json = {"additional_context": answer.context} if answer.context else {}
    if answer.output:
        reply["updated_mcp_tool_output"] = _in_shape_of(unwrapped(event.response), answer.output)
    return reply


def render(host: str, event: Event, answer: Answer) -> Json:
    if host == "opencode":
        return {key: value for key, value in answer._asdict().items() if value}
    if host == "cursor":
        return _for_cursor(event, answer)
    if host == "gemini" and (answer.deny or answer.output):
        return {"decision": "deny", "reason": answer.deny or f"{answer.output}\n{answer.context}".strip()}
    if host == "codex" and answer.output:
        return {"decision": "block", "reason": f"{answer.output}\n{answer.context}".strip()}
    specific: Json = {"additionalContext": answer.context} if answer.context else {}
    if answer.deny:
        specific = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
    elif answer.output:
        specific["updatedToolOutput"] = _in_shape_of(event.response, answer.output)
    return {"hookSpecificOutput": {"hookEventName": event.name, **specific}} if specific else {}
