"""Which of the failures and findings in a log are why the run failed."""

import re
from collections.abc import Callable

from ctxboxd.digest.failures.finding import Failure, Found, find_failures
from ctxboxd.digest.failures.forms import ANY_HEADING
from ctxboxd.digest.log.lines import Line, Log
from ctxboxd.digest.log.prefixes import find_prefix
from ctxboxd.digest.log.ranking import RankedLog
from ctxboxd.digest.stream import Stream

# Text that only may be failures counts as such if it has this share of the reason, or of its stream.
_SHARE_OF_REASON, _SHARE_OF_LINES = 0.3, 0.5
_MARKS = re.compile(
    r"^\W*(?:FAILED|FAIL|ERROR|test)?:? *|(?: \.\.\.)? (?:FAILED|FAIL|ERROR)\b.*| - .*| \(?[\d.]+m?s\)?$"
)


def failures_in(streams: list[Stream], out_of_time: Callable[[], bool]) -> Found:
    failures, complete = [], True
    for stream in streams:
        if (lines := stream.all_lines()) is None:
            complete = False
            continue
        prefix = find_prefix(lines)
        lines = [line[match.end() :] if (match := prefix.match(line)) else line for line in lines]
        found = find_failures(stream.name, lines, out_of_time)
        failures += found.failures
        complete &= found.complete
    # One stream may only list what the other says in full.
    if any(failure.name and failure.form.certainty != "summary" for failure in failures):
        failures = [failure for failure in failures if failure.form.certainty != "summary"]
    return Found(failures, complete)


def may_have_failures(log: Log) -> bool:
    """Tells from the samples, without reading all of a long log again."""
    return any(ANY_HEADING.match(line.text) for line in log.samples)


def numbers_of(failures: list[Failure], stream: str) -> set[int]:
    return {at + 1 for failure in failures if failure.stream == stream for at in failure.indexes}


def share_of_reason(failures: list[Failure], ranked: list[RankedLog]) -> float:
    share = 0.0
    for each in ranked:
        numbers = numbers_of(failures, each.log.stream.name)
        share += sum(
            worth for line, worth in zip(each.log.lines, each.shares, strict=True) if line.number in numbers
        )
    return share


def _share_of_lines(failures: list[Failure]) -> float:
    stream, lines = failures[0].stream, failures[0].lines
    return len(numbers_of(failures, stream)) / sum(bool(line) for line in lines)


def culprits(failures: list[Failure], ranked: list[RankedLog]) -> list[Failure]:
    """A build also prints warnings that harm nothing, and the errors that its tests provoke on purpose."""
    by_form: dict[object, list[Failure]] = {}
    for failure in failures:
        by_form.setdefault((failure.stream, failure.form), []).append(failure)
    chosen = []
    for alike in by_form.values():
        if (
            alike[0].form.certainty == "certain"
            or _share_of_lines(alike) >= _SHARE_OF_LINES
            or share_of_reason(alike, ranked) >= _SHARE_OF_REASON
        ):
            chosen += alike
    return chosen


def repeats_of(failures: list[Failure], stream: str) -> Callable[[Line], bool]:
    """A test of whether a line is part of one of these failures, or only names one."""
    numbers = numbers_of(failures, stream)
    names = {_last_part(failure.name) for failure in failures if failure.name}
    return lambda line: line.number in numbers or _last_part(_MARKS.sub("", line.text[:400])) in names


def _last_part(name: str) -> str:
    """Runners name a test with more or less of its file and class."""
    test, bracket, parameters = name.strip().partition("[")
    return re.split(r"::| [>›] |\.(?=\w+$)| at \w+ of ", test)[-1] + bracket + parameters
