"""What is stored is never erased: damage is set aside, and a newer version's data is left alone."""

import json
import os
import random
import sqlite3
import time
from contextlib import closing

import pytest

from ctxboxd.config.schema import Limits
from ctxboxd.runs.record import Record
from ctxboxd.runs.store import RunStore
from harness import wait_until


def indexed_and_stopped(box):
    box.write("a.md", "tamarind " + " ".join(f"word{number}" for number in range(3000)))
    box.call("ctx_index", {"path": "a.md"})
    box.cli("daemon", "stop")
    (path,) = box.data.glob("projects/*/knowledge.db")
    execute(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    return path


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement).fetchall()


DAMAGE = {
    "junk": lambda path: path.write_bytes(b"junk" * 5000),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "pages overwritten": lambda path: path.write_bytes(
        path.read_bytes()[:8192] + random.Random(1).randbytes(path.stat().st_size - 8192)
    ),
    "a table lost": lambda path: execute(path, "DROP TABLE chunks"),
    "a row garbled": lambda path: execute(path, "UPDATE sources SET definition = '{'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_index_is_set_aside_once_and_rebuilt(box, kind):
    path = indexed_and_stopped(box)
    DAMAGE[kind](path)
    damaged = path.read_bytes()
    with box.wire() as wire:
        for number in range(8):
            wire.ask("ctx_search", {"caller": box.caller, "queries": "tamarind"}, number)
        assert sum("set aside" in wire.receive()["result"]["text"] for _ in range(8)) == 1
    wait_until(lambda: box.found("tamarind") == ["a.md"])
    asides = [aside for aside in path.parent.glob("*.damaged-*") if not aside.name.endswith(("-wal", "-shm"))]
    assert [aside.read_bytes() for aside in asides] == [damaged] and box.ok("shell", "echo ok") == "ok"


@pytest.mark.slow
def test_an_old_index_survives_cleanup(box):
    os.utime(indexed_and_stopped(box), (0, 0))
    box.configure({"limits.runBytes": 1})
    for _ in range(2):
        box.ok("shell", "true")
    wait_until(lambda: "expired" in box.cli("read", "run:1").stderr)
    assert box.found("tamarind") == ["a.md"]


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
def test_an_index_from_a_newer_version_is_refused_untouched(box, is_open):
    path = indexed_and_stopped(box)
    if is_open:
        box.call("ctx_index", {"content": "quince"})
    execute(path, "PRAGMA user_version = 99")
    execute(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    before = path.read_bytes()
    for method, params in {
        "ctx_search": {"queries": "a"},
        "ctx_index": {"content": "a"},
        "purge": {"all": True},
    }.items():
        assert "newer ctxbox" in box.call_error(method, params)
    assert box.ok("shell", "echo ok") == "ok"
    box.cli("daemon", "stop")
    assert path.read_bytes() == before and not list(path.parent.glob("*damaged*"))


@pytest.mark.slow
def test_damaged_and_newer_run_records(box):
    for word in ("damaged", "newer", "sound"):
        box.ok("shell", f"echo {word}")
    box.cli("daemon", "stop")
    (runs,) = box.data.glob("projects/*/runs")
    (runs / "1/run.json").write_bytes(b"")
    (runs / "2/run.json").write_text(json.dumps({"format": 99, "number": "of another kind"}))
    (box.data / "usage.json").write_bytes(b"\xff{")
    reply = box.cli("read", "run:1").stdout
    assert "record is damaged" in reply and "1  damaged" in reply
    assert "newer ctxbox" in box.cli("read", "run:2").stderr
    assert [job["id"] for job in box.call("jobs", {"all": True})["jobs"]] == ["run:3", "run:1"]
    box.cli("purge", "--runs")
    assert (runs / "2/run.json").exists()
    assert [path.read_bytes() for path in box.data.glob("usage.json.damaged-*")] == [b"\xff{"]


def test_a_run_made_while_the_clock_was_behind_is_kept(box):
    for word in ("earlier", "later"):
        box.ok("shell", f"echo {word}")
    box.ok("shell", "echo expired", cwd=box.write(box.root / "other/a").parent)
    box.cli("daemon", "stop")
    for folder in (*box.data.glob("projects/project-*/runs/2"), *box.data.glob("projects/other-*/runs/1")):
        os.utime(folder, (time.time() - 400 * 86400,) * 2)
    wait_until(lambda: box.pid and not list(box.data.glob("projects/other-*/runs/1")))
    assert "later" in box.cli("read", "run:2").stdout


def test_a_run_from_the_future_neither_keeps_old_runs_nor_evicts_new_ones(tmp_path):
    runs, day = RunStore(str(tmp_path)), 86400
    for project, ages in {"a": (-365, 30, 30, 30), "b": (0, 0), "c": (-365, -365)}.items():
        for age in ages:
            record = Record(number=0, language="", title="", started=0)
            kept = runs.end(runs.begin(f"{tmp_path}/{project}", record, Limits()), "")
            os.utime(kept.folder, (time.time() - age * day,) * 2)
    runs.prune(time.time() - 14 * day, max_bytes=1 << 30)
    assert [len(list(runs.newest_first(f"{tmp_path}/{project}"))) for project in "abc"] == [0, 2, 2]


@pytest.mark.slow
def test_a_rebuild_that_fails_is_tried_again(box):
    path = indexed_and_stopped(box)
    DAMAGE["junk"](path)
    (obstacle := path.with_name("knowledge.db.new")).mkdir()
    assert "knowledge.db.new" in box.call_error("ctx_search", {"queries": "tamarind"}) and path.exists()
    obstacle.rmdir()
    wait_until(lambda: box.found("tamarind") == ["a.md"])
