"""What a laptop does to a daemon. Each gets a clear message, and other work goes on."""

import os
import shutil
import subprocess

import pytest

from bench import crashes
from harness import wait_until


def test_a_deleted_socket_or_data_folder(box):
    pid = box.pid
    os.unlink(box.socket_path)
    assert box.ok("shell", "echo ok") == "ok" and box.pid == pid
    wire = box.bridge()
    wire.tool("ctx_index", content="tamarind")
    shutil.rmtree(box.data, ignore_errors=True)
    assert wire.tool("ctx_execute", language="sh", code="echo ok") == "ok\n"
    assert "Nothing is indexed" in wire.tool("ctx_search", queries="tamarind")
    wait_until(lambda: box.pid != pid)
    assert wire.tool("ctx_execute", language="sh", code="echo again") == "again\n"


def test_a_deleted_project(box):
    folder = box.write(box.root / "brief/a").parent
    wire = box.bridge(cwd=folder)
    shutil.rmtree(folder)
    assert "doesn't exist" in wire.tool("ctx_execute", language="sh", code="true")
    assert box.ok("shell", "echo ok") == "ok"


@pytest.fixture
def small_disk(box):
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", box.data], capture_output=True
    )
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root")
    yield box
    box.cli("daemon", "stop")
    subprocess.run(["umount", "--lazy", box.data], check=True)


def test_a_full_disk(small_disk):
    box = small_disk
    box.call("ctx_index", {"content": "tamarind"})
    done = box.run("shell", "seq 2000000; exit 3")
    assert done.returncode == 3 and "No space left" in done.stdout
    assert "space" in box.refused("shell", "echo more")
    assert "full" in box.call_error("ctx_index", {"content": "more words " * 50_000})
    assert "tamarind" in box.cli("search", "tamarind").stdout
    box.cli("purge", "--runs")
    assert box.ok("shell", "echo ok") == "ok"


def test_a_client_that_stops_reading(box):
    with box.wire() as wire:
        for number in range(12):
            wire.ask("run_python", {"caller": box.caller, "code": "print('x' * 120000)"}, number)
        assert box.ok("shell", "echo ok") == "ok"
        assert {wire.receive()["id"] for _ in range(12)} == set(range(12))


def test_kills_at_random_moments(box):
    assert crashes.survive(box, kills=5) > 0
