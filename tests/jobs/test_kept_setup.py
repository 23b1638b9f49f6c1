"""A job's setup is kept between calls, and nobody can tell."""

import itertools
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from harness import wait_until

pytestmark = pytest.mark.slow


def test_all_that_goes_into_it_is_noted(each_backend):
    box = each_backend
    box.git_repository()
    box.sh("git worktree add -q ../other; git config core.hooksPath .husky; mkdir .husky; ln -s ../x .husky/pre-push")
    for name in (".npmrc", ".cargo/config.toml", ".cache/pip/x", ".m2/repository/x", ".config/gcloud/gce", ".netrc"):
        box.write(box.home / name, "# settings\n")
    for name in ("package.json", "pnpm-lock.yaml", "uv.lock", "pom.xml", ".venv/pyvenv.cfg", ".env"):
        box.write(name, "{}")
    box.configure({"policy.deny": ["Read(./.env)", "Edit(./later)"], "sandbox.read": ["~/.cargo"]})
    program = box.write(box.root / "auditing_daemon.py", (Path(__file__).parent / "auditing_daemon.py").read_text())
    box.start("-P", program, program=sys.executable)
    wait_until(lambda: box.cli("daemon", "status").returncode == 0)
    for grants in ([], ["git", "ssh", "signing", "cargo", "gcloud"]):
        box.configure({"grants": grants})
        assert box.ok("shell", "echo uv mvn") == "uv mvn" and box.shell_ok("echo pnpm") == "pnpm"
    assert (box.data / "not-noted").read_text().splitlines() == []


def test_a_new_deny_holds_from_the_very_next_call(each_backend):
    """Other calls keep the setup and the standby fresh while each rule and each covered file arrives."""
    box, is_over = each_backend, threading.Event()
    box.git_repository()
    box.configure({"policy.deny": (rules := ["Read(./**/*.pem)"])})
    ours, theirs = box.bridge(), box.bridge()

    def keep_calling():
        while not is_over.is_set():
            theirs.tool("ctx_execute", language="shell", code="true")

    def is_readable(name):
        return "tamarind" in ours.tool("ctx_execute", language="shell", code=f'name="{name}"; cat "$name"')

    def deny_in_settings(name):
        rules.append(f"Read(./{name})")
        box.configure({"policy.deny": rules})
        return name

    def deny_in_the_editor(name):
        box.write(box.home / ".claude/settings.json", f'{{"permissions": {{"deny": ["Read(./{name})"]}}}}')
        return name

    def rename_under_a_rule(name):
        (box.project / name).rename(box.project / f"{name}.pem")
        return f"{name}.pem"

    (other := threading.Thread(target=keep_calling)).start()
    try:
        ways = itertools.cycle([deny_in_settings, deny_in_the_editor, rename_under_a_rule])
        for number, close in zip(range(6), ways, strict=False):
            box.write(name := f"secret-{number}", "tamarind")
            assert is_readable(name) and is_readable(name)
            assert not is_readable(close(name))
    finally:
        is_over.set()
        other.join()


def test_a_new_deny_holds_for_the_copy_of_a_file_in_tmp(make_box_with_proxy):
    box = make_box_with_proxy(all_in_home=True)
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as file:
        print("tamarind", file=file, flush=True)
        os.chmod(file.name, 0o644)
        box.write("show", f"cat {file.name}")
        # In the second round, the setup with the rule is a kept one.
        for _ in range(2):
            box.configure({"policy.deny": []})
            assert box.ok("shell", f"cat {file.name}") == box.shell_ok(f"cat {file.name}") == "tamarind"
            box.configure({"policy.deny": [f"Read(/{file.name})"]})
            assert "tamarind" not in box.run("shell", "sh show").stdout + box.shell("sh show").stdout
