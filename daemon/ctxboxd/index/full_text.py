"""Scores the rows of one of the store's full-text tables. Call this from a thread."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable
from itertools import accumulate

import apsw

from ctxboxd.index.query import any_of
from ctxboxd.index.rerank import Scores
from ctxboxd.index.store import as_json, column

# The least number of candidates that each step keeps.
DEPTH = 100
# Scoring costs microseconds a row. If more rows than this match, only those with a rarer term are scored.
MAX_SCORED_ROWS = 4000
_ROWS_PER_LOOKUP = 100


class FullTextTable:
    """Scores one FTS5 table by BM25, at a cost that doesn't grow with how common a word is."""

    def __init__(self, db: apsw.Connection, name: str, column_weights: str) -> None:
        self._db = db
        self._name = name
        self._column_weights = column_weights
        self._frequencies: dict[str, int] = {}
        self.row_count = 0
        # An SQL condition on the rowid that every search obeys. It is empty, or begins with AND.
        self.row_filter = ""

    def reset(self, row_count: int) -> None:
        """Forgets the cached frequencies. Call this when the table has changed."""
        self._frequencies = {}
        self.row_count = row_count

    def frequency(self, phrase: str) -> int:
        """Returns the number of rows that have the phrase."""
        if phrase not in self._frequencies:
            if len(self._frequencies) > 50_000:
                self._frequencies = {}
            query = f"SELECT count(*) FROM {self._name} WHERE {self._name} MATCH ?"
            self._frequencies[phrase] = self._db.execute(query, (phrase,)).get
        return self._frequencies[phrase]

    def rarity(self, phrase: str) -> float:
        """Returns the phrase's inverse document frequency."""
        return math.log(self.row_count / (self.frequency(phrase) or 1)) if self.row_count else 0

    def having(self, phrases: Iterable[str], rows: Collection[int]) -> set[int]:
        """Returns those of the rows that have any of the phrases."""
        if not rows or not (present := [*filter(self.frequency, phrases)]):
            return set()
        # With `+`, all of the phrases' rows are read. For rare ones that is quicker than looking up each of ours.
        rowid = "+rowid" if sum(map(self.frequency, present)) < _ROWS_PER_LOOKUP * len(rows) else "rowid"
        among = f"{rowid} IN (SELECT value FROM json_each(?))"
        query = f"SELECT rowid FROM {self._name} WHERE {self._name} MATCH ? AND {among}"
        return set(column(self._db, query, any_of(present), as_json([*rows])))

    def split(self, phrases: list[str], max_rows: int) -> tuple[list[str], list[str]]:
        """Divides the phrases that occur into the rarest, which together match at most `max_rows`, and the rest."""
        present = sorted(filter(self.frequency, dict.fromkeys(phrases)), key=self.frequency)
        count = max(1, bisect_right([*accumulate(map(self.frequency, present))], max_rows))
        return (present, []) if self.row_count <= max_rows else (present[:count], present[count:])

    def best(self, phrases: list[str], depth: int) -> Scores:
        """Returns the best `depth` rows. Rows that have only common phrases aren't scored."""
        # BM25 gives next to nothing for a phrase that half of the rows have.
        useful = [each for each in phrases if 0 < self.frequency(each) <= max(self.row_count / 2, DEPTH)]
        rare, common = self.split(useful or phrases, MAX_SCORED_ROWS)
        if not common:
            return self.top(rare, depth)
        # Rows with more than the one rare phrase score higher, and are quicker to find.
        if len(rare) == 1 and len(scores := self.top([f"{rare[0]} AND {any_of(common)}"], depth)) == depth:
            return scores
        has_rare = f"AND +rowid IN (SELECT rowid FROM {self._name} WHERE {self._name} MATCH :rare)"
        return self.top([*rare, *common], depth, has_rare, rare=any_of(rare))

    def top(self, phrases: list[str], depth: int, extra_filter: str = "", **values: str) -> Scores:
        """Returns the best `depth` rows that have any of the phrases.

        `extra_filter` is like `row_filter`, and `values` are its parameters.
        """
        if not phrases:
            return {}
        # If a word is nearly everywhere, only the newest rows are scored.
        matching = f"""SELECT rowid, -bm25({self._name}, {self._column_weights}) AS score FROM {self._name}
            WHERE {self._name} MATCH :phrases {self.row_filter} {extra_filter}
            ORDER BY rowid DESC LIMIT {4 * MAX_SCORED_ROWS}"""
        best = f"SELECT * FROM ({matching}) ORDER BY score DESC, 1 LIMIT {depth}"
        return dict(self._db.execute(best, {"phrases": any_of(phrases), **values}))
