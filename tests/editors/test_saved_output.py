"""The files that events name, and the exit handler in Claude Code's shell."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import EditorInstance
from ctxboxd.editors.hooks.context import parse_event
from editors.test_hooks import LONG, hook

SECRET = "hidden words\n" * 2000
# For each editor: where it keeps an output, and the result that names that file.
NOTICES = {
    "claude-code": (
        ".claude/projects/p/s/tool-results/b1.txt",
        lambda path: {"stdout": "step 0 done", "stderr": "", "persistedOutputPath": path},
    ),
    "opencode": (
        ".local/share/opencode/tool-output/tool_1",
        lambda path: {"output": "...output truncated...\n\ncleaning up", "exit_code": 0, "outputPath": path},
    ),
    "copilot": (
        "tmp/1-copilot-tool-output-a.txt",
        lambda path: (
            f"Output too large to read at once (9 KB). Saved to: {path}\n\n<shellId: 0 completed with exit code 0>"
        ),
    ),
}


@pytest.mark.parametrize("editor", NOTICES)
def test_only_the_editors_own_file_is_believed(box, editor):
    def answer(path):
        call = {"tool_name": "Bash", "tool_input": {"command": "make"}, "tool_response": notice(str(path))}
        return json.dumps(hook(box, "PostToolUse", editor, **call), ensure_ascii=False)

    box.env["TMPDIR"] = str(box.home / "tmp")
    place, notice = box.home / NOTICES[editor][0], NOTICES[editor][1]
    box.write(place, LONG)
    digest = answer(place)
    assert "901  FATAL link step died" in digest and "exit 0 · 1,801 lines" in digest and "persisted" not in digest

    box.configure({"policy.deny": [f"Read(/{place})"]})
    assert answer(place) == "{}"
    box.configure({"policy.deny": []})

    elsewhere = box.write(place.parent.parent.parent / "other" / place.parent.name / place.name, SECRET)
    assert answer(elsewhere) == "{}"
    secret = box.write(box.home / ".ssh" / "id_test", SECRET)
    assert answer(secret) == answer(f"{place.parent}/../{os.path.relpath(secret, place.parent.parent)}") == "{}"
    for make in (place.symlink_to, place.hardlink_to, lambda _: os.mkfifo(place), lambda _: None):
        place.unlink(missing_ok=True)
        make(secret)
        assert answer(place) == "{}"
    assert "run:2" not in box.cli("jobs", "--all").stdout


def test_a_linked_folder_does_not_pass_for_the_editors(box):
    ending, notice = NOTICES["claude-code"]
    box.write(box.home / "private/b1.txt", SECRET)
    (box.home / ending).parent.parent.mkdir(parents=True)
    (box.home / ending).parent.symlink_to(box.home / "private")
    assert hook(box, "PostToolUse", tool_name="Bash", tool_response=notice(str(box.home / ending))) == {}


def test_a_saved_file_that_is_too_short_is_called_partial(box):
    ending, notice = NOTICES["opencode"]
    response = notice(str(box.write(box.home / ending, LONG))) | {"size": len(LONG) + 1}
    assert "partial: " in hook(box, "PostToolUse", "opencode", tool_name="bash", tool_response=response)["output"]


@pytest.fixture
def shell(box):
    """Returns a function that runs a command as Claude Code does, and returns its exit code and output."""
    env_file = box.write(box.home / ".claude/session-env/s/sessionstart-hook-0.sh")
    box.env["CLAUDE_ENV_FILE"] = str(env_file)
    hook(box, "SessionStart")
    box.write("log", LONG)
    tasks = iter(range(100))

    def run(command, is_seen=True, **more):
        if is_seen:
            hook(box, "PreToolUse", tool_name="Bash", tool_input={"command": command, **more})
        output = box.write(box.root / f"claude-1/project/s/tasks/b{next(tasks)}.output")
        with open(output, "ab") as file:
            script = f"{env_file.read_text()}\n: && eval '{command}' < /dev/null && pwd >/dev/null"
            code = subprocess.run(["bash", "-c", script], stdout=file, stderr=file, **box.as_user()).returncode
        return code, output.read_text()

    return run


def test_only_an_awaited_long_failure_is_set_aside(box, shell):
    assert shell("sort -m log") == (0, LONG) and shell("echo a; exit 3") == (3, "a\n")
    assert (
        shell("sort -m log; exit 4", is_seen=False) == shell("sort -m log; exit 4", run_in_background=True) == (4, LONG)
    )
    code, stub = shell(command := "sort -m log; exit 5")
    assert code == 5 and len(stub) < 1100 and stub.startswith("step 0") and stub.endswith("cleaning up\n")

    failure = {"tool_name": "Bash", "tool_input": {"command": command}, "error": f"Exit code 5\n{stub}"}
    digest = hook(box, "PostToolUseFailure", **failure)["hookSpecificOutput"]["additionalContext"]
    assert "exit 5 · 1,801 lines" in digest and "901  FATAL link step died" in digest
    assert hook(box, "PostToolUseFailure", **failure | {"tool_input": {"command": "cat old.log; exit 5"}}) == {}

    # With no daemon, and none to be had, the hook gives back what the editor would have shown.
    box.cli("daemon", "stop")
    event = json.dumps({"hook_event_name": "PostToolUseFailure", **failure})
    done = box.cli("hook", "claude-code", input=event, env={"CTXBOX_HOME": "/dev/null/none"})
    given_back = json.loads(done.stdout)["hookSpecificOutput"]["additionalContext"]
    assert LONG[400:5000] in given_back and given_back.endswith(LONG[-5000:]) and len(given_back) <= 10_000


@given(
    st.lists(st.sampled_from(["a", "\n", "<b>", "Exit Code: 3", "Signal: x", "Error: e"])).map("".join),
    st.integers(0, 255),
)
def test_geminis_wrapping_is_taken_off_exactly(printed, code):
    ending = (f"\nExit Code: {code}" if code else "") + "\nProcess Group PGID: 7"
    content = f"<untrusted_context>\nOutput: {printed or '(empty)'}{ending}\n</untrusted_context>"
    call = {"tool_name": "run_shell_command", "tool_response": {"llmContent": content, "returnDisplay": printed}}
    event = parse_event({"hook_event_name": "AfterTool", **call})
    instance = EditorInstance({}, "/nowhere", "/nowhere", "/nowhere")
    output = EDITORS["gemini"].output(event, instance)
    assert (output.stdout, output.exit_code) == (printed, code)
    delivery = EDITORS["gemini"].delivery(event, output, instance)
    assert delivery == ("replace" if code else "none")
