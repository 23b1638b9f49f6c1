import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.runs.record import Position, open_since
from harness import wait_until

# Each step of the script waits for the test to make a file.
STEP = 'step() { until [ -e "$1" ]; do sleep 0.01; done; }\n'


def start(box, code, **more):
    return box.call("ctx_execute", {"language": "shell", "code": STEP + code, "background": True, **more})


def wait(box, **more):
    return box.call("ctx_read", {"id": "run:1", **more})


def test_each_wait_shows_only_what_is_new(box):
    code = r"printf 'one\n\033[1mRea\033[0mdy\n'; step a; echo two >&2; echo ready; step b; echo three; touch made"
    first = start(box, code, until="ready")
    assert (first["state"], first["matched"], first["failed"]) == ("running", True, False)
    assert "one\nReady\n" in first["text"] and "stop=true" in first["text"]

    nothing = wait(box, until="ready", wait=100)
    assert (nothing["matched"], nothing["failed"]) == (False, False)
    assert "line 2 matched before" in nothing["text"] and "0 new lines" in nothing["text"]
    box.write("a")
    second = wait(box, until=r"^re.*y$")["text"]
    assert "line 3" in second and "two" in second and "one" not in second
    box.write("b")
    last = wait(box, wait=20_000)
    assert (last["state"], last["runExitCode"]) == ("exited", 0)
    assert "three\nchanged: 1 added (made)" in last["text"] and "two" not in last["text"]
    assert "three" not in wait(box, wait=0)["text"] and "one" in wait(box)["text"]


def test_an_unfinished_line_matches_once_and_across_its_pieces(box):
    start(box, "printf 'prompt> '; step a; printf do; step b; echo ne; sleep 99", until="prompt>")
    box.write("a")
    assert not wait(box, until="prompt>", wait=300)["matched"]
    box.write("b")
    assert "prompt> done" in wait(box, until="done")["text"]


def test_a_plain_read_counts_as_shown(box):
    start(box, "echo early; touch began; step a; echo late")
    wait_until(lambda: "early" in wait(box)["text"])
    box.write("a")
    assert "early" not in (text := wait(box, wait=20_000)["text"]) and "late" in text


def test_a_wait_that_shows_only_matches_leaves_the_rest_new(box):
    start(box, "echo crash >&2; echo ready; sleep 99")
    assert "crash" not in wait(box, until="ready", grep="ready")["text"]
    assert "crash" in wait(box, until="crash")["text"]


def test_a_server_that_dies_while_awaited_reads_as_a_failure(box):
    dead = start(box, "echo 'Error: no config' >&2; exit 3", until="listening", ports=[4000])
    assert (dead["failed"], dead["exitCode"], dead["matched"]) == (True, 3, False)
    assert "ended without printing /listening/" in dead["text"] and "no config" in dead["text"]
    assert "localhost" not in dead["text"]

    run = start(box, "echo up; step a; kill -9 $$", until="up", ports=[4000])["id"]
    waiting = box.start("read", run, "--until", "never")
    box.write("a")
    assert b"SIGKILL" in waiting.communicate()[0] and waiting.returncode == 1


def test_long_new_output_is_digested_with_true_line_numbers(box):
    failing = "for n in $(seq 40); do echo \"FAILED tests/test_a.py::test_$n - KeyError: 'id'\"; done"
    code = f"seq -f 'old %g' 3000; step a; seq -f 'new %g' 9000; {failing}; seq 900; exit 1"
    first = start(box, code, until="old 1500$", budget=2000)["text"]
    assert "matched, stdout line 1500: old 1500" in first and len(first.encode()) <= 2000
    wait(box, until="old 3000", wait=500)
    box.write("a")
    text = wait(box, wait=20_000)["text"]
    assert "9,940 new lines" in text and "old" not in text and "KeyError" in text
    for number, value in re.findall(r"(?m)^ *(\d+) +new (\d+)$", text):
        assert int(number) == int(value) + 3000
    assert int(re.search(r'more: .*lines="(\d+)', text)[1]) > 3000


def test_a_wait_reports_progress_and_can_be_cancelled(box):
    start(box, "echo first; step a; echo second")
    wire = box.bridge()
    arguments = {"id": "run:1", "wait": 60_000}
    wire.ask("tools/call", {"name": "ctx_read", "arguments": arguments, "_meta": {"progressToken": "p"}}, 5)
    assert "run:1 is running" in wire.receive()["params"]["message"]
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 5}})
    wire.ask("ping", {}, 6)
    while "id" not in (message := wire.receive()):
        pass
    assert message["id"] == 6
    box.write("a")
    assert "first\nsecond" in wait(box, wait=20_000)["text"]


@pytest.mark.slow
def test_odd_patterns_and_arguments(box):
    assert start(box, "echo 'ready ('; sleep 99", until="ready (")["matched"]
    box.configure({"maxTimeout": 200})
    assert "clamped to 200 ms" in wait(box, wait=60_000)["text"]
    assert "Add `background`" in box.refused("shell", "true", "--until", "x")
    assert "not a run's id" in box.call_error("ctx_read", {"id": "readme.txt", "wait": 1})


@pytest.mark.slow
@given(st.lists(st.text("ab\n", max_size=6), max_size=8), st.integers(1, 9))
def test_the_pieces_since_each_position_add_up_to_the_stream(tmp_path_factory, writes, segment_bytes):
    folder, position, printed = tmp_path_factory.mktemp("run"), Position(), b""
    for written in map(str.encode, writes):
        printed += written
        for offset in range(0, len(printed), segment_bytes):
            name = f"stdout.{offset}.{printed.count(10, 0, offset) + 1}"
            (folder / name).write_bytes(printed[offset : offset + segment_bytes])
        stream, after = open_since(str(folder), "stdout", position)
        text = b"\n".join(block.data for block in stream.blocks()) + b"\n" * stream.ends_line
        assert text == (printed[position.line_start :] if written else b"")
        assert not written or next(stream.blocks()).first_line == printed.count(10, 0, position.line_start) + 1
        assert after.end == len(printed) and after.line_start >= printed.rfind(b"\n") + 1
        position = after
