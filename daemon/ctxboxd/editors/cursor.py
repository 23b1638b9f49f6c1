"""Cursor."""

from collections.abc import Iterator

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    ToolOutput,
    as_strings,
    parse_if_json,
    value_at,
    with_text,
)
from ctxboxd.editors.registration import InstallTarget, Registration
from ctxboxd.editors.restrictions import OurCall, Restriction, denial, ignored_files
from ctxboxd.editors.settings import read_settings, require_readable


class Cursor(Editor):
    protected = (".cursor",)
    own_sandbox = "its agent's terminal has one by default, which `.cursor/sandbox.json` adjusts"
    credentials = (
        "~/.cursor/mcp.json", "~/.cursor/chats", "~/.cursor/projects", "~/.config/cursor/auth.json",
        "~/.config/Cursor", "~/Library/Application Support/Cursor",
    )  # fmt: skip
    can_approve = False
    # Some of Cursor's events are about one kind of tool and name no tool, so the event's name stands for it.
    phases = {
        "beforeshellexecution": "before",
        "beforereadfile": "before",
        "afterfileedit": "after",
        "beforesubmitprompt": "prompt",
    }
    tools = {
        "shell": "shell", "beforeshellexecution": "shell", "beforereadfile": "read", "strreplace": "edit",
        "delete": "edit", "afterfileedit": "edit",
    }  # fmt: skip

    def registrations(self, target: InstallTarget) -> list[Registration]:
        folder = f"{target.project or target.home}/.cursor"
        handler = {"command": target.handler["command"]}
        hooks = dict.fromkeys(
            ("preToolUse", "postToolUse", "postToolUseFailure", "sessionStart", "beforeSubmitPrompt", "preCompact"),
            handler,
        )
        return [
            Registration(f"{folder}/mcp.json", target.server),
            Registration(f"{folder}/hooks.json", hooks=hooks, required={"version": 1}),
        ]

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterator[Restriction]:
        files = (f"{instance.home}/.cursor/cli-config.json", f"{instance.root}/.cursor/cli.json")
        for file, content in require_readable(read_settings(files)).items():
            for rule in as_strings(value_at(content, "permissions", "deny")):
                yield from denial(rule, file)
        yield from ignored_files(f"{instance.root}/.cursorignore", call)

    def is_sender(self, payload: Json, env: dict[str, str]) -> bool:
        # Cursor also runs the hooks that were set up for Claude Code.
        return "cursor_version" in payload

    def adapted(self, event: Event) -> Event:
        return event._replace(response=parse_if_json(event.response)) if event.phase == "after" else event

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        return "replace" if event.tool == "mcp" and event.phase == "after" else "none"

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        if answer.deny:
            return {"permission": "deny", "user_message": answer.deny, "agent_message": answer.deny}
        reply: Json = {"additional_context": answer.context} if answer.context else {}
        if answer.output:
            reply["updated_mcp_tool_output"] = with_text(event.response, answer.output)
        return reply


EDITOR = Cursor()
