"""Installs and uses a release as an ordinary user, upgrades to the last commit, and checks that nothing was lost.

python -m install.from_release COMMIT
"""

import json
import shlex
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from contract.snapshot import breaks, recorded
from ctxbox import __version__
from harness import Wire, wait_until
from install.matrix import FAILING_SCRIPT, assert_hook_denies, build, new_user

EDITORS = ("claude-code", "gemini", "codex", "opencode", "cursor", "vscode")
CTXBOX = "~/venv/bin/ctxbox"
BREAKS_IN_THE_CHANGELOG = {
    "config properties sandbox properties hideHome default: False became True",
    "config properties limits properties sessions default: 8 became 32",
    "config properties limits properties standbys default: 4 became 16",
}


def install(box, commit):
    box.sh(f"git checkout -q {commit} && git clean -qfdx", cwd=box.home / "built/clone")
    box.sh("venv/bin/pip install --quiet --force-reinstall built/clone", cwd=box.home)


def editors_files(box):
    """Returns the files in HOME that `ctxbox install` could have written."""
    found = (path for path in box.home.glob(".*/**/*") if path.is_file() and ".cache" not in path.parts)
    return sorted([*found, *box.home.glob(".claude.json")])


def start_server(box):
    """Starts the MCP server as Claude Code would, from the entry that the installer wrote."""
    entry = json.loads((box.home / ".claude.json").read_text())["mcpServers"]["ctxbox"]
    process = box.start(*entry["args"], program=entry["command"])
    wire = Wire(process.stdout, process.stdin, process)
    wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}})
    return wire


def daemon_status(box):
    """Asks without starting or replacing a daemon."""
    return json.loads(box.sh(f"{CTXBOX} daemon status --json || true"))


def use_the_release(box):
    box.configure({"policy.deny": ["Bash(shipit)"]})
    box.write("docs/a.md", "# Retries\n\nA failed call is tried again.\n")
    for editor in EDITORS:
        box.sh(f"{CTXBOX} install {editor}")
    box.sh(f"{CTXBOX} run python {shlex.quote(FAILING_SCRIPT)} || true")
    box.sh(f"{CTXBOX} index docs; echo tamarind | {CTXBOX} index - --source notes")
    box.write("draft.txt", "before")
    box.sh(f"{CTXBOX} run shell 'echo after > draft.txt'")
    box.sh(f"{CTXBOX} run shell 'mkdir ~/.tool && echo saved > ~/.tool/state' || true")


def check_after_upgrade(box, open_editor, old_pid, release_had_undo):
    """`open_editor` is the MCP server of an editor that has stayed open since before the upgrade."""
    wait_until(lambda: daemon_status(box).get("pid") != old_pid, 60)
    # The release that brought undo also brought tools' private state.
    if release_had_undo:
        first = open_editor.tool("ctx_execute", language="sh", code="cat ~/.tool/state")
        assert first.strip() == "saved", first
    for wire in (open_editor, start_server(box)):
        tools = wire.request("tools/list")["result"]["tools"]
        assert {tool["name"] for tool in tools} == set(recorded()["tools"])
        assert "4001  FATAL ledger is off" in wire.tool("ctx_read", id="run:1", grep="FATAL")
        assert "tried again" in wire.tool("ctx_search", queries="retries")
        assert "--- notes" in wire.tool("ctx_search", queries="tamarind")
        assert wire.tool("ctx_execute", language="sh", code="echo new") == "new\n"
    assert daemon_status(box)["version"] == __version__
    if release_had_undo:
        box.sh(f"{CTXBOX} undo run:2")
        assert (box.project / "draft.txt").read_text() == "before"
    assert_hook_denies(box, ".claude/settings.json")
    assert_hook_denies(box, ".codex/hooks.json")
    assert "warn editors" in box.sh(f"{CTXBOX} doctor || true")
    for editor in ("claude-code", "codex"):
        box.sh(f"{CTXBOX} install {editor}")
    entries = (box.home / ".claude.json").read_text() + (box.home / ".codex/config.toml").read_text()
    assert entries.count("--editor") == 2 and "alwaysLoad" not in entries and "omit_tools_from" not in entries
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
            assert set(breaks(promised, recorded())) <= BREAKS_IN_THE_CHANGELOG
            box.sh("python3 -m venv venv", cwd=box.home)
            install(box, release)
            use_the_release(box)
            open_editor = start_server(box)
            old_pid = daemon_status(box)["pid"]
            install(box, last)
            check_after_upgrade(box, open_editor, old_pid, release_had_undo="ctx_undo" in promised["tools"])
    print(f"What {release} promised, stored and installed works in {last[:7]}")


if __name__ == "__main__":
    main(sys.argv[1])
