"""GitHub Copilot CLI."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Printed,
    SavedOutput,
    ToolOutput,
    as_strings,
    common_output,
    first_text,
    value_at,
)
from ctxboxd.editors.processes import editor_command
from ctxboxd.editors.registration import APPROVED_TOOLS, SERVER_NAME, AllowEntries, InstallTarget, Registration
from ctxboxd.editors.restrictions import OurCall, Restriction, denial
from ctxboxd.editors.settings import flag_values, read_settings, require_readable, users_hooks
from ctxboxd.support.text import size_of

_PRIVATE = "config.json mcp-config.json mcp-oauth-config session-state session-store.db session-store.db-wal logs"
_EVENTS = ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "PreCompact")
# The deny rule that it amounts to if one of these tools is left out.
_RULE_OF = {"bash": "shell", "view": "read", "edit": "write", "web_fetch": "url"}
# It shows an output of up to this many bytes, and a preview of a longer one.
_MAX_SHOWN, _PREVIEW = 20_480, 900
_TOO_LARGE = re.compile(r"Output too large to read at once \(.{,20}\)\. Saved to: (/.+)\n")
_COMPACTED = re.compile(r"Shell output was automatically compacted\..{,80} Original at (/.+?\.txt)")
# Each notice that begins a shortened output, with the pattern of the files that it may name.
_SAVED_FILES = {_TOO_LARGE: "*-copilot-tool-output-*.txt", _COMPACTED: "original-output-*.txt"}
_SHELL_TRAILER = re.compile(r"\n?(<shellId: [^\n]* completed with exit code (-?\d{1,10})>)\Z")


def _user_folder(env: dict[str, str], home: str) -> str:
    return env.get("COPILOT_HOME") or f"{home}/.copilot"


def _setting(file: str, *path: str) -> Any:
    return value_at(read_settings([file]), file, *path)


class Copilot(Editor):
    protected = (".github/hooks", ".github/mcp.json", ".github/copilot")
    own_sandbox = "`/sandbox` in a session"
    credentials = tuple(f"{folder}/{name}" for folder in ("~/.copilot", "$COPILOT_HOME") for name in _PRIVATE.split())
    next_step = "Start a new session. A project's own hooks and servers load once you trust its folder."
    tools = {"read_bash": "shell", "write_bash": "shell", "create": "edit"}
    takes_advice_before = True
    keeps_introduction = False

    def registrations(self, target: InstallTarget) -> list[Registration]:
        user_folder = _user_folder(target.env, target.home)
        folder = f"{target.project}/.github" if target.project else user_folder
        servers_file = "mcp.json" if target.project else "mcp-config.json"
        server = {"type": "stdio", **target.server, "tools": ["*"], "deferTools": "never", "timeout": 330_000}
        hooks = dict.fromkeys(_EVENTS, target.handler)
        found = [
            Registration(f"{folder}/{servers_file}", server),
            # VS Code's hooks are in the same folder, as ctxbox.json.
            Registration(f"{folder}/hooks/ctxbox-cli.json", hooks=hooks, required={"version": 1}),
        ]
        tools = [{"kind": "mcp", "serverName": SERVER_NAME, "toolName": tool} for tool in APPROVED_TOOLS]
        projects = filter(None, target.approved_in)
        allowed = tuple(AllowEntries(("locations", project, "tool_approvals"), tools) for project in projects)
        if allowed:
            found.append(Registration(f"{user_folder}/permissions-config.json", allowed=allowed))
        return found

    def approval_scope(self, project: str, is_for_project: bool) -> str:
        # Copilot keeps approvals for one repository at a time.
        return project

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterator[Restriction]:
        words, _ = editor_command(instance.parent)
        # A rule may have spaces in its parentheses.
        rules = re.findall(r"[\w-]+(?:\([^)]*\))?", " ".join(flag_values(words, "--deny-tool")))
        rules += (f"url({url})" for url in flag_values(words, "--deny-url"))
        rules += (_RULE_OF[tool] for tool in flag_values(words, "--excluded-tools") if tool in _RULE_OF)
        for rule in rules:
            yield from denial(rule, "Copilot's command line")
        folder = _user_folder(instance.env, instance.home)
        for file, content in require_readable(read_settings([f"{folder}/settings.json"])).items():
            for url in as_strings(value_at(content, "deniedUrls")):
                yield from denial(f"url({url})", file)

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        user_folder = _user_folder(instance.env, instance.home)
        folders = (user_folder, f"{instance.root}/.github")
        hooks = read_settings(file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/hooks/*.json"))
        settings = f"{user_folder}/settings.json"
        return [
            "its plan mode, and its prompt for paths outside the project",
            *users_hooks(hooks, "PreToolUse"),
            *users_hooks(hooks, "preToolUse"),
            *(f"deniedUrls {url} ({settings})" for url in as_strings(_setting(settings, "deniedUrls")) if not inherits),
        ]

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        words, _ = editor_command(instance.parent)
        if SERVER_NAME in flag_values(words, "--disable-mcp-server"):
            return tools
        file = f"{_user_folder(instance.env, instance.home)}/mcp-config.json"
        listed = _setting(file, "mcpServers", SERVER_NAME, "tools")
        if listed is None or "*" in as_strings(listed):
            return ()
        return set(tools) - set(as_strings(listed))

    def is_sender(self, payload: Json, env: dict[str, str]) -> bool:
        # Copilot also runs VS Code's hooks and Claude Code's. The variable alone proves nothing, since another
        # editor that was started from Copilot's shell has it too.
        transcript = first_text(payload, "transcript_path")
        return "COPILOT_CLI" in env and "timestamp" in payload and (not transcript or "/session-state/" in transcript)

    def adapted(self, event: Event) -> Event:
        result = value_at(event.payload, "tool_result", "text_result_for_llm")
        # Copilot names a server's tool SERVER-TOOL, and none of its own tools has a hyphen.
        tool = "mcp" if event.tool == "other" and "-" in event.tool_name else event.tool
        is_partial = event.is_partial or bool(value_at(event.payload, "tool_input", "view_range"))
        is_background = value_at(event.payload, "tool_input", "mode") in ("async", "background", "detached")
        return event._replace(
            tool=tool, is_partial=is_partial, response=result or event.response, is_background=is_background
        )

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        if (output := common_output(event)) is None:
            return None
        if event.tool == "shell" and event.phase == "after":
            if not (trailer := _SHELL_TRAILER.search(output.stdout[-300:])):
                return None  # The command is still running, and the model must be told so.
            stdout = output.stdout.removesuffix(trailer[0])
            output = output._replace(stdout=stdout, exit_code=int(trailer[2]), remarks=trailer[1])
        for notice, file_pattern in _SAVED_FILES.items():
            if found := notice.match(output.stdout):
                # The agent may read the temporary folder without asking, so a file there reveals nothing new.
                temporary = glob.escape(os.path.realpath(instance.env.get("TMPDIR") or "/tmp"))
                path = os.path.realpath(found[1].replace("\0", ""))
                output = output._replace(cut_to=size_of(output.stdout))
                return output.saved_in(SavedOutput(path, f"{temporary}/{file_pattern}"))
        return output

    def shown_bytes(self, printed: Printed) -> int:
        return printed.size if printed.size <= _MAX_SHOWN else _PREVIEW

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        reply: Json = {"additionalContext": answer.context} if answer.context else {}
        if answer.deny:
            reply = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
        # VS Code loads this editor's hook file too. Its events name a transcript, and it reads the nested form.
        if answer.deny or "transcript_path" in event.payload:
            reply |= super().render(event, answer._replace(output=""), instance)
        if answer.output:
            reply["modifiedResult"] = {"resultType": "success", "textResultForLlm": answer.output}
        return reply


EDITOR = Copilot()
