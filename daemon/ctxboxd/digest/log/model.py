"""Scores lines with the decision trees in weights.json, which scripts/fit_ranker.py writes."""

import math
from array import array
from functools import cache
from pathlib import Path
from sys import byteorder

import msgspec

from ctxboxd.digest.log.features import Features


class Split(msgspec.Struct, array_like=True):
    """A branch of a decision tree. A leaf is a whole number, which it adds to a line's score."""

    # `feature` is an index into the weights' `features`. Lines whose value is `at_most` or less go to `then`.
    feature: int
    at_most: int
    then: "Split | int"
    otherwise: "Split | int"


class Weights(msgspec.Struct):
    """The fitted model, as weights.json holds it."""

    features: list[str]
    # The sums of two lines' leaves differ by this much if one is e times as likely to be the reason.
    unit: int
    trees: list[Split | int]


# An upgrade replaces the file while the daemon runs, so it is read with the code that it belongs to.
_SHIPPED = Path(__file__).with_name("weights.json").read_bytes()


@cache
def shipped_weights() -> Weights:
    return msgspec.json.decode(_SHIPPED, type=Weights)


def logits_of(columns: Features, weights: Weights) -> list[float]:
    """Returns, for each line, the logarithm of how likely it is to say why a run failed, up to a constant.

    Walking each tree for each line would take Python most of a second. So a set of lines is one large
    integer, with a 16-bit lane for each line, and a tree takes a few dozen operations for all of them.
    The fitting script keeps every leaf at 0 or more, and their largest sum within a lane.
    """
    count = len(next(iter(columns.values())))

    @cache
    def lines_with(feature: int, at_most: int) -> int:
        lanes = bytearray(2 * count)
        lanes[byteorder == "big" :: 2] = columns[weights.features[feature]].translate(
            b"\1" * (at_most + 1) + bytes(255 - at_most)
        )
        return int.from_bytes(lanes, byteorder)

    def total(node: Split | int, lines: int) -> int:
        if isinstance(node, int):
            return lines * node
        if not lines:
            return 0
        below = lines & lines_with(node.feature, node.at_most)
        return total(node.then, below) + total(node.otherwise, lines ^ below)

    every_line = lines_with(0, 255)
    sums = sum(total(tree, every_line) for tree in weights.trees)
    return [score / weights.unit for score in array("H", sums.to_bytes(2 * count, byteorder))]


def softmax(logits: list[float]) -> list[float]:
    """Turns logits into probabilities that add up to 1."""
    highest = max(logits, default=0)
    odds = [math.exp(logit - highest) for logit in logits]
    total = sum(odds)
    return [value / total for value in odds]
