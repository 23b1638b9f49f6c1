"""What a job printed before the latest change of the project's files doesn't satisfy a wait."""

import time

import pytest

from harness import wait_until

# The watcher goes on when the test makes an ignored file.
STEP = 'step() { until [ -e "ignored/$1" ]; do sleep 0.01; done; }\n'


def watch(box, code="echo 256 passed; step rerun; echo 255 passed"):
    """Starts a watcher, and returns once its first result is printed but not yet shown."""
    box.write(".gitignore", "ignored/\n*.tmp\n")
    for name in ("src/app.py", "src/pkg/util.py", "ignored/old", "old.log"):
        box.write(name, "pass\n")
    box.git_repository()
    box.sh("git rm -q --cached old.log")
    box.ok("shell", f"{STEP}{code}; sleep 99", "--background")
    printed(box, "256 passed")


def printed(box, text):
    wait_until(lambda: text in box.call("ctx_read", {"id": "run:1", "stream": "stdout"})["text"])


def wait(box, milliseconds=0):
    # With `grep`, the output stays unshown for the next wait.
    return box.call("ctx_read", {"id": "run:1", "until": r"\d+ passed", "wait": milliseconds, "grep": "passed"})


def status(box, milliseconds=0):
    return box.call("ctx_read", {"id": "run:1", "until": r"\d+ passed", "wait": milliseconds})["text"].split("\n")[0]


def test_a_wait_passes_over_the_result_from_before_an_edit(box):
    watch(box)
    assert wait(box)["matched"]
    box.write("src/app.py", "broken\n")
    assert not wait(box)["matched"]
    box.write("ignored/rerun")
    assert "matched at stdout line 2" in status(box, 20_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, name",
    [
        ("echo broken > src/new.py", "src/new.py"),
        ("rm src/app.py", "src/app.py"),
        ("rm -r src/pkg", "src/pkg/util.py"),
        ("mv old.log src/app.py", "src/app.py"),
    ],
)
def test_each_kind_of_change_is_named(box, change, name):
    watch(box)
    box.ok("shell", change)
    assert f"no new match; stdout line 1 matched before the change to {name}" in status(box)


@pytest.mark.slow
def test_ignored_files_logs_and_the_jobs_own_writes_do_not_count(box):
    watch(box, "echo 256 passed; step write; echo > report.xml; rm src/app.py; echo written")
    box.sh("touch ignored/write a.tmp new.log; rm ignored/old old.log; mkdir node_modules; touch node_modules/a")
    box.sh("git commit -qm second")
    printed(box, "written")
    assert wait(box, 20_000)["matched"]


@pytest.mark.slow
def test_an_edit_of_a_file_that_the_job_wrote_earlier_counts(box):
    watch(box, "echo formatted > src/app.py; echo 256 passed")
    assert wait(box)["matched"]
    box.write("src/app.py", "broken\n")
    assert "before the change to src/app.py" in status(box, 1000)


@pytest.mark.slow
def test_an_edit_counts_where_writes_are_not_recorded(box):
    box.configure({"sandbox.changes": "compare"})
    watch(box, "echo 256 passed; echo > report.xml")
    wait_until((box.project / "report.xml").exists)
    assert wait(box)["matched"]
    wait_until(lambda: box.write("src/app.py", str(time.time())) and not wait(box)["matched"])
    assert "before the change to src/app.py" in status(box)


@pytest.mark.slow
def test_an_ended_jobs_output_still_matches(box):
    watch(box)
    box.cli("read", "run:1", "--stop")
    box.write("src/app.py", "broken\n")
    assert wait(box)["matched"]
