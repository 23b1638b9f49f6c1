"""What ctxbox adds to each editor's settings, and where. No I/O."""

import json
import re
import shlex
import sys
from typing import Any, NamedTuple

from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.hosts.events import Json

NAME = "ctxbox"
_HOOK_SECONDS = 10
_CLAUDE_TOOLS = "Bash|Read|Edit|Write|MultiEdit|NotebookEdit|WebFetch|mcp__.*"


class Registration(NamedTuple):
    file: str
    # The object that lists MCP servers, and our entry in it.
    server: tuple[str, Json] | None = None
    # Our entry for each event's list under "hooks".
    hooks: Json | None = None
    # Top-level keys that the file must have.
    required: Json | None = None
    # Or the whole content of a file that is ours alone.
    script: str | None = None


def is_our_hook(entry: Any) -> bool:
    command = entry.get("command") if isinstance(entry, dict) else None
    return isinstance(command, str) and bool(re.search(r"ctxbox\S* hook [\w-]+$", command))


def registrations(
    host: str,
    project: str | None,
    env: dict[str, str],
    home: str,
    program: list[str],
    hook: list[str],
    plugin: str,
) -> list[Registration]:
    """`program` runs ctxbox, and `hook` does so with the quickest start."""
    # Editors pass on only some variables, and a daemon in another folder would have other rules.
    located = {name: env[name] for name in LOCATING_VARIABLES if env.get(name)}
    server: Json = {
        "command": program[0],
        "args": [*program[1:], "mcp"],
        **({"env": located} if located else {}),
    }
    settings = ["env", *(f"{name}={value}" for name, value in located.items())] if located else []
    command = shlex.join([*settings, *hook, "hook", host])
    handler = {"type": "command", "command": command, "timeout": _HOOK_SECONDS}
    config = env.get("XDG_CONFIG_HOME") or f"{home}/.config"

    def nested(events: str, matcher: str = "", entry: Json = handler) -> Json:
        return {
            event: {**({"matcher": matcher} if matcher else {}), "hooks": [entry]} for event in events.split()
        }

    if host == "claude-code":
        moved = env.get("CLAUDE_CONFIG_DIR")
        hooks = (
            nested("PreToolUse PostToolUse", _CLAUDE_TOOLS)
            | nested("PostToolUseFailure", "Bash")
            | nested("SessionStart")
        )
        folder = f"{project}/.claude" if project else moved or f"{home}/.claude"
        servers = f"{project}/.mcp.json" if project else f"{moved or home}/.claude.json"
        return [
            Registration(servers, ("mcpServers", {"type": "stdio", **server})),
            Registration(f"{folder}/settings.json", hooks=hooks),
        ]
    if host == "gemini":
        hooks = nested(
            "BeforeTool AfterTool SessionStart BeforeAgent PreCompress",
            entry=handler | {"timeout": _HOOK_SECONDS * 1000},
        )
        return [Registration(f"{project or home}/.gemini/settings.json", ("mcpServers", server), hooks)]
    if host == "cursor":
        hooks = {
            event: {"command": command}
            for event in ("preToolUse", "postToolUse", "sessionStart", "preCompact")
        }
        return [
            Registration(f"{project or home}/.cursor/mcp.json", ("mcpServers", server)),
            Registration(f"{project or home}/.cursor/hooks.json", hooks=hooks, required={"version": 1}),
        ]
    if host == "vscode":
        user = f"{home}/Library/Application Support" if sys.platform == "darwin" else config
        hooks = dict.fromkeys(("SessionStart", "PreToolUse", "PostToolUse", "PreCompact"), handler)
        return [
            Registration(
                f"{project}/.vscode/mcp.json" if project else f"{user}/Code/User/mcp.json",
                ("servers", {"type": "stdio", **server}),
            ),
            Registration(
                f"{project}/.github/hooks/{NAME}.json" if project else f"{home}/.copilot/hooks/{NAME}.json",
                hooks=hooks,
            ),
        ]
    if host == "codex":
        folder = f"{project}/.codex" if project else env.get("CODEX_HOME") or f"{home}/.codex"
        return [
            Registration(f"{folder}/config.toml", ("mcp_servers", {"tool_timeout_sec": 330, **server})),
            Registration(f"{folder}/hooks.json", hooks=nested("PreToolUse PostToolUse SessionStart")),
        ]
    local = {"type": "local", "command": [*program, "mcp"], **({"environment": located} if located else {})}
    script = plugin.replace('["ctxbox"]', json.dumps([*settings, *hook]))
    folder = f"{project}/.opencode" if project else f"{config}/opencode"
    return [
        Registration(f"{project or folder}/opencode.json", ("mcp", local)),
        Registration(f"{folder}/plugins/{NAME}.js", script=script),
    ]
