"""VS Code, with Copilot."""

from ctxbox.system import SYSTEM
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Delivery, EditorInstance, Event, ToolOutput
from ctxboxd.editors.registration import InstallTarget, Registration


class VsCode(Editor):
    protected = (".vscode", ".github/hooks")
    own_sandbox = "the setting `chat.agent.sandbox.enabled`"
    credentials = ("~/.config/github-copilot", "~/.config/Code/User", "~/Library/Application Support/Code/User")
    tools = {
        "run_in_terminal": "shell", "create_file": "edit", "editfiles": "edit",
        "replace_string_in_file": "edit", "multi_replace_string_in_file": "edit",
        "insert_edit_into_file": "edit", "fetch_webpage": "fetch",
    }  # fmt: skip
    can_approve = False
    takes_advice_before = True

    def registrations(self, target: InstallTarget) -> list[Registration]:
        if target.project:
            servers_folder = f"{target.project}/.vscode"
            hooks_folder = f"{target.project}/.github/hooks"
        else:
            servers_folder = f"{SYSTEM.settings_folder(target.env, target.home)}/Code/User"
            hooks_folder = f"{target.home}/.copilot/hooks"
        hooks = dict.fromkeys(
            ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PreCompact"), target.handler
        )
        return [
            Registration(f"{servers_folder}/mcp.json", {"type": "stdio", **target.server}, "servers"),
            Registration(f"{hooks_folder}/ctxbox.json", hooks=hooks),
        ]

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        return "none"


EDITOR = VsCode()
