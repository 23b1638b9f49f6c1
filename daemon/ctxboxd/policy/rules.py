"""Parses rules such as `Bash(git *)`. The grammar is Claude Code's, with `Run(language)` added."""

import re
from typing import Literal, NamedTuple

from ctxboxd.languages.all_languages import find_language
from ctxboxd.support.text import matches_wildcards

Effect = Literal["deny", "ask", "allow"]
TOOLS = ("Bash", "Read", "Edit", "WebFetch", "Run")
_MAX_PATTERN_LENGTH = 1024
_RULE = re.compile(r"([^()]+)(?:\((.*)\))?", re.DOTALL)
_PARAMETER = re.compile(r"(\w+)\s*:\s*(.*)", re.DOTALL)
# Claude Code ignores a rule that names a tool's main parameter, such as `Bash(command:ls)`.
_MAIN_INPUTS = {"Bash": "command", "Read": "file_path", "Edit": "file_path"}
# Claude Code accepts path rules for these tools but never applies them. Each has the tool to name instead.
_PATH_TOOL_TO_USE = {"Write": "Edit", "MultiEdit": "Edit", "NotebookEdit": "Edit", "Glob": "Read", "Grep": "Read"}


class NoEffect(Exception):
    """Raised for an editor's rule that the editor itself ignores, or that tests something ctxbox's tools lack."""


class RuleList(NamedTuple):
    """One list of rules, as written."""

    file: str
    effect: Effect
    texts: tuple[str, ...]
    # The folder that a path with one leading slash starts from, or "" for the workspace.
    anchor: str = ""
    # An editor's list may also have rules for tools that ctxbox doesn't judge.
    from_editor: bool = False
    # A folder in which its relative paths hold as well as in the workspace.
    extra_root: str = ""
    # The patterns of the commands to which its Bash rules don't apply.
    exceptions: tuple[str, ...] = ()


class Rule(NamedTuple):
    """One parsed rule, such as `Bash(git *)`, with its effect and the file that it came from."""

    effect: Effect
    tool: str
    # None covers every use of the tool.
    argument: str | None
    text: str
    file: str
    exceptions: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} in {self.file}"


def parse_rule(text: str, source: RuleList) -> list[Rule]:
    """Returns a rule for each of ctxbox's tools that the text covers.

    Raises ValueError if the text is malformed, and NoEffect if it is harmless but does nothing.
    """
    text = text.strip()
    match = None if "\0" in text else _RULE.fullmatch(text)
    name, argument = (match[1], (match[2] or "").strip()) if match else (text, "")
    if match and (tools := _tools_named(name, source)):
        return [
            Rule(source.effect, tool, _checked_argument(tool, argument, source), text, source.file, source.exceptions)
            for tool in tools
        ]
    first_word = re.split(r"\W", name)[0].lower()
    meant = next((tool for tool in TOOLS if tool.lower() == first_word), None)
    # `Edit file` and `Stop Task` are the editor's labels for tools, but `Bash rm` is a rule without parentheses.
    is_label = first_word != "bash" and re.fullmatch(r"\w+(?: [A-Za-z]+)+", text)
    if (meant and not is_label) or not source.from_editor:
        if not match or (meant and name.lower() != first_word):
            raise ValueError("write Tool or Tool(argument), with both parentheses")
        raise ValueError(f"write {meant}" if meant else f"the tools are {', '.join(TOOLS)}")
    if not re.fullmatch(r"[\w*-]+", name):
        raise NoEffect("it names no tool")
    if argument and source.effect != "allow" and name in _PATH_TOOL_TO_USE:
        raise NoEffect(f"paths count only in {_PATH_TOOL_TO_USE[name]}(…)")
    return []


def _tools_named(name: str, source: RuleList) -> list[str]:
    """Returns those of ctxbox's tools that a rule's name covers. The name may hold `*`."""
    if "*" not in name or source.effect != "allow":
        # An editor's `R*` is meant for Read, but its `*` is meant for everything.
        known = [tool for tool in TOOLS if tool != "Run" or name in ("Run", "*") or not source.from_editor]
        return [tool for tool in known if matches_wildcards(name.split("*"), tool)]
    if source.from_editor and not re.match(r"mcp__[^*]+__", name):
        raise NoEffect("an allow rule must spell out its tool")
    return [name] if name == "*" else []


def _checked_argument(tool: str, argument: str, source: RuleList) -> str | None:
    """Returns a rule's argument in its normal form, or None if the rule covers every use of the tool."""
    if not argument or (argument == "*" and tool not in ("Read", "Edit")):
        return None
    if tool != "Bash" and len(argument) > _MAX_PATTERN_LENGTH:
        raise ValueError(f"it is over {_MAX_PATTERN_LENGTH:,} characters long")
    parameter, value = match.groups() if (match := _PARAMETER.fullmatch(argument)) else ("", "")
    if tool == "WebFetch":
        if parameter == "domain" and re.fullmatch(r"[^\s/]+", value):
            return value
        raise (NoEffect if source.from_editor else ValueError)("write WebFetch(domain:example.org)")
    if tool == "Run":
        if (language := find_language(argument)) is None:
            raise ValueError(f"{argument!r} is not one of the languages")
        return language.name
    # `Bash(command:*)` is also the older spelling of `Bash(command *)`.
    if source.from_editor and parameter == _MAIN_INPUTS[tool] and value != "*":
        raise NoEffect(f"write {tool}({value})")
    return argument


def likely_mistake(rule: Rule) -> str:
    """Returns why a path rule probably doesn't cover what its author meant, or ""."""
    text = rule.argument or ""
    if rule.tool not in ("Read", "Edit"):
        return ""
    if re.search(r"\{[^}]*,", text) or re.search(r"\),? *(?:Read|Edit)\(", text):
        return "it is one pattern, with no list in it; write a rule for each path"
    if re.match(r"\$\{?[A-Z]", text):
        return "variables aren't expanded; write ~/ for HOME"
    return ""


def _covers_background(rule: Rule) -> bool:
    """Returns whether a rule covers every background job, as `Bash(run_in_background:true)` does."""
    match = _PARAMETER.fullmatch(rule.argument or "")
    return bool(match and match[1] == "run_in_background" and matches_wildcards(match[2].split("*"), "true"))


class CommandPattern:
    """A Bash rule's pattern, in which `*` spans anything, spaces too."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._exceptions = [CommandPattern(rule._replace(argument=text, exceptions=())) for text in rule.exceptions]
        text = " ".join(re.sub(r"\\([()])", r"\1", rule.argument or "*").split())
        if text.endswith(":*"):
            text = text[:-2] + " *"
        self._pieces = text.split("*")
        # `ls *` matches a bare `ls` too.
        self._without_arguments = text[:-2] if text.endswith(" *") and len(self._pieces) == 2 else None
        self.is_exact = len(self._pieces) == 1
        # The program that the rule is about, if it spells that out.
        first, space, _ = self._pieces[0].partition(" ")
        self.program = first if space or self.is_exact else None

    def matches(self, command: str) -> bool:
        return command == self._without_arguments or matches_wildcards(self._pieces, command)

    def exempts(self, command: str) -> bool:
        return any(exception.matches(command) for exception in self._exceptions)

    def could_begin_with(self, start: str) -> bool:
        """Returns whether some command that begins with `start` could match."""
        first, *rest = self._pieces
        return first.startswith(start) or (bool(rest) and start.startswith(first))


class CommandRules:
    """Bash rules grouped by program, so that a command is tried only against those that could match."""

    def __init__(self, rules: list[Rule]) -> None:
        self.for_background = next(filter(_covers_background, rules), None)
        self._by_program: dict[str | None, list[CommandPattern]] = {}
        for pattern in map(CommandPattern, rules):
            self._by_program.setdefault(pattern.program, []).append(pattern)

    def candidates(self, command: str) -> list[CommandPattern]:
        return [*self._by_program.get(command.partition(" ")[0], ()), *self._by_program.get(None, ())]

    def first_match(self, command: str, must_be_exact: bool = False, as_written: str = "") -> Rule | None:
        """`as_written` is the command of which `command` is another spelling. An exception may cover either."""
        patterns = (pattern for pattern in self.candidates(command) if pattern.is_exact or not must_be_exact)
        matching = (pattern for pattern in patterns if pattern.matches(command))
        return next((each.rule for each in matching if not (each.exempts(command) or each.exempts(as_written))), None)
