"""Which of the failures and findings in a log are why the run failed."""

import re
from collections.abc import Callable

from ctxboxd.digest.failures.failure import Failure, short_name
from ctxboxd.digest.failures.finding import FailureScan, find_failures
from ctxboxd.digest.failures.forms import may_be_heading
from ctxboxd.digest.log.lines import Line, Log
from ctxboxd.digest.log.prefixes import find_prefix
from ctxboxd.digest.log.scoring import RankedLog
from ctxboxd.digest.stream import Stream

# Failures of an uncertain form count if they hold this share of the reason, or of their stream's lines.
_SHARE_OF_REASON, _SHARE_OF_LINES = 0.35, 0.6
_FEW = 8
_MARKS = re.compile(
    r"^\W*(?:FAILED|FAIL|ERROR|RUN|test)?:? *|(?: \.\.\.)? (?:FAILED|FAIL|ERROR)\b.*| - .*| \(?[\d.]+m?s\)?$"
)


def failures_in(streams: list[Stream], out_of_time: Callable[[], bool]) -> FailureScan:
    unprefixed = {}
    for stream in streams:
        if (lines := stream.all_lines()) is not None:
            prefix = find_prefix(lines)
            unprefixed[stream.name] = [prefix.sub("", line, count=1) for line in lines]
    found = find_failures(unprefixed, out_of_time)
    return found._replace(complete=found.complete and len(unprefixed) == len(streams))


def may_have_failures(log: Log) -> bool:
    """Tells from the samples, without reading all of a long log again."""
    return any(may_be_heading(line.text) for line in log.samples)


def numbers_of(failures: list[Failure], stream: str) -> set[int]:
    return {at + 1 for failure in failures if failure.stream == stream for at in failure.indexes}


def share_of_reason(failures: list[Failure], ranked: list[RankedLog]) -> float:
    share = 0.0
    for each in ranked:
        numbers = numbers_of(failures, each.name)
        share += sum(each.shares[index] for number, index in each.index_of.items() if number in numbers)
    return share


def _fill_their_stream(failures: list[Failure]) -> bool:
    stream, lines = failures[0].stream, failures[0].lines
    # The search for failures may have stopped early, and what follows then says nothing against them.
    searched = lines[: failures[-1].indexes[-1] + 1] if len(failures) > 1000 else lines
    return len(numbers_of(failures, stream)) >= _SHARE_OF_LINES * sum(map(bool, searched))


def among(failures: list[Failure], ranked: list[RankedLog]) -> list[Failure]:
    """Leaves out the warnings that harm nothing, and the errors that a build's tests provoke on purpose."""
    by_form: dict[object, list[Failure]] = {}
    for failure in failures:
        by_form.setdefault((failure.stream, failure.form), []).append(failure)
    chosen: list[Failure] = []
    for alike in by_form.values():
        form, errors = alike[0].form, [failure for failure in alike if not failure.is_warning]
        is_telling_summary = form.is_summary and (alike[0].place or len(alike) > _FEW)
        if form.is_certain or is_telling_summary or _fill_their_stream(alike):
            chosen += alike
        elif share_of_reason(errors or alike, ranked) >= _SHARE_OF_REASON:
            chosen += errors or alike
    # Beside failed tests, a compiler's warnings don't explain the failure.
    has_tests = any(failure.name for failure in chosen)
    return [failure for failure in chosen if not (has_tests and failure.is_warning)]


def repeats_of(failures: list[Failure], stream: str) -> Callable[[Line], bool]:
    """A test of whether a line is part of one of these failures, or only names one."""
    numbers = numbers_of(failures, stream)
    names = {short_name(failure.name) for failure in failures if failure.name}
    return lambda line: line.number in numbers or short_name(_MARKS.sub("", line.text[:400])) in names
