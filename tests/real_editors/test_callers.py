"""Each agent's calls run in its own checkout."""

import json
from pathlib import Path

from harness import CTXBOX


def test_a_subagent_in_a_worktree_runs_there(open_editor):
    editor = open_editor("claude-code")
    editor.install()
    [call] = editor.delegating
    remove = editor.mcp("ctx_execute", language="shell", code="rm readme.txt; pwd")
    where = editor.mcp("ctx_execute", language="shell", code="pwd")
    isolated = call._replace(arguments=call.arguments | {"isolation": "worktree"})
    shown = editor.play(where, isolated, where, subagent=[remove, where])
    assert (editor.box.project / "readme.txt").exists() and shown[2].startswith(f"{editor.box.project}\n")
    assert all("/.claude/worktrees/agent-" in request.news for request in editor.model.subagents_requests[1:])


def test_every_call_is_matched_with_its_event(editor):
    """Once a second conversation works in a worktree, a call without an event would be refused."""
    box = editor.box
    box.sh("git worktree add -q ../b")
    box.approve(editor.name)
    where = editor.mcp("ctx_execute", language="shell", code="pwd", timeout=9000)
    # The scripted editor has one conversation, so the other's event is sent from its process as the server starts.
    event = json.dumps({"hook_event_name": "UserPromptSubmit", "session_id": "other", "cwd": str(box.root / "b")})
    box.write(box.home / "event", event)
    script = f'{CTXBOX} hook {editor.name} < {box.home}/event > /dev/null; exec {CTXBOX} "$@"'
    server = box.write(box.home / "server/sh", f"#!/bin/sh\n{script}\n", 0o755)
    for file in map(Path, json.loads((box.data / "installed.json").read_text())):
        file.write_text(file.read_text().replace(f'"{CTXBOX}"', f'"{server}"'))
    box.call("doctor", {"runtimes": False})
    shown = editor.play(where, *editor.delegating, subagent=[where, editor.reporting])
    assert list((box.data / "spread").iterdir())
    for reply in (shown[0], editor.model.subagents_requests[1].news):
        assert str(box.project) in reply and "`cwd`" not in reply
