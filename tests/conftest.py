"""The fixtures that make a `Box`, for each sandbox backend and each kind of user."""

import os
import subprocess
import sys

import pytest
from hypothesis import settings

from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.sandbox.backends.landlock_rules import OLDEST_USABLE, usable_abi
from harness import CTXBOX, IN_CI, NEED_AN_ORDINARY_USER, Box, can_run_as_nobody, unavailable

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
settings.load_profile(os.environ.get("CTXBOX_FUZZ", "quick"))

BACKENDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
USERS = ["root", "ordinary"] if os.getuid() == 0 else ["ordinary"]
# The property on the report of a test that asked for an ordinary user and got root.
RAN_AS_ROOT = ("ran as", "root")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    count = sum(RAN_AS_ROOT in getattr(report, "user_properties", ()) for report in reports)
    if count:
        terminalreporter.write_line(
            f"{count} tests for an ordinary user ran as root, because `nobody` can't run {CTXBOX}. "
            "To change that, set PYTHON and VENV to paths outside HOME.",
            yellow=True,
        )


@pytest.fixture(autouse=True)
def throwaway_home(tmp_path, monkeypatch):
    """Keeps every test away from the real HOME, even one that starts no daemon."""
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CTXBOX_HOME", str(tmp_path / "ctxbox"))


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture(scope="session")
def working_backends():
    """The names of the sandbox backends that work on this machine."""
    if sys.platform == "darwin":
        return {"seatbelt"}
    working = set()
    if usable_abi() >= OLDEST_USABLE:
        working.add("landlock")
    trial = "bwrap --unshare-all --ro-bind / / --proc /proc true"
    if subprocess.run(trial, shell=True, capture_output=True).returncode == 0:
        working.add("bubblewrap")
    return working


def fall_back_to_root(test):
    """Notes that `test` runs as root in place of an ordinary user, or stops it if that won't do."""
    if IN_CI or test.originalname in NEED_AN_ORDINARY_USER:
        unavailable(f"{test.name}: an ordinary user who can run {CTXBOX}")
    test.user_properties.append(RAN_AS_ROOT)


@pytest.fixture
def make_box(request, working_backends):
    """A function that makes boxes, which are closed when the test ends.

    `user` matters only when the tests run as root. Then "ordinary" runs ctxbox as `nobody`, if it can.
    """
    boxes = []

    def make(backend=None, user="root", all_in_home=False):
        if backend and backend not in working_backends:
            if backend == "landlock" and SIMULATED:
                pytest.skip("the simulated kernel has no Landlock backend")
            unavailable(backend)
        as_nobody = user == "ordinary" and os.getuid() == 0
        if as_nobody and not can_run_as_nobody():
            fall_back_to_root(request.node)
            as_nobody = False
        box = Box(ordinary=as_nobody, all_in_home=all_in_home)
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
    """The default backend, as the user who runs the tests."""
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
    """Each backend, as an ordinary user."""
    return make_box(request.param, "ordinary")


@pytest.fixture(params=[slow_if(user == "root", user) for user in USERS])
def bubblewrapped(request, make_box):
    """bubblewrap, as root and as an ordinary user."""
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    return make_box("bubblewrap", request.param)


@pytest.fixture(params=[slow_if(backend == "landlock", backend) for backend in ("bubblewrap", "landlock")])
def make_box_with_proxy(request, make_box):
    """Like `make_box`, for each of Linux's backends. Landlock is as on Ubuntu 24.04, unless another system is simulated."""

    def make(user="ordinary", all_in_home=False):
        if request.param == "landlock" and not (sys.platform == "linux" and SYSTEM.has_seccomp):
            pytest.skip("Landlock has a proxy only where syscalls can be intercepted")
        box = make_box(request.param, user, all_in_home)
        if request.param == "landlock":
            box.env.setdefault("CTXBOX_SIMULATE", "landlock=4")
        return box

    return make


@pytest.fixture
def without_interception(landlocked):
    """Landlock where syscalls can't be intercepted, so that a job has no proxy and no servers."""
    landlocked.env["CTXBOX_SIMULATE"] = ",".join([*SIMULATED, "no-interception"])
    return landlocked


@pytest.fixture
def landlocked(make_box):
    """Landlock, as an ordinary user."""
    if sys.platform != "linux":
        pytest.skip("Landlock needs Linux")
    return make_box("landlock", "ordinary")
