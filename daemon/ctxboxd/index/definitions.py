"""Divides source code at its definitions, and lists the names that it defines. No I/O."""

import re
import time

from tree_sitter import Node, Parser

from ctxboxd.index.definition_patterns import Kind, Span, spans_by_pattern, unqualified
from ctxboxd.index.formats.base import HEADING_SEPARATOR, Cut
from ctxboxd.index.grammars import COMPONENTS, GRAMMARS, Grammar, only_scripts, without_macros

# A larger file, or one with longer lines, was generated and isn't parsed.
_MAX_PARSED_SIZE = 4 << 20
_MAX_MEAN_LINE_LENGTH = 500
# The time that parsing one file may take.
_PARSE_SECONDS, _PARSE_SECONDS_PER_BYTE = 0.5, 4e-6
_PIECE_BYTES = 1 << 14
_MAX_DEPTH = 40
_MAX_HEADING_LENGTH = 300
# The endings of the types of node that belong to the definition right below them.
_PREAMBLES = ("comment", "attribute_item", "decorator")
# No row is right below this one.
_NO_ROW = -2
_BODIES = ("block", "body_statement", "class_body", "enum_class_body", "protocol_body", "declaration_list")
_NAMESPACES = ("namespace_definition", "namespace_declaration", "file_scoped_namespace_declaration")
_OVERLOAD = (b"@overload", b"@typing.overload", b"@t.overload")
_ONLY_CLOSING = re.compile(rb"(?:[\s)\]};,]|\bend\b|#endif\b|\b(?:public|private|protected)\b:?)*+")
# The offset and heading of a cut, and whether it only resumes the enclosing definition.
_RawCut = tuple[int, str, bool]
# A file's cuts, and the offset and unqualified name of each definition.
Definitions = tuple[list[Cut], list[tuple[int, str]]]


class _DefinitionFinder:
    """Walks one file's syntax tree in order, and collects cuts and names. Its offsets count bytes."""

    def __init__(self, source: bytes, grammar: Grammar, size: int) -> None:
        self.source = source
        self._grammar = grammar
        self._size = size
        self.cuts: list[_RawCut] = []
        self.spans: list[Span] = []
        self.names: list[tuple[int, str]] = []
        # The offset of the latest comments and attributes, and their last row.
        self._preamble_start, self._preamble_row = 0, _NO_ROW
        self._namespaces: set[str] = set()
        # The latest name, if it is only an overload's signature.
        self._last_overload = ""

    def visit_children(self, parent: Node, scope: str, is_local: bool = False, depth: int = 0) -> None:
        """Collects the definitions inside `parent`, whose qualified name is `scope`."""
        if depth >= _MAX_DEPTH:
            return
        for outer in parent.named_children:
            has_preamble = outer.start_point.row <= self._preamble_row + 1
            start = self._preamble_start if has_preamble else outer.start_byte
            if outer.type.endswith(_PREAMBLES):
                if self._starts_line(start):
                    self._preamble_start = start
                    row, column = outer.end_point
                    self._preamble_row = row if column else row - 1
                continue
            node = self._unwrapped(outer)
            if node.type not in _BODIES:
                self._preamble_row = _NO_ROW
            kind, name = self._kind_and_name(node, is_local)
            if node.type in _NAMESPACES and name:
                self._namespaces.add(self._qualified(scope, name))
                # A namespace without braces holds for the rest of the file.
                if not node.child_by_field_name("body"):
                    scope = name
                    self._namespaces.add(name)
                    self.visit_children(node, scope, depth=depth + 1)
                    continue
            if kind == "value" and name != "module.exports":
                self._note_name(outer, node, name)
                self.spans.append(Span(self._qualified(scope, name), kind, start, node.start_byte, outer.end_byte))
            may_hold_more = node.end_point.row > node.start_point.row or node.type in _BODIES
            if kind and kind != "value":
                self._define(start, outer, node, kind, name, scope, depth)
            elif may_hold_more and (self._grammar.nests or not kind):
                inner = self._qualified(scope, name) if kind and "exports" not in name else scope
                self.visit_children(node, inner, is_local, depth + 1)

    def _define(self, start: int, outer: Node, node: Node, kind: Kind, name: str, scope: str, depth: int) -> None:
        """Cuts before and after a definition. `outer` is `node` with its wrappers, such as `export`."""
        if kind == "titled":
            heading = f"{scope}{HEADING_SEPARATOR}{name}".removeprefix(HEADING_SEPARATOR)
        else:
            heading = self._qualified(scope, name)
        self.cuts.append((self.source.rfind(b"\n", 0, start) + 1, heading[-_MAX_HEADING_LENGTH:], False))
        span_kind = "namespace" if node.type in _NAMESPACES else kind
        self.spans.append(Span(heading, span_kind, start, node.start_byte, outer.end_byte))
        if span_kind not in ("titled", "namespace") and not _is_extension(node):
            self._note_name(outer, node, name)
        if kind == "container" or (self._grammar.nests and node.end_byte - node.start_byte > self._size):
            self.visit_children(node, heading, kind != "container", depth + 1)
        self.cuts.append((self.source.find(b"\n", outer.end_byte - 1) + 1 or len(self.source), scope, True))

    def _note_name(self, outer: Node, node: Node, name: str) -> None:
        """Records a defined name. Of overloads in TypeScript or Python only the last counts, since it has the body."""
        if self._last_overload == name:
            self.names.pop()
        self.names.append((outer.start_byte, unqualified(name)))
        is_overload = node.type.endswith("_signature") or self.source.startswith(_OVERLOAD, outer.start_byte)
        self._last_overload = name if is_overload else ""

    def _qualified(self, scope: str, name: str) -> str:
        separator = self._grammar.separator
        if scope in self._namespaces and self._grammar.after_namespace:
            separator = self._grammar.after_namespace
        return f"{scope}{separator}{name}" if scope else name

    def _starts_line(self, offset: int) -> bool:
        return not self.source[self.source.rfind(b"\n", max(offset - 200, 0), offset) + 1 : offset].strip()

    def _unwrapped(self, node: Node) -> Node:
        while node.type in self._grammar.wrappers:
            beside = (*_PREAMBLES, "_list", "_clause")
            inside = [child for child in node.named_children if not child.type.endswith(beside)]
            if len(inside) != 1:
                break
            node = inside[0]
        return node

    def _kind_and_name(self, node: Node, is_local: bool) -> tuple[Kind, str]:
        grammar = self._grammar
        kind: Kind = ""
        if node.type in grammar.functions:
            if node.type != "enum_specifier" or node.child_by_field_name("body"):
                kind = "function"
        elif node.type in grammar.containers:
            if not node.type.endswith(("_specifier", "mod_item")) or node.child_by_field_name("body"):
                kind = "container"
        elif node.type in grammar.values and not (node.type == "declaration" and _is_prototype(node)):
            kind = "" if is_local and node.type == "property_declaration" else _assigned_kind(node)
            start = self.source[node.start_byte : min(node.end_byte, node.start_byte + 200)]
            if not (kind or is_local or b"require(" in start or node.type == "pair"):
                kind = "value"
        elif grammar.nests and (title := _title_of_call(node)):
            return "titled", title
        name = _name_of(node) if kind else ""
        return (kind, name) if name and name[0] not in "{([" else ("", "")


def _final_cuts(source: bytes, found: list[_RawCut]) -> list[tuple[int, str]]:
    """Returns the cuts, at most one a line. A closing brace or a blank line stays with what it follows."""
    cuts: list[tuple[int, str]] = []
    ends = [*(offset for offset, _, _ in found[1:]), len(source)]
    for (offset, heading, resumes), end in zip(found, ends, strict=False):
        is_empty = resumes and (end <= offset or _ONLY_CLOSING.fullmatch(source, offset, end))
        if not is_empty and (not cuts or offset > cuts[-1][0]):
            cuts.append((offset, heading))
    return cuts


def _parse(source: bytes, grammar: Grammar) -> Node:
    """Returns the syntax tree, of as much as can be parsed in time.

    Many syntax errors take quadratic time. The source is fed in pieces, so that the parser can be stopped.
    """
    deadline = time.thread_time() + _PARSE_SECONDS + _PARSE_SECONDS_PER_BYTE * len(source)
    parser = Parser(grammar.load())
    if len(source) <= _PIECE_BYTES:
        return parser.parse(source).root_node
    is_parsing = True

    def piece(offset: int, _point: object) -> bytes:
        # The finished tree also reads its nodes' text through this function.
        return b"" if is_parsing and time.thread_time() > deadline else source[offset : offset + _PIECE_BYTES]

    root = parser.parse(piece).root_node
    is_parsing = False
    return root


def _in_characters(source: bytes, labelled: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Converts sorted offsets from bytes to characters."""
    if source.isascii():
        return labelled
    converted = []
    previous = characters = 0
    for offset, label in labelled:
        characters += len(source[previous:offset].decode(errors="ignore"))
        previous = offset
        converted.append((characters, label))
    return converted


def _component_name(path: str) -> str:
    """Returns the name by which code uses a component: `DatePicker` for `date-picker.vue` or `DatePicker/index.vue`."""
    folder, _, file = path.rpartition("/")
    stem = file.partition(".")[0]
    words = re.findall(r"[^\W_]+", folder.rpartition("/")[2] if stem == "index" and folder else stem)
    return "".join(word[0].upper() + word[1:] for word in words)


def _walked(content: str, suffix: str, size: int, path: str) -> _DefinitionFinder | None:
    """Parses a file and collects its definitions. Returns None if it has no grammar, was generated, or defeats it."""
    grammar = GRAMMARS.get(suffix)
    if not grammar or len(content) > min(_MAX_PARSED_SIZE, _MAX_MEAN_LINE_LENGTH * (content.count("\n") + 4)):
        return None
    source = parsed = content.encode()
    component = ""
    if suffix in COMPONENTS:
        parsed, grammar = only_scripts(source)
        component = _component_name(path)
    elif grammar.loader == "cpp":
        parsed = without_macros(source)
    root = _parse(parsed, grammar)
    errors = (node for node in (root, *root.children) if node.is_error)
    if grammar.has_keywords and any(node.end_byte - node.start_byte > len(source) / 2 for node in errors):
        return None
    finder = _DefinitionFinder(source, grammar, size)
    if component:
        finder.cuts.append((0, component, False))
        finder.names.append((0, component))
        finder.spans.append(Span(component, "container", 0, 0, len(source)))
    finder.visit_children(root, component)
    return finder


def definitions_in(content: str, suffix: str, size: int, path: str) -> Definitions:
    """Returns a file's cuts and defined names. A function shorter than `size` characters isn't divided."""
    if finder := _walked(content, suffix, size, path):
        source, cuts, names = finder.source, finder.cuts, sorted(finder.names)
    else:
        source = content.encode()
        spans = spans_by_pattern(source, suffix)
        cuts, names = _cuts_around(spans, size), [(span.offset, unqualified(span.name)) for span in spans]
    return [Cut(*cut) for cut in _in_characters(source, _final_cuts(source, cuts))], _in_characters(source, names)


def spans_in(content: str, suffix: str, path: str) -> list[Span]:
    """Returns every definition in a file, nested ones too. Each comes before those inside it."""
    finder = _walked(content, suffix, 0, path)
    return finder.spans if finder else spans_by_pattern(content.encode(), suffix)


def _cuts_around(spans: list[Span], size: int) -> list[_RawCut]:
    """Returns a cut before and after each definition, apart from values and what is inside a short function."""
    cuts: list[_RawCut] = []
    enclosing: list[Span] = []
    for span in [*spans, None]:
        while enclosing and (span is None or enclosing[-1].end <= span.offset):
            cuts.append((enclosing.pop().end, enclosing[-1].name if enclosing else "", True))
        outer = enclosing[-1] if enclosing else None
        is_kept_whole = outer and outer.kind == "function" and outer.end - outer.offset <= size
        if span and span.kind != "value" and not is_kept_whole:
            cuts.append((span.start, span.name, False))
            enclosing.append(span)
    return cuts


_MAX_NAME_LENGTH = 120
_NAME_FIELDS = ("declarator", "name", "left", "key", "property")
_NAME_HOLDERS = ("variable_declaration", "variable_declarator", "function_declarator", "pointer_declarator", "name")
_FUNCTIONS = ("arrow_function", "function_expression", "generator_function", "function", "do_block", "block")
_FIXED_NAMES = {
    "init_declaration": "init",
    "deinit_declaration": "deinit",
    "subscript_declaration": "subscript",
    "secondary_constructor": "constructor",
    "anonymous_initializer": "init",
}
_NAME_DECORATION = re.compile(r"<[^()]*>|\[.*\]|^(?:(?:module\.)?exports|this|self)\.|\.prototype\b|^[\s*&'\"]+|['\"]$")


def _text(node: Node | None) -> str:
    """Returns a short node's text on one line, and nothing for a long node."""
    if node is None or node.end_byte - node.start_byte > 4 * _MAX_NAME_LENGTH:
        return ""
    return " ".join((node.text or b"").decode(errors="replace").split())


def _bare_name(node: Node | None) -> str:
    text = _text(node)
    return (text if "operator" in text else _NAME_DECORATION.sub("", text))[:_MAX_NAME_LENGTH]


def _innermost_name(node: Node) -> Node | None:
    """Returns the node of a definition's name. In C it is inside a declarator for each pointer, array and call."""
    while True:
        inner = next(filter(None, map(node.child_by_field_name, _NAME_FIELDS)), None)
        if inner is None and node.type.endswith(("reference_declarator", "parenthesized_declarator")):
            inner = node.named_children[-1] if node.named_child_count else None
        inner = inner or next((each for each in node.named_children[:4] if each.type in _NAME_HOLDERS), None)
        if inner is None or not inner.type.endswith(("declarator", "variable_declaration")):
            return inner
        node = inner


def _name_of(node: Node) -> str:
    """Returns a definition's name, or "". It may be qualified already, as that of a C++ or Go method is."""
    if node.type == "impl_item":
        return _bare_name(node.child_by_field_name("type"))
    if node.type in _FIXED_NAMES:
        return _FIXED_NAMES[node.type]
    if node.type == "type_alias" and not node.child_by_field_name("name"):
        return _bare_name(node.child_by_field_name("type"))
    if node.type == "enum_entry":
        return _bare_name(next((each for each in node.named_children if each.type.endswith("identifier")), None))
    if node.type == "protocol_property_declaration":
        return _bare_name(node.child_by_field_name("name")).rpartition(" ")[2]
    if node.type == "operator_declaration":
        return f"operator {_text(node.child_by_field_name('operator'))}"
    name = _bare_name(_innermost_name(node))
    if (receiver := node.child_by_field_name("receiver")) and receiver.named_child_count:
        return f"{_bare_name(receiver.named_children[0].child_by_field_name('type'))}.{name}"
    return name


def _is_extension(node: Node) -> bool:
    """Whether a node adds to a type that is defined elsewhere, as Rust's `impl` and Swift's `extension` do."""
    keyword = node.child_by_field_name("declaration_kind")
    return node.type == "impl_item" or (keyword is not None and keyword.type == "extension")


def _is_prototype(node: Node) -> bool:
    """Whether a C declaration only announces what is defined elsewhere."""
    inner = node.child_by_field_name("declarator")
    while inner and inner.type != "function_declarator":
        inner = inner.child_by_field_name("declarator")
    return bool(inner) or (node.text or b"").startswith(b"extern")


def _assigned_kind(node: Node) -> Kind:
    """Returns the kind of JavaScript's `name = () => …`, `name = wrap(() => …)` and `name = class`.

    In Swift and Kotlin, a property of several lines counts as a function.
    """
    if node.type == "property_declaration":
        return "function" if node.end_point.row - node.start_point.row > 1 else ""
    value = node.child_by_field_name("value") or node.child_by_field_name("right")
    if value and value.type == "call_expression" and (arguments := value.child_by_field_name("arguments")):
        is_long = value.end_point.row - value.start_point.row > 2
        value = arguments.named_children[0] if is_long and arguments.named_child_count else None
    if value is None:
        return ""
    if value.type in _FUNCTIONS:
        return "function"
    return "container" if value.type == "class" else ""


def _title_of_call(node: Node) -> str:
    """Returns a heading for a call that takes a title and a block, as `it("adds", …)` and `get "/" do` do."""
    arguments = node.child_by_field_name("arguments") if node.type in ("call_expression", "call") else None
    if not arguments or not arguments.named_child_count:
        return ""
    title = arguments.named_children[0]
    block = node.child_by_field_name("block") or arguments.named_children[-1]
    if block.type not in _FUNCTIONS or title.type not in ("string", "template_string", "constant"):
        return ""
    called = _text(node.child_by_field_name("function") or node.child_by_field_name("method"))
    return f"{called}({_text(title)[:_MAX_NAME_LENGTH]})" if 0 < len(called) < 40 else ""
