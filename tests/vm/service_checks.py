"""These tests install a real systemd service, so only tests/vm/run runs them, in its throwaway machine."""

import os
import pwd
import signal
from pathlib import Path

import pytest

from harness import Box, processes_with, unique_seconds, wait_until

TIMEOUT_SECONDS = 120  # The processor is emulated, and slow.


@pytest.fixture(scope="module")
def served():
    box = Box()
    box.env |= {"HOME": pwd.getpwuid(os.getuid()).pw_dir, "XDG_RUNTIME_DIR": os.environ["XDG_RUNTIME_DIR"]}
    assert box.env["HOME"] == "/home/tester", "this changes the user's real systemd units"
    done = box.cli("service", "install")
    assert done.returncode == 0 and "warning" not in done.stdout, done.stdout + done.stderr
    yield box
    box.cli("service", "uninstall")
    assert not Path(box.data, "run/daemon.sock").exists()
    box.close()


@pytest.fixture(params=["bubblewrap", "landlock"])
def limited(served, request):
    limits = {"limits.jobMemoryBytes": 100_000_000, "limits.jobProcesses": 20, "limits.standbys": 0}
    served.configure({"sandbox.backend": request.param, **limits})
    return served


def unit_property(box, name):
    return box.sh(f"systemctl --user show ctxbox.service --value -p {name}").strip()


def job_cgroups(box):
    return list(Path("/sys/fs/cgroup" + unit_property(box, "ControlGroup")).glob("job-*"))


def test_systemd_starts_the_daemon_and_delegates_a_cgroup(served):
    assert served.ok("python", "print(6 * 7)") == "42" and served.pid == int(unit_property(served, "MainPID"))
    assert "limited by a cgroup" in served.call("doctor", {"runtimes": False})["text"]


def test_the_kernel_stops_a_job_at_its_memory_limit(limited):
    pid = limited.pid
    assert limited.ok("python", "held = b'x' * 80_000_000; print('within')") == "within"
    # A memfd's pages count toward no process's resident size, so only a cgroup can see them.
    script = "import os\nfile = os.memfd_create('a')\nfor _ in range(110): os.write(file, bytes(10**6))\nprint('past')"
    done = limited.run("python", script)
    assert done.returncode == 137 and "limits.jobMemoryBytes" in done.stdout and "past\n" not in done.stdout
    assert limited.pid == pid
    wait_until(lambda: job_cgroups(limited) == [], TIMEOUT_SECONDS)


def test_the_kernel_refuses_the_first_process_too_many(limited):
    script = "import os, time\nfor n in range({}):\n    os.fork() or time.sleep(99)\n    print(n + 2)"
    assert limited.ok("python", script.format(19)).endswith("20")
    done = limited.run("python", script.format(25))
    assert done.returncode and "limits.jobProcesses" in done.stdout and "\n21\n" not in done.stdout
    wait_until(lambda: job_cgroups(limited) == [], TIMEOUT_SECONDS)


def test_a_standby_waits_in_its_own_cgroup(limited):
    limited.configure({"limits.standbys": 4})
    first = limited.ok("shell", "cat /proc/self/cgroup")
    wait_until(lambda: limited.call("daemon.status")["standbys"] and job_cgroups(limited), TIMEOUT_SECONDS)
    waiting = [path.name for path in job_cgroups(limited)]
    second = limited.ok("shell", "cat /proc/self/cgroup")
    assert "/job-" in first and second != first and second.rpartition("/")[2] in waiting


def test_systemd_restarts_a_killed_daemon(limited):
    editor = limited.bridge()
    pid = limited.pid
    seconds = unique_seconds()
    editor.tool("ctx_execute", language="sh", code=f"sleep {seconds}", background=True)
    wait_until(lambda: processes_with(seconds), TIMEOUT_SECONDS)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not processes_with(seconds), TIMEOUT_SECONDS)
    assert "/job-" in editor.tool("ctx_execute", language="sh", code="cat /proc/self/cgroup")
    assert limited.pid == int(unit_property(limited, "MainPID")) != pid


def test_stopping_the_service_lets_a_job_finish(limited):
    begun = unique_seconds()
    job = limited.start("run", "shell", f"touch {begun}; sleep 3; echo finished")
    wait_until((limited.project / begun).exists, TIMEOUT_SECONDS)
    limited.sh("systemctl --user stop ctxbox.service")
    assert job.communicate()[0] == b"finished\n" and limited.ok("shell", "echo again") == "again"


def test_a_daemon_started_on_demand_uses_the_watchdog(box):
    assert "limited by a watchdog" in box.call("doctor", {"runtimes": False})["text"]
