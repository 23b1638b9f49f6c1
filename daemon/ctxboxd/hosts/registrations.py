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


class Target(NamedTuple):
    """Whose settings to change, and how they reach ctxbox."""

    host: str
    project: str | None
    env: dict[str, str]
    home: str
    # The first runs ctxbox, and the second does so with the quickest start.
    program: list[str]
    quick_program: list[str]
    opencode_plugin: str

    @property
    def located(self) -> dict[str, str]:
        """Editors pass on only some variables, and a daemon in another folder would have other rules."""
        return {name: self.env[name] for name in LOCATING_VARIABLES if self.env.get(name)}

    @property
    def server(self) -> Json:
        server: Json = {"command": self.program[0], "args": [*self.program[1:], "mcp"]}
        return server | {"env": self.located} if self.located else server

    @property
    def hook_program(self) -> list[str]:
        settings = [f"{name}={value}" for name, value in self.located.items()]
        return ["env", *settings, *self.quick_program] if settings else self.quick_program

    @property
    def handler(self) -> Json:
        command = shlex.join([*self.hook_program, "hook", self.host])
        return {"type": "command", "command": command, "timeout": _HOOK_SECONDS}

    @property
    def config_home(self) -> str:
        return self.env.get("XDG_CONFIG_HOME") or f"{self.home}/.config"


def _grouped(handler: Json, events: str, matcher: str = "") -> Json:
    group = {"matcher": matcher, "hooks": [handler]} if matcher else {"hooks": [handler]}
    return dict.fromkeys(events.split(), group)


def _claude_code(target: Target) -> list[Registration]:
    hooks = _grouped(target.handler, "PreToolUse PostToolUse", _CLAUDE_TOOLS)
    hooks |= _grouped(target.handler, "PostToolUseFailure", "Bash") | _grouped(target.handler, "SessionStart")
    if target.project:
        servers, folder = f"{target.project}/.mcp.json", f"{target.project}/.claude"
    else:
        moved = target.env.get("CLAUDE_CONFIG_DIR")
        servers, folder = f"{moved or target.home}/.claude.json", moved or f"{target.home}/.claude"
    return [
        Registration(servers, ("mcpServers", {"type": "stdio", **target.server})),
        Registration(f"{folder}/settings.json", hooks=hooks),
    ]


def _gemini(target: Target) -> list[Registration]:
    handler = target.handler | {"timeout": _HOOK_SECONDS * 1000}
    hooks = _grouped(handler, "BeforeTool AfterTool SessionStart BeforeAgent PreCompress")
    file = f"{target.project or target.home}/.gemini/settings.json"
    return [Registration(file, ("mcpServers", target.server), hooks)]


def _cursor(target: Target) -> list[Registration]:
    folder, events = (
        f"{target.project or target.home}/.cursor",
        "preToolUse postToolUse sessionStart preCompact",
    )
    hooks = {event: {"command": target.handler["command"]} for event in events.split()}
    return [
        Registration(f"{folder}/mcp.json", ("mcpServers", target.server)),
        Registration(f"{folder}/hooks.json", hooks=hooks, required={"version": 1}),
    ]


def _vscode(target: Target) -> list[Registration]:
    if target.project:
        settings, copilot = f"{target.project}/.vscode", f"{target.project}/.github"
    else:
        apps = (
            f"{target.home}/Library/Application Support" if sys.platform == "darwin" else target.config_home
        )
        settings, copilot = f"{apps}/Code/User", f"{target.home}/.copilot"
    hooks = dict.fromkeys(("SessionStart", "PreToolUse", "PostToolUse", "PreCompact"), target.handler)
    return [
        Registration(f"{settings}/mcp.json", ("servers", {"type": "stdio", **target.server})),
        Registration(f"{copilot}/hooks/{NAME}.json", hooks=hooks),
    ]


def _codex(target: Target) -> list[Registration]:
    users = target.env.get("CODEX_HOME") or f"{target.home}/.codex"
    folder = f"{target.project}/.codex" if target.project else users
    return [
        Registration(f"{folder}/config.toml", ("mcp_servers", {"tool_timeout_sec": 330, **target.server})),
        Registration(
            f"{folder}/hooks.json", hooks=_grouped(target.handler, "PreToolUse PostToolUse SessionStart")
        ),
    ]


def _opencode(target: Target) -> list[Registration]:
    server: Json = {"type": "local", "command": [*target.program, "mcp"]}
    if target.located:
        server["environment"] = target.located
    script = target.opencode_plugin.replace('["ctxbox"]', json.dumps(target.hook_program))
    folder = f"{target.project}/.opencode" if target.project else f"{target.config_home}/opencode"
    return [
        Registration(f"{target.project or folder}/opencode.json", ("mcp", server)),
        Registration(f"{folder}/plugins/{NAME}.js", script=script),
    ]


_BY_HOST = {
    "claude-code": _claude_code,
    "gemini": _gemini,
    "cursor": _cursor,
    "vscode": _vscode,
    "codex": _codex,
    "opencode": _opencode,
}


def registrations(target: Target) -> list[Registration]:
    return _BY_HOST[target.host](target)
