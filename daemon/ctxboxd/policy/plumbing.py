"""What a command reads on stdin, where the script spells that out: pipes, heredocs and the like."""

import re
from collections.abc import Callable
from itertools import pairwise

from tree_sitter import Node

from ctxboxd.policy.words import UNKNOWN, Word, text_of, unescape_backticks, unescape_c
from ctxboxd.policy.wrappers import program_name

REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_UNSEEN = Word(UNKNOWN, False)


def heredoc_body(redirect: Node) -> Word | None:
    """Returns a heredoc's text, which is exact if its delimiter is quoted."""
    parts = {child.type: text_of(child) for child in redirect.children}
    if "heredoc_body" not in parts:
        return None
    return Word(parts["heredoc_body"], exact=bool(re.search(r"""['"\\]""", parts.get("heredoc_start", ""))))


class Plumbing:
    """Remembers a script's pipes and redirections, to work out what each command reads on stdin."""

    def __init__(self, words: Callable[[list[Node]], list[Word]], stdin: str) -> None:
        """`stdin` is what the script itself is given."""
        self._words = words
        # Which command reads which part of it can't be told, so it never satisfies an allowlist.
        self._own_input = Word(stdin, False) if stdin else _UNSEEN
        self.has_used_own_input = False
        self._piped_from: dict[Node, Node] = {}
        self._redirected: dict[Node, list[Node]] = {}

    # Both are noted on the way down, because asking a node for its parent searches from the root.
    def note_pipeline(self, node: Node) -> None:
        self._piped_from |= {after: before for before, after in pairwise(node.named_children)}

    def note_redirected(self, statement: Node) -> None:
        # The grammar hangs a redirection on the whole statement that its command ends.
        command = statement.named_children[0]
        while command.type in ("pipeline", "list", "negated_command"):
            command = command.named_children[-1]
        for redirect in statement.children_by_field_name("redirect"):
            nested = redirect.children_by_field_name("redirect")
            self._redirected.setdefault(command, []).extend([redirect, *nested])
            for rest in (child for child in redirect.named_children if child.type == "pipeline"):
                first = rest.named_children[0]
                self._piped_from[first.named_children[0] if first.type == "pipeline" else first] = command

    def redirects_of(self, command: Node) -> list[Node]:
        own = (child for child in command.named_children if child.type in REDIRECTS)
        return [*own, *self._redirected.get(command, ())]

    def input_of(self, command: Node | None) -> Word:
        if command is None:
            return _UNSEEN
        for redirect in self.redirects_of(command):
            if redirect.type == "heredoc_redirect" and (body := heredoc_body(redirect)):
                text = body.text if body.exact else unescape_backticks(body.text)
                return Word(text, body.exact or not re.search(r"[$`]", text))
            source = redirect.named_children[-1:]
            if redirect.type == "herestring_redirect":
                return next(iter(self._words(source)), Word(""))
            if source and source[0].type == "process_substitution":
                return self.substituted(source[0])
        before = self._piped_from.get(command)
        self.has_used_own_input |= not before
        return self._printed_by(before) if before else self._own_input

    def substituted(self, process_substitution: Node) -> Word:
        inside = process_substitution.named_children
        return self._printed_by(inside[0]) if inside else Word("")

    def _printed_by(self, node: Node) -> Word:
        node = node.named_children[0] if node.type == "redirected_statement" else node
        if node.type != "command":
            return _UNSEEN
        words = self._words([child for child in node.named_children if child.type not in REDIRECTS])
        program = program_name(words[0]) if words else ""
        if program in ("cat", "tee"):
            given = self.input_of(node)
            return given._replace(exact=given.exact and len(words) == 1)
        if program not in ("echo", "printf"):
            return _UNSEEN
        printed = [word.text for word in words[1:] if not re.fullmatch(r"-[neE]+|%s(\\n)?", word.text)]
        exact = all(word.exact for word in words) and not re.search(r"[%\\]", "".join(printed))
        return Word(unescape_c(" ".join(printed)), exact)
