"""Compares a run's failures with those of the same script's last run."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxboxd.digest.failures.describe import names_of
from ctxboxd.digest.failures.failure import Failure, location_in
from ctxboxd.support.text import shorten

# An identity returns the key by which a failure is recognised from one run to the next.
_Identity = Callable[[Failure], object]

_LINE_IN_FILE = re.compile(r"[:(]\[?\d.*")
_TEST_FILE = re.compile(r"(?<!conf)(?:test|spec)[^/]*$")
_STOPPED_EARLY = re.compile(
    r"\[(?:build|setup) failed\]|^panic: |Interrupted: |stopping after \d|could not compile|suite failed to run"
)


class RunComparison(NamedTuple):
    """How a run's failures differ from those of the same script's last run."""

    earlier_id: str
    gone: list[Failure]
    new: list[Failure]
    # The tests that failed both times, but now say something else.
    changed: list[Failure]
    # How many failed both times.
    remaining: int
    # Whether the run may have stopped before it reached the failures that are gone.
    may_be_cut_short: bool

    def line(self, max_bytes: int) -> str:
        """Returns a line such as "since run:1: 2 gone, 1 new", with as many names as fit."""
        text = f"since {self.earlier_id}: {len(self.gone):,} gone, {len(self.new):,} new"
        if self.changed:
            text += f", {len(self.changed):,} with another message"
        if self.may_be_cut_short:
            text += " (the run may have stopped before it reached those)"
        # If all are new, the reply names them below, and the earlier run has little to do with this one.
        if self.remaining or not self.new:
            for label, failures in (("new", self.new), ("gone", self.gone)):
                if names := names_of(failures, max_bytes // 3):
                    text += f"; {label}: {names}"
        return shorten(text, max_bytes)


def _test_file(failure: Failure) -> str:
    """Returns the test file among the frames. Two files can have tests of one name, and few headings say which."""
    locations = (location_in(failure.lines[i]).rpartition(":")[0] for i in failure.trace)
    return next((file for file in locations if _TEST_FILE.search(file)), "")


def _identities(earlier: list[Failure], current: list[Failure]) -> _Identity:
    """Returns the identity for these two runs. A test's file is part of it only if both runs give that."""
    fileless = {failure.name for failure in [*earlier, *current] if failure.name and not _test_file(failure)}

    def identity(failure: Failure) -> object:
        if not failure.name:
            # An edit moves the findings below it, so a finding goes by its file and message.
            return _LINE_IN_FILE.sub("", failure.location), failure.message
        return failure.name, "" if failure.name in fileless else _test_file(failure)

    return identity


def _without(failures: list[Failure], others: list[Failure], identity: _Identity) -> list[Failure]:
    """Returns the failures that `others` lacks. Of several with one identity, those at a new location are taken."""
    unmatched = Counter(map(identity, others))
    locations = {(identity(failure), failure.location) for failure in others}
    left = set()
    for failure in sorted(failures, key=lambda failure: (identity(failure), failure.location) not in locations):
        unmatched[identity(failure)] -= 1
        if unmatched[identity(failure)] < 0:
            left.add(id(failure))
    return [failure for failure in failures if id(failure) in left]


def compare(earlier_id: str, earlier: list[Failure], current: list[Failure], printed: Iterable[str]) -> RunComparison:
    """Says which failures are gone, new or changed. `printed` has the current run's lines."""
    identity = _identities(earlier, current)
    gone, new = _without(earlier, current, identity), _without(current, earlier, identity)
    known_messages = {(failure.name, failure.message) for failure in [*earlier, *new]}
    changed = [failure for failure in current if failure.name and (failure.name, failure.message) not in known_messages]
    remaining = len(current) - len(new)
    may_be_cut_short = bool(gone and current) and (not remaining or any(map(_STOPPED_EARLY.search, printed)))
    return RunComparison(earlier_id, gone, new, changed, remaining, may_be_cut_short)
