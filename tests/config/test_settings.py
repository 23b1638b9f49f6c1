import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.config.layers import combine, parse_layer
from ctxboxd.project.workspace import parse_directory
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
    assert set(ignored) == {
        "maxTimeout",
        "ruby.enabled",
        "sandbox.mode",
        "python.interpreter",
        "limits.runningJobs",
    }
    settings, ignored = combine(user, project, trusted=True)
    assert (settings.max_timeout, settings.ruby.enabled, ignored) == (9000, True, ("limits.runningJobs",))


def test_a_broken_file_refuses_runs_until_it_is_fixed(box):
    for content, cause in [
        ("[sandbox]\nnetwrok = 1", "netwrok"),
        ('maxTimeout = "x"', "maxTimeout"),
        ("= ", "line 1"),
    ]:
        box.write(box.data / "config.toml", content)
        refusal = box.refused("shell", "true")
        assert "config.toml" in refusal and cause in refusal
    assert box.cli("doctor").returncode == 1
    box.write(box.data / "config.toml", "\ufeffmaxTimeout = 5000\r\n".encode("utf-16-le"))
    assert box.ok("shell", "echo ok") == "ok"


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
        assert cwd.rpartition("/")[2] in box.call_error(
            "ctx_execute", {"language": "sh", "code": "ls", "cwd": cwd}
        )
    box.configure({"workingDirectory": str(box.project)})
    assert "not allowed" in box.refused("shell", "true")


def test_the_workspace_is_the_editors_project_then_the_git_root(box):
    box.git_repository()
    below = box.write("a/b/c").parent
    assert box.ok("shell", "pwd", cwd=below) == str(box.project)
    assert box.ok("shell", "pwd", env={"CLAUDE_PROJECT_DIR": str(below)}) == str(below)


@given(
    st.lists(st.sampled_from(["..", ".", "/", "a", "tmp:", "workspace:", "\\", "~", "\0", "%2e"])).map(
        "".join
    )
)
def test_no_directory_leads_out(text):
    try:
        directory = parse_directory(text)
    except Refusal:
        return
    assert ".." not in directory.relative.split("/") and not directory.relative.startswith("/")


@pytest.mark.parametrize(
    "content", [b"\xff", b"sandbox = 1", b"[python]\nenabled = 'no'", b"a = " + b"[" * 5000]
)
def test_bad_content_names_its_file(content):
    with pytest.raises(Refusal, match="the-file"):
        parse_layer(content, "the-file")
