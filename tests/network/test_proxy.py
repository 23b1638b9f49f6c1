"""allowHosts, against loopback mocks."""

import pytest

from harness import USER_WHO_SEES_OUR_PORTS, http_server

CLIENTS = {
    "curl": ("shell", "curl -fsS URL"),
    "python": ("python", "import urllib.request; print(urllib.request.urlopen('URL').read().decode())"),
    "fetch": ("shell", """node -e "fetch('URL').then(async r => console.log(r.ok ? await r.text() : r.status.x.y))" """),
    "http": ("shell", """node -e "require('URL'.split(':')[0]).get('URL', r => r.statusCode == 200 ? r.pipe(process.stdout) : r.x.y)" """),
}  # fmt: skip


@pytest.fixture
def box(make_box_with_proxy):
    return make_box_with_proxy()


def request(box, client, url):
    language, code = CLIENTS[client]
    return box.run(language, code.replace("URL", url))


def test_an_allowed_port_answers_and_its_neighbour_does_not(make_box_with_proxy):
    box = make_box_with_proxy(USER_WHO_SEES_OUR_PORTS)

    def answer(request):
        return f"{'a' * 40}\trefs/heads/main\n" if "info/refs" in request.path else "hello"

    with http_server(answer) as allowed, http_server(answer) as neighbour:
        assert f"`ctxbox allow host localhost:{allowed.port}`" in request(box, "curl", allowed.url).stdout
        box.configure({"sandbox.allowHosts": [f"localhost:{allowed.port}"]})
        for client in CLIENTS:
            assert request(box, client, f"http://localhost:{allowed.port}").stdout.strip() == "hello", client
            refused = request(box, client, neighbour.url)
            assert refused.returncode and f"allow host localhost:{neighbour.port}" in refused.stdout
        assert "refs/heads/main" in box.ok("shell", f"git ls-remote {allowed.url}/repo")
        assert box.run("shell", f"git ls-remote {neighbour.url}/repo").returncode
        assert "is not allowed" in box.ok("shell", f"curl -s --noproxy '' {neighbour.url}")
        assert not neighbour.requests


@pytest.mark.slow
def test_names_go_through_the_callers_own_proxy(box):
    with http_server(lambda request: f"{request.path} {request.body.decode()}") as upstream:
        box.env["http_proxy"] = f"http://me:pw@127.0.0.1:{upstream.port}"
        box.configure({"sandbox.allowHosts": ["docs.test"]})
        for client in CLIENTS:
            assert request(box, client, "http://docs.test/a").stdout.strip() == "http://docs.test/a", client
            assert "`ctxbox allow host other.test`" in request(box, client, "http://other.test/").stdout
        assert (
            box.ok("shell", "curl -s -H 'Host: other.test' -d posted http://docs.test/") == "http://docs.test/ posted"
        )
        smuggle = """
import os, socket
link = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])))
link.sendall(b"".join(b"GET http://%s.test/ HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n" % name for name in (b"docs", b"other")))
link.makefile("rb").read()
"""
        box.run("python", smuggle)
        assert {seen.headers["Host"] for seen in upstream.requests} == {"docs.test"}
        assert upstream.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cHc="


@pytest.mark.slow
def test_tls_is_tunnelled(box):
    context = box.certificate("docs.localhost")
    box.env |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), str(box.project / "cert"))
    with http_server(lambda _: "hello", tls=context) as server:
        box.configure({"sandbox.allowHosts": [f"docs.localhost:{server.port}"]})
        for client in CLIENTS:
            assert request(box, client, f"https://docs.localhost:{server.port}/").stdout.strip() == "hello", client
