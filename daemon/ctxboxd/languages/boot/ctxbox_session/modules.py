"""Keeps the modules that a session has imported in step with their files. Installed packages are left alone.

A module is outdated when its file has changed, or a module that it imports has been reloaded. It is then reloaded
before the next call. If its import does more than define things, that waits until a call imports it again.
"""

import ast
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from .outbox import add_note, summary_of
from .syntax import Import, first_action, imports_in, top_level
from .upgrading import Upgrade, run_again

_NOT_THE_USERS = tuple(os.path.dirname(file) + "/" for file in (os.__file__, os.path.dirname(__file__)))
_MAX_NAMED = 4


def _listed(names: "Iterable[str]") -> str:
    names = list(names)
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else "")


def _namespace_of(module: object) -> "dict[str, Any]":
    """Unlike `vars`, this doesn't make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _stamp(path: str) -> "tuple[int, int, int, int] | None":
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ctime_ns, status.st_ino


def _read(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _with_packages(name: str) -> "list[str]":
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


class _Module:
    """One of the user's modules, with the source from which it was loaded."""

    def __init__(self, name: str, namespace: "dict[str, Any]", loaded_after: float) -> None:
        self.name, self.namespace, self.spec = name, namespace, namespace.get("__spec__")
        self.path: str = os.path.abspath(namespace["__file__"])
        self.is_python = self.path.endswith(".py")
        self._stamp = self._loaded_stamp = _stamp(self.path)
        self.source = self._content()
        # A file that changed during the call may have been read before that.
        is_in_doubt = self._stamp and loaded_after < self._stamp[2] / 1e9 <= time.time()
        self._loaded = b"" if is_in_doubt and self.is_python else self.source
        self._imports: list[Import] | None = None
        self.has_newer_imports = False
        # Why it hasn't been reloaded, as the end of a note.
        self.obstacle = ""

    def _content(self) -> "bytes | None":
        return _read(self.path) if self.is_python else self._stamp and repr(self._stamp[:2]).encode()

    def look(self) -> bool:
        """Reads the file again if it has been written, and returns whether it had."""
        before, self._stamp = self._stamp, _stamp(self.path)
        if self._stamp != before:
            self.source = self._content()
        return self._stamp != before

    @property
    def has_changed(self) -> bool:
        return self.source != self._loaded

    @property
    def is_outdated(self) -> bool:
        return self.has_changed or self.has_newer_imports

    @property
    def imports(self) -> "list[Import]":
        if self._imports is None:
            self._imports = self.imports_of(self._loaded or self.source)
        return self._imports

    def imports_of(self, source: "bytes | None") -> "list[Import]":
        try:
            nodes = top_level(ast.parse(source or b""), is_module=True)
        except (SyntaxError, ValueError):
            return []
        return [each for node in nodes for each in imports_in(node, self.namespace.get("__package__") or "")]

    def reload(self, upgrade: Upgrade) -> None:
        source = self.source or b""
        code = compile(source, self.path, "exec")
        try:
            old_names = set(compile(self._loaded or b"", self.path, "exec").co_names)
        except SyntaxError:
            old_names = set()
        own = {name for name in old_names if f"{self.name}.{name}" not in sys.modules and not name.startswith("__")}
        self._remove_misleading_bytecode()
        run_again(code, self.namespace, own)
        upgrade.add(self.name, self.namespace, code)
        self._loaded, self._loaded_stamp, self._imports = source, self._stamp, None
        self.has_newer_imports, self.obstacle = False, ""

    def _remove_misleading_bytecode(self) -> None:
        """Python trusts a .pyc file if its source has the same size, and the same time to the second."""
        old, new, cached = self._loaded_stamp, self._stamp, getattr(self.spec, "cached", None)
        is_alike = old and new and (old[0] // 10**9, old[1]) == (new[0] // 10**9, new[1])
        if self.has_changed and is_alike and cached and os.access(cached, os.W_OK):
            os.unlink(cached)


class Modules:
    """The user's modules. `variables` are the session's, and `waiting_frames` yields those of its tasks."""

    def __init__(self, variables: "dict[str, Any]", waiting_frames: "Callable[[], Iterable[FrameType]]") -> None:
        self._variables, self._waiting_frames = variables, waiting_frames
        self._modules: dict[str, _Module] = {}
        # The id of each entry of sys.modules that has been examined.
        self._seen: dict[str, int] = {}
        self._looked_at = time.time()
        # The session's own `from` imports, the latest last.
        self._imports: dict[Import, None] = {}
        # For the running call's notes: the modules that were reloaded, their importers, and what kept old code.
        self._reloaded: dict[str, None] = {}
        self._affected: dict[str, None] = {}
        self._warnings: dict[str, None] = {}

    def remember(self, imports: "list[Import]") -> None:
        for each in imports:
            self._imports.pop(each, None)
            self._imports[each] = None

    def before_import(self, names: "list[str]") -> None:
        """Reloads all that these imports would load in a new interpreter. An error is raised, as it would be there."""
        self.refresh([package for name in names for package in _with_packages(name)])

    def refresh(self, imported: "Iterable[str]" = ()) -> None:
        """Reloads the outdated modules, each after those that it imports."""
        self._find_new()
        modules = self._modules
        if [module for module in modules.values() if module.look()]:
            importlib.invalidate_caches()
            for module in modules.values():
                module.obstacle = ""
        outdated = [module for module in modules.values() if module.is_outdated]
        wanted = set(self._in_order(imported)) if outdated else set()
        if all(module.obstacle and module.name not in wanted for module in outdated):
            return
        order = [modules[name] for name in self._in_order(list(modules))]
        importers: dict[str, list[_Module]] = {}
        for module in order:
            for name in self._imported_by(module.imports):
                importers.setdefault(name, []).append(module)
        links = self._links()
        upgrade = Upgrade()
        reloaded = upgrade.reloaded
        try:
            for module in order:
                if module.is_outdated:
                    self._reload(module, module.name in wanted, upgrade)
                if module.name in reloaded or module.name not in modules:
                    for importer in importers.get(module.name, ()):
                        # In a circle of imports, each module is reloaded once.
                        if importer.name not in reloaded:
                            importer.has_newer_imports = True
                            self._affected[importer.name] = None
        finally:
            if reloaded:
                self._follow(upgrade, links)

    def end_call(self) -> None:
        """Says what was reloaded for the call, and what wasn't."""
        self._find_new()
        if self._reloaded:
            add_note(f"reloaded {_listed(self._reloaded)}")
        stale = [module for module in self._modules.values() if module.has_changed and module.obstacle]
        for module in stale[:_MAX_NAMED]:
            add_note(f"{module.name} has changed, but its old code is still in use{module.obstacle}")
        if stale[_MAX_NAMED:]:
            add_note(f"the old code is also in use for {_listed(module.name for module in stale[_MAX_NAMED:])}")
        held = [self._modules[name] for name in self._affected if name in self._modules]
        for module in [module for module in held if module.obstacle and not module.has_changed][:_MAX_NAMED]:
            add_note(f"{module.name} keeps the values that it computed with the old code{module.obstacle}")
        for warning in self._warnings:
            add_note(warning)
        self._reloaded, self._affected, self._warnings = {}, {}, {}

    def _find_new(self) -> None:
        since, self._looked_at = self._looked_at, time.time()
        for name, known in list(self._modules.items()):
            # A script may have removed or reloaded it.
            if _namespace_of(sys.modules.get(name)).get("__spec__", ()) is not known.spec:
                del self._modules[name], self._seen[name]
        for name, module in sys.modules.copy().items():
            if self._seen.get(name) != id(module):
                self._seen[name] = id(module)
                self._modules.pop(name, None)
                namespace = _namespace_of(module)
                path = namespace.get("__file__")
                is_own = isinstance(path, str) and namespace.get("__name__") == name != "__main__"
                if is_own and not str(path).startswith(_NOT_THE_USERS) and "-packages/" not in str(path):
                    self._modules[name] = _Module(name, namespace, since)

    def _imported_by(self, imports: "list[Import]") -> "list[str]":
        names = (each.whole_name if each.whole_name in sys.modules else each.module for each in imports)
        return [name for name in names if name in self._modules]

    def _in_order(self, names: "Iterable[str]") -> "list[str]":
        """Returns these modules and all that they import, each after its own imports."""
        order: list[str] = []
        entered = set()
        stack = [(name, False) for name in reversed(list(names)) if name in self._modules]
        while stack:
            name, is_ready = stack.pop()
            if is_ready:
                order.append(name)
            elif name not in entered:
                entered.add(name)
                module = self._modules[name]
                imports = module.imports_of(module.source) if module.has_changed else module.imports
                stack += [(name, True), *((each, False) for each in reversed(self._imported_by(imports)))]
        return order

    def _reload(self, module: _Module, is_imported: bool, upgrade: Upgrade) -> None:
        """Reloads the module, forgets it, or notes its obstacle."""
        if module.obstacle and not is_imported:
            return
        if not module.is_python:
            module.obstacle = ", since compiled code can't be reloaded. Use a new session"
            return
        if module.source is None or type(module.namespace.get("__loader__")) is not SourceFileLoader:
            self._forget(module)
            return
        try:
            line = 0 if is_imported else first_action(ast.parse(module.source, module.path))
            if not line:
                module.reload(upgrade)
                return
            module.obstacle = (
                f". A reload would repeat the call on its line {line}; to allow that, `import {module.name}`"
            )
        except (Exception, SystemExit) as error:
            module.obstacle = f", since reloading it raised {summary_of(error)}. Fix that, or use a new session"
            if is_imported:
                raise

    def _forget(self, module: _Module) -> None:
        """Leaves a module to its next import. Its file has gone, or it has a loader of its own, as pytest's have."""
        del self._modules[module.name], self._seen[module.name]
        forgotten = sys.modules.pop(module.name, None)
        package, _, name = module.name.rpartition(".")
        if _namespace_of(sys.modules.get(package)).get(name, ()) is forgotten:
            del _namespace_of(sys.modules[package])[name]
        is_held = any(value is forgotten for value in list(self._variables.values()))
        if is_held or any(each.module == module.name for each in self._imports) or module.source is None:
            remedy = "its file has gone" if module.source is None else "import it again"
            self._warnings[f"what was imported from {module.name} keeps its old code; {remedy}"] = None

    def _links(self) -> "list[tuple[dict[str, Any], Import]]":
        """Returns each `from` import whose variable still holds what it imported, with the variable's namespace."""
        links = []
        holders = [(module.namespace, module.imports) for module in self._modules.values()]
        for namespace, imports in [*holders, (self._variables, list(self._imports))]:
            for each in imports:
                source = self._modules[each.module].namespace if each.module in self._modules else {}
                public = (Import(each.module, name, name) for name in list(source) if not name.startswith("_"))
                for link in public if each.name == "*" else [each]:
                    if link.name in source and namespace.get(link.alias, self) is source[link.name]:
                        links.append((namespace, link))
        return links

    def _follow(self, upgrade: Upgrade, links: "list[tuple[dict[str, Any], Import]]") -> None:
        """Moves the session over to the reloaded modules, and says what stays with the old code."""
        reloaded = upgrade.reloaded
        self._reloaded.update(dict.fromkeys(reloaded))
        for namespace, link in links:
            if link.module in reloaded and namespace.get("__name__") not in reloaded:
                if link.name in reloaded[link.module]:
                    namespace[link.alias] = reloaded[link.module][link.name]
                elif namespace is self._variables:
                    namespace.pop(link.alias, None)
        left = upgrade.finish(self._variables)
        if left:
            self._warnings[f"any {_listed(left)} from before the reload keeps its old class; make it again"] = None
        frames = list(self._waiting_frames())
        for innermost in sys._current_frames().values():
            frame: FrameType | None = innermost
            while frame:
                frames.append(frame)
                frame = frame.f_back
        places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
        running = {f"{module}.{function}" for module, function in places if module in reloaded}
        if running:
            places_left = _listed(sorted(running))
            self._warnings[f"a thread or task is still in the old code of {places_left}; start it again"] = None
