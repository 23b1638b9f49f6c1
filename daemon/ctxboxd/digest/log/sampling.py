"""Reads a stream of any size, in bounded memory, into the few thousand lines that are worth scoring.

`sample` keeps a line of each kind. `read_log` then describes those, and fetches the lines around the notable ones.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from ctxboxd.digest.prefixes import find_prefix
from ctxboxd.digest.quoting import LONG_LINE, excerpt
from ctxboxd.digest.severity import STRONG_CLUES, WARNING, reports_a_pass, severity_of
from ctxboxd.digest.stream import BLOCK_BYTES, Block, Stream
from ctxboxd.digest.templates import Templates, has_words
from ctxboxd.digest.terms import RELEVANT_SHARE, pattern_of, relevance
from ctxboxd.support.text import clean, head, tail

# Up to this size every line is a sample. Past it, lines that differ only in their numbers count as one.
_EXHAUSTIVE_BYTES, _EXHAUSTIVE_LINES = BLOCK_BYTES - 1, 20_000
_MAX_SKELETONS, _MAX_FOUND, _MAX_PER_TERM = 10_000, 6000, 400
_OPENING_BYTES = 1 << 18
_NUMBERS = b"0123456789abcdef"
_ALPHANUMERIC = bytes(byte for byte in range(256) if byte > 127 or chr(byte).isalnum()) + b"_-+/="
# An HTTP status of 5xx differs from 200 only in its digits, so it is marked before digits are removed.
_SERVER_ERRORS = (b'" 5', b" 500 ", b"s=5", b'":5', b'": 5')
# Lines with these words are still kept once _MAX_FOUND others have been.
_FATAL_CLUES = (b"fatal", b"panic")

# A line is rare if its kind occurs at most this often.
RARE = 4
# A longer log is scored only at its two ends, and around its notable lines.
_MAX_SCORED = 3000
_OPENING_LINES, _ENDING_LINES = 20, 1000
_LINES_BEFORE, _LINES_AFTER = 20, 35
# How many notable lines of each sort count.
_MAX_SEVERE, _MAX_RELEVANT, _MAX_ANOMALIES = 60, 40, 12
# Up to this many blank lines cost less than saying that they were left out.
_MAX_BLANKS = 2


class Sample(Struct, gc=False):
    """A line that stands for `weight` lines like it, itself included."""

    number: int
    text: str
    weight: int = 1


class Sampled(NamedTuple):
    """What one pass over a stream kept of it."""

    samples: list[Sample]
    exhaustive: bool
    # Consecutive lines from the start, from which the log's prefix is learnt.
    opening: list[str]
    # The first and last of the lines that were skipped because time ran out.
    unread: tuple[int, int] | None = None


def sample(stream: Stream, terms: list[str], out_of_time: Callable[[], bool], phrase: str = "") -> Sampled:
    """Returns every line of a small stream, and of a large one a line of each kind and those with the terms.

    However common the terms are, some lines with `phrase`, which is in lower case, are kept too.
    """
    intent = pattern_of(terms)
    if stream.size - stream.lost_bytes <= _EXHAUSTIVE_BYTES and stream.lines <= _EXHAUSTIVE_LINES:
        lines = (
            line for block in stream.blocks() for line in enumerate(clean(block.data).split("\n"), block.first_line)
        )
        samples = [Sample(number, excerpt(text, intent)) for number, text in lines]
        return Sampled(samples, exhaustive=True, opening=[item.text for item in samples])
    reducer = _Reducer(terms, intent, phrase)
    skipped: tuple[int, int] | None = None
    opening: list[str] = []
    # Each block is added one turn late, so that the last is read even when time has run out.
    previous = None
    for block in stream.blocks():
        opening = opening or clean(block.data[:_OPENING_BYTES]).split("\n")
        if previous and out_of_time() and len(previous.data) > LONG_LINE:
            skipped = (skipped[0] if skipped else previous.first_line, block.first_line - 1)
        elif previous:
            reducer.add(previous)
        previous = block
    if previous:
        reducer.add(previous)
    return Sampled(reducer.samples(), exhaustive=False, opening=opening, unread=skipped)


def lines_containing(lowered: bytes, needle: bytes) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each line in which `needle` occurs."""
    start = 0
    while (found := lowered.find(needle, start)) >= 0:
        start = lowered.find(b"\n", found) + 1 or len(lowered) + 1
        yield lowered.rfind(b"\n", 0, found) + 1, start - 1


class _Reducer:
    """Keeps one line for each skeleton, which is a line without its numbers or without its words.

    It works on whole blocks with bytes methods, so Python sees only the lines that are new.
    """

    def __init__(self, terms: list[str], intent: re.Pattern[str], phrase: str) -> None:
        self._intent = intent
        self._phrase, self._left_for_phrase = phrase.encode(errors="replace"), _MAX_PER_TERM if phrase else 0
        self._left_per_term = dict.fromkeys((term.encode() for term in terms), _MAX_PER_TERM)
        self._numberless: dict[int, Sample] = {}
        self._wordless: dict[int, Sample] = {}
        self._found: dict[tuple[int, str], Sample] = {}
        self._severe: Counter[bytes] = Counter()

    def add(self, block: Block) -> None:
        marked = block.data
        for status in _SERVER_ERRORS:
            marked = marked.replace(status, status.replace(b"5", b"?"))
        if len(self._numberless) < _MAX_SKELETONS:
            self._count(block, marked.translate(None, _NUMBERS), self._numberless)
        if len(self._numberless) >= _MAX_SKELETONS:
            # The log is too varied to group lines by their words, so go by punctuation and by severe words.
            self._count(block, marked.translate(None, _ALPHANUMERIC), self._wordless)
            self._search_severe(block)
        if self._left_per_term:
            self._search_terms(block)

    def _count(self, block: Block, stripped: bytes, known: dict[int, Sample]) -> None:
        """Counts a block's lines by skeleton, and keeps the first line of each new one."""
        skeletons = stripped.split(b"\n")
        lines = None
        index = 0
        for skeleton, count in Counter(skeletons).items():
            if seen := known.get(hash(skeleton)):
                seen.weight += count
            elif len(known) < _MAX_SKELETONS:
                lines = lines or block.data.split(b"\n")
                index = skeletons.index(skeleton, index)
                text = excerpt(clean(lines[index]), self._intent)
                known[hash(skeleton)] = Sample(block.first_line + index, text, count)

    def _keep_lines_at(self, block: Block, spans: list[tuple[int, int]]) -> None:
        number = block.first_line
        counted = 0
        for start, end in sorted(set(spans)):
            number += block.data.count(b"\n", counted, start)
            counted = start
            text = excerpt(clean(block.data[start:end]), self._intent)
            self._found[number, text] = Sample(number, text)

    def _search_severe(self, block: Block) -> None:
        lowered = block.data.lower()
        spans = []
        for clue in STRONG_CLUES:
            limit = 2 * _MAX_FOUND if clue in _FATAL_CLUES else _MAX_FOUND
            for start, end in lines_containing(lowered, clue):
                line = block.data[start:end]
                kind = clue + line.translate(None, _ALPHANUMERIC)[:100]
                if self._severe[kind] < 20 and len(self._found) < limit:
                    self._severe[kind] += 1
                    spans.append((start, end))
        self._keep_lines_at(block, spans)

    def _search_terms(self, block: Block) -> None:
        lowered = block.data.lower()
        spans = [*islice(lines_containing(lowered, self._phrase), self._left_for_phrase)]
        self._left_for_phrase -= len(spans)
        rare = [term for term, left in self._left_per_term.items() if left > 0]
        for term in rare:
            for start, end in lines_containing(lowered, term):
                if term.isdigit() and not re.search(rb"(?<!\d)%s(?!\d)" % term, lowered[start:end]):
                    continue
                spans.append((start, end))
                self._left_per_term[term] -= 1
                if not self._left_per_term[term]:
                    break
        if len(self._left_per_term) > 1 and not rare:
            # Each term is common by itself, so only lines that have them all are worth keeping.
            first, *others = self._left_per_term
            holding = lines_containing(lowered, first)
            together = ((start, end) for start, end in holding if all(t in lowered[start:end] for t in others))
            spans += islice(together, 5)
        self._keep_lines_at(block, spans)

    def samples(self) -> list[Sample]:
        counted = [*self._wordless.values(), *self._numberless.values()]
        by_line = {(item.number, item.text): item for item in counted}
        return sorted((self._found | by_line).values(), key=lambda item: item.number)


def _fetch(stream: Stream, ranges: list[tuple[int, int]], intent: re.Pattern[str]) -> dict[int, str]:
    """Returns the lines in the given inclusive ranges, by number."""
    lines: dict[int, str] = {}
    for block in stream.blocks():
        first, last = block.first_line, block.last_line
        overlaps = [(max(low, first), min(high, last)) for low, high in ranges if low <= last and high >= first]
        raw = block.data.split(b"\n") if overlaps else []
        for number in {number for low, high in overlaps for number in range(low, high + 1)}:
            if number not in lines:
                lines[number] = excerpt(clean(raw[number - first]), intent)
            else:  # This is a later piece of a huge line.
                ending = tail(clean(raw[0][-LONG_LINE:]), LONG_LINE // 2)
                lines[number] = f"{head(lines[number], LONG_LINE // 2)}…{ending}"
    return lines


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
    matching.sort(key=lambda line: (-line.relevance, -line.level, line.repeats))
    relevant = varied(matching, 12)[:_MAX_RELEVANT]
    anomalies = _anomalies(samples, sampled.exhaustive)

    texts = {item.number: item.text for item in reversed(sampled.samples)}
    if not sampled.exhaustive or len(samples) > _MAX_SCORED:
        ranges = _ranges_to_score(samples, [*relevant, *anomalies], stream.lines)
        if sampled.exhaustive:
            texts = {i: texts[i] for low, high in ranges for i in range(low, high + 1) if i in texts}
        else:
            texts = _fetch(stream, ranges, intent)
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
    """Makes a LogLine of any of the stream's lines, with counts taken from the samples."""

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
    firsts, others = list[LogLine](), list[LogLine]()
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
    severe = [line for line in samples if line.level >= WARNING]
    severe.sort(key=lambda line: (-line.urgency, -line.number))
    centres = [line.number for line in [*notable, *varied(severe, 3)[:_MAX_SEVERE]]]
    around = [(max(1, i - _LINES_BEFORE), i + _LINES_AFTER) for i in centres]
    return [(1, _OPENING_LINES), *around, (max(1, total - _ENDING_LINES), total)]
