"""Scores chunks by their words. Code is also scored by its whole file and by the names that it defines.

Call this from a thread.
"""

import difflib
from collections import Counter, defaultdict
from functools import cache
from itertools import islice
from typing import NamedTuple

import apsw

from ctxboxd.index.code.roles import role_of
from ctxboxd.index.headings import headed_by
from ctxboxd.index.indexing import short_name
from ctxboxd.index.matching import MOST_SCORED, Table
from ctxboxd.index.query import Query, parse_query, phrase
from ctxboxd.index.rerank import LEAST_CODE_SHARE, Origin, Scores, best_first
from ctxboxd.index.store import as_json, column
from ctxboxd.index.words import (
    IRREGULAR_FORMS,
    STOP_WORDS,
    definition_token,
    one_edit_away,
    spelling_token,
    symbol_token,
    words_in,
)

_RRF_K = 20
_NEIGHBOUR_WEIGHT, _FEEDBACK_WEIGHT = 0.25, 0.35
_FEEDBACK_CHUNKS, _FEEDBACK_WORDS, _FEEDBACK_FROM = 4, 10, 5
_PARTIAL_WEIGHT, _WHOLE_WORD_WEIGHT = 1.0, 0.2
_DEPTH, _MOST_COMPLETIONS, _MOST_DEFINITIONS, _MOST_OF_ONE_NAME = 100, 40, 40, 600
# The whole file's share in the score of a chunk of code, and how many of the best files get a chunk for certain.
_FILE_SHARE, _BEST_FILES = 0.55, 20
# What it adds to define a name in a question, or the one that is all of the query, and to be in a file that it names.
_DEFINES, _DEFINES_ALL, _IN_NAMED_FILE = 0.15, 2.5, 0.3
_EXACT_SHARE = 0.8
_SCRAP, _SCRAP_EXPONENT, _LONG_DOCUMENT = 1000, 0.3, 20_000
# BM25 marks a long file down more than it deserves, since more happens in it.
_SIZE_EXPONENT, _SMALL_FILE, _LARGE_FILE = 0.06, 2000, 100_000


class Selected(NamedTuple):
    """The documents to search: those that are listed or, with `are_left_out`, all the others."""

    documents: tuple[int, ...] = ()
    are_left_out: bool = True

    def condition(self, rows: str) -> str:
        """`rows` gives the rowids, from the list at {}."""
        if self.are_left_out and not self.documents:
            return ""
        return (
            f"AND +rowid {'NOT' * self.are_left_out} IN ({rows.format(','.join(map(str, self.documents)))})"
        )


class Ranking(NamedTuple):
    # Chunk ids, best first, with scores that fall from 1.
    scores: Scores
    # What to look for in a hit's text.
    terms: list[str]
    corrections: dict[str, str]
    # Whether the query is a name or a fragment of one, where only the letters count.
    is_literal: bool
    # The identifier, if that is all of the query.
    name: str
    is_about_code: bool


_CHUNKS_OF = "SELECT id FROM chunks WHERE document IN ({})"


class Searcher:
    """Ranks chunks over one connection."""

    def __init__(self, db: apsw.Connection) -> None:
        self.db = db
        self._version = -1
        # The share of the documents that are code.
        self.code_share = 0.0
        # What the latest checkouts and `source` arguments selected. Working that out looks at every document.
        self.selections: dict[tuple[str, str | None], Selected] = {}
        self._chunks = Table(db, "stems", "5, 1, 1, 0")
        self._files = Table(db, "files", "6, 3, 1")
        self._origins: dict[int, Origin] = {}
        self._tokenizer = db.fts5_tokenizer("porter", ["unicode61", "remove_diacritics", "2"])
        self._forms = {self._stem(form): group for group in IRREGULAR_FORMS for form in group}

    def _stem(self, word: str) -> str:
        tokens = self._tokenizer(word.encode(), apsw.FTS5_TOKENIZE_QUERY, None)
        return "".join(str(token[-1]) for token in tokens)

    def notice_changes(self) -> None:
        """Call this before ranking."""
        if (version := self.db.pragma("data_version")) != self._version:
            self._version, self.selections = version, {}
            self._chunks.forget(self.db.execute("SELECT count(*) FROM chunks").get)
            self._files.forget(self.db.execute("SELECT count(*) FROM files_docsize").get)
            documents = self.db.execute("SELECT count(*) FROM documents WHERE skipped IS NULL").get
            self.code_share = self._files.total / (documents or 1)

    def rank(self, text: str, selected: Selected, limit: int) -> Ranking:
        self._chunks.within, self._files.within = selected.condition(_CHUNKS_OF), selected.condition("{}")
        self._origins = {}
        query, depth = parse_query(text), max(_DEPTH, 3 * limit)

        unknown = [word for word in query.words if not self._chunks_with(word) and not self._variants(word)]
        partial = {word: found for word in unknown if (found := self._completions(word))}
        corrections = {
            word: fixed for word in unknown[:6] if word not in partial and (fixed := self._correct(word))
        }
        words = [corrections.get(word, word) for word in query.words]
        words += [form for word in words for form in self._variants(word)]
        phrases = self._phrases(query, words, [word for word in unknown if len(word) == 2])
        by_stem = self._by_stem(query, phrases, depth)
        if self._files.total:
            by_stem = self._with_evidence_of_code(by_stem, query, phrases)

        if headed := headed_by(self.db, text, query, self._chunks.within):
            best = max(by_stem.values(), default=0) or 1
            by_stem = best_first(
                by_stem | {at: by_stem.get(at, 0) + best * fit for at, fit in headed.items()}
            )

        lists = [(1.0, by_stem)]
        if partial:
            weight = _PARTIAL_WEIGHT * min(1.0, 2 * len(partial) / len(query.words))
            lists.append(
                (weight, self._holding([word for found in partial.values() for word in found], depth))
            )
        elif len(by_stem) < limit and not headed:
            longer = [found for word in query.words[:6] for found in self._completions(word)]
            lists.append((_WHOLE_WORD_WEIGHT, self._holding(longer, depth)))
        if query.symbols and not any(scores for _, scores in lists):
            lists.append((1.0, self._containing(query.symbols[0], depth)))
        is_name = len(text.split()) == 1 and bool(query.identifiers or query.symbols)
        is_name |= bool(headed) or (bool(partial) and len(query.words) <= 2 * len(partial))
        terms = [*words, *(self._stem(word) for word in words), *query.unspaced, *query.symbols]
        name = [*query.names][-1] if query.is_one_name and query.names else ""
        scores, terms = _fuse(lists), [*dict.fromkeys(filter(None, terms))]
        return Ranking(scores, terms, corrections, is_name, name, self._is_about_code(scores))

    def origins(self, chunks: Scores) -> dict[int, Origin]:
        query = """SELECT chunks.id, document, name, source, is_code, size, documents.digest IS NOT NULL
            FROM chunks JOIN documents ON documents.id = document WHERE chunks.id IN (SELECT value FROM json_each(?))"""
        if missing := [chunk for chunk in chunks if chunk not in self._origins]:
            for chunk, document, name, source, is_code, size, is_file in self.db.execute(
                query, (as_json(missing),)
            ):
                role = role_of(short_name(name, source), bool(is_code)) if is_file else None
                self._origins[chunk] = Origin(document, name, bool(is_code), size, role)
        return self._origins

    def _phrases(self, query: Query, words: list[str], prefixes: list[str]) -> list[str]:
        distinct = {self._stem(word): phrase(word) for word in words}
        phrases = [*distinct.values(), *(phrase(*parts) for parts in query.identifiers)]
        phrases += [phrase(pair) if len(pair) > 1 else f"{phrase(pair)}*" for pair in query.unspaced]
        phrases += [phrase(symbol_token(symbol)) for symbol in query.symbols]
        if self._files.total:
            # Code runs words together, and people write them apart.
            phrases += [phrase("".join(parts)) for parts in (*query.neighbours, *query.identifiers)]
            phrases += [
                phrase(part) for parts in query.identifiers for part in parts if part not in STOP_WORDS
            ]
        return [*phrases, *(f"{phrase(prefix)}*" for prefix in prefixes)]

    def _by_stem(self, query: Query, phrases: list[str], depth: int) -> Scores:
        scores = self._chunks.best(phrases, depth)
        # In code, words side by side and the words of the best hits cost time and find nothing more.
        if len(scores) < 2 or self._is_about_code(scores):
            return scores
        if query.neighbours:
            pairs = [
                phrase(*two) for two in query.neighbours if min(map(self._chunks_with, two)) <= MOST_SCORED
            ]
            scores = _blend(scores, self._chunks.top(pairs, depth), _NEIGHBOUR_WEIGHT)
        if len(query.words) >= _FEEDBACK_FROM and len(scores) > _FEEDBACK_CHUNKS:
            related = self._chunks.best(self._feedback(scores), 3 * depth)
            weight = _FEEDBACK_WEIGHT * max(scores.values()) / max(related.values(), default=1)
            scores = _blend(scores, related, weight)
        return scores if query.is_one_name else self._with_scraps_marked_down(scores)

    def _with_scraps_marked_down(self, scores: Scores) -> Scores:
        """BM25 favours a manual's shortest sections, such as an attribute's line, which seldom answer a question."""
        query = f"""SELECT chunks.id, octet_length(text) FROM chunks CROSS JOIN documents ON documents.id = document
            WHERE chunks.id IN (SELECT value FROM json_each(?)) AND size > {_LONG_DOCUMENT} AND NOT is_code"""
        sizes = self.db.execute(query, (as_json([*scores]),))
        shares = {chunk: (size / _SCRAP) ** _SCRAP_EXPONENT for chunk, size in sizes if size < _SCRAP}
        return best_first({chunk: score * shares.get(chunk, 1) for chunk, score in scores.items()})

    def _is_about_code(self, scores: Scores) -> bool:
        origins = self.origins(scores) if self._files.total else {}
        return bool(origins) and sum(origins[chunk].is_code for chunk in [*scores][:10]) >= 3

    def _with_evidence_of_code(self, scores: Scores, query: Query, phrases: list[str]) -> Scores:
        files, defining = self._files.best(phrases, 3 * _DEPTH), self._defining(query, scores)
        wanted = {*[*files][: _BEST_FILES // 2], *self._best_sources(files)}
        wanted -= {origin.document for origin in self.origins(scores).values()}
        if wanted or defining.keys() - scores.keys():
            rows = (
                f"{_CHUNKS_OF.format(','.join(map(str, wanted)))} OR id IN ({','.join(map(str, defining))})"
            )
            rarer = self._chunks.split(phrases, 2 * MOST_SCORED)[0]
            scores = self._chunks.top(rarer, 3 * _DEPTH, f"AND +rowid IN ({rows})") | scores
        scores = dict.fromkeys(defining, 0.0) | scores
        origins, best = self.origins(scores), max(scores.values(), default=0) or 1
        # Some file of code is always the best of its kind, so files count only as much as the best chunk of code does.
        best_code = max((score for chunk, score in scores.items() if origins[chunk].is_code), default=0)
        per_file_score = best_code / best / max(files.values(), default=1)

        @cache
        def evidence(origin: Origin) -> float:
            size: float = (
                min(max(origin.size, _SMALL_FILE), _LARGE_FILE) / _SMALL_FILE / 5
            ) ** _SIZE_EXPONENT
            whole = files.get(origin.document, 0) * per_file_score * size
            return _FILE_SHARE * whole + _IN_NAMED_FILE * query.names_file(origin.name)

        def worth(chunk: int) -> float:
            own, origin = scores[chunk] / best, origins[chunk]
            return (
                (1 - _FILE_SHARE) * own + evidence(origin) + defining.get(chunk, 0) if origin.is_code else own
            )

        return best_first({chunk: worth(chunk) for chunk in scores})

    def _best_sources(self, files: Scores) -> list[int]:
        """Tests can fill the top of the list, and they are marked down later."""
        query = "SELECT value, name, source FROM json_each(?) JOIN documents ON documents.id = value"
        rows = self.db.execute(query, (as_json([*files][:_DEPTH]),))
        found = [
            number for number, name, source in rows if role_of(short_name(name, source), True) == "source"
        ]
        return found[:_BEST_FILES]

    def _defining(self, query: Query, scored: Scores) -> Scores:
        """The chunks that define a name in the query. Another spelling, or a common name, counts for less."""
        found: defaultdict[int, float] = defaultdict(float)
        matching = f"SELECT rowid FROM stems WHERE stems MATCH ? {self._chunks.within} LIMIT {MOST_SCORED}"
        for name, certainty in query.names.items():
            exact, any_spelling = (
                column(self.db, matching, phrase(token(name))) for token in (spelling_token, definition_token)
            )
            # In a manual that has a few scripts, a plain word is not meant as the name of one of their functions.
            certainty *= (
                min(1, self.code_share / LEAST_CODE_SHARE) if name.isalpha() and name.islower() else 1
            )
            for share, chunks in ((_EXACT_SHARE, exact or any_spelling), (1 - _EXACT_SHARE, any_spelling)):
                weight = _DEFINES_ALL if query.is_one_name else _DEFINES / (len(chunks) or 1) ** 0.5
                is_all_wanted = len(chunks) <= (_MOST_OF_ONE_NAME if query.is_one_name else _MOST_DEFINITIONS)
                for chunk in chunks if is_all_wanted else scored.keys() & chunks:
                    found[chunk] += weight * certainty * share
        return found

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
        shared.sort(key=lambda word: -weights[word] * self._chunks.rarity(phrase(word)))
        return list({self._stem(word): phrase(word) for word in shared[:_FEEDBACK_WORDS]}.values())

    def _chunks_with(self, word: str) -> int:
        return self._chunks.frequency(phrase(word))

    def _variants(self, word: str) -> list[str]:
        stem = self._stem(word)
        return [
            form for form in self._forms.get(stem, ()) if self._stem(form) != stem and self._chunks_with(form)
        ]

    def _completions(self, fragment: str) -> list[str]:
        """The indexed words that hold the fragment, the shortest first."""
        query = "SELECT word FROM (SELECT word FROM fragments WHERE fragments MATCH ? LIMIT 1000) ORDER BY length(word)"
        found = column(self.db, query, phrase(fragment)) if len(fragment) >= 3 else []
        return [*islice(filter(self._chunks_with, found), _MOST_COMPLETIONS)]

    def _holding(self, words: list[str], depth: int) -> Scores:
        scores = self._chunks.top([*map(phrase, words)], depth)
        if not scores or not self._files.total:
            return scores
        defining = self._chunks.top([phrase(definition_token(word)) for word in words], depth)
        return best_first(scores | {chunk: scores.get(chunk, 0) + max(scores.values()) for chunk in defining})

    def _containing(self, symbol: str, depth: int) -> Scores:
        """For a symbol that the index has no token for, such as one character."""
        query = f"SELECT id, 1.0 FROM chunks WHERE instr(text, ?) {self._chunks.within} LIMIT ?"
        return dict(self.db.execute(query, (symbol, depth)))

    def _correct(self, word: str) -> str | None:
        if not 4 <= len(word) <= 30 or not word.isalpha():
            return None
        edits = as_json(list(one_edit_away(word)))
        near = column(self.db, "SELECT word FROM words WHERE word IN (SELECT value FROM json_each(?))", edits)
        if not near and len(word) >= 7:
            query = """SELECT word FROM words WHERE word >= ?1 AND word < ?1 || char(1114111)
                AND abs(length(word) - ?2) <= 2 AND word NOT GLOB '*[0-9]*' LIMIT 3000"""
            near = difflib.get_close_matches(
                word, column(self.db, query, word[:2], len(word)), n=1, cutoff=0.8
            )
        return max(filter(self._chunks_with, near), key=self._chunks_with, default=None)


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
