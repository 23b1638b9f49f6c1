"""The rule grammar, which is Claude Code's with `Run(language)` added."""

import re
from typing import Literal, NamedTuple

from ctxboxd.languages.table import find_language

Effect = Literal["deny", "ask", "allow"]
TOOLS = ("Bash", "Read", "Edit", "WebFetch", "Run")
_LONGEST_PATTERN = 1024
_RULE = re.compile(r"([\w*-]+)(?:\((.*)\))?", re.DOTALL)


class RuleList(NamedTuple):
    """One list of rules, as written."""

    file: str
    effect: Effect
    texts: tuple[str, ...]
    # What a path with one leading slash starts from; "" for the workspace.
    anchor: str = ""
    # An editor's list also has rules for tools that aren't ours to judge.
    is_editors: bool = False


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


def parse_rule(text: str, source: RuleList) -> Rule | None:
    """Returns None for another tool's rule, and raises ValueError to say what is wrong with a bad one."""
    match = _RULE.fullmatch(text.strip())
    if not match or "\0" in text:
        raise ValueError("write Tool or Tool(argument), with both parentheses")
    tool, argument = match[1], match[2] and match[2].strip()
    if tool not in TOOLS and match[0] != "*":
        meant = next((known for known in TOOLS if known.lower() == tool.lower()), None)
        if source.is_editors and not meant:
            return None
        raise ValueError(f"write {meant}" if meant else f"the tools are {', '.join(TOOLS)}")
    if argument in ("", "*") and (tool not in ("Read", "Edit") or not argument):
        argument = None
    if argument and tool != "Bash" and len(argument) > _LONGEST_PATTERN:
        raise ValueError(f"it is over {_LONGEST_PATTERN:,} characters long")
    if argument and tool == "WebFetch":
        if not re.fullmatch(r"domain:\s*[^\s/]+", argument):
            raise ValueError("write WebFetch(domain:example.org)")
        argument = argument.removeprefix("domain:").strip()
    if argument and tool == "Run":
        if (language := find_language(argument)) is None:
            raise ValueError(f"{argument!r} is not one of the languages")
        argument = language.name
    return Rule(source.effect, tool, argument, text.strip(), source.file)


def _matches_pieces(pieces: list[str], text: str) -> bool:
    """Says, in linear time, whether `text` is the pieces with anything between them."""
    first, *middle = pieces
    if not middle:
        return text == first
    last, position = middle.pop(), len(first)
    if not text.startswith(first):
        return False
    for piece in middle:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text.endswith(last) and len(text) - len(last) >= position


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

    def matches(self, command: str) -> bool:
        return command == self._bare or _matches_pieces(self._pieces, command)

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

    def first_match(self, command: str) -> Rule | None:
        return next((pattern.rule for pattern in self.about(command) if pattern.matches(command)), None)


def normal_host(host: str) -> str:
    host = host.strip("[]").rstrip(".").lower()
    try:
        return host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        return host


def domain_matches(pattern: str, host: str) -> bool:
    """A leading `*.` covers every subdomain but not the domain itself; any other `*` is one label."""
    pattern, host = normal_host(pattern), normal_host(host)
    if pattern == "*":
        return True
    wanted, labels = pattern.removeprefix("*.").split("."), host.split(".")
    subdomains = labels[: -len(wanted)]
    if len(labels) < len(wanted) or bool(subdomains) != pattern.startswith("*.") or not all(subdomains):
        return False
    pairs = zip(wanted, labels[-len(wanted) :], strict=True)
    return all(_matches_pieces(label_pattern.split("*"), label) for label_pattern, label in pairs)
