"""The grants whose tools only this suite installs, against loopback mocks."""

import json
import os
import sqlite3
from contextlib import closing
from urllib.parse import parse_qs

import pytest

from harness import http_server

GCLOUD_SETTINGS = """[core]
account = first
check_gce_metadata = false
disable_usage_reporting = true
[component_manager]
disable_update_check = true
[auth]
token_host = {url}/token
[api_endpoint_overrides]
cloudresourcemanager = {url}/
"""


@pytest.fixture
def box(make_box_with_proxy):
    box = make_box_with_proxy(all_in_home=True)
    box.env["PATH"] = f"{os.environ['TOOLCHAINS']}/conda/bin:{box.env['PATH']}"
    return box


def test_gcloud_acts_as_the_account_that_a_script_picks(box):
    def answer(request):
        refreshed = parse_qs(request.body.decode()).get("refresh_token", [""])[0]
        return json.dumps({"access_token": f"for-{refreshed}", "expires_in": 3600} if refreshed else {})

    box.which("gcloud")
    folder = box.write(box.home / ".config/gcloud/active_config", "default").parent
    with http_server(answer) as server, closing(sqlite3.connect(folder / "credentials.db")) as logins:
        box.write(folder / "configurations/config_default", GCLOUD_SETTINGS.format(url=server.url))
        logins.execute("create table credentials (account_id TEXT PRIMARY KEY, value BLOB)")
        for name in ("first", "second"):
            login = {"type": "authorized_user", "client_id": "a", "client_secret": "b"}
            login |= {"refresh_token": f"{name}-secret", "token_uri": f"{server.url}/token"}
            logins.execute("insert into credentials values (?, ?)", (name, json.dumps(login)))
        logins.commit()
        assert "ctxbox grant gcloud" in box.run("shell", "gcloud projects list").stdout
        assert box.at_a_terminal("y", "grant", "gcloud", "--host", f"localhost:{server.port}")[0]
        box.ok("shell", "gcloud projects list && gcloud projects list --account second")
    signed = [each.headers["Authorization"] for each in server.requests if each.command == "GET"]
    assert signed == ["Bearer for-first-secret", "Bearer for-second-secret"]
    assert len([*folder.iterdir()]) == 3
    assert box.command("grep", "-rl", "first-secret", box.data).stdout == ""


def test_cargo_sends_its_token_only_with_the_grant(box):
    def answer(request):
        if request.path == "/config.json":
            return json.dumps({"dl": server.url, "api": server.url})
        return json.dumps({"users": [{"id": 1, "login": "the-owner"}]})

    with http_server(answer) as server:
        settings = f'[registries.work]\nindex = "sparse+{server.url}/"\ncredential-provider = "cargo:token"\n'
        box.write(box.home / ".cargo/config.toml", settings)
        box.write(box.home / ".cargo/credentials.toml", '[registries.work]\ntoken = "a-made-up-token"\n')
        script = "cargo owner --registry work --list first"
        assert "ctxbox grant cargo" in box.run("shell", script).stdout and not server.requests
        assert box.at_a_terminal("y", "grant", "cargo")[0]
        assert "the-owner" in box.ok("shell", script)
    assert server.requests[-1].headers["Authorization"] == "a-made-up-token"
