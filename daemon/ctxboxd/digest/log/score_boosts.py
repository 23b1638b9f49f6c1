"""Raises the worth of the lines that a reply needs for reasons that the model doesn't know."""

from collections.abc import Callable

from ctxboxd.digest.log.lines import RARE, Line, varied
from ctxboxd.digest.log.scoring import RankedLog, is_bare_rule
from ctxboxd.digest.severity import ERROR, FATAL, LABELLED, TROUBLE, WARNING, reports_a_pass

# A floor is the least that a line is worth.
ASKED, ESSENTIAL, NOTABLE, CONTEXT = 2.0, 0.1, 0.02, 0.006
_FEW, _CLOSING_LINES, _SMALL_STREAM = 5, 6, 500
# A reach says how many lines above a line, and how many below it, are raised with it.
_ALONE, _NEIGHBOURS, _LEAD_IN = (0, 0), (1, 2), (3, 0)
# Details mostly follow an error, and come before a verdict.
_WITH_DETAILS, _WITH_EVIDENCE = (4, 8), (8, 4)


def is_alarm(line: Line) -> bool:
    """Whether the line reports an error that isn't the log's routine."""
    return line.level >= ERROR and line.repeats <= RARE


def _is_warning_or_worse(line: Line) -> bool:
    # The levels between these are of lines that only mention a failure, as the name of a test may.
    return line.level >= ERROR or line.level in (WARNING, WARNING + LABELLED, TROUBLE, TROUBLE + LABELLED)


def ends_in_failure(ranked: RankedLog) -> bool:
    """Whether the closing lines count errors or failures."""
    closing = ranked.log.lines[-_CLOSING_LINES:][0].number
    counts = ranked.having("failure_count")
    return any(line.number >= closing and line.level >= TROUBLE and line.repeats <= RARE for line in counts)


def raise_for_any_run(ranked: RankedLog) -> None:
    lines = ranked.log.lines
    for rank, line in enumerate(ranked.log.relevant):
        _raise(ranked, line, ASKED / (1 + rank) ** 2, _WITH_DETAILS if rank < 3 else _ALONE)
    last = next((line for line in reversed(lines[-3:]) if not is_bare_rule(line.text)), lines[-1])
    _raise(ranked, last, ESSENTIAL)
    # A few lines on stderr beside a long stdout are usually the point.
    if ranked.log.stream.size <= _SMALL_STREAM:
        ranked.raise_to(NOTABLE, (line.number for line in lines))
    fatal = varied([line for line in lines if line.level >= FATAL + LABELLED and line.repeats <= RARE], 1)
    if len(fatal) <= _FEW:
        ranked.raise_to(ESSENTIAL, (line.number for line in fatal))


def raise_for_failure(ranked: RankedLog) -> None:
    likeliest_reason = ranked.log.lines[ranked.shares.index(max(ranked.shares))]
    commands = [line for line in ranked.having("command") if line.number < likeliest_reason.number]
    for line in [*commands[-1:], *ranked.having("failure_count")[-2:]]:
        _raise(ranked, line, NOTABLE / 2)
    # What a command printed last before it failed is often why.
    exits = ranked.having("bad_exit")
    for line in exits if len(exits) <= _FEW else exits[-2:]:
        _raise(ranked, line, NOTABLE / 2, _LEAD_IN)
    # Where only a few lines pronounce a failure, the reader wants each, whatever the model prefers.
    verdicts = [line for line in ranked.having("verdict") if line.level > ERROR]
    for line in verdicts if len(verdicts) <= _FEW else ():
        _raise(ranked, line, 2 * NOTABLE, _WITH_EVIDENCE)
    _raise_interruptions(ranked, 3)


def raise_other_errors(ranked: RankedLog, is_known: Callable[[Line], bool]) -> None:
    """Raises the last errors that belong to no known failure, such as the crash of the runner itself."""
    summaries = {line.number for trait in ("verdict", "failure_count") for line in ranked.having(trait)}
    errors = [line for line in ranked.log.lines if line.level > ERROR and line.number not in summaries]
    for line in varied([line for line in reversed(errors) if not is_known(line)], 1)[:3]:
        _raise(ranked, line, 2 * NOTABLE, _NEIGHBOURS)


def raise_for_success(ranked: RankedLog) -> None:
    lines = ranked.log.lines
    for line in reversed(lines[-_CLOSING_LINES:-1]):
        if line.repeats > 10 or ranked.features["tick"][ranked.index_of[line.number]]:
            break
        _raise(ranked, line, NOTABLE)
    severe = sorted(filter(_is_warning_or_worse, lines), key=lambda line: -line.urgency)
    for rank, line in enumerate(varied(severe, 1)[:8]):
        floor, reach = (ESSENTIAL, _WITH_DETAILS) if is_alarm(line) else (NOTABLE, _NEIGHBOURS)
        _raise(ranked, line, floor / (1 + rank / 3), reach)
    _raise_interruptions(ranked, 4)
    _raise(ranked, lines[0], CONTEXT)


def _raise_interruptions(ranked: RankedLog, most: int) -> None:
    # A rare line is news only in a log that is mostly routine.
    if sum(line.repeats <= RARE for line in ranked.log.samples) * 10 < ranked.log.stream.lines:
        for rank, line in enumerate(ranked.log.interruptions[:most]):
            _raise(ranked, line, NOTABLE / (1 + rank / 2))


def _raise(ranked: RankedLog, line: Line, floor: float, reach: tuple[int, int] = _ALONE) -> None:
    """Raises the line to `floor`, and those within reach to less, up to where the routine resumes."""
    if (centre := ranked.index_of.get(line.number)) is None:
        return
    ranked.raise_to(floor, [line.number])
    lines, depths = ranked.log.lines, ranked.features["indent"]
    for step, most in zip((-1, 1), reach, strict=True):
        for distance in range(1, most + 1):
            at = centre + step * distance
            if not 0 <= at < len(lines) or abs(lines[at].number - line.number) > 2 * distance + 1:
                break
            is_routine = lines[at].repeats > max(6, 3 * line.repeats) and depths[at] <= depths[centre]
            # However routine, the line just before an error often says what was being worked on.
            if (is_routine or reports_a_pass(lines[at].text)) and not (at == centre - 1 and is_alarm(line)):
                break
            ranked.raise_to(min(floor, ESSENTIAL) / (2 + distance), [lines[at].number])
