"""Which destinations a project's remotes name, and how settings add to a grant."""

import os
import subprocess

import pytest

from ctxboxd.config.schema import BadConfigFile, parse_layer, to_settings
from ctxboxd.git_relay.remotes import remote_destinations
from ctxboxd.git_relay.ssh_command import parse_request
from ctxboxd.grants.presets import PRESETS
from ctxboxd.grants.ssh import destination_of, parse_destination
from ctxboxd.project import Caller


@pytest.mark.parametrize(
    ("url", "expected"),
    {
        "git@example.test:team/app.git": "git@example.test",
        "Work_alias:app": "Work_alias",
        "ssh://me@example.test:2222/~/app": "me@example.test:2222",
        "git+ssh://me%40corp@example.test/app": "me@corp@example.test",
        "ssh://git@[::1]:22/app": "git@[::1]:22",
        "git@[::1]:app": "git@[::1]",
        "[git@::1]:app": "git@[::1]",
        "[git@example.test:2222]:My%20Project/app": "git@example.test:2222",
    }.items(),
)
def test_an_address_names_the_destination_that_git_asks_for(url, expected, tmp_path):
    (stub := tmp_path / "ssh").write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" > {tmp_path}/arguments\n")
    stub.chmod(0o755)
    subprocess.run(["git", "ls-remote", url], env={**os.environ, "GIT_SSH_COMMAND": str(stub)}, capture_output=True)
    asked = parse_request((tmp_path / "arguments").read_text().splitlines())
    assert str(destination_of(url)) == str(asked.destination) == expected


@pytest.mark.parametrize("url", ["https://a.test/b", "../a", "./a:b", "ext::a", "-oX=y:a", "*.test:a", "a$(b)@c:d", ""])
def test_other_addresses_name_none(url):
    assert destination_of(url) is None


def test_a_wildcard_covers_subdomains_for_the_same_user_and_port():
    asked = ("git@a.corp.test", "git@corp.test", "root@a.corp.test", "git@a.corp.test:23")
    granted = parse_destination("git@*.corp.test")
    assert [granted.covers(parse_destination(each)) for each in asked] == [True, False, False, False]


def test_remotes_are_found_as_git_rewrites_them_and_in_submodules(tmp_path):
    script = """git init -q app; cd app; git init -q library; git -C library remote add origin git@nested:library
        git config --global url.git@pushed:.pushInsteadOf https://forge.test/; git config url.git@short:.insteadOf s:
        git remote add origin https://forge.test/app; git remote add short s:app
        git remote add split https://other.test/app; git remote set-url --push split ssh://me@split:2/app
        git config -f .gitmodules submodule.a.url git@module:a; git config -f .gitmodules submodule.a.path library"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    found = remote_destinations(f"{tmp_path}/app", Caller(cwd="/", env={"HOME": str(tmp_path)}))
    assert found == ["git@pushed", "git@short", "me@split:2", "git@module", "git@nested"]


def grants_of(text):
    return to_settings(parse_layer(text.encode(), "config.toml")).known_grants


def test_a_section_extends_a_preset_unless_it_has_env_or_files():
    preset = PRESETS["gh"]
    extended = grants_of("[grant.gh]\nhosts = ['a.test']\ntokens = ['A']")["gh"]
    assert extended == preset._replace(hosts=(*preset.hosts, "a.test"), tokens=(*preset.tokens, "A"))
    assert grants_of("[grant.gh]\nenv = []\nhosts = ['a.test']")["gh"].hosts == ("a.test",)
    assert grants_of("[grant.ssh]\nhosts = ['me@a.test:2']")["ssh"].is_relayed
    assert not grants_of("[grant.ssh]\nfiles = ['~/.ssh']")["ssh"].is_relayed
    for wrong in ("[grant.gh]\nhosts = ['me@a.test']", "[grant.ssh]\nhosts = ['-a']", "[grant.a]\ntokens = ['A*']"):
        with pytest.raises(BadConfigFile, match=r"hosts|tokens"):
            grants_of(wrong)
