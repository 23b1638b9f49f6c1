"""Installs the last commit from a wheel, an sdist and a git URL, as an ordinary user, and uses each copy.
Then it follows the README from its first line, without bubblewrap. Needs the `build` package.

python -m install.matrix [--only WAY] [PYTHON...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from harness import BIN, REPOSITORY, Box

# What pip needs to find its index on this machine.
PIP_SETTINGS = ("PIP_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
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


def follow_the_readme(box):
    box.hide_programs("bwrap")
    del box.env["CTXBOX_HOME"]
    clone = box.home / "built/clone"
    first, second, *_ = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    assert box.sh(first, cwd=clone).endswith("\n42\n")
    said = box.sh(second, cwd=clone)
    assert "ctxbox is installed in claude-code" in said and "bubblewrap closes these gaps" in said, said
    assert "holds this installation" in said
    return check_the_main_job(box, clone / ".venv/bin/ctxbox")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pythons", nargs="*", default=["/usr/bin/python3"])
    parser.add_argument("--only", action="append", choices=(ways := ["wheel", "sdist", "git", "readme"]))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as built:
        build(Path(built))
        for python in options.pythons:
            for way in options.only or ways:
                with closing(new_user(python, built)) as box:
                    backend = follow_the_readme(box) if way == "readme" else install(box, way)
                    assert backend == ("landlock" if way == "readme" else "bubblewrap"), backend
                    version, user = box.sh("python3 --version; id -un").splitlines()
                    print(f"{version}, as {user}, {way}: works, with {backend}", flush=True)


if __name__ == "__main__":
    main()
