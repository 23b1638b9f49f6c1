"""Compares a run's failures with those of the same script's last run."""

import re
from collections import Counter
from typing import NamedTuple

from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.names import names_of
from ctxboxd.digest.text import shorten

_LINE_IN_FILE = re.compile(r"[:(]\[?\d.*")


class Comparison(NamedTuple):
    earlier_id: str
    gone: list[Failure]
    new: list[Failure]
    # The tests that failed both times, but now say something else.
    changed: list[Failure]
    remaining: int

    def line(self, room: int, still_fails: bool) -> str:
        text = f"since {self.earlier_id}: {len(self.gone):,} gone, {len(self.new):,} new"
        if self.changed:
            text += f", {len(self.changed):,} with another message"
        if self.gone and not self.remaining and still_fails:
            text += " (the run may have stopped before it reached those)"
        for label, failures in (("new", self.new), ("gone", self.gone)):
            if names := names_of(failures, room // 3):
                text += f"; {label}: {names}"
        return shorten(text, room)


def _identity(failure: Failure) -> object:
    """An edit moves the findings below it, so a finding goes by its file and message, not by its line."""
    return failure.name or (_LINE_IN_FILE.sub("", failure.place), failure.message)


def _without(failures: list[Failure], others: list[Failure]) -> list[Failure]:
    """Of several with one identity, those at a place that `others` lacks are the ones that differ."""
    unmatched = Counter(map(_identity, others))
    places = {(_identity(failure), failure.place) for failure in others}
    left = set()
    for failure in sorted(failures, key=lambda failure: (_identity(failure), failure.place) not in places):
        unmatched[_identity(failure)] -= 1
        if unmatched[_identity(failure)] < 0:
            left.add(id(failure))
    return [failure for failure in failures if id(failure) in left]


def compare(earlier_id: str, earlier: list[Failure], current: list[Failure]) -> Comparison:
    new = _without(current, earlier)
    said = {(failure.name, failure.message) for failure in [*earlier, *new]}
    changed = [failure for failure in current if failure.name and (failure.name, failure.message) not in said]
    return Comparison(earlier_id, _without(earlier, current), new, changed, len(current) - len(new))
