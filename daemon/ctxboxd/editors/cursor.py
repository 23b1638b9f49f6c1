"""Cursor."""

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json, Surroundings, unwrapped
from ctxboxd.editors.outputs import Delivery, Output, in_shape_of
from ctxboxd.editors.registration import Registration, Site


class Cursor(Editor):
    protected = (".cursor",)
    credentials = (
        "~/.cursor/mcp.json",
        "~/.cursor/chats",
        "~/.cursor/projects",
        "~/.config/cursor/auth.json",
        "~/.config/Cursor",
        "~/Library/Application Support/Cursor",
    )
    can_approve = False
    moments = {"beforeshellexecution": "before", "beforereadfile": "before", "afterfileedit": "after"}
    tools = {
        "shell": "shell", "beforeshellexecution": "shell", "beforereadfile": "read", "strreplace": "edit",
        "delete": "edit", "afterfileedit": "edit",
    }  # fmt: skip

    def registrations(self, site: Site) -> list[Registration]:
        folder, handler = f"{site.project or site.home}/.cursor", {"command": site.handler["command"]}
        hooks = dict.fromkeys(("preToolUse", "postToolUse", "sessionStart", "preCompact"), handler)
        return [
            Registration(f"{folder}/mcp.json", ("mcpServers", site.server)),
            Registration(f"{folder}/hooks.json", hooks=hooks, required={"version": 1}),
        ]

    def sent(self, payload: Json, env: dict[str, str]) -> bool:
        """Cursor also runs the hooks that were set up for Claude Code."""
        return "cursor_version" in payload

    def adapted(self, event: Event) -> Event:
        return event._replace(response=unwrapped(event.response)) if event.moment == "after" else event

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        return "replace" if event.tool == "mcp" and event.moment == "after" else "none"

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        if answer.deny:
            return {"permission": "deny", "user_message": answer.deny, "agent_message": answer.deny}
        reply: Json = {"additional_context": answer.context} if answer.context else {}
        if answer.output:
            reply["updated_mcp_tool_output"] = in_shape_of(event.response, answer.output)
        return reply


EDITOR = Cursor()
