"""A timeout or a stop acts as Ctrl-C first, and a checkout's runs share a /tmp."""

import tempfile
from pathlib import Path

import pytest

from harness import processes_with, unique_seconds, wait_until


def test_a_timeout_lets_the_script_clean_up_and_says_how_to_give_it_longer(each_backend):
    code = "import time\ntry: time.sleep(60)\nexcept KeyboardInterrupt: open('cleaned', 'w'); print('2 failed so far')"
    done = each_backend.run("python", code, "--timeout", "1000")
    assert done.returncode == 124 and "2 failed so far" in done.stdout and "1 added (cleaned)" in done.stdout
    assert "raise `--timeout`" in done.stdout and "`--background`" in done.stdout


@pytest.mark.slow
def test_a_stop_goes_from_ctrl_c_to_a_kill(each_backend):
    box, seconds = each_backend, unique_seconds()
    script = f"trap 'echo got INT' INT; trap 'echo got TERM' TERM; echo up; while :; do sleep {seconds}; done"
    box.ok("shell", script, "--background", "--until", "up")
    stopped = box.cli("read", "run:1", "--stop").stdout
    assert "got INT" in stopped and "got TERM" in stopped and not processes_with(seconds)


def test_tmp_lasts_between_a_checkouts_runs_and_tmpdir_doesnt(bubblewrapped):
    box = bubblewrapped
    name = f"/tmp/{box.root.name}-kept"
    box.ok("shell", f"echo kept > {name}; echo gone > $TMPDIR/a")
    assert box.ok("python", f"import os; print(open('{name}').read(), os.listdir(os.environ['TMPDIR']))") == "kept\n []"
    assert not Path(name).exists()
    other = box.write(box.root / "other/a").parent
    assert box.run("shell", f"cat {name}", cwd=other).returncode == 1
    assert box.cli("purge", "--caches").returncode == 0 and box.run("shell", f"cat {name}").returncode == 1


@pytest.mark.slow
def test_the_oldest_files_in_tmp_give_way(bubblewrapped):
    box = bubblewrapped
    box.configure({"limits.tmpBytes": 3 << 20})
    box.shell_ok("sleep 600 >/dev/null 2>&1 &")
    for name in ("first", "second"):
        box.ok("shell", f"mkdir /tmp/cb-{name} && head -c 2M /dev/zero > /tmp/cb-{name}/data")
    wait_until(lambda: box.ok("shell", "echo /tmp/cb-[fs]*[td]") == "/tmp/cb-second", pause=0.5)
    assert "limits.tmpBytes" in box.run("shell", "cat /tmp/cb-first").stdout


@pytest.mark.slow
def test_a_link_in_tmp_doesnt_steer_what_is_shown_of_the_hosts(bubblewrapped):
    box = bubblewrapped
    target = box.write(box.home / "target", "mine")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, tempfile.NamedTemporaryFile(dir="/tmp") as file:
        Path(folder).chmod(0o755)
        Path(folder, "a").write_text("in a folder\n")
        Path(file.name).write_text("in a file\n")
        Path(file.name).chmod(0o644)
        names = f"{Path(folder).name} {Path(file.name).name}"
        assert box.ok("shell", f"cat {folder}/a {file.name}") == "in a folder\nin a file"
        box.ok("shell", f"cd /tmp; for name in {names}; do rm -r $name; ln -s {target} $name; done")
        Path(file.name).write_text("newer\n")
        box.run("shell", f"cat {folder}/a {file.name}")
    assert target.read_text() == "mine"


def test_tmp_recovers_from_a_chmod_and_from_a_purge(bubblewrapped):
    box = bubblewrapped
    with tempfile.NamedTemporaryFile("w", dir="/tmp", buffering=1) as file:
        print("the host's", file=file)
        Path(file.name).chmod(0o644)
        box.ok("shell", f"cat {file.name}; chmod 500 /tmp")
        box.ok("shell", "touch /tmp/cb-new")
        assert box.cli("purge", "--caches").returncode == 0
        assert box.ok("shell", f"cat {file.name}") == "the host's"
