import json
import os
import re
import signal
import subprocess
import time

import pytest

from harness import processes_with, unique_seconds, wait_until


def read(box, run_id, *flags):
    done = box.cli("read", run_id, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kept_bytes(box):
    return sum(path.stat().st_size for path in box.data.glob("projects/*/runs/*/*"))


@pytest.mark.slow
def test_a_run_is_readable_after_a_restart_and_only_in_its_project(box):
    box.run("shell", "seq 30000; echo oops >&2; exit 1")
    box.cli("daemon", "stop")
    assert "\n120  120\n121  121\n" in read(box, "run:1", "--lines", "120-121")
    assert read(box, "run:1", "--grep", "^777$", "--context", "1").count("  77") == 3
    assert read(box, "run:1", "--stream", "stderr").endswith("1  oops\n")
    assert "30000  30000" in read(box, "1", "--lines=-2")
    assert "No such lines" in read(box, "run:1", "--lines", "40000")
    assert "120-180" in box.cli("read", "run:1", "--lines", "abc").stderr
    assert "no run:1" in box.cli("read", "run:1", cwd=box.write(box.root / "other/a").parent).stderr
    assert box.call("ctx_execute", {"language": "sh", "code": "true"})["id"] == "run:2"


def test_following_the_hints_reads_everything(box):
    box.run("python", "print('語' * 1500)\nfor n in range(300): print(n)")
    wire, arguments, seen = box.bridge(), {"id": "run:1"}, []
    while True:
        page = wire.tool("ctx_read", budget=1000, **arguments)
        assert len(page.encode()) <= 1000
        seen += re.findall(r"^\d+  …?(.*?)…?$", page, re.MULTILINE)
        if "more:" not in page:
            break
        arguments = {name: json.loads(value) for name, value in re.findall(r'(\w+)=("[^"]*"|\d+)', page)}
    assert "".join(seen) == "語" * 1500 + "".join(map(str, range(300)))


def test_the_end_of_a_failed_build_survives(box):
    done = box.run("python", "for c in 'abcd': print(c * 60000)\nprint('link step died'); exit(2)")
    assert done.returncode == 2 and len(done.stdout.encode()) <= 8193
    assert all(part in done.stdout for part in ("exit 2", "240 KB", "5  link step died", "more: ctxbox read run:1"))


def test_only_the_reply_is_shortened(box):
    box.ok("shell", "seq 40000 > n.txt; cat n.txt > copy.txt; cat n.txt")
    whole = box.sh("seq 40000")
    assert (box.project / "n.txt").read_text() == (box.project / "copy.txt").read_text() == whole
    done = box.run("shell", "seq 40000; echo aside >&2; exit 4", "--raw")
    assert (done.stdout, done.stderr, done.returncode) == (whole, "aside\n", 4)


@pytest.mark.slow
def test_one_budget_holds_on_every_path(box):
    box.configure({"replyBudget": 700})
    replies = [
        box.call("ctx_execute", {"language": "sh", "code": f"seq 9000; seq 9000 >&2; {ending}", "timeout": 500})
        for ending in ("true", "false", "sleep 9")
    ]
    replies.append(box.call("ctx_batch_execute", {"commands": ["seq 9000"] * 30, "queries": ["12", "7"]}))
    replies += [box.call("ctx_read", {"id": "run:1", "grep": grep}) for grep in (None, "1")]
    assert all(0 < len(reply["text"].encode()) <= 700 for reply in replies)
    box.configure({"maxOutputSize": 2000})
    assert len(box.call("ctx_read", {"id": "run:1", "budget": 10**6})["text"].encode()) <= 2000


@pytest.mark.slow
def test_a_slow_pattern_stalls_nothing_and_is_stopped(box):
    box.ok("python", "print('a' * 60 + 'b')")
    slow = box.start("read", "run:1", "--grep", "(a+)+$")
    assert box.ok("shell", "seq 100000").startswith("exit 0") and slow.poll() is None
    assert b"Simplify" in slow.communicate()[1]


@pytest.mark.slow
def test_storage_stays_near_the_cap(box):
    box.configure({"limits.outputBytes": 5_000_000})
    script = "echo first; yes pebble | head -c 20000000; echo; echo FATAL in the middle; yes pebble"
    reply = box.run("shell", script, "--timeout", "3000").stdout
    assert all(part in reply for part in ("timed out", "wasn't kept", "1  first", "2857145  FATAL in the middle"))
    assert kept_bytes(box) < 6_000_000
    assert "weren't kept" in read(box, "run:1", "--lines", "1000000-1000005")
    box.ok("shell", "yes pebble", "--background")
    wait_until(lambda: "wasn't kept" in read(box, "run:2", "--lines", "1"))
    read(box, "run:2", "--stop")
    assert kept_bytes(box) < 12_000_000


@pytest.mark.slow
def test_the_timeout_covers_a_flood_with_a_query_and_others_go_on(box):
    commands = json.dumps(["yes 'a pebble on the beach' | head -c 200000000; touch flooded; sleep 60"])
    flood = box.start("batch", *json.loads(commands), "--timeout", "3000", "--query", "pebble")
    assert box.ok("shell", "echo hi") == "hi" and flood.poll() is None
    reply = flood.communicate(timeout=50)[0].decode()
    assert "timed out" in reply and "partial" in reply and "**pebble**" in reply


@pytest.mark.slow
def test_twenty_large_jobs_each_get_their_own_answer(box):
    wire = box.bridge()
    for index in range(20):
        code = f"seq 60000; echo FATAL job {index} lost; seq 60000"
        wire.ask("tools/call", {"name": "ctx_execute", "arguments": {"language": "sh", "code": code}}, index)
    for response in [wire.receive() for _ in range(20)]:
        text, answer = response["result"]["content"][0]["text"], f"60001  FATAL job {response['id']} lost"
        assert answer in text and answer in wire.tool("ctx_read", id=re.search(r"run:\d+", text)[0], lines="60001")


@pytest.mark.slow
def test_background_jobs(box):
    seconds = unique_seconds()
    started = box.ok("shell", f"echo listening; sleep {seconds}", "--background")
    assert "run:1" in started and "60 min" in started
    wait_until(lambda: "1  listening" in read(box, "run:1"))
    assert [job["id"] for job in json.loads(box.cli("jobs", "--json").stdout)["jobs"]] == ["run:1"]
    assert read(box, "run:1", "--stop").startswith("stopped") and not processes_with(seconds)
    assert box.cli("jobs").stdout == "No jobs are running.\n"
    box.ok("shell", "sleep 60", "--background", "--timeout", "200")
    wait_until(lambda: read(box, "run:2").startswith("timed out"))
    assert "Unknown language" in box.refused("cobol", "", "--background")
    box.ok("shell", "echo begun; sleep 60", "--background")
    wait_until(lambda: "begun" in read(box, "run:3"))
    os.kill(box.pid, signal.SIGKILL)
    assert re.match(r"interrupted.*\n1  begun", read(box, "run:3"))


@pytest.mark.slow
def test_old_runs_go_and_their_numbers_are_not_reused(box):
    for _ in range(2):
        box.ok("shell", "echo old")
    box.cli("daemon", "stop")
    for folder in box.data.glob("projects/*/runs/*"):
        os.utime(folder, (time.time() - 15 * 86400,) * 2)
    wait_until(lambda: "expired" in box.cli("read", "run:2").stderr)
    box.cli("daemon", "stop")
    assert box.call("ctx_execute", {"language": "sh", "code": "true"})["id"] == "run:3"
    box.configure({"limits.runBytes": 1_000_000})
    for _ in range(4):
        box.ok("shell", "seq 100000")
    wait_until(lambda: "expired" in box.cli("read", "run:4").stderr)
    assert "100000" in read(box, "run:7", "--lines=-1")


def test_batches_run_in_order_and_go_on_after_a_failure(box):
    scripts = ["until true; do :; done; echo one > f", "cat f - <<END\ntwo\nEND", "exit 3", "echo four # done"]
    commands = [{"command": script} for script in scripts]
    commands += [{"language": "cobol", "code": ""}, {"lang": "py", "code": "print('needle here')", "label": "last"}]
    result = box.call("ctx_batch_execute", {"commands": commands, "search": "needles"})
    assert [item["exitCode"] for item in result["commands"]] == [0, 0, 3, 0, None, 0] and result["failed"]
    for script in scripts:
        by_bash = subprocess.run(["bash", box.write("s.sh", script)], cwd=box.project, capture_output=True, text=True)
        assert by_bash.stdout in result["text"]
    assert all(part in result["text"] for part in ("exit 3", "Unknown language", "6. last", "1  **needle** here"))
    assert "limits.batchCommands" in box.call_error("ctx_batch_execute", {"commands": ["true"] * 101})


def test_batches_run_side_by_side_on_request(box):
    waits, signals = "until [ -e go ]; do sleep 0.02; done", "touch go"
    assert box.cli("batch", waits, signals, "--concurrency", "2", "--timeout", "20000").returncode == 0


def test_grep_in_the_log_and_in_a_script(box):
    box.ok("shell", "echo first\necho second")
    assert "run:1" in box.cli("read", "log", "--grep", "first").stdout
    assert "2  echo second" in box.cli("read", "run:1", "--stream", "script", "--grep", "second").stdout
