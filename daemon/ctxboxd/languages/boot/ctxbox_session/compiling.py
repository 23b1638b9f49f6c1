"""Compiles a call, so that it may await at the top level and its last expression gives a value."""

import ast
from types import CodeType

from .syntax import Import, imports_in, top_level

# The built-in function that a call runs before each of its imports, with the names of the modules.
BEFORE_IMPORT = "__ctxbox_before_import__"
_ALLOW_AWAIT = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
_CO_COROUTINE = 0x80
_NEED_A_LOOP = ("create_task", "get_running_loop")


def is_coroutine(code: CodeType) -> bool:
    return bool(code.co_flags & _CO_COROUTINE)


def _asyncio_function(node: object) -> str:
    """Returns NAME if the node is a call of asyncio.NAME, and otherwise ""."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr if getattr(node.func.value, "id", "") == "asyncio" else ""
    return ""


def _ends_in_semicolon(source: bytes, last: ast.stmt) -> bool:
    if not hasattr(last, "end_lineno"):
        return source.rstrip().endswith(b";")
    return source.splitlines()[(last.end_lineno or 0) - 1][last.end_col_offset :].lstrip().startswith(b";")


def _announce_imports(tree: ast.Module) -> None:
    for node in list(top_level(tree)):
        for _, block in ast.iter_fields(node):
            for index, statement in reversed(list(enumerate(block if isinstance(block, list) else ()))):
                imports = imports_in(statement)
                if imports and imports[0].module != "__future__":
                    names = [each.whole_name for each in imports]
                    announcement = ast.parse(f"{BEFORE_IMPORT}({names!r})").body[0]
                    for part in ast.walk(announcement):
                        ast.copy_location(part, statement)
                    block.insert(index, announcement)


def _await_in_place_of_run(tree: ast.Module) -> None:
    """Makes `asyncio.run(main())` into `await main()`, since one loop can't run inside another."""

    def awaited(node: object) -> object:
        if isinstance(node, ast.Call) and _asyncio_function(node) == "run" and node.args:
            return ast.copy_location(ast.Await(node.args[0]), node)
        return node

    for node in list(top_level(tree)):
        for field, value in ast.iter_fields(node):
            setattr(node, field, [*map(awaited, value)] if isinstance(value, list) else awaited(value))


class Call:
    """A compiled call. The value of the last of its `parts` is the one to show."""

    def __init__(self, source: bytes, path: str) -> None:
        self._source, self._path = source, path
        tree = compile(source, path, "exec", ast.PyCF_ONLY_AST | _ALLOW_AWAIT)
        assert isinstance(tree, ast.Module)
        nodes = list(top_level(tree))
        self.imports: list[Import] = [each for node in nodes for each in imports_in(node)]
        called = set(map(_asyncio_function, nodes))
        _announce_imports(tree)
        self.parts = self._compile(tree)
        self.needs_loop = any(map(is_coroutine, self.parts)) or not called.isdisjoint(_NEED_A_LOOP)
        if self.needs_loop and "run" in called:
            _await_in_place_of_run(tree)
            self.parts = self._compile(tree)

    def _compile(self, tree: ast.Module) -> "list[CodeType]":
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or _ends_in_semicolon(self._source, last):
            return [compile(tree, self._path, "exec", _ALLOW_AWAIT)]
        statements = ast.parse("")
        statements.body = tree.body[:-1]
        return [
            compile(statements, self._path, "exec", _ALLOW_AWAIT),
            compile(ast.Expression(last.value), self._path, "eval", _ALLOW_AWAIT),
        ]
