"""A first install with each real package manager, against registries on loopback."""

import re
import shlex
import sys

import pytest

from ctxboxd.grants.grant import UserTools
from ctxboxd.grants.presets import PRESETS
from registry import registry


@pytest.fixture
def box(make_box_with_proxy):
    box = make_box_with_proxy()
    box.write("package.json", "{}")
    return box


# For each tool: its grant, the user's settings, and the command that installs.
TOOLS = {
    "pip": ("pip", {".config/pip/pip.conf": "[global]\nindex-url = URL/simple\n"}, "pip install --retries 1 first"),
    "uv": ("pip", {".config/uv/uv.toml": '[[index]]\nurl = "URL/simple"\ndefault = true\n'}, "uv pip install first"),
    "npm": ("npm", {".npmrc": "registry=URL\n"}, "npm install --no-audit --fetch-retries 0 first"),
    "yarn": ("npm", {".yarnrc": 'registry "URL"\n'}, "yarn add --network-timeout 3000 first"),
    "go": ("go", {".config/go/env": "GOPROXY=URL\nGOSUMDB=off\n"}, "go mod download tiny.test/first@v1.0.0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_a_first_install_names_the_commands_that_make_it_work(box, tool):
    grant, settings, command = TOOLS[tool]
    box.which(tool)
    # A grant must not depend on what the script says.
    box.write("Makefile", f"deps:\n\t@{command}\n")
    if grant == "pip":
        box.sh(f"{sys.executable} -m venv {'' if tool == 'pip' else '--without-pip'} .venv")
    with registry() as (index, files):
        for name, text in settings.items():
            box.write(box.home / name, text.replace("URL", index.url))
        named = []
        while (done := box.run("shell", "make deps")).returncode and len(named) < 3:
            [advice] = set(re.findall(r"(?m)^sandbox: .*`ctxbox (grant .*)`", done.stdout)) or pytest.fail(done.stdout)
            asked = len(index.requests)
            succeeded, question = box.at_a_terminal("y", *shlex.split(advice))
            assert succeeded and f"127.0.0.1:{index.port}" in question and len(index.requests) == asked
            named.append(advice)
    for_files = [] if tool == "go" else [f"grant {grant} --host localhost:{files.port}"]
    assert named == [f"grant {grant}", *for_files] and done.returncode == 0 and "sandbox:" not in done.stdout


@pytest.mark.slow
def test_the_default_index_is_learnt_with_no_pip_on_path(box):
    box.hide_programs("pip", "pip3", "uv")
    box.env["PIP_CONFIG_FILE"] = "/dev/null"
    assert "hosts: pypi.org" in box.at_a_terminal("n", "grant", "pip")[1]


@pytest.mark.parametrize(
    ("grant", "file", "text", "answer", "hosts"),
    [
        ("npm", "~/.npmrc", "@a:registry=https://${HOST}/x\n; registry=https://old.test\nproxy=http://p.test", "", ["set.test"]),
        ("npm", "~/.npmrc", "registry=https://jo@corp.test:P@ss@art.test/", "", ["art.test"]),
        ("pip", "~/.config/uv/uv.toml", 'publish-url = "https://up.test"\nindex-url = "https://a.test:8/"', "", ["a.test:8"]),
        ("go", "", "", "a.test,https://b.test/x|direct\nsum.test+key\ngit.test/team,*.wild\n", ["a.test", "b.test", "sum.test", "git.test"]),
    ],
)  # fmt: skip
def test_hosts_are_read_from_settings_as_people_write_them(grant, file, text, answer, hosts):
    user = UserTools(
        {"HOST": "set.test"}, "/home", lambda *_, **__: answer, lambda *files: text if file in files else ""
    )
    assert PRESETS[grant].discover_hosts(user) == hosts


def test_one_ecosystems_grant_leaves_the_others_offline(box):
    box.configure({"grants": ["cargo"]})
    assert box.ok("shell", "echo $npm_config_offline $GOPROXY ${CARGO_NET_OFFLINE-online}") == "true off online"


def test_a_refused_host_is_named_though_the_settings_name_none(box):
    box.configure({"grants": ["cargo"]})
    script = "curl -s https://index.test/; echo 'error: failed to get `first` as a dependency'; exit 101"
    assert "`ctxbox grant cargo --host index.test`" in box.run("shell", script).stdout


def test_landlock_without_interception_stays_offline_under_a_package_grant_and_says_why(without_interception):
    box = without_interception
    box.which("go")
    box.configure({"grants": ["go"]})
    assert box.ok("shell", "echo fine").startswith("fine")
    reply = box.run("shell", "go mod download tiny.test/first@v1.0.0").stdout
    assert "landlock can't open single hosts" in reply and "install bubblewrap" in reply


def test_without_its_grant_a_tool_reads_its_settings_but_no_login(each_backend):
    box, settings = each_backend, "[global]\nindex-url = https://a.test/simple\n"
    for name in ("pip.conf", "pip.conf.bak"):
        box.write(box.home / ".config/pip" / name, f"{settings}extra-index-url = https://jo:a-secret@b.test\n")
    reply = box.run("shell", 'cat "${PIP_CONFIG_FILE-$HOME/.config/pip/pip.conf}" ~/.config/pip/*').stdout
    assert "https://a.test/simple" in reply and "a-secret" not in reply


@pytest.mark.slow
def test_asking_the_tools_for_their_hosts_writes_nothing_in_home(box):
    before = set(box.home.rglob("*"))
    for grant, program in {"composer": "composer", "npm": "npm", "bundler": "gem", "pip": "pip"}.items():
        box.which(program)
        assert re.search(r"hosts: \w", box.at_a_terminal("n", "grant", grant)[1]), grant
    assert set(box.home.rglob("*")) == before
