"""The rule grammar, which is Claude Code's with `Run(language)` added."""

import re
from typing import Literal, NamedTuple

from ctxboxd.languages.all_languages import find_language
from ctxboxd.support.text import matches_wildcards

Effect = Literal["deny", "ask", "allow"]
TOOLS = ("Bash", "Read", "Edit", "WebFetch", "Run")
_LONGEST_PATTERN = 1024
_RULE = re.compile(r"([^()]+)(?:\((.*)\))?", re.DOTALL)
_PARAMETER = re.compile(r"(\w+)\s*:\s*(.*)", re.DOTALL)
# Claude Code ignores a rule that tests one of these inputs by name.
_MAIN_INPUTS = {"Bash": "command", "Read": "file_path", "Edit": "file_path"}
# It accepts paths for these tools too, and never consults them.
_MEANT_FOR_PATHS = {
    "Write": "Edit",
    "MultiEdit": "Edit",
    "NotebookEdit": "Edit",
    "Glob": "Read",
    "Grep": "Read",
}


class NoEffect(Exception):
    """An editor's rule that the editor itself passes over, or that tests something ctxbox's tools lack."""


class RuleList(NamedTuple):
    """One list of rules, as written."""

    file: str
    effect: Effect
    texts: tuple[str, ...]
    # What a path with one leading slash starts from; "" for the workspace.
    anchor: str = ""
    # An editor's list also has rules for tools that aren't ours to judge.
    is_editors: bool = False
    # A folder in which its relative paths hold as well as in the workspace.
    also_in: str = ""


class Rule(NamedTuple):
    """One parsed rule, such as `Bash(git *)`, with its effect and the file that it came from."""

    effect: Effect
    tool: str
    # None covers every use of the tool.
    argument: str | None
    text: str
    file: str

    def __str__(self) -> str:
        return f"{self.text} in {self.file}"


def parse_rule(text: str, source: RuleList) -> list[Rule]:
    """Gives a rule for each of our tools that the text is about. Raises ValueError to say what is wrong with it."""
    text = text.strip()
    match = None if "\0" in text else _RULE.fullmatch(text)
    name, argument = (match[1], (match[2] or "").strip()) if match else (text, "")
    if match and (tools := _tools_named(name, source)):
        return [
            Rule(source.effect, tool, _argument(tool, argument, source), text, source.file) for tool in tools
        ]
    first_word = re.split(r"\W", name)[0].lower()
    meant = next((tool for tool in TOOLS if tool.lower() == first_word), None)
    # `Edit file` is a label, as `Stop Task` is, and `Bash rm` lacks its parentheses.
    is_label = first_word != "bash" and re.fullmatch(r"\w+(?: [A-Za-z]+)+", text)
    if (meant and not is_label) or not source.is_editors:
        if not match or (meant and name.lower() != first_word):
            raise ValueError("write Tool or Tool(argument), with both parentheses")
        raise ValueError(f"write {meant}" if meant else f"the tools are {', '.join(TOOLS)}")
    if not re.fullmatch(r"[\w*-]+", name):
        raise NoEffect("it names no tool")
    if argument and source.effect != "allow" and name in _MEANT_FOR_PATHS:
        raise NoEffect(f"paths count only in {_MEANT_FOR_PATHS[name]}(…)")
    return []


def _tools_named(name: str, source: RuleList) -> list[str]:
    if "*" not in name or source.effect != "allow":
        # An editor's `R*` is meant for Read, but its `*` is meant for everything.
        known = [tool for tool in TOOLS if tool != "Run" or name in ("Run", "*") or not source.is_editors]
        return [tool for tool in known if matches_wildcards(name.split("*"), tool)]
    if source.is_editors and not re.match(r"mcp__[^*]+__", name):
        raise NoEffect("an allow rule must spell out its tool")
    return [name] if name == "*" else []


def _argument(tool: str, argument: str, source: RuleList) -> str | None:
    if not argument or (argument == "*" and tool not in ("Read", "Edit")):
        return None
    if tool != "Bash" and len(argument) > _LONGEST_PATTERN:
        raise ValueError(f"it is over {_LONGEST_PATTERN:,} characters long")
    parameter, value = match.groups() if (match := _PARAMETER.fullmatch(argument)) else ("", "")
    if tool == "WebFetch":
        if parameter == "domain" and re.fullmatch(r"[^\s/]+", value):
            return value
        raise (NoEffect if source.is_editors else ValueError)("write WebFetch(domain:example.org)")
    if tool == "Run":
        if (language := find_language(argument)) is None:
            raise ValueError(f"{argument!r} is not one of the languages")
        return language.name
    # `Bash(command:*)` is also the older spelling of `Bash(command *)`.
    if source.is_editors and parameter == _MAIN_INPUTS[tool] and value != "*":
        raise NoEffect(f"write {tool}({value})")
    return argument


def doubt_about(rule: Rule) -> str:
    """Why a path rule probably doesn't cover what its author meant, or ""."""
    text = rule.argument or ""
    if rule.tool not in ("Read", "Edit"):
        return ""
    if re.search(r"\{[^}]*,", text) or re.search(r"\),? *(?:Read|Edit)\(", text):
        return "it is one pattern, with no list in it; write a rule for each path"
    return "variables aren't expanded; write ~/ for HOME" if re.match(r"\$\{?[A-Z]", text) else ""


def covers_background(rule: Rule) -> bool:
    match = _PARAMETER.fullmatch(rule.argument or "")
    return bool(match and match[1] == "run_in_background" and matches_wildcards(match[2].split("*"), "true"))


class CommandPattern:
    """A Bash rule's pattern, in which `*` spans anything, spaces too."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        text = " ".join(re.sub(r"\\([()])", r"\1", rule.argument or "*").split())
        text = text[:-2] + " *" if text.endswith(":*") else text
        self._pieces = text.split("*")
        self._bare = text[:-2] if text.endswith(" *") and len(self._pieces) == 2 else None
        # The program that the rule is about, if it spells that out.
        first, space, _ = self._pieces[0].partition(" ")
        self.program = first if space or len(self._pieces) == 1 else None
        self.is_exact = len(self._pieces) == 1

    def matches(self, command: str) -> bool:
        return command == self._bare or matches_wildcards(self._pieces, command)

    def could_begin_with(self, start: str) -> bool:
        first, *rest = self._pieces
        return first.startswith(start) or (bool(rest) and start.startswith(first))


class CommandRules:
    """Bash rules grouped by program, so that a command is tried only against those that could match."""

    def __init__(self, rules: list[Rule]) -> None:
        self._by_program: dict[str | None, list[CommandPattern]] = {}
        for pattern in map(CommandPattern, rules):
            self._by_program.setdefault(pattern.program, []).append(pattern)

    def about(self, command: str) -> list[CommandPattern]:
        return [*self._by_program.get(command.partition(" ")[0], ()), *self._by_program.get(None, ())]

    def first_match(self, command: str, must_be_exact: bool = False) -> Rule | None:
        patterns = (pattern for pattern in self.about(command) if pattern.is_exact or not must_be_exact)
        return next((pattern.rule for pattern in patterns if pattern.matches(command)), None)
