"""The package's files are replaced under a running daemon, as pip does it."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import ctxbox
import ctxboxd
from ctxboxd.supervisor.process_tree import LISTING
from harness import wait_until


def copy_installation(box):
    """Makes a copy of the installed packages, which the box's programs use in place of the originals."""
    site = box.root / "site"
    for package in (ctxbox, ctxboxd):
        shutil.copytree(Path(package.__file__).parent, site / package.__name__)
    box.env["PYTHONPATH"] = str(site)
    return site


@pytest.fixture
def site(box):
    return copy_installation(box)


def upgrade(site, renamed=()):
    """Replaces every file with that of a version 99, in which the `renamed` functions have other names.

    The old daemon calls functions by name in new workers and in modules that it imports late, which are the new ones.
    """
    sources = {path: path.read_text() for path in site.rglob("*.py")}
    for name in renamed:
        assert any(f"def {name}(" in text for text in sources.values()), f"there is no function {name}"
    for path, text in sources.items():
        text = text.replace(f'__version__ = "{ctxbox.__version__}"', '__version__ = "99.0.0"')
        for name in renamed:
            text = text.replace(name, f"{name}_99")
        path.unlink()
        path.write_text(text)


@pytest.mark.parametrize("renamed", [(), ("run_reply", "put_content")], ids=["same functions", "renamed functions"])
@pytest.mark.slow
def test_an_upgrade_under_a_running_job(box, site, renamed):
    editor = box.bridge()
    old_pid = box.pid
    script = "touch begun; until [ -e go ]; do sleep 0.02; done; seq 100000; echo FATAL at the end; exit 3"
    job = box.start("run", "shell", script)
    wait_until((box.project / "begun").exists)
    upgrade(site, renamed)
    assert box.ok("shell", "echo meanwhile") == "meanwhile" and box.pid == old_pid
    assert "new daemon starts when" in box.call("doctor", {"runtimes": False})["text"]
    assert ("was upgraded" if renamed else "1 document") in editor.tool("ctx_index", content="tamarind")
    box.write("go")
    assert b"FATAL at the end" in job.communicate()[0] and job.returncode == 3
    wait_until(lambda: box.call("daemon.status")["version"] == "99.0.0")
    assert "1 document" in editor.tool("ctx_index", content="tamarind")
    assert "FATAL at the end" in editor.tool("ctx_read", id="run:1", lines="-1")


@pytest.mark.slow
def test_an_upgrade_is_noticed_with_only_an_editor_connected(box, site):
    editor = box.bridge()
    old_pid = box.pid
    upgrade(site)
    wait_until(lambda: box.cli("daemon", "status").returncode == 1)
    assert editor.tool("ctx_execute", language="sh", code="echo ok") == "ok\n" and box.pid != old_pid


@pytest.mark.slow
def test_jobs_load_no_file_of_the_installation(each_backend):
    box = each_backend
    site = copy_installation(box)
    editor = box.bridge()
    editor.tool("ctx_execute", language="sh", code="echo up; sleep 600", background=True, until="up")
    editor.tool("ctx_execute", language="js", code="1", session="first")  # The daemon imports a parser for this.
    (site / "ctxbox/__init__.py").touch()
    shutil.rmtree(site / "ctxboxd")
    # A cleaner of temporary files may take any part of the daemon's copy.
    for file in box.data.glob("code/*/ctxboxd/languages/boot/python_main.py"):
        file.unlink()
    for language, code in {"python": "print(42)", "javascript": "console.log(42)", "shell": "echo 42"}.items():
        for given in ({}, {"session": "s"}):
            assert editor.tool("ctx_execute", language=language, code=code, **given) == "42\n"
    assert box.shell_ok("echo 42") == "42"
    assert box.run("shell", f"echo >> {next(box.data.glob('code/*/ctxboxd/__init__.py'))}").returncode == 1
    # A new launcher would be of another version than the daemon.
    box.configure({"limits.standbys": 0})
    os.kill(launcher := LISTING.descendants(box.pid)[0], signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(launcher) or psutil.Process(launcher).status() == "zombie")
    assert "was upgraded" in editor.tool("ctx_execute", language="shell", code="true")
    assert editor.tool("ctx_read", id="run:11").startswith("interrupted: ctxbox was upgraded")
