"""Reads an editor's own settings, to learn what it offers and forbids. Call these from a thread."""

from collections.abc import Iterable, Iterator
from typing import Any

from ctxbox.saved import open_saved
from ctxboxd.editors import jsonc
from ctxboxd.editors.events import items_of, text_at, value_at
from ctxboxd.editors.registration import is_our_hook
from ctxboxd.support.decoding import decode_settings, parse_toml
from ctxboxd.support.files import read_small

_RECENT_BYTES = 2 << 20


def settings_in(files: Iterable[str]) -> dict[str, Any]:
    """What each JSON or TOML file holds. One that exists and can't be read holds None."""
    found: dict[str, Any] = {}
    for file in files:
        try:
            if (text := decode_settings(read_small(file) or b"")).strip():
                found[file] = parse_toml(text) if file.endswith(".toml") else jsonc.get(text, [])
        except (OSError, ValueError, RecursionError):
            found[file] = None
    return found


def unreadable(settings: dict[str, Any]) -> list[str]:
    return [f"any in {file}, which can't be read" for file, held in settings.items() if held is None]


def _handlers(settings: dict[str, Any], event: str) -> Iterator[tuple[str, Any]]:
    for file, held in settings.items():
        for group in items_of(value_at(held, "hooks", event)):
            yield from ((file, handler) for handler in items_of(value_at(group, "hooks")) or [group])


def has_our_hook(settings: dict[str, Any], event: str) -> bool:
    return any(is_our_hook(handler) for _, handler in _handlers(settings, event))


def users_hooks(settings: dict[str, Any], event: str) -> list[str]:
    """The user's own hooks before a tool. They would see a script for ctxbox as no shell command."""
    theirs = ((file, handler) for file, handler in _handlers(settings, event) if not is_our_hook(handler))
    return [
        f"the hook {command} ({file})"
        for file, handler in theirs
        if (command := text_at(handler, "command", "bash"))
    ]


def flag_values(words: list[str], *flags: str) -> list[str]:
    """What follows any of the flags on a command line, up to the next flag, split at commas and spaces."""
    values, is_taking = [], False
    for word in words:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
            is_taking = flag in flags
        values += word.replace(",", " ").split() if is_taking else []
    return values


def recent_lines(transcript: str, ending: str, holding: bytes) -> list[bytes]:
    """Those of a transcript's latest lines that hold some bytes, newest first."""
    if (file := open_saved(transcript, ending)) is None:
        return []
    with file:
        file.seek(max(0, file.seek(0, 2) - _RECENT_BYTES))
        recent = file.read(_RECENT_BYTES)
    return [line for line in reversed(recent.split(b"\n")) if holding in line] if holding in recent else []
