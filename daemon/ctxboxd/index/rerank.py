"""Puts scored chunks in their final order: source before tests and docs unless those are asked for, and many files
before many parts of one. No I/O."""

from collections import Counter
from typing import NamedTuple

from ctxboxd.index.code.roles import Role, roles_asked_for

Scores = dict[int, float]

_WEIGHTS: dict[Role, float] = {"source": 1.0, "test": 0.55, "docs": 0.6, "example": 0.55, "generated": 0.4}
_NOT_ASKED_FOR = 0.8
# With less code than this, an index is a manual that has a few scripts in it.
LEAST_CODE_SHARE = 0.1
# What each further hit in one file is worth, against the one before it.
_AGAIN_IN_CODE, _AGAIN_IN_PROSE = 0.5, 0.9


class Origin(NamedTuple):
    """The document that a chunk is from."""

    document: int
    name: str
    is_code: bool
    size: int
    # None for text and pages, which somebody chose one by one.
    role: Role | None


def best_first(scores: Scores) -> Scores:
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _weights(query: str) -> dict[Role | None, float]:
    asked = roles_asked_for(query)
    others = _NOT_ASKED_FOR if asked else 1
    return {role: 1 if role in asked else weight * others for role, weight in _WEIGHTS.items()}


def arranged(scores: Scores, origins: dict[int, Origin], query: str, code_share: float) -> Scores:
    """The scores fall from 1."""
    has_source = any(origin.role == "source" for origin in origins.values())
    weights = _weights(query) if has_source and code_share >= LEAST_CODE_SHARE else {}
    earlier, final = Counter[str](), {}
    for chunk, score in best_first(scores).items():
        if origin := origins.get(chunk):
            again = _AGAIN_IN_CODE if origin.is_code else _AGAIN_IN_PROSE
            final[chunk] = score * weights.get(origin.role, 1) * again ** min(earlier[origin.name], 3)
            earlier[origin.name] += 1
    best = max(final.values(), default=1) or 1
    return {chunk: score / best for chunk, score in best_first(final).items()}
