"""Adds a registration to the text of a settings file, and takes it out again. No I/O."""

import json
from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.editors import jsonc
from ctxboxd.editors.events import Json, value_at
from ctxboxd.editors.registration import NAME, Allowed, Registration, is_our_hook
from ctxboxd.support.decoding import parse_toml


def _containers(item: Registration) -> list[tuple[str, ...]]:
    """The keys, objects and lists that may have to be made to hold it, outermost first."""
    hooks = [("hooks",), *(("hooks", event) for event in item.hooks)] if item.hooks else []
    servers = [(item.server[0],)] if item.server else []
    allowed = dict.fromkeys(path[: depth + 1] for path, _ in item.allowed for depth in range(len(path)))
    return [*((key,) for key in item.required or ()), *servers, *hooks, *allowed]


def _empty(item: Registration, path: tuple[str, ...]) -> object:
    is_list = (path[0] == "hooks" and path[1:]) or any(
        path == place and isinstance(entries, list) for place, entries in item.allowed
    )
    return (item.required or {}).get(path[-1], [] if is_list else {})


def _entries(allowed: Allowed) -> Iterator[tuple[str, str | None, object]]:
    """For each entry: its name in a receipt, its key unless it is in a list, and its value."""
    entries = allowed.entries
    for key, value in entries.items() if isinstance(entries, dict) else ((None, value) for value in entries):
        yield json.dumps([*allowed.path, key or value]), key, value


def _holds(container: Any, key: str | None, value: object) -> bool:
    return value_at(container, key) == value if key else isinstance(container, list) and value in container


def approvals_in(text: str, item: Registration) -> list[bool]:
    """For each of the item's approvals, whether the text gives it. Bad text raises ValueError."""
    if item.is_approval or NAME not in text:
        return [NAME in text]
    held = parse_toml(text) if item.file.endswith(".toml") else jsonc.get(text, [])
    return [
        _holds(value_at(held, *allowed.path), key, value)
        for allowed in item.allowed
        for _, key, value in _entries(allowed)
    ]


def presumed_receipt(item: Registration) -> list[str]:
    """Where the receipt is lost, any container that is left empty is taken to be ours."""
    return [".".join(path) for path in _containers(item._replace(required=None))]


def _updated_server(old: Any, ours: Json) -> Json:
    """How to start ctxbox is ours to say. All else that the user has set there stays."""
    old = old if isinstance(old, dict) else {}
    entry: Json = old | {
        key: value for key, value in ours.items() if key not in old or key in ("command", "args")
    }
    for key in ("env", "environment"):
        variables = old[key] if isinstance(old.get(key), dict) else {}
        theirs = {name: value for name, value in variables.items() if name not in LOCATING_VARIABLES}
        if theirs or key in ours:
            entry[key] = theirs | ours.get(key, {})
        elif variables:
            del entry[key]
    return entry


def _our_hooks(entries: object) -> Iterator[jsonc.Path]:
    """Where they are in an event's list. A group that also holds the user's own hooks stays."""
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        group = entry.get("hooks") if isinstance(entry, dict) else None
        handlers = group if isinstance(group, list) else []
        if is_our_hook(entry) or (handlers and all(map(is_our_hook, handlers))):
            yield [index]
        else:
            yield from ((index, "hooks", at) for at, handler in enumerate(handlers) if is_our_hook(handler))


def _with_hook(text: str, event: str, entry: Json) -> str:
    """A hook keeps its place in the list, since Codex trusts each one by its place."""
    places = list(_our_hooks(jsonc.get(text, ["hooks", event])))
    for surplus in reversed(places[1:]):
        text = jsonc.remove(text, ["hooks", event, *surplus])
    if not places:
        return jsonc.add(text, ["hooks", event], None, entry)
    is_in_users_group = len(places[0]) > 1
    return jsonc.put(
        text, ["hooks", event, *places[0]], entry.get("hooks", [entry])[0] if is_in_users_group else entry
    )


def with_ours(text: str, item: Registration) -> tuple[str, list[str]]:
    """The edited text, and a receipt of the containers and approvals that are new. Bad text raises ValueError."""
    if item.script is not None:
        return item.script, []
    if item.file.endswith(".toml"):
        return _toml(text, item, add=True), []
    made, text = [], text if text.strip() else "{}\n"
    for *outer, key in _containers(item):
        if jsonc.get(text, [*outer, key]) is None:
            text = jsonc.add(text, outer, key, _empty(item, (*outer, key)))
            made.append(".".join([*outer, key]))
    if item.server:
        section, entry = item.server
        old = jsonc.get(text, [section, NAME])
        entry = _updated_server(old, entry)
        text = (
            jsonc.add(text, [section], NAME, entry)
            if old is None
            else jsonc.put(text, [section, NAME], entry)
        )
    for event, entry in (item.hooks or {}).items():
        text = _with_hook(text, event, entry)
    for allowed in item.allowed:
        if not isinstance(jsonc.get(text, allowed.path), type(allowed.entries)):
            raise ValueError(
                f"`{'.'.join(allowed.path)}` is not {'a list' if isinstance(allowed.entries, list) else 'an object'}"
            )
        for name, member, value in _entries(allowed):
            # What the user has decided about a tool stays.
            if (member or value) not in jsonc.get(text, allowed.path):
                text = jsonc.add(text, allowed.path, member, value)
                made.append(name)
    return text, made


def _without_approvals(text: str, allowed: Allowed, made: Collection[str]) -> str:
    """The user's own stay. A whole set with no receipt is ours too, in a file that has been moved or copied."""
    entries, held = list(_entries(allowed)), jsonc.get(text, allowed.path)
    ours = [entry for entry in entries if entry[0] in made]
    if not ours and all(_holds(held, key, value) for _, key, value in entries):
        ours = entries
    for _, key, value in reversed(ours):
        if _holds(held := jsonc.get(text, allowed.path), key, value):
            text = jsonc.remove(text, [*allowed.path, key or held.index(value)])
    return text


def without_ours(text: str, item: Registration, made: Collection[str]) -> str:
    if item.script is not None or not text.strip():
        return "" if item.script is not None else text
    if item.file.endswith(".toml"):
        return _toml(text, item, add=False)
    original = text
    if item.server:
        text = jsonc.remove(text, [item.server[0], NAME])
    for event in item.hooks or ():
        for place in reversed(list(_our_hooks(jsonc.get(text, ["hooks", event])))):
            text = jsonc.remove(text, ["hooks", event, *place])
    for allowed in item.allowed:
        text = _without_approvals(text, allowed, made)
    for path in reversed(_containers(item)) if text != original else ():
        if ".".join(path) in made and (jsonc.get(text, path) in ({}, []) or path[0] in (item.required or ())):
            text = jsonc.remove(text, path)
    return text


def _toml(text: str, item: Registration, add: bool) -> str:
    """In TOML, approvals lie within the server's entry."""
    import tomlkit

    assert item.server
    section, document = item.server[0], tomlkit.parse(text)
    servers = document.get(section, {})
    if not isinstance(servers, MutableMapping):
        raise ValueError(f"`{section}` is not a table")
    old = value_at(document.unwrap(), section, NAME)
    entry = _updated_server(old, item.server[1])
    for (*_, key), entries in item.allowed:
        if isinstance(entries, dict) and isinstance(entry.get(key, {}), dict):
            entry[key] = entries | entry.get(key, {})
    if (add and entry == old) or (not add and old is None):
        return text

    def block(entry: Json) -> str:
        return "\n" + tomlkit.dumps({section: {NAME: entry}})

    # It is appended as text, so that taking it out gives the very same file back.
    if old is not None and f"\n{text}".endswith(block(old)):
        text = text[: -len(block(old))]
    elif old is not None:
        del servers[NAME]
        text = tomlkit.dumps(document)
    edited = (text + block(entry) if text else block(entry).lstrip()) if add else text
    tomlkit.parse(edited)
    return edited
