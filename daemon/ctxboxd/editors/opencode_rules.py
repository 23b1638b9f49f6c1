"""Applies opencode's permission rules to a call of one of our tools. The last rule that matches wins."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from ctxboxd.editors.events import EditorInstance, first_text
from ctxboxd.editors.registration import SERVER_NAME
from ctxboxd.editors.restrictions import SCRIPT_TOOLS, Effect, OurCall, Restriction, refusal
from ctxboxd.support.files import expand_home, is_within, real_path

_EXTERNAL = "external_directory"
# A word of a script that may be a path outside the project.
_OUTSIDE_PATH = re.compile(r"""(?<![^\s'"=<>(])(?:/|~/|\$HOME/|\.\./)[^\s'"`;|&<>()\0]{1,1000}""")
# Scripts need these folders in order to run at all.
_SYSTEM_FOLDERS = ("/bin", "/dev", "/lib", "/lib64", "/nix", "/opt", "/proc", "/sbin", "/usr")
_MAX_EXPANDED_STARS = 4


class Rule(NamedTuple):
    permission: str
    pattern: str
    action: str

    def __str__(self) -> str:
        return f'opencode\'s rule "{self.permission}": {{"{self.pattern}": "{self.action}"}}'

    @property
    def covers_all(self) -> bool:
        return not self.pattern.strip("*")

    @property
    def effect(self) -> Effect:
        return "ask" if self.action == "ask" else "deny"


# The editor puts these before the user's rules. Its shell reads .env files in spite of them, so scripts may too.
DEFAULTS = (
    Rule("*", "*", "allow"),
    Rule(_EXTERNAL, "*", "ask"),
    Rule("read", "*.env", "ask"),
    Rule("read", "*.env.*", "ask"),
    Rule("read", "*.env.example", "allow"),
)


def _matches(pattern: str, text: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]"))


def _in_force(rules: list[Rule], permission: str) -> list[Rule]:
    """Returns the rules for one permission, from the last one that covers everything."""
    own = [rule for rule in rules if _matches(rule.permission, permission)]
    return own[max((at for at, rule in enumerate(own) if rule.covers_all), default=0) :]


def _may_overlap(first: str, second: str) -> bool:
    one, other = (re.split(r"[*?]", pattern)[0].rstrip() for pattern in (first, second))
    return one.startswith(other) or other.startswith(one)


def _restricting(rules: list[Rule], is_asked: bool) -> Iterator[tuple[Rule, list[str]]]:
    """Yields each rule that denies or asks, with the patterns of the later ones that may lift it."""
    for at, rule in enumerate(rules):
        if rule.action != "allow" and not (is_asked and rule.action == "ask" and rule.covers_all):
            weaker = (later for later in rules[at + 1 :] if later.action not in ("deny", rule.action))
            yield rule, [later.pattern for later in weaker if _may_overlap(rule.pattern, later.pattern)]


def _globs(pattern: str) -> list[str]:
    """Returns the patterns of ctxbox's rules that match the same paths. In opencode's, `*` spans folders."""
    first, *rest = re.split(r"\*+", pattern.replace("[", r"\["))
    start = f"/{first}" if first.startswith("/") else first if first.startswith("~/") else f"./{first}"
    choices = [[f"*{part}", f"*/**/*{part}"][: 2 if at < _MAX_EXPANDED_STARS else 1] for at, part in enumerate(rest)]
    return [start + "".join(parts) for parts in product(*choices)]


def _restricted_by(rule: Rule) -> tuple[str, ...]:
    """People write `**/name` for any depth, the top included."""
    return tuple(dict.fromkeys((*_globs(rule.pattern), *_globs(rule.pattern.removeprefix("**/")))))


def _path_restrictions(rules: list[Rule], call: OurCall, is_asked: bool) -> Iterator[Restriction]:
    for rule, lifted in _restricting(_in_force(rules, "read"), is_asked):
        # A sandbox hides a folder as a whole, but a reader can go by each file's own path, as the editor does.
        folders = [] if call.tool in SCRIPT_TOOLS else ["*/"]
        exceptions = (*(glob for pattern in lifted for glob in _globs(pattern)), *folders)
        yield Restriction(rule.effect, "Read", str(rule), _restricted_by(rule), exceptions)
    for rule, lifted in _restricting(_in_force(rules, "edit"), is_asked):
        # A script could add files to a folder that is read-only in part, so for scripts the whole of it is.
        is_folder = call.tool in SCRIPT_TOOLS and (rule.covers_all or rule.pattern.endswith(("/*", "/**")))
        exceptions = tuple(glob for pattern in lifted for glob in _globs(pattern) if not is_folder)
        yield Restriction(rule.effect, "Edit", str(rule), _restricted_by(rule), exceptions)


def _resolved(path: str, call: OurCall, instance: EditorInstance) -> str:
    return real_path(os.path.join(instance.root, first_text(call.arguments, "cwd"), expand_home(path, instance.home)))


def _outside_paths(call: OurCall, instance: EditorInstance, top: str, with_scripts: bool) -> Iterator[str]:
    """Yields the files and folders outside the checkout that a call names."""
    words = {word for script in call.scripts if with_scripts for word in _OUTSIDE_PATH.findall(script)}
    for word in filter(None, (call.path, *sorted(words))):
        path = _resolved(word.replace("$HOME/", "~/", 1), call, instance)
        is_needed = word != call.path and (path == "/" or any(is_within(path, each) for each in _SYSTEM_FOLDERS))
        if not is_within(path, top) and not is_needed and os.path.exists(path):
            yield path


def _enforce(rules: list[Rule], subject: str, matched: str, is_asked: bool) -> None:
    rule = next((rule for rule in reversed(rules) if _matches(rule.pattern, matched)), DEFAULTS[0])
    if any(_restricting([rule], is_asked)):
        raise refusal(rule.action, subject, str(rule))


def restrictions(rules: list[Rule], call: OurCall, instance: EditorInstance, top: str) -> Iterator[Restriction]:
    """Yields what an agent's rules forbid the call, or raises Refusal. `top` is the top of its checkout."""
    # If the editor asks about this tool, or the user has allowed it by name, that answers a rule which asks about all.
    own = _in_force(rules, f"{SERVER_NAME}_{call.tool}")
    is_asked = bool(own) and (own[0].action == "ask" or own[0].permission != "*")
    if call.tool == "ctx_fetch_and_index":
        url = first_text(call.arguments, "url")
        _enforce(_in_force(rules, "webfetch"), url, url, is_asked)
        return
    users = list(rules)
    for default in DEFAULTS[1:]:
        if default in users:
            users.remove(default)

    external = _in_force(rules, _EXTERNAL)
    is_external_set = any(rule.action != "allow" for rule in _in_force(users, _EXTERNAL))
    for path in _outside_paths(call, instance, top, with_scripts=is_external_set):
        _enforce(external, path, f"{path if os.path.isdir(path) else os.path.dirname(path)}/*", is_asked)
    for rule, lifted in _restricting(external, is_asked):
        if rule.pattern.startswith("/") and not lifted and not _may_overlap(rule.pattern, f"{top}/"):
            yield Restriction(rule.effect, "Read", str(rule), tuple(_globs(rule.pattern)))

    if os.path.isfile(file := _resolved(call.path, call, instance)):
        _enforce(_in_force(rules, "read"), call.path, os.path.relpath(file, top), is_asked)
    if call.tool == "ctx_undo":
        _enforce(_in_force(rules, "edit")[:1], "an undo", "", is_asked)
    yield from _path_restrictions(users, call, is_asked)
    for rule, lifted in _restricting(_in_force(rules, "bash"), is_asked):
        # The editor has no rule for changing directory.
        exceptions = (*lifted, "cd *") if lifted and rule.covers_all else tuple(lifted)
        yield Restriction(rule.effect, "Bash", str(rule), (rule.pattern.replace("?", "*"),), exceptions)
