"""Turns an intent or a query into search terms, and scores text by them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_STOP_WORDS = frozenset(
    """a about all an and any are as at be been by can did do does find for from get had has have how i if in is it
    its line lines list me my of on or output show tell that the their there these this to was were what when where
    which who why will with""".split()
)
_WORD = re.compile(r"\w+(?:[./:@-]\w+)*")
_CJK_RUN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{3,}")
_SUFFIX = re.compile(r"(?<=[a-z]{4})(?:ing|ures?|ed|es|s|e|y|ies|ions?)$")
_SEARCH = re.compile(r"""\b(?:[efz]?grep|rg|ag|ack)[ \t]((?:'[^']*'|"[^"]*"|[^|;&\n'"])*)""")
_SHELL_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"]+)""")
_TAKES_A_VALUE = re.compile(r"(?:-[ABCmgtTf]|--(?:include|exclude|exclude-dir|glob|type|max-count))$")
_NOT_LITERAL = re.compile(r"\\[a-zA-Z<>]|\[[^\]]*\]+|\{[\d,\\]*\}|.[?*]")
_LITERAL = re.compile(r"[^\n.^$+|()\\]+")
_MAX_TERMS = 12
# A text is relevant if it scores more than this share of the best text's score.
RELEVANT_SHARE = 0.4


def terms_of(query: str) -> list[str]:
    """Returns the query's words in lower case, cut to their stems so that `failing` finds `FAILED`."""
    words = _WORD.findall(query[:500].lower())
    terms: list[str] = []
    for word in [word for word in words if word not in _STOP_WORDS] or words:
        if runs := _CJK_RUN.findall(word):
            # Chinese, Japanese and Korean text has no reliable word breaks, so it is searched by bigrams.
            terms += [run[start : start + 2] for run in runs for start in range(len(run) - 1)]
            terms += re.findall(r"[a-z0-9_]{2,}", word)
        else:
            terms.append(_SUFFIX.sub("", word) if word.isalpha() else word)
    return list(dict.fromkeys(terms or query.lower().split()))[:_MAX_TERMS]


def pattern_of(terms: list[str]) -> re.Pattern[str]:
    """Returns a pattern with one group for each term. It doesn't find `id` in `invalid`, nor 42 in 1420."""

    def bounded(term: str) -> str:
        if term.isdigit():
            return rf"(?<!\d){term}(?!\d)"
        is_short = len(term) <= 3 and term.isascii() and term.isalpha()
        return rf"(?<![a-z]){term}" if is_short else re.escape(term)

    return re.compile("|".join(f"({bounded(term)})" for term in terms) or r"(?!)", re.IGNORECASE)


def highlight(text: str, pattern: re.Pattern[str]) -> str:
    """Puts ** around each word that matches."""
    whole_words = re.compile(f"(?:{pattern.pattern})[a-z]*", re.IGNORECASE)
    return whole_words.sub(lambda match: f"**{match[0]}**", text).replace("****", "")


def relevance(texts: Sequence[str], pattern: re.Pattern[str], weights: Sequence[int] = ()) -> list[float]:
    """Scores each text from 0 to 1 by its terms, rare ones most. `weights` says how many lines each stands for."""
    if not pattern.groups:
        return [0.0] * len(texts)
    weights = weights or [1] * len(texts)
    held = [{match.lastindex for match in pattern.finditer(text)} for text in texts]
    frequency: Counter[int | None] = Counter()
    for terms, weight in zip(held, weights, strict=True):
        for term in terms:
            frequency[term] += weight
    total = sum(weights)
    idf = {term: math.log(1 + total / count) ** 2 for term, count in frequency.items()}
    best = sum(idf.values()) or 1
    return [sum(idf[term] for term in terms) / best for terms in held]


def most_relevant(texts: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    """Returns the indexes of the relevant texts, best first."""
    scores = relevance(texts, pattern)
    threshold = max(scores, default=0) * RELEVANT_SHARE
    return sorted((i for i, score in enumerate(scores) if score > threshold), key=lambda i: -scores[i])


def searched_for(script: str) -> list[str]:
    """Returns, as terms, the literal parts of the patterns that the script gives to grep and the like.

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
    return sorted(terms, key=lambda text: (-len(text), text))[:_MAX_TERMS]
