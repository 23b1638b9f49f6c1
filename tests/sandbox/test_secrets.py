"""Credentials stay hidden where HOME is open, also when they are replaced while a job runs."""

import shutil
import tempfile
from pathlib import Path

import pytest

from harness import wait_until
from history.trees import during_a_job, project, run

PRIVATE = """.bash_history .zsh_history snap/firefox/common/a .var/app/org.mozilla.Thunderbird/a .m2/settings.xml
.gradle/gradle.properties Library/Mail/a .config/doctl/config.yaml .claude/projects/a/b.jsonl .claude.json
.codex/sessions/a .cursor/mcp.json other/.env""".split()


@pytest.fixture(params=["/tmp", "/var/tmp"])
def box(request, confined):
    """bubblewrap hides a file in another way below /tmp."""
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        Path(folder).chmod(0o777)
        shutil.copy(confined.home / ".gitconfig", folder)
        confined.home = Path(folder)
        confined.env["HOME"] = folder
        confined.configure({"sandbox.hideHome": False})
        yield confined


def test_the_usual_stores_are_hidden(box):
    for name in PRIVATE:
        box.write(box.home / name, "tamarind")
    box.write(box.home / "other/.git/HEAD")
    work = box.write(box.home / "work/a", "").parent
    box.write(box.home / "notes", "quince")
    text = run(box, f"cd; cat notes {' '.join(PRIVATE)}", cwd=work)["text"]
    assert "quince" in text and "tamarind" not in text and text.count("Permission denied") == len(PRIVATE)


def test_a_refreshed_login_stops_no_job_and_stays_hidden(box):
    project(box)
    for name in (".git-credentials", ".docker/config.json", ".aws/credentials"):
        box.write(box.home / name, "old")
    box.write(box.home / "notes", "quince")
    reading = "cat ~/.git-credentials ~/.docker/config.json ~/.aws/credentials ~/notes 2>/dev/null"
    with during_a_job(box, after=f"sleep 0.2; {reading}; echo done") as result:
        for name in (".git-credentials", ".docker/config.json"):
            box.write(box.home / "new", "tamarind").rename(box.home / name)
        (box.home / ".aws").rename(box.home / "aws-old")
        box.write(box.home / ".aws/credentials", "tamarind")
    assert result["text"] == "quincedone\n" and not result["failed"]


def test_what_a_job_prints_once_a_mask_is_off_is_withheld(bubblewrapped):
    box = bubblewrapped
    project(box)
    box.write(".env", "old")
    box.configure({"policy.deny": ["Read(./.env)"]})
    with during_a_job(
        box, "echo early; (until read -r key < .env; do :; done 2>/dev/null; echo $key) &", "wait"
    ) as result:
        wait_until(lambda: "early" in box.cli("read", "run:1").stdout.split())
        box.write("new", "tamarind\n").rename(box.project / ".env")
    assert result["failed"] and "early" in result["text"] and "withheld" in result["text"]
    assert "tamarind" not in result["text"] + box.cli("read", "run:1").stdout
