"""The words of an intent or a query, and where they occur."""

import re

_FILLER = frozenset(
    """a about all an and any are as at be been by can did do does find for from get had has have how i if in is it
    its line lines list me my of on or output show tell that the their there these this to was were what when where
    which who why will with""".split()
)
_WORD = re.compile(r"\w+(?:[./:@-]\w+)*")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{3,}")
_ENDING = re.compile(r"(?<=[a-z]{4})(?:ing|ures?|ed|es|s|e|y|ies|ions?)$")
_MOST_TERMS = 12


def terms_of(query: str) -> list[str]:
    """Lower-case, and cut to their stems so that `failing` finds `FAILED`."""
    words = _WORD.findall(query[:500].lower())
    terms = []
    for word in [word for word in words if word not in _FILLER] or words:
        runs = _UNSPACED.findall(word)
        terms += [run[start : start + 2] for run in runs for start in range(len(run) - 1)]
        terms += [] if runs else [_ENDING.sub("", word) if word.isalpha() else word]
        terms += re.findall(r"[a-z0-9_]{2,}", word) if runs else []
    return list(dict.fromkeys(terms or query.lower().split()))[:_MOST_TERMS]


def pattern_of(terms: list[str]) -> re.Pattern[str]:
    """Short words and numbers must stand alone: `id` is not in `invalid`, nor 42 in 1420."""

    def alone(term: str) -> str:
        if term.isdigit():
            return rf"(?<!\d){term}(?!\d)"
        is_short = len(term) <= 3 and term.isascii() and term.isalpha()
        return rf"(?<![a-z]){term}" if is_short else re.escape(term)

    return re.compile("|".join(f"({alone(term)})" for term in terms) or r"(?!)", re.IGNORECASE)


def mark(text: str, pattern: re.Pattern[str]) -> str:
    whole_words = re.compile(f"(?:{pattern.pattern})[a-z]*", re.IGNORECASE)
    return whole_words.sub(lambda match: f"**{match[0]}**", text).replace("****", "")
