import http.client
import socket
import sys

import pytest

from harness import http_server, wait_until

# It answers each line as it comes, which a relay that buffers or speaks only HTTP would spoil.
ECHO = """
import socket, threading
def converse(link):
    with link, link.makefile("rwb", 0) as file:
        for line in file:
            file.write(line.upper())
        file.write(b"bye")
server = socket.create_server((HOST, PORT), family=socket.AF_INET6 if ":" in HOST else socket.AF_INET)
print("ready")
while True:
    threading.Thread(target=converse, args=(server.accept()[0],)).start()
"""
TALK = """
import socket
with socket.create_connection(("localhost", PORT), 10) as link:
    for word in (b"a\\n", b"b\\n"):
        link.sendall(word)
        print(link.recv(9).decode(), end="")
    link.shutdown(socket.SHUT_WR)
    print(link.recv(9).decode())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def serve(box, port, ports=None, host="127.0.0.1", **options):
    code = ECHO.replace("HOST", repr(host)).replace("PORT", str(port))
    given = {"background": True, "until": "ready", "ports": [port] if ports is None else ports}
    result = box.call("ctx_execute", {"language": "python", "code": code, **given}, **options)
    assert result["matched"], result["text"]
    return result


def talk(box, port, *flags, **options):
    done = box.run("python", TALK.replace("PORT", str(port)), *flags, **options)
    return done.stdout + done.stderr


def is_open_on_host(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


def refusal(box, port, **options):
    params = {"language": "sh", "code": "sleep 99", "background": True, "ports": [port]}
    return box.call_error("ctx_execute", params, **options)


@pytest.mark.slow
def test_the_projects_other_runs_reach_a_server_and_no_other_job_does(make_box_with_proxy):
    box, port = make_box_with_proxy(), free_port()
    box.ok("python", "pass", "--session", "early")
    box.ok("python", "pass")
    started = serve(box, port)
    assert f"localhost:{port}" in started["text"]
    assert ("sandbox.publishPorts" if box.backend == "bubblewrap" else "every local program") in started["text"]
    assert f"port {port}" in box.cli("jobs").stdout
    # These are a standby, a cold start, and a sandbox that is older than the server.
    for flags in ([], ["--cwd", "tmp:/"], ["--session", "early"]):
        assert talk(box, port, *flags) == "A\nB\nbye\n"

    other = box.write(box.root / "other/file").parent
    assert "ConnectionRefusedError" in (refused := talk(box, port, cwd=other)) and "run:" + "3" not in refused
    if box.backend == "bubblewrap":
        assert not is_open_on_host(port)
        serve(box, port, cwd=other)
    else:
        assert is_open_on_host(port) and "taken on this machine" in refusal(box, port, cwd=other)

    assert f"taken by {started['id']}" in refusal(box, port)
    box.cli("read", started["id"], "--stop")
    assert "ConnectionRefusedError" in talk(box, port, "--session", "early")
    serve(box, port)
    assert talk(box, port, "--session", "early") == "A\nB\nbye\n"


@pytest.mark.slow
@pytest.mark.skipif(not socket.has_ipv6, reason="there is no IPv6")
def test_servers_reach_each_other_at_either_address_and_beside_a_proxy(make_box_with_proxy):
    box, first, second = make_box_with_proxy(), free_port(), free_port()
    with http_server(lambda _: "host's") as outside:
        box.configure({"sandbox.allowHosts": [f"localhost:{outside.port}", "localhost:80"]})
        assert "leads out" in refusal(box, outside.port)
        waiting = f"until curl -sf localhost:{second}/file; do sleep 0.1; done; sleep 99"
        early = box.call(
            "ctx_execute", {"language": "sh", "code": waiting.replace("curl", "curl --noproxy '*'"), "background": True}
        )
        box.write("file", "served")
        box.ok("shell", f"{sys.executable} -m http.server {second}", "--background", "--port", str(second))
        assert box.call("ctx_read", {"id": early["id"], "until": "served"})["matched"]
        assert box.ok("shell", f"curl -sS localhost:{second}/file localhost:{outside.port}") == "servedhost's"
        serve(box, first, host="::1")
        assert talk(box, first) == "A\nB\nbye\n"


@pytest.mark.slow
def test_only_a_listed_port_is_published_and_only_while_it_is_listed(bubblewrapped):
    box, port = bubblewrapped, free_port()
    box.write(".ctxbox.toml", f"sandbox.publishPorts = [{port}]")
    box.write("large", b"x" * (8 << 20))
    flags = "--background", "--ports", str(port), "--until", "Serving"
    server = f"{sys.executable} -m http.server {port}"
    assert "publishPorts" in box.ok("shell", server, *flags) and not is_open_on_host(port)

    assert box.at_a_terminal("y", "trust")[0]
    wait_until(lambda: is_open_on_host(port))
    link = http.client.HTTPConnection("localhost", port)
    link.request("GET", "/large")
    assert len(link.getresponse().read()) == 8 << 20
    link.close()
    with socket.socket() as elsewhere:
        assert elsewhere.connect_ex(("127.0.0.2", port)) != 0
    box.cli("jobs", "--stop", "run:1")
    assert not is_open_on_host(port)

    with socket.create_server(("127.0.0.1", port)):
        assert "taken on this machine" in refusal(box, port)
    assert "user's browser" in box.ok("shell", server, *flags) and is_open_on_host(port)
    box.cli("trust", "--revoke")
    wait_until(lambda: not is_open_on_host(port))


@pytest.mark.slow
def test_hints_name_the_job_that_has_the_port(make_box_with_proxy):
    box = make_box_with_proxy()
    private, declared, actual = free_port(), free_port(), free_port()
    holder = serve(box, private, ports=[])["id"]
    assert f"sandbox: {holder} listens on port {private}" in (hint := talk(box, private))
    assert f"ports=[{private}]" in hint
    assert f"ports=[{private}]" in box.run("shell", f"curl -s localhost:{private}").stdout
    own = f"import socket; s = socket.create_server(('', {private})); socket.create_connection(('localhost', {private})); 1/0"
    if box.backend == "bubblewrap":
        assert "sandbox:" not in box.run("python", own).stdout
    else:
        assert f"port {private} is taken by {holder}" in box.run("python", own).stdout

    mistaken = serve(box, actual, ports=[declared])
    assert f"it listens on {actual}" in mistaken["text"]
    assert f"{mistaken['id']} holds port {declared}, but doesn't listen" in talk(box, declared)


def test_a_backend_without_a_loopback_refuses_unless_the_network_is_open(without_interception):
    box, port = without_interception, free_port()
    assert "needs the bubblewrap backend" in refusal(box, port)
    box.configure({"sandbox.network": "allow"})
    assert "this machine's own" in serve(box, port)["text"]
    assert talk(box, port).startswith("A\nB\nbye\n")
    assert "taken on this machine" in refusal(box, port, cwd=box.write(box.root / "other/file").parent)


def test_bad_ports(box):
    assert ">= 1024" in refusal(box, 80)
    assert "Add `background`" in box.refused("shell", "true", "--ports", "4000")
    assert "give numbers" in box.run("shell", "true", "--background", "--ports", "web").stderr


@pytest.mark.parametrize("changes", ["record", "compare"])
def test_a_process_that_is_left_behind_gets_a_note(each_backend, changes):
    box = each_backend
    box.configure({"sandbox.changes": changes})
    done = box.run("shell", "echo out; sleep 99 &")
    assert done.stdout == "out\n" and "use `background`" in done.stderr
    for code in ("sleep 0.01 & wait", "sleep 99 &\nkill $!", "true && echo 'a & b' 2>&1"):
        assert not box.run("shell", code).stderr
    if changes == "record":
        assert not box.run("shell", "true &\nsleep 0.2").stderr
        assert "`background`" in box.run("python", "import subprocess as s; s.Popen(['sleep', '99'])").stderr


@pytest.mark.slow
def test_a_reply_outlives_its_server_and_a_reset_stays_one(make_box_with_proxy):
    box, port = make_box_with_proxy(), free_port()
    code = f"""import socket, struct
server = socket.create_server(("", {port})); print("ready")
link = server.accept()[0]; link.recv(1); link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)); link.close()
server.accept()[0].sendall(bytes(3_000_000))"""
    box.ok("python", code, "--background", "--ports", str(port), "--until", "ready")
    assert "run:1 holds port" in box.run("python", f"import socket; socket.create_server(('', {port}))").stdout
    link = f"import socket, time; link = socket.create_connection(('localhost', {port}))"
    assert "ConnectionResetError" in box.run("python", f"{link}; link.send(b'.'); link.recv(1)").stdout
    assert box.ok("python", f"{link}; time.sleep(0.5); print(len(link.makefile('rb').read()))") == "3000000"
