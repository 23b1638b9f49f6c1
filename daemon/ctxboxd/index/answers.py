"""Makes the answer to a query from its ranked chunks: the hits, their tables' headers and a name's uses.

Call this from a thread.
"""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice, takewhile
from operator import itemgetter

import apsw

from ctxboxd.index.hits import Hit, QueryHits, QueryResult
from ctxboxd.index.query import phrase
from ctxboxd.index.rerank import Role, Scores, role_of
from ctxboxd.index.scanning import file_stamp
from ctxboxd.index.search import CHUNKS_OF, DocumentFilter, Ranking, Searcher
from ctxboxd.index.secret_values import mask_secrets
from ctxboxd.index.sources import ALL_CHECKOUTS, Permission, is_outdated
from ctxboxd.index.store import as_json, column
from ctxboxd.index.table_headers import Line, header_above, header_of_values, is_separated_values, numbered_lines
from ctxboxd.index.uses import ReadChunk, Use, Uses, name_to_list, uses_in, whole_name
from ctxboxd.index.words import short_name, spelling_token, words_in
from ctxboxd.support.files import real_path

# A condition on `places`. The query's first parameter is the checkout.
IN_CHECKOUT = f"checkout IN (?1, '{ALL_CHECKOUTS}')"
# The search for a name's uses stops after this many. It reads them, source first, from at most this many chunks.
_MAX_USES, _MAX_LISTED_CHUNKS = 400, 2000
_ORDER: tuple[Role, ...] = ("source", "test", "example", "docs", "generated")


def current_stamp(path: str) -> str | None:
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None


class VisibleChunks:
    """Reads chunks for one search. It asks the disk and the rules, so a deleted or denied file is never shown."""

    def __init__(self, db: apsw.Connection, allowed: Permission) -> None:
        self._db, self._allowed = db, allowed
        self._is_visible: dict[tuple[str, str], bool] = {}
        # By source, the paths that have changed since they were indexed.
        self.stale: dict[str, set[str]] = {}

    def read(self, chunks: Iterable[int]) -> Iterator[ReadChunk]:
        """Yields the chunks in order. One that several sources hold comes once."""
        query = f"""SELECT source, name, path, stamp, heading, first_line, last_line, text, recipe
            FROM chunks CROSS JOIN places USING (document) WHERE {IN_CHECKOUT} AND id = ?2"""
        seen = set()
        for chunk in chunks:
            for row in list(self._db.execute(query, (self._allowed.checkout, chunk))):
                source, name, path, stamp, heading, first, last, text, recipe = row
                if path and not self._check(source, path, stamp):
                    continue
                if path and name != source and is_outdated(recipe):
                    heading, text = mask_secrets(name, heading), mask_secrets(name, text)
                if (path or name, first, text) not in seen:
                    seen.add((path or name, first, text))
                    yield ReadChunk(chunk, name, heading, first, last, text)

    def _check(self, source: str, path: str, stamp: str) -> bool:
        if (source, path) not in self._is_visible:
            if (current := current_stamp(path)) != stamp:
                self.stale.setdefault(source, set()).add(path)
            is_allowed = current is not None and self._allowed.gate.decide(path, real_path(path)).effect == "allow"
            self._is_visible[source, path] = is_allowed
        return self._is_visible[source, path]


def _defining(db: apsw.Connection, name: str, chunks: list[int]) -> set[int]:
    """Returns those of the chunks that define the name, exactly as it is spelt."""
    query = "SELECT rowid FROM stems WHERE stems MATCH ? AND +rowid IN (SELECT value FROM json_each(?))"
    return set(column(db, query, f"defined : {phrase(spelling_token(name))}", as_json(chunks)))


def _find_uses(
    db: apsw.Connection, name: str, selected: DocumentFilter, read: Callable[[Iterable[int]], Iterator[ReadChunk]]
) -> Uses:
    """Returns the lines that have the whole name, source first. `read` leaves out what the caller may not see."""
    matching = f"SELECT rowid FROM stems WHERE stems MATCH ?1 {selected.condition(CHUNKS_OF)}"
    query = f"""SELECT name, source, is_code, json_group_array(chunk), count(*) FROM (
            SELECT chunks.id AS chunk, document FROM ({matching}) AS matching
            CROSS JOIN chunks ON chunks.id = matching.rowid WHERE instr(text, ?2) LIMIT {_MAX_LISTED_CHUNKS}
        ) CROSS JOIN documents ON documents.id = document GROUP BY document"""
    rows = list(db.execute(query, (f"body : {phrase(*words_in(name))}", name)))
    rows.sort(key=lambda row: (_ORDER.index(role_of(short_name(row[0], row[1]), bool(row[2]))), row[0]))
    pattern = whole_name(name)
    # A line that is longer than a chunk is in several.
    found: dict[tuple[str, int], Use] = {}
    for chunk in read(chunk for row in rows for chunk in sorted(json.loads(row[3]))):
        if len(found) >= _MAX_USES:
            return Uses(name, [*found.values()], is_complete=False)
        found |= {(use.file, use.line): use for use in uses_in(chunk, pattern)}
    return Uses(name, [*found.values()], is_complete=sum(row[4] for row in rows) < _MAX_LISTED_CHUNKS)


def _header_before(db: apsw.Connection, chunk: ReadChunk) -> Line | None:
    """Returns the header of the table in which a chunk begins, if it does."""
    document = "(SELECT document FROM chunks WHERE id = ?1)"
    if is_separated_values(chunk.file):
        first = (
            f"SELECT first_line, text FROM chunks WHERE id = (SELECT min(id) FROM chunks WHERE document = {document})"
        )
        return header_of_values(numbered_lines(*db.execute(first, (chunk.id,)).get))

    def upwards() -> Generator[Line, None, None]:
        yield chunk.first_line, chunk.text.partition("\n")[0]
        # A document's chunks have consecutive ids.
        query = f"SELECT first_line, text, document = {document} FROM chunks WHERE id < ?1 ORDER BY id DESC"
        with closing(db.execute(query, (chunk.id,))) as earlier:
            for first_line, text, _ in takewhile(itemgetter(2), earlier):
                yield from reversed(numbered_lines(first_line, text))

    with closing(upwards()) as lines:
        return header_above(lines)


def answer_for(
    searcher: Searcher,
    query: str,
    ranking: Ranking,
    selected: DocumentFilter,
    visible: VisibleChunks,
    scores: Scores,
    limit: int,
) -> QueryHits:
    """Returns a query's best `limit` hits. `scores` are in their final order."""
    db, chunks = searcher.db, list(islice(visible.read(scores), limit))
    origins = searcher.origins(scores)
    weak = searcher.weak_hits(ranking, [each.id for each in chunks])
    hits = [
        Hit(file, heading, first, last, round(scores[chunk], 4), text, chunk in weak)
        for chunk, file, heading, first, last, text in chunks
    ]
    in_code = {each.id for each in chunks if origins[each.id].is_code}
    definitions = _defining(db, ranking.name, [*in_code]) if ranking.name and in_code else set()
    uses = None
    if in_code and words_in(ranking.name) and (name := name_to_list(query, ranking.name, chunks, definitions)):
        uses = _find_uses(db, name, selected, visible.read)
    # Beside a list of uses, the only passages are the name's definitions or, without any, what documents say of it.
    is_listed = uses is not None and bool(definitions or uses.found)
    shown = (definitions or {each.id for each in chunks} - in_code) if is_listed else scores.keys()
    passages = {
        rank: None if each.id in in_code else _header_before(db, each)
        for rank, each in enumerate(chunks)
        if each.id in shown
    }
    answer = QueryResult(query, hits, ranking.corrections)
    return QueryHits(answer, ranking.terms, ranking.name, passages, uses if is_listed else None)
