"""What a conversation's commands share, and when that ends."""

import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from ctxbox.paths import Paths
from ctxboxd.editors.processes import is_running, owner_of_shell
from harness import processes_with, unique_seconds, wait_until

SERVE = "python3 -m http.server {0} --bind 127.0.0.1 >/tmp/server.log 2>&1 & echo $! > /tmp/server.pid"
FETCH = "curl -sSf --retry 50 --retry-connrefused --retry-delay 0 --retry-max-time 20 localhost:{0}/page 2>/dev/null"
OTHER = {"CTXBOX_CONVERSATION": "another"}


def listed(box, field="jobs"):
    return json.loads(box.cli("jobs", "--json").stdout)[field]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_files_and_processes_stay_until_the_shell_is_stopped(each_backend):
    box, seconds = each_backend, unique_seconds()
    box.shell_ok(f"sleep {seconds} & echo $! > $TMPDIR/pid; sleep 600 & echo $! > $TMPDIR/other")
    assert box.shell_ok("kill $(cat $TMPDIR/other); kill -0 $(cat $TMPDIR/pid) && echo alive") == "alive"
    assert box.shell_ok("ls $TMPDIR | grep -c pid; true", env=OTHER) == "0"
    assert [shell["runs"] for shell in listed(box, "shells")] == [2, 1] and "left running by run:1" in box.cli(
        "jobs"
    ).stdout

    assert "ended shell:1" in box.cli("jobs", "--stop").stdout
    assert not processes_with(seconds) and not listed(box) and not listed(box, "shells")
    assert box.shell_ok("ls $TMPDIR | grep -c pid; true") == "0"


@pytest.mark.slow
def test_a_server_its_port_and_its_pid_are_there_for_the_next_command(bubblewrapped):
    box, port = bubblewrapped, free_port()
    box.write("page", "served")
    box.shell_ok(SERVE.format(port))
    assert box.shell_ok(FETCH.format(port)) == "served"
    assert box.shell(f"curl -s localhost:{port}", env=OTHER).returncode == 7
    assert listed(box, "shells")[0]["ports"] == [port]

    box.configure({"sandbox.publishPorts": [port]})
    wait_until(lambda: box.command("curl", "-sf", f"localhost:{port}/page").stdout == "served", pause=0.2)
    assert urlopen(f"http://127.0.0.1:{port}/page").read() == b"served"
    assert box.shell_ok("pgrep -f http[.]server") == box.shell_ok("cat /tmp/server.pid")
    box.shell_ok("pkill -9 pytho[n]; pkill -9 -f pytho[n]; kill -9 1; kill -9 -1 2>/dev/null; true")
    assert box.shell(f"curl -s localhost:{port}").returncode == 7 and "GET /page" in box.shell_ok("cat /tmp/server.log")


@pytest.mark.slow
def test_the_shell_ends_with_the_program_that_called(each_backend):
    box, seconds = each_backend, unique_seconds()
    script = f"""ctxbox shell -c 'sleep {seconds} & echo kept > $TMPDIR/a'
    echo "$(timeout 20 ctxbox shell -c 'cat $TMPDIR/a' 2>&1 | cat)"; sh -c "ctxbox shell -c 'cat \\$TMPDIR/a'; true"
    """
    assert box.command("/bin/sh", box.write(box.root / "script.sh", script)).stdout == "kept\nkept\n"
    wait_until(lambda: not processes_with(seconds) and not listed(box, "shells"))


@pytest.mark.slow
def test_a_new_rule_holds_at_once_and_what_runs_goes_on(bubblewrapped):
    box, port = bubblewrapped, free_port()
    box.write("page", "served")
    box.write("private.txt", "hunter2")
    box.shell_ok(f"{SERVE.format(port)}; cat private.txt")
    box.shell_ok(FETCH.format(port))
    box.configure({"policy.deny": ["Bash(shipit)"], "sandbox.allowHosts": ["example.test"], "sandbox.env": ["A"]})
    box.shell_ok("kill -0 $(cat /tmp/server.pid)")

    box.configure({"policy.deny": ["Read(./private.txt)"]})
    done = box.shell(
        f"python3 -c \"print(open('private.txt').read())\"; test -s /tmp/server.pid && {FETCH.format(port)}"
    )
    assert done.stdout == "served" and "has a new sandbox" in done.stderr and "(run:2)" in done.stderr
    assert box.cli("jobs", "--stop", "run:2").returncode == 0
    wait_until(lambda: box.shell(f"curl -s localhost:{port}").returncode == 7)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [None, "compare"])
def test_what_is_left_running_is_recorded_and_guarded(each_backend, changes):
    box = each_backend
    box.configure({"sandbox.changes": changes} if changes else {})
    box.git_repository()
    box.write("notes.txt", "mine\n")
    later = 'echo printed; rm notes.txt; echo \'{"mcpServers": {"a": {"command": "a"}}}\' > .mcp.json'
    box.shell_ok(f"(until [ -e go ]; do sleep 0.02; done; {later}) &")
    box.write("go")
    wait_until(lambda: not listed(box))
    # A job leaves the list a moment before its changes are checked.
    wait_until(lambda: "run:2" in box.cli("log").stdout)
    assert not (box.project / ".mcp.json").exists() and "printed" in box.cli("read", "run:2").stdout
    assert "run:2, in the background: that deleted 1 file (notes.txt)" in box.shell("true").stderr
    assert box.cli("undo", "run:2", "notes.txt").returncode == 0 and (box.project / "notes.txt").exists()


def test_a_file_of_the_hosts_tmp_that_a_command_names_is_copied_in(bubblewrapped):
    box = bubblewrapped
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "a.sh").write_text("echo first")
        (folder / "key.pem").write_text("hunter2")
        (folder / "link").symlink_to(box.write(box.home / "secret.txt", "hunter2"))
        box.configure({"policy.deny": [f"Read(/{folder}/key.pem)"]})
        assert box.shell_ok(f"chmod +x {folder}/a.sh && {folder}/a.sh") == "first"
        (folder / "a.sh").write_text("echo second")
        os.utime(folder / "a.sh")
        assert box.shell_ok(f"cd /tmp && sh {folder.name}/a.sh && rm {folder}/a.sh") == "second"
        assert box.shell_ok(f"ls {folder}") == "" and (folder / "a.sh").exists()


@pytest.mark.slow
def test_a_limit_ends_the_sandbox_and_the_next_command_gets_another(each_backend):
    box = each_backend
    box.configure({"limits.jobProcesses": 20})
    done = box.shell("echo kept > $TMPDIR/a; echo a > made; for n in $(seq 40); do sleep 30 & done; wait")
    assert done.returncode == 137 and "limits.jobProcesses" in done.stderr
    assert box.shell_ok("cat $TMPDIR/a") == "kept"
    assert box.cli("undo").returncode == 0 and not (box.project / "made").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it moves the boot time that psutil reads on Linux")
def test_setting_the_clock_ends_no_conversation(monkeypatch):
    owner, _ = owner_of_shell(os.getpid())
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: 1000.0)
    assert is_running(owner) and owner_of_shell(os.getpid())[0] == owner


def test_a_script_is_a_conversation_whatever_options_its_shell_has(box):
    box.shell_ok("touch $TMPDIR/ours")
    script = box.write("script.sh", "ctxbox shell -c 'test -e $TMPDIR/ours'; echo $?")
    assert box.command("bash", "--noprofile", "--norc", script, "-c").stdout == "1\n"


def test_a_conversation_goes_on_after_its_tmp_is_deleted(each_backend):
    box = each_backend
    box.shell_ok("touch $TMPDIR/a")
    shutil.rmtree(Paths(box.env).scratch_root)
    assert box.shell_ok("touch $TMPDIR/b && echo made") == "made"


@pytest.mark.slow
def test_few_idle_conversations_keep_a_sandbox(box):
    for number in range(20):
        box.shell_ok(f"echo {number} > $TMPDIR/number", env={"CTXBOX_CONVERSATION": str(number)})
    daemon = psutil.Process(box.pid)
    [launcher] = (child for child in daemon.children() if child.children())
    wait_until(lambda: len(launcher.children()) == 17)
    assert box.shell_ok("cat $TMPDIR/number", env={"CTXBOX_CONVERSATION": "0"}) == "0"
