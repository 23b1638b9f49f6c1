"""Claude Code. ctxbox also obeys its permission rules, which `config/inherited.py` reads."""

import glob
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from ctxbox.saved import lies_at
from ctxbox.set_aside import copy_ending, marked_copy
from ctxbox.system import SYSTEM
from ctxboxd.editors import claude_shell
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Event, Surroundings, text_at, texts_of, unwrapped, value_at
from ctxboxd.editors.outputs import Delivery, Output, Saved, plain_output, whole_number
from ctxboxd.editors.registration import APPROVED_TOOLS, NAME, Allowed, Registration, Site, grouped
from ctxboxd.editors.settings import flag_values, has_our_hook, settings_in, unreadable, users_hooks
from ctxboxd.support.files import read_text_or_empty, stamp
from ctxboxd.support.processes import editors_invocation

MANAGED_DIR = SYSTEM.claude_managed
PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_PRIVATE = (
    ".credentials.json .claude.json projects history.jsonl file-history shell-snapshots paste-cache backups"
)
_HOOKED_TOOLS = "Bash|Read|Grep|Edit|Write|MultiEdit|NotebookEdit|WebFetch|mcp__.*"
_EXIT_CODE = re.compile(r"Exit code (\d{1,3})(?:\n|$)")
_CUT = re.compile(r"\n\.\.\. \[\d+ characters truncated\] \.\.\.\n")
_SAVED_RESULT = re.compile(r"Error: result \(.{,80}\) exceeds maximum .{,40} saved to (/.+)\.\n")
_MOST_SHOWN, _LONGEST_NOTICE = 30_000, 500


def user_files(env: dict[str, str], home: str) -> tuple[str, str]:
    """The user's settings, and the file in which the editor keeps its state and MCP servers."""
    moved = env.get("CLAUDE_CONFIG_DIR")
    return f"{moved or f'{home}/.claude'}/settings.json", f"{moved or home}/.claude.json"


def _settings(around: Surroundings) -> dict[str, Any]:
    projects = (f"{around.root}/{name}" for name in PROJECT_SETTINGS)
    return settings_in(
        [f"{MANAGED_DIR}/managed-settings.json", user_files(around.env, around.home)[0], *projects]
    )


def _is_switched_off(around: Surroundings) -> bool:
    """`/mcp` notes that in the editor's state file, which can be megabytes long."""
    state = read_text_or_empty(user_files(around.env, around.home)[1])
    project = value_at(unwrapped(state), "projects", around.root) if '"disabledMcpServers"' in state else None
    return NAME in texts_of(value_at(project, "disabledMcpServers"))


def _lacks_later_hooks(around: Surroundings) -> bool:
    """If the user has taken out a hook that follows a command, nothing would give a set-aside output back."""
    settings = _settings(around)
    before, *later = (
        has_our_hook(settings, event) for event in ("PreToolUse", "PostToolUse", "PostToolUseFailure")
    )
    return before and not all(later)


def _saved_ending(event: Event) -> str:
    """The agent may read only its own session's results."""
    return f"projects/*/{glob.escape(event.session)}/tool-results/*"


def _shell_output(event: Event, output: Output) -> Output | None:
    response = event.response
    if value_at(response, "backgroundTaskId") or value_at(response, "interrupted"):
        return None
    if ending := _EXIT_CODE.match(output.stdout) if event.moment == "failed" else None:
        output = output._replace(stdout=output.stdout[ending.end() :], exit_code=int(ending[1]), fault="")
    elif event.moment == "after" and not output.has_failed:
        # It takes exit 1 of grep, diff and the like for a success, and says what it means.
        meaning = text_at(response, "returnCodeInterpretation")
        output = output._replace(exit_code=1 if meaning else 0)
    if value_at(response, "persistedOutputPath"):
        size = whole_number(response.get("persistedOutputSize")) or 0
        saved = Saved(text_at(response, "persistedOutputPath"), _saved_ending(event), size)
        return output._replace(is_cut=True, is_fragment=True, saved=saved)
    if (copy := marked_copy(output.stdout)) and lies_at(copy, copy_ending(event.command)):
        saved = Saved(copy, copy_ending(event.command))
        is_cut = event.moment == "failed" or (stamp(copy) or (0, 0))[1] > _MOST_SHOWN
        return output._replace(is_cut=is_cut, is_fragment=True, saved=saved)
    return output


class ClaudeCode(Editor):
    protected = (".claude", ".mcp.json")
    credentials = (
        *(f"{folder}/{name}" for folder in ("~/.claude", "$CLAUDE_CONFIG_DIR") for name in _PRIVATE.split()),
        *("~/.claude.json", "~/.claude.json.backup"),
    )
    next_step = "Start a new session, and if it asks whether to use the ctxbox server, say yes."
    project_variable = "CLAUDE_PROJECT_DIR"
    moments = {
        "sessionstart": "start", "userpromptsubmit": "prompt", "precompact": "compact",
        "pretooluse": "before", "posttooluse": "after", "posttoolusefailure": "failed",
    }  # fmt: skip
    tools = {
        "bash": "shell", "read": "read", "grep": "search", "edit": "edit", "write": "edit", "multiedit": "edit",
        "notebookedit": "edit", "webfetch": "fetch",
    }  # fmt: skip
    takes_advice_before = confines_shell = True

    def registrations(self, site: Site) -> list[Registration]:
        hooks = grouped(site.handler, "PreToolUse PostToolUse", _HOOKED_TOOLS)
        hooks |= grouped(site.handler, "PostToolUseFailure", "Bash") | grouped(site.handler, "SessionStart")
        settings, servers = user_files(site.env, site.home)
        # Without alwaysLoad, the model has to search for our tools before it can call one.
        server = "mcpServers", {"type": "stdio", **site.server, "alwaysLoad": True}
        rules = [f"mcp__{NAME}__{tool}" for tool in APPROVED_TOOLS]
        allowed = (Allowed(("permissions", "allow"), rules),) if site.approved_in else ()
        if not site.project:
            return [Registration(servers, server), Registration(settings, hooks=hooks, allowed=allowed)]
        shared, personal = (f"{site.project}/{name}" for name in PROJECT_SETTINGS)
        return [
            Registration(f"{site.project}/.mcp.json", server),
            Registration(shared, hooks=hooks),
            *([Registration(personal, allowed=allowed)] if allowed else []),
        ]

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        settings = _settings(around)
        found = [*unreadable(settings), *users_hooks(settings, "PreToolUse")]
        for file, held in settings.items():
            for effect in () if inherits else ("deny", "ask"):
                found += [
                    f"{effect} {rule} ({file})" for rule in texts_of(value_at(held, "permissions", effect))
                ]
            if value_at(held, "sandbox", "enabled"):
                found.append(f"its own sandbox, and the paths and hosts that it closes ({file})")
        return found

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        lists = (value_at(held, "permissions", "deny") for held in _settings(around).values())
        denied = [rule for rules in lists for rule in texts_of(rules)]
        words = editors_invocation(around.parent).words
        denied += flag_values(words, "--disallowedTools", "--disallowed-tools")
        is_left_out = "--strict-mcp-config" in words and not flag_values(words, "--mcp-config")
        if f"mcp__{NAME}" in denied or is_left_out or _is_switched_off(around):
            return tools
        return [tool for tool in tools if any(fnmatchcase(f"mcp__{NAME}__{tool}", rule) for rule in denied)]

    def follow(self, event: Event, around: Surroundings, wants_output: bool) -> str:
        if event.moment != "start" or not _lacks_later_hooks(around):
            claude_shell.follow(event, around, wants_output)
        return ""

    def output(self, event: Event, around: Surroundings) -> Output | None:
        if (output := plain_output(event)) is None or event.payload.get("is_interrupt"):
            return None
        is_cut = event.moment == "failed" and bool(_CUT.search(output.stdout))
        output = output._replace(
            seconds=round((whole_number(event.payload.get("duration_ms")) or 0) / 1000, 1),
            is_cut=is_cut or len(output.stdout) > (_MOST_SHOWN if event.tool == "shell" else 50_000),
            is_fragment=is_cut,
        )
        if event.tool == "shell":
            return _shell_output(event, output)
        if notice := _SAVED_RESULT.match(output.stdout):
            return output._replace(
                is_cut=True, is_fragment=True, saved=Saved(notice[1], _saved_ending(event))
            )
        return output

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        if event.moment == "after":
            return "replace"
        return "beside" if output.saved else "none"

    def replaced(self, event: Event, text: str) -> object:
        if not isinstance(event.response, dict) or "stdout" not in event.response:
            return super().replaced(event, text)
        # While the `persisted` keys stay, it shows only the start of what it is given.
        kept = {key: value for key, value in event.response.items() if not key.startswith("persisted")}
        # A command's errors are in stdout, and stderr has the editor's own notices.
        notice = text_at(kept, "stderr") if len(text_at(kept, "stderr")) <= _LONGEST_NOTICE else ""
        return {"interrupted": False, "isImage": False, **kept, "stdout": text, "stderr": notice}


EDITOR = ClaudeCode()
