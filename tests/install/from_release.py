"""Uses a released commit as an ordinary user, upgrades it to the last commit, and checks what it stored and installed.

python -m install.from_release COMMIT
"""

import json
import shlex
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from contract.snapshot import breaks, recorded
from harness import Wire, wait_until
from install.matrix import FAILING, build, new_user

EDITORS = ("claude-code", "gemini", "codex", "opencode", "cursor", "vscode")
CTXBOX = "~/venv/bin/ctxbox"
EVENT = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "shipit"}}


def install(box, commit):
    box.sh(f"git checkout -q {commit} && git clean -qfdx", cwd=box.home / "built/clone")
    box.sh("venv/bin/pip install --quiet --force-reinstall built/clone", cwd=box.home)


def editors_files(box):
    found = (path for path in box.home.glob(".*/**/*") if path.is_file() and ".cache" not in path.parts)
    return sorted([*found, *box.home.glob(".claude.json")])


def start_server(box):
    """As Claude Code does, from what the installer wrote."""
    entry = json.loads((box.home / ".claude.json").read_text())["mcpServers"]["ctxbox"]
    process = box.start(*entry["args"], program=entry["command"])
    wire = Wire(process.stdout, process.stdin, process)
    wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}})
    return wire


def use(box):
    box.configure({"policy.deny": ["Bash(shipit)"]})
    box.write("docs/a.md", "# Retries\n\nA failed call is tried again.\n")
    for editor in EDITORS:
        box.sh(f"{CTXBOX} install {editor}")
    box.sh(f"{CTXBOX} run python {shlex.quote(FAILING)} || true")
    box.sh(f"{CTXBOX} index docs; echo tamarind | {CTXBOX} index - --source notes")


def check(box, open_window):
    wait_until(lambda: "ctx_undo" in json.dumps(open_window.request("tools/list")), 60)
    for wire in (open_window, start_server(box)):
        assert "4001  FATAL ledger is off" in wire.tool("ctx_read", id="run:1", grep="FATAL")
        assert "tried again" in wire.tool("ctx_search", queries="retries")
        assert "--- notes" in wire.tool("ctx_search", queries="tamarind")
        assert wire.tool("ctx_execute", language="sh", code="echo new") == "new\n"
    for file in (".claude/settings.json", ".codex/hooks.json"):
        hook = json.loads((box.home / file).read_text())["hooks"]["PreToolUse"][0]["hooks"][0]
        assert '"deny"' in box.sh(hook["command"], input=json.dumps(EVENT)), file
    for editor in EDITORS:
        box.sh(f"{CTXBOX} uninstall {editor}")
    assert editors_files(box) == []


def main(release):
    with tempfile.TemporaryDirectory() as built:
        build(Path(built))
        with closing(new_user("/usr/bin/python3", built)) as box:
            clone = box.home / "built/clone"
            last = box.sh("git rev-parse HEAD", cwd=clone).strip()
            promised = json.loads(box.sh(f"git show {release}:tests/contract/contract.json", cwd=clone))
            assert list(breaks(promised, recorded())) == []
            box.sh("python3 -m venv venv", cwd=box.home)
            install(box, release)
            use(box)
            open_window = start_server(box)
            install(box, last)
            check(box, open_window)
    print(f"What {release} promised, stored and installed works in {last[:7]}")


if __name__ == "__main__":
    main(sys.argv[1])
