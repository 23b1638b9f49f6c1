"""Reads a stream of any size into the few thousand lines that are worth scoring."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from ctxboxd.digest.log.patterns import Templates, find_prefix, has_words
from ctxboxd.digest.log.sampling import Sample, fetch, sample
from ctxboxd.digest.severity import WARNING, reports_a_pass, severity_of
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import RELEVANT_SHARE, pattern_of, relevance

# A line is rare if its kind occurs at most this often.
RARE = 4
# A longer log is scored only at its two ends, and around its notable lines.
_MAX_SCORED = 3000
_OPENING_LINES = 20
_ENDING_LINES = 1000
_LINES_BEFORE = 20
_LINES_AFTER = 35
# How many notable lines of each sort count.
_MAX_SEVERE = 60
_MAX_RELEVANT = 40
_MAX_ANOMALIES = 12
# Up to this many blank lines cost less than saying that they were left out.
_MAX_BLANKS = 2


class LogLine(Struct, gc=False):
    """One line of a log, with what is known of it from the whole stream."""

    number: int
    # The timestamp or job name that every line has, and the text that follows it.
    prefix: str
    text: str
    template: str
    # How bad it sounds, on the scale of severity.py.
    level: float
    # How many lines of the stream have this template and level.
    repeats: int = 1
    # How well the line matches the intent, from 0 to 1.
    relevance: float = 0.0

    @property
    def kind(self) -> tuple[str, float]:
        """Lines with the same template and level are of one kind."""
        return self.template, self.level

    @property
    def urgency(self) -> float:
        """The level, lowered for repeats: an error that is printed a thousand times is the log's routine."""
        return self.level - min(0.13 * math.log2(self.repeats), 1.2)


class Log(NamedTuple):
    """One stream, as far as a digest needs it. No list here has blank lines."""

    stream: Stream
    # The lines to score: all of a short log; of a long one, its ends and what surrounds each notable line.
    lines: list[LogLine]
    blanks: frozenset[int]
    # This has every line if `exhaustive`, and otherwise one of each kind.
    samples: list[LogLine]
    exhaustive: bool
    # The lines that match the intent, and the rare ones that interrupt a routine. The best come first.
    relevant: list[LogLine]
    anomalies: list[LogLine]
    # The first and last of the lines that were skipped because time ran out.
    unread: tuple[int, int] | None

    def only_blanks_between(self, above: int, below: int, max_blanks: int = _MAX_BLANKS) -> bool:
        """Whether the two line numbers are next to each other, or have only a few blank lines between."""
        return 0 < below - above <= max_blanks + 1 and self.blanks.issuperset(range(above + 1, below))


def read_log(stream: Stream, terms: list[str], out_of_time: Callable[[], bool]) -> Log:
    """Samples a stream, and chooses and describes the lines to score."""
    intent = pattern_of(terms)
    sampled = sample(stream, terms, out_of_time)
    describe = _Describer(sampled.samples, find_prefix(sampled.opening))
    kept = [item for item in sampled.samples if describe.split(item.text)[1].strip()]
    samples = [describe(item.number, item.text) for item in kept]
    scores = relevance([item.text for item in kept], intent, [item.weight for item in kept])
    for line, score in zip(samples, scores, strict=True):
        line.relevance = score
    threshold = max(scores, default=0) * RELEVANT_SHARE
    matching = [line for line in samples if line.relevance > threshold]
    relevant = varied(sorted(matching, key=lambda line: (-line.relevance, -line.level, line.repeats)), 12)
    relevant = relevant[:_MAX_RELEVANT]
    anomalies = _anomalies(samples, sampled.exhaustive)

    texts = {item.number: item.text for item in reversed(sampled.samples)}
    if not sampled.exhaustive or len(samples) > _MAX_SCORED:
        ranges = _ranges_to_score(samples, [*relevant, *anomalies], stream.lines)
        if sampled.exhaustive:
            texts = {i: texts[i] for low, high in ranges for i in range(low, high + 1) if i in texts}
        else:
            texts = fetch(stream, ranges, intent)
    # A huge line is sampled in pieces, and the piece that was found must be the one that is shown.
    found = {line.number: line for line in reversed([*relevant, *anomalies])}
    lines = [describe(i, texts[i]) for i in sorted(texts)]
    for line in lines:
        if (piece := found.get(line.number)) and piece.text != line.text:
            line.text = f"{line.text[:80]}…{piece.text}…{line.text[-80:]}"
            line.level = piece.level
    blanks = frozenset(line.number for line in lines if not line.text.strip())
    lines = [line for line in lines if line.number not in blanks]
    return Log(stream, lines, blanks, samples, sampled.exhaustive, relevant, anomalies, sampled.unread)


class _Describer:
    """Makes a Line of any of the stream's lines, with counts taken from the samples."""

    def __init__(self, samples: list[Sample], prefix: re.Pattern[str]) -> None:
        self._prefix = prefix
        weighted = [(self.split(item.text)[1], item.weight) for item in samples]
        templates = Templates(weighted)
        self._kind = cache(lambda text: (templates.of(text), severity_of(text)))
        self._repeats: Counter[tuple[str, float]] = Counter()
        for text, weight in weighted:
            self._repeats[self._kind(text)] += weight

    def split(self, text: str) -> tuple[str, str]:
        """Returns the line's prefix and the rest of it."""
        end = match.end() if (match := self._prefix.match(text)) else 0
        return text[:end], text[end:]

    def __call__(self, number: int, whole: str) -> LogLine:
        prefix, text = self.split(whole)
        kind = self._kind(text)
        return LogLine(number, prefix, text, *kind, self._repeats[kind] or 1)


def varied(lines: list[LogLine], max_alike: int) -> list[LogLine]:
    """Returns the first line of each kind, then more, up to `max_alike` of a kind. No text comes twice."""
    seen: Counter[tuple[str, float]] = Counter()
    firsts: list[LogLine] = []
    others: list[LogLine] = []
    texts = set[str]()
    for line in lines:
        if line.text not in texts and seen[line.kind] < max_alike:
            (others if seen[line.kind] else firsts).append(line)
            seen[line.kind] += 1
            texts.add(line.text)
    return firsts + others


def _anomalies(samples: list[LogLine], exhaustive: bool) -> list[LogLine]:
    """Returns one rare line of each template that has routine lines on both sides, most surprising first."""
    surprises: dict[str, tuple[float, LogLine]] = {}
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
            surprises.setdefault(line.template if has_words(line.template) else line.text, (surprise, line))
    return [line for _, line in sorted(surprises.values(), key=lambda pair: -pair[0])][:_MAX_ANOMALIES]


def _ranges_to_score(samples: list[LogLine], notable: list[LogLine], total: int) -> list[tuple[int, int]]:
    """Returns the ranges of a long log to score: its ends, and those around notable and severe lines."""
    by_urgency = sorted(
        (line for line in samples if line.level >= WARNING), key=lambda line: (-line.urgency, -line.number)
    )
    centres = [line.number for line in [*notable, *varied(by_urgency, 3)[:_MAX_SEVERE]]]
    around = [(max(1, i - _LINES_BEFORE), i + _LINES_AFTER) for i in centres]
    return [(1, _OPENING_LINES), *around, (max(1, total - _ENDING_LINES), total)]
