"""Ranks chunks by BM25 over stems and over trigrams, fused by weighted reciprocal rank. Call this from a thread."""

import difflib
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import apsw
import msgspec

from ctxboxd.knowledge.query import Query, any_of, parse_query, phrase
from ctxboxd.knowledge.store import column
from ctxboxd.knowledge.words import IRREGULAR_FORMS, STOP_WORDS, one_edit_away, words_in

# The weights are for the heading, the body and the file's name.
_STEM_SCORE = "bm25(stems, 5.0, 1.0, 1.0)"
_RRF_K = 20
_NEIGHBOUR_WEIGHT, _FEEDBACK_WEIGHT = 0.25, 0.35
_FEEDBACK_CHUNKS, _FEEDBACK_WORDS, _FEEDBACK_FROM = 4, 10, 5
_PARTIAL_WEIGHT, _WHOLE_WORD_WEIGHT = 1.0, 0.2
# Scoring costs microseconds a chunk, so past this many only chunks with a rarer term are scored.
_MOST_SCORED = 4000
_DEPTH = 100

Scores = dict[int, float]


class Ranking(NamedTuple):
    # Chunk ids, best first, with scores that fall from 1.
    scores: Scores
    # What to look for in a hit's text.
    terms: list[str]
    corrections: dict[str, str]
    # Whether the query is a name or a fragment of one, where only the letters count.
    is_literal: bool


class Searcher:
    """Ranks chunks over one connection, and remembers term frequencies until the store changes."""

    def __init__(self, db: apsw.Connection) -> None:
        self.db = db
        self._version = -1
        self._frequencies: dict[str, int] = {}
        self._total = 0
        self._within = ""
        self._tokenizer = db.fts5_tokenizer("porter", ["unicode61", "remove_diacritics", "2"])
        self._forms = {self._stem(form): group for group in IRREGULAR_FORMS for form in group}

    def _stem(self, word: str) -> str:
        tokens = self._tokenizer(word.encode(), apsw.FTS5_TOKENIZE_QUERY, None)
        return "".join(str(token[-1]) for token in tokens)

    def rank(self, text: str, documents: list[int] | None, limit: int) -> Ranking:
        if (version := self.db.pragma("data_version")) != self._version or len(self._frequencies) > 50_000:
            self._version, self._frequencies = version, {}
            self._total = self.db.execute("SELECT count(*) FROM chunks").get
        listed = ",".join(map(str, documents or ()))
        self._within = (
            "" if documents is None else f"AND +rowid IN (SELECT id FROM chunks WHERE document IN ({listed}))"
        )
        query, depth = parse_query(text), max(_DEPTH, 3 * limit)

        unknown = [word for word in query.words if not self._chunks_with(word) and not self._variants(word)]
        partial = [word for word in unknown if len(word) >= 3 and self._is_fragment(word)]
        corrections = {
            word: fixed for word in unknown[:6] if word not in partial and (fixed := self._correct(word))
        }
        words = [corrections.get(word, word) for word in query.words]
        words += [form for word in words for form in self._variants(word)]
        by_stem = self._by_stem(query, words, [word for word in unknown if len(word) == 2], depth)

        lists = [(1.0, by_stem)]
        if partial:
            weight = _PARTIAL_WEIGHT * min(1.0, 2 * len(partial) / len(query.words))
            lists.append((weight, self._top("trigrams", [*map(phrase, partial)], depth)))
        elif len(by_stem) < limit and (long := [word for word in query.words if len(word) >= 3]):
            lists.append((_WHOLE_WORD_WEIGHT, self._top("trigrams", [*map(phrase, long)], depth)))
        is_literal = bool(partial) or (len(text.split()) == 1 and bool(query.identifiers))
        terms = [*words, *(self._stem(word) for word in words), *query.unspaced]
        return Ranking(_fuse(lists), list(dict.fromkeys(filter(None, terms))), corrections, is_literal)

    def _by_stem(self, query: Query, words: list[str], prefixes: list[str], depth: int) -> Scores:
        distinct = {self._stem(word): phrase(word) for word in words}
        phrases = [*distinct.values(), *(phrase(*parts) for parts in query.identifiers)]
        phrases += [phrase(pair) if len(pair) > 1 else f"{phrase(pair)}*" for pair in query.unspaced]
        phrases += [f"{phrase(prefix)}*" for prefix in prefixes]
        scores = self._pruned(phrases, depth)
        if len(scores) > 1 and query.neighbours:
            pairs = [
                phrase(*two) for two in query.neighbours if min(map(self._chunks_with, two)) <= _MOST_SCORED
            ]
            scores = _blend(scores, self._top("stems", pairs, depth), _NEIGHBOUR_WEIGHT)
        if len(query.words) >= _FEEDBACK_FROM and len(scores) > _FEEDBACK_CHUNKS:
            related = self._pruned(self._feedback(scores), 3 * depth)
            weight = _FEEDBACK_WEIGHT * max(scores.values()) / max(related.values(), default=1)
            scores = _blend(scores, related, weight)
        return scores

    def _feedback(self, scores: Scores) -> list[str]:
        """Returns words that the best hits share, since a long question's other answers tend to use them too."""
        weights: defaultdict[str, float] = defaultdict(float)
        holders: Counter[str] = Counter()
        for chunk in list(scores)[:_FEEDBACK_CHUNKS]:
            text = self.db.execute("SELECT text FROM chunks WHERE id = ?", (chunk,)).get
            words = words_in(text.lower())
            counts = Counter(word for word in words if len(word) > 3 and word not in STOP_WORDS)
            holders.update(counts.keys())
            for word, count in counts.items():
                weights[word] += count / (counts.total() + 20)
        shared = [word for word in weights if holders[word] > 1]
        shared = sorted(shared, key=lambda word: -weights[word])[: 2 * _FEEDBACK_WORDS]
        shared.sort(key=lambda word: -weights[word] * math.log(self._total / (self._chunks_with(word) or 1)))
        return list({self._stem(word): phrase(word) for word in shared[:_FEEDBACK_WORDS]}.values())

    def _pruned(self, phrases: list[str], depth: int) -> Scores:
        present = sorted(filter(self._frequency, dict.fromkeys(phrases)), key=self._frequency)
        rare, total = present[:1], sum(map(self._frequency, present[:1]))
        for item in present[1:]:
            if (total := total + self._frequency(item)) > _MOST_SCORED and self._total > _MOST_SCORED:
                break
            rare.append(item)
        if not (common := present[len(rare) :]):
            return self._top("stems", rare, depth)
        scores = self._top("stems", [f"{any_of(rare)} AND {any_of(common)}"], depth)
        if len(scores) < depth or len(rare) > 1:
            scores = self._top("stems", rare, depth) | scores
        return best_first(scores)

    def _top(self, table: str, phrases: list[str], depth: int) -> Scores:
        if not phrases:
            return {}
        score = _STEM_SCORE if table == "stems" else f"bm25({table})"
        # Of a word that is nearly everywhere, the newest chunks are scored.
        matching = f"""SELECT rowid, -{score} AS score FROM {table}
            WHERE {table} MATCH ? {self._within} ORDER BY rowid DESC LIMIT ?"""
        best = f"SELECT * FROM ({matching}) ORDER BY score DESC, 1 LIMIT ?"
        return dict(self.db.execute(best, (any_of(phrases), 4 * _MOST_SCORED, depth)))

    def _frequency(self, item: str) -> int:
        if item not in self._frequencies:
            query = "SELECT count(*) FROM stems WHERE stems MATCH ?"
            self._frequencies[item] = self.db.execute(query, (item,)).get
        return self._frequencies[item]

    def _chunks_with(self, word: str) -> int:
        return self._frequency(phrase(word))

    def _variants(self, word: str) -> list[str]:
        stem = self._stem(word)
        return [
            form for form in self._forms.get(stem, ()) if self._stem(form) != stem and self._chunks_with(form)
        ]

    def _is_fragment(self, word: str) -> bool:
        return bool(column(self.db, "SELECT 1 FROM trigrams WHERE trigrams MATCH ? LIMIT 1", phrase(word)))

    def _correct(self, word: str) -> str | None:
        if not 4 <= len(word) <= 30 or not word.isalpha():
            return None
        edits = msgspec.json.encode(list(one_edit_away(word))).decode()
        near = column(self.db, "SELECT word FROM words WHERE word IN (SELECT value FROM json_each(?))", edits)
        if not near and len(word) >= 7:
            query = """SELECT word FROM words WHERE word >= ?1 AND word < ?1 || char(1114111)
                AND abs(length(word) - ?2) <= 2 LIMIT 3000"""
            near = difflib.get_close_matches(
                word, column(self.db, query, word[:2], len(word)), n=1, cutoff=0.8
            )
        return max(filter(self._chunks_with, near), key=self._chunks_with, default=None)


def best_first(scores: Scores) -> Scores:
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _blend(scores: Scores, bonus: Scores, weight: float) -> Scores:
    return best_first({chunk: score + weight * bonus.get(chunk, 0) for chunk, score in scores.items()})


def _fuse(lists: list[tuple[float, Scores]]) -> Scores:
    filled = [(weight, scores) for weight, scores in lists if scores]
    fused: Scores = filled[0][1] if len(filled) == 1 else {}
    for weight, scores in filled if len(filled) > 1 else ():
        for rank, chunk in enumerate(scores):
            fused[chunk] = fused.get(chunk, 0) + weight / (_RRF_K + rank)
    best = max(fused.values(), default=1) or 1
    return {chunk: score / best for chunk, score in best_first(fused).items()}
