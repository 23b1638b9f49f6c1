"""Runs a module's new code in its old namespace, and moves what was made from the old code over to the new."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from enum import EnumMeta
from types import CodeType, FunctionType
from typing import Any

_METHODS = (FunctionType, classmethod, staticmethod, property)


def _has_same_members(old: Any, new: Any) -> bool:
    def members(enum: Any) -> "list[tuple[str, str]]":
        return [(name, repr(member.value)) for name, member in enum.__members__.items()]

    def kind(enum: Any) -> "list[tuple[str, str]]":
        return [(each.__module__, each.__qualname__) for each in enum.__mro__]

    are_enums = type(old) is type(new) is EnumMeta
    return are_enums and old is not new and kind(old) == kind(new) and members(old) == members(new)


def _point_super_at(function: object, owner: type) -> None:
    if isinstance(function, FunctionType) and function.__closure__ and "__class__" in function.__code__.co_freevars:
        function.__closure__[function.__code__.co_freevars.index("__class__")].cell_contents = owner


class _Bindings(MutableMapping):  # type: ignore[type-arg]
    """A module's namespace while its new code runs. It notes each name that the code sets."""

    def __init__(self, namespace: "dict[str, Any]") -> None:
        self._namespace = namespace
        self.assigned: set[str] = set()

    def __setitem__(self, name: str, value: object) -> None:
        old = self._namespace.get(name)
        # An enum's members are compared by identity, so the session's data would not match those of a new enum.
        if _has_same_members(old, value) and value.__module__ == self._namespace["__name__"]:
            assert isinstance(old, type)
            for key, method in vars(value).items():
                if isinstance(method, _METHODS) and key != "__new__":
                    _point_super_at(method, old)
                    setattr(old, key, method)
            value = old
        self.assigned.add(name)
        self._namespace[name] = value

    def __getitem__(self, name: str) -> object:
        return self._namespace[name]

    def __delitem__(self, name: str) -> None:
        del self._namespace[name]

    def __iter__(self) -> "Iterator[str]":
        return iter(self._namespace)

    def __len__(self) -> int:
        return len(self._namespace)


def run_again(code: CodeType, namespace: "dict[str, Any]", old_names: "set[str]") -> None:
    """Runs a module's code, and removes those of `old_names` that it no longer sets. An error restores all names.

    The namespace is never emptied, as the session's threads may be using it.
    """
    before, bindings = dict(namespace), _Bindings(namespace)
    try:
        exec(code, namespace, bindings)
    except BaseException:
        namespace.update(before)
        for name in namespace.keys() - before.keys():
            del namespace[name]
        raise
    # A name that a function declares `global` is set without the bindings' knowledge.
    for name in old_names - bindings.assigned - set(code.co_names):
        namespace.pop(name, None)


def _current(namespace: "dict[str, Any]", qualified_name: str) -> Any:
    """Returns what a name such as `Order.total` now stands for, or None."""
    found = None
    for name in qualified_name.split("."):
        found = namespace.get(name)
        namespace = dict(vars(found)) if issubclass(type(found), type) else {}
    return found


def _upgrade_function(old: FunctionType, ambiguous: "set[int]") -> None:
    new = _current(old.__globals__, old.__qualname__)
    for _ in range(10):  # Each turn takes off one decorator.
        is_beside = type(new) is FunctionType and new.__globals__ is old.__globals__
        if is_beside and new.__code__.co_name == old.__code__.co_name:
            break
        new = getattr(new, "__func__", None) or getattr(new, "__wrapped__", None)
    else:
        return
    if new is not old and id(new.__code__) not in ambiguous and new.__code__.co_freevars == old.__code__.co_freevars:
        old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__
        owner = _current(old.__globals__, old.__qualname__.rpartition(".")[0])
        if isinstance(owner, type):
            _point_super_at(old, owner)


def _move(instance: object, new: type) -> bool:
    """Makes an object an instance of its class's new version, if its data means the same there."""
    # SQLAlchemy ties each row's state to the class that made it.
    is_tied = isinstance(new, EnumMeta) or "_sa_class_manager" in vars(new)
    if is_tied or getattr(type(instance), "_fields", None) != getattr(new, "_fields", None):
        return False
    try:
        object.__dict__["__class__"].__set__(instance, new)
    except TypeError:
        return False
    return True


def _every_class() -> "Iterator[type]":
    queue, seen = [object], set()
    for each in queue:
        for subclass in type.__subclasses__(each):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                queue.append(subclass)
                yield subclass


def _scopes(code: CodeType) -> "Iterator[list[CodeType]]":
    """Yields the functions and classes that the code defines, and then those of each of them."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    yield inner
    for each in inner:
        yield from _scopes(each)


class Upgrade:
    """One round of reloading. Make it before the first module runs again."""

    def __init__(self) -> None:
        self._old_classes = [*map(weakref.ref, _every_class())]
        # The namespace of each module that has been reloaded, by its name.
        self.reloaded: dict[str, dict[str, Any]] = {}
        self._new_code: dict[int, CodeType] = {}
        # The ids of the code of functions that share their name, as those of a singledispatch do.
        self._ambiguous: set[int] = set()

    def add(self, name: str, namespace: "dict[str, Any]", code: CodeType) -> None:
        self.reloaded[name] = namespace
        for scope in _scopes(code):
            counts = Counter(each.co_name for each in scope)
            self._new_code.update((id(each), each) for each in scope)
            self._ambiguous.update(id(each) for each in scope if counts[each.co_name] > 1)

    def finish(self, variables: "dict[str, Any]") -> "list[str]":
        """Gives the new code to the old functions, instances and subclasses, wherever they are held.

        `variables` are the session's. Returns the names of the classes whose instances keep the old code.
        """
        gc.collect()
        classes = [each for each in (reference() for reference in self._old_classes) if each is not None]
        newer = {id(old): new for old, new in zip(classes, map(self._successor, classes)) if new is not None}
        left = set()
        for old in classes:
            if id(old) not in newer and any(id(base) in newer for base in old.__bases__):
                try:
                    old.__bases__ = tuple(newer.get(id(base), base) for base in old.__bases__)
                except TypeError:
                    left.add(old.__name__)
        for each in gc.get_objects():
            if type(each) is FunctionType:
                is_reloaded = self.reloaded.get(each.__globals__.get("__name__", "")) is each.__globals__
                if is_reloaded and id(each.__code__) not in self._new_code:
                    with suppress(Exception):  # Its name may now stand for a proxy, on which any look-up fails.
                        _upgrade_function(each, self._ambiguous)
            elif id(type(each)) in newer and not _move(each, newer[id(type(each))]):
                left.add(type(each).__name__)
        variables.update({name: newer[id(value)] for name, value in list(variables.items()) if id(value) in newer})
        return sorted(left)

    def _successor(self, old: type) -> "type | None":
        module = vars(old).get("__module__")
        if type(module) is not str or module not in self.reloaded:
            return None
        new = _current(self.reloaded[module], old.__qualname__)
        is_newer = issubclass(type(new), type) and new.__module__ == module and old not in new.__mro__
        return new if is_newer else None
