"""Read and Edit rules as absolute patterns, with their `!` exceptions. No I/O."""

import re
from collections.abc import Iterable, Iterator
from os.path import normpath
from typing import NamedTuple

from ctxboxd.policy.globs import Glob
from ctxboxd.policy.rules import Rule

_WILD = re.compile(r"(?<!\\)[*?[]")


class Exempt(NamedTuple):
    """What a `!` rule takes back."""

    glob: Glob
    folders_only: bool


class PathRule(NamedTuple):
    """What matches takes its contents along. As in git, no exception reaches into a folder that is covered."""

    rule: Rule
    glob: Glob
    exceptions: tuple[Exempt, ...] = ()

    def covers(self, path: str, is_folder: bool = False) -> bool:
        levels = set(self.glob.matches_along(path))
        if self.rule.effect == "allow" and self.glob.segments[-1:] == ("*",):
            levels &= {0}
        for glob, folders_only in self.exceptions if levels else ():
            exempt = {level for level in glob.matches_along(path) if level or is_folder or not folders_only}
            if exempt and self.rule.effect == "allow":
                return False
            levels -= exempt
        return bool(levels)


class _Places(NamedTuple):
    workspace: str
    # What a path with one leading slash starts from.
    anchor: str
    home: str


def _is_relative(text: str) -> bool:
    return not text.startswith(("/", "~/")) and text != "~"


def _glob(text: str, restricts: bool, places: _Places, implied: tuple[str, ...]) -> Glob:
    """`implied` are the last segments that say no more than the folder above them does."""
    if text.startswith("//"):
        base, rest = "/", text
    elif text.startswith("/"):
        base, rest = places.anchor, text
    elif not _is_relative(text):
        base, rest = places.home, text[1:]
    else:
        name = text.removesuffix("/**").rstrip("/") if restricts else text.rstrip("/")
        floats = "/" not in name and name not in (".", "..") and not text.startswith("./")
        base, rest = places.workspace, f"**/{text}" if floats else text
    segments = [segment for segment in rest.split("/") if segment not in ("", ".")]
    while segments and segments[-1] in implied:
        segments.pop()
    literal = next((index for index, segment in enumerate(segments) if _WILD.search(segment)), len(segments))
    names = (re.sub(r"\\(.)", r"\1", name) for name in segments[:literal])
    return Glob(normpath("/".join([base.rstrip("/"), *names]) or "/"), tuple(segments[literal:]))


def _exception(text: str, places: _Places) -> Exempt:
    """It starts from the workspace whatever its first characters are."""
    return Exempt(_glob(text if _is_relative(text) else f"./{text}", False, places, ()), text.endswith("/"))


def _compiled(rule: Rule, exceptions: tuple[Exempt, ...], places: _Places) -> Iterator[PathRule]:
    restricts = rule.effect != "allow"
    text = rule.argument or ("./**" if restricts else "//**")
    exceptions = exceptions if _is_relative(text) else ()
    implied = ("**", "*") if restricts and not exceptions else ("**",)
    glob = _glob(text, restricts, places, implied)
    if exceptions and glob == Glob(places.workspace, ()):
        glob = Glob(places.workspace, ("**", "*"))
    yield PathRule(rule, glob, exceptions)
    # People don't escape the brackets in a name such as app/[id].
    if restricts and (literal := re.sub(r"(?<!\\)\[", r"\\[", text)) != text:
        yield PathRule(rule, _glob(literal, restricts, places, implied), exceptions)


def path_rules(
    rules: Iterable[Rule], anchor: str, workspaces: Iterable[str], home: str, ignores_case: bool
) -> list[PathRule]:
    """Compiles the rules of one list, in order. Relative ones hold in each checkout of the project."""
    rules, compiled = list(rules), list[PathRule]()
    negated = {at: text[1:] for at, rule in enumerate(rules) if (text := rule.argument or "").startswith("!")}
    for workspace in workspaces:
        places = _Places(workspace, anchor or workspace, home)
        for index, rule in enumerate(rules):
            if index not in negated:
                later = (text for at, text in negated.items() if at > index and rules[at].tool == rule.tool)
                compiled += _compiled(rule, tuple(_exception(text, places) for text in later), places)
    if ignores_case:
        compiled = [item._replace(glob=item.glob._replace(ignores_case=True)) for item in compiled]
    return list(dict.fromkeys(compiled))
