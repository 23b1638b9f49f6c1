"""Search by meaning, with the real model."""

import importlib.util
import os
import shutil

import pytest

from harness import unavailable

MODEL = "Xenova/all-MiniLM-L6-v2"
HAS_EXTRA = importlib.util.find_spec("onnxruntime") is not None
NOTES = {
    "car": "The automobile needs new tyres before winter.",
    "food": "Simmer the soup for twenty minutes, then add salt.",
    "name": "Set max_retry_count in the settings.",
    "alike": "The maximum number of retry attempts is counted and limited.",
    "zh": "数据库连接失败时会自动重试。",
}


def best(box, query):
    return box.found(query)[:1]


def index_notes(box):
    for name, text in NOTES.items():
        box.write(name, text)
    return box.cli("index", ".", "--wait")


@pytest.mark.slow
def test_without_the_extra_or_a_model_search_is_lexical_and_doctor_says_why(box):
    assert index_notes(box).returncode == 0 and not (box.data / "models").exists()
    box.configure({"search.model": "/no/such/model"})
    cause = "has no tokenizer.json" if HAS_EXTRA else "[semantic]"
    assert cause in index_notes(box).stdout and cause in box.cli("doctor").stdout
    assert best(box, "soup") == ["food"] and best(box, "vehicle wheels") == []
    assert "numpy" not in box.command("cat", f"/proc/{box.pid}/maps").stdout


@pytest.fixture
def online(box):
    if not HAS_EXTRA:
        unavailable("the semantic extra")
    box.env |= {
        name: value for name, value in os.environ.items() if name.upper().startswith(("HF_", "SSL_", "HTTPS_PROXY"))
    }
    box.configure({"search.model": MODEL})
    return box


@pytest.mark.slow
def test_meaning_helps_and_names_and_other_languages_do_not_suffer(online):
    box = online
    assert "5 of 5 chunks embedded" in index_notes(box).stdout
    queries = {"vehicle wheels": "car", "how do I cook dinner": "food", "max_retry_count": "name", "连接失败": "zh"}
    assert {query: best(box, query) for query in queries} == {query: [name] for query, name in queries.items()}

    box.cli("daemon", "stop")
    box.env["HF_HUB_OFFLINE"] = "1"
    box.write("pet", "The kitten sleeps on the sofa.")
    assert "6 of 6" in index_notes(box).stdout and best(box, "a young cat resting") == ["pet"]

    (snapshot,) = box.data.glob("models/*/snapshots/*")
    shutil.copytree(snapshot, box.home / "model")
    box.configure({"search.model": "~/model"})
    assert "6 of 6" in index_notes(box).stdout and best(box, "vehicle wheels") == ["car"]
    assert len(list(box.data.glob("projects/*/vectors-*.db"))) == 2

    box.cli("daemon", "stop")
    for path in box.data.glob("projects/*/vectors-*"):
        path.write_bytes(b"junk" * 5000)
    assert "6 of 6" in index_notes(box).stdout and list(box.data.glob("projects/*/vectors-*.damaged-*"))

    box.cli("daemon", "stop")
    box.write(box.home / "model/onnx/model_quantized.onnx", "junk")
    assert "can't be loaded" in index_notes(box).stdout and best(box, "soup") == ["food"]
