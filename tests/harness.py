"""Runs the real, installed ctxbox in a throwaway HOME, and talks to it as a user or an editor would."""

import errno
import json
import os
import pty
import pwd
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ctxbox.paths import Paths
from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.support.safe_path import remove_tree

BIN = Path(sys.executable).parent
CTXBOX = str(BIN / "ctxbox")
REPOSITORY = Path(__file__).parent.parent
IN_CI = bool(os.environ.get("CI"))
# macOS shows a user only their own ports, so there the daemon must run as the same user as the test's servers.
USER_WHO_SEES_OUR_PORTS = "ordinary" if SYSTEM.has_proc else "root"
# These tests depend on file modes, which root ignores. They are skipped where other tests fall back to root.
NEED_AN_ORDINARY_USER = {
    "test_a_read_only_data_folder",
    "test_no_daemon_can_start_in_a_read_only_data_folder",
    "test_scratch_that_a_script_locked_or_deepened_is_removed",
}


def unavailable(what):
    """Skips the test, naming what is missing. In CI it fails the test instead."""
    if IN_CI:
        pytest.fail(f"{what} is not available")
    pytest.skip(f"{what} is not available")


def run_as(account):
    """Returns the options that make `subprocess` run a program as this account."""
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


@cache
def can_run_as_nobody():
    """Whether root can run ctxbox as `nobody`. It can't if Python or the virtual environment is in root's HOME."""
    try:
        options = run_as(pwd.getpwnam("nobody"))
        return subprocess.run([CTXBOX, "--version"], capture_output=True, cwd="/", **options).returncode == 0
    except (KeyError, OSError):
        return False


def wait_until(condition, seconds=15, pause=0.02):
    """Returns the first true value of `condition()`, and fails the test if none comes in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value


def processes_with(marker):
    """Returns the pids of the live processes that have `marker` on their command line."""
    listing = subprocess.run(["ps", "-eww", "-o", "pid=,args="], capture_output=True, text=True, errors="replace")
    return [int(line.split()[0]) for line in listing.stdout.splitlines() if marker in line]


def unique_seconds():
    """Returns a long duration for `sleep`, by which `processes_with` can find that one process."""
    return f"600.{int.from_bytes(os.urandom(4), 'big')}"


def _is_removed(folder):
    """Tries to remove a folder. A supervisor or a worker may still be tidying up in it for a moment."""
    try:
        remove_tree(folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
    return not os.path.exists(folder)


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] in ("", "Z")


class Box:
    """A throwaway HOME, data folder and project. Its daemon starts at the first call, and `close` stops it.

    With `ordinary`, tests that run as root run its programs as `nobody`. With `all_in_home`, it is laid out
    like a real user's files: outside /tmp, with the project and ctxbox's data inside HOME.
    """

    def __init__(self, ordinary=False, all_in_home=False):
        self.root = Path(tempfile.mkdtemp(prefix="cb", dir="/var/tmp" if all_in_home else "/tmp")).resolve()
        self.home = self.root / "home"
        self.data = self.home / ".local/share/ctxbox" if all_in_home else self.root / "data"
        self.project = self.home / "code/app" if all_in_home else self.root / "project"
        for folder in (self.home, self.data, self.project):
            folder.mkdir(parents=True)
        self.account = pwd.getpwnam("nobody") if ordinary and os.getuid() == 0 else None
        folders = [str(BIN), *os.environ["PATH"].split(":")]
        self.env = {
            "HOME": str(self.home),
            "CTXBOX_HOME": str(self.data),
            "PATH": ":".join(dict.fromkeys(folder for folder in folders if "/shims" not in folder)),
            "LANG": "C.UTF-8",
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")),
        }
        if SIMULATED:
            self.env["CTXBOX_SIMULATE"] = ",".join(SIMULATED)
        self.settings = {}
        self._started = []
        if "CTXBOX_STANDBYS" in os.environ:
            self.configure({"limits.standbys": int(os.environ["CTXBOX_STANDBYS"])})
        self.write(self.home / ".gitconfig", "[user]\nname = Tester\nemail = tester@example.test\n")

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        self.cli("daemon", "stop", cwd="/")
        for folder in (str(self.root), Paths(self.env).short_dir):
            wait_until(partial(_is_removed, folder))

    def as_user(self, cwd=None, env=None):
        """Returns the `subprocess` options for the box's user, after making that user own the box's files."""
        options = {"cwd": cwd or self.project, "env": {**self.env, **(env or {})}}
        if self.account:
            owner = f"{self.account.pw_uid}:{self.account.pw_gid}"
            subprocess.run(["chown", "-hR", "--from=0", owner, self.root], capture_output=True)
            options |= run_as(self.account)
        return options

    def command(self, *argv, cwd=None, env=None, input=""):
        """Runs a program outside the sandbox, and returns its `CompletedProcess`."""
        argv = [str(word) for word in argv]
        options = self.as_user(cwd, env)
        return subprocess.run(argv, input=input, capture_output=True, encoding="utf-8", timeout=200, **options)

    def sh(self, script, **options):
        """Runs a shell script that must succeed, outside the sandbox, and returns its output."""
        done = self.command("/bin/sh", "-ec", script, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def cli(self, *arguments, **options):
        return self.command(CTXBOX, *arguments, **options)

    def at_a_terminal(self, answer, *arguments):
        """Runs ctxbox at a terminal and types `answer`. Returns whether it succeeded, and what it printed."""
        ours, theirs = pty.openpty()
        os.write(ours, f"{answer}\n".encode())
        process = subprocess.Popen([CTXBOX, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, **self.as_user())
        os.close(theirs)
        printed = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while more := terminal.read(4096):
                    printed += more
            except OSError as error:
                if error.errno != errno.EIO:  # Linux reports the end of a terminal's output as EIO.
                    raise
        return process.wait() == 0, printed.decode()

    def approve(self, editor, *flags):
        """Runs `ctxbox install EDITOR --approve` and answers yes. Returns the question that was asked."""
        succeeded, printed = self.at_a_terminal("y", "install", editor, "--approve", *flags)
        assert succeeded, printed
        return printed

    def start(self, *arguments, program=CTXBOX, cwd=None, env=None):
        """Starts a program in the background, and returns its `Popen`. `close` kills it."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._started.append(subprocess.Popen([program, *arguments], **pipes, **self.as_user(cwd, env)))
        return self._started[-1]

    def forget(self, process):
        """Takes a program from `start` that has ended off the list for `close`."""
        self._started.remove(process)

    def serve(self, *wrapper, env=None):
        """Starts the daemon as a child of the test, through the command `wrapper` if one is given."""
        argv = [*wrapper, sys.executable, "-P", "-X", "utf8", "-m", "ctxboxd"]
        daemon = self.start(*argv[1:], program=argv[0], env=env)
        wait_until(lambda: self.cli("daemon", "status").returncode == 0)
        return daemon

    def found(self, query, **params):
        """Searches the index, and returns the source of each hit."""
        result = self.call("ctx_search", {"queries": query, **params})
        return [hit["source"] for hit in result["results"][0]["hits"]]

    @property
    def log(self):
        return (self.data / "daemon.log").read_text()

    def run(self, language, code, *flags, **options):
        return self.cli("run", language, "-", *flags, input=code, **options)

    def ok(self, language, code, *flags, **options):
        """Runs a script that must succeed, and returns the stripped reply."""
        done = self.run(language, code, *flags, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def refused(self, language, code, *flags, **options):
        """Runs a script that ctxbox must refuse, and returns the reason."""
        done = self.run(language, code, *flags, **options)
        assert (done.returncode, done.stdout) == (125, ""), done.stdout + done.stderr
        return done.stderr

    def shell(self, command, **options):
        """Runs `ctxbox shell -c`. This process is the conversation, so a box's commands share their sandbox."""
        return self.cli("shell", "-c", command, **options)

    def shell_ok(self, command, **options):
        """Runs a command that must succeed with nothing on standard error, and returns its stripped output."""
        done = self.shell(command, **options)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
        return done.stdout.strip()

    def call(self, method, params=None, **options):
        """Calls an RPC method that must succeed, and returns its result."""
        done = self.cli("call", method, "-", input=json.dumps(params or {}), **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def call_error(self, method, params=None, **options):
        """Calls an RPC method that must fail, and returns the error message."""
        done = self.cli("call", method, "-", input=json.dumps(params or {}), **options)
        assert done.returncode == 1, done.stdout
        return done.stderr

    def write(self, path, content="", mode=None):
        """Writes a file and returns its path. A relative path is in the project."""
        path = self.project / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if mode:
            path.chmod(mode)
        return path

    def stub(self, name, script, folder="stubs"):
        """Puts a shell script first on PATH as the program `name`, and returns its path."""
        path = self.write(self.home / folder / name, f"#!/bin/sh\n{script}\n", 0o755)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"
        return path

    def configure(self, settings):
        """Adds settings, by their dotted keys, to the user's config.toml."""
        self.settings |= settings
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in self.settings.items())
        self.write(self.data / "config.toml", "".join(lines))

    def which(self, program):
        """Returns the path of a program that the test needs, or stops the test as `unavailable` does."""
        return shutil.which(program, path=self.env["PATH"]) or unavailable(program)

    def hide_programs(self, *names):
        """Takes programs off PATH, by replacing each folder that has one with links to its other programs."""
        folders = []
        for folder in dict.fromkeys(map(os.path.realpath, self.env["PATH"].split(":"))):
            if any(os.path.exists(f"{folder}/{name}") for name in names):
                copy = tempfile.mkdtemp(dir=self.root)
                for name in set(os.listdir(folder)) - set(names):
                    os.symlink(f"{folder}/{name}", f"{copy}/{name}")
                folder = copy
            folders.append(folder)
        self.env["PATH"] = ":".join(folders)

    def certificate(self, host):
        """Returns a server's TLS context. Its self-signed certificate is the project's file `cert`."""
        self.which("openssl")
        name = f"-subj /CN={host} -addext subjectAltName=DNS:{host}"
        self.sh(f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert {name}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.project / "cert", self.project / "key")
        return context

    def git_repository(self):
        self.write("readme.txt", "hello\n")
        self.sh("git init -q . && git add . && git commit -qm first")

    @property
    def pid(self):
        """The daemon's pid. Reading it starts the daemon if none is running."""
        return json.loads(self.cli("daemon", "start", "--json").stdout)["pid"]

    @property
    def socket_path(self):
        return json.loads(self.cli("daemon", "start", "--json").stdout)["socket"]

    @property
    def caller(self):
        return {"cwd": str(self.project), "env": self.env}

    @contextmanager
    def wire(self, path=None):
        """Connects straight to the daemon's socket."""
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(60)
            link.connect(str(path or self.socket_path))
            with link.makefile("rwb") as file:
                yield Wire(file, file, link)

    def bridge(self, *flags, handshake=True, **options):
        """Starts `ctxbox mcp` and returns a `Wire` to it, for tests that must control each message."""
        process = self.start("mcp", *flags, **options)
        wire = Wire(process.stdout, process.stdin, process)
        if handshake:
            wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}})
        return wire

    @asynccontextmanager
    async def mcp(self, **options):
        """Connects the official MCP client to `ctxbox mcp`."""
        from mcp import Client, StdioServerParameters

        argv = [CTXBOX, "mcp"]
        if user := self.as_user().get("user"):
            argv = ["setpriv", f"--reuid={user}", f"--regid={self.account.pw_gid}", "--clear-groups", *argv]
        server = StdioServerParameters(command=argv[0], args=argv[1:], env=self.env, cwd=self.project)
        async with Client(server, **options) as client:
            yield client


class Wire:
    """JSON-RPC with one message on each line. `peer` is the socket or process at the other end."""

    def __init__(self, reader, writer, peer):
        self._reader = reader
        self._writer = writer
        self.peer = peer

    def send(self, message):
        if not isinstance(message, bytes):
            message = json.dumps(message).encode()
        self._writer.write(message + b"\n")
        self._writer.flush()

    def ask(self, method, params, request_id=1):
        """Sends a request without waiting for its response."""
        self.send({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})

    def receive(self):
        return json.loads(self._reader.readline().decode())

    def request(self, method, params=None):
        self.ask(method, params or {})
        return self.receive()

    def ask_tool(self, name, arguments, request_id):
        self.ask("tools/call", {"name": name, "arguments": arguments}, request_id)

    def tool(self, name, **arguments):
        """Calls an MCP tool, and returns the text of its reply."""
        result = self.request("tools/call", {"name": name, "arguments": arguments})["result"]
        return result["content"][0]["text"]


@contextmanager
def http_server(answer, tls=None):
    """Serves HTTP on a loopback port. `answer(request)` returns a body, or (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            given = answer(self)
            status, headers, body = given if isinstance(given, tuple) else (200, {}, given)
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in {"Content-Length": str(len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.requests = []
    server.port = server.server_port
    server.url = f"http://127.0.0.1:{server.port}"
    with in_a_thread(server):
        yield server


@contextmanager
def in_a_thread(server):
    """Runs a server for as long as the block lasts, and then closes it."""
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
