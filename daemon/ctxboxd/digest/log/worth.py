"""What each line of a log is worth to the reader. All that says why a run failed is worth 1 together."""

import re
from collections import Counter

from ctxboxd.digest.log.lines import RARE, Log
from ctxboxd.digest.severity import reports_a_pass

_SHARED_WITH_NEIGHBOURS = 0.5
# What is left of a line's worth if its text was shown already, if it says nothing, and if it is routine.
_REPEATED, _EMPTY, _ROUTINE = 0.1, 0.05, 0.5
_NEGLIGIBLE, _FLOOD = 1e-5, 500
_BARE_RULE = re.compile(r"[\W\d_]{20,}")


def is_bare_rule(text: str) -> bool:
    return bool(_BARE_RULE.fullmatch(text))


def spread(log: Log, shares: list[float]) -> list[float]:
    """The model's shares, evened out so that blocks come whole, and lowered for lines that add little."""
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
