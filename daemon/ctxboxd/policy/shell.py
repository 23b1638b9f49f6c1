"""Finds every command that a script would run, wherever it stands."""

import re
from functools import cache
from itertools import pairwise
from os.path import join, normpath
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ctxboxd.policy import foreign
from ctxboxd.policy.words import (
    UNKNOWN,
    Word,
    assigned_value,
    substitutions_in,
    text_of,
    unescape_backticks,
    unescape_c,
    words_of,
)
from ctxboxd.policy.wrappers import ASSIGNMENT, SHELLS, Inner, program_name, rough_commands, unwrap

_KEYWORDS = frozenset(("{", "}", "!", "if", "then", "elif", "else", "do", "while", "until"))
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_MOST_NESTED, _MOST_LOOP_VALUES = 12, 8
_CONDITIONS = re.compile(rb"\b(?:if|case|test|return|while|for)\b|\[|&&|\|\||\(\(")


class Command(NamedTuple):
    words: list[Word]
    assignments: list[str]
    # Where it runs, if that can be told.
    cwd: str | None
    # False where an allowlist is satisfied by the wrapper around it or the command inside it.
    needs_allow: bool


class Analysis:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.pipelines: list[str] = []
        # Absolute paths that redirections write to.
        self.written: list[str] = []
        # Variables set for the rest of the script.
        self.assigned: list[str] = []
        # What could run something that can't be seen from here.
        self.unresolved: list[str] = []
        self.fork_bombs: list[str] = []
        self.too_deep = False


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())


def analyse(language: str, code: str, cwd: str | None, home: str) -> Analysis:
    walker = _Walker({"HOME": home, "PWD": cwd or UNKNOWN})
    try:
        walker.script(Word(code), language)
    except RecursionError:
        walker.found.too_deep = True
    return walker.found


class _Walker:
    def __init__(self, variables: dict[str, str]) -> None:
        self.found = Analysis()
        self._variables = variables
        self._parser = Parser(_bash())
        self._functions: set[str] = set()
        self._source = b""
        self._piped_from: dict[Node, Node] = {}
        self._redirected: dict[Node, list[Node]] = {}
        self._nesting = 0
        self._needs_allow = True
        self._in_loop = False

    @property
    def _cwd(self) -> str | None:
        return None if UNKNOWN in self._variables["PWD"] else self._variables["PWD"]

    def script(self, text: Word, language: str = "shell", first_substitution: bool = False) -> None:
        if not text.exact and self._needs_allow:
            self.found.unresolved.append(text.text)
        if self._nesting >= _MOST_NESTED:
            raise RecursionError
        outer = self._source, self._variables["PWD"]
        self._nesting += 1
        if language != "shell":
            for command in foreign.commands_in(language, text.text):
                self.script(Word(command))
        else:
            self._source = (
                text.text.replace(UNKNOWN, "${ctxbox_unknown}").replace("\r\n", "\n").encode(errors="replace")
            )
            root = self._parser.parse(self._source).root_node
            opening = root.descendant_for_byte_range(0, 2) if first_substitution else None
            if opening and opening.parent and opening.parent.type == "command_substitution":
                root = opening.parent
            self._visit(root)
            for broken in [root] if root.is_error else [child for child in root.children if child.has_error]:
                self._guess_at(text_of(broken))
        self._nesting -= 1
        self._source, self._variables["PWD"] = outer

    def _guess_at(self, text: str) -> None:
        self.found.unresolved.append(text)
        for words in rough_commands(text):
            self._command(words, [], None)

    def _visit(self, node: Node) -> None:
        kind = node.type
        if kind == "command":
            return self._simple(node)
        if kind in ("pipeline", "redirected_statement"):
            self._note_plumbing(node)
        if kind == "variable_assignment":
            self._assign(node)
        elif kind == "for_statement" and not self._in_loop:
            return self._loop(node)
        elif kind == "function_definition":
            self._function(node)
        elif kind == "heredoc_redirect" and (body := _heredoc(node)) and not body.exact:
            self._substitutions(body.text)
        elif kind == "file_redirect":
            self._redirect(node)
        elif kind == "pipeline":
            self.found.pipelines.append(" ".join(text_of(node)[:2000].split()))
        elif kind in ("declaration_command", "unset_command"):
            self._declaration(node)
        elif kind == "command_substitution" and (text := text_of(node).strip()).startswith("`"):
            return self.script(Word(unescape_backticks(text[1:-1])))
        elif kind in ("word", "regex", "extglob_pattern") and re.search(rb"`|\$\(", node.text or b""):
            self._substitutions(text_of(node))
        elif kind == "heredoc_body":
            return None
        directory = self._variables["PWD"]
        children = list(node.named_children)
        while (
            children and kind == children[0].type == "list"
        ):  # A chain nests to the left, as deep as it is long.
            children[:1] = children[0].named_children
        for child in children:
            self._visit(child)
        if kind in ("subshell", "command_substitution", "pipeline", "function_definition"):
            self._variables["PWD"] = directory
        return None

    def _substitutions(self, text: str) -> None:
        """The grammar misses these in some places, such as backticks in a heredoc."""
        for found in substitutions_in(text):
            if isinstance(found, str):
                self.script(Word(found))
            else:
                rest = text[found : found + 4000]
                line = rest.partition("\n")[0]
                self.script(
                    Word(line if line.count("(") <= line.count(")") else rest), first_substitution=True
                )

    def _words(self, nodes: list[Node]) -> list[Word]:
        return words_of(nodes, self._source, self._variables)

    def _assign(self, node: Node) -> None:
        name = text_of(node.children[0]).partition("[")[0]
        earlier = self._variables.get(name, "") if node.children[1].type == "+=" else ""
        self._variables[name] = (
            earlier + assigned_value(node.child_by_field_name("value"), self._variables)
        )[:4000]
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
            self._variables[name] = UNKNOWN if "*" in word.text else word.text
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
        for target in self._words(node.children_by_field_name("destination")[:1]) if ">" in operator else ():
            if not (operator == ">&" and re.fullmatch(r"\d+-?|-", target.text)):
                self.found.written.append(normpath(join(self._cwd or UNKNOWN, target.text)))

    def _simple(self, node: Node) -> None:
        for child in node.named_children:
            # An assignment before a command holds for that command alone.
            for part in child.named_children if child.type == "variable_assignment" else [child]:
                self._visit(part)
        parts = [
            child
            for child in node.children
            if child.type not in ("variable_assignment", "comment", *_REDIRECTS)
        ]
        # The grammar files the arguments that follow a redirection under it.
        for redirect in self._redirects(node):
            parts += [
                *redirect.children_by_field_name("destination")[1:],
                *redirect.children_by_field_name("argument"),
            ]
        assignments = [text_of(child) for child in node.named_children if child.type == "variable_assignment"]
        self._command(self._words(parts), assignments, node)

    def _command(self, words: list[Word], assignments: list[str], node: Node | None) -> None:
        start = 0
        while start < len(words) and (words[start].text in _KEYWORDS or ASSIGNMENT.match(words[start].text)):
            start += 1
        assignments = [*assignments, *(word.text for word in words[:start] if "=" in word.text)]
        if not (words := words[start:]):
            return
        inners = list(unwrap(words))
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
                self.script(
                    self._printed_by(source.named_children[0]) if source.named_child_count else Word("")
                )

    def _inner(self, inner: Inner, assignments: list[str], node: Node | None) -> None:
        if inner.words is not None:
            return self._command(inner.words, assignments, node)
        if assignments:
            self.found.commands.append(Command([Word(":")], assignments, self._cwd, self._needs_allow))
        return self.script(inner.script or self._input_of(node), inner.language)

    def _change_directory(self, words: list[Word]) -> None:
        targets = [word.text for word in words[1:] if word.text == "-" or not word.text.startswith("-")]
        target = targets[0] if targets else self._variables["HOME"] if words[0].text == "cd" else "-"
        known = target != "-" and UNKNOWN not in target and (self._cwd or target.startswith("/"))
        self._variables["PWD"] = normpath(join(self._cwd or "/", target)) if known else UNKNOWN

    def _input_of(self, node: Node | None) -> Word:
        """What a command reads on stdin, where the script spells that out."""
        for redirect in self._redirects(node) if node else ():
            if redirect.type == "heredoc_redirect" and (body := _heredoc(redirect)):
                text = body.text if body.exact else unescape_backticks(body.text)
                return Word(text, body.exact or not re.search(r"[$`]", text))
            if redirect.type == "herestring_redirect":
                return next(iter(self._words(redirect.named_children[-1:])), Word(""))
            if (
                source := redirect.named_children[-1]
            ).type == "process_substitution" and source.named_child_count:
                return self._printed_by(source.named_children[0])
        before = self._piped_from.get(node) if node else None
        return self._printed_by(before) if before else Word(UNKNOWN, False)

    def _redirects(self, command: Node) -> list[Node]:
        own = (child for child in command.named_children if child.type in _REDIRECTS)
        return [*own, *self._redirected.get(command, ())]

    def _note_plumbing(self, node: Node) -> None:
        """Recorded on the way down, because asking a node for its parent searches from the root."""
        if node.type == "pipeline":
            self._piped_from |= {after: before for before, after in pairwise(node.named_children)}
            return
        # The grammar hangs a redirection on the whole statement that its command ends.
        command = node.named_children[0]
        while command.type in ("pipeline", "list", "negated_command"):
            command = command.named_children[-1]
        for redirect in node.children_by_field_name("redirect"):
            self._redirected.setdefault(command, []).extend(
                [redirect, *redirect.children_by_field_name("redirect")]
            )
            for rest in (child for child in redirect.named_children if child.type == "pipeline"):
                first = rest.named_children[0]
                self._piped_from[first.named_children[0] if first.type == "pipeline" else first] = command

    def _printed_by(self, node: Node) -> Word:
        node = node.named_children[0] if node.type == "redirected_statement" else node
        parts = (
            [child for child in node.named_children if child.type not in _REDIRECTS]
            if node.type == "command"
            else []
        )
        words = self._words(parts) or [Word(UNKNOWN, False)]
        if program_name(words[0]) in ("cat", "tee"):
            given = self._input_of(node)
            return given._replace(exact=given.exact and len(words) == 1)
        if program_name(words[0]) not in ("echo", "printf"):
            return Word(UNKNOWN, False)
        printed = [word.text for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
        exact = all(word.exact for word in words) and not re.search(r"[%\\]", "".join(printed))
        return Word(unescape_c(" ".join(printed)), exact)


def _heredoc(redirect: Node) -> Word | None:
    """The body, which is exact if the delimiter is quoted."""
    parts = {child.type: text_of(child) for child in redirect.children}
    if "heredoc_body" not in parts:
        return None
    return Word(parts["heredoc_body"], exact=bool(re.search(r"""['"\\]""", parts.get("heredoc_start", ""))))
