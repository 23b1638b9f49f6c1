"""Finds the chunks headed by what a query names, such as `Ruleset.eval` or `GET /pets`. Call this from a thread."""

import re

import apsw

from ctxboxd.index.formats.base import SEPARATOR
from ctxboxd.index.query import Query, phrase
from ctxboxd.index.rerank import Scores
from ctxboxd.index.words import words_in

_ROUTE = re.compile(r"[A-Za-z]{3,7} /\S*")
_MOST_HEADINGS = 2000
_BY_HEADING, _BY_PATH, _LATER_CHUNK = 1.0, 0.6, 0.8


def _fit(parts: list[str], heading: str, path: str) -> float:
    """A Go package or a Python module is named by its path, and not in the heading."""
    *owners, name = parts
    *above, own = re.findall(r"\w+", heading) or [""]
    if own != name:
        return 0
    if owners[-1] in above:
        return _BY_HEADING
    return _BY_PATH / (1 + len(above)) if owners[-1] in re.findall(r"\w+", path)[-3:] else 0


def headed_by(db: apsw.Connection, text: str, query: Query, within: str) -> Scores:
    """Gives a share up to 1 for each. `within` is a condition on the rowid."""
    text = text.strip()
    parts = [part for part in re.findall(r"\w+", text.rpartition(" ")[2]) if part != "prototype"]
    is_route = _ROUTE.fullmatch(text)
    words = words_in(text if is_route else parts[-1] if query.is_one_name and len(parts) > 1 else "")
    if not words:
        return {}
    matching = f"SELECT rowid FROM stems WHERE stems MATCH ? {within} LIMIT {_MOST_HEADINGS}"
    rows = f"""SELECT chunks.id, heading, name FROM chunks CROSS JOIN documents ON documents.id = document
        WHERE chunks.id IN ({matching}) ORDER BY chunks.id"""
    found, seen = {}, set()
    for chunk, heading, path in db.execute(rows, (f"heading : {phrase(*words)}",)):
        titles = (title.lower().split()[:2] for title in heading.split(SEPARATOR))
        if fit := _BY_HEADING * (text.lower().split() in titles) if is_route else _fit(parts, heading, path):
            found[chunk] = fit * (_LATER_CHUNK if (heading, path) in seen else 1)
            seen.add((heading, path))
    return found
