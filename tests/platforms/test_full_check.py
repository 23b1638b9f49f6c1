"""`ctxbox doctor --full`."""

import json

import pytest

from ctxboxd.cli import trials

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


@pytest.mark.slow
def test_a_promise_that_is_broken_fails(box):
    box.configure({"sandbox.mode": "none"})
    statuses, text = outcome(box)
    assert {statuses[name] for name in ("write", "read", "network", "hidden", "tmp")} == {"fail"} and statuses[
        "index"
    ] == "ok", text
