"""Search hits, and the reply that shows a passage of each. Nothing here does I/O."""

import re
from bisect import bisect_right
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

import msgspec

from ctxboxd.digest.budget import Packer, size_of_lines
from ctxboxd.digest.quoting import numbered
from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.terms import pattern_of
from ctxboxd.support.text import clean, head, printable, shorten, size_of

_MAX_PASSAGE_BYTES, _MIN_PASSAGE_BYTES = 1000, 68
# A search for one identifier shows this many lines from where it occurs.
_LINES_FOR_A_NAME = 5
_COMMENT = re.compile(r"\s*(?:#(?!\s*define)|//|/?\*|--|\"\"\")")
_FOOTERS = {"tool": "ctx_read(id, lines) opens a hit", "command": "ctxbox read SOURCE --lines RANGE opens a hit"}


class Hit(msgspec.Struct, rename="camel"):
    # What ctx_read takes as its id.
    source: str
    heading: str
    first_line: int
    last_line: int
    score: float
    # The chunk's text, until the reply is made; then the passage around the match.
    snippet: str


class QueryResult(msgspec.Struct):
    query: str
    hits: list[Hit]
    corrections: dict[str, str] = {}


class QueryHits(NamedTuple):
    """The hits for one query, the terms that choose their passages, and the identifier if that is the whole query."""

    answer: QueryResult
    terms: list[str]
    name: str = ""


class _PassageLine(NamedTuple):
    number: int
    text: str

    @property
    def size(self) -> int:
        return size_of(numbered(*self)) + 1


def _around_match(text: str, pattern: re.Pattern[str], size: int) -> str:
    """Returns the part of one long line, in `size` bytes, that holds the most different terms."""
    width = max(1, (size - 6) * len(text) // size_of(text))
    matches = list(islice(pattern.finditer(text), 200))

    def score(offset: int) -> float:
        terms = [match.lastindex for match in matches if offset <= match.start() < offset + width * 2 // 3]
        return len(set(terms)) + len(terms) / 100

    first = max((match.start() for match in matches), key=score, default=0)
    start = max(0, min(first - width // 4, len(text) - width))
    if start:
        start = text.find(" ", start, first) + 1 or start
    shown = head(text[start:], size - 6)
    return f"{'…' if start else ''}{shown}{'…' if start + len(shown) < len(text) else ''}"


def _line_of_name(lines: list[_PassageLine], name: str) -> int | None:
    """Returns the index of the first line that has the name. Code is preferred to a comment above it."""
    whole = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)")
    matching = [i for i, line in enumerate(lines) if whole.search(line.text)]
    return min(matching, key=lambda i: bool(_COMMENT.match(lines[i].text)), default=None)


def _passage(hit: Hit, pattern: re.Pattern[str], name: str, size: int) -> list[_PassageLine]:
    """Returns the consecutive lines, in `size` bytes with their numbers, that hold the most different terms."""
    lines = [_PassageLine(*line) for line in enumerate(clean(hit.snippet.encode()).split("\n"), hit.first_line)]
    terms = [{match.lastindex for match in islice(pattern.finditer(line.text), 50)} for line in lines]
    ends = [0, *accumulate(line.size for line in lines)]

    def score(i: int) -> tuple[int, int]:
        near = terms[i : max(i + 1, bisect_right(ends, ends[i] + size * 2 // 3) - 1)]
        return len(set[int | None]().union(*near)), len(terms[i])

    anchor = _line_of_name(lines, name) if name and _is_identifier(name, hit) else None
    if anchor is not None:
        lines = lines[max(anchor - 1, 0) : anchor + _LINES_FOR_A_NAME]
        anchor = min(anchor, 1)
    else:
        anchor = max(islice((i for i, found in enumerate(terms) if found), 200), key=score, default=0)
    if (line := lines[anchor]).size > size:
        return [line._replace(text=_around_match(line.text, pattern, max(size - 8, 10)))]
    first, last = anchor, anchor + 1
    packer = Packer(size - line.size)
    # Lines before the match get a quarter of the bytes, and then whatever the lines after it leave.
    for reserved in (packer.free * 3 // 4, 0):
        while first and packer.free - lines[first - 1].size >= reserved:
            first -= 1
            packer.charge(lines[first].size)
        while last < len(lines) and packer.take(lines[last].size):
            last += 1
    shown = lines[first:last]
    if last < len(lines) and packer.free > 2 * _MIN_PASSAGE_BYTES and lines[last].size > size // 2:
        shown.append(lines[last]._replace(text=_around_match(lines[last].text, pattern, packer.free - 8)))
    filled = [i for i, line in enumerate(shown) if line.text.strip()] or [0]
    return shown[filled[0] : filled[-1] + 1]


def _is_identifier(name: str, hit: Hit) -> bool:
    """Whether the query looks like an identifier. A plain word counts only if it names the hit's definition."""
    return "_" in name or not name[1:].islower() or bool(re.search(rf"(?:^|\.|::){re.escape(name)}$", hit.heading))


def _label(hit: Hit, heading_size: int) -> str:
    heading = hit.heading if size_of(hit.heading) <= heading_size else "…" + hit.heading[-heading_size // 3 :]
    location = f"{hit.source} · lines {hit.first_line}-{hit.last_line}"
    return printable(f"--- {location} · {heading}" if heading else f"--- {location}")


def _title(answer: QueryResult) -> str:
    fixed = "".join(f' ("{typo}" read as "{word}")' for typo, word in answer.corrections.items())
    query = shorten(" ".join(answer.query.split()), 100)
    return printable(f"## {query}{fixed}{'' if answer.hits else ': no hits'}")


def render(found: list[QueryHits], budget: int, reader: Reader = "tool") -> str:
    """Returns the reply to a search, and replaces each hit's snippet with its passage.

    Passages shrink before hits are dropped, and the last hits of each query are dropped first.
    """
    titles = [_title(item.answer) for item in found]
    max_bytes = budget - size_of_lines(titles) - len(_FOOTERS[reader]) - 45
    ranks = sorted((rank, query) for query, item in enumerate(found) for rank in range(len(item.answer.hits)))
    heading_size = 200 if max_bytes > 300 * len(ranks) else 60
    hits = {(rank, query): found[query].answer.hits[rank] for rank, query in ranks}
    labels = {key: _label(hit, heading_size) for key, hit in hits.items()}
    trial = Packer(max_bytes)
    shown = list(takewhile(lambda key: trial.take(size_of(labels[key]) + 2 + _MIN_PASSAGE_BYTES), ranks))
    dropped = ranks[len(shown) :]
    patterns = [pattern_of(sorted(item.terms, key=len)[:60]) for item in found]

    def cut_to_passage(rank: int, query: int, size: int) -> str:
        chosen = _passage(hits[rank, query], patterns[query], found[query].name, size)
        hits[rank, query].snippet = "\n".join(line.text for line in chosen)
        return "\n".join(numbered(*line) for line in chosen)

    packer = Packer(max_bytes - sum(size_of(labels[key]) + 2 for key in shown))
    texts = {}
    for key, share in packer.shares(sorted(shown, key=lambda key: len(hits[key].snippet))):
        texts[key] = cut_to_passage(*key, min(_MAX_PASSAGE_BYTES, share))
        packer.charge(size_of(texts[key]))
    for key in dropped:
        cut_to_passage(*key, _MIN_PASSAGE_BYTES)

    lines = []
    for query, title in enumerate(titles):
        lines += [title, *(f"{labels[rank, own]}\n{texts[rank, own]}" for rank, own in shown if own == query)]
    if dropped:
        lines.append(f"… {len(dropped)} more hits didn't fit the budget")
    if shown:
        lines.append(_FOOTERS[reader])
    return shorten("\n".join(lines), budget)
