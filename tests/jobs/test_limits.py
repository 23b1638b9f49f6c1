"""Just over each limit that a job can reach, the reply names it."""

import pytest

from harness import wait_until


@pytest.mark.parametrize(
    ("key", "value", "language", "script"),
    [
        ("jobMemoryBytes", 100_000_000, "python", "import time; held = b'x' * 120_000_000; time.sleep(20)"),
        ("jobProcesses", 20, "shell", "for n in $(seq 21); do sleep 20 & done; wait"),
    ],
)
def test_the_watchdog(each_backend, key, value, language, script):
    each_backend.configure({f"limits.{key}": value})
    done = each_backend.run(language, script)
    assert done.returncode == 137 and f"limits.{key}" in done.stdout
    assert each_backend.ok("shell", "sleep 0.4; echo within") == "within"


def test_a_full_queue_refuses_and_a_busy_project_does_not_starve_another(box):
    box.configure({"limits.runningJobs": 2, "limits.queuedJobs": 2})
    other = box.write(box.root / "other/a").parent
    for name in "abcd":
        box.start("run", "shell", f"until [ -e {name} ]; do sleep 0.05; done")
        wait_until(
            lambda name=name: (s := box.call("daemon.status"))["jobs"] + s["queued"] == "abcd".index(name) + 1
        )
    assert "limits.queuedJobs" in box.refused("shell", "true")
    newcomer = box.start("run", "shell", "echo served", cwd=other)
    wait_until(lambda: box.call("daemon.status")["queued"] == 3)
    box.write("a")
    assert newcomer.communicate(timeout=20)[0] == b"served\n"
