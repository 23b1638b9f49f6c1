"""Rewrites a script as one call of a JavaScript session. Every line keeps its number.

Top-level declarations become assignments to names that outlast the call, and may be repeated. The body becomes a
generator with a step for each top-level await, so that `boot/session.cjs` can interrupt or abandon it.
"""

import json
from collections.abc import Iterator

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

_GRAMMAR = Language(tree_sitter_javascript.language())
_FUNCTIONS = ("function_declaration", "generator_function_declaration")
_OWN_SCOPE = (*_FUNCTIONS, "function_expression", "generator_function", "arrow_function", "method_definition")
_UNPARSED = 'console.error("ctxbox: this syntax is too new for a session, so its declarations are not kept");'


def _text(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def _bound_names(pattern: Node) -> Iterator[str]:
    waiting = [pattern]
    for node in waiting:
        if node.type in ("identifier", "shorthand_property_identifier_pattern"):
            yield _text(node)
        elif inner := node.child_by_field_name("left") or node.child_by_field_name("value"):
            waiting.append(inner)
        else:
            waiting += node.named_children


class _Call:
    def __init__(self, may_exit: bool) -> None:
        self._may_exit = may_exit
        self.names: list[str] = []
        # Functions are assigned first of all, as they would be hoisted.
        self.opening = ""
        # Each is the start and end of some bytes, and the text to put in their place.
        self.edits: list[tuple[int, int, str]] = []

    def _replace(self, node: Node, text: str) -> None:
        self.edits.append((node.start_byte, node.end_byte, text + "\n" * _text(node).count("\n")))

    def _wrap(self, node: Node, before: str, after: str) -> None:
        self.edits += [(node.start_byte, node.start_byte, before), (node.end_byte, node.end_byte, after)]

    def statement(self, node: Node) -> None:
        name = node.child_by_field_name("name")
        if node.type == "import_statement":
            self._import(node)
        elif node.type == "export_statement":
            self._export(node)
        elif node.type in ("lexical_declaration", "variable_declaration"):
            self._variables(node)
        elif node.type in _FUNCTIONS and name:
            # Under another name, it doesn't hide a later call's version from this call's other functions.
            self.names.append(own := _text(name))
            self.opening += f"{own} = ctxbox$.named(ctxbox${own}, {json.dumps(own)});"
            self._replace(name, f"ctxbox${own}")
        elif node.type == "class_declaration":
            self.names.append(_text(name))
            self._wrap(node, f"{_text(name)} = ", ";")
        elif _text(node).rstrip(";")[1:-1] == "use strict":
            self.opening = f'"use strict";{self.opening}'
        elif node.type == "hash_bang_line":
            self._replace(node, "")

    def _variables(self, node: Node) -> None:
        keyword, declarators = node.children[0], [each for each in node.children if each.type.endswith("tor")]
        self._replace(keyword, "void (")
        for each in declarators:
            self.names += _bound_names(each.children[0])
            if not each.child_by_field_name("value") and keyword.type != "var":
                self._wrap(each, "", " = undefined")
        self._wrap(declarators[-1], "", ");")

    def _export(self, node: Node) -> None:
        if declaration := node.child_by_field_name("declaration"):
            for keyword in (each for each in node.children if each.type in ("export", "default")):
                self._replace(keyword, "")
            self.statement(declaration)
        elif node.child_by_field_name("value"):
            self._replace(node.children[0], "")
            self._replace(node.children[1], "void")
        else:
            self._replace(node, ";")

    def _import(self, node: Node) -> None:
        parts = {each.type: each for each in node.named_children}
        attributes = parts.get("import_attribute")
        options = f", {{with: {' '.join(_text(attributes.children[-1]).split())}}}" if attributes else ""
        targets, wanted = "", list[str]()
        for part in parts["import_clause"].named_children if "import_clause" in parts else ():
            if part.type == "namespace_import":
                self.names.append(whole := _text(part.named_children[-1]))
                targets += f"{whole} = "
            elif part.type != "comment":
                listed = (each.named_children for each in part.named_children if each.type != "comment")
                pairs = [(_text(each[0]), _text(each[-1])) for each in listed]
                pairs += [("default", _text(part))] if part.type == "identifier" else []
                wanted += [exported.strip("'\"") for exported, _ in pairs]
                self.names += [local for _, local in pairs]
                targets += f"{{{', '.join(map(': '.join, pairs))}}} = "
        source = _text(node.child_by_field_name("source"))
        self.opening += (
            f"void ({targets}ctxbox$.having({json.dumps(wanted)}, yield ctxbox$.import({source}{options})));"
        )
        self._replace(node, ";")

    def expressions(self, statement: Node) -> None:
        waiting = [(statement, True)]
        for node, is_top_level in waiting:
            if node.type == "import" and node.is_named:
                self._replace(node, "ctxbox$.import")
            elif node.type == "meta_property" and _text(node).startswith("import"):
                self._replace(node, "ctxbox$.meta")
            elif node.type == "await_expression" and is_top_level:
                # The operand may begin on the next line, where a bare `yield` would end.
                self._replace(node.children[0], "ctxbox$.awaited(yield (")
                self._wrap(node, "", "))")
            elif (
                node.type == "expression_statement"
                and is_top_level
                and node.children[0].type == "call_expression"
            ):
                self._wrap(node.children[0], "ctxbox$.dropped(", ")")
            elif node.type == "catch_clause" and self._may_exit:
                # A function may be sent to a browser as text, so this must be harmless there.
                self._wrap(node.children[-1].children[0], "", "globalThis.ctxbox$leave?.();")
            waiting += [(each, is_top_level and node.type not in _OWN_SCOPE) for each in node.named_children]


def as_call(code: str) -> str:
    """Gives JSON: the names to declare, and an expression for the generator."""
    source, call = code.encode(), _Call("process.exit" in code)
    root = Parser(_GRAMMAR).parse(source).root_node
    if root.has_error:
        # The runtime's own message is the best one, if the script really is wrong.
        call.opening = _UNPARSED
    for statement in () if root.has_error else root.named_children:
        call.expressions(statement)
        call.statement(statement)
    pieces, done = [], 0
    for start, end, text in sorted(call.edits, key=lambda edit: edit[:2]):
        pieces += [source[done:start].decode(), text]
        done = max(done, end)
    body = call.opening + "".join(pieces) + source[done:].decode()
    wrapped = f"(async function* (ctxbox$, setTimeout, setInterval) {{{body}\n}})"
    return json.dumps({"names": call.names, "code": wrapped})
