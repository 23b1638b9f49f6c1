"""Composes one reply for several runs, with the lines in them that match queries."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from ctxboxd.digest.budget import Packer, first_that_fit, size_of_lines
from ctxboxd.digest.log.sampling import Sample, sample
from ctxboxd.digest.quoting import excerpt, numbered
from ctxboxd.digest.read_calls import read_name
from ctxboxd.digest.reply import RunReport, compose_reply, whole_reply
from ctxboxd.digest.templates import Templates
from ctxboxd.digest.terms import highlight, pattern_of, relevance, terms_of
from ctxboxd.support.text import counted, printable, shorten, size_of

_MIN_DIGEST_BYTES = 260
_MAX_MATCHES = 20
# A failed command's share of the budget is this many times a successful one's.
_FAILURE_WEIGHT = 3


class BatchResult(NamedTuple):
    """One command of a batch."""

    label: str
    # A command that never ran has the reason in place of its report.
    outcome: RunReport | str

    @property
    def failed(self) -> bool:
        return isinstance(self.outcome, str) or not self.outcome.succeeded


_Rank = tuple[bool, int, float, bool]


def _phrase_in(query: str) -> str:
    """Returns a query of several words as it would stand in a line, in lower case, or else nothing."""
    words = query.strip().strip("\"'`").lower().split()
    return " ".join(words) if len(words) > 1 else ""


def _ranked_matches(samples: list[Sample], pattern: re.Pattern[str], phrase: str) -> Iterator[tuple[_Rank, Sample]]:
    """Ranks lines, best lowest: those with the whole phrase, then by how many terms they hold and how rare those are.

    Routine lines lose a tie.
    """
    matching = [item for item in samples if pattern.search(item.text)]
    templates = Templates([(item.text, item.weight) for item in matching])
    repeats = Counter[str]()
    for item in matching:
        repeats[templates.of(item.text)] += item.weight
    scores = relevance([item.text for item in matching], pattern, [item.weight for item in matching])
    for item, score in zip(matching, scores, strict=True):
        term_count = len({match.lastindex for match in pattern.finditer(item.text)})
        is_routine = repeats[templates.of(item.text)] > 10
        lacks_phrase = not phrase or phrase not in " ".join(item.text.lower().split())
        yield (lacks_phrase, -term_count, -round(score, 1), is_routine), item


def query_section(reports: list[RunReport], query: str, budget: int, out_of_time: Callable[[], bool]) -> str:
    """Returns the lines of these runs that best match the query, under a title."""
    terms = terms_of(query)
    pattern, phrase = pattern_of(terms), _phrase_in(query[:500])
    matches = []
    is_partial = False
    for report in reports:
        for stream, label in ((report.stdout, ":"), (report.stderr, " stderr:")):
            sampled = sample(stream, terms, out_of_time, phrase)
            ranked = _ranked_matches(sampled.samples, pattern, phrase)
            matches += [(rank, report.id + label, item) for rank, item in ranked]
            is_partial |= sampled.unread is not None
    title = f'## query "{_one_line(query, 60)}"'
    if not matches:
        title += ": no matching line"
    if is_partial:
        title += " (partial: no time was left to read it all)"

    packer = Packer(budget - size_of(title) - 55)
    width = max(80, min(300, budget // 3))
    # The lines that have the whole phrase stand first, under headings of their own.
    chosen: dict[tuple[bool, str], dict[int, str]] = {}
    for (lacks_phrase, *_), heading, item in sorted(matches, key=itemgetter(0))[:_MAX_MATCHES]:
        text = highlight(excerpt(item.text, pattern, width), pattern)
        line = numbered(item.number, shorten(text, width * 2))
        block = [line] if (lacks_phrase, heading) in chosen else [heading, line]
        if not packer.take_lines(*block):
            break
        chosen.setdefault((lacks_phrase, heading), {})[item.number] = line
    lines = [title]
    for (_, heading), found in chosen.items():
        lines += [heading, *(found[number] for number in sorted(found))]
    if len(matches) > sum(map(len, chosen.values())):
        lines.append(f"  … more lines match: use {read_name(reports[0].reader)} with grep")
    return shorten("\n".join(lines), budget)


def _one_line(text: str, max_bytes: int) -> str:
    return shorten(printable(" ".join(text.split())), max_bytes)


def _status_lines(items: list[BatchResult], budget: int) -> dict[int, str]:
    """Returns a line for each command, by index. If they don't fit they get terser, and then failures win."""
    for label_size, terse in ((60, False), (24, True), (0, True)):
        lines = {}
        for index, item in enumerate(items):
            label = _one_line(item.label, label_size)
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
    failures_first = sorted(lines, key=lambda index: not items[index].failed)
    count = len(first_that_fit((lines[index] for index in failures_first), budget - 50))
    return {index: lines[index] for index in sorted(failures_first[:count])}


def _outputs(
    reports: dict[int, RunReport], intent: str, budget: int, packer: Packer, out_of_time: Callable[[], bool]
) -> dict[int, str]:
    """Returns each run's output or its digest, by index, in the bytes that `packer` has free."""
    needs = {}
    for index, report in reports.items():
        whole = whole_reply(report, budget, with_status=True)
        needs[index] = budget if whole is None else size_of(whole)
    weights = {index: 1 if report.succeeded else _FAILURE_WEIGHT for index, report in reports.items()}
    outputs = {}
    for index, share in packer.shares(sorted(reports, key=lambda i: needs[i] / weights[i]), weights.__getitem__):
        report = reports[index]
        if not report.succeeded and packer.free > 2 * _MIN_DIGEST_BYTES:
            share = max(share, _MIN_DIGEST_BYTES)
        # The reply begins with the headline, for which the status line stands in.
        with_headline = share + size_of(report.headline)
        if share >= _MIN_DIGEST_BYTES or needs[index] <= with_headline:
            reply = compose_reply(report, intent, with_headline, out_of_time, with_status=True)
            outputs[index] = reply.partition("\n")[2].rstrip("\n")
        elif packer.free > 30:
            outputs[index] = "  … output not shown"
        if outputs.get(index):
            packer.charge(size_of(outputs[index]) + 1)
    return outputs


def compose_batch(items: list[BatchResult], queries: list[str], budget: int, out_of_time: Callable[[], bool]) -> str:
    """Returns a summary, each command's status and output, and a section for each query."""
    reports = {index: item.outcome for index, item in enumerate(items) if isinstance(item.outcome, RunReport)}
    failures = sum(item.failed for item in items)
    summary = f"{counted(len(items), 'command')}, {failures} failed"
    statuses = _status_lines(items, (budget - len(summary)) * (2 if queries else 3) // 4)
    if len(statuses) < len(items):
        summary += f"; {len(items) - len(statuses)} not listed (see `ctxbox jobs --all`)"
    if printed := [report for report in reports.values() if report.stdout.size or report.stderr.size]:
        summary += f"; {read_name(printed[0].reader)} opens each run"
    packer = Packer(budget - size_of(summary) - size_of_lines(statuses.values()))

    sections = []
    for_queries = Packer(packer.free * 3 // 5)
    for query, share in for_queries.shares(queries):
        sections.append(query_section([*reports.values()], query, share, out_of_time))
        for_queries.charge(size_of(sections[-1]) + 1)
    packer.charge(for_queries.used)

    with_status = {index: report for index, report in reports.items() if index in statuses}
    outputs = _outputs(with_status, " ".join(queries), budget, packer, out_of_time)
    parts = [part for index, status in statuses.items() for part in (status, outputs.get(index, ""))]
    return shorten("\n".join(filter(None, [summary, *parts, *sections])), budget)
