"""Logins under a grant, with the real tools against loopback mocks."""

import base64
import json
import re
import time

import pytest

from ctxboxd.grants.grant import Login, UserTools
from ctxboxd.grants.presets import PRESETS
from ctxboxd.support.masking import secret_values
from harness import http_server


@pytest.fixture
def box(make_box):
    return make_box("bubblewrap", "ordinary")


def kept_text(box):
    return "".join(
        path.read_text(errors="replace") for path in box.data.rglob("*") if path.is_file() and path.stat().st_size
    )


@pytest.mark.slow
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
        box.ok("shell", f'echo "$GH_ENTERPRISE_TOKEN"; cat $GH_CONFIG_DIR/hosts.yml # {token}').count("[masked]") == 2
    )
    assert token not in kept_text(box)


@pytest.mark.slow
def test_aws_authenticates_only_with_its_grant(box):
    box.which("aws")
    secret = "madeUpSecret0123456789"
    login = {"Version": 1, "AccessKeyId": "AKIAMADEUP", "SecretAccessKey": secret}
    # As with single sign-on, the login can only be had outside the sandbox.
    helper = box.write(box.home / "login", f"#!/bin/sh\ntouch ~/refreshed && echo '{json.dumps(login)}'\n", 0o755)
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
    assert "[masked]" in box.ok("shell", "aws configure export-credentials") and secret not in kept_text(box)


def test_a_grant_opens_only_its_own_things_and_never_runs_the_projects_program(box):
    box.env |= {"MINE_TOKEN": "tamarind", "MINE_REGION": "north", "OTHER_TOKEN": "pelican"}
    box.write(box.home / ".ssh/known_hosts", "known\n")
    box.write(box.home / ".ssh/id_rsa", "private")
    box.write("bin/gh", f"#!/bin/sh\ntouch {box.home}/ran\n", 0o755)
    box.env["PATH"] = f"{box.project}/bin:{box.env['PATH']}"
    box.configure({"grants": ["mine", "gh"], "grant.mine.env": ["MINE_*"], "grant.mine.files": ["~/.ssh/known_hosts"]})
    reply = box.ok("shell", "echo $MINE_TOKEN $MINE_REGION $OTHER_TOKEN; cat ~/.ssh/* 2>/dev/null; true")
    assert reply == "[masked] north\nknown" and not (box.home / "ran").exists()
    box.configure({"grants": ["typo"]})
    assert "'typo' is not defined" in box.refused("shell", "true")


@pytest.mark.slow
def test_each_aws_profile_signs_as_it_does_outside(box):
    def answer(request):
        if b"AssumeRole" not in request.body:
            return "<ListAllMyBucketsResult/>"
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        keys = (
            f"<AccessKeyId>ROLEOF{signer(request)}MADEUP00</AccessKeyId><SecretAccessKey>roleSecret</SecretAccessKey>"
        )
        login = (
            f"<Credentials>{keys}<SessionToken>roleToken</SessionToken><Expiration>{expiry}</Expiration></Credentials>"
        )
        return f"<AssumeRoleResponse><AssumeRoleResult>{login}</AssumeRoleResult></AssumeRoleResponse>"

    def signer(request):
        return re.search(r"Credential=(\w+)", request.headers["Authorization"])[1]

    program = box.which("aws")
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = madeUpSecret\n"
    box.write(box.home / ".aws/credentials", keys.format("default", "USUAL") + keys.format("staging", "STAGING"))
    role = "[profile admin]\nrole_arn = arn:aws:iam::123456789012:role/admin\nsource_profile = staging\n"
    box.write(box.home / ".aws/config", f"[default]\nregion = us-east-1\ns3 =\n  addressing_style = path\n{role}")
    with http_server(answer) as server:
        # Older versions take the endpoint only as a flag. Whatever misses it goes to the mock too, as a proxy.
        box.stub("aws", f'exec {program} --endpoint-url {server.url} "$@"')
        box.env |= {"AWS_EC2_METADATA_DISABLED": "true", "https_proxy": server.url}
        box.configure({"sandbox.allowHosts": [f"localhost:{server.port}"], "grants": ["aws"]})
        for profile, key in (("default", "USUAL"), ("staging", "STAGING"), ("admin", "ROLEOFSTAGINGMADEUP00")):
            box.ok("shell", f"AWS_PROFILE={profile} aws s3api list-buckets")
            assert signer(server.requests[-1]) == key


def login_with(grant, files, env=None, answer=""):
    def read(*entries):
        return "\n".join(files.get(entry, "") for entry in entries)

    user = UserTools(env or {}, "/home", lambda *_, **__: answer, read)
    return PRESETS[grant].login(user), PRESETS[grant].discover_hosts and PRESETS[grant].discover_hosts(user)


def test_no_aws_secret_is_copied_and_a_file_that_was_not_read_is_not_replaced():
    keys = json.dumps({"AccessKeyId": "FETCHED", "SecretAccessKey": "fetchedSecret"})
    stored = (
        "[default]\ncredential_process = vault\n[other]\naws_access_key_id = A\naws_secret_access_key = storedSecret\n"
    )
    login, _ = login_with("aws", {"~/.aws/credentials": stored}, answer=keys)
    [copy] = login.files.values()
    assert not re.search("vault|storedSecret|fetchedSecret", copy) and copy.count("credential_process = sh") == 2
    assert {"storedSecret", "fetchedSecret"} <= set(secret_values(login.env))
    assert login_with("aws", {"~/.aws/credentials": stored}, {"AWS_CONFIG_FILE": "/project/aws"}, keys)[0] == Login()


def test_one_gh_hosts_token_is_never_sent_to_another():
    stored = {"~/.config/gh/hosts.yml": "a.test:\n  oauth_token: tokenOfA\nb.test:\n  user: me\n"}
    login, hosts = login_with("gh", stored, {"GH_HOST": "a.test"}, "tokenOfA")
    assert "GH_ENTERPRISE_TOKEN" not in login.env and "b.test" in hosts
    login, hosts = login_with("gh", stored, {"GH_HOST": "b.test"}, "fromTheKeyring")
    assert login.env == {"GH_ENTERPRISE_TOKEN": "fromTheKeyring"} and "a.test" not in hosts


@pytest.mark.slow
def test_gh_gets_the_variable_that_its_host_reads(box):
    box.write(box.home / ".config/gh/hosts.yml", "acme.ghe.com:\n  oauth_token: gho_madeUp0123456789\n  user: me\n")
    box.which("gh")
    succeeded, question = box.at_a_terminal("y", "grant", "gh")
    assert succeeded and "*.acme.ghe.com" in question and "productionresultssa7.blob.core.windows.net" in question
    assert box.ok("shell", 'echo "$GH_TOKEN,${GH_ENTERPRISE_TOKEN-}"') == "[masked],"


@pytest.mark.slow
def test_git_logs_in_from_its_store_without_writing_it(box):
    def answer(request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'me:madeUpPassword').decode()}":
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, ""
        return f"{'a' * 40}\trefs/heads/main\n" if "info/refs" in request.path else "ref: refs/heads/main\n"

    with http_server(answer) as server:
        box.sh("git config --global credential.helper store")
        box.write(box.home / ".git-credentials", f"http://me:madeUpPassword@127.0.0.1%3a{server.port}\n")
        box.configure({"grants": ["git"]})
        reply = box.ok("shell", f"git ls-remote {server.url}/repo 2>&1")
        assert "refs/heads/main" in reply and "lock" not in reply
    box.write(box.home / ".git-credentials", "https://me:first@a.test\nhttps://bot:second@a.test/repo\n")
    asking = "echo url=https://a.test/repo | git -c credential.useHttpPath=true credential fill"
    assert "username=bot" in box.ok("shell", asking)


@pytest.mark.slow
def test_kubectl_logs_in_through_its_exec_plugin(box):
    box.which("kubectl")
    login = {"apiVersion": (version := "client.authentication.k8s.io/v1beta1"), "kind": "ExecCredential"}
    token = box.write(box.home / ".kube/token.json", json.dumps(login | {"status": {"token": "madeUpToken"}}))
    box.stub("cluster-login", f"cat {token}")
    with http_server(lambda _: "healthy", tls=box.certificate("localhost")) as server:
        cluster = {"server": f"https://localhost:{server.port}", "certificate-authority": str(box.project / "cert")}
        settings = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"exec": {"apiVersion": version, "command": "cluster-login"}}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        box.write(box.home / ".kube/config", json.dumps(settings))
        script = "kubectl get --raw /healthz"
        assert "ctxbox grant kubectl" in box.run("shell", script).stdout and not server.requests
        box.configure({"grants": ["kubectl"]})
        assert box.ok("shell", script) == "healthy"
        assert server.requests[-1].headers["Authorization"] == "Bearer madeUpToken"


@pytest.mark.slow
def test_a_grant_for_every_project(box):
    (other := box.root / "other").mkdir()
    box.env["MINE_REGION"] = "north"
    box.configure({"grant.mine.env": ["MINE_*"]})
    assert box.cli("grant", "mine", "--user").returncode == 1
    assert "in any project" in box.at_a_terminal("y", "grant", "mine", "--user")[1]
    assert box.ok("shell", "echo $MINE_REGION", cwd=other) == "north"
    assert "ctxbox grant mine --user --revoke" in box.cli("grant", "mine", "--revoke").stdout
    box.cli("grant", "mine", "--user", "--revoke")
    assert box.ok("shell", "echo $MINE_REGION", cwd=other) == ""
    assert "is not a host" in box.cli("grant", "mine", "--host", "https://a.test/").stderr
