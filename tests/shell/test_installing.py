"""`ctxbox install EDITOR --shell`, and how the stand-in reads what Claude Code hands it."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.editors import claude_shell
from ctxboxd.editors.shell_call import ShellCall

FILES = {"claude-code": ".claude/settings.json", "opencode": ".config/opencode/opencode.json"}
USERS_OWN = {
    "claude-code": '{\n  "env": {"CLAUDE_CODE_SHELL": "%s"}\n}\n',
    "opencode": '{\n  // Mine\n  "shell": "%s"\n}\n',
}
FOR_A_TOOL = {"CLAUDE_CODE_SESSION_ID": "1"}


def files_in(folder):
    return {path: path.read_text() for path in folder.rglob("*") if path.is_file() and ".git/" not in str(path)}


@pytest.mark.parametrize("editor", FILES)
def test_the_users_shell_is_kept_and_comes_back(box, editor):
    shell = box.stub("zsh", 'echo "my zsh: $*"')
    box.write(box.home / FILES[editor], USERS_OWN[editor] % shell)
    at_first = files_in(box.home)
    assert f"ctxbox install {editor} --shell" in box.cli("install", editor).stdout
    plain = files_in(box.home)
    assert "Its own shell runs in the sandbox" in box.cli("install", editor, "--shell").stdout
    assert json.loads(box.cli("install", editor, "--json").stdout)["files"] == []
    assert f"its own shell ({shell}) runs in the sandbox" in box.cli("doctor").stdout

    stand_in = (box.home / FILES[editor]).parent / "ctxbox/zsh"
    assert box.command(stand_in, "--version").stdout == "my zsh: --version\n"
    assert (
        box.command(stand_in, "-c", "-l", "true").stdout == "my zsh: -c -- true\n" and "run:1" in box.cli("log").stdout
    )
    assert box.cli("uninstall", editor, "--shell").returncode == 0 and files_in(box.home) == plain
    box.cli("install", editor, "--shell")
    assert box.cli("uninstall", editor).returncode == 0 and files_in(box.home) == at_first
    assert not stand_in.parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("editor", FILES)
@pytest.mark.parametrize("flags", [[], ["--project"]])
def test_installing_and_uninstalling_leaves_nothing(box, editor, flags):
    before = {*box.home.rglob("*"), *box.project.rglob("*")}
    assert "Dry run" in box.cli("install", editor, "--shell", "--dry-run", *flags).stdout
    assert box.cli("install", editor, "--shell", *flags).returncode == 0
    [stand_in] = box.home.glob(".*/**/ctxbox*/bash")
    box.command(stand_in, "-c", "rm -f opencode.json .claude/settings.local.json")
    assert "runs in the sandbox" in box.cli("doctor").stdout
    assert box.command(stand_in, "-c", f"echo > {stand_in}").returncode == 1 and "exec" in stand_in.read_text()
    assert box.cli("uninstall", editor, *flags).returncode == 0
    assert {*box.home.rglob("*"), *box.project.rglob("*")} == before


def test_what_cant_work_is_refused_and_what_stopped_working_is_reported(box):
    for editor, sandbox in (("codex", "sandbox_mode"), ("gemini", "tools.sandbox")):
        done = box.cli("install", editor, "--shell")
        assert done.returncode == 1 and sandbox in done.stderr and not list(box.home.glob(f".{editor}"))
    settings = box.write(".claude/settings.json", '{"sandbox": {"enabled": true}}')
    done = box.cli("install", "claude-code", "--shell")
    assert done.returncode == 1 and f"sandbox.enabled in {settings}" in done.stderr

    settings.write_text('{"env": {"CLAUDE_CODE_SHELL": "/bin/bash"}}')
    assert box.cli("install", "claude-code", "--shell").returncode == 0
    assert f"{settings} names another shell" in box.cli("doctor").stdout


PIECES = ["'", '"', "\\", "\n", " ", "a", " && eval 'x'", " < /dev/null", " && pwd -P >| /x/claude-1-cwd", "env"]
PIECES += ["source /x/shell-snapshots/snapshot-bash-1.sh", "SNAPSHOT_FILE=", "'\"'\"'"]


@given(st.lists(st.sampled_from(PIECES), min_size=1).map("".join), st.sampled_from(["", " < /dev/null"]))
def test_whatever_the_model_writes_is_read_as_its_command(command, no_input):
    quoted = "'" + command.replace("'", "'\"'\"'") + "'"
    script = f"shopt -u extglob || true && eval {quoted}{no_input} && pwd -P >| /tmp/claude-abcd-cwd"
    call = ShellCall(script, ["-c"], script, [])
    assert not claude_shell.is_editors_own(call, {}, "")
    assert not claude_shell.is_editors_own(call._replace(script=command), FOR_A_TOOL, "")
    read = claude_shell.read_call(call, FOR_A_TOOL, "", "/nowhere")
    assert (read.command, read.directory_file, read.sourced) == (command, "/tmp/claude-abcd-cwd", None)
    assert shlex.split(read.arguments("/in", "/own")[-1])[-1] == "/own"
