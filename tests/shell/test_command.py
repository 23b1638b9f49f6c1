"""One command of `ctxbox shell`: what passes through, what is confined, and what the history has of it."""

import hashlib
import json
import os
import signal
import subprocess

import pytest

from harness import CTXBOX, http_server, processes_with, unique_seconds, wait_until
from history.trees import needs_the_record


def test_it_acts_as_bash_does_and_is_confined(confined):
    box = confined
    secret = box.write(box.home / "notes/secret.txt", "hunter2")
    done = box.cli("shell", "-c", 'tr a-z A-Z; echo "$0 $1" >&2; umask; exit 7', "name", "one", input="piped\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, f"PIPED\n{box.sh('umask')}", "name one\n")

    done = box.shell(f"cat {secret}")
    assert done.returncode == 1 and not done.stdout and f"ctxbox allow read {secret.parent}" in done.stderr
    assert box.shell(f"echo x > {box.root}/outside").returncode == 1 and not (box.root / "outside").exists()


def test_it_gets_the_callers_variables_but_no_secret(box):
    box.configure({"grant.mine.env": ["HARMLESS_LOOKING"]})
    passed = {"MY_MODE": "a b\nc", "TOKENIZERS_PARALLELISM": "false", "NODE_OPTIONS": "--trace-warnings"}
    passed |= {"GITHUB_SHA": "9f" * 20, "AWS_REGION": "eu-west-1", "XDG_SESSION_TYPE": "tty"}
    secrets = {"API_KEY": "abcdef12", "MYSQL_PWD": "letmein", "DATABASE_URL": "postgres://me:letmein@db/app"}
    secrets |= {"MINE": "ghp_" + "aB3" * 12, "SERVICE": "9f" * 16, "OTHER": "x7Kq2Lm9Zp4Rt8Vw1Yb6Nc3Hd5"}
    secrets |= {"HARMLESS_LOOKING": "plain", "SLACK_WEBHOOK_URL": "https://hooks.example/T0/B0"}
    listing = box.shell_ok("env -0", env=passed | secrets)
    seen = dict(item.split("=", 1) for item in listing.split("\0") if item)
    assert passed.items() <= seen.items() and not seen.keys() & {*secrets, "PYTHONUNBUFFERED"}
    assert box.shell_ok("echo ${MY_MODE-gone}") == "gone"
    assert "ctxbox allow env API_KEY" in box.shell('echo "$API_KEY"', env=secrets).stderr


def test_a_variable_that_is_withdrawn_is_nowhere_in_the_sandbox(bubblewrapped):
    box, env = bubblewrapped, {"MY_TOKEN": "abcdefgh"}
    box.configure({"sandbox.env": ["MY_TOKEN"]})
    box.shell_ok('test -n "$MY_TOKEN"', env=env)
    box.configure({"sandbox.env": []})
    listing = box.shell("cat /proc/[0-9]*/environ", env=env).stdout
    assert "PATH=" in listing and "MY_TOKEN" not in listing


def test_bytes_pass_whole_and_in_order(box):
    data = os.urandom(3 << 20)
    word = os.fsdecode(b"caf\xe9")
    argv = [CTXBOX, "shell", "-c", f'cat; printf %s {word} "$ODD"']
    done = subprocess.run(argv, input=data, capture_output=True, **box.as_user(env={"ODD": word}))
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data + b"caf\xe9" * 2).digest()

    script = "for n in $(seq 200); do echo out $n; echo error $n >&2; done; echo late > >(sleep 0.05; cat)"
    assert box.sh(f"ctxbox shell -c '{script}' 2>&1") == box.sh(f"bash -c '{script}' 2>&1 | cat")
    assert box.sh("ctxbox shell -c 'yes; echo $? > code' | head -1; cat code") == "y\n141\n"
    box.write("lines", "a\nb\nc\n")
    assert box.sh("{ ctxbox shell -c 'read -r x; echo $x'; ctxbox shell -c true; cat; } < lines") == "a\nb\nc\n"
    assert box.sh("printf 'a\\nb\\n' | { ctxbox shell -c true; cat; }") == "a\nb\n"


def test_output_is_live_and_signals_pass_both_ways(each_backend):
    script = "trap 'echo got USR1' USR1; trap 'echo got TERM; exit 3' TERM; echo up; read -r x; echo $x; "
    process = each_backend.start("shell", "-c", script + "while :; do sleep 0.02; done 2>/dev/null")
    assert process.stdout.readline() == b"up\n"
    process.stdin.write(b"typed\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"typed\n"
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == b"got USR1\n"
    process.terminate()
    assert (process.wait(), process.stdout.read()) == (3, b"got TERM\n")
    assert each_backend.shell("kill -TERM $$").returncode == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["the client", "its parent"])
def test_the_command_ends_with_its_caller(each_backend, killed):
    box, sleeps = each_backend, [unique_seconds() for _ in range(4)]
    box.shell_ok(f"sleep {sleeps[0]} >/dev/null 2>&1 &")
    command = f"trap 'echo > cleaned' EXIT; sleep {sleeps[1]} & setsid sleep {sleeps[2]} & echo up; sleep {sleeps[3]}"
    if killed == "the client":
        process = box.start("shell", "-c", command)
    else:
        process = box.start("-c", 'ctxbox shell -c "$0"; true', command, program="/bin/sh")
    assert process.stdout.readline() == b"up\n"
    process.kill()
    wait_until(lambda: not any(map(processes_with, sleeps[1:])))
    assert (box.project / "cleaned").exists() and processes_with(sleeps[0])


@pytest.mark.slow
def test_ctxboxs_timeout_doesnt_apply(box):
    box.configure({"defaultTimeout": 200, "maxTimeout": 300})
    assert box.shell_ok("sleep 1; echo done") == "done"


def test_rules_apply_and_a_refusal_runs_nothing(box):
    box.configure({"policy.deny": ["Bash(shipit *)", "Read(./private.txt)"]})
    box.write("private.txt", "hunter2")
    done = box.shell("touch ran; shipit now")
    assert done.returncode == 125 and "is denied by Bash(shipit *)" in done.stderr
    done = box.shell("python3 -c \"print(open('private.txt').read())\"")
    assert "hunter2" not in done.stdout and "hidden by Read(./private.txt)" in done.stderr

    box.write(box.data / "config.toml", "sandbox = [")
    done = box.shell("touch ran")
    assert done.returncode == 125 and "config.toml" in done.stderr
    unusable = box.write(box.root / "a-file")
    done = box.shell("touch ran", env={"CTXBOX_HOME": str(unusable)})
    assert done.returncode == 125 and "nothing was run" in done.stderr
    assert not (box.project / "ran").exists()
    assert box.cli("shell").returncode == 2 and "-c COMMAND" in box.cli("shell", "--help").stdout


def test_an_ask_rule_doesnt_get_a_command_past_the_allowlist(box):
    box.configure({"policy.allow": ["Bash(echo *)"]})
    box.write(".claude/settings.json", '{"permissions": {"ask": ["Bash(uname)", "Bash(echo *)"]}}')
    stand_in = "shell", "--editor", "opencode", "--program", "/bin/bash", "-c"
    assert box.cli(*stand_in, "echo ran").stdout == "ran\n"
    assert "no rule allows it" in box.cli(*stand_in, "uname").stderr


def test_an_allowed_secret_is_masked_and_a_listed_command_runs_outside(box):
    box.stub("outsider", "cat ~/secret.txt -; exit 4")
    box.write(box.home / "secret.txt", "from home\n")
    assert box.at_a_terminal("y", "allow", "env", "MY_TOKEN")[0]
    assert box.shell_ok("printf %s a-${MY_TOKEN}-${#MY_TOKEN}-abc", env={"MY_TOKEN": "abcdefgh"}) == "a-[masked]-8-abc"
    assert box.at_a_terminal("y", "allow", "command", "outsider *")[0]
    done = box.shell("outsider now", input="piped\n")
    assert (done.returncode, done.stdout) == (4, "from home\npiped\n") and "unconfined" in done.stderr


@pytest.mark.parametrize("changes", ["record", pytest.param("compare", marks=pytest.mark.slow)])
def test_a_command_is_one_step_and_says_what_it_lost(each_backend, changes):
    box = each_backend
    if changes == "compare":
        box.configure({"sandbox.changes": changes})
    box.git_repository()
    box.write("notes.txt", "mine\n")
    box.shell_ok("echo more >> readme.txt")
    done = box.shell("rm notes.txt")
    assert "deleted 1 file (notes.txt), which git can't bring back" in done.stderr and not done.stdout
    assert box.cli("log").stdout.count("rm notes.txt") == 1
    assert box.cli("undo", "--through", "run:1").returncode == 0
    assert box.sh("cat notes.txt readme.txt") == "mine\nhello\n"


@needs_the_record
def test_a_git_hook_cant_be_planted(each_backend):
    each_backend.git_repository()
    done = each_backend.shell("printf '#!/bin/sh\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit; true")
    assert done.returncode and not (each_backend.project / ".git/hooks/pre-commit").exists()


@pytest.mark.slow
def test_commands_that_overlap_each_have_their_own_changes(each_backend):
    box = each_backend
    wait = "until [ -e $TMPDIR/go ]; do sleep 0.02; done"
    first = box.start("shell", "-c", f"echo up; {wait}; echo 1 > first; setsid --wait touch first-too")
    assert first.stdout.readline() == b"up\n"
    second = box.start("shell", "-c", "touch $TMPDIR/go; until [ -e first-too ]; do sleep 0.02; done; echo 2 > second")
    assert (first.wait(), second.wait()) == (0, 0)
    changed = {job["id"]: job["changed"] for job in json.loads(box.cli("jobs", "--all", "--json").stdout)["jobs"]}
    assert changed == {"run:1": "2 added (first, first-too)", "run:2": "1 added (second)"}


@pytest.mark.slow
def test_a_blocked_host_names_the_command_that_opens_it(bubblewrapped):
    box = bubblewrapped
    with http_server(lambda _: "served") as server:
        done = box.shell(f"curl -sSf {server.url}")
        assert done.returncode and f"`ctxbox allow host localhost:{server.port}`" in done.stderr
        assert box.at_a_terminal("y", "allow", "host", f"localhost:{server.port}")[0]
        assert box.shell_ok(f"curl -sSf {server.url}") == "served"


@pytest.mark.slow
def test_a_killed_daemon_ends_the_command_and_the_next_one_works(box):
    process = box.start("shell", "-c", f"echo up; sleep {(seconds := unique_seconds())}")
    assert process.stdout.readline() == b"up\n"
    os.kill(box.pid, signal.SIGKILL)
    assert process.wait() == 125 and b"the daemon stopped" in process.stderr.read()
    wait_until(lambda: not processes_with(seconds))
    assert box.shell_ok("echo again") == "again"


@pytest.mark.slow
def test_a_caller_that_doesnt_read_cant_hold_up_a_stop(box):
    process = box.start("shell", "-c", "yes")
    assert process.stdout.readline() == b"y\n"
    assert "stopped" in box.cli("jobs", "--stop", "run:1").stdout
    assert box.shell_ok("echo next") == "next"


@pytest.mark.slow
def test_a_signal_ends_the_client_even_if_its_output_isnt_read(box):
    process = box.start("shell", "-c", "head -c 300000 /dev/zero; touch written; sleep 600")
    wait_until((box.project / "written").exists)
    process.terminate()
    assert process.wait(10) == -signal.SIGTERM


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_output_that_cant_be_written_is_a_failure(box):
    done = box.command("sh", "-c", "ctxbox shell -c 'echo lost' > /dev/full")
    assert done.returncode == 1 and "No space left" in done.stderr


def test_odd_options_and_a_deleted_directory(box):
    for options in (["--rcfile", "/dev/null", "-c"], ["-c", "-"], ["-oc", "pipefail"], ["-o", "noclobber", "-c"]):
        done = box.cli("shell", "--editor", "opencode", "--program", "/bin/bash", *options, "echo $CTXBOX_SCRATCH")
        assert done.stdout.startswith("/"), options
    done = box.command("sh", "-c", "mkdir gone; cd gone; rmdir ../gone; ctxbox shell -c true")
    assert done.returncode == 125 and "directory no longer exists" in done.stderr


def test_the_project_that_the_caller_names_comes_before_an_inherited_one(box):
    other = box.write(box.root / "other/a").parent
    env = {"CTXBOX_PROJECT": str(box.project), "CLAUDE_PROJECT_DIR": str(other)}
    box.shell(f"touch made {other}/made", env=env)
    assert (box.project / "made").exists() and not (other / "made").exists()
