"""What each line of a log is worth to the reader. All that says why a run failed is worth 1 together."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from ctxboxd.digest.log.features import Columns
from ctxboxd.digest.log.lines import RARE, Line, Log, varied
from ctxboxd.digest.severity import ERROR, FATAL, TROUBLE, WARNING, reports_a_pass

# The least that these lines are worth, whatever the model says.
ASKED, ESSENTIAL, NOTABLE, CONTEXT = 2.0, 0.1, 0.02, 0.006
_NEGLIGIBLE, _FEW = 1e-5, 5
_CLOSING_LINES, _DETAIL_LINES, _SMALL_STREAM = 6, 8, 500
_SHARED_WITH_NEIGHBOURS, _REPEATED, _PASSED, _ROUTINE = 0.5, 0.1, 0.05, 0.5
_BARE_RULE = re.compile(r"[\W\d_]{20,}")


def spread(log: Log, shares: list[float]) -> list[float]:
    """The model's shares, evened out so that blocks come whole.

    A text is worth little the second time, and so is a rule, a test that passed, or the log's routine.
    """
    padded = [0.0, 0.0, *shares, 0.0, 0.0]
    around = zip(padded, padded[1:], padded[3:], padded[4:], strict=False)
    worths = [
        own + _SHARED_WITH_NEIGHBOURS * ((far + 2 * near + 2 * next_ + after) / 6 - own)
        for own, (far, near, next_, after) in zip(shares, around, strict=True)
    ]
    seen: Counter[str] = Counter()
    for index in sorted(range(len(worths)), key=lambda index: -worths[index]):
        text = log.lines[index].text.strip()
        worths[index] *= _REPEATED ** min(seen[text], 9)
        seen[text] += len(text) > 3
        if worths[index] > _NEGLIGIBLE and (reports_a_pass(text) or _BARE_RULE.fullmatch(text)):
            worths[index] *= _PASSED
        elif log.lines[index].repeats > 5 * RARE and not log.lines[index].level:
            worths[index] *= _ROUTINE
    return worths


def is_alarm(line: Line) -> bool:
    """Whether the line reports an error that isn't the log's routine."""
    return line.level >= ERROR and line.repeats <= RARE


class Floors:
    """The lines that a reply needs for a reason that the model doesn't know, each with its least worth.

    Lines go by their indexes in `log.lines`.
    """

    def __init__(self, log: Log, columns: Columns) -> None:
        self._log = log
        self._columns = columns
        self._index_of = {line.number: index for index, line in enumerate(log.lines)}

    def of_any_run(self) -> Iterator[tuple[int, float]]:
        for rank, line in enumerate(self._log.relevant):
            yield from self._with_context(
                line, ASKED / (1 + rank) ** 2, *((_DETAIL_LINES // 2, _DETAIL_LINES) if rank < 3 else (0, 0))
            )
        ending = range(len(self._log.lines) - 1, -1, -1)
        yield (
            next((at for at in ending[:3] if not _BARE_RULE.fullmatch(self._log.lines[at].text)), ending[0]),
            ESSENTIAL,
        )
        # A few lines on stderr beside a long stdout are usually the point.
        if self._log.stream.size <= _SMALL_STREAM:
            yield from ((index, NOTABLE) for index in range(len(self._log.lines)))
        fatal = [line for line in self._log.lines if line.level >= FATAL + 0.5 and line.repeats <= RARE]
        for line in fatal if len(fatal := varied(fatal, 1)) <= _FEW else ():
            yield self._index_of[line.number], ESSENTIAL

    def ends_in_failure(self) -> bool:
        """Whether the closing lines count errors or failures."""
        closing = zip(
            self._log.lines[-_CLOSING_LINES:], self._columns["failure_count"][-_CLOSING_LINES:], strict=True
        )
        return any(is_count and line.level >= TROUBLE and line.repeats <= RARE for line, is_count in closing)

    def of_lines(self, numbers: Iterable[int], worth: float) -> Iterator[tuple[int, float]]:
        return ((self._index_of[number], worth) for number in numbers if number in self._index_of)

    def of_a_failure(self, likeliest: int) -> Iterator[tuple[int, float]]:
        """`likeliest` is the line that the model takes for the reason."""
        commands = _flagged(self._columns["command"][:likeliest])
        yield from ((index, NOTABLE / 2) for index in commands[-1:])
        exits, counts = (_flagged(self._columns[trait]) for trait in ("bad_exit", "failure_count"))
        yield from ((index, NOTABLE / 2) for index in counts[-2:])
        # What a command printed last before it failed is often why.
        for index in exits if len(exits) <= _FEW else exits[-2:]:
            yield from self._with_context(self._log.lines[index], NOTABLE / 2, above=3, below=0)
        # Where only a few lines pronounce a failure, the reader wants each, whatever the model prefers.
        flagged = zip(self._log.lines, self._columns["verdict"], strict=True)
        verdicts = [line for line, flag in flagged if flag and line.level > ERROR]
        for line in verdicts if len(verdicts) <= _FEW else ():
            yield from self._with_context(line, 2 * NOTABLE, above=_DETAIL_LINES, below=_DETAIL_LINES // 2)
        if self._is_mostly_routine():
            yield from self._interruptions(3)

    def of_a_success(self) -> Iterator[tuple[int, float]]:
        lines = self._log.lines
        for back, index in enumerate(range(len(lines) - 1, max(len(lines) - 1 - _CLOSING_LINES, -1), -1)):
            if back and (lines[index].repeats > 10 or self._columns["tick"][index]):
                break
            yield index, NOTABLE
        severe = sorted((line for line in lines if line.level >= WARNING), key=lambda line: -line.urgency)
        for rank, line in enumerate(varied([line for line in severe if self._is_news(line)], 1)[:8]):
            worth = (ESSENTIAL if is_alarm(line) else NOTABLE) / (1 + rank / 3)
            yield from self._with_context(
                line, worth, *((_DETAIL_LINES // 2, _DETAIL_LINES) if is_alarm(line) else (1, 2))
            )
        if self._is_mostly_routine():
            yield from self._interruptions(4)
            yield 0, CONTEXT

    def _is_news(self, line: Line) -> bool:
        """A sentence that mentions a failure, as the name of a test does, is no warning."""
        return line.level % 1 in (0, 0.5) or line.level > ERROR

    def _is_mostly_routine(self) -> bool:
        rare = sum(line.repeats <= RARE for line in self._log.samples)
        return rare * 10 < self._log.stream.lines

    def _interruptions(self, most: int) -> Iterator[tuple[int, float]]:
        for rank, line in enumerate(self._log.interruptions[:most]):
            yield from self._with_context(line, NOTABLE / (1 + rank / 2), above=0, below=0)

    def _with_context(self, line: Line, worth: float, above: int, below: int) -> Iterator[tuple[int, float]]:
        """The line, what led to it, and the details after it, up to where the routine resumes."""
        if (centre := self._index_of.get(line.number)) is None:
            return
        yield centre, worth
        lines, depths = self._log.lines, self._columns["indent"]
        for step, most in ((-1, above), (1, below)):
            for distance in range(1, most + 1):
                at = centre + step * distance
                if not 0 <= at < len(lines) or abs(lines[at].number - line.number) > 2 * distance + 1:
                    break
                is_routine = lines[at].repeats > max(6, 3 * line.repeats) and depths[at] <= depths[centre]
                # However routine, the line just before an error often says what was being worked on.
                is_routine |= reports_a_pass(lines[at].text)
                if is_routine and not (at == centre - 1 and is_alarm(line)):
                    break
                yield at, min(worth, ESSENTIAL) / (2 + distance)


def _flagged(flags: bytes) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
