"""Finds every command that a script would run, wherever it stands."""

import re
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from os.path import join, normpath
from typing import NamedTuple

from tree_sitter import Node

from ctxboxd.languages.syntax import Syntax
from ctxboxd.policy import foreign
from ctxboxd.policy.parse_budget import Effort, TooComplex, Variables
from ctxboxd.policy.plumbing import REDIRECTS, Plumbing, heredoc_body
from ctxboxd.policy.words import (
    UNKNOWN,
    Word,
    assigned_value,
    substitutions_in,
    text_of,
    unescape_backticks,
    words_of,
)
from ctxboxd.policy.wrappers import ASSIGNMENT, SHELLS, Inner, program_name, rough_commands, unwrap

_KEYWORDS = frozenset(("{", "}", "!", "if", "then", "elif", "else", "do", "while", "until"))
_NOT_ARGUMENTS = ("variable_assignment", "comment", *REDIRECTS)
_SUBSHELLS = ("subshell", "command_substitution", "pipeline", "function_definition")
_MOST_NESTED, _MOST_LOOP_VALUES = 12, 8
_CONDITIONS = re.compile(rb"\b(?:if|case|test|return|while|for)\b|\[|&&|\|\||\(\(")


class Command(NamedTuple):
    """One command that a script would run, after expansion as far as that can be told."""

    words: list[Word]
    assignments: list[str]
    # Where it runs, if that can be told.
    cwd: str | None
    # False where an allowlist is satisfied by the wrapper around it or the command inside it.
    needs_allow: bool

    @property
    def arguments(self) -> list[str]:
        return [word.text for word in self.words[1:]]


@dataclass
class Analysis:
    """Everything that a script's text shows about what it would do."""

    commands: list[Command] = field(default_factory=list)
    pipelines: list[str] = field(default_factory=list)
    # Absolute paths that redirections write to, and read from.
    written: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    # Variables set for the rest of the script.
    assigned: list[str] = field(default_factory=list)
    # What could run something that can't be seen from here.
    unresolved: list[str] = field(default_factory=list)
    fork_bombs: list[str] = field(default_factory=list)
    # Whether the analysis was given up part way.
    too_tangled: bool = False
    # Whether an interpreter may take its code from the script's standard input.
    runs_its_input: bool = False


def analyse(syntax: Syntax | None, code: str, cwd: str | None, home: str, stdin: str = "") -> Analysis:
    walker = _Walker(Effort(len(code) + len(stdin)), cwd, home, stdin)
    try:
        walker.script(Word(code), syntax)
    except (RecursionError, TooComplex):
        walker.found.too_tangled = True
        # A hook can't refuse for that alone, so it still needs what can be seen at a glance.
        glanced = (list(dropwhile(_precedes_command, words)) for words in rough_commands(code))
        walker.found.commands += [Command(words, [], None, True) for words in glanced if words]
    walker.found.runs_its_input = walker.plumbing.has_used_own_input
    return walker.found


def _precedes_command(word: Word) -> bool:
    return word.text in _KEYWORDS or bool(ASSIGNMENT.match(word.text))


def _up_to_its_close(substitution: str) -> str:
    """Keeps whole lines until as many parentheses have closed as opened."""
    size = depth = 0
    for line in substitution.split("\n"):
        size, depth = size + len(line) + 1, depth + line.count("(") - line.count(")")
        if depth <= 0:
            break
    return substitution[: size - 1]


class _Walker:
    """Goes through a shell script in order, following its variables and its directory."""

    def __init__(self, effort: Effort, cwd: str | None, home: str, stdin: str) -> None:
        self.found = Analysis()
        self._effort = effort
        self._variables = Variables(effort, HOME=home, PWD=cwd or UNKNOWN)
        self.plumbing = Plumbing(self._words, stdin)
        self._functions: set[str] = set()
        self._source = b""
        self._nesting = 0
        self._needs_allow = True
        self._in_loop = False

    @property
    def _cwd(self) -> str | None:
        return None if UNKNOWN in (directory := self._variables.get("PWD")) else directory

    def script(self, text: Word, syntax: Syntax | None = None, first_substitution: bool = False) -> None:
        if not text.exact and self._needs_allow:
            self.found.unresolved.append(text.text)
        if self._nesting >= _MOST_NESTED:
            raise TooComplex
        outer_source, outer_directory = self._source, self._variables.get("PWD")
        self._nesting += 1
        if syntax is None:
            self._shell(text.text, first_substitution)
        else:
            self._effort.spend(len(text.text))
            for command in foreign.commands_in(syntax, text.text):
                self.script(Word(command))
        self._nesting -= 1
        self._source = outer_source
        self._variables.set("PWD", outer_directory)

    def _shell(self, text: str, first_substitution: bool) -> None:
        text = text.replace(UNKNOWN, foreign.UNKNOWN_VARIABLE).replace("\r\n", "\n")
        self._source = text.encode(errors="replace")
        root = self._effort.parse(self._source)
        opening = root.descendant_for_byte_range(0, 2) if first_substitution else None
        if opening and opening.parent and opening.parent.type == "command_substitution":
            root = opening.parent
        self._visit(root)
        for broken in [root] if root.is_error else [child for child in root.children if child.has_error]:
            self.found.unresolved.append(text_of(broken))
            for words in rough_commands(text_of(broken)):
                self._command(words, [], None)

    def _visit(self, node: Node) -> None:
        kind = node.type
        if kind == "command":
            self._simple(node)
        elif kind == "for_statement" and not self._in_loop:
            self._loop(node)
        elif kind == "command_substitution" and (text := text_of(node).strip()).startswith("`"):
            self.script(Word(unescape_backticks(text[1:-1])))
        elif kind != "heredoc_body":
            self._take_note(node)
            self._visit_children(node)

    def _take_note(self, node: Node) -> None:
        match node.type:
            case "pipeline":
                self.plumbing.note_pipeline(node)
                self.found.pipelines.append(" ".join(text_of(node)[:2000].split()))
            case "redirected_statement":
                self.plumbing.note_redirected(node)
            case "variable_assignment":
                self._assign(node)
            case "function_definition":
                self._function(node)
            case "heredoc_redirect" if (body := heredoc_body(node)) and not body.exact:
                self._substitutions(body.text)
            case "file_redirect":
                self._redirect(node)
            case "declaration_command" | "unset_command":
                self._declaration(node)
            case "word" | "regex" | "extglob_pattern" if re.search(rb"`|\$\(", node.text or b""):
                self._substitutions(text_of(node))

    def _visit_children(self, node: Node) -> None:
        directory = self._variables.get("PWD")
        waiting = node.named_children[::-1]
        # A chain nests to the left, as deep as it is long.
        while waiting and node.type == waiting[-1].type == "list":
            waiting += reversed(waiting.pop().named_children)
        for child in reversed(waiting):
            self._visit(child)
        if node.type in _SUBSHELLS:
            self._variables.set("PWD", directory)

    def _substitutions(self, text: str) -> None:
        """The grammar misses these in some places, such as backticks in a heredoc."""
        for found in substitutions_in(text):
            if isinstance(found, str):
                self.script(Word(found))
            else:
                self.script(Word(_up_to_its_close(text[found : found + 4000])), first_substitution=True)

    def _words(self, nodes: list[Node]) -> list[Word]:
        return words_of(nodes, self._source, self._variables.get)

    def _assign(self, node: Node) -> None:
        name = text_of(node.children[0]).partition("[")[0]
        earlier = self._variables.get(name, "") if node.children[1].type == "+=" else ""
        value = assigned_value(node.child_by_field_name("value"), self._variables.get)
        self._variables.set(name, earlier + value)
        self.found.assigned.append(name)

    def _declaration(self, node: Node) -> None:
        keyword, parts = text_of(node.children[0]), [text_of(child) for child in node.named_children]
        if keyword == "unset":
            self._functions.clear()
        elif keyword == "export" or any(re.match(r"-\w*[xn]", part) for part in parts):
            # An exported variable reaches every later command, as if it stood before each.
            exported = [part if "=" in part else f"{part}=" for part in parts if not part.startswith("-")]
            self.found.commands.append(Command([Word(":")], exported, self._cwd, self._needs_allow))

    def _loop(self, node: Node) -> None:
        name, values = text_of(node.named_children[0]), node.children_by_field_name("value")
        self.found.assigned.append(name)
        for value in values:
            self._visit(value)
        self._in_loop = True
        for word in self._words(values)[:_MOST_LOOP_VALUES] or [Word(UNKNOWN)]:
            self._variables.set(name, UNKNOWN if "*" in word.text else word.text)
            self._visit(node.named_children[-1])
        self._in_loop = False

    def _function(self, node: Node) -> None:
        name, body = text_of(node.named_children[0]), node.named_children[-1].text or b""
        if node.parent and node.parent.type == "program":
            self._functions.add(name)
        own = re.escape(name.encode())
        multiplies = re.search(rb"(?:^|[\s;{(|&])%s\s*(?:&|\|\s*%s(?!\w))" % (own, own), body)
        if multiplies and not _CONDITIONS.search(body):
            self.found.fork_bombs.append(text_of(node))

    def _redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        paths = self.found.written if ">" in operator else self.found.read
        for target in self._words(node.children_by_field_name("destination")[:1]):
            if not (operator in (">&", "<&") and re.fullmatch(r"\d+-?|-", target.text)):
                paths.append(normpath(join(self._cwd or UNKNOWN, target.text)))

    def _simple(self, node: Node) -> None:
        for child in node.named_children:
            # An assignment before a command holds for that command alone.
            for part in child.named_children if child.type == "variable_assignment" else [child]:
                self._visit(part)
        parts = [child for child in node.children if child.type not in _NOT_ARGUMENTS]
        # The grammar files the arguments that follow a redirection under it.
        for redirect in self.plumbing.redirects_of(node):
            parts += redirect.children_by_field_name("destination")[1:]
            parts += redirect.children_by_field_name("argument")
        assignments = [text_of(child) for child in node.named_children if child.type == "variable_assignment"]
        self._command(self._words(parts), assignments, node)

    def _command(self, words: list[Word], assignments: list[str], node: Node | None) -> None:
        self._effort.spend(5 + len(words))
        start = len(list(takewhile(_precedes_command, words)))
        assignments = [*assignments, *(word.text for word in words[:start] if "=" in word.text)]
        if not (words := words[start:]):
            return
        inners = []
        for inner in unwrap(words):
            self._effort.spend(len(inner.words or ()))
            inners.append(inner)
        by_name = words[0].exact and not re.match(r"(?!/usr/bin/|/bin/).*/", words[0].text)
        passes_through = by_name and bool(inners) and all(inner.needs == "inner" for inner in inners)
        needs_allow = self._needs_allow and not passes_through and words[0].text not in self._functions
        self.found.commands.append(Command(words, assignments, self._cwd, needs_allow))
        if words[0].text in ("cd", "pushd", "popd"):
            self._change_directory(words)
        for inner in inners:
            outer, self._needs_allow = self._needs_allow, self._needs_allow and inner.needs != "outer"
            self._inner(inner, assignments, node)
            self._needs_allow = outer
        if node and program_name(words[0]) in (*SHELLS, "source", "."):
            for source in (child for child in node.named_children if child.type == "process_substitution"):
                self.script(self.plumbing.substituted(source))

    def _inner(self, inner: Inner, assignments: list[str], node: Node | None) -> None:
        if inner.words is not None:
            self._command(inner.words, assignments, node)
            return
        if assignments:
            self.found.commands.append(Command([Word(":")], assignments, self._cwd, self._needs_allow))
        self.script(inner.script or self.plumbing.input_of(node), inner.syntax)

    def _change_directory(self, words: list[Word]) -> None:
        targets = [word.text for word in words[1:] if word.text == "-" or not word.text.startswith("-")]
        target = next(iter(targets), self._variables.get("HOME") if words[0].text == "cd" else "-")
        known = target != "-" and UNKNOWN not in target and (self._cwd or target.startswith("/"))
        self._variables.set("PWD", normpath(join(self._cwd or "/", target)) if known else UNKNOWN)
