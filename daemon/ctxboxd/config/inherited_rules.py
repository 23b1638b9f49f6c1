"""Turns the restrictions of the editor that made a call into lists of rules. No I/O."""

from collections.abc import Iterable, Iterator

from ctxboxd.editors.restrictions import Restriction
from ctxboxd.languages.all_languages import LANGUAGES, SHELL
from ctxboxd.policy.rules import RuleList
from ctxboxd.support.text import matches_wildcards


def _covers_any(patterns: Iterable[str], programs: Iterable[str]) -> bool:
    return any(matches_wildcards(pattern.split("*"), f"{name} script") for name in programs for pattern in patterns)


def _closed_languages(restriction: Restriction) -> Iterator[str]:
    """Yields the languages whose scripts the editor's shell couldn't run under a rule for commands."""
    for language in LANGUAGES:
        programs = (language.name, *language.aliases)
        is_covered = _covers_any(restriction.patterns, programs) and not _covers_any(restriction.exceptions, programs)
        if is_covered and language is not SHELL:
            yield language.name


def rule_list(restriction: Restriction, top: str) -> RuleList:
    """Returns a restriction as rules. Its relative paths also hold from `top`, the top of the checkout."""
    effect, tool, source, patterns, exceptions = restriction
    if tool != "Bash":
        texts = [*(f"{tool}({pattern})" for pattern in patterns), *(f"{tool}(!{pattern})" for pattern in exceptions)]
        return RuleList(source, effect, tuple(texts), from_editor=True, extra_root=top)
    # Bash(*) refuses a script as a whole, so it would leave no room for an exception.
    texts = [f"Bash({'**' if pattern == '*' and exceptions else pattern})" for pattern in patterns]
    texts += (f"Run({name})" for name in _closed_languages(restriction))
    return RuleList(source, effect, tuple(texts), from_editor=True, exceptions=exceptions)
