"""A job's memory and processes, and the queue."""

import os
import sys

import pytest
import trio
import trio.testing

from bench import limits
from ctxboxd.config.schema import Limits
from ctxboxd.jobs.resources import JobQueue
from ctxboxd.supervisor.cgroup import is_delegated
from harness import wait_until

SLEEPERS = "for ((n = 0; n < {}; n++)); do sleep {} & done; wait"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value", "language", "script"),
    [
        ("jobMemoryBytes", 100_000_000, "python", "import time; held = b'x' * 120_000_000; time.sleep(20)"),
        ("jobProcesses", 20, "shell", SLEEPERS.format(20, 20)),
    ],
)
def test_the_watchdog(each_backend, key, value, language, script):
    each_backend.configure({f"limits.{key}": value})
    done = each_backend.run(language, script)
    assert done.returncode == 137 and f"limits.{key} ({value:,})" in done.stdout
    assert each_backend.ok("shell", SLEEPERS.format(19, 0.6) + "; echo within") == "within"


def test_files_in_a_sandboxs_own_shared_memory_count(bubblewrapped):
    bubblewrapped.configure({"limits.jobMemoryBytes": 50_000_000})
    done = bubblewrapped.run("shell", "head -c 60000000 /dev/zero > /dev/shm/a; sleep 20")
    assert done.returncode == 137 and "limits.jobMemoryBytes" in done.stdout


@pytest.mark.parametrize(
    ("others", "controllers", "expected"),
    [("", "cpu memory pids", True), ("1\n", "cpu memory pids", False), ("", "pids", False)],
)
def test_only_a_cgroup_that_is_all_ours_counts_as_delegated(tmp_path, others, controllers, expected):
    assert not is_delegated(str(tmp_path))
    (tmp_path / "cgroup.procs").write_text(f"{others}{os.getpid()}\n")
    (tmp_path / "cgroup.controllers").write_text(controllers)
    (tmp_path / "cgroup.subtree_control").touch()
    assert is_delegated(str(tmp_path)) == expected


def start_waiting_job(box, name):
    status = box.call("daemon.status")
    job = box.start("run", "shell", f"until [ -e {name} ]; do sleep 0.05; done")
    wait_until(lambda: (now := box.call("daemon.status"))["jobs"] + now["queued"] > status["jobs"] + status["queued"])
    return job


@pytest.mark.slow
def test_a_full_queue_refuses_and_a_busy_project_does_not_starve_another(box):
    box.configure({"limits.runningJobs": 2, "limits.queuedJobs": 2})
    for name in "abcd":
        start_waiting_job(box, name)
    assert "limits.queuedJobs" in box.refused("shell", "true")
    newcomer = box.start("run", "shell", "echo served", cwd=box.write(box.root / "other/a").parent)
    wait_until(lambda: box.call("daemon.status")["queued"] == 3)
    box.write("a")
    assert newcomer.communicate(timeout=20)[0] == b"served\n"


def test_a_rule_added_while_a_job_waits_applies_to_it(box):
    box.configure({"limits.runningJobs": 1})
    start_waiting_job(box, "go")
    waiting = box.start("run", "shell", "touch ran")
    wait_until(lambda: box.call("daemon.status")["queued"] == 1)
    box.configure({"policy.deny": ["Bash(touch *)"]})
    box.write("go")
    assert b"Bash(touch *)" in waiting.communicate()[1] and not (box.project / "ran").exists()


async def admitted(projects, slots, ends):
    """The projects of the jobs that get a slot, in order. Jobs arrive in order, and end at once or never."""
    queue, order, arrived = JobQueue(), [], trio.Event()

    async def job(project):
        async with queue.slot(project, Limits(running_jobs=slots)):
            order.append(project)
            await (arrived if ends else trio.Event()).wait()

    async with trio.open_nursery() as nursery:
        for project in projects:
            nursery.start_soon(job, project)
            await trio.testing.wait_all_tasks_blocked()
        arrived.set()
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        return "".join(order)


@pytest.mark.anyio
async def test_projects_take_turns_and_spare_slots_serve_those_crowded_out():
    assert await admitted("aaaabbc", slots=1, ends=True) == "abcabaa"
    assert await admitted("a" * 40 + "bbcdefg", slots=32, ends=False) == "a" * 32 + "bcde"
    assert await admitted("abcd" * 9 + "e", slots=32, ends=False) == "abcd" * 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the monitor reads /proc")
@pytest.mark.parametrize(
    ("trial", "excesses"),
    [
        *((trial, (0, 1)) for trial in (limits.json_depth, limits.redirects, limits.background_lifetime)),
        *((trial, (1,)) for trial in (limits.request_bytes, limits.script_bytes, limits.fetched_body_bytes)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_default_limits_to_the_byte(trial, excesses):
    assert all(limits.attempt(trial, excess) for excess in excesses)


def test_every_limit_has_a_trial():
    untried = set(Limits.__struct_fields__) - {trial.__name__ for trial in limits.TRIALS}
    # queued_jobs fills the running slots first, and the tests of standbys, undo, sessions, asking and housekeeping have the others.
    assert untried == set(
        "running_jobs standbys undo_bytes session_idle question_timeout cache_days cache_bytes tmp_bytes".split()
    )
