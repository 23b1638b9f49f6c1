"""Parses a config file, and merges a project's file into the user's."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ctxboxd.config.schema import Settings
from ctxboxd.support.decoding import parse_toml
from ctxboxd.support.errors import Refusal

# The values that one file sets, by their dotted key, such as ("sandbox", "network").
Layer = dict[tuple[str, ...], Any]

# An entry in these lists can only restrict, so every file adds to them, trusted or not.
ADDITIVE = {("policy", "deny"), ("sandbox", "hide")}
# An untrusted project may lower these.
_LOWERABLE = {"defaultTimeout", "maxTimeout", "maxOutputSize", "replyBudget", "limits"}
# These govern the whole daemon or delete stored work, so no project has a say in them.
USER_ONLY = {
    ("limits", name)
    for name in """requestBytes jsonDepth runningJobs queuedJobs standbys sessions runDays runBytes cacheDays cacheBytes
    undoBytes""".split()
}


def decode_settings_text(content: bytes) -> str:
    """Decodes UTF-8, or what Windows editors and shells write with a byte-order mark."""
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


class BadConfigFile(Refusal):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Nothing runs until the file is fixed.")
        self.problem = problem


def parse_layer(content: bytes, file: str) -> Layer:
    """Parses and validates a config file. Raises BadConfigFile, with the name `file`, if it is wrong."""
    try:
        table = parse_toml(decode_settings_text(content))
        msgspec.convert(table, Settings)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        detail = str(error).replace("Object contains unknown field", "unknown key").replace("$.", "")
        raise BadConfigFile(f"{file}: {detail}.") from None
    return dict(leaves(table))


def salvage_restrictions(content: bytes) -> Layer:
    """Returns the denies and hidden paths of a file that is valid TOML, though some other key in it is wrong."""
    try:
        found = leaves(parse_toml(decode_settings_text(content)))
        return {key: msgspec.convert(value, list[str]) for key, value in found if key in ADDITIVE}
    except (ValueError, msgspec.ValidationError, RecursionError):
        return {}


def leaves(table: dict[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value of a nested table, with the names that lead to it."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def to_settings(layer: Layer) -> Settings:
    table: dict[str, Any] = {}
    for (*sections, name), value in layer.items():
        target = table
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = value
    return msgspec.convert(table, Settings)


def combine(user: Layer, project: Layer, trusted: bool) -> tuple[Settings, tuple[str, ...]]:
    """Returns the settings in force, and the project's keys that were ignored."""
    current = dict(leaves(msgspec.to_builtins(to_settings(user))))
    merged, ignored = dict(user), []
    for key, value in project.items():
        if key in ADDITIVE:
            merged[key] = [*user.get(key, ()), *value]
        elif key not in USER_ONLY and (trusted or _tightens(key, value, current.get(key))):
            merged[key] = value
        elif (tuple(value) if isinstance(value, list) else value) != current.get(key):
            ignored.append(".".join(key))
    return to_settings(merged), tuple(ignored)


def _tightens(key: tuple[str, ...], value: Any, current: Any) -> bool:
    return value <= current if key[0] in _LOWERABLE else is_stricter_switch(key, value)


def is_stricter_switch(key: tuple[str, ...], value: Any) -> bool:
    """Returns whether a setting disables a language or hides HOME."""
    return (key[1:] == ("enabled",) and value is False) or (key == ("sandbox", "hideHome") and value is True)
