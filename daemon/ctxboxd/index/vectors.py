"""The embedding model and its vectors. These functions run in worker processes, which alone import the extra.

Vectors are kept by chunk content, in a file of their own for each model, so that an unchanged chunk
is never embedded twice and the store itself doesn't depend on any model.
"""

import os
from contextlib import closing
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ctxboxd.index.store import open_vectors
from ctxboxd.support.errors import Refusal

_MAX_TOKENS = 256
_BATCH = 16
# A long question is moved towards the mean of this many of its best hits, with this weight.
_FEEDBACK_CHUNKS, _FEEDBACK_WEIGHT = 3, 0.6
# How many chunks are compared exactly, and how many of the nearest are returned.
_SHORTLIST, _NEAREST = 2000, 100
# A model with a vocabulary this small knows one language. Words of another break into more tokens than this.
_MONOLINGUAL_VOCABULARY = 60_000
_MAX_TOKENS_PER_WORD = 2.2


class _EmbeddingModel:
    def __init__(self, tokenizer: str, weights: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self._tokenizer = Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:  # Both libraries raise bare exceptions.
            raise Refusal(f"the model in {os.path.dirname(tokenizer)} can't be loaded: {str(error)[:200]}") from None

    def tokens(self, text: str) -> list[int]:
        ids = list(self._tokenizer.encode(text[: 8 * _MAX_TOKENS], padding=None, truncation=None).ids)
        return ids if len(ids) <= _MAX_TOKENS else [*ids[: _MAX_TOKENS - 1], ids[-1]]

    def understands(self, query: str) -> bool:
        """Whether the query is in a language that the model knows."""
        letters = [letter for letter in query if letter.isalpha()]
        if not letters or self._tokenizer.get_vocab_size() > _MONOLINGUAL_VOCABULARY:
            return bool(letters)
        words = " ".join("".join(letter if letter.isalnum() else " " for letter in query).split())
        is_latin = sum(letter < "\u0250" for letter in letters) > 0.8 * len(letters)
        return is_latin and len(self.tokens(words)) - 2 <= _MAX_TOKENS_PER_WORD * len(words.split()) + 1

    def embed(self, text: str) -> NDArray[np.float32]:
        ids = np.array([self.tokens(text)], dtype=np.int64)
        offered = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = {item.name: offered[item.name] for item in self._session.get_inputs()}
        output = self._session.run(None, inputs)[0][0]
        vector: NDArray[np.float32] = output.mean(axis=0) if output.ndim == 2 else output
        return (vector / (np.linalg.norm(vector) or 1)).astype(np.float32)


_load_model = lru_cache(2)(_EmbeddingModel)


def embed_next(store: str, vectors: str, model_files: tuple[str, str], after: int) -> int | None:
    """Embeds a batch of the chunks whose ids are past `after`. Returns the last one's id, or None when all are done."""
    model = _load_model(*model_files)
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


class _Arrays(NamedTuple):
    """Each array has one row for each chunk."""

    ids: NDArray[Any]
    documents: NDArray[Any]
    vectors: NDArray[Any]
    # The signs of the vectors' values, as bits.
    signs: NDArray[Any]


class _Matrix:
    """A store's vectors in memory, in chunk order. Chunk ids only grow, so only new rows are read."""

    def __init__(self, store: str, vectors: str) -> None:
        self._db = open_vectors(store, vectors)
        self._version: object = None
        # The share of the chunks that have a vector.
        self.coverage = 0.0
        self._arrays: _Arrays | None = None

    def refreshed(self) -> _Arrays | None:
        """Reads the new vectors and returns all, or None if there are none."""
        db = self._db
        version = db.pragma("data_version"), db.pragma("data_version", schema="store")
        if version == self._version:
            return self._arrays
        self._version = version
        total = db.execute("SELECT count(*) FROM chunks").get
        if self._arrays and len(self._arrays.ids) > 1.2 * total:
            self._arrays = None  # Too many of them are deleted chunks.
        last = int(self._arrays.ids[-1]) if self._arrays else 0
        query = "SELECT id, document, vector FROM chunks LEFT JOIN vectors USING (digest) WHERE id > ? ORDER BY id"
        with closing(db.execute(query, (last,))) as cursor:
            rows = list(takewhile(lambda row: row[2] is not None, cursor))
        if rows:
            ids, documents, blobs = zip(*rows, strict=True)
            matrix = np.frombuffer(b"".join(blobs), np.float16).reshape(len(rows), -1)
            new = _Arrays(np.array(ids), np.array(documents), matrix, _signs(matrix))
            if self._arrays:
                new = _Arrays(*(np.concatenate(pair) for pair in zip(self._arrays, new, strict=True)))
            self._arrays = new
            last = ids[-1]
        self.coverage = 1 - db.execute("SELECT count(*) FROM chunks WHERE id > ?", (last,)).get / (total or 1)
        return self._arrays


def _signs(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    padded = np.pad(vectors > 0, ((0, 0), (0, -vectors.shape[1] % 64)))
    return np.packbits(padded, axis=1).view(np.uint64)


@lru_cache(4)
def _matrix(store: str, vectors: str, _inodes: tuple[int, int]) -> _Matrix:
    return _Matrix(store, vectors)


def similarities(
    store: str,
    vectors: str,
    model_files: tuple[str, str],
    query: str,
    lexical: dict[int, float],
    feedback: float | None,
    documents: tuple[int, ...],
    is_inverted: bool,
) -> dict[int, float] | None:
    """Returns the similarity to the query of the nearest chunks and of those that have a `lexical` score.

    With `feedback`, the query is moved towards its best hits, and the model has that share in choosing them.
    `documents` and `is_inverted` are a `DocumentFilter`. Returns None if the model doesn't know the query's
    language, or too few chunks have vectors.
    """
    model = _load_model(*model_files)
    if not model.understands(query):
        return None
    matrix = _matrix(store, vectors, (os.stat(store).st_ino, os.stat(vectors).st_ino))
    if not (arrays := matrix.refreshed()) or matrix.coverage < 0.9:
        return None
    ids, owners, stored, signs = arrays
    query_vector = model.embed(query)
    rows = np.flatnonzero(np.isin(owners, documents, invert=is_inverted))
    if len(rows) > _SHORTLIST:
        # Signs alone rule out most chunks, for a sixteenth of the memory traffic.
        differing = np.bitwise_count(signs ^ _signs(query_vector[None])).sum(axis=1, dtype=np.uint16)[rows]
        rows = rows[np.argpartition(differing, _SHORTLIST)[:_SHORTLIST]]
    positions = np.minimum(np.searchsorted(ids, [*lexical]), len(ids) - 1)
    by_words = positions[ids[positions] == [*lexical]]
    rows = np.union1d(rows, by_words)
    shortlist = stored[rows].astype(np.float32)
    found = shortlist @ query_vector
    if feedback and (best := found.max(initial=0)) > 0:
        scores = np.array([lexical.get(chunk, 0) for chunk in ids[rows].tolist()])
        leaders = np.argsort(-(1 - feedback) * scores - feedback * found / best)[:_FEEDBACK_CHUNKS]
        found = shortlist @ (query_vector + _FEEDBACK_WEIGHT * shortlist[leaders].mean(axis=0))
        # The move makes its own hits look close. That says nothing about how well the question was answered.
        found *= best / found.max()
    chosen = np.union1d(np.argsort(-found)[:_NEAREST], np.searchsorted(rows, by_words))
    return dict(zip(ids[rows[chosen]].tolist(), found[chosen].tolist(), strict=True))
