"""One behavioural suite for every backend, as root and as an ordinary user."""

import os
import shutil
import socket
import sys
import tempfile

import pytest

import ctxbox
import ctxboxd
from ctxboxd.sandbox.backends.landlock_rules import usable_abi
from ctxboxd.support.kernel import landlock_abi
from harness import http_server

CONNECT = """
import socket
try:
    socket.socket(socket.{family}).connect({address!r})
    print("reached")
except OSError:
    print("blocked")
"""


def test_writes_reach_the_workspace_and_scratch_only(confined):
    outside = confined.write(confined.home / "notes.txt", "mine")
    (confined.project / "link").symlink_to(outside)
    (confined.project / "door").symlink_to(confined.home)
    reply = confined.ok("shell", 'echo a > made.txt; echo b > "$TMPDIR/t"; cat made.txt "$TMPDIR/t"; echo "$TMPDIR"')
    *written, scratch = reply.split()
    assert written == ["a", "b"] and not os.path.exists(scratch)
    attempts = [
        *("echo x > ~/new", "echo x >> ~/notes.txt", "echo x > link", "echo x > door/new", "rm ~/notes.txt"),
        *("mv ~/notes.txt .", "ln ~/notes.txt hard && echo x > hard", "truncate -s 0 link", "mkdir ../new"),
    ]
    script = "\n".join(f"({attempt}) 2>/dev/null && echo 'passed: {attempt}'" for attempt in attempts)
    assert confined.ok("shell", script + "\necho done") == "done"
    assert outside.read_text() == "mine" and not (confined.home / "new").exists()


def test_host_servers_and_the_daemon_are_out_of_reach(confined):
    with http_server(lambda _: "hi") as server, socket.socket(socket.AF_UNIX) as outside:
        with socket.socket(socket.AF_UNIX) as inside, socket.socket(socket.AF_UNIX) as abstract:
            names = [str(confined.home / "s"), str(confined.project / "s"), f"\0{confined.root}"]
            listeners = [outside, inside, abstract][: 3 if sys.platform == "linux" else 2]
            for listener, name in zip(listeners, names, strict=False):
                listener.bind(name)
                listener.listen()
            local = [CONNECT.format(family="AF_UNIX", address=name) for name in (*names, confined.socket_path)]
            remote = CONNECT.format(family="AF_INET", address=("127.0.0.1", server.port))
            assert confined.ok("python", "".join([*local, remote])).split() == ["blocked"] * 5
            confined.configure({"sandbox.network": "allow"})
            assert confined.ok("python", "".join([*local, remote])).split() == [*["blocked"] * 4, "reached"]


@pytest.fixture
def fifo():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.mkfifo(f"{folder}/fifo")
        for path in (folder, f"{folder}/fifo"):
            os.chmod(path, 0o777)
        yield f"{folder}/fifo"


def test_datagrams_and_fifos_of_the_host_are_out_of_reach(confined, fifo):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local, socket.socket(type=socket.SOCK_DGRAM) as udp:
        local.bind(str(confined.home / "d"))
        udp.bind(("127.0.0.1", 0))
        script = f"""
import contextlib, os, socket
with contextlib.suppress(OSError):
    socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", {local.getsockname()!r})
with contextlib.suppress(OSError):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {udp.getsockname()!r})
with contextlib.suppress(OSError):
    os.open({fifo!r}, os.O_RDWR)
    print("opened")
print("tried")
"""
        # Before Landlock 2 nothing closes a FIFO on a read-only mount, and the manual says so.
        assert confined.ok("python", script) == ("tried" if usable_abi() >= 2 else "opened\ntried")
        for listener in (local, udp):
            with pytest.raises(BlockingIOError):
                listener.recv(1, socket.MSG_DONTWAIT)


def test_only_listed_variables_are_seen(confined):
    confined.env |= {"UNLISTED": "pelican", "LISTED_A": "heron", "PERL5LIB": "/kept"}
    confined.configure({"sandbox.env": ["LISTED_*"]})
    seen = confined.ok("shell", "env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep -c UNLISTED; true")
    assert "pelican" not in seen and seen.endswith("\n0")
    assert "LISTED_A=heron" in seen and "\nPERL5LIB=/kept" in f"\n{seen}"


def test_own_data_is_closed_and_no_capability_remains(confined):
    confined.ok("shell", "true")
    done = confined.run("python", f"print(open({str(confined.data / 'config.toml')!r}).read())")
    assert done.returncode == 1 and "sandbox.backend =" not in done.stdout
    if sys.platform == "linux":
        assert confined.ok("shell", "grep CapEff /proc/self/status").split()[1] == "0" * 16
        assert confined.ok("shell", "ls /proc/self/fd").split() == ["0", "1", "2", "3"]  # 3 is ls's own.


def test_extra_writable_paths(each_backend):
    (each_backend.home / "out").mkdir()
    each_backend.configure({"sandbox.write": ["~/out"]})
    each_backend.ok("shell", "echo x > ~/out/file")
    assert (each_backend.home / "out/file").read_text() == "x\n"
    (each_backend.project / "build").symlink_to(each_backend.home)
    each_backend.configure({"sandbox.write": ["build"]})
    assert "List the real path" in each_backend.refused("shell", "true")


def test_home_as_workspace_is_read_only(each_backend):
    done = each_backend.run("shell", "pwd; touch made", cwd=each_backend.home)
    assert done.returncode == 1 and str(each_backend.home) in done.stdout
    assert not (each_backend.home / "made").exists()


def test_pools_and_asyncio_work_without_network(confined):
    script = """
import asyncio, multiprocessing, time
def total(numbers): return sum(numbers)
async def main(): await asyncio.to_thread(time.sleep, 0.4)
if __name__ == "__main__":
    asyncio.run(main())
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(sum(pool.map(total, [[1, 2], [3, 4]])))
"""
    assert confined.ok("python", script).split() == ["10", "10"]


@pytest.mark.skipif(
    sys.platform == "linux" and landlock_abi() < 9,
    reason="telling a job's Unix sockets from the host's needs Landlock 9",
)
def test_a_jobs_own_unix_sockets_work(each_backend):
    script = """
import multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]))
"""
    assert each_backend.ok("python", script) == "[1, 2]"


def test_a_jobs_own_loopback_server_and_tmp_work(bubblewrapped):
    marker = f"/tmp/{bubblewrapped.root.name}-own"
    script = f"""
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
server.RequestHandlerClass.log_message = lambda *_: None
threading.Thread(target=server.serve_forever, daemon=True).start()
open({marker!r}, "w").write("private")
print(urllib.request.urlopen(f"http://localhost:{{server.server_port}}").status, open({marker!r}).read())
"""
    assert bubblewrapped.ok("python", script) == "200 private"
    assert not os.path.exists(marker)


@pytest.mark.slow
def test_a_projects_tests_start_and_call_their_own_server(make_box_with_proxy):
    box = make_box_with_proxy()
    script = """
import http.server, threading, unittest, urllib.request
class Site(unittest.TestCase):
    def test_it_serves(self):
        with http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            self.assertIn(b"test_site.py", urllib.request.urlopen(f"http://localhost:{server.server_port}").read())
"""
    box.write("test_site.py", script)
    assert "Ran 1 test" in box.ok("shell", f"{sys.executable} -m unittest 2>&1")


def test_commits_work_in_a_checkout_and_its_worktree(confined):
    confined.git_repository()
    confined.sh("git worktree add -q ../sibling")
    for checkout in (confined.project, confined.root / "sibling"):
        script = "echo more >> readme.txt && git add . && git commit -qm second && git log --format=%s"
        assert confined.ok("shell", script, cwd=checkout).split() == ["second", "first"]


def test_an_awkward_project_path(each_backend):
    folder = each_backend.write(each_backend.root / "我的 项目 'a' $b" / "near.py", "ANSWER = 42").parent
    assert each_backend.ok("python", "import near; open('o', 'w'); print(near.ANSWER)", cwd=folder) == "42"
    assert each_backend.ok("js", "import {cwd} from 'process'; console.log(cwd())", cwd=folder) == str(folder)


@pytest.mark.slow
def test_a_job_cannot_change_ctxbox_where_it_is_installed_in_a_writable_folder(each_backend):
    box = each_backend
    copy = box.project / "lib"
    for package in (ctxbox, ctxboxd):
        shutil.copytree(package.__path__[0], copy / package.__name__)
    box.serve(env={"PYTHONPATH": str(copy)})
    reply = box.run("shell", "echo >a; echo >>lib/ctxboxd/main.py").stdout
    assert "ctxbox itself is installed there" in reply and (box.project / "a").exists()
