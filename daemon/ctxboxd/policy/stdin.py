"""Works out what a command reads on stdin, where the script shows it: a pipe, a heredoc or a here-string.

The rules need this to judge commands such as `echo 'rm a' | sh`.
"""

import re
from collections.abc import Callable
from itertools import pairwise

from tree_sitter import Node

from ctxboxd.policy.words import UNKNOWN, Word, node_text, unescape_backticks, unescape_c
from ctxboxd.policy.wrappers import program_name

REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_UNKNOWN_INPUT = Word(UNKNOWN, False)


def heredoc_body(redirect: Node) -> Word | None:
    """Returns a heredoc's text, which is exact if its delimiter is quoted."""
    parts = {child.type: node_text(child) for child in redirect.children}
    if "heredoc_body" not in parts:
        return None
    return Word(parts["heredoc_body"], exact=bool(re.search(r"""['"\\]""", parts.get("heredoc_start", ""))))


class StdinTracker:
    """Remembers a script's pipes and redirections, to work out what each command reads on stdin."""

    def __init__(self, words: Callable[[list[Node]], list[Word]], stdin: str) -> None:
        """`words` expands nodes to shell words, and `stdin` is the input of the script as a whole."""
        self._words = words
        # It isn't known which command reads which part of it, so it is never exact and never satisfies an
        # allowlist.
        self._script_input = Word(stdin, False) if stdin else _UNKNOWN_INPUT
        self.has_used_script_input = False
        self._piped_from: dict[Node, Node] = {}
        self._redirected: dict[Node, list[Node]] = {}

    # The walker notes pipelines and redirections on its way down, because asking tree-sitter for a node's parent
    # searches from the root.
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
        own = (child for child in command.named_children if child.type in REDIRECTS)
        return [*own, *self._redirected.get(command, ())]

    def input_of(self, command: Node | None) -> Word:
        if command is None:
            return _UNKNOWN_INPUT
        for redirect in self.redirects_of(command):
            if redirect.type == "heredoc_redirect" and (body := heredoc_body(redirect)):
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
            return _UNKNOWN_INPUT
        words = self._words([child for child in node.named_children if child.type not in REDIRECTS])
        program = program_name(words[0]) if words else ""
        if program in ("cat", "tee"):
            given = self.input_of(node)
            return given._replace(exact=given.exact and len(words) == 1)
        if program not in ("echo", "printf"):
            return _UNKNOWN_INPUT
        printed = [word.text for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
        exact = all(word.exact for word in words) and not re.search(r"[%\\]", "".join(printed))
        return Word(unescape_c(" ".join(printed)), exact)
