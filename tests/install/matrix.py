"""Installs the last commit in each supported way, as an ordinary user, and uses each copy.

The ways with pip follow the README, and `readme` does so in a clone and without bubblewrap. The copies from uv and
pipx are also upgraded.

python -m install.matrix [--only WAY] [PYTHON...]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from harness import BIN, REPOSITORY, Box, wait_until

# What pip needs to find its index on this machine.
PIP_SETTINGS = ("PIP_", "UV_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
FAILING_SCRIPT = (
    "for n in range(9000): print('FATAL ledger is off' if n == 4000 else f'step {n} done')\nraise SystemExit(3)"
)


def build(folder):
    """Clones the last commit into `folder`, and builds its wheel and sdist there."""
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, folder / "clone"], check=True)
    command = [sys.executable, "-m", "build", "--outdir", folder, folder / "clone"]
    subprocess.run(command, check=True, capture_output=True)


def new_user(python, built):
    """Returns a box that has no ctxbox on its PATH, `python` as its python3, and a copy of `built` in HOME."""
    box = Box(ordinary=True)
    box.write(box.root / "bin/python3", f'#!/bin/sh\nexec "{python}" "$@"\n', 0o755)
    box.env |= {name: value for name, value in os.environ.items() if name.upper().startswith(PIP_SETTINGS)}
    box.env["PATH"] = f"{box.root}/bin:/usr/bin:/bin"
    subprocess.run(["cp", "-r", built, box.home / "built"], check=True)
    return box


def assert_hook_denies(box, settings_file):
    """Runs the hook that the installer wrote into an editor's settings, on a command that the box's rules deny."""
    hook = json.loads((box.home / settings_file).read_text())["hooks"]["PreToolUse"][0]["hooks"][0]
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "shipit"}}
    assert '"deny"' in box.sh(hook["command"], input=json.dumps(event)), settings_file


def smoke_test(box, ctxbox):
    """Runs, reads, indexes and searches with the installed program `ctxbox`. Returns the backend that it uses."""

    def cli(*arguments, **options):
        return box.command(ctxbox, *arguments, **options)

    done = cli("run", "python", FAILING_SCRIPT)
    assert done.returncode == 3 and "FATAL ledger is off" in done.stdout and len(done.stdout) < 3000, done
    assert "step 17 done" in cli("read", re.search(r"run:\d+", done.stdout)[0], "--grep", "step 17 ").stdout
    assert cli("run", "shell", "touch ~/outside").returncode and not (box.home / "outside").exists()
    assert cli("run", "perl", "print 42").stdout == "42\n"
    box.write("docs/a.html", "<html><h1>Retries</h1><p>Tamarind runs again.</p></html>")
    assert cli("index", "docs").returncode == 0 and "Tamarind" in cli("search", "ran").stdout
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert len(json.loads(cli("mcp", input=json.dumps(request)).stdout)["result"]["tools"]) == 10
    for command in (["service", "install"], ["install", "opencode"]):
        assert "Dry run" in cli(*command, "--dry-run").stdout
    pid = json.loads(cli("daemon", "status", "--json").stdout)["pid"]
    daemon = box.command("ps", "-ww", "-o", "args=", "-p", pid)
    assert str(box.home) in daemon.stdout and str(BIN) not in daemon.stdout
    return json.loads(cli("doctor", "--json").stdout)["backend"]


def install_and_upgrade(box, way):
    """Installs with uv or pipx, then upgrades, moving to another Python if there is one.

    The hooks that `ctxbox install` wrote and the stored runs must work afterwards.
    """
    tool, _, kind = way.partition("-")
    clone = box.home / "built/clone"
    ctxbox = box.home / ".local/bin/ctxbox"
    source = f"git+file://{clone}" if kind == "git" else clone
    other = shutil.which("python3.14") or "python3"
    install, upgrade = {
        "uv": (f"uv tool install --python python3 {source}", f"uv tool upgrade --python {other} ctxbox"),
        "pipx": (f"pipx install --python python3 {source}", f"pipx reinstall --python {other} ctxbox"),
    }[tool]
    box.env["UV_PYTHON_DOWNLOADS"] = "never"
    box.sh(f"{BIN}/{install}", cwd=box.home)
    box.configure({"policy.deny": ["Bash(shipit)"]})
    box.sh(f"{ctxbox} install claude-code && {ctxbox} run shell 'echo earlier'")
    # The daemon reports this change, but the package's version number stays the same, as between two commits.
    box.sh("""echo '__version__ += "+next"' >> client/ctxbox/__init__.py && git commit -qam next""", cwd=clone)
    box.sh(f"{BIN}/{upgrade}", cwd=box.home)
    wait_until(lambda: "+next" in box.command(ctxbox, "call", "daemon.status").stdout)
    assert_hook_denies(box, ".claude/settings.json")
    assert "earlier" in box.sh(f"{ctxbox} read run:1")
    assert "warn editors" not in box.command(ctxbox, "doctor").stdout
    return smoke_test(box, ctxbox)


def delete_as_an_editor(box, name):
    """Runs `rm` between the hooks that the installer wrote for Claude Code, as that editor's shell tool does."""
    hooks = json.loads((box.home / ".claude/settings.json").read_text())["hooks"]
    call = {"tool_name": "Bash", "tool_input": {"command": f"rm {name}"}, "tool_use_id": "1", "tool_response": {}}

    def fire(event, **fields):
        payload = {"hook_event_name": event, "session_id": "s", "cwd": str(box.project), **fields}
        box.sh(hooks[event][0]["hooks"][0]["command"], input=json.dumps(payload))

    fire("SessionStart", source="startup")
    fire("UserPromptSubmit", prompt="Tidy up")
    # A hook doesn't wait long for the first checkpoint. A model takes longer to answer than that takes.
    wait_until(
        lambda: "still being made" not in box.sh("""~/.ctxbox-venv/bin/ctxbox call doctor '{"runtimes": false}'""")
    )
    fire("PreToolUse", **call)
    box.sh(f"rm {name}")
    fire("PostToolUse", **call)


def follow_the_readme(box, way):
    """Runs the README's own commands, from installing to undoing an editor's `rm`."""
    del box.env["CTXBOX_HOME"]
    clone = box.home / "built/clone"
    readme = (clone / "README.md").read_text()
    install, set_up, *_ = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    if way == "readme":
        box.hide_programs("bwrap")
    else:
        source = {"wheel": "built/*.whl", "sdist": "built/*.tar.gz", "git": f"git+file://{clone}"}[way]
        install = install.replace("pip install .", f"pip install {source}")
    assert box.sh(install, cwd=clone if way == "readme" else box.home).endswith("\n42\n")
    shutil.rmtree(box.home / "built")  # The installed copy must not depend on the clone.
    said = box.sh(set_up)
    assert "ctxbox is installed in claude-code" in said and "ok   hook" in said and "fail" not in said, said
    if way == "readme":
        assert said.index("install the bubblewrap package") < said.index("bubblewrap closes these gaps"), said
    else:
        assert "warn" not in said, said

    notes = box.write("notes.txt", "mine")
    delete_as_an_editor(box, notes.name)
    wait_until(lambda: "1 deleted (notes.txt)" in box.sh("~/.ctxbox-venv/bin/ctxbox log"))
    transcript = re.search(r"```console\n(.*?)```", readme, re.DOTALL)[1]
    box.sh("\n".join([*re.findall(r"(?m)^export .*", set_up), *re.findall(r"(?m)^\$ (.*)", transcript)]))
    assert notes.read_text() == "mine"
    return smoke_test(box, box.home / ".ctxbox-venv/bin/ctxbox")


WAYS = {
    "wheel": follow_the_readme,
    "sdist": follow_the_readme,
    "git": follow_the_readme,
    "readme": follow_the_readme,
    "uv-clone": install_and_upgrade,
    "uv-git": install_and_upgrade,
    "pipx-clone": install_and_upgrade,
    "pipx-git": install_and_upgrade,
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pythons", nargs="*", default=["/usr/bin/python3"])
    parser.add_argument("--only", action="append", choices=WAYS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as built:
        build(Path(built))
        for python in options.pythons:
            for way in options.only or WAYS:
                with closing(new_user(python, built)) as box:
                    backend = WAYS[way](box, way)
                    assert backend == ("landlock" if way == "readme" else "bubblewrap"), backend
                    version, user = box.sh("python3 --version; id -un").splitlines()
                    print(f"{version}, as {user}, {way}: works, with {backend}", flush=True)


if __name__ == "__main__":
    main()
