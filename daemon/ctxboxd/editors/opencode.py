"""opencode. It has no hook commands, so the plugin in `opencode_plugin.js` forwards its events."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Printed,
    SavedOutput,
    ToolOutput,
    as_dict,
    as_int,
    as_list,
    common_output,
    first_text,
    parse_if_json,
    value_at,
)
from ctxboxd.editors.opencode_rules import DEFAULTS, Rule, restrictions
from ctxboxd.editors.registration import APPROVED_TOOLS, SERVER_NAME, AllowEntries, InstallTarget, Registration
from ctxboxd.editors.restrictions import OurCall, Restriction
from ctxboxd.editors.settings import SettingsFiles, read_settings, require_readable, unreadable_rules
from ctxboxd.editors.shell_call import ShellCall, stand_in_registrations
from ctxboxd.support.files import expand_home, is_within, parents, read_text_or_empty
from ctxboxd.support.text import size_of

# The agents that may change files. A rule for all agents would also hand our tools to those that may only read.
_WRITING_AGENTS = ("build", "general")
_TRUNCATED = "...output truncated...\n"
_MAX_SHOWN_BYTES, _MAX_SHOWN_LINES = 50 * 1024, 2000
_REMARKS = re.compile(r"\n\n(<(\w+_metadata)>\n[^<]*</\2>)\Z")


def _user_folder(env: dict[str, str], home: str) -> str:
    config_home = env.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return f"{config_home}/opencode"


def _top(instance: EditorInstance) -> str:
    folders = (instance.root, *parents(instance.root))
    return next((folder for folder in folders if os.path.lexists(f"{folder}/.git")), instance.root)


def _settings(instance: EditorInstance) -> SettingsFiles:
    """Returns the settings in the order in which the editor merges them."""
    env, top = instance.env, _top(instance)
    user = _user_folder(env, instance.home)
    project = [folder for folder in (instance.root, *parents(instance.root)) if is_within(folder, top)][::-1]
    folders = [
        *project,
        *(f"{folder}/.opencode" for folder in project),
        *filter(None, [env.get("OPENCODE_CONFIG_DIR")]),
    ]
    files = [f"{user}/{name}" for name in ("config.json", "opencode.json", "opencode.jsonc")]
    files += filter(None, [env.get("OPENCODE_CONFIG")])
    files += (f"{folder}/opencode.{kind}" for folder in folders for kind in ("json", "jsonc"))
    settings = read_settings(files)
    if content := env.get("OPENCODE_CONFIG_CONTENT"):
        settings["OPENCODE_CONFIG_CONTENT"] = parse_if_json(content)
    if permission := env.get("OPENCODE_PERMISSION"):
        settings["OPENCODE_PERMISSION"] = {"permission": parse_if_json(permission)}
    return settings


def _install_places(target: InstallTarget) -> tuple[str, str]:
    """Returns the folder for ctxbox's files, and the settings file."""
    folder = f"{target.project}/.opencode" if target.project else _user_folder(target.env, target.home)
    settings = f"{target.project or folder}/opencode.json"
    # The user's opencode.jsonc is preferred, unless ctxbox is in opencode.json already.
    if os.path.exists(f"{settings}c") and f'"{SERVER_NAME}"' not in read_text_or_empty(settings):
        settings += "c"
    return folder, settings


def _by_pattern(value: object) -> Json:
    """Expands the short form of a table of rules, in which a bare value applies to "*"."""
    return value if isinstance(value, dict) else {"*": value}


def _rules(settings: SettingsFiles) -> Iterator[tuple[str, str, str, object]]:
    """Yields the file, tool, pattern and effect of each rule for the default agent. The last to match wins."""
    agents = [(file, value_at(content, "agent", "build")) for file, content in settings.items()]
    for file, content in [*settings.items(), *agents]:
        for tool, is_on in as_dict(value_at(content, "tools")).items():
            yield file, "edit" if tool in ("write", "patch") else tool, "*", "allow" if is_on else "deny"
        for tool, rules in _by_pattern(value_at(content, "permission") or {}).items():
            for pattern, effect in _by_pattern(rules).items():
                yield file, tool, pattern, effect


class Opencode(Editor):
    protected = (".opencode", "opencode.json", "opencode.jsonc")
    credentials = (
        *(f"~/.local/share/opencode/{name}" for name in ("auth.json", "mcp-auth.json", "storage", "opencode.db")),
        *(f"~/.config/opencode/{name}" for name in ("opencode.json", "opencode.jsonc")),
    )
    next_step = "Restart it. Your `permission` settings for its own tools hold for ctxbox's too."
    shell_setting, shell_variable = ("shell",), "OPENCODE"
    tools = {"patch": "edit"}
    keeps_introduction = False
    bytes_around_tool = 65

    def registrations(self, target: InstallTarget) -> list[Registration]:
        server: Json = {"type": "local", "command": target.server_command}
        if target.locating_env:
            server["environment"] = target.locating_env
        template = Path(__file__).with_name("opencode_plugin.js").read_text()
        plugin = template.replace('["ctxbox"]', json.dumps(target.hook_program))
        folder, settings = _install_places(target)
        rules = {f"{SERVER_NAME}_{tool}": "allow" for tool in APPROVED_TOOLS}
        allowed = tuple(AllowEntries(("agent", agent, "permission"), rules) for agent in _WRITING_AGENTS)
        return [
            Registration(settings, server, "mcp", allowed=allowed if target.approved_in else ()),
            Registration(f"{folder}/plugins/ctxbox.js", script=plugin),
        ]

    def shell_registrations(self, target: InstallTarget) -> list[Registration]:
        settings = Registration(_install_places(target)[1])
        return stand_in_registrations(target, _user_folder(target.env, target.home), settings, self.shell_setting)

    def settings_files(self, instance: EditorInstance) -> SettingsFiles:
        return _settings(instance)

    def shell_in_use(self, event: Event, instance: EditorInstance) -> str:
        return first_text(event.payload, "shell")

    def read_shell_call(self, call: ShellCall, instance: EditorInstance, output_file: str) -> ShellCall | None:
        # The model is told to use this folder for temporary work, with the shell and with the other tools.
        shared = os.path.join(instance.env.get("TMPDIR") or "/tmp", "opencode")
        is_the_users = os.path.isdir(shared) and not os.path.islink(shared) and os.stat(shared).st_uid == os.getuid()
        return call._replace(writable=(shared,)) if is_the_users else call

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterable[Restriction]:
        # The plugin sends the rules that the editor itself has worked out for the agent.
        sent = (Rule(*(first_text(rule, key) for key in Rule._fields)) for rule in as_list(call.permissions))
        if not (rules := list(sent)):
            written = _rules(require_readable(_settings(instance)))
            rules = [*DEFAULTS]
            for _, tool, pattern, effect in written:
                rules.append(Rule(tool, expand_home(pattern.replace("$HOME", "~", 1), instance.home), str(effect)))
        return restrictions(rules, call, instance, _top(instance))

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        settings = _settings(instance)
        found = [
            f"{effect} {tool} {pattern} ({file})"
            for file, tool, pattern, effect in _rules(settings)
            if effect != "allow" and (not inherits or (effect, pattern) == ("ask", "*"))
        ]
        return [*found, "its default prompt for other folders", *unreadable_rules(settings)]

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        settings = _settings(instance)
        if any(value_at(content, "mcp", SERVER_NAME, "enabled") is False for content in settings.values()):
            return tools
        last_effect: Json = {}
        for _, name, pattern, effect in _rules(settings):
            if pattern == "*":
                last_effect |= {tool: effect for tool in tools if fnmatchcase(f"{SERVER_NAME}_{tool}", name)}
        return [tool for tool in tools if last_effect.get(tool) == "deny"]

    def adapted(self, event: Event) -> Event:
        # A server's tool is named SERVER_TOOL. Of the editor's own, only those for plan mode look like that.
        is_named_so = "_" in event.tool_name and not event.tool_name.startswith("plan_")
        is_mcp = event.tool == "other" and (is_named_so or isinstance(value_at(event.response, "content"), list))
        return event._replace(tool="mcp") if is_mcp else event

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        if (output := common_output(event)) is None:
            return None
        if event.tool == "shell" and (remarks := _REMARKS.search(output.stdout[-1000:])):
            stdout = output.stdout.removesuffix(remarks[0])
            fault = "stopped by the editor" if output.exit_code is None else ""
            output = output._replace(stdout=stdout, remarks=remarks[1], fault=fault)
        # The plugin sends its own copy of the output if the editor's is incomplete.
        if isinstance(whole := value_at(event.response, "whole"), str):
            return output._replace(stdout=whole, is_truncated=True)
        if event.tool == "shell" and output.stdout.startswith(_TRUNCATED):
            path = first_text(event.response, "outputPath")
            size = as_int(value_at(event.response, "size")) or 0
            return output.saved_in(SavedOutput(path, "opencode/tool-output/tool_*", size))
        is_long = size_of(output.stdout) > _MAX_SHOWN_BYTES or output.stdout.count("\n") >= _MAX_SHOWN_LINES
        return output._replace(is_truncated=is_long)

    def shown_bytes(self, printed: Printed) -> int:
        return min(printed.size * _MAX_SHOWN_LINES // max(printed.lines, _MAX_SHOWN_LINES), _MAX_SHOWN_BYTES)

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        # Installed plugins read these keys.
        reply = {"deny": answer.deny, "context": answer.context, "output": answer.output}
        return {key: value for key, value in reply.items() if value}


EDITOR = Opencode()
