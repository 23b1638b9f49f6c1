"""Chooses and prints the lines of one or two logs that are worth their bytes."""

import math
import re

from ctxboxd.digest.excerpts import LONG_LINE, fitted
from ctxboxd.digest.log import layout
from ctxboxd.digest.log.blocks import Candidate, fill, size_of_blocks
from ctxboxd.digest.log.headings import Headings
from ctxboxd.digest.log.lines import Line, Log
from ctxboxd.digest.log.score_boosts import NOTABLE
from ctxboxd.digest.log.scoring import RankedLog
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.severity import TROUBLE
from ctxboxd.support.text import size_of

_TYPICAL_LINE, _ORDINARY_LINE, _SEVERE_LINE = 80, 160, 260
_REFITS = 6
# In a longer digest, timestamps and job names would take the room of lines.
_PREFIXES_UP_TO = 3000


def _candidate(log: Log, above: Line | None, line: Line, text: str, worth: float) -> Candidate:
    follows = above is not None and log.only_blanks_between(above.number, line.number)
    numbered_lines = line.number - above.number if above and follows else 1
    size = size_of(text) + (len(str(line.number)) + 3) * numbered_lines
    # A long line says somewhat more than a short one, and loses nothing by being shown more fully.
    plain = min(size, _ORDINARY_LINE)
    return Candidate(worth * math.sqrt(plain / _TYPICAL_LINE) * size / plain, size, follows)


class Selector:
    """Turns the worths of lines into the text of a digest, at any size."""

    def __init__(self, ranked: list[RankedLog], wanted: re.Pattern[str], room: int) -> None:
        self._ranked = ranked
        self._headings = [Headings(each) for each in ranked]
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
            if len(self._ranked) > 1 or each.name == "stderr":
                lines.append(f"{each.name}:")
            if log.unread:
                lines.append(f"  … partial: no time was left to read lines {log.unread[0]}-{log.unread[1]}")
            shown = [(log.lines[at], self._texts[start + at]) for at in own]
            lines += layout.render(log, shown, with_prefixes)
            start = end
        return lines
