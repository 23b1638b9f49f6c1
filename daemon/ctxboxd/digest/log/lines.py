"""Reads a stream of any size into the few thousand lines that are worth scoring."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from ctxboxd.digest.log.patterns import Patterns, has_words
from ctxboxd.digest.log.prefixes import find_prefix
from ctxboxd.digest.log.sampling import Sample, fetch, sample
from ctxboxd.digest.severity import WARNING, assess, reports_a_pass
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import RELEVANT_SHARE, pattern_of, relevance

# A line is rare if its kind occurs at most this often.
RARE = 4
_MOST_SCORED, _ENDING_LINES, _OPENING_LINES = 3000, 1000, 20
_MOST_SEVERE, _MOST_RELEVANT, _MOST_INTERRUPTIONS = 60, 40, 12
_LINES_BEFORE, _LINES_AFTER = 20, 35
# Up to this many blank lines cost less than saying that they were left out.
_MOST_BLANKS = 2


class Line(Struct, gc=False):
    """One line of a log, with what is known of it from the whole stream."""

    number: int
    # The timestamp or job name that every line has, and the text that follows it.
    prefix: str
    text: str
    pattern: str
    # How bad it sounds, on the scale of severity.py.
    level: float
    # How many lines of the stream have this pattern and level.
    repeats: int = 1
    # From 0 to 1: how much of the intent the line holds.
    relevance: float = 0.0

    @property
    def kind(self) -> tuple[str, float]:
        return self.pattern, self.level

    @property
    def urgency(self) -> float:
        """The level, lowered for repeats: an error that is printed a thousand times is the log's routine."""
        return self.level - min(0.13 * math.log2(self.repeats), 1.2)


class Log(NamedTuple):
    """One stream, as far as a digest needs it. No list here has blank lines."""

    stream: Stream
    # The lines to score: all of a short log; of a long one, its ends and what surrounds each notable line.
    lines: list[Line]
    blanks: frozenset[int]
    # This has every line if `exhaustive`, and otherwise one of each kind.
    samples: list[Line]
    exhaustive: bool
    # The lines that answer the intent, and the rare ones that interrupt a routine. The best come first.
    relevant: list[Line]
    interruptions: list[Line]
    # The first and last of the lines that time didn't allow reading.
    unread: tuple[int, int] | None

    def only_blanks_between(self, above: int, below: int, most: int = _MOST_BLANKS) -> bool:
        return 0 < below - above <= most + 1 and self.blanks.issuperset(range(above + 1, below))


def read_log(stream: Stream, terms: list[str], out_of_time: Callable[[], bool]) -> Log:
    wanted = pattern_of(terms)
    sampled = sample(stream, terms, out_of_time)
    describe = _Describer(sampled.samples, find_prefix(sampled.opening))
    kept = [item for item in sampled.samples if describe.split(item.text)[1].strip()]
    samples = [describe(item.number, item.text) for item in kept]
    scores = relevance([item.text for item in kept], wanted, [item.weight for item in kept])
    for line, score in zip(samples, scores, strict=True):
        line.relevance = score
    bar = max(scores, default=0) * RELEVANT_SHARE
    matching = [line for line in samples if line.relevance > bar]
    relevant = varied(sorted(matching, key=lambda line: (-line.relevance, -line.level, line.repeats)), 12)
    relevant, interruptions = relevant[:_MOST_RELEVANT], _interruptions(samples, sampled.exhaustive)

    texts = {item.number: item.text for item in reversed(sampled.samples)}
    if not sampled.exhaustive or len(samples) > _MOST_SCORED:
        ranges = _ranges_to_score(samples, [*relevant, *interruptions], stream.lines)
        if sampled.exhaustive:
            texts = {at: texts[at] for low, high in ranges for at in range(low, high + 1) if at in texts}
        else:
            texts = fetch(stream, ranges, wanted)
    # A huge line is sampled in pieces, and the piece that was found must be the one that is shown.
    found = {line.number: line for line in reversed([*relevant, *interruptions])}
    lines = [describe(at, texts[at]) for at in sorted(texts)]
    for line in lines:
        if (piece := found.get(line.number)) and piece.text != line.text:
            line.text, line.level = f"{line.text[:80]}…{piece.text}…{line.text[-80:]}", piece.level
    blanks = frozenset(line.number for line in lines if not line.text.strip())
    lines = [line for line in lines if line.number not in blanks]
    return Log(stream, lines, blanks, samples, sampled.exhaustive, relevant, interruptions, sampled.unread)


class _Describer:
    """Makes a Line of any of the stream's lines, with counts taken from the samples."""

    def __init__(self, samples: list[Sample], prefix: re.Pattern[str]) -> None:
        self._prefix = prefix
        weighted = [(self.split(item.text)[1], item.weight) for item in samples]
        patterns = Patterns(weighted)
        self._kind = cache(lambda text: (patterns.of(text), assess(text)[0]))
        self._repeats: Counter[tuple[str, float]] = Counter()
        for text, weight in weighted:
            self._repeats[self._kind(text)] += weight

    def split(self, text: str) -> tuple[str, str]:
        end = match.end() if (match := self._prefix.match(text)) else 0
        return text[:end], text[end:]

    def __call__(self, number: int, whole: str) -> Line:
        prefix, text = self.split(whole)
        kind = self._kind(text)
        return Line(number, prefix, text, *kind, self._repeats[kind] or 1)


def varied(lines: list[Line], most_alike: int) -> list[Line]:
    """The first line of each kind, then up to `most_alike` of each in all. No text comes twice."""
    seen: Counter[tuple[str, float]] = Counter()
    firsts, others, texts = list[Line](), list[Line](), set[str]()
    for line in lines:
        if line.text not in texts and seen[line.kind] < most_alike:
            (others if seen[line.kind] else firsts).append(line)
            seen[line.kind] += 1
            texts.add(line.text)
    return firsts + others


def _interruptions(samples: list[Line], exhaustive: bool) -> list[Line]:
    """One rare line of each pattern that has routine lines on both sides, the most surprising first."""
    surprises: dict[str, tuple[float, Line]] = {}
    for index, line in enumerate(samples):
        if line.repeats > RARE or reports_a_pass(line.text):
            continue
        before, after = samples[max(0, index - 3) : index], samples[index + 1 : index + 4]
        sides = [[other.repeats for other in side] for side in (before, after)]
        if not exhaustive:
            # The lines between two samples are repeats of earlier ones, so they are routine too.
            sides[0].append(line.number - (before[0].number if before else 0))
            sides[1].append(after[-1].number - line.number if after else line.number)
        if min(max(side, default=0) for side in sides) > 4 * RARE:
            around = sum(math.log(max(count, 1)) for side in sides for count in side) / 6
            surprise = around - math.log(line.repeats) + (line.level > 0)
            surprises.setdefault(line.pattern if has_words(line.pattern) else line.text, (surprise, line))
    return [line for _, line in sorted(surprises.values(), key=lambda pair: -pair[0])][:_MOST_INTERRUPTIONS]


def _ranges_to_score(samples: list[Line], notable: list[Line], total: int) -> list[tuple[int, int]]:
    by_urgency = sorted(
        (line for line in samples if line.level >= WARNING), key=lambda line: (-line.urgency, -line.number)
    )
    centres = [line.number for line in [*notable, *varied(by_urgency, 3)[:_MOST_SEVERE]]]
    around = [(max(1, at - _LINES_BEFORE), at + _LINES_AFTER) for at in centres]
    return [(1, _OPENING_LINES), *around, (max(1, total - _ENDING_LINES), total)]
