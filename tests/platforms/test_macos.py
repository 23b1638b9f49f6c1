"""ctxbox's behaviour on macOS. On Linux these tests simulate macOS, with Landlock in place of Seatbelt."""

import os
import plistlib
import select
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from ctxbox import saved, startup
from harness import http_server, processes_with, unique_seconds, wait_until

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
