"""Search hits, and how they share a reply. No I/O."""

import re
from typing import NamedTuple

import msgspec

from ctxboxd.digest.terms import pattern_of
from ctxboxd.digest.text import clean, head, printable, shorten, size_of

_WIDEST, _NARROWEST = 1000, 60
_FOOTER = "ctx_read(id, lines) opens a hit"


class Hit(msgspec.Struct, rename="camel"):
    # What ctx_read takes as its id.
    source: str
    heading: str
    first_line: int
    last_line: int
    score: float
    # The chunk's text, until the reply is made; then the passage around the match.
    snippet: str


class Answer(msgspec.Struct):
    query: str
    hits: list[Hit]
    corrections: dict[str, str] = {}


class Found(NamedTuple):
    answer: Answer
    terms: list[str]


def passage(text: str, pattern: re.Pattern[str], size: int) -> str:
    """The stretch of `size` bytes that holds the most different terms."""
    text = re.sub(r"\n\s*\n", "\n", clean(text.encode())).strip()
    if size_of(text) <= size:
        return text
    width = max(1, (size - 6) * len(text) // size_of(text))
    marks = [
        (match.start(), match.lastindex) for match, _ in zip(pattern.finditer(text), range(200), strict=False)
    ]

    def worth(mark: tuple[int, int | None]) -> float:
        terms = [term for at, term in marks if mark[0] <= at < mark[0] + width * 2 // 3]
        return len(set(terms)) + len(terms) / 100

    first = max(marks, key=worth, default=(0, None))[0]
    start = max(0, min(first - width // 4, len(text) - width))
    if start:
        start = (text.find("\n", start, first) + 1) or (text.find(" ", start, first) + 1) or start
    shown = head(text[start:], size - 6)
    return "…" * bool(start) + shown + "…" * (start + len(shown) < len(text))


def _label(hit: Hit, heading_size: int) -> str:
    heading = hit.heading if size_of(hit.heading) <= heading_size else "…" + hit.heading[-heading_size // 3 :]
    place = f"{hit.source} · lines {hit.first_line}-{hit.last_line}"
    return printable(f"--- {place} · {heading}" if heading else f"--- {place}")


def _title(answer: Answer) -> str:
    fixed = "".join(f' ("{typo}" read as "{word}")' for typo, word in answer.corrections.items())
    return printable(
        f"## {shorten(' '.join(answer.query.split()), 100)}{fixed}{'' if answer.hits else ': no hits'}"
    )


def render(found: list[Found], budget: int) -> str:
    """Snippets shrink before hits are dropped, and the last hits of each query go first."""
    answers = [item.answer for item in found]
    total = sum(len(answer.hits) for answer in answers)
    room = budget - sum(size_of(_title(answer)) + 1 for answer in answers) - len(_FOOTER) - 45
    heading_size = 200 if room > 300 * total else 60
    order = sorted((rank, index) for index, answer in enumerate(answers) for rank in range(len(answer.hits)))
    kept: list[tuple[int, int]] = []
    for rank, index in order:
        if (cost := size_of(_label(answers[index].hits[rank], heading_size)) + 2) + _NARROWEST * (
            len(kept) + 1
        ) > room:
            break
        kept.append((rank, index))
        room -= cost
    patterns = [pattern_of(sorted(item.terms, key=len)[:60]) for item in found]
    left = len(kept)
    for rank, index in sorted(order, key=lambda place: len(answers[place[1]].hits[place[0]].snippet)):
        hit, is_kept = answers[index].hits[rank], (rank, index) in kept
        hit.snippet = passage(
            hit.snippet, patterns[index], min(_WIDEST, room // left) if is_kept else _NARROWEST
        )
        room, left = room - size_of(hit.snippet) * is_kept, left - is_kept
    lines = []
    for index, answer in enumerate(answers):
        shown = (hit for rank, hit in enumerate(answer.hits) if (rank, index) in kept)
        lines += [_title(answer), *(f"{_label(hit, heading_size)}\n{hit.snippet}" for hit in shown)]
    lines += [f"… {total - len(kept)} more hits didn't fit the budget"] * (total > len(kept))
    return shorten("\n".join([*lines, *([_FOOTER] if kept else [])]), budget)
