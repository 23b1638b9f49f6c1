"""Tells which hits have too little of the query to be an answer. Call this from a thread."""

import math
from typing import NamedTuple

from ctxboxd.index.full_text import FullTextTable
from ctxboxd.index.rerank import ChunkOrigin, Scores

# A hit is weak if it has less than this share of the query's terms, each weighted by its rarity. It needs the second
# share if the model finds it unrelated to the query, and none if the model finds it close.
_MIN_COVERAGE, _MIN_COVERAGE_IF_UNRELATED = 0.5, 0.75
_UNRELATED, _CLOSE = 0.25, 0.42
# However long a query is, it weighs no more than this many words that no text has.
_MAX_QUERY_WEIGHT = 2
# The credit for a term that is only elsewhere in the file of code, or is a guess at a typo.
PARTIAL_CREDIT = 0.5
_ROUNDING = 1e-9


class Term(NamedTuple):
    """One word of a query."""

    # The FTS5 phrases that count as this word.
    spellings: list[str]
    # The share of its weight that a chunk earns by having it.
    credit: float = 1
    # Its length in words. Pairs of unspaced characters overlap, so each is less than one.
    length: float = 1

    def weight(self, chunks: FullTextTable) -> float:
        """Returns its inverse document frequency, in the form that stays positive in the smallest index."""
        frequency = max(map(chunks.frequency, self.spellings), default=0)
        return self.length * math.log((chunks.row_count + 1) / (frequency + 0.5))


def weak_among(
    hits: dict[int, ChunkOrigin], terms: list[Term], similarities: Scores, chunks: FullTextTable, files: FullTextTable
) -> set[int]:
    """Returns the ids of the hits that have little of the terms, and aren't close to the query in meaning."""
    weighted = [(term.weight(chunks), term) for term in terms]
    remaining = sum(weight for weight, _ in weighted)
    total = min(remaining, _MAX_QUERY_WEIGHT * Term([]).weight(chunks))
    # The weight that each chunk still needs. One that has enough, or can't get it, isn't looked at again.
    lacking = {}
    for chunk in hits:
        similarity = similarities.get(chunk, _UNRELATED)
        if total and similarity < _CLOSE:
            lacking[chunk] = total * (_MIN_COVERAGE_IF_UNRELATED if similarity < _UNRELATED else _MIN_COVERAGE)
    weak = set()
    for weight, term in sorted(weighted, reverse=True):
        if not lacking:
            break
        in_chunk = chunks.having(term.spellings, lacking)
        code = {hits[chunk].document for chunk in lacking.keys() - in_chunk if hits[chunk].is_code}
        in_file = files.having(term.spellings, code)
        for chunk in lacking:
            if chunk in in_chunk:
                lacking[chunk] -= weight * term.credit
            elif hits[chunk].document in in_file:
                lacking[chunk] -= weight * term.credit * PARTIAL_CREDIT
        remaining -= weight
        weak |= {chunk for chunk, rest in lacking.items() if rest > remaining + _ROUNDING}
        lacking = {chunk: rest for chunk, rest in lacking.items() if rest > _ROUNDING and chunk not in weak}
    return weak
