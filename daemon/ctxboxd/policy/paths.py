"""Compiles Read and Edit rules into absolute patterns in the syntax of .gitignore, and matches paths. No I/O."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from glob import escape
from os.path import normpath
from typing import NamedTuple

from ctxboxd.policy.rules import Rule
from ctxboxd.support.text import fold_case

_ESCAPE_OR_SET = re.compile(r"\\(.)|\[([!^]?)(\]?(?:\[:\w+:\]|\\.|[^\]\\])*+)\]")
_WILDCARD = re.compile(r"(?<!\\)[*?[]")
_NAMED_SETS = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": " \t", "digit": "0-9", "lower": "a-z",
    "space": " \t-\r", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip


def _for_fnmatch(match: re.Match[str]) -> str:
    """Rewrites an escape or a character set for fnmatch, which lacks backslashes, `[^a]` and `[[:digit:]]`."""
    if match[1]:
        return escape(match[1])
    members = re.sub(r"\[:(\w+):\]|\\(.)", lambda part: part[2] or _NAMED_SETS.get(part[1], "!-~"), match[3])
    return f"[{'!' if match[2] else ''}{members}]"


@lru_cache(4096)
def _segment_regex(pattern: str, ignores_case: bool) -> re.Pattern[str]:
    text = _ESCAPE_OR_SET.sub(_for_fnmatch, pattern)
    return re.compile(fnmatch.translate(fold_case(text) if ignores_case else text))


class Glob(NamedTuple):
    """An absolute pattern: a literal folder to start from, and the segments below it.

    A path is matched one name at a time, so that a walk can skip folders that lead nowhere. A state is the number
    of segments matched so far. Because of `**`, several states can hold at once.
    """

    start: str
    segments: tuple[str, ...]
    ignores_case: bool = False

    def initial_states(self) -> frozenset[int]:
        return self._skip_stars({0})

    def comparable(self, name: str) -> str:
        return fold_case(name) if self.ignores_case else name

    def next_patterns(self, states: frozenset[int]) -> list[str]:
        """Returns regular expressions for the `comparable` names that match the next segment from these states."""
        waiting = (segment for state in states for segment in self.segments[state : state + 1])
        return [_segment_regex(segment, self.ignores_case).pattern for segment in waiting if segment != "**"]

    def step(self, states: frozenset[int], name: str | None) -> frozenset[int]:
        """Returns the states after one more name. None stands for a name that only `**` matches."""
        reached = set()
        for state in states:
            if state < len(self.segments):
                if self.segments[state] == "**":
                    reached.add(state)
                elif name and _segment_regex(self.segments[state], self.ignores_case).match(self.comparable(name)):
                    reached.add(state + 1)
        return self._skip_stars(reached)

    def _skip_stars(self, states: set[int]) -> frozenset[int]:
        """Adds the states that follow from `**` matching no name at all."""
        for index, segment in enumerate(self.segments):
            if segment == "**" and index in states:
                states.add(index + 1)
        return frozenset(states)

    def matches_along(self, path: str) -> Iterator[int]:
        """Yields 0 if the path matches, 1 if its parent does, and so on for each folder above it."""
        start, path = self.comparable(self.start), self.comparable(path)
        if not (path + "/").startswith(start.rstrip("/") + "/"):
            return
        names = [name for name in path[len(start) :].split("/") if name]
        states = self.initial_states()
        for depth, name in enumerate(names):
            if len(self.segments) in states:
                yield len(names) - depth
            states = self.step(states, name)
        if len(self.segments) in states:
            yield 0


class Exemption(NamedTuple):
    """The paths that a `!` rule exempts from the rules before it."""

    glob: Glob
    folders_only: bool


class PathRule(NamedTuple):
    """A compiled Read or Edit rule. It covers all of a folder that matches: as in git, no exception reaches inside."""

    rule: Rule
    glob: Glob
    exceptions: tuple[Exemption, ...] = ()

    def covers(self, path: str, is_folder: bool = False) -> bool:
        levels = set(self.glob.matches_along(path))
        if self.rule.effect == "allow" and self.glob.segments[-1:] == ("*",):
            levels &= {0}
        if not levels:
            return False
        for exemption in self.exceptions:
            exempt = set(exemption.glob.matches_along(path))
            if exemption.folders_only and not is_folder:
                exempt.discard(0)
            if exempt and self.rule.effect == "allow":
                return False
            levels -= exempt
        return bool(levels)


class _Bases(NamedTuple):
    """The folders that a rule's path can start from. One with a single leading slash starts from `anchor`."""

    workspace: str
    anchor: str
    home: str


def _is_relative(text: str) -> bool:
    return not text.startswith(("/", "~/")) and text != "~"


def _glob(text: str, restricts: bool, bases: _Bases, implied: tuple[str, ...]) -> Glob:
    """Compiles a rule's path. `restricts` is true for a deny or an ask rule.

    Trailing segments that are in `implied` are dropped, since the folder above them covers the same paths.
    """
    if text.startswith("//"):
        base, rest = "/", text
    elif text.startswith("/"):
        base, rest = bases.anchor, text
    elif not _is_relative(text):
        base, rest = bases.home, text[1:]
    else:
        name = text.removesuffix("/**").rstrip("/") if restricts else text.rstrip("/")
        at_any_depth = "/" not in name and name not in (".", "..") and not text.startswith("./")
        base, rest = bases.workspace, f"**/{text}" if at_any_depth else text
    segments = [segment for segment in rest.split("/") if segment not in ("", ".")]
    while segments and segments[-1] in implied:
        segments.pop()
    literal = next((index for index, segment in enumerate(segments) if _WILDCARD.search(segment)), len(segments))
    names = (re.sub(r"\\(.)", r"\1", name) for name in segments[:literal])
    return Glob(normpath("/".join([base.rstrip("/"), *names]) or "/"), tuple(segments[literal:]))


def _exemption(text: str, bases: _Bases) -> Exemption:
    """Compiles the path of a `!` rule, which starts from the workspace even if it begins with / or ~."""
    return Exemption(_glob(text if _is_relative(text) else f"./{text}", False, bases, ()), text.endswith("/"))


def _compile_rule(rule: Rule, exceptions: tuple[Exemption, ...], bases: _Bases) -> Iterator[PathRule]:
    restricts = rule.effect != "allow"
    text = rule.argument or ("./**" if restricts else "//**")
    exceptions = exceptions if _is_relative(text) else ()
    implied = ("**", "*") if restricts and not exceptions else ("**",)
    glob = _glob(text, restricts, bases, implied)
    if exceptions and glob == Glob(bases.workspace, ()):
        glob = Glob(bases.workspace, ("**", "*"))
    yield PathRule(rule, glob, exceptions)
    # People don't escape the brackets in a name such as app/[id], so a deny covers that literal name too.
    if restricts and (literal := re.sub(r"(?<!\\)\[", r"\\[", text)) != text:
        yield PathRule(rule, _glob(literal, restricts, bases, implied), exceptions)


def path_rules(
    rules: Iterable[Rule], anchor: str, workspaces: Iterable[str], home: str, ignores_case: bool
) -> list[PathRule]:
    """Compiles the rules of one list, in order. Relative ones hold in each checkout of the project."""
    rules = list(rules)
    compiled: list[PathRule] = []
    negated = {at: text[1:] for at, rule in enumerate(rules) if (text := rule.argument or "").startswith("!")}
    for workspace in workspaces:
        bases = _Bases(workspace, anchor or workspace, home)
        for index, rule in enumerate(rules):
            if index not in negated:
                later = (text for at, text in negated.items() if at > index and rules[at].tool == rule.tool)
                compiled += _compile_rule(rule, tuple(_exemption(text, bases) for text in later), bases)
    if ignores_case:
        compiled = [item._replace(glob=item.glob._replace(ignores_case=True)) for item in compiled]
    return list(dict.fromkeys(compiled))
