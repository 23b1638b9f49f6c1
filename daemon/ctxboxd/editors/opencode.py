"""opencode. It has no hook commands, so a plugin of ours forwards its events."""

import json
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json, Surroundings, text_at, value_at
from ctxboxd.editors.outputs import Output, Saved, plain_output, whole_number
from ctxboxd.editors.registration import APPROVED_TOOLS, NAME, Allowed, Registration, Site, config_home
from ctxboxd.editors.settings import settings_in, unreadable
from ctxboxd.support.files import read_text_or_empty
from ctxboxd.support.text import size_of

_WORKING_AGENTS = ("build", "general")
_CUT = "...output truncated...\n"
_REMARKS = re.compile(r"\n\n(<(\w+_metadata)>\n[^<]*</\2>)\Z")


def _settings(around: Surroundings) -> dict[str, Any]:
    folders = (f"{config_home(around.env, around.home)}/opencode", around.root, f"{around.root}/.opencode")
    return settings_in(f"{folder}/opencode.{kind}" for folder in folders for kind in ("json", "jsonc"))


def _rules(settings: dict[str, Any]) -> Iterator[tuple[str, str, str, object]]:
    """Each rule's file, tool, pattern and effect. Of those that fit a call, the last wins."""
    agents = [(file, value_at(held, "agent", "build")) for file, held in settings.items()]
    for file, held in [*settings.items(), *agents]:
        switches, rules = value_at(held, "tools"), value_at(held, "permission")
        for tool, is_on in switches.items() if isinstance(switches, dict) else ():
            yield file, tool, "*", "allow" if is_on else "deny"
        for tool, rule in (rules if isinstance(rules, dict) else {"*": rules} if rules else {}).items():
            for pattern, effect in (rule if isinstance(rule, dict) else {"*": rule}).items():
                yield file, tool, pattern, effect


class Opencode(Editor):
    protected = (".opencode", "opencode.json", "opencode.jsonc")
    credentials = (
        *(
            f"~/.local/share/opencode/{name}"
            for name in ("auth.json", "mcp-auth.json", "storage", "opencode.db")
        ),
        *("~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc"),
    )
    next_step = (
        "Restart it. Unless your `permission` settings say otherwise, it calls any MCP tool without asking."
    )
    tools = {"patch": "edit"}
    keeps_opening = False

    def registrations(self, site: Site) -> list[Registration]:
        server: Json = {"type": "local", "command": [*site.program, "mcp"]}
        if site.located:
            server["environment"] = site.located
        with open(os.path.join(os.path.dirname(__file__), "opencode_plugin.js")) as plugin:
            script = plugin.read().replace('["ctxbox"]', json.dumps(site.hook_program))
        users = f"{config_home(site.env, site.home)}/opencode"
        folder = f"{site.project}/.opencode" if site.project else users
        settings = f"{site.project or folder}/opencode.json"
        if os.path.exists(f"{settings}c") and f'"{NAME}"' not in read_text_or_empty(settings):
            settings += "c"
        # A rule for all agents would also hand our tools to those that may only read.
        rules = {f"{NAME}_{tool}": "allow" for tool in APPROVED_TOOLS}
        allowed = tuple(Allowed(("agent", agent, "permission"), rules) for agent in _WORKING_AGENTS)
        return [
            Registration(settings, ("mcp", server), allowed=allowed if site.approved_in else ()),
            Registration(f"{folder}/plugins/{NAME}.js", script=script),
        ]

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        settings = _settings(around)
        rules = (rule for rule in _rules(settings) if rule[3] != "allow")
        found = [f"{effect} {tool} {pattern} ({file})" for file, tool, pattern, effect in rules]
        return [*found, "its default prompts for .env files and other folders", *unreadable(settings)]

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        settings = _settings(around)
        if any(value_at(held, "mcp", NAME, "enabled") is False for held in settings.values()):
            return tools
        rules = [(name, effect) for _, name, pattern, effect in _rules(settings) if pattern == "*"]
        last = {
            tool: effect for name, effect in rules for tool in tools if fnmatchcase(f"{NAME}_{tool}", name)
        }
        return [tool for tool in tools if last.get(tool) == "deny"]

    def adapted(self, event: Event) -> Event:
        """Only by its result can a server's tool be told from one of the editor's own."""
        is_servers = event.tool == "other" and isinstance(value_at(event.response, "content"), list)
        return event._replace(tool="mcp") if is_servers else event

    def output(self, event: Event, around: Surroundings) -> Output | None:
        if (output := plain_output(event)) is None:
            return None
        if event.tool == "shell" and (remarks := _REMARKS.search(output.stdout[-1000:])):
            fault = "stopped by the editor" if output.exit_code is None else ""
            output = output._replace(
                stdout=output.stdout.removesuffix(remarks[0]), remarks=remarks[1], fault=fault
            )
        if isinstance(whole := value_at(event.response, "whole"), str):
            return output._replace(stdout=whole, is_cut=True)
        if event.tool == "shell" and output.stdout.startswith(_CUT):
            size = whole_number(value_at(event.response, "size")) or 0
            saved = Saved(text_at(event.response, "outputPath"), "opencode/tool-output/tool_*", size)
            return output._replace(is_cut=True, is_fragment=True, saved=saved)
        return output._replace(is_cut=size_of(output.stdout) > 50 * 1024 or output.stdout.count("\n") >= 2000)

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        return {key: value for key, value in answer._asdict().items() if value}


EDITOR = Opencode()
