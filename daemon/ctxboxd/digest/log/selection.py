"""Chooses the best lines of a run's logs that fit a size, and prints them with their headings and gaps."""

import math
import re
from bisect import bisect_left
from collections import Counter

from ctxboxd.digest.budget import ScoredLine, best_ranges, first_that_fit, size_of_lines, size_of_ranges
from ctxboxd.digest.log.sampling import RARE, Log, LogLine
from ctxboxd.digest.log.scoring import NOTABLE, ScoredLog
from ctxboxd.digest.prefixes import job_of, task_of
from ctxboxd.digest.quoting import LONG_LINE, fit_line, gap, numbered
from ctxboxd.digest.severity import FATAL, TROUBLE
from ctxboxd.digest.templates import MASK, has_words
from ctxboxd.support.text import indent_of, shorten, size_of

_TYPICAL_WIDTH = 80
# A line is cut to one of these widths, unless its score is high.
_ORDINARY_WIDTH, _SEVERE_WIDTH = 160, 260
# Headings and notes are added after the lines are chosen, so the choice may have to be made again.
_MAX_ATTEMPTS = 6
# In a longer digest, timestamps and job names would take the room of lines.
_MAX_BYTES_WITH_PREFIXES = 3000

_TITLE = re.compile(
    r"diff --git |commit [0-9a-f]{7}|==> .+ <==$|([=_*#⎯-])\1{2,} ?\S*\w.* \1{3,}$|=== (?:RUN|CONT|NAME) "
)
# Once one title is shown, every line needs its own. Before that, only a title this near is added.
_NEAR = 12
# A heading's reach ends at a longer run of blank lines, or where lines weren't scored.
_MAX_BLANKS = 98

# A long gap says what its lines are like, and a severe line counts its repeats, but only a few times each.
_MIN_DESCRIBED_GAP, _MAX_DESCRIBED_GAPS, _MAX_REPEAT_COUNTS = 10, 3, 4


def _candidate(log: Log, above: LogLine | None, line: LogLine, text: str, score: float) -> ScoredLine:
    """Returns the line's score and the bytes that it would take, with any blank lines above it."""
    follows = above is not None and log.only_blanks_between(above.number, line.number)
    numbered_lines = line.number - above.number if above and follows else 1
    size = size_of(text) + (len(str(line.number)) + 3) * numbered_lines
    # A longer line says somewhat more. Past the ordinary width, its score per byte falls no further.
    plain = min(size, _ORDINARY_WIDTH)
    return ScoredLine(score * math.sqrt(plain / _TYPICAL_WIDTH) * size / plain, size, follows)


class Selector:
    """Turns the scores of lines into the text of a digest, at any size."""

    def __init__(self, logs: list[ScoredLog], intent: re.Pattern[str], max_bytes: int) -> None:
        self._logs = logs
        self._headings = [_Headings(scored) for scored in logs]
        self._texts: list[str] = []
        self._candidates: list[ScoredLine] = []
        for scored in logs:
            above = None
            for line, score in zip(scored.log.lines, scored.scores, strict=True):
                normal_width = _SEVERE_WIDTH if line.level >= TROUBLE or line.relevance else _ORDINARY_WIDTH
                width = max(60, min(LONG_LINE if score > 1.5 * NOTABLE else normal_width, max_bytes // 3))
                self._texts.append(fit_line(line.text, intent, width))
                self._candidates.append(_candidate(scored.log, above, line, self._texts[-1], score))
                above = line

    def lines(self, max_bytes: int, min_score_per_byte: float) -> list[str]:
        """Returns the best lines that fit in `max_bytes`, but none that score under `min_score_per_byte`."""
        allowed = max_bytes
        for _ in range(_MAX_ATTEMPTS):
            chosen = best_ranges(self._candidates, allowed, min_score_per_byte)
            lines = self._render(chosen, with_prefixes=True)
            if size_of_lines(lines) <= min(max_bytes, _MAX_BYTES_WITH_PREFIXES):
                break
            lines = self._render(chosen, with_prefixes=False)
            if (excess := size_of_lines(lines) - max_bytes) <= 0:
                break
            allowed = min(allowed, size_of_ranges(self._candidates, chosen)) - excess
        return first_that_fit(lines, max_bytes)

    def _render(self, chosen: list[int], with_prefixes: bool) -> list[str]:
        lines = []
        start = 0
        for scored, headings in zip(self._logs, self._headings, strict=True):
            log = scored.log
            end = start + len(scored.scores)
            own = headings.completed([index - start for index in chosen if start <= index < end])
            if len(self._logs) > 1 or scored.name == "stderr":
                lines.append(f"{scored.name}:")
            if log.unread:
                lines.append(f"  … partial: no time was left to read lines {log.unread[0]}-{log.unread[1]}")
            lines += _quote_log(log, [(log.lines[i], self._texts[start + i]) for i in own], with_prefixes)
            start = end
        return lines


class _Headings:
    """Knows the headings without which a line would seem to belong elsewhere. Lines go by index in `log.lines`."""

    def __init__(self, scored: ScoredLog) -> None:
        log = scored.log
        known = scored.failure_headings
        # For each line: the title above it, and the line that it is a detail of.
        self._titles: list[int | None] = []
        self._parents: list[int | None] = []
        self._is_failure = [line.number in known for line in log.lines]
        title = outermost = None
        for index, line in enumerate(log.lines):
            if index and not log.only_blanks_between(log.lines[index - 1].number, line.number, _MAX_BLANKS):
                title = outermost = None
            if _TITLE.match(line.text):
                title = index
            if not indent_of(line.text):
                outermost = index
            self._titles.append(title)
            self._parents.append(scored.index_of.get(known[line.number]) if line.number in known else outermost)

    def completed(self, chosen: list[int]) -> list[int]:
        """Returns the chosen lines with the headings that they need."""
        shown: list[int] = []
        last_title = -1
        for index in chosen:
            title, parent = self._titles[index], self._parents[index]
            needed = {index}
            if title is not None and title != last_title and (last_title >= 0 or index - title <= _NEAR):
                needed.add(title)
                last_title = title
            # After a gap, an indented line reads as a detail of whatever was shown last.
            if parent is not None and (self._is_failure[index] or (shown and index > shown[-1] + 1)):
                needed.add(parent)
            shown += sorted(i for i in needed if not shown or i > shown[-1])
        return shown


def _quote_log(log: Log, shown: list[tuple[LogLine, str]], with_prefixes: bool) -> list[str]:
    """Quotes the chosen lines and counts the gaps. `shown` has each line with the text to show for it.

    Without `with_prefixes`, a line keeps its prefix only if it is fatal or matches the intent, or where
    another job's lines begin.
    """
    counts = _unshown_repeats([line for line, _ in shown])
    printed_at = log.stream.printed_at
    described = set[str]()
    lines: list[str] = []
    # The counts of repeats that wait for the next gap line.
    pending: list[str] = []
    previous = 0
    job = None
    for line, text in shown:
        if previous and log.only_blanks_between(previous, line.number):
            lines += [numbered(printed_at(number), "") for number in range(previous + 1, line.number)]
        elif line.number > previous + 1:
            lines.append(_gap_line(log, previous + 1, line.number - 1, described) + "".join(pending))
            pending = []
        is_key = line.repeats <= RARE and (line.level >= FATAL or line.relevance > 0)
        own_job = task_of(line.prefix) or job_of(line.prefix)
        keeps_prefix = with_prefixes or is_key or not line.prefix or job != own_job
        lines.append(numbered(printed_at(line.number), (line.prefix if keeps_prefix else MASK) + text))
        if line.number in counts:
            pending.append(f"; {counts[line.number]:,} more like line {printed_at(line.number)} in all")
        previous = line.number
        if line.prefix:
            job = own_job
    if previous < log.stream.lines:
        lines.append(_gap_line(log, previous + 1, log.stream.lines, described) + "".join(pending))
    elif pending:
        lines.append(f"  {MASK}{''.join(pending).removeprefix(';')}")
    return lines


def _unshown_repeats(shown: list[LogLine]) -> dict[int, int]:
    """Returns, for the first shown line of each severe kind, how many lines like it are not shown."""
    kinds: dict[tuple[str, float], list[LogLine]] = {}
    for line in shown:
        if line.level and has_words(line.template):
            kinds.setdefault(line.kind, []).append(line)
    left = Counter({alike[0].number: alike[0].repeats - len(alike) for alike in kinds.values()})
    return {number: count for number, count in left.most_common(_MAX_REPEAT_COUNTS) if count >= 3}


def _gap_line(log: Log, first: int, last: int, described: set[str]) -> str:
    """Returns the line for a gap, with the template of its lines if many share one that isn't in `described`."""
    size = last - first + 1
    if size < _MIN_DESCRIBED_GAP or len(described) == _MAX_DESCRIBED_GAPS or not log.samples:
        return gap(size)
    if log.exhaustive:
        start, end = (bisect_left(log.samples, i, key=lambda line: line.number) for i in (first, last + 1))
        inside = Counter(line.template for line in log.samples[start:end])
        template, count = inside.most_common(1)[0] if inside else ("", 0)
    else:
        # Only totals are known, so count what must be here even if all the rest is elsewhere.
        commonest = max(log.samples, key=lambda line: line.repeats)
        template, count = commonest.template, commonest.repeats - (log.stream.lines - size)
    if count * 3 < size or not has_words(template) or template in described:
        return gap(size)
    described.add(template)
    share = ""
    if count != size:
        share = f", {count:,}" if log.exhaustive else f", at least {count:,}"
    return f'{gap(size)}{share} like "{shorten(template, 70)}"'
