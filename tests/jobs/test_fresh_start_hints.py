"""A script that counts on another run's processes or directory is told what to do, and no other script is."""

import pytest

OWN_PROCESSES, CD = "each run has its own processes", "`cd` lasts for one run"


@pytest.fixture
def reply(bubblewrapped):
    """A function that runs a script as an agent does, and returns the reply."""
    bridge = bubblewrapped.bridge()
    return lambda code, language="shell", **more: bridge.tool("ctx_execute", language=language, code=code, **more)


def test_signalling_another_runs_server_names_the_job_to_stop(bubblewrapped, reply):
    box = bubblewrapped
    reply("echo $$ > server.pid; echo up; exec sleep 99", background=True, until="up")
    killed = reply("kill $(cat server.pid)")
    assert OWN_PROCESSES in killed and 'ctx_read(id="run:1", stop=true)' in killed and "exec sleep 99" in killed
    probed = box.run("shell", "kill -0 $(cat server.pid) && echo alive")
    assert probed.stdout == "alive\n" and "`ctxbox read run:1 --stop`" in probed.stderr
    box.cli("read", "run:1", "--stop")
    assert "No background job is running" in reply("sleep 9 & kill -0 $(cat server.pid)")


@pytest.mark.slow
def test_each_way_to_reach_for_a_process_gets_the_note(reply):
    for code in (
        "pkill -f start.sh; sleep 0 &",
        "ps aux | grep server",
        "pgrep node || echo none",
        "lsof -ti :3000 | xargs -r kill -9",
        "fuser -k 3000/tcp",
        "sh -c 'killall node'",
        "python3 -c 'import os; os.kill(4242, 0)'",
    ):
        assert OWN_PROCESSES in reply(code), code
    assert OWN_PROCESSES in reply("import os; os.kill(4242, 15)", "python")
    assert OWN_PROCESSES in reply("import subprocess; subprocess.run(['pkill', 'node'])", "python")
    assert OWN_PROCESSES in reply("process.kill(4242)", "javascript")
    assert OWN_PROCESSES in reply("kill 'TERM', 4242", "perl")
    assert OWN_PROCESSES in reply("kill -0 4242", session="empty")


@pytest.mark.slow
def test_a_scripts_own_processes_get_no_note(reply):
    for code in (
        "sleep 9 & echo up; kill $!",
        "sleep 9 & echo $! > own.pid; kill $(cat own.pid)",
        "trap 'kill $pid' EXIT; sleep 9 & pid=$!",
        "ps -o rss -p $$; kill -l; kill -0 0",
        "echo kill 1; grep -r 'os.kill(' .; echo 'pkill node' > stop.txt",
    ):
        assert OWN_PROCESSES not in reply(code), code
    own = "import os, subprocess; child = subprocess.Popen(['sleep', '9']); os.kill(child.pid, 9)"
    assert OWN_PROCESSES not in reply(own, "python")
    assert OWN_PROCESSES not in reply("import os; os.kill(os.getpid(), 0)", "python")
    reply("sleep 99 & pid=$!", session="work")
    assert reply("kill $pid && echo sent", session="work").strip() == "sent"


@pytest.mark.slow
def test_another_checkouts_job_is_not_named(bubblewrapped, reply):
    box = bubblewrapped
    box.git_repository()
    box.sh("git worktree add -q ../other")
    box.ok("shell", "sleep 99", "--background", cwd=box.project.parent / "other")
    assert "No background job is running" in reply("pkill sleep")


@pytest.mark.slow
def test_a_refused_signal_names_the_job_where_pids_are_shared(landlocked):
    box = landlocked
    box.ok("shell", "echo $$ > server.pid; echo up; exec sleep 99", "--background", "--until", "up")
    done = box.run("shell", "kill -0 $(cat server.pid)")
    assert "`ctxbox read run:1 --stop`" in done.stdout + done.stderr


def test_a_script_that_ends_in_cd_is_told_that_it_does_not_last(bubblewrapped, reply):
    bubblewrapped.write("sub/file")
    for code in ("cd sub", "mkdir -p sub && cd sub && pwd", 'cd "$(dirname sub/file)"'):
        assert CD in reply(code), code
    for code in ("cd sub && ls", "cd sub; ls; cd ..", "cd sub; ls; cd -", "(cd sub)", "cd nowhere", "echo cd"):
        assert CD not in reply(code), code
    assert CD not in reply("cd sub", session="work")


@pytest.mark.slow
def test_what_is_missing_here_is_found_where_the_last_run_went(bubblewrapped, reply):
    box = bubblewrapped
    box.which("make")
    box.write("api/Makefile", "check:\n\t@echo checked\n")
    for name in ("app.py", "notes", "pkg/util.py"):
        box.write(f"api/{name}")
    assert CD not in reply("cat notes")
    for code in ("make", "make check | tail", "python3 app.py", "cat notes", "python3 -m pkg.util"):
        assert reply("cd api && make").strip() == "checked"
        assert "is in api, but an earlier `cd` lasts for one run" in reply(code), code
    for code in ("cat absent", "make absent", "false", "cd api/pkg && cat notes"):
        reply("cd api && make")
        assert CD not in reply(code), code
    box.write("Makefile", "all:\n")
    reply("import os; os.chdir('api')", "python")
    assert CD in reply("make check")
