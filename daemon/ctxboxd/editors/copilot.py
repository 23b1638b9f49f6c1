"""GitHub Copilot CLI."""

import glob
import os
import re
from collections.abc import Collection

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json, Surroundings, text_at, texts_of, value_at
from ctxboxd.editors.outputs import Output, Saved, plain_output
from ctxboxd.editors.registration import APPROVED_TOOLS, NAME, Allowed, Registration, Site
from ctxboxd.editors.settings import flag_values, settings_in, users_hooks
from ctxboxd.support.processes import editors_invocation

_PRIVATE = (
    "config.json mcp-config.json mcp-oauth-config session-state session-store.db session-store.db-wal logs"
)
_EVENTS = ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PreCompact")
# The notices with which it begins a shortened output, and the files that they may name.
_SAVED = {
    re.compile(
        r"Output too large to read at once \(.{,20}\)\. Saved to: (/.+)\n"
    ): "*-copilot-tool-output-*.txt",
    re.compile(
        r"Shell output was automatically compacted\..{,80} Original at (/.+?\.txt)"
    ): "original-output-*.txt",
}
_ENDED = re.compile(r"\n?(<shellId: [^\n]* completed with exit code (-?\d{1,10})>)\Z")


def _folder(env: dict[str, str], home: str) -> str:
    return env.get("COPILOT_HOME") or f"{home}/.copilot"


class Copilot(Editor):
    protected = (".github/hooks", ".github/mcp.json", ".github/copilot")
    credentials = tuple(
        f"{folder}/{name}" for folder in ("~/.copilot", "$COPILOT_HOME") for name in _PRIVATE.split()
    )
    next_step = "Start a new session. A project's own hooks and servers load once you trust its folder."
    tools = {"read_bash": "shell"}
    takes_advice_before = True
    keeps_opening = False

    def registrations(self, site: Site) -> list[Registration]:
        users = _folder(site.env, site.home)
        folder = f"{site.project}/.github" if site.project else users
        server = {"type": "stdio", **site.server, "tools": ["*"], "deferTools": "never", "timeout": 330_000}
        tools = [{"kind": "mcp", "serverName": NAME, "toolName": tool} for tool in APPROVED_TOOLS]
        allowed = tuple(
            Allowed(("locations", place, "tool_approvals"), tools) for place in site.approved_in if place
        )
        hooks = dict.fromkeys(_EVENTS, site.handler)
        return [
            Registration(f"{folder}/{'mcp' if site.project else 'mcp-config'}.json", ("mcpServers", server)),
            # VS Code's hooks are in the same folder, as ctxbox.json.
            Registration(f"{folder}/hooks/{NAME}-cli.json", hooks=hooks, required={"version": 1}),
            *([Registration(f"{users}/permissions-config.json", allowed=allowed)] if allowed else []),
        ]

    def approval_place(self, project: str, is_for_project: bool) -> str:
        """It keeps approvals for one repository at a time."""
        return project

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        file = f"{_folder(around.env, around.home)}/settings.json"
        urls = texts_of(value_at(settings_in([file]).get(file), "deniedUrls"))
        general = "its plan mode, and its prompt for paths outside the project"
        folders = (_folder(around.env, around.home), f"{around.root}/.github")
        hooks = settings_in(
            file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/hooks/*.json")
        )
        found = [general, *users_hooks(hooks, "PreToolUse"), *users_hooks(hooks, "preToolUse")]
        return [*found, *(f"deniedUrls {url} ({file})" for url in urls)]

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        if NAME in flag_values(editors_invocation(around.parent).words, "--disable-mcp-server"):
            return tools
        file = f"{_folder(around.env, around.home)}/mcp-config.json"
        listed = value_at(settings_in([file]).get(file), "mcpServers", NAME, "tools")
        return () if listed is None or "*" in texts_of(listed) else set(tools) - set(texts_of(listed))

    def sent(self, payload: Json, env: dict[str, str]) -> bool:
        """It also runs VS Code's hooks and Claude Code's. An editor started from its shell has the variable too."""
        transcript = text_at(payload, "transcript_path")
        return (
            "COPILOT_CLI" in env
            and "timestamp" in payload
            and (not transcript or "/session-state/" in transcript)
        )

    def adapted(self, event: Event) -> Event:
        result = value_at(event.payload, "tool_result", "text_result_for_llm")
        # It names a server's tool SERVER-TOOL, and none of its own has a hyphen.
        tool = "mcp" if event.tool == "other" and "-" in event.tool_name else event.tool
        is_partial = event.is_partial or bool(value_at(event.payload, "tool_input", "view_range"))
        return event._replace(tool=tool, is_partial=is_partial, response=result or event.response)

    def output(self, event: Event, around: Surroundings) -> Output | None:
        if (output := plain_output(event)) is None:
            return None
        if event.tool == "shell" and event.moment == "after":
            if not (ended := _ENDED.search(output.stdout[-300:])):
                return None  # The command is still running, and the model must be told so.
            stdout = output.stdout.removesuffix(ended[0])
            output = output._replace(stdout=stdout, exit_code=int(ended[2]), remarks=ended[1])
        for pattern, name in _SAVED.items():
            if notice := pattern.match(output.stdout):
                # The agent may read the temporary folder without asking.
                temporary = glob.escape(os.path.realpath(around.env.get("TMPDIR") or "/tmp"))
                saved = Saved(os.path.realpath(notice[1].replace("\0", "")), f"{temporary}/{name}")
                return output._replace(is_cut=True, is_fragment=True, saved=saved)
        return output

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        reply: Json = {"additionalContext": answer.context} if answer.context else {}
        if answer.deny:
            reply = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
        # VS Code loads this editor's hook file too. It names a transcript, and reads the nested form.
        if answer.deny or "transcript_path" in event.payload:
            reply |= super().render(event, answer._replace(output=""), around)
        if answer.output:
            reply["modifiedResult"] = {"resultType": "success", "textResultForLlm": answer.output}
        return reply


EDITOR = Copilot()
