"""VS Code, with Copilot."""

from ctxbox.system import SYSTEM
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Event, Surroundings
from ctxboxd.editors.outputs import Delivery, Output
from ctxboxd.editors.registration import NAME, Registration, Site


class VsCode(Editor):
    protected = (".vscode", ".github/hooks")
    credentials = (
        "~/.config/github-copilot",
        "~/.config/Code/User",
        "~/Library/Application Support/Code/User",
    )
    tools = {
        "run_in_terminal": "shell", "create_file": "edit", "editfiles": "edit",
        "replace_string_in_file": "edit", "multi_replace_string_in_file": "edit",
        "insert_edit_into_file": "edit", "fetch_webpage": "fetch",
    }  # fmt: skip
    can_approve = False
    takes_advice_before = True

    def registrations(self, site: Site) -> list[Registration]:
        apps = SYSTEM.settings_folder(site.env, site.home)
        settings, copilot = f"{apps}/Code/User", f"{site.home}/.copilot"
        if site.project:
            settings, copilot = f"{site.project}/.vscode", f"{site.project}/.github"
        hooks = dict.fromkeys(("SessionStart", "PreToolUse", "PostToolUse", "PreCompact"), site.handler)
        return [
            Registration(f"{settings}/mcp.json", ("servers", {"type": "stdio", **site.server})),
            Registration(f"{copilot}/hooks/{NAME}.json", hooks=hooks),
        ]

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        return "none"


EDITOR = VsCode()
