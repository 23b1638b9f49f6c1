"""Path rules as absolute patterns that can be matched a segment at a time."""

import fnmatch
import re
from collections.abc import Iterable
from functools import lru_cache
from os.path import normpath
from typing import NamedTuple

from ctxboxd.policy.rules import Rule

_WILD = re.compile(r"(?<!\\)[*?[]")


@lru_cache(4096)
def _segment(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(re.sub(r"\\(.)", r"[\1]", glob)))


class Glob(NamedTuple):
    """The literal folder to start from, and the segments below it. What matches takes its contents along."""

    start: str
    segments: tuple[str, ...]

    def entering(self) -> frozenset[int]:
        return self._skip_stars({0})

    def step(self, states: frozenset[int], name: str) -> frozenset[int]:
        """A state is the number of segments matched so far."""
        reached = set()
        for state in states:
            if state < len(self.segments):
                if self.segments[state] == "**":
                    reached.add(state)
                elif _segment(self.segments[state]).match(name):
                    reached.add(state + 1)
        return self._skip_stars(reached)

    def _skip_stars(self, states: set[int]) -> frozenset[int]:
        for index, segment in enumerate(self.segments):
            if segment == "**" and index in states:
                states.add(index + 1)
        return frozenset(states)

    def covers(self, path: str, with_contents: bool = True) -> bool:
        if not (path + "/").startswith(self.start.rstrip("/") + "/"):
            return False
        states = self.entering()
        for name in filter(None, path[len(self.start) :].split("/")):
            if with_contents and len(self.segments) in states:
                return True
            states = self.step(states, name)
        return len(self.segments) in states


class PathRule(NamedTuple):
    """A Read or Edit rule as an absolute pattern, less the paths that later `!` rules take back."""

    rule: Rule
    glob: Glob
    exceptions: tuple[Glob, ...] = ()

    def covers(self, path: str) -> bool:
        with_contents = self.rule.effect != "allow" or self.glob.segments[-1:] != ("*",)
        is_matched = self.glob.covers(path, with_contents)
        return is_matched and not any(glob.covers(path) for glob in self.exceptions)


def _is_relative(text: str) -> bool:
    return not text.startswith(("/", "~/")) and text != "~"


def _glob(text: str, restricts: bool, workspace: str, anchor: str, home: str) -> Glob:
    if text.startswith("//"):
        base, rest = "/", text
    elif text.startswith("/"):
        base, rest = anchor or workspace, text
    elif not _is_relative(text):
        base, rest = home, text[1:]
    else:
        name = text.removesuffix("/**").rstrip("/") if restricts else text.rstrip("/")
        floats = "/" not in name and name not in (".", "..") and not text.startswith("./")
        base, rest = workspace, f"**/{text}" if floats else text
    segments = [segment for segment in rest.split("/") if segment not in ("", ".")]
    while segments and segments[-1] in (("**", "*") if restricts else ("**",)):
        segments.pop()
    literal = next((index for index, segment in enumerate(segments) if _WILD.search(segment)), len(segments))
    names = (re.sub(r"\\(.)", r"\1", name) for name in segments[:literal])
    return Glob(normpath("/".join([base.rstrip("/"), *names]) or "/"), tuple(segments[literal:]))


def path_rules(rules: Iterable[Rule], anchor: str, workspaces: Iterable[str], home: str) -> list[PathRule]:
    """Compiles the rules of one list, in order. Relative ones hold in each checkout of the project."""
    rules, compiled = list(rules), []
    negated = [(index, rule) for index, rule in enumerate(rules) if (rule.argument or "").startswith("!")]
    for workspace in workspaces:
        for index, rule in enumerate(rules):
            text = rule.argument or ("./**" if rule.effect != "allow" else "//**")
            if text.startswith("!"):
                continue
            later = (other for at, other in negated if at > index and other.tool == rule.tool)
            undone = [(other.argument or "")[1:] for other in later] if _is_relative(text) else []
            restricts = rule.effect != "allow"
            exceptions = tuple(_glob(other, restricts, workspace, anchor, home) for other in undone)
            compiled.append(PathRule(rule, _glob(text, restricts, workspace, anchor, home), exceptions))
    return list(dict.fromkeys(compiled))
