"""Finds every command that a script would run, however it is nested or wrapped.

The script is parsed with tree-sitter and walked in order. `words` expands each word, and `wrappers` finds the
command inside another.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile, pairwise, takewhile
from os.path import join, normpath
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ctxboxd.languages.syntax import UNKNOWN_VARIABLE, Syntax, commands_in
from ctxboxd.policy.words import (
    UNKNOWN,
    UNKNOWN_WORD,
    Word,
    expand_part,
    expand_words,
    node_text,
    substitutions_in,
    unescape_backticks,
)
from ctxboxd.policy.wrappers import ASSIGNMENT, SHELLS, Wrapped, guess_commands, program_name, unwrap
from ctxboxd.support.text import unescape_c

_KEYWORDS = frozenset(("{", "}", "!", "if", "then", "elif", "else", "do", "while", "until"))
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_NOT_ARGUMENTS = ("variable_assignment", "comment", *_REDIRECTS)
_SUBSHELLS = ("subshell", "command_substitution", "pipeline", "function_definition")
_CONDITIONS = re.compile(rb"\b(?:if|case|test|return|while|for)\b|\[|&&|\|\||\(\(")
_MAX_NESTING, _MAX_LOOP_VALUES = 12, 8

# A script's budget is a fixed amount, and more for each of its characters.
_STEPS, _STEPS_PER_CHARACTER = 200_000, 30
_PARSE_SECONDS, _PARSE_SECONDS_PER_CHARACTER = 0.5, 1e-5
# A source up to this size parses quickly whatever it holds.
_SMALL_SOURCE_BYTES = 1000
_PIECE_BYTES = 256


class _TooComplex(Exception):
    """The script can't be analysed within its `_ParseBudget`."""


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())


class _ParseBudget:
    """The steps and parsing time left for one script, so that none can hold the daemon up."""

    def __init__(self, script_size: int) -> None:
        self._steps = _STEPS + _STEPS_PER_CHARACTER * script_size
        self._seconds = _PARSE_SECONDS + _PARSE_SECONDS_PER_CHARACTER * script_size
        self._parser = Parser(_bash())

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _TooComplex

    def parse(self, source: bytes) -> Node:
        self.spend(50 + len(source))
        if len(source) <= _SMALL_SOURCE_BYTES:
            return self._parser.parse(source).root_node
        # Many syntax errors, or many variables on one line of a heredoc, take quadratic time. So a trial parse is
        # fed the source in pieces, which lets us cut it short.
        deadline = time.thread_time() + self._seconds

        def piece(offset: int, _point: object) -> bytes:
            return source[offset : offset + _PIECE_BYTES] if time.thread_time() < deadline else b""

        self._parser.parse(piece)
        self._seconds = deadline - time.thread_time()
        if self._seconds <= 0:
            raise _TooComplex
        return self._parser.parse(source).root_node


class Command(NamedTuple):
    """One command that a script would run, after expansion as far as that can be told."""

    words: list[Word]
    assignments: list[str]
    # Where it runs, if that can be told.
    cwd: str | None
    # False if an allowlist need only match the wrapper around this command, or the command inside it.
    needs_allow: bool

    @property
    def arguments(self) -> list[str]:
        return [word.text for word in self.words[1:]]

    @property
    def text(self) -> str:
        """The command as it is quoted in a message."""
        return " ".join(word.text for word in self.words).replace(UNKNOWN, "…")


@dataclass
class Analysis:
    """Everything that a script's text shows about what it would do."""

    commands: list[Command] = field(default_factory=list)
    pipelines: list[str] = field(default_factory=list)
    # Absolute paths that redirections write to, and read from.
    written: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    # The variables that are set for the rest of the script.
    assigned: list[str] = field(default_factory=list)
    # The parts that could run a command that their text doesn't show, such as `eval "$x"`.
    unresolved: list[str] = field(default_factory=list)
    fork_bombs: list[str] = field(default_factory=list)
    # Whether the analysis was given up part way.
    too_complex: bool = False
    # Whether an interpreter may take its code from the script's standard input.
    runs_its_input: bool = False


def analyse(syntax: Syntax | None, code: str, cwd: str | None, home: str, stdin: str = "") -> Analysis:
    """Analyses a script. `syntax` is that of its language, or None for the shell."""
    walker = _Walker(_ParseBudget(len(code) + len(stdin)), cwd, home, stdin)
    try:
        walker.script(Word(code), syntax)
    except (RecursionError, _TooComplex):
        walker.analysis.too_complex = True
        # A hook doesn't refuse a script for its complexity alone, so it still needs a guess at the commands.
        guessed = (list(dropwhile(_precedes_command, words)) for words in guess_commands(code))
        walker.analysis.commands += [Command(words, [], None, True) for words in guessed if words]
    walker.analysis.runs_its_input = walker.stdin_tracker.has_used_script_input
    return walker.analysis


def _precedes_command(word: Word) -> bool:
    return word.text in _KEYWORDS or bool(ASSIGNMENT.match(word.text))


def _until_closed(substitution: str) -> str:
    """Returns the first lines of a `$(…)`, until as many parentheses have closed as opened."""
    size = depth = 0
    for line in substitution.split("\n"):
        size += len(line) + 1
        depth += line.count("(") - line.count(")")
        if depth <= 0:
            break
    return substitution[: size - 1]


def _heredoc_body(redirect: Node) -> Word | None:
    """Returns a heredoc's text, which is exact if its delimiter is quoted."""
    parts = {child.type: node_text(child) for child in redirect.children}
    if "heredoc_body" not in parts:
        return None
    return Word(parts["heredoc_body"], exact=bool(re.search(r"""['"\\]""", parts.get("heredoc_start", ""))))


class _StdinTracker:
    """Follows pipes and redirections to work out what a command reads on stdin, as in `echo 'rm a' | sh`."""

    def __init__(self, words: Callable[[list[Node]], list[Word]], stdin: str) -> None:
        """`words` expands nodes to shell words, and `stdin` is the input of the script as a whole."""
        self._words = words
        # It isn't known which command reads which part of it, so it is never exact, and satisfies no allowlist.
        self._script_input = Word(stdin, False) if stdin else UNKNOWN_WORD
        self.has_used_script_input = False
        self._piped_from: dict[Node, Node] = {}
        self._redirected: dict[Node, list[Node]] = {}

    # The walker notes these on its way down, because asking tree-sitter for a node's parent searches from the root.
    def note_pipeline(self, node: Node) -> None:
        self._piped_from |= {after: before for before, after in pairwise(node.named_children)}

    def note_redirected(self, statement: Node) -> None:
        # The grammar attaches a redirection to the whole statement, though it belongs to the last command.
        command = statement.named_children[0]
        while command.type in ("pipeline", "list", "negated_command"):
            command = command.named_children[-1]
        for redirect in statement.children_by_field_name("redirect"):
            nested = redirect.children_by_field_name("redirect")
            self._redirected.setdefault(command, []).extend([redirect, *nested])
            # In `cat <<E | sh`, the grammar puts the rest of the pipeline inside the redirection.
            for rest in (child for child in redirect.named_children if child.type == "pipeline"):
                first = rest.named_children[0]
                self._piped_from[first.named_children[0] if first.type == "pipeline" else first] = command

    def redirects_of(self, command: Node) -> list[Node]:
        own = (child for child in command.named_children if child.type in _REDIRECTS)
        return [*own, *self._redirected.get(command, ())]

    def input_of(self, command: Node | None) -> Word:
        if command is None:
            return UNKNOWN_WORD
        for redirect in self.redirects_of(command):
            if redirect.type == "heredoc_redirect" and (body := _heredoc_body(redirect)):
                text = body.text if body.exact else unescape_backticks(body.text)
                return Word(text, body.exact or not re.search(r"[$`]", text))
            source = redirect.named_children[-1:]
            if redirect.type == "herestring_redirect":
                return next(iter(self._words(source)), Word(""))
            if source and source[0].type == "process_substitution":
                return self.output_of_substitution(source[0])
        if before := self._piped_from.get(command):
            return self._printed_by(before)
        self.has_used_script_input = True
        return self._script_input

    def output_of_substitution(self, process_substitution: Node) -> Word:
        inside = process_substitution.named_children
        return self._printed_by(inside[0]) if inside else Word("")

    def _printed_by(self, node: Node) -> Word:
        """Returns what a command prints, if it is echo, printf, cat or tee."""
        node = node.named_children[0] if node.type == "redirected_statement" else node
        if node.type != "command":
            return UNKNOWN_WORD
        words = self._words([child for child in node.named_children if child.type not in _REDIRECTS])
        program = program_name(words[0]) if words else ""
        if program in ("cat", "tee"):
            given = self.input_of(node)
            return given._replace(exact=given.exact and len(words) == 1)
        if program not in ("echo", "printf"):
            return UNKNOWN_WORD
        printed = [word.text for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
        exact = all(word.exact for word in words) and not re.search(r"[%\\]", "".join(printed))
        return Word(unescape_c(" ".join(printed)), exact)


class _Walker:
    """Goes through a shell script in order, following its variables and its directory."""

    def __init__(self, budget: _ParseBudget, cwd: str | None, home: str, stdin: str) -> None:
        self.analysis = Analysis()
        self._budget = budget
        self._variables = {"HOME": home, "PWD": cwd or UNKNOWN}
        self.stdin_tracker = _StdinTracker(self._words, stdin)
        self._functions: set[str] = set()
        self._source = b""
        self._nesting = 0
        self._needs_allow = True
        self._in_loop = False

    def _variable(self, name: str, default: str = UNKNOWN) -> str:
        value = self._variables.get(name, default)
        self._budget.spend(len(value) // 16)  # Reading costs budget, because values can multiply.
        return value

    def _set_variable(self, name: str, value: str) -> None:
        self._variables[name] = value[:4000]

    @property
    def _cwd(self) -> str | None:
        return None if UNKNOWN in (directory := self._variable("PWD")) else directory

    def script(self, text: Word, syntax: Syntax | None = None, first_substitution: bool = False) -> None:
        """Walks a script. With `first_substitution`, only the `$(…)` with which the text begins is walked."""
        if not text.exact and self._needs_allow:
            self.analysis.unresolved.append(text.text)
        if self._nesting >= _MAX_NESTING:
            raise _TooComplex
        outer_source, outer_directory = self._source, self._variable("PWD")
        self._nesting += 1
        if syntax is None:
            self._shell(text.text, first_substitution)
        else:
            self._budget.spend(len(text.text))
            for command in commands_in(syntax, text.text):
                self.script(Word(command))
        self._nesting -= 1
        self._source = outer_source
        self._set_variable("PWD", outer_directory)

    def _shell(self, text: str, first_substitution: bool) -> None:
        text = text.replace(UNKNOWN, UNKNOWN_VARIABLE).replace("\r\n", "\n")
        self._source = text.encode(errors="replace")
        root = self._budget.parse(self._source)
        opening = root.descendant_for_byte_range(0, 2) if first_substitution else None
        if opening and opening.parent and opening.parent.type == "command_substitution":
            root = opening.parent
        self._visit(root)
        unparsed = [root] if root.is_error else [child for child in root.children if child.has_error]
        for broken in unparsed:
            self.analysis.unresolved.append(node_text(broken))
            for words in guess_commands(node_text(broken)):
                self._command(words, [], None)

    def _visit(self, node: Node) -> None:
        kind = node.type
        if kind == "command":
            self._simple_command(node)
        elif kind == "for_statement" and not self._in_loop:
            self._loop(node)
        elif kind == "command_substitution" and (text := node_text(node).strip()).startswith("`"):
            self.script(Word(unescape_backticks(text[1:-1])))
        elif kind != "heredoc_body":
            self._record(node)
            self._visit_children(node)

    def _record(self, node: Node) -> None:
        """Records what a node itself does, apart from its children."""
        match node.type:
            case "pipeline":
                self.stdin_tracker.note_pipeline(node)
                self.analysis.pipelines.append(" ".join(node_text(node)[:2000].split()))
            case "redirected_statement":
                self.stdin_tracker.note_redirected(node)
            case "variable_assignment":
                self._assign(node)
            case "function_definition":
                self._function(node)
            case "heredoc_redirect" if (body := _heredoc_body(node)) and not body.exact:
                self._substitutions(body.text)
            case "file_redirect":
                self._redirect(node)
            case "declaration_command" | "unset_command":
                self._declaration(node)
            case "word" | "regex" | "extglob_pattern" if re.search(rb"`|\$\(", node.text or b""):
                self._substitutions(node_text(node))

    def _visit_children(self, node: Node) -> None:
        directory = self._variable("PWD")
        stack = node.named_children[::-1]
        # A chain of && or || nests as deep as it is long, so it is flattened to avoid deep recursion.
        while stack and node.type == stack[-1].type == "list":
            stack += reversed(stack.pop().named_children)
        for child in reversed(stack):
            self._visit(child)
        if node.type in _SUBSHELLS:
            self._set_variable("PWD", directory)

    def _substitutions(self, text: str) -> None:
        """Walks the command substitutions that the grammar leaves as text, such as backticks in a heredoc."""
        for found in substitutions_in(text):
            if isinstance(found, str):
                self.script(Word(found))
            else:
                self.script(Word(_until_closed(text[found : found + 4000])), first_substitution=True)

    def _words(self, nodes: list[Node]) -> list[Word]:
        return expand_words(nodes, self._source, self._variable)

    def _assign(self, node: Node) -> None:
        name = node_text(node.children[0]).partition("[")[0]
        earlier = self._variable(name, "") if node.children[1].type == "+=" else ""
        value = node.child_by_field_name("value")
        assigned = expand_part(value, self._variable, quoted=True).text if value else ""
        self._set_variable(name, earlier + assigned)
        self.analysis.assigned.append(name)

    def _declaration(self, node: Node) -> None:
        keyword = node_text(node.children[0])
        parts = [node_text(child) for child in node.named_children]
        if keyword == "unset":
            self._functions.clear()
        elif keyword == "export" or any(re.match(r"-\w*[xn]", part) for part in parts):
            # An exported variable reaches every later command, as if it stood before each.
            exported = [part if "=" in part else f"{part}=" for part in parts if not part.startswith("-")]
            self.analysis.commands.append(Command([Word(":")], exported, self._cwd, self._needs_allow))

    def _loop(self, node: Node) -> None:
        """Walks the body of a `for` loop once for each of its first values."""
        name = node_text(node.named_children[0])
        values = node.children_by_field_name("value")
        self.analysis.assigned.append(name)
        for value in values:
            self._visit(value)
        self._in_loop = True
        for word in self._words(values)[:_MAX_LOOP_VALUES] or [Word(UNKNOWN)]:
            self._set_variable(name, UNKNOWN if "*" in word.text else word.text)
            self._visit(node.named_children[-1])
        self._in_loop = False

    def _function(self, node: Node) -> None:
        name = node_text(node.named_children[0])
        body = node.named_children[-1].text or b""
        if node.parent and node.parent.type == "program":
            self._functions.add(name)
        own = re.escape(name.encode())
        forks_itself = re.search(rb"(?:^|[\s;{(|&])%s\s*(?:&|\|\s*%s(?!\w))" % (own, own), body)
        if forks_itself and not _CONDITIONS.search(body):
            self.analysis.fork_bombs.append(node_text(node))

    def _redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        paths = self.analysis.written if ">" in operator else self.analysis.read
        for target in self._words(node.children_by_field_name("destination")[:1]):
            if not (operator in (">&", "<&") and re.fullmatch(r"\d+-?|-", target.text)):
                paths.append(normpath(join(self._cwd or UNKNOWN, target.text)))

    def _simple_command(self, node: Node) -> None:
        for child in node.named_children:
            # An assignment before a command holds for that command alone, so only its parts are visited.
            if child.type == "variable_assignment":
                for part in child.named_children:
                    self._visit(part)
            else:
                self._visit(child)
        parts = [child for child in node.children if child.type not in _NOT_ARGUMENTS]
        # The grammar makes the arguments that follow a redirection its children.
        for redirect in self.stdin_tracker.redirects_of(node):
            parts += redirect.children_by_field_name("destination")[1:]
            parts += redirect.children_by_field_name("argument")
        assignments = [node_text(child) for child in node.named_children if child.type == "variable_assignment"]
        self._command(self._words(parts), assignments, node)

    def _command(self, words: list[Word], assignments: list[str], node: Node | None) -> None:
        """Records a command, and then each command or script that it wraps."""
        self._budget.spend(5 + len(words))
        start = len(list(takewhile(_precedes_command, words)))
        assignments = [*assignments, *(word.text for word in words[:start] if "=" in word.text)]
        if not (words := words[start:]):
            return
        wrapped_commands = []
        for wrapped in unwrap(words):
            self._budget.spend(len(wrapped.words or ()))
            wrapped_commands.append(wrapped)
        # A program such as ./timeout could be anything, so it doesn't count as the wrapper of that name.
        is_plain_name = words[0].exact and not re.match(r"(?!/usr/bin/|/bin/).*/", words[0].text)
        passes_through = is_plain_name and {wrapped.needs for wrapped in wrapped_commands} == {"inner"}
        needs_allow = self._needs_allow and not passes_through and words[0].text not in self._functions
        self.analysis.commands.append(Command(words, assignments, self._cwd, needs_allow))
        if words[0].text in ("cd", "pushd", "popd"):
            self._change_directory(words)
        for wrapped in wrapped_commands:
            outer = self._needs_allow
            self._needs_allow = outer and wrapped.needs != "outer"
            self._wrapped(wrapped, assignments, node)
            self._needs_allow = outer
        if node and program_name(words[0]) in (*SHELLS, "source", "."):
            for source in (child for child in node.named_children if child.type == "process_substitution"):
                self.script(self.stdin_tracker.output_of_substitution(source))

    def _wrapped(self, wrapped: Wrapped, assignments: list[str], node: Node | None) -> None:
        if wrapped.words is not None:
            self._command(wrapped.words, assignments, node)
            return
        if assignments:
            self.analysis.commands.append(Command([Word(":")], assignments, self._cwd, self._needs_allow))
        self.script(wrapped.script or self.stdin_tracker.input_of(node), wrapped.syntax)

    def _change_directory(self, words: list[Word]) -> None:
        targets = [word.text for word in words[1:] if word.text == "-" or not word.text.startswith("-")]
        default = self._variable("HOME") if words[0].text == "cd" else "-"
        target = targets[0] if targets else default
        known = target != "-" and UNKNOWN not in target and (self._cwd or target.startswith("/"))
        self._set_variable("PWD", normpath(join(self._cwd or "/", target)) if known else UNKNOWN)
