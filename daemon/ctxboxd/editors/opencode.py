"""opencode. It has no hook commands, so a plugin of ours forwards its events."""

import json
import os

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json
from ctxboxd.editors.registration import NAME, Registration, Site
from ctxboxd.support.text import size_of


class Opencode(Editor):
    protected = (".opencode", "opencode.json", "opencode.jsonc")
    credentials = (
        *(
            f"~/.local/share/opencode/{name}"
            for name in ("auth.json", "mcp-auth.json", "storage", "opencode.db")
        ),
        *("~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc"),
    )
    tools = {"patch": "edit"}

    def registrations(self, site: Site) -> list[Registration]:
        server: Json = {"type": "local", "command": [*site.program, "mcp"]}
        if site.located:
            server["environment"] = site.located
        with open(os.path.join(os.path.dirname(__file__), "opencode_plugin.js")) as plugin:
            script = plugin.read().replace('["ctxbox"]', json.dumps(site.hook_program))
        folder = f"{site.project}/.opencode" if site.project else f"{site.config_home}/opencode"
        settings = f"{site.project or folder}/opencode.json"
        return [
            Registration(f"{settings}c" if os.path.exists(f"{settings}c") else settings, ("mcp", server)),
            Registration(f"{folder}/plugins/{NAME}.js", script=script),
        ]

    def would_show_whole(self, event: Event, text: str) -> bool:
        return size_of(text) <= 50 * 1024 and text.count("\n") < 2000

    def render(self, event: Event, answer: Answer) -> Json:
        return {key: value for key, value in answer._asdict().items() if value}


EDITOR = Opencode()
