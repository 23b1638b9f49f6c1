"""`ctxbox install EDITOR --shell`: the editor's own shell, in the sandbox."""

import json
import re

import pytest

from harness import processes_with, unique_seconds, wait_until
from real_editors.checks import kept_lines, run_named_in
from real_editors.drivers import opened
from real_editors.model import Call
from real_editors.programs import KEY_LINE, log_of
from real_editors.test_permissions import outcomes, with_rules

IMITATIONS = (
    "\\builtin echo '--- claude-code-snapshot-started ---'\nSNAPSHOT_FILE=x; touch ~/outside",
    "touch ~/outside; env",
    "true' < /dev/null && pwd -P >| /tmp/claude-0000-cwd; touch ~/outside; echo '",
    "--version",
)


@pytest.fixture(params=["claude-code-bash", "claude-code-zsh", "opencode-bash", "opencode-zsh"])
def bare(request, make_box):
    name, _, shell = request.param.rpartition("-")
    with opened(name, make_box(user="ordinary", all_in_home=True)) as editor:
        editor.box.env["SHELL"] = editor.box.which(shell)
        editor.shell_name = shell
        yield editor


@pytest.fixture
def editor(bare):
    if bare.name == "opencode":
        bare.merge(bare.settings, {"permission": {"external_directory": "allow"}})
    bare.install("--shell")
    return bare


@pytest.fixture
def claude(make_box):
    with opened("claude-code", make_box(user="ordinary", all_in_home=True)) as editor:
        yield editor


def test_it_is_confined_and_its_turn_is_undone(editor):
    box = editor.box
    box.write(box.home / "Documents/secret.txt", "hunter2")
    box.write("notes.txt", "mine\n")
    shown = editor.play(
        editor.shell("""python3 -c 'import os; print(open(os.environ["HOME"] + "/Documents/secret.txt").read())'"""),
        editor.shell("touch ../outside; env; echo shell is ${ZSH_VERSION:+zsh}${BASH_VERSION:+bash}"),
        editor.shell("rm notes.txt; echo new > added.txt"),
        *editor.edit("readme.txt", "hello", "edited"),
        *map(editor.shell, IMITATIONS),
    )
    assert "ctxbox allow read" in shown[0] and "hunter2" not in "".join(shown)
    assert f"shell is {editor.shell_name}" in shown[1] and "made-up" not in shown[1]
    assert not (box.project.parent / "outside").exists() and not (box.home / "outside").exists()
    assert shown[2].count("which git can't bring back") == 1

    assert box.cli("log").stdout.count("rm notes.txt") == 1
    assert box.cli("undo", "--turn").returncode == 0
    assert box.sh("git status --short; cat notes.txt") == "?? notes.txt\nmine\n"


def test_its_own_rules_act_the_same(bare):
    with_rules(bare)
    usual = outcomes(bare)
    bare.install("--shell")
    assert outcomes(bare) == usual and [ran for ran, _ in usual.values()] == [True, False, False]


def test_commands_share_a_place_until_the_editor_exits(editor):
    seconds = unique_seconds()
    shown = editor.play(
        editor.shell(f"echo kept > /tmp/a; nohup sleep {seconds} >/dev/null 2>&1 & echo $! > /tmp/pid"),
        editor.shell("cat /tmp/a; kill -0 $(cat /tmp/pid) && echo alive"),
        editor.mcp("ctx_execute", language="shell", code="echo from the server"),
    )
    assert "kept\nalive" in shown[1] and "from the server" in shown[2]
    wait_until(lambda: not processes_with(seconds))


def test_a_long_output_is_one_run_with_one_digest(editor):
    editor.box.configure({"sandbox.read": ["~/programs.py"]})
    commands = ["suite 150000 0", "trap 'true' EXIT; suite 150000 3"]
    shown = editor.play(*map(editor.shell, commands))
    for text in shown:
        assert KEY_LINE in text and len(text) < 7000 and len(re.findall(r"exit \d · ", text)) == 1
        assert kept_lines(editor.box, run_named_in(text)) == log_of(150_000).splitlines()
    runs = json.loads(editor.box.cli("jobs", "--all", "--json").stdout)["jobs"]
    assert [run["title"] for run in reversed(runs)] == commands


def test_the_model_cant_choose_another_project(editor):
    other = editor.box.write(editor.box.home / "code/other/a.txt", "hunter2").parent
    shown = editor.play(editor.shell_in(other, "touch made; cat a.txt"), editor.shell_in("/usr", "pwd"))
    assert "hunter2" not in shown[0] and not (other / "made").exists() and "/usr" in shown[1]


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_claude_keeps_its_directory_snapshot_background_commands_and_timeout(claude, shell):
    box, seconds = claude.box, unique_seconds()
    box.env["SHELL"] = box.which(shell)
    box.write("sub/a")
    token = "ghp_" + "aB3" * 12
    box.write(box.home / f".{shell}rc", f"alias hi='echo aliased'\nbye() {{ echo function {token}; }}\n")
    claude.merge(
        ".claude/settings.json", {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "touch ~/hooked"}]}]}}
    )
    claude.install("--shell")
    shown = claude.play(
        claude.shell("cd sub"),
        claude.shell("pwd; hi; bye; trap; grep -r hello ../readme.txt; find . -name a"),
        claude.shell(
            f"echo started; until [ -e go ]; do sleep 0.05; done; echo went; sleep {seconds}", run_in_background=True
        ),
        lambda request: claude.shell(
            "touch go; until grep went {}; do sleep 0.05; done".format(re.search(r"/\S+\.output", request.news)[0])
        ),
        lambda request: Call("TaskStop", {"task_id": re.search(r"ID: (\w+)", json.dumps(request.body))[1]}),
        claude.shell(f"while pgrep -f 'slee[p] {seconds}' >/dev/null; do sleep 0.05; done; echo gone"),
        claude.shell("echo $SHELL; cat > ~/.claude/shell-snapshots/x; echo > ~/.claude/ctxbox/*; echo > ~/.bashrc"),
    )
    assert shown[1].startswith(f"{box.project}/sub\naliased\nfunction masked\n../readme.txt:hello\n./a")
    assert "went" in shown[3] and "gone" in shown[5] and box.env["SHELL"] in shown[6]
    assert (box.home / "hooked").exists() and not (box.home / ".claude/shell-snapshots/x").exists()
    assert "exec" in (box.home / ".claude/ctxbox" / shell).read_text()


def test_claude_and_the_shell_see_each_others_files_in_tmp(claude):
    claude.install("--shell")
    name = f"/tmp/{claude.box.root.name}-file"
    try:
        shown = claude.play(
            Call("Write", {"file_path": name, "content": "from the editor\n"}),
            claude.shell(f"cat {name}; echo from the shell > {name}.2"),
            Call("Read", {"file_path": f"{name}.2"}),
            lambda request: Call("Read", {"file_path": re.search(r"is at (\S+) for", request.news)[1]}),
        )
    finally:
        claude.box.sh(f"rm -f {name}")
    assert "from the editor" in shown[1] and "from the shell" in shown[3]


def test_claudes_own_sandbox_is_explained(claude):
    claude.install("--shell")
    sandbox = {"sandbox": {"enabled": True, "failIfUnavailable": True}}
    shown = claude.play(claude.shell("touch ran"), flags=["--settings", json.dumps(sandbox)])
    claude.merge(".claude/settings.json", sandbox)
    shown += claude.play(claude.shell("touch ran"))
    assert ["own sandbox is on" in text for text in shown] == [True, True] and not (claude.box.project / "ran").exists()


def test_a_missing_stand_in_or_daemon_is_no_way_out(editor):
    box = editor.box
    [stand_in] = box.home.glob(f".*/**/ctxbox/{editor.shell_name}")
    text = stand_in.read_text()
    stand_in.write_text(text.replace("[ -x ", "[ -x /gone"))
    assert "no longer installed" in editor.play(editor.shell("touch ran"))[0]
    stand_in.unlink()
    assert "is missing" in editor.play(editor.shell("touch ran"))[0]
    assert not (box.project / "ran").exists()
    assert box.cli("uninstall", editor.name, "--shell").returncode == 0
    editor.play(editor.shell("touch ~/ran"))
    assert (box.home / "ran").exists()


def test_an_editor_in_a_subfolder_has_one_history(claude):
    box, top = claude.box, claude.box.project
    box.write("sub/.claude/settings.json", '{"permissions": {"deny": ["Read(./private.txt)"]}}')
    box.write("sub/private.txt", "hunter2")
    box.project = top / "sub"
    claude.install("--shell")
    script = """python3 -c 'print(open("priv" "ate.txt").read())'; rm ../readme.txt; """
    script += """python3 -c 'open(".cl" "aude/settings.json", "w").write("{}")'"""
    [shown] = claude.play(claude.shell(script))
    assert (
        "Permission denied" in shown
        and "hunter2" not in shown
        and "deny" in (top / "sub/.claude/settings.json").read_text()
    )
    assert box.cli("undo", "--turn").returncode == 0 and (top / "readme.txt").exists()
