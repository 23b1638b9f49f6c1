"""What each editor's own tools change can be undone after a plain install."""

import json
import sqlite3
from contextlib import closing

import pytest

from history.trees import picture, undo

# Claude Code asks about `rm -r .git`, whatever has been allowed.
REMOVE_GIT = "python3 -c \"import shutil; shutil.rmtree('.git')\""


@pytest.fixture
def dirty(editor):
    box = editor.box
    box.sh("""printf '.env\\n*.db\\n' > .gitignore; mkdir src docs; seq 9 > src/app; echo guide > docs/guide
git add .; git commit -qm second; echo draft >> docs/guide; echo mine > notes; echo KEY=made-up > .env""")
    with closing(sqlite3.connect(box.project / "dev.db")) as db:
        db.executescript("create table t(x); insert into t values (1)")
    if editor.name == "codex":
        # Its sandbox keeps .git read-only.
        editor.approving = ("--dangerously-bypass-hook-trust", "--sandbox", "danger-full-access")
    return editor


def state(box):
    return picture(box.project), box.sh("git fsck; git log --format=%H; git ls-files --stage")


@pytest.mark.parametrize("last", ["true", "git reset --hard HEAD~", REMOVE_GIT])
def test_a_turn_is_undone_and_redone(dirty, last):
    editor, box = dirty, dirty.box
    editor.play(editor.shell("echo earlier > earlier"))
    before = state(box)
    commands = ("git clean -fdx", "rm -r docs", last)
    shown = editor.play(*editor.edit("src/app", "5", "five"), *map(editor.shell, commands), resume=True)
    log = box.cli("log").stdout
    assert "1 modified (src/app)" in log and "wasn't reported" not in log and "may be missing" not in log, (log, shown)
    assert not {".env", "dev.db", "docs", "notes"} & {path.name for path in box.project.iterdir()}
    assert "which git can't bring back" in shown[-3] and "ctxbox: that" not in shown[-4]
    assert ("git" in last) == ("changed: " in log.rpartition(last)[2]), (log, shown)
    damaged = picture(box.project)
    result = undo(box, "--turn")
    assert not result["failed"] and state(box) == before, result["text"]
    redone = box.cli("redo")
    assert redone.returncode == 0 and picture(box.project) == damaged
    assert (box.project / ".git/HEAD").exists() == (".git" not in last), log + redone.stdout + shown[-1]


def test_a_failed_command_and_a_subagents_are_steps(dirty):
    editor, box = dirty, dirty.box
    before = state(box)
    editor.play(editor.shell("rm notes; exit 3"))
    assert "wasn't reported" not in box.cli("log").stdout and not undo(box)["failed"] and state(box) == before
    editor.delegate(editor.shell("rm notes"))
    assert not (box.project / "notes").exists()
    assert not undo(box, "--turn")["failed"] and state(box) == before


def test_another_servers_call_is_in_the_log(bare):
    bare.add_server()
    bare.install()
    bare.play(bare.mcp("logs", "other", size=10))
    [event] = json.loads(bare.box.cli("log", "--json").stdout)["events"]
    assert "logs" in event["subject"] and event["detail"] == ""
