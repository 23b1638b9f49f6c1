"""Reads a document's text back out of its chunks. Call this from a thread or a worker."""

from collections.abc import Iterator
from contextlib import closing

import apsw

from ctxboxd.digest.reading import Selection, read_streams
from ctxboxd.digest.stream import Stream, to_blocks
from ctxboxd.index import store
from ctxboxd.index.reader import IndexedDocument
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import counted

_CHUNKS_PER_BLOCK = 128


def _document_stream(db: apsw.Connection, document: int, name: str) -> Stream:
    """Returns a document's text as a stream, joined from its chunks."""
    ids = store.column(db, "SELECT id FROM chunks WHERE document = ? ORDER BY id", document)
    if not ids:
        raise Refusal(f"{name} was indexed anew just now. Read it again.")

    def pieces() -> Iterator[bytes]:
        query = "SELECT text FROM chunks WHERE id BETWEEN ? AND ? AND +document = ? ORDER BY id"
        for start in range(0, len(ids), _CHUNKS_PER_BLOCK):
            block = ids[start : start + _CHUNKS_PER_BLOCK]
            yield "".join(store.column(db, query, block[0], block[-1], document)).encode()

    first_line, text = db.execute("SELECT first_line, text FROM chunks WHERE id = ?", ids[-1:]).get
    size = db.execute("SELECT size FROM documents WHERE id = ?", (document,)).get
    ends_line = text.endswith("\n")
    lines = first_line + text.removesuffix("\n").count("\n")
    return Stream("text", lambda: to_blocks(pieces()), size, lines, ends_line)


def read_document(path: str, name: str, document: IndexedDocument, selection: Selection, budget: int) -> str:
    """Returns the reply of `ctx_read` for a document in the store at `path`. This may run in a worker."""
    with store.translating_errors(path), closing(store.connect_to_read(path)) as db, db:
        stream = _document_stream(db, document.id, name)
        header = f"{name} · {counted(stream.lines, 'line')}"
        if document.encoding:
            header += f" · read as {document.encoding}"
        text = read_streams(name, header, [stream], selection, budget)
    return text
