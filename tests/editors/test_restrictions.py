"""An editor's own rules hold for its calls of our tools, even where no hook runs."""

import json

import pytest

pytestmark = pytest.mark.slow
GEMINI_POLICY = """
[[rule]]
toolName = "run_shell_command"
commandPrefix = "touch"
decision = "deny"
priority = 10
[[rule]]
toolName = "run_shell_command"
commandPrefix = "touch made"
decision = "allow"
priority = 20
[[rule]]
toolName = "read_file"
argsPattern = 'key\\.txt'
decision = "deny"
"""
OPENCODE = {"permission": {"bash": {"touch *": "ask", "touch made": "allow"}, "read": {"*key.txt": "deny"}}}
FILES = {
    "gemini-cli-mcp-client": {".gemini/policies/mine.toml": GEMINI_POLICY},
    "opencode": {".config/opencode/opencode.json": json.dumps(OPENCODE)},
    "cursor-vscode": {
        ".cursor/cli-config.json": '{"permissions": {"deny": ["Shell(touch:shipped)", "Read(key.txt)"]}}'
    },
    "codex-mcp-client": {
        ".codex/rules/a.rules": 'NAMES = ["a", "shipped"]\nprefix_rule(pattern=["touch", NAMES], decision="forbidden")',
        ".codex/config.toml": 'default_permissions = "a"\npermissions.a.filesystem.":workspace_roots"."key.txt" = "deny"',
    },
}


def connect(box, client):
    wire = box.bridge(handshake=False)
    wire.request("initialize", {"protocolVersion": "2025-06-18", "clientInfo": {"name": client}})
    return wire


@pytest.mark.parametrize("client", FILES)
def test_an_editors_rules_hold_for_its_own_calls_alone(box, client):
    box.write("key.txt", "hidden words")
    for name, text in FILES[client].items():
        box.write(box.home / name, text)
    wire, ship = connect(box, client), {"language": "sh", "code": "true && touch shipped"}
    assert "Refused" in wire.tool("ctx_execute", **ship) and "Refused" in wire.tool("ctx_read", id="key.txt")
    assert "Refused" in wire.tool("ctx_batch_execute", commands=[ship["code"]])
    assert "added" in wire.tool("ctx_execute", language="sh", code="touch made")
    assert "added" in connect(box, "another").tool("ctx_execute", **ship)
    box.configure({"policy.inherit": False})
    assert "hidden words" in wire.tool("ctx_read", id="key.txt")


def test_geminis_excluded_tools_stay_excluded(box):
    box.write(box.home / ".gemini/settings.json", '{"tools": {"exclude": ["run_shell_command", "web_fetch"]}}')
    wire = connect(box, "gemini-cli-mcp-client")
    assert "denied by" in wire.tool("run_python", code="print(1)")
    assert "denied by" in wire.tool("ctx_fetch_and_index", url="http://127.0.0.1:9/")


def test_a_session_does_not_outlast_a_new_rule_and_a_broken_file_refuses(box):
    wire, call = connect(box, "opencode"), {"language": "sh", "session": "one"}
    outside = box.write(box.root / "other/notes.txt", "hidden words")
    wire.tool("ctx_execute", code="true", **call)
    box.write("opencode.json", '{"permission": {"edit": "deny", "external_directory": "deny"}}')
    wire.tool("ctx_execute", code="touch made", **call)
    assert not (box.project / "made").exists()
    assert "external_directory" in wire.tool("ctx_execute", code=f"cat {outside}", **call)
    box.write("opencode.json", "{")
    assert "can't be read" in wire.tool("ctx_execute", code="true", **call)
