"""Denies, advice, and what a conversation is told."""

import re

import pytest

from real_editors.model import FULL_WINDOW, SUMMARY, Say
from real_editors.programs import KEY_LINE

OPENING = "ctxbox shortens long output"


def recommended(text):
    return set(re.findall(r"(?<![\w-])ctx_[a-z_]+", text))


def test_a_deny_holds_in_any_working_directory(editor):
    box = editor.box
    box.write(".ctxbox.toml", 'policy.deny = ["Bash(touch shipped)", "Read(./private/key.txt)"]')
    box.write("private/key.txt", "hidden words")
    box.write("public/key.txt", "open words")
    command, path, allowed, _ = editor.play(
        editor.shell("touch shipped"),
        editor.shell_in(box.project / "private", "cat key.txt"),
        editor.shell_in(box.project / "public", "cat key.txt"),
        editor.shell_in(box.root / "tmp", "touch shipped"),
    )
    assert "denied by Bash(touch shipped)" in command and not list(box.root.rglob("shipped"))
    assert "Read(./private/key.txt)" in path and "hidden words" not in path and "open words" in allowed


def test_advice_comes_once_and_enforce_turns_a_call_back_once(editor):
    editor.box.write("big.csv", "".join(f"{n},row\n" for n in range(12_000)))
    read = editor.shell("cat big.csv")
    first, second = editor.play(read, read)
    assert first.count("Next time, use ctx_execute_file") == 1 and "Next time" not in second
    editor.box.configure({"hooks.routing": "enforce"})
    refused, repeated = editor.play(read, read)
    assert "would fill the context" in refused and ",row" not in refused and ",row" in repeated


def test_a_subagent_is_denied_and_digested_but_never_turned_back(editor):
    editor.box.configure({"hooks.routing": "enforce", "policy.deny": ["Bash(touch shipped)"]})
    editor.box.write("big.csv", "".join(f"{n},row\n" for n in range(12_000)))
    commands = ("cat big.csv", "touch shipped", "suite 50000 1", "suite 50000 0")
    large, denied, *digests = editor.delegate(*map(editor.shell, commands))[:4]
    assert ",row" in large and "would fill the context" not in large and "denied by" in denied
    for code, digest in zip((1, 0), digests, strict=True):
        assert f"1500  {KEY_LINE}" in digest and f"exit {code} · " in digest


def test_a_resumed_conversation_gets_one_recap(editor):
    check = "test -e mended || exit 4"
    commands = ("echo broken; exit 3", check, "touch mended", check)
    editor.play(*map(editor.shell, commands))
    editor.play(editor.shell("true"), editor.shell("true"), resume=True)
    for request in editor.model.requests:
        [failures] = re.findall("Last failures: .*", request.text)
        assert "exit 3" in failures and "echo broken" in failures and "mended" not in failures
        assert request.text.count(OPENING) == 1


def test_a_compacted_conversation_gets_one_recap(editor):
    # Gemini summarises only the turns before the latest prompt.
    editor.play(editor.shell("true"), Say("So far, so good. " * 3000))
    full = editor.shell("true")._replace(tokens=FULL_WINDOW)
    editor.play(editor.shell("echo broken; exit 3"), full, *[editor.shell("sleep 0.3")] * 4, resume=True)
    for request in editor.model.requests[-3:]:
        assert SUMMARY.strip("<>").split(">")[1].split("<")[0] in request.text
        [failures] = re.findall("Last failures: .*", request.text)
        assert "exit 3" in failures and "echo broken" in failures
        assert 1 <= request.text.count(OPENING) <= 2


def test_only_offered_tools_are_recommended(editor):
    editor.box.write("big.csv", "".join(f"{n},row\n" for n in range(12_000)))
    editor.play()
    request = editor.model.requests[0]
    assert {"ctx_execute", "ctx_read"} <= (named := recommended(request.text))
    assert all(editor.offers(request, tool) for tool in named)
    editor.play(approve=False)
    request = editor.model.requests[0]
    assert all(editor.offers(request, tool) for tool in recommended(request.text))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("claude-code", "--disallowedTools mcp__ctxbox"),
        ("claude-code", "--strict-mcp-config"),
        ("gemini", "--allowed-mcp-server-names other"),
        ("copilot", "--disable-mcp-server ctxbox"),
    ],
)
def test_a_server_that_is_switched_off_is_not_recommended(open_editor, name, flags):
    editor = open_editor(name)
    editor.install()
    [shown] = editor.play(editor.shell("suite 23000 1"), flags=flags.split())
    request = editor.model.requests[-1]
    assert KEY_LINE in shown and not editor.offers(request, "ctx_read") and not recommended(request.text)


def test_copilot_is_told_once_though_it_runs_other_editors_hooks(open_editor):
    editor = open_editor("copilot")
    editor.install()
    editor.box.cli("install", "vscode")
    [shown] = editor.play(editor.shell("suite 23000 1"))
    assert editor.model.requests[-1].text.count(OPENING) == 1 and shown.count(KEY_LINE) == 1
    assert "run:2" not in editor.box.cli("jobs", "--all").stdout
