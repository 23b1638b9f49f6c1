"""What a shell word comes to, as far as can be told without running anything."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

# Stands for text that only the running script knows.
UNKNOWN = "\0"
_SPLIT = "\1"
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_SUBSTITUTION = re.compile(r"\\.|`((?:[^`\\]|\\.)*)`|(\$\((?!\())", re.DOTALL)
_NAMING = re.compile(
    r"(?:\$\(|`)\s*(?:echo|printf|which|command -v|type -[pP]) +(['\"]?)([\w ./=-]+)\1\s*[)`]"
)


class Word(NamedTuple):
    # With the best guess for each expansion, or UNKNOWN.
    text: str
    exact: bool = True


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def unescape_c(text: str) -> str:
    def one(match: re.Match[str]) -> str:
        try:
            return codecs.decode(match[0], "unicode_escape")
        except UnicodeError:
            return match[0]

    return re.sub(r"\\(?:x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|u[0-9a-cA-C][0-9a-fA-F]{3}|[ntr\\'\"])", one, text)


def unescape_backticks(text: str) -> str:
    return re.sub(r"\\([`$\\])", r"\1", text)


def substitutions_in(text: str) -> Iterator[str | int]:
    """The script in each pair of backticks, and the offset of each `$(`."""
    for match in _SUBSTITUTION.finditer(text):
        if match[1] is not None:
            yield unescape_backticks(match[1])
        elif match[2]:
            yield match.start()


def _value(node: Node, variables: dict[str, str], quoted: bool) -> Word:
    kind, text = node.type, text_of(node)
    if (
        kind in ("word", "number", "variable_name", "$", "==", "=~", "test_operator")
        and not node.named_child_count
    ):
        return Word(
            re.sub(r"\\(.)", lambda match: match[1].strip("\n"), text, flags=re.DOTALL), "`" not in text
        )
    if kind == "raw_string":
        return Word(text[1:-1])
    if kind == "ansi_c_string":
        return Word(unescape_c(text[2:-1]))
    if kind == "string":
        return _double_quoted(node, variables)
    if kind in ("concatenation", "command_name", "translated_string"):
        parts = [
            _value(child, variables, quoted)
            for child in node.children
            if (kind, child.type) != ("translated_string", "$")
        ]
        return Word("".join(part.text for part in parts), all(part.exact for part in parts))
    guess = UNKNOWN
    if named := re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?[-=?]([\w ./-]*))?\}", text.strip()):
        name = named[1] or named[2]
        guess = " " if name == "IFS" else variables.get(name, named[3] or UNKNOWN)
    elif naming := _NAMING.fullmatch(text.strip()):
        guess = naming[2]
    elif text.strip() in ("$(pwd)", "`pwd`"):
        guess = variables.get("PWD", UNKNOWN)
    return Word(guess if quoted else guess.replace(" ", _SPLIT), exact=False)


def _double_quoted(node: Node, variables: dict[str, str]) -> Word:
    raw, pieces, done, exact = node.text or b"", [], 1, True

    def literal(end: int) -> str:
        return re.sub(
            r'\\([$`"\\\n])', lambda match: match[1].strip("\n"), raw[done:end].decode(errors="replace")
        )

    for child in node.named_children:
        if child.type != "string_content":
            inner = child.text or b""
            pieces += [
                literal(child.end_byte - node.start_byte - len(inner.lstrip())),
                _value(child, variables, True).text,
            ]
            done, exact = child.end_byte - node.start_byte, False
    return Word("".join([*pieces, literal(-1)]), exact)


def assigned_value(node: Node | None, variables: dict[str, str]) -> str:
    return _value(node, variables, quoted=True).text if node else ""


def words_of(nodes: list[Node], source: bytes, variables: dict[str, str]) -> list[Word]:
    words: list[Word] = []
    previous = None
    for node in nodes:
        word, raw = _value(node, variables, quoted=False), text_of(node)
        if raw == "~" or raw.startswith("~/"):
            word = word._replace(text=variables.get("HOME", UNKNOWN) + word.text[1:])
        # The grammar splits a word at a line continuation, where the shell joins it.
        if words and previous and not source[previous.end_byte : node.start_byte].replace(b"\\\n", b""):
            earlier = words.pop()
            word = Word(earlier.text + word.text, earlier.exact and word.exact)
        previous = node
        if (
            node.type != "string"
            and "'" not in raw
            and '"' not in raw
            and (braces := _BRACES.search(word.text))
        ):
            start, end = word.text[: braces.start()], word.text[braces.end() :]
            words += [
                Word(start + choice + end, False)
                for choice in braces[1].split(",")[:50]
                if start + choice + end
            ]
        elif _SPLIT in word.text or (not word.text and not word.exact):
            words += [Word(part, False) for part in word.text.split(_SPLIT) if part]
        else:
            words.append(word)
    return words
