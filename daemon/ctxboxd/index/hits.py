"""Search hits, and how they share a reply. No I/O."""

import re
from bisect import bisect_right
from itertools import accumulate, islice, starmap
from typing import NamedTuple

import msgspec

from ctxboxd.digest.quoting import numbered
from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.terms import pattern_of
from ctxboxd.support.text import clean, head, printable, shorten, size_of

_WIDEST, _NARROWEST = 1000, 68
_LINES_FOR_A_NAME = 5
_COMMENT = re.compile(r"\s*(?:#(?!\s*define)|//|/?\*|--|\"\"\")")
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
    # The identifier, if that is all of the query.
    name: str = ""


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def size(self) -> int:
        return size_of(numbered(*self)) + 1


def _around_match(text: str, pattern: re.Pattern[str], size: int) -> str:
    """Returns the stretch of one long line, in `size` bytes, that holds the most different terms."""
    width = max(1, (size - 6) * len(text) // size_of(text))
    marks = [(match.start(), match.lastindex) for match in islice(pattern.finditer(text), 200)]

    def worth(mark: tuple[int, int | None]) -> float:
        terms = [term for at, term in marks if mark[0] <= at < mark[0] + width * 2 // 3]
        return len(set(terms)) + len(terms) / 100

    first = max(marks, key=worth, default=(0, None))[0]
    start = max(0, min(first - width // 4, len(text) - width))
    start = (text.find(" ", start, first) + 1 or start) if start else 0
    shown = head(text[start:], size - 6)
    return f"{'…' if start else ''}{shown}{'…' if start + len(shown) < len(text) else ''}"


def _line_of_name(lines: list[_Line], name: str) -> int | None:
    """The first line that has the name, and not merely in a comment above its definition."""
    whole = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)")
    holding = [at for at, line in enumerate(lines) if whole.search(line.text)]
    return min(holding, key=lambda at: bool(_COMMENT.match(lines[at].text)), default=None)


def passage(hit: Hit, pattern: re.Pattern[str], name: str, size: int) -> list[_Line]:
    """The consecutive lines, in `size` bytes with their numbers, that hold the most different terms."""
    lines = [_Line(*line) for line in enumerate(clean(hit.snippet.encode()).split("\n"), hit.first_line)]
    terms = [{match.lastindex for match in islice(pattern.finditer(line.text), 50)} for line in lines]
    ends = [0, *accumulate(line.size for line in lines)]

    def worth(at: int) -> tuple[int, int]:
        near = terms[at : max(at + 1, bisect_right(ends, ends[at] + size * 2 // 3) - 1)]
        return len(set[int | None]().union(*near)), len(terms[at])

    anchor = _line_of_name(lines, name) if name and _is_identifier(name, hit) else None
    if anchor is not None:
        lines, anchor = lines[max(anchor - 1, 0) : anchor + _LINES_FOR_A_NAME], min(anchor, 1)
    else:
        anchor = max(islice((at for at, found in enumerate(terms) if found), 200), key=worth, default=0)
    if (line := lines[anchor]).size > size:
        return [line._replace(text=_around_match(line.text, pattern, max(size - 8, 10)))]
    first, last, room = anchor, anchor + 1, size - line.size
    # A little goes before the match, and then whatever is left once the lines after it are in.
    for kept_back in (room * 3 // 4, 0):
        while first and lines[first - 1].size <= room - kept_back:
            first, room = first - 1, room - lines[first - 1].size
        while last < len(lines) and lines[last].size <= room:
            last, room = last + 1, room - lines[last].size
    shown = lines[first:last]
    if last < len(lines) and room > 2 * _NARROWEST and lines[last].size > size // 2:
        shown.append(lines[last]._replace(text=_around_match(lines[last].text, pattern, room - 8)))
    filled = [at for at, line in enumerate(shown) if line.text.strip()] or [0]
    return shown[filled[0] : filled[-1] + 1]


def _is_identifier(name: str, hit: Hit) -> bool:
    """A plain word is taken for one only where it names the definition."""
    return (
        "_" in name
        or not name[1:].islower()
        or bool(re.search(rf"(?:^|\.|::){re.escape(name)}$", hit.heading))
    )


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
    texts = {}
    # The short ones go first, and leave what they don't need to the rest.
    for done, (query, hit, _) in enumerate(
        [*sorted(shown, key=lambda item: len(item.hit.snippet)), *dropped]
    ):
        size = min(_WIDEST, room // (count - done)) if done < count else _NARROWEST
        chosen = passage(hit, patterns[query], found[query].name, size)
        hit.snippet, texts[id(hit)] = (
            "\n".join(line.text for line in chosen),
            "\n".join(starmap(numbered, chosen)),
        )
        room -= size_of(texts[id(hit)])
    lines = []
    for query, title in enumerate(titles):
        lines += [title, *(f"{item.label}\n{texts[id(item.hit)]}" for item in shown if item.query == query)]
    if dropped:
        lines.append(f"… {len(dropped)} more hits didn't fit the budget")
    return shorten("\n".join([*lines, _FOOTERS[reader]] if shown else lines), budget)
