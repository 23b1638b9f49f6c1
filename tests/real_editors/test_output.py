"""What the model gets of the output of the editor's own tools."""

import os
import re
import signal
from itertools import product

import pytest

from real_editors.checks import kept_lines, lines_of_log_in, run_named_in
from real_editors.drivers import Codex, PlainCodex
from real_editors.model import Call
from real_editors.programs import KEY_LINE, LAST_LINE, log_of

SMALL, LARGE, HUGE = 23_000, 150_000, 2_000_000


def test_a_long_output_comes_as_a_digest_of_the_whole(editor):
    cases = list(product((SMALL, LARGE, HUGE), (0, 1, 2)))
    shown = editor.play(*(editor.shell(f"suite {size} {code}") for size, code in cases))
    for (size, code), text in zip(cases, shown, strict=True):
        assert re.search(rf"^exit {code} · ", text, re.MULTILINE) and "· 0.0 s" not in text, text[-3000:]
        assert ("[error]" in text) == (editor.name == "claude-code" and code > 0)
        if editor.name == "codex" and size > SMALL:
            assert "partial: " in text and kept_lines(editor.box, run_named_in(text))[-1] == LAST_LINE
        else:
            assert f"1500  {KEY_LINE}" in text and "partial" not in text
            assert kept_lines(editor.box, run_named_in(text)) == log_of(size).splitlines()
        if type(editor) is Codex:
            assert "Script completed" in text and f'"exit_code":{code}' in text
        else:
            assert len(text) < 10_000
    assert not list(editor.box.home.glob(".gemini/tmp/*/ctxbox-*"))


def test_the_rest_can_be_read_with_the_tool_or_without_it(editor):
    def read_the_other_way(request):
        way = re.search("without that tool: (.*)", request.news)[1]
        return editor.shell(way.replace("the file", "grep 1234") if "the file" in way else f"{way} --lines 1234")

    editor.box.approve(editor.name)
    _, by_shell, by_tool = editor.play(
        editor.shell(f"suite {SMALL} 1"), read_the_other_way, editor.mcp("ctx_read", id="run:1", lines="1234")
    )
    assert "ok 1234" in by_shell and "1234  ok 1234" in by_tool


def test_short_output_and_what_is_read_for_editing_are_left_alone(editor):
    editor.box.write("long.py", "".join(f"value_{n} = {n}\n" for n in range(580)))
    short, source = editor.play(editor.shell("echo brief; exit 3"), editor.shell("cat long.py"))
    assert "brief" in short and "value_300 = 300" in source and "run:" not in short + source


def test_another_servers_large_result(editor):
    editor.add_server()
    calls = [editor.mcp("logs", "other", size=size) for size in (SMALL, LARGE)]
    *shown, failure = editor.play(*calls, editor.mcp("logs", "other", size=SMALL, fails=True))
    for size, text in zip((SMALL, LARGE), shown, strict=True):
        assert f"1500  {KEY_LINE}" in text and "[error]" not in text and "Script failed" not in text
        assert kept_lines(editor.box, run_named_in(text)) == log_of(size).splitlines()
    if editor.name == "gemini":
        assert "[error]" in failure and f"1500  {KEY_LINE}" in failure
    else:  # No hook can replace an error.
        assert "ok 12." in failure and "run:" not in failure


@pytest.mark.parametrize("fault", ["stuck daemon", "deleted ctxbox"])
def test_the_model_gets_no_less_when_ctxbox_fails(bare, fault):
    steps = [bare.shell(f"suite {SMALL} {code}") for code in (1, 0)]
    usual = bare.play(*steps)
    bare.install()
    if fault == "deleted ctxbox":
        for file in bare.box.home.glob(".*/**/*.js*"):
            if file.is_file() and ".cache" not in file.parts and b"ctxbox/__main__.py" in file.read_bytes():
                file.write_text(file.read_text().replace("ctxbox/__main__.py", "ctxbox/gone.py"))
    daemon = bare.box.pid

    def first(_request):
        if fault == "stuck daemon":
            os.kill(daemon, signal.SIGSTOP)
        return steps[0]

    try:
        shown = bare.play(first, steps[1])
    finally:
        os.kill(daemon, signal.SIGCONT)
    for without, text in zip(usual, shown, strict=True):
        assert lines_of_log_in(text) == lines_of_log_in(without) != set() and "run:" not in text


def test_a_killed_daemon_is_started_again(editor):
    def kill(_request):
        os.kill(editor.box.pid, signal.SIGKILL)
        return editor.shell("true")

    assert f"1500  {KEY_LINE}" in editor.play(kill, editor.shell("sleep 1"), editor.shell(f"suite {SMALL} 1"))[2]


def test_a_codex_script_gets_its_real_results(open_editor):
    editor = open_editor("codex")
    editor.install()
    script = f"""const result = await tools.exec_command({{cmd: "suite {SMALL} 3"}});
text(`${{result.exit_code}} after ${{result.output.trim().split("\\n").length}} lines`)"""
    assert "3 after 3001 lines" in editor.play(Call("exec", script))[0]


def test_codex_without_a_transcript_keeps_the_exit_code(open_editor):
    editor = open_editor("codex-plain")
    editor.install()
    assert type(editor) is PlainCodex
    whole, cut = editor.play(editor.shell("seq 1990; exit 3"), editor.shell(f"suite {LARGE} 3"), flags=["--ephemeral"])
    assert "exited with code 3" in whole and "exited with code 3" in cut and "run:" not in cut


def test_copilots_own_shortening_is_not_taken_for_the_whole(open_editor):
    editor = open_editor("copilot")
    tests = "import pytest\n@pytest.mark.parametrize('n', range(150))\ndef test_number(n):\n    assert n != 70\n"
    editor.box.write("test_numbers.py", tests)
    step = editor.shell("python -m pytest -v")
    assert "automatically compacted" in editor.play(step)[0]
    editor.install()
    [shown] = editor.play(step)
    assert "assert 70 != 70" in shown
    assert sum("PASSED" in line for line in kept_lines(editor.box, run_named_in(shown))) == 149


def test_opencodes_parallel_calls_keep_their_own_output(open_editor):
    editor = open_editor("opencode")
    editor.install()
    for code in range(4):
        editor.box.write(f"{code}/test.sh", f"env | grep OPENCODE_CALL; echo package {code}; suite {LARGE} {code}")
    first, *others = (editor.shell_in(editor.box.project / str(code), "sh test.sh") for code in range(4))
    for shown in editor.play(*[first._replace(beside=others)] * 3):
        runs = dict(re.findall(r"exit (\d) · .* (run:\d+)", shown))
        assert len(runs) == 4
        for code, run_id in runs.items():
            assert kept_lines(editor.box, run_id) == [f"package {code}", *log_of(LARGE).splitlines()]


def test_the_last_poll_of_a_codex_command_is_left_alone(open_editor):
    def poll(request):
        session = int(re.search(r"session ID (\d+)", request.news)[1])
        return Call("write_stdin", {"session_id": session, "chars": "", "yield_time_ms": 20_000})

    editor = open_editor("codex-plain")
    editor.install()
    _, last = editor.play(editor.shell(f"suite {LARGE} 0; sleep 6; seq 7000 7060", yield_time_ms=3000), poll)
    assert "7030\n7031" in last and "run:" not in last


def test_opencode_still_says_that_a_command_timed_out(open_editor):
    editor = open_editor("opencode")
    editor.install()
    [shown] = editor.play(editor.shell(f"suite {LARGE} 0; sleep 60", timeout=3000))
    assert KEY_LINE in shown and "exceeding timeout" in shown and "exit 0" not in shown


@pytest.mark.parametrize("forbidden_by", ["policy", "hook"])
def test_gemini_gets_the_output_where_it_may_not_read_files(open_editor, forbidden_by):
    editor = open_editor("gemini")
    editor.install()
    if forbidden_by == "policy":
        rule = '[[rule]]\ntoolName = "read_file"\ndecision = "deny"\npriority = 500\n'
        editor.box.write(editor.box.home / ".gemini/policies/mine.toml", rule)
    else:
        hook = {"matcher": "read_file", "hooks": [{"type": "command", "command": "echo no >&2; exit 2"}]}
        editor.merge(".gemini/settings.json", {"hooks": {"BeforeTool": [hook]}})
    first, *later = editor.play(
        *(editor.shell(command) for command in (f"suite {LARGE} 0", "true", f"suite {LARGE} 0"))
    )
    assert KEY_LINE in (first if forbidden_by == "policy" else later[0])
    assert KEY_LINE in later[1] and "[error]" not in later[1]
