"""Claude Code. ctxbox also obeys its permission rules, which `config/claude_rules.py` reads.

Claude Code truncates a failed command's output before any hook sees it. So ctxbox gives its shell an exit
handler, `ctxbox/set_aside.py`, which saves that output first. The handler acts only on a command that the hook
has listed as awaited. A background command therefore keeps its output, and so does any command that a broken
hook or a dead daemon didn't see. Where `ctxbox shell` stands in for the shell, that does the handler's work.
"""

import glob
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from ctxbox.saved import matches_tail
from ctxbox.set_aside import command_key, copy_named_in, copy_pattern
from ctxbox.system import SYSTEM
from ctxboxd.editors import claude_shell
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    Printed,
    SavedOutput,
    ToolOutput,
    as_int,
    as_strings,
    common_output,
    first_text,
    parse_if_json,
    value_at,
)
from ctxboxd.editors.processes import editor_command
from ctxboxd.editors.registration import (
    APPROVED_TOOLS,
    QUICK_PROGRAM,
    SERVER_NAME,
    AllowEntries,
    InstallTarget,
    Registration,
)
from ctxboxd.editors.settings import (
    SettingsFiles,
    flag_values,
    has_our_hook,
    read_settings,
    unreadable_rules,
    users_hooks,
)
from ctxboxd.editors.shell_call import ShellCall, is_stand_in, stand_in_registrations
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import read_text_or_empty

MANAGED_DIR = SYSTEM.claude_managed
PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_PRIVATE = ".credentials.json .claude.json projects history.jsonl file-history shell-snapshots paste-cache backups"
_HOOKED_TOOLS = "Bash|Read|Grep|Edit|Write|MultiEdit|NotebookEdit|WebFetch|mcp__.*"
_SHELL_VARIABLE = "CLAUDE_CODE_SHELL"
_TWO_SANDBOXES = (
    "Claude Code's own sandbox is on{}, and a command can be in only one: ctxbox's would take it out of that, and drop "
    "its limits. The user can turn it off with /sandbox, or keep it and run `ctxbox uninstall claude-code --shell`"
)

# What Claude Code writes around a tool's output.
_EXIT_CODE = re.compile(r"Exit code (\d{1,3})(?:\n|$)")
_TRUNCATED = re.compile(r"\n\.\.\. \[\d+ characters truncated\] \.\.\.\n")
_SAVED_RESULT = re.compile(r"Error: result \(.{,80}\) exceeds maximum .{,40} saved to (/.+)\.\n")
# How many characters of a result it shows to the model, and how long its own notices get.
_MAX_SHELL_SHOWN, _MAX_MCP_SHOWN, _MAX_NOTICE = 30_000, 50_000, 500
# What it shows of a failed command, and in place of a longer success or a longer result of a server.
_MAX_FAILURE_SHOWN, _SHELL_PREVIEW, _MCP_PREVIEW = 10_000, 2200, 1400

# An id that can be used in a file's name.
_SAFE_ID = re.compile(r"[\w-]{1,100}")
_STALE_SESSION_SECONDS = 2 * 86_400


def user_files(env: dict[str, str], home: str) -> tuple[str, str]:
    """Returns the user's settings file, and the file in which the editor keeps its state and MCP servers."""
    if moved := env.get("CLAUDE_CONFIG_DIR"):
        return f"{moved}/settings.json", f"{moved}/.claude.json"
    return f"{home}/.claude/settings.json", f"{home}/.claude.json"


def _settings(instance: EditorInstance) -> SettingsFiles:
    user_settings, _ = user_files(instance.env, instance.home)
    project_settings = (f"{instance.root}/{name}" for name in PROJECT_SETTINGS)
    return read_settings([user_settings, *project_settings, f"{MANAGED_DIR}/managed-settings.json"])


def _is_server_disabled(instance: EditorInstance) -> bool:
    """Returns whether the user has switched ctxbox off for this project with `/mcp`."""
    _, state_file = user_files(instance.env, instance.home)
    state = read_text_or_empty(state_file)
    # The file can be megabytes long, so it is parsed only if it may matter.
    if '"disabledMcpServers"' not in state:
        return False
    disabled = value_at(parse_if_json(state), "projects", instance.root, "disabledMcpServers")
    return SERVER_NAME in as_strings(disabled)


def _exit_handler(awaited: str) -> str:
    """Returns the handler for bash and zsh. It prints nothing, keeps the exit code, and yields to the user's trap."""

    def on_exit(script_variable: str) -> str:
        # zsh also runs the handler when a subshell exits, in the middle of the command.
        helper = f'{shlex.join([*QUICK_PROGRAM, "--set-aside", awaited])} "${{{script_variable}-}}"'
        return f"{{ case $?:${{ZSH_SUBSHELL-0}} in [1-9]*:0) {helper} || : ;; esac; }} 2>/dev/null"

    for_zsh = f"__ctxbox_exit() {{ {on_exit('ZSH_EXECUTION_STRING')}; }}; zshexit_functions+=(__ctxbox_exit)"
    return (
        f'\nif [ -n "${{ZSH_VERSION-}}" ]; then eval {shlex.quote(for_zsh)}\n'
        f'elif [ -z "$(trap -p EXIT)" ]; then trap {shlex.quote(on_exit("BASH_EXECUTION_STRING"))} EXIT; fi\n'
    )


def _would_restore_output(instance: EditorInstance) -> bool:
    """Returns False if the user has removed a hook that follows a command."""
    settings = _settings(instance)
    has_later_hooks = has_our_hook(settings, "PostToolUse") and has_our_hook(settings, "PostToolUseFailure")
    return has_later_hooks or not has_our_hook(settings, "PreToolUse")


def _start_session(awaited: str, instance: EditorInstance, needs_handler: bool) -> None:
    """Adds the handler to CLAUDE_ENV_FILE, which the editor runs before each command, and removes stale lists."""
    handler = _exit_handler(awaited)
    env_file = instance.env.get("CLAUDE_ENV_FILE", "")
    if needs_handler and matches_tail(env_file, "session-env/*/*.sh") and handler not in read_text_or_empty(env_file):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(env_file, flags, 0o600), "wb") as file:
            file.write(os.fsencode(handler))
    for session in os.scandir(os.path.dirname(awaited)):
        if session.stat().st_mtime < time.time() - _STALE_SESSION_SECONDS:
            shutil.rmtree(session.path)


def _update_awaited(awaited: str, event: Event, wants_output: bool) -> None:
    """Lists a foreground command that is about to run, and takes any other command off the list."""

    def add(name: str) -> None:
        os.makedirs(awaited, mode=0o700, exist_ok=True)
        Path(awaited, name).touch()

    entry = f"{command_key(event.command)}.command"
    if wants_output and not value_at(event.payload, "tool_input", "run_in_background"):
        add(entry)
        return
    if _SAFE_ID.fullmatch(task := first_text(event.response, "backgroundTaskId")):
        add(f"{task}.background")
    os.unlink(f"{awaited}/{entry}")


def _results_pattern(event: Event) -> str:
    """Returns where the editor saves this session's results. The agent may not read another session's."""
    return f"projects/*/{glob.escape(event.session)}/tool-results/*"


def _is_too_large_to_show(file: str) -> bool:
    try:
        return os.path.getsize(file) > _MAX_SHELL_SHOWN
    except OSError:
        return False  # The file won't be opened either, so there will be no digest.


def _shell_output(event: Event, output: ToolOutput) -> ToolOutput | None:
    """Adds a command's exit code, and the file that has its whole output."""
    response = event.response
    if value_at(response, "backgroundTaskId") or value_at(response, "interrupted"):
        return None
    if event.phase == "failed" and (header := _EXIT_CODE.match(output.stdout)):
        output = output._replace(stdout=output.stdout[header.end() :], exit_code=int(header[1]), fault="")
    elif event.phase == "after" and not output.has_failed:
        # The editor takes exit 1 from grep, diff and the like for a success, and says what it means.
        output = output._replace(exit_code=1 if first_text(response, "returnCodeInterpretation") else 0)
    if value_at(response, "persistedOutputPath"):
        path = first_text(response, "persistedOutputPath")
        size = as_int(response.get("persistedOutputSize")) or 0
        return output.saved_in(SavedOutput(path, _results_pattern(event), size))
    if (copy := copy_named_in(output.stdout)) and matches_tail(copy, pattern := copy_pattern(event.command)):
        is_truncated = event.phase == "failed" or _is_too_large_to_show(copy)
        return output._replace(is_truncated=is_truncated, is_fragment=True, saved=SavedOutput(copy, pattern))
    return output


class ClaudeCode(Editor):
    protected = (".claude", ".mcp.json")
    credentials = (
        *(f"{folder}/{name}" for folder in ("~/.claude", "$CLAUDE_CONFIG_DIR") for name in _PRIVATE.split()),
        "~/.claude.json",
        "~/.claude.json.backup",
    )
    next_step = "Start a new session, and if it asks whether to use the ctxbox server, say yes."
    project_variable = "CLAUDE_PROJECT_DIR"
    shell_setting, shell_variable = ("env", _SHELL_VARIABLE), "CLAUDECODE"
    call_id_key = "claudecode/toolUseId"
    phases = {
        "sessionstart": "start", "userpromptsubmit": "prompt", "precompact": "compact", "sessionend": "end",
        "pretooluse": "before", "posttooluse": "after", "posttoolusefailure": "failed",
    }  # fmt: skip
    tools = {
        "bash": "shell", "read": "read", "grep": "search", "edit": "edit", "write": "edit", "multiedit": "edit",
        "notebookedit": "edit", "webfetch": "fetch",
    }  # fmt: skip
    takes_advice_before = True
    confines_shell = True
    first_tools, defers_tools = ("ctx_execute", "ctx_read"), True
    loaded_tool_meta = {"anthropic/alwaysLoad": True}

    def registrations(self, target: InstallTarget) -> list[Registration]:
        hooks = target.hook_groups("PreToolUse", "PostToolUse", "PostToolUseFailure", matcher=_HOOKED_TOOLS)
        hooks |= target.hook_groups("SessionStart", "UserPromptSubmit")
        server = Registration("", {"type": "stdio", **target.server}, former_server={"alwaysLoad": True})
        rules = [f"mcp__{SERVER_NAME}__{tool}" for tool in APPROVED_TOOLS]
        allowed = (AllowEntries(("permissions", "allow"), rules),) if target.approved_in else ()
        if not target.project:
            settings, state = user_files(target.env, target.home)
            return [server._replace(file=state), Registration(settings, hooks=hooks, allowed=allowed)]
        shared, personal = (f"{target.project}/{name}" for name in PROJECT_SETTINGS)
        found = [server._replace(file=f"{target.project}/.mcp.json"), Registration(shared, hooks=hooks)]
        if allowed:
            found.append(Registration(personal, allowed=allowed))
        return found

    def shell_registrations(self, target: InstallTarget) -> list[Registration]:
        users, _ = user_files(target.env, target.home)
        file = f"{target.project}/{PROJECT_SETTINGS[1]}" if target.project else users
        settings = Registration(file, hooks=target.hook_groups("SessionEnd"))
        return stand_in_registrations(target, os.path.dirname(users), settings, self.shell_setting)

    def settings_files(self, instance: EditorInstance) -> SettingsFiles:
        return _settings(instance)

    def shell_conflict(self, instance: EditorInstance) -> str:
        switches = {file: value_at(content, "sandbox", "enabled") for file, content in _settings(instance).items()}
        file = next((file for file in reversed(switches) if switches[file] is not None), None)
        return _TWO_SANDBOXES.format(f" (sandbox.enabled in {file})") if file and switches[file] else ""

    def shell_in_use(self, event: Event, instance: EditorInstance) -> str:
        return instance.env.get(_SHELL_VARIABLE, "")

    def read_shell_call(self, call: ShellCall, instance: EditorInstance, output_file: str) -> ShellCall | None:
        if claude_shell.is_editors_own(call, instance.env, output_file):
            return None
        if "SANDBOX_RUNTIME" in instance.env:
            raise Refusal(f"Nothing was run. {self.shell_conflict(instance) or _TWO_SANDBOXES.format('')}.")
        call = call._replace(conversation=instance.env.get(claude_shell.SESSION_VARIABLE, ""))
        folder = os.path.dirname(user_files(instance.env, instance.home)[0])
        return claude_shell.read_call(call, instance.env, output_file, folder) or call

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        settings = _settings(instance)
        found = [*unreadable_rules(settings), *users_hooks(settings, "PreToolUse")]
        for file, content in settings.items():
            if not inherits:
                for effect in ("deny", "ask"):
                    rules = as_strings(value_at(content, "permissions", effect))
                    found += [f"{effect} {rule} ({file})" for rule in rules]
            if value_at(content, "sandbox", "enabled"):
                found.append(f"its own sandbox, and the paths and hosts that it closes ({file})")
        return found

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        words, _ = editor_command(instance.parent)
        denied = flag_values(words, "--disallowedTools", "--disallowed-tools")
        for content in _settings(instance).values():
            denied += as_strings(value_at(content, "permissions", "deny"))
        loads_no_servers = "--strict-mcp-config" in words and not flag_values(words, "--mcp-config")
        server = f"mcp__{SERVER_NAME}"
        if server in denied or loads_no_servers or _is_server_disabled(instance):
            return tools
        return [tool for tool in tools if any(fnmatchcase(f"{server}__{tool}", rule) for rule in denied)]

    def adapted(self, event: Event) -> Event:
        # The user, or a timeout, can send a running command to the background.
        return event._replace(is_background=True) if value_at(event.response, "backgroundTaskId") else event

    def track(self, event: Event, instance: EditorInstance, wants_output: bool) -> str:
        if not _SAFE_ID.fullmatch(event.session):
            return ""
        awaited = f"{instance.data}/awaited/{event.session}"
        # If any of this fails, the output is left as the editor gives it.
        with logging_failure("listing Claude Code's awaited commands", expected=(FileNotFoundError,)):
            has_stand_in = is_stand_in(self.shell_in_use(event, instance))
            if event.phase == "start":
                _start_session(awaited, instance, not has_stand_in and _would_restore_output(instance))
            elif event.tool == "shell":
                wants_output = wants_output and (not has_stand_in or _would_restore_output(instance))
                _update_awaited(awaited, event, wants_output)
        return ""

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        if (output := common_output(event)) is None or event.payload.get("is_interrupt"):
            return None
        is_fragment = event.phase == "failed" and bool(_TRUNCATED.search(output.stdout))
        max_shown = _MAX_SHELL_SHOWN if event.tool == "shell" else _MAX_MCP_SHOWN
        output = output._replace(
            seconds=round(event.seconds or 0.0, 1),
            is_truncated=is_fragment or len(output.stdout) > max_shown,
            is_fragment=is_fragment,
        )
        if event.tool == "shell":
            return _shell_output(event, output)
        if notice := _SAVED_RESULT.match(output.stdout):
            return output.saved_in(SavedOutput(notice[1], _results_pattern(event)))
        return output

    def shown_bytes(self, printed: Printed) -> int:
        if printed.has_failed:
            return min(printed.size, _MAX_FAILURE_SHOWN)
        limit, preview = (_MAX_MCP_SHOWN, _MCP_PREVIEW) if printed.is_mcp else (_MAX_SHELL_SHOWN, _SHELL_PREVIEW)
        return printed.size if printed.size <= limit else preview

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        if event.phase == "after":
            return "replace"
        return "beside" if output.saved else "none"

    def replacement(self, event: Event, text: str) -> object:
        if not isinstance(event.response, dict) or "stdout" not in event.response:
            return super().replacement(event, text)
        # While the `persisted` keys remain, the editor shows only the start of the new output.
        kept = {key: value for key, value in event.response.items() if not key.startswith("persisted")}
        # A command's errors are in stdout, and stderr has the editor's own notices.
        notice = first_text(kept, "stderr")
        kept |= {"stdout": text, "stderr": notice if len(notice) <= _MAX_NOTICE else ""}
        return {"interrupted": False, "isImage": False, **kept}


EDITOR = ClaudeCode()
