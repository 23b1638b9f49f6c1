"""Chooses what a person would have scrolled to, within a budget."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.digest import json_shape
from ctxboxd.digest.context import LOOK_AHEAD, LOOK_BACK, explain
from ctxboxd.digest.layout import Layout
from ctxboxd.digest.ranking import Patterns, Ranked, oddities, rank
from ctxboxd.digest.sampling import LONG_LINE, excerpt, fetch, sample
from ctxboxd.digest.severity import ERROR, TROUBLE, WARNING
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import pattern_of, terms_of
from ctxboxd.digest.text import shorten, size_of

_MOST_FINDINGS = 60
_CLOSING_LINES = 6
_GAP_COST = 14
_ROUTINE_LINE = 200
# Shares of the budget. Only errors and what the intent asks for may use all of it.
_ALL, _DETAILS, _EXTRAS, _NOTHING_FOUND = 1.0, 0.45, 0.28, 0.55
_SMALL_BUDGET = 2000


class Digest(NamedTuple):
    text: str
    # The stream and line to read on from.
    focus: tuple[str, int] | None


class _View:
    """One stream, ranked."""

    def __init__(self, stream: Stream, terms: list[str], out_of_time: Callable[[], bool]) -> None:
        self.stream = stream
        self.wanted = pattern_of(terms)
        sampled = sample(stream, terms, self.wanted, out_of_time)
        self.unread = sampled.unread
        self.patterns = Patterns(sampled.samples)
        self.ranked = rank(sampled.samples, self.patterns, self.wanted)
        self.layout = Layout(self.ranked, stream.lines, sampled.exhaustive)
        self.matches = _varied(
            self._relevant(), lambda line: (-line.relevance, -line.level, line.count), most=12
        )
        severe = [line for line in self.ranked if line.level >= WARNING]
        self.severe = _varied(severe, lambda line: (-line.urgency,), most=10)
        self.oddities = oddities(self.ranked, sampled.exhaustive)
        if sampled.exhaustive:
            self.lines = {item.number: item.text for item in reversed(sampled.samples)}
        else:
            centres = [1, stream.lines, *(line.number for line in self.oddities[:12])]
            centres += [*(line.number for _, line in [*self.matches[:12], *self.severe[:24]])]
            self.lines = fetch(stream, [(at - LOOK_BACK, at + LOOK_AHEAD) for at in centres], self.wanted)

    def _relevant(self) -> list[Ranked]:
        best = max((line.relevance for line in self.ranked), default=0)
        return [line for line in self.ranked if line.relevance and line.relevance >= best * 0.4]

    def closing(self) -> list[int]:
        """The last lines, newest first, up to where the routine begins."""
        numbers: list[int] = []
        for number in range(self.stream.lines, max(0, self.stream.lines - 4 * _CLOSING_LINES), -1):
            if (text := self.lines.get(number, "")).strip():
                is_routine = self.patterns.count(text) > 10
                if len(numbers) == _CLOSING_LINES or (is_routine and len(numbers) >= 2):
                    break
                numbers.append(number)
        return numbers


def _varied(
    lines: list[Ranked], order: Callable[[Ranked], tuple[float, ...]], most: int
) -> list[tuple[int, Ranked]]:
    """The best lines, each with how many of its pattern come before it. The first of each leads."""
    seen: Counter[tuple[str, float]] = Counter()
    texts, chosen = set(), []
    for line in sorted(lines, key=order):
        kind = (line.pattern, line.level)
        if line.text not in texts and seen[kind] < (most if line.count <= most or line.relevance else 2):
            chosen.append((seen[kind], line))
            seen[kind] += 1
            texts.add(line.text)
    return sorted(chosen, key=lambda pair: pair[0] > 0)[:_MOST_FINDINGS]


class _Wish(NamedTuple):
    view: _View
    number: int
    # It is granted only while the digest is under this share of the budget.
    share: float
    finding: Ranked | None = None


class _Finding(NamedTuple):
    # How many lines of its pattern come before it.
    repeat: int
    view: _View
    line: Ranked


def _wishes(views: list[_View]) -> Iterator[_Wish]:
    """Every line worth showing, the most wanted first."""
    matches = [_Finding(repeat, view, line) for view in views for repeat, line in view.matches]
    matches.sort(key=lambda item: (item.repeat > 0, -item.line.relevance))
    severe = [_Finding(repeat, view, line) for view in views for repeat, line in view.severe]
    severe.sort(key=lambda item: (item.repeat > 0, -item.line.urgency))
    worst = max((line.urgency for _, _, line in severe), default=0)
    bar = max(min(worst, ERROR + 0.5) - 1, TROUBLE - 0.7)
    errors = [item for item in severe if item.line.urgency >= bar]

    def lines(items: list[_Finding], share: float) -> Iterator[_Wish]:
        return (_Wish(view, line.number, share, line) for _, view, line in items)

    def context(items: list[_Finding], share: float, most: int | None = None) -> Iterator[_Wish]:
        for _, view, line in items:
            yield from (
                _Wish(view, number, share) for number in explain(line, view.lines, view.patterns)[:most]
            )

    def closing(start: int, end: int | None, share: float) -> Iterator[_Wish]:
        return (
            _Wish(view, number, share) for view in reversed(views) for number in view.closing()[start:end]
        )

    yield from lines([*matches[:1], *errors[:1]], _ALL)
    yield from closing(0, 1, _ALL)
    yield from lines([*matches[1:3], *errors[1:4]], _ALL)
    yield from context([*matches[:2], *errors[:3]], _ALL, most=10)
    yield from closing(1, 3, _ALL)
    yield from lines([*matches[3:10], *errors[4:12]], _ALL)
    yield from context([*errors[:6], *matches[:5]], _DETAILS)
    yield from closing(3, None, _DETAILS)
    for item in [*matches[4:], *errors[6:]]:
        yield from lines([item], _DETAILS if item.repeat else 0.8)
        yield from context([item], _DETAILS, most=2)

    # A line that interrupts a routine is news even if it sounds calm.
    oddities = sorted(
        (_Finding(0, view, line) for view in views for line in view.oddities),
        key=lambda item: item.line.count,
    )
    yield from lines(oddities[:6], 0.8)
    filler = _EXTRAS if matches or worst >= TROUBLE else _NOTHING_FOUND
    yield from context(oddities[:3], filler, most=4)
    yield from lines(oddities[6:], filler)
    yield from (_Wish(view, view.ranked[0].number, filler) for view in views if view.ranked)
    rest = [
        (view, line) for view in views for line in view.ranked if line.count <= 12 or filler == _NOTHING_FOUND
    ]
    yield from lines([item for item in severe if not item.repeat and item.line.urgency < bar][:6], filler)
    repeats: Counter[str] = Counter()
    rest.sort(key=lambda pair: (min(pair[1].count.bit_length(), 4), pair[0].stream.size))
    for view, line in rest[:3000]:
        repeats[line.pattern] += 1
        is_prose = not line.pattern.strip("… ")
        if line.count <= 12 or repeats[line.pattern] <= (40 if is_prose else 2):
            yield _Wish(view, line.number, filler, replace(line, level=0))


def _grant(wishes: Iterator[_Wish], budget: int) -> list[tuple[_Wish, str]]:
    granted: dict[tuple[str, int], tuple[_Wish, str]] = {}
    spent = 0
    for wish in wishes:
        name, number = wish.view.stream.name, wish.number
        text = wish.finding.text if wish.finding else wish.view.lines.get(number)
        if text is None or (name, number) in granted:
            continue
        if (ends := wish.view.lines.get(number, text)) != text:  # The finding is a piece of a huge line.
            text = f"{ends[:80]}…{text}…{ends[-80:]}"
        width = max(60, min(LONG_LINE if wish.share == _ALL else _ROUTINE_LINE, budget // 3))
        text = shorten(excerpt(text.rstrip(), wish.view.wanted, width), width + width // 2)
        neighbours = ((name, number - 1) in granted) + ((name, number + 1) in granted)
        cost = size_of(text) + len(str(number)) + 3 + _GAP_COST * (1 - neighbours)
        if spent + cost <= min(budget, max(budget, _SMALL_BUDGET / _DETAILS) * wish.share):
            granted[name, number] = wish, text
            spent += cost
    return list(granted.values())


def _render(views: list[_View], granted: list[tuple[_Wish, str]], headed: bool) -> str:
    lines = []
    for view in views:
        shown = {wish.number: text for wish, text in granted if wish.view is view}
        for number in list(shown):
            # A blank line costs less than saying that it was left out.
            if number + 2 in shown and not view.lines.get(number + 1, "?").strip():
                shown.setdefault(number + 1, "")
        findings = [
            wish.finding for wish, _ in granted if wish.view is view and wish.finding and wish.finding.level
        ]
        lines += [f"{view.stream.name}:"] if headed or view.stream.name == "stderr" else []
        if view.unread:
            lines.append(f"  … partial: no time was left to read lines {view.unread[0]}-{view.unread[1]}")
        lines += view.layout.render(shown, findings)
    return "\n".join(lines)


def _as_json(stream: Stream, wanted: re.Pattern[str], budget: int) -> str | None:
    if stream.lost_bytes or not budget // 2 < stream.size <= json_shape.LARGEST:
        return None
    if next(stream.blocks()).data.lstrip()[:1] not in (b"[", b"{"):
        return None
    value = json_shape.parse_container(
        b"".join(block.data for block in stream.blocks()).decode(errors="replace")
    )
    return None if value is None else json_shape.describe(value, wanted, budget)


def digest(streams: list[Stream], intent: str, budget: int, out_of_time: Callable[[], bool]) -> Digest:
    terms = terms_of(intent)
    streams = [stream for stream in streams if stream.size]
    parts, share = [], budget // len(streams or [0])
    if streams and streams[0].name == "stdout" and (shape := _as_json(streams[0], pattern_of(terms), share)):
        parts, streams = [shape], streams[1:]
        budget -= size_of(shape) + 1
    views = [_View(stream, terms, out_of_time) for stream in streams]
    granted = _grant(_wishes(views), budget)
    while (excess := size_of(text := _render(views, granted, len(views) > 1)) - budget) > 0 and granted:
        del granted[-max(1, excess // 300) :]
    first = next(
        (wish for wish, _ in granted if wish.finding and (wish.finding.level or wish.finding.relevance)), None
    )
    focus = (first.view.stream.name, first.number) if first else None
    return Digest("\n".join(filter(None, [*parts, shorten(text, max(budget, 0))])), focus)
