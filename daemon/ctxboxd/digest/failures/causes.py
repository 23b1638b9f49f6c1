"""Groups failures by cause, and causes by kind."""

import re
from collections import Counter
from typing import NamedTuple

from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.statement import states_values
from ctxboxd.digest.severity import assess
from ctxboxd.digest.terms import most_relevant

# A linter's name for its rule, before or after the message.
_RULE = re.compile(
    r"^(?:(?:error|warning):? ?\[?)?([A-Z]{1,6}\d{2,5})\b|^([a-z]+(?:-[a-z]+)+):"
    r"| ((?:no|prefer)-[a-z-]+|[@\w-]+/[\w-]+)$"
    r"|[\[(]([\w=+@/-]*[a-z][\w=+@/-]*)[\])]$"
)
_VALUE = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*"|`[^`']*[`']|‘[^’]*’)|[\[{(<].*|\S*\d\S*|\b(?i:true|false|none|null)\b"""
)
_BROKEN = re.compile(r"(?i)undefined|not defined|syntax|cannot|unresolved|incompatible")


class Cause(NamedTuple):
    """Failures that have the same message, values included. The first is their example."""

    failures: list[Failure]
    # Causes of one kind differ only in their values.
    kind: str
    is_new: bool

    @property
    def example(self) -> Failure:
        return self.failures[0]


def _kind_of(failure: Failure) -> str:
    lines = [text[:400] for text in failure.message] or [""]
    if failure.form.noun == "finding" and (rule := _RULE.search(lines[0])):
        return rule[rule.lastindex or 0]
    # A test may log its input before it says what is wrong.
    complaint = next((text for text in lines if states_values(text) or assess(text)[0]), lines[0])
    return " ".join(_VALUE.sub("", complaint).split()[:12])


def _is_of_style(failure: Failure) -> bool:
    """Among a linter's rules, one that speaks of something broken matters more than the others."""
    return not failure.name and not _BROKEN.search(failure.message[0])


def group_by_cause(failures: list[Failure], new: list[Failure], wanted: re.Pattern[str]) -> list[Cause]:
    """New causes come first, then those asked for. Errors precede warnings, and each kind precedes repeats."""
    new_ones = set(map(id, new))
    groups: dict[object, list[Failure]] = {}
    for failure in sorted(failures, key=lambda failure: id(failure) not in new_ones):
        # Failures that say nothing have only their place to go by.
        groups.setdefault((failure.is_warning, failure.message or failure.place), []).append(failure)
    causes = [Cause(group, _kind_of(group[0]), id(group[0]) in new_ones) for group in groups.values()]
    causes.sort(key=lambda cause: (not cause.is_new, _is_of_style(cause.example), -len(cause.failures)))
    asked = set(most_relevant([_words_of(cause) for cause in causes], wanted))
    seen, ranks = Counter[object](), {}
    for at, cause in enumerate(causes):
        # Tests that fail at one place share a fault, whereas every finding has a place of its own.
        spot = cause.kind, cause.example.place if cause.example.name else ""
        ranks[at] = not cause.is_new, at not in asked, cause.example.is_warning, seen[spot], seen[cause.kind]
        seen.update([spot, cause.kind])
    return [causes[at] for at in sorted(ranks, key=ranks.__getitem__)]


def _words_of(cause: Cause) -> str:
    return " ".join([*cause.example.message, *(item.name or item.place for item in cause.failures)])
