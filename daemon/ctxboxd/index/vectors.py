"""The embedding model and its vectors. These functions run in worker processes, which alone import the extra.

Vectors are kept by chunk content, in a file of their own for each model, so that an unchanged chunk
is never embedded twice and the store itself doesn't depend on any model.
"""

import os
from contextlib import closing
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ctxboxd.index.vector_files import MODEL_FILES, open_vectors
from ctxboxd.support.errors import Refusal

_MOST_TOKENS = 256
_BATCH = 16
_FEEDBACK_FROM, _FEEDBACK_CHUNKS, _AGREEMENT = 12, 3, 0.6
_SHORTLIST, _NEAREST = 2000, 100
# A vocabulary this small is one language's.
_MONOLINGUAL_VOCABULARY = 60_000
_MOST_TOKENS_A_WORD = 2.2


class _Model:
    def __init__(self, folder: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self._tokenizer = Tokenizer.from_file(f"{folder}/{MODEL_FILES[0]}").compile()
            self._session = onnxruntime.InferenceSession(
                f"{folder}/{MODEL_FILES[1]}", options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Both libraries raise bare exceptions.
            raise Refusal(f"the model in {folder} can't be loaded: {str(error)[:200]}") from None

    def tokens(self, text: str) -> list[int]:
        ids = list(self._tokenizer.encode(text[: 8 * _MOST_TOKENS], padding=None, truncation=None).ids)
        return ids if len(ids) <= _MOST_TOKENS else [*ids[: _MOST_TOKENS - 1], ids[-1]]

    def understands(self, query: str) -> bool:
        letters = [letter for letter in query if letter.isalpha()]
        if not letters or self._tokenizer.get_vocab_size() > _MONOLINGUAL_VOCABULARY:
            return bool(letters)
        words = " ".join("".join(letter if letter.isalnum() else " " for letter in query).split())
        is_latin = sum(letter < "\u0250" for letter in letters) > 0.8 * len(letters)
        return is_latin and len(self.tokens(words)) - 2 <= _MOST_TOKENS_A_WORD * len(words.split()) + 1

    def embed(self, text: str) -> NDArray[np.float32]:
        ids = np.array([self.tokens(text)], dtype=np.int64)
        offered = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        inputs = {item.name: offered[item.name] for item in self._session.get_inputs()}
        output = self._session.run(None, inputs)[0][0]
        vector: NDArray[np.float32] = output.mean(axis=0) if output.ndim == 2 else output
        return (vector / (np.linalg.norm(vector) or 1)).astype(np.float32)


@lru_cache(2)
def _model(folder: str) -> _Model:
    return _Model(folder)


def embed_next(store: str, vectors: str, folder: str, after: int) -> int | None:
    """Embeds a few chunks past `after`. Gives the last one's id, or None when all are done."""
    model = _model(folder)
    with closing(open_vectors(store, vectors)) as db:
        missing = """SELECT id, digest, heading, text FROM chunks
            WHERE id > ? AND digest NOT IN (SELECT digest FROM vectors)"""
        rows = list(db.execute(f"{missing} ORDER BY id LIMIT {_BATCH}", (after,)))
        if not rows:
            db.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM chunks)")
            return None
        embedded = []
        for _, digest, heading, text in rows:
            # A section's first chunk already begins with its title.
            whole = text if heading.rpartition(" > ")[2] in text[:300] else f"{heading}\n{text}"
            embedded.append((digest, model.embed(whole.lstrip("# ")).astype(np.float16).tobytes()))
        with db:
            db.executemany("REPLACE INTO vectors VALUES (?, ?)", embedded)
        return int(rows[-1][0])


class _Matrix:
    """A store's vectors in memory, in chunk order. Chunk ids only grow, so only new rows are read."""

    def __init__(self, store: str, vectors: str) -> None:
        self._db = open_vectors(store, vectors)
        self._version: object = None
        self.coverage = 0.0
        self._parts: list[NDArray[Any]] = []

    def refreshed(self) -> list[NDArray[Any]]:
        """Returns the chunk ids, their documents, their vectors, and the signs of those as bits."""
        db = self._db
        version = db.pragma("data_version"), db.pragma("data_version", schema="store")
        if version == self._version:
            return self._parts
        self._version, total = version, db.execute("SELECT count(*) FROM chunks").get
        if self._parts and len(self._parts[0]) > 1.2 * total:
            self._parts = []  # Too many of them are deleted chunks.
        last = int(self._parts[0][-1]) if self._parts else 0
        query = "SELECT id, document, vector FROM chunks LEFT JOIN vectors USING (digest) WHERE id > ? ORDER BY id"
        with closing(db.execute(query, (last,))) as cursor:
            rows = list(takewhile(lambda row: row[2] is not None, cursor))
        if rows:
            ids, documents, blobs = zip(*rows, strict=True)
            matrix = np.frombuffer(b"".join(blobs), np.float16).reshape(len(rows), -1)
            new = [np.array(ids), np.array(documents), matrix, _signs(matrix)]
            if self._parts:
                new = [np.concatenate(pair) for pair in zip(self._parts, new, strict=True)]
            self._parts, last = new, ids[-1]
        self.coverage = 1 - db.execute("SELECT count(*) FROM chunks WHERE id > ?", (last,)).get / (total or 1)
        return self._parts


def _signs(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    padded = np.pad(vectors > 0, ((0, 0), (0, -vectors.shape[1] % 64)))
    return np.packbits(padded, axis=1).view(np.uint64)


@lru_cache(4)
def _matrix(store: str, vectors: str, _inodes: tuple[int, int]) -> _Matrix:
    return _Matrix(store, vectors)


def similarities(
    store: str,
    vectors: str,
    folder: str,
    query: str,
    also: list[int],
    documents: tuple[int, ...],
    are_left_out: bool,
) -> dict[int, float] | None:
    """Scores the nearest chunks and those in `also`. Returns None if the model or its vectors can't serve."""
    model = _model(folder)
    if not model.understands(query):
        return None
    matrix = _matrix(store, vectors, (os.stat(store).st_ino, os.stat(vectors).st_ino))
    if not (parts := matrix.refreshed()) or matrix.coverage < 0.9:
        return None
    ids, owners, stored, signs = parts
    wanted = model.embed(query)
    rows = np.flatnonzero(np.isin(owners, documents, invert=are_left_out))
    if len(rows) > _SHORTLIST:
        # Signs alone rule out most chunks, for a sixteenth of the memory traffic.
        differing = np.bitwise_count(signs ^ _signs(wanted[None])).sum(axis=1, dtype=np.uint16)[rows]
        rows = rows[np.argpartition(differing, _SHORTLIST)[:_SHORTLIST]]
    shortlist = stored[rows].astype(np.float32)
    nearest = rows[np.argsort(-(shortlist @ wanted))[:_NEAREST]]
    places = np.minimum(np.searchsorted(ids, also), len(ids) - 1)
    lexical = places[ids[places] == also]
    if len(nearest) and len(query.split()) >= _FEEDBACK_FROM:
        # A long question leans towards the best hits that its words and its meaning agree on.
        leaders = stored[lexical[:_FEEDBACK_CHUNKS]].astype(np.float32)
        best = float(stored[nearest[0]].astype(np.float32) @ wanted)
        agreed = leaders[leaders @ wanted >= _AGREEMENT * best]
        wanted = wanted + agreed.sum(axis=0) / _FEEDBACK_CHUNKS
        wanted /= np.linalg.norm(wanted) or 1
        nearest = rows[np.argsort(-(shortlist @ wanted))[:_NEAREST]]
    chosen = np.union1d(nearest, lexical)
    return dict(zip(ids[chosen].tolist(), (stored[chosen].astype(np.float32) @ wanted).tolist(), strict=True))
