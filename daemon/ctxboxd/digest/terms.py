"""The words of an intent or a query, and where they occur."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_FILLER = frozenset(
    """a about all an and any are as at be been by can did do does find for from get had has have how i if in is it
    its line lines list me my of on or output show tell that the their there these this to was were what when where
    which who why will with""".split()
)
_WORD = re.compile(r"\w+(?:[./:@-]\w+)*")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{3,}")
_ENDING = re.compile(r"(?<=[a-z]{4})(?:ing|ures?|ed|es|s|e|y|ies|ions?)$")
_SEARCH = re.compile(r"""\b(?:[efz]?grep|rg|ag|ack)[ \t]((?:'[^']*'|"[^"]*"|[^|;&\n'"])*)""")
_SHELL_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"]+)""")
_TAKES_A_VALUE = re.compile(r"(?:-[ABCmgtTf]|--(?:include|exclude|exclude-dir|glob|type|max-count))$")
_NOT_LITERAL = re.compile(r"\\[a-zA-Z<>]|\[[^\]]*\]+|\{[\d,\\]*\}|.[?*]")
_LITERAL = re.compile(r"[^\n.^$+|()\\]+")
_MOST_TERMS = 12
# A text answers the intent if it holds this share of what the best one holds.
RELEVANT_SHARE = 0.4


def terms_of(query: str) -> list[str]:
    """The query's words in lower case, cut to their stems so that `failing` finds `FAILED`."""
    words = _WORD.findall(query[:500].lower())
    terms = []
    for word in [word for word in words if word not in _FILLER] or words:
        runs = _UNSPACED.findall(word)
        terms += [run[start : start + 2] for run in runs for start in range(len(run) - 1)]
        terms += [] if runs else [_ENDING.sub("", word) if word.isalpha() else word]
        terms += re.findall(r"[a-z0-9_]{2,}", word) if runs else []
    return list(dict.fromkeys(terms or query.lower().split()))[:_MOST_TERMS]


def pattern_of(terms: list[str]) -> re.Pattern[str]:
    """Matches any term. Short words and numbers must stand alone: `id` is not in `invalid`, nor 42 in 1420."""

    def alone(term: str) -> str:
        if term.isdigit():
            return rf"(?<!\d){term}(?!\d)"
        is_short = len(term) <= 3 and term.isascii() and term.isalpha()
        return rf"(?<![a-z]){term}" if is_short else re.escape(term)

    return re.compile("|".join(f"({alone(term)})" for term in terms) or r"(?!)", re.IGNORECASE)


def mark(text: str, pattern: re.Pattern[str]) -> str:
    whole_words = re.compile(f"(?:{pattern.pattern})[a-z]*", re.IGNORECASE)
    return whole_words.sub(lambda match: f"**{match[0]}**", text).replace("****", "")


def relevance(texts: Sequence[str], wanted: re.Pattern[str], weights: Sequence[int] = ()) -> list[float]:
    """From 0 to 1, how much of the intent each text holds. Rare words count most.

    `weights` says how many lines each text stands for.
    """
    if not wanted.groups:
        return [0.0] * len(texts)
    weights = weights or [1] * len(texts)
    held = [{match.lastindex for match in wanted.finditer(text)} for text in texts]
    frequency: Counter[int | None] = Counter()
    for terms, weight in zip(held, weights, strict=True):
        for term in terms:
            frequency[term] += weight
    total = sum(weights)
    worth = {term: math.log(1 + total / count) ** 2 for term, count in frequency.items()}
    whole = sum(worth.values()) or 1
    return [sum(worth[term] for term in terms) / whole for terms in held]


def most_relevant(texts: Sequence[str], wanted: re.Pattern[str]) -> list[int]:
    """The indexes of the texts that answer the intent, best first."""
    scores = relevance(texts, wanted)
    bar = max(scores, default=0) * RELEVANT_SHARE
    return sorted((at for at, score in enumerate(scores) if score > bar), key=lambda at: -scores[at])


def searched_for(script: str) -> list[str]:
    """The literal parts of what the script's searches look for, as terms.

    The script's own pattern is never run, since it could take any time.
    """
    literals: list[str] = []
    for search in _SEARCH.finditer(script[:4000]):
        words = ["".join(parts) for parts in _SHELL_WORD.findall(search[1])]
        pairs = list(pairwise(["", *words]))
        patterns = [word for before, word in pairs if before in ("-e", "--regexp")]
        operands = [word for before, word in pairs if word[:1] != "-" and not _TAKES_A_VALUE.match(before)]
        for pattern in patterns or operands[:1]:
            literals += _LITERAL.findall(_NOT_LITERAL.sub("\n", pattern))
    terms = {text.strip().lower() for text in literals if len(text.strip()) > 1}
    return sorted(terms, key=lambda text: (-len(text), text))[:_MOST_TERMS]
