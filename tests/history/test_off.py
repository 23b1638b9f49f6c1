"""With sandbox.changes = "off", reports and undo are gone, and nothing else is."""

import pytest

from history.trees import needs_the_record, project, run


@pytest.fixture
def off(confined):
    project(confined, a="old")
    confined.write(".env", "KEY=tamarind\n")
    confined.configure({"sandbox.changes": "off", "policy.deny": ["Read(.env)"]})
    return confined


@needs_the_record
def test_nothing_is_reported_kept_or_undone(off):
    result = run(off, "echo new > a; rm readme.txt; mkdir made")
    assert not result["failed"] and result["changes"] == [] and "changed" not in result["text"]
    assert not [*off.data.glob("projects/*/runs/*/changes"), *off.data.glob("projects/*/history/content/*")]
    assert "nothing to undo" in off.cli("undo").stderr and (off.project / "a").read_text() == "new\n"


@needs_the_record
def test_a_deny_in_the_workspace_holds_and_git_works_beside_it(off):
    result = run(off, "cat .env")
    assert result["failed"] and "tamarind" not in result["text"] and "is hidden by Read(.env)" in result["text"]
    assert off.ok("shell", "echo x > new; git add -A; git commit -qm next; git ls-files new .env") == "new"


@needs_the_record
def test_protected_files_are_still_judged_at_each_write(off):
    assert off.ok("shell", "git config user.name Ada && git config user.name") == "Ada"
    assert off.sh("git config --local user.name") == "Ada\n"
    result = run(off, "git config core.pager planted")
    assert result["failed"] and "held back: the change to .git/config" in result["text"]
    assert "planted" not in (off.project / ".git/config").read_text()


@needs_the_record
def test_a_denied_write_is_still_named_from_the_syscall(off):
    script = "import os\ntry: open(os.environ['HOME'] + '/report', 'w')\nexcept OSError: raise SystemExit(1)"
    assert f"{off.home}/report is outside the workspace" in run(off, script, language="python")["text"]
