"""Puts scored chunks in their final order. No I/O.

An exact phrase comes first. Source comes before tests and docs, and docs before release notes, unless the query asks
for those. Many files come before many parts of one.
"""

import re
from collections import Counter
from functools import cache, lru_cache
from typing import Literal, NamedTuple

Role = Literal["source", "test", "docs", "example", "generated"]

_GENERATED = re.compile(
    r"(?i)(?:^|/)(?:vendor|third_party|dist|locales?|i18n)/|\.min\.\w+$|[._]pb2?\.\w+$|[._]generated\.|\.(?:lock|map|po|snap)$"
    r"|(?:^|/)(?:package-lock\.json|go\.sum|searchindex\.js)$"
)
# A folder called `test` deep inside a package is usually a library for writing tests.
_TEST = re.compile(
    r"(?i:(?:^|/)(?:tests|__tests__|testsuite|testdata|specs|e2e|fixtures|benches|[\w-]+[._-]tests?)/)"
    r"|(?i:(?:^|(?:^|/)src/|^(?:packages|crates|modules)/[^/]+/)(?:test|testing|spec|t)/)"
    r"|(?:^|/)(?:test_[^/]*|conftest\.py|tests\.\w+)$|[._-](?:tests?|spec)\.\w+$|[a-z0-9](?:Tests?|TestCase|Spec|IT)\.\w+$"
)
_EXAMPLE = re.compile(
    r"(?i)(?:^|(?:^|/)(?:packages|crates|docs?)/(?:[^/]+/)?|^[^/]+/)(?:examples?|samples?|demos?|benchmarks?)/"
)
_DOCS = re.compile(r"(?i)(?:^|/)(?:docs?|documentation|website)/")
_RELEASE_NOTES = re.compile(
    r"(?i:(?:^|/)(?:change-?log|changes|whats-?new|releases|release[-_]?(?:notes|log)|relnotes)(?:[-_./]|$))"
    r"|(?i:(?:^|/)release[-_/]v?\d)|(?:^|/)(?:NEWS|HISTORY)\b"
)
_ASKS_FOR_RELEASE_NOTES = re.compile(
    r"(?i)\b(?:change(?:s|d|log| log)|releas|version|deprecat|news|history|new in|what.{1,3} new|v?\d+\.\d)"
)
# Settings, build files and headers. They name much of what the source does, but do little of it.
_DECLARATIVE = re.compile(
    r"(?i)\.(?:h|hh|hpp|hxx|pyi|d\.ts|ya?ml|toml|ini|cfg|conf|mk|cmake|gradle)$"
    r"|(?:^|/)(?:(?:gnu)?makefile[.\w]*|cmakelists\.txt|configure)$"
)
_ASKS_FOR: dict[Role, re.Pattern[str]] = {
    "test": re.compile(
        r"(?i)^\W*(?:(?:unit|the|a|which|where (?:is|are)(?: the)?) )*(?:tests?|specs?|fixtures?)\b"
        r"|\b(?:tests?|specs?|tested)\W*$"
        r"|\b(?:tests?|specs?) (?:for|of|that|covering|cases?)\b|\btest_\w|\b(?-i:Test[A-Z]|[A-Z]\w+Test\b)"
    ),
    "docs": re.compile(
        r"(?i)\b(?:docs|documentation|readme|guide|tutorial|manual|change ?log|release notes)\b"
        r"|^\W*how (?:do|can|should) (?:i|we|you)\b|^\W*how to\b"
    ),
    "example": re.compile(r"(?i)\b(?:examples?|samples?|demos?|benchmarks?)\b"),
}


@lru_cache(1 << 14)
def role_of(name: str, is_code: bool) -> Role:
    """Returns what a file is for, judging by its path."""
    if _GENERATED.search(name):
        return "generated"
    if _DOCS.search(name) and not is_code:
        return "docs"
    if _TEST.search(name):
        return "test"
    if _EXAMPLE.search(name):
        return "example"
    return "source" if is_code and not _DOCS.search(name) else "docs"


# The score of each chunk, by its id.
Scores = dict[int, float]

_ROLE_WEIGHTS: dict[Role, float] = {"source": 1.0, "test": 0.5, "docs": 0.6, "example": 0.55, "generated": 0.4}
# When a query asks for one role, such as tests, this is the factor for the others.
_NOT_ASKED_FOR = 0.8
# If a smaller share of its documents is code, an index is a manual with a few scripts, and roles don't count.
MIN_CODE_SHARE = 0.1
_RELEASE_NOTES_WEIGHT, _DECLARATIVE_WEIGHT = 0.7, 0.8
# The factor for each further hit in one file.
_REPEAT_IN_CODE, _REPEAT_IN_PROSE = 0.5, 0.9


class ChunkOrigin(NamedTuple):
    document: int
    name: str
    is_code: bool
    size: int
    # None for a text or a page, since somebody chose to index that very one.
    role: Role | None
    # Whether the chunk has the query word for word.
    is_verbatim: bool = False


def best_first(scores: Scores) -> Scores:
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _role_weights(query: str) -> dict[Role | None, float]:
    asked = {role for role, pattern in _ASKS_FOR.items() if pattern.search(query[:2000])}
    others = _NOT_ASKED_FOR if asked else 1
    return {role: 1 if role in asked else weight * others for role, weight in _ROLE_WEIGHTS.items()}


def final_order(scores: Scores, origins: dict[int, ChunkOrigin], query: str, code_share: float) -> Scores:
    """Returns the final scores, best first and falling from 1."""
    has_source = any(origin.role == "source" for origin in origins.values())
    weights = _role_weights(query) if has_source and code_share >= MIN_CODE_SHARE else {}
    notes_weight = 1 if _ASKS_FOR_RELEASE_NOTES.search(query[:2000]) else _RELEASE_NOTES_WEIGHT
    # A name's definition may well be in a header.
    declarative_weight = 1 if len(query.split()) <= 2 else _DECLARATIVE_WEIGHT

    @cache
    def weight(origin: ChunkOrigin) -> float:
        if origin.role is None:
            return 1
        by_role = weights.get(origin.role, 1)
        if not origin.is_code:
            return by_role * notes_weight if _RELEASE_NOTES.search(origin.name) else by_role
        if origin.role == "generated":
            # This holds in a manual too, whose search script has every word of it.
            return min(by_role, _ROLE_WEIGHTS["generated"])
        return by_role * declarative_weight if _DECLARATIVE.search(origin.name) else by_role

    hits_in = Counter[str]()
    final = {}
    for chunk, score in best_first(scores).items():
        if origin := origins.get(chunk):
            repeat = _REPEAT_IN_CODE if origin.is_code else _REPEAT_IN_PROSE
            final[chunk] = score * weight(origin) * repeat ** min(hits_in[origin.name], 3)
            hits_in[origin.name] += 1
    lead = max(final.values(), default=1)
    final |= {chunk: lead + score for chunk, score in final.items() if origins[chunk].is_verbatim}
    best = max(final.values(), default=1) or 1
    return {chunk: score / best for chunk, score in best_first(final).items()}
