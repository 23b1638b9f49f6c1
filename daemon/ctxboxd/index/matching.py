"""Finds rows in the full-text tables: by BM25, and by the heading that a query spells. Call this from a thread."""

import math
import re
from bisect import bisect_right
from itertools import accumulate

import apsw

from ctxboxd.index.formats.base import HEADING_SEPARATOR
from ctxboxd.index.query import Query, any_of, phrase
from ctxboxd.index.rerank import Scores, best_first
from ctxboxd.index.words import words_in

# Scoring costs microseconds a row. If more rows than this match, only those with a rarer term are scored.
MAX_SCORED_ROWS = 4000


class FullTextTable:
    """Scores one FTS5 table by BM25, at a cost that doesn't grow with how common a word is."""

    def __init__(self, db: apsw.Connection, name: str, column_weights: str) -> None:
        self._db = db
        self._name = name
        self._column_weights = column_weights
        self._frequencies: dict[str, int] = {}
        # The number of rows.
        self.total = 0
        # An SQL condition on the rowid that every search obeys. It is empty, or begins with AND.
        self.row_filter = ""

    def reset(self, total: int) -> None:
        """Forgets the cached frequencies. Call this when the table has changed, with its new number of rows."""
        self._frequencies = {}
        self.total = total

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
        return math.log(self.total / (self.frequency(phrase) or 1)) if self.total else 0

    def split(self, phrases: list[str], max_rows: int) -> tuple[list[str], list[str]]:
        """Divides the phrases that occur into the rarest, which together match at most `max_rows`, and the rest."""
        present = sorted(filter(self.frequency, dict.fromkeys(phrases)), key=self.frequency)
        count = max(1, bisect_right([*accumulate(map(self.frequency, present))], max_rows))
        return (present, []) if self.total <= max_rows else (present[:count], present[count:])

    def best(self, phrases: list[str], depth: int) -> Scores:
        """Returns the best `depth` rows. Rows that have only common phrases aren't scored."""
        rare, common = self.split(phrases, MAX_SCORED_ROWS)
        if not common:
            return self.top(rare, depth)
        scores = self.top([f"{any_of(rare)} AND {any_of(common)}"], depth)
        if len(scores) < depth or len(rare) > 1:
            scores = self.top(rare, depth) | scores
        return best_first(scores)

    def top(self, phrases: list[str], depth: int, extra_filter: str = "") -> Scores:
        """Returns the best `depth` rows that have any of the phrases. `extra_filter` is like `row_filter`."""
        if not phrases:
            return {}
        # If a word is nearly everywhere, only the newest rows are scored.
        matching = f"""SELECT rowid, -bm25({self._name}, {self._column_weights}) AS score FROM {self._name}
            WHERE {self._name} MATCH ? {self.row_filter} {extra_filter} ORDER BY rowid DESC LIMIT ?"""
        best = f"SELECT * FROM ({matching}) ORDER BY score DESC, 1 LIMIT ?"
        return dict(self._db.execute(best, (any_of(phrases), 4 * MAX_SCORED_ROWS, depth)))


_ROUTE = re.compile(r"[A-Za-z]{3,7} /\S*")
_MAX_HEADINGS = 2000
# The score for `a.b` where the heading ends in `b`, and `a` is in the heading or else in the file's path.
_BY_HEADING = 1.0
_BY_PATH = 0.6
# The factor for each chunk of a section but its first.
_LATER_CHUNK = 0.8


def _heading_score(parts: list[str], heading: str, path: str) -> float:
    """Scores a heading against the parts of a dotted name.

    A Go package or a Python module is named by the file's path, and not in the heading.
    """
    *qualifiers, name = parts
    *above, own = re.findall(r"\w+", heading) or [""]
    if own != name:
        return 0
    if qualifiers[-1] in above:
        return _BY_HEADING
    return _BY_PATH / (1 + len(above)) if qualifiers[-1] in re.findall(r"\w+", path)[-3:] else 0


def headed_by(db: apsw.Connection, text: str, query: Query, row_filter: str) -> Scores:
    """Scores, up to 1, the chunks whose heading is what a query such as `Ruleset.eval` or `GET /pets` names."""
    text = text.strip()
    parts = [part for part in re.findall(r"\w+", text.rpartition(" ")[2]) if part != "prototype"]
    is_route = _ROUTE.fullmatch(text)
    words = []
    if is_route:
        words = words_in(text)
    elif query.is_one_name and len(parts) > 1:
        words = words_in(parts[-1])
    if not words:
        return {}
    matching = f"SELECT rowid FROM stems WHERE stems MATCH ? {row_filter} LIMIT {_MAX_HEADINGS}"
    rows = f"""SELECT chunks.id, heading, name FROM chunks CROSS JOIN documents ON documents.id = document
        WHERE chunks.id IN ({matching}) ORDER BY chunks.id"""
    found = {}
    seen = set()
    for chunk, heading, path in db.execute(rows, (f"heading : {phrase(*words)}",)):
        if is_route:
            titles = (title.lower().split()[:2] for title in heading.split(HEADING_SEPARATOR))
            score = _BY_HEADING if text.lower().split() in titles else 0
        else:
            score = _heading_score(parts, heading, path)
        if score:
            found[chunk] = score * _LATER_CHUNK if (heading, path) in seen else score
            seen.add((heading, path))
    return found
