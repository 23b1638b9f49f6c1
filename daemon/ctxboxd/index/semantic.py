"""Search by meaning: embeds chunks in the background, and fuses their scores with the lexical ones."""

import hashlib
import importlib
import os
import time
from contextlib import closing, suppress
from typing import Any, NamedTuple

import apsw
import trio

from ctxboxd.index.query import parse_query
from ctxboxd.index.rerank import Scores, best_first
from ctxboxd.index.search import Ranking, Selected
from ctxboxd.index.vector_files import MODEL_FILES, obtain_model, open_vectors, set_aside_if_damaged
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import stamp
from ctxboxd.support.text import human_size
from ctxboxd.support.workers import WorkerPool

# The model has read prose. Given more weight in code, it pushes the right file out of the first five.
_WEIGHT, _WEIGHT_BESIDE_NAMES, _WEIGHT_IN_CODE = 0.7, 0.5, 0.25
# Something is always nearest. Below this, a chunk with none of the query's words is no hit.
_LEAST_SIMILAR = 0.2
_RETRY_SECONDS = 60
_QUERY_SECONDS = 10
_DOWNLOAD_VARIABLES = ("HF_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


class ModelWorkers(NamedTuple):
    """One worker embeds at the lowest priority, and another answers queries."""

    embedding: WorkerPool
    querying: WorkerPool
    models_dir: str


def in_worker(function: str, *arguments: Any) -> Any:
    """Calls a function of vectors.py by name, so that the daemon never imports numpy or the model's libraries."""
    try:
        return getattr(importlib.import_module("ctxboxd.index.vectors"), function)(*arguments)
    except (apsw.Error, ImportError) as error:
        raise Refusal(f"{type(error).__name__}: {error}") from None


def _holds_a_name(query: str) -> bool:
    has_humps = any(word[1:] != word[1:].lower() and not word.isupper() for word in query.split())
    return has_humps or len(parse_query(query).words) == 1 or any(mark in query for mark in ("_", "::", "()"))


def fuse(query: str, ranking: Ranking, similar: Scores) -> Scores:
    lexical = ranking.scores
    similar = {
        chunk: value for chunk, value in similar.items() if chunk in lexical or value >= _LEAST_SIMILAR
    }
    if not similar:
        return lexical
    weight = (
        _WEIGHT_IN_CODE
        if ranking.is_about_code
        else _WEIGHT_BESIDE_NAMES
        if _holds_a_name(query)
        else _WEIGHT
    )
    best = max(similar.values())
    floor = min(sorted(similar.values(), reverse=True)[:100][-1], best - 0.15)
    scaled = {chunk: max(0.0, (value - floor) / (best - floor)) for chunk, value in similar.items()}
    # A chunk too new to have a vector stands on its words alone.
    fused = {
        chunk: (1 - weight) * lexical.get(chunk, 0) + weight * scaled.get(chunk, lexical.get(chunk, 0))
        for chunk in (*lexical, *scaled)
    }
    return best_first(fused)


def _size_below(folder: str) -> int:
    with suppress(OSError):
        paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
        return sum(os.lstat(path).st_size for path in paths)
    return 0


class SemanticSearch:
    """Keeps one store's chunks embedded by the model that the settings name, and ranks hits with them."""

    def __init__(self, store: str, model_workers: ModelWorkers) -> None:
        self._store = store
        self._workers = model_workers
        self._env: dict[str, str] = {}
        self.model: str | None = None
        self.problem: str | None = None
        # The model's folder and its vectors' file, once the model is here.
        self._ready: tuple[str, str] | None = None
        self._failed_at = 0.0
        self._working = trio.CancelScope()
        self._wake, self.done = trio.Event(), trio.Event()

    def use(self, model: str | None, env: dict[str, str], retry: bool = False) -> None:
        self._env = {
            name: value for name, value in env.items() if name.upper().startswith(_DOWNLOAD_VARIABLES)
        }
        may_retry = retry or time.monotonic() - self._failed_at > _RETRY_SECONDS
        if model != self.model or (self.problem and may_retry):
            self.model, self.problem, self._ready = model, None, None
            self._working.cancel()
            self.wake()

    @property
    def vectors(self) -> str | None:
        return self._ready and self._ready[1]

    def wake(self) -> None:
        self.done = trio.Event() if self.done.is_set() else self.done
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake = trio.Event()
            with trio.CancelScope() as self._working:
                try:
                    if self.model and not self.problem:
                        await self._embed(self.model)
                except (Refusal, OSError, RuntimeError) as error:
                    self._fail(error)
            if not self._wake.is_set():
                self.done.set()

    def _fail(self, error: Exception) -> None:
        self.problem, self._ready, self._failed_at = str(error), None, time.monotonic()

    async def _embed(self, model: str) -> None:
        workers, ready = self._workers.embedding, self._ready
        if ready is None:
            folder = await workers.run(obtain_model, model, self._workers.models_dir, self._env)
            version = await trio.to_thread.run_sync(stamp, f"{folder}/{MODEL_FILES[1]}")
            name = hashlib.sha256(repr((folder, version and version[1:3])).encode()).hexdigest()[:12]
            ready = folder, f"{os.path.dirname(self._store)}/vectors-{name}.db"
            await workers.run(set_aside_if_damaged, ready[1])
        last: int | None = 0
        while last is not None and await trio.Path(self._store).exists():
            last = await workers.run(in_worker, "embed_next", self._store, ready[1], ready[0], last)
            self._ready = ready

    def rerank(self, query: str, ranking: Ranking, selected: Selected) -> Scores:
        """Returns the final scores, or the lexical ones if the model fails. Call this from a thread."""
        if (ready := self._ready) is None or ranking.is_literal:
            return ranking.scores

        async def ask() -> Any:
            arguments = (self._store, ready[1], ready[0], query[:2000], list(ranking.scores), *selected)
            with trio.move_on_after(_QUERY_SECONDS):
                return await self._workers.querying.run(in_worker, "similarities", *arguments)
            return None

        try:
            return fuse(query, ranking, trio.from_thread.run(ask) or {})
        except (Refusal, OSError, RuntimeError) as error:
            self._fail(error)
            return ranking.scores

    def status(self) -> str | None:
        """Says how far embedding has come. Call this from a thread."""
        if self.model is None or self.problem:
            return self.problem and f"warning: search is lexical, because {self.problem}"
        if (ready := self._ready) is None:
            if not os.path.exists(self._store):
                return f"{self.model}: nothing to embed yet"
            downloaded = _size_below(f"{self._workers.models_dir}/models--{self.model.replace('/', '--')}")
            so_far = f", {human_size(downloaded)} so far" if downloaded else ""
            return f"{self.model}: getting the model{so_far}"
        with suppress(apsw.Error), closing(open_vectors(self._store, ready[1])) as db:
            query = "SELECT count(*), total(digest IN (SELECT digest FROM vectors)) FROM chunks"
            total, done = db.execute(query).get
            return f"{self.model}: {done:,.0f} of {total:,} chunks embedded"
        return f"{self.model}: its vectors can't be read"
