"""allowHosts and grants, against loopback mocks."""

import json
import ssl

import pytest

from harness import http_server

CLIENTS = {
    "curl": ("shell", "curl -fsS URL"),
    "python": ("python", "import urllib.request; print(urllib.request.urlopen('URL').read().decode())"),
    "fetch": ("shell", """node -e "fetch('URL').then(async r => console.log(r.ok ? await r.text() : r.status.x.y))" """),
    "http": ("shell", """node -e "require('URL'.split(':')[0]).get('URL', r => r.statusCode == 200 ? r.pipe(process.stdout) : r.x.y)" """),
}  # fmt: skip


@pytest.fixture
def box(make_box):
    return make_box("bubblewrap", "ordinary")


def request(box, client, url):
    language, code = CLIENTS[client]
    return box.run(language, code.replace("URL", url))


def test_an_allowed_port_answers_and_its_neighbour_does_not(box):
    def answer(request):
        return f"{'a' * 40}\trefs/heads/main\n" if "info/refs" in request.path else "hello"

    with http_server(answer) as allowed, http_server(answer) as neighbour:
        assert (
            f'add "localhost:{allowed.port}" to sandbox.allowHosts'
            in request(box, "curl", allowed.url).stdout
        )
        box.configure({"sandbox.allowHosts": [f"localhost:{allowed.port}"]})
        for client in CLIENTS:
            assert request(box, client, f"http://localhost:{allowed.port}").stdout.strip() == "hello", client
            refused = request(box, client, neighbour.url)
            assert (
                refused.returncode and f'"localhost:{neighbour.port}" to sandbox.allowHosts' in refused.stdout
            )
        assert "refs/heads/main" in box.ok("shell", f"git ls-remote {allowed.url}/repo")
        assert box.run("shell", f"git ls-remote {neighbour.url}/repo").returncode
        assert "sandbox.allowHosts" in box.ok("shell", f"curl -s --noproxy '' {neighbour.url}")
        assert not neighbour.requests


def test_names_go_through_the_callers_own_proxy(box):
    with http_server(lambda request: f"{request.path} {request.body.decode()}") as upstream:
        box.env["http_proxy"] = f"http://me:pw@127.0.0.1:{upstream.port}"
        box.configure({"sandbox.allowHosts": ["docs.test"]})
        for client in CLIENTS:
            assert request(box, client, "http://docs.test/a").stdout.strip() == "http://docs.test/a", client
            assert 'add "other.test" to' in request(box, client, "http://other.test/").stdout
        assert (
            box.ok("shell", "curl -s -H 'Host: other.test' -d posted http://docs.test/")
            == "http://docs.test/ posted"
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


def test_tls_is_tunnelled(box):
    box.which("openssl")
    name = "-subj /CN=docs.localhost -addext subjectAltName=DNS:docs.localhost"
    box.sh(
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert {name}"
    )
    box.env |= dict.fromkeys(
        ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), str(box.project / "cert")
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(box.project / "cert", box.project / "key")
    with http_server(lambda _: "hello", tls=context) as server:
        box.configure({"sandbox.allowHosts": [f"docs.localhost:{server.port}"]})
        for client in CLIENTS:
            assert request(box, client, f"https://docs.localhost:{server.port}/").stdout.strip() == "hello", (
                client
            )


def kept_text(box):
    return "".join(
        path.read_text(errors="replace")
        for path in box.data.rglob("*")
        if path.is_file() and path.stat().st_size
    )


def test_gh_authenticates_only_with_its_grant(box):
    box.which("gh")
    token = "gho_madeUp0123456789"
    with http_server(lambda _: (200, {"Content-Type": "application/json"}, '{"login": "me"}')) as server:
        host = box.env["GH_HOST"] = f"127.0.0.1:{server.port}"
        box.write(box.home / ".config/gh/hosts.yml", f"{host}:\n  oauth_token: {token}\n  user: me\n")
        box.configure({"sandbox.allowHosts": [host]})
        script = f"gh api {server.url}/user --jq .login"
        without = box.run("shell", f"cat ~/.config/gh/hosts.yml; {script}")
        assert without.returncode and token not in without.stdout and "ctxbox grant gh" in without.stdout
        box.configure({"grants": ["gh"]})
        assert box.ok("shell", script) == "me"
        assert server.requests[-1].headers["Authorization"] == f"token {token}"
    assert (
        box.ok("shell", f'echo "$GH_ENTERPRISE_TOKEN"; cat ~/.config/gh/hosts.yml # {token}').count(
            "[masked]"
        )
        == 2
    )
    assert token not in kept_text(box)


def test_aws_authenticates_only_with_its_grant(box):
    box.which("aws")
    secret = "madeUpSecret0123456789"
    login = {"Version": 1, "AccessKeyId": "AKIAMADEUP", "SecretAccessKey": secret}
    # As with single sign-on, the login can only be had outside the sandbox.
    helper = box.write(
        box.home / "login", f"#!/bin/sh\ntouch ~/refreshed && echo '{json.dumps(login)}'\n", 0o755
    )
    box.write(box.home / ".aws/config", f"[default]\nregion = us-east-1\ncredential_process = {helper}\n")
    box.env["AWS_EC2_METADATA_DISABLED"] = "true"
    box.configure({"sandbox.env": ["AWS_EC2_METADATA_DISABLED"]})
    with http_server(lambda _: "<ListAllMyBucketsResult/>") as server:
        box.configure({"sandbox.allowHosts": [f"localhost:{server.port}"]})
        script = f"aws --endpoint-url {server.url} s3api list-buckets"
        assert "ctxbox grant aws" in box.run("shell", script).stdout and not server.requests
        box.configure({"grants": ["aws"]})
        box.ok("shell", script)
        assert "Credential=AKIAMADEUP/" in server.requests[0].headers["Authorization"]
    assert box.ok("shell", "echo $AWS_SECRET_ACCESS_KEY") == "[masked]" and secret not in kept_text(box)


def test_a_grant_opens_only_its_own_things_and_never_runs_the_projects_program(box):
    box.env |= {"MINE_TOKEN": "tamarind", "MINE_REGION": "north", "OTHER_TOKEN": "pelican"}
    box.write(box.home / ".ssh/known_hosts", "known\n")
    box.write(box.home / ".ssh/id_rsa", "private")
    box.write("bin/gh", f"#!/bin/sh\ntouch {box.home}/ran\n", 0o755)
    box.env["PATH"] = f"{box.project}/bin:{box.env['PATH']}"
    box.configure(
        {"grants": ["mine", "gh"], "grant.mine.env": ["MINE_*"], "grant.mine.files": ["~/.ssh/known_hosts"]}
    )
    reply = box.ok("shell", "echo $MINE_TOKEN $MINE_REGION $OTHER_TOKEN; cat ~/.ssh/* 2>/dev/null; true")
    assert reply == "[masked] north\nknown" and not (box.home / "ran").exists()
    box.configure({"grants": ["typo"]})
    assert "'typo' is not defined" in box.refused("shell", "true")


def test_package_grants_reach_the_registries_that_the_users_tools_name(box):
    box.which("npm")
    with http_server(lambda _: "file") as files:
        page = (
            200,
            {"Content-Type": "text/html"},
            f'<a href="{files.url}/pip-1.0.tar.gz">pip-1.0.tar.gz</a>',
        )
        with http_server(lambda _: page) as index, http_server(lambda _: "registry") as registry:
            box.env["PIP_INDEX_URL"] = index.url
            box.env["PIP_CONFIG_FILE"] = "/dev/null"
            box.write(box.home / ".npmrc", f"registry={registry.url}\nupdate-notifier=false\n")
            box.configure({"grants": ["pip", "npm"]})
            assert box.ok("shell", f"curl -s {files.url} {registry.url} # as pip would") == "fileregistry"
