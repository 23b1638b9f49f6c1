"""ctxbox's behaviour on macOS. On Linux these tests simulate macOS, with Landlock in place of Seatbelt."""

import errno
import os
import plistlib
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import apsw
import psutil
import pytest

from ctxbox import hook, saved, startup
from ctxboxd.editors.processes import owner_of_shell
from ctxboxd.history.checkpoint import SCHEMA, Checkpoint
from ctxboxd.history.content import ContentStore
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.project import Caller
from ctxboxd.supervisor import sandbox_marker
from ctxboxd.supervisor.psutil_listing import PsutilListing
from ctxboxd.support.changed_paths import Watcher
from harness import http_server, processes_with, unique_seconds, wait_until
from jobs.test_sessions import Session

# Starts a daemon whose keychain trusts the certificate in the file `cert`. A test can't add to the real keychain.
WITH_A_FAKE_KEYCHAIN = """
import runpy, ssl, truststore
keychain = ssl.create_default_context(cafile="cert")
truststore.SSLContext = lambda protocol: keychain
runpy.run_module("ctxboxd", run_name="__main__")
"""
# Passes a listening socket as launchd would, and prints whether the daemon's code received that one.
FAKE_LAUNCHD = """
import ctypes, socket
from ctxboxd.rpc.listener import from_launchd
listener = socket.socket(socket.AF_UNIX)
listener.bind("s")
listener.listen()
class LibSystem:
    def launch_activate_socket(name, descriptors, count):
        descriptors._obj.contents = ctypes.c_int(listener.dup().detach())
        return 0 if name == b"Listener" else 2
    def free(descriptors): pass
ctypes.CDLL = lambda _: LibSystem
print(from_launchd().getsockname() == listener.getsockname())
"""
SEATBELTS_ERRORS = {
    "Error: listen EPERM: operation not permitted 127.0.0.1:3000": "allow loopback",
    "httptest: failed to listen on a port: listen tcp6 [::1]:0: bind: operation not permitted": "allow loopback",
    "x.sh: line 1: cannot create temp file for here document: Operation not permitted": "working directory",
    "x.sh: line 1: /bin/ps: Operation not permitted": "jobs -l",
    "zsh:1: operation not permitted: ps": "jobs -l",
    "sysmon request failed with error: sysmond service not found": "jobs -l",
}
SHELL_STATE = r"""cd sub; exec 7>log; pushd / >/dev/null; pushd >/dev/null
text=$'two\nlines \\ " \' $x é'; export shared='a b' tilde='~'; empty=; list=(one '' $'t\nw'); list[9]=far; none=()
declare -i count=3; readonly fixed=1; set -o pipefail; set -f; shopt -s extglob; IFS=:; set -- 'a b' ''
alias hi='echo hi'; greet() { case $1 in @(a|b)) echo "hello $1" ;; esac; }; wave() { :; }; export -f wave"""
SHOW_SHELL_STATE = r"""printf '<%s>' "$text" "$tilde" "${empty-unset}" "${list[@]}" "${!list[@]}" "$IFS" "$@" "$0"
declare -p count fixed none; dirs; set +o; shopt extglob; alias; cat file; bash -c 'echo $shared'
greet a; declare -Fx; env | grep -Ev '^(_|BASH_SOURCE)=' | sort"""


@pytest.fixture
def mac(make_box):
    """A real or simulated Mac. Landlock, like Seatbelt, has no PID namespace that would end a job's processes."""
    box = make_box("seatbelt" if sys.platform == "darwin" else "landlock", "ordinary")
    box.env["CTXBOX_SIMULATE"] = "macos"
    return box


def forks_during(action, pids):
    """Whether one of these processes starts another while `action` runs, however briefly the new one lives."""
    if sys.platform == "darwin":
        with closing(select.kqueue()) as queue:
            watches = [select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_FORK) for pid in pids]
            queue.control(watches, 0)
            action()
            return bool(queue.control(None, 1, 0))

    def traces_of_children(pid):
        # A child that has already ended has added its page faults to its parent's `cminflt`; see proc(5).
        cminflt = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[8]
        return {child.pid for child in psutil.Process(pid).children()}, cminflt

    before = [traces_of_children(pid) for pid in pids]
    action()
    return [traces_of_children(pid) for pid in pids] != before


def test_even_a_brief_process_is_noticed():
    assert forks_during(lambda: subprocess.run(["true"]), [os.getpid()])


@pytest.mark.slow
def test_runs_go_through_standbys_and_an_idle_daemon_starts_no_process(mac):
    for number in range(3):
        assert mac.ok("shell", f"echo {number}") == str(number)
        wait_until(lambda: mac.call("daemon.status")["standbys"])
    daemon = psutil.Process(mac.pid)
    wait_until(lambda: any(each.status() == "stopped" for each in daemon.children(recursive=True)))

    def is_quiet_for_a_second():
        family = [each.pid for each in (daemon, *daemon.children(recursive=True))]
        try:
            return not forks_during(lambda: time.sleep(1), family)
        except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            return False  # The last run's supervisor was still cleaning up.

    wait_until(is_quiet_for_a_second)


def test_orphans_end_with_their_job(mac):
    seconds = unique_seconds()
    leaves = f"import subprocess as s; s.run('sleep {seconds} &', shell=True, start_new_session=True)"
    mac.ok("python", f"{leaves}; s.Popen(['env', '-i', 'sleep', '{seconds}'], process_group=0)")
    wait_until(lambda: not processes_with(seconds))


def test_paths_locale_record_and_launch_agent(mac):
    del mac.env["CTXBOX_HOME"], mac.env["LANG"]
    mac.env["PYTHONCOERCECLOCALE"] = "0"
    folder = mac.home / "Library/Application Support/ctxbox"
    mac.write("a.txt", "first")
    assert mac.ok("shell", "echo $LANG; echo second > a.txt") == "en_US.UTF-8"
    assert "compared" in mac.cli("doctor").stdout and (folder / "projects").is_dir()
    assert mac.cli("undo", "run:1", "a.txt").returncode == 0
    assert (mac.project / "a.txt").read_text() == "first"
    mac.stub("launchctl", 'echo "$@" >> ~/launchctl')
    assert "Documents" in mac.cli("service", "install").stdout
    agent = plistlib.loads((mac.home / "Library/LaunchAgents/ctxbox.plist").read_bytes())
    assert agent["StandardErrorPath"] == f"{folder}/daemon.log"
    assert "bootstrap gui/" in (mac.home / "launchctl").read_text()


@pytest.mark.slow
def test_certificates_come_from_the_keychain(mac):
    with http_server(lambda _: "<h1>Tamarind</h1> grows", tls=mac.certificate("localhost")) as server:
        url = f"https://localhost:{server.port}/"
        assert "certificate" in mac.call_error("ctx_fetch_and_index", {"url": url})
        mac.cli("daemon", "stop")
        mac.start("-c", WITH_A_FAKE_KEYCHAIN, program=sys.executable)
        wait_until(lambda: mac.cli("daemon", "status").returncode == 0)
        assert mac.call("ctx_fetch_and_index", {"url": url})["chunks"]


@pytest.mark.slow
def test_a_closed_port_is_named(mac):
    listener = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); time.sleep(60)"
    port = int(mac.start("-c", listener, program=sys.executable).stdout.readline())
    done = mac.run("python", f"import socket; socket.create_connection(('127.0.0.1', {port}))")
    assert f"port {port} is closed" in done.stdout


@pytest.fixture
def old_bash(box):
    """A box whose bash is a Mac's 3.2. Elsewhere CTXBOX_OLD_BASH must name a build of that, as no registry has one."""
    if not (program := "/bin/bash" if sys.platform == "darwin" else os.environ.get("CTXBOX_OLD_BASH")):
        pytest.skip("bash 3.2 is not available; set CTXBOX_OLD_BASH to its path")
    box.write(box.home / "old/bash", Path(program).read_bytes(), 0o755)
    box.env["PATH"] = f"{box.home}/old:{box.env['PATH']}"
    assert box.ok("shell", "echo $BASH_VERSION").startswith("3.2")
    return box


@pytest.mark.slow
def test_a_session_outlives_each_exit_of_the_old_bash(old_bash):
    old_bash.write("sub/file", "inside")
    session = Session(old_bash, "shell")
    session.ok(SHELL_STATE)
    before = session.ok(SHOW_SHELL_STATE)
    for code, exit_code in {"exit 0": 0, "exit 1": 1, "set -e; (exit 4)": 4, "set -u; echo $none": 1}.items():
        assert session(code)["exitCode"] == exit_code
        assert session.ok(SHOW_SHELL_STATE) == before
    for code in ("while :; do :; done", "sleep 99 | cat", "sleep 99 & wait", "while :; do :; done"):
        assert session(code, timeout=300)["timedOut"]
        assert session.ok(SHOW_SHELL_STATE) == before
    assert "readonly" in session("fixed=2")["text"]
    assert session.ok("count+=1; echo $count >&7; cat log").startswith("4\n")


@pytest.mark.slow
def test_loopback_is_one_step_on_a_mac_and_none_on_linux(mac):
    def refusal_of_ports():
        return mac.cli("run", "shell", "sleep 9", "--background", "--port", str(port)).stderr

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = "import socket; socket.create_server(('127.0.0.1', 0))"
    assert "`ctxbox allow loopback`" in mac.run("python", serve).stdout
    assert "ctxbox allow loopback" in mac.cli("allow").stdout and "`ctxbox allow loopback`" in refusal_of_ports()
    assert "loopback" not in mac.run("python", "listen = 1; open('/etc/new', 'w')  # listen").stdout
    for error, hint in SEATBELTS_ERRORS.items():
        assert hint in mac.run("shell", f"echo {shlex.quote(error)} >&2; exit 1").stdout, error
    assert "in a terminal" in mac.cli("allow", "loopback").stderr
    assert "takes no value" in mac.at_a_terminal("y", "allow", "loopback", "80")[1]

    succeeded, question = mac.at_a_terminal("y", "allow", "loopback")
    assert succeeded and "every service on this machine" in question and "allow loopback --revoke" in question
    assert mac.cli("allow", "--list").stdout.split() == ["loopback", "this", "project"]
    assert "Nothing that can be allowed" in mac.cli("allow").stdout and mac.cli("config").returncode == 0
    assert mac.ok("shell", "echo $JAVA_TOOL_OPTIONS") == "-Djava.net.preferIPv4Stack=true"
    assert "allow loopback" not in refusal_of_ports() and f"(port {port})" in mac.cli("jobs").stdout
    assert mac.ok("shell", "echo ${JAVA_TOOL_OPTIONS-closed}", cwd=mac.write("../other/file").parent) == "closed"

    if sys.platform == "linux":
        mac.cli("daemon", "stop")
        del mac.env["CTXBOX_SIMULATE"]
        assert mac.ok("shell", "echo ${JAVA_TOOL_OPTIONS-closed}") == "closed"
        succeeded, printed = mac.at_a_terminal("y", "allow", "loopback")
        assert not succeeded and "Only macOS needs this" in printed
    assert "Revoked" in mac.cli("allow", "loopback", "--revoke").stdout
    assert "Nothing has been allowed" in mac.cli("allow", "--list").stdout


@pytest.mark.slow
def test_maven_gets_a_cache_whose_path_has_a_space(mac):
    del mac.env["CTXBOX_HOME"]
    mac.write(
        "Show.java",
        'class Show { public static void main(String[] a) { System.out.print(System.getProperty("maven.repo.local")); } }',
    )
    shown = mac.ok("shell", f"{mac.which('java')} $MAVEN_OPTS Show.java 2>/dev/null  # as mvn does")
    assert shown.startswith(f"{mac.home}/Library/Application Support/ctxbox/") and shown.endswith("/cache/maven")
    assert mac.ok("shell", "echo ${JAVA_TOOL_OPTIONS-unset}") == "unset"


def test_a_file_that_stays_open_is_looked_at_without_an_event(tmp_path):
    class SilentWatcher(Watcher):
        misses_open_files = True

        def changed_paths(self, is_exact):
            return set()

    (top := tmp_path.resolve() / "project").mkdir()
    for age, name in enumerate(["new.txt", *map(str, range(200)), "dev.db"]):
        (top / name).write_text("before")
        os.utime(top / name, (0, 10**9 - age))
    db = apsw.Connection(":memory:")
    db.execute(SCHEMA)
    store = ContentStore(str(tmp_path / "store"), 1 << 20, lambda _: None)
    checkpoint = Checkpoint(db, [str(top)], [], store, SilentWatcher())
    kinds = FileKinds(str(top), Caller(cwd=str(top), env={"HOME": str(tmp_path)}))
    assert not checkpoint.catch_up(kinds)
    for name in ("new.txt", "dev.db"):
        (top / name).write_text("written, and not closed")
    assert {Path(each.change.path).name for each in checkpoint.catch_up(kinds)} == {"new.txt", "dev.db"}
    assert not checkpoint.catch_up(kinds)


def test_launchd_may_listen_for_us_only_in_our_own_folder(tmp_path, monkeypatch):
    if os.getuid() == 0:
        os.chown(tmp_path, 501, -1)
    user, path = tmp_path.stat().st_uid, f"{tmp_path}/daemon.sock"
    monkeypatch.setattr(os, "getuid", lambda: user)
    monkeypatch.setattr(startup.SYSTEM, "service_manager", "launchd")
    assert startup._is_our_daemon(0, path) and not startup._is_our_daemon(user + 1, path)
    assert not startup._is_our_daemon(0, "/daemon.sock")
    tmp_path.chmod(0o777)
    assert not startup._is_our_daemon(0, path)


def test_a_hook_keeps_an_answer_that_came_before_it_had_finished_sending(monkeypatch):
    class ClosedEarly(socket.socket):
        def shutdown(self, _):
            theirs.sendall(b"deny\n")
            raise OSError(errno.ENOTCONN, "Socket is not connected")

    ours, theirs = socket.socketpair()
    with theirs, ClosedEarly(fileno=ours.detach()) as daemon:
        monkeypatch.setattr(hook, "dial", lambda *_: daemon)
        assert hook._ask_daemon("codex", bytearray()) == b"deny\n"  # Under pytest, standard input is empty.


def test_a_process_that_hides_its_details_is_told_by_its_sandbox(monkeypatch):
    def withheld(_):
        raise SystemError

    def sandbox_check(pid, _operation, _kind, name):
        if pid == os.getppid():  # It is in another job's sandbox, and the rest are in none.
            return int(name.decode() != sandbox_marker.marker_of("/other"))
        return int(pid == os.getpid() and name.decode() != sandbox_marker.marker_of("/job"))

    monkeypatch.setattr(psutil.Process, "environ", withheld)
    monkeypatch.setattr(psutil.Process, "cmdline", withheld)
    monkeypatch.setattr(sandbox_marker, "_sandbox_check", lambda: sandbox_check)
    (listing := PsutilListing()).begin("/job")
    assert [pid for pid in psutil.pids() if listing._is_stray(pid, set())] == [os.getpid()]
    with subprocess.Popen(["sh", "-c", "sleep 9 & echo $!; wait"], stdout=subprocess.PIPE) as shell:
        client = int(shell.stdout.readline())
        try:
            assert owner_of_shell(client)[0].pid == shell.pid
        finally:
            os.kill(client, signal.SIGKILL)


def test_launchd_passes_the_socket(mac):
    done = mac.command(sys.executable, "-c", FAKE_LAUNCHD)
    assert done.stdout == "True\n", done.stderr


def test_the_system_calls_that_differ(monkeypatch):
    class FakeSocket:
        def getsockopt(self, *asked):
            assert asked == (0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, sizeof(struct xucred)
            return struct.pack("=II68x", 0, 501)

    def fake_fcntl(_descriptor, command, buffer):
        assert command == 50
        return b"/Users/a".ljust(len(buffer), b"\0")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("fcntl.F_GETPATH", 50, raising=False)
    monkeypatch.setattr("fcntl.fcntl", fake_fcntl)
    assert startup.peer_uid(FakeSocket()) == 501
    assert saved.path_of(3) == "/Users/a"
