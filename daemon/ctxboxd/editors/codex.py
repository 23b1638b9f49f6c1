"""Codex CLI. Its events lack the exit code and the session's folder, so those are read from its transcript."""

import ast
import glob
import os
import re
import time
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

from ctxbox.saved import open_saved
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Printed,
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
from ctxboxd.editors.restrictions import Effect, OurCall, Restriction, path_pattern, with_arguments
from ctxboxd.editors.settings import (
    SettingsFiles,
    read_settings,
    recent_entries,
    require_readable,
    unreadable_rules,
    users_hooks,
)
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_text_or_empty

_PRIVATE = "auth.json .credentials.json config.toml sessions archived_sessions history.jsonl"
_TRANSCRIPT = "sessions/*/*/*/rollout-*.jsonl"
_MAX_HEADER_BYTES = 1 << 20
# Codex writes its transcript in the background, so a call's entry can come a moment after the event.
_RETRY_SECONDS = (0, 0.02, 0.05, 0.15)
# How many characters of a result it shows to the model. In a script, an MCP result gets as many as the shell's.
_MAX_SHELL_SHOWN, _MAX_MCP_SHOWN = 40_000, 12_000
# What it shows of a command's output to a model that calls its tools directly.
_MAX_DIRECT_SHOWN = 10_000
_TRUNCATED_FOR_MODEL = re.compile(r"Warning: truncated output \(original token count: \d+\)\n")
_TRUNCATED_IN_TRANSCRIPT = re.compile(
    r"\n\.\.\. (?:command output truncated for persistence|\d+ bytes omitted) \.\.\.\n"
)
_EFFECTS: dict[str, Effect] = {"forbidden": "deny", "prompt": "ask"}


def _user_folder(env: dict[str, str], home: str) -> str:
    return env.get("CODEX_HOME") or f"{home}/.codex"


def _folders(instance: EditorInstance) -> list[str]:
    return [_user_folder(instance.env, instance.home), f"{instance.root}/.codex"]


def _settings(instance: EditorInstance) -> SettingsFiles:
    return read_settings(f"{folder}/config.toml" for folder in _folders(instance))


def _rule_files(instance: EditorInstance) -> list[str]:
    return [file for folder in _folders(instance) for file in sorted(glob.glob(f"{glob.escape(folder)}/rules/*.rules"))]


def _command_restrictions(file: str) -> Iterator[Restriction]:
    """Yields a file's rules that forbid a command or ask about it. They are in Starlark, which Python can parse."""
    try:
        nodes = list(ast.walk(ast.parse(read_text_or_empty(file))))
        names = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}

        def value_of(node: ast.expr) -> Any:
            if isinstance(node, ast.List):
                return [value_of(item) for item in node.elts]
            return value_of(names[node.id]) if isinstance(node, ast.Name) else ast.literal_eval(node)

        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "prefix_rule":
                given = dict(zip(("pattern", "decision"), node.args, strict=False))
                given |= {each.arg or "": each.value for each in node.keywords}
                if "decision" in given and (effect := _EFFECTS.get(value_of(given["decision"]))):
                    words = (word if isinstance(word, list) else [word] for word in value_of(given["pattern"]))
                    yield Restriction(effect, "Bash", file, with_arguments(map(" ".join, product(*words))))
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError):
        raise Refusal(
            f"The editor's rules in {file} can't be read, so nothing was done. Spell out each rule's pattern and "
            "decision there, or set policy.inherit = false."
        ) from None


def _path_restrictions(settings: SettingsFiles) -> Iterator[Restriction]:
    """Yields the paths that the chosen permission profile closes."""
    chosen = next(filter(None, (first_text(each, "default_permissions") for each in reversed(settings.values()))), "")
    for file, content in settings.items():
        for base, entry in as_dict(value_at(content, "permissions", chosen, "filesystem")).items():
            for path, access in entry.items() if isinstance(entry, dict) else [("", entry)]:
                is_in_project = base in (":workspace_roots", ":project_roots")
                if access in ("deny", "none") and (is_in_project or base.startswith(("/", "~/"))):
                    pattern = path_pattern(os.path.join("." if is_in_project else base, path))
                    yield Restriction("deny", "Read", file, (pattern,))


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


def _is_in_script(call_id: str) -> bool:
    """Returns whether the model called the tool from JavaScript, where a hook can only make the call throw."""
    return call_id.startswith("exec-")


class Codex(Editor):
    protected = (".codex",)
    own_sandbox = "`sandbox_mode` in its config.toml, or `codex --sandbox workspace-write`"
    credentials = tuple(f"{folder}/{name}" for folder in ("~/.codex", "$CODEX_HOME") for name in _PRIVATE.split())
    next_step = "Start Codex, and trust the new hooks under /hooks. Until then it ignores them, your denies too."
    step_after_uninstall = "Check your other hooks under /hooks. One that has moved up must be trusted again."
    call_id_key = "callId"
    tools = {"apply_patch": "edit", "view_image": "read"}
    takes_advice_before = True
    confines_shell = True
    # Codex defers all of a server's tools or none, and never asks for a list that has changed.
    first_tools, defers_tools = (), True

    def registrations(self, target: InstallTarget) -> list[Registration]:
        folder = f"{target.project}/.codex" if target.project else _user_folder(target.env, target.home)
        server, former = {"tool_timeout_sec": 330, **target.server}, {"omit_tools_from": ["deferred"]}
        tools = {tool: {"approval_mode": "approve"} for tool in APPROVED_TOOLS}
        allowed = (AllowEntries(("mcp_servers", SERVER_NAME, "tools"), tools),) if target.approved_in else ()
        hooks = target.hook_groups("PreToolUse", "PostToolUse", "SessionStart", "UserPromptSubmit")
        return [
            Registration(f"{folder}/config.toml", server, "mcp_servers", former, allowed=allowed),
            Registration(f"{folder}/hooks.json", hooks=hooks),
        ]

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterator[Restriction]:
        yield from _path_restrictions(require_readable(_settings(instance)))
        for file in _rule_files(instance):
            yield from _command_restrictions(file)

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        found = ["its own sandbox, even a read-only one, and its approval policy"]
        found += unreadable_rules(_settings(instance))
        for folder in _folders(instance):
            found += users_hooks(read_settings([f"{folder}/hooks.json"]), "PreToolUse")
        return found if inherits else [*found, *(f"those in {file}" for file in _rule_files(instance))]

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
            max_shown = _MAX_SHELL_SHOWN if _is_in_script(event.call_id) else _MAX_MCP_SHOWN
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

    def shown_bytes(self, printed: Printed) -> int:
        if _is_in_script(printed.call_id):
            return min(printed.size, _MAX_SHELL_SHOWN)
        return min(printed.size, _MAX_MCP_SHOWN if printed.is_mcp else _MAX_DIRECT_SHOWN)

    def may_load_all_tools(self, event: Event) -> bool:
        return event.tool in ("shell", "ours") and not _is_in_script(event.call_id)

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        if event.tool == "shell" and output.exit_code is None:
            # Replacing the result would remove its exit code, which the digest lacks.
            return "none" if output.is_fragment else "beside"
        return "beside" if _is_in_script(event.call_id) else "replace"

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        reply = super().render(event, answer._replace(output=""), instance)
        return reply | {"continue": False, "stopReason": answer.output} if answer.output else reply


EDITOR = Codex()
