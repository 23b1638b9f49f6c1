"""This version opens the sample of each released storage format, and loses nothing in it."""

import hashlib
import json
import os
import re
import shutil
import sys
import time

import pytest

from contract.sample_store import PLANTED, ROOT, SAMPLES, replace_paths
from ctxboxd.config.approvals import read_approvals
from ctxboxd.index import store
from ctxboxd.runs import record
from harness import http_server


def test_the_current_index_format_has_a_sample():
    # SQLite keeps `user_version` at this offset of its header. Opening the database could change the sample.
    formats = {int.from_bytes(path.read_bytes()[60:64]) for path in SAMPLES.rglob("knowledge.db")}
    assert store.FORMAT in formats


def test_the_current_run_format_has_a_sample():
    assert record.FORMAT in {json.loads(path.read_text())["format"] for path in SAMPLES.rglob("run.json")}


def data_folder(box):
    """How a project's folder is named is part of the format."""
    return box.data / f"projects/project-{hashlib.sha256(bytes(box.project)).hexdigest()[:16]}"


def started_from(sample, box):
    shutil.copytree(SAMPLES / sample, box.root, dirs_exist_ok=True, copy_function=shutil.copyfile)
    replace_paths(box.root, {ROOT: str(box.root)})
    (box.data / "projects/project").rename(data_folder(box))
    for folder in box.data.glob("projects/*/runs/*"):
        folder.touch()
    return box


@pytest.fixture(params=sorted(path.name for path in SAMPLES.glob("format-*")))
def box(box, request):
    return started_from(request.param, box)


def test_runs_and_their_records(box):
    jobs = box.call("jobs", {"all": True})["jobs"]
    assert [(job["id"], job["state"], job["exitCode"]) for job in reversed(jobs)] == [
        ("run:1", "exited", 0),
        ("run:2", "exited", 7),
        ("run:3", "timed out", 124),
        ("run:4", "exited", 0),
        ("run:5", "interrupted", None),
    ]
    assert "1  plain 語" in box.cli("read", "run:1").stdout and "waiting" in box.cli("read", "run:5").stdout
    assert box.call("runs.bytes", {"id": "run:2"})["data"] == "b3V0/wo="
    assert "licence expired" in box.cli("read", "run:2", "--stream", "stderr").stdout
    assert "5001  FATAL midway" in box.cli("read", "run:4", "--grep", "FATAL").stdout
    assert "10001  5000" in box.cli("read", "run:4", "--lines=-1").stdout
    assert "shipit" in box.cli("log", "--refused").stdout
    assert box.call("stats")["byTool"]["ctx_index"]["calls"] == 3
    reply = box.call("ctx_execute", {"language": "sh", "code": "cat note", "cwd": "pluginData:/"})
    assert (reply["id"], reply["text"]) == ("run:7", "lasting\n")
    resumed = json.dumps({"hook_event_name": "SessionStart", "session_id": "s", "source": "resume"})
    assert "latest first: limits.json" in box.cli("hook", "claude-code", input=resumed).stdout


def test_the_index(box):
    page = "http://docs.test/guide"
    kinds = {source["name"]: source["kind"] for source in box.call("sources")["sources"]}
    assert kinds == {"docs": "folder", "limits": "file", "notes": "text", page: "url"}
    # Text and pages can't be rebuilt from the disk, so each kind of match is tried on them.
    for query in ("tamarind", "tamarnid", "useEff", "茶馆"):
        assert box.found(query) == ["notes"]
    assert sorted(box.found("runs")) == ["docs/retries.md", "notes"] and box.found("lantern") == [page]
    assert box.found("marmalade") == ["limits"] and box.found("excluded") == []
    assert "7  北京的茶馆" in box.cli("read", "notes").stdout
    with http_server(lambda _: (304, {}, "")) as proxy:
        fetched = box.call("ctx_fetch_and_index", {"url": page, "ttl": 0}, env={"HTTP_PROXY": proxy.url})
    assert fetched["cached"] and proxy.requests[0].headers["If-None-Match"] == '"v1"'
    box.call("ctx_index", {"content": "quince", "source": "notes"})
    assert box.found("quince") == ["notes"] and box.found("tamarind") == []
    assert "integrity check passed" in box.call("doctor", {"runtimes": False})["text"]
    assert not list(box.data.rglob("*damaged*"))


def test_settings_approvals_and_install_receipts(box):
    assert "Bash(shipit *)" in box.refused("shell", "shipit now")
    assert box.ok("shell", "echo $FLAVOUR $OWN_TOKEN", env={"FLAVOUR": "mint", "OWN_TOKEN": "a"}) == "mint a"
    box.cli("uninstall", "gemini")
    assert not (box.home / ".gemini").exists()


def test_a_runs_changes(box):
    shutil.copytree(SAMPLES / "changes-1/run", next(box.data.glob("projects/*/runs")) / "9")
    shutil.copytree(SAMPLES / "changes-1/project", box.project, dirs_exist_ok=True)
    replace_paths(box.root, {ROOT: str(box.root)})
    box.sh("chmod 644 edited added")
    assert "+new" in box.cli("read", "run:9", "--stream", "changes").stdout
    assert box.cli("undo", "run:9").returncode == 0
    assert box.sh("cat edited folder/removed; readlink link; ls added || true") == "old\ngone\nedited\n"


def test_a_history(make_box):
    """The sample has a recorded run, two of an editor's own steps, and an undo of the last."""
    box = make_box()
    box.configure({"limits.runDays": 36_500})
    data = data_folder(box)
    shutil.copytree(SAMPLES / "changes-2/data", data)
    shutil.copytree(SAMPLES / "changes-2/project", box.project, dirs_exist_ok=True)
    replace_paths(data, {ROOT: str(box.root)})
    box.sh("chmod 644 edited added")
    assert "rm notes" in box.cli("log").stdout and "+one" in box.cli("diff", "run:1").stdout
    assert box.cli("redo").returncode == 0 and box.sh("cat edited") == "one\n2\nthree\n"
    assert box.cli("undo", "--turn").returncode == 0
    assert box.sh("cat edited folder/removed notes; ls added || true") == "1\n2\n3\ngone\nmine\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only bubblewrap has a private HOME")
def test_tools_state_and_an_ended_session(make_box):
    box = make_box("bubblewrap")
    data = data_folder(box)
    shutil.copytree(SAMPLES / "state-1", data)
    replace_paths(data, {f"{ROOT}/project": str(box.project)})
    os.renames(f"{data}/tool-state/files{ROOT}", f"{data}/tool-state/files{box.root}")
    # What lies in a folder of the user's that jobs see is mounted there, unless the user has a newer one.
    box.stub("theirs", "", folder=".local/bin")
    for name in (".local/bin/added", ".local/bin/outdated", ".config/app/saved", ".gradle/notes"):
        box.write(f"{data}/tool-state/files{box.home}/{name}", " saved")
    for name in (".local/bin/outdated", ".gradle/jdks/one"):
        time.sleep(0.01)
        box.write(box.home / name, " newer")
    reading = "cd; cat .tool/file .local/bin/added .config/app/saved .gradle/notes .local/bin/outdated; theirs"
    for _ in range(2):
        # What has only been moved gets no note, as this run wrote nothing.
        done = box.run("shell", reading)
        assert (done.stdout.split(), done.stderr) == (["private", "saved", "saved", "saved", "newer"], "")
        box.cli("daemon", "stop")
    assert f"written to {box.home}/.new;" in box.run("shell", "echo >>~/.tool/file; echo >~/.new").stderr
    assert "saved" in box.cli("read", "~/.local/bin/added").stdout
    assert "the daemon stopped" in box.run("python", "1", "--session", "data").stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only bubblewrap has a private HOME")
def test_what_a_user_allowed_and_installed_and_a_renamed_projects_state(make_box):
    box = started_from("state-2", make_box("bubblewrap"))
    box.configure({"limits.runDays": 36_500, "limits.cacheDays": 36_500})
    allowed = " ".join(box.cli("allow", "--list").stdout.split())
    for each in ("server.sock", "example.test:8443", "papers", "home/out", "command id", "FLAVOUR"):
        assert each in allowed
    approval = read_approvals(str(box.data))[str(box.project)]
    assert approval.grants == ("ssh", "signing") and approval.hosts == {"ssh": ("git@forge.test",)}
    assert approval.git_settings == {"signing": {"user.signingkey": "0123ABCD"}}

    # The private HOME's entries were pointed out before, and aren't again.
    script = "cd; cat .tool/file .cache/tool/file papers/one; echo $FLAVOUR | tee out"
    done = box.run("shell", script, env={"FLAVOUR": "mint"})
    assert (done.stdout.split(), done.stderr) == (["private", "cached", "paper", "mint"], "")
    assert (box.home / "out").read_text() == "mint\n"

    log = box.call("log", {"limit": 50})
    assert re.search(r"claude-code, the prompt at .*\n.*run:4 +rm draft", log["text"])
    assert ["allow", "read", f"{box.home}/papers/one"] in [event.get("remedy") for event in log["events"]]
    assert "2  echo second line" in box.cli("read", "run:1", "--stream", "script").stdout
    assert box.call("stats", {"days": 36_500})["byTool"]["tool list"]["returned"] > 1000
    # The first of these steps is from before the rename.
    assert [box.cli("undo", step).returncode for step in ("run:1", "run:4")] == [0, 0]
    assert box.sh("cat notes draft") == "mine\ndraft\n"

    for content, comes_back in ((PLANTED.replace("./planted", "./own"), True), (PLANTED, False)):
        box.write(".mcp.json", content)
        box.ok("shell", "echo {} > .mcp.json")
        box.cli("undo")
        assert ((box.project / ".mcp.json").read_text() == content) == comes_back

    box.cli("uninstall", "claude-code")
    assert (box.home / ".claude/settings.json").read_text() == '{"env": {"CLAUDE_CODE_SHELL": "/bin/bash"}}\n'
    assert not (box.home / ".claude.json").exists() and not (box.home / ".claude/ctxbox").exists()
