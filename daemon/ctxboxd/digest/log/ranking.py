"""Chooses and prints the lines of one or two logs that are worth their bytes."""

import math
import re
from collections.abc import Callable, Iterable

from ctxboxd.digest.excerpts import LONG_LINE, fitted
from ctxboxd.digest.log import layout, model
from ctxboxd.digest.log.blocks import Candidate, fill, size_of_blocks
from ctxboxd.digest.log.features import features_of
from ctxboxd.digest.log.floors import NOTABLE, Floors
from ctxboxd.digest.log.headings import Headings
from ctxboxd.digest.log.lines import Line, Log
from ctxboxd.digest.log.worth import spread
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.severity import TROUBLE
from ctxboxd.support.text import size_of

_TYPICAL_LINE, _ORDINARY_LINE, _SEVERE_LINE = 80, 160, 260
_REFITS = 6
# In a longer digest, timestamps and job names would take the room of lines.
_PREFIXES_UP_TO = 3000


class RankedLog:
    """A log with a worth for each of its lines."""

    def __init__(self, log: Log) -> None:
        self.log = log
        columns = features_of(log)
        self.scores = model.scores(columns, model.shipped_weights())
        self.floors = Floors(log, columns)
        # Each line's share of the reason for a failure, and what it is worth in this reply.
        self.shares: list[float] = []
        self.worths: list[float] = []
        # By line number, the heading of each line that is part of a failure.
        self.failure_headings: dict[int, int] = {}

    def raise_to(self, floors: Iterable[tuple[int, float]]) -> None:
        for index, floor in floors:
            self.worths[index] = max(self.worths[index], floor)

    def drop(self, is_unwanted: Callable[[Line], bool]) -> None:
        pairs = zip(self.log.lines, self.worths, strict=True)
        self.worths = [0.0 if is_unwanted(line) else worth for line, worth in pairs]


def rank(logs: list[Log]) -> list[RankedLog]:
    """The streams share one reason between them."""
    ranked = [RankedLog(log) for log in logs if log.lines]
    shares = model.shares([score for each in ranked for score in each.scores])
    for each in ranked:
        each.shares, shares = shares[: len(each.scores)], shares[len(each.scores) :]
        each.worths = spread(each.log, each.shares)
    return ranked


def _candidate(log: Log, above: Line | None, line: Line, text: str, worth: float) -> Candidate:
    follows = above is not None and layout.only_blanks_between(log, above.number, line.number)
    numbered_lines = line.number - above.number if above and follows else 1
    size = size_of(text) + (len(str(line.number)) + 3) * numbered_lines
    # A long line says somewhat more than a short one, and loses nothing by being shown more fully.
    plain = min(size, _ORDINARY_LINE)
    return Candidate(worth * math.sqrt(plain / _TYPICAL_LINE) * size / plain, size, follows)


class Selector:
    """Turns the worths of lines into the text of a digest, at any size."""

    def __init__(self, ranked: list[RankedLog], wanted: re.Pattern[str], room: int) -> None:
        self._ranked = ranked
        self._headings = [Headings(each.log, each.failure_headings) for each in ranked]
        self._texts: list[str] = []
        self._candidates: list[Candidate] = []
        for each in ranked:
            above = None
            for line, worth in zip(each.log.lines, each.worths, strict=True):
                usual = _SEVERE_LINE if line.level >= TROUBLE or line.relevance else _ORDINARY_LINE
                width = max(60, min(LONG_LINE if worth > 1.5 * NOTABLE else usual, room // 3))
                self._texts.append(fitted(line.text, wanted, width))
                self._candidates.append(_candidate(each.log, above, line, self._texts[-1], worth))
                above = line

    def lines(self, room: int, lowest_price: float) -> list[str]:
        """The best lines that fit in `room`. A byte that is worth less than `lowest_price` stays unspent."""
        allowed = room
        for _ in range(_REFITS):
            chosen = fill(self._candidates, allowed, lowest_price)
            if size_of_lines(lines := self._render(chosen, with_prefixes=True)) <= min(room, _PREFIXES_UP_TO):
                break
            if (excess := size_of_lines(lines := self._render(chosen, with_prefixes=False)) - room) <= 0:
                break
            allowed = min(allowed, size_of_blocks(self._candidates, chosen)) - excess
        return first_that_fit(lines, room)

    def _render(self, chosen: list[int], with_prefixes: bool) -> list[str]:
        lines, start = [], 0
        for each, headings in zip(self._ranked, self._headings, strict=True):
            log, end = each.log, start + len(each.worths)
            own = headings.completed([index - start for index in chosen if start <= index < end])
            if len(self._ranked) > 1 or log.stream.name == "stderr":
                lines.append(f"{log.stream.name}:")
            if log.unread:
                lines.append(f"  … partial: no time was left to read lines {log.unread[0]}-{log.unread[1]}")
            lines += layout.render(
                log, [(log.lines[at], self._texts[start + at]) for at in own], with_prefixes
            )
            start = end
        return lines
