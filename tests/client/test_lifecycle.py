import json
import os
import signal
import sys

import pytest

from harness import processes_with, unique_seconds, wait_until


def test_the_client_imports_only_the_standard_library(box):
    script = """
import importlib, pkgutil, sys
before = set(sys.modules)
import ctxbox
for module in pkgutil.iter_modules(ctxbox.__path__):
    if module.name != "__main__":
        importlib.import_module("ctxbox." + module.name)
print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert box.command(sys.executable, "-c", script).stdout == "{'ctxbox'}\n"


def test_flags_may_stand_anywhere(box):
    assert box.cli("run", "sh", "--timeout", "9000", "echo ok").stdout == "ok\n"
    assert box.cli("run", "--timeout", "9000", "sh", "-", input="echo ok").stdout == "ok\n"
    assert box.cli("batch", "true", "--timeout", "9000", "true").stdout.startswith("2 commands")
    assert box.cli("search", "--", "--dry-run").returncode == 0


def test_start_status_and_stop(box):
    assert box.cli("daemon", "status").returncode == 1
    pid = box.pid
    assert json.loads(box.cli("daemon", "status", "--json").stdout)["pid"] == pid
    assert box.cli("daemon", "stop").stdout == "stopped\n"
    assert box.cli("daemon", "status").stdout == "not running\n"


def test_a_long_or_awkward_home(box):
    del box.env["CTXBOX_HOME"]
    box.env["HOME"] = str(box.write(box.home / ("long name " * 15) / "a").parent)
    pid = box.pid
    assert box.ok("shell", "touch $TMPDIR/a && echo ok") == "ok"
    assert box.call("daemon.status", env={"XDG_RUNTIME_DIR": str(box.root)})["pid"] == pid


def test_an_outdated_daemon_leaves_once_its_jobs_end(box):
    old = box.pid
    job = box.start("run", "shell", "touch begun; until [ -e go ]; do sleep 0.02; done; echo finished")
    wait_until((box.project / "begun").exists)
    with box.wire() as wire:
        assert not wire.request("daemon.hello", {"version": "999.0.0"})["result"]["leaving"]
    assert box.pid == old
    box.write("go")
    assert job.communicate()[0] == b"finished\n"
    assert box.pid != old


@pytest.mark.slow
def test_sigterm_drains_and_stop_interrupts(box):
    job = box.start("run", "shell", "touch begun; sleep 1; echo finished")
    wait_until((box.project / "begun").exists)
    os.kill(box.pid, signal.SIGTERM)
    assert box.ok("shell", "echo next") == "next"
    assert job.communicate()[0] == b"finished\n"
    seconds = unique_seconds()
    job = box.start("run", "python", f"import os; os.system('sleep ' + {seconds!r})")
    wait_until(lambda: processes_with(f"sleep {seconds}"))
    box.cli("daemon", "stop")
    assert b"Interrupted" in job.communicate()[1] and not processes_with(seconds)
