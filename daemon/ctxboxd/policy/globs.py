"""Absolute patterns in the syntax of .gitignore, matched a segment at a time. No I/O."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ctxboxd.support.text import folded

_ESCAPE_OR_SET = re.compile(r"\\(.)|\[([!^]?)(\]?(?:\[:\w+:\]|\\.|[^\]\\])*+)\]")
_NAMED_SETS = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": " \t", "digit": "0-9", "lower": "a-z",
    "space": " \t-\r", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip


def _for_fnmatch(match: re.Match[str]) -> str:
    """fnmatch knows no backslash, no `[^a]` and no `[[:digit:]]`."""
    if match[1]:
        return glob.escape(match[1])
    members = re.sub(r"\[:(\w+):\]|\\(.)", lambda part: part[2] or _NAMED_SETS.get(part[1], "!-~"), match[3])
    return f"[{'!' if match[2] else ''}{members}]"


@lru_cache(4096)
def _segment(pattern: str, ignores_case: bool) -> re.Pattern[str]:
    text = _ESCAPE_OR_SET.sub(_for_fnmatch, pattern)
    return re.compile(fnmatch.translate(folded(text) if ignores_case else text))


class Glob(NamedTuple):
    """The literal folder to start from, and the segments below it."""

    start: str
    segments: tuple[str, ...]
    ignores_case: bool = False

    def entering(self) -> frozenset[int]:
        return self._skip_stars({0})

    def spelled(self, name: str) -> str:
        return folded(name) if self.ignores_case else name

    def next_patterns(self, states: frozenset[int]) -> list[str]:
        """Regular expressions for the names, as `spelled`, that match a segment from these states."""
        waiting = (segment for state in states for segment in self.segments[state : state + 1])
        return [_segment(segment, self.ignores_case).pattern for segment in waiting if segment != "**"]

    def step(self, states: frozenset[int], name: str | None) -> frozenset[int]:
        """A state is the number of segments matched so far. None stands for a name that matches none."""
        reached = set()
        for state in states:
            if state < len(self.segments):
                if self.segments[state] == "**":
                    reached.add(state)
                elif name and _segment(self.segments[state], self.ignores_case).match(self.spelled(name)):
                    reached.add(state + 1)
        return self._skip_stars(reached)

    def _skip_stars(self, states: set[int]) -> frozenset[int]:
        for index, segment in enumerate(self.segments):
            if segment == "**" and index in states:
                states.add(index + 1)
        return frozenset(states)

    def matches_along(self, path: str) -> Iterator[int]:
        """For the path and each folder above it that matches, how many levels that is above the path."""
        start, path = self.spelled(self.start), self.spelled(path)
        if not (path + "/").startswith(start.rstrip("/") + "/"):
            return
        states, names = self.entering(), [*filter(None, path[len(start) :].split("/"))]
        for depth, name in enumerate(names):
            if len(self.segments) in states:
                yield len(names) - depth
            states = self.step(states, name)
        if len(self.segments) in states:
            yield 0
