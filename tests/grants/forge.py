"""A forge on loopback: git's real HTTP backend, enough of GitHub's API, and a proxy that leads every name to it."""

import base64
import gzip
import json
import os
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import in_a_thread

TOKEN = "ghp_madeUp0123456789madeUp0123456789abcd"
NAMES = ("github.com", "api.github.com", "api.example.test", "other.test", "localhost")
REPOSITORY = {"id": "R", "name": "app", "owner": {"login": "ada"}, "defaultBranchRef": {"name": "main"}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(self)
        self.authorization = self.headers.get("Authorization", "")
        scheme, _, login = self.authorization.partition(" ")
        login = base64.b64decode(login).decode() if scheme == "Basic" else login
        if ".git/" in self.path and scheme == "Basic" and TOKEN in login.split(":"):
            return self.serve_git()
        self.body = b"".join(self.pieces())
        if self.path.startswith("/redirect"):
            self.answer(302, b"", Location="https://other.test/echo")
        elif self.path.startswith("/echo"):
            echo = f"{self.headers}{login}\n{base64.b64encode(login.encode()).decode()}".encode()
            packed = {"Content-Encoding": "gzip"} if "gzip" in self.path else {}
            self.answer(200, gzip.compress(echo) if packed else echo, Echo=self.authorization, **packed)
        elif ".git/" in self.path or TOKEN not in (login, self.headers.get("X-Api-Key")):
            self.answer(401, b"{}", **{"WWW-Authenticate": 'Basic realm="forge"'})
        else:
            repository = REPOSITORY | {"viewerPermission": "WRITE", "pullRequests": {"nodes": []}}
            created = {"pullRequest": {"id": "P", "url": "https://github.com/ada/app/pull/1"}}
            data = {"createPullRequest": created} if b"mutation" in self.body else {"repository": repository}
            self.answer(
                200, json.dumps({"login": "ada", "data": data}).encode(), **{"Content-Type": "application/json"}
            )

    do_POST = do_GET

    def pieces(self):
        if length := int(self.headers.get("Content-Length", 0)):
            yield self.rfile.read(length)
        while self.headers.get("Transfer-Encoding"):
            size = int(self.rfile.readline(), 16)
            yield self.rfile.read(size + 2)[:-2]
            if not size:
                return

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def serve_git(self):
        path, _, query = self.path.partition("?")
        env = {"GIT_PROJECT_ROOT": self.server.folder, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "ada"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "PATH": os.environ["PATH"]}
        for header, name in {"Content-Type": "", "Content-Encoding": "HTTP_", "Git-Protocol": "HTTP_"}.items():
            env[name + header.upper().replace("-", "_")] = self.headers.get(header, "")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["git", "http-backend"], env=env, **pipes, **self.server.account) as git:
            git.stdin.writelines(self.pieces())
            git.stdin.close()
            self.send_response(200)
            while line := git.stdout.readline().decode().strip():
                self.send_header(*line.split(": ", 1))
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while piece := git.stdout.read1(1 << 16):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Tunnel(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", self.server.forge_port)) as forge:
            threading.Thread(target=self.copy, args=(forge, self.request), daemon=True).start()
            self.copy(self.request, forge)

    @staticmethod
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def serving(server):
    server.daemon_threads, server.handle_error = True, lambda *_: None
    return in_a_thread(server)


@contextmanager
def forge(box):
    """Serves the repository ada/app.git. The box's user trusts its certificate, and reaches every name through it."""
    folder, names = box.root / "forge", ",".join(f"DNS:{name}" for name in NAMES)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
    box.sh(f"""mkdir {folder}; cd {folder}; git init -q --bare -b main ada/app.git
        openssl req -x509 {key} -out cert -subj /CN=forge -addext subjectAltName={names} 2>&1""")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    server, tunnel = (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler),
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel),
    )
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.requests, server.folder = [], str(folder)
    server.account = {name: value for name, value in box.as_user().items() if name not in ("cwd", "env")}
    server.port = tunnel.forge_port = server.server_port
    box.env |= {"SSL_CERT_FILE": f"{folder}/cert", "https_proxy": f"http://127.0.0.1:{tunnel.server_address[1]}"}
    with serving(server), serving(tunnel):
        yield server
