"""Reads a document's text back out of its chunks. Call this from a thread or a worker."""

import os
from collections.abc import Iterator
from contextlib import closing

import apsw

from ctxboxd.config.gate import ReadGate
from ctxboxd.digest.reading import Selection
from ctxboxd.digest.stream import Stream, to_blocks
from ctxboxd.knowledge import store
from ctxboxd.support.errors import NoSuchName, Refusal
from ctxboxd.support.text import counted
from ctxboxd.workers.patterns import read_streams

_CHUNKS_A_BLOCK = 128


def _stream(db: apsw.Connection, document: int) -> Stream:
    ids = store.column(db, "SELECT id FROM chunks WHERE document = ? ORDER BY id", document)

    def pieces() -> Iterator[bytes]:
        query = "SELECT text FROM chunks WHERE id BETWEEN ? AND ? AND +document = ? ORDER BY id"
        for start in range(0, len(ids), _CHUNKS_A_BLOCK):
            some = ids[start : start + _CHUNKS_A_BLOCK]
            yield "".join(store.column(db, query, some[0], some[-1], document)).encode()

    first_line, text = db.execute("SELECT first_line, text FROM chunks WHERE id = ?", ids[-1:]).get
    size = db.execute("SELECT size FROM documents WHERE id = ?", (document,)).get
    ends_line = text.endswith("\n")
    lines = first_line + text.count("\n") - ends_line
    return Stream("text", lambda: to_blocks(pieces()), size, lines, ends_line)


def _find(db: apsw.Connection, name: str, gate: ReadGate) -> int:
    query = (
        "SELECT id, path FROM documents WHERE ?1 IN (name, path) AND skipped IS NULL ORDER BY id DESC LIMIT 1"
    )
    for document, path in list(db.execute(query, (name,))):
        if path:
            gate.decide(path, os.path.realpath(path)).enforce()
        return int(document)
    query = "SELECT name FROM documents WHERE source = ? AND skipped IS NULL LIMIT 1"
    if inside := db.execute(query, (name,)).get:
        raise Refusal(f"{name} is a folder. Give one of its files, such as {inside}.")
    raise NoSuchName(name)


def read_document(path: str, name: str, gate: ReadGate, selection: Selection, budget: int) -> str:
    with store.explained(path), closing(store.connect_to_read(path)) as db, db:
        stream = _stream(db, _find(db, name, gate))
        text = read_streams(name, f"{name} · {counted(stream.lines, 'line')}", [stream], selection, budget)
    return text
