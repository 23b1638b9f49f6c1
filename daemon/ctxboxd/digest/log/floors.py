"""The lines that a reply needs for a reason that the model doesn't know, each with the least that it is worth."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ctxboxd.digest.log.features import Columns
from ctxboxd.digest.log.lines import RARE, Line, Log, varied
from ctxboxd.digest.log.worth import is_bare_rule
from ctxboxd.digest.severity import ERROR, FATAL, LABELLED, TROUBLE, WARNING, reports_a_pass

# A line's index in `log.lines`, and its least worth.
Floor = tuple[int, float]

ASKED, ESSENTIAL, NOTABLE, CONTEXT = 2.0, 0.1, 0.02, 0.006
_FEW, _CLOSING_LINES, _SMALL_STREAM = 5, 6, 500


class _Reach(NamedTuple):
    """How many lines above and below a line come with it."""

    above: int
    below: int


_ALONE, _NEIGHBOURS, _LEAD_IN = _Reach(0, 0), _Reach(1, 2), _Reach(3, 0)
# Details mostly follow an error, and come before a verdict.
_WITH_DETAILS, _WITH_EVIDENCE = _Reach(4, 8), _Reach(8, 4)


def is_alarm(line: Line) -> bool:
    """Whether the line reports an error that isn't the log's routine."""
    return line.level >= ERROR and line.repeats <= RARE


def _is_warning_or_worse(line: Line) -> bool:
    """A sentence that only mentions a failure, as the name of a test may, has a level between the named ones."""
    return line.level >= ERROR or line.level in (WARNING, WARNING + LABELLED, TROUBLE, TROUBLE + LABELLED)


class Floors:
    def __init__(self, log: Log, columns: Columns) -> None:
        self._log = log
        self._columns = columns
        self._index_of = {line.number: index for index, line in enumerate(log.lines)}

    def ends_in_failure(self) -> bool:
        """Whether the closing lines count errors or failures."""
        closing = self._log.lines[-_CLOSING_LINES:][0].number
        counts = self._having("failure_count")
        return any(
            line.number >= closing and line.level >= TROUBLE and line.repeats <= RARE for line in counts
        )

    def of_lines(self, numbers: Iterable[int], worth: float) -> Iterator[Floor]:
        return ((self._index_of[number], worth) for number in numbers if number in self._index_of)

    def of_any_run(self) -> Iterator[Floor]:
        lines = self._log.lines
        for rank, line in enumerate(self._log.relevant):
            yield from self._around(line, ASKED / (1 + rank) ** 2, _WITH_DETAILS if rank < 3 else _ALONE)
        last = next((line for line in reversed(lines[-3:]) if not is_bare_rule(line.text)), lines[-1])
        yield from self._around(last, ESSENTIAL, _ALONE)
        # A few lines on stderr beside a long stdout are usually the point.
        if self._log.stream.size <= _SMALL_STREAM:
            yield from ((index, NOTABLE) for index in range(len(lines)))
        fatal = varied([line for line in lines if line.level >= FATAL + LABELLED and line.repeats <= RARE], 1)
        for line in fatal if len(fatal) <= _FEW else ():
            yield from self._around(line, ESSENTIAL, _ALONE)

    def of_a_failure(self, likeliest: Line) -> Iterator[Floor]:
        """`likeliest` is the line that the model takes for the reason."""
        commands = [line for line in self._having("command") if line.number < likeliest.number]
        for line in [*commands[-1:], *self._having("failure_count")[-2:]]:
            yield from self._around(line, NOTABLE / 2, _ALONE)
        # What a command printed last before it failed is often why.
        exits = self._having("bad_exit")
        for line in exits if len(exits) <= _FEW else exits[-2:]:
            yield from self._around(line, NOTABLE / 2, _LEAD_IN)
        # Where only a few lines pronounce a failure, the reader wants each, whatever the model prefers.
        verdicts = [line for line in self._having("verdict") if line.level > ERROR]
        for line in verdicts if len(verdicts) <= _FEW else ():
            yield from self._around(line, 2 * NOTABLE, _WITH_EVIDENCE)
        yield from self._interruptions(3)

    def of_errors_beside(self, is_known: Callable[[Line], bool]) -> Iterator[Floor]:
        """The last errors that belong to no known failure, such as the crash of the runner itself."""
        summaries = {line.number for trait in ("verdict", "failure_count") for line in self._having(trait)}
        errors = [line for line in self._log.lines if line.level > ERROR and line.number not in summaries]
        for line in varied([line for line in reversed(errors) if not is_known(line)], 1)[:3]:
            yield from self._around(line, 2 * NOTABLE, _NEIGHBOURS)

    def of_a_success(self) -> Iterator[Floor]:
        lines = self._log.lines
        for line in reversed(lines[-_CLOSING_LINES:-1]):
            if line.repeats > 10 or self._columns["tick"][self._index_of[line.number]]:
                break
            yield from self._around(line, NOTABLE, _ALONE)
        severe = sorted(filter(_is_warning_or_worse, lines), key=lambda line: -line.urgency)
        for rank, line in enumerate(varied(severe, 1)[:8]):
            worth, reach = (ESSENTIAL, _WITH_DETAILS) if is_alarm(line) else (NOTABLE, _NEIGHBOURS)
            yield from self._around(line, worth / (1 + rank / 3), reach)
        yield from self._interruptions(4)
        yield 0, CONTEXT

    def _having(self, trait: str) -> list[Line]:
        return [line for line, flag in zip(self._log.lines, self._columns[trait], strict=True) if flag]

    def _interruptions(self, most: int) -> Iterator[Floor]:
        """A rare line is news only in a log that is mostly routine."""
        if sum(line.repeats <= RARE for line in self._log.samples) * 10 < self._log.stream.lines:
            for rank, line in enumerate(self._log.interruptions[:most]):
                yield from self._around(line, NOTABLE / (1 + rank / 2), _ALONE)

    def _around(self, line: Line, worth: float, reach: _Reach) -> Iterator[Floor]:
        """The line, what led to it, and the details after it, up to where the routine resumes."""
        if (centre := self._index_of.get(line.number)) is None:
            return
        yield centre, worth
        lines, depths = self._log.lines, self._columns["indent"]
        for step, most in ((-1, reach.above), (1, reach.below)):
            for distance in range(1, most + 1):
                at = centre + step * distance
                if not 0 <= at < len(lines) or abs(lines[at].number - line.number) > 2 * distance + 1:
                    break
                is_routine = lines[at].repeats > max(6, 3 * line.repeats) and depths[at] <= depths[centre]
                # However routine, the line just before an error often says what was being worked on.
                if (is_routine or reports_a_pass(lines[at].text)) and not (
                    at == centre - 1 and is_alarm(line)
                ):
                    break
                yield at, min(worth, ESSENTIAL) / (2 + distance)
