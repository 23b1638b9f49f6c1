"""Gives each line of a log its worth. The lines that say why a run failed are worth 1 in total."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress, islice

from ctxboxd.digest.log import model
from ctxboxd.digest.log.features import Features, features_of
from ctxboxd.digest.log.lines import RARE, Line, Log
from ctxboxd.digest.severity import reports_a_pass

_SHARED_WITH_NEIGHBOURS = 0.5
# What is left of a line's worth if its text was shown already, if it says nothing, and if it is routine.
_REPEATED, _EMPTY, _ROUTINE = 0.1, 0.05, 0.5
_NEGLIGIBLE, _FLOOD = 1e-5, 500
_BARE_RULE = re.compile(r"[\W\d_]{20,}")


class RankedLog:
    """A log with a worth for each of its lines."""

    def __init__(self, log: Log, features: Features, shares: list[float]) -> None:
        self.log = log
        self.name = log.stream.name
        self.features = features
        self.index_of = {line.number: index for index, line in enumerate(log.lines)}
        # Each line's share of the reason for a failure, and what it is worth in this reply.
        self.shares = shares
        self.worths = _spread(log, shares)
        # By line number, the heading of each line that is part of a failure.
        self.failure_headings: dict[int, int] = {}

    def having(self, trait: str) -> list[Line]:
        return list(compress(self.log.lines, self.features[trait]))

    def raise_to(self, floor: float, numbers: Iterable[int]) -> None:
        """Makes the lines with these numbers worth at least `floor`."""
        for number in numbers:
            if (index := self.index_of.get(number)) is not None:
                self.worths[index] = max(self.worths[index], floor)

    def drop(self, is_unwanted: Callable[[Line], bool]) -> None:
        pairs = zip(self.log.lines, self.worths, strict=True)
        self.worths = [0.0 if is_unwanted(line) else worth for line, worth in pairs]


def rank(logs: list[Log]) -> list[RankedLog]:
    """Scores a run's logs together, since the reason for its failure may be in either."""
    described = [(log, features_of(log)) for log in logs if log.lines]
    scores = [score for _, features in described for score in model.scores(features, model.shipped_weights())]
    shares = iter(model.shares(scores))
    return [RankedLog(log, features, list(islice(shares, len(log.lines)))) for log, features in described]


def is_bare_rule(text: str) -> bool:
    return bool(_BARE_RULE.fullmatch(text))


def _spread(log: Log, shares: list[float]) -> list[float]:
    """Evens out the model's shares so that neighbours are shown together, and lowers lines that add little."""
    padded = [0.0, 0.0, *shares, 0.0, 0.0]
    around = zip(padded, padded[1:], padded[3:], padded[4:], strict=False)
    worths = [
        own + _SHARED_WITH_NEIGHBOURS * ((far + 2 * near + 2 * next_ + after) / 6 - own)
        for own, (far, near, next_, after) in zip(shares, around, strict=True)
    ]
    seen: Counter[str] = Counter()
    for index in sorted(range(len(worths)), key=lambda index: -worths[index]):
        line = log.lines[index]
        text = line.text.strip()
        worths[index] *= _REPEATED ** min(seen[text], 9)
        seen[text] += len(text) > 3
        if worths[index] > _NEGLIGIBLE and (reports_a_pass(text) or is_bare_rule(text)):
            worths[index] *= _EMPTY
        elif not line.level and line.repeats > max(_FLOOD, log.stream.lines * 0.8):
            # Where nearly every line is the same, a few of them say as much as a page.
            worths[index] *= _EMPTY / 5
        elif line.repeats > 5 * RARE and not line.level:
            worths[index] *= _ROUTINE
    return worths
