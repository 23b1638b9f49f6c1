"""Prints chosen lines with their numbers, and says what stands between them."""

from bisect import bisect_left
from collections import Counter

from ctxboxd.digest.ranking import MASK, Ranked
from ctxboxd.digest.text import counted, shorten

_FOLD_FROM = 10


def numbered(number: int, text: str) -> str:
    return f"{number}  {text}"


class Layout:
    def __init__(self, ranked: list[Ranked], total_lines: int, exhaustive: bool) -> None:
        self._ranked = ranked
        self._numbers = [line.number for line in ranked]
        self._total = total_lines
        self._exhaustive = exhaustive

    def render(self, shown: dict[int, str], findings: list[Ranked]) -> list[str]:
        """`findings` are the shown lines whose repeats deserve a count."""
        repeats = self._repeats(shown, findings)
        lines: list[str] = []
        folds: set[str] = set()
        pending: list[str] = []
        previous = 0
        for number in [*sorted(shown), self._total + 1]:
            if number > previous + 1:
                lines.append(self._gap(previous + 1, number - 1, folds) + "".join(pending))
                pending = []
            if number in shown:
                lines.append(numbered(number, shown[number]))
            if number in repeats:
                pending.append(f"; {repeats[number]:,} more like line {number} in all")
            previous = number
        return lines + ([f"  {MASK}{''.join(pending)[1:]}"] if pending else [])

    @staticmethod
    def _repeats(shown: dict[int, str], findings: list[Ranked]) -> dict[int, int]:
        kinds: dict[tuple[str, float], list[Ranked]] = {}
        for line in findings:
            if line.number in shown:
                kinds.setdefault((line.pattern, line.level), []).append(line)
        left = {
            alike[0].number: alike[0].count - len({line.number for line in alike}) for alike in kinds.values()
        }
        return {number: count for number, count in left.items() if count >= 3}

    def _gap(self, first: int, last: int, folds: set[str]) -> str:
        size = last - first + 1
        gap = f"  {MASK} {counted(size, 'line')}"
        inside = self._ranked[bisect_left(self._numbers, first) : bisect_left(self._numbers, last + 1)]
        if size < _FOLD_FROM or not inside:
            return gap
        if self._exhaustive:
            pattern, count = Counter(line.pattern for line in inside).most_common(1)[0]
        else:
            # Only totals are known, so count what must be here even if all the rest is elsewhere.
            commonest = max(self._ranked, key=lambda line: line.count)
            pattern, count = commonest.pattern, commonest.count - (self._total - size)
        if count * 3 < size or not pattern.strip(f"{MASK}# "):
            return gap
        share = "" if count == size else f", {'' if self._exhaustive else 'at least '}{count:,}"
        if pattern in folds:
            return gap
        folds.add(pattern)
        return f'{gap}{share} like "{shorten(pattern, 70)}"'
