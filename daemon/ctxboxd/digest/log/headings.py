"""Adds the headings without which a chosen line would seem to belong to something else."""

import re

from ctxboxd.digest.log.scoring import RankedLog
from ctxboxd.support.text import indent_of

_TITLE = re.compile(
    r"diff --git |commit [0-9a-f]{7}|==> .+ <==$|([=_*#⎯-])\1{2,} ?\S*\w.* \1{3,}$|=== (?:RUN|CONT|NAME) "
)
# A title this near is worth showing even where no other could be mistaken for it.
_NEAR = 12
_MOST_BLANKS = 98


class Headings:
    """The headings of a log's lines. Every line goes by its index in `log.lines`."""

    def __init__(self, ranked: RankedLog) -> None:
        log, known, index_of = ranked.log, ranked.failure_headings, ranked.index_of
        # For each line: the title above it, and the line that it is a detail of.
        self._titles: list[int | None] = []
        self._parents: list[int | None] = []
        self._is_failure = [line.number in known for line in log.lines]
        title = outermost = None
        for index, line in enumerate(log.lines):
            if index and not log.only_blanks_between(log.lines[index - 1].number, line.number, _MOST_BLANKS):
                title = outermost = None
            title = index if _TITLE.match(line.text) else title
            outermost = outermost if indent_of(line.text) else index
            self._titles.append(title)
            self._parents.append(index_of.get(known[line.number]) if line.number in known else outermost)

    def completed(self, chosen: list[int]) -> list[int]:
        """The chosen lines, with the headings that they need."""
        shown: list[int] = []
        last_title = -1
        for index in chosen:
            title, parent = self._titles[index], self._parents[index]
            needed = {index}
            if title is not None and title != last_title and (last_title >= 0 or index - title <= _NEAR):
                needed.add(title)
                last_title = title
            # After a gap, an indented line reads as a detail of whatever was shown last.
            if parent is not None and (self._is_failure[index] or (shown and index > shown[-1] + 1)):
                needed.add(parent)
            shown += sorted(at for at in needed if not shown or at > shown[-1])
        return shown
