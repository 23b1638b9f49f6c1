import os
import subprocess
import sys

import pytest
from hypothesis import settings

from ctxbox.system import SIMULATED
from ctxboxd.sandbox.backends.rights import OLDEST_USABLE, usable_abi
from harness import CTXBOX, Box, unavailable

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
settings.load_profile(os.environ.get("CTXBOX_FUZZ", "quick"))

BACKENDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
USERS = ["root", "ordinary"] if os.getuid() == 0 else ["ordinary"]


@pytest.fixture(autouse=True)
def throwaway_home(tmp_path, monkeypatch):
    """Even a test that starts no daemon can't reach the real home."""
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CTXBOX_HOME", str(tmp_path / "ctxbox"))


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture(scope="session")
def working_backends():
    found = (
        {"seatbelt"} if sys.platform == "darwin" else {"landlock"} if usable_abi() >= OLDEST_USABLE else set()
    )
    trial = "bwrap --unshare-all --ro-bind / / --proc /proc true"
    return found | (
        {"bubblewrap"} if subprocess.run(trial, shell=True, capture_output=True).returncode == 0 else set()
    )


@pytest.fixture
def make_box(working_backends):
    boxes = []

    def make(backend=None, user="root", all_in_home=False):
        if backend == "landlock" and SIMULATED and backend not in working_backends:
            pytest.skip("the simulated kernel has no Landlock backend")
        if backend and backend not in working_backends:
            unavailable(backend)
        box = Box(user == "ordinary", all_in_home)
        try:
            if box.account:
                box.command(CTXBOX, "--version").check_returncode()
        except (PermissionError, subprocess.CalledProcessError):
            box.account = None
            unavailable("a Python and a checkout that an ordinary user can read")
        finally:
            boxes.append(box)
        box.backend = backend
        if backend:
            box.configure({"sandbox.backend": backend})
        return box

    yield make
    for box in boxes:
        box.close()


@pytest.fixture
def box(make_box):
    return make_box()


def slow_if(is_slow, value):
    return pytest.param(value, marks=[pytest.mark.slow] if is_slow else [])


@pytest.fixture(
    params=[slow_if(user == "root", (backend, user)) for backend in BACKENDS for user in USERS], ids="-".join
)
def confined(request, make_box):
    """Each backend, as root and as an ordinary user."""
    return make_box(*request.param)


@pytest.fixture(params=[slow_if(backend == "landlock", backend) for backend in BACKENDS])
def each_backend(request, make_box):
    return make_box(request.param, "ordinary")


@pytest.fixture(params=[slow_if(user == "root", user) for user in USERS])
def bubblewrapped(request, make_box):
    if sys.platform != "linux":
        pytest.skip("bubblewrap is Linux's")
    return make_box("bubblewrap", request.param)


@pytest.fixture
def landlocked(make_box):
    if sys.platform != "linux":
        pytest.skip("Landlock is Linux's")
    return make_box("landlock", "ordinary")
