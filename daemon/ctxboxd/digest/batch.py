"""One reply for several runs, and the lines in them that match queries."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctxboxd.digest.excerpts import excerpt
from ctxboxd.digest.log.patterns import Patterns
from ctxboxd.digest.log.sampling import Sample, sample
from ctxboxd.digest.quoting import numbered, size_of_lines
from ctxboxd.digest.read_calls import read_name
from ctxboxd.digest.reply import Report, compose, whole_reply
from ctxboxd.digest.terms import mark, pattern_of, relevance, terms_of
from ctxboxd.support.text import counted, printable, shorten, size_of

_LEAST_DIGEST = 260
_MOST_HITS = 20


class Item(NamedTuple):
    """One command of a batch."""

    label: str
    # A command that never ran has the reason in place of its report.
    outcome: Report | str

    @property
    def failed(self) -> bool:
        return isinstance(self.outcome, str) or not self.outcome.succeeded


class _MatchingLine(NamedTuple):
    # The lowest rank is shown first.
    rank: tuple[int, float, bool]
    # The heading that names its run and its stream.
    place: str
    sample: Sample


def _matching_lines(samples: list[Sample], place: str, wanted: re.Pattern[str]) -> Iterator[_MatchingLine]:
    """Ranks lines by how many terms they hold, then by how rare those are. Routine lines lose a tie."""
    holding = [item for item in samples if wanted.search(item.text)]
    patterns, repeats = Patterns([(item.text, item.weight) for item in holding]), Counter[str]()
    for item in holding:
        repeats[patterns.of(item.text)] += item.weight
    scores = relevance([item.text for item in holding], wanted, [item.weight for item in holding])
    for item, score in zip(holding, scores, strict=True):
        held = len({match.lastindex for match in wanted.finditer(item.text)})
        yield _MatchingLine((-held, -round(score, 1), repeats[patterns.of(item.text)] > 10), place, item)


def query_section(reports: list[Report], query: str, budget: int, out_of_time: Callable[[], bool]) -> str:
    """The lines of these runs that hold most of the query, under a title."""
    terms = terms_of(query)
    wanted, hits, partial = pattern_of(terms), list[_MatchingLine](), ""
    for report in reports:
        for stream, label in ((report.stdout, ":"), (report.stderr, " stderr:")):
            sampled = sample(stream, terms, out_of_time)
            hits += _matching_lines(sampled.samples, report.id + label, wanted)
            if sampled.unread:
                partial = " (partial: no time was left to read it all)"
    asked = shorten(printable(" ".join(query.split())), 60)
    title = f'## query "{asked}"{"" if hits else ": no matching line"}{partial}'
    room, width = budget - size_of(title) - 55, max(80, min(300, budget // 3))
    chosen: dict[str, dict[int, str]] = {}
    for _, place, item in sorted(hits, key=lambda hit: hit.rank)[:_MOST_HITS]:
        line = numbered(item.number, shorten(mark(excerpt(item.text, wanted, width), wanted), width * 2))
        if (room := room - size_of(line) - 1 - (0 if place in chosen else len(place) + 1)) < 0:
            break
        chosen.setdefault(place, {})[item.number] = line
    lines = [title]
    for place, found in chosen.items():
        lines += [place, *(found[number] for number in sorted(found))]
    if len(hits) > sum(map(len, chosen.values())):
        lines.append(f"  … more lines match: use {read_name(reports[0].reader)} with grep")
    return shorten("\n".join(lines), budget)


def _status_lines(items: list[Item], budget: int) -> dict[int, str]:
    """A line for each command: in full if they all fit, else tersely, else failures first."""
    for label_size, terse in ((60, False), (24, True), (0, True)):
        lines = {}
        for index, item in enumerate(items):
            label = shorten(printable(" ".join(item.label.split())), label_size)
            if isinstance(item.outcome, str):
                reason_size = 40 if terse else max(100, budget // len(items) // 2)
                status = f"not run: {shorten(item.outcome, reason_size)}"
            elif terse:
                status = f"{item.outcome.status.partition(' · ')[0]} · {item.outcome.id}"
            else:
                status = item.outcome.headline
            lines[index] = f"## {index + 1}. {label + ' · ' if label else ''}{status}"
        if size_of_lines(lines.values()) <= budget:
            return lines
    kept, room = {}, budget - 50
    for index in sorted(lines, key=lambda index: not items[index].failed):
        if (room := room - size_of(lines[index]) - 1) >= 0:
            kept[index] = lines[index]
    return dict(sorted(kept.items()))


def compose_batch(items: list[Item], queries: list[str], budget: int, out_of_time: Callable[[], bool]) -> str:
    reports = {index: item.outcome for index, item in enumerate(items) if isinstance(item.outcome, Report)}
    failures = sum(item.failed for item in items)
    summary = f"{counted(len(items), 'command')}, {failures} failed"
    statuses = _status_lines(items, (budget - len(summary)) * (2 if queries else 3) // 4)
    if len(statuses) < len(items):
        summary += f"; {len(items) - len(statuses)} not listed (see `ctxbox jobs --all`)"
    if printed := [report for report in reports.values() if report.stdout.size or report.stderr.size]:
        summary += f"; {read_name(printed[0].reader)} opens each run"
    room = budget - size_of(summary) - size_of_lines(statuses.values())

    sections = []
    allowance = room * 3 // 5
    for index, query in enumerate(queries):
        share = allowance // (len(queries) - index)
        sections.append(query_section([*reports.values()], query, share, out_of_time))
        allowance -= size_of(sections[-1]) + 1
        room -= size_of(sections[-1]) + 1

    def need(index: int) -> int:
        whole = whole_reply(reports[index], budget, with_status=True)
        return budget if whole is None else size_of(whole)

    # Small outputs take what they need and leave the rest; a failure counts as three successes.
    weights = {index: 3 if items[index].failed else 1 for index in reports if index in statuses}
    bodies = {}
    for index in sorted(weights, key=lambda index: need(index) / weights[index]):
        share = room * weights[index] // sum(weights.values())
        if items[index].failed and room > 2 * _LEAST_DIGEST:
            share = max(share, _LEAST_DIGEST)
        del weights[index]
        report = reports[index]
        with_headline = share + size_of(report.headline)
        if share >= _LEAST_DIGEST or need(index) <= with_headline:
            reply = compose(report, " ".join(queries), with_headline, out_of_time, with_status=True)
            bodies[index] = reply.partition("\n")[2].rstrip("\n")
        elif room > 30:
            bodies[index] = "  … output not shown"
        room -= size_of(bodies.get(index, "")) + bool(bodies.get(index))
    parts = [part for index, status in statuses.items() for part in (status, bodies.get(index, ""))]
    return shorten("\n".join(filter(None, [summary, *parts, *sections])), budget)
