"""Scores chunks by their words, and code also by its whole file and the names that it defines. Call from a thread."""

import difflib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import apsw

from ctxboxd.index.full_text import DEPTH, MAX_SCORED_ROWS, FullTextTable
from ctxboxd.index.headings import headed_by
from ctxboxd.index.query import Query, parse_query, phrase, wording_of
from ctxboxd.index.rerank import MIN_CODE_SHARE, ChunkOrigin, Scores, best_first, role_of
from ctxboxd.index.store import as_json, column
from ctxboxd.index.weak_hits import PARTIAL_CREDIT, Term, weak_among
from ctxboxd.index.words import (
    IRREGULAR_FORMS,
    STOP_WORDS,
    definition_token,
    one_edit_away,
    segmented,
    short_name,
    spelling_token,
    split_camel_case,
    symbol_token,
    words_in,
)

# Reciprocal rank fusion: its constant, and the weights of the hits on longer words that contain a query's word.
# The first weight is for a word that isn't in the index, and the second for one that is but has few hits.
_RRF_K = 20
_PARTIAL_WEIGHT, _WHOLE_WORD_WEIGHT = 1.0, 0.2
_MAX_COMPLETIONS = 40
# The weight of two query words that stand side by side in a chunk.
_NEIGHBOUR_WEIGHT = 0.25

# Without quotes, a query is an exact phrase if it has this many words, and fewer chunks have it than it has words.
_MIN_PHRASE_WORDS = 3
# Only this much of a phrase is looked up, since each token costs a pass over its rows.
_MAX_PHRASE_TOKENS = 12

# Pseudo-relevance feedback: a long question is also scored by the words that its best hits share.
_FEEDBACK_WEIGHT = 0.35
_FEEDBACK_CHUNKS, _FEEDBACK_WORDS = 4, 10
FEEDBACK_MIN_QUERY_WORDS = 7

# A document's best chunk gains this share of the scores of a few others, which are at most so many chunks away.
_SUPPORT_SHARE, _SUPPORTING_CHUNKS, _SUPPORT_DISTANCE = 0.12, 3, 15
# The bonus for a file whose path has all of the query's words. Each word earns a part, by its rarity.
_PATH_BONUS_IN_CODE, _PATH_BONUS_IN_PROSE = 0.55, 0.2

# The whole file's share in the score of a chunk of code, and how many of the best files always get a candidate.
_FILE_SHARE, _BEST_FILES = 0.55, 20
# BM25 marks a long file down more than it deserves, since more happens in it. A power of its size gives some back.
_SIZE_EXPONENT = 0.12
_SMALL_FILE, _LARGE_FILE = 2000, 300_000
# The bonuses for defining a name in the query, for defining the name that is the whole query, and for being in a
# file that the query names.
_DEFINITION_BONUS = 0.15
_ONLY_NAME_BONUS = 2.5
_NAMED_FILE_BONUS = 0.3
# The share of a definition's bonus that needs the exact spelling.
_EXACT_SHARE = 0.8
# If a name has more definitions than this, only those that are already candidates get the bonus.
_MAX_DEFINITIONS, _MAX_DEFINITIONS_OF_ONLY_NAME = 40, 600


class DocumentFilter(NamedTuple):
    """The documents to search: those that are listed or, if `is_inverted`, all the others."""

    documents: tuple[int, ...] = ()
    is_inverted: bool = True

    def condition(self, rows: str) -> str:
        """Returns the filter as SQL. `rows` is the query for the rowids of the documents that are put at its {}."""
        if self.is_inverted and not self.documents:
            return ""
        operator = "NOT IN" if self.is_inverted else "IN"
        return f"AND +rowid {operator} ({rows.format(_id_list(self.documents))})"


class Ranking(NamedTuple):
    # Chunk ids, best first, with scores that fall from 1.
    scores: Scores
    # What to look for in a hit's text.
    terms: list[str]
    # The word that was searched for in place of each typo.
    corrections: dict[str, str]
    # Whether the query is a name or a fragment of one, where only the letters count.
    is_literal: bool
    # The identifier, if that is all of the query.
    name: str
    is_about_code: bool
    query_terms: list[Term]
    # How close each chunk is to the query in meaning. It stays empty unless `SemanticSearch.rerank` fills it.
    similarities: Scores


_MAX_CACHED_DOCUMENTS = 10_000
CHUNKS_OF = "SELECT id FROM chunks WHERE document IN ({})"


class Searcher:
    def __init__(self, db: apsw.Connection) -> None:
        self.db = db
        self._version = -1
        # The share of the documents that are code.
        self.code_share = 0.0
        # The latest filters, by checkout and `source` argument. Working one out looks at every document.
        self.filters: dict[tuple[str, str | None], DocumentFilter] = {}
        # The numbers are the BM25 weights of each table's columns.
        self._chunks = FullTextTable(db, "stems", "5, 1, 1, 0")
        self._files = FullTextTable(db, "files", "6, 3, 1")
        self._origins: dict[int, ChunkOrigin] = {}
        self._documents: dict[int, ChunkOrigin] = {}
        # The chunks that have the latest query word for word.
        self._verbatim: set[int] = set()
        self._tokenizer = db.fts5_tokenizer("porter", ["unicode61", "remove_diacritics", "2"])
        self._stem = lru_cache(1 << 14)(self._stem_of)
        self._path_stems = lru_cache(1 << 14)(self._stems_of_path)
        self._forms = {self._stem(form): group for group in IRREGULAR_FORMS for form in group}

    def _stem_of(self, word: str) -> str:
        tokens = self._tokenizer(word.encode(), apsw.FTS5_TOKENIZE_QUERY, None)
        return "".join(str(token[-1]) for token in tokens)

    def _stems_of_path(self, name: str) -> frozenset[str]:
        words = words_in(os.path.splitext(name)[0])
        return frozenset(self._stem(part) for word in words for part in (word, *split_camel_case(word)))

    def notice_changes(self) -> None:
        """Drops what is cached if the store has changed. Call this before ranking."""
        if (version := self.db.pragma("data_version")) != self._version:
            self._version = version
            self.filters = {}
            self._documents = {}
            self._chunks.reset(self.db.execute("SELECT count(*) FROM chunks").get)
            self._files.reset(self.db.execute("SELECT count(*) FROM files_docsize").get)
            documents = self.db.execute("SELECT count(*) FROM documents WHERE skipped IS NULL").get
            self.code_share = self._files.row_count / (documents or 1)

    def rank(self, text: str, selected: DocumentFilter, limit: int) -> Ranking:
        """Scores the chunks for one query, of which the caller wants `limit` hits."""
        self._chunks.row_filter = selected.condition(CHUNKS_OF)
        self._files.row_filter = selected.condition("{}")
        self._origins = {}
        if len(self._documents) > _MAX_CACHED_DOCUMENTS:
            self._documents = {}
        query = parse_query(text)
        self._verbatim = self._with_exact_phrase(query)
        depth = max(DEPTH, 3 * limit)

        unknown = [word for word in query.words if not self._frequency(word) and not self._irregular_forms(word)]
        partial = {word: found for word in unknown if (found := self._completions(word))}
        corrections = {word: fixed for word in unknown[:6] if word not in partial and (fixed := self._correct(word))}
        words = [corrections.get(word, word) for word in query.words]
        words += [form for word in words for form in self._irregular_forms(word)]
        phrases = self._phrases(query, words, [word for word in unknown if len(word) == 2])
        by_stems = self._by_stems(query, phrases, depth)
        if self._may_find_code(query, by_stems):
            by_stems = self._add_code_scores(by_stems, query, phrases)
        if not query.is_one_name:
            by_stems = self._add_path_bonuses(by_stems, [*words, *query.identifier_parts])

        if headed := headed_by(self.db, text, query, self._chunks.row_filter):
            best = max(by_stems.values(), default=0) or 1
            boosted = {chunk: by_stems.get(chunk, 0) + best * score for chunk, score in headed.items()}
            by_stems = best_first(by_stems | boosted)

        # The chunks with the exact phrase become candidates here, and `final_order` puts them first.
        by_stems |= dict.fromkeys(sorted(self._verbatim - by_stems.keys()), min(by_stems.values(), default=1))

        lists = [(1.0, by_stems)]
        if partial:
            weight = _PARTIAL_WEIGHT * min(1.0, 2 * len(partial) / len(query.words))
            longer = [word for found in partial.values() for word in found]
            lists.append((weight, self._by_words(longer, depth)))
        elif len(by_stems) < limit and not headed:
            longer = [found for word in query.words[:6] for found in self._completions(word)]
            lists.append((_WHOLE_WORD_WEIGHT, self._by_words(longer, depth)))
        if query.symbols and not any(scores for _, scores in lists):
            lists.append((1.0, self._by_substring(query.symbols[0], depth)))
        is_literal = len(text.split()) == 1 and bool(query.identifiers or query.symbols)
        is_literal |= bool(headed) or (bool(partial) and len(text.split()) <= 2 * len(partial))
        terms = [*words, *(self._stem(word) for word in words), *query.unspaced, *query.symbols]
        name = [*query.names][-1] if query.is_one_name and query.names else ""
        terms = [*dict.fromkeys(filter(None, terms))]
        scores = _fuse(lists)
        query_terms = self._query_terms(query, corrections, partial)
        return Ranking(scores, terms, corrections, is_literal, name, self._is_about_code(scores), query_terms, {})

    def weak_hits(self, ranking: Ranking, chunks: list[int]) -> set[int]:
        """Returns those of the chunks that have little of the query just ranked, and aren't close to it in meaning."""
        origins = self.origins(chunks)
        hits = {chunk: origins[chunk] for chunk in origins.keys() & chunks}
        return weak_among(hits, ranking.query_terms, ranking.similarities, self._chunks, self._files)

    def _query_terms(self, query: Query, corrections: dict[str, str], partial: dict[str, list[str]]) -> list[Term]:
        terms = []
        for word in query.words:
            forms = [corrections.get(word, word), *self._irregular_forms(word), *partial.get(word, ())]
            if self._files.row_count:
                forms += ["".join(parts) for parts in (*query.neighbours, *query.identifiers) if word in parts]
            apart = [phrase(*parts) for parts in query.identifiers if "".join(parts) == word]
            is_guess = word in corrections and not any(map(self._chunks.frequency, apart))
            terms.append(Term([*map(phrase, forms), *apart], PARTIAL_CREDIT if is_guess else 1))
        terms += [Term([_unspaced_phrase(pair)], length=0.6) for pair in query.unspaced]
        return terms + [Term([phrase(token)]) for token in map(symbol_token, query.symbols) if self._frequency(token)]

    def origins(self, chunks: Iterable[int]) -> dict[int, ChunkOrigin]:
        """Returns the origin of these chunks, and of all that were asked about since `rank` began."""
        if missing := [chunk for chunk in chunks if chunk not in self._origins]:
            query = "SELECT chunks.id, document FROM json_each(?) CROSS JOIN chunks ON chunks.id = value"
            owners = dict(self.db.execute(query, (as_json(sorted(missing)),)))
            documents = self._describe(owners.values())
            self._origins |= {chunk: documents[document] for chunk, document in owners.items()}
            for chunk in self._verbatim & owners.keys():
                self._origins[chunk] = self._origins[chunk]._replace(is_verbatim=True)
        return self._origins

    def _describe(self, documents: Iterable[int]) -> dict[int, ChunkOrigin]:
        """Returns the origin that a document's chunks share, for these documents and others."""
        query = """SELECT documents.id, name, source, is_code, size, digest IS NOT NULL
            FROM json_each(?) CROSS JOIN documents ON documents.id = value"""
        if missing := {number for number in documents if number not in self._documents}:
            for number, name, source, is_code, size, is_file in self.db.execute(query, (as_json([*missing]),)):
                role = role_of(short_name(name, source), bool(is_code)) if is_file else None
                self._documents[number] = ChunkOrigin(number, name, bool(is_code), size, role)
        return self._documents

    def _with_exact_phrase(self, query: Query) -> set[int]:
        """Returns the chunks that have the query word for word. A phrase that many have counts only in quotes."""
        tokens = words_in(segmented(query.wording))
        # A text that repeats a question is more often a link to the answer than the answer.
        may_be_phrase = len(tokens) >= _MIN_PHRASE_WORDS and not (query.is_one_name or query.is_question)
        # Looking for a phrase of only the commonest words would cost more than the rest of the search.
        may_be_phrase &= min(map(self._frequency, query.words), default=0) <= 4 * MAX_SCORED_ROWS
        if not (may_be_phrase or (query.is_quoted and len(tokens) > 1)):
            return set()
        sought = phrase(*tokens[:_MAX_PHRASE_TOKENS])
        if query.unspaced:
            sought += "*"  # The last character begins a pair, in a text that goes on.
        matching = f"SELECT rowid FROM stems WHERE stems MATCH ? {self._chunks.row_filter} LIMIT ?"
        # Seldom has any chunk all of the words. That is quicker to learn, as it leaves out the commonest.
        if len(query.words) > 2 and not column(self.db, matching, " AND ".join(map(phrase, query.words)), 1):
            return set()
        chunks = column(self.db, matching, sought, DEPTH if query.is_quoted else len(tokens))
        if not chunks or (len(chunks) >= len(tokens) and not query.is_quoted):
            return set()
        # The index has only stems, so the text decides.
        texts = self.db.execute(f"SELECT id, text FROM chunks WHERE id IN ({_id_list(chunks)})")
        return {chunk for chunk, text in texts if query.wording in wording_of(text)}

    def _phrases(self, query: Query, words: list[str], prefixes: list[str]) -> list[str]:
        """Returns the FTS5 phrases to search for."""
        distinct = {self._stem(word): phrase(word) for word in words}
        phrases = [*distinct.values(), *(phrase(*parts) for parts in query.identifiers)]
        phrases += map(_unspaced_phrase, query.unspaced)
        phrases += [phrase(symbol_token(symbol)) for symbol in query.symbols]
        if self._files.row_count:
            # Code runs words together, and people write them apart.
            phrases += [phrase("".join(parts)) for parts in (*query.neighbours, *query.identifiers)]
            phrases += map(phrase, query.identifier_parts)
        return [*phrases, *(f"{phrase(prefix)}*" for prefix in prefixes)]

    def _by_stems(self, query: Query, phrases: list[str], depth: int) -> Scores:
        """Scores chunks by BM25. For prose it adds neighbouring words and feedback from the best hits."""
        scores = self._chunks.best(phrases, depth)
        # In code those two cost time and find nothing more.
        if len(scores) < 2 or self._is_about_code(scores):
            return scores
        if query.neighbours:
            pairs = [phrase(*two) for two in query.neighbours if min(map(self._frequency, two)) <= MAX_SCORED_ROWS]
            scores = _blend(scores, self._chunks.top(pairs, depth), _NEIGHBOUR_WEIGHT)
        if len(query.words) >= FEEDBACK_MIN_QUERY_WORDS and len(scores) > _FEEDBACK_CHUNKS:
            related = self._chunks.best(self._feedback_phrases(scores), 3 * depth)
            weight = _FEEDBACK_WEIGHT * max(scores.values()) / max(related.values(), default=1)
            scores = _blend(scores, related, weight)
        return scores if query.is_one_name else _with_support(scores, self.origins(scores))

    def _add_path_bonuses(self, scores: Scores, words: list[str]) -> Scores:
        """Raises the files whose paths have the query's words. In a long file, BM25 hardly notices them."""
        rarities = {
            self._stem(word): Term([phrase(word)]).weight(self._chunks) for word in words if self._frequency(word)
        }
        scale = max(scores.values(), default=0) / (sum(rarities.values()) or 1)
        origins = self.origins(scores)

        @cache
        def bonus(origin: ChunkOrigin) -> float:
            held = sum(rarities[stem] for stem in self._path_stems(origin.name) & rarities.keys())
            return scale * held * (_PATH_BONUS_IN_CODE if origin.is_code else _PATH_BONUS_IN_PROSE)

        return best_first({chunk: score + bonus(origins[chunk]) for chunk, score in scores.items()})

    def _is_about_code(self, scores: Scores) -> bool:
        origins = self.origins(scores) if self._files.row_count else {}
        return bool(origins) and sum(origins[chunk].is_code for chunk in [*scores][:10]) >= 3

    def _may_find_code(self, query: Query, scores: Scores) -> bool:
        """Whether code is worth scoring. A manual's few scripts aren't, unless one matches or may define a name."""
        if not self._files.row_count:
            return False
        if self.code_share >= MIN_CODE_SHARE or query.names:
            return True
        return any(origin.is_code and origin.role != "generated" for origin in self.origins(scores).values())

    def _add_code_scores(self, scores: Scores, query: Query, phrases: list[str]) -> Scores:
        """Mixes into each chunk of code the score of its whole file, and a bonus for the names that it defines."""
        files = self._files.best(phrases, 3 * DEPTH)
        bonuses = self._definition_bonuses(query, scores)
        # The best files and the definitions become candidates, if they aren't yet.
        wanted = {*[*files][: _BEST_FILES // 2], *self._best_source_files(files)}
        wanted -= {origin.document for origin in self.origins(scores).values()}
        if wanted or bonuses.keys() - scores.keys():
            rows = f"{CHUNKS_OF.format(_id_list(wanted))} OR id IN ({_id_list(bonuses)})"
            rare, _ = self._chunks.split(phrases, MAX_SCORED_ROWS)
            scores = self._chunks.top(rare, 2 * DEPTH, f"AND +rowid IN ({rows})") | scores
        scores = dict.fromkeys(bonuses, 0.0) | scores
        origins = self.origins(scores)
        best = max(scores.values(), default=0) or 1
        # Some file is always the best one, even if all fit badly. So files count only as much as the best code does.
        best_code = max((score for chunk, score in scores.items() if origins[chunk].is_code), default=0)
        file_scale = best_code / best / max(files.values(), default=1)

        @cache
        def file_score(origin: ChunkOrigin) -> float:
            size = min(max(origin.size, _SMALL_FILE), _LARGE_FILE)
            size_factor: float = (size / _SMALL_FILE / 5) ** _SIZE_EXPONENT
            score = _FILE_SHARE * (files.get(origin.document, 0) * file_scale * size_factor)
            return score + _NAMED_FILE_BONUS if query.names_file(origin.name) else score

        def chunk_score(chunk: int) -> float:
            own = scores[chunk] / best
            if not origins[chunk].is_code:
                return own
            return (1 - _FILE_SHARE) * own + file_score(origins[chunk]) + bonuses.get(chunk, 0)

        return best_first({chunk: chunk_score(chunk) for chunk in scores})

    def _best_source_files(self, files: Scores) -> list[int]:
        """Returns the best files that are source, since tests can fill the top of the list until the final order."""
        best = [*files][:DEPTH]
        documents = self._describe(best)
        return [number for number in best if documents[number].role in ("source", None)][:_BEST_FILES]

    def _definition_bonuses(self, query: Query, candidates: Scores) -> Scores:
        """Returns a bonus for each chunk that defines a queried name: less for another spelling or a common name."""
        found: defaultdict[int, float] = defaultdict(float)
        matching = f"SELECT rowid FROM stems WHERE stems MATCH ? {self._chunks.row_filter} LIMIT {MAX_SCORED_ROWS}"
        max_new = _MAX_DEFINITIONS_OF_ONLY_NAME if query.is_one_name else _MAX_DEFINITIONS
        for name, certainty in query.names.items():
            exact = column(self.db, matching, phrase(spelling_token(name)))
            any_spelling = column(self.db, matching, phrase(definition_token(name)))
            # In a manual that has a few scripts, a plain word is not meant as the name of one of their functions.
            if name.isalpha() and name.islower():
                certainty *= min(1, self.code_share / MIN_CODE_SHARE)
            for share, chunks in ((_EXACT_SHARE, exact or any_spelling), (1 - _EXACT_SHARE, any_spelling)):
                bonus = _ONLY_NAME_BONUS if query.is_one_name else _DEFINITION_BONUS / (len(chunks) or 1) ** 0.5
                rewarded = chunks if len(chunks) <= max_new else candidates.keys() & chunks
                for chunk in rewarded:
                    found[chunk] += bonus * certainty * share
        return found

    def _feedback_phrases(self, scores: Scores) -> list[str]:
        """Returns words that the best hits share, since a long question's other answers tend to use them too."""
        weights: defaultdict[str, float] = defaultdict(float)
        chunk_counts: Counter[str] = Counter()
        for chunk in list(scores)[:_FEEDBACK_CHUNKS]:
            text = self.db.execute("SELECT text FROM chunks WHERE id = ?", (chunk,)).get
            words = words_in(text.lower())
            counts = Counter(word for word in words if len(word) > 3 and word not in STOP_WORDS)
            chunk_counts.update(counts.keys())
            for word, count in counts.items():
                weights[word] += count / (counts.total() + 20)
        shared = [word for word in weights if chunk_counts[word] > 1]
        shared = sorted(shared, key=lambda word: -weights[word])[: 2 * _FEEDBACK_WORDS]
        shared.sort(key=lambda word: -weights[word] * self._chunks.rarity(phrase(word)))
        return list({self._stem(word): phrase(word) for word in shared[:_FEEDBACK_WORDS]}.values())

    def _frequency(self, word: str) -> int:
        return self._chunks.frequency(phrase(word))

    def _irregular_forms(self, word: str) -> list[str]:
        """Returns the word's other forms that the index has, such as "ran" for "run"."""
        stem = self._stem(word)
        return [form for form in self._forms.get(stem, ()) if self._stem(form) != stem and self._frequency(form)]

    def _completions(self, fragment: str) -> list[str]:
        """Returns the indexed words that contain the fragment, the shortest first."""
        query = "SELECT word FROM (SELECT word FROM fragments WHERE fragments MATCH ? LIMIT 1000) ORDER BY length(word)"
        found = column(self.db, query, phrase(fragment)) if len(fragment) >= 3 else []
        return [*islice(filter(self._frequency, found), _MAX_COMPLETIONS)]

    def _by_words(self, words: list[str], depth: int) -> Scores:
        """Scores the chunks that have any of the words. Those that define one come first."""
        scores = self._chunks.top([*map(phrase, words)], depth)
        if not scores or not self._files.row_count:
            return scores
        bonuses = self._chunks.top([phrase(definition_token(word)) for word in words], depth)
        return best_first(scores | {chunk: scores.get(chunk, 0) + max(scores.values()) for chunk in bonuses})

    def _by_substring(self, symbol: str, depth: int) -> Scores:
        """Finds a symbol that the index has no token for, such as a single character."""
        query = f"SELECT id, 1.0 FROM chunks WHERE instr(text, ?) {self._chunks.row_filter} LIMIT ?"
        return dict(self.db.execute(query, (symbol, depth)))

    def _correct(self, word: str) -> str | None:
        """Returns the commonest indexed word of which this one may be a misspelling."""
        if not 4 <= len(word) <= 30 or not word.isalpha():
            return None
        edits = as_json(list(one_edit_away(word)))
        near = column(self.db, "SELECT word FROM words WHERE word IN (SELECT value FROM json_each(?))", edits)
        if not near and len(word) >= 7:
            query = """SELECT word FROM words WHERE word >= ?1 AND word < ?1 || char(1114111)
                AND abs(length(word) - ?2) <= 2 AND word NOT GLOB '*[0-9]*' LIMIT 3000"""
            alike = column(self.db, query, word[:2], len(word))
            near = difflib.get_close_matches(word, alike, n=1, cutoff=0.8)
        return max(filter(self._frequency, near), key=self._frequency, default=None)


def _unspaced_phrase(pair: str) -> str:
    return phrase(pair) if len(pair) > 1 else f"{phrase(pair)}*"


def _with_support(scores: Scores, origins: dict[int, ChunkOrigin]) -> Scores:
    """Raises each document's best chunk by those near it, so that a page on the subject beats a passing mention."""
    by_document = defaultdict(list)
    for chunk in scores:
        by_document[origins[chunk].document].append(chunk)
    raised = {}
    for best, *others in by_document.values():
        near = [scores[chunk] for chunk in others if abs(chunk - best) <= _SUPPORT_DISTANCE]
        raised[best] = scores[best] + _SUPPORT_SHARE * sum(near[:_SUPPORTING_CHUNKS])
    return best_first(scores | raised)


def _blend(scores: Scores, bonus: Scores, weight: float) -> Scores:
    return best_first({chunk: score + weight * bonus.get(chunk, 0) for chunk, score in scores.items()})


def _fuse(lists: list[tuple[float, Scores]]) -> Scores:
    """Joins weighted rankings by reciprocal rank fusion, and scales the best score to 1."""
    filled = [(weight, scores) for weight, scores in lists if scores]
    fused: Scores = {}
    if len(filled) == 1:
        _, fused = filled[0]
    else:
        for weight, scores in filled:
            for rank, chunk in enumerate(scores):
                fused[chunk] = fused.get(chunk, 0) + weight / (_RRF_K + rank)
    best = max(fused.values(), default=1) or 1
    return {chunk: score / best for chunk, score in best_first(fused).items()}


def _id_list(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids))
