"""Under Landlock a job shares the machine's loopback, and its supervisor makes each bind, listen and connect."""

import errno
import json
import os
import select
import signal
import socket
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.network.addresses import kind_of
from ctxboxd.network.shared_loopback import connect_without_waiting, endpoint_in, on_loopback
from harness import http_server, wait_until
from systems import as_on

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")

MACHINES = ["landlock=2", "landlock=4", "newest", "docker,landlock=4", "docker"]

OWN_SERVERS = """
import asyncio, errno, os, select, signal, socket, subprocess, sys, threading, time
def talks(server, host):
    with socket.create_connection((host, server.getsockname()[1]), 5) as client, server.accept()[0] as accepted:
        client.send(b"x")
        assert accepted.recv(1) == b"x" and accepted.getpeername() == client.getsockname()
        assert client.connect_ex(client.getpeername()) == errno.EISCONN
        client.close()
        assert accepted.recv(1) == b""
with socket.create_server(("0.0.0.0", 0)) as server:
    assert server.getsockname()[0] == "127.0.0.1"
    for host in ("localhost", "0.0.0.0", "127.0.1.1"):
        talks(server, host)
    server.listen(5)
    address = server.getsockname()
assert socket.socket().connect_ex(address) == errno.ECONNREFUSED
with socket.socket() as unbound:
    unbound.listen()
    assert unbound.getsockname()[0] == "127.0.0.1"
    talks(unbound, "127.0.0.1")
if HAS_IPV6:
    with socket.create_server(("::", 0), family=socket.AF_INET6) as server:
        assert server.getsockname()[0] == "::1"
        talks(server, "::1")
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as server:
        assert server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\\0"
        for host in ("::1", "127.0.0.1", "::ffff:127.0.0.1"):
            socket.create_connection((host, server.getsockname()[1])).close()

# A port is found, given up, and taken again by a child.
with socket.socket() as probe:
    probe.bind(("", 0))
    address = probe.getsockname()
code = f"import socket; s = socket.socket(); s.bind({address}); s.listen(); print(flush=True); s.accept()[0].send(b'child')"
child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
child.stdout.readline()
assert socket.create_connection(address).recv(9) == b"child"

first = socket.create_server(("127.0.0.1", 0), reuse_port=True)
second = socket.create_server(first.getsockname(), reuse_port=True)
links = [socket.create_connection(first.getsockname()) for _ in range(40)]
assert len(select.select([first, second], [], [], 0)[0]) == 2

async def crowd():
    async def answer(reader, writer):
        writer.write(await reader.read(9))
        writer.close()
    async def ask(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"x")
        return await reader.read()
    port = (await asyncio.start_server(answer, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    assert await asyncio.gather(*(ask(port) for _ in range(50))) == [b"x"] * 50
asyncio.run(crowd())

# The queue is full, so these wait: for a server that first needs the supervisor for a write, and for a signal.
server = socket.create_server(("127.0.0.1", 0), backlog=0)
queued = socket.create_connection(server.getsockname())
threading.Timer(0.1, lambda: (open("note", "w").close(), server.accept())).start()
waited = socket.create_connection(server.getsockname())
signal.signal(signal.SIGALRM, lambda *_: (print("fine"), os._exit(0)))
signal.setitimer(signal.ITIMER_REAL, 0.1)
socket.create_connection(server.getsockname())
"""

NEIGHBOURS = """
import ctypes, errno, os, socket, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def error_of(attempt):
    try:
        attempt()
    except OSError as error:
        return errno.errorcode[error.errno]
def raw(port, host="127.0.0.1"):
    return b"\\2\\0" + port.to_bytes(2, "big") + socket.inet_aton(host) + bytes(8)
neighbour = ("127.0.0.1", TCP)
assert error_of(lambda: socket.create_connection(neighbour)) == "ECONNREFUSED"
# A listener on the same port at another address opens nothing.
beside = socket.create_server(("127.0.0.2", TCP))
assert error_of(lambda: socket.create_connection(neighbour)) == "ECONNREFUSED"
for host in ("127.0.0.1", ""):
    assert error_of(lambda: socket.create_server((host, TCP), reuse_port=True)) == "EADDRINUSE"
assert error_of(lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, neighbour)) == "ENOTSUP"
assert error_of(lambda: socket.socket().sendmsg([b"x"], [], socket.MSG_FASTOPEN, neighbour)) == "ENOTSUP"
assert error_of(lambda: socket.socket().setsockopt(socket.IPPROTO_TCP, 30, 1)) == "ENOPROTOOPT"
for kind, protocol in ((socket.SOCK_STREAM, 262), (socket.SOCK_STREAM, 132), (socket.SOCK_SEQPACKET, 132), (socket.SOCK_RAW, 6), (socket.SOCK_DGRAM, 0)):
    assert error_of(lambda: socket.socket(socket.AF_INET, kind, protocol)) in ("EACCES", "EPROTONOSUPPORT")

# This is how Java makes a UDP socket. It can be bound, and carries nothing in either direction.
mute = socket.socket(fileno=libc.socket(socket.AF_INET, socket.SOCK_DGRAM, 0))
mute.bind(("", 0))
assert error_of(lambda: mute.sendto(b"x", ("127.0.0.1", UDP))) and error_of(lambda: mute.connect(("127.0.0.1", UDP)))
assert error_of(lambda: mute.setsockopt(socket.SOL_SOCKET, 27, 0)) == "EPERM"

# One thread changes the address, and another swaps a Unix socket's descriptor for a TCP socket's.
own, unix, tcp = socket.create_server(("127.0.0.1", 0), backlog=4000), socket.socket(socket.AF_UNIX), socket.socket()
mine, swapped = raw(own.getsockname()[1]), os.dup(unix.fileno())
address, is_over = ctypes.create_string_buffer(mine, 16), False
def flip():
    while not is_over:
        for value, source in ((raw(TCP), tcp), (mine, unix)):
            ctypes.memmove(address, value, 16)
            os.dup2(source.fileno(), swapped)
flipper = threading.Thread(target=flip)
flipper.start()
results = set()
for _ in range(300):
    with socket.socket() as link:
        results.add(libc.connect(link.fileno(), address, 16))
    libc.connect(swapped, raw(TCP), 16)
is_over = True
flipper.join()
assert results == {0, -1}, results

# The test takes this port once its listener has closed, while a handshake with it still waits.
closing = socket.create_server(("127.0.0.1", 0), backlog=0)
given_up = closing.getsockname()
queued, waiting = socket.create_connection(given_up), socket.socket()
waiting.setblocking(False)
waiting.connect_ex(given_up)
closing.close()
with open("ports.part", "w") as file:
    print(given_up[1], mute.getsockname()[1], file=file)
os.rename("ports.part", "ports")
while not os.path.exists("taken"):
    time.sleep(0.01)
assert error_of(lambda: socket.create_connection(given_up)) == "ECONNREFUSED"
time.sleep(1.2)
assert error_of(lambda: mute.recv(1, socket.MSG_DONTWAIT)) == "EAGAIN"
print("closed")
"""


@pytest.fixture
def on(make_box):
    """A function that returns a Landlock box on that machine, whose daemon is running."""

    def make(machine, settings=None):
        box = make_box("landlock", "ordinary")
        box.configure(settings or {})
        box.env["CTXBOX_SIMULATE"] = machine
        if (system := machine.split(",")[0]) in ("docker", "mirrored"):
            program, *wrapper = as_on(system)
            box.start(*wrapper, sys.executable, "-P", "-X", "utf8", "-m", "ctxboxd", program=program)
            wait_until(lambda: box.cli("daemon", "status").returncode == 0, 120)  # An emulated machine is slow.
        return box

    return make


def has_ipv6():
    with ExitStack() as opened:
        try:
            opened.enter_context(socket.create_server(("::1", 0), family=socket.AF_INET6))
        except OSError:
            return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_jobs_own_servers_work(on, machine):
    assert on(machine).ok("python", f"HAS_IPV6 = {has_ipv6()}\n{OWN_SERVERS}") == "fine"


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_neighbouring_port_udp_and_a_changed_address_stay_closed(on, machine):
    box = on(machine)
    with ExitStack() as opened:
        tcp = opened.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        udp = opened.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        job = box.start("run", "python", f"TCP, UDP = {tcp.getsockname()[1]}, {udp.getsockname()[1]}\n{NEIGHBOURS}")
        wait_until(lambda: (box.project / "ports").exists() or job.poll() is not None, 100)
        assert job.poll() is None, job.communicate()
        given_up, mute = map(int, (box.project / "ports").read_text().split())
        successor = opened.enter_context(socket.create_server(("127.0.0.1", given_up)))
        udp.sendto(b"x", ("127.0.0.1", mute))
        box.write("taken")
        assert job.communicate()[0].startswith(b"closed\n") and job.returncode == 0
        assert select.select([tcp, udp, successor], [], [], 0)[0] == []


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["landlock=4", "docker"])
def test_only_the_job_can_use_its_proxy(on, machine):
    with http_server(lambda _: "served") as server:
        box = on(machine, {"sandbox.allowHosts": [f"localhost:{server.port}"]})
        request = f"GET http://localhost:{server.port}/ HTTP/1.0\r\n\r\n".encode()
        code = f"""
import os, socket, time
def ask(address):
    with socket.create_connection(address) as link:
        link.send({request!r})
        assert link.makefile().read().endswith("served")
        return link.getpeername()
peer = ask(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])))
print("port", peer[1])
while not os.path.exists("tried"):
    time.sleep(0.01)
ask(peer), ask(("localhost", {server.port}))
print("again")
"""
        started = box.call(
            "ctx_execute", {"language": "python", "code": code, "background": True, "until": r"^port \d"}
        )
        port = int(started["text"].partition("\nport ")[2].split()[0])
        with socket.create_connection(("127.0.0.1", port), 30) as stranger:
            stranger.send(request)
            box.write("tried")
            assert box.call("ctx_read", {"id": started["id"], "until": "again"})["matched"]
            with pytest.raises(ConnectionResetError):
                stranger.recv(1)
        assert len(server.requests) == 3


@pytest.mark.slow
def test_a_declared_port_that_another_program_took_stays_closed_and_a_taken_port_is_explained(on):
    box = on("landlock=4")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    box.ok("shell", "sleep 99", "--background", "--ports", str(port))
    with socket.create_server(("127.0.0.1", port)) as late, socket.create_server(("127.0.0.1", 0)) as other:
        reply = box.run("python", f"import socket; socket.create_connection(('localhost', {port})).recv(1)").stdout
        assert "ConnectionResetError" in reply and f"run:1 holds port {port}" in reply
        assert select.select([late], [], [], 0)[0] == []
        taken = other.getsockname()[1]
        reply = box.run("python", f"import socket; socket.create_server(('', {taken}))").stdout
        assert "already in use" in reply and f"port {taken} is taken by another program" in reply
        reply = box.run("python", f"import socket; socket.create_connection(('localhost', {taken}))").stdout
        assert f"`ctxbox allow host localhost:{taken}`" in reply


@pytest.mark.slow
def test_a_server_lasts_in_a_shell_and_a_session_and_a_background_one_can_be_fetched(on):
    box = on("landlock=4", {"sandbox.allowHosts": ["docs.test"]})
    box.write("page.txt", "served by a marmot")
    serve = f"{sys.executable} -u -m http.server"
    box.shell_ok(f"{serve} 0 >$TMPDIR/log 2>&1 & until grep -qs port $TMPDIR/log; do sleep 0.02; done")
    port = int(box.shell_ok("cut -d' ' -f6 $TMPDIR/log"))
    assert box.shell_ok(f"curl -sS localhost:{port}/page.txt") == "served by a marmot"
    missing = box.shell(f"curl -sf localhost:{port}/absent")
    assert (missing.returncode, missing.stderr) == (22, "")
    assert "use it from that shell" in box.run("shell", f"curl -sS localhost:{port}").stdout
    # A new rule gives the shell a new sandbox, which reaches the old one's server.
    box.write("private.txt")
    box.configure({"policy.deny": ["Read(./private.txt)"]})
    assert box.shell(f"curl -sS localhost:{port}/page.txt").stdout == "served by a marmot"

    box.ok("python", "import socket; server = socket.create_server(('', 0))", "--session", "s")
    assert box.ok("python", "socket.socket().connect_ex(server.getsockname())", "--session", "s") == "0"

    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    box.ok("shell", f"{serve} {port}", "--background", "--ports", str(port), "--until", "Serving")
    assert (
        "marmot"
        in box.call("ctx_fetch_and_index", {"url": f"http://localhost:{port}/page.txt", "queries": ["marmot"]})["text"]
    )


@pytest.mark.slow
def test_a_job_that_takes_the_port_of_a_tokens_host_is_not_sent_the_token(on):
    box = on("landlock=4")
    box.env["API_TOKEN"] = token = "a-real-token-of-some-length"
    with http_server(lambda request: request.headers["Authorization"]) as server:
        box.configure(
            {
                "grants": ["api"],
                "grant.api.tokens": ["API_TOKEN"],
                "grant.api.hosts": [host := f"api.localhost:{server.port}"],
            }
        )
        ask = f'curl -sS -m 20 -H "Authorization: Bearer $API_TOKEN" http://{host}/'
        box.ok("shell", ask)
        assert server.requests[0].headers["Authorization"] == f"Bearer {token}"
    code = f"""
import socket, subprocess
server = socket.create_server(("127.0.0.1", {server.port}))
subprocess.Popen({ask!r}, shell=True)
open("seen", "wb").write(server.accept()[0].recv(4096))
"""
    box.ok("python", code)
    assert "Bearer" in (seen := (box.project / "seen").read_text()) and token not in seen


@pytest.mark.slow
def test_where_another_program_intercepts_syscalls_the_refusals_say_so(on):
    box = on("mirrored,landlock=4")
    assert "mirrored" in box.refused("shell", "sleep 9", "--background", "--ports", "4000")
    assert "mirrored" in box.run("shell", "curl -sS http://docs.test/").stdout
    assert "mirrored" in json.loads(box.cli("doctor", "--json").stdout)["noHostFilter"]
    box.configure({"sandbox.allowHosts": ["example.test"]})
    assert "mirrored" in box.refused("shell", "true")


@pytest.mark.slow
def test_without_pidfd_getfd_unix_sockets_and_the_open_network_work_too(on):
    box = on("docker,landlock=4")
    code = """
import multiprocessing, socket
if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), socket.socket(socket.AF_UNIX).connect_ex("host"))
"""
    with socket.socket(socket.AF_UNIX) as host, http_server(lambda _: "served") as server:
        host.bind(f"{box.project}/host")
        host.listen()
        assert box.ok("python", code).startswith("[1, 2] 13")
        box.configure({"sandbox.network": "allow"})
        assert box.ok("python", code).startswith("[1, 2] 13")
        assert box.ok("shell", f"curl -sS localhost:{server.port}") == "served"


def test_a_socket_that_the_job_keeps_blocking_doesnt_hold_up_the_supervisor(monkeypatch):
    monkeypatch.setattr(os, "set_blocking", lambda *_: None)
    with ExitStack() as opened:
        opened.callback(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        full = opened.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        opened.enter_context(socket.create_connection(full.getsockname()))
        sockaddr = int(socket.AF_INET).to_bytes(2, sys.byteorder) + full.getsockname()[1].to_bytes(2) + b"\x7f\0\0\1"
        link = opened.enter_context(socket.socket())
        assert connect_without_waiting(link.fileno(), sockaddr + bytes(8)) == -errno.EINTR


@given(
    st.sampled_from([socket.AF_INET, socket.AF_INET6]),
    st.sampled_from(
        [b"", b"\x7f", bytes(4), bytes(14), bytes(19), bytes(14) + b"\xff\xff", bytes(14) + b"\xff\xff\x7f"]
    ),
    st.binary(max_size=30),
)
def test_whatever_address_a_job_gives_only_loopback_comes_of_it(family, start, rest):
    sockaddr = int(family).to_bytes(2, sys.byteorder) + b"\x1f\x90" + start + rest
    if len(sockaddr) < (16 if family == socket.AF_INET else 24):
        with pytest.raises(OSError, match="Invalid argument"):
            endpoint_in(sockaddr, family)
        return
    address, port = endpoint_in(sockaddr, family)
    given_text = socket.inet_ntop(family, sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24])
    assert port == 8080
    assert on_loopback(address) is None or kind_of(given_text) == "loopback"
