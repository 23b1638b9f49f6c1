"""Gets the embedding model's files, and opens the database of its vectors. It needs none of the extra's imports."""

import glob
import os
import sys
from contextlib import closing, suppress
from importlib.util import find_spec

import apsw

from ctxboxd.index.store import rewrite, set_aside, uri
from ctxboxd.support.errors import Refusal

TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "onnx/model_quantized.onnx"
_MODEL_FILES = (TOKENIZER_FILE, WEIGHTS_FILE)


def open_vectors(store: str, vectors: str) -> apsw.Connection:
    """Opens or creates a database of vectors, with the store attached."""
    db = apsw.Connection(vectors, apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI)
    db.set_busy_timeout(30_000)
    db.pragma("journal_mode", "wal")
    db.pragma("synchronous", "normal")
    db.execute("CREATE TABLE IF NOT EXISTS vectors (digest INTEGER PRIMARY KEY, vector BLOB NOT NULL)")
    db.execute("ATTACH ? AS store", (uri(store, "mode=rw"),))
    return db


def forget_unused_vectors(store: str) -> None:
    """Erases the vectors of deleted chunks, because much of a text can be worked out from its vector."""
    for path in glob.glob(f"{glob.escape(os.path.dirname(store))}/vectors-*.db"):
        with suppress(apsw.CorruptError, apsw.NotADBError), closing(open_vectors(store, path)) as db:
            db.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM chunks); DETACH store")
            rewrite(db)


def set_aside_if_damaged(vectors: str) -> None:
    """Sets damaged vectors aside, so that they are made again. This runs in a worker."""
    try:
        with closing(apsw.Connection(vectors, apsw.SQLITE_OPEN_READWRITE)) as db:
            if db.execute("PRAGMA quick_check(1)").get == "ok":
                return
    except (apsw.CorruptError, apsw.NotADBError):
        pass
    except apsw.Error:  # The file is absent or busy, which is no damage.
        return
    print(f"damaged vectors were set aside as {set_aside(vectors)}", file=sys.stderr)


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
