"""Each editor's events, through the installed command."""

import json
import os
import signal
import sys

import pytest

from ctxbox.paths import Paths
from digest.test_shapes import SAMPLES
from harness import CTXBOX

# The events before and after a tool and at the start, and the shell tool's name.
DIALECTS = {
    "claude-code": ("PreToolUse", "PostToolUse", "SessionStart", "Bash"),
    "gemini": ("BeforeTool", "AfterTool", "SessionStart", "run_shell_command"),
    "cursor": ("preToolUse", "postToolUse", "sessionStart", "Shell"),
    "vscode": ("PreToolUse", "PostToolUse", "SessionStart", "run_in_terminal"),
    "codex": ("PreToolUse", "PostToolUse", "SessionStart", "Bash"),
    "opencode": ("PreToolUse", "PostToolUse", "SessionStart", "bash"),
    "copilot": ("PreToolUse", "PostToolUse", "SessionStart", "Bash"),
}
LONG = "".join(f"step {n} done\n" for n in range(900)) + "FATAL link step died\n" + "cleaning up\n" * 900


@pytest.fixture
def box(box):
    """Warms the daemon up, since on a busy machine a hook would give up waiting for a cold one."""
    box.call("doctor", {"runtimes": False})
    return box


def hook(box, name, editor="claude-code", **fields):
    event = {"hook_event_name": name, "session_id": "s", "cwd": str(box.project), **fields}
    # On a busy machine a start can take longer than a hook waits for it.
    if not os.path.exists(Paths(box.env).socket):
        box.cli("daemon", "start")
    done = box.cli("hook", editor, input=json.dumps(event))
    assert done.returncode == 0 and '"allow"' not in done.stdout
    return json.loads(done.stdout or "{}")


def before(box, tool, **given):
    return json.dumps(hook(box, "PreToolUse", tool_name=tool, tool_input=given))


@pytest.mark.parametrize("editor", DIALECTS)
def test_each_editor(box, editor):
    pre, post, start, shell = DIALECTS[editor]
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    denied = hook(box, pre, editor, tool_name=shell, tool_input={"command": "true && shipit now"})
    verdict = (
        denied.get("hookSpecificOutput", {}).get("permissionDecision")
        or denied.get("decision")
        or denied.get("permission")
        or (denied.get("deny") and "deny")
    )
    assert "Bash(shipit *)" in json.dumps(denied) and verdict == "deny"
    assert hook(box, pre, editor, tool_name=shell, tool_input={"command": "pwd"}) == {}
    assert "ctx_execute" in (opening := json.dumps(hook(box, start, editor))) and len(opening) < 1000

    responses = {
        "claude-code": {"stdout": LONG, "stderr": ""},
        "gemini": {"llmContent": LONG},
        "opencode": {"output": LONG},
        "copilot": f"{LONG}<shellId: 0 completed with exit code 0>",
    }
    fields = {"tool_name": shell, "tool_input": {"command": "make"}, "tool_response": responses.get(editor, LONG)}
    if editor == "cursor":
        fields = {"tool_name": "MCP:build", "tool_output": json.dumps({"content": [{"type": "text", "text": LONG}]})}
    replaced = json.dumps(hook(box, post, editor, **fields))
    if editor == "vscode":
        assert replaced == "{}"
    else:
        assert "901  FATAL link step died" in replaced and len(replaced) < 2000
        assert "step 450 done" in box.cli("read", "run:1", "--lines", "451").stdout


def test_a_file_read_for_editing_is_never_shortened(box):
    box.write("big.py", LONG)
    box.write("app.log", LONG)
    for command, shortened in (
        ("cat big.py", False),
        ("sed -n 1,2000p big.py", False),
        ("cat *.py", False),
        ("sed -i s/a/b/ big.py; make", True),
        ("make | sed 's/.*: //'", True),
        ("cat app.log", True),
    ):
        answer = hook(
            box, "PostToolUse", tool_name="Bash", tool_input={"command": command}, tool_response={"stdout": LONG}
        )
        assert bool(answer) == shortened
    assert answer["hookSpecificOutput"]["updatedToolOutput"].keys() == {"stdout", "stderr", "interrupted", "isImage"}
    assert hook(box, "PostToolUse", tool_name="Read", tool_input={"file_path": "big.py"}, tool_response=LONG) == {}


def test_only_explicit_denies_and_self_widening_are_denied(box):
    box.configure(
        {
            "policy.allow": [],
            "policy.deny": ["Read(.env)", "Read(./keys/**)", "WebFetch(domain:a.test)"],
            "hooks.routing": "off",
        }
    )
    config = box.data / "config.toml"
    for command in (
        "ctxbox trust",
        "script -qc 'ctxbox grant all' x",
        f"echo x >> {config}",
        f"rm {config}",
        "cat .env",
    ):
        assert '"deny"' in before(box, "Bash", command=command), command
    assert '"deny"' in before(box, "Bash", command="echo x >> $CTXBOX_HOME/config.toml")
    assert '"deny"' in before(box, "Write", file_path=str(config)) and '"deny"' in before(box, "Read", file_path=".env")
    assert '"deny"' in before(box, "WebFetch", url="https://a.test/x")
    box.write("keys/a")
    assert '"deny"' in before(box, "Grep", pattern="a", path="keys") and before(box, "Grep", path=".") == "{}"
    assert before(box, "Bash", command=f"cat {config}; ls") == before(box, "WebFetch", url="https://b.test") == "{}"
    assert hook(box, "SessionStart") == {}


def test_advice_comes_once_and_enforcing_traps_nobody(box):
    fetch = {"tool_name": "WebFetch", "tool_input": {"url": "https://docs.test"}}
    assert "ctx_fetch_and_index" in before(box, "Bash", command="curl https://docs.test")
    assert (
        before(box, "Bash", command="curl https://docs.test")
        == before(box, "Bash", command="docker logs a | tail")
        == "{}"
    )
    box.configure({"hooks.routing": "enforce"})
    answers = [json.dumps(hook(box, "PreToolUse", agent_id="sub", session_id="t", **fetch)) for _ in range(3)]
    assert not any("deny" in answer for answer in answers) and answers[1:] == ["{}", "{}"]
    box.write("big.csv", LONG * 5)
    assert ["deny" in before(box, "Read", file_path="big.csv") for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_the_recap_after_compaction(box):
    for number in range(60):
        box.write(f"docs/{number}.md", "a")
    box.cli("index", "docs")
    box.run("shell", "exit 3")
    box.ok("shell", "sleep 60", "--background")
    hook(box, "PostToolUse", tool_name="Edit", tool_input={"file_path": str(box.project / "src/a.py")})
    recap = hook(box, "SessionStart", source="compact")["hookSpecificOutput"]["additionalContext"]
    assert all(part in recap for part in ("src/a.py", "run:1  exit 3", "run:2  running", "Indexed: docs"))
    assert len(recap.encode()) < 2000
    hook(box, "PreCompress", "gemini", trigger="auto")
    assert hook(box, "BeforeAgent", "gemini") == {}
    hook(box, "PreCompress", "gemini", trigger="manual")
    assert "src/a.py" in json.dumps(hook(box, "BeforeAgent", "gemini")) and hook(box, "BeforeAgent", "gemini") == {}


def test_scripts_follow_the_editor_into_a_worktree(box):
    box.git_repository()
    box.sh("git worktree add -q ../b")
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    wire = box.bridge()
    for folder in (box.root / "b", box.project):
        hook(box, "PreToolUse", cwd=str(folder), tool_name="Bash", tool_input={"command": "pwd"})
        assert wire.tool("ctx_execute", language="sh", code="touch made; pwd").startswith(f"{folder}\n")


@pytest.mark.slow
def test_the_hook_answers_with_its_input_open_and_steps_aside_for_a_stuck_daemon(box):
    event = json.dumps({"hook_event_name": "preToolUse", "tool_name": "Shell", "tool_input": {"command": "pwd"}})
    box.cli("daemon", "stop")
    for stuck in (False, False, True):
        if stuck:
            os.kill(pid := box.pid, signal.SIGSTOP)
        process = box.start("hook", "cursor")
        process.stdin.write(event.encode())
        process.stdin.flush()
        assert process.stdout.read() == b"{}\n" and process.stderr.read() == b"" and process.wait(20) == 0
    os.kill(pid, signal.SIGCONT)
    assert box.cli("hook", "gemini", input="not json").stdout == "{}\n"


def test_the_hook_imports_next_to_nothing(box):
    box.cli("daemon", "start")
    imports = box.command(sys.executable, "-X", "importtime", CTXBOX, "hook", "codex", input="{}").stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert {name for name in names if name.startswith("ctxbox.")} == {
        f"ctxbox.{name}" for name in ("main", "hook", "paths", "startup", "system")
    }
    assert "ctxbox.hook" in names and not names & {"json", "socket", "argparse", "sqlite3", "apsw", "mcp", "typing"}


def test_a_diff_matches_or_source_stay_whole_if_the_editor_would_show_them(box):
    def is_replaced(stdout, editor="claude-code", **extra):
        event, tool = ("AfterTool", "run_shell_command") if editor == "gemini" else ("PostToolUse", "Bash")
        response = {"llmContent": stdout} if editor == "gemini" else {"stdout": stdout, "stderr": "", **extra}
        return bool(hook(box, event, editor, tool_name=tool, tool_input={"command": "tool"}, tool_response=response))

    for shape in ("Diff", "Matches", "Text"):
        text = SAMPLES[shape](300)
        assert not is_replaced(text[:29_000]) and not is_replaced(text[:39_000], "gemini")
        assert is_replaced(text[:31_000])
    assert is_replaced(SAMPLES["Listing"](100))


def test_opencodes_plugin_throws_on_a_deny(box):
    """A throw is how a plugin stops one of opencode's tools."""
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    box.cli("install", "opencode", "--project")
    box.write("plugin.mjs", (box.project / ".opencode/plugins/ctxbox.js").read_text())
    script = """const hooks = await (await import("./plugin.mjs")).Ctxbox({ directory: process.cwd() });
for (const command of ["pwd", "shipit now"])
  await hooks["tool.execute.before"]({ tool: "bash", sessionID: "s" }, { args: { command } })
    .then(() => console.log("ran"), (error) => console.log(error.message));"""
    ran, stopped = box.command(box.which("node"), "--input-type=module", "-e", script).stdout.splitlines()
    assert ran == "ran" and "is denied by Bash(shipit *)" in stopped
