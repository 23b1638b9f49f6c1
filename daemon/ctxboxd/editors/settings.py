"""Reads an editor's own settings, transcripts and command line. Call these from a thread."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from ctxbox.saved import open_saved
from ctxboxd.editors import jsonc
from ctxboxd.editors.events import Event, as_list, first_text, parse_if_json, value_at
from ctxboxd.editors.registration import is_our_hook
from ctxboxd.support.decoding import decode_settings, parse_toml
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small

# Each settings file's path, with its parsed content.
SettingsFiles = dict[str, Any]

_TRANSCRIPT_TAIL_BYTES = 2 << 20


def parse_settings(file: str, text: str) -> Any:
    """Parses TOML or JSON with comments, going by the file's name. Raises ValueError for bad text."""
    return parse_toml(text) if file.endswith(".toml") else jsonc.get(text, [])


def read_settings(files: Iterable[str]) -> SettingsFiles:
    """Reads each file. A missing or empty one is left out, and one that can't be read has None as its content."""
    found: SettingsFiles = {}
    for file in files:
        try:
            if (text := decode_settings(read_small(file) or b"")).strip():
                found[file] = parse_settings(file, text)
        except (OSError, ValueError, RecursionError):
            found[file] = None
    return found


def unreadable_rules(settings: SettingsFiles) -> list[str]:
    """Returns a line of `Editor.bypassed_rules` for each file that couldn't be read."""
    return [f"any in {file}, which can't be read" for file, content in settings.items() if content is None]


def require_readable(settings: SettingsFiles) -> SettingsFiles:
    """Returns the settings, or raises Refusal if a file can't be read, since it may hold a rule."""
    for file, content in settings.items():
        if content is None:
            raise Refusal(f"The editor's rules in {file} can't be read, so nothing was done. Fix that file.")
    return settings


def _handlers(settings: SettingsFiles, event: str) -> Iterator[tuple[str, Any]]:
    """Yields each of an event's hook handlers with its file, whether or not the handlers are in groups."""
    for file, content in settings.items():
        for group in as_list(value_at(content, "hooks", event)):
            for handler in as_list(value_at(group, "hooks")) or [group]:
                yield file, handler


def has_our_hook(settings: SettingsFiles, event: str) -> bool:
    return any(is_our_hook(handler) for _, handler in _handlers(settings, event))


def users_hooks(settings: SettingsFiles, event: str) -> list[str]:
    """Describes the user's own hooks on an event, which won't take a call of our tools for a shell command."""
    return [
        f"the hook {command} ({file})"
        for file, handler in _handlers(settings, event)
        if not is_our_hook(handler) and (command := first_text(handler, "command", "bash"))
    ]


def flag_values(words: list[str], *flags: str) -> list[str]:
    """Returns what follows any of the flags on a command line, up to the next flag, split at commas and spaces."""
    values = []
    follows_flag = False
    for word in words:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
            follows_flag = flag in flags
        if follows_flag:
            values += word.replace(",", " ").split()
    return values


def recent_entries(event: Event, pattern: str, containing: str) -> Iterator[Any]:
    """Yields the latest entries that contain some text, newest first, if the transcript's path ends in `pattern`."""
    if (file := open_saved(first_text(event.payload, "transcript_path"), pattern)) is None:
        return
    with file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TRANSCRIPT_TAIL_BYTES))
        tail = file.read(_TRANSCRIPT_TAIL_BYTES)
    if (wanted := containing.encode()) not in tail:
        return
    for line in reversed(tail.split(b"\n")):
        if wanted in line:
            yield parse_if_json(line.decode(errors="replace"))
