"""Installs the last commit in each supported way, as an ordinary user, and uses each copy.

The copies from uv and pipx are also upgraded. The way `readme` follows the README's commands, without bubblewrap.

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


def install_with_pip(box, way):
    source = {"wheel": "built/*.whl", "sdist": "built/*.tar.gz", "git": '"git+file://$HOME/built/clone"'}[way]
    box.sh(f"python3 -m venv venv && venv/bin/pip install --quiet {source}", cwd=box.home)
    shutil.rmtree(box.home / "built/clone/daemon")  # The installed copy must not depend on the clone.
    return smoke_test(box, box.home / "venv/bin/ctxbox")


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


def follow_the_readme(box, _way):
    box.hide_programs("bwrap")
    del box.env["CTXBOX_HOME"]
    clone = box.home / "built/clone"
    first, second, *_ = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    assert box.sh(first, cwd=clone).endswith("\n42\n")
    said = box.sh(second, cwd=clone)
    assert "ctxbox is installed in claude-code" in said and "bubblewrap closes these gaps" in said, said
    assert "warn workspace" not in said and "ok   hook" in said and "fail" not in said, said
    return smoke_test(box, box.home / ".ctxbox-venv/bin/ctxbox")


WAYS = {
    "wheel": install_with_pip,
    "sdist": install_with_pip,
    "git": install_with_pip,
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
