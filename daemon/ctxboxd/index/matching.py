"""BM25 over one full-text table, at a cost that doesn't grow with how common a word is. Call this from a thread."""

import math
from bisect import bisect_right
from itertools import accumulate

import apsw

from ctxboxd.index.query import any_of
from ctxboxd.index.rerank import Scores, best_first

# Scoring costs microseconds a row, so past this many only rows with a rarer term are scored.
MOST_SCORED = 4000


class Table:
    """It remembers term frequencies until `forget`."""

    def __init__(self, db: apsw.Connection, name: str, weights: str) -> None:
        self._db, self._name, self.weights = db, name, weights
        self._frequencies: dict[str, int] = {}
        self.total = 0
        # A condition on the rowid, which begins with AND.
        self.within = ""

    def forget(self, total: int) -> None:
        self._frequencies, self.total = {}, total

    def frequency(self, phrase: str) -> int:
        if phrase not in self._frequencies:
            if len(self._frequencies) > 50_000:
                self._frequencies = {}
            query = f"SELECT count(*) FROM {self._name} WHERE {self._name} MATCH ?"
            self._frequencies[phrase] = self._db.execute(query, (phrase,)).get
        return self._frequencies[phrase]

    def rarity(self, phrase: str) -> float:
        return math.log(self.total / (self.frequency(phrase) or 1)) if self.total else 0

    def split(self, phrases: list[str], most_rows: int) -> tuple[list[str], list[str]]:
        """Of those that occur: the rarest, as long as they are in so many rows together, and the rest."""
        present = sorted(filter(self.frequency, dict.fromkeys(phrases)), key=self.frequency)
        count = max(1, bisect_right([*accumulate(map(self.frequency, present))], most_rows))
        return (present, []) if self.total <= most_rows else (present[:count], present[count:])

    def best(self, phrases: list[str], depth: int) -> Scores:
        rare, common = self.split(phrases, MOST_SCORED)
        if not common:
            return self.top(rare, depth)
        scores = self.top([f"{any_of(rare)} AND {any_of(common)}"], depth)
        if len(scores) < depth or len(rare) > 1:
            scores = self.top(rare, depth) | scores
        return best_first(scores)

    def top(self, phrases: list[str], depth: int, among: str = "") -> Scores:
        """Scores every match. `among` is a further condition like `within`."""
        if not phrases:
            return {}
        # Of a word that is nearly everywhere, the newest rows are scored.
        matching = f"""SELECT rowid, -bm25({self._name}, {self.weights}) AS score FROM {self._name}
            WHERE {self._name} MATCH ? {self.within} {among} ORDER BY rowid DESC LIMIT ?"""
        best = f"SELECT * FROM ({matching}) ORDER BY score DESC, 1 LIMIT ?"
        return dict(self._db.execute(best, (any_of(phrases), 4 * MOST_SCORED, depth)))
