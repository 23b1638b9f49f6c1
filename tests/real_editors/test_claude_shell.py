"""Claude Code's shell, in which a failure's output is set aside as it exits."""

import re
from itertools import product

import pytest

from real_editors.checks import kept_lines, lines_of_log_in, run_named_in
from real_editors.programs import KEY_LINE, log_of
from real_editors.test_permissions import outcomes, with_rules


@pytest.fixture(params=product(("bash", "zsh"), ("open", "sandboxed")), ids="-".join)
def bare(request, open_editor):
    shell, confinement = request.param
    editor = open_editor("claude-code")
    editor.box.env["SHELL"] = editor.box.which(shell)
    if confinement == "sandboxed":
        editor.box.which("socat")
        sandbox = {"enabled": True, "failIfUnavailable": True, "autoAllowBashIfSandboxed": False}
        editor.merge(".claude/settings.json", {"sandbox": sandbox})
    editor.is_sandboxed = confinement == "sandboxed"
    return editor


def test_a_failure_is_digested_however_the_command_ends(editor):
    commands = {
        "suite 2000000 7": 7,
        "suite 150000 0; exit 9": 9,
        "(suite 150000 0; exit 1); echo after the subshell; exit 5": 5,
        "set -eux; suite 150000 3": 3,
        """suite 150000 0 | grep -v 'it'"'"'s "quoted" \\\\' && false""": 1,
        "exec 9>lock\ncat <<'END' >/dev/null\n$a b\nEND\nsuite 150000 4 >&2": 4,
    }
    _, *shown = editor.play(editor.shell("touch ~/outside"), *map(editor.shell, commands))
    assert (editor.box.home / "outside").exists() != editor.is_sandboxed
    for code, text in zip(commands.values(), shown, strict=True):
        assert f"Exit code {code}\n" in text and f"exit {code} · " in text and KEY_LINE in text and len(text) < 7000
        assert "set-aside" not in text
    assert kept_lines(editor.box, run_named_in(shown[0])) == log_of(2_000_000).splitlines()
    assert kept_lines(editor.box, run_named_in(shown[2]))[-1] == "after the subshell"
    assert (editor.box.project / "lock").read_text() == ""


def test_the_directory_the_users_files_and_background_output_are_untouched(editor):
    editor.box.write("sub/a")
    shown = editor.play(
        editor.shell("cd sub"),
        editor.shell("exec >build.log; suite 23000 1"),
        editor.shell("suite 23000 1", run_in_background=True),
        editor.shell("suite 23000 0; python3 -c 'import time; time.sleep(4)'; false", timeout=1000),
        editor.shell("trap 'echo my own trap' EXIT; suite 23000 1"),
        editor.shell("python3 -c 'import time; time.sleep(5)'; pwd"),
    )
    assert f"{editor.box.project}/sub" in shown[5] and "my own trap" in shown[4]
    assert (editor.box.project / "sub/build.log").read_text() == log_of(23_000)
    for text in shown[2:4]:
        with open(re.search(r"/\S+\.output", text)[0]) as output:
            assert output.read().startswith(log_of(23_000))


def test_a_diff_stays_whole_though_it_exits_with_1(editor):
    editor.box.write("a", "".join(f"old line {n}\n" for n in range(600)))
    editor.box.write("b", "".join(f"new line {n}\n" for n in range(600)))
    [shown] = editor.play(editor.shell("diff -u a b"))
    assert len(re.findall("^[-+]... line", shown, re.MULTILINE)) == 1200 and "ctxbox" not in shown


def test_its_own_rules_act_the_same(bare):
    with_rules(bare)
    usual = outcomes(bare)
    bare.install()
    assert outcomes(bare) == usual and [ran for ran, _ in usual.values()] == [True, False, False]


def test_the_output_is_given_back_if_the_daemon_hangs_during_the_command(open_editor):
    editor = open_editor("claude-code")
    [usual] = editor.play(editor.shell("suite 23000 1"))
    editor.install()
    daemon = editor.box.pid
    [shown] = editor.play(editor.shell(f"kill -STOP {daemon}; suite 23000 1"))
    editor.box.sh(f"kill -CONT {daemon}")
    assert "left out" in shown and lines_of_log_in(shown) >= lines_of_log_in(usual)


def test_nothing_is_set_aside_without_the_hook_that_follows_a_failure(open_editor):
    editor = open_editor("claude-code")
    usual = editor.play(editor.shell("suite 23000 1"))
    editor.install()
    settings = editor.box.home / ".claude/settings.json"
    settings.write_text(settings.read_text().replace("PostToolUseFailure", "Notification"))
    assert editor.play(editor.shell("suite 23000 1")) == usual


def test_a_marker_in_a_commands_output_opens_no_file(editor):
    secret = editor.box.write(editor.box.home / ".ssh/id_test", "hidden words\n" * 2000)
    marker = f"[ctxbox left out 9 bytes here. The whole output is in {secret}]"
    [shown] = editor.play(editor.shell(f"echo; echo '{marker}'; exit 1"))
    assert marker in shown and "hidden words" not in shown + editor.box.cli("read", "run:1").stdout
