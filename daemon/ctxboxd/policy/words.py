"""Expands shell words, as far as that is possible without running anything."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from ctxboxd.support.text import unescape_c

# Stands for text that only the running script knows.
UNKNOWN = "\0"
# Marks a space in an unquoted variable's value, where the shell splits the word.
_FIELD_SEPARATOR = "\1"
_BRACES = re.compile(r"\{([^{},]*+,[^{}]*+)\}")
_SUBSTITUTION = re.compile(r"\\.|`((?:[^`\\]|\\.)*)`|(\$\((?!\())", re.DOTALL)
# A substitution whose value can be guessed, such as $(which git).
_PRINTS_ITS_ARGUMENT = re.compile(
    r"(?:\$\(|`)\s*(?:echo|printf|which|command -v|type -[pP]) +(['\"]?)([\w ./=-]+)\1\s*[)`]"
)
_LITERALS = ("word", "number", "variable_name", "$", "==", "=~", "test_operator")

# Takes a variable's name and a default, and returns the value.
Lookup = Callable[[str, str], str]


class Word(NamedTuple):
    """One shell word. Unless it is `exact`, its expansions are replaced by guesses or by UNKNOWN."""

    text: str
    exact: bool = True


UNKNOWN_WORD = Word(UNKNOWN, exact=False)


def node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def unescape_backticks(text: str) -> str:
    return re.sub(r"\\([`$\\])", r"\1", text)


def substitutions_in(text: str) -> Iterator[str | int]:
    """Yields the script in each pair of backticks, and the offset of each `$(`."""
    for match in _SUBSTITUTION.finditer(text):
        if match[1] is not None:
            yield unescape_backticks(match[1])
        elif match[2]:
            yield match.start()


def joined(parts: list[Word], separator: str = " ") -> Word:
    return Word(separator.join(part.text for part in parts), all(part.exact for part in parts))


def expand_part(node: Node, variable: Lookup, quoted: bool) -> Word:
    """Returns the value of one part of a word. `quoted` keeps a variable's value from being split."""
    kind, text = node.type, node_text(node)
    if kind in _LITERALS and not node.named_child_count:
        unescaped = re.sub(r"\\(.)", lambda match: match[1].strip("\n"), text, flags=re.DOTALL)
        return Word(unescaped, exact="`" not in text)
    if kind == "raw_string":
        return Word(text[1:-1])
    if kind == "ansi_c_string":
        return Word(unescape_c(text[2:-1]))
    if kind == "string":
        return _double_quoted(node, variable)
    if kind in ("concatenation", "command_name", "translated_string"):
        children = (child for child in node.children if (kind, child.type) != ("translated_string", "$"))
        return joined([expand_part(child, variable, quoted) for child in children], "")
    guess = UNKNOWN
    if named := re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?[-=?]([\w ./-]*))?\}", text.strip()):
        name = named[1] or named[2]
        guess = " " if name == "IFS" else variable(name, named[3] or UNKNOWN)
    elif printed := _PRINTS_ITS_ARGUMENT.fullmatch(text.strip()):
        guess = printed[2]
    elif text.strip() in ("$(pwd)", "`pwd`"):
        guess = variable("PWD", UNKNOWN)
    return Word(guess if quoted else guess.replace(" ", _FIELD_SEPARATOR), exact=False)


def _double_quoted(node: Node, variable: Lookup) -> Word:
    raw = node.text or b""
    parts = []
    done = 1  # The offset up to which `raw` has been read, starting after the opening quote.

    def literal(end: int) -> Word:
        text = raw[done:end].decode(errors="replace")
        return Word(re.sub(r'\\([$`"\\\n])', lambda match: match[1].strip("\n"), text))

    for child in node.named_children:
        if child.type != "string_content":
            start = child.end_byte - node.start_byte - len((child.text or b"").lstrip())
            parts += [literal(start), Word(expand_part(child, variable, quoted=True).text, exact=False)]
            done = child.end_byte - node.start_byte
    return joined([*parts, literal(-1)], "")


def expand_words(nodes: list[Node], source: bytes, variable: Lookup) -> list[Word]:
    words: list[Word] = []
    for group in _adjacent_groups(nodes, source):
        text, exact = joined([expand_part(node, variable, quoted=False) for node in group], "")
        first = node_text(group[0])
        if first == "~" or first.startswith("~/"):
            text = variable("HOME", UNKNOWN) + text[1:]
        is_quoted = all(node.type == "string" or re.search("['\"]", node_text(node)) for node in group)
        words += _split(Word(text, exact), is_quoted)
    return words


def _adjacent_groups(nodes: list[Node], source: bytes) -> list[list[Node]]:
    """Groups the nodes that make one shell word. The grammar splits some, as at a line continuation."""
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and not source[groups[-1][-1].end_byte : node.start_byte].replace(b"\\\n", b""):
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _split(word: Word, is_quoted: bool) -> list[Word]:
    """Expands braces, or splits the value of an unquoted variable."""
    if not is_quoted and (braces := _BRACES.search(word.text)):
        start, end = word.text[: braces.start()], word.text[braces.end() :]
        texts = [start + choice + end for choice in braces[1].split(",")[:50]]
    elif _FIELD_SEPARATOR in word.text or (not word.text and not word.exact):
        texts = word.text.split(_FIELD_SEPARATOR)
    else:
        return [word]
    return [Word(text, False) for text in texts if text]
