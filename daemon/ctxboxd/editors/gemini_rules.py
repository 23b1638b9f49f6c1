"""Applies Gemini CLI's policies and lists of tools to a call of one of our tools. No I/O."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal

from ctxboxd.editors.events import Json, as_int, as_list, as_strings, first_text, value_at
from ctxboxd.editors.restrictions import Effect, OurCall, Restriction, refusal, with_arguments
from ctxboxd.editors.settings import SettingsFiles
from ctxboxd.support.errors import Refusal

_SHELL = "run_shell_command"
# Each list under `tools` in the settings, with the decision that it stands for.
_TOOL_LISTS = {"allowed": "allow", "exclude": "deny", "confirmationRequired": "ask_user"}
_EFFECTS: dict[str, Effect] = {"deny": "deny", "ask_user": "ask"}
_OUR_NAMES: dict[str, Literal["Bash", "Read", "Edit", "WebFetch"]] = {
    _SHELL: "Bash", "read_file": "Read", "write_file": "Edit", "replace": "Edit", "web_fetch": "WebFetch",
}  # fmt: skip
_OLDER_NAMES = {
    "ShellTool": _SHELL, "ReadFileTool": "read_file", "WriteFileTool": "write_file", "EditTool": "replace",
    "WebFetchTool": "web_fetch",
}  # fmt: skip
_CONDITIONS = ("commandPrefix", "commandRegex", "argsPattern")


def _listed(entry: str, decision: str) -> Json:
    """Returns the rule that an entry such as `run_shell_command(rm)` stands for."""
    name, _, prefix = entry.removesuffix(")").partition("(")
    rule = {"toolName": _OLDER_NAMES.get(name, name), "decision": decision}
    return rule | {"commandPrefix": prefix} if prefix else rule


def rules_in(settings: SettingsFiles) -> Iterator[tuple[str, Json]]:
    """Yields each rule with its file. The lists of tools in the settings are turned into rules too."""
    for file, content in settings.items():
        yield from ((file, rule) for rule in as_list(value_at(content, "rule")) if isinstance(rule, dict))
        for key, decision in _TOOL_LISTS.items():
            yield from ((file, _listed(entry, decision)) for entry in as_strings(value_at(content, "tools", key)))
        yield from ((file, _listed(entry, "deny")) for entry in as_strings(value_at(content, "excludeTools")))


def asks_about_all(rule: Json) -> bool:
    return rule.get("decision") == "ask_user" and not any(key in rule for key in _CONDITIONS)


def _texts(rule: Json, key: str) -> list[str]:
    return as_strings(rule.get(key)) or as_strings([rule.get(key)])


def _covers(rule: Json, tool: str) -> bool:
    names = _texts(rule, "toolName") or [_SHELL if "commandPrefix" in rule or "commandRegex" in rule else "*"]
    # Our tools don't run in plan mode.
    return "mcpName" not in rule and rule.get("modes") != ["plan"] and any(fnmatchcase(tool, name) for name in names)


def _as_the_editors(call: OurCall, tool: str) -> list[tuple[str, str]]:
    """Returns the name and value of the argument with which the editor's own tool would do the same."""
    if tool == _SHELL:
        commands = (each.strip() for script in call.scripts for each in (script, *re.split(r"[\n;&|(`]", script)))
        return [("command", command) for command in commands]
    if tool == "web_fetch":
        return [("prompt", first_text(call.arguments, "url"))]
    return [("file_path", call.path)] if tool == "read_file" else []


def _enforce_pattern(file: str, rule: Json, call: OurCall, tool: str) -> None:
    """Judges a rule with a regular expression, which the editor matches against a call's arguments as JSON."""
    pattern = first_text(rule, "argsPattern") or f'"command":"{first_text(rule, "commandRegex")}'
    for name, value in _as_the_editors(call, tool):
        try:
            if value and re.search(pattern, json.dumps({name: value}, separators=(",", ":"), ensure_ascii=False)):
                raise refusal(_EFFECTS[rule["decision"]], value, f"the pattern {pattern} in {file}")
        except re.error as error:
            raise Refusal(f"The pattern {pattern} in {file} can't be read ({error}), so nothing was done.") from None


def _priority(file: str, rule: Json) -> tuple[int, int]:
    """Returns a rule's rank. An administrator's policies come first, and the settings outrank the user's policies."""
    tier = 1 if file.endswith(".json") else 0 if "/.gemini/" in file else 2
    return tier, as_int(rule.get("priority")) or 0


def restrictions(settings: SettingsFiles, call: OurCall, is_yolo: bool) -> Iterator[Restriction]:
    """Yields what the rules forbid the call, or raises Refusal. Unless `is_yolo`, the editor has asked about it."""
    for tool, ours in _OUR_NAMES.items():
        if ours == "WebFetch" and call.tool != "ctx_fetch_and_index":
            continue
        everything = ("domain:*",) if ours == "WebFetch" else ("*",)
        rules = [(file, rule) for file, rule in rules_in(settings) if _covers(rule, tool)]
        for file, rule in rules:
            if (effect := _EFFECTS.get(first_text(rule, "decision"))) is None or (asks_about_all(rule) and not is_yolo):
                continue
            stronger = [
                other
                for other_file, other in rules
                if other.get("decision") not in ("deny", rule["decision"])
                and _priority(other_file, other) > _priority(file, rule)
                and "modes" not in other
            ]
            if any(not any(key in other for key in _CONDITIONS) for other in stronger):
                continue
            if "commandRegex" in rule or "argsPattern" in rule:
                _enforce_pattern(file, rule, call, tool)
            elif tool == _SHELL:
                exceptions = with_arguments(prefix for other in stronger for prefix in _texts(other, "commandPrefix"))
                yield Restriction(effect, ours, file, with_arguments(_texts(rule, "commandPrefix") or [""]), exceptions)
            elif "commandPrefix" not in rule:
                yield Restriction(effect, ours, file, everything)
        for file, content in settings.items():
            if (core := value_at(content, "tools", "core")) is not None:
                listed = [rule for entry in as_strings(core) if _covers(rule := _listed(entry, "allow"), tool)]
                if all("commandPrefix" in rule for rule in listed):
                    exceptions = with_arguments(rule["commandPrefix"] for rule in listed)
                    yield Restriction("deny", ours, f"{file} (tools.core)", everything, exceptions)
