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
from ctxboxd.index.table_headers import Line, header_above, is_separated_values, numbered_lines
from ctxboxd.index.uses import Uses, list_uses, whole_name
from ctxboxd.support.text import clean, head, printable, shorten, size_of

_MAX_PASSAGE_BYTES, _WEAK_PASSAGE_BYTES, _MIN_PASSAGE_BYTES = 1000, 400, 68
# A search for one identifier shows this many lines from where it occurs.
_LINES_FOR_A_NAME = 5
_COMMENT = re.compile(r"\s*(?:#(?!\s*define)|//|/?\*|--|\"\"\")")
_FOOTERS = {"tool": "ctx_read(id, lines) opens a hit", "command": "ctxbox read SOURCE --lines RANGE opens a hit"}
_FOOTERS_FOR_USES = {
    "tool": 'ctx_read(id="FILE:LINE") opens the definition around a line',
    "command": "ctxbox read FILE:LINE opens the definition around a line",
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
    # Whether it has little of what the query asks for.
    weak: bool = False


class QueryResult(msgspec.Struct):
    query: str
    hits: list[Hit]
    corrections: dict[str, str] = {}


class QueryHits(NamedTuple):
    """The hits for one query, with what a reply needs to show them."""

    answer: QueryResult
    # The terms that choose the passages, and the identifier if that is the whole query.
    terms: list[str]
    name: str = ""
    # The ranks of the hits to show as passages, each with the header of the table that it begins in.
    passages: dict[int, Line | None] = {}
    # For a name in code, the lines that use it. They stand in for the other hits.
    uses: Uses | None = None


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
    whole = whole_name(name)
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


def _header_for(hit: Hit, inherited: Line | None, line: int) -> _PassageLine | None:
    """Returns the header of the table that holds this line of a hit. `inherited` is that of the hit's first line."""
    if not is_separated_values(hit.source):
        above = numbered_lines(hit.first_line, hit.snippet)[: line - hit.first_line + 1]
        is_same_table = all("|" in text for _, text in above)
        inherited = header_above(reversed(above)) or (inherited if is_same_table else None)
    return inherited and _PassageLine(inherited[0], clean(inherited[1].encode()))


def _passage_with_header(
    hit: Hit, inherited: Line | None, pattern: re.Pattern[str], name: str, size: int
) -> list[_PassageLine]:
    """Returns a hit's passage. If that is inside a table, the row that names the columns comes first."""
    lines = _passage(hit, pattern, name, size)
    header = _header_for(hit, inherited, lines[0].number)
    if not header or not header.text.strip("| ") or header.number >= lines[0].number or size < 2 * _MIN_PASSAGE_BYTES:
        return lines
    header = header._replace(text=shorten(header.text, size // 2))
    rows = _passage(hit, pattern, name, size - header.size)
    # A row stands by itself, so those that only lie near a match are left out.
    return [header, *([row for row in rows if pattern.search(row.text)] or rows)]


def _is_identifier(name: str, hit: Hit) -> bool:
    """Whether the query looks like an identifier. A plain word counts only if it names the hit's definition."""
    return "_" in name or not name[1:].islower() or bool(re.search(rf"(?:^|\.|::){re.escape(name)}$", hit.heading))


def _label(hit: Hit, heading_size: int) -> str:
    heading = hit.heading if size_of(hit.heading) <= heading_size else "…" + hit.heading[-heading_size // 3 :]
    location = f"{hit.source} · lines {hit.first_line}-{hit.last_line}"
    return printable(" · ".join(filter(None, (f"--- {location}", heading, "weak match" if hit.weak else ""))))


def _title(answer: QueryResult) -> str:
    fixed = "".join(f' ("{typo}" read as "{word}")' for typo, word in answer.corrections.items())
    query = shorten(" ".join(answer.query.split()), 100)
    verdict = ": only weak matches" if all(hit.weak for hit in answer.hits) else ""
    return printable(f"## {query}{fixed}{verdict if answer.hits else ': no hits'}")


def render(found: list[QueryHits], budget: int, reader: Reader = "tool") -> str:
    """Returns the reply to a search, and replaces each hit's snippet with its passage.

    Passages shrink before hits are dropped, and the last hits of each query are dropped first. Lists of uses are sure
    of half of their queries' share of the budget, and get whatever the passages leave.
    """
    titles = [_title(item.answer) for item in found]
    listings = {query: item.uses for query, item in enumerate(found) if item.uses}
    footer = (_FOOTERS_FOR_USES if listings else _FOOTERS)[reader]
    free = budget - size_of_lines(titles) - len(footer) - 45
    half_share = free // len(found) // 2
    max_bytes = free - sum(size_of_lines(list_uses(uses, half_share)) for uses in listings.values())
    ranks = sorted((rank, query) for query, item in enumerate(found) for rank in item.passages)
    heading_size = 200 if max_bytes > 300 * len(ranks) else 60
    hits = {(rank, query): hit for query, item in enumerate(found) for rank, hit in enumerate(item.answer.hits)}
    labels = {key: _label(hits[key], heading_size) for key in ranks}
    trial = Packer(max_bytes)
    shown = list(takewhile(lambda key: trial.take(size_of(labels[key]) + 2 + _MIN_PASSAGE_BYTES), ranks))
    patterns = [pattern_of(sorted(item.terms, key=len)[:60]) for item in found]
    shown_lines = set[tuple[int, str, int]]()

    def cut_to_passage(rank: int, query: int, size: int) -> list[_PassageLine]:
        item, hit = found[query], hits[rank, query]
        size = min(size, _WEAK_PASSAGE_BYTES if hit.weak else _MAX_PASSAGE_BYTES)
        chosen = _passage_with_header(hit, item.passages.get(rank), patterns[query], item.name, size)
        hit.snippet = "\n".join(line.text for line in chosen)
        return chosen

    packer = Packer(max_bytes - sum(size_of(labels[key]) + 2 for key in shown))
    blocks = {query: dict[int, str]() for query in range(len(found))}
    for (rank, query), share in packer.shares(sorted(shown, key=lambda key: len(hits[key].snippet))):
        chosen = cut_to_passage(rank, query, share)
        shown_lines.update((query, hits[rank, query].source, line.number) for line in chosen)
        text = "\n".join(numbered(*line) for line in chosen)
        blocks[query][rank] = f"{labels[rank, query]}\n{text}"
        packer.charge(size_of(text))
    for key in hits.keys() - shown:
        cut_to_passage(*key, _MIN_PASSAGE_BYTES if key in labels else _MAX_PASSAGE_BYTES)

    listed = {}
    packer = Packer(packer.free + free - max_bytes)
    for query, share in packer.shares(sorted(listings, key=lambda query: len(listings[query].found))):
        others = [use for use in listings[query].found if (query, use.file, use.line) not in shown_lines]
        listed[query] = list_uses(listings[query]._replace(found=others), share)
        packer.charge(size_of_lines(listed[query]))

    lines = []
    for query, title in enumerate(titles):
        lines += [title, *(block for _, block in sorted(blocks[query].items())), *listed.get(query, ())]
    if len(shown) < len(ranks):
        lines.append(f"… {len(ranks) - len(shown)} more hits didn't fit the budget")
    if shown or listings:
        lines.append(footer)
    return shorten("\n".join(lines), budget)
