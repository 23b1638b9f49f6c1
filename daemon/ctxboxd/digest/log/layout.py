"""Prints a log's chosen lines with their numbers, and says what stands between them."""

from bisect import bisect_left
from collections import Counter

from ctxboxd.digest.log.lines import RARE, Line, Log
from ctxboxd.digest.log.patterns import MASK, has_words
from ctxboxd.digest.log.prefixes import job_of
from ctxboxd.digest.quoting import gap, numbered
from ctxboxd.digest.severity import FATAL
from ctxboxd.support.text import shorten

_FOLD_FROM, _MOST_FOLDS, _MOST_COUNTS = 10, 3, 4


def render(log: Log, shown: list[tuple[Line, str]], with_prefixes: bool) -> list[str]:
    """Prints `shown`, which has each line in order with the text to show for it.

    Without `with_prefixes`, a line keeps its prefix only if it is fatal or was asked for, or where another
    job's lines begin.
    """
    counts, folds = _unshown_repeats([line for line, _ in shown]), set[str]()
    lines, pending = list[str](), list[str]()
    previous, job = 0, None
    for line, text in shown:
        if previous and log.only_blanks_between(previous, line.number):
            lines += [numbered(number, "") for number in range(previous + 1, line.number)]
        elif line.number > previous + 1:
            lines.append(_gap(log, previous + 1, line.number - 1, folds) + "".join(pending))
            pending = []
        is_key = line.repeats <= RARE and (line.level >= FATAL or line.relevance > 0)
        keeps_prefix = with_prefixes or is_key or not line.prefix or job != job_of(line.prefix)
        lines.append(numbered(line.number, (line.prefix if keeps_prefix else MASK) + text))
        if line.number in counts:
            pending.append(f"; {counts[line.number]:,} more like line {line.number} in all")
        previous, job = line.number, job_of(line.prefix) if line.prefix else job
    if previous < log.stream.lines:
        return [*lines, _gap(log, previous + 1, log.stream.lines, folds) + "".join(pending)]
    return lines + ([f"  {MASK}{''.join(pending)[1:]}"] if pending else [])


def _unshown_repeats(shown: list[Line]) -> dict[int, int]:
    """For the first shown line of each severe pattern, how many like it are not shown."""
    kinds: dict[tuple[str, float], list[Line]] = {}
    for line in shown:
        if line.level and has_words(line.pattern):
            kinds.setdefault(line.kind, []).append(line)
    left = Counter({alike[0].number: alike[0].repeats - len(alike) for alike in kinds.values()})
    return {number: count for number, count in left.most_common(_MOST_COUNTS) if count >= 3}


def _gap(log: Log, first: int, last: int, folds: set[str]) -> str:
    size = last - first + 1
    if size < _FOLD_FROM or len(folds) == _MOST_FOLDS or not log.samples:
        return gap(size)
    if log.exhaustive:
        start, end = (bisect_left(log.samples, at, key=lambda line: line.number) for at in (first, last + 1))
        inside = Counter(line.pattern for line in log.samples[start:end])
        pattern, count = inside.most_common(1)[0] if inside else ("", 0)
    else:
        # Only totals are known, so count what must be here even if all the rest is elsewhere.
        commonest = max(log.samples, key=lambda line: line.repeats)
        pattern, count = commonest.pattern, commonest.repeats - (log.stream.lines - size)
    if count * 3 < size or not has_words(pattern) or pattern in folds:
        return gap(size)
    folds.add(pattern)
    share = "" if count == size else f", {'' if log.exhaustive else 'at least '}{count:,}"
    return f'{gap(size)}{share} like "{shorten(pattern, 70)}"'
