"""Brings a store of format 1 to the current format, in one transaction. This runs in a worker."""

import os
from contextlib import closing

import apsw
from msgspec.structs import replace

from ctxboxd.index import schema, store
from ctxboxd.index.chunking import Chunk
from ctxboxd.index.indexing import indexed
from ctxboxd.index.store import Source
from ctxboxd.index.writer import add_full_text
from ctxboxd.support.files import is_within


def _placed(source: Source, checkouts: dict[str, str]) -> tuple[Source, str]:
    """Gives the source with its path inside its checkout, and that checkout."""
    holding = [root for root in checkouts if source.is_on_disk and is_within(source.location, root)]
    if not holding:
        return source, schema.EVERYWHERE
    root = max(holding, key=len)
    return replace(source, within=os.path.relpath(source.location, root)), checkouts[root]


def _from_format_1(db: apsw.Connection, checkouts: dict[str, str]) -> None:
    db.execute(
        "DROP TABLE stems; DROP TABLE trigrams; DROP TABLE words; ALTER TABLE documents RENAME TO earlier"
    )
    db.execute(schema.DOCUMENTS + schema.FULL_TEXT)
    db.execute("INSERT INTO documents SELECT id, source, name, digest, size, skipped, 0, '' FROM earlier")
    for source, checkout in (_placed(source, checkouts) for source in store.sources_in(db)):
        store.define(db, source)
        # With no recipe, each file is read again in the background, and code is then chunked as code.
        db.execute(
            "INSERT INTO places SELECT ?, source, name, id, path, stamp, NULL FROM earlier WHERE source = ?",
            (checkout, source.name),
        )
    db.execute("DROP TABLE earlier")
    query = "SELECT id, heading, first_line, last_line, text FROM chunks WHERE document = ? ORDER BY id"
    for document, name in list(db.execute("SELECT id, name FROM documents ORDER BY id")):
        rows = list(db.execute(query, (document,)))
        entry = indexed(name, (Chunk(*row[1:]) for row in rows), is_code=False)
        add_full_text(db, [(document, [row[0] for row in rows], entry)])


def migrate(path: str, checkouts: dict[str, str]) -> None:
    """`checkouts` has the name in `places` for the root of each of the project's checkouts."""
    with store.explained(path), closing(apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE)) as db:
        db.set_busy_timeout(120_000)
        with db:
            if db.pragma("user_version") == 1:
                _from_format_1(db, checkouts)
                db.pragma("user_version", schema.FORMAT)
        db.execute("PRAGMA incremental_vacuum").fetchall()
