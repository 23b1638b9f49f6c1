"""A throwaway user for the real, installed ctxbox."""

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
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ctxbox.paths import Paths
from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.support.safe_path import remove_tree

BIN = Path(sys.executable).parent
# macOS shows a user only their own ports, so there the daemon must run as the test's servers do.
USER_WHO_SEES_OUR_PORTS = "ordinary" if SYSTEM.has_proc else "root"
CTXBOX = str(BIN / "ctxbox")
REPOSITORY = Path(__file__).parent.parent


def unavailable(what):
    """For a user, something missing is a named skip. In CI it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def processes_with(marker):
    """The pids of live processes that have `marker` on their command line."""
    listing = subprocess.run(
        ["ps", "-eww", "-o", "pid=,args="], capture_output=True, text=True, errors="replace"
    )
    return [int(line.split()[0]) for line in listing.stdout.splitlines() if marker in line]


def unique_seconds():
    """A duration for `sleep` that doubles as a marker."""
    return f"600.{int.from_bytes(os.urandom(4), 'big')}"


class Box:
    def __init__(self, ordinary=False, all_in_home=False):
        """`all_in_home` lays it out as a user's is: outside /tmp, with the project and ctxbox's data in HOME."""
        self.root = Path(tempfile.mkdtemp(prefix="cb", dir="/var/tmp" if all_in_home else "/tmp")).resolve()
        self.home, self.data, self.project = self.root / "home", self.root / "data", self.root / "project"
        if all_in_home:
            self.data, self.project = self.home / ".local/share/ctxbox", self.home / "code/app"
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
            # A supervisor clears its scratch folder after the reply, and may still be at it.
            while os.path.exists(folder):
                with suppress(FileNotFoundError):
                    remove_tree(folder)

    def as_user(self, cwd=None, env=None):
        options = {"cwd": cwd or self.project, "env": {**self.env, **(env or {})}}
        if self.account:
            owner = f"{self.account.pw_uid}:{self.account.pw_gid}"
            subprocess.run(["chown", "-hR", "--from=0", owner, self.root], capture_output=True)
            options |= {"user": self.account.pw_uid, "group": self.account.pw_gid, "extra_groups": []}
        return options

    def command(self, *argv, cwd=None, env=None, input=""):
        argv = [str(word) for word in argv]
        options = self.as_user(cwd, env)
        return subprocess.run(
            argv, input=input, capture_output=True, encoding="utf-8", timeout=200, **options
        )

    def sh(self, script, **options):
        """Runs outside the sandbox, to set a test up."""
        done = self.command("/bin/sh", "-ec", script, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def cli(self, *arguments, **options):
        return self.command(CTXBOX, *arguments, **options)

    def at_a_terminal(self, answer, *arguments):
        """Returns whether the command succeeded, and what it printed."""
        ours, theirs = pty.openpty()
        os.write(ours, f"{answer}\n".encode())
        process = subprocess.Popen(
            [CTXBOX, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, **self.as_user()
        )
        os.close(theirs)
        printed = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while more := terminal.read(4096):
                printed += more
        return process.wait() == 0, printed.decode()

    def approve(self, editor, *flags):
        """Returns the question that was asked."""
        succeeded, printed = self.at_a_terminal("y", "install", editor, "--approve", *flags)
        assert succeeded, printed
        return printed

    def start(self, *arguments, program=CTXBOX, cwd=None, env=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._started.append(subprocess.Popen([program, *arguments], **pipes, **self.as_user(cwd, env)))
        return self._started[-1]

    def serve(self, *wrapper, env=None):
        """Starts the daemon in the foreground, through a program that changes its surroundings."""
        argv = [*wrapper, sys.executable, "-P", "-X", "utf8", "-m", "ctxboxd"]
        daemon = self.start(*argv[1:], program=argv[0], env=env)
        wait_until(lambda: self.cli("daemon", "status").returncode == 0)
        return daemon

    def found(self, query, **params):
        """The sources of a search's hits."""
        result = self.call("ctx_search", {"queries": query, **params})
        return [hit["source"] for hit in result["results"][0]["hits"]]

    @property
    def log(self):
        return (self.data / "daemon.log").read_text()

    def run(self, language, code, *flags, **options):
        return self.cli("run", language, "-", *flags, input=code, **options)

    def ok(self, language, code, *flags, **options):
        """The stripped reply of a script that must succeed."""
        done = self.run(language, code, *flags, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def refused(self, language, code, *flags, **options):
        done = self.run(language, code, *flags, **options)
        assert (done.returncode, done.stdout) == (125, ""), done.stdout + done.stderr
        return done.stderr

    def call(self, method, params=None, **options):
        done = self.cli("call", method, "-", input=json.dumps(params or {}), **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def call_error(self, method, params=None, **options):
        done = self.cli("call", method, "-", input=json.dumps(params or {}), **options)
        assert done.returncode == 1, done.stdout
        return done.stderr

    def write(self, path, content="", mode=None):
        path = self.project / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if mode:
            path.chmod(mode)
        return path

    def stub(self, name, script, folder="stubs"):
        """A program of the test's own, first on PATH."""
        path = self.write(self.home / folder / name, f"#!/bin/sh\n{script}\n", 0o755)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"
        return path

    def configure(self, settings):
        self.settings |= settings
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in self.settings.items())
        self.write(self.data / "config.toml", "".join(lines))

    def which(self, program):
        return shutil.which(program, path=self.env["PATH"]) or unavailable(program)

    def hide_programs(self, *names):
        """Replace each PATH folder that has one of them with links to its other programs."""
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
        """A server's TLS context. Its certificate is the project's file `cert`."""
        self.which("openssl")
        name = f"-subj /CN={host} -addext subjectAltName=DNS:{host}"
        self.sh(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert {name}"
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.project / "cert", self.project / "key")
        return context

    def git_repository(self):
        self.write("readme.txt", "hello\n")
        self.sh("git init -q . && git add . && git commit -qm first")

    @property
    def pid(self):
        return json.loads(self.cli("daemon", "start", "--json").stdout)["pid"]

    @property
    def socket_path(self):
        return json.loads(self.cli("daemon", "start", "--json").stdout)["socket"]

    @property
    def caller(self):
        return {"cwd": str(self.project), "env": self.env}

    @contextmanager
    def wire(self):
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(60)
            link.connect(self.socket_path)
            with link.makefile("rwb") as file:
                yield Wire(file, file, link)

    def bridge(self, handshake=True, **options):
        """`ctxbox mcp`, for tests that must control each message."""
        process = self.start("mcp", **options)
        wire = Wire(process.stdout, process.stdin, process)
        if handshake:
            wire.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}})
        return wire

    @asynccontextmanager
    async def mcp(self, **options):
        """The official client."""
        from mcp import Client, StdioServerParameters

        argv = [CTXBOX, "mcp"]
        if user := self.as_user().get("user"):
            argv = ["setpriv", f"--reuid={user}", f"--regid={self.account.pw_gid}", "--clear-groups", *argv]
        server = StdioServerParameters(command=argv[0], args=argv[1:], env=self.env, cwd=self.project)
        async with Client(server, **options) as client:
            yield client


class Wire:
    def __init__(self, reader, writer, peer):
        self._reader, self._writer, self.peer = reader, writer, peer

    def send(self, message):
        self._writer.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        self._writer.flush()

    def ask(self, method, params, request_id=1):
        self.send({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})

    def receive(self):
        return json.loads(self._reader.readline().decode())

    def request(self, method, params=None):
        self.ask(method, params or {})
        return self.receive()

    def ask_tool(self, name, arguments, request_id):
        self.ask("tools/call", {"name": name, "arguments": arguments}, request_id)

    def tool(self, name, **arguments):
        result = self.request("tools/call", {"name": name, "arguments": arguments})["result"]
        return result["content"][0]["text"]


@contextmanager
def http_server(answer, tls=None):
    """A loopback server. `answer(request)` gives a body, or (status, headers, body)."""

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
    server.requests, server.port = [], server.server_port
    server.url = f"http://127.0.0.1:{server.port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
