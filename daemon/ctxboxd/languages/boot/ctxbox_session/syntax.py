"""Reads what a session needs to know from the syntax of a call or a module."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Import(NamedTuple):
    module: str
    # In a `from` import, these are what is imported and the variable that gets it. Otherwise they are "".
    name: str
    alias: str

    @property
    def whole_name(self) -> str:
        return f"{self.module}.{self.name}".rstrip(".")


def _is_skipped_on_import(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    test = node.test
    if isinstance(test, ast.Compare):
        return getattr(test.left, "id", "") == "__name__" and isinstance(test.ops[0], ast.Eq)
    return "TYPE_CHECKING" in (getattr(test, "id", ""), getattr(test, "attr", ""))


def top_level(tree: ast.AST, is_module: bool = False) -> "Iterator[ast.AST]":
    """Yields the nodes that run in the global scope. For a module, it leaves out those that an import skips."""
    queue = [tree]
    for node in queue:
        if is_module and _is_skipped_on_import(node):
            queue += getattr(node, "orelse", ())
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node
            queue += ast.iter_child_nodes(node)


def imports_in(node: ast.AST, package: str = "") -> "list[Import]":
    """Returns what the node imports, if it is an import statement."""
    if isinstance(node, ast.Import):
        return [Import(each.name, "", "") for each in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    try:
        module = resolve_name("." * node.level + (node.module or ""), package)
    except (ImportError, ValueError):
        return []
    return [Import(module, each.name, each.asname or each.name) for each in node.names]


def first_action(tree: ast.AST) -> int:
    """Returns the first line on which a module's import calls something only for its effect, or 0."""
    statements = (node for node in top_level(tree, is_module=True) if isinstance(node, ast.Expr))
    return min((node.lineno for node in statements if isinstance(node.value, ast.Call)), default=0)
