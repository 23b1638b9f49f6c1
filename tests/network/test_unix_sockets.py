"""Below Landlock 9, the supervisor tells a job's Unix sockets from the host's."""

import glob
import os
import select
import socket
import sys
from contextlib import ExitStack

import pytest

from harness import unavailable, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")

OWN = """
import multiprocessing, os, signal, socket, threading
if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]))
    for name in ("own.sock", f"\\0own-{os.urandom(4).hex()}"):
        server, first, second = (socket.socket(socket.AF_UNIX) for _ in range(3))
        server.bind(name), server.listen(0), first.connect(name)
        # The queue is full, so this one waits for a server that first needs the supervisor for a write.
        threading.Timer(0.1, lambda: (open("note", "w").close(), server.accept())).start()
        second.connect(name)
        second.send(b"x")
        print(server.accept()[0].recv(1), second.getpeername() in (name, name.encode()))
        server.close()
    print(socket.socket(socket.AF_UNIX).connect_ex("own.sock"), socket.socket(socket.AF_UNIX).connect_ex("absent"))
    os.unlink("own.sock")
    server, first, second = (socket.socket(socket.AF_UNIX) for _ in range(3))
    server.bind(name), server.listen(0), first.connect(name)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    second.connect(name)
"""
TO_THE_HOST = """
import ctypes, os, socket, threading, time
open("begun", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
own = socket.socket(socket.AF_UNIX)
own.bind("mine"), own.listen(5000)
shadow = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
shadow.bind(NAMES[-1]), shadow.listen()
os.symlink(NAMES[0], "link")
os.rename("moved", "renamed")
print({socket.socket(socket.AF_UNIX).connect_ex(name) != 0 for name in (*NAMES, "link", "renamed")})
try:
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
except PermissionError:
    print("no datagrams")
libc, address = ctypes.CDLL(None), ctypes.create_string_buffer(b"\\1\\0mine", 110)
def flip():
    while True:
        address[2:6] = b"late"
        address[2:6] = b"mine"
threading.Thread(target=flip, daemon=True).start()
for _ in range(200):
    with socket.socket(socket.AF_UNIX) as link:
        libc.connect(link.fileno(), address, 110)
"""


def older(make_box, backend, abi, settings=None):
    box = make_box(backend, "ordinary")
    box.env["CTXBOX_SIMULATE"] = f"landlock={abi}"
    box.configure(settings or {})
    return box


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "abi", "settings"),
    [
        ("bubblewrap", 1, {}),
        ("bubblewrap", 4, {"sandbox.network": "allow", "sandbox.changes": "compare"}),
        ("landlock", 4, {}),
    ],
)
def test_a_jobs_own_sockets_work_and_the_hosts_stay_closed(make_box, backend, abi, settings):
    box = older(make_box, backend, abi, settings)
    assert box.ok("python", OWN).split("\n")[:4] == ["[1, 2]", "b'x' True", "b'x' True", "111 2"]
    names = [f"{box.home}/early", f"{box.project}/late", f"{box.project}/moved", f"\0{box.root.name}"]
    with ExitStack() as opened:
        servers = [opened.enter_context(socket.socket(socket.AF_UNIX)) for _ in names]

        def listen(*places):
            for at in places:
                servers[at].bind(names[at])
                servers[at].listen()
                if names[at][0] == "/":
                    os.chmod(names[at], 0o777)

        listen(0)
        job = box.start("run", "python", f"NAMES = {[*names[:2], names[3]]!r}\n{TO_THE_HOST}")
        wait_until((box.project / "begun").exists)
        listen(1, 2, 3)
        box.write("go")
        assert job.communicate()[0].startswith(b"{True}\nno datagrams\n") and job.returncode == 0
        assert select.select(servers, [], [], 0)[0] == []


@pytest.mark.slow
@pytest.mark.parametrize("abi", [1, 4])
def test_real_programs_that_need_a_socket(make_box, abi):
    box = older(make_box, "bubblewrap", abi)
    postgres = max(glob.glob("/usr/lib/postgresql/*/bin"), default=None) or unavailable("PostgreSQL")
    box.write("pool.py", OWN.replace('get_context("forkserver").', ""))
    box.write("a.ts", "const n: number = 42; console.log(n)")
    script = f"""set -e; {box.which("python3.14")} pool.py | head -1; {box.which("tsx")} a.ts; PATH={postgres}:$PATH
    initdb -A peer --no-sync -D $TMPDIR/db >/dev/null
    pg_ctl -s -D $TMPDIR/db -l $TMPDIR/log -o "-k $PWD -c listen_addresses=" start
    psql -h $PWD -Atc 'select 6 * 7' postgres; pg_ctl -s -D $TMPDIR/db -m immediate stop"""
    assert box.ok("shell", script.replace(" | head -1", " > $TMPDIR/o; head -1 $TMPDIR/o")).split("\n")[:3] == [
        "[1, 2]",
        "42",
        "42",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_pair_of_datagram_sockets_keeps_messages_apart_and_reaches_nothing_else(make_box, backend):
    box = older(make_box, backend, 4)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as host:
        host.bind(path := f"{box.project}/host")
        os.chmod(path, 0o777)
        script = f"""
import os, socket
near, far = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
near.send(b"a"), near.sendto(b"b", {path!r})
print(far.recv(9), far.recv(9), os.get_blocking(far.fileno()), far.get_inheritable())
far.close()
print(near.connect_ex({path!r}) != 0)
"""
        assert box.ok("python", script) == "b'a' b'b' False False\nTrue"
        assert select.select([host], [], [], 0)[0] == []
    box.which("socat")
    assert box.ok("shell", "echo relayed | socat - EXEC:cat") == "relayed"
