"""The macOS side, with this machine's sandbox in place of Seatbelt."""

import plistlib
import struct
import sys
import time

import psutil
import pytest

from ctxbox import peer, saved
from harness import http_server, processes_with, unique_seconds, wait_until


@pytest.fixture
def mac(make_box):
    """Landlock is the nearer to Seatbelt: it has no namespace to end a job's processes."""
    box = make_box("seatbelt" if sys.platform == "darwin" else "landlock", "ordinary")
    box.env["CTXBOX_SIMULATE"] = "macos"
    return box


@pytest.mark.slow
def test_runs_go_through_standbys_and_an_idle_daemon_starts_no_process(mac):
    for number in range(3):
        assert mac.ok("shell", f"echo {number}") == str(number)
        wait_until(lambda: mac.call("daemon.status")["standbys"])
    daemon = psutil.Process(mac.pid)
    wait_until(lambda: any(each.status() == "stopped" for each in daemon.children(recursive=True)))

    def state():
        family = [daemon, *daemon.children(recursive=True)]
        return {
            each.pid: each.cpu_times().children_system + each.cpu_times().children_user for each in family
        }

    before = state()
    for _ in range(50):
        time.sleep(0.01)
        assert state() == before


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
    assert (
        mac.cli("undo", "run:1", "a.txt").returncode == 0 and (mac.project / "a.txt").read_text() == "first"
    )
    mac.stub("launchctl", 'echo "$@" >> ~/launchctl')
    assert "Documents" in mac.cli("service", "install").stdout
    agent = plistlib.loads((mac.home / "Library/LaunchAgents/ctxbox.plist").read_bytes())
    assert (
        agent["StandardErrorPath"] == f"{folder}/daemon.log"
        and "bootstrap gui/" in (mac.home / "launchctl").read_text()
    )


@pytest.mark.slow
def test_certificates_come_from_the_system_and_a_closed_port_is_named(mac):
    with http_server(lambda _: "<h1>Tamarind</h1> grows", tls=mac.certificate("localhost")) as server:
        url = f"https://localhost:{server.port}/"
        assert "certificate" in mac.call_error("ctx_fetch_and_index", {"url": url})
        mac.cli("daemon", "stop")
        # For truststore on Linux, the daemon's own variable stands for the keychain.
        mac.serve(env={"SSL_CERT_FILE": str(mac.project / "cert")})
        assert sys.platform == "darwin" or mac.call("ctx_fetch_and_index", {"url": url})["chunks"]
    listener = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); time.sleep(60)"
    port = int(mac.start("-c", listener, program=sys.executable).stdout.readline())
    assert (
        f"port {port} is closed"
        in mac.run("python", f"import socket; socket.create_connection(('127.0.0.1', {port}))").stdout
    )


def test_launchd_passes_the_socket(mac):
    mac.write("activate.py", """import ctypes, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("s"), listener.listen()
class System:
    def launch_activate_socket(name, descriptors, count):
        descriptors._obj.contents = ctypes.c_int(listener.dup().detach())
        return 0 if name == b"Listener" else 2
    def free(descriptors): pass
from ctxboxd.rpc.activation import from_launchd
ctypes.CDLL = lambda _: System
print(from_launchd().getsockname() == listener.getsockname())
""")  # fmt: skip
    done = mac.command(sys.executable, "activate.py")
    assert done.stdout == "True\n", done.stderr


def test_the_system_calls_that_differ(monkeypatch):
    class Link:
        def getsockopt(self, *asked):
            return {(0, 1, 76): struct.pack("=II68x", 0, 501)}[asked]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("fcntl.F_GETPATH", 50, raising=False)
    monkeypatch.setattr(
        "fcntl.fcntl", lambda _, command, room: {50: b"/Users/a"}[command].ljust(len(room), b"\0")
    )
    assert peer.peer_uid(Link()) == 501 and saved.path_of(3) == "/Users/a"
