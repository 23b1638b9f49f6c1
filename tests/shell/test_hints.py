"""The lines that ctxbox adds to a shell's command: there when it was blocked, and absent when it wasn't."""

import json
import socket

import pytest

from harness import http_server, wait_until
from history.trees import needs_the_record


@pytest.fixture
def box(make_box):
    return make_box("bubblewrap", "ordinary", all_in_home=True)


def test_a_block_is_named_though_the_exit_code_is_lost(box):
    box.write(box.home / "notes/todo.txt")
    box.stub("install-it", "echo 'npm error code ENOTCACHED' >&2; exit 1")
    box.write("tool.py", "open(__import__('os').path.expanduser('~/no' + 'tes/todo.txt'))")
    for command, remedy in {
        "install-it 2>&1 | tail -3": "ctxbox grant npm",
        'install-it; echo "exit: $?"': "ctxbox grant npm",
        "python3 tool.py 2>&1 | tail -1": f"ctxbox allow read {box.home}/notes",
    }.items():
        done = box.shell(command)
        assert done.returncode == 0 and remedy in done.stderr, command


@needs_the_record
def test_a_denied_write_is_named_when_the_error_has_no_path(box):
    box.write(box.root / "shared/kept")
    box.write("tool.sh", f"touch {box.root}/shared/new 2>/dev/null || {{ echo Permission denied; exit 1; }}")
    assert f"`ctxbox allow write {box.root}/shared" in box.shell("sh tool.sh").stderr


def test_errors_in_what_is_only_shown_get_no_hint(box):
    secret = box.write(box.home / "notes/todo.txt")
    box.write("ci.log", f"npm error code ENOTCACHED\nBad system call\nError: can't open {secret}\n")
    for command in ("cat ci.log", "grep -h 'a|b\\|.' ci.log 2>&1 | tail -5", "cat ci.log missing"):
        assert "ctxbox: " not in box.command("sh", "-c", 'ctxbox shell -c "$0" 2>&1', command).stdout
    assert "ctxbox allow read" in box.shell("cat ci.log ~/notes/todo.txt 2>&1 | tail").stderr


@pytest.mark.slow
def test_a_closed_port_is_named_when_curl_is_silent(box):
    with http_server(lambda _: "served") as server:
        for command in ('curl -s "$URL"', f"curl -s {server.url} | head"):
            assert f"`ctxbox allow host localhost:{server.port}`" in box.shell(command, env={"URL": server.url}).stderr


@pytest.mark.slow
def test_advice_on_another_shells_server_suits_a_shell(box):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    box.shell_ok(f"python3 -m http.server {port} --bind 127.0.0.1 >/dev/null 2>&1 &")
    wait_until(lambda: box.shell(f"curl -s localhost:{port}").returncode == 0)
    hint = box.shell(f"curl -s localhost:{port}", env={"CTXBOX_CONVERSATION": "another"}).stderr
    assert f"shell:1 listens on port {port}" in hint and "sandbox.publishPorts" in hint and "background" not in hint


@pytest.mark.slow
def test_what_is_left_running_isnt_blamed_when_a_command_removes_its_log(box):
    box.git_repository()
    box.shell_ok("(echo started; until [ -e /tmp/go ]; do sleep 0.02; done) > server.log &")
    wait_until(lambda: box.sh("cat server.log"))
    box.shell("rm server.log; touch /tmp/go")
    wait_until(lambda: not json.loads(box.cli("jobs", "--json").stdout)["jobs"])
    assert box.shell_ok("true") == ""


@needs_the_record
def test_a_new_mode_for_gits_objects_is_no_loss(box):
    box.git_repository()
    box.shell_ok("chmod -R u+w .")
    assert "of git's objects" in box.shell("find .git/objects -type f -delete").stderr


@pytest.mark.slow
def test_landlock_warns_of_a_grant_that_would_stop_every_command(without_interception):
    box = without_interception
    box.stub("gh", "echo 'To get started, run gh auth login' >&2; exit 4")
    assert "`ctxbox grant gh`, but that would stop every run" in box.shell("gh pr list").stderr
    box.configure({"grants": ["gh"]})
    assert "--revoke" in box.shell("true").stderr
    box.configure({"grants": [], "sandbox.network": "allow"})
    assert "`ctxbox grant gh`\n" in box.shell("gh pr list").stderr
