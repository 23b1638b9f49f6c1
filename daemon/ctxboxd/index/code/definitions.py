"""Divides source code at its definitions, and lists the names that it defines. No I/O."""

import re
import time
from typing import NamedTuple

from tree_sitter import Node, Parser

from ctxboxd.index.code.grammars import GRAMMARS, Grammar
from ctxboxd.index.code.macros import without_macros
from ctxboxd.index.code.naming import assigned_kind, is_prototype, name_of, title_of_call
from ctxboxd.index.formats.base import SEPARATOR, Cut

# A larger file, or one with longer lines, was made by a program.
_LARGEST_PARSED, _LONGEST_MEAN_LINE = 4 << 20, 500
_PARSE_SECONDS, _PARSE_SECONDS_A_BYTE, _PIECE_BYTES = 0.5, 4e-6, 1 << 14
_DEEPEST, _LONGEST_HEADING = 40, 300
_LEADS_IN = ("comment", "attribute_item", "decorator")
_BODIES = ("block", "body_statement", "class_body", "declaration_list")
_NAMESPACES = ("namespace_definition", "namespace_declaration", "file_scoped_namespace_declaration")
_OVERLOAD = (b"@overload", b"@typing.overload", b"@t.overload")
_NO_TEXT = re.compile(rb"(?:[\s)\]};,]|\bend\b|#endif\b|\b(?:public|private|protected)\b:?)*+")
# For the languages that have no grammar here.
_DEFINITION = re.compile(
    r"^(?:[ \t]{0,4}(?:@|#|//|--|/\*| \*)[^\n]{0,300}\n){0,30}+([ \t]{0,4})"
    r"(?:(?:export|default|public|private|protected|internal|static|async|pub|abstract|final|open|override|local"
    r"|suspend|data|case) ){0,5}+(?:(?:def|defp|class|function|func|fun|fn|impl|struct|enum|trait|interface|module"
    r"|defmodule|object|protocol|type|sub) ([\w.:?!-]{1,100})|([\w:-]{1,100})(?=\(\) ?\{| <- function))",
    re.MULTILINE,
)


class Definitions(NamedTuple):
    cuts: list[Cut]
    # Each name that is defined, unqualified, after its offset.
    names: list[tuple[int, str]]


def _own_name(qualified: str) -> str:
    return re.split(r"\.|::|\\", qualified)[-1]


class _Walk:
    """Goes through one file's tree in order. Its offsets count bytes."""

    def __init__(self, source: bytes, grammar: Grammar, size: int) -> None:
        self._source, self._grammar, self._size = source, grammar, size
        # Each cut, and whether it only resumes the enclosing definition.
        self.cuts: list[tuple[int, str, bool]] = []
        self.names: list[tuple[int, str]] = []
        # Where the latest comments and attributes start, and their last row. They go with what stands right below.
        self._lead_in = (0, -2)
        self._namespaces: set[str] = set()
        # The latest name, if it is only an overload's signature.
        self._announced = ""

    def members(self, parent: Node, scope: str, is_local: bool = False, depth: int = 0) -> None:
        grammar = self._grammar
        for outer in parent.named_children if depth < _DEEPEST else ():
            start = self._lead_in[0] if outer.start_point.row <= self._lead_in[1] + 1 else outer.start_byte
            if outer.type.endswith(_LEADS_IN):
                if self._starts_line(start):
                    self._lead_in = start, outer.end_point.row - (outer.end_point.column == 0)
                continue
            node = self._unwrapped(outer)
            self._lead_in = self._lead_in if node.type in _BODIES else (0, -2)
            kind, name = self._kind_and_name(node, is_local)
            if node.type in _NAMESPACES and name:
                self._namespaces.add(self._within(scope, name))
                # Without braces, it holds for the rest of the file.
                if not node.child_by_field_name("body"):
                    scope = name
                    self._namespaces.add(name)
                    self.members(node, scope, depth=depth + 1)
                    continue
            if kind == "value" and name != "module.exports":
                self._note_name(outer, node, name)
            if kind and kind != "value":
                self._define(start, outer, node, kind, name, scope, depth)
            elif (node.end_point.row > node.start_point.row or node.type in _BODIES) and (
                grammar.nests or not kind
            ):
                inner = self._within(scope, name) if kind and "exports" not in name else scope
                self.members(node, inner, is_local, depth + 1)

    def _define(
        self, start: int, outer: Node, node: Node, kind: str, name: str, scope: str, depth: int
    ) -> None:
        heading = (
            f"{scope}{SEPARATOR}{name}".removeprefix(SEPARATOR)
            if kind == "titled"
            else self._within(scope, name)
        )
        self.cuts.append((self._source.rfind(b"\n", 0, start) + 1, heading[-_LONGEST_HEADING:], False))
        if kind != "titled" and node.type not in ("impl_item", *_NAMESPACES):
            self._note_name(outer, node, name)
        if kind == "container" or (self._grammar.nests and node.end_byte - node.start_byte > self._size):
            self.members(node, heading, kind != "container", depth + 1)
        self.cuts.append((self._source.find(b"\n", outer.end_byte - 1) + 1 or len(self._source), scope, True))

    def _note_name(self, outer: Node, node: Node, name: str) -> None:
        """Of a function's overloads in TypeScript or Python, only the last has the body, and counts."""
        if self._announced == name:
            self.names.pop()
        self.names.append((outer.start_byte, _own_name(name)))
        is_overload = node.type.endswith("_signature") or self._source.startswith(_OVERLOAD, outer.start_byte)
        self._announced = name if is_overload else ""

    def _within(self, scope: str, name: str) -> str:
        separator = (scope in self._namespaces and self._grammar.after_namespace) or self._grammar.separator
        return f"{scope}{separator}{name}" if scope else name

    def _starts_line(self, offset: int) -> bool:
        return not self._source[self._source.rfind(b"\n", max(offset - 200, 0), offset) + 1 : offset].strip()

    def _unwrapped(self, node: Node) -> Node:
        while node.type in self._grammar.wrappers:
            inside = [
                each
                for each in node.named_children
                if not each.type.endswith((*_LEADS_IN, "_list", "_clause"))
            ]
            if len(inside) != 1:
                break
            node = inside[0]
        return node

    def _kind_and_name(self, node: Node, is_local: bool) -> tuple[str, str]:
        grammar, kind = self._grammar, ""
        if node.type in grammar.functions:
            kind = (
                "" if node.type == "enum_specifier" and not node.child_by_field_name("body") else "function"
            )
        elif node.type in grammar.containers:
            is_bare = node.type.endswith(("_specifier", "mod_item")) and not node.child_by_field_name("body")
            kind = "" if is_bare else "container"
        elif node.type in grammar.values and not (node.type == "declaration" and is_prototype(node)):
            is_import = (
                b"require(" in self._source[node.start_byte : min(node.end_byte, node.start_byte + 200)]
            )
            kind = assigned_kind(node) or ("" if is_local or is_import or node.type == "pair" else "value")
        elif grammar.nests and (title := title_of_call(node)):
            return "titled", title
        name = name_of(node) if kind else ""
        return (kind, name) if name and name[0] not in "{([" else ("", "")

    def settled(self) -> list[tuple[int, str]]:
        """A closing brace or a blank line stays with what it follows, and a line has one cut at most."""
        cuts: list[tuple[int, str]] = []
        ends = [*(offset for offset, _, _ in self.cuts[1:]), len(self._source)]
        for (offset, heading, resumes), end in zip(self.cuts, ends, strict=False):
            is_empty = resumes and (end <= offset or _NO_TEXT.fullmatch(self._source, offset, end))
            if not is_empty and (not cuts or offset > cuts[-1][0]):
                cuts.append((offset, heading))
        return cuts


def _parse(source: bytes, grammar: Grammar) -> Node:
    """Many syntax errors take quadratic time. Fed in pieces, the parser can be cut short."""
    deadline = time.thread_time() + _PARSE_SECONDS + _PARSE_SECONDS_A_BYTE * len(source)
    parser = Parser(grammar.load())
    if len(source) <= _PIECE_BYTES:
        return parser.parse(source).root_node
    is_parsing = True

    def piece(offset: int, _point: object) -> bytes:
        # The tree reads its nodes' text through this too.
        return b"" if is_parsing and time.thread_time() > deadline else source[offset : offset + _PIECE_BYTES]

    root = parser.parse(piece).root_node
    is_parsing = False
    return root


def _in_characters(source: bytes, places: list[tuple[int, str]]) -> list[tuple[int, str]]:
    converted, done, count = [], 0, 0
    for offset, label in places if not source.isascii() else ():
        done, count = offset, count + len(source[done:offset].decode(errors="ignore"))
        converted.append((count, label))
    return converted or places


def _by_pattern(content: str) -> Definitions:
    found, enclosing = Definitions([], []), ""
    for match in _DEFINITION.finditer(content):
        name = (match[2] or match[3]).rstrip(":")
        enclosing = enclosing if match[1] else name
        found.cuts.append(Cut(match.start(), f"{enclosing}.{name}" if match[1] and enclosing else name))
        found.names.append((match.end() - 1, _own_name(name)))
    return found


def definitions_in(content: str, suffix: str, size: int) -> Definitions:
    """`size` is the most characters in a chunk. A shorter function isn't divided."""
    grammar = GRAMMARS.get(suffix)
    if not grammar or len(content) > min(_LARGEST_PARSED, _LONGEST_MEAN_LINE * (content.count("\n") + 4)):
        return _by_pattern(content)
    walk = _Walk(source := content.encode(), grammar, size)
    walk.members(_parse(without_macros(source) if grammar.loader == "cpp" else source, grammar), "")
    cuts = [Cut(*cut) for cut in _in_characters(source, walk.settled())]
    return Definitions(cuts, _in_characters(source, sorted(walk.names)))
