"""Scores each line of a log: by the model's estimate that it says why the run failed, and then by rules.

The model is the decision trees in weights.json, which scripts/fit_ranker.py writes. Its probabilities add up
to 1 over a run's lines. A rule raises a line to a minimum score on that scale, for a reason that the model
doesn't know, such as a match for the intent.
"""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import compress, groupby, islice
from pathlib import Path
from sys import byteorder

import msgspec

from ctxboxd.digest.log.features import Features, features_of
from ctxboxd.digest.log.sampling import RARE, Log, LogLine, varied
from ctxboxd.digest.prefixes import task_of
from ctxboxd.digest.severity import ERROR, FATAL, LABELLED, TROUBLE, WARNING, reports_a_pass

# The minimum scores that rules give.
_INTENT, ESSENTIAL, NOTABLE = 2.0, 0.1, 0.02

# A line's score is mixed with its neighbours' in this proportion.
_SMOOTHING = 0.5
# A score is multiplied by these if the line's text has a better copy, says nothing, or is routine.
_REPEATED_FACTOR, _EMPTY_FACTOR, _ROUTINE_FACTOR = 0.1, 0.05, 0.5
_NEGLIGIBLE = 1e-5
_FLOOD_LINES = 500
_RULER = re.compile(r"[\W\d_]{20,}")

_COUNT = re.compile(r"(?i)\d (?:pass|fail|error)|\b(?:pass|fail)\w*:? +\d")
_FEW = 5
_CLOSING_LINES = 6
_SMALL_STREAM_BYTES = 500
# A context says how many lines above a line, and how many below it, are boosted with it.
_ALONE, _NEIGHBOURS, _LEAD_IN = (0, 0), (1, 2), (3, 0)
# Details mostly follow an error, and come before a verdict such as FAIL.
_AROUND_ERROR, _AROUND_VERDICT = (4, 8), (8, 4)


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
        is_at_most = b"\1" * (at_most + 1) + bytes(255 - at_most)
        lanes[byteorder == "big" :: 2] = columns[weights.features[feature]].translate(is_at_most)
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


class ScoredLog:
    def __init__(self, log: Log, features: Features, probabilities: list[float]) -> None:
        self.log = log
        self.name = log.stream.name
        self.features = features
        self.index_of = {line.number: index for index, line in enumerate(log.lines)}
        # The model's probability that each line says why the run failed. Rules change only the scores.
        self.probabilities = probabilities
        self.scores = _initial_scores(log, probabilities)
        # By line number, the heading of each line that is part of a failure.
        self.failure_headings: dict[int, int] = {}

    def having(self, feature: str) -> list[LogLine]:
        """Returns the lines for which this feature isn't 0."""
        return list(compress(self.log.lines, self.features[feature]))

    def raise_to(self, minimum: float, numbers: Iterable[int]) -> None:
        """Gives the lines with these numbers a score of at least `minimum`."""
        for number in numbers:
            if (index := self.index_of.get(number)) is not None:
                self.scores[index] = max(self.scores[index], minimum)

    def drop(self, is_unwanted: Callable[[LogLine], bool]) -> None:
        """Sets the score of each unwanted line to 0."""
        pairs = zip(self.log.lines, self.scores, strict=True)
        self.scores = [0.0 if is_unwanted(line) else score for line, score in pairs]


def score_logs(logs: list[Log]) -> list[ScoredLog]:
    """Scores a run's logs together, since the reason for its failure may be in either."""
    described = [(log, features_of(log)) for log in logs if log.lines]
    logits = [logit for _, features in described for logit in logits_of(features, shipped_weights())]
    # The softmax function turns them into probabilities that add up to 1.
    highest = max(logits, default=0)
    odds = [math.exp(logit - highest) for logit in logits]
    total = sum(odds)
    remaining = (value / total for value in odds)
    return [ScoredLog(log, features, list(islice(remaining, len(log.lines)))) for log, features in described]


def _initial_scores(log: Log, probabilities: list[float]) -> list[float]:
    """Smooths the probabilities so that neighbours are shown together, and lowers lines that add little."""
    padded = [0.0, 0.0, *probabilities, 0.0, 0.0]
    around = zip(padded, padded[1:], padded[3:], padded[4:], strict=False)
    scores = [
        own + _SMOOTHING * ((far_above + 2 * above + 2 * below + far_below) / 6 - own)
        for own, (far_above, above, below, far_below) in zip(probabilities, around, strict=True)
    ]
    seen: Counter[str] = Counter()
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        line = log.lines[index]
        text = line.text.strip()
        scores[index] *= _REPEATED_FACTOR ** min(seen[text], 9)
        if len(text) > 3:
            seen[text] += 1
        if scores[index] > _NEGLIGIBLE and (reports_a_pass(text) or _RULER.fullmatch(text)):
            scores[index] *= _EMPTY_FACTOR
        elif not line.level and line.repeats > max(_FLOOD_LINES, log.stream.lines * 0.8):
            # Where nearly every line is the same, a few of them say as much as a page.
            scores[index] *= _EMPTY_FACTOR / 5
        elif not line.level and line.repeats > 5 * RARE:
            scores[index] *= _ROUTINE_FACTOR
    return scores


def is_rare_error(line: LogLine) -> bool:
    return line.level >= ERROR and line.repeats <= RARE


def _is_warning_or_worse(line: LogLine) -> bool:
    # The levels between these are of lines that only mention a failure, as the name of a test may.
    return line.level >= ERROR or line.level in (WARNING, WARNING + LABELLED, TROUBLE, TROUBLE + LABELLED)


def ends_in_failure(scored: ScoredLog) -> bool:
    """Whether the closing lines count errors or failures."""
    closing = scored.log.lines[-_CLOSING_LINES:][0].number
    counts = scored.having("failure_count")
    return any(line.number >= closing and line.level >= TROUBLE and line.repeats <= RARE for line in counts)


def boost_for_any_run(scored: ScoredLog) -> None:
    """Boosts the matches for the intent, the last line, all of a tiny stream, and a few fatal lines."""
    lines = scored.log.lines
    for rank, line in enumerate(scored.log.relevant):
        _boost(scored, line, _INTENT / (1 + rank) ** 2, _AROUND_ERROR if rank < 3 else _ALONE)
    last = next((line for line in reversed(lines[-3:]) if not _RULER.fullmatch(line.text)), lines[-1])
    _boost(scored, last, ESSENTIAL)
    # Each task has a summary of its own: its last counts, or else its last line.
    for _, own in groupby(lines if scored.log.stream.numbers else [], lambda line: task_of(line.prefix)):
        closing = list(own)[-2 * _CLOSING_LINES :]
        counts = [line.number for line in closing if _COUNT.search(line.text[:200])]
        scored.raise_to(NOTABLE, counts[-2:] or [closing[-1].number])
    # A few lines on stderr beside a long stdout are usually the point.
    if scored.log.stream.size <= _SMALL_STREAM_BYTES:
        scored.raise_to(NOTABLE, (line.number for line in lines))
    fatal = varied([line for line in lines if line.level >= FATAL + LABELLED and line.repeats <= RARE], 1)
    if len(fatal) <= _FEW:
        scored.raise_to(ESSENTIAL, (line.number for line in fatal))


def boost_for_failure(scored: ScoredLog) -> None:
    """Boosts the command that failed, the counts of failures, bad exits, verdicts and anomalies."""
    likeliest_reason = scored.log.lines[scored.probabilities.index(max(scored.probabilities))]
    commands = [line for line in scored.having("command") if line.number < likeliest_reason.number]
    for line in [*commands[-1:], *scored.having("failure_count")[-2:]]:
        _boost(scored, line, NOTABLE / 2)
    # What a command printed last before it failed is often why.
    exits = scored.having("bad_exit")
    for line in exits if len(exits) <= _FEW else exits[-2:]:
        _boost(scored, line, NOTABLE / 2, _LEAD_IN)
    # Where only a few lines say FAIL, the reader wants each, whatever the model prefers.
    verdicts = [line for line in scored.having("verdict") if line.level > ERROR]
    if len(verdicts) <= _FEW:
        for line in verdicts:
            _boost(scored, line, 2 * NOTABLE, _AROUND_VERDICT)
    _boost_anomalies(scored, 3)


def boost_other_errors(scored: ScoredLog, is_known: Callable[[LogLine], bool]) -> None:
    """Boosts the last errors that belong to no known failure, such as the crash of the runner itself."""
    summaries = {line.number for feature in ("verdict", "failure_count") for line in scored.having(feature)}
    errors = [line for line in scored.log.lines if line.level > ERROR and line.number not in summaries]
    for line in varied([line for line in reversed(errors) if not is_known(line)], 1)[:3]:
        _boost(scored, line, 2 * NOTABLE, _NEIGHBOURS)


def boost_for_success(scored: ScoredLog) -> None:
    """Boosts the closing summary, the most urgent warnings and errors, and anomalies."""
    lines = scored.log.lines
    for line in reversed(lines[-_CLOSING_LINES:-1]):
        if line.repeats > 10 or scored.features["tick"][scored.index_of[line.number]]:
            break
        _boost(scored, line, NOTABLE)
    severe = sorted(filter(_is_warning_or_worse, lines), key=lambda line: -line.urgency)
    for rank, line in enumerate(varied(severe, 1)[:8]):
        minimum, context = (ESSENTIAL, _AROUND_ERROR) if is_rare_error(line) else (NOTABLE, _NEIGHBOURS)
        _boost(scored, line, minimum / (1 + rank / 3), context)
    _boost_anomalies(scored, 4)


def _boost_anomalies(scored: ScoredLog, count: int) -> None:
    # A rare line stands out only in a log that is mostly routine.
    if sum(line.repeats <= RARE for line in scored.log.samples) * 10 < scored.log.stream.lines:
        for rank, line in enumerate(scored.log.anomalies[:count]):
            _boost(scored, line, NOTABLE / (1 + rank / 2))


def _boost(scored: ScoredLog, line: LogLine, minimum: float, context: tuple[int, int] = _ALONE) -> None:
    """Raises the line's score to `minimum`, and its context's to less, up to where routine lines resume."""
    if (centre := scored.index_of.get(line.number)) is None:
        return
    scored.raise_to(minimum, [line.number])
    lines = scored.log.lines
    indents = scored.features["indent"]
    above, below = context
    for step, count in ((-1, above), (1, below)):
        for distance in range(1, count + 1):
            i = centre + step * distance
            if not 0 <= i < len(lines) or abs(lines[i].number - line.number) > 2 * distance + 1:
                break
            is_routine = lines[i].repeats > max(6, 3 * line.repeats) and indents[i] <= indents[centre]
            # However routine, the line just before an error often says what was being worked on.
            leads_to_error = i == centre - 1 and is_rare_error(line)
            if (is_routine or reports_a_pass(lines[i].text)) and not leads_to_error:
                break
            scored.raise_to(min(minimum, ESSENTIAL) / (2 + distance), [lines[i].number])
