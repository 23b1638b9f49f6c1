"""Codex CLI."""

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json
from ctxboxd.editors.registration import Registration, Site, grouped

_PRIVATE = "auth.json .credentials.json config.toml sessions archived_sessions history.jsonl"


class Codex(Editor):
    protected = (".codex",)
    credentials = tuple(
        f"{folder}/{name}" for folder in ("~/.codex", "$CODEX_HOME") for name in _PRIVATE.split()
    )
    next_step = "Start Codex, and trust the new hooks under /hooks."
    tools = {"apply_patch": "edit"}

    def registrations(self, site: Site) -> list[Registration]:
        users = site.env.get("CODEX_HOME") or f"{site.home}/.codex"
        folder = f"{site.project}/.codex" if site.project else users
        return [
            Registration(f"{folder}/config.toml", ("mcp_servers", {"tool_timeout_sec": 330, **site.server})),
            Registration(
                f"{folder}/hooks.json", hooks=grouped(site.handler, "PreToolUse PostToolUse SessionStart")
            ),
        ]

    def render(self, event: Event, answer: Answer) -> Json:
        if answer.output:
            return {"decision": "block", "reason": f"{answer.output}\n{answer.context}".strip()}
        return super().render(event, answer)


EDITOR = Codex()
