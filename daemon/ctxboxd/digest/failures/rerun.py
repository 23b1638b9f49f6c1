"""Compares a run's failures with those of the same script's last run."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.names import names_of
from ctxboxd.digest.failures.statement import place_in
from ctxboxd.support.text import shorten

# What a failure is known by from one run to the next.
Identity = Callable[[Failure], object]

_LINE_IN_FILE = re.compile(r"[:(]\[?\d.*")
_TEST_FILE = re.compile(r"(?<!conf)(?:test|spec)[^/]*$")
_STOPPED_EARLY = re.compile(
    r"\[(?:build|setup) failed\]|^panic: |Interrupted: |stopping after \d|could not compile|suite failed to run"
)


class Comparison(NamedTuple):
    """How a run's failures differ from those of the same script's last run."""

    earlier_id: str
    gone: list[Failure]
    new: list[Failure]
    # The tests that failed both times, but now say something else.
    changed: list[Failure]
    # How many failed both times.
    remaining: int
    # Whether those that are gone may only not have been reached.
    is_doubtful: bool

    def line(self, room: int) -> str:
        text = f"since {self.earlier_id}: {len(self.gone):,} gone, {len(self.new):,} new"
        if self.changed:
            text += f", {len(self.changed):,} with another message"
        if self.is_doubtful:
            text += " (the run may have stopped before it reached those)"
        # If all are new, the reply names them below, and the earlier run has little to do with this one.
        if self.remaining or not self.new:
            for label, failures in (("new", self.new), ("gone", self.gone)):
                if names := names_of(failures, room // 3):
                    text += f"; {label}: {names}"
        return shorten(text, room)


def _test_file(failure: Failure) -> str:
    """The test file among the frames. Two files can have tests of one name, and not all headings say which."""
    places = (place_in(failure.lines[at]).rpartition(":")[0] for at in failure.trail)
    return next((file for file in places if _TEST_FILE.search(file)), "")


def _identities(earlier: list[Failure], current: list[Failure]) -> Identity:
    fileless = {failure.name for failure in [*earlier, *current] if failure.name and not _test_file(failure)}

    def identity(failure: Failure) -> object:
        if not failure.name:
            # An edit moves the findings below it, so a finding goes by its file and message.
            return _LINE_IN_FILE.sub("", failure.place), failure.message
        return failure.name, "" if failure.name in fileless else _test_file(failure)

    return identity


def _without(failures: list[Failure], others: list[Failure], identity: Identity) -> list[Failure]:
    """The failures that `others` lacks. Of several with one identity, those at a new place are taken."""
    unmatched = Counter(map(identity, others))
    places = {(identity(failure), failure.place) for failure in others}
    left = set()
    for failure in sorted(failures, key=lambda failure: (identity(failure), failure.place) not in places):
        unmatched[identity(failure)] -= 1
        if unmatched[identity(failure)] < 0:
            left.add(id(failure))
    return [failure for failure in failures if id(failure) in left]


def compare(
    earlier_id: str, earlier: list[Failure], current: list[Failure], printed: Iterable[str]
) -> Comparison:
    """`printed` has the current run's lines."""
    identity = _identities(earlier, current)
    gone, new = _without(earlier, current, identity), _without(current, earlier, identity)
    said = {(failure.name, failure.message) for failure in [*earlier, *new]}
    changed = [failure for failure in current if failure.name and (failure.name, failure.message) not in said]
    remaining = len(current) - len(new)
    is_doubtful = bool(gone and current) and (not remaining or any(map(_STOPPED_EARLY.search, printed)))
    return Comparison(earlier_id, gone, new, changed, remaining, is_doubtful)
