"""Gemini CLI."""

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json
from ctxboxd.editors.registration import HOOK_SECONDS, Registration, Site, grouped


class Gemini(Editor):
    protected = (".gemini",)
    credentials = tuple(
        f"~/.gemini/{name}"
        for name in "oauth_creds.json mcp-oauth-tokens.json .env settings.json tmp history".split()
    )
    moments = {
        "beforeagent": "prompt", "beforetool": "before", "aftertool": "after", "precompress": "compact",
    }  # fmt: skip
    tools = {
        "run_shell_command": "shell", "read_file": "read", "write_file": "edit", "replace": "edit",
        "web_fetch": "fetch",
    }  # fmt: skip

    def registrations(self, site: Site) -> list[Registration]:
        handler = site.handler | {"timeout": HOOK_SECONDS * 1000}
        hooks = grouped(handler, "BeforeTool AfterTool SessionStart BeforeAgent PreCompress")
        file = f"{site.project or site.home}/.gemini/settings.json"
        return [Registration(file, ("mcpServers", site.server), hooks)]

    def render(self, event: Event, answer: Answer) -> Json:
        """After a call, the reason for a denial is what the model gets in place of the output."""
        if answer.deny or answer.output:
            return {"decision": "deny", "reason": answer.deny or f"{answer.output}\n{answer.context}".strip()}
        return super().render(event, answer)


EDITOR = Gemini()
