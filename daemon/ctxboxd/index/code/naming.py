"""Finds the name of a definition in a syntax tree. No I/O."""

import re

from tree_sitter import Node

_LONGEST_NAME = 120
_LEADS_TO_A_NAME = ("declarator", "name", "left", "key", "property")
_HOLDS_A_NAME = (
    "variable_declaration",
    "variable_declarator",
    "function_declarator",
    "pointer_declarator",
    "name",
)
_FUNCTIONS = ("arrow_function", "function_expression", "generator_function", "function", "do_block", "block")
_NO_PART_OF_A_NAME = re.compile(
    r"<[^()]*>|\[.*\]|^(?:(?:module\.)?exports|this|self)\.|\.prototype\b|^[\s*&'\"]+|['\"]$"
)


def _text(node: Node | None) -> str:
    is_short = node and node.end_byte - node.start_byte <= 4 * _LONGEST_NAME
    return " ".join((node.text or b"").decode(errors="replace").split()) if node and is_short else ""


def _plain(node: Node | None) -> str:
    text = _text(node)
    return (text if "operator" in text else _NO_PART_OF_A_NAME.sub("", text))[:_LONGEST_NAME]


def _innermost_name(node: Node) -> Node | None:
    """C and its heirs wrap a name in declarators, one for each pointer, array or list of parameters."""
    while True:
        inner = next(filter(None, map(node.child_by_field_name, _LEADS_TO_A_NAME)), None)
        if inner is None and node.type.endswith(("reference_declarator", "parenthesized_declarator")):
            inner = node.named_children[-1] if node.named_child_count else None
        inner = inner or next((each for each in node.named_children[:4] if each.type in _HOLDS_A_NAME), None)
        if inner is None or not inner.type.endswith(("declarator", "variable_declaration")):
            return inner
        node = inner


def name_of(node: Node) -> str:
    """It may be qualified already, as a C++ or Go method's is. It is empty for what has no name."""
    if node.type == "impl_item":
        return _plain(node.child_by_field_name("type"))
    if node.type == "operator_declaration":
        return f"operator {_text(node.child_by_field_name('operator'))}"
    name = _plain(_innermost_name(node))
    if (receiver := node.child_by_field_name("receiver")) and receiver.named_child_count:
        return f"{_plain(receiver.named_children[0].child_by_field_name('type'))}.{name}"
    return name


def is_prototype(node: Node) -> bool:
    """Whether a C declaration only announces what is defined elsewhere."""
    inner = node.child_by_field_name("declarator")
    while inner and inner.type != "function_declarator":
        inner = inner.child_by_field_name("declarator")
    return bool(inner) or (node.text or b"").startswith(b"extern")


def assigned_kind(node: Node) -> str:
    """Gives "function" or "container" for JavaScript's `name = () => …`, `name = wrap(() => …)` and `name = class`."""
    value = node.child_by_field_name("value") or node.child_by_field_name("right")
    if value and value.type == "call_expression" and (arguments := value.child_by_field_name("arguments")):
        is_long = value.end_point.row - value.start_point.row > 2
        value = arguments.named_children[0] if is_long and arguments.named_child_count else None
    return (
        ""
        if value is None
        else "function"
        if value.type in _FUNCTIONS
        else "container" * (value.type == "class")
    )


def title_of_call(node: Node) -> str:
    """For a call that takes a title and a block, as tests and routes do: `it("adds", …)`, `get "/" do`."""
    arguments = node.child_by_field_name("arguments") if node.type in ("call_expression", "call") else None
    if not arguments or not arguments.named_child_count:
        return ""
    title, block = (
        arguments.named_children[0],
        node.child_by_field_name("block") or arguments.named_children[-1],
    )
    if block.type not in _FUNCTIONS or title.type not in ("string", "template_string", "constant"):
        return ""
    called = _text(node.child_by_field_name("function") or node.child_by_field_name("method"))
    return f"{called}({_text(title)[:_LONGEST_NAME]})" if 0 < len(called) < 40 else ""
