"""The digest of a log: its failures by cause where there are many, and the lines that are worth most."""

from ctxboxd.digest.failures.causes import Cause, group_by_cause
from ctxboxd.digest.failures.examples import essential_lines, whole_lines
from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.finding import FailureScan
from ctxboxd.digest.failures.rerun import Comparison, compare
from ctxboxd.digest.failures.sections import sections, tally
from ctxboxd.digest.log import relevant_failures, score_boosts
from ctxboxd.digest.log.lines import read_log
from ctxboxd.digest.log.score_boosts import ESSENTIAL, NOTABLE
from ctxboxd.digest.log.scoring import RankedLog, rank
from ctxboxd.digest.log.selection import Selector
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.stream import Stream

# What a byte must be worth to be spent at all, and to be spent beyond the usual size.
_ANY_BYTE, _EXTRA_BYTE = 6e-6, 2.3e-5
_USUAL_BUDGET = 8000
_SHORT, _SHORT_WITH_ERRORS = 1100, 2400
# Up to this many failures, of up to these bytes together, are shown where they stand and not by cause.
_FEW_FAILURES, _FEW_FINDINGS, _FEW_FAILURES_BYTES = 8, 30, 3000
_LEAST_BESIDE_CAUSES, _COMPARISON_BYTES, _FEW_LISTED = 700, 600, 12


def _since_last_run(
    streams: list[Stream], failures: list[Failure], question: DigestRequest
) -> Comparison | None:
    """Compares only runs that were read whole, since a failure that wasn't read would seem to be gone."""
    if not (earlier := question.find_earlier()):
        return None
    # Two long logs without failures are the usual case, and their samples tell that much sooner.
    logs = (
        read_log(stream, question.terms, question.out_of_time) for stream in earlier.streams if stream.size
    )
    if not failures and not any(map(relevant_failures.may_have_failures, logs)):
        return None
    if not (before := relevant_failures.failures_in(earlier.streams, question.out_of_time)).complete:
        return None
    forms = {failure.form for failure in failures}
    known = [item for item in before.failures if item.form in forms or not item.is_warning]
    printed = (line for stream in streams for line in stream.all_lines() or ())
    return compare(earlier.id, known, failures, printed) if known or failures else None


def rerun_line(streams: list[Stream], question: DigestRequest, room: int) -> str:
    """Says how a failure that is shown whole compares with the last run. It is empty if that isn't known."""
    found = relevant_failures.failures_in(streams, question.out_of_time)
    failures = [failure for failure in found.failures if not failure.is_warning]
    if not failures or not found.complete:
        return ""
    comparison = _since_last_run(streams, failures, question)
    return comparison.line(min(room, _COMPARISON_BYTES)) if comparison and room > 60 else ""


def digest_log(streams: list[Stream], question: DigestRequest, room: ByteBudget) -> Digest:
    """Shows many failures by cause, and otherwise the lines that are worth most in their own order."""
    streams = [stream for stream in streams if stream.size]
    ranked = rank([read_log(stream, question.terms, question.out_of_time) for stream in streams])
    suspect = [each.log.stream for each in ranked if relevant_failures.may_have_failures(each.log)]
    found = relevant_failures.failures_in(suspect, question.out_of_time)
    failures = relevant_failures.among(found.failures, ranked)
    # A pipe or a later command can hide a failure behind exit 0.
    has_failed = not question.succeeded or any(not failure.is_warning for failure in failures)
    has_failed |= any(map(score_boosts.ends_in_failure, ranked))
    if not has_failed:
        room = _room_for_success(ranked, room)
    for each in ranked:
        _weigh(each, found, has_failed)

    is_comparable = found.complete and bool(failures or not has_failed)
    comparison = _since_last_run(streams, failures, question) if is_comparable else None
    opening = [comparison.line(min(_COMPARISON_BYTES, room.most // 4))] if comparison else []
    room = room.less(size_of_lines(opening))
    new = comparison.new if comparison and comparison.remaining else []
    if _are_many(failures, bool(new)):
        causes = group_by_cause(failures, new, question.wanted)
        body = _by_cause(ranked, causes, found, question, room)
    else:
        body = _in_place(ranked, failures, question, room)
    return body._replace(lines=opening + body.lines)


def _room_for_success(ranked: list[RankedLog], room: ByteBudget) -> ByteBudget:
    if any(each.log.relevant for each in ranked):
        return room.capped(room.usual)
    has_errors = any(score_boosts.is_alarm(line) for each in ranked for line in each.log.lines)
    return room.capped(_SHORT_WITH_ERRORS if has_errors else _SHORT)


def _weigh(each: RankedLog, found: FailureScan, has_failed: bool) -> None:
    if has_failed:
        score_boosts.raise_for_failure(each)
    else:
        # The model knows only failures, and would find one here too.
        each.drop(lambda _: True)
        score_boosts.raise_for_success(each)
    for failure in [*found.restated, *found.failures]:
        if failure.stream == each.name:
            each.failure_headings |= {at + 1: failure.headings[0] + 1 for at in failure.indexes}


def _are_many(failures: list[Failure], some_are_new: bool) -> bool:
    """Whether they are better shown by cause than where they stand."""
    if len(failures) < 2:
        return False
    if some_are_new or len(failures) > (_FEW_FAILURES if failures[0].name else _FEW_FINDINGS):
        return True
    return sum(size_of_lines(whole_lines(failure).values()) for failure in failures) > _FEW_FAILURES_BYTES


def _in_place(
    ranked: list[RankedLog], failures: list[Failure], question: DigestRequest, room: ByteBudget
) -> Digest:
    errors = [failure for failure in failures if not failure.is_warning]
    for each in ranked:
        for failure in errors:
            if failure.stream == each.name:
                each.raise_to(NOTABLE / 4, whole_lines(failure))
                each.raise_to(ESSENTIAL / 2, essential_lines(failure))
        score_boosts.raise_for_any_run(each)
    selector = Selector(ranked, question.wanted, room.most)
    lines = selector.lines(room.most, _EXTRA_BYTE * min(1, _USUAL_BUDGET / max(room.most, 1)))
    # Once the failed tests are known, other lines must be worth more to be shown beside them.
    is_explained = any(failure.form.is_certain and failure.message for failure in errors)
    if size_of_lines(lines) < room.usual:
        lines = selector.lines(room.usual, 2 * _ANY_BYTE if is_explained else _ANY_BYTE)
    if errors:
        return Digest(lines, errors[0].stream, _around(errors[0].headings[0] + 1))
    telling = [
        (worth, each.name, line.number)
        for each in ranked
        for line, worth in zip(each.log.lines, each.worths, strict=True)
        if worth and (line.level or line.relevance)
    ]
    if not telling:
        return Digest(lines, ranked[0].name if ranked else "stdout")
    _, stream, number = max(telling)
    return Digest(lines, stream, _around(number))


def _by_cause(
    ranked: list[RankedLog],
    causes: list[Cause],
    found: FailureScan,
    question: DigestRequest,
    room: ByteBudget,
) -> Digest:
    grouped = [*(failure for cause in causes for failure in cause.failures), *found.restated]
    # A runner's closing list has each test as it must be named to run it again, which is worth a few lines.
    listed = [item for item in found.restated if item.form.is_summary and not item.details]
    listed = listed if len(listed) <= _FEW_LISTED else []
    for each in ranked:
        is_grouped = relevant_failures.repeats_of(grouped, each.name)
        score_boosts.raise_other_errors(each, is_grouped)
        each.drop(is_grouped)
        each.raise_to(NOTABLE, relevant_failures.numbers_of(listed, each.name))
        score_boosts.raise_for_any_run(each)
    # The other lines get room as far as the model believes that the reason is among them.
    deserved = int(room.usual * (1 - relevant_failures.share_of_reason(grouped, ranked)))
    least = _LEAST_BESIDE_CAUSES + size_of_lines(item.lines[item.headings[0]][:200] for item in listed)
    share = min(max(least, deserved), room.most // 2)
    others = ["--- other lines", *Selector(ranked, question.wanted, share).lines(share, _EXTRA_BYTE)]
    title = tally(causes) + ("" if found.complete else "; partial: not all of the output was looked through")
    example, left = causes[0].example, room.less(size_of_lines([title, *others]))
    lines = [title, *sections(causes, left.capped(left.usual) if example.is_warning else left), *others]
    return Digest(first_that_fit(lines, room.most), example.stream, _around(example.headings[0] + 1))


def _around(number: int) -> str:
    return f"{max(1, number - 5)}-{number + 25}"
