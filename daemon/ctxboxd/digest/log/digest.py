"""Digests a log: its failures by cause where there are many, and otherwise its best-scoring lines."""

import re
from collections.abc import Callable

from ctxboxd.digest.budget import ByteBudget, first_that_fit, size_of_lines
from ctxboxd.digest.failures.causes import Cause, group_by_cause, sections, tally
from ctxboxd.digest.failures.describe import RunComparison, compare, essential_lines, whole_lines
from ctxboxd.digest.failures.failure import Failure, short_name
from ctxboxd.digest.failures.formats import may_be_heading
from ctxboxd.digest.failures.scan import FailureScan, find_failures
from ctxboxd.digest.log import scoring
from ctxboxd.digest.log.sampling import Log, LogLine, read_log
from ctxboxd.digest.log.scoring import ESSENTIAL, NOTABLE, ScoredLog, score_logs
from ctxboxd.digest.log.selection import Selector
from ctxboxd.digest.prefixes import by_task, task_of
from ctxboxd.digest.request import Digest, DigestRequest
from ctxboxd.digest.stream import Stream

# The lowest score per byte at which a line is shown: within the soft limit, and beyond it.
_SOFT_THRESHOLD, _HARD_THRESHOLD = 6e-6, 2.3e-5
# With a budget above this one, the second threshold falls in proportion.
_DEFAULT_BUDGET = 8000
# The size of a successful run's digest, without and with a rare error, and what each of its tasks adds.
_SUCCESS_BYTES, _SUCCESS_WITH_ERRORS_BYTES, _TASK_BYTES = 1100, 2400, 200
# Up to this many failures, of up to these bytes together, are shown where they stand and not by cause.
_FEW_FAILURES, _FEW_FINDINGS, _FEW_FAILURES_BYTES = 8, 30, 3000
# Beside failures by cause, the other lines get these bytes, and a closing list of up to this many tests.
_OTHER_LINES_BYTES, _MAX_LISTED = 700, 12
_RERUN_LINE_BYTES = 600

# Failures of an uncertain format count if they hold this much of the model's probability, or of the lines.
_MIN_PROBABILITY, _MIN_SHARE_OF_LINES = 0.35, 0.6
# A summary that lists more failures than this counts even without their locations.
_SHORT_SUMMARY = 8
_FAILED_COUNT = re.compile(r"(?i)\b(\d{1,6}) (?:fail|error)|\b(?:fail\w*|errors)[:= ]+(\d{1,6})\b(?! \w)")
# What a runner prints around a test's name on a line of progress or of its summary.
_AROUND_TEST_NAME = re.compile(
    r"^\W*(?:FAILED|FAIL|ERROR|RUN|test)?:? *|(?: \.\.\.)? (?:FAILED|FAIL|ERROR)\b.*| - .*| \(?[\d.]+m?s\)?$"
)


def _since_last_run(streams: list[Stream], failures: list[Failure], request: DigestRequest) -> RunComparison | None:
    """Compares with the script's last run, if that can be scanned whole. An unread failure would seem to be gone."""
    if not (earlier := request.find_earlier()):
        return None
    # Two long logs without failures are the usual case, and their samples tell that much sooner.
    earlier_logs = (read_log(stream, request.terms, request.out_of_time) for stream in earlier.streams if stream.size)
    if not failures and not any(map(_may_have_failures, earlier_logs)):
        return None
    if not (before := _scan([*map(by_task, earlier.streams)], request.out_of_time)).complete:
        return None
    formats = {failure.format for failure in failures}
    known = [item for item in before.failures if item.format in formats or not item.is_warning]
    printed = (line for stream in streams for line in stream.all_lines or ())
    return compare(earlier.id, known, failures, printed) if known or failures else None


def rerun_line(streams: list[Stream], request: DigestRequest, max_bytes: int) -> str:
    """Says how a failed run that is shown whole compares with the last one, or returns "" if that isn't known."""
    scan = _scan([*map(by_task, streams)], request.out_of_time)
    failures = [failure for failure in scan.failures if not failure.is_warning]
    if not failures or not scan.complete:
        return ""
    comparison = _since_last_run(streams, failures, request)
    return comparison.line(min(max_bytes, _RERUN_LINE_BYTES)) if comparison and max_bytes > 60 else ""


def digest_log(streams: list[Stream], request: DigestRequest, budget: ByteBudget) -> Digest:
    streams = [by_task(stream) for stream in streams if stream.size]
    logs = score_logs([read_log(stream, request.terms, request.out_of_time) for stream in streams])
    suspect = [scored.log.stream for scored in logs if _may_have_failures(scored.log)]
    scan = _scan(suspect, request.out_of_time)
    failures = _relevant_failures(scan.failures, logs)
    # A pipe or a later command can hide a failure behind exit 0.
    has_failed = not request.succeeded or any(not failure.is_warning for failure in failures)
    has_failed |= any(map(scoring.ends_in_failure, logs))
    if not has_failed:
        budget = _budget_for_success(logs, failures, budget)
    for scored in logs:
        if has_failed:
            scoring.boost_for_failure(scored)
        else:
            # The model knows only failures, and would find one here too.
            scored.drop(lambda _: True)
            scoring.boost_for_success(scored)
        for failure in [*scan.duplicates, *scan.failures]:
            if failure.stream == scored.name:
                scored.failure_headings |= {i + 1: failure.headings[0] + 1 for i in failure.indexes}

    is_comparable = scan.complete and bool(failures or not has_failed)
    comparison = _since_last_run(streams, failures, request) if is_comparable else None
    opening = [comparison.line(min(_RERUN_LINE_BYTES, budget.hard // 4))] if comparison else []
    if any(list(stream.numbers) != sorted(stream.numbers) for stream in streams):
        opening.append("(each task's lines are shown together, so their numbers are out of order)")
    budget = budget.minus(size_of_lines(opening))
    new = comparison.new if comparison and comparison.remaining else []
    if _are_many(failures, bool(new)):
        body = _by_cause(logs, group_by_cause(failures, new, request.intent), scan, request, budget)
    else:
        body = _in_place(logs, failures, request, budget)
    return body._replace(lines=opening + body.lines)


def _budget_for_success(logs: list[ScoredLog], findings: list[Failure], budget: ByteBudget) -> ByteBudget:
    """Shrinks the budget, since a successful run needs only a short digest."""
    # Findings that make up the output are what a linter was run for.
    if any(scored.log.relevant for scored in logs) or (findings and _dominate_stream(findings)):
        return budget.capped(budget.soft)
    lines = [line for scored in logs for line in scored.log.lines]
    size = _SUCCESS_WITH_ERRORS_BYTES if any(map(scoring.is_rare_error, lines)) else _SUCCESS_BYTES
    return budget.capped(min(size + _TASK_BYTES * len({task_of(line.prefix) for line in lines} - {""}), budget.soft))


def _are_many(failures: list[Failure], some_are_new: bool) -> bool:
    """Whether the failures are better shown by cause than where they stand."""
    if len(failures) < 2:
        return False
    if some_are_new or len(failures) > (_FEW_FAILURES if failures[0].name else _FEW_FINDINGS):
        return True
    return sum(size_of_lines(whole_lines(failure).values()) for failure in failures) > _FEW_FAILURES_BYTES


def _in_place(logs: list[ScoredLog], failures: list[Failure], request: DigestRequest, budget: ByteBudget) -> Digest:
    """Shows the best-scoring lines in their own order, the failures' lines among them."""
    errors = [failure for failure in failures if not failure.is_warning]
    for scored in logs:
        for failure in errors:
            if failure.stream == scored.name:
                scored.raise_to(ESSENTIAL / 2, essential_lines(failure))
        scoring.boost_for_any_run(scored)
    selector = Selector(logs, request.intent, budget.hard)
    lines = selector.lines(budget.hard, _HARD_THRESHOLD * min(1, _DEFAULT_BUDGET / max(budget.hard, 1)))
    # Once the failed tests are known, other lines need a higher score to be shown beside them.
    is_explained = any(failure.format.is_certain and failure.message for failure in errors)
    if size_of_lines(lines) < budget.soft:
        lines = selector.lines(budget.soft, 2 * _SOFT_THRESHOLD if is_explained else _SOFT_THRESHOLD)
    if errors:
        return Digest(lines, errors[0].stream, _around_failure(errors[0]))
    notable = [
        (score, scored.name, scored.log.stream.printed_at(line.number))
        for scored in logs
        for line, score in zip(scored.log.lines, scored.scores, strict=True)
        if score and (line.level or line.relevance)
    ]
    if not notable:
        return Digest(lines, logs[0].name if logs else "stdout")
    _, stream, number = max(notable)
    return Digest(lines, stream, _around(number))


def _by_cause(
    logs: list[ScoredLog], causes: list[Cause], scan: FailureScan, request: DigestRequest, budget: ByteBudget
) -> Digest:
    """Shows the failures grouped by cause, and then the best of the other lines."""
    grouped = [*(failure for cause in causes for failure in cause.failures), *scan.duplicates]
    # A runner's closing list has each test as it must be named to run it again, which is worth a few lines.
    summary = [item for item in scan.duplicates if item.format.is_summary and not item.details]
    if len(summary) > _MAX_LISTED:
        summary = []
    for scored in logs:
        is_grouped = _belongs_to(grouped, scored.name)
        scoring.boost_other_errors(scored, is_grouped)
        scored.drop(is_grouped)
        scored.raise_to(NOTABLE, _line_numbers(summary, scored.name))
        scoring.boost_for_any_run(scored)
    # The other lines get more room if the model believes that the reason is among them.
    deserved = int(budget.soft * (1 - _probability_of(grouped, logs)))
    least = _OTHER_LINES_BYTES + size_of_lines(item.lines[item.headings[0]][:200] for item in summary)
    share = min(max(least, deserved), budget.hard // 2)
    others = ["--- other lines", *Selector(logs, request.intent, share).lines(share, _HARD_THRESHOLD)]
    title = tally(causes) + _beside_own_count(causes, logs)
    if not scan.complete:
        title += "; partial: not all of the output was looked through"
    example = causes[0].example
    left = budget.minus(size_of_lines([title, *others]))
    if example.is_warning:
        left = left.capped(left.soft)
    lines = [title, *sections(causes, left), *others]
    return Digest(first_that_fit(lines, budget.hard), example.stream, _around_failure(example))


def _beside_own_count(causes: list[Cause], logs: list[ScoredLog]) -> str:
    """Says why the number of failed tests isn't the one that the runner ends with, if it isn't."""
    found = sum(len(cause.failures) for cause in causes if cause.example.name)
    closing = (line.text for scored in logs for line in scored.log.lines[-12:] if len(line.text) < 200)
    stated = [count for text in closing if (count := sum(int(a or b) for a, b in _FAILED_COUNT.findall(text)))]
    if not found or not stated or found in stated or causes[0].example.task:
        return ""
    why = "the others are from reports before it or inside it" if found > max(stated) else "not all are described"
    return f"; the last report counts {max(stated):,}, and {why}"


def _around(number: int) -> str:
    """Returns the range of lines to suggest reading around this one."""
    return f"{max(1, number - 5)}-{number + 25}"


def _around_failure(failure: Failure) -> str:
    return _around(failure.printed_at(failure.headings[0] + 1))


def _scan(streams: list[Stream], out_of_time: Callable[[], bool]) -> FailureScan:
    """Scans the streams that can be held whole."""
    held = {stream.name: stream.all_lines for stream in streams if stream.all_lines is not None}
    found = find_failures(held, out_of_time)
    for failure in found.failures:
        failure.printed_at = next(stream.printed_at for stream in streams if stream.name == failure.stream)
    return found._replace(complete=found.complete and len(held) == len(streams))


def _may_have_failures(log: Log) -> bool:
    """Whether any sample looks like a failure's heading. This spares a long log a second reading."""
    return any(may_be_heading(line.text) for line in log.samples)


def _line_numbers(failures: list[Failure], stream: str) -> set[int]:
    """Returns the numbers of the lines that the failures take in this stream."""
    return {i + 1 for failure in failures if failure.stream == stream for i in failure.indexes}


def _probability_of(failures: list[Failure], logs: list[ScoredLog]) -> float:
    """Returns the model's probability that the reason for the run's failure is among these failures' lines."""
    total = 0.0
    for scored in logs:
        numbers = _line_numbers(failures, scored.name)
        total += sum(scored.probabilities[i] for number, i in scored.index_of.items() if number in numbers)
    return total


def _dominate_stream(failures: list[Failure]) -> bool:
    """Whether the failures take most of their stream's lines, as a linter's findings do."""
    stream = failures[0].stream
    lines = failures[0].lines
    # The search for failures may have stopped early, and what follows then says nothing against them.
    searched = lines[: failures[-1].indexes[-1] + 1] if len(failures) > 1000 else lines
    return len(_line_numbers(failures, stream)) >= _MIN_SHARE_OF_LINES * sum(map(bool, searched))


def _relevant_failures(failures: list[Failure], logs: list[ScoredLog]) -> list[Failure]:
    """Returns the failures that explain the run, and not harmless warnings or errors that tests provoke on purpose."""
    by_format: dict[object, list[Failure]] = {}
    for failure in failures:
        by_format.setdefault((failure.stream, failure.format), []).append(failure)
    chosen: list[Failure] = []
    for alike in by_format.values():
        fmt = alike[0].format
        errors = [failure for failure in alike if not failure.is_warning]
        is_sure_summary = fmt.is_summary and (alike[0].location or len(alike) > _SHORT_SUMMARY)
        if fmt.is_certain or is_sure_summary or _dominate_stream(alike):
            chosen += alike
        elif _probability_of(errors or alike, logs) >= _MIN_PROBABILITY:
            chosen += errors or alike
    # Beside failed tests, a compiler's warnings don't explain the failure.
    has_tests = any(failure.name for failure in chosen)
    return [failure for failure in chosen if not (has_tests and failure.is_warning)]


def _belongs_to(failures: list[Failure], stream: str) -> Callable[[LogLine], bool]:
    """Returns a test of whether a line is part of one of these failures, or only names one."""
    numbers = _line_numbers(failures, stream)
    names = {short_name(failure.name) for failure in failures if failure.name}

    return lambda line: line.number in numbers or short_name(_AROUND_TEST_NAME.sub("", line.text[:400])) in names
