"""`ctxbox doctor --full`."""

import json
import sys

import pytest

from ctxboxd.cli import self_test, trials
from ctxboxd.project import Caller
from harness import CTXBOX
from systems import as_on

TRIALS = [trial.__name__ for trial in trials.TRIALS]


def outcome(box):
    done = box.cli("doctor", "--full", "--json")
    assert not done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == report["failed"]
    return {check["name"]: check["status"] for check in report["checks"] if check["name"] in TRIALS}, report["text"]


@pytest.mark.slow
def test_every_promise_holds_and_the_report_names_nothing_private(each_backend):
    box = each_backend
    box.write(".claude/settings.json", '{"permissions": {"deny": ["Stop tamarind"]}}')
    statuses, text = outcome(box)
    assert statuses == dict.fromkeys(TRIALS, "ok"), text
    assert box.root.name not in text and "tamarind" not in text and "warn config" in text
    assert not list(box.data.glob("projects/*/runs")) and not (box.data / "fired").exists()


def test_the_report_is_made_for_a_user_with_no_account(monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 1_987_654_321)
    caller = Caller(cwd="/", env={"HOME": "/people/one", "USER": "tamarind"})
    assert self_test._anonymised("/people/one/a /media/tamarind", caller, "/code") == "~/a /media/<user>"


@pytest.mark.slow
def test_a_promise_that_is_broken_fails(box):
    box.configure({"sandbox.mode": "none"})
    statuses, text = outcome(box)
    assert {statuses[name] for name in ("write", "read", "network", "token", "terminal", "tmp")} == {
        "fail"
    } and statuses["index"] == "ok", text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")
@pytest.mark.parametrize(
    ("system", "backend", "lost"),
    [
        ("docker", "landlock", set()),
        ("mirrored", "bubblewrap", set()),
        ("mirrored", "landlock", {"hidden", "server", "token", "terminal", "tmp"}),
    ],
)
def test_docker_and_wsl_lose_little_and_are_told_why(make_box, system, backend, lost):
    box = make_box(backend, "ordinary")
    box.env["CTXBOX_SIMULATE"] = "landlock=4"
    done = box.command(*as_on(system), CTXBOX, "doctor", "--full", "--json")
    report = json.loads(done.stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"] if check["name"] in TRIALS}
    assert statuses == {name: "warn" if name in lost else "ok" for name in TRIALS}, report["text"]
    [changes] = [check["detail"] for check in report["checks"] if check["name"] == "changes"]
    assert ("networkingMode=mirrored" in changes) == (system == "mirrored") and "unix_diag" not in report["text"]
