"""A user who follows only the replies gets past each block in one step, and opens just that."""

import os
import re
import shlex
import shutil
import socket
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from ctxbox.system import SIMULATED
from harness import CTXBOX, USER_WHO_SEES_OUR_PORTS, http_server, unavailable, wait_until
from history.trees import project, undo

pytestmark = pytest.mark.slow


def suggestion(reply):
    [command] = re.findall(r"`ctxbox (allow [^`]+)`", reply.stdout + reply.stderr)
    return shlex.split(command)


def follow(box, code, language="shell"):
    """Runs a script that is blocked, does what the reply says, and runs it again."""
    arguments = suggestion(box.run(language, code))
    assert " ".join(arguments[1:]) in box.cli("allow").stdout.replace("'", "")
    has_worked, printed = box.at_a_terminal("y", *arguments)
    assert has_worked, printed
    return arguments[1:], box.ok(language, code)


@contextmanager
def socket_server(path):
    """Answers each connection with "pong"."""

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    client.sendall(b"pong")

    path.parent.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o777)
        listener.listen()
        (thread := threading.Thread(target=serve)).start()
        try:
            yield f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({str(path)!r}); print(s.recv(9).decode())"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            path.unlink()


def test_a_host_is_named_from_what_was_refused(make_box_with_proxy):
    box = make_box_with_proxy()
    code = "import urllib.request as u; print(u.urlopen(open('url').read()).read().decode())"
    box.write("url", "http://files.example.test/a")
    with http_server(lambda request: request.path) as upstream:
        box.env["http_proxy"] = upstream.url
        assert follow(box, code, "python") == (["host", "files.example.test"], "http://files.example.test/a")
        assert "files.example.test is not allowed" in box.cli("log", "--refused").stdout
        assert box.cli("log").stdout.count("files.example.test is not allowed") == 1
        assert box.run("shell", "curl -fs http://example.test/").returncode
        (elsewhere := box.root / "elsewhere").mkdir()
        assert box.run("shell", "curl -fs http://files.example.test/", cwd=elsewhere).returncode
        assert len(upstream.requests) == 1


def test_it_adds_to_the_settings_and_can_be_listed_and_revoked(box):
    box.configure({"sandbox.env": ["FIRST"]})
    box.env |= {"FIRST": "1", "SECOND": "2", "THIRD": "3"}
    (elsewhere := box.root / "elsewhere").mkdir()
    assert box.at_a_terminal("y", "allow", "env", "SECOND")[0]
    assert box.at_a_terminal("y", "allow", "--user", "env", "THIRD")[0]
    script = "echo $FIRST$SECOND$THIRD"
    assert (box.ok("shell", script), box.ok("shell", script, cwd=elsewhere)) == ("123", "13")
    listed = [line.split(None, 2) for line in box.cli("allow", "--list").stdout.splitlines()]
    assert [row[1:] for row in listed] == [
        ["SECOND", "this project"],
        ["THIRD", "every project"],
        ["FIRST", "a config file"],
    ]
    assert "ctxbox allow" in box.cli("config", "sandbox.env").stdout and not list(box.project.iterdir())
    assert "--user --revoke" in box.cli("allow", "env", "THIRD", "--revoke").stdout
    assert box.cli("allow", "env", "SECOND", "--revoke").returncode == 0 and box.ok("shell", script) == "13"


def test_only_the_user_can_allow(box):
    box.env["FLAVOUR"] = "lime"
    assert "terminal" in box.cli("allow", "env", "FLAVOUR", input="y\n").stderr
    assert not box.at_a_terminal("", "allow", "env", "FLAVOUR")[0]
    assert "only the user" in box.run("shell", "ctxbox allow env FLAVOUR").stderr
    assert "not found" in box.call_error("allow", {})
    event = '{"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ctxbox allow %s"}}'
    assert "deny" in box.cli("hook", "claude-code", input=event % "env FLAVOUR").stdout
    assert "deny" not in box.cli("hook", "claude-code", input=event % "--list").stdout
    box.write(".ctxbox.toml", 'sandbox.outside = ["env"]\nsandbox.env = ["FLAVOUR"]\n')
    assert "lime" not in box.ok("shell", "env")


def test_alone_it_lets_the_user_pick(box):
    box.env |= {"FLAVOUR": "lime", "COLOUR": "red"}
    for name in ("FLAVOUR", "COLOUR"):
        box.run("python", f"import os; os.environ['{name}']")
    has_worked, printed = box.at_a_terminal("2\ny", "allow")
    assert has_worked and "1  ctxbox allow env COLOUR" in printed
    assert box.ok("shell", "echo $FLAVOUR$COLOUR") == "lime" and "env FLAVOUR" not in box.cli("allow").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["host", "a b"], "not a host"),
        (["host", "169.254.169.254"], "never allowed"),
        (["host", "https://bad.test/a"], "can't override"),
        (["host"], "a kind and a value"),
        (["env", "A=1"], "only the variable's name"),
        (["device", "usb"], "only device"),
        (["command", "* x"], "program's name"),
        (["command", "eval *"], "part of the shell"),
        (["socket", "."], "not a socket"),
        (["read", "missing"], "doesn't exist"),
        (["read", ".env"], "can't override"),
        (["write", "../data"], "ctxbox's own"),
    ],
)
def test_bad_input_names_its_cause(box, arguments, cause):
    box.write(".env")
    box.configure({"policy.deny": ["Read(.env)", "WebFetch(domain:bad.test)"]})
    has_worked, printed = box.at_a_terminal("y", "allow", *arguments)
    assert not has_worked and cause in printed and not (box.data / "approvals.json").exists()


def test_a_variable(each_backend):
    box = each_backend
    box.env |= {"DATABASE_URL": "postgres://me:tamarind@db/app", "NODE_ENV": "test", "CFLAGS": "-DAPI_KEY=1"}
    box.write("settings.py", "import os; print(os.environ['DATABASE_URL'])")
    assert box.ok("shell", "env | grep -e NODE_ENV -e CFLAGS") == "NODE_ENV=test"
    assert "allow env DATABASE_URL" in box.run("shell", "echo using $DATABASE_URL").stderr
    assert "allow" not in box.run("shell", "DATABASE_URL=x; echo $DATABASE_URL; false").stdout
    assert follow(box, "python3 settings.py") == (["env", "DATABASE_URL"], "postgres://me:[masked]@db/app")


@pytest.mark.parametrize("place", ["../db", "../home/.db", "tmp"])
def test_a_socket_opens_and_its_neighbour_does_not(each_backend, place):
    box, folder = each_backend, (each_backend.project / place).resolve()
    with socket_server(folder / "other") as neighbour:
        with socket_server(folder / ".s.PGSQL.5432") as client:
            box.write("client.py", client)
            assert follow(box, "python3 client.py") == (["socket", f"{folder}/.s.PGSQL.5432"], "pong")
            assert box.run("python", neighbour).returncode
        with socket_server(folder / ".s.PGSQL.5432"):
            assert box.ok("shell", "python3 client.py") == "pong"
        if place == "tmp":
            reply = box.run("shell", "ln -s other tmp/.s.PGSQL.5432; python3 client.py")
            assert reply.returncode and "link" in box.run("shell", "python3 client.py").stderr


def test_postgres_over_its_socket(each_backend):
    box = each_backend
    if not (folders := sorted(os.listdir("/usr/lib/postgresql")) if os.path.isdir("/usr/lib/postgresql") else []):
        unavailable("postgresql")
    programs, data = f"/usr/lib/postgresql/{folders[-1]}/bin", box.root / "pg"
    box.sh(f"{programs}/initdb -A trust -U me {data}")
    server = box.start("-D", data, "-k", data, "-h", "", program=f"{programs}/postgres")
    box.env |= {"PGHOST": str(data), "PGUSER": "me", "PGDATABASE": "postgres"}
    query = f"{programs}/psql -Atc 'select 6 * 7'"
    wait_until(lambda: box.command("sh", "-c", query).returncode == 0, 30)
    try:
        assert follow(box, query) == (["socket", f"{data}/.s.PGSQL.5432"], "42")
    finally:
        server.terminate()
        server.wait()


def test_dockers_socket_comes_with_a_warning(box):
    with socket_server(box.root / "run/docker.sock") as client:
        reply = box.run("python", client)
        assert "whole machine" in reply.stdout and "whole machine" in box.at_a_terminal("n", *suggestion(reply))[1]


@pytest.mark.parametrize(
    ("script", "opened"),
    [
        ("echo 1 > ../lib/new; echo 2 > ../lib/other", "code/lib"),
        ("echo 1 >> ../lib/a", "code/lib/a"),
        ("sed -i s/1/2/ ../lib/a", "code/lib"),
        ("echo 1 > ../notes.txt", "code/notes.txt"),
        ("mkdir -p ../out/a && echo 1 > ../out/a/b", "code/out/"),
        ("echo 1 > ~/Documents/report", "Documents/report"),
        ("sed -i s/1/2/ ~/Documents/letter", "Documents"),
        ("cp -r . ../copy", "code/copy/"),
    ],
)
@pytest.mark.parametrize(
    ("backend", "way"), [("bubblewrap", "record"), ("landlock", "record"), ("bubblewrap", "compare")]
)
def test_a_write_opens_the_least_that_works(make_box, backend, way, script, opened):
    box = make_box(backend, "ordinary", all_in_home=True)
    box.configure({"sandbox.changes": way})
    box.write("../lib/a", "1\n")
    box.write(box.home / "Documents/letter")
    box.sh("git init -q ../lib")
    assert follow(box, script)[0] == ["write", f"{box.home}/{opened}"]
    box.run("shell", "echo x > ../lib/.git/hooks/pre-commit; git -C ../lib config core.pager x; touch ../stray")
    assert not any((box.home / "code" / name).exists() for name in ("lib/.git/hooks/pre-commit", "stray"))
    assert "pager" not in (box.home / "code/lib/.git/config").read_text()


@pytest.mark.parametrize("path", ["Library/LaunchAgents/a.plist", ".config/autostart/a", "tools/bin/git", ".zshrc"])
def test_no_place_whose_files_get_run_is_suggested(make_box, path):
    box = make_box(all_in_home=True)
    box.configure({"sandbox.overlayHome": False})
    box.env["PATH"] += f":{box.home}/tools/bin"
    (box.home / path).parent.mkdir(parents=True, exist_ok=True)
    if path == ".zshrc":
        (box.home / path).symlink_to(box.write(box.home / "dotfiles/zshrc"))
    reply = box.run("shell", f"echo x > ~/{path}").stdout
    assert "is obeyed by programs outside" in reply and "ctxbox allow" not in reply
    assert "whole machine" in box.at_a_terminal("n", "allow", "write", box.home / path)[1]


def test_a_name_that_a_script_chose_stays_text(box):
    reply = box.run("shell", "touch ../'a;b $(c)'")
    assert suggestion(reply) == ["allow", "write", f"{box.root}/a;b $(c)"]
    reply = box.run("python", "open('../x\\n\\x1b[2J`y`', 'w')").stdout
    assert "\x1b" not in reply and "allow write" not in reply


def test_a_read_opens_one_path_and_no_login_below_it(make_box):
    box = make_box(user="ordinary", all_in_home=True)
    for name in ("notes/a", "notes/b", ".pgpass"):
        box.write(box.home / name, name)
    assert follow(box, "cat ~/notes/a") == (["read", f"{box.home}/notes/a"], "notes/a")
    assert box.run("shell", "cat ~/notes/b").returncode
    assert box.at_a_terminal("y", "allow", "read", box.home)[0] and box.run("shell", "cat ~/.pgpass").returncode
    assert follow(box, "cat ~/.pgpass")[1] == ".pgpass"


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="a stand-in device needs root on Linux")
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_stand_in_gpu(make_box, backend):
    box = make_box(backend)
    devices = "null zero full random urandom tty".split()
    # The daemon gets a /dev of its own, in which /dev/zero stands in for the GPU.
    set_up = f"""mkdir {box.root}/dev; mount -t tmpfs none {box.root}/dev; cd {box.root}/dev; mkdir pts shm
    cp -a {" ".join(f"/dev/{name}" for name in devices)} .; cp -a /dev/zero nvidia0; ln -s /proc/self/fd fd
    cd /; mount --move {box.root}/dev /dev; exec "$@" """
    daemon = box.serve("unshare", "--mount", "sh", "-ec", set_up, "sh")
    code = "import os\ntry: os.open('/dev/nvidia0', os.O_RDWR); print('ready')\n"
    box.write("train.py", code + "except OSError: raise SystemExit('RuntimeError: No CUDA GPUs are available')")
    assert suggestion(box.run("shell", "python3 train.py")) == ["allow", "device", "gpu"]
    allow = ["-c", f"import pty; pty.spawn(['{CTXBOX}', 'allow', 'device', 'gpu'])"]
    inside = ["nsenter", "--mount", "--target", str(daemon.pid), f"--wd={box.project}"]
    box.command(*inside, "mount", "-t", "devpts", "-o", "ptmxmode=666", "none", "/dev/pts")
    box.command(*inside, "ln", "-s", "pts/ptmx", "/dev/ptmx")
    assert "Allowed" in box.command(*inside, sys.executable, *allow, input="y\n").stdout
    assert box.ok("shell", "python3 train.py") == "ready"


def test_landlock_without_interception_names_the_next_best_for_a_host(make_box):
    box = make_box("landlock", USER_WHO_SEES_OUR_PORTS)
    box.env["CTXBOX_SIMULATE"] = ",".join([*SIMULATED, "no-interception"])
    with http_server(lambda _: "hello") as server:
        has_worked, printed = box.at_a_terminal("y", "allow", "host", f"localhost:{server.port}")
        assert not has_worked and "bubblewrap" in printed
        line = f"curl -sS {server.url}"
        assert follow(box, line) == (["command", line], "hello")


# Commands outside


@pytest.fixture
def outside(each_backend):
    """A box in which `deploy` is listed. That program says whether it can write in HOME."""
    box = each_backend
    box.stub("deploy", 'if (: > "$HOME/mark") 2>&-; then echo "free $*"; else echo "confined $*"; exit 1; fi')
    has_worked, printed = box.at_a_terminal("y", "allow", "command", "deploy to *")
    assert has_worked and "unconfined" in printed
    return box


def test_a_listed_command_runs_outside_and_is_a_step(outside):
    project(outside, a="1\n")
    reply = outside.run("shell", "deploy to 'the moon' > a 2>&1 && deploy to mars")
    assert "free to mars" in reply.stdout and "unconfined" in reply.stdout + reply.stderr
    assert (outside.project / "a").read_text() == "free to the moon\n"
    assert not undo(outside)["failed"] and (outside.project / "a").read_text() == "1\n"
    outside.configure({"policy.deny": ["Bash(deploy to prod)"]})
    assert "denied" in outside.run("shell", "deploy to prod").stderr


def test_any_other_line_stays_inside_and_says_why(outside):
    project(outside)
    outside.sh("ln -s ~ link")
    lines = ["deploy to $(echo x)", "A=1 deploy to x", "deploy to x > ~/out", "deploy to x > link/out", "deploy to *"]
    lines += ["true && deploy to x", "deploy to x > ../out", "deploy to x > .git/hooks/pre-commit", "env deploy to x"]
    for line in lines:
        assert "ran in the sandbox although" in outside.run("shell", line).stdout, line
    assert outside.run("shell", "deploy to x", "--session", "s").returncode
    assert outside.run("python", "import os; raise SystemExit(os.system('deploy to x') > 0)").returncode
    assert not (outside.home / "mark").exists()


def test_a_script_cannot_plant_the_listed_program(outside):
    outside.env["PATH"] = f".:{outside.project}/bin:{outside.env['PATH']}"
    for folder in (".", "bin", "node_modules/.bin", ".venv/bin"):
        outside.write(f"{folder}/deploy", "#!/bin/sh\necho planted", 0o755)
    outside.write("bin/bash", "#!/bin/sh\necho planted", 0o755)
    assert outside.ok("shell", "deploy to x").startswith("free to x")


# The truth about one's own servers


def test_a_server_that_has_ended_is_named(make_box):
    box = make_box("bubblewrap")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box.ok("shell", f"python3 -m http.server {port}", "--background", "--ports", str(port), "--until", "Serving")
    url = f"http://localhost:{port}/"
    assert "run:1 serves port" in box.cli("fetch", url).stderr
    box.cli("jobs", "--stop", "run:1")
    assert "run:1, which served it, has ended" in box.run("shell", f"curl -sS {url}").stdout
    assert "run:1, which served port" in box.cli("fetch", url).stderr


def test_ctxbox_inside_a_script_and_check_tell_the_truth(box):
    assert shutil.which("ctxbox", path=box.env["PATH"])
    assert "inside ctxbox's sandbox" in box.run("shell", "ctxbox jobs").stdout
    assert "judges only the rules" in box.cli("check", "echo hi > ~/x").stdout
