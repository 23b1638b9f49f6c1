"""However a job ends, nothing of it remains."""

import json
import os
import signal

import pytest

from ctxboxd.supervisor.process_tree import LISTING
from harness import processes_with, unique_seconds, wait_until
from scripts import PROGRAMS

ESCAPEE = "import subprocess; subprocess.Popen(['sleep', {seconds!r}], start_new_session=True); print('begun')\n"


@pytest.mark.slow
def test_a_long_job_outlives_the_threads_that_started_it(box):
    assert box.ok("shell", "sleep 15; echo finished") == "finished"


@pytest.mark.slow
def test_descendants_end_at_exit_and_at_the_deadline(confined):
    seconds = unique_seconds()
    assert confined.ok("python", ESCAPEE.format(seconds=seconds)) == "begun"
    assert not processes_with(seconds)
    confined.configure({"defaultTimeout": 1500})
    done = confined.run("python", ESCAPEE.format(seconds=seconds) + "import time; time.sleep(86400)")
    assert done.returncode == 124 and "begun" in done.stdout and "timed out" in done.stdout
    assert not processes_with(seconds)


@pytest.mark.parametrize("victim", ["client", "daemon"])
def test_descendants_and_scratch_end_with_the_client_or_the_daemon(each_backend, victim):
    seconds = unique_seconds()
    client = each_backend.start("run", "shell", "-")
    client.stdin.write(f"setsid sleep {seconds} & sleep {seconds}".encode())
    client.stdin.close()
    client.stdin = None
    wait_until(lambda: len(processes_with(f"sleep {seconds}")) == 2)
    os.kill(client.pid if victim == "client" else each_backend.pid, signal.SIGKILL)
    wait_until(lambda: not processes_with(seconds) and not list((each_backend.data / "tmp").iterdir()))
    assert victim == "client" or b"Interrupted" in client.communicate()[1]
    assert each_backend.ok("shell", "echo again") == "again"


@pytest.mark.slow
def test_output_before_a_timeout_is_returned_from_buffering_runtimes(box):
    scripts = {"ruby": "puts 'begun'; sleep", "perl": "print 'begun'; sleep", "php": "echo 'begun'; sleep(99);"}
    for language, code in scripts.items():
        box.which(PROGRAMS[language])
        assert "begun" in box.run(language, code, "--timeout", "1500").stdout


def test_a_failure_shows_its_code_and_stderr(box):
    done = box.run("shell", "echo 'licence expired' >&2; exit 7")
    assert done.returncode == 7 and done.stdout.startswith("exit 7") and "licence expired" in done.stdout


def test_a_timeout_past_the_maximum_is_clamped_and_says_so(box):
    box.configure({"maxTimeout": 400})
    reply = box.run("shell", "sleep 30", "--timeout", "60000").stdout
    assert "timed out" in reply and "clamped to 400 ms" in reply


def test_scratch_that_a_script_locked_or_deepened_is_removed(each_backend):
    script = """
import os
os.chdir(os.environ["TMPDIR"])
for _ in range(1500):
    os.mkdir("deep"); os.chdir("deep")
os.mkdir("locked"); open("locked/file", "w"); os.chmod("locked", 0)
"""
    each_backend.configure({"limits.standbys": 0})
    each_backend.ok("python", script)
    wait_until(lambda: not list((each_backend.data / "tmp").iterdir()))


def test_no_run_leaves_anything_in_the_project(each_backend):
    box = each_backend
    box.git_repository()
    before = set(box.project.rglob("*")), box.project.stat().st_mtime_ns
    markers = [unique_seconds(), unique_seconds()]
    clients = [box.start("run", "python", f"import os; os.system('sleep ' + {marker!r})") for marker in markers]
    wait_until(lambda: all(processes_with(f"sleep {marker}") for marker in markers))
    assert set(box.project.rglob("*")) == before[0]
    for client in clients:
        client.kill()
    wait_until(lambda: not any(map(processes_with, markers)))
    assert (set(box.project.rglob("*")), box.project.stat().st_mtime_ns) == before


def test_a_batch_goes_on_when_a_command_loses_its_supervisor(confined):
    box, seconds = confined, unique_seconds()
    box.configure({"limits.standbys": 0})
    box.write("a", "old")
    batch = box.start("batch", "echo one", f"echo new > a; touch begun; sleep {seconds}", "echo three", "--json")
    wait_until((box.project / "begun").exists)
    _launcher, supervisor, *_ = LISTING.descendants(box.pid)
    os.kill(supervisor, signal.SIGKILL)
    result = json.loads(batch.communicate()[0])
    assert [command["exitCode"] for command in result["commands"]] == [0, 137, 0]
    assert "supervisor was killed" in result["text"] and "daemon" not in box.cli("jobs", "--all").stdout
    assert box.cli("undo", "run:2").returncode == 0 and (box.project / "a").read_text() == "old"
