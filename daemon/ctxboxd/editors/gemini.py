"""Gemini CLI.

Its events mention neither a subagent nor a real compaction, so those are read from its transcript.

A hook can replace a result only with an error, or with the result of another tool call: a "tail call". So ctxbox
writes a digest to the editor's temporary folder, where reading needs no approval, and asks for a tail call of
`read_file`. The file ends in .txt. If the read never happens, the file gets the suffix .missed, and once its
digest has been passed on with a later event, .told.
"""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from ctxbox.saved import matches_tail, open_saved
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Printed,
    ToolOutput,
    as_list,
    as_strings,
    content_text,
    first_text,
    parse_if_json,
    value_at,
)
from ctxboxd.editors.gemini_rules import asks_about_all, restrictions, rules_in
from ctxboxd.editors.processes import editor_command
from ctxboxd.editors.registration import APPROVED_TOOLS, HOOK_SECONDS, SERVER_NAME, InstallTarget, Registration
from ctxboxd.editors.restrictions import OurCall, Restriction, ignored_files
from ctxboxd.editors.settings import (
    SettingsFiles,
    flag_values,
    read_settings,
    recent_entries,
    require_readable,
    unreadable_rules,
    users_hooks,
)
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import expand_home, write_atomically
from ctxboxd.support.text import printable, shorten

_SYSTEM_FOLDERS = ("/etc/gemini-cli", "/Library/Application Support/GeminiCli")
_TRANSCRIPT = ".gemini/tmp/*/chats/session-*.json*"
_MAX_SHOWN = 40_000
_YOLO = {"-y", "--yolo", "yolo"}
_DIGEST_FILES = ".gemini/tmp/*/ctxbox-*"
# The editor wraps each part of a result in this tag, and escapes the closing tag within.
_OPENING_TAG = re.compile(r"<untrusted_context[^>\n]{,100}>")
_CLOSING_TAG = "</untrusted_context>"
_SHELL_TRAILER = re.compile(
    r"(?:\nExit Code: (?P<code>-?\d{1,10}))?(?P<signal>\nSignal: \w+)?"
    r"(?P<background>\nBackground PIDs: [\d, ]+)?\nProcess Group PGID: \d+\Z"
)
# Plan mode is left out, so that it stays read-only. The lowest priority lets any rule of the user's win.
_POLICY = f"""# Written by `ctxbox install gemini --approve`. `ctxbox uninstall gemini` removes it.
[[rule]]
mcpName = "{SERVER_NAME}"
toolName = {json.dumps(APPROVED_TOOLS)}
decision = "allow"
priority = 1
modes = ["default", "autoEdit"]
"""


# What the editor's settings, policies and flags allow.


def _user_folder(env: dict[str, str], home: str) -> str:
    return f"{env.get('GEMINI_CLI_HOME') or home}/.gemini"


def _settings(instance: EditorInstance) -> SettingsFiles:
    folders = (_user_folder(instance.env, instance.home), f"{instance.root}/.gemini", *_SYSTEM_FOLDERS)
    policies = (file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/policies/*.toml"))
    return read_settings([*(f"{folder}/settings.json" for folder in folders), *sorted(policies)])


def _decisions(settings: SettingsFiles, tool: str, server: str = "") -> set[str]:
    """Returns the decisions of all rules that may cover a tool. Without `server`, the tool is the editor's own."""
    found = set()
    for _, rule in rules_in(settings):
        names = as_strings(rule.get("toolName")) or [first_text(rule, "toolName") or "*"]
        rules_server = first_text(rule, "mcpName")
        full_name = f"mcp_{server}_{tool}" if server and not rules_server else tool
        covers_server = not rules_server or (server and fnmatchcase(server, rules_server))
        if covers_server and any(fnmatchcase(full_name, name) for name in names):
            found.add(first_text(rule, "decision"))
    return found


def _command_line(instance: EditorInstance) -> list[str]:
    """Returns the editor's command line with each --flag=value split, or [] if something else started the hook."""
    words, has_terminal = editor_command(instance.parent)
    script = next((word for word in words[1:] if not word.startswith("-")), "")
    if not any(os.path.basename(word).startswith("gemini") for word in (*words[:1], script)):
        return []
    parts = []
    for word in words:
        parts += word.split("=", 1) if word.startswith("--") else [word]
    # Without a terminal the editor behaves as with -p, unless another editor drives it.
    if not has_terminal and not any(part.endswith("-acp") for part in parts):
        parts.append("-p")
    return parts


def _may_read_files(instance: EditorInstance) -> bool:
    """Returns whether `read_file` is sure to run without a prompt."""
    if {"--policy", "--admin-policy"} & set(_command_line(instance)):
        return False
    settings = _settings(instance)
    for content in settings.values():
        if value_at(content, "policyPaths") or value_at(content, "adminPolicyPaths"):
            return False
        core_tools = value_at(content, "tools", "core")
        if core_tools is not None and "read_file" not in as_strings(core_tools):
            return False
    return _decisions(settings, "read_file") <= {"allow"}


def _is_server_disabled(settings: SettingsFiles, words: list[str]) -> bool:
    allowlists = [flag_values(words, "--allowed-mcp-server-names")]
    allowlists += [as_strings(value_at(content, "mcp", "allowed")) for content in settings.values()]
    return (
        any(names and SERVER_NAME not in names for names in allowlists)
        or any(SERVER_NAME in as_strings(value_at(each, "mcp", "excluded")) for each in settings.values())
        or "plan" in flag_values(words, "--approval-mode")
    )


# Delivering a digest by a tail call.


def _digest_prefix(event: Event) -> str:
    """Returns the start of the paths of this session's digests, or "" if the event names no real transcript."""
    transcript = os.path.realpath(first_text(event.payload, "transcript_path"))
    if not matches_tail(transcript, _TRANSCRIPT):
        return ""
    return f"{transcript.rsplit('/', 2)[0]}/ctxbox-{event.session.replace('/', '')[:36]}"


def _digest_files(event: Event, suffix: str) -> list[str]:
    prefix = _digest_prefix(event)
    return glob.glob(f"{glob.escape(prefix)}-*.{suffix}") if prefix else []


def _can_tail_call(event: Event, instance: EditorInstance) -> bool:
    # A subagent may have no tool that reads files.
    if event.is_subagent or value_at(event.response, "error"):
        return False
    # If one digest didn't arrive, some rule or hook of the user's forbids the read.
    if _digest_files(event, "missed") or _digest_files(event, "told"):
        return False
    return os.access(os.path.dirname(_digest_prefix(event)), os.W_OK) and _may_read_files(instance)


def _is_our_tail_call(event: Event) -> bool:
    reads_digest = any(matches_tail(path, _DIGEST_FILES) for path in event.paths)
    return reads_digest and "original_request_name" in event.payload


# Reading events.


def _is_subagent_running(event: Event) -> bool:
    """Returns whether a subagent's transcript is newer than its parent's, which stands still meanwhile."""
    transcript = first_text(event.payload, "transcript_path")
    others = glob.iglob(glob.escape(f"{os.path.dirname(transcript)}/{event.session}") + "/*.jsonl")
    try:
        parent_time = os.stat(transcript).st_mtime_ns
        return any(os.stat(other).st_mtime_ns > parent_time for other in others)
    except OSError:
        return False  # The event can name any path, or none.


def _without_tags(text: str) -> str:
    *parts, rest = text.split(f"\n{_CLOSING_TAG}")
    return "".join(re.sub(rf"\A(\n?){_OPENING_TAG.pattern}\n", r"\1", part) for part in parts) + rest


def _shell_output(output: ToolOutput, displayed: str) -> ToolOutput | None:
    """Removes the editor's lines around a command's output. `displayed` shows where the command's own end."""
    text = output.stdout
    printed_end = len(f"Output: {displayed}") if text.startswith(f"Output: {displayed}\n") else 0
    trailer = _SHELL_TRAILER.search(text, max(printed_end, len(text) - 2000))
    if not text.startswith("Output: ") or not trailer:
        # The editor uses other words for a command that timed out or went to the background.
        return None if text.startswith("Command ") else output
    # A last line that begins with "Error: " stays, as it is far more often the command's than the editor's.
    stdout = text[len("Output: ") : trailer.start()]
    remarks = f"{trailer['signal'] or ''}{trailer['background'] or ''}".strip()
    output = output._replace(stdout="" if stdout == "(empty)" else stdout, remarks=remarks)
    if trailer["signal"] and not trailer["code"]:
        return output._replace(exit_code=None, fault="ended by a signal")
    return output._replace(exit_code=int(trailer["code"] or 0), fault="")


def _mcp_error(text: str) -> str:
    """Returns an MCP server's own error text, which the editor reports inside one line of JSON."""
    if not (parts := as_list(parse_if_json(text.partition(" with response: ")[2]))):
        return text
    return content_text(value_at(parts[0], "functionResponse", "response", "content")) or text


class Gemini(Editor):
    protected = (".gemini",)
    own_sandbox = "`tools.sandbox` in its settings, or `gemini --sandbox`"
    credentials = tuple(
        f"~/.gemini/{name}" for name in "oauth_creds.json mcp-oauth-tokens.json .env settings.json tmp history".split()
    )
    next_step = "Restart it, in a folder that you have trusted there. `gemini -p` offers only approved tools."
    keeps_introduction = False
    # Gemini can't defer a tool, and adds an argument of its own with a long description to each.
    first_tools, bytes_around_tool = ("ctx_execute", "ctx_read", "ctx_undo"), 275
    phases = {"beforeagent": "prompt", "beforetool": "before", "aftertool": "after", "precompress": "compact"}
    tools = {
        "run_shell_command": "shell", "read_file": "read", "write_file": "edit", "replace": "edit",
        "web_fetch": "fetch", "grep_search": "search",
    }  # fmt: skip

    def registrations(self, target: InstallTarget) -> list[Registration]:
        events = ("BeforeTool", "AfterTool", "SessionStart", "BeforeAgent", "PreCompress")
        hooks = target.hook_groups(*events, name=SERVER_NAME, timeout=HOOK_SECONDS * 1000)
        user_folder = _user_folder(target.env, target.home)
        folder = f"{target.project}/.gemini" if target.project else user_folder
        settings = Registration(f"{folder}/settings.json", target.server, hooks=hooks)
        policy = Registration(f"{user_folder}/policies/ctxbox.toml", script=_POLICY, is_approval=True)
        return [settings, policy] if target.approved_in else [settings]

    def approval_scope(self, project: str, is_for_project: bool) -> str:
        # Gemini ignores a project's policy files.
        return ""

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterator[Restriction]:
        words = _command_line(instance)
        settings = _settings(instance)
        named = flag_values(words, "--policy", "--admin-policy")
        for content in settings.values():
            named += [*as_strings(value_at(content, "policyPaths")), *as_strings(value_at(content, "adminPolicyPaths"))]
        for path in (os.path.join(instance.root, expand_home(each, instance.home)) for each in named):
            settings |= read_settings(
                sorted(glob.glob(f"{glob.escape(path)}/*.toml")) if os.path.isdir(path) else [path]
            )
        yield from restrictions(require_readable(settings), call, is_yolo=bool(_YOLO & set(words)))
        yield from ignored_files(f"{instance.root}/.geminiignore", call)

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        settings = _settings(instance)
        found = [*unreadable_rules(settings), *users_hooks(settings, "BeforeTool")]
        for file, rule in rules_in(settings):
            if rule.get("decision") != "allow" and "mcpName" not in rule and (not inherits or asks_about_all(rule)):
                keys = ("decision", "toolName", "commandPrefix", "commandRegex", "argsPattern")
                found.append(f"{' '.join(str(rule[key]) for key in keys if key in rule)} ({file})")
        for file, content in settings.items():
            if value_at(content, "tools", "sandbox") or value_at(content, "security", "toolSandboxing"):
                found.append(f"its own sandbox ({file})")
            if not inherits and (core := as_strings(value_at(content, "tools", "core"))):
                found.append(f"tools.core, which allows only {', '.join(core)} ({file})")
        return found

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        settings = _settings(instance)
        words = _command_line(instance)
        if _is_server_disabled(settings, words):
            return tools
        servers = [value_at(content, "mcpServers", SERVER_NAME) for content in settings.values()]
        is_trusted = _YOLO & set(words) or any(value_at(each, "trust") for each in servers)
        # When the editor can't ask, it hides each tool that it would have to ask about.
        hides_unapproved = {"-p", "--prompt"} & set(words) and not is_trusted

        def is_hidden(tool: str) -> bool:
            for server in servers:
                included = as_strings(value_at(server, "includeTools"))
                if tool in as_strings(value_at(server, "excludeTools")) or (included and tool not in included):
                    return True
            decisions = _decisions(settings, tool, SERVER_NAME)
            is_approved = "allow" in decisions or any(f"mcp_{SERVER_NAME}_{tool}" in word for word in words)
            return "deny" in decisions or bool(hides_unapproved and not is_approved)

        return list(filter(is_hidden, tools))

    def adapted(self, event: Event) -> Event:
        # The editor announces an automatic compaction before every request, whether or not one follows.
        is_false_compaction = event.phase == "compact" and event.payload.get("trigger") == "auto"
        if is_false_compaction or _is_our_tail_call(event):
            return event._replace(phase="other")
        return event if event.tool == "other" else event._replace(is_subagent=_is_subagent_running(event))

    def last_compaction(self, event: Event) -> str:
        mark = "<state_snapshot>"
        for entry in recent_entries(event, _TRANSCRIPT, mark):
            if value_at(entry, "type") == "user" and mark in (content_text(entry.get("content")) or ""):
                return first_text(entry, "id")
        return ""

    def track(self, event: Event, instance: EditorInstance, wants_output: bool) -> str:
        missed = []
        # The hooks of parallel calls may get to a file first.
        with logging_failure("tidying Gemini's digest files", expected=(FileNotFoundError,)):
            if _is_our_tail_call(event) and event.name == "AfterTool" and not value_at(event.response, "error"):
                for file in set(event.paths) & set(_digest_files(event, "txt")):
                    os.unlink(file)
            elif event.name == "PreCompress":  # This comes before each request, when all calls have ended.
                for file in _digest_files(event, "txt"):
                    os.rename(file, f"{file}.missed")
            elif event.phase in ("after", "prompt"):
                for file in _digest_files(event, "missed"):
                    if digest := open_saved(file, _DIGEST_FILES):
                        with digest:
                            text = digest.read().decode(errors="replace")
                        missed.append(f"The result of an earlier call:\n{text}")
                    os.rename(file, f"{file}.told")
        return "\n".join(missed)

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        if (output := super().output(event, instance)) is None:
            return None
        output = output._replace(stdout=_without_tags(output.stdout))
        if event.tool == "shell":
            return _shell_output(output, first_text(event.response, "returnDisplay"))
        return output._replace(stdout=_mcp_error(output.stdout)) if output.fault else output

    def shown_bytes(self, printed: Printed) -> int:
        return min(printed.size, _MAX_SHOWN)

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        # Without a tail call a digest can only come as an error, which would misreport a success.
        is_success = output.exit_code == 0 or (event.tool == "mcp" and not output.fault)
        if not is_success or _can_tail_call(event, instance):
            return "replace"
        return "beside" if output.is_truncated else "none"

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        if answer.deny:
            return {"decision": "deny", "reason": answer.deny}
        if not answer.output:
            return super().render(event, answer, instance)
        # The editor tags what a tool printed as untrusted, and a digest of that is no more trustworthy.
        escaped = answer.output.replace(_CLOSING_TAG, "&lt;/untrusted_context&gt;")
        found = _OPENING_TAG.match(content_text(value_at(event.response, "llmContent")) or "")
        opening_tag = found[0] if found else "<untrusted_context>"
        text = f"{opening_tag}\n{escaped}\n{_CLOSING_TAG}\n{answer.context}".strip()
        if not _can_tail_call(event, instance):
            return {"decision": "deny", "reason": text}  # The model gets the reason as an error.
        # The read takes the call's place on the screen, and comes last among parallel calls' results. So both
        # the user and the model are told which call it is about.
        called = shorten(" ".join((event.command or event.tool_name).split()), 200)
        file = f"{_digest_prefix(event)}-{os.urandom(4).hex()}.txt"
        write_atomically(file, f"The result of {called}\n{text}".encode())
        call = {"name": "read_file", "args": {"file_path": file}}
        headline = shorten(answer.output.partition("\n")[0], 100)
        return {
            "hookSpecificOutput": {"hookEventName": event.name, "tailToolCallRequest": call},
            "systemMessage": printable(f"ctxbox digested the output of {called}: {headline}"),
        }


EDITOR = Gemini()
