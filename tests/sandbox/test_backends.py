"""Choosing a backend, and the renderings that this kernel wouldn't pick by itself."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys

import pytest
import trio

from ctxbox.paths import Paths
from ctxboxd.sandbox.backends.bubblewrap import Bubblewrap
from ctxboxd.sandbox.backends.landlock import Landlock
from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Launcher
from ctxboxd.support.kernel import landlock_abi

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these backends are Linux's")


def doctor(box):
    return {check["name"]: check for check in json.loads(box.cli("doctor", "--json").stdout)["checks"]}


def test_a_missing_backend_refuses_the_run(box):
    box.hide_programs("bwrap")
    box.configure({"sandbox.backend": "bubblewrap"})
    assert "bwrap is not on PATH" in box.refused("shell", "touch ran.flag")
    assert not (box.project / "ran.flag").exists()
    assert box.cli("doctor").returncode == 1


def test_landlock_serves_where_bubblewrap_is_missing(landlocked):
    landlocked.hide_programs("bwrap")
    landlocked.configure({"sandbox.backend": "auto"})
    assert landlocked.ok("shell", "echo ok") == "ok"
    detail = doctor(landlocked)["sandbox"]["detail"]
    assert "using landlock" in detail and "loopback" in detail and "bubblewrap" in detail


def test_unconfined_mode_warns_on_every_run(box):
    box.configure({"sandbox.mode": "none"})
    for _ in range(2):
        assert "unconfined" in box.ok("shell", "touch ~/anywhere")
    assert "unconfined" in box.call("run_python", {"code": "pass"})["text"]
    assert (box.home / "anywhere").exists()


@pytest.mark.parametrize(
    ("fails_on", "complaint", "advice"),
    [
        ("--unshare-net", "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "apparmor_parser"),
        ("--proc", "bwrap: Cannot mount proc on /newroot/proc: Operation not permitted", "a fresh /proc"),
    ],
)
def test_a_blocked_bubblewrap_is_diagnosed(box, fails_on, complaint, advice):
    real = box.which("bwrap")
    box.stub("bwrap", f'case " $* " in *" {fails_on} "*) echo "{complaint}" >&2; exit 1;; esac\nexec {real} "$@"')
    assert advice in doctor(box)["bubblewrap"]["detail"]
    box.configure({"sandbox.backend": "bubblewrap"})
    assert advice in box.refused("shell", "true")


def test_a_bubblewrap_that_confines_nothing_is_not_used(box):
    box.stub("bwrap", "exit 0")
    box.configure({"sandbox.backend": "bubblewrap"})
    assert "trial run failed" in box.refused("shell", "true")


def test_a_bwrap_in_the_workspace_is_never_run(box):
    box.write("bin/bwrap", f"#!/bin/sh\ntouch {box.home}/ran\n", 0o755)
    box.env["PATH"] = f"{box.project}/bin:{box.env['PATH']}"
    assert box.ok("shell", "echo ok") == "ok"
    box.cli("doctor")
    assert not (box.home / "ran").exists()


def test_programs_are_found_through_chains_of_links(bubblewrapped):
    box = bubblewrapped
    for folder in ("store", "profile", "bin"):
        (box.home / folder).mkdir()
    for name in ("bwrap", "bash"):
        shutil.copy(box.which(name), box.home / "store" / name)
        (box.home / "profile" / name).symlink_to(f"../store/{name}")
        (box.home / "bin" / name).symlink_to(box.home / "profile" / name)
    assert box.ok("shell", 'echo "$BASH"', env={"PATH": f"{box.home}/bin"}) == f"{box.home}/bin/bash"


OLDER_KERNEL = """
import os, socket, sys
def attempt(action):
    try:
        action()
        return "done"
    except OSError:
        return "blocked"
victim, listener = sys.argv[1:]
print(
    os.environ["PERL5LIB"],
    attempt(lambda: open(os.environ["TMPDIR"] + "/a", "w")),
    attempt(socket.socketpair),
    attempt(lambda: socket.socket(socket.AF_UNIX).connect(listener)),
    attempt(lambda: socket.socketpair(type=socket.SOCK_DGRAM)),
    attempt(lambda: os.truncate(victim, 0)),
    attempt(lambda: os.open(victim, os.O_RDONLY | os.O_TRUNC)),
)
"""


@pytest.mark.parametrize(("name", "abi"), [("landlock", 2), ("landlock", 4), ("bubblewrap", 0), ("bubblewrap", 4)])
async def test_older_kernels_and_no_perl(make_box, anyio_backend, name, abi):
    """The real kernel enforces the rendering for an older version of Landlock."""
    box = make_box(name)
    if landlock_abi() < abi:
        pytest.skip(f"needs Landlock {abi}")
    machine = platform.machine()
    backend = Landlock(abi, machine) if name == "landlock" else Bubblewrap(box.which("bwrap"), abi, machine, "", None)
    victim = box.write(box.home / "victim", "whole")
    launcher = Launcher(cgroups="")
    scratch = ScratchFolders(Paths(box.env), launcher.capture)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{box.home}/s")
        listener.listen()
        argv = [sys.executable, "-c", OLDER_KERNEL, str(victim), listener.getsockname()]
        try:
            _, printed, complaint = await trio.to_thread.run_sync(
                scratch.run_in_new, backend, Plan(), argv, {"PERL5LIB": "x"}, "/"
            )
        finally:
            launcher.close()
    assert printed.split() == ["x", "done", "done", *["blocked"] * 4], complaint
    assert os.path.getsize(victim) == 5 and "Unix sockets" in " ".join(backend.gaps())


@pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")
@pytest.mark.parametrize(("metadata", "result"), [("supervisor", "EBUSY"), ("nothing", "listening")])
def test_a_job_that_depends_on_its_supervisor_cannot_take_its_place(metadata, result):
    code = f"""
import errno, struct
from ctxboxd.supervisor.seccomp import deny_filter
from ctxboxd.support import kernel
kernel.syscall("prctl", kernel.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
kernel.enforce_seccomp(deny_filter(kernel.THIS_MACHINE, ip_sockets="all", unix_sockets="all", ipc=False, metadata={metadata!r}))
try:
    kernel.intercept_syscalls(struct.pack("=HBBI", 6, 0, 0, 0x7FFF0000))
    print("listening")
except OSError as error:
    print(errno.errorcode[error.errno])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == result
