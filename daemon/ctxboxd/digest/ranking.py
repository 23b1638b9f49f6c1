"""Ranks lines by how severe they sound, how rare their pattern is, and how well they fit the intent."""

import math
import re
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from ctxboxd.digest.sampling import Sample
from ctxboxd.digest.severity import assess

MASK = "…"
_RARE, _MOST_ODD = 4, 24
_NUMBER = re.compile(r"\b(?=[a-f]*\d)[0-9a-f]{6,}\b|\b0x\w+|\d+(?:[.,:]\d+)*")
_QUOTED = re.compile(r"(?<!\w)(?:'[^'\s]*'|`[^`\s]*`|‘[^’\s]*’)")
_PATH = re.compile(r"[\w.#@~+-]*(?:/|::)[\w./:#@~+\[\]-]*")
_FIELD_BREAK = re.compile(r'(?<=\w=)|(?<=[,;])|(?<=":)')


class Ranked(Struct, gc=False):
    number: int
    text: str
    pattern: str
    # How many lines have this pattern and level.
    count: int
    level: float
    # From 0 to 1: how much of the intent the line holds, rare words counting most.
    relevance: float = 0.0

    @property
    def urgency(self) -> float:
        return self.level - min(0.13 * math.log2(self.count), 1.2)


class Patterns:
    """A line's pattern is its words, with those that vary from line to line masked."""

    def __init__(self, samples: list[Sample]) -> None:
        self._words = lru_cache(maxsize=None)(_words)
        self._frequency: Counter[str] = Counter()
        for item in samples:
            for word in set(self._words(_NUMBER.sub("#", item.text))):
                self._frequency[word] += item.weight
        self._common = max(3, min(sum(item.weight for item in samples) // 200, 25))
        self.counts: Counter[str] = Counter()
        self.of = lru_cache(maxsize=None)(self._pattern)
        for item in samples:
            self.counts[self.of(item.text)] += item.weight

    def _pattern(self, text: str) -> str:
        words = self._words(_NUMBER.sub("#", text))
        return " ".join(word if self._frequency[word] >= self._common else MASK for word in words)

    def count(self, text: str) -> int:
        return self.counts[self.of(text)] or 1


def _words(text: str) -> list[str]:
    return _FIELD_BREAK.sub(" ", _PATH.sub(MASK, _QUOTED.sub(MASK, text))).split()[:40]


def rank(samples: list[Sample], patterns: Patterns, wanted: re.Pattern[str]) -> list[Ranked]:
    level_of = lru_cache(maxsize=None)(lambda text: assess(text)[0])
    kinds: Counter[tuple[str, float]] = Counter()
    for item in samples:
        kinds[patterns.of(item.text), level_of(item.text)] += item.weight
    ranked = []
    for item in samples:
        pattern, level = patterns.of(item.text), level_of(item.text)
        ranked.append(Ranked(item.number, item.text, pattern, kinds[pattern, level], level))
    if wanted.groups:
        _weigh_relevance(ranked, samples, wanted)
    return [line for line in ranked if line.text.strip()]


def oddities(ranked: list[Ranked], consecutive: bool) -> list[Ranked]:
    """Rare lines that have routine ones on both sides, the most surprising first; one of each pattern."""
    if not consecutive:
        rare = [line for line in ranked if line.count <= _RARE]
        return sorted(rare, key=lambda line: line.count)[:_MOST_ODD]
    counts = [line.count for line in ranked]
    surprises: dict[str, tuple[float, Ranked]] = {}
    for index, line in enumerate(ranked):
        if line.count <= _RARE:
            sides = counts[max(0, index - 3) : index], counts[index + 1 : index + 4]
            around = sum(math.log(count) for side in sides for count in side) / 6
            surprise = around - math.log(line.count) + (line.level > 0)
            if min(max(side, default=0) for side in sides) > 4 * _RARE:
                is_all_masked = not line.pattern.strip(f"{MASK} ")
                surprises.setdefault(line.text if is_all_masked else line.pattern, (surprise, line))
    return [line for _, line in sorted(surprises.values(), key=lambda pair: -pair[0])][:_MOST_ODD]


def _weigh_relevance(ranked: list[Ranked], samples: list[Sample], wanted: re.Pattern[str]) -> None:
    held = [{match.lastindex for match in wanted.finditer(line.text)} for line in ranked]
    frequency: Counter[int | None] = Counter()
    for terms, item in zip(held, samples, strict=True):
        for term in terms:
            frequency[term] += item.weight
    total = sum(item.weight for item in samples)
    worth = {term: math.log(1 + total / count) ** 2 for term, count in frequency.items()}
    for line, terms in zip(ranked, held, strict=True):
        line.relevance = sum(worth[term] for term in terms) / (sum(worth.values()) or 1)
