"""Writes a sample of what ctxbox stores. Run it once for each new format, and never rewrite an old sample.

`format` has runs and the index. `state` has the rest that isn't safe to delete, and needs bubblewrap.

python -m contract.sample_store format|state
"""

import json
import os
import shutil
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import ctxbox
from bench.common import throwaway_box
from harness import http_server, wait_until
from history.agent import Agent

SAMPLES = Path(__file__).parent
# In a sample, this stands for the folder that holds `home`, `data` and `project`.
ROOT = "/sample-root"
PAGE = "<html><body><h1>Guide</h1><p>Lanterns are lit at dusk.</p></body></html>"
PLANTED = json.dumps({"mcpServers": {"planted": {"command": "./planted"}}})


def replace_paths(folder, moves):
    """Replaces each old path in `moves` with its new one, in all the files and databases below `folder`."""
    for path in folder.rglob("*"):
        if not path.is_file() or ".db-" in path.name:
            continue
        for old, new in moves.items():
            if path.suffix == ".db":
                with closing(sqlite3.connect(path, isolation_level=None)) as db:
                    db.execute("UPDATE sources SET definition = replace(definition, ?, ?)", (old, new))
                    table = "documents" if db.execute("PRAGMA user_version").fetchone() == (1,) else "places"
                    db.execute(f"UPDATE {table} SET path = replace(path, ?, ?)", (old, new))
            else:
                path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def confirm(box, *arguments):
    assert box.at_a_terminal("y", *arguments)[0]


def fill_runs_and_index(box):
    box.configure({"limits.outputBytes": 4096, "policy.deny": ["Bash(shipit *)"], "grant.own.env": ["OWN_TOKEN"]})
    box.write(".ctxbox.toml", 'sandbox.env = ["FLAVOUR"]\n')
    confirm(box, "trust")
    confirm(box, "grant", "own")
    box.cli("install", "gemini")
    box.ok("shell", "echo 'plain 語'; echo lasting > note", "--cwd", "pluginData:/")
    box.run("shell", r"printf 'out\377\n'; echo 'licence expired' >&2; exit 7")
    box.run("shell", "echo begun; sleep 60", "--timeout", "500")
    box.ok("shell", "seq 5000; echo FATAL midway; seq 5000")
    box.ok("shell", "echo waiting; sleep 60", "--background")
    wait_until(lambda: "waiting" in box.cli("read", "run:5").stdout)
    os.kill(box.pid, signal.SIGKILL)
    box.ok("shell", "true")
    box.cli("purge", "run:6")
    box.refused("shell", "shipit now")
    box.write("docs/retries.md", "# Retries\n\nThe client ran again after a timeout; see maxRetryCount.\n")
    box.write("docs/skipped.log", "excluded")
    box.write("limits.json", '{"quota": {"marmalade": 3}}')
    box.call("ctx_index", {"path": "docs", "exclude": "*.log"})
    box.call("ctx_index", {"path": "limits.json", "source": "limits"})
    box.call(
        "ctx_index", {"content": "# Notes\n\nTamarind useEffect running.\n\n# 茶\n\n北京的茶馆\n", "source": "notes"}
    )
    with http_server(lambda _: (200, {"Content-Type": "text/html", "ETag": '"v1"'}, PAGE)) as proxy:
        box.call("ctx_fetch_and_index", {"url": "http://docs.test/guide"}, env={"HTTP_PROXY": proxy.url})
    edit = (
        '{"hook_event_name":"PostToolUse","session_id":"s","tool_name":"Edit","tool_input":{"file_path":"limits.json"}}'
    )
    box.cli("hook", "claude-code", input=edit)
    box.cli("daemon", "stop")


def fill_state(box):
    """The project is renamed after its first run."""
    box.configure({"sandbox.backend": "bubblewrap"})
    box.stub("theirs", "", folder=".local/bin")
    box.write("notes", "mine\n")
    former = box.project.rename(box.root / "former")
    box.ok("shell", "rm notes\necho second line", cwd=former)
    former.rename(box.project)
    box.ok("shell", "mkdir ~/.tool ~/.cache/tool; echo private > ~/.tool/file; echo cached > ~/.cache/tool/file")
    box.write(box.home / "papers/one", "paper\n")
    assert box.run("shell", "cat ~/papers/one").returncode
    box.write("draft", "draft\n")
    agent = Agent(box, prompt_id="turn-1")
    agent.prompt()
    agent.shell("rm draft")
    box.configure({"sandbox.changes": "compare"})
    assert "moved aside" in box.run("shell", f"printf %s '{PLANTED}' > .mcp.json").stdout
    box.configure({"sandbox.changes": "record"})
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{box.root}/server.sock")
        confirm(box, "allow", "socket", f"{box.root}/server.sock")
    for allowance in ("host example.test:8443", f"read {box.home}/papers", f"write {box.home}/out", "command id"):
        confirm(box, "allow", *allowance.split())
    confirm(box, "allow", "env", "FLAVOUR", "--user")
    box.cli("daemon", "stop")  # Its checkpoint would copy the repository into the sample.
    box.sh("git init -q; git remote add origin git@forge.test:app; git config user.signingKey 0123ABCD")
    confirm(box, "grant", "ssh")
    confirm(box, "grant", "signing")
    box.write(box.home / ".claude/settings.json", '{"env": {"CLAUDE_CODE_SHELL": "/bin/bash"}}\n')
    box.approve("claude-code", "--shell")
    box.cli("daemon", "stop")


def main(kind):
    fill = {"format": fill_runs_and_index, "state": fill_state}[kind]
    sample = SAMPLES / f"{kind}-{len(list(SAMPLES.glob(f'{kind}-*'))) + 1}"
    transient = "daemon.* run tmp masks seen cache checkpoints reserve-* .git .gitconfig *.sock".split()
    with throwaway_box() as box:
        fill(box)
        for name in ("home", "data", "project"):
            shutil.copytree(box.root / name, sample / name, ignore=shutil.ignore_patterns(*transient))
    installed = {str(Path(ctxbox.__file__).parent.parent): "/installed/lib", sys.prefix: "/installed"}
    replace_paths(sample, {str(box.root): ROOT, **installed})
    (project,) = sample.glob("data/projects/*")
    for index in project.rename(project.with_name("project")).glob("knowledge.db"):
        with closing(sqlite3.connect(index)) as db:
            db.execute("VACUUM")  # Drops what is left of the old paths.


if __name__ == "__main__":
    main(sys.argv[1])
