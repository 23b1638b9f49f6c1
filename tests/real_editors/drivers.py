"""How to set up and drive each editor's real program, without a terminal."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from harness import http_server, unavailable
from real_editors import programs
from real_editors.model import SUBTASK, Call, Model, Say

MADE_UP_KEY = "made-up"


def _merged(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new


def _patch(name, old, new):
    return f"*** Begin Patch\n*** Update File: {name}\n@@\n-{old}\n+{new}\n*** End Patch"


class Driver:
    """One editor in a box, talking to a scripted model."""

    name: str
    program: str
    shell_tool = "bash"
    mcp_name: str
    # The shell tool's argument for the folder to run in, if it has one.
    folder_argument = ""
    # Flags that approve every tool beforehand, that leave the user's rules to decide, and that resume.
    approving, asking, resuming = (), (), ("--continue",)
    # Only a request for a summary has these words.
    summarising = "\0"
    # How a subagent ends its work.
    reporting = Say()

    def __init__(self, box):
        self.box = box
        self.model = Model(lambda request: self.summarising in request.news)
        self.path = Path(os.environ["EDITORS"], "node_modules/.bin", self.program)
        self.server = {"command": sys.executable, "args": [str(box.home / "programs.py"), "server"]}
        if not self.path.exists():
            unavailable(self.program)

    def install(self, *flags):
        done = self.box.cli("install", self.name, *flags)
        assert done.returncode == 0, done.stderr

    def merge(self, file, settings):
        path = self.box.home / file
        old = json.loads(path.read_text()) if path.exists() else {}
        self.box.write(path, json.dumps(_merged(old, settings)))

    def shell(self, command, **more):
        return Call(self.shell_tool, {"command": command, "description": "Run it", **more})

    def shell_in(self, folder, command):
        if self.folder_argument:
            return self.shell(command, **{self.folder_argument: str(folder)})
        return self.shell(f"cd {folder} && {command}")

    def edit(self, name, old, new):
        """Returns the calls that replace a line of a file with the editor's own tool."""
        raise NotImplementedError

    def mcp(self, tool, server="ctxbox", **arguments):
        return Call(self.mcp_name.format(server, tool), arguments)

    def offers(self, request, tool):
        """Returns whether the model has one of ctxbox's tools, or is told that the editor can load it."""
        return self.mcp(tool).name in request.tools

    def loading(self, tool):
        """Returns the calls by which the model gets a tool that its requests lack."""
        return []

    def arguments(self, flags, resume):
        return ["-p", "go", *flags, *(self.resuming if resume else ())]

    def play(self, *steps, resume=False, approve=True, flags=(), subagent=()):
        """Returns what the model was shown after each step."""
        self.model.begin(steps, subagent)
        words = self.arguments([*(self.approving if approve else self.asking), *flags], resume)
        # A file, since a process that outlives the editor would hold a pipe open.
        with open(self.box.root / "printed", "w+", errors="replace") as printed:
            streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
            subprocess.run([self.path, *words], timeout=150, **streams, **self.box.as_user())
            printed.seek(0)
            self.printed = printed.read()
        assert self.model.requests, self.printed
        return [request.news for request in self.model.requests[1:]]

    def delegate(self, *steps):
        """Returns what a subagent was shown after each step."""
        self.play(*self.delegating, subagent=[*steps, self.reporting])
        return [request.news for request in self.model.subagents_requests[1:]]


class ClaudeCode(Driver):
    name, program, shell_tool, mcp_name = "claude-code", "claude", "Bash", "mcp__{}__{}"
    approving = ("--allowedTools", "Bash,Read,Write,Edit,Agent,mcp__ctxbox,mcp__other")
    asking = ("--permission-mode", "default")
    summarising = "Your task is to create a detailed summary"
    delegating = (
        Call(
            "Agent",
            {"subagent_type": "general-purpose", "description": "Help", "prompt": SUBTASK, "run_in_background": False},
        ),
    )

    def set_up(self, url):
        self.box.env |= {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": MADE_UP_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": self.box.env["TMPDIR"],
            "DISABLE_AUTOUPDATER": "1",
        }

    def edit(self, name, old, new):
        file = {"file_path": str(self.box.project / name)}
        return [Call("Read", file), Call("Edit", file | {"old_string": old, "new_string": new})]

    def offers(self, request, tool):
        return super().offers(request, tool) or self.mcp(tool).name in request.text.split()

    def loading(self, tool):
        return [Call("ToolSearch", {"query": f"select:{self.mcp(tool).name}"})]

    def add_server(self):
        self.merge(".claude.json", {"mcpServers": {"other": self.server | {"alwaysLoad": True}}})

    def add_rules(self, allowed, denied, asked):
        rules = {"allow": allowed, "deny": denied, "ask": asked}
        self.merge(".claude/settings.json", {"permissions": {key: [f"Bash({name} *)"] for key, name in rules.items()}})


class Codex(Driver):
    name, program, folder_argument = "codex", "codex", "workdir"
    approving = asking = ("--dangerously-bypass-hook-trust", "--sandbox", "workspace-write")
    summarising = "CONTEXT CHECKPOINT COMPACTION"
    delegating = (
        Call("spawn_agent", {"task_name": "help", "message": SUBTASK, "fork_turns": "none"}, "collaboration"),
        Call("wait_agent", {"timeout_ms": 60_000}, "collaboration"),
    )
    model_name = ""

    def set_up(self, url):
        self.box.env["MOCK_KEY"] = MADE_UP_KEY
        chosen = f'model = "{self.model_name}"' if self.model_name else ""
        settings = f"""{chosen}
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
model_providers.mock = {{ name = "mock", base_url = "{url}/v1", env_key = "MOCK_KEY", wire_api = "responses" }}
projects."{self.box.project}".trust_level = "trusted"
"""
        self.box.write(self.box.home / ".codex/config.toml", settings)

    def add_server(self):
        entry = self.server | {"default_tools_approval_mode": "approve"}
        with open(self.box.home / ".codex/config.toml", "a") as settings:
            settings.writelines(["[mcp_servers.other]\n", *(f"{key} = {json.dumps(entry[key])}\n" for key in entry)])

    def add_rules(self, allowed, denied, asked):
        rules = {allowed: "allow", denied: "forbidden", asked: "prompt"}
        lines = (f'prefix_rule(pattern=["{name}"], decision="{rules[name]}")\n' for name in rules)
        self.box.write(self.box.home / ".codex/rules/default.rules", "".join(lines))

    def arguments(self, flags, resume):
        return ["exec", *flags, *(("resume", "--last") if resume else ()), "go"]

    def call(self, name, arguments, namespace=""):
        """Its default model has one tool, which runs JavaScript, and calls the others from there."""
        function = f"{namespace}__{name}" if namespace else name
        return Call("exec", f"text(await tools.{function}({json.dumps(arguments)}))")

    def edit(self, name, old, new):
        return [self.call("apply_patch", _patch(name, old, new))]

    def shell(self, command, **more):
        return self.call("exec_command", {"cmd": command, **more})

    def mcp(self, tool, server="ctxbox", **arguments):
        return self.call(tool, arguments, f"mcp__{server}")

    def offers(self, request, tool):
        return "\n- mcp__ctxbox\n" in request.text or f"mcp__ctxbox.{tool}" in request.tools

    def loading(self, tool):
        return [Call("exec", f"text(ALL_TOOLS.filter((tool) => tool.name.endsWith('{tool}')))")]


class PlainCodex(Codex):
    """Codex with a model that calls tools directly."""

    model_name = "gpt-5.2"
    delegating = (
        Call("spawn_agent", {"message": SUBTASK}, "multi_agent_v1"),
        lambda request: Call(
            "wait_agent", {"targets": [json.loads(request.news)["agent_id"]], "timeout_ms": 60_000}, "multi_agent_v1"
        ),
    )

    def call(self, name, arguments, namespace=""):
        return Call(name, arguments, namespace)

    def loading(self, tool):
        return []

    def edit(self, name, old, new):
        """This model has no tool for editing. Codex applies a patch that it finds in a command."""
        return [self.shell(f"apply_patch <<'END'\n{_patch(name, old, new)}\nEND")]


class Gemini(Driver):
    name, program, shell_tool, mcp_name = "gemini", "gemini", "run_shell_command", "mcp_{}_{}"
    folder_argument, approving, resuming = "dir_path", ("--yolo",), ("--resume", "latest")
    delegating = (Call("invoke_agent", {"agent_name": "generalist", "prompt": SUBTASK}),)
    reporting = Call("complete_task", {"result": {"response": "done"}})

    def set_up(self, url):
        self.box.env |= {
            "GOOGLE_GEMINI_BASE_URL": url,
            "GEMINI_API_KEY": MADE_UP_KEY,
            "GEMINI_MODEL": "gemini-2.5-pro",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        self.merge(".gemini/settings.json", settings)

    def edit(self, name, old, new):
        return [Call("replace", {"file_path": name, "instruction": "Edit it", "old_string": old, "new_string": new})]

    def loading(self, tool):
        return [self.mcp("ctx_read", id="tools:all")]

    def add_server(self):
        self.merge(".gemini/settings.json", {"mcpServers": {"other": self.server}})

    def add_rules(self, allowed, denied, asked):
        rule = '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = "{}"\ndecision = "{}"\npriority = 100\n'
        rules = {allowed: "allow", denied: "deny", asked: "ask_user"}
        self.box.write(
            self.box.home / ".gemini/policies/mine.toml", "".join(rule.format(*item) for item in rules.items())
        )


class Opencode(Driver):
    name, program, mcp_name, folder_argument = "opencode", "opencode", "{}_{}", "workdir"
    delegating = (Call("task", {"subagent_type": "general", "description": "Help", "prompt": SUBTASK}),)
    settings = ".config/opencode/opencode.json"

    def set_up(self, url):
        unwanted = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        self.box.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted}
        self.box.env |= {"npm_config_offline": "true", "npm_config_registry": url}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": MADE_UP_KEY},
            "models": {"m": {"limit": {"context": 200_000, "output": 8000}}},
        }
        settings = {"$schema": "https://opencode.ai/config.json", "model": "mock/m"}
        self.merge(self.settings, settings | {"provider": {"mock": provider}})

    def edit(self, name, old, new):
        file = {"filePath": str(self.box.project / name)}
        return [Call("read", file), Call("edit", file | {"oldString": old, "newString": new})]

    def add_server(self):
        command = [self.server["command"], *self.server["args"]]
        self.merge(self.settings, {"mcp": {"other": {"type": "local", "command": command}}})

    def add_rules(self, allowed, denied, asked):
        rules = {f"{allowed} *": "allow", f"{denied} *": "deny", f"{asked} *": "ask"}
        self.merge(self.settings, {"permission": {"*": "ask", "bash": rules}})

    def arguments(self, flags, resume):
        return ["run", *flags, *(self.resuming if resume else ()), "go"]


class Copilot(Driver):
    name, program, mcp_name = "copilot", "copilot", "{}-{}"
    approving = ("--allow-all-tools",)
    summarising = "Please create a detailed summary of the conversation"
    delegating = (
        Call("task", {"agent_type": "general-purpose", "name": "help", "description": "Help", "prompt": SUBTASK}),
    )

    def set_up(self, url):
        self.box.env |= {
            "COPILOT_PROVIDER_BASE_URL": f"{url}/v1",
            "COPILOT_PROVIDER_API_KEY": MADE_UP_KEY,
            "COPILOT_MODEL": "gpt-4.1",
            "COPILOT_OFFLINE": "true",
            "COPILOT_AUTO_UPDATE": "false",
            "COPILOT_PKG_CACHE_HOME": f"{os.environ['EDITORS']}/copilot",
        }

    def edit(self, name, old, new):
        return [Call("edit", {"path": str(self.box.project / name), "old_str": old, "new_str": new})]

    def add_server(self):
        self.merge(".copilot/mcp-config.json", {"mcpServers": {"other": self.server | {"tools": ["*"]}}})

    def add_rules(self, allowed, denied, asked):
        """It takes rules as flags, and asks about all else."""
        self.asking = (f"--allow-tool=shell({allowed})", f"--deny-tool=shell({denied})")


DRIVERS = {
    "claude-code": ClaudeCode,
    "codex": Codex,
    "codex-plain": PlainCodex,
    "gemini": Gemini,
    "opencode": Opencode,
    "copilot": Copilot,
}


@contextmanager
def opened(name, box):
    """The editor, set up in the box without ctxbox."""
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this must run with loopback alone"
    (temporary := box.root / "tmp").mkdir()
    box.env |= {"SHELL": "/bin/bash", "TERM": "dumb", "TMPDIR": str(temporary), "PWD": str(box.project)}
    copy = box.write(box.home / "programs.py", Path(programs.__file__).read_text())
    box.stub("suite", f'exec {sys.executable} {copy} suite "$@"')
    # Some editors run commands in a login shell.
    box.write(box.home / ".profile", f"PATH={box.env['PATH']}\n")
    box.git_repository()
    editor = DRIVERS[name](box)
    with http_server(editor.model.answer) as server:
        editor.set_up(server.url)
        yield editor
