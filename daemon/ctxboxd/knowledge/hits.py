"""Search hits, and how they share a reply. No I/O."""

import re
from itertools import accumulate, islice
from typing import NamedTuple

import msgspec

from ctxboxd.digest.hints import Reader
from ctxboxd.digest.terms import pattern_of
from ctxboxd.support.text import clean, head, printable, shorten, size_of

_WIDEST, _NARROWEST = 1000, 60
_FOOTERS = {
    "tool": "ctx_read(id, lines) opens a hit",
    "command": "ctxbox read SOURCE --lines RANGE opens a hit",
}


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


class Found(NamedTuple):
    answer: QueryResult
    terms: list[str]


def passage(text: str, pattern: re.Pattern[str], size: int) -> str:
    """Returns the stretch of `size` bytes that holds the most different terms."""
    text = re.sub(r"\n\s*\n", "\n", clean(text.encode())).strip()
    if size_of(text) <= size:
        return text
    width = max(1, (size - 6) * len(text) // size_of(text))
    marks = [(match.start(), match.lastindex) for match in islice(pattern.finditer(text), 200)]

    def worth(mark: tuple[int, int | None]) -> float:
        terms = [term for at, term in marks if mark[0] <= at < mark[0] + width * 2 // 3]
        return len(set(terms)) + len(terms) / 100

    first = max(marks, key=worth, default=(0, None))[0]
    start = max(0, min(first - width // 4, len(text) - width))
    if start:
        start = (text.find("\n", start, first) + 1) or (text.find(" ", start, first) + 1) or start
    shown = head(text[start:], size - 6)
    return f"{'…' if start else ''}{shown}{'…' if start + len(shown) < len(text) else ''}"


def _label(hit: Hit, heading_size: int) -> str:
    heading = hit.heading if size_of(hit.heading) <= heading_size else "…" + hit.heading[-heading_size // 3 :]
    place = f"{hit.source} · lines {hit.first_line}-{hit.last_line}"
    return printable(f"--- {place} · {heading}" if heading else f"--- {place}")


def _title(answer: QueryResult) -> str:
    fixed = "".join(f' ("{typo}" read as "{word}")' for typo, word in answer.corrections.items())
    query = shorten(" ".join(answer.query.split()), 100)
    return printable(f"## {query}{fixed}{'' if answer.hits else ': no hits'}")


class _Placed(NamedTuple):
    query: int
    hit: Hit
    label: str


def render(found: list[Found], budget: int, reader: Reader = "tool") -> str:
    """Snippets shrink before hits are dropped, and the last hits of each query go first."""
    titles = [_title(item.answer) for item in found]
    room = budget - sum(size_of(title) + 1 for title in titles) - len(_FOOTERS[reader]) - 45
    ranks = sorted((rank, query) for query, item in enumerate(found) for rank in range(len(item.answer.hits)))
    heading_size = 200 if room > 300 * len(ranks) else 60
    hits = ((query, found[query].answer.hits[rank]) for rank, query in ranks)
    placed = [_Placed(query, hit, _label(hit, heading_size)) for query, hit in hits]
    least_sizes = accumulate(size_of(item.label) + 2 + _NARROWEST for item in placed)
    count = sum(size <= room for size in least_sizes)
    shown, dropped = placed[:count], placed[count:]
    patterns = [pattern_of(sorted(item.terms, key=len)[:60]) for item in found]
    room -= sum(size_of(item.label) + 2 for item in shown)
    # The short ones go first, and leave what they don't need to the rest.
    for done, (query, hit, _) in enumerate(sorted(shown, key=lambda item: len(item.hit.snippet))):
        hit.snippet = passage(hit.snippet, patterns[query], min(_WIDEST, room // (count - done)))
        room -= size_of(hit.snippet)
    for query, hit, _ in dropped:
        hit.snippet = passage(hit.snippet, patterns[query], _NARROWEST)
    lines = []
    for query, title in enumerate(titles):
        lines += [title, *(f"{item.label}\n{item.hit.snippet}" for item in shown if item.query == query)]
    if dropped:
        lines.append(f"… {len(dropped)} more hits didn't fit the budget")
    return shorten("\n".join([*lines, _FOOTERS[reader]] if shown else lines), budget)
