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
_ASSIGNMENTS = ("assignment_expression", "augmented_assignment_expression", "update_expression")
_UNPARSED_WARNING = 'console.error("ctxbox: this syntax is too new for a session, so its declarations are not kept");'


def _text(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def _bound_names(pattern: Node) -> Iterator[str]:
    """Yields the names that a declaration binds, through any destructuring."""
    queue = [pattern]
    for node in queue:
        if node.type in ("identifier", "shorthand_property_identifier_pattern"):
            yield _text(node)
        elif inner := node.child_by_field_name("left") or node.child_by_field_name("value"):
            queue.append(inner)
        else:
            queue += node.named_children


class _Rewriter:
    """Collects the edits to a script. In the code that they add, `ctxbox$` holds the helpers of boot/session.cjs."""

    def __init__(self, may_exit: bool) -> None:
        self._may_exit = may_exit
        self.names: list[str] = []
        # Code that goes before the script. It holds the imports and functions, which JavaScript would hoist.
        self.prologue = ""
        # Each is a start and an end in the source's bytes, with the text to put there.
        self.edits: list[tuple[int, int, str]] = []

    def _replace(self, node: Node, text: str) -> None:
        self.edits.append((node.start_byte, node.end_byte, text + "\n" * _text(node).count("\n")))

    def _wrap(self, node: Node, before: str, after: str) -> None:
        self.edits += [(node.start_byte, node.start_byte, before), (node.end_byte, node.end_byte, after)]

    def statement(self, node: Node) -> None:
        """Rewrites a top-level statement so that what it declares outlasts the call."""
        name = node.child_by_field_name("name")
        if node.type == "import_statement":
            self._import(node)
        elif node.type == "export_statement":
            self._export(node)
        elif node.type in ("lexical_declaration", "variable_declaration"):
            self._variables(node)
        elif node.type in _FUNCTIONS and name:
            # The function is renamed, so that this call's other functions see a later call's version of it.
            self.names.append(own := _text(name))
            self.prologue += f"{own} = ctxbox$.named(ctxbox${own}, {json.dumps(own)});"
            self._replace(name, f"ctxbox${own}")
        elif node.type == "class_declaration":
            self.names.append(_text(name))
            self._wrap(node, f"{_text(name)} = ", ";")
        elif _text(node).rstrip(";")[1:-1] == "use strict":
            self.prologue = f'"use strict";{self.prologue}'
        elif node.type == "hash_bang_line":
            self._replace(node, "")

    def _variables(self, node: Node) -> None:
        keyword = node.children[0]
        declarators = [each for each in node.children if each.type == "variable_declarator"]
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
        targets = ""
        wanted: list[str] = []
        clause = parts["import_clause"].named_children if "import_clause" in parts else []
        for part in clause:
            if part.type == "namespace_import":
                self.names.append(whole := _text(part.named_children[-1]))
                targets += f"{whole} = "
            elif part.type != "comment":
                listed = (each.named_children for each in part.named_children if each.type != "comment")
                pairs = [(_text(each[0]), _text(each[-1])) for each in listed]
                if part.type == "identifier":
                    pairs.append(("default", _text(part)))
                wanted += [exported.strip("'\"") for exported, _ in pairs]
                self.names += [local for _, local in pairs]
                targets += f"{{{', '.join(map(': '.join, pairs))}}} = "
        source = _text(node.child_by_field_name("source"))
        self.prologue += (
            f"void ({targets}ctxbox$.having({json.dumps(wanted)}, yield ctxbox$.import({source}{options})));"
        )
        self._replace(node, ";")

    def last_value(self, statement: Node) -> None:
        """Hands over the last statement's value, unless that is an assignment or ends in a semicolon."""
        if statement.type != "expression_statement" or _text(statement).endswith(";"):
            return
        expression = statement.children[0]
        inner = expression.named_children[-1] if expression.type == "parenthesized_expression" else expression
        if inner.type not in _ASSIGNMENTS and _text(expression)[1:-1] != "use strict":
            awaited = expression.named_children[-1] if expression.type == "await_expression" else expression
            self._wrap(expression, f"ctxbox$.last({json.dumps(awaited.type == 'call_expression')}, (", "))")

    def expressions(self, statement: Node) -> None:
        """Rewrites the imports, top-level awaits, unawaited calls and catch clauses inside a statement."""
        queue = [(statement, True)]
        for node, is_top_level in queue:
            if node.type == "import" and node.is_named:
                self._replace(node, "ctxbox$.import")
            elif node.type == "meta_property" and _text(node).startswith("import"):
                self._replace(node, "ctxbox$.meta")
            elif node.type == "await_expression" and is_top_level:
                # The operand may begin on the next line, where a bare `yield` would end.
                self._replace(node.children[0], "ctxbox$.awaited(yield (")
                self._wrap(node, "", "))")
            elif node.type == "expression_statement" and is_top_level and node.children[0].type == "call_expression":
                self._wrap(node.children[0], "ctxbox$.dropped(", ")")
            elif node.type == "catch_clause" and self._may_exit:
                # This lets process.exit pass through a catch clause. A function may be sent to a browser as text,
                # so the call must be harmless there.
                self._wrap(node.children[-1].children[0], "", "globalThis.ctxbox$leave?.();")
            queue += [(each, is_top_level and node.type not in _OWN_SCOPE) for each in node.named_children]


def rewrite_for_session(code: str) -> str:
    """Returns JSON with the names to declare, and the script as an expression for a generator."""
    source = code.encode()
    rewriter = _Rewriter(may_exit="process.exit" in code)
    root = Parser(_GRAMMAR).parse(source).root_node
    if root.has_error:
        # The script runs unchanged. If it really is wrong, the runtime's own message is the best one.
        rewriter.prologue = _UNPARSED_WARNING
    else:
        statements = [each for each in root.named_children if each.type != "comment"]
        for statement in statements:
            if statement == statements[-1]:
                rewriter.last_value(statement)
            rewriter.expressions(statement)
            rewriter.statement(statement)
    pieces = []
    done = 0
    for start, end, text in sorted(rewriter.edits, key=lambda edit: edit[:2]):
        pieces += [source[done:start].decode(), text]
        done = max(done, end)
    body = rewriter.prologue + "".join(pieces) + source[done:].decode()
    wrapped = f"(async function* (ctxbox$, setTimeout, setInterval) {{{body}\n}})"
    return json.dumps({"names": rewriter.names, "code": wrapped})
