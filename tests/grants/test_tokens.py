"""Tokens that jobs can use but never hold, with real clients against a forge on loopback."""

import base64
import gzip
import re
import socketserver

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.network.tokens import Token, echoes, stand_in_for, with_real_tokens
from ctxboxd.support.masking import StreamReplacer
from grants.forge import TOKEN, forge, serving
from harness import http_server

# What a job can find goes into the project, where no mask could hide it from the test.
LOOK_AROUND = 'env >seen; cat ~/.gitconfig ~/.netrc ~/.git-credentials ~/.config/gh/* "$TMPDIR"/../in/*/* "$TMPDIR"/../in/* >>seen 2>&1; true'
API = "https://api.example.test"


@pytest.fixture
def box(make_box_with_proxy):
    return make_box_with_proxy(all_in_home=True)


@pytest.fixture
def server(box):
    with forge(box) as server:
        yield server


@pytest.fixture
def own_grant(box, server):
    box.env["API_TOKEN"] = TOKEN
    hosts = ["api.example.test", f"localhost:{server.port}"]
    box.configure({"grants": ["api"], "grant.api.tokens": ["API_TOKEN"], "grant.api.hosts": hosts})
    box.configure({"sandbox.allowHosts": ["other.test"]})


def assert_never_held(box):
    box.ok("shell", LOOK_AROUND)
    spellings = [f"-e{text}" for text in (TOKEN, base64.b64encode(f"ada:{TOKEN}".encode()).decode()[:-4])]
    assert box.command("grep", "-rl", *spellings, box.project, box.data).stdout == ""


@pytest.mark.slow
def test_gh_and_git_clone_push_and_open_a_pull_request(box, server):
    box.which("gh")
    box.write(box.home / ".config/gh/hosts.yml", f"github.com:\n    user: ada\n    oauth_token: {TOKEN}\n")
    box.sh("git config --global credential.https://github.com.helper '!gh auth git-credential'")
    assert "stand-ins" in box.at_a_terminal("y", "grant", "gh")[1]
    script = """set -e; git clone -q https://github.com/ada/app.git 2>&1; cd app; git checkout -qb main
        git commit -qm one --allow-empty; git push -q origin main; git checkout -qb next
        head -c 3000000 /dev/urandom >large; git add large; git commit -qm two; git push -qu origin next; git fetch -q
        gh pr create --title t --body b --head next --base main 2>&1; gh api user --jq .login
        echo "${GH_TOKEN:0:4} ${#GH_TOKEN}" """
    assert box.ok("shell", script).endswith(f"https://github.com/ada/app/pull/1\nada\nghp_ {len(TOKEN)}")
    assert box.sh(f"git -C {server.folder}/ada/app.git log --format=%s next") == "two\none\n"
    assert_never_held(box)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["store", "netrc", "helper", "url", "header", "user", "default"])
def test_git_logs_in_wherever_the_user_keeps_the_token(box, server, where):
    basic = base64.b64encode(f"ada:{TOKEN}".encode()).decode()
    box.sh(
        {
            "store": f"git config --global credential.helper store; echo https://ada:{TOKEN}@github.com >~/.git-credentials",
            "user": f"git config --global credential.helper store; echo https://{TOKEN}:x@github.com >~/.git-credentials",
            "default": f"echo default login ada password {TOKEN} >~/.netrc",
            "netrc": f"echo machine github.com login ada password {TOKEN} >~/.netrc",
            "helper": f"""printf 'username=ada\\npassword={TOKEN}\\n' >~/vault; git init -q
                echo https://ada:stale@github.com >~/.git-credentials
                git config -f ~/work credential.helper '!cat ~/vault; :'
                git config --global includeIf.gitdir:~/code/.path ~/work""",
            "url": f"git config --global url.https://ada:{TOKEN}@github.com/.insteadOf https://github.com/",
            "header": f"git config --global http.https://github.com/.extraHeader 'Authorization: Basic {basic}'",
        }[where]
    )
    box.configure({"grants": ["git"], "sandbox.allowHosts": ["other.test"]})
    box.ok("shell", "git ls-remote https://github.com/ada/app.git")
    asking = "echo url=https://github.com | git credential fill >filled; . ./filled"
    box.ok(
        "shell", f'{asking}; curl -so echoed -u "$username:$password" https://github.com/echo https://other.test/echo'
    )
    assert TOKEN not in base64.b64decode(server.requests[-1].authorization[6:]).decode()
    assert_never_held(box)


@pytest.mark.slow
def test_curl_python_and_node_use_a_token_of_the_users_own_grant(box, server, own_grant):
    box.which("node")
    for url in (API, f"https://localhost:{server.port}"):
        box.write(
            "a.py",
            f"""import os, urllib.request as web
print(web.urlopen(web.Request('{url}', headers={{'X-Api-Key': os.environ['API_TOKEN']}})).status)""",
        )
        box.write(
            "a.js",
            f"""fetch('{url}', {{headers: {{authorization: 'Bearer ' + process.env.API_TOKEN}}}})
            .then(answer => console.log(answer.status))""",
        )
        curl = f"""curl -sw '%{{http_code}} %{{num_connects}}\\n' -H "Authorization: token $API_TOKEN" -o a {url} -o a {url}"""
        assert (
            box.ok("shell", f"{curl}; python3 a.py; node a.js 2>&1 | tail -1").split() == "200 1 200 0 200 200".split()
        )
    assert_never_held(box)


@pytest.mark.slow
def test_the_real_value_goes_nowhere_else_and_never_comes_back(box, server, own_grant):
    bearer = '-H "Authorization: Bearer $API_TOKEN"'
    elsewhere = [
        f"{bearer} https://other.test/",
        f"{bearer} -H 'Host: other.test' {API}/",
        f"{bearer} --request-target https://other.test/ {API}/",
        f"{bearer} --location-trusted {API}/redirect",
        f'-d "$API_TOKEN" -H "Idempotency-Key: $API_TOKEN" -b "a=$API_TOKEN" -A "$API_TOKEN" "{API}/?$API_TOKEN"',
    ]
    for arguments in elsewhere:
        box.ok("shell", f"curl -sS {arguments}")
        last = server.requests[-1]
        assert "ghp_" in f"{last.headers}" and TOKEN not in f"{last.path} {last.headers} {last.body}", arguments
    for arguments in (
        f"{bearer} {API}/echo",
        f"{bearer} --compressed {API}/echo-gzip",
        f'-u "ada:$API_TOKEN" {API}/echo',
    ):
        box.ok("shell", f"curl -fsSi {arguments} >>echoed")
        assert TOKEN in server.requests[-1].authorization or "Basic" in server.requests[-1].authorization
    assert base64.b64encode(TOKEN.encode())[4:-4] not in (box.project / "echoed").read_bytes()
    assert_never_held(box)


@pytest.mark.slow
def test_a_server_with_the_wrong_certificate_gets_nothing(box, server, own_grant):
    del box.env["SSL_CERT_FILE"]
    reply = box.run("shell", f'curl -fksS -H "Authorization: Bearer $API_TOKEN" {API}').stdout
    assert "api.example.test's certificate isn't trusted" in reply and not server.requests


@pytest.mark.slow
def test_a_client_that_needs_the_real_token_is_told_what_to_do(box, server, own_grant):
    script = f'curl -fsS --cacert {server.folder}/cert -H "Authorization: Bearer $API_TOKEN" {API}'
    for failing in (script, f'curl -fsS "{API}/?key=$API_TOKEN"'):
        assert "`ctxbox allow env API_TOKEN`" in box.run("shell", failing).stdout
    assert box.at_a_terminal("y", "allow", "env", "API_TOKEN")[0]
    assert "ada" in box.ok("shell", script)


@pytest.mark.slow
def test_a_repositorys_own_helper_and_a_scripts_are_still_asked(box):
    box.sh("git init -q; git config credential.https://a.test.helper \"!echo username=u; echo 'password=own'; :\"")
    box.configure({"grants": ["git"]})
    asking = (
        "echo url=https://{} | git -c 'credential.helper=!echo username=u; echo password=script; :' credential fill"
    )
    assert "password=own" in box.ok("shell", asking.format("a.test"))
    assert "password=script" in box.ok("shell", asking.format("b.test"))


@pytest.mark.slow
def test_abandoned_streams_early_answers_and_odd_servers(box):
    class Odd(socketserver.StreamRequestHandler):
        def handle(self):
            path = self.rfile.readline().split()[1]
            packed = gzip.compress(b"one") + gzip.compress(b"two")
            answers = {
                b"/quiet": b"1.1 200 OK\r\n\r\nevent",
                b"/early": b"1.1 413 Too large\r\nContent-Length: 0\r\n\r\n",
                b"/old": b"1.0 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s"
                % (len(packed), packed),
            }
            self.wfile.write(b"HTTP/" + answers[path])
            self.rfile.read()

    script = """import http.client, os
def connect(): return http.client.HTTPConnection('localhost', PORT, timeout=10)
def ask(to, path, body=None):
    to.request('POST', path, body, {'Authorization': os.environ['API_TOKEN']})
    return to.getresponse()
for _ in range(300):
    with ask(connect(), '/quiet') as stream: stream.read(5)
print(ask(connect(), '/early', bytes(20_000_000)).status)
one = connect()
print(ask(one, '/old').read(), ask(one, '/old').read())"""
    box.env["API_TOKEN"] = TOKEN
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Odd)) as server:
        port = server.server_address[1]
        box.configure({"grants": ["api"], "grant.api.tokens": ["API_TOKEN"], "grant.api.hosts": [f"localhost:{port}"]})
        assert box.ok("python", script.replace("PORT", str(port))) == "413\nb'onetwo' b'onetwo'"


@pytest.mark.slow
def test_plain_http_to_a_local_port_and_the_open_network(box):
    box.env["API_TOKEN"] = TOKEN
    with http_server(lambda request: request.headers["Authorization"]) as server:
        box.configure({"grant.api.tokens": ["API_TOKEN"], "grant.api.hosts": [f"localhost:{server.port}"]})
        assert "stand-ins for API_TOKEN" in box.at_a_terminal("y", "grant", "api")[1]
        for flags in ("", "--noproxy ''", "--noproxy '' --proxytunnel"):
            box.ok("shell", f'curl -fsS {flags} -H "Authorization: $API_TOKEN" {server.url} >>echoed')
            assert server.requests[-1].headers["Authorization"] == TOKEN
    assert_never_held(box)
    box.configure({"sandbox.network": "allow"})
    assert "Scripts will hold the token itself" in box.at_a_terminal("y", "grant", "api")[1]
    assert box.ok("shell", "echo $API_TOKEN | tee held") == "[masked]" and TOKEN in box.sh("cat held")


@given(
    st.sampled_from(["", "ghp_", "github_pat_", "glpat-", "sk-ant-api03-"]), st.from_regex(r"\A[A-Za-z0-9]{20,60}\Z")
)
def test_a_stand_in_has_the_tokens_shape_and_nothing_of_its_secret(start, secret):
    stand_in = stand_in_for(start + secret)
    assert re.fullmatch(rf"{start}[A-Za-z0-9]{{{len(secret)}}}", stand_in) and secret[-12:] not in stand_in


@pytest.mark.parametrize("password", ["correct-horse-battery-staple", "hunter2", "my_secret pass/word:1"])
def test_a_passwords_stand_in_gives_none_of_it_away(password):
    stand_in = stand_in_for(password)
    assert stand_in.isalnum() and len(stand_in) >= 12 and password[:3] not in stand_in[:3]


def test_a_token_never_crosses_a_network_in_the_clear_unless_its_port_is_named():
    token = Token("a", "b", allowed_hosts(["a.example", "b.example:8080", "localhost"]))
    places = [("a.example", 80), ("b.example", 8080), ("localhost", 1), ("c.example", 8080)]
    assert [token.is_for(*place, is_encrypted=False) for place in places] == [False, True, True, False]


def test_a_password_cannot_add_a_header():
    headers = [(b"Authorization", b"Bearer stand-in")]
    assert [*with_real_tokens(headers, [Token("stand-in", "a\r\nOther: 1", ())])] == headers


@given(st.binary(max_size=50), st.integers(1, 60))
def test_an_echo_is_masked_however_it_is_cut_and_keeps_its_length(before, size):
    real = TOKEN.encode()
    answer = before + real + base64.b64encode(before + real)
    masks = StreamReplacer(echoes(real, stand_in_for(TOKEN).encode()))
    masked = b"".join(masks.feed(answer[at : at + size]) for at in range(0, len(answer), size)) + masks.flush()
    assert len(masked) == len(answer) and real not in masked
    assert real[6:-6] not in base64.b64decode(masked[len(before + real) :].replace(b"_", b"/"))
