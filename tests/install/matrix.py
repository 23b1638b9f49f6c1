"""Installs the last commit in each way, as an ordinary user, and uses each copy. uv's and pipx's are also upgraded.
Then it follows the README from its first line, without bubblewrap. Needs the `build` package.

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
FAILING = "for n in range(9000): print('FATAL ledger is off' if n == 4000 else f'step {n} done')\nraise SystemExit(3)"


def build(folder):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, folder / "clone"], check=True)
    command = [sys.executable, "-m", "build", "--outdir", folder, folder / "clone"]
    subprocess.run(command, check=True, capture_output=True)


def new_user(python, built):
    box = Box(ordinary=True)
    box.write(box.root / "bin/python3", f'#!/bin/sh\nexec "{python}" "$@"\n', 0o755)
    box.env |= {name: value for name, value in os.environ.items() if name.upper().startswith(PIP_SETTINGS)}
    box.env["PATH"] = f"{box.root}/bin:/usr/bin:/bin"
    subprocess.run(["cp", "-r", built, box.home / "built"], check=True)
    return box


def check_the_main_job(box, ctxbox):
    def cli(*arguments, **options):
        return box.command(ctxbox, *arguments, **options)

    done = cli("run", "python", FAILING)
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
    daemon = box.command(
        "ps", "-ww", "-o", "args=", "-p", json.loads(cli("daemon", "status", "--json").stdout)["pid"]
    )
    assert str(box.home) in daemon.stdout and str(BIN) not in daemon.stdout
    return json.loads(cli("doctor", "--json").stdout)["backend"]


def install(box, way):
    source = {"wheel": "built/*.whl", "sdist": "built/*.tar.gz", "git": '"git+file://$HOME/built/clone"'}[way]
    box.sh(
        f"python3 -m venv venv && venv/bin/pip install --quiet {source} && rm -r built/clone/daemon",
        cwd=box.home,
    )
    return check_the_main_job(box, box.home / "venv/bin/ctxbox")


def install_and_upgrade(box, way):
    """The upgrade moves to another Python, if there is one. What `install` wrote must go on working."""
    tool, _, kind = way.partition("-")
    clone, ctxbox = box.home / "built/clone", box.home / ".local/bin/ctxbox"
    source = f"git+file://{clone}" if kind == "git" else clone
    other = shutil.which("python3.14") or "python3"
    first, again = {
        "uv": (f"uv tool install --python python3 {source}", f"uv tool upgrade --python {other} ctxbox"),
        "pipx": (f"pipx install --python python3 {source}", f"pipx reinstall --python {other} ctxbox"),
    }[tool]
    box.env["UV_PYTHON_DOWNLOADS"] = "never"
    box.sh(f"{BIN}/{first}", cwd=box.home)
    box.configure({"policy.deny": ["Bash(shipit)"]})
    box.sh(f"{ctxbox} install claude-code && {ctxbox} run shell 'echo earlier'")
    box.sh(
        "sed -i 's/Nothing has been refused here/Upgraded/' daemon/ctxboxd/tools/rules.py && git commit -qam next",
        cwd=clone,
    )
    box.sh(f"{BIN}/{again}", cwd=box.home)
    wait_until(lambda: "Upgraded" in box.command(ctxbox, "log", "--refused").stdout)
    hook = json.loads((box.home / ".claude/settings.json").read_text())["hooks"]["PreToolUse"][0]["hooks"][0]
    event = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "shipit"}}
    assert '"deny"' in box.sh(hook["command"], input=json.dumps(event))
    assert (
        "earlier" in box.sh(f"{ctxbox} read run:1")
        and "warn editors" not in box.command(ctxbox, "doctor").stdout
    )
    return check_the_main_job(box, ctxbox)


def follow_the_readme(box):
    box.hide_programs("bwrap")
    del box.env["CTXBOX_HOME"]
    clone = box.home / "built/clone"
    first, second, *_ = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    assert box.sh(first, cwd=clone).endswith("\n42\n")
    said = box.sh(second, cwd=clone)
    assert "ctxbox is installed in claude-code" in said and "bubblewrap closes these gaps" in said, said
    assert "warn workspace" not in said and "ok   hook" in said and "fail" not in said, said
    return check_the_main_job(box, box.home / ".ctxbox-venv/bin/ctxbox")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pythons", nargs="*", default=["/usr/bin/python3"])
    ways = dict.fromkeys(("wheel", "sdist", "git"), install) | {
        "readme": lambda box, _: follow_the_readme(box)
    }
    ways |= dict.fromkeys(("uv-clone", "uv-git", "pipx-clone", "pipx-git"), install_and_upgrade)
    parser.add_argument("--only", action="append", choices=ways)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as built:
        build(Path(built))
        for python in options.pythons:
            for way in options.only or ways:
                with closing(new_user(python, built)) as box:
                    backend = ways[way](box, way)
                    assert backend == ("landlock" if way == "readme" else "bubblewrap"), backend
                    version, user = box.sh("python3 --version; id -un").splitlines()
                    print(f"{version}, as {user}, {way}: works, with {backend}", flush=True)


if __name__ == "__main__":
    main()
