"""Codex CLI. Its events lack the exit code and the session's folder, so those are read from its transcript."""

import glob
import re
import time
from collections.abc import Collection

from ctxbox.saved import open_saved
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    ToolOutput,
    as_dict,
    as_int,
    as_strings,
    common_output,
    first_text,
    parse_if_json,
    value_at,
)
from ctxboxd.editors.registration import APPROVED_TOOLS, SERVER_NAME, AllowEntries, InstallTarget, Registration
from ctxboxd.editors.settings import SettingsFiles, read_settings, recent_entries, unreadable_rules, users_hooks
from ctxboxd.support.files import read_text_or_empty

_PRIVATE = "auth.json .credentials.json config.toml sessions archived_sessions history.jsonl"
_TRANSCRIPT = "sessions/*/*/*/rollout-*.jsonl"
_MAX_HEADER_BYTES = 1 << 20
# Codex writes its transcript in the background, so a call's entry can come a moment after the event.
_RETRY_SECONDS = (0, 0.02, 0.05, 0.15)
# How many characters of a result it shows to the model. In a script, an MCP result gets as many as the shell's.
_MAX_SHELL_SHOWN, _MAX_MCP_SHOWN = 40_000, 12_000
_TRUNCATED_FOR_MODEL = re.compile(r"Warning: truncated output \(original token count: \d+\)\n")
_TRUNCATED_IN_TRANSCRIPT = re.compile(
    r"\n\.\.\. (?:command output truncated for persistence|\d+ bytes omitted) \.\.\.\n"
)
_RULE = re.compile(r"prefix_rule\(.*?\)\s*(?=prefix_rule|#|\Z)", re.DOTALL)
_RESTRICTS = re.compile("""["'](forbidden|prompt)["']""")


def _user_folder(env: dict[str, str], home: str) -> str:
    return env.get("CODEX_HOME") or f"{home}/.codex"


def _folders(instance: EditorInstance) -> list[str]:
    return [_user_folder(instance.env, instance.home), f"{instance.root}/.codex"]


def _settings(instance: EditorInstance) -> SettingsFiles:
    return read_settings(f"{folder}/config.toml" for folder in _folders(instance))


def _transcript_entry(event: Event) -> Json:
    """Returns the transcript's entry for a command that has ended, or {} if there is none."""
    call = first_text(event.payload, "tool_use_id")
    if not call or not first_text(event.payload, "transcript_path"):
        return {}
    for pause in _RETRY_SECONDS:
        time.sleep(pause)
        for entry in recent_entries(event, _TRANSCRIPT, call):
            item = as_dict(value_at(entry, "payload", "item"))
            if item.get("id") == call and "exit_code" in item:
                return item
    return {}


def _is_in_script(event: Event) -> bool:
    """Returns whether the model called the tool from JavaScript, where a hook can only make the call throw."""
    return first_text(event.payload, "tool_use_id").startswith("exec-")


class Codex(Editor):
    protected = (".codex",)
    credentials = tuple(f"{folder}/{name}" for folder in ("~/.codex", "$CODEX_HOME") for name in _PRIVATE.split())
    next_step = "Start Codex, and trust the new hooks under /hooks. Until then it ignores them, your denies too."
    step_after_uninstall = "Check your other hooks under /hooks. One that has moved up must be trusted again."
    tools = {"apply_patch": "edit", "view_image": "read"}
    takes_advice_before = True
    confines_shell = True

    def registrations(self, target: InstallTarget) -> list[Registration]:
        folder = f"{target.project}/.codex" if target.project else _user_folder(target.env, target.home)
        # Without omit_tools_from, the default model has to search for our tools.
        server = {"tool_timeout_sec": 330, "omit_tools_from": ["deferred"], **target.server}
        tools = {tool: {"approval_mode": "approve"} for tool in APPROVED_TOOLS}
        allowed = (AllowEntries(("mcp_servers", SERVER_NAME, "tools"), tools),) if target.approved_in else ()
        hooks = target.hook_groups("PreToolUse", "PostToolUse", "SessionStart")
        return [
            Registration(f"{folder}/config.toml", server, "mcp_servers", allowed=allowed),
            Registration(f"{folder}/hooks.json", hooks=hooks),
        ]

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        found = ["its own sandbox, even a read-only one, and its approval policy"]
        found += unreadable_rules(_settings(instance))
        for folder in _folders(instance):
            found += users_hooks(read_settings([f"{folder}/hooks.json"]), "PreToolUse")
            for file in sorted(glob.glob(f"{glob.escape(folder)}/rules/*.rules")):
                rules = (" ".join(rule.split()) for rule in _RULE.findall(read_text_or_empty(file)))
                found += [f"{rule} ({file})" for rule in rules if _RESTRICTS.search(rule)]
        return found

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        server: Json = {}
        for content in _settings(instance).values():
            server |= as_dict(value_at(content, "mcp_servers", SERVER_NAME))
        if not server.get("enabled", True):
            return tools
        enabled = as_strings(server.get("enabled_tools", list(tools)))
        disabled = as_strings(server.get("disabled_tools"))
        return [tool for tool in tools if tool not in enabled or tool in disabled]

    def adapted(self, event: Event) -> Event:
        """Finds the session's folder. Codex's `cwd` is the call's own, and may be outside the project."""
        transcript = first_text(event.payload, "transcript_path")
        if event.tool != "shell" or (file := open_saved(transcript, _TRANSCRIPT)) is None:
            return event
        with file:
            header = parse_if_json(file.readline(_MAX_HEADER_BYTES).decode(errors="replace"))
        session_cwd = first_text(value_at(header, "payload"), "cwd")
        return event._replace(cwd=session_cwd, workdir=event.cwd) if session_cwd else event

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        if (output := common_output(event)) is None:
            return None
        if event.tool != "shell":
            max_shown = _MAX_SHELL_SHOWN if _is_in_script(event) else _MAX_MCP_SHOWN
            return output._replace(is_truncated=len(output.stdout) > max_shown)
        is_fragment = bool(_TRUNCATED_FOR_MODEL.match(output.stdout))
        is_truncated = is_fragment or len(output.stdout) > _MAX_SHELL_SHOWN
        entry = _transcript_entry(event)
        recorded = first_text(entry, "aggregated_output")
        if recorded and is_fragment:
            output = output._replace(stdout=recorded)
            is_fragment = bool(_TRUNCATED_IN_TRANSCRIPT.search(recorded))
        elif len(recorded) > len(output.stdout):
            # The model has been polling the command, and has had the rest already.
            is_fragment = True
        exit_code = as_int(entry.get("exit_code", output.exit_code))
        return output._replace(exit_code=exit_code, is_truncated=is_truncated, is_fragment=is_fragment)

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        if event.tool == "shell" and output.exit_code is None:
            # Replacing the result would remove its exit code, which the digest lacks.
            return "none" if output.is_fragment else "beside"
        return "beside" if _is_in_script(event) else "replace"

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        reply = super().render(event, answer._replace(output=""), instance)
        return reply | {"continue": False, "stopReason": answer.output} if answer.output else reply


EDITOR = Codex()
