"""What Gemini CLI and Codex leave out of their events, and Gemini's way of taking a digest."""

import json
import os
from pathlib import Path

import pytest

from editors.test_hooks import LONG, hook


def lines(*entries):
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


@pytest.fixture
def transcript(box):
    return box.write(box.home / ".gemini/tmp/p/chats/session-1.jsonl", lines({"type": "user", "content": "hello"}))


@pytest.fixture
def gemini(box, transcript):
    """Returns a function that sends an event, by default that of a long command which succeeded."""
    box.call("doctor", {"runtimes": False})
    response = {"llmContent": f"Output: {LONG}\nProcess Group PGID: 7", "returnDisplay": LONG}
    long_call = {"tool_name": "run_shell_command", "tool_input": {"command": "make"}, "tool_response": response}

    def send(name="AfterTool", **fields):
        return hook(box, name, "gemini", transcript_path=str(transcript), **(fields or long_call))

    return send


def digest_file(answer):
    return Path(answer["hookSpecificOutput"]["tailToolCallRequest"]["args"]["file_path"])


def test_gemini_reads_a_digest_from_a_file_that_is_then_removed(gemini):
    file = digest_file(gemini())
    assert file.read_text().startswith("The result of make\n<untrusted_context>\n") and "FATAL" in file.read_text()
    read = {"tool_name": "read_file", "tool_input": {"file_path": str(file)}, "original_request_name": "x"}
    assert gemini(**read) == {} and not file.exists()


def test_a_digest_that_gemini_never_read_is_told_once_and_no_more_are_handed_over(gemini):
    digest_file(gemini())
    assert gemini("PreCompress", trigger="auto") == {}
    told = gemini("BeforeAgent", prompt="go on")["hookSpecificOutput"]["additionalContext"]
    assert told.startswith("The result of an earlier call:\n") and "FATAL" in told
    assert gemini("BeforeAgent", prompt="go on") == gemini() == {}


def test_gemini_gets_no_tail_call_that_might_fail(box, gemini, transcript):
    for rule in ({"tools": {"exclude": ["read_file"]}}, {"tools": {"core": []}}, {"policyPaths": ["a"]}):
        settings = box.write(box.home / ".gemini/settings.json", json.dumps(rule))
        assert gemini() == {}
    settings.unlink()
    subagent = box.write(transcript.parent / "s/a.jsonl")
    os.utime(transcript, (1, 1))
    assert gemini() == {}
    os.utime(subagent, (0, 0))
    assert digest_file(gemini()).exists()


def test_geminis_compaction_is_read_from_its_transcript(gemini, transcript):
    assert gemini("BeforeAgent", prompt="a") == {}
    transcript.write_text(lines({"type": "gemini", "id": "1", "content": "<state_snapshot>"}))
    assert gemini("BeforeAgent", prompt="a") == {}
    transcript.write_text(lines({"type": "user", "id": "2", "content": [{"text": "<state_snapshot>"}]}))
    assert "ctx_execute" in gemini("BeforeAgent", prompt="a")["hookSpecificOutput"]["additionalContext"]
    assert gemini("BeforeAgent", prompt="a") == {}


def test_codexs_exit_code_output_and_project_are_read_from_its_transcript(box):
    box.write(".ctxbox.toml", 'policy.deny = ["Bash(shipit *)"]')
    box.call("doctor", {"runtimes": False})
    ended = {"payload": {"item": {"id": "c1", "exit_code": 3, "aggregated_output": LONG}}}
    header = {"payload": {"cwd": str(box.project)}}
    transcript = box.write(box.home / ".codex/sessions/1/2/3/rollout-1.jsonl", lines(header, ended))

    def send(name, call, command="make", **fields):
        fields |= {"transcript_path": str(transcript), "tool_use_id": call, "tool_input": {"command": command}}
        return hook(box, name, "codex", tool_name="Bash", **fields)

    fragment = "Warning: truncated output (original token count: 9)\nstep 0 done\n"
    digest = send("PostToolUse", "c1", tool_response=fragment)["stopReason"]
    assert "exit 3 · 1,801 lines" in digest and "901  FATAL link step died" in digest
    # The model has had the start of this output already.
    assert "partial: " in send("PostToolUse", "c1", tool_response=LONG[1000:])["stopReason"]
    # With no exit code to put in the digest, the result is not replaced.
    assert list(send("PostToolUse", "c2", tool_response=LONG)) == ["hookSpecificOutput"]
    assert "Bash(shipit *)" in json.dumps(send("PreToolUse", "c3", "shipit now", cwd=str(box.home)))
