"""What a laptop does to a daemon. Each gets a clear message, and other work goes on."""

import glob
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import trio
import trio.testing

from ctxboxd.rpc.responses import Sender
from ctxboxd.support.background import run_forever
from harness import has_ended, unavailable, wait_until

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the fault is made with Linux's tools")


@pytest.mark.slow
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
    assert "1 document" in wire.tool("ctx_index", content="quince") and box.found("quince")
    # `ctxbox daemon stop` can't reach a daemon that has lost its data folder, so that one must leave by itself.
    wait_until(lambda: has_ended(pid))


@pytest.mark.slow
def test_a_data_folder_deleted_under_a_running_job(box):
    job = box.start("run", "shell", "touch begun; until [ -e go ]; do sleep 0.02; done; echo said; exit 3")
    wait_until((box.project / "begun").exists)
    pid = box.pid
    shutil.rmtree(box.data, ignore_errors=True)
    assert box.ok("shell", "echo other") == "other"
    box.write("go")
    reply = job.communicate()[0].decode()
    assert job.returncode == 3 and "said" in reply and "deleted" in reply and "other" not in reply
    assert box.call("jobs", {"all": True})["jobs"][0]["exitCode"] == 0
    wait_until(lambda: has_ended(pid))


def test_a_deleted_project(box):
    folder = box.write(box.root / "brief/a.md", "tamarind").parent
    wire = box.bridge(cwd=folder)
    wire.tool("ctx_index", path=".")
    shutil.rmtree(folder)
    assert "doesn't exist" in wire.tool("ctx_execute", language="sh", code="true")
    assert "doesn't exist" in wire.tool("ctx_search", queries="tamarind")
    assert box.ok("shell", "echo ok") == "ok"
    box.write(folder / "b.md", "quince")
    assert wire.tool("ctx_execute", language="sh", code="ls") == "b.md\n"
    wait_until(lambda: "b.md" in wire.tool("ctx_search", queries="quince"))


@pytest.fixture
def small_disk(box):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", box.data], capture_output=True).returncode:
        unavailable("the right to mount a small disk")
    yield box
    box.cli("daemon", "stop")
    subprocess.run(["umount", "--lazy", box.data], check=True)


@needs_linux
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.slow
def test_a_full_disk(small_disk, restarts):
    box = small_disk
    box.configure({"limits.standbys": 0})  # One that leaves would free a little space.
    box.call("ctx_index", {"content": "tamarind", "source": "note"})
    wait_until(lambda: not any(path.stat().st_size for path in box.data.glob("projects/*/*-wal")))
    done = box.run("shell", "seq 2000000; echo link step died; exit 3")
    assert done.returncode == 3 and "link step died" in done.stdout and "No space left" in done.stdout
    if restarts:
        box.cli("daemon", "stop")
        box.sh(f"rm -f {box.data}/projects/*/*-shm")
    box.command("sh", "-c", f"cat /dev/zero > {box.data}/ballast")
    assert "space" in box.refused("shell", "echo more")
    assert "space" in box.call_error("ctx_index", {"content": "more words " * 50_000})
    assert box.found("tamarind") == ["note"] and "1000" in box.cli("read", "run:1", "--lines", "1000").stdout
    assert "space" in box.cli("doctor").stdout
    box.cli("purge", "--runs")
    assert box.ok("shell", "echo ok") == "ok"
    box.call("ctx_index", {"content": "quince", "source": "later"})
    assert box.found("quince") == ["later"]


@pytest.mark.slow
def test_a_read_only_data_folder(make_box):
    box = make_box(user="ordinary")
    box.write("a.md", "tamarind")
    box.call("ctx_index", {"path": "a.md"})
    box.ok("shell", "echo kept")
    box.cli("daemon", "stop")
    box.pid  # noqa: B018
    box.sh(f"find {box.data} ! -type s ! -path '*/masks*' -exec chmod a-w {{}} + || true")
    assert "writable" in (refusal := box.refused("shell", "true")) and str(box.data) in refusal
    assert "writable" in box.call_error("ctx_index", {"content": "quince"})
    assert box.found("tamarind") == ["a.md"] and "kept" in box.cli("read", "run:1").stdout
    assert box.cli("check", "ls").returncode == 0 and "writable" in box.cli("doctor").stdout
    box.write("a.md", "medlar")
    wait_until(lambda: "out of date" in box.cli("search", "medlar").stdout)
    box.sh(f"chmod -R u+w {box.data} || true")
    assert box.ok("shell", "echo ok") == "ok"
    wait_until(lambda: box.found("medlar") == ["a.md"])
    assert "warning" not in box.cli("search", "medlar").stdout


def test_no_daemon_can_start_in_a_read_only_data_folder(make_box):
    box = make_box(user="ordinary")
    box.sh(f"chmod a-w {box.data}")
    assert "Make it writable, or set CTXBOX_HOME" in box.refused("shell", "true")
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ls"}}
    done = box.cli("hook", "claude-code", input=json.dumps(event))
    assert (done.returncode, done.stdout) == (0, "")


@needs_linux
@pytest.mark.parametrize("limit", ["watches", "instances"])
@pytest.mark.slow
def test_exhausted_file_watches(box, limit):
    # A user namespace has limits of its own, so the machine's stay as they are.
    lower = f'echo 0 > /proc/sys/user/max_inotify_{limit} && exec "$@"'
    wrapper = [box.which("unshare"), "--map-current-user", "--keep-caps", "sh", "-c", lower, "sh"]
    if box.command(*wrapper, "true").returncode:
        unavailable("a user namespace")
    box.serve(*wrapper)
    box.write("docs/a.md", "tamarind")
    replies = [box.cli("index", "docs").stdout]
    wait_until(lambda: replies.append(box.cli("search", "tamarind").stdout) or "max_user_watches" in "".join(replies))
    assert "can't be watched" in box.cli("doctor").stdout
    box.write("docs/b.md", "quince")
    wait_until(lambda: box.found("quince") == ["docs/b.md"])
    box.configure({"limits.requestBytes": 100_000, "policy.deny": ["Bash(shipit *)"]})
    assert "shipit" in box.refused("shell", "shipit now")
    wait_until(lambda: "limits.requestBytes" in box.run("shell", "#" * 100_001).stderr)


@needs_linux
@pytest.mark.parametrize("jump", ["+400d", "-400d"])
@pytest.mark.slow
def test_a_clock_jump(box, jump):
    library = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None) or unavailable("libfaketime")
    clock = box.write(box.root / "clock", "+0")
    faked = {"LD_PRELOAD": library, "FAKETIME_TIMESTAMP_FILE": str(clock), "FAKETIME_NO_CACHE": "1"}
    box.configure({"limits.runBytes": 2_000_000})
    box.serve(env=faked | {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1"})
    box.ok("shell", "echo before")
    job = box.start("run", "shell", "touch begun; until [ -e go ]; do sleep 0.02; done; seq 30000")
    wait_until((box.project / "begun").exists)
    os.replace(box.write(box.root / "later", jump), clock)
    assert box.run("shell", "sleep 30", "--timeout", "300").returncode == 124
    box.write("go")
    assert b"30000" in job.communicate()[0] and job.returncode == 0
    wait_until(lambda: "the clock jumped 400 days" in box.log)
    assert "the clock jumped" in box.call("doctor", {"runtimes": False})["text"]
    assert "before" in box.cli("read", "run:1").stdout


def test_a_client_that_stops_reading(box):
    with box.wire() as wire:
        for number in range(12):
            wire.ask("run_python", {"caller": box.caller, "code": "print('x' * 120000)"}, number)
        assert box.ok("shell", "echo ok") == "ok"
        assert {wire.receive()["id"] for _ in range(12)} == set(range(12))


def test_a_client_that_never_reads_again_is_dropped(caplog):
    async def stall():
        ours, theirs = trio.socket.socketpair()
        with ours, theirs:
            link = Sender(trio.SocketStream(ours))
            await link.send("x" * 5_000_000)
            return link.alive.cancel_called

    assert trio.run(stall, clock=trio.testing.MockClock(autojump_threshold=0.1))
    assert "a client read nothing for 60 s" in caplog.text


def test_a_bug_in_background_work_is_logged_and_the_work_resumes(caplog):
    attempts = []

    async def chore():
        attempts.append(trio.current_time())
        if len(attempts) == 1:
            raise ZeroDivisionError
        await trio.sleep_forever()

    async def daemon():
        with trio.move_on_after(60):
            await run_forever(chore)

    trio.run(daemon, clock=trio.testing.MockClock(autojump_threshold=0))
    assert len(attempts) == 2 and "ZeroDivisionError" in caplog.text


@pytest.mark.slow
def test_twenty_clients_start_at_once(make_box):
    box = make_box(user="ordinary")
    clients = [box.start("run", "shell", f"echo {number}") for number in range(20)]
    assert [client.communicate() for client in clients] == [(b"%d\n" % number, b"") for number in range(20)]
    assert len(box.call("jobs", {"all": True})["jobs"]) == 20
    box.cli("daemon", "stop")
    clients = [box.start("daemon", "start", "--json") for _ in range(20)]
    assert len({json.loads(client.communicate()[0])["pid"] for client in clients}) == 1


@needs_linux
def test_killed_helpers_are_replaced(box):
    def helpers():
        return set(box.command("pgrep", "-P", pid).stdout.split())

    pid = box.pid
    box.call("ctx_index", {"content": "tamarind"})
    box.ok("python", "print(1)")
    killed = helpers()
    assert len(killed) >= 2, "the launcher and the index's writer"
    for child in killed:
        os.kill(int(child), signal.SIGKILL)
    wait_until(lambda: box.run("python", "print('ok')").stdout == "ok\n")
    assert box.call("ctx_index", {"content": "quince"})["chunks"] == 1 and box.pid == pid
    assert len(helpers() - killed) >= 2
