"""Claude Code. ctxbox also obeys its permission rules, which `config/inherited.py` reads."""

import sys

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Event
from ctxboxd.editors.registration import Registration, Site, grouped

MANAGED_DIR = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
PROJECT_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
_PRIVATE = (
    ".credentials.json .claude.json projects history.jsonl file-history shell-snapshots paste-cache backups"
)
_HOOKED_TOOLS = "Bash|Read|Edit|Write|MultiEdit|NotebookEdit|WebFetch|mcp__.*"


def user_files(env: dict[str, str], home: str) -> tuple[str, str]:
    """The user's settings, and the file in which the editor keeps its state and MCP servers."""
    moved = env.get("CLAUDE_CONFIG_DIR")
    return f"{moved or f'{home}/.claude'}/settings.json", f"{moved or home}/.claude.json"


class ClaudeCode(Editor):
    protected = (".claude", ".mcp.json")
    credentials = (
        *(f"{folder}/{name}" for folder in ("~/.claude", "$CLAUDE_CONFIG_DIR") for name in _PRIVATE.split()),
        *("~/.claude.json", "~/.claude.json.backup"),
    )
    next_step = "Start a new session. A project's .mcp.json needs your approval there."
    project_variable = "CLAUDE_PROJECT_DIR"
    moments = {
        "sessionstart": "start", "userpromptsubmit": "prompt", "precompact": "compact",
        "pretooluse": "before", "posttooluse": "after", "posttoolusefailure": "failed",
    }  # fmt: skip
    tools = {
        "bash": "shell", "read": "read", "edit": "edit", "write": "edit", "multiedit": "edit",
        "notebookedit": "edit", "webfetch": "fetch",
    }  # fmt: skip
    takes_advice_before = True

    def registrations(self, site: Site) -> list[Registration]:
        hooks = grouped(site.handler, "PreToolUse PostToolUse", _HOOKED_TOOLS)
        hooks |= grouped(site.handler, "PostToolUseFailure", "Bash") | grouped(site.handler, "SessionStart")
        settings, servers = user_files(site.env, site.home)
        if site.project:
            settings, servers = f"{site.project}/{PROJECT_SETTINGS[0]}", f"{site.project}/.mcp.json"
        server = {"type": "stdio", **site.server}
        return [Registration(servers, ("mcpServers", server)), Registration(settings, hooks=hooks)]

    def would_show_whole(self, event: Event, text: str) -> bool:
        # It cuts a longer result before the hook sees it, and then names the file that has the rest.
        was_cut = isinstance(event.response, dict) and "persistedOutputPath" in event.response
        return not was_cut and len(text) <= (30_000 if event.tool == "shell" else 50_000)


EDITOR = ClaudeCode()
