"""Search by meaning: embeds chunks in the background, and fuses their scores with the lexical ones."""

import hashlib
import importlib
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import apsw
import trio

from ctxboxd.index.query import parse_query
from ctxboxd.index.rerank import Scores, best_first
from ctxboxd.index.search import FEEDBACK_MIN_QUERY_WORDS, DocumentFilter, Ranking
from ctxboxd.index.store import open_vectors, set_aside_damaged_vectors
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import stamp
from ctxboxd.support.text import human_size
from ctxboxd.support.workers import WorkerPool

# The model's share of a score. It was trained on prose: with more weight in code, it pushes the right file out of
# the first five.
_WEIGHT, _WEIGHT_BESIDE_NAMES, _WEIGHT_IN_CODE = 0.78, 0.6, 0.4
# Some chunk is always the nearest. Below this similarity, one with none of the query's words is no hit.
_MIN_SIMILARITY = 0.2
_MODEL_FILES = ("tokenizer.json", "onnx/model_quantized.onnx")
_RETRY_SECONDS = 60
_QUERY_SECONDS = 10
_DOWNLOAD_VARIABLES = ("HF_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


class ModelWorkers(NamedTuple):
    """One worker embeds at the lowest priority, and another answers queries."""

    embedding: WorkerPool
    querying: WorkerPool
    models_dir: str


class _ModelPaths(NamedTuple):
    # The tokenizer and the weights.
    model: tuple[str, str]
    vectors: str


def obtain_model(name: str, cache: str, env: dict[str, str]) -> str:
    """Returns the model's folder, and downloads the model if it isn't in `cache`. This runs in a worker."""
    if not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
        raise Refusal('the extra is not installed; in the ctxbox checkout, run pip install ".[semantic]"')
    if name.startswith("/"):
        if missing := [file for file in _MODEL_FILES if not os.path.isfile(f"{name}/{file}")]:
            raise Refusal(f"{name} has no {missing[0]}; correct search.model")
        return name
    os.environ.update(env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file, cache_dir=cache) for file in _MODEL_FILES]
        if not all(isinstance(path, str) for path in found):
            found = [hf_hub_download(name, file, cache_dir=cache) for file in _MODEL_FILES]
    except Exception as error:  # The library raises many kinds of error, and all mean the same here.
        raise Refusal(
            f"{name} can't be downloaded ({' '.join(str(error).split())[:200]}); check search.model"
        ) from None
    return os.path.dirname(str(found[0]))


def in_worker(function: str, *arguments: Any) -> Any:
    """Calls a function of vectors.py by name, so that the daemon never imports numpy or the model's libraries."""
    try:
        return getattr(importlib.import_module("ctxboxd.index.vectors"), function)(*arguments)
    except (apsw.Error, ImportError) as error:
        raise Refusal(f"{type(error).__name__}: {error}") from None


def _model_weight(query: str, ranking: Ranking) -> float:
    if ranking.is_about_code:
        return _WEIGHT_IN_CODE
    return _WEIGHT_BESIDE_NAMES if 1 in parse_query(query).names.values() else _WEIGHT


def feedback_weight(query: str, ranking: Ranking) -> float | None:
    """Returns the model's share in choosing the hits that a long question is moved towards. Others aren't moved."""
    is_long = len(parse_query(query).words) >= FEEDBACK_MIN_QUERY_WORDS
    return _model_weight(query, ranking) if is_long and not ranking.is_about_code else None


def fuse(query: str, ranking: Ranking) -> Scores:
    """Mixes the scores by words with the model's similarities, each as a share of the best."""
    lexical = ranking.scores
    best = max([_MIN_SIMILARITY, *ranking.similarities.values()])
    by_meaning = {
        chunk: max(0, value) / best
        for chunk, value in ranking.similarities.items()
        if chunk in lexical or value >= _MIN_SIMILARITY
    }
    if not by_meaning:
        return lexical
    weight = _model_weight(query, ranking)
    # A chunk that is too new to have a vector is scored by its words alone.
    fused = {chunk: (1 - weight) * lexical.get(chunk, 0) + weight * value for chunk, value in by_meaning.items()}
    return best_first(lexical | fused)


def _size_below(folder: str) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            # A download renames its files as they finish.
            with logging_failure("measuring the model's download", expected=(FileNotFoundError,)):
                size += os.lstat(f"{parent}/{name}").st_size
    return size


class SemanticSearch:
    """Keeps one store's chunks embedded by the model that the settings name, and ranks hits with them."""

    def __init__(self, store: str, model_workers: ModelWorkers) -> None:
        self._store = store
        self._workers = model_workers
        self._env: dict[str, str] = {}
        self.model: str | None = None
        self.problem: str | None = None
        # None until the model is on disk and has embedded its first batch.
        self._ready: _ModelPaths | None = None
        self._failed_at = 0.0
        self._working = trio.CancelScope()
        self._wake = trio.Event()
        # It is set when all chunks are embedded, or the model has failed.
        self.done = trio.Event()

    def use(self, model: str | None, env: dict[str, str], retry: bool = False) -> None:
        """Switches to the caller's model. One that has failed is tried again after a while, or at once with `retry`."""
        self._env = {name: value for name, value in env.items() if name.upper().startswith(_DOWNLOAD_VARIABLES)}
        may_retry = retry or time.monotonic() - self._failed_at > _RETRY_SECONDS
        if model != self.model or (self.problem and may_retry):
            self.model = model
            self.problem = self._ready = None
            self._working.cancel()
            self.wake()

    @property
    def vectors(self) -> str | None:
        """The path of the vectors' database, once it is known."""
        return self._ready.vectors if self._ready else None

    def wake(self) -> None:
        """Has new chunks embedded."""
        if self.done.is_set():
            self.done = trio.Event()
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
        self.problem = str(error)
        self._ready = None
        self._failed_at = time.monotonic()

    async def _embed(self, model: str) -> None:
        workers, ready = self._workers.embedding, self._ready
        if ready is None:
            folder = await workers.run(obtain_model, model, self._workers.models_dir, self._env)
            tokenizer, weights = (f"{folder}/{file}" for file in _MODEL_FILES)
            version = await trio.to_thread.run_sync(stamp, weights)
            # Other weights in the same folder, known by their size and time, get vectors of their own.
            name = hashlib.sha256(repr((folder, version and version[1:3])).encode()).hexdigest()[:12]
            ready = _ModelPaths((tokenizer, weights), f"{os.path.dirname(self._store)}/vectors-{name}.db")
            await workers.run(set_aside_damaged_vectors, ready.vectors)
        last: int | None = 0
        while last is not None and await trio.Path(self._store).exists():
            last = await workers.run(in_worker, "embed_next", self._store, ready.vectors, ready.model, last)
            self._ready = ready

    def rerank(self, query: str, ranking: Ranking, selected: DocumentFilter) -> Scores:
        """Returns the final scores, or the lexical ones if the model fails. Call this from a thread."""
        if (ready := self._ready) is None or ranking.is_literal:
            return ranking.scores

        feedback = feedback_weight(query, ranking)

        async def ask() -> Any:
            paths = self._store, ready.vectors, ready.model
            arguments = *paths, query[:2000], ranking.scores, feedback, selected.documents, selected.is_inverted
            with trio.move_on_after(_QUERY_SECONDS):
                return await self._workers.querying.run(in_worker, "similarities", *arguments)
            return None

        try:
            ranking.similarities.update(trio.from_thread.run(ask) or {})
        except (Refusal, OSError, RuntimeError) as error:
            self._fail(error)
        return fuse(query, ranking)

    async def wait_until_done(self, report: Callable[[str], None]) -> None:
        """Returns when every chunk is embedded or the model has failed. It reports the status each second."""
        while self.model and not self.done.is_set():
            status = await trio.to_thread.run_sync(self.status)
            report(status or "")
            with trio.move_on_after(1):
                await self.done.wait()

    async def wait_for_vectors(self) -> None:
        """Returns when it is known which vectors belong to the model, or that none do."""
        while not (self.vectors or self.done.is_set()):  # noqa: ASYNC110
            await trio.sleep(0.05)

    def status(self) -> str | None:
        """Returns how far embedding has come, or None without a model. Call this from a thread."""
        if self.problem:
            return f"warning: search is lexical, because {self.problem}"
        if self.model is None:
            return None
        if (ready := self._ready) is None:
            if not os.path.exists(self._store):
                return f"{self.model}: nothing to embed yet"
            downloaded = _size_below(f"{self._workers.models_dir}/models--{self.model.replace('/', '--')}")
            so_far = f", {human_size(downloaded)} so far" if downloaded else ""
            return f"{self.model}: getting the model{so_far}"
        with suppress(apsw.Error), closing(open_vectors(self._store, ready.vectors)) as db:
            query = "SELECT count(*), total(digest IN (SELECT digest FROM vectors)) FROM chunks"
            total, done = db.execute(query).get
            return f"{self.model}: {done:,.0f} of {total:,} chunks embedded"
        return f"{self.model}: its vectors can't be read"
