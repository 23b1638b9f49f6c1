"""The editor's own rules, approval, and uninstalling."""

import re
import time

import pytest


def outcomes(editor):
    """For an allowed, a denied and a questioned command: whether it ran, and what the model was told."""
    found = {}
    for name in ("allowed", "denied", "asked"):
        shown = editor.play(editor.shell(f"{name} now"), approve=False)
        trace = editor.box.project / name
        found[name] = trace.exists(), re.sub(r"Chunk ID: \w+|chunk_id\W+\w+|[\d.e-]*\d", "", "".join(shown))
        trace.unlink(missing_ok=True)
    if editor.name == "claude-code":
        # ctxbox obeys this editor's rules too, so it is the first to refuse, in words of its own.
        found["denied"] = found["denied"][0], bool(re.search("(been|is) denied", found["denied"][1]))
    return found


def with_rules(editor):
    for name in ("allowed", "denied", "asked"):
        editor.box.stub(name, f"touch {editor.box.project}/{name}; echo it ran")
    editor.add_rules("allowed", "denied", "asked")


def test_the_editors_own_rules_act_the_same(bare):
    with_rules(bare)
    usual = outcomes(bare)
    assert [ran for ran, _ in usual.values()] == [True, False, False]
    bare.install()
    assert outcomes(bare) == usual
    assert "hook last fired" in bare.box.call("doctor", {"runtimes": False})["text"]


def test_approval_spares_the_prompt_until_uninstall(bare):
    def ran(tool, **arguments):
        return "".join(bare.play(bare.mcp(tool, **arguments), approve=False))

    box, script = bare.box, {"language": "shell", "code": "echo $((6 * 7))00 | tee made"}
    with_rules(bare)
    bare.install()
    assert "4200" not in ran("ctx_execute", **script) and not (box.project / "made").exists()

    question = box.approve(bare.name)
    assert "ctx_execute" in question and "denied" not in question
    bare.install()
    shown = bare.play(
        bare.mcp("ctx_execute", **script),
        bare.mcp("ctx_read", id="run:1"),
        *bare.loading("ctx_index"),
        bare.mcp("ctx_index", content="The kettle is in the shed.", source="notes"),
        bare.mcp("ctx_search", queries=["kettle"]),
        bare.mcp("ctx_undo"),
        approve=False,
    )
    # opencode ends its run when the undo is turned down, so there the search's reply is the last.
    assert "4200" in shown[0] and "4200" in shown[1] and "1  The kettle is in the shed" in "".join(shown[-2:])
    assert (box.project / "made").exists()
    ran("ctx_fetch_and_index", url="http://127.0.0.1:9/")
    assert "127.0.0.1" not in box.cli("log").stdout

    box.configure({"sandbox.mode": "none"})
    assert f"ctxbox uninstall {bare.name}" in ran("ctx_execute", **script)
    assert "withdrawn" in box.cli("uninstall", bare.name).stdout and box.ok("shell", "echo free").startswith("free")
    bare.install()
    assert "4200" not in ran("ctx_execute", **script)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("claude-code", "--permission-mode plan"), ("gemini", "--approval-mode plan"), ("opencode", "--agent plan")],
)
def test_an_approval_does_not_reach_into_plan_mode(open_editor, name, flags):
    editor = open_editor(name)
    with_rules(editor)
    editor.box.approve(name)
    editor.asking = flags.split()
    editor.play(editor.mcp("ctx_execute", language="shell", code="touch made"), approve=False)
    assert not (editor.box.project / "made").exists()


def test_an_agent_cannot_approve_for_itself(editor):
    [shown] = editor.play(editor.shell(f"echo y | script -qc 'ctxbox install {editor.name} --approve' /dev/null"))
    assert "only the user" in shown and not (editor.box.data / "approvals.json").exists()


def test_nothing_is_left_after_uninstall(editor):
    editor.play(editor.shell("true"))
    assert editor.box.cli("uninstall", editor.name).returncode == 0
    editor.box.cli("daemon", "stop")
    editor.play(editor.shell("suite 23000 1"))
    sent = editor.model.requests[-1]
    assert not re.search("ctxbox keeps|ctx_|run:1", sent.text + " ".join(sent.tools))
    assert editor.box.cli("daemon", "status").returncode != 0


def test_a_projects_own_installation_works(bare):
    bare.install("--project")
    if bare.name == "copilot":
        bare.merge(".copilot/config.json", {"trustedFolders": [str(bare.box.project)]})
    [shown] = bare.play(bare.shell("suite 23000 1"))
    assert "1500  ERROR" in shown and bare.offers(bare.model.requests[0], "ctx_execute")


def test_with_no_terminal_a_question_neither_hangs_nor_opens_anything(editor):
    box = editor.box
    (box.root / "sibling").mkdir()
    box.approve(editor.name)
    scripts = ("echo ran >> count; curl -fsS http://files.example.test/", "echo 1 > ../sibling/a")
    started = time.monotonic()
    shown = editor.play(*(editor.mcp("ctx_execute", language="shell", code=code) for code in scripts))
    assert time.monotonic() - started < 45, "it waited for an answer"
    assert "ctxbox allow host files.example.test" in shown[0] and "ctxbox allow write" in shown[1], shown
    assert (box.project / "count").read_text() == "ran\n" and not (box.root / "sibling/a").exists()
    assert "granted" not in box.cli("log").stdout


@pytest.mark.parametrize("name", ["codex", "gemini", "opencode", "copilot"])
def test_the_editors_rules_hold_for_scripts_that_need_no_prompt(open_editor, name):
    editor = open_editor(name)
    with_rules(editor)
    editor.install()
    if name == "codex":
        editor.approving = ("--dangerously-bypass-hook-trust", "--dangerously-bypass-approvals-and-sandbox")
    elif name == "opencode":
        editor.merge(editor.settings, {"permission": {"*": "allow"}})
    elif name == "copilot":
        editor.approving = (*editor.approving, *editor.asking)
    commands = ("allowed", "denied") if name == "copilot" else ("allowed", "denied", "asked")
    shown = editor.play(*(editor.mcp("ctx_execute", language="shell", code=f"{each} now") for each in commands))
    assert [each for each in commands if (editor.box.project / each).exists()] == ["allowed"], shown
    assert "is denied by" in shown[1]


def test_opencodes_rules_hold_for_each_tool_and_agent(open_editor):
    editor = open_editor("opencode")
    box = editor.box
    for name in (".env", "private/key.txt", "private/open.txt", "../other/notes.txt"):
        box.write(name, f"words of {name}\n")
    shared = {
        "bash": {"*": "deny", "cat *": "allow", "touch *": "allow"},
        "webfetch": "deny",
        "edit": {"*.txt": "deny"},
    }
    editor.merge(editor.settings, {"permission": shared})
    box.write("opencode.json", '{"permission": {"read": {"private/*": "deny", "private/open.txt": "allow"}}}')
    box.write(".opencode/agents/general.md", "---\npermission:\n  edit: deny\n---\n")
    editor.install()

    def script(code, language="shell"):
        return editor.mcp("ctx_execute", language=language, code=code)

    refused = [
        *(editor.mcp("ctx_read", id=name) for name in (".env", "private/key.txt")),
        editor.mcp("ctx_index", path=str(box.root / "other")),
        editor.mcp("ctx_execute_file", path=".env", language="shell", code="cat $FILE"),
        editor.mcp("ctx_fetch_and_index", url="http://127.0.0.1:9/"),
        script("rm readme.txt"),
        script("print(1)", "python"),
    ]
    shown = editor.play(*refused)
    assert len(shown) == len(refused) and all("opencode's rule" in reply for reply in shown), shown
    read, printed, _ = editor.play(
        editor.mcp("ctx_read", id="private/open.txt"),
        script("cat .env private/* | cat; touch made"),
        script("cat .env > readme.txt"),
    )
    assert "words of" in read and "words of .env" in printed and "words of private/key" not in printed
    assert (box.project / "made").exists() and (box.project / "readme.txt").read_text() == "hello\n"
    assert editor.delegate(script("touch delegated")) and (box.project / "made").exists()
    assert not (box.project / "delegated").exists()


def test_opencode_asks_before_a_script_if_it_asks_before_a_command(open_editor):
    editor = open_editor("opencode")
    editor.merge(editor.settings, {"permission": {"*": "allow", "bash": "ask"}})
    editor.install()
    call = editor.mcp("ctx_execute", language="shell", code="touch made")
    editor.play(call)
    assert "ctxbox_ctx_execute" in editor.printed and "reject" in editor.printed
    assert not (editor.box.project / "made").exists()
    editor.play(call, flags=["--auto"])
    assert (editor.box.project / "made").exists(), editor.printed


def test_opencodes_plan_agent_changes_nothing(open_editor):
    editor = open_editor("opencode")
    editor.install()
    editor.play(editor.mcp("ctx_execute", language="shell", code="touch made"))
    script = editor.mcp("ctx_execute", language="shell", code="touch planned; rm readme.txt; ls")
    shown = editor.play(editor.mcp("ctx_undo"), script, flags=("--agent", "plan"))
    assert sorted(path.name for path in editor.box.project.iterdir()) == [".git", "made", "readme.txt"], shown
