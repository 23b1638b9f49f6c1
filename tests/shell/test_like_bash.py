"""A hundred commands of the kinds that agents run give the same results in `ctxbox shell` as in plain bash."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from grants.forge import TOKEN, forge
from harness import CTXBOX, http_server, processes_with
from registry import registry
from ssh_server import ssh_server

LISTING = re.sub(r"(?m)^# .*\n", "", Path(__file__).with_name("agents_commands.txt").read_text())
# Each is a mark, which is "!" if the command fails in plain bash, and the command.
COMMANDS = re.findall(r"(?ms)^([$!]) (.*?)\n+(?=^[$!] |\Z)", LISTING)
PROGRAMS = "gcc make cmake go cargo node npm gh rg curl ss pgrep script perl".split()
SERVER = """const server = require('http').createServer((request, response) =>
  request.method === 'POST' ? request.pipe(response) : response.end('ok'));
process.on('SIGTERM', () => { console.log('stopped'); process.exit(0); });
server.listen(process.env.PORT, '127.0.0.1', () => console.log('listening on ' + process.env.PORT));
"""
FILES = {
    ".gitignore": "build/\n.venv/\nnode_modules/\n__pycache__/\n*.log\npackage-lock.json\n",
    "README.md": "# App\n\nA calculator.\n",
    "data.csv": "name,count\nada,2\nbob,3\nada,4\n",
    "Makefile": "build/app: src/main.c src/add.c\n\tmkdir -p build\n\t$(CC) $(CFLAGS) -o $@ $^\n"
    "test: build/app\n\tbuild/app | grep 5\nclean:\n\trm -rf build\n",
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nadd_executable(app src/main.c src/add.c)\n",
    "src/main.c": '#include <stdio.h>\nint add(int, int);\nint main(void) { printf("%d\\n", add(2, 3)); }\n',
    "src/add.c": "/* TODO: overflow */\nint add(int a, int b) { return a + b; }\n",
    "calc/__init__.py": "def add(a, b):\n    return a + b\n",
    "tests/test_calc.py": "import unittest\nimport calc\n\nclass Add(unittest.TestCase):\n"
    "    def test_add(self):\n        self.assertEqual(calc.add(2, 3), 5)\n",
    "package.json": '{"name": "app", "version": "1.0.0", "scripts": {"test": "node --test add.test.js"}}\n',
    "add.test.js": "require('node:test')('adds', function () { require('assert').equal(2 + 3, 5); });\n",
    "server.js": SERVER,
    "tool/go.mod": "module tool\n\ngo 1.19\n",
    "tool/main.go": 'package main\n\nfunc main() { println("tool") }\n',
    "../lib/NOTES.md": "The project beside this one.\n",
}
TIMES_AND_PIDS = re.compile(r"(?<= in )[\d.]+m?s\b|(?<=: line \d:) +\d+(?= )")


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class Side:
    """One of the two projects, with the shell that runs its commands."""

    def __init__(self, box, shell, varying):
        self.box, self.shell = box, shell
        # What differs between the two sides, by the word that stands for it in commands and results.
        self.varying = varying
        self.options = box.as_user()
        self.granted = []

    def run(self, command):
        """Repeats the command after each new grant that a hint names. Returns the last result, and each try's notes."""
        tries = []
        while True:
            result, notes = self.run_once(command)
            tries.append(notes)
            named = re.findall(r"`ctxbox ((?:allow|grant) [^`]+)`", "\n".join(notes))
            if not named or named[0] in self.granted:
                return result, tries
            self.granted.append(named[0])
            succeeded, printed = self.box.at_a_terminal("y", *shlex.split(named[0]))
            assert succeeded, printed
            # A blocked command may be half done: `git worktree add -b` has made its branch by then.
            jobs = json.loads(self.box.cli("jobs", "--all", "--json").stdout)["jobs"]
            undone = self.box.cli("undo", f"run:{max(int(job['id'].removeprefix('run:')) for job in jobs)}")
            assert undone.returncode == 0 or "nothing to undo" in undone.stderr, undone

    def run_once(self, command):
        for word, value in self.varying.items():
            command = command.replace(word, value)
        # An editor gives its shell files, and so doesn't wait for what a command leaves running.
        with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
            for file in (stdout, stderr):
                os.fchown(file.fileno(), self.options.get("user", -1), -1)
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            done = subprocess.run([*self.shell, "-c", command], timeout=60, **streams, **self.options)
            stdout.seek(0)
            stderr.seek(0)
            output, errors = stdout.read(), stderr.read()
        notes = re.findall(r"(?m)^ctxbox: .*", errors)
        errors = re.sub(r"(?m)^ctxbox: .*\n", "", errors)
        return Result(done.returncode, self.normalised(output), self.normalised(errors)), notes

    def normalised(self, text):
        for word, value in self.varying.items():
            # A port is a whole number, and not one of the lines that `seq` prints.
            text = re.sub(rf"(?<=[: ]){value}\b" if value.isdigit() else re.escape(value), word, text)
        return TIMES_AND_PIDS.sub("…", text)


@contextmanager
def side(box, shell, index_url, dev_url):
    """Gives the box a project, its remotes and a user's settings. In the end, it clears up after the commands."""
    name = f"cb{os.urandom(6).hex()}"
    for program in PROGRAMS:
        box.which(program)
    for path, text in FILES.items():
        box.write(path, text)
    box.write(box.home / ".config/gh/hosts.yml", f"github.com:\n    user: ada\n    oauth_token: {TOKEN}\n")
    box.write(box.home / ".config/pip/pip.conf", f"[global]\nindex-url = {index_url}/simple\n")
    box.write(box.home / ".npmrc", f"registry={index_url}/\n")
    box.env |= dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2024-01-01T00:00:00Z")
    box.env |= {"DEV_SERVER": dev_url, "no_proxy": "localhost,127.0.0.1"}
    box.sh("""git init -qb main; git add .; git commit -qm First; git remote add origin https://github.com/ada/app.git
        git config --global credential.https://github.com.helper '!gh auth git-credential'""")
    if shell == ["bash"]:
        box.env["TMPDIR"] = f"/tmp/{name}"
        box.sh("mkdir $TMPDIR")
    try:
        with forge(box), ssh_server() as server, ExitStack() as probes:
            server.repository("backup")
            server.admit(box)
            box.env["GIT_SSL_CAINFO"] = box.env["SSL_CERT_FILE"]
            varying = {"@ROOT@": str(box.root), "@NAME@": name, "@REMOTE@": str(server.root)}
            for number in (1, 2, 3):
                # This keeps the port from other programs. A server that reuses addresses can still listen on it.
                probe = probes.enter_context(socket.socket())
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("127.0.0.1", 0))
                varying[f"@PORT{number}@"] = str(probe.getsockname()[1])
            yield Side(box, shell, varying)
    finally:
        for pid in processes_with(name):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        subprocess.run(["rm", "-rf", *Path("/tmp").glob(f"{name}*")], check=True)


@pytest.mark.slow
def test_a_hundred_commands_give_the_same_results_as_in_bash(make_box):
    assert len(COMMANDS) == 100
    with registry() as (index, _), http_server(lambda _: "up\n") as dev, ExitStack() as sides:
        plain, boxed = (
            sides.enter_context(side(make_box("bubblewrap", "ordinary", all_in_home=True), shell, index.url, dev.url))
            for shell in (["bash"], [CTXBOX, "shell"])
        )
        with ThreadPoolExecutor(1) as pool:
            in_bash = pool.submit(lambda: [plain.run_once(command)[0] for _, command in COMMANDS])
            results = [boxed.run(command) for _, command in COMMANDS]

    different, unexplained, needless = [], [], []
    for (mark, command), expected, (result, tries) in zip(COMMANDS, in_bash.result(), results, strict=True):
        assert bool(expected.exit_code) == (mark == "!"), (command, expected)
        if result != expected or any(tries):
            print(f"$ {command}", *([expected, result] if result != expected else []), *tries, sep="\n", end="\n\n")
        if result != expected:
            different.append(command)
            unexplained += [] if any(tries) else [command]
        else:
            # It is worth a line that a command has destroyed something.
            needless += [note for note in tries[-1] if "git can't bring back" not in note]
    print(f"{100 - len(different)} are the same, after", *boxed.granted, sep="\n")
    assert len(different) <= 2 and not unexplained and not needless
    assert "Traceback" not in boxed.box.log
