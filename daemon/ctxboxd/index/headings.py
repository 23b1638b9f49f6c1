"""Finds the chunks whose heading a query spells, such as a qualified name or a route. Call this from a thread."""

import re

import apsw

from ctxboxd.index.formats.base import HEADING_SEPARATOR
from ctxboxd.index.query import Query, phrase
from ctxboxd.index.rerank import Scores
from ctxboxd.index.words import words_in

_ROUTE = re.compile(r"[A-Za-z]{3,7} /\S*")
_MAX_HEADINGS = 2000
# The score for `a.b` where the heading ends in `b`, and `a` is in the heading or else in the file's path.
_BY_HEADING, _BY_PATH = 1.0, 0.6
# The factor for each chunk of a section but its first.
_LATER_CHUNK = 0.8


def _heading_score(parts: list[str], heading: str, path: str) -> float:
    """Scores a heading against a dotted name. A Go package or a Python module is named only by the path."""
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
