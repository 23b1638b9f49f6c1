"""Reduces a stream of any size to the lines worth ranking, in bounded memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from ctxboxd.digest.quoting import LONG_LINE, excerpt
from ctxboxd.digest.severity import STRONG_CLUES
from ctxboxd.digest.stream import BLOCK_BYTES, Block, Stream
from ctxboxd.digest.terms import pattern_of
from ctxboxd.support.text import clean, head, tail

# Up to this size every line is a sample. Past it, lines that differ only in their numbers count as one.
_EXHAUSTIVE_BYTES = BLOCK_BYTES - 1
_EXHAUSTIVE_LINES = 20_000
_MAX_SKELETONS = 10_000
_MAX_SEVERE = 6000
_MAX_PER_TERM = 400
_OPENING_BYTES = 1 << 18
_NUMBERS = b"0123456789abcdef"
_ALPHANUMERIC = bytes(byte for byte in range(256) if byte > 127 or chr(byte).isalnum()) + b"_-+/="
# An HTTP status of 5xx differs from 200 only in its digits, so it is marked before digits are removed.
_SERVER_ERRORS = (b'" 5', b" 500 ", b"s=5", b'":5', b'": 5')
# Lines with these words are still kept once _MAX_SEVERE others have been.
_FATAL_CLUES = (b"fatal", b"panic")


class Sample(Struct, gc=False):
    """A line that stands for itself, or for all the lines like it."""

    number: int
    text: str
    # How many lines this one stands for.
    weight: int = 1


class Sampled(NamedTuple):
    """What one pass over a stream kept of it."""

    samples: list[Sample]
    exhaustive: bool
    # Consecutive lines from the start, from which the log's prefix is learnt.
    opening: list[str]
    # The first and last of the lines that were skipped because time ran out.
    unread: tuple[int, int] | None = None


def sample(stream: Stream, terms: list[str], out_of_time: Callable[[], bool]) -> Sampled:
    """Returns every line of a small stream, and of a large one a line of each kind and those with the terms."""
    intent = pattern_of(terms)
    if stream.size - stream.lost_bytes <= _EXHAUSTIVE_BYTES and stream.lines <= _EXHAUSTIVE_LINES:
        lines = (line for block in stream.blocks() for line in block.numbered())
        samples = [Sample(number, excerpt(text, intent)) for number, text in lines]
        return Sampled(samples, exhaustive=True, opening=[item.text for item in samples])
    reducer = _Reducer(terms, intent)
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


def lines_containing(lowered: bytes, needle: bytes, start: int = 0) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each line in which `needle` occurs."""
    while (found := lowered.find(needle, start)) >= 0:
        start = lowered.find(b"\n", found) + 1 or len(lowered) + 1
        yield lowered.rfind(b"\n", 0, found) + 1, start - 1


class _Reducer:
    """Keeps one line for each skeleton, which is a line without its numbers or without its words.

    It works on whole blocks with bytes methods, so Python sees only the lines that are new.
    """

    def __init__(self, terms: list[str], intent: re.Pattern[str]) -> None:
        self._intent = intent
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

    def _keep(self, block: Block, spans: list[tuple[int, int]]) -> None:
        """Keeps the lines at these byte offsets as samples of their own."""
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
            limit = 2 * _MAX_SEVERE if clue in _FATAL_CLUES else _MAX_SEVERE
            for start, end in lines_containing(lowered, clue):
                line = block.data[start:end]
                kind = clue + line.translate(None, _ALPHANUMERIC)[:100]
                if self._severe[kind] < 20 and len(self._found) < limit:
                    self._severe[kind] += 1
                    spans.append((start, end))
        self._keep(block, spans)

    def _search_terms(self, block: Block) -> None:
        lowered = block.data.lower()
        spans = []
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
        self._keep(block, spans)

    def samples(self) -> list[Sample]:
        counted = [*self._wordless.values(), *self._numberless.values()]
        by_line = {(item.number, item.text): item for item in counted}
        return sorted((self._found | by_line).values(), key=lambda item: item.number)


def fetch(stream: Stream, ranges: list[tuple[int, int]], intent: re.Pattern[str]) -> dict[int, str]:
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
