"""`ctxbox install --approve`."""

import json

import pytest

from ctxboxd.editors.all_editors import EDITORS
from editors.test_hooks import before, hook
from editors.test_install import tree

APPROVABLE = [name for name, editor in EDITORS.items() if editor.can_approve]


@pytest.mark.slow
@pytest.mark.parametrize("editor", APPROVABLE)
def test_an_approval_survives_installing_again_and_goes_with_uninstall(box, editor):
    for scope in ([], ["--project"]):
        untouched = tree(box)
        box.cli("install", editor, *scope)
        plain = tree(box)
        box.approve(editor, *scope)
        approved = tree(box)
        added = b"".join(content for path, content in approved.items() if content and content != plain.get(path))
        assert b"ctx_execute" in added and b"ctx_search" in added and b"fetch_and" not in added and b"undo" not in added
        assert "wrote" not in box.cli("install", editor, *scope).stdout and tree(box) == approved
        report = box.call("doctor", {"runtimes": False})
        assert [check["status"] for check in report["checks"] if check["name"] == "editors"] == ["ok"]
        assert "runs are approved" in report["text"]
        box.cli("uninstall", editor, *scope)
        assert tree(box) == untouched and "runs are approved" not in box.call("doctor", {"runtimes": False})["text"]


@pytest.mark.slow
def test_only_a_yes_on_a_terminal_approves(box):
    untouched = tree(box)
    done = box.cli("install", "claude-code", "--approve", input="y\n")
    assert done.returncode == 1 and "in a terminal" in done.stderr
    assert not box.at_a_terminal("n", "install", "claude-code", "--approve")[0]
    assert "allow them there" in box.at_a_terminal("y", "install", "cursor", "--approve")[1]
    assert tree(box) == untouched and not (box.data / "approvals.json").exists()
    for command in ("ctxbox install --approve codex", "yes | script -qc 'ctxbox install codex --app' x"):
        assert '"deny"' in before(box, "Bash", command=command) and "only the user" in box.refused("shell", command)
    assert before(box, "Bash", command="ctxbox install codex --project") == "{}"


@pytest.mark.slow
def test_an_approved_run_is_never_unconfined_and_never_has_every_grant(box):
    (other := box.root / "other").mkdir()
    box.approve("claude-code", "--project")
    assert box.ok("shell", "echo fine") == "fine"
    for settings, cause in (
        ({"grants": ["all"]}, "the grant `all`"),
        ({"grants": [], "sandbox.mode": "none"}, "no sandbox"),
    ):
        box.configure(settings)
        refusal = box.refused("shell", "touch made")
        assert cause in refusal and "ctxbox uninstall claude-code --project" in refusal
        assert "approved" in box.bridge().tool("run_python", code="open('made', 'w')")
        assert not (box.project / "made").exists() and box.run("shell", "true", cwd=other).returncode == 0


@pytest.mark.slow
def test_uninstalling_from_other_settings_leaves_the_guard(box):
    box.approve("claude-code")
    box.configure({"sandbox.mode": "none"})
    box.cli("uninstall", "claude-code", env={"CLAUDE_CONFIG_DIR": str(box.root / "elsewhere")})
    assert "no sandbox" in box.refused("shell", "true")


@pytest.mark.slow
def test_the_users_own_approvals_stay_and_rules_that_are_lost_are_listed(box):
    theirs = {
        "permissions": {"allow": ["mcp__ctxbox__ctx_read"], "deny": ["Bash(shipit *)"]},
        "sandbox": {"enabled": True},
    }
    settings = box.write(box.home / ".claude/settings.json", json.dumps(theirs))
    question = box.approve("claude-code")
    assert "its own sandbox" in question and "shipit" not in question
    box.configure({"policy.inherit": False})
    assert "deny Bash(shipit *)" in box.approve("claude-code")
    box.cli("uninstall", "claude-code")
    assert settings.read_text() == json.dumps(theirs)


def test_a_tool_that_the_user_has_hidden_is_not_recommended(box):
    denied = {"permissions": {"deny": ["mcp__ctxbox__ctx_fetch*"]}}
    box.write(box.home / ".claude/settings.json", json.dumps(denied))
    opening = json.dumps(hook(box, "SessionStart"))
    assert "ctx_execute" in opening and "ctx_fetch" not in opening
    assert before(box, "Bash", command="curl https://docs.test") == "{}"


@pytest.mark.slow
@pytest.mark.parametrize("editor", ["claude-code", "codex", "opencode"])
def test_an_approval_is_guarded_and_withdrawn_after_its_project_has_moved(box, editor):
    box.approve(editor, "--project")
    box.project = box.project.rename(box.root / "moved")
    box.configure({"sandbox.mode": "none"})
    assert f"ctxbox uninstall {editor} --project" in box.refused("shell", "true")
    assert "withdrawn" in box.cli("uninstall", editor, "--project").stdout and box.run("shell", "true").returncode == 0
    assert not any(b"ctx_" in content for content in tree(box).values() if content)


@pytest.mark.slow
def test_an_approval_that_the_user_has_deleted_is_over(box):
    box.approve("claude-code")
    box.configure({"sandbox.mode": "none"})
    file = box.home / ".claude/settings.json"
    for allowed, code in ((["mcp__ctxbox__run_python"], 125), ([], 0)):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"permissions": {"allow": allowed}}))
        assert "wrote" not in box.cli("install", "claude-code").stdout
        assert box.run("shell", "true").returncode == code


@pytest.mark.slow
def test_uninstalling_from_another_project_withdraws_nothing(box):
    box.approve("gemini")
    assert "was not installed" in box.cli("uninstall", "gemini", "--project").stdout
    box.approve("gemini", "--project")
    assert "withdrawn" in box.cli("uninstall", "gemini").stdout and not (box.home / ".gemini/policies").exists()
