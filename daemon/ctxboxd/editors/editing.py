"""Adds a registration to the text of a settings file, and takes it out again. No I/O."""

from collections.abc import Collection, Iterator

from ctxboxd.editors import jsonc
from ctxboxd.editors.registration import NAME, Registration, is_our_hook


def containers(item: Registration) -> list[tuple[str, ...]]:
    """The keys, objects and lists that may have to be made to hold it, outermost first."""
    hooks = [("hooks",), *(("hooks", event) for event in item.hooks)] if item.hooks else []
    return [*((key,) for key in item.required or ()), *([(item.server[0],)] if item.server else []), *hooks]


def with_ours(text: str, item: Registration) -> tuple[str, list[str]]:
    """The edited text, and the objects and lists that were made to hold our entries. Bad text raises ValueError."""
    if item.script is not None:
        return item.script, []
    if item.file.endswith(".toml"):
        return _toml(text, item, add=True), []
    bare = without_ours(text, item, ()) if text.strip() else "{}\n"
    made, edited = [], bare
    for *outer, key in containers(item):
        if jsonc.get(edited, [*outer, key]) is None:
            edited = jsonc.add(edited, outer, key, (item.required or {}).get(key, [] if outer else {}))
            made.append(".".join([*outer, key]))
    if item.server:
        edited = jsonc.add(edited, [item.server[0]], NAME, item.server[1])
    for event, entry in (item.hooks or {}).items():
        edited = jsonc.add(edited, ["hooks", event], None, entry)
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
