"""Finds a line's template: its words, with those that vary from line to line masked, as in "order # shipped to …"."""

import re
from collections import Counter
from functools import cache

MASK = "…"
_NUMBER = re.compile(r"\b(?=[a-f]*\d)[0-9a-f]{6,}\b|\b0x\w+|\d+(?:[.,:]\d+)*")
_QUOTED = re.compile(r"(?<!\w)(?:'[^'\s]*'|`[^`\s]*`|‘[^’\s]*’)")
_PATH = re.compile(r"(?<![\w.#@~+-])[\w.#@~+-]*+(?:/|::)[\w./:#@~+\[\]-]*")
_FIELD_BREAK = re.compile(r'(?<=\w=)|(?<=[,;])|(?<=":)')


class Templates:
    """Learns the common words of a log's weighted lines, so that `of(text)` can return a line's template."""

    def __init__(self, weighted: list[tuple[str, int]]) -> None:
        self._words = cache(_words)
        self._numberless = cache(lambda text: _NUMBER.sub("#", text))
        self._frequency: Counter[str] = Counter()
        for text, weight in weighted:
            for word in set(self._words(self._numberless(text))):
                self._frequency[word] += weight
        self._common = max(3, min(sum(weight for _, weight in weighted) // 200, 25))

    def of(self, text: str) -> str:
        words = self._words(self._numberless(text))
        return " ".join(word if self._frequency[word] >= self._common else MASK for word in words)


def _words(text: str) -> list[str]:
    """Splits a line into words, with paths and quoted names masked."""
    return _FIELD_BREAK.sub(" ", _PATH.sub(MASK, _QUOTED.sub(MASK, text))).split()[:40]


def has_words(template: str) -> bool:
    """Whether a template has anything besides masks and numbers."""
    return bool(template.strip(f"{MASK}# "))
