"""VS Code, with Copilot."""

import os

from ctxbox.system import SYSTEM
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Delivery, EditorInstance, Event, ToolOutput
from ctxboxd.editors.registration import InstallTarget, Registration

# Under WSL, over SSH and in a container, VS Code runs a server from this folder of HOME, with settings of its own.
_REMOTE = ".vscode-server"


class VsCode(Editor):
    protected = (".vscode", ".github/hooks")
    own_sandbox = "the setting `chat.agent.sandbox.enabled`"
    credentials = (
        *("~/.config/github-copilot", "~/.config/Code/User", "~/Library/Application Support/Code/User"),
        f"~/{_REMOTE}/data/User",
    )
    tools = {
        "run_in_terminal": "shell", "create_file": "edit", "editfiles": "edit",
        "replace_string_in_file": "edit", "multi_replace_string_in_file": "edit",
        "insert_edit_into_file": "edit", "fetch_webpage": "fetch",
    }  # fmt: skip
    can_approve = False
    takes_advice_before = True

    def registrations(self, target: InstallTarget) -> list[Registration]:
        if target.project:
            servers_folders = [f"{target.project}/.vscode"]
            hooks_folder = f"{target.project}/.github/hooks"
        else:
            servers_folders = [f"{SYSTEM.settings_folder(target.env, target.home)}/Code/User"]
            if os.path.isdir(f"{target.home}/{_REMOTE}"):
                servers_folders.append(f"{target.home}/{_REMOTE}/data/User")
            hooks_folder = f"{target.home}/.copilot/hooks"
        hooks = dict.fromkeys(
            ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PreCompact"), target.handler
        )
        server = {"type": "stdio", **target.server}
        return [
            *(Registration(f"{folder}/mcp.json", server, "servers") for folder in servers_folders),
            Registration(f"{hooks_folder}/ctxbox.json", hooks=hooks),
        ]

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        return "none"


EDITOR = VsCode()
