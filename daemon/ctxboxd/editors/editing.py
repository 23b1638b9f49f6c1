"""Adds a registration to the text of a settings file, and takes it out again. No I/O."""

import json
from collections.abc import Collection, Iterator

from ctxboxd.editors import jsonc
from ctxboxd.editors.registration import NAME, Allowed, Registration, is_our_hook


def containers(item: Registration) -> list[tuple[str, ...]]:
    """The keys, objects and lists that may have to be made to hold it, outermost first."""
    hooks = [("hooks",), *(("hooks", event) for event in item.hooks)] if item.hooks else []
    servers = [(item.server[0],)] if item.server else []
    allowed = dict.fromkeys(path[: depth + 1] for path, _ in item.allowed for depth in range(len(path)))
    return [*((key,) for key in item.required or ()), *servers, *hooks, *allowed]


def _empty(item: Registration, path: tuple[str, ...]) -> object:
    lists = [path for path, entries in item.allowed if isinstance(entries, list)]
    return (item.required or {}).get(
        path[-1], [] if path in lists or (path[0] == "hooks" and path[1:]) else {}
    )


def _entries(allowed: Allowed) -> Iterator[tuple[str, str | None, object]]:
    """For each entry: its name in a receipt, its key unless it is in a list, and its value."""
    entries = allowed.entries
    for key, value in entries.items() if isinstance(entries, dict) else ((None, value) for value in entries):
        yield json.dumps([*allowed.path, key or value]), key, value


def _place_of(text: str, allowed: Allowed, key: str | None, value: object) -> str | int | None:
    held = jsonc.get(text, allowed.path)
    if key is None:
        return held.index(value) if isinstance(held, list) and value in held else None
    return key if isinstance(held, dict) and key in held else None


def presumed_receipt(item: Registration) -> list[str]:
    """Where the receipt is lost, each approval and any container that is left empty is taken to be ours."""
    entries = (name for allowed in item.allowed for name, _, _ in _entries(allowed))
    return [*(".".join(path) for path in containers(item._replace(required=None))), *entries]


def with_ours(text: str, item: Registration) -> tuple[str, list[str]]:
    """The edited text, and a receipt of the objects, lists and approvals that are new. Bad text raises ValueError."""
    if item.script is not None:
        return item.script, []
    if item.file.endswith(".toml"):
        return _toml(text, item, add=True), []
    bare = without_ours(text, item, ()) if text.strip() else "{}\n"
    made, edited = [], bare
    for *outer, key in containers(item):
        if jsonc.get(edited, [*outer, key]) is None:
            edited = jsonc.add(edited, outer, key, _empty(item, (*outer, key)))
            made.append(".".join([*outer, key]))
    if item.server:
        edited = jsonc.add(edited, [item.server[0]], NAME, item.server[1])
    for event, entry in (item.hooks or {}).items():
        edited = jsonc.add(edited, ["hooks", event], None, entry)
    for allowed in item.allowed:
        for name, member, value in _entries(allowed):
            if _place_of(edited, allowed, member, value) is None:
                edited = jsonc.add(edited, allowed.path, member, value)
                made.append(name)
    return text if text.strip() and jsonc.get(text, []) == jsonc.get(edited, []) else edited, made


def _our_hooks(entries: object) -> Iterator[jsonc.Path]:
    """Where they are in an event's list. A group that also holds the user's own hooks stays."""
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        group = entry.get("hooks") if isinstance(entry, dict) else None
        handlers = group if isinstance(group, list) else []
        if is_our_hook(entry) or (handlers and all(map(is_our_hook, handlers))):
            yield [index]
        else:
            yield from ((index, "hooks", at) for at, handler in enumerate(handlers) if is_our_hook(handler))


def without_ours(text: str, item: Registration, made: Collection[str]) -> str:
    if item.script is not None or not text.strip():
        return "" if item.script is not None else text
    if item.file.endswith(".toml"):
        return _toml(text, item, add=False)
    if item.server:
        text = jsonc.remove(text, [item.server[0], NAME])
    for event in item.hooks or ():
        for path in reversed(list(_our_hooks(jsonc.get(text, ["hooks", event])))):
            text = jsonc.remove(text, ["hooks", event, *path])
    for allowed in item.allowed:
        for name, key, value in reversed(list(_entries(allowed))):
            # An approval that the user had given already stays.
            if name in made and (place := _place_of(text, allowed, key, value)) is not None:
                text = jsonc.remove(text, [*allowed.path, place])
    for path in reversed(containers(item)):
        if ".".join(path) in made and (jsonc.get(text, path) in ({}, []) or path[0] in (item.required or ())):
            text = jsonc.remove(text, path)
    return text


def _toml(text: str, item: Registration, add: bool) -> str:
    import tomlkit

    assert item.server
    section, entry = item.server
    document = tomlkit.parse(text)
    servers = document.get(section, {})
    if not isinstance(servers, dict):
        raise ValueError(f"`{section}` is not a table")
    # Appended as text, so that taking it out gives the very same file back.
    block = ("\n" if text else "") + tomlkit.dumps({section: {NAME: entry}})
    if NAME not in servers:
        edited = text + block if add else text
    elif add and servers[NAME] == entry:
        edited = text
    elif not add and (text == block.lstrip() or text.endswith(block)):
        edited = text[: -len(block)]
    else:
        del servers[NAME]
        edited = tomlkit.dumps(document) + (block if add else "")
    tomlkit.parse(edited)
    return edited
