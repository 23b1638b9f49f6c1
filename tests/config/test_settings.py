import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.config.schema import combine, parse_layer
from ctxboxd.project import parse_directory
from ctxboxd.support.errors import Refusal


def test_an_untrusted_project_can_only_tighten():
    user = parse_layer(b"maxTimeout = 5000\nruby.enabled = false", "user")
    project = parse_layer(
        b'maxTimeout = 9000\ndefaultTimeout = 10\nruby.enabled = true\nphp.enabled = false\nsandbox.mode = "none"\n'
        b'python.interpreter = "./mine"\nlimits.runningJobs = 1',
        "project",
    )
    settings, ignored = combine(user, project, trusted=False)
    assert (settings.max_timeout, settings.default_timeout, settings.sandbox.mode) == (5000, 10, "auto")
    assert not settings.ruby.enabled and not settings.php.enabled and settings.python.interpreter is None
    assert set(ignored) == {"maxTimeout", "ruby.enabled", "sandbox.mode", "python.interpreter", "limits.runningJobs"}
    settings, ignored = combine(user, project, trusted=True)
    assert (settings.max_timeout, settings.ruby.enabled, ignored) == (9000, True, ("limits.runningJobs",))


def test_a_broken_file_refuses_runs_until_it_is_fixed(box):
    for content, cause in [("[sandbox]\nnetwrok = 1", "netwrok"), ('maxTimeout = "x"', "maxTimeout"), ("= ", "line 1")]:
        box.write(box.data / "config.toml", content)
        refusal = box.refused("shell", "true")
        assert "config.toml" in refusal and cause in refusal
    assert box.cli("doctor").returncode == 1
    box.write(box.data / "config.toml", "\ufeffmaxTimeout = 5000\r\n".encode("utf-16-le"))
    assert box.ok("shell", "echo ok") == "ok"


@pytest.mark.slow
def test_working_directories(box):
    box.write("sub/a")
    (box.project / "out").symlink_to(box.home)
    box.configure({"workingDirectory": "pluginData:/state"})
    box.ok("shell", "echo kept > file")
    assert box.ok("shell", "cat file") == "kept"
    box.configure({"workingDirectory": "tmp:/a/b"})
    assert box.ok("shell", '[ "$PWD" = "$TMPDIR/a/b" ] && touch x && ls') == "x"
    for cwd in ("sub", "workspace:/sub", str(box.project / "sub")):
        assert box.call("ctx_execute", {"language": "sh", "code": "ls", "cwd": cwd})["text"] == "a\n"
    for cwd in ("..", "out", "/etc", "workspace:/../home", "file:///etc", "missing", "~"):
        assert cwd.rpartition("/")[2] in box.call_error("ctx_execute", {"language": "sh", "code": "ls", "cwd": cwd})
    box.configure({"workingDirectory": str(box.project)})
    assert "not allowed" in box.refused("shell", "true")


def test_the_workspace_is_the_editors_project_then_the_git_root(box):
    box.git_repository()
    below = box.write("a/b/c").parent
    assert box.ok("shell", "pwd", cwd=below) == str(box.project)
    assert box.ok("shell", "pwd", env={"CLAUDE_PROJECT_DIR": str(below)}) == str(below)


@given(st.lists(st.sampled_from(["..", ".", "/", "a", "tmp:", "workspace:", "\\", "~", "\0", "%2e"])).map("".join))
def test_no_directory_leads_out(text):
    try:
        directory = parse_directory(text)
    except Refusal:
        return
    assert ".." not in directory.relative.split("/") and not directory.relative.startswith("/")


@pytest.mark.parametrize("content", [b"\xff", b"sandbox = 1", b"[python]\nenabled = 'no'", b"a = " + b"[" * 5000])
def test_bad_content_names_its_file(content):
    with pytest.raises(Refusal, match="the-file"):
        parse_layer(content, "the-file")


def test_config_shows_where_each_setting_comes_from(box):
    box.configure({"replyBudget": 5000, "policy.deny": ["Bash(a)"]})
    box.write(".ctxbox.toml", 'maxTimeout = 9000\npolicy.deny = ["Bash(b)"]\nsandbox.network = "allow"')
    shown = json.loads(box.cli("config", "--json").stdout)
    found = {
        each["key"]: (each["value"], [file.rpartition("/")[2] for file in each["files"]]) for each in shown["settings"]
    }
    assert found["replyBudget"] == (5000, ["config.toml"]) and found["maxTimeout"] == (9000, [".ctxbox.toml"])
    assert found["policy.deny"] == (["Bash(a)", "Bash(b)"], ["config.toml", ".ctxbox.toml"])
    assert found["sandbox.network"] == ("deny", []) and "not in force: sandbox.network" in shown["text"]
    assert "Did you mean sandbox.network?" in box.cli("config", "sandbox.netwrok").stderr


@pytest.mark.slow
def test_config_sets_a_key_only_at_a_terminal(box):
    file = box.write(
        box.data / "config.toml", "# Mine\nsandbox.hideHome = false  # for now\n\n[limits]\nredirects = 3\n"
    )
    assert "in a terminal" in box.cli("config", "sandbox.network", "allow").stderr
    assert not box.at_a_terminal("n", "config", "sandbox.network", "allow")[0]
    for wrong in (["sandbox.network", "open"], ["policy.deny", "Bash(a"], ["replyBudget", "many"]):
        assert "Nothing was changed" in box.at_a_terminal("y", "config", *wrong)[1]
    for right in (
        ["sandbox.allowHosts", "a.test,b.test"],
        ["set", "replyBudget", "999"],
        ["limits.redirects", "--unset"],
    ):
        assert box.at_a_terminal("y", "config", *right)[0]
    assert box.at_a_terminal("y", "config", "sandbox.publishPorts=5173", "--project")[0]
    found = {each["key"]: each["value"] for each in json.loads(box.cli("config", "--json").stdout)["settings"]}
    keys = ("sandbox.allowHosts", "replyBudget", "limits.redirects", "sandbox.network", "sandbox.publishPorts")
    assert [found[key] for key in keys] == [["a.test", "b.test"], 999, 10, "deny", [5173]]
    assert "# Mine" in file.read_text() and "# for now" in file.read_text()
    for words, effect in (
        ("", "allow"),
        ("get maxTimeout", "allow"),
        ("a b", "deny"),
        ("a=b", "deny"),
        ("$X", "deny"),
        ("--unset a", "deny"),
    ):
        assert box.call("check", {"command": f"ctxbox config {words}"})["decision"] == effect
